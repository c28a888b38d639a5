//! A member's tables may have been renamed, or have gained or lost columns, while rows were on their way.

use std::sync::Arc;

use millrace_batch::runs::TableRun;
use millrace_connector::WriteError;
use millrace_model::{ColumnSchema, Fault, FaultCode, Result, RowSchema};
use millrace_postgres_client::Explain;
use millrace_postgres_sink::LocalNames;

use super::merger::{DOING, Merger, TableChanges, Work};
use crate::merge::unversioned;

/// Records the names of tables that a load has created, which the other streams knew of before they existed.
pub(crate) const NAME_ALL: &str = "millrace.peer_name(ARRAY(SELECT stream FROM millrace.peer_streams), NULL, false)";

impl Merger<'_> {
    /// The member's own row schema, for a table of which only removals have come.
    async fn local_schema(&self, table: u32) -> Result<Arc<RowSchema>> {
        let unknown = || {
            Fault::new(
                FaultCode::PeerDiverged,
                "a table of the sender's is not known at the member",
                "Run `millrace load` for this stream.",
            )
        };
        let name = self.state.tables[&table].name.clone().ok_or_else(unknown)?;
        let found = self.writer.connection.describe(&name).await.doing(DOING)?.ok_or_else(unknown)?;
        let columns = found.columns.into_iter().map(|column| ColumnSchema {
            name: column.name,
            type_id: column.type_id,
            type_modifier: ColumnSchema::GUESSED,
            identifies: true,
        });
        Ok(RowSchema { table, name, full_identity: true, omissions: Default::default(), columns: columns.collect() }
            .into())
    }

    /// Returns the row schema that the table is planned for.
    pub(super) async fn plan_table(
        &mut self,
        table: u32,
        table_changes: &TableChanges<'_>,
        work: &Work<'_, '_>,
    ) -> Result<Arc<RowSchema>, Box<WriteError>> {
        let found = &work.turn.tables[&table];
        if self.state.tables.get(&table) != Some(found) {
            self.state.tables.insert(table, found.clone());
            self.writer
                .local_names
                .insert(table, LocalNames { table: found.name.clone(), columns: found.columns.clone() });
            self.writer.plans.remove(&table);
            self.state.constraints.remove(&table);
        }
        let mut schemas = table_changes.rows.iter().map(|at| work.changes[*at].schema);
        let schema = match schemas.next().or(self.state.open.schemas.get(&table)) {
            Some(schema) => schema.clone(),
            None => self.local_schema(table).await?,
        };
        if schemas.any(|other| *other != schema) {
            return Err(unversioned(&schema.name).into());
        }
        self.state.open.schemas.insert(table, schema.clone());
        let first_change =
            table_changes.rows.first().copied().or(table_changes.stamps.first().map(|(at, _)| *at)).unwrap_or(0);
        self.writer.plan(&[TableRun { schema: &schema, first_change, count: 0 }]).await?;
        Ok(schema)
    }
}
