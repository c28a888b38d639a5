//! A stream's turn at a member: what the other streams have done there, and what this one tells them and capture.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join;
use millrace_model::{
    Fault, Position, Result, Signal, TableName,
    peer::{Applied, Echo, MemberNumber},
    quote_identifier,
    report::Phase,
    schema::SchemaChange,
};
use millrace_schedule::{Ledger, TargetStream};
use serde::Deserialize;
use serde_json::json;
use tokio_postgres::types::Type;

use super::{DOING, names::NAME_ALL};
use crate::{
    Explain,
    error::DbError,
    sql::literal,
    target::{Target, done::unreadable, transaction::Transaction},
};

#[derive(Deserialize)]
pub(crate) struct Inflow {
    stream: String,
    name: String,
    member: MemberNumber,
    passed: Option<Position>,
    /// It lags behind that while tables are being loaded.
    applied: Option<Position>,
    seen: Applied,
}

/// What one of the stream's tables is at the member.
#[derive(Clone, PartialEq, Deserialize)]
pub(crate) struct Found {
    pub relation: Option<u32>,
    pub name: Option<TableName>,
    /// What each is called here: nothing if it has been dropped.
    pub columns: BTreeMap<String, String>,
    pub counters: Vec<String>,
    pub cuts: Applied,
    /// Set if it has constraints that triggers check. It changes with them.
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
    /// The others must keep off those tables.
    holds: bool,
    streams: Vec<Inflow>,
    /// Empty if one of those asked for is among them.
    pub tables: BTreeMap<u32, Found>,
}

/// Each fault's cause completes "waiting for".
impl Turn {
    fn of(&self, member: MemberNumber) -> Option<&Inflow> {
        self.streams.iter().find(|inflow| inflow.member == member)
    }

    fn holds_others(&self, own: &TargetStream) -> bool {
        let seeds = !self.is_seeded && own.link.as_ref().is_some_and(|link| link.to.is_seeded);
        self.loader.as_ref().map_or(seeds, |loader| self.holds && loader == own.id.as_str())
    }

    /// Unless that has ended in the middle of its load.
    pub(crate) fn check_no_other_loads(&self, own: &TargetStream) -> Result<()> {
        let other = self
            .streams
            .iter()
            .find(|inflow| self.loader.as_ref() == Some(&inflow.stream) && inflow.stream != own.id.as_str());
        other.map_or(Ok(()), |other| Err(Fault::passing(format!("the load of {} to end", other.name))))
    }

    pub(crate) fn check_is_free(&self, own: &TargetStream, is_in_the_way: bool) -> Result<()> {
        if self.holds_others(own) || self.is_seeded && !is_in_the_way {
            return Ok(());
        }
        self.check_no_other_loads(own)?;
        let load = format!("`millrace load {}`", own.name);
        Err(Fault::passing(format!("its member to be loaded; if no stream does that any more, run {load}")))
    }

    /// Set if the sender had changes of a third member that have yet to come here, and can.
    pub(crate) fn lag(&self, own: &TargetStream) -> Option<Fault> {
        let seen = &self.streams.iter().find(|inflow| inflow.stream == own.id.as_str())?.seen;
        let is_behind = |inflow: &&Inflow| seen.get(&inflow.member).is_some_and(|at| Some(*at) > inflow.applied);
        self.streams.iter().find(is_behind).filter(|_| !self.holds).map(earlier_changes)
    }

    /// Whether the member `by` had this transaction of `from` when it made the last write that has come here.
    pub(crate) fn was_seen(&self, by: MemberNumber, from: MemberNumber, position: Position) -> bool {
        self.of(by).and_then(|inflow| inflow.seen.get(&from)).is_some_and(|at| *at >= position)
    }

    /// A change is made by the stream from the member that made it first. Only a load, which holds that one up, makes others'.
    pub(crate) fn has_had(
        &self,
        own: &TargetStream,
        change: &SchemaChange,
        position: Position,
        is_described: bool,
    ) -> Result<bool> {
        let Some(link) = &own.link else { return Ok(false) };
        let is_cut = |member, at| self.schema_cuts.get(&member).is_some_and(|cut| *cut >= at);
        match change.echo {
            _ if change.is_local => Ok(true),
            _ if !is_described => Ok(!link.to.is_seeded),
            None if is_cut(link.from.member, position) => Ok(true),
            // The load may yet turn out to have brought it.
            None => self.check_is_free(own, self.holds).map(|()| false),
            Some(Echo { member, at })
                if member == link.to.member || at == Position::default() || is_cut(member, at) =>
            {
                Ok(true)
            }
            Some(Echo { member, at }) => match self.of(member) {
                Some(inflow) if inflow.passed >= Some(at) => Ok(true),
                _ if self.holds_others(own) => Ok(false),
                Some(inflow) => Err(earlier_changes(inflow)),
                None => Ok(true),
            },
        }
    }
}

fn earlier_changes(inflow: &Inflow) -> Fault {
    Fault::passing(format!("{} to deliver the earlier changes that this one builds on", inflow.name))
}

impl Target {
    /// The SQL that writes to the member's own signal table.
    pub(super) fn signal(&self, signal: impl FnOnce(MemberNumber) -> Signal) -> Option<String> {
        const ID: &str = "pg_catalog.md5(pg_catalog.pg_backend_pid()::pg_catalog.text)::pg_catalog.uuid";
        let link = self.stream.link.as_ref()?;
        let (table, signal) = (quote_identifier(&link.objects), literal(&json!(signal(link.from.member)).to_string()));
        Some(format!(
            "INSERT INTO millrace.{table} VALUES ({ID}, {signal}); DELETE FROM millrace.{table} WHERE id OPERATOR(pg_catalog.=) {ID}"
        ))
    }

    /// Tells the member's router whose transaction this is, so that it goes no further in the group.
    pub(in crate::target) fn mark(&self, at: Position) -> Option<String> {
        self.signal(|member| Signal::Echo(Echo { member, at }))
    }

    /// What commits with the ledger.
    pub(in crate::target) fn member_saves(&self, ledger: &Ledger) -> String {
        let at = ledger.complete_to();
        let Some(mark) = self.mark(at) else { return String::new() };
        let (stream, applied) = (literal(self.stream.id.as_str()), literal(&json!(at).to_string()));
        let passed = literal(&json!(ledger.progress().done.at).to_string());
        let mut sql = format!(
            "UPDATE millrace.peer_streams SET applied = {applied}, passed = {passed}
             WHERE stream = {stream} AND (applied IS DISTINCT FROM {applied} OR passed IS DISTINCT FROM {passed});"
        );
        if ledger.phase() == Phase::Loading && ledger.takes_changes_again() {
            let own = format!("millrace.peer_loads WHERE loader = {stream} AND holds");
            sql += &format!(
                "SELECT millrace.peer_seed(), {NAME_ALL} WHERE EXISTS (SELECT FROM {own});
                 UPDATE millrace.peer_loads SET holds = false WHERE relation IN (SELECT relation FROM {own});"
            );
        }
        if let Some((member, at)) = self.member.open.relayed {
            let cut = literal(&json!({ member.to_string(): at }).to_string());
            sql += &format!("UPDATE millrace.peer SET schema_cuts = schema_cuts || {cut};");
        }
        // An idle stream writes nothing that capture would read.
        if self.transaction != Transaction::None { sql + &mark + ";" } else { sql }
    }

    /// Waits until capture has set the member up.
    pub(in crate::target) async fn enter_member(&mut self) -> Result<()> {
        const LOOK_EVERY: Duration = Duration::from_millis(100);
        const LOOKS: usize = 100;
        let Some(link) = self.stream.link.clone() else { return Ok(()) };
        let is_it = format!(
            "FROM millrace.peer WHERE group_id = {} AND member = {}",
            literal(link.from.group.as_str()),
            link.to.member
        );
        let enter = format!(
            "INSERT INTO millrace.peer_streams SELECT {}, {}, {} {is_it} ON CONFLICT DO NOTHING;
             SELECT coalesce((SELECT backend_xid FROM pg_stat_activity WHERE datname = current_database() AND backend_xid IS NOT NULL
                 ORDER BY age(backend_xid) DESC LIMIT 1), pg_current_xact_id()::xid) {is_it}",
            literal(self.stream.id.as_str()),
            literal(&self.stream.name),
            link.from.member,
        );
        for _ in 0..LOOKS {
            self.begin_plainly().await?;
            let entered = self.text_rows(&enter).await;
            self.end_transaction().await?;
            let horizon = match entered {
                Err(error) if error.is_missing_table() => None,
                entered => entered.doing(DOING)?.concat().pop(),
            };
            if let Some(horizon) = horizon {
                self.member.horizon.get_or_insert(horizon);
                return Ok(());
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
        Err(Fault::passing(format!("the capture of {} has not yet set it up as a member", link.to.source)))
    }

    pub(in crate::target) async fn leave_member(&self) -> Result<()> {
        let stream = literal(self.stream.id.as_str());
        let block = format!(
            "BEGIN DELETE FROM millrace.peer_streams WHERE stream = {stream}; DELETE FROM millrace.peer_names WHERE stream = {stream};
             DELETE FROM millrace.peer_rewrites WHERE stream = {stream};
             EXCEPTION WHEN undefined_table OR invalid_schema_name THEN NULL; END"
        );
        match self.stream.link {
            Some(_) => self.text_rows(&format!("DO {}", literal(&block))).await.map(drop).doing(DOING),
            None => Ok(()),
        }
    }

    /// Each table comes with its name in the stream, if that is known.
    pub(super) async fn take_turn(&mut self, tables: Vec<(u32, Option<String>)>) -> Result<Turn> {
        let (ids, names): (Vec<i64>, Vec<_>) = tables.into_iter().map(|(id, name)| (i64::from(id), name)).unzip();
        let (opening, stream) = (self.opening(), self.stream.id.as_str());
        let parameters = [(&stream as _, Type::TEXT), (&ids as _, Type::INT8_ARRAY), (&names as _, Type::TEXT_ARRAY)];
        let asking = self.client.query_typed("SELECT millrace.peer_turn($1, $2, $3)", &parameters);
        let (opened, rows) = join(self.steer(&opening), asking).await;
        opened?;
        let rows = match rows.map_err(DbError::from) {
            Err(error) if error.is_missing_table() => return Err(Fault::passing("a migration at the member to end")),
            rows => rows.doing(DOING)?,
        };
        serde_json::from_str(rows[0].get::<_, Option<&str>>(0).unwrap_or_default()).map_err(|_| unreadable())
    }

    /// The turn itself lasts as long as the transaction.
    pub(super) async fn end_turn(&self) -> Result<()> {
        self.steer("SET LOCAL lock_timeout = 0").await
    }

    pub(super) async fn note_seen(&self, turn: &mut Turn, seen: Applied) -> Result<()> {
        let Some(own) = turn.streams.iter_mut().find(|inflow| inflow.stream == self.stream.id.as_str()) else {
            return Ok(());
        };
        own.seen = seen;
        let (seen, stream) = (literal(&json!(own.seen).to_string()), literal(&own.stream));
        self.steer(&format!(
            "UPDATE millrace.peer_streams SET seen = {seen} WHERE stream OPERATOR(pg_catalog.=) {stream}"
        ))
        .await
    }
}
