//! The checks around writes to append-only tables.
//!
//! All that can be judged without the destination is judged before anything of a batch is written.

use std::collections::{BTreeMap, btree_map::Entry};

use millrace_batch::append::{Appending, End};
use millrace_connector::{ResolvedConflict, WriteError};
use millrace_model::{
    Change, Fault, FaultCode, Result, TableName, TableRef,
    rule::{AppendCheck, Mode},
};
use millrace_rules::{Layout, bind};

use super::{mode_sink, table_of};
use crate::committer::Committer;

/// One table's part in a batch.
struct Tail {
    name: TableName,
    rule: Appending,
    /// The names of the position and length columns at the destination.
    columns: [String; 2],
    check: AppendCheck,
    /// The command that loads the table again.
    load: String,
    /// The index and the position of its first insert.
    first: Option<(usize, i128)>,
    inserts: u64,
    end: Option<End>,
}

#[derive(Default)]
pub(super) struct Appends {
    tails: BTreeMap<u32, Tail>,
    /// The table and the position of each insert, by its index.
    inserts: BTreeMap<usize, (u32, i128)>,
}

impl Tail {
    fn refuse(&self, change: usize, what: &str, remedy: &str) -> Box<WriteError> {
        let fault = Fault::new(FaultCode::AppendViolated, format!("{} is append-only, and {what}", self.name), remedy);
        Box::new(WriteError { fault, change: Some(change), conflict: None, schema_drift: None })
    }

    fn admit(&self, end: Option<End>, change: usize, position: i128) -> Result<(), Box<WriteError>> {
        let Some(end) = end.filter(|_| !self.rule.admits(end, position)) else { return Ok(()) };
        let column = &self.columns[0];
        let next = self.rule.show_next(end);
        let what = format!("a new row has {column} = {position}, where the destination would give it {next}");
        let remedy = format!(
            "To resynchronise, reload it with {}; or take away a row that does not belong there, or add those that it lacks.",
            self.load
        );
        Err(self.refuse(change, &what, &remedy))
    }

    fn foreign_row(&self, change: usize) -> Box<WriteError> {
        let from = self.first.map_or(0, |(_, position)| position);
        let what = format!(
            "the destination has a row at or beyond {} = {from} that the stream did not write",
            self.columns[0]
        );
        self.refuse(change, &what, &format!("To resynchronise, reload it with {}.", self.load))
    }
}

impl Appends {
    /// Whether the destination's end is read right before this change.
    pub(crate) fn rereads(&self, change: usize) -> bool {
        self.inserts.get(&change).is_some_and(|(table, _)| self.tails[table].check == AppendCheck::Every)
    }

    /// No `on_conflict` lets a new row replace, or give way to, one that is there.
    pub(crate) fn without_conflicts(
        &self,
        written: Result<Vec<ResolvedConflict>, Box<WriteError>>,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        let conflicts = match &written {
            Ok(settled) => settled.iter().map(|resolved| resolved.change).collect(),
            Err(refusal) => Vec::from_iter(refusal.change.filter(|_| refusal.conflict.is_some())),
        };
        let insert = conflicts.into_iter().find_map(|change| Some((change, self.inserts.get(&change)?.0)));
        insert.map_or(written, |(change, table)| Err(self.tails[&table].foreign_row(change)))
    }
}

/// Goes by the rule as it is defined now, since a change to it may be the remedy. `None` if that is no longer append.
fn tail_of(committer: &Committer<'_>, table: &TableRef, change: &Change<'_>) -> Result<Option<Tail>> {
    let unfit = |why: String| {
        Fault::new(
            FaultCode::RuleFailed,
            format!("the rule for {} cannot be followed: {why}", table.name),
            "Change the rule.",
        )
    };
    let earlier = table.binding.as_deref().expect("a mode is a rule's");
    let binding = bind(&committer.stream.plan.row_rules, table, earlier.columns.clone(), Some(earlier));
    let Some(binding) = binding.as_ref().filter(|binding| binding.rule.mode() == Mode::Append) else {
        return Ok(None);
    };
    let [position, length] = Layout::new(binding, &binding.columns).map_err(unfit)?.append_columns;
    let find = |name: &String| {
        let found = change.schema.columns.iter().position(|column| column.name == *name);
        found.ok_or_else(|| unfit(format!("its rows have no column {name}")))
    };
    let position = position.unwrap_or_default();
    let rule = Appending {
        position: find(&position)?,
        length: length.as_ref().map(find).transpose()?,
        block_size: binding.rule.block_size,
    };
    Ok(Some(Tail {
        name: change.schema.name.clone(),
        rule,
        columns: [position.clone(), length.unwrap_or(position)],
        check: binding.rule.append_check.unwrap_or_default(),
        load: format!("`millrace load {} --table {}`", committer.stream.plan.name(), table.name.shell_word()),
        first: None,
        inserts: 0,
        end: None,
    }))
}

/// Also returns how many rows lie at `from` or beyond.
async fn read_end(committer: &mut Committer<'_>, tail: &Tail, from: Option<i128>) -> Result<(Option<End>, u64)> {
    let found =
        mode_sink(&mut **committer.sink)?.last_row(&tail.name, [&tail.columns[0], &tail.columns[1]], from).await?;
    let length = |length: i128| if tail.rule.length.is_some() { length } else { 1 };
    Ok(found.map_or((None, 0), |last| {
        (Some(End { position: last.values[0], length: length(last.values[1]) }), last.rows_from)
    }))
}

pub(super) async fn check_appends(
    committer: &mut Committer<'_>,
    changes: &[Change<'_>],
    unchecked: &[u32],
) -> Result<Appends, Box<WriteError>> {
    let mut appends = Appends::default();
    for (index, change) in changes.iter().enumerate() {
        let Some(table) = table_of(committer, change).filter(|table| table.mode() == Mode::Append) else { continue };
        let id = table.id;
        if unchecked.contains(&id) {
            committer.append_ends.remove(&id);
            continue;
        }
        let tail = match appends.tails.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) if let Some(tail) = tail_of(committer, table, change)? => new.insert(tail),
            Entry::Vacant(_) => continue,
        };
        let judged = tail
            .rule
            .judge(change)
            .map_err(|what| tail.refuse(index, &what, &format!("To resynchronise, reload it with {}.", tail.load)));
        let Some(new) = judged? else { continue };
        if tail.first.is_none() && tail.check == AppendCheck::First {
            tail.end = match committer.append_ends.get(&id) {
                Some(known) if tail.rule.admits(*known, new.position) => *known,
                _ => read_end(committer, tail, None).await?.0,
            };
        }
        tail.admit(tail.end, index, new.position)?;
        tail.first.get_or_insert((index, new.position));
        tail.end = Some(new);
        tail.inserts += 1;
        appends.inserts.insert(index, (id, new.position));
    }
    Ok(appends)
}

pub(super) async fn reread_end(
    committer: &mut Committer<'_>,
    appends: &Appends,
    change: usize,
) -> Result<(), Box<WriteError>> {
    if !appends.rereads(change) {
        return Ok(());
    }
    let (table, position) = appends.inserts[&change];
    let tail = &appends.tails[&table];
    tail.admit(read_end(committer, tail, None).await?.0, change, position)
}

/// Counting finds a foreign row even if it has the position of one of the stream's.
pub(super) async fn confirm_ends(committer: &mut Committer<'_>, appends: Appends) -> Result<(), Box<WriteError>> {
    for (id, tail) in &appends.tails {
        let Some((first, position)) = tail.first else { continue };
        let earlier =
            committer.append_ends.get(id).copied().flatten().filter(|end| tail.rule.admits(Some(*end), position));
        // A jump to the next block leaves room for one after the last end.
        let from = earlier.map_or(position, |end| end.position + 1);
        if read_end(committer, tail, Some(from)).await? != (tail.end, tail.inserts) {
            return Err(tail.foreign_row(first));
        }
        committer.append_ends.insert(*id, tail.end);
    }
    Ok(())
}
