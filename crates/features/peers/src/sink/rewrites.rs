//! A member empties a table that another has rewritten, and loads it from there. If both did so, no rows would be left.

use millrace_connector::DdlDecision;
use millrace_model::{Fault, FaultCode, Position, Result, TableName};
use millrace_postgres_client::{Explain, sql::literal};
use millrace_postgres_sink::{Connection, classes};

use super::{link::Link, merger::DOING};

pub(super) async fn forget_rewrites(connection: &mut Connection, upto: Position) -> Result<()> {
    let sql = format!(
        "DELETE FROM millrace.peer_rewrites WHERE stream = {} AND lsn < '{upto}'",
        literal(connection.stream.id.as_str())
    );
    connection.begin().await?;
    connection.text_rows(&sql).await.map(drop).doing(DOING)
}

/// Runs once the emptied tables are locked. Refuses if the sender has yet to load any of them from here.
pub(crate) async fn check_rewrites(
    connection: &Connection,
    link: &Link,
    emptied: &[&TableName],
    decision: DdlDecision,
) -> Result<()> {
    let sql = format!(
        "DELETE FROM millrace.peer_rewrites WHERE stream = {} AND relation = ANY ({}) RETURNING relation::regclass",
        literal(connection.stream.id.as_str()),
        classes(emptied)
    );
    let Some(table) =
        connection.text_rows(&sql).await.doing(DOING)?.concat().pop().filter(|_| decision != DdlDecision::Forced)
    else {
        return Ok(());
    };
    Err(Fault::new(
        FaultCode::PeerDiverged,
        format!("{table} has also been rewritten at {}, and only one member's rows can stay", link.to.source),
        format!(
            "To keep the sender's, run `millrace resume {} --force`, and skip the transaction that stops the opposite stream.",
            connection.stream.name
        ),
    ))
}
