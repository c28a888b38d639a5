-- Changes with every schema change, but not with TRUNCATE, VACUUM or temporary tables.
WITH relation AS MATERIALIZED (
    SELECT oid, hashtextextended(ROW(oid, relname, relnamespace, relowner, relacl, reloptions, relpersistence, relreplident,
        relrowsecurity, relforcerowsecurity, relispopulated)::text, 0) AS hash, reltype
    FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't' AND relkind <> 't'
        AND relnamespace NOT IN (SELECT oid FROM pg_namespace WHERE nspname IN ('millrace', 'pg_toast'))
)
SELECT concat((SELECT sum(hash) FROM relation), ' ', sum(hashtextextended(xmin::text, 0))) FROM (
    SELECT xmin FROM pg_attribute WHERE attrelid IN (SELECT oid FROM relation) AND attnum > 0
    UNION ALL SELECT xmin FROM pg_attrdef WHERE adrelid IN (SELECT oid FROM relation)
    UNION ALL SELECT xmin FROM pg_constraint WHERE conrelid IN (SELECT oid FROM relation) OR contypid >= 16384
    UNION ALL SELECT xmin FROM pg_index WHERE indrelid IN (SELECT oid FROM relation)
    UNION ALL SELECT xmin FROM pg_inherits WHERE inhrelid IN (SELECT oid FROM relation)
    UNION ALL SELECT xmin FROM pg_trigger WHERE tgrelid IN (SELECT oid FROM relation)
    UNION ALL SELECT xmin FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM relation)
    UNION ALL SELECT xmin FROM pg_policy WHERE polrelid IN (SELECT oid FROM relation)
    UNION ALL SELECT xmin FROM pg_sequence WHERE seqrelid IN (SELECT oid FROM relation)
    UNION ALL SELECT xmin FROM pg_type WHERE oid >= 16384 AND (typtype IN ('e', 'd', 'r') OR typrelid IN (SELECT oid FROM relation))
    UNION ALL SELECT xmin FROM pg_namespace WHERE NOT starts_with(nspname, 'pg_')
    UNION ALL SELECT xmin FROM pg_proc WHERE oid >= 16384 AND pronamespace NOT IN (SELECT oid FROM pg_namespace WHERE starts_with(nspname, 'pg_temp'))
    UNION ALL SELECT xmin FROM pg_description WHERE objoid >= 16384
    UNION ALL SELECT xmin FROM pg_enum
    UNION ALL SELECT xmin FROM pg_extension
    UNION ALL SELECT xmin FROM pg_default_acl
    UNION ALL SELECT xmin FROM pg_statistic_ext
    UNION ALL SELECT xmin FROM pg_collation WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_ts_dict WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_ts_config_map WHERE mapcfg >= 16384
) AS entries
