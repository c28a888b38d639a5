//! Sequence values.

use millrace_connector::Treatment;
use millrace_model::{
    Finding, Result,
    schema::{Key, SequenceValue, SequenceValues},
};
use millrace_postgres_client::sql::literal;

use super::{
    plan::{DdlStep, Known, State, Statement},
    records::{among, fetch, save},
    run::{Run, run_step},
};
use crate::connection::Connection;

/// The sequence goes back only if the source's has, so an application that has switched to the destination
/// gets no number twice.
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

/// Sets the destination's sequences to the source's values. Returns notes.
pub(crate) async fn set_sequence_values(connection: &mut Connection, values: &SequenceValues) -> Result<Vec<Finding>> {
    connection.begin().await?;
    let mut known = Known::default();
    let mut run = Run::default();
    fetch(connection, &mut known, &[among("key", values.keys().copied().map(Key::relation))]).await?;
    for (key, value) in values.iter().map(|(id, value)| (Key::relation(*id), *value)) {
        let Some(record) =
            known.get(key).filter(|record| record.state == State::Present && record.value != Some(value))
        else {
            continue;
        };
        if known.table_of(&record.object).is_some_and(|table| !connection.stream.selection.selects(&table.table))
            && record.object.definition.is_none()
        {
            continue;
        }
        let statements = vec![match &connection.local_writes {
            Some(writes) => Statement::new(writes.advance_sequence(&known.name(&record.object), value)).optional(),
            None => set(&known.name(&record.object), value, record.value),
        }];
        let noted = run.notes.len();
        run_step(
            connection,
            &DdlStep { key, treatment: Treatment::Make, only_if: None, statements, optional: false },
            &mut run,
        )
        .await?;
        known.edit(key, |record| record.value = Some(value).filter(|_| run.notes.len() == noted));
    }
    save(connection, &mut known).await?;
    Ok(run.notes)
}
