//! Which user of this machine is at the other end of a loopback connection.

use std::{
    io::{Read, Write},
    net::{IpAddr, SocketAddr},
};

use procfs::process::Process;
use socket2::{Socket, Type};

const ROOT: u32 = 0;
/// The kernel's list is read in pieces, and may skip a socket while others come and go.
const LOOKS: usize = 3;

/// Asks `sock_diag(7)` about the one socket. Not every kernel or sandbox has that.
fn owner_by_lookup(caller: SocketAddr, listener: SocketAddr) -> Option<u32> {
    const NETLINK: i32 = 16;
    const SOCK_DIAG: i32 = 4;
    const BY_FAMILY: u16 = 20;
    const REQUEST: u16 = 1;
    const INET: u8 = 2;
    const TCP: u8 = 6;
    let (IpAddr::V4(from), IpAddr::V4(to)) = (caller.ip().to_canonical(), listener.ip().to_canonical()) else {
        return None;
    };
    let ends = [
        &caller.port().to_be_bytes()[..],
        &listener.port().to_be_bytes(),
        &from.octets(),
        &[0; 12],
        &to.octets(),
        &[0; 12],
    ]
    .concat();
    // `nlmsghdr`, then `inet_diag_req_v2` for any state, any interface and any cookie.
    let header = [&72_u32.to_ne_bytes()[..], &BY_FAMILY.to_ne_bytes(), &REQUEST.to_ne_bytes(), &[0; 8]].concat();
    let request = [&header[..], &[INET, TCP, 0, 0], &[0xff; 4], &ends, &[0; 4], &[0xff; 8]].concat();
    let mut socket = Socket::new(NETLINK.into(), Type::DGRAM, Some(SOCK_DIAG.into())).ok()?;
    socket.set_nonblocking(true).ok()?;
    socket.write_all(&request).ok()?;
    // `nlmsghdr`, then `inet_diag_msg`. For want of the connection, the kernel answers with a listener on its port.
    let mut reply = [0; 88];
    let is_whole = socket.read(&mut reply).ok()? == reply.len();
    let number = |at: usize| u32::from_ne_bytes([reply[at], reply[at + 1], reply[at + 2], reply[at + 3]]);
    let is_open = number(84) != 0;
    (is_whole && reply[4..6] == BY_FAMILY.to_ne_bytes() && reply[20..56] == ends && is_open).then(|| number(80))
}

/// Reads the list of all sockets, which takes tens of milliseconds on a busy machine.
fn owner_by_list(process: &Process, caller: SocketAddr, listener: SocketAddr) -> Option<u32> {
    let is_same = |a: SocketAddr, b: SocketAddr| a.port() == b.port() && a.ip().to_canonical() == b.ip().to_canonical();
    [Process::tcp, Process::tcp6].into_iter().find_map(|list| {
        // A socket that has been closed has no inode, and is listed as root's.
        let mut open = list(process).ok()?.into_iter().filter(|socket| socket.inode != 0);
        Some(open.find(|socket| is_same(socket.local_address, caller) && is_same(socket.remote_address, listener))?.uid)
    })
}

/// Whether the socket at `caller` that is connected to `listener` belongs to this process's user, or to root.
pub(super) fn is_own_user(caller: SocketAddr, listener: SocketAddr) -> bool {
    let Ok(process) = Process::myself() else { return false };
    let owner = owner_by_lookup(caller, listener)
        .or_else(|| (0..LOOKS).find_map(|_| owner_by_list(&process, caller, listener)));
    owner.is_some_and(|owner| owner == ROOT || process.uid().is_ok_and(|user| user == owner))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_an_open_connection_has_an_owner() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let listener = server.local_addr().unwrap();
        let connection = TcpStream::connect(listener).unwrap();
        let caller = connection.local_addr().unwrap();
        let process = Process::myself().unwrap();
        assert!(is_own_user(caller, listener));
        assert!(owner_by_lookup(caller, listener).is_none_or(|owner| owner == process.uid().unwrap()));

        let bystander = TcpListener::bind("127.0.0.1:0").unwrap();
        assert!(!is_own_user(bystander.local_addr().unwrap(), listener));
        drop(connection);
        assert!(!is_own_user(caller, listener));
    }
}
