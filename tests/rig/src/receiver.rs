//! An HTTP server that keeps what is posted to it, as a collector or a webhook would.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

#[derive(Default)]
struct Shared {
    /// Each path with its body.
    posts: Mutex<Vec<(String, Vec<u8>)>>,
    to_refuse: AtomicUsize,
}

pub struct Receiver {
    pub url: String,
    shared: Arc<Shared>,
}

/// `None` once the client has gone.
fn take_post(stream: &mut BufReader<TcpStream>, shared: &Shared) -> Option<()> {
    let head: Vec<String> = stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let (path, mut body) = (head.first()?.split(' ').nth(1)?, vec![0; length?]);
    stream.read_exact(&mut body).ok()?;
    let is_refused = shared.to_refuse.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
    shared.posts.lock().unwrap().extend((!is_refused).then(|| (path.to_owned(), body)));
    let status = if is_refused { "500 Internal Server Error" } else { "200 OK" };
    stream.get_mut().write_all(format!("HTTP/1.1 {status}\r\ncontent-length: 0\r\n\r\n").as_bytes()).ok()
}

impl Receiver {
    pub fn start() -> Self {
        let (listener, shared) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Shared>::default());
        let receiver = Self { url: format!("http://{}", listener.local_addr().unwrap()), shared: shared.clone() };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (mut stream, shared) = (BufReader::new(stream), shared.clone());
                std::thread::spawn(move || while take_post(&mut stream, &shared).is_some() {});
            }
        });
        receiver
    }

    pub fn refuse_next(&self, posts: usize) {
        self.shared.to_refuse.store(posts, Relaxed);
    }

    /// The bodies that have come to `path`, oldest first.
    pub fn bodies(&self, path: &str) -> Vec<Vec<u8>> {
        self.shared
            .posts
            .lock()
            .unwrap()
            .iter()
            .filter(|(posted_to, _)| posted_to == path)
            .map(|(_, body)| body.clone())
            .collect()
    }

    pub fn json(&self, path: &str) -> Vec<serde_json::Value> {
        self.bodies(path).iter().map(|body| serde_json::from_slice(body).unwrap()).collect()
    }
}
