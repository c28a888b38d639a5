//! What a stream's report keeps of a comparison's outcome. No I/O.

use millrace_model::{
    Code, Finding, Result, TableRef,
    compare::{Compared, Comparison},
    report::StreamReport,
};

/// The most findings kept of each kind. The report is saved often, and `diff` lists them all.
const MOST_KEPT: usize = 25;

fn at_most(mut findings: Vec<Finding>, stream: &str) -> Vec<Finding> {
    if let Some(first_cut) = findings.get(MOST_KEPT) {
        let more = format!(
            "there are {} more such findings. `millrace diff {stream}` lists them.",
            findings.len() - MOST_KEPT
        );
        let more = first_cut.code.finding(more);
        findings.truncate(MOST_KEPT);
        findings.push(more);
    }
    findings
}

/// `tables` are those whose rows have been compared.
pub(crate) fn take_in(
    report: &mut StreamReport,
    stream: &str,
    asked: &Comparison,
    tables: &[&TableRef],
    outcome: &Result<Compared>,
) {
    let verified = &mut report.verified;
    let is_of_all = asked.scope.has_objects() && asked.tables.is_empty();
    let Ok(found) = outcome else { return };
    if asked.scope.has_rows() && !asked.is_partial() {
        for table in tables {
            let name = table.target().to_string();
            if found.not_compared.iter().all(|skipped| skipped.table != name) {
                verified.rows.remove(&name);
            }
        }
        let left = if asked.repairs { &found.unrepaired } else { &found.tables };
        verified.rows.extend(left.iter().map(|counts| (counts.table.clone(), counts.total())));
    }
    let remedy = format!(
        "Run `millrace repair {stream}`; or make it there as it is at the source, and run `millrace diff {stream}`."
    );
    let differences =
        found.schema.iter().map(|difference| Code::SchemaDiffers.finding(format!("{difference}. {remedy}")));
    if is_of_all {
        let not_compared = found.not_compared.iter().map(|skipped| Code::NotCompared.finding(skipped)).collect();
        let kinds = [differences.collect(), not_compared, found.findings.clone()];
        verified.objects = kinds.into_iter().flat_map(|findings| at_most(findings, stream)).collect();
        // The catalogs have now shown which of these still hold.
        report.notes.retain(|note| !note.code.is_gap() && note.code != Code::LeftOutByRule);
    } else {
        let new: Vec<Finding> =
            differences.filter(|finding| !verified.objects.contains(finding)).take(MOST_KEPT).collect();
        verified.objects.splice(..0, new);
        verified.objects.truncate(4 * MOST_KEPT);
    }
}
