//! A stream's turn at a member: what the other streams have done there, and what this one tells them and capture.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join;
use millrace_checkpoint::Checkpoint;
use millrace_connector::SinkContext;
use millrace_model::{
    Fault, FaultCode, Position, Result, TableName,
    peer::{Applied, Echo, MemberNumber},
    report::Phase,
    schema::SchemaChange,
};
use millrace_postgres_client::{DbError, Explain, sql::literal};
use millrace_postgres_sink::{Connection, LocalWrites, Transaction, unreadable};
use serde::Deserialize;
use serde_json::json;
use tokio_postgres::types::Type;

use super::{
    link::Link,
    merger::{DOING, Merger},
    names::NAME_ALL,
};

#[derive(Deserialize)]
pub(crate) struct InboundStream {
    stream: String,
    name: String,
    member: MemberNumber,
    passed: Option<Position>,
    /// Lags behind `passed` while tables are being loaded.
    applied: Option<Position>,
    seen: Applied,
}

/// What one of the stream's tables is at the member.
#[derive(Clone, PartialEq, Deserialize)]
pub(crate) struct Found {
    pub relation: Option<u32>,
    pub name: Option<TableName>,
    /// Each column's name at the member, which is empty if the column has been dropped.
    pub columns: BTreeMap<String, String>,
    pub counters: Vec<String>,
    pub cuts: Applied,
    /// Set if the table has constraints that triggers check. The value changes with them.
    pub ties: Option<i64>,
    version: i64,
}

impl Found {
    pub(crate) fn is_dropped(&self) -> bool {
        self.relation.is_some() && self.name.is_none()
    }
}

#[derive(Deserialize)]
pub(crate) struct Turn {
    pub floor: i64,
    is_seeded: bool,
    schema_cuts: Applied,
    /// The stream that is loading tables here.
    loader: Option<String>,
    /// The other streams must keep off the tables that are being loaded.
    holds: bool,
    streams: Vec<InboundStream>,
    /// Empty if one of the tables asked for is among those being loaded.
    pub tables: BTreeMap<u32, Found>,
}

/// Each fault's cause completes "waiting for".
impl Turn {
    fn of(&self, member: MemberNumber) -> Option<&InboundStream> {
        self.streams.iter().find(|inbound| inbound.member == member)
    }

    fn holds_others(&self, stream: &SinkContext, link: &Link) -> bool {
        let seeds = !self.is_seeded && link.to.is_seeded;
        self.loader.as_ref().map_or(seeds, |loader| self.holds && loader == stream.id.as_str())
    }

    /// Fails while another stream is loading here, unless that stream has ended in the middle of its load.
    pub(crate) fn check_no_other_loads(&self, stream: &SinkContext) -> Result<()> {
        let other = self
            .streams
            .iter()
            .find(|inbound| self.loader.as_ref() == Some(&inbound.stream) && inbound.stream != stream.id.as_str());
        other.map_or(Ok(()), |other| Err(FaultCode::PeerWait.fault(format!("the load of {} to end", other.name))))
    }

    pub(crate) fn check_is_free(&self, stream: &SinkContext, link: &Link, is_in_the_way: bool) -> Result<()> {
        if self.holds_others(stream, link) || self.is_seeded && !is_in_the_way {
            return Ok(());
        }
        self.check_no_other_loads(stream)?;
        let load = format!("`millrace load {}`", stream.name);
        Err(FaultCode::PeerWait.fault(format!("its member to be loaded; if no stream does that any more, run {load}")))
    }

    /// Set if the sender had changes of a third member that have yet to come here, and can.
    pub(crate) fn lag(&self, stream: &SinkContext) -> Option<Fault> {
        let seen = &self.streams.iter().find(|inbound| inbound.stream == stream.id.as_str())?.seen;
        let is_behind =
            |inbound: &&InboundStream| seen.get(&inbound.member).is_some_and(|at| Some(*at) > inbound.applied);
        self.streams.iter().find(is_behind).filter(|_| !self.holds).map(earlier_changes)
    }

    /// Whether the member `by` had this transaction of `from` when it made the last write that has come here.
    pub(crate) fn was_seen(&self, by: MemberNumber, from: MemberNumber, position: Position) -> bool {
        self.of(by).and_then(|inbound| inbound.seen.get(&from)).is_some_and(|at| *at >= position)
    }

    /// A change is made by the stream from the member that made it first. Only a load, which holds that one up, makes others'.
    pub(crate) fn has_had(
        &self,
        stream: &SinkContext,
        link: &Link,
        change: &SchemaChange,
        position: Position,
        is_described: bool,
    ) -> Result<bool> {
        let is_cut = |member, at| self.schema_cuts.get(&member).is_some_and(|cut| *cut >= at);
        match change.echo {
            _ if change.is_local => Ok(true),
            _ if !is_described => Ok(!link.to.is_seeded),
            None if is_cut(link.from.member, position) => Ok(true),
            // The load may yet turn out to have brought it.
            None => self.check_is_free(stream, link, self.holds).map(|()| false),
            Some(Echo { member, at })
                if member == link.to.member || at == Position::default() || is_cut(member, at) =>
            {
                Ok(true)
            }
            Some(Echo { member, at }) => match self.of(member) {
                Some(inbound) if inbound.passed >= Some(at) => Ok(true),
                _ if self.holds_others(stream, link) => Ok(false),
                Some(inbound) => Err(earlier_changes(inbound)),
                None => Ok(true),
            },
        }
    }
}

fn earlier_changes(inbound: &InboundStream) -> Fault {
    FaultCode::PeerWait.fault(format!("{} to deliver the earlier changes that this one builds on", inbound.name))
}

/// The SQL that commits with the checkpoint.
pub(crate) fn member_saves(merger: &Merger<'_>, checkpoint: &Checkpoint) -> String {
    let at = checkpoint.progress.log.complete_to();
    let mark = merger.link.mark(at);
    let stream = literal(merger.writer.connection.stream.id.as_str());
    let applied = literal(&json!(at).to_string());
    let passed = literal(&json!(checkpoint.position()).to_string());
    let mut sql = format!(
        "UPDATE millrace.peer_streams SET applied = {applied}, passed = {passed}
         WHERE stream = {stream} AND (applied IS DISTINCT FROM {applied} OR passed IS DISTINCT FROM {passed});"
    );
    if checkpoint.phase() == Phase::Loading && !checkpoint.progress.log.holds_changes() {
        let held_loads = format!("millrace.peer_loads WHERE loader = {stream} AND holds");
        sql += &format!(
            "SELECT millrace.peer_seed(), {NAME_ALL} WHERE EXISTS (SELECT FROM {held_loads});
             UPDATE millrace.peer_loads SET holds = false WHERE relation IN (SELECT relation FROM {held_loads});"
        );
    }
    if let Some((member, at)) = merger.state.open.relayed {
        let cut = literal(&json!({ member.to_string(): at }).to_string());
        sql += &format!("UPDATE millrace.peer SET schema_cuts = schema_cuts || {cut};");
    }
    // An idle stream writes nothing that capture would read.
    if merger.writer.connection.transaction != Transaction::None { sql + &mark + ";" } else { sql }
}

/// Waits until capture has set the member up.
pub(crate) async fn enter_member(merger: &mut Merger<'_>) -> Result<()> {
    const LOOK_EVERY: Duration = Duration::from_millis(100);
    const LOOKS: usize = 100;
    let link = merger.link;
    let from_this_member = format!(
        "FROM millrace.peer WHERE group_id = {} AND member = {}",
        literal(link.from.group.as_str()),
        link.to.member
    );
    let enter = format!(
        "INSERT INTO millrace.peer_streams SELECT {}, {}, {} {from_this_member} ON CONFLICT DO NOTHING;
         SELECT coalesce((SELECT backend_xid FROM pg_stat_activity WHERE datname = current_database() AND backend_xid IS NOT NULL
             ORDER BY age(backend_xid) DESC LIMIT 1), pg_current_xact_id()::xid) {from_this_member}",
        literal(merger.writer.connection.stream.id.as_str()),
        literal(&merger.writer.connection.stream.name),
        link.from.member,
    );
    for _ in 0..LOOKS {
        merger.writer.connection.begin_plainly().await?;
        let entered = merger.writer.connection.text_rows(&enter).await;
        merger.writer.connection.end_transaction().await?;
        let horizon = match entered {
            Err(error) if error.is_missing_table() => None,
            entered => entered.doing(DOING)?.concat().pop(),
        };
        if let Some(horizon) = horizon {
            link.horizon.get_or_init(|| horizon);
            return Ok(());
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
    Err(FaultCode::PeerWait.fault(format!("the capture of {} has not yet set it up as a member", link.to.source)))
}

pub(crate) async fn leave_member(connection: &mut Connection) -> Result<()> {
    let stream = literal(connection.stream.id.as_str());
    let block = format!(
        "BEGIN DELETE FROM millrace.peer_streams WHERE stream = {stream}; DELETE FROM millrace.peer_names WHERE stream = {stream};
         DELETE FROM millrace.peer_rewrites WHERE stream = {stream};
         EXCEPTION WHEN undefined_table OR invalid_schema_name THEN NULL; END"
    );
    connection.begin_plainly().await?;
    connection.text_rows(&format!("DO {}", literal(&block))).await.doing(DOING)?;
    connection.end_transaction().await
}

/// Each table comes with its name in the stream, if that is known.
pub(super) async fn take_turn(merger: &mut Merger<'_>, tables: Vec<(u32, Option<String>)>) -> Result<Turn> {
    let (ids, names): (Vec<i64>, Vec<_>) = tables.into_iter().map(|(id, name)| (i64::from(id), name)).unzip();
    let opening = merger.writer.connection.opening();
    let stream = merger.writer.connection.stream.id.as_str();
    let parameters = [(&stream as _, Type::TEXT), (&ids as _, Type::INT8_ARRAY), (&names as _, Type::TEXT_ARRAY)];
    let asking = merger.writer.connection.client.query_typed("SELECT millrace.peer_turn($1, $2, $3)", &parameters);
    let (opened, rows) = join(merger.writer.connection.steer(&opening), asking).await;
    opened?;
    let rows = match rows.map_err(DbError::from) {
        Err(error) if error.is_missing_table() => {
            return Err(FaultCode::PeerWait.fault("a migration at the member to end"));
        }
        rows => rows.doing(DOING)?,
    };
    serde_json::from_str(rows[0].get::<_, Option<&str>>(0).unwrap_or_default()).map_err(|_| unreadable())
}

/// The turn itself lasts as long as the transaction.
pub(super) async fn end_turn(merger: &Merger<'_>) -> Result<()> {
    merger.writer.connection.steer("SET LOCAL lock_timeout = 0").await
}

pub(super) async fn note_seen(merger: &Merger<'_>, turn: &mut Turn, seen: Applied) -> Result<()> {
    let Some(inbound) =
        turn.streams.iter_mut().find(|inbound| inbound.stream == merger.writer.connection.stream.id.as_str())
    else {
        return Ok(());
    };
    inbound.seen = seen;
    let seen = literal(&json!(inbound.seen).to_string());
    let stream = literal(&inbound.stream);
    merger
        .writer
        .connection
        .steer(&format!("UPDATE millrace.peer_streams SET seen = {seen} WHERE stream OPERATOR(pg_catalog.=) {stream}"))
        .await
}

pub(super) async fn raise_floor(merger: &mut Merger<'_>, floor: i64) -> Result<()> {
    take_turn(merger, Vec::new()).await?;
    end_turn(merger).await?;
    let sql = format!("UPDATE millrace.peer SET floor = {floor} WHERE floor < {floor}");
    merger.writer.connection.text_rows(&sql).await.map(drop).doing(DOING)
}
