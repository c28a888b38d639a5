//! What would keep a destination's tables from taking changes.

use millrace_model::{Result, TableRef, printable};

use super::Target;
use crate::{
    Explain,
    sql::{list, literal},
};

const PRIVILEGES: &str = "
    SELECT format('its role lacks %2$s on %1$s. Run GRANT %2$s ON %1$s TO %3$I.', oid::regclass, string_agg(privilege, ', '), current_user)
    FROM pg_class, unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE}'::text[]) privilege
    WHERE oid = :table AND NOT has_table_privilege(oid, privilege) GROUP BY oid
    UNION ALL SELECT format('row-level security hides rows of %s from its role. Run ALTER ROLE %I BYPASSRLS.', :table::regclass, current_user)
    WHERE row_security_active(:table)";

impl Target {
    pub(super) async fn check_tables(&self, tables: &[TableRef]) -> Result<Vec<String>> {
        let (mut findings, known) = (Vec::new(), self.recorded_columns(tables).await?);
        for (table, columns) in tables.iter().zip(known) {
            let (name, doing) = (table.target(), format!("describe {} at the destination", table.target()));
            let load = format!("`millrace load {} --table {}`", self.stream.name, table.name.shell_word());
            let Some(found) = self.describe(&name).await.doing(&doing)? else {
                findings.push(format!("the table {name} does not exist at the destination. Run {load}."));
                continue;
            };
            let mismatches = found.mismatches(&columns.iter().collect::<Vec<_>>());
            if !(mismatches.is_empty() || columns.is_empty() || found.is_shared || self.stream.relayed) {
                let how = list(mismatches.iter().take(5), "; ");
                findings.push(format!("the table {name} has other columns at the destination: {how}. Alter it to match, or drop it and run {load}."));
            }
            let sql = PRIVILEGES.replace(":table", &format!("{}::oid", literal(&found.id.to_string())));
            findings.extend(self.text_rows(&sql).await.doing(&doing)?.concat());
        }
        Ok(findings.iter().map(|finding| printable(finding)).collect())
    }
}
