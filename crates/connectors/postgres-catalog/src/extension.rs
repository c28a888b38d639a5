//! Which of an extension's tables and rows are the user's. Its script makes the others at a destination, too.

/// Extensions whose tables say what their own server does: a copy of them would run its jobs twice, or name its nodes
/// and chunks.
pub const OF_ONE_SERVER: &str = "'{pg_cron,timescaledb,citus,citus_columnar,pglogical}'::name[]";

/// An SQL condition: that the membership `entry`, a row of `pg_depend`, was not written by the command that created the
/// member.
pub fn was_added(entry: &str) -> String {
    format!(
        "({entry}.classid = 'pg_class'::regclass AND (SELECT relkind FROM pg_class WHERE oid = {entry}.objid) IN ('r', 'p', 'S')
            AND NOT EXISTS (SELECT FROM pg_depend made WHERE made.classid = {entry}.classid AND made.objid = {entry}.objid
                AND made.refclassid = 'pg_namespace'::regclass AND made.xmin = {entry}.xmin AND made.cmin = {entry}.cmin))"
    )
}

/// An SQL condition: that an object is an extension's member, other than a configuration table, a sequence of one, or a
/// table that was added to it later.
pub fn is_scripted(class: &str, id: &str) -> String {
    format!(
        "EXISTS (SELECT FROM pg_depend entry WHERE entry.classid = {class} AND entry.objid = {id} AND entry.deptype = 'e'
            AND NOT (entry.classid = 'pg_class'::regclass AND (SELECT extname <> ALL ({OF_ONE_SERVER})
                AND (entry.objid = ANY (coalesce(extconfig, '{{}}')) OR {}
                 OR EXISTS (SELECT FROM pg_depend owning JOIN pg_sequence ON seqrelid = owning.objid WHERE owning.classid = entry.classid
                     AND owning.objid = entry.objid AND owning.refclassid = entry.classid AND owning.refobjid = ANY (extconfig))) FROM pg_extension WHERE oid = entry.refobjid)) OFFSET 0)",
        was_added("entry")
    )
}

/// The condition for the user's rows of a configuration table, as its extension has declared it. Null for another table.
pub fn users_rows(table: &str) -> String {
    format!(
        "(SELECT coalesce(nullif(regexp_replace(listed.condition, '^\\s*where\\M|;\\s*$', '', 'gi'), ''), 'true')
          FROM pg_extension, unnest(extconfig, extcondition) AS listed (id, condition) WHERE listed.id = {table} LIMIT 1)"
    )
}

/// Puts an extension's condition in parentheses, with a line break, since it may end in a comment.
pub fn enclosed(condition: &str) -> String {
    format!("({condition}\n)")
}

/// Gives the name of PostGIS's table of reference systems, if it is there and may be read.
pub const REFERENCE_SYSTEMS: &str =
    "SELECT c.oid::regclass::text FROM pg_extension JOIN pg_class c ON relnamespace = extnamespace
    WHERE extname = 'postgis' AND relname = 'spatial_ref_sys' AND has_table_privilege(c.oid, 'SELECT')";
