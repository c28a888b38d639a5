//! The names and the SQL of a switchover's write guard that its destination needs too.

use millrace_model::switchover::GUARD;
use millrace_postgres_client::sql::literal;

/// Set in the sessions of a switchover's opposite stream, which alone may write.
pub const LET_THROUGH: &str = "millrace.reverses";

/// Takes off the guards whose functions `p` meet the condition. That needs no lock on a table; where one is not
/// free, a trigger that does nothing stays.
pub fn open_sql(condition: &str) -> String {
    let block = format!(
        "DECLARE guard text; BEGIN
             FOR guard IN SELECT format('millrace.%I()', proname) FROM pg_catalog.pg_proc p
                 WHERE pronamespace = to_regnamespace('millrace') AND starts_with(proname, '{GUARD}') AND {condition}
             LOOP
                 EXECUTE format('CREATE OR REPLACE FUNCTION %s RETURNS trigger LANGUAGE plpgsql AS %L', guard, '{OPEN}');
                 BEGIN SET LOCAL lock_timeout = '100ms'; EXECUTE format('DROP FUNCTION %s CASCADE', guard);
                 EXCEPTION WHEN lock_not_available THEN NULL; END;
             END LOOP;
         END"
    );
    format!("DO {}", literal(&block))
}

/// The body of a guard that lets writes in.
pub const OPEN: &str = "BEGIN RETURN NULL; END";
