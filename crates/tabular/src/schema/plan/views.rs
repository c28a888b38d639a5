//! A partitioned table is a view of its partitions.

use std::collections::{BTreeMap, BTreeSet};

use millrace_schedule::Treatment;

use super::{Move, Planner, step};
use crate::schema::{
    edit::{Edit, Steps},
    form::Form,
};

impl Planner<'_> {
    /// Each is made anew whenever one of its partitions changes.
    pub(super) fn remake_views(&self, moves: &BTreeMap<u32, Move>, steps: &mut Steps) {
        let now = |id: u32| moves.get(&id).map_or(self.forms.get(id), |own| own.after.as_ref());
        let has_steps: BTreeSet<u32> = steps.steps.iter().map(|step| step.id).collect();
        let outline = |form: &Option<Form>| {
            form.as_ref().map(|own| {
                (
                    own.at.clone(),
                    own.ancestors.clone(),
                    own.is_kept,
                    own.sent().map(|it| it.name.clone()).collect::<Vec<_>>(),
                )
            })
        };
        let changed =
            moves.iter().filter(|(id, own)| has_steps.contains(id) || outline(&own.before) != outline(&own.after));
        let forms = changed.flat_map(|(_, own)| own.before.iter().chain(&own.after));
        let parents: BTreeSet<u32> = forms
            .flat_map(|form| form.ancestors.iter().copied().chain(form.is_partitioned.then_some(form.table.id)))
            .collect();
        let all: BTreeSet<u32> = self.forms.all().map(|form| form.table.id).chain(moves.keys().copied()).collect();
        for id in parents {
            let (was, is) = (self.forms.get(id), now(id));
            let Some(form) = is.or(was).filter(|form| self.treatment(&form.table) == Treatment::Make || was.is_none())
            else {
                continue;
            };
            let parts = all
                .iter()
                .filter_map(|own| now(*own))
                .filter(|own| own.ancestors.contains(&id) && !own.is_partitioned && !own.is_kept);
            let parts: Vec<String> = parts.map(|own| own.at.clone()).collect();
            let is_replaced = is.is_some_and(|is| was.is_some_and(|was| was.at == is.at)) && !parts.is_empty();
            // Where the two do not commit together, readers would miss it in between.
            if let Some(was) = was.filter(|_| !is_replaced || self.dialect.syntax().alters_in_transaction) {
                steps.steps.insert(0, step(was, Treatment::Make, Edit::DropView));
            }
            let columns = form.sent().map(|column| column.name.clone()).collect();
            steps.steps.extend(
                is.filter(|_| !parts.is_empty()).map(|is| step(is, Treatment::Make, Edit::View { columns, parts })),
            );
        }
    }
}
