//! Reads the information schema.

use millrace_sql_sink::{Column, DbError, Dialect, Holds, Index, Table};

use crate::{Connection, types};

/// A column from its name, type and collation.
fn column(name: &str, kind: &str, collation: &str) -> Column {
    let is_exact = collation.is_empty() || collation.ends_with("nopad_bin") || collation.ends_with("0900_bin");
    let declared = if collation.is_empty() { kind.into() } else { format!("{kind} COLLATE {collation}") };
    Column {
        name: name.into(),
        declared,
        holds: types::holds(kind),
        not_null: false,
        default: None,
        generated: false,
        folds: !is_exact,
    }
}

impl Connection {
    fn triggers_sql(&self, table: &str) -> String {
        format!(
            "SELECT count(*) FROM information_schema.triggers WHERE event_object_schema = DATABASE() AND event_object_table = {}",
            self.dialect.text(table)
        )
    }

    /// Reading the table keeps others from altering it until the transaction ends.
    pub(crate) async fn table_version(&mut self, table: &str) -> Result<String, DbError> {
        let quoted = self.dialect.quote(table);
        let found = self
            .texts(&format!("SELECT 1 FROM {quoted} LIMIT 0; SHOW CREATE TABLE {quoted}; {}", self.triggers_sql(table)))
            .await?;
        Ok(found
            .concat()
            .iter()
            .flat_map(|text| text.split(' '))
            .filter(|word| !word.starts_with("AUTO_INCREMENT="))
            .collect())
    }

    pub(crate) async fn describe_table(&mut self, name: &str) -> Result<Option<Table>, DbError> {
        let constant = self.dialect.text(name);
        let is_this_table = format!("table_schema = DATABASE() AND table_name = {constant}");
        let engine = format!(
            "SELECT engine, (SELECT transactions FROM information_schema.engines e WHERE e.engine = t.engine)
             FROM information_schema.tables t WHERE {is_this_table} AND table_type <> 'VIEW'"
        );
        let Some(engine) = self.texts(&engine).await?.pop() else { return Ok(None) };
        let flaw =
            format!("has the engine {} at the destination, which has no transactions; make it InnoDB", engine[0]);
        let mut table = Table { name: name.into(), flaw: (engine[1] != "YES").then_some(flaw), ..Table::default() };

        let columns = format!(
            "SELECT column_name, column_type, collation_name, is_nullable, column_default IS NOT NULL, lower(extra), column_default
             FROM information_schema.columns WHERE {is_this_table} ORDER BY ordinal_position"
        );
        for row in self.texts(&columns).await? {
            table.columns.push(Column {
                not_null: row[3] == "NO",
                default: (row[4] == "1" || row[5].contains("auto_increment")).then(|| row[6].clone()),
                generated: row[5].contains("virtual generated") || row[5].contains("stored generated"),
                ..column(&row[0], &row[1], &row[2])
            });
        }
        let indexes = format!(
            "SELECT index_name, non_unique, CASE WHEN sub_part IS NULL THEN column_name END FROM information_schema.statistics
             WHERE {is_this_table} ORDER BY index_name <> 'PRIMARY', index_name, seq_in_index"
        );
        for parts in self.texts(&indexes).await?.chunk_by(|a, b| a[0] == b[0]) {
            let columns: Option<Vec<_>> =
                parts.iter().map(|part| Some(part[2].clone()).filter(|name| !name.is_empty())).collect();
            let name = parts[0][0].clone();
            table.indexes.push(Index {
                primary: name == "PRIMARY",
                unique: parts[0][1] == "0",
                columns: columns.unwrap_or_default(),
                name,
            });
        }
        table.triggered = self.texts(&self.triggers_sql(name)).await?.concat() != ["0"];
        let cascades = format!(
            "SELECT delete_rule IN ('CASCADE', 'SET NULL') OR update_rule IN ('CASCADE', 'SET NULL')
             FROM information_schema.referential_constraints WHERE constraint_schema = DATABASE() AND table_name = {constant}"
        );
        table.cascaded = self.texts(&cascades).await?.concat().contains(&"1".into());
        Ok(Some(table))
    }

    pub(crate) async fn describe_procedure(&mut self, name: &str) -> Result<Option<Vec<Column>>, DbError> {
        let name = self.dialect.text(name);
        let exists = format!(
            "SELECT 1 FROM information_schema.routines WHERE routine_schema = DATABASE() AND routine_name = {name} AND routine_type = 'PROCEDURE'"
        );
        if self.texts(&exists).await?.is_empty() {
            return Ok(None);
        }
        let parameters = format!(
            "SELECT parameter_name, dtd_identifier, collation_name, parameter_mode FROM information_schema.parameters
             WHERE specific_schema = DATABASE() AND specific_name = {name} AND routine_type = 'PROCEDURE' ORDER BY ordinal_position"
        );
        let parameter = |row: &Vec<String>| match &*row[3] {
            "IN" => column(&row[0], &row[1], &row[2]),
            mode => {
                Column { declared: format!("{mode} {}", row[1]), holds: Holds::Unknown, ..column(&row[0], &row[1], "") }
            }
        };
        Ok(Some(self.texts(&parameters).await?.iter().map(parameter).collect()))
    }
}
