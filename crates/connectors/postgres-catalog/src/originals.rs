//! SQL about what Millrace has changed at a source, which a copy of that source has to undo too.

use millrace_config::PeerGroup;
use millrace_postgres_client::sql::literal;

/// The clause that restores the identity which the record `r` has.
pub const ORIGINAL_IDENTITY: &str = "CASE r.identity WHEN 'n' THEN 'NOTHING' ELSE coalesce(
    (SELECT format('USING INDEX %I', x.relname) FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid
     WHERE i.indrelid = r.relation AND x.relname = r.index_name), 'DEFAULT') END";

/// An SQL condition: that no publication needs `REPLICA IDENTITY FULL` on the table `c` in place of what the record `r`
/// has. Others' do where that is no key, and may for a row filter.
pub fn needs_no_full_identity() -> String {
    format!(
        "NOT EXISTS (SELECT FROM pg_publication p WHERE (p.pubupdate OR p.pubdelete) AND CASE WHEN p.pubname ~ {OURS}
            THEN EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = c.oid)
            ELSE EXISTS (SELECT FROM pg_get_publication_tables(p.pubname::text) t
                WHERE t.relid IN (SELECT c.oid UNION SELECT relid::oid FROM pg_partition_ancestors(c.oid))
                    AND (to_jsonb(t) ->> 'qual' IS NOT NULL OR NOT {})) END)",
        original_is_usable()
    )
}

/// Gives a sequence that still steps as a peer group's the `increment` that it had. It first moves beyond the values
/// that other members have handed out, which it would otherwise come to.
pub fn restore_increment_sql(sequence: &str, increment: i64) -> String {
    let block = format!(
        "DECLARE it record; drawer record; state record; used numeric; furthest numeric; BEGIN
            SELECT * INTO it FROM pg_sequence WHERE seqrelid = to_regclass({}) AND seqincrement = {increment}::numeric * {};
            IF NOT FOUND THEN RETURN; END IF;
            FOR drawer IN SELECT attrelid::regclass AS name, attname FROM pg_attribute
                WHERE atttypid IN (20, 21, 23) AND (attrelid, attnum) IN (
                    SELECT refobjid, refobjsubid FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = it.seqrelid AND refobjsubid > 0
                    UNION SELECT adrelid, adnum FROM pg_attrdef d JOIN pg_depend ON classid = d.tableoid AND objid = d.oid
                    WHERE refclassid = 'pg_class'::regclass AND refobjid = it.seqrelid)
            LOOP
                EXECUTE format('SELECT {extreme}(%1$I) FROM %2$s WHERE %1$I BETWEEN $1 AND $2', drawer.attname, drawer.name)
                    INTO used USING it.seqmin, it.seqmax;
                furthest := {further}(furthest, used);
            END LOOP;
            EXECUTE format('ALTER SEQUENCE %s INCREMENT {increment}', it.seqrelid::regclass);
            EXECUTE format('SELECT last_value::numeric, is_called FROM %s', it.seqrelid::regclass) INTO state;
            IF (state.is_called OR furthest IS NOT NULL) AND NOT it.seqcycle THEN
                furthest := {further}(furthest, state.last_value + it.seqincrement);
                PERFORM setval(it.seqrelid, greatest(it.seqmin, least(it.seqmax, furthest))::int8);
            END IF;
        END",
        literal(sequence),
        PeerGroup::MOST_MEMBERS,
        extreme = if increment > 0 { "max" } else { "min" },
        further = if increment > 0 { "greatest" } else { "least" },
    );
    format!("DO {}", literal(&block))
}

/// An SQL condition: that the identity which the record `r` has would let the table `c` be updated.
pub fn original_is_usable() -> String {
    has_usable_key(
        "CASE r.identity WHEN 'd' THEN i.indisprimary
            WHEN 'i' THEN r.index_name = (SELECT relname FROM pg_class WHERE oid = i.indexrelid) END",
    )
}

/// Matches the name of any installation's objects, and finds it at the start of a load's slot.
pub const OURS: &str = "'^millrace_[0-9a-f]{12}_[0-9a-f]{12}'";

/// An SQL condition: that the index `i`, which `chosen` picks, can identify rows in the WAL.
pub fn has_usable_key(chosen: &str) -> String {
    format!(
        "EXISTS (SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate AND {chosen}
            AND (current_setting('server_version_num')::int >= {GENERATED_COLUMNS_PUBLISHED} OR NOT EXISTS (SELECT FROM pg_attribute a
                WHERE a.attrelid = c.oid AND a.attnum = ANY (i.indkey[0:i.indnkeyatts - 1]) AND a.attgenerated <> '')))"
    )
}

/// The first version that can publish generated columns, and that has virtual ones.
pub const GENERATED_COLUMNS_PUBLISHED: u32 = 180_000;
