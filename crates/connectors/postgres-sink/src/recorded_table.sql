-- The table whose record has the key :key in the stream :stream. An unlogged one is not among the stream's tables.
coalesce(
    (SELECT to_regclass(table_name) FROM millrace.done_tables WHERE stream = :stream AND table_id = split_part(:key, ' ', 2)::int8),
    (SELECT to_regclass(format('%I.%I', own.record::jsonb #>> '{object,schema,name}', own.name)) FROM millrace.done_objects own
        WHERE own.stream = :stream AND own.key = :key AND own.record::jsonb #>> '{object,detail,table,unlogged}' = 'true'))
