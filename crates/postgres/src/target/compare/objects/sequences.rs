//! Whether the destination's sequences would hand out a value that the source's have.

use millrace_model::{
    Code, Result, TableName,
    compare::{Compared, NotCompared, SchemaDifference, SourceSchema},
    schema::{Key, SequenceValue, SequenceValues},
};

use crate::{
    Explain, Target,
    sql::{list, literal},
};

/// Each is locked while it is read.
const AT_ONCE: usize = 200;

#[derive(Debug, PartialEq)]
enum Standing {
    Level,
    Behind,
    Ahead,
}

/// The source's was at `before` when the stream last told the destination, and has since come to `after`.
fn standing(own: SequenceValue, [before, after]: [SequenceValue; 2], increment: i64) -> Standing {
    let rank = |value: SequenceValue| {
        (i128::from(value.last) + if value.called { i128::from(increment) } else { 0 }) * i128::from(increment.signum())
    };
    if rank(after) < rank(before) {
        // It has been set back, or has cycled.
        Standing::Level
    } else if rank(own) < rank(before) {
        Standing::Behind
    } else if rank(own) > rank(after) {
        Standing::Ahead
    } else {
        Standing::Level
    }
}

/// With its increment. `None` for one that the role may not read.
async fn read(target: &Target, names: &[&TableName]) -> Result<Vec<Option<(SequenceValue, i64)>>> {
    const DOING: &str = "read the destination's sequences";
    let query = format!(
        "SELECT (SELECT seqincrement FROM pg_sequence WHERE seqrelid = to_regclass(name) AND has_sequence_privilege(seqrelid, 'SELECT'))
         FROM unnest(ARRAY[{}]) WITH ORDINALITY AS listed (name, place) ORDER BY place",
        list(names.iter().map(|name| literal(&name.sql())), ", ")
    );
    let increments: Vec<Option<i64>> =
        target.text_rows(&query).await.doing(DOING)?.concat().iter().map(|it| it.parse().ok()).collect();
    let readable = names.iter().zip(&increments).filter(|(_, increment)| increment.is_some());
    let selects = list(readable.map(|(name, _)| format!("SELECT last_value, is_called FROM {};", name.sql())), "");
    let mut values = target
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
    target: &Target,
    schema: &SourceSchema,
    sequences: &[(Key, TableName)],
    found: &mut Compared,
) -> Result<SequenceValues> {
    let mut due = SequenceValues::new();
    for some in sequences.chunks(AT_ONCE) {
        let own = read(target, &some.iter().map(|(_, name)| name).collect::<Vec<_>>()).await?;
        for ((key, name), own) in some.iter().zip(own) {
            let label = format!("sequence {name}");
            let unreadable = |end: &str| {
                NotCompared::new(&label, format!("Millrace's role may not read it at the {end}. Grant it SELECT."))
            };
            match (own, schema.sequences.each_ref().map(|sample| sample.get(&key.1).copied())) {
                (None, _) => found.not_compared.push(unreadable("destination")),
                (_, [None, None]) => found.not_compared.push(unreadable("source")),
                (Some((own, increment)), [Some(before), Some(after)]) => {
                    let how = |word: &str| {
                        format!("it is at {} at the destination, {word} the source's {}", own.last, before.last)
                    };
                    match standing(own, [before, after], increment) {
                        Standing::Level => {}
                        Standing::Ahead => {
                            found.findings.push(Code::DestinationOnly.finding(format!("{label}: {}.", how("ahead of"))))
                        }
                        Standing::Behind => {
                            found.schema.push(SchemaDifference::new(&label, how("behind")));
                            due.insert(key.1, before);
                        }
                    }
                }
                // It is being created or dropped.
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
        let (used, next) = (|last| SequenceValue { last, called: true }, |last| SequenceValue { last, called: false });
        assert_eq!(standing(next(5), [used(5), used(9)], 1), Standing::Behind);
        assert_eq!(standing(next(6), [used(5), used(9)], 1), Standing::Level);
        assert_eq!(standing(used(10), [used(5), used(9)], 1), Standing::Ahead);
        assert_eq!(standing(used(-4), [used(-5), used(-5)], -1), Standing::Behind);
        assert_eq!(standing(used(1), [used(9), used(1)], 1), Standing::Level);
        assert_eq!(standing(used(i64::MAX), [used(i64::MAX); 2], 7), Standing::Level);
    }
}
