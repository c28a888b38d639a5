//! Turns a message's entries into schema changes and rows.

use std::sync::Arc;

use millrace_format::transaction::{Entry, Operation, TableEntry};
use millrace_model::{Change, Op, RowWriter, Signal, TableName, Value};

use super::Relay;
use crate::topic::{
    rows,
    tables::{Known, table_name},
};

impl Relay {
    fn announce(&mut self, known: &Known, is_empty: bool, is_rewritten: bool) {
        let before = self.state.tables.get(known.table.id);
        let mut change = known.change_from(before, is_empty || !self.state.standing.is_trimmed);
        change.rewritten.extend(before.filter(|_| is_rewritten).map(|_| known.table.id));
        self.framer.signal(&Signal::Schema(change.into()));
        self.met.clear();
        Arc::make_mut(&mut self.state.tables).put(known.clone());
    }

    pub(super) fn declare(
        &mut self,
        name: TableName,
        former_name: Option<TableName>,
        entry: &TableEntry<'_>,
        is_empty: bool,
        is_rewritten: bool,
    ) -> Result<Known, String> {
        let known = self.state.tables.declared(name, former_name, entry)?;
        if let Some(other) =
            self.state.tables.named(&known.table.name).filter(|other| other.table.id != known.table.id).cloned()
        {
            self.forget(&other, other.drop_change());
        }
        self.announce(&known, is_empty, is_rewritten);
        Ok(known)
    }

    fn forget(&mut self, known: &Known, change: millrace_model::schema::SchemaChange) {
        self.framer.signal(&Signal::Schema(change.into()));
        self.met.clear();
        Arc::make_mut(&mut self.state.tables).remove(known.table.id);
    }

    fn take_schema_change(&mut self, entry: &Entry<'_>) -> Result<(), String> {
        if entry.table.is_none() {
            return Ok(());
        }
        let (name, former_name) =
            (table_name(entry.table.as_deref())?, entry.former_name.as_deref().map(Some).map(table_name).transpose()?);
        match entry.described() {
            _ if entry.dropped => self
                .state
                .tables
                .named(&name)
                .cloned()
                .into_iter()
                .for_each(|known| self.forget(&known, known.drop_change())),
            Some(described) if entry.left => {
                let known = self.state.tables.declared(name, former_name, &described)?;
                let mut change = known.change_from(self.state.tables.get(known.table.id), false);
                change.left.push(known.table.id);
                self.forget(&known, change);
            }
            Some(described) => {
                _ = self.declare(
                    name,
                    former_name,
                    &described,
                    entry.command.as_deref() == Some("CREATE TABLE"),
                    entry.reload,
                )?
            }
            None => {}
        }
        Ok(())
    }

    pub(super) fn take_change(&mut self, entry: &Entry<'_>) -> Result<(), String> {
        let op = match entry.op {
            Operation::Schema => return self.take_schema_change(entry),
            Operation::Message => {
                let (prefix, content) =
                    entry.message().ok_or("a message needs a \"prefix\", and a \"content\" as text or in base64")?;
                let row: RowWriter = [prefix.as_bytes(), &content].map(Value::Text).into_iter().collect();
                self.framer.change(&Change::new(&self.messages, Op::Insert, None, Some(row.row())));
                return Ok(());
            }
            Operation::Insert => Op::Insert,
            Operation::Update => Op::Update,
            Operation::Delete => Op::Delete,
            Operation::Truncate => Op::Truncate,
        };
        let (text, tables) = (entry.table.as_deref().ok_or("a change names no \"table\"")?, self.state.tables.clone());
        let known = self.met.get(text).and_then(|(id, _)| tables.get(*id));
        let name = known.map_or_else(|| table_name(Some(text)), |known| Ok(known.table.name.clone()))?;
        let known = known.or_else(|| tables.named(&name));
        let grown = tables.shown(&name, known, entry)?;
        grown.iter().for_each(|grown| self.announce(grown, false, false));
        let known = grown.as_ref().or(known).expect("a table that is not known has been shown");
        if !self.met.contains_key(text) {
            self.met.insert(text.into(), (known.table.id, None));
        }
        rows::write(known, op, entry, &mut self.met.get_mut(text).expect("it has been met").1, &mut self.framer)
    }
}
