//! Lets a driver that opens its own connections have them made by Millrace, so that certificates, revocation lists
//! and `require_auth` are judged in one place for all of them.
//!
//! The driver connects to a Unix socket that has no file and answers only this process. Each connection is logged in
//! at the server, and from then on bytes are passed through.

use std::{
    collections::BTreeMap,
    io,
    os::{linux::net::SocketAddrExt, unix::net::SocketAddr},
    sync::{Mutex, PoisonError},
};

use bytes::BufMut;
use millrace_model::Id;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
};

use super::{Failure, Server, explain::explain, socket::Purpose};

/// The server's own limit.
const LARGEST_STARTUP: u32 = 10_000;
/// These startup parameters come from the endpoint instead.
const NOT_PASSED_ON: [&str; 4] = ["user", "database", "client_encoding", "options"];
const CONNECTION_FAILURE: &str = "08006";

/// Each relay's folder, by what it connects to. A pool may use one at any later time, so none is closed.
static RELAYS: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

/// Where libpq would look for the server's socket in `folder`.
pub(super) fn socket_path(folder: &str, port: u16) -> String {
    format!("{folder}/.s.PGSQL.{port}")
}

/// What a driver is to take for the folder of the server's socket.
pub(super) fn folder(server: &Server) -> io::Result<String> {
    let mut relays = RELAYS.lock().unwrap_or_else(PoisonError::into_inner);
    let key = format!("{} {}", server.endpoint.identity(), server.tls);
    if let Some(folder) = relays.get(&key) {
        return Ok(folder.clone());
    }
    let name = format!("millrace-{}", Id::random());
    let address = SocketAddr::from_abstract_name(socket_path(&name, server.endpoint.port))?;
    let listener = std::os::unix::net::UnixListener::bind_addr(&address)?;
    listener.set_nonblocking(true)?;
    tokio::spawn(listen(UnixListener::from_std(listener)?, server.clone()));
    Ok(relays.entry(key).or_insert(format!("\0{name}")).clone())
}

async fn listen(listener: UnixListener, server: Server) {
    let is_this_process =
        |driver: &UnixStream| driver.peer_cred().is_ok_and(|peer| peer.pid() == Some(std::process::id() as i32));
    loop {
        match listener.accept().await {
            Ok((driver, _)) if is_this_process(&driver) => _ = tokio::spawn(relay(driver, server.clone())),
            Ok(_) => {}
            // The process has run out of files for now.
            Err(_) => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
        }
    }
}

async fn relay(mut driver: UnixStream, server: Server) -> io::Result<()> {
    let length = driver.read_u32().await?;
    let _version = driver.read_u32().await?;
    let mut startup = vec![0; length.min(LARGEST_STARTUP).saturating_sub(8) as usize];
    driver.read_exact(&mut startup).await?;
    let startup = String::from_utf8_lossy(&startup);
    let words: Vec<&str> = startup.split('\0').collect();
    let pairs = words.as_chunks().0.iter().map(|[name, value]| (*name, *value));
    let parameters: Vec<_> = pairs.filter(|(name, _)| !name.is_empty() && !NOT_PASSED_ON.contains(name)).collect();

    match server.log_in_with(&parameters, Purpose::Statements).await {
        Ok(session) => {
            let (greeting, mut stream) = session.hand_over();
            driver.write_all(&greeting).await?;
            tokio::io::copy_bidirectional(&mut driver, &mut stream).await.map(drop)
        }
        Err(failure) => driver.write_all(&error_response(&server, failure)).await,
    }
}

fn error_response(server: &Server, failure: Failure) -> Vec<u8> {
    let (code, message) = match failure {
        Failure::Login(error) => (error.code, error.message),
        failure => (None, explain(&server.endpoint, failure).cause),
    };
    let fields = format!("SFATAL\0VFATAL\0C{}\0M{message}\0\0", code.as_deref().unwrap_or(CONNECTION_FAILURE));
    let mut response = vec![b'E'];
    response.put_u32(4 + fields.len() as u32);
    response.put_slice(fields.as_bytes());
    response
}
