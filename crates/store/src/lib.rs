//! The store: definitions, leases, checkpoints and history, in the PostgreSQL schema `millrace`.

mod binding;
mod comparisons;
mod conflicts;
mod edit;
mod inquiries;
mod jobs;
mod lease;
mod loads;
mod node;
mod overview;
mod passthroughs;
mod plan;
mod removal;
mod supervisor;

use std::{borrow::Cow, time::Duration};

use millrace_model::{Fault, Id, Installation, Result};
use millrace_postgres::{Endpoint, Explain, Server, create_schema};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, PgPool, Postgres, Transaction,
    migrate::MigrateError,
    postgres::{PgConnectOptions, PgPoolOptions},
};

pub use binding::BoundQueue;
pub use comparisons::LastDiff;
pub use edit::Edit;
pub use jobs::StoredJob;
pub use lease::{Lease, Save, Service};
pub use loads::LoadState;
pub use node::{Node, Scope};
pub use overview::{Overview, WorkerState};
pub use plan::{CapturePlan, Pending, Plan, StreamPlan};
pub use supervisor::{Work, supervise};

const CHANNEL: &str = "millrace";

/// A process frozen in a transaction must not hold the others up for long, and a checkpoint must
/// be on disk before it is confirmed to a source.
const SESSION: &str = "SET search_path = millrace; SET default_transaction_read_only = off;
    SET default_transaction_isolation = 'read committed'; SET idle_in_transaction_session_timeout = '10s';
    SET statement_timeout = '30s'; SET client_min_messages = error; SET jit = off;
    SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off'";

#[derive(Clone)]
pub struct Store {
    pool: PgPool,
    options: PgConnectOptions,
    pub installation: Installation,
}

fn pool(options: PgConnectOptions, connections: u32) -> PgPool {
    PgPoolOptions::new()
        .max_connections(connections)
        .acquire_timeout(Duration::from_secs(5))
        .idle_timeout(Duration::from_secs(30))
        .after_connect(|connection, _| Box::pin(async { sqlx::raw_sql(SESSION).execute(connection).await.map(drop) }))
        .connect_lazy_with(options)
}

impl Store {
    /// Connects, and brings the schema up to date.
    pub async fn open(endpoint: &Endpoint) -> Result<Self> {
        let options = Server::reach(endpoint).await?.options("millrace_store")?;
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
        match sqlx::migrate!("../../migrations").run_direct(None, &mut connection, false).await {
            Err(MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _)) => {
                Err(error).doing("set up the store")?
            }
            Err(error) => Err(Fault::setup(
                format!("the store was set up by another version of Millrace: {error}"),
                "Run that version, or a newer one.",
            ))?,
            Ok(()) => {}
        }
        let id = sqlx::query_scalar("SELECT id FROM installation")
            .fetch_one(&mut connection)
            .await
            .doing("read the store")?;
        connection.close().await.doing("set up the store")?;
        Ok(Self { pool: pool(options.clone(), 4), options, installation: Installation(Id::from_stored(id)) })
    }

    /// Begins a change to the plan. Such changes take turns, and each wakes the services when it commits.
    async fn change_plan(&self) -> Result<Transaction<'static, Postgres>> {
        let mut transaction = self.pool.begin().await.doing("write to the store")?;
        sqlx::query("UPDATE installation SET revision = revision + 1 RETURNING pg_notify($1, '')::text")
            .bind(CHANNEL)
            .execute(&mut *transaction)
            .await
            .doing("write to the store")?;
        Ok(transaction)
    }

    /// A change to the plan that is one statement.
    async fn change_plan_by(&self, query: sqlx::query::Query<'_, Postgres, sqlx::postgres::PgArguments>) -> Result<()> {
        let mut transaction = self.change_plan().await?;
        query.execute(&mut *transaction).await.doing("write to the store")?;
        transaction.commit().await.doing("write to the store")
    }
}

/// Reads JSON that is made of what [`encode`] wrote.
fn decode<T: serde::de::DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_slice(&Cow::from(percent_decode_str(json))).map_err(|error| {
        Fault::setup(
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
    utf8_percent_encode(&json, ESCAPED).to_string()
}
