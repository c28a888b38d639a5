//! SQLite as a destination. Values are bound, since its reading of a number's text is not always exact.

mod catalog;
mod dialect;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use dialect::Sqlite;
use futures_util::{StreamExt, TryStreamExt, future::BoxFuture};
use millrace_checkpoint::DestinationKind;
use millrace_config::Destination;
use millrace_connector::{
    INSPECTION_EPOCH, Sink, SinkConnector, SinkContext, SinkInspector, SwitchoverTask, files_dir,
};
use millrace_model::{Fault, FaultCode, Id, Result};
use millrace_sql_sink::{Cell, DbError, Dialect, Driver, Problem, Rows, Sql, SqlSink, Table};
use sqlx::{
    AssertSqlSafe, ConnectOptions, Row, SqliteConnection, TypeInfo, ValueRef,
    query::Query,
    sqlite::{SqliteArguments, SqliteConnectOptions, SqliteJournalMode, SqliteRow, SqliteSynchronous},
};

/// How long a connection waits for another writer.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

struct Connection {
    connection: SqliteConnection,
    options: SqliteConnectOptions,
}

fn classify(error: sqlx::Error) -> DbError {
    const DUPLICATES: [i32; 3] = [1555, 2067, 2579];
    let Some((code, message)) = error
        .as_database_error()
        .and_then(|database_error| Some((database_error.code()?.parse::<i32>().ok()?, database_error.message())))
    else {
        return DbError::new(Problem::Transient, error);
    };
    let problem = match code & 0xff {
        _ if DUPLICATES.contains(&code) => Problem::Duplicate,
        // Locks, memory, interruptions, the disk's errors and a full disk.
        5..=7 | 9 | 10 | 13 | 15 => Problem::Transient,
        18 => Problem::TooLong,
        3 | 8 | 14 => Problem::Privilege,
        _ => Problem::Other,
    };
    DbError::reported(problem, message, None)
}

/// Creates the file if need be. In WAL mode, readers see whole transactions and block no writer.
pub async fn open(path: &Path) -> Result<Box<dyn Driver>> {
    path.parent().map(std::fs::create_dir_all).transpose().map_err(|error| {
        Fault::new(
            FaultCode::StorageFailed,
            format!("could not create the folder of {}: {error}", path.display()),
            "Name another with --files-dir.",
        )
    })?;
    let options = SqliteConnectOptions::new()
        .filename(path)
        .create_if_missing(true)
        .busy_timeout(BUSY_TIMEOUT)
        .foreign_keys(false);
    let options =
        options.journal_mode(SqliteJournalMode::Wal).synchronous(SqliteSynchronous::Full).statement_cache_capacity(32);
    // The driver's statement log would show users' values.
    Connection::open(
        options.pragma("cache_size", "-8000").pragma("journal_size_limit", "67108864").disable_statement_logging(),
    )
    .await
}

/// Leaves the file and its journal mode as they are.
pub async fn open_to_read(path: &Path) -> Result<Box<dyn Driver>> {
    Connection::open(
        SqliteConnectOptions::new()
            .filename(path)
            .read_only(true)
            .busy_timeout(BUSY_TIMEOUT)
            .disable_statement_logging(),
    )
    .await
}

/// Moves what no reader still needs from SQLite's WAL into the file itself, which may be copied without its WAL.
pub async fn checkpoint(path: &Path) -> Result<()> {
    let done = open(path).await?.execute(vec!["PRAGMA wal_checkpoint(PASSIVE)".into()]).await;
    done.map(drop).map_err(|error| error.fault(&format!("write {}", path.display())))
}

fn bound(Sql { text, values }: Sql) -> Query<'static, sqlx::Sqlite, SqliteArguments> {
    // A statement that recurs has bind parameters.
    let query = sqlx::query(AssertSqlSafe(text)).persistent(!values.is_empty());
    values.into_iter().fold(query, |query, value| match value {
        Cell::Null => query.bind(None::<i64>),
        Cell::Int(number) => query.bind(number),
        Cell::Float(number) => query.bind(number),
        Cell::Decimal(digits) => query.bind(digits),
        Cell::Text(text) => query.bind(text.into_owned()),
        Cell::Bytes(bytes) => query.bind(bytes.into_owned()),
    })
}

fn cells(row: SqliteRow) -> Result<Vec<Cell<'static>>, sqlx::Error> {
    let cell = |at| {
        let value = row.try_get_raw(at)?;
        Ok(match value.type_info().name() {
            _ if value.is_null() => Cell::Null,
            "INTEGER" => Cell::Int(row.try_get_unchecked(at)?),
            "REAL" => Cell::Float(row.try_get_unchecked(at)?),
            "BLOB" => Cell::Bytes(row.try_get_unchecked::<Vec<u8>, _>(at)?.into()),
            _ => Cell::Text(String::from_utf8_lossy(row.try_get_unchecked(at)?).into_owned().into()),
        })
    };
    (0..row.len()).map(cell).collect()
}

impl Connection {
    async fn open(options: SqliteConnectOptions) -> Result<Box<dyn Driver>> {
        let connection = options.connect().await.map_err(classify).map_err(|error| {
            let fault = error.fault(&format!("open {}", options.get_filename().display()));
            let remedy =
                "Let Millrace write to that file and its folder, or move a file that is no SQLite database away.";
            if fault.is_transient() { fault } else { Fault { remedy: remedy.into(), ..fault } }
        })?;
        Ok(Box::new(Self { connection, options }))
    }

    /// NULL becomes an empty string.
    async fn texts(&mut self, query: &str, values: &[&str]) -> Result<Vec<Vec<String>>, DbError> {
        let query =
            Sql { text: query.into(), values: values.iter().map(|text| Cell::text(text).into_owned()).collect() };
        self.rows(query).map_ok(|row| row.iter().map(Cell::show).collect()).try_collect().await
    }
}

#[async_trait]
impl Driver for Connection {
    fn dialect(&self) -> Arc<dyn Dialect> {
        Arc::new(Sqlite)
    }

    fn connect_again(&self) -> BoxFuture<'static, Result<Box<dyn Driver>>> {
        Box::pin(Self::open(self.options.clone()))
    }

    async fn execute(&mut self, statements: Vec<Sql>) -> Result<u64, DbError> {
        let mut found = 0;
        for statement in statements {
            found += bound(statement).execute(&mut self.connection).await.map_err(classify)?.rows_affected();
        }
        Ok(found)
    }

    fn rows(&mut self, query: Sql) -> Rows<'_> {
        bound(query).fetch(&mut self.connection).map(|row| row.and_then(cells).map_err(classify)).boxed()
    }

    async fn describe(&mut self, table: &str) -> Result<Option<Table>, DbError> {
        self.describe_table(table).await
    }

    async fn version(&mut self, _: &str) -> Result<String, DbError> {
        Ok(self.texts("PRAGMA schema_version", &[]).await?.concat().concat())
    }
}

/// Opens SQLite destinations.
pub struct SqliteSinks {
    /// The folder that SQLite URLs are relative to.
    pub files: PathBuf,
}

#[async_trait]
impl SinkConnector for SqliteSinks {
    fn kind(&self) -> DestinationKind {
        DestinationKind::Tables
    }

    fn memory(&self, usual: usize) -> usize {
        usual
    }

    async fn open(&self, settings: &Destination, context: SinkContext, epoch: u64) -> Result<Box<dyn Sink>> {
        let path = files_dir(&self.files).join(settings.url.file_name().unwrap_or_default());
        Ok(Box::new(SqlSink::new(open(&path).await?, context, epoch)))
    }

    async fn inspect(&self, settings: &Destination, context: SinkContext) -> Result<Option<Box<dyn SinkInspector>>> {
        let path = self.files.join(settings.url.file_name().unwrap_or_default());
        if !path.exists() {
            return Ok(None);
        }
        Ok(Some(Box::new(SqlSink::new(open_to_read(&path).await?, context, INSPECTION_EPOCH))))
    }

    fn switchover_sql(&self, _: SwitchoverTask, _: &Id) -> Option<String> {
        None
    }
}
