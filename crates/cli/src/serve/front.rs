//! The listener. Its address is bound first, so that a taken port is found at once, but it
//! refuses connections until the process has started up.

use std::net::SocketAddr;

use axum::{Router, serve::ListenerExt};
use millrace_control::{Access, guarded};
use openssl::ssl::SslAcceptor;
use tokio::net::TcpSocket;

use super::tls::{TlsListener, acceptor};
use crate::{
    args::AccessArgs,
    exit::{Failure, Outcome},
};

pub(crate) const DEFAULT_LISTEN: &str = "127.0.0.1:7480";

pub(crate) struct Front {
    socket: TcpSocket,
    address: String,
    access: Access,
    tls: Option<SslAcceptor>,
}

fn cannot_listen(address: &str, error: std::io::Error) -> Failure {
    Failure::could_not(format!(
        "cannot listen on {address}: {error}. Stop what listens there, or choose another address with --listen."
    ))
}

impl Front {
    pub(crate) async fn bind(address: &str, token: Option<String>, args: &AccessArgs) -> Outcome<Self> {
        let resolved = tokio::net::lookup_host(address).await.ok().and_then(|mut found| found.next());
        let resolved =
            resolved.ok_or_else(|| Failure::usage(format!("--listen: write HOST:PORT, such as {DEFAULT_LISTEN}")))?;
        let tls = args
            .tls_cert
            .as_ref()
            .zip(args.tls_key.as_ref())
            .map(|(certificate, key)| acceptor(certificate, key))
            .transpose()?;
        let [admin, reader] = [&token, &args.read_token]
            .map(|token| token.as_ref().map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()));
        if reader.is_some() && (admin.is_none() || admin == reader) {
            return Err(Failure::usage(
                "--read-token needs a different --token beside it, for those who may change things",
            ));
        }
        if admin.is_some() && tls.is_none() && !resolved.ip().is_loopback() {
            tracing::warn!(
                "tokens travel to {address} unencrypted; give --tls-cert and --tls-key, or put a TLS proxy in front"
            );
        }
        let access = match admin {
            Some(admin) => Access::Tokens { admin, reader },
            None if resolved.ip().is_loopback() => Access::OwnUser(resolved),
            None => {
                return Err(Failure::usage(format!(
                    "to listen on {address}, beyond loopback, give --token or set MILLRACE_TOKEN"
                )));
            }
        };
        let bind = || {
            let socket = if resolved.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(resolved).map(|()| socket)
        };
        Ok(Self {
            socket: bind().map_err(|error| cannot_listen(address, error))?,
            address: address.to_owned(),
            access,
            tls,
        })
    }

    pub(super) async fn serve(self, api: Option<Router>) -> Outcome {
        let Self { socket, address, access, tls } = self;
        let serving = async {
            let listener = socket.listen(1024)?;
            tracing::info!(
                "listening on {}://{}",
                if tls.is_some() { "https" } else { "http" },
                listener.local_addr()?
            );
            // The system may have chosen the port.
            let access = if let Access::OwnUser(_) = access { Access::OwnUser(listener.local_addr()?) } else { access };
            let routes = guarded(millrace_telemetry::probes().merge(api.unwrap_or_default()), access);
            let routes = routes.into_make_service_with_connect_info::<SocketAddr>();
            match tls {
                // Only a tapped listener tells the caller's address.
                Some(acceptor) => axum::serve(TlsListener::new(listener, acceptor).tap_io(|_| ()), routes).await,
                None => axum::serve(listener, routes).await,
            }
        };
        serving.await.map_err(|error| cannot_listen(&address, error))
    }
}
