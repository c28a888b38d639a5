//! Reaching a server: one reading of the URL and of `sslmode`, for all three kinds of client.

mod endpoint;
mod session;
mod socket;

use millrace_model::{Fault, Result};
use sqlx::{
    ConnectOptions, PgConnection,
    postgres::{PgConnectOptions, PgSslMode},
};

pub use endpoint::Endpoint;
use endpoint::SslMode;
use session::INVALID_PASSWORD;
pub(crate) use session::{Copied, Session, TextRow};
pub(crate) use socket::LOCAL_REPLICATION_BUFFER;
use socket::{Purpose, SocketError};

use crate::{
    error::{DbError, Explain, INSUFFICIENT_PRIVILEGE},
    sql::{PIN_SETTINGS, run},
};

const OLDEST_VERSION: u32 = 140_000;
const PROTOCOL_VIOLATION: &str = "08P01";

enum Failure {
    Socket(SocketError),
    Login(DbError),
}

/// A server that has let Millrace in, and the way in which it did.
#[derive(Clone)]
pub struct Server {
    endpoint: Endpoint,
    tls: bool,
    root: Option<Vec<u8>>,
    /// As in `server_version_num`.
    pub(crate) version: u32,
}

impl Server {
    /// Logs in once, so that what is wrong with the URL, the server or the way there is named.
    pub async fn reach(endpoint: &Endpoint) -> Result<Self> {
        let (mut session, mut server) =
            Self::negotiate(endpoint).await.map_err(|failure| explain(endpoint, failure))?;
        let rows =
            session.query("SELECT pg_catalog.pg_backend_pid(), pg_catalog.current_setting('server_version_num')").await;
        let rows = rows.doing(&format!("query {endpoint}"))?;
        let number = |column: usize| rows.first()?.get(column)?.as_ref()?.parse::<i32>().ok();
        let pooled = number(0) != Some(session.announced_pid);
        session.close().await;
        server.version = number(1).unwrap_or(0) as u32;
        if pooled && !endpoint.session_proxy {
            return Err(pooler_in_the_way(endpoint));
        }
        if server.version < OLDEST_VERSION {
            let cause = format!("{endpoint} runs PostgreSQL {}", server.version / 10_000);
            return Err(Fault::setup(cause, "Millrace needs PostgreSQL 14 or later: upgrade that server."));
        }
        Ok(server)
    }

    async fn negotiate(endpoint: &Endpoint) -> Result<(Session, Server), Failure> {
        let attempts: &[bool] = match endpoint.ssl_mode {
            _ if endpoint.is_socket() => &[false],
            SslMode::Disable => &[false],
            SslMode::Allow => &[false, true],
            SslMode::Prefer => &[true, false],
            SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => &[true],
        };
        // A refused login says more than a server without TLS, and a wrong password says most.
        let weight = |failure: &Failure| match failure {
            Failure::Socket(_) => 0,
            Failure::Login(error) => 1 + u8::from(!error.is("28000")),
        };
        let mut failures = Vec::new();
        for &tls in attempts {
            let mut server = Server { endpoint: endpoint.clone(), tls, root: None, version: 0 };
            match server.log_in("millrace", Purpose::Statements).await {
                Ok((session, root)) => {
                    server.root = root;
                    return Ok((session, server));
                }
                Err(failure @ Failure::Socket(SocketError::Network(_))) if failures.is_empty() => return Err(failure),
                Err(failure) => failures.push(failure),
            }
        }
        Err(failures.into_iter().max_by_key(weight).expect("there is an attempt"))
    }

    async fn log_in(&self, application: &str, purpose: Purpose) -> Result<(Session, Option<Vec<u8>>), Failure> {
        let mut parameters = vec![("application_name", application)];
        parameters.extend((purpose == Purpose::Replication).then_some(("replication", "database")));
        self.in_time(async {
            let socket = socket::open(&self.endpoint, self.tls, purpose).await.map_err(Failure::Socket)?;
            Ok((
                Session::log_in(socket.stream, &self.endpoint, &parameters).await.map_err(Failure::Login)?,
                socket.root,
            ))
        })
        .await
    }

    async fn in_time<T>(&self, connecting: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let late = |_| Failure::Socket(SocketError::Network(std::io::ErrorKind::TimedOut.into()));
        tokio::time::timeout(self.endpoint.connect_timeout, connecting).await.map_err(late)?
    }

    pub(crate) fn has_fixes_of_may_2025(&self) -> bool {
        [140_018, 150_013, 160_009, 170_005]
            .iter()
            .all(|fixed| self.version / 10_000 != fixed / 10_000 || self.version >= *fixed)
    }

    /// A bare session for statements.
    pub(crate) async fn session(&self, application: &str) -> Result<Session> {
        let (mut session, _) =
            self.log_in(application, Purpose::Statements).await.map_err(|failure| explain(&self.endpoint, failure))?;
        session.query(PIN_SETTINGS).await.doing("pin the session's settings")?;
        Ok(session)
    }

    pub(crate) fn user(&self) -> &str {
        &self.endpoint.user
    }

    pub(crate) async fn replication_session(&self, application: &str) -> Result<Session> {
        let (mut session, _) = self
            .log_in(application, Purpose::Replication)
            .await
            .map_err(|failure| explain_replication(&self.endpoint, failure))?;
        session.query(PIN_SETTINGS).await.doing("pin the session's settings")?;
        Ok(session)
    }

    /// For sqlx, which is told the outcome of the negotiation rather than make its own.
    pub fn options(&self, application: &str) -> Result<PgConnectOptions> {
        let endpoint = &self.endpoint;
        let mode = match (&self.root, self.tls) {
            (_, false) => PgSslMode::Disable,
            (None, true) => PgSslMode::Require,
            (Some(_), true) if endpoint.ssl_mode == SslMode::VerifyFull => PgSslMode::VerifyFull,
            (Some(_), true) => PgSslMode::VerifyCa,
        };
        let mut options = PgConnectOptions::new_without_pgpass()
            .host(&endpoint.host)
            .port(endpoint.port)
            .username(&endpoint.user)
            .password(endpoint.password.as_deref().unwrap_or_default())
            .database(&endpoint.database)
            .application_name(application)
            .extra_float_digits(None)
            .ssl_mode(mode)
            .disable_statement_logging();
        let settings = endpoint.options.iter().flat_map(|options| options.split_whitespace());
        options = options.options(
            settings.filter_map(|word| word.trim_start_matches("-c").trim_start_matches("--").split_once('=')),
        );
        if let Some(root) = &self.root {
            options = options.ssl_root_cert_from_pem(root.clone());
        }
        if let (Some((certificate, key)), true) = (&endpoint.client_certificate, self.tls) {
            let key = socket::key_as_pkcs8(key).map_err(|error| explain(endpoint, Failure::Socket(error)))?;
            options = options.ssl_client_cert(certificate).ssl_client_key_from_pem(key);
        }
        Ok(options)
    }

    pub(crate) async fn connection(&self, application: &str) -> Result<PgConnection> {
        let options = self.options(application)?;
        let connecting = async { options.connect().await.map_err(|error| Failure::Login(error.into())) };
        let mut connection = self.in_time(connecting).await.map_err(|failure| explain(&self.endpoint, failure))?;
        run(&mut connection, PIN_SETTINGS).await.doing("pin the session's settings")?;
        Ok(connection)
    }

    /// A connection that can have many statements in flight.
    pub(crate) async fn pipeline(&self, application: &str) -> Result<tokio_postgres::Client> {
        let endpoint = &self.endpoint;
        let mut config = tokio_postgres::Config::new();
        config.user(&endpoint.user).dbname(&endpoint.database).application_name(application);
        config.password(endpoint.password.as_deref().unwrap_or_default());
        config.options(endpoint.options.as_deref().unwrap_or_default());
        // The socket is already as secure as the URL asks.
        config.ssl_mode(tokio_postgres::config::SslMode::Disable);
        let connecting = async {
            let socket = socket::open(endpoint, self.tls, Purpose::Statements).await.map_err(Failure::Socket)?;
            config.connect_raw(socket.stream, tokio_postgres::NoTls).await.map_err(|error| Failure::Login(error.into()))
        };
        let (client, connection) = self.in_time(connecting).await.map_err(|failure| explain(endpoint, failure))?;
        tokio::spawn(connection);
        client.batch_execute(PIN_SETTINGS).await.doing("pin the session's settings")?;
        Ok(client)
    }
}

fn pooler_in_the_way(endpoint: &Endpoint) -> Fault {
    Fault::setup(
        format!("{endpoint} is a connection pooler or proxy, and Millrace needs sessions of its own"),
        "Use the server's direct address (on hosted services, the direct or unpooled one). \
         If the proxy passes each session through whole, add proxy=session to the URL.",
    )
}

fn explain(endpoint: &Endpoint, failure: Failure) -> Fault {
    let cause = |why: &dyn std::fmt::Display| format!("cannot connect to {endpoint}: {why}");
    let unreachable = |why: &dyn std::fmt::Display| Fault {
        remedy: "Check the host and port in the URL, that the server is running, and that no firewall is in the way."
            .into(),
        ..Fault::passing(cause(why))
    };
    let error = match failure {
        Failure::Socket(SocketError::Network(error)) => return unreachable(&error),
        Failure::Socket(SocketError::NoTls) => {
            return Fault::setup(
                cause(&"the server does not offer TLS"),
                "Set ssl = on there, or lower sslmode in the URL.",
            );
        }
        Failure::Socket(SocketError::Tls(why)) => {
            let remedy = "Point sslrootcert at the authority that signed the server's certificate, and for verify-full use a host name that it lists.";
            return Fault::setup(cause(&why), remedy);
        }
        Failure::Login(error) => error,
    };
    let remedy = match error.code.as_deref() {
        None => return unreachable(&error.message),
        Some(PROTOCOL_VIOLATION) if error.message.contains("startup parameter") => return pooler_in_the_way(endpoint),
        Some(INVALID_PASSWORD) => "Correct the user or the password in the URL, or the secret that it refers to.",
        Some("28000") => "Check the user and sslmode in the URL, and that pg_hba.conf admits this user from this host.",
        Some("3D000") => "Create the database, or correct its name in the URL.",
        _ if error.is_passing() => return Fault::passing(cause(&error.message)),
        _ => "Check the URL, and that this user may connect to this database.",
    };
    Fault::setup(cause(&error.message), remedy)
}

fn explain_replication(endpoint: &Endpoint, failure: Failure) -> Fault {
    let role = millrace_model::quote_identifier(&endpoint.user);
    match failure {
        // Hosted services grant this in their own ways, so only trying tells.
        Failure::Login(error) if error.is(INSUFFICIENT_PRIVILEGE) => Fault::setup(
            format!("the role {role} may not read the log of {endpoint}: {}", error.message),
            format!("Run ALTER ROLE {role} REPLICATION; on Amazon RDS and Aurora, GRANT rds_replication TO {role}."),
        ),
        Failure::Login(error) if error.message.contains("max_wal_senders") => Fault::setup(
            format!("{endpoint} has no free WAL sender: {}", error.message),
            "Raise max_wal_senders and restart the server; Millrace needs one, and a second during a load.",
        ),
        other => explain(endpoint, other),
    }
}
