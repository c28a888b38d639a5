//! MySQL and MariaDB as destinations. Values travel as constants, many rows and many statements to a round trip.

mod catalog;
mod dialect;
mod types;
mod watch;

use std::{str::FromStr, sync::Arc, time::Duration};

use async_trait::async_trait;
use dialect::MySql;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, future::BoxFuture};
use millrace_checkpoint::DestinationKind;
use millrace_config::Destination;
use millrace_connector::{INSPECTION_EPOCH, Sink, SinkConnector, SinkContext, SinkInspector, SwitchoverTask};
use millrace_model::{Fault, FaultCode, Id, Result, Secrets, Url};
use millrace_sql_sink::{Cell, Column, DbError, Dialect, Driver, Problem, Rows, Sql, SqlSink, Table};
use sqlx::{
    AssertSqlSafe, ConnectOptions, MySqlConnection, Row,
    mysql::{MySqlConnectOptions, MySqlDatabaseError, MySqlRow},
};

const URL_REMEDY: &str = "Write it as mysql://USER:PASSWORD@HOST:PORT/DATABASE.";
const PARAMETERS: [&str; 5] = ["ssl-mode", "ssl-ca", "ssl-cert", "ssl-key", "socket"];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Several statements go in one packet up to this size.
const PACKET_BYTES: usize = 512 << 10;

/// Strict, so that what slips past Millrace's own checks fails too. Triggers can tell its writes by `@millrace`.
const SESSION: &str = "
    SET NAMES utf8mb4;
    SET sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION', time_zone = '+00:00', autocommit = 1,
        foreign_key_checks = 0, unique_checks = 1, sql_safe_updates = 0, sql_auto_is_null = 0, completion_type = 0,
        sql_select_limit = 18446744073709551615, wait_timeout = 31536000, net_write_timeout = 3600, lock_wait_timeout = 1, @millrace = 1;
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";

struct Connection {
    connection: MySqlConnection,
    options: MySqlConnectOptions,
    id: u64,
    dialect: Arc<MySql>,
    longest_packet: usize,
}

fn classify(error: sqlx::Error) -> DbError {
    let Some(error) = error.as_database_error().and_then(|error| error.try_downcast_ref::<MySqlDatabaseError>()) else {
        let is_permanent = matches!(error, sqlx::Error::Tls(_) | sqlx::Error::Configuration(_))
            || matches!(&error, sqlx::Error::Protocol(why) if why.contains("authentication plugin"));
        return DbError::new(if is_permanent { Problem::Other } else { Problem::Transient }, error);
    };
    let problem = match error.number() {
        1062 | 1586 => Problem::Duplicate,
        1044 | 1045 | 1095 | 1142 | 1143 | 1227 | 1370 | 1698 => Problem::Privilege,
        // Full disks and tables, shortages, shutdowns, lost connections, locks, interruptions, and a server that only reads.
        1020
        | 1021
        | 1026
        | 1030
        | 1037..=1041
        | 1047
        | 1053
        | 1114
        | 1135
        | 1152
        | 1158..=1161
        | 1180
        | 1203
        | 1205
        | 1206
        | 1213
        | 1226
        | 1290
        | 1317
        | 1412
        | 1613
        | 1614
        | 1637
        | 1792
        | 1836
        | 1927
        | 1969
        | 3024
        | 4031 => Problem::Transient,
        _ => Problem::Other,
    };
    DbError::reported(problem, error.message(), error.code())
}

pub async fn connect(url: &Url, secrets: &dyn Secrets) -> Result<Box<dyn Driver>> {
    let text = url.resolve(secrets)?;
    let malformed = |why: &str| Fault::new(FaultCode::InvalidUrl, format!("the URL {url} {why}"), URL_REMEDY);
    // The driver would ignore a mistyped parameter, and with it a demand for TLS.
    let keys =
        text.split_once('?').into_iter().flat_map(|(_, query)| query.split('&')).map(|pair| pair.split('=').next());
    if keys.flatten().any(|key| !PARAMETERS.contains(&key)) {
        return Err(malformed(&format!("has a parameter other than {}", PARAMETERS.join(", "))));
    }
    let options = MySqlConnectOptions::from_str(&text).map_err(|_| malformed("cannot be read"))?;
    // The driver alone would ignore the certificate authority, and TLS altogether if the server offers none.
    let is_implied = text.contains("ssl-ca=") && !text.contains("ssl-mode=");
    let options = if is_implied { options.ssl_mode(sqlx::mysql::MySqlSslMode::VerifyCa) } else { options };
    options.get_database().ok_or_else(|| malformed("names no database"))?;
    // The driver's statement log would show users' values.
    Connection::open(options.disable_statement_logging()).await
}

fn cells(row: MySqlRow) -> Result<Vec<Cell<'static>>, sqlx::Error> {
    let cell =
        |at| Ok(row.try_get_unchecked::<Option<Vec<u8>>, _>(at)?.map_or(Cell::Null, |bytes| Cell::Bytes(bytes.into())));
    (0..row.len()).map(cell).collect()
}

impl Connection {
    async fn open(options: MySqlConnectOptions) -> Result<Box<dyn Driver>> {
        let doing = format!("connect to {}:{}", options.get_host(), options.get_port());
        let opening = async {
            let late =
                |_| DbError::new(Problem::Transient, format!("no answer within {} seconds", CONNECT_TIMEOUT.as_secs()));
            let connection =
                tokio::time::timeout(CONNECT_TIMEOUT, options.connect()).await.map_err(late)?.map_err(classify)?;
            let mut session = Self {
                connection,
                options: options.clone(),
                id: 0,
                dialect: Arc::new(MySql::new(true, false)),
                longest_packet: usize::MAX,
            };
            session.reset().await?;
            let found = session
                .texts("SELECT @@version LIKE '%MariaDB%', @@max_allowed_packet, @@lower_case_table_names, CONNECTION_ID()")
                .await?
                .concat();
            session.id = found[3].parse().unwrap_or_default();
            session.longest_packet = found[1].parse().unwrap_or(usize::MAX);
            session.dialect = Arc::new(MySql::new(found[0] == "1", found[2] != "0"));
            let time_limit = if found[0] == "1" { "max_statement_time" } else { "max_execution_time" };
            session.send(format!("SET {time_limit} = 0")).await?;
            Ok(Box::new(session) as Box<dyn Driver>)
        };
        opening.await.map_err(|error: DbError| match error.problem {
            Problem::Transient => error.fault(&doing),
            _ => Fault {
                remedy: "Check the URL's user, password, database and TLS settings.".into(),
                ..error.fault(&doing)
            },
        })
    }

    async fn send(&mut self, statements: String) -> Result<u64, DbError> {
        // The server would close the connection. A packet begins with its command.
        if statements.len() + 1 >= self.longest_packet {
            let why = format!(
                "its statement has {} bytes, and max_allowed_packet is {}",
                statements.len(),
                self.longest_packet
            );
            return Err(DbError::new(Problem::TooLong, why));
        }
        let sending = sqlx::raw_sql(AssertSqlSafe(statements)).execute(&mut self.connection).map_err(classify);
        watch::guard(&self.options, self.id, sending).await.map(|done| done.rows_affected())
    }

    /// The rows of several statements. NULL becomes an empty string.
    async fn texts(&mut self, queries: &str) -> Result<Vec<Vec<String>>, DbError> {
        self.rows(queries.into()).map_ok(|row| row.iter().map(Cell::show).collect()).try_collect().await
    }
}

#[async_trait]
impl Driver for Connection {
    fn dialect(&self) -> Arc<dyn Dialect> {
        self.dialect.clone()
    }

    fn connect_again(&self) -> BoxFuture<'static, Result<Box<dyn Driver>>> {
        Box::pin(Self::open(self.options.clone()))
    }

    async fn execute(&mut self, statements: Vec<Sql>) -> Result<u64, DbError> {
        let mut found = 0;
        let mut packet = String::new();
        for Sql { text, .. } in statements {
            if !packet.is_empty() && packet.len() + text.len() > PACKET_BYTES {
                found += self.send(std::mem::take(&mut packet)).await?;
            }
            packet = if packet.is_empty() { text } else { packet + ";" + &text };
        }
        Ok(found + if packet.is_empty() { 0 } else { self.send(packet).await? })
    }

    fn rows(&mut self, query: Sql) -> Rows<'_> {
        let rows = sqlx::raw_sql(AssertSqlSafe(query.text)).fetch(&mut self.connection);
        let rows = rows.map(|row| row.and_then(cells).map_err(classify));
        let options = &self.options;
        let id = self.id;
        let next = move |mut rows| async move {
            let row = watch::guard(options, id, TryStreamExt::try_next(&mut rows)).await?;
            Ok(row.map(|row| (row, rows)))
        };
        futures_util::stream::try_unfold(rows, next).boxed()
    }

    async fn describe(&mut self, table: &str) -> Result<Option<Table>, DbError> {
        self.describe_table(table).await
    }

    async fn version(&mut self, table: &str) -> Result<String, DbError> {
        self.table_version(table).await
    }

    async fn parameters(&mut self, procedure: &str) -> Result<Option<Vec<Column>>, DbError> {
        self.describe_procedure(procedure).await
    }

    async fn lock(&mut self, name: &str, evict: bool) -> Result<(), DbError> {
        let name = self.dialect.text(name);
        let holder =
            self.texts(&format!("SELECT nullif(IS_USED_LOCK({name}), CONNECTION_ID())")).await?.concat().concat();
        if let Some(id) = holder.parse::<u64>().ok().filter(|_| evict) {
            // That session may have ended by itself. If it cannot be ended, the wait below says so.
            let _ = self.send(format!("KILL {id}")).await;
        }
        match &*self.texts(&format!("SELECT GET_LOCK({name}, 30)")).await?.concat().concat() {
            "1" => Ok(()),
            _ => Err(DbError::new(Problem::Transient, format!("the session {holder} still holds the lock {name}"))),
        }
    }

    async fn unlock(&mut self, name: &str) -> Result<(), DbError> {
        self.send(format!("DO RELEASE_LOCK({})", self.dialect.text(name))).await.map(drop)
    }

    async fn reset(&mut self) -> Result<(), DbError> {
        let database = self.dialect.quote(self.options.get_database().unwrap_or_default());
        self.send(format!("{SESSION}; USE {database}")).await.map(drop)
    }
}

/// Opens MySQL and MariaDB destinations.
pub struct MySqlSinks {
    pub secrets: Arc<dyn Secrets>,
}

#[async_trait]
impl SinkConnector for MySqlSinks {
    fn kind(&self) -> DestinationKind {
        DestinationKind::Tables
    }

    fn memory(&self, usual: usize) -> usize {
        usual
    }

    async fn open(&self, settings: &Destination, context: SinkContext, epoch: u64) -> Result<Box<dyn Sink>> {
        Ok(Box::new(SqlSink::new(connect(&settings.url, &*self.secrets).await?, context, epoch)))
    }

    async fn inspect(&self, settings: &Destination, context: SinkContext) -> Result<Option<Box<dyn SinkInspector>>> {
        Ok(Some(Box::new(SqlSink::new(connect(&settings.url, &*self.secrets).await?, context, INSPECTION_EPOCH))))
    }

    fn switchover_sql(&self, _: SwitchoverTask, _: &Id) -> Option<String> {
        None
    }
}
