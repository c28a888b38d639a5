//! Whether the destination's sequences would hand out a value that the source's have.

use millrace_model::{
    Code, Result, TableName,
    compare::{Compared, NotCompared, SchemaDifference, SourceSchema},
    schema::{Key, SequenceValue, SequenceValues},
};
use millrace_postgres_client::{
    Explain,
    sql::{list, literal},
};

use crate::connection::Connection;

/// Each sequence is locked while it is read.
const AT_ONCE: usize = 200;

#[derive(Debug, PartialEq)]
enum SequenceState {
    Level,
    Behind,
    Ahead,
}

/// The source's sequence was at `before` when the stream last told the destination, and has since come to `after`.
fn sequence_state(ours: SequenceValue, [before, after]: [SequenceValue; 2], increment: i64) -> SequenceState {
    let rank = |value: SequenceValue| {
        (i128::from(value.last) + if value.called { i128::from(increment) } else { 0 }) * i128::from(increment.signum())
    };
    if rank(after) < rank(before) {
        // The source's sequence has been set back, or has cycled.
        SequenceState::Level
    } else if rank(ours) < rank(before) {
        SequenceState::Behind
    } else if rank(ours) > rank(after) {
        SequenceState::Ahead
    } else {
        SequenceState::Level
    }
}

/// Each sequence's value and increment. `None` for one that the role may not read.
async fn read(connection: &Connection, names: &[&TableName]) -> Result<Vec<Option<(SequenceValue, i64)>>> {
    const DOING: &str = "read the destination's sequences";
    let query = format!(
        "SELECT (SELECT seqincrement FROM pg_sequence WHERE seqrelid = to_regclass(name) AND has_sequence_privilege(seqrelid, 'SELECT'))
         FROM unnest(ARRAY[{}]) WITH ORDINALITY AS listed (name, place) ORDER BY place",
        list(names.iter().map(|name| literal(&name.sql())), ", ")
    );
    let increments: Vec<Option<i64>> =
        connection.text_rows(&query).await.doing(DOING)?.concat().iter().map(|text| text.parse().ok()).collect();
    let readable = names.iter().zip(&increments).filter(|(_, increment)| increment.is_some());
    let selects = list(readable.map(|(name, _)| format!("SELECT last_value, is_called FROM {};", name.sql())), "");
    let mut values = connection
        .text_rows(&format!("SAVEPOINT sequences; {selects} ROLLBACK TO sequences"))
        .await
        .doing(DOING)?
        .into_iter();
    let mut value = |increment: i64| {
        let row = values.next()?;
        Some((SequenceValue { last: row[0].parse().ok()?, called: row[1] == "t" }, increment))
    };
    Ok(increments.into_iter().map(|increment| value(increment?)).collect())
}

/// `sequences` are those that both ends have. Returns the values for those that are behind.
pub(super) async fn compare(
    connection: &Connection,
    schema: &SourceSchema,
    sequences: &[(Key, TableName)],
    found: &mut Compared,
) -> Result<SequenceValues> {
    let mut due = SequenceValues::new();
    for some in sequences.chunks(AT_ONCE) {
        let ours = read(connection, &some.iter().map(|(_, name)| name).collect::<Vec<_>>()).await?;
        for ((key, name), ours) in some.iter().zip(ours) {
            let label = format!("sequence {name}");
            let unreadable = |end: &str| {
                NotCompared::new(&label, format!("Millrace's role may not read it at the {end}. Grant it SELECT."))
            };
            match (ours, schema.sequences.each_ref().map(|sample| sample.get(&key.1).copied())) {
                (None, _) => found.not_compared.push(unreadable("destination")),
                (_, [None, None]) => found.not_compared.push(unreadable("source")),
                (Some((ours, increment)), [Some(before), Some(after)]) => {
                    let how = |word: &str| {
                        format!("it is at {} at the destination, {word} the source's {}", ours.last, before.last)
                    };
                    match sequence_state(ours, [before, after], increment) {
                        SequenceState::Level => {}
                        SequenceState::Ahead => {
                            found.findings.push(Code::DestinationOnly.finding(format!("{label}: {}.", how("ahead of"))))
                        }
                        SequenceState::Behind => {
                            found.schema.push(SchemaDifference::new(&label, how("behind")));
                            due.insert(key.1, before);
                        }
                    }
                }
                // The sequence is being created or dropped.
                _ => {}
            }
        }
    }
    Ok(due)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sequence_is_behind_if_it_would_repeat_a_value() {
        let used = |last| SequenceValue { last, called: true };
        let next = |last| SequenceValue { last, called: false };
        assert_eq!(sequence_state(next(5), [used(5), used(9)], 1), SequenceState::Behind);
        assert_eq!(sequence_state(next(6), [used(5), used(9)], 1), SequenceState::Level);
        assert_eq!(sequence_state(used(10), [used(5), used(9)], 1), SequenceState::Ahead);
        assert_eq!(sequence_state(used(-4), [used(-5), used(-5)], -1), SequenceState::Behind);
        assert_eq!(sequence_state(used(1), [used(9), used(1)], 1), SequenceState::Level);
        assert_eq!(sequence_state(used(i64::MAX), [used(i64::MAX); 2], 7), SequenceState::Level);
    }
}
