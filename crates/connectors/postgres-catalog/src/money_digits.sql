-- How many fraction digits money has in this database, by the setting that Millrace's sessions replace. Null resets it.
-- Each step takes the result of the one before, which keeps them in order: set it, ask, and pin it again.
SELECT digits + 0 * length(set_config('lc_monetary', 'C' || left('', digits), true))
FROM (SELECT scale((0 * length(set_config('lc_monetary',
    (SELECT substr(entry, 13) FROM pg_db_role_setting JOIN pg_database own ON own.oid = setdatabase, unnest(setconfig) entry
        WHERE setrole = 0 AND datname = current_database() AND starts_with(entry, 'lc_monetary=')), true)))::money::numeric) OFFSET 0) AS asked (digits)
