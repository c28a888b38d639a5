//! One connection to the site's database: its sink, and the site's own records in the same transaction.

use std::{path::PathBuf, sync::Arc};

use millrace_checkpoint::{Checkpoint, DestinationKind};
use millrace_connector::{Durability, SinkContext, SqlSession};
use millrace_mailbox::SiteTerms;
use millrace_model::{Fault, FaultCode, Id, Result, Secrets, Url, quote_literal, schema::number_for};
use millrace_postgres_sink::{PostgresSink, PostgresSinks};
use millrace_sql_sink::SqlSink;
use serde::{Serialize, de::DeserializeOwned};

use crate::triggers::Engine;

#[derive(Clone)]
pub enum Database {
    Sqlite(PathBuf),
    Postgres(Url, Arc<dyn Secrets>),
}

pub(crate) struct SiteConnection {
    pub sink: Box<dyn SqlSession>,
    pub checkpoint: Checkpoint,
    pub engine: Engine,
    /// The stream's id, which stays the same when a subscription is defined again.
    pub stream: String,
    is_open: bool,
}

pub(crate) fn unreadable() -> Fault {
    Fault::new(
        FaultCode::NewerFormat,
        "the site's own records were written by a newer version, or edited",
        "Run the version of Millrace that wrote them.",
    )
}

pub(crate) fn stream_id(installation: &Id, name: &str) -> String {
    format!("site{:08x}", number_for(&format!("{installation} {name}")))
}

impl SiteConnection {
    /// With an empty `name`, the connection is for the records that all streams share.
    pub(crate) async fn open(
        database: &Database,
        name: &str,
        installation: &Id,
        terms: &SiteTerms,
        epoch: u64,
    ) -> Result<Self> {
        let id = stream_id(installation, name);
        let stream = SinkContext {
            selection: terms.selection.clone(),
            rules: terms.ddl.clone(),
            trusted_owners: terms.trusted_owners.clone(),
            ..SinkContext::new(installation.clone(), Id::from_stored(id.clone()), name)
        };
        let (sink, engine): (Box<dyn SqlSession>, _) = match database {
            Database::Sqlite(path) => {
                (Box::new(SqlSink::new(millrace_sqlite_sink::open(path).await?, stream, epoch)), Engine::Sqlite)
            }
            Database::Postgres(url, secrets) => {
                let options = PostgresSinks { secrets: secrets.clone() }.reach(url, stream, epoch).await?;
                (Box::new(PostgresSink::connect(options).await?), Engine::Postgres)
            }
        };
        let mut connection = Self { sink, checkpoint: Checkpoint::default(), engine, stream: id, is_open: false };
        connection.claim().await.map(|()| connection)
    }

    async fn claim(&mut self) -> Result<()> {
        self.checkpoint = self.sink.claim().await?;
        self.checkpoint.policy.destination = DestinationKind::Tables;
        Ok(())
    }

    pub(crate) async fn create_records(&mut self) -> Result<()> {
        self.sink.query(&self.engine.records()).await.map(drop)
    }

    pub(crate) async fn has_changes(&mut self) -> Result<bool> {
        let found = self.sink.query(&format!("SELECT 1 FROM {} LIMIT 1", self.engine.table("site_changes"))).await?;
        self.sink.roll_back().await.map(|()| !found.is_empty())
    }

    /// From here to the commit, no application writes to a table that is uploaded. False if it had begun already.
    pub(crate) async fn begin(&mut self) -> Result<bool> {
        if std::mem::replace(&mut self.is_open, true) {
            return Ok(false);
        }
        self.sink.query(self.engine.applying(true)).await.map(|_| true)
    }

    pub(crate) async fn commit(&mut self) -> Result<()> {
        self.is_open = false;
        self.sink.query(self.engine.applying(false)).await?;
        self.sink.commit(&self.checkpoint, Durability::Now).await.map(|()| self.checkpoint.mark_saved())
    }

    pub(crate) async fn roll_back(&mut self) -> Result<()> {
        self.is_open = false;
        self.sink.roll_back().await?;
        self.claim().await
    }

    fn of_kind(&self, kind: &str) -> String {
        format!("{} WHERE stream = '{}' AND kind = '{kind}'", self.engine.table("site"), self.stream)
    }

    async fn bodies<T: DeserializeOwned>(&mut self, rows: String) -> Result<Vec<T>> {
        let found = self.sink.query(&format!("SELECT body FROM {rows}")).await?;
        found.iter().map(|row| serde_json::from_str(&row[0]).map_err(|_| unreadable())).collect()
    }

    pub(crate) async fn read<T: DeserializeOwned>(&mut self, kind: &str) -> Result<Vec<T>> {
        self.bodies(self.of_kind(kind)).await
    }

    pub(crate) async fn read_one<T: DeserializeOwned>(&mut self, kind: &str, key: &str) -> Result<Option<T>> {
        Ok(self.bodies(format!("{} AND name = {}", self.of_kind(kind), quote_literal(key))).await?.pop())
    }

    pub(crate) async fn clear(&mut self, kind: &str) -> Result<()> {
        self.sink.query(&format!("DELETE FROM {}", self.of_kind(kind))).await.map(drop)
    }

    /// `None` deletes a record.
    pub(crate) async fn write<T: Serialize>(
        &mut self,
        kind: &str,
        records: impl IntoIterator<Item = (String, Option<T>)>,
    ) -> Result<()> {
        let mut records = records.into_iter().peekable();
        let table = self.engine.table("site");
        while records.peek().is_some() {
            let mut rows = Vec::new();
            let mut gone = Vec::new();
            for (key, body) in records.by_ref().take(200) {
                match body.map(|body| serde_json::to_string(&body).expect("records have only plain keys")) {
                    Some(json) => rows.push(format!(
                        "('{}', '{kind}', {}, {})",
                        self.stream,
                        quote_literal(&key),
                        quote_literal(&json)
                    )),
                    None => gone.push(quote_literal(&key)),
                }
            }
            if !gone.is_empty() {
                self.sink
                    .query(&format!("DELETE FROM {} AND name IN ({})", self.of_kind(kind), gone.join(",")))
                    .await?;
            }
            if !rows.is_empty() {
                let replace = "ON CONFLICT (stream, kind, name) DO UPDATE SET body = excluded.body";
                self.sink.query(&format!("INSERT INTO {table} VALUES {} {replace}", rows.join(","))).await?;
            }
        }
        Ok(())
    }
}
