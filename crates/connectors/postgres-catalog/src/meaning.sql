-- What rules need to know of the column `a`, as `millrace_model::schema::Meaning`.
SELECT jsonb_build_object('base_type', base.oid::int8, 'class', base.typtype, 'generated', a.attgenerated <> '', 'toastable', a.attlen = -1,
    'order', (SELECT CASE WHEN NOT collisdeterministic THEN 'loose'
            WHEN j ->> 'provider' = 'b' OR j ->> 'provider' = 'c' AND j ->> 'locale' ~* '^(C|POSIX|C\.utf-?8)$' THEN
                CASE WHEN getdatabaseencoding() IN ('UTF8', 'LATIN1', 'SQL_ASCII') THEN 'bytes' ELSE 'locale' END
            ELSE 'locale' END
        FROM pg_collation k, LATERAL (SELECT CASE collprovider
            WHEN 'd' THEN (SELECT jsonb_build_object('provider', coalesce(to_jsonb(db) ->> 'datlocprovider', 'c'), 'locale', datcollate)
                FROM pg_database db WHERE datname = current_database())
            ELSE jsonb_build_object('provider', collprovider, 'locale', collcollate) END) AS chosen (j)
        WHERE k.oid = a.attcollation UNION ALL SELECT 'locale' WHERE a.attcollation = 0),
    'in_key', EXISTS (SELECT FROM pg_index i JOIN pg_class owner ON owner.oid = i.indrelid
        WHERE i.indrelid = a.attrelid AND i.indimmediate AND a.attnum = ANY (i.indkey[0:i.indnkeyatts - 1])
            AND CASE owner.relreplident WHEN 'i' THEN i.indisreplident ELSE i.indisprimary END))
FROM (WITH RECURSIVE chain AS (
        SELECT oid, typtype, typbasetype FROM pg_type WHERE oid = a.atttypid
        UNION ALL SELECT below.oid, below.typtype, below.typbasetype FROM pg_type below JOIN chain ON below.oid = chain.typbasetype)
    SELECT * FROM chain WHERE typtype <> 'd') AS base
