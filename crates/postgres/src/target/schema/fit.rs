//! Whether tables that the destination already has can take a source's rows. It refuses before anything is changed.

use millrace_model::{
    Fault, Position, Result, ShapeColumn, TableName,
    schema::{Description, Key, Object},
};
use millrace_schedule::{Consent, Stage, TableEntry, new_table_has_rows};

use super::plan::{Known, Planner, Terms, Treatment};
use crate::{
    Explain,
    sql::{list, literal},
    target::{Target, catalog::TargetTable},
};

fn check_columns(name: &TableName, found: &TargetTable, columns: &[&Object]) -> Result<()> {
    let mismatches = found.mismatches(columns);
    if mismatches.is_empty() || found.is_shared {
        return Ok(());
    }
    Err(Fault::blocked(
        format!("the table {name} has other columns at the destination: {}", list(mismatches.iter().take(5), "; ")),
        "Alter it to match the source, or drop it so that Millrace creates it.",
    ))
}

impl Target {
    async fn find(&self, name: &TableName) -> Result<Option<TargetTable>> {
        self.describe(name).await.doing(&format!("describe {name} at the destination"))
    }

    /// Takes the new tables that are there already as they are.
    pub(super) async fn adopt_tables(&self, planner: &mut Planner<'_>, terms: Terms<'_>) -> Result<()> {
        let mut with_rows = Vec::new();
        for object in planner.new_tables() {
            let Some(table) = object.table() else { continue };
            let (id, name) = (table.table.id, &table.table.target());
            let entry = terms.ledger.table(id).filter(|entry| entry.stage != Stage::Live || terms.occasion.brings(id));
            if entry.is_some() {
                if let Some(other) = terms.ledger.tables().find(|other| {
                    other.table.id != id && other.table.binding.is_some() && other.table.target() == *name
                }) {
                    let cause = format!("both {} and {} would fill {name}", other.table.name, table.table.name);
                    return Err(Fault::blocked(cause, "Exclude one of them, or give it another target."));
                }
                self.refuse_shared(name).await?;
            }
            // A shared table gets whatever this source needs, rather than be taken as it is.
            let Some(found) = self.find(name).await?.filter(|found| !found.is_shared) else { continue };
            if let Some(entry) = entry {
                let columns = planner.columns(object.key);
                // No load comes for a table that was never declared.
                let is_guessed =
                    columns.iter().any(|it| it.column().is_some_and(|it| it.type_modifier == ShapeColumn::GUESSED));
                let is_loaded = !(self.stream.relayed && terms.ledger.terms.unloaded || is_guessed);
                if !self.stream.relayed
                    && (terms.occasion.change().is_none() || planner.treatment(object) == Treatment::Make)
                {
                    check_columns(name, &found, &columns)?;
                }
                if is_loaded
                    && !entry.by_hand
                    && !entry.replace
                    && table.partition_by.is_none()
                    && self.has_rows(name).await?
                {
                    match terms.occasion.consent() {
                        // Its script has just written them, and the source's stand for the same.
                        _ if found.is_extensions && planner.has_created_extension => planner.altered.replace.push(id),
                        Consent::Forced => planner.altered.replace.push(id),
                        Consent::Skipped => planner.altered.aside.push(id),
                        Consent::None | Consent::Resumed | Consent::Had => with_rows.push(name.clone()),
                    }
                }
            }
            planner.adopt(object);
        }
        match (with_rows.first(), terms.occasion.change()) {
            (None, _) => Ok(()),
            (Some(_), None) => Err(self.has_rows_fault(&with_rows.iter().collect::<Vec<_>>())),
            (Some(name), Some(_)) => Err(new_table_has_rows(&name.to_string())),
        }
    }

    /// Gets tables ready for a load's rows.
    pub(in crate::target) async fn prepare_tables(
        &mut self,
        tables: &[&TableEntry],
        description: &Description,
        snapshot: Position,
    ) -> Result<()> {
        let mut columns: std::collections::BTreeMap<Key, Vec<&Object>> = Default::default();
        for column in description.objects.iter().filter(|object| object.column().is_some()) {
            columns.entry(Key::relation(column.key.1)).or_default().push(column);
        }
        for entry in tables {
            let name = &entry.table.target();
            self.refuse_shared(name).await?;
            let missing = || {
                Fault::blocked(
                    format!("the table {name} does not exist at the destination"),
                    "Run `millrace load` to have it created.",
                )
            };
            let found = self.find(name).await?.ok_or_else(missing)?;
            check_columns(name, &found, columns.get(&Key::relation(entry.table.id)).map_or(&[], Vec::as_slice))?;
        }
        self.untie_tables(&tables.iter().map(|entry| entry.table.target()).collect::<Vec<_>>(), snapshot).await
    }

    pub(in crate::target) async fn untie_tables(&mut self, names: &[TableName], position: Position) -> Result<()> {
        self.begin_schema_work().await?;
        let mut known = Known::default();
        self.set_constraints_aside(&names.iter().collect::<Vec<_>>(), &mut known, position).await?;
        self.save(&mut known).await?;
        self.end_schema_work().await
    }

    pub(in crate::target) async fn refuse_own_source(&self, source_slot: &str) -> Result<()> {
        let query = format!(
            "SELECT 1 FROM pg_replication_slots WHERE slot_name = {} AND database = current_database()",
            literal(source_slot)
        );
        if self.text_rows(&query).await.doing("identify the destination")?.is_empty() {
            return Ok(());
        }
        Err(Fault::blocked(
            "the destination is the source database itself",
            "Point the destination's URL at another database.",
        ))
    }

    async fn refuse_shared(&self, table: &TableName) -> Result<()> {
        self.other_filler(table).await?.map_or(Ok(()), |other| Err(millrace_schedule::filled_twice(&other, table)))
    }

    /// Another stream into this table. Those of one peer group, and those that mark their rows, can share one.
    pub(in crate::target) async fn other_filler(&self, table: &TableName) -> Result<Option<String>> {
        let query = format!(
            "SELECT done.name FROM millrace.done_tables JOIN millrace.done USING (stream)
             WHERE table_name = {} AND stream <> {} AND installation = {} AND {} IS DISTINCT FROM split_part(done.name, '/', 1)
                AND coalesce(entry::json #>> '{{table,binding,origin,column}}' <> {} OR entry::json #>> '{{table,binding,origin,source}}' = {}, true)",
            literal(&table.sql()),
            literal(self.stream.id.as_str()),
            literal(self.stream.installation.as_str()),
            self.stream.link.as_ref().and(self.stream.name.split('/').next()).map_or("NULL".into(), literal),
            literal(self.stream.origin.as_ref().map_or("", |origin| &origin.column)),
            literal(self.stream.origin.as_ref().map_or("", |origin| &origin.source))
        );
        Ok(self.text_rows(&query).await.doing("read the done-message table")?.concat().pop())
    }
}
