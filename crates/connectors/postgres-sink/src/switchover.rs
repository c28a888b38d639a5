//! The SQL that a switchover passes through to its destination.

use millrace_model::Id;
use millrace_postgres_catalog::guard::open_sql;
use millrace_postgres_client::sql::literal;

/// Refreshes the materialized views, each after the views that it reads.
pub(crate) const REFRESH_VIEWS: &str = "DO $$ DECLARE name text; BEGIN
    FOR name IN WITH RECURSIVE below (view, id, depth) AS (
            SELECT oid, oid, 0 FROM pg_catalog.pg_class WHERE relkind = 'm' AND relispopulated
            AND relnamespace::regnamespace::text <> 'millrace' AND pg_catalog.pg_has_role(relowner, 'USAGE')
            UNION SELECT view, refobjid, depth + 1 FROM below JOIN pg_catalog.pg_rewrite r ON ev_class = id JOIN pg_catalog.pg_depend
                ON classid = r.tableoid AND objid = r.oid AND refclassid = 'pg_catalog.pg_class'::regclass AND refobjid <> id WHERE depth < 100)
        SELECT view::regclass::text FROM below GROUP BY view ORDER BY max(depth)
    LOOP EXECUTE 'REFRESH MATERIALIZED VIEW ' || name; END LOOP;
END $$";

/// Takes the locks that [`REFRESH_VIEWS`] will need, and changes nothing. So a long reader is met before writes are blocked.
pub(crate) const LOCK_VIEWS: &str = "DO $$ DECLARE name text; BEGIN
    FOR name IN SELECT oid::regclass::text FROM pg_catalog.pg_class WHERE relkind = 'm' AND relispopulated
        AND relnamespace::regnamespace::text <> 'millrace' AND pg_catalog.pg_has_role(relowner, 'USAGE')
    LOOP EXECUTE 'REFRESH MATERIALIZED VIEW ' || name || ' WITH NO DATA'; END LOOP;
    RAISE SQLSTATE 'MR000';
EXCEPTION WHEN SQLSTATE 'MR000' THEN NULL;
END $$";

/// Triggers and rules have been set so that they do not fire for applied rows.
const FIRE_AS_AT_SOURCE: &str = "DECLARE statement text; BEGIN
    FOR statement IN SELECT format('ALTER TABLE %s %s %s %I', c.oid::regclass,
            CASE firing WHEN 'O' THEN 'ENABLE' WHEN 'A' THEN 'ENABLE ALWAYS' ELSE 'ENABLE REPLICA' END, kind, name)
        FROM (SELECT stream, whole, name, record::jsonb #>> '{object,kind}' AS kind, record::jsonb #>> '{object,detail,firing}' AS firing
              FROM millrace.done_objects WHERE stream = :stream AND state = 'present') AS part
        JOIN pg_catalog.pg_class c ON c.oid = :table AND pg_has_role(relowner, 'USAGE')
        WHERE firing <> 'D' AND firing <> CASE kind
            WHEN 'trigger' THEN (SELECT tgenabled::text FROM pg_catalog.pg_trigger WHERE tgrelid = c.oid AND tgname = name)
            WHEN 'rule' THEN (SELECT ev_enabled::text FROM pg_catalog.pg_rewrite WHERE ev_class = c.oid AND rulename = name) END
    LOOP EXECUTE statement; END LOOP;
END";

pub(super) fn fire_as_at_source_sql(stream: &Id) -> String {
    format!(
        "DO {}",
        literal(
            &FIRE_AS_AT_SOURCE
                .replace(":table", &super::release::recorded_table("part.whole"))
                .replace(":stream", &literal(stream.as_str()))
        )
    )
}

/// Makes this stream's tables fit for the application, and takes off what an earlier switchover has put on them.
pub(crate) fn allow_writes_sql(stream: &Id) -> String {
    let firing = fire_as_at_source_sql(stream);
    let stream = literal(stream.as_str());
    let open = open_sql(&format!(
        "p.oid IN (SELECT tgfoid FROM pg_catalog.pg_trigger JOIN millrace.done_tables ON tgrelid = to_regclass(table_name) WHERE stream = {stream})"
    ));
    format!("{firing}; {open}")
}
