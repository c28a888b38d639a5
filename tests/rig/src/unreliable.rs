//! A way to a loopback server that can be cut, or swallow what it is given.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

/// How long a server keeps a session whose client has gone unheard.
const LINGER: Duration = Duration::from_secs(20);

struct Link {
    ends: [TcpStream; 2],
    /// For each direction, to the server first: nothing arrives any more, not even the end.
    is_dark: [AtomicBool; 2],
}

impl Link {
    fn cut(&self) {
        for end in &self.ends {
            let _ = end.shutdown(Shutdown::Both);
        }
    }
}

#[derive(Default)]
struct Shared {
    links: Mutex<Vec<Weak<Link>>>,
    is_dark: AtomicBool,
    /// Whether the link is to be cut once the next COMMIT's reply has been lost.
    commit_trap: Mutex<Option<bool>>,
}

/// It lasts as long as the process.
pub struct UnreliableProxy {
    pub port: u16,
    shared: Arc<Shared>,
}

impl UnreliableProxy {
    pub fn start(server_port: u16) -> Self {
        let (listener, shared) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Shared>::default());
        let proxy = Self { port: listener.local_addr().unwrap().port(), shared: shared.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) else { continue };
                let mut links = shared.links.lock().unwrap();
                let link = Arc::new(Link {
                    ends: [client, server],
                    is_dark: [shared.is_dark.load(SeqCst); 2].map(Into::into),
                });
                links.retain(|link| link.strong_count() > 0);
                links.push(Arc::downgrade(&link));
                for direction in [0, 1] {
                    let (link, shared) = (link.clone(), shared.clone());
                    thread::spawn(move || forward(&link, direction, &shared));
                }
            }
        });
        proxy
    }

    fn each_link(&self, act: impl Fn(&Link)) {
        for link in self.shared.links.lock().unwrap().iter().filter_map(Weak::upgrade) {
            act(&link);
        }
    }

    pub fn cut(&self) {
        self.each_link(Link::cut);
    }

    /// Until [`UnreliableProxy::restore`], new connections go nowhere. Those that it has never come back.
    pub fn black_hole(&self) {
        self.shared.is_dark.store(true, SeqCst);
        self.each_link(|link| link.is_dark.iter().for_each(|direction| direction.store(true, SeqCst)));
    }

    /// The next COMMIT arrives, and its reply does not. The connection is then cut, or stays silent.
    pub fn lose_commit_reply(&self, then_cut: bool) {
        *self.shared.commit_trap.lock().unwrap() = Some(then_cut);
    }

    pub fn has_lost_the_reply(&self) -> bool {
        self.shared.commit_trap.lock().unwrap().is_none()
    }

    pub fn restore(&self) {
        self.shared.is_dark.store(false, SeqCst);
    }
}

fn forward(link: &Link, direction: usize, shared: &Shared) {
    let (mut from, mut to, mut buffer) = (&link.ends[direction], &link.ends[1 - direction], vec![0; 64 << 10]);
    let _ = to.set_nodelay(true);
    while let Ok(read @ 1..) = from.read(&mut buffer) {
        if link.is_dark[direction].load(SeqCst) {
            continue;
        }
        let trap = shared.commit_trap.lock().unwrap().take_if(|_| buffer[..read].ends_with(b"Q\0\0\0\x0bCOMMIT\0"));
        link.is_dark[1].fetch_or(trap.is_some(), SeqCst);
        if to.write_all(&buffer[..read]).is_err() {
            break;
        }
        if trap == Some(true) {
            let _ = from.shutdown(Shutdown::Both);
        }
    }
    if link.is_dark[direction].load(SeqCst) && direction == 1 {
        return;
    }
    if link.is_dark[1].load(SeqCst) {
        thread::sleep(LINGER);
    }
    link.cut();
}
