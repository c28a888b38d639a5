//! HTTPS. Handshakes run concurrently, so a stalled client does not block others.

use std::{io, net::SocketAddr, path::Path, time::Duration};

use axum::serve::Listener;
use openssl::ssl::{Ssl, SslAcceptor, SslFiletype, SslMethod};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_openssl::SslStream;

use crate::exit::{Failure, Outcome};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 256;

pub(crate) fn acceptor(certificate: &Path, key: &Path) -> Outcome<SslAcceptor> {
    let unusable = |flag: &str, path: &Path, errors: openssl::error::ErrorStack| {
        let reason = errors.errors().iter().find_map(|error| error.reason()).unwrap_or("it cannot be read");
        Failure::usage(format!(
            "{flag}: {} cannot be used ({reason}); give a PEM certificate and its key, with no passphrase",
            path.display()
        ))
    };
    let mut builder = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server()).map_err(Failure::could_not)?;
    builder.set_certificate_chain_file(certificate).map_err(|errors| unusable("--tls-cert", certificate, errors))?;
    let keyed = builder.set_private_key_file(key, SslFiletype::PEM).and_then(|()| builder.check_private_key());
    keyed.map_err(|errors| unusable("--tls-key", key, errors))?;
    Ok(builder.build())
}

pub(crate) struct TlsListener {
    plain: TcpListener,
    acceptor: SslAcceptor,
    handshakes: JoinSet<Option<(SslStream<TcpStream>, SocketAddr)>>,
}

impl TlsListener {
    pub(crate) fn new(plain: TcpListener, acceptor: SslAcceptor) -> Self {
        Self { plain, acceptor, handshakes: JoinSet::new() }
    }
}

impl Listener for TlsListener {
    type Io = SslStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            tokio::select! {
                (stream, peer) = Listener::accept(&mut self.plain), if self.handshakes.len() < MAX_HANDSHAKES => {
                    let session = Ssl::new(self.acceptor.context());
                    self.handshakes.spawn(async move {
                        let mut stream = SslStream::new(session.ok()?, stream).ok()?;
                        tokio::time::timeout(HANDSHAKE_TIMEOUT, std::pin::Pin::new(&mut stream).accept()).await.ok()?.ok()?;
                        Some((stream, peer))
                    });
                }
                Some(outcome) = self.handshakes.join_next() => {
                    if let Ok(Some(secured)) = outcome {
                        return secured;
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.plain.local_addr()
    }
}
