-- As `Constraint`: the valid foreign keys from and to the table :relation, and its deferrable unique constraints.
-- Each has a trigger on the table, and a partition's stands for that of its root.
WITH RECURSIVE chain AS (
    SELECT k.oid, conparentid FROM pg_trigger JOIN pg_constraint k ON k.oid = tgconstraint WHERE tgrelid = :relation
    UNION SELECT k.oid, k.conparentid FROM chain JOIN pg_constraint k ON k.oid = chain.conparentid
), own (id) AS (
    SELECT :relation::oid UNION SELECT relid FROM pg_partition_ancestors(:relation)
), operator (id, sql) AS NOT MATERIALIZED (
    SELECT oid, format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) FROM pg_operator
), relation (id, sql) AS NOT MATERIALIZED (
    SELECT oid, concat(CASE WHEN relkind = 'r' THEN 'ONLY ' END, oid::regclass) FROM pg_class
)
SELECT json_build_object('id', k.oid::int8, 'name', conname, 'table', (SELECT sql FROM relation WHERE id = conrelid),
    'key', millrace.peer_key(conrelid, 't'), 'is_own', conrelid IN (TABLE own),
    'nulls_clash', coalesce((to_jsonb(i) ->> 'indnullsnotdistinct')::boolean, false),
    'parent', (SELECT json_build_object('id', id::int8, 'table', sql, 'is_own', id IN (TABLE own)) FROM relation WHERE id = confrelid),
    'columns', ARRAY(
        SELECT json_build_object('name', a.attname, 'parent_name', p.attname, 'kind', format_type(coalesce(p.atttypid, a.atttypid), -1),
            'equals', (SELECT sql FROM operator WHERE id = coalesce(conpfeqop[place], (SELECT amopopr FROM pg_opclass c
                JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 3)
                WHERE c.oid = i.indclass[place - 1]))),
            'parent_equals', (SELECT sql FROM operator WHERE id = conppeqop[place]))
        FROM generate_subscripts(conkey, 1) place JOIN pg_attribute a ON (a.attrelid, a.attnum) = (conrelid, conkey[place])
            LEFT JOIN pg_attribute p ON (p.attrelid, p.attnum) = (confrelid, confkey[place])
        ORDER BY place))
FROM chain JOIN pg_constraint k USING (oid) LEFT JOIN pg_index i ON indexrelid = conindid AND contype <> 'f'
WHERE k.conparentid = 0 AND (contype = 'f' AND convalidated OR contype IN ('u', 'p') AND NOT indimmediate)
    AND to_jsonb(k) ->> 'conperiod' IS DISTINCT FROM 'true'
