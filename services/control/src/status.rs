//! Sums up what capture, router and apply say about a stream.

use millrace_api::{HeldStatus, SourceStatus, State, Status, StreamStatus, TableStatus};
use millrace_model::{
    Backlog, Code, Fault, FaultCode, Finding, Severity,
    hold::Held,
    report::{Delivered, Phase, Routed, RouterReport, SourceReport, StreamReport, SubscriptionFinding, TableReport},
    settings::Size,
    site::MailboxStatus,
};
use millrace_store::{CapturePlan, Overview, StreamPlan, WorkerState};

use crate::{Control, Error, monitor::active_alerts, verdict::Verdict};

/// All that is known of one stream.
pub(crate) struct View<'a> {
    pub stream: &'a StreamPlan,
    pub source: &'a CapturePlan,
    pub capture: WorkerState<SourceReport>,
    pub router: WorkerState<RouterReport>,
    pub apply: WorkerState<StreamReport>,
    /// A repair, or a load of some rows, has not ended.
    is_repairing: bool,
    is_comparing: bool,
    now: i64,
}

impl<'a> View<'a> {
    pub(crate) fn new(overview: &'a Overview, stream: &'a StreamPlan) -> Self {
        Self {
            stream,
            source: overview.plan.capture(&stream.capture).expect("the store keeps a stream's capture"),
            capture: overview.capture.get(&stream.capture).cloned().unwrap_or_default(),
            router: overview.router.get(&stream.capture).cloned().unwrap_or_default(),
            apply: overview.apply.get(&stream.id).cloned().unwrap_or_default(),
            is_repairing: overview.plan.comparisons_of(&stream.id).any(|pending| pending.repairs),
            is_comparing: overview.plan.comparisons_of(&stream.id).next().is_some(),
            now: overview.now,
        }
    }

    /// A fault met under older orders says nothing about the present ones.
    pub(crate) fn apply_fault(&self) -> Option<&Fault> {
        self.apply.fault.as_ref().filter(|_| self.apply.revision >= self.stream.revision)
    }

    pub(crate) fn capture_fault(&self) -> Option<&Fault> {
        self.capture.fault.as_ref().filter(|_| self.capture.revision >= self.source.revision)
    }

    pub(crate) fn routed(&self) -> Routed {
        self.router.report.get(&self.stream.id).cloned().unwrap_or_default()
    }

    /// Whether apply has taken up the present orders and reported its progress.
    pub(crate) fn is_reported(&self) -> bool {
        self.apply.report.revision >= self.stream.revision
    }

    pub(crate) fn is_caught_up(&self, marker: u64) -> bool {
        let report = &self.apply.report;
        self.is_reported() && report.phase == Phase::Live && report.marker >= marker && !self.is_repairing
    }

    /// Also true if apply has yet to take up a load order.
    pub(crate) fn is_loading_rows(&self) -> bool {
        let report = &self.apply.report;
        report.load.as_ref().is_some_and(|load| load.tables_done < load.tables)
            || self.stream.orders.loads.iter().any(|order| order.number > report.load_order)
    }

    /// The snapshot that is held for this manual load.
    pub(crate) fn exported(&self, order: u64) -> Option<&String> {
        self.apply.report.exported.as_ref().filter(|(number, _)| *number == order).map(|(_, name)| name)
    }

    /// The most severe of the faults that affect the stream.
    pub(crate) fn fault(&self) -> Option<Fault> {
        let report = &self.apply.report;
        let name = self.stream.name();
        // Apply may not reach the gap for a long time. A load that is under way will start again after the gap.
        let is_cut = self.routed().backlog.dropped > Some(report.position) && report.phase == Phase::Live;
        let overflow = is_cut.then(|| Backlog::overflow(self.stream.settings.max_backlog.0));
        let lost = report.lost.clone().filter(|_| self.is_reported()).or(overflow).map(|why| {
            let resume =
                if self.stream.orders.paused { format!(", and `millrace resume {name}`") } else { String::new() };
            Fault::new(
                FaultCode::StreamGap,
                why,
                format!("Run `millrace load {name}` to copy its tables anew{resume}."),
            )
        });
        let source = format!("source {}", self.source.source);
        let unserved = self
            .findings(true)
            .next()
            .map(|reported| Fault::new(FaultCode::SubscriptionRefused, &reported.finding, ""));
        let load = self
            .stream
            .load_fault
            .clone()
            .filter(|_| self.capture.alive && self.stream.load_request > self.stream.load_served);
        let faults = [
            self.router.fault.clone().map(|fault| fault.context("router")),
            load.map(|fault| fault.context(&source)),
            self.apply_fault().cloned(),
            lost,
            unserved,
            self.capture_fault().map(|fault| fault.clone().context(&source)),
        ];
        faults.into_iter().flatten().max_by_key(|fault| match fault.severity {
            Severity::Transient => 0,
            Severity::Setup => 1,
            Severity::Blocked => 2,
            Severity::Lost => 3,
        })
    }

    pub(crate) fn findings(&self, fatal: bool) -> impl Iterator<Item = &SubscriptionFinding> {
        let current = self.capture.alive && self.capture.revision >= self.source.revision;
        let findings =
            self.capture.report.findings.iter().filter(|finding| finding.subscription == self.stream.subscription);
        findings.filter(move |finding| finding.fatal == fatal && (current || !fatal))
    }

    pub(crate) fn held(&self) -> &'a [Held] {
        self.source.held.get(&self.stream.subscription).map_or(&[], Vec::as_slice)
    }

    /// The last transaction that all of the stream's tables have.
    fn delivered(&self) -> Delivered {
        let report = &self.apply.report;
        report.held.unwrap_or(Delivered { sequence: report.sequence, position: report.position, waiting_since: 0 })
    }

    pub(crate) fn is_source_read(&self) -> bool {
        self.capture.alive && self.router.alive && self.capture.fault.is_none() && self.router.fault.is_none()
    }

    pub(crate) fn state(&self) -> State {
        match self.fault().map(|fault| fault.severity) {
            Some(Severity::Lost) => State::Lost,
            _ if self.stream.orders.paused => State::Paused,
            Some(severity) => severity.into(),
            None if self.absent_service().is_some() || !self.is_reported() => State::Starting,
            // At a peer group's member, waiting for a turn is routine.
            None if self.apply.report.awaits.is_some() && self.stream.members().is_none() => State::Retrying,
            None if self.is_repairing => State::Loading,
            None => self.apply.report.phase.into(),
        }
    }

    /// The state as apply alone would have it.
    pub(crate) fn apply_state(&self) -> State {
        match self.apply_fault() {
            _ if self.stream.orders.paused && self.is_reported() => State::Paused,
            Some(fault) => fault.severity.into(),
            None if !self.is_reported() => State::Starting,
            None => self.apply.report.phase.into(),
        }
    }

    pub(crate) fn backlog_bytes(&self) -> u64 {
        self.routed().backlog.bytes_after(self.delivered().position)
    }

    fn absent_service(&self) -> Option<&'static str> {
        let services = [("capture", self.capture.alive), ("router", self.router.alive), ("apply", self.apply.alive)];
        services.into_iter().find(|(_, alive)| !alive).map(|(service, _)| service)
    }

    pub(crate) fn waiting_for(&self) -> Option<String> {
        let absent = self.absent_service().map(|service| format!("an instance of {service} to take it up"));
        let source = &self.capture.report;
        let name = self.stream.name();
        let order = self.stream.orders.manual;
        let manual = match order.filter(|_| self.apply.report.awaits_manual_copy) {
            None => self.apply.report.awaits_manual_copy.then(|| format!("`millrace load {name} --begin`")),
            Some(order) => self
                .exported(order.number)
                .map(|_| format!("its tables to be copied, and `millrace load {name} --done`")),
        };
        absent.or(manual).or(self.apply.report.awaits.clone()).or_else(|| {
            source.waiting_for().filter(|_| {
                self.apply.report.phase != Phase::Live || self.is_comparing || source.awaited_lock.is_some()
            })
        })
    }

    pub(crate) fn lag_seconds(&self) -> Option<f64> {
        let report = &self.apply.report;
        let routed = self.routed();

        let waiting = (routed.sequence > report.sequence)
            .then(|| (self.now - routed.waiting_since.max(report.committed_at)) as f64 / 1e6);
        let held = report.held.map(|held| (self.now - held.waiting_since) as f64 / 1e6);
        let lag = held.or(waiting).or(self.is_source_read().then_some(0.0))?.max(self.capture.report.behind_seconds);
        Some((lag * 1000.0).round() / 1000.0)
    }

    /// The verdict's findings, and those about how the stream runs.
    fn all_findings(&self, verdict: &Verdict, mailbox: Option<&MailboxStatus>) -> Vec<Finding> {
        let backlog = Size(self.routed().backlog.bytes_after(self.apply.report.position));
        let cap = self.stream.settings.max_backlog.0;
        let filling = (backlog.0 >= cap.0 / 2 && self.state() != State::Lost).then(|| {
            Code::BacklogFilling.finding(format!(
                "its backlog is {backlog}, and beyond max_backlog ({cap}) it is lost. Get it moving, or raise that."
            ))
        });
        let trouble =
            mailbox.and_then(|mailbox| mailbox.trouble.as_ref()).map(|trouble| Code::SiteTrouble.finding(trouble));
        verdict.findings().cloned().chain(filling).chain(trouble).collect()
    }

    fn status(&self, tables: &[TableReport], has_diff: bool, mailbox: Option<MailboxStatus>) -> StreamStatus {
        let report = &self.apply.report;
        let fault = self.fault();
        let verdict = Verdict::of(self);
        let findings = self.all_findings(&verdict, mailbox.as_ref());
        let differences = report.verified.rows.values().sum();
        StreamStatus {
            backlog_bytes: self.backlog_bytes(),
            subscription: self.stream.subscription.clone(),
            destination: self.stream.destination.clone(),
            source: self.source.source.clone(),
            state: self.state(),
            sequence: self.delivered().sequence,
            skipped: report.skipped,
            can_force: self.apply_fault().is_some_and(|fault| fault.can_force),
            complete: self.state() == State::Live && verdict.gaps().chain(verdict.undelivered()).next().is_none(),
            routed_sequence: self.routed().sequence.max(report.sequence),
            blocked_sequence: self.apply_fault().and_then(|fault| fault.sequence),
            position: self.delivered().position.to_string(),
            lag_seconds: self.lag_seconds(),
            error_code: fault.as_ref().map(|fault| fault.code),
            sqlstate: fault.as_ref().and_then(|fault| fault.sqlstate).map(|sqlstate| sqlstate.to_string()),
            error: fault.map(|fault| fault.to_string()),
            waiting_for: self.waiting_for(),
            load: report.load.clone(),
            tables: tables
                .iter()
                .map(|table| TableStatus { table: table.table.name.to_string(), state: table.phase.into() })
                .collect(),
            dry_run: self.stream.row_rules.dry_run.then(|| report.counts.unwrap_or_default()),
            warnings: findings.iter().filter(|finding| !finding.is_note()).map(ToString::to_string).collect(),
            findings,
            after: report.after.map(String::from),
            held: self
                .held()
                .iter()
                .map(|held| HeldStatus { table: held.table.name.to_string(), column: held.column.clone() })
                .collect(),
            differences: (has_diff || differences > 0).then_some(differences),
            mailbox,
        }
    }

    /// What the removal of an ending stream still needs.
    pub(crate) fn removal(&self) -> String {
        if !self.stream.ending {
            let name = self.stream.name();
            let member = format!("{}/{}", self.stream.subscription, self.source.source);
            return format!(
                "{name} is {}, and ends once it has delivered its member's last changes. `millrace remove {member} --force` does without those",
                self.state()
            );
        }
        let (step, service, alive, fault) = match (self.stream.source_cleared, self.stream.target_cleared) {
            (false, _) => ("the source", "capture", self.capture.alive, self.capture_fault()),
            (_, false) => ("the destination", "apply", self.apply.alive, self.apply_fault()),
            _ => ("the queues", "router", self.router.alive, self.router.fault.as_ref()),
        };
        let why = match (fault, self.capture.report.awaited_lock.as_ref()) {
            (Some(fault), _) => format!(": {fault}"),
            _ if !alive => format!(", which needs an instance of {service}"),
            (None, Some(lock)) => format!(", which needs {lock}"),
            (None, None) => String::new(),
        };
        format!("{}: clearing {step}{why}", self.stream.name())
    }
}

pub(crate) async fn source_statuses(control: &Control, overview: &Overview) -> Result<Vec<SourceStatus>, Fault> {
    let retained = control.store.retained_wals().await?;
    let status = |capture: &CapturePlan| SourceStatus {
        source: capture.source.clone(),
        retained_wal_bytes: retained.get(&capture.id).copied(),
    };
    Ok(overview.plan.captures.iter().filter(|capture| !capture.ending).map(status).collect())
}

pub(crate) async fn read_status(control: &Control) -> Result<Status, Error> {
    let overview = control.store.overview().await?;
    let sources = source_statuses(control, &overview).await?;
    let alerts = active_alerts(control).await?;
    let mut status = Status { streams: Vec::new(), removing: Vec::new(), sources, alerts };
    let mut mailboxes = control.store.mailboxes().await?;
    for view in overview.plan.streams.iter().map(|stream| View::new(&overview, stream)) {
        if view.stream.ending {
            status.removing.push(view.removal());
            continue;
        }
        let id = &view.stream.id;
        status.streams.push(view.status(
            &control.store.stream_tables(id).await?,
            control.store.last_diff(id).await?.is_some(),
            mailboxes.remove(id),
        ));
    }
    Ok(status)
}
