//! A partitioned table is a view of its partitions.

use std::collections::{BTreeMap, BTreeSet};

use millrace_connector::Treatment;

use super::{Move, Planner, step};
use crate::schema::{
    TableRecord,
    edit::{Edit, EditSteps},
};

impl Planner<'_> {
    /// Each view is recreated whenever one of its partitions changes.
    pub(super) fn remake_views(&self, moves: &BTreeMap<u32, Move>, steps: &mut EditSteps) {
        let now = |id: u32| moves.get(&id).map_or(self.records.get(id), |table_move| table_move.after.as_ref());
        let has_steps: BTreeSet<u32> = steps.steps.iter().map(|step| step.id).collect();
        let view_inputs = |record: &Option<TableRecord>| {
            record.as_ref().map(|record| {
                (
                    record.at.clone(),
                    record.ancestors.clone(),
                    record.is_kept,
                    record.sent().map(|column| column.name.clone()).collect::<Vec<_>>(),
                )
            })
        };
        let changed = moves.iter().filter(|(id, table_move)| {
            has_steps.contains(id) || view_inputs(&table_move.before) != view_inputs(&table_move.after)
        });
        let records = changed.flat_map(|(_, table_move)| table_move.before.iter().chain(&table_move.after));
        let parents: BTreeSet<u32> = records
            .flat_map(|record| record.ancestors.iter().copied().chain(record.is_partitioned.then_some(record.table.id)))
            .collect();
        let all: BTreeSet<u32> =
            self.records.all().map(|record| record.table.id).chain(moves.keys().copied()).collect();
        for id in parents {
            let was = self.records.get(id);
            let is = now(id);
            let Some(record) =
                is.or(was).filter(|record| self.treatment(&record.table) == Treatment::Make || was.is_none())
            else {
                continue;
            };
            let parts = all
                .iter()
                .filter_map(|table_id| now(*table_id))
                .filter(|part| part.ancestors.contains(&id) && !part.is_partitioned && !part.is_kept);
            let parts: Vec<String> = parts.map(|part| part.at.clone()).collect();
            let is_replaced = is.is_some_and(|is| was.is_some_and(|was| was.at == is.at)) && !parts.is_empty();
            // Where DROP and CREATE do not commit together, readers would miss the view in between.
            if let Some(was) = was.filter(|_| !is_replaced || self.dialect.syntax().alters_in_transaction) {
                steps.steps.insert(0, step(was, Treatment::Make, Edit::DropView));
            }
            let columns = record.sent().map(|column| column.name.clone()).collect();
            steps.steps.extend(
                is.filter(|_| !parts.is_empty()).map(|is| step(is, Treatment::Make, Edit::View { columns, parts })),
            );
        }
    }
}
