//! A member's part in agreeing on which versions are settled, and in pruning those.

use millrace_model::{Result, Signal};
use millrace_postgres_client::{Explain, run};
use millrace_postgres_source::SourceSession;

use super::enlist::TURN;

const DOING: &str = "prune the member's versions";

/// A member's promise that no write is stamped at or before `stamp` from now on.
#[derive(Clone, Copy)]
pub(crate) struct Promise {
    pub stamp: i64,
    /// Transactions before this one may still commit such writes.
    transaction: i64,
}

pub(crate) async fn is_unsettled(session: &mut SourceSession) -> Result<bool> {
    let query =
        "SELECT EXISTS (SELECT FROM millrace.peer_versions, millrace.peer WHERE greatest(stamp, noted) > floor)";
    session.scalar(query, DOING).await
}

pub(crate) async fn promise(session: &mut SourceSession) -> Result<Promise> {
    let promise = "SELECT setval('millrace.peer_promise', greatest(last_value, (date_part('epoch', clock_timestamp()) * 1000000)::int8))
                   FROM millrace.peer_promise";
    let stamp = session.scalar(promise, DOING).await?;
    Ok(Promise { stamp, transaction: session.scalar("SELECT pg_current_xact_id()::text::int8", DOING).await? })
}

pub(crate) async fn has_kept(session: &mut SourceSession, promise: Promise) -> Result<bool> {
    let query = format!("SELECT pg_snapshot_xmin(pg_current_snapshot())::text::int8 > {}", promise.transaction);
    session.scalar(&query, DOING).await
}

pub(crate) async fn raise_floor(session: &mut SourceSession, floor: i64) -> Result<()> {
    let sql =
        format!("SELECT pg_advisory_xact_lock({TURN}); UPDATE millrace.peer SET floor = greatest(floor, {floor})");
    run(&mut session.connection, &sql).await.doing(DOING)
}

/// Prunes settled versions. The other members hear of the floor first, and so before any write whose history
/// pruning has cut short.
pub(crate) async fn prune(session: &mut SourceSession) -> Result<()> {
    const AT_ONCE: i64 = 10_000;
    let floor: i64 = session.scalar("SELECT floor FROM millrace.peer", DOING).await?;
    let announced: i64 = session.scalar("SELECT announced FROM millrace.peer", DOING).await?;
    if floor == announced {
        return Ok(());
    }
    session.signal(&Signal::Settled(floor)).await?;
    let mut from = "(0,0)".to_owned();
    loop {
        let query = format!(
            "WITH gone AS (DELETE FROM millrace.peer_versions WHERE ctid = ANY (ARRAY(SELECT ctid FROM millrace.peer_versions
                 WHERE ctid > '{from}' AND greatest(stamp, noted) <= {floor} LIMIT {AT_ONCE} FOR UPDATE SKIP LOCKED)) RETURNING ctid)
             SELECT max(ctid)::text FROM gone"
        );
        let Some(last) = session.scalar(&query, DOING).await? else { break };
        from = last;
    }
    run(&mut session.connection, &format!("UPDATE millrace.peer SET announced = {floor}")).await.doing(DOING)
}
