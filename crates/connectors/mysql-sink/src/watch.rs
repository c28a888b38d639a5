//! A liveness probe: tells a dead connection from a long statement, by asking the server over a new one.

use std::time::Duration;

use millrace_sql_sink::{DbError, Problem};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, mysql::MySqlConnectOptions};
use tokio::time::{sleep, timeout};

const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// So many probes in a row must find that nothing is on its way.
const STRIKES: u32 = 3;

/// `id` is that of the connection on which `work` waits.
pub(crate) async fn guard<T>(
    options: &MySqlConnectOptions,
    id: u64,
    work: impl Future<Output = Result<T, DbError>>,
) -> Result<T, DbError> {
    let until_dead = async {
        let mut strikes = 0;
        while strikes < STRIKES {
            sleep(PROBE_INTERVAL).await;
            strikes = if timeout(PROBE_INTERVAL, Box::pin(is_working(options, id))).await == Ok(true) {
                0
            } else {
                strikes + 1
            };
        }
    };
    tokio::select! {
        biased;
        outcome = work => outcome,
        () = until_dead => Err(DbError::new(Problem::Transient, "the server no longer answers on this connection")),
    }
}

async fn is_working(options: &MySqlConnectOptions, id: u64) -> bool {
    let probe = async {
        let mut connection = options.connect().await?;
        let query = format!(
            "SELECT 1 FROM information_schema.processlist
             WHERE id = {id} AND command <> 'Sleep' AND coalesce(state, '') NOT IN ('Writing to net', 'Sending to client')"
        );
        let rows = sqlx::raw_sql(AssertSqlSafe(query)).fetch_all(&mut connection).await?;
        connection.close().await.map(|()| !rows.is_empty())
    };
    // A server that refuses to say is at least reachable.
    probe.await.unwrap_or_else(|error: sqlx::Error| error.as_database_error().is_some())
}
