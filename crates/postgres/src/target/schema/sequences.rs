//! Sequence values.

use millrace_model::{
    Finding, Result,
    schema::{Key, SequenceValue, SequenceValues},
};

use super::{
    plan::{Known, State, Statement, Step, Treatment},
    records::among,
    run::Run,
};
use crate::{sql::literal, target::Target};

/// It goes back only if the source's has, so an application that has switched to the destination gets no number twice.
fn set(name: &str, SequenceValue { last, called }: SequenceValue, given: Option<SequenceValue>) -> Statement {
    let sequence = literal(name);
    let ahead_of = |value: &str| format!("sign(seqincrement) * (({value})::numeric - ({last})) > 0");
    let went_back = given.map_or("false".into(), |given| {
        format!("({} OR {} AND NOT {called})", ahead_of(&given.last.to_string()), given.last == last)
    });
    let is_due = format!(
        "(SELECT ({last}) BETWEEN seqmin AND seqmax AND ({went_back} OR NOT coalesce({} OR NOT {called} AND own = ({last}), false))
          FROM pg_sequence, LATERAL (SELECT CASE WHEN has_sequence_privilege(seqrelid, 'SELECT, USAGE') THEN pg_sequence_last_value(seqrelid) END) AS now (own)
          WHERE seqrelid = to_regclass({sequence}))",
        ahead_of("own")
    );
    Statement::new(format!("SELECT pg_catalog.setval({sequence}, '{last}', {called})")).only_if(is_due).optional()
}

/// A member of a peer group keeps to its own values.
fn advance(name: &str, SequenceValue { last, called }: SequenceValue) -> Statement {
    Statement::new(format!("SELECT millrace.peer_advance({}, '{last}', {called})", literal(name))).optional()
}

impl Target {
    /// Returns notes.
    pub(in crate::target) async fn set_sequence_values(&mut self, values: &SequenceValues) -> Result<Vec<Finding>> {
        self.begin().await?;
        let (mut known, mut run) = (Known::default(), Run::default());
        self.fetch(&mut known, &[among("key", values.keys().copied().map(Key::relation))]).await?;
        for (key, value) in values.iter().map(|(id, value)| (Key::relation(*id), *value)) {
            let Some(record) =
                known.get(key).filter(|record| record.state == State::Present && record.value != Some(value))
            else {
                continue;
            };
            if known.table_of(&record.object).is_some_and(|table| !self.stream.selection.selects(&table.table))
                && record.object.definition.is_none()
            {
                continue;
            }
            let statements = vec![match self.stream.link {
                Some(_) => advance(&known.name(&record.object), value),
                None => set(&known.name(&record.object), value, record.value),
            }];
            let noted = run.notes.len();
            self.run_step(
                &Step { key, treatment: Treatment::Make, only_if: None, statements, optional: false },
                &mut run,
            )
            .await?;
            known.edit(key, |record| record.value = Some(value).filter(|_| run.notes.len() == noted));
        }
        self.save(&mut known).await?;
        Ok(run.notes)
    }
}
