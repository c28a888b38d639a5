-- Drops the event triggers of any version, with all that they need.
DO $drop$ DECLARE statement text; BEGIN
    SET LOCAL client_min_messages = warning;
    FOR statement IN
        SELECT pg_catalog.format('ALTER EXTENSION plpgsql DROP %s %s', type, identity)
        FROM pg_catalog.pg_depend, pg_catalog.pg_identify_object(classid, objid, 0)
        WHERE deptype = 'e' AND refclassid = 'pg_catalog.pg_extension'::regclass
            AND refobjid = (SELECT oid FROM pg_catalog.pg_extension WHERE extname = 'plpgsql') AND identity ~ '^(pg_catalog[.])?_millrace_'
        UNION ALL SELECT pg_catalog.format('DROP FUNCTION %s CASCADE', oid::regprocedure) FROM pg_catalog.pg_proc
        WHERE pronamespace IN ('pg_catalog'::regnamespace, pg_catalog.to_regnamespace('millrace')) AND proname IN ('_millrace_follow_schema', 'follow_schema')
        UNION ALL SELECT pg_catalog.format('DROP %s %s', CASE relkind WHEN 'm' THEN 'MATERIALIZED VIEW' ELSE 'TABLE' END, oid::regclass)
        FROM pg_catalog.pg_class WHERE relnamespace::regnamespace::text IN ('millrace', 'information_schema')
            AND relname IN ('_millrace_secret', 'trigger_secret')
    LOOP EXECUTE statement; END LOOP;
    DROP FUNCTION IF EXISTS :functions, millrace.retire_triggers;
END $drop$
