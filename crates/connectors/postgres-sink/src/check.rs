//! What would keep a destination's tables from taking changes.

use millrace_model::{Code, Finding, Result, TableRef};
use millrace_postgres_client::{
    Explain,
    sql::{list, literal},
};

use super::schema::can_act;
use crate::{connection::Connection, schema::recorded_columns};

const PRIVILEGES: &str = "
    SELECT format('its role lacks %2$s on %1$s. Run GRANT %2$s ON %1$s TO %3$I.', oid::regclass, string_agg(privilege, ', '), current_user)
    FROM pg_class, unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE}'::text[]) privilege
    WHERE oid = :table AND NOT has_table_privilege(oid, privilege) GROUP BY oid
    UNION ALL SELECT format('row-level security hides rows of %s from its role. Run ALTER ROLE %I BYPASSRLS.', :table::regclass, current_user)
    WHERE row_security_active(:table)";

/// The name of each function of an untrusted role's that writing runs, and the finding if it can do more than compute.
const UNTRUSTED_CODE: &str = "
    SELECT DISTINCT proname, format('writing to %s runs the function %s, and with it code of %I with Millrace''s rights. Drop what '
        || 'calls it, or add that role to the destination''s trusted_owners.', :table::regclass, p.oid::regprocedure, rolname)
    FROM (SELECT 'pg_class'::regclass, indexrelid FROM pg_index WHERE indrelid = :table
          UNION ALL SELECT 'pg_constraint', oid FROM pg_constraint WHERE conrelid = :table
          UNION ALL SELECT 'pg_attrdef', oid FROM pg_attrdef WHERE adrelid = :table
          UNION ALL SELECT 'pg_trigger', oid FROM pg_trigger WHERE tgrelid = :table
              AND tgenabled IN ('A', CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END::\"char\")) AS part (class, id)
    JOIN pg_depend ON classid = class AND objid = id AND refclassid = 'pg_proc'::regclass JOIN pg_proc p ON p.oid = refobjid
    JOIN pg_roles r ON r.oid = proowner WHERE NOT pg_has_role(proowner, current_user, 'MEMBER') AND NOT ARRAY[rolname::text, '*'] && :trusted";

pub(super) async fn check_tables(connection: &Connection, tables: &[TableRef]) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    let known = recorded_columns(connection, tables).await?;
    for (table, columns) in tables.iter().zip(known) {
        let name = table.target();
        let doing = format!("describe {} at the destination", table.target());
        let load = format!("`millrace load {} --table {}`", connection.stream.name, table.name.shell_word());
        let Some(found) = connection.describe(&name).await.doing(&doing)? else {
            findings.push(
                Code::TableMissing.finding(format!("the table {name} does not exist at the destination. Run {load}.")),
            );
            continue;
        };
        let mismatches = found.mismatches(&columns.iter().collect::<Vec<_>>());
        if !(mismatches.is_empty() || columns.is_empty() || found.is_shared || !connection.stream.source.catalog) {
            let how = list(mismatches.iter().take(5), "; ");
            findings.push(Code::ColumnsDiffer.finding(format!("the table {name} has other columns at the destination: {how}. Alter it to match, or drop it and run {load}.")));
        }
        if found.triggered && connection.has_local_writes() {
            findings.push(Code::TriggerFires.finding(format!("a trigger or rule on {name} fires for applied rows, and what it writes reaches no other member. Make it an ordinary one.")));
        }
        let id = format!("{}::oid", literal(&found.id.to_string()));
        let lacking = connection.text_rows(&PRIVILEGES.replace(":table", &id)).await.doing(&doing)?.concat();
        findings.extend(lacking.iter().map(|message| Code::MissingPrivilege.finding(message)));
        let trusted = list(connection.stream.trusted_owners.iter().map(|role| literal(role)), ", ");
        let sql = UNTRUSTED_CODE.replace(":table", &id).replace(":trusted", &format!("ARRAY[{trusted}]::text[]"));
        for row in connection.text_rows(&sql).await.doing(&doing)? {
            if connection.holds(Some(&can_act([&*row[0]]))).await? {
                findings.push(Code::UntrustedCode.finding(&row[1]));
            }
        }
    }
    Ok(findings)
}
