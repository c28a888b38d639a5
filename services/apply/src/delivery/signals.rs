//! Signals that take effect among a transaction's changes: schema changes, sequence values, operators' SQL and failed rules.

use millrace_model::{
    Fault, Header, Passthrough, Result, RuleFailure, Severity, Signal, api::PassthroughOutcome, schema::SchemaChange,
};
use millrace_rules::is_current;
use millrace_schedule::{Altered, Consent, Durability, Ledger, Stage};

use super::Delivery;

/// Fails if `ddl = "stop"` has held anything back.
pub(super) fn check_held(held: &[String]) -> Result<()> {
    const MOST_SHOWN: usize = 30;
    if held.is_empty() {
        return Ok(());
    }
    let (shown, rest) = held.split_at(held.len().min(MOST_SHOWN));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    let fault = Fault::blocked(
        format!("ddl = \"stop\" holds back `{}`{more}", shown.join("; ")),
        "Make this transaction's schema changes at the destination by hand, or resume with --force to have them made.",
    );
    Err(Fault { held: true, ..fault })
}

impl Delivery<'_> {
    fn consent(&self, sequence: u64) -> Consent {
        let orders = &self.stream.orders;
        match Some(sequence) {
            _ if orders.skip.contains(&sequence) => Consent::Skipped,
            own if own == orders.force => Consent::Forced,
            own if own == orders.resumed => Consent::Resumed,
            _ => Consent::None,
        }
    }

    /// Gives back those that count only once the transaction has been passed. It has `earlier` items before this one.
    pub(super) async fn take_signal(
        &mut self,
        signal: Signal,
        header: Header,
        earlier: u64,
        held: &mut Vec<String>,
    ) -> Result<Option<Signal>> {
        match signal {
            Signal::Schema(change) => self.take_schema_change(&change, header, earlier, held).await?,
            Signal::Passthrough(passthrough) => self.take_passthrough(&passthrough, header).await?,
            Signal::Failure(failure) => self.take_failure(&failure, header)?,
            Signal::Refill(table) => {
                self.ledger.refill(table);
                self.modes.refilled.push(table);
            }
            Signal::Sequences(values) => {
                self.ledger.hold_sequence_values(&values);
                self.reporter.add_notes(self.sink.set_sequences(&values).await?);
            }
            Signal::Upload(_, uploaded) => self.sink.uploaded(*uploaded).await?,
            Signal::Settled(floor) => {
                if let Some(member) = self.sink.member() {
                    member.settle(floor).await?;
                }
            }
            Signal::Loaded(from) => {
                if let Some(member) = self.sink.member() {
                    member.note_loaded(from).await?;
                }
            }
            later => return Ok(Some(later)),
        }
        Ok(None)
    }

    /// A table that is loading anyway, or whose rule has been changed since, is loaded instead.
    fn take_failure(&mut self, RuleFailure { table, cause, is_passing }: &RuleFailure, header: Header) -> Result<()> {
        let (id, mut altered) = (table.id, Altered::default());
        let flows = self.ledger.table(id).is_some_and(|entry| entry.flows || entry.stage == Stage::Live);
        let is_decided = matches!(self.consent(header.sequence), Consent::Forced | Consent::Skipped)
            || !is_current(&self.stream.shaping, table);
        if *is_passing && flows && self.needs_each_change(id) && !is_decided {
            let cause = format!("the rule for {} cannot be followed: {cause}", table.name);
            return Err(self.would_lose_changes(cause, None));
        }
        match self.ledger.table(id).map(|entry| &entry.stage) {
            None | Some(Stage::Aside | Stage::Lost) => {}
            Some(Stage::Live) if *is_passing || !is_current(&self.stream.shaping, table) => {
                (altered.replace, altered.needs_description) = (vec![id], true);
            }
            Some(Stage::Live) if self.consent(header.sequence) == Consent::Skipped => {}
            Some(Stage::Live) => {
                let load = format!("`millrace load {} --table {}`", self.stream.name(), table.name.shell_word());
                let remedy =
                    format!("Change the rule with `millrace define`, or mend that cause at the source and run {load}.");
                return Err(Fault::blocked(format!("the rule for {} cannot be followed: {cause}", table.name), remedy));
            }
            Some(_) => altered.restart.push(id),
        }
        self.ledger.altered(&altered, header.position);
        Ok(())
    }

    /// Adds the statements that are held back to `held`.
    async fn take_schema_change(
        &mut self,
        change: &SchemaChange,
        header: Header,
        earlier: u64,
        held: &mut Vec<String>,
    ) -> Result<()> {
        self.comparisons.check_untouched_by(change)?;
        self.has_altered = true;
        let is_skipped = self.consent(header.sequence) == Consent::Skipped;
        let is_had = match self.sink.member() {
            Some(_) if is_skipped => true,
            Some(member) => member.has_had(change, header.position, &self.ledger).await?,
            None => false,
        };
        let consent = match () {
            () if is_had => Consent::Had,
            () if self.ledger.has_had(header.position) => Consent::Skipped,
            () => self.consent(header.sequence),
        };
        if self.ledger.follows_schema() && self.sink.commits_to_alter(change, &self.ledger, header.position, consent) {
            if !held.is_empty() {
                return Ok(());
            }
            self.ledger.begin_in_part(header.position, earlier);
            self.save(Durability::Now).await?;
        }
        let follow = if is_had { Ledger::follow_echo } else { Ledger::follow_tables };
        let membership = follow(&mut self.ledger, change, header.position, &self.stream.selection);
        if self.ledger.follows_schema() {
            let altered = self.sink.alter(change, &self.ledger, header.position, &membership.arrived, consent).await;
            self.has_refused_outdated =
                altered.as_ref().is_err_and(|fault| fault.severity == Severity::Blocked) && !self.has_current_rules();
            let altered = altered?;
            self.ledger.altered(&altered, header.position);
            self.reporter.add_notes(altered.notes);
            held.extend(altered.held);
        }
        self.reporter.add_notes(membership.notes);
        Ok(())
    }

    async fn take_passthrough(&mut self, Passthrough { number, sql, .. }: &Passthrough, header: Header) -> Result<()> {
        // Capture signals it again if it dies before it has noted that it did.
        if !self.ledger.pass_through(*number) {
            return Ok(());
        }
        self.has_altered = true;
        let skipped = self.consent(header.sequence) == Consent::Skipped;
        if !skipped {
            self.modes.forget_ends();
            self.sink.run(sql).await?;
        }
        let outcome = PassthroughOutcome { sequence: header.sequence, position: header.position.to_string(), skipped };
        self.store.record_passthrough(&self.stream.id, *number, &outcome).await
    }
}
