//! The tables whose rows at the destination are of no use after a change.

use millrace_checkpoint::{Stage, TableEntry};
use millrace_connector::{DdlDecision, Treatment, would_lose_rows};
use millrace_model::{
    Code, Result,
    rule::{Ddl, Rule},
    schema::{Kind, Object},
};

use super::{Occasion, Planner};
use crate::schema::{
    TableRecord,
    edit::EditSteps,
    parts::{Differences, differences},
    record::{ColumnRecord, Told},
};

impl Planner<'_> {
    /// Whether some of the table's values have another text now, although no row was written.
    pub(super) fn is_respelled(&self, record: &TableRecord, told: &Told<'_>) -> bool {
        let is_recomposed = |id: u32| {
            let change = self.occasion.change().filter(|change| change.command == "ALTER TYPE");
            change.is_some_and(|change| {
                let is_attribute =
                    |object: &Object| object.kind == Kind::Column && object.whole.is_some_and(|whole| whole.1 == id);
                let mut attributes = change.objects.iter().filter(|object| is_attribute(object));
                attributes.any(|attribute| {
                    attribute.changed || change.dropped.iter().any(|dropped| dropped.key.1 == attribute.key.1)
                })
            })
        };
        let has_other_attributes = |column: &ColumnRecord| {
            let now = told.attributes.get(&column.base.id).filter(|_| self.occasion.change().is_none());
            !column.attributes.is_empty() && now.is_some_and(|now| *now != column.attributes)
        };
        record.sent().any(|column| {
            let now = told.labels.get(&column.base.id);
            now.is_some_and(|now| {
                column.labels.iter().any(|(id, was)| now.iter().any(|label| label.0 == *id && label.1 != *was))
            }) || is_recomposed(column.base.id)
                || has_other_attributes(column)
        })
    }

    /// Whether the source has changed the table's rows without logging them.
    fn has_unlogged_rows(&self, before: &TableRecord, after: &TableRecord, found: &Differences) -> bool {
        let id = after.table.id;
        match self.occasion {
            Occasion::Command { change, .. } => {
                change.rewritten.contains(&id) && !change.empty.contains(&id)
                    || change.joined.contains(&id)
                    || self.occasion.brings(id)
            }
            // Changes that came unannounced may have put values in the wrong column, too.
            Occasion::Load(_) => {
                found.renamed
                    || found.added_with_value
                    || found.added && found.dropped
                    || before.file != after.file && (found.added || found.altered)
            }
        }
    }

    /// Decides whether the table is loaded again. Returns whether it is emptied first.
    pub(super) fn give_up_rows(
        &self,
        (before, after): (&TableRecord, &mut TableRecord),
        entry: &TableEntry,
        treatment: Treatment,
        told: &Told<'_>,
        steps: &mut EditSteps,
    ) -> Result<bool> {
        let id = after.table.id;
        let found = differences(before, after);
        let is_loading = entry.stage != Stage::Live;
        let is_stale = treatment == Treatment::Make && found.lacks_values || self.is_respelled(before, told);
        let is_history = before.table.is_full_history() && after.table.is_full_history();
        let may_empty = treatment == Treatment::Make && !is_history;
        if !(is_stale || self.has_unlogged_rows(before, after, &found)) {
            let restarts = is_loading && (found.reshaped || before.table.target() != after.table.target());
            if restarts {
                steps.altered.reloads.restart.push(id);
            }
            return Ok(restarts && found.reshaped && entry.replace && may_empty);
        }
        if treatment == Treatment::Ignore && !is_loading {
            let note = Code::NotCopied.finding(format!(
                "the source has rewritten {}, and it has not been loaded again. Once its columns match, run `millrace load`.",
                after.table.name
            ));
            steps.altered.notes.push(note);
            return Ok(false);
        }
        let is_allowed = is_loading && entry.replace || self.occasion.decision() == Some(DdlDecision::Forced);
        let keeper = after.table.rule().and_then(Rule::keeper).filter(|_| !self.occasion.brings(id));
        let is_kept = before.holds_more && self.rule(&after.table) == Ddl::Keep && !is_history;
        if let Some(keeper) = keeper.or(is_kept.then_some("ddl = \"keep\"")).filter(|_| !is_allowed) {
            return Err(would_lose_rows(&after.table.name, keeper));
        }
        after.holds_more = false;
        steps.altered.reloads.replace.push(id);
        Ok(may_empty)
    }
}
