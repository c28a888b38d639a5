//! Which user of this machine is at the other end of a loopback connection.

use std::net::SocketAddr;

use procfs::process::Process;

const ROOT: u32 = 0;
/// The kernel's list is read in pieces, and may skip a socket while others come and go.
const ATTEMPTS: usize = 3;

/// Whether the socket at `caller` that is connected to `listener` belongs to this process's user, or to root.
pub(super) fn is_own_user(caller: SocketAddr, listener: SocketAddr) -> bool {
    let is_same = |a: SocketAddr, b: SocketAddr| a.port() == b.port() && a.ip().to_canonical() == b.ip().to_canonical();
    let Ok(process) = Process::myself() else { return false };
    let owner = || {
        [Process::tcp, Process::tcp6].into_iter().find_map(|list| {
            let mut sockets = list(&process).ok()?.into_iter();
            // A socket that has been closed has no inode, and is listed as root's.
            sockets.find(|socket| {
                socket.inode != 0 && is_same(socket.local_address, caller) && is_same(socket.remote_address, listener)
            })
        })
    };
    let socket = (0..ATTEMPTS).find_map(|_| owner());
    socket.is_some_and(|socket| socket.uid == ROOT || process.uid().is_ok_and(|uid| uid == socket.uid))
}
