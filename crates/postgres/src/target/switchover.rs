//! The SQL that a switchover passes through to its destination.

use millrace_model::Id;

use crate::{source::open_sql, sql::literal};

/// Each after the views that it reads.
pub const REFRESH_VIEWS: &str = "DO $$ DECLARE name text; BEGIN
    FOR name IN WITH RECURSIVE below (view, id, depth) AS (
            SELECT oid, oid, 0 FROM pg_catalog.pg_class WHERE relkind = 'm' AND relispopulated AND pg_catalog.pg_has_role(relowner, 'USAGE')
            UNION SELECT view, refobjid, depth + 1 FROM below JOIN pg_catalog.pg_rewrite r ON ev_class = id JOIN pg_catalog.pg_depend
                ON classid = r.tableoid AND objid = r.oid AND refclassid = 'pg_catalog.pg_class'::regclass AND refobjid <> id WHERE depth < 100)
        SELECT view::regclass::text FROM below GROUP BY view ORDER BY max(depth)
    LOOP EXECUTE 'REFRESH MATERIALIZED VIEW ' || name; END LOOP;
END $$";

/// Takes off what an earlier switchover has put on this stream's tables.
pub fn allow_writes_sql(stream: &Id) -> String {
    open_sql(&format!(
        "p.oid IN (SELECT tgfoid FROM pg_catalog.pg_trigger JOIN millrace.done_tables ON tgrelid = to_regclass(table_name) WHERE stream = {})",
        literal(stream.as_str())
    ))
}
