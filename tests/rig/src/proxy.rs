//! Puts a loopback server at a distance.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

/// Delays every byte by half a round trip each way, and limits no rate. It lasts as long as the process.
pub struct DelayingProxy {
    pub port: u16,
}

impl DelayingProxy {
    pub fn start(server_port: u16, round_trip: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) else { continue };
                forward(client.try_clone().unwrap(), server.try_clone().unwrap(), round_trip / 2);
                forward(server, client, round_trip / 2);
            }
        });
        Self { port }
    }

    /// The URL with its port replaced by this one's.
    pub fn url(&self, direct: &str) -> String {
        let (host, rest) = direct.rsplit_once(':').unwrap();
        format!("{host}:{}/{}", self.port, rest.split_once('/').unwrap().1)
    }
}

fn forward(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    let (sender, on_the_way) = mpsc::channel::<(Instant, Vec<u8>)>();
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(read @ 1..) = from.read(&mut buffer) {
            let _ = sender.send((Instant::now() + delay, buffer[..read].to_vec()));
        }
    });
    thread::spawn(move || {
        let _ = on_the_way.into_iter().try_for_each(|(due, bytes)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        });
        let _ = to.shutdown(Shutdown::Both);
    });
}
