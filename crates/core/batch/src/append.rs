//! What an append-only table may take next.

use std::num::NonZeroU64;

use millrace_model::{Change, Op, Row, Value};

/// The last row of a table, by its position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct End {
    pub position: i128,
    /// One, for a table without a length column.
    pub length: i128,
}

/// One table's rule, with the numbers of its columns in a row schema.
#[derive(Clone, Copy, Debug)]
pub struct Appending {
    pub position: usize,
    pub length: Option<usize>,
    pub block_size: Option<NonZeroU64>,
}

fn number(row: Option<Row<'_>>, column: usize) -> Option<i128> {
    str::from_utf8(row?.values().nth(column)?.text()?).ok()?.parse::<i64>().ok().map(i128::from)
}

impl Appending {
    /// The table's end after an insert; `None` for a harmless update. The error says what the change would do.
    pub fn judge(&self, change: &Change<'_>) -> Result<Option<End>, String> {
        let name = |column: usize| &change.schema.columns[column].name;
        let at = number(Some(change.identity()), self.position).map_or("null".into(), |position| position.to_string());
        match change.op {
            Op::Truncate => Err("the source has truncated it".into()),
            Op::Delete => Err(format!("the source has deleted the row at {} = {at}", name(self.position))),
            Op::Update => {
                let is_changed = |column: &usize| {
                    let is_logged = change.schema.full_identity || change.schema.columns[*column].identifies;
                    let was = change.identity().values().nth(*column);
                    let now = change.new_values().nth(*column);
                    is_logged && was != now && now != Some(Value::Unchanged)
                };
                match [self.position].into_iter().chain(self.length).find(is_changed) {
                    None => Ok(None),
                    Some(column) => Err(format!(
                        "the source has changed {} of the row at {} = {at}",
                        name(column),
                        name(self.position)
                    )),
                }
            }
            Op::Insert => {
                let position = number(change.new, self.position)
                    .ok_or_else(|| format!("a new row has no whole number in {}", name(self.position)))?;
                let length = self.length.map_or(Ok(1), |column| {
                    number(change.new, column).filter(|length| *length > 0).ok_or_else(|| {
                        format!("the new row at {} = {at} has no positive {}", name(self.position), name(column))
                    })
                })?;
                Ok(Some(End { position, length }))
            }
        }
    }

    /// The position that follows `end`, and the start of the next block if that is another.
    fn next(&self, end: End) -> (i128, Option<i128>) {
        let next = end.position.saturating_add(end.length);
        let block = self.block_size.map(|size| next.saturating_add((-next).rem_euclid(size.get().into())));
        (next, block.filter(|start| *start != next))
    }

    /// An empty table takes any position.
    pub fn admits(&self, end: Option<End>, position: i128) -> bool {
        end.map(|end| self.next(end)).is_none_or(|(next, block)| position == next || Some(position) == block)
    }

    pub fn show_next(&self, end: End) -> String {
        match self.next(end) {
            (next, None) => next.to_string(),
            (next, Some(block)) => format!("{next} or {block}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_follows_the_last_or_starts_the_next_block() {
        let admitted = |block_size, position, length| {
            let rule = Appending { position: 0, length: None, block_size: NonZeroU64::new(block_size) };
            (-300..300).filter(|next| rule.admits(Some(End { position, length }), *next)).collect::<Vec<_>>()
        };
        assert_eq!(admitted(0, 7, 1), [8]);
        assert_eq!(admitted(100, 70, 20), [90, 100]);
        assert_eq!(admitted(100, 70, 30), [100]);
        assert_eq!(admitted(100, 70, 40), [110, 200]);
        assert_eq!(admitted(100, -70, 20), [-50, 0]);
    }
}
