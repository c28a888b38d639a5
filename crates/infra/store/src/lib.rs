//! The store: definitions, leases, checkpoints and history, in the PostgreSQL schema `millrace`.

mod audit;
mod binding;
mod comparisons;
mod conflicts;
mod dropping;
mod edit;
mod jobs;
mod join_states;
mod lease;
mod link;
mod loads;
mod mailboxes;
mod migrations;
mod monitor;
mod node;
mod overview;
mod passthroughs;
mod plan;
mod plan_watch;
mod preflights;
mod pruning;
mod removal;
mod sharing;
mod supervisor;

use std::{
    borrow::Cow,
    sync::{Arc, PoisonError},
    time::Duration,
};

pub use audit::{Act, AuditFilter};
pub use binding::BoundQueue;
pub use comparisons::LastDiff;
pub use edit::Edit;
pub use jobs::StoredJob;
pub use join_states::JoinedRows;
pub use lease::{Lease, Save, Service};
pub use link::Link;
use link::{InTime, SESSION};
pub use loads::LoadState;
pub use mailboxes::Mailbox;
use millrace_model::{Fault, FaultCode, Id, Installation, Result};
use millrace_postgres_client::{
    Endpoint, Explain,
    sql::{LOCK_SCHEMA, SET_PRIVILEGES, create_schema},
};
pub use monitor::{NewSample, Round};
pub use node::{Node, Scope};
pub use overview::{Overview, WorkerState};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
pub use plan::{CapturePlan, DueStream, MatchedRules, Pending, Plan, StreamPlan};
pub use plan_watch::PlanWatch;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, PgPool, Postgres, Transaction, migrate::MigrateError};
pub use supervisor::{Work, supervise};

const CHANNEL: &str = "millrace";

#[derive(Clone)]
pub struct Store {
    link: Arc<Link>,
    how_to_drop: Arc<str>,
    pub installation: Installation,
}

impl Store {
    /// Connects, and brings the schema up to date.
    pub async fn open(endpoint: &Endpoint) -> Result<Self> {
        const LONGEST: Duration = Duration::from_secs(60);
        let opened = tokio::time::timeout(LONGEST, Self::set_up(endpoint)).await;
        opened.map_err(|_| FaultCode::StoreUnavailable.fault("the store does not answer"))?
    }

    /// Connects to a store that is there, and changes nothing. `None` if there is none.
    pub async fn peek(endpoint: &Endpoint) -> Result<Option<Self>> {
        const DOING: &str = "read the store";
        let options = link::reach(endpoint).await?;
        let mut connection = options.connect().await.doing("connect to the store")?;
        let exists = "SELECT EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = 'millrace' AND tablename = 'installation')";
        let mut id = None;
        if sqlx::query_scalar(exists).fetch_one(&mut connection).await.doing(DOING)? {
            id = Some(
                sqlx::query_scalar("SELECT id FROM millrace.installation")
                    .fetch_one(&mut connection)
                    .await
                    .doing(DOING)?,
            );
        }
        connection.close().await.doing(DOING)?;
        Ok(id.map(|id| Self::linked(endpoint, options, id)))
    }

    fn linked(endpoint: &Endpoint, options: sqlx::postgres::PgConnectOptions, id: String) -> Self {
        Self {
            how_to_drop: endpoint.how_to_drop_store().into(),
            link: Link::new(endpoint.clone(), options),
            installation: Installation(Id::from_stored(id)),
        }
    }

    async fn set_up(endpoint: &Endpoint) -> Result<Self> {
        let options = link::reach(endpoint).await?;
        let mut connection = options.connect().await.doing("connect to the store")?;
        let setup = format!("{SESSION}; {}", create_schema());
        sqlx::raw_sql("SET default_transaction_read_only = off")
            .execute(&mut connection)
            .await
            .doing("set up the store")?;
        sqlx::raw_sql(AssertSqlSafe(setup))
            .execute(&mut connection)
            .await
            .doing("create the store's schema millrace")?;
        match migrations::migrator().run_direct(None, &mut connection, false).await {
            Err(MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _)) => {
                Err(error).doing("set up the store")?
            }
            Err(error) => Err(Fault::new(
                FaultCode::VersionMismatch,
                format!("the store was set up by another version of Millrace: {error}"),
                "Run that version, or a newer one.",
            ))?,
            Ok(()) => {}
        }
        let privileges = AssertSqlSafe(format!("{LOCK_SCHEMA}; {SET_PRIVILEGES}"));
        sqlx::raw_sql(privileges).execute(&mut connection).await.doing("set up the store")?;
        let id = sqlx::query_scalar("SELECT id FROM installation")
            .fetch_one(&mut connection)
            .await
            .doing("read the store")?;
        connection.close().await.doing("set up the store")?;
        Ok(Self::linked(endpoint, options, id))
    }

    /// Returns once the store is another installation's, as it is after one has been lost and set up anew.
    pub async fn until_replaced(&self) -> Fault {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            let query = sqlx::query_scalar::<_, String>("SELECT id FROM installation");
            if query
                .fetch_one(&self.pool())
                .in_time(self, "read the store")
                .await
                .is_ok_and(|id| id != self.installation.0.as_str())
            {
                return replaced();
            }
        }
    }

    fn pool(&self) -> PgPool {
        self.link.pool.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Begins a change to the plan. Such changes take turns, and each wakes the services when it commits.
    async fn change_plan(&self) -> Result<Transaction<'static, Postgres>> {
        let mut transaction = self.pool().begin().in_time(self, "write to the store").await?;
        sqlx::query(
            "UPDATE installation SET revision = greatest(revision + 1, extract(epoch FROM clock_timestamp()) * 1000)
             RETURNING pg_notify($1, '')::text",
        )
        .bind(CHANNEL)
        .execute(&mut *transaction)
        .in_time(self, "write to the store")
        .await?;
        Ok(transaction)
    }

    /// A change to the plan that is one statement.
    async fn change_plan_by(&self, query: sqlx::query::Query<'_, Postgres, sqlx::postgres::PgArguments>) -> Result<()> {
        let mut transaction = self.change_plan().await?;
        query.execute(&mut *transaction).in_time(self, "write to the store").await?;
        transaction.commit().in_time(self, "write to the store").await
    }
}

fn replaced() -> Fault {
    Fault::new(FaultCode::StoreReplaced, "the store has been replaced by a new one", "Start this process again.")
}

/// Reads JSON that is made of what [`encode`] wrote.
fn decode<T: serde::de::DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_slice(&Cow::from(percent_decode_str(json))).map_err(|error| {
        Fault::new(
            FaultCode::VersionMismatch,
            format!("the store holds a record that this version cannot read, near byte {}", error.column()),
            "Run the same version of Millrace for all services.",
        )
    })
}

/// JSON in ASCII, so that the store can hold any name or key whatever its database's encoding.
/// JSON's own escapes would not do: `jsonb` converts them.
fn encode<T: serde::Serialize>(value: &T) -> String {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    let json = serde_json::to_string(value).expect("stored records have only string keys");
    let json = utf8_percent_encode(&json, ESCAPED).to_string();
    // `jsonb` refuses a NUL even when it is escaped.
    json.split(r"\\").map(|part| part.replace(r"\u0000", "%5Cu0000")).collect::<Vec<_>>().join(r"\\")
}

/// SQL that writes a `timestamptz` as RFC 3339 does.
fn rfc3339(column: &str) -> String {
    format!("to_char({column} AT TIME ZONE 'UTC', 'YYYY-MM-DD\"T\"HH24:MI:SS.US\"Z\"')")
}
