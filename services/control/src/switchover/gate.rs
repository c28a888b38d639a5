//! What blocks a switchover. No I/O.

use millrace_model::{
    Code, Fault, Finding, TableRef,
    compare::{Comparison, Scope},
};

use crate::{status::View, verdict::Verdict};

/// Once this comparison has ended, a switchover can rely on the stream's verdict.
pub(crate) fn readiness(marker: u64) -> Comparison {
    Comparison { scope: Scope::Readiness, marker, ..Comparison::default() }
}

/// No rule is ever bound to an unlogged table, so its rows could only be copied as they are.
fn can_copy(view: &View<'_>, table: &TableRef) -> bool {
    let row_rules = &view.stream.row_rules;
    !row_rules.holds_new_objects() && !row_rules.transforms_all() && !row_rules.touches_table(table)
}

/// The copying of the unlogged tables' rows, if there is anything to copy.
pub(crate) fn unlogged_copy(view: &View<'_>) -> Option<Comparison> {
    let verdict = Verdict::of(view);
    let unlogged: Vec<TableRef> =
        verdict.unlogged().map(|(_, table)| table).filter(|table| can_copy(view, table)).cloned().collect();
    (!unlogged.is_empty()).then(|| Comparison {
        scope: Scope::Unlogged,
        repairs: true,
        unlogged,
        ..Comparison::default()
    })
}

/// `failure` is that of the switchover's own comparison.
pub(crate) fn obstacles(view: &View<'_>, failure: Option<&Fault>) -> Vec<Finding> {
    let failure =
        failure.map(|fault| Code::NotCompared.finding(format!("the two databases could not be compared: {fault}")));
    let verdict = Verdict::of(view);
    let uncopied = verdict.unlogged().filter(|(_, table)| !can_copy(view, table)).map(|(_, table)| {
        Code::NotCopied.finding(format!(
            "the rows of {} would not be copied: it is unlogged, and the subscription's rules cannot be applied to it. Run ALTER TABLE {} SET LOGGED, or exclude it.",
            table.name,
            table.name.sql()
        ))
    });
    let altered = verdict.undelivered().filter(|finding| !finding.code.is_gap());
    verdict.gaps().chain(altered).cloned().chain(uncopied).chain(failure).collect()
}

/// The obstacles as a job shows them.
pub(crate) fn listed(obstacles: &[Finding]) -> String {
    obstacles.iter().map(|finding| format!("\n{}", finding.line())).collect()
}
