-- All that has been made in the session's temporary schema, as this server prints it.
SELECT concat(
    (SELECT string_agg(concat(
            CASE relkind WHEN 'v' THEN pg_get_viewdef(c.oid) WHEN 'i' THEN pg_get_indexdef(c.oid) WHEN 'p' THEN pg_get_partkeydef(c.oid) END,
            (SELECT concat(pg_get_expr(polqual, polrelid), ' CHECK ', pg_get_expr(polwithcheck, polrelid)) FROM pg_policy WHERE polrelid = c.oid),
            (SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = c.oid AND relkind <> 'v')), ' ' ORDER BY relname)
        FROM pg_class c WHERE relnamespace = pg_my_temp_schema()),
    (SELECT string_agg(pg_get_constraintdef(oid), ' ' ORDER BY conname) FROM pg_constraint WHERE connamespace = pg_my_temp_schema()),
    (SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = pg_my_temp_schema()))
