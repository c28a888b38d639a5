//! Whether a stream's copy is complete. `wait`, `diff`, `check`, `switchover`, `status` and the console all ask here. No I/O.

use millrace_model::{
    Code, Finding, TableRef,
    compare::{Comparison, NotCompared},
    report::TableReport,
};

use crate::status::View;

pub(crate) struct Verdict {
    /// Each finding, with the table whose rows the destination lacks because of it, if there is one.
    findings: Vec<(Finding, Option<TableRef>)>,
    /// Selected tables that wait for a lock before they can join the stream.
    unpublished_tables: usize,
}

impl Verdict {
    pub(crate) fn of(view: &View<'_>) -> Self {
        let name = view.stream.name();
        let report = &view.apply.report;
        let mut findings: Vec<_> =
            view.findings(false).map(|reported| (reported.finding.clone(), reported.table.clone())).collect();
        for table in &report.aside {
            let message = format!(
                "{} is set aside, and takes no changes. Run `millrace resume {name} --table {}`, or add it to the subscription's exclude.",
                table.name,
                table.name.shell_word()
            );
            findings.push((Code::TableSetAside.finding(message), Some(table.clone())));
        }
        let held = view.held().iter();
        findings.extend(
            held.map(|held| {
                (Code::HeldBack.finding(held.warning(&view.stream.subscription)), Some(held.table.clone()))
            }),
        );
        if !report.verified.rows.is_empty() {
            let rows = report.verified.rows.values().sum::<u64>();
            let tables = report.verified.rows.keys();
            let noun = if rows == 1 { "row" } else { "rows" };
            let tables = tables.take(5).cloned().collect::<Vec<_>>().join(", ");
            let message = format!(
                "the last diff found differences in {rows} {noun}, of {tables}. `millrace diff {name}` lists them, and `millrace repair {name}` repairs them."
            );
            findings.push((Code::RowsDiffer.finding(message), None));
        }
        findings.extend(report.verified.objects.iter().chain(&report.notes).map(|finding| (finding.clone(), None)));
        Self { findings, unpublished_tables: view.capture.report.unpublished_tables }
    }

    pub(crate) fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().map(|(finding, _)| finding)
    }

    /// What the copy lacks, and so what blocks a switchover.
    pub(crate) fn gaps(&self) -> impl Iterator<Item = &Finding> {
        self.findings().filter(|finding| finding.code.is_gap())
    }

    /// Why changes that the subscription asks for do not arrive, however long one waits.
    pub(crate) fn undelivered(&self) -> impl Iterator<Item = &Finding> {
        self.findings().filter(|finding| {
            matches!(finding.code, Code::TableLeftOut | Code::TableSetAside | Code::PublicationAltered)
        })
    }

    /// The tables that are selected and have no rows in the log.
    pub(crate) fn unlogged(&self) -> impl Iterator<Item = (&Finding, &TableRef)> {
        self.about_tables().filter(|(finding, _)| finding.code == Code::TableUnlogged)
    }

    pub(crate) fn about_tables(&self) -> impl Iterator<Item = (&Finding, &TableRef)> {
        self.findings.iter().filter_map(|(finding, table)| Some((finding, table.as_ref()?)))
    }

    /// The tables that a comparison is about and cannot reach. `carried` are the stream's tables.
    pub(crate) fn not_compared(&self, asked: &Comparison, carried: &[TableReport]) -> Vec<NotCompared> {
        let lacking = self.about_tables().filter(|(finding, table)| finding.code.is_gap() && asked.takes(table));
        let mut all: Vec<_> = lacking.map(|(finding, table)| NotCompared::new(&table.name, finding)).collect();
        for TableReport { table, .. } in
            carried.iter().filter(|report| !report.table.mode().is_copy() && asked.takes(&report.table))
        {
            let reason = format!(
                "it has mode = \"{}\", so the destination has no copy of its rows. Name the other tables with --table.",
                table.mode().name()
            );
            all.push(NotCompared::new(&table.name, reason));
        }
        if self.unpublished_tables > 0 && asked.tables.is_empty() {
            let reason = format!(
                "{} of the source's tables are not published yet. Run `millrace wait`.",
                self.unpublished_tables
            );
            all.push(NotCompared::new("what is new", reason));
        }
        all
    }
}
