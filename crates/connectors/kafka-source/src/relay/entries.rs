//! Turns a message's entries into schema changes and rows.

use std::sync::Arc;

use millrace_formats::transaction::{Entry, Operation, TableHeader};
use millrace_model::{Op, RowWriter, Signal, TableName, Value};

use super::Relay;
use crate::{
    rows,
    tables::{Known, table_name},
};

impl Relay {
    fn announce(&mut self, known: &Known, is_empty: bool, is_rewritten: bool) {
        let before = self.state.tables.get(known.table.id);
        let mut change = known.change_from(before, is_empty || !self.state.checkpoint.is_trimmed);
        change.rewritten.extend(before.filter(|_| is_rewritten).map(|_| known.table.id));
        self.log.signal(Signal::Schema(change.into()));
        self.table_cache.clear();
        Arc::make_mut(&mut self.state.tables).put(known.clone());
    }

    pub(super) fn declare(
        &mut self,
        name: TableName,
        former_name: Option<TableName>,
        entry: &TableHeader<'_>,
        is_empty: bool,
        is_rewritten: bool,
    ) -> Result<Known, String> {
        let known = self.state.tables.declared(name, former_name, entry)?;
        if let Some(other) =
            self.state.tables.named(&known.table.name).filter(|other| other.table.id != known.table.id).cloned()
        {
            self.forget(&other, other.schema().removal());
        }
        self.announce(&known, is_empty, is_rewritten);
        Ok(known)
    }

    fn forget(&mut self, known: &Known, change: millrace_model::schema::SchemaChange) {
        self.log.signal(Signal::Schema(change.into()));
        self.table_cache.clear();
        Arc::make_mut(&mut self.state.tables).remove(known.table.id);
    }

    fn take_schema_change(&mut self, entry: &Entry<'_>) -> Result<(), String> {
        if entry.table.is_none() {
            return Ok(());
        }
        let name = table_name(entry.table.as_deref())?;
        let former_name = entry.former_name.as_deref().map(Some).map(table_name).transpose()?;
        match entry.described() {
            _ if entry.dropped => {
                if let Some(known) = self.state.tables.named(&name).cloned() {
                    self.forget(&known, known.schema().removal());
                }
            }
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
                self.log.change(self.messages.clone(), Op::Insert, None, Some(row));
                return Ok(());
            }
            Operation::Insert => Op::Insert,
            Operation::Update => Op::Update,
            Operation::Delete => Op::Delete,
            Operation::Truncate => Op::Truncate,
        };
        let text = entry.table.as_deref().ok_or("a change names no \"table\"")?;
        let tables = self.state.tables.clone();
        let known = self.table_cache.get(text).and_then(|(id, _)| tables.get(*id));
        let name = known.map_or_else(|| table_name(Some(text)), |known| Ok(known.table.name.clone()))?;
        let known = known.or_else(|| tables.named(&name));
        let grown = tables.shown(&name, known, entry)?;
        if let Some(grown) = &grown {
            self.announce(grown, false, false);
        }
        let known = grown.as_ref().or(known).expect("a table that is not known has been shown");
        if !self.table_cache.contains_key(text) {
            self.table_cache.insert(text.into(), (known.table.id, None));
        }
        rows::write(
            known,
            op,
            entry,
            &mut self.table_cache.get_mut(text).expect("the table has just been cached").1,
            &mut self.log,
        )
    }
}
