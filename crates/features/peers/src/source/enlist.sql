-- What keeps a member's tables and sequences fit for their group. Capture and the event triggers both call it.

CREATE OR REPLACE FUNCTION millrace.peer_matches(target oid, patterns jsonb) RETURNS boolean LANGUAGE plpgsql :pinned AS $millrace$
BEGIN
    RETURN EXISTS (SELECT FROM jsonb_array_elements(patterns) pattern, (SELECT target UNION SELECT pg_partition_ancestors(target)) AS family (id)
        JOIN pg_class c ON c.oid = id JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname LIKE pattern ->> 0 AND relname LIKE pattern ->> 1);
END $millrace$;

CREATE OR REPLACE FUNCTION millrace.peer_selects(target oid) RETURNS boolean LANGUAGE plpgsql :pinned AS $millrace$
BEGIN
    RETURN EXISTS (SELECT FROM millrace.peer, pg_class c WHERE c.oid = target AND relpersistence = 'p'
        AND relnamespace <> 'millrace'::regnamespace AND pg_has_role(relowner, 'USAGE')
        AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = target AND deptype = 'e')
        AND millrace.peer_matches(target, terms -> 'tables') AND NOT millrace.peer_matches(target, terms -> 'exclude'));
END $millrace$;

-- Each sequence that a table owns or has in a default.
CREATE OR REPLACE VIEW millrace.peer_draws (drawer, sequence) AS
    SELECT refobjid, objid FROM pg_depend JOIN pg_sequence ON seqrelid = objid
    WHERE classid = 'pg_class'::regclass AND refclassid = classid
    UNION ALL SELECT adrelid, refobjid FROM pg_attrdef d JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid
        JOIN pg_sequence ON refclassid = 'pg_class'::regclass AND seqrelid = refobjid;

CREATE OR REPLACE FUNCTION millrace.peer_counters(target oid) RETURNS name[] LANGUAGE plpgsql :pinned AS $millrace$
BEGIN
    RETURN ARRAY(SELECT attname FROM pg_attribute a WHERE attrelid = target AND attnum > 0 AND attgenerated = ''
        AND atttypid = ANY ('{int2,int4,int8,numeric}'::regtype[])
        AND EXISTS (SELECT FROM millrace.peer, jsonb_array_elements(terms -> 'counters') own
            WHERE own -> 'columns' ? attname AND millrace.peer_matches(target, own -> 'tables')) ORDER BY attnum);
END $millrace$;

-- The expression for the key of the row `alias`. Null if the table has no primary key that the log can use.
CREATE OR REPLACE FUNCTION millrace.peer_key(target oid, alias text) RETURNS text LANGUAGE plpgsql :pinned AS $millrace$
BEGIN
    RETURN (SELECT 'pg_catalog.concat(' || string_agg(format(CASE WHEN place < indnkeyatts
            THEN 'pg_catalog.octet_length(pg_catalog.convert_to(pg_catalog.concat(%1$s.%2$I), ''UTF8'')), '':'', %1$s.%2$I'
            ELSE '%s.%I' END, alias, attname), ', ' ORDER BY place) || ')'
        FROM pg_index, generate_series(1, indnkeyatts) place, pg_attribute
        WHERE indrelid = target AND indisprimary AND indimmediate AND attrelid = target AND attnum = indkey[place - 1]
        HAVING bool_and(attgenerated = ''));
END $millrace$;

-- The body of a table's trigger function. It names its columns, since reading them by number would be slow.
CREATE OR REPLACE FUNCTION millrace.peer_body(target oid) RETURNS text LANGUAGE plpgsql :pinned AS $millrace$
DECLARE
    own int := (SELECT member FROM millrace.peer);
    zeros text := format('%L::int8[]', coalesce(array_fill(0, ARRAY[own]), '{}'));
    next_version text := format('(v.version || %s)[:%s] || greatest(_stamp, v.stamp + 1) || v.version[%s:]', zeros, own, own + 2);
    counted name[] := millrace.peer_counters(target);
    counters text := (SELECT 'jsonb_build_object(' || string_agg(format('%L, _row.%1$I::text', name), ', ') || ')'
        FROM unnest(counted) name);
    upsert text := format('
        INSERT INTO millrace.peer_versions AS v
        VALUES (TG_RELID, _key, _stamp, %1$s || _stamp, ''w'', CASE WHEN _base IS NOT NULL THEN %1$s || _stamp END, _base, _kept)
        ON CONFLICT (relation, key) DO UPDATE SET stamp = greatest(_stamp, v.stamp + 1), version = %2$s, state = ''w'',
            born = CASE WHEN _base IS NULL THEN v.born ELSE %2$s END, base = coalesce(_base, v.base), kept = _kept;', zeros, next_version);
BEGIN
    RETURN CASE WHEN millrace.peer_key(target, 'NEW') IS NOT NULL THEN format('-- Sessions keep their plans until this text changes: %6$s
    DECLARE
        _stamp int8 := greatest((date_part(''epoch'', clock_timestamp()) * 1000000)::int8, pg_sequence_last_value(''millrace.peer_promise'') + 1);
        _key text COLLATE "C" := CASE WHEN TG_OP <> ''INSERT'' THEN %1$s END;
        _new text COLLATE "C" := CASE WHEN TG_OP <> ''DELETE'' THEN %2$s END;
        _base jsonb; _kept jsonb; _row record;
    BEGIN
        -- In a restored dump, the table has another id.
        IF TG_RELID <> %7$s THEN RETURN NULL; END IF;
        IF _key IS DISTINCT FROM _new THEN
            IF _key IS NOT NULL THEN %3$s %4$s END IF;
            IF _new IS NULL THEN RETURN NULL; END IF;
            _key := _new; %5$s
        END IF;
        %4$s
        RETURN NULL;
    END', millrace.peer_key(target, 'OLD'), millrace.peer_key(target, 'NEW'), '_row := OLD; _kept := ' || counters || ';', upsert,
        '_row := NEW; _kept := NULL; _base := ' || counters || ';',
        ARRAY(SELECT atttypid FROM pg_attribute JOIN pg_index ON indrelid = attrelid AND indisprimary
              WHERE attrelid = target AND (attnum = ANY (indkey) OR attname = ANY (counted)) ORDER BY attnum), target) END;
END $millrace$;

-- A truncate could not be ordered against others' writes, so it is first done as deletes. These fire no other trigger.
CREATE OR REPLACE FUNCTION millrace.peer_truncate() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER :pinned
SET row_security = off AS $millrace$
DECLARE
    replication_role text := current_setting('session_replication_role');
BEGIN
    -- A restored dump has no slot. As a clause of this function, the setting would let only a superuser restore one.
    IF NOT EXISTS (SELECT FROM millrace.peer JOIN pg_replication_slots ON slot_name = objects AND database = current_database()) THEN
        RETURN NULL;
    END IF;
    SET LOCAL session_replication_role = replica;
    EXECUTE format('DELETE FROM ONLY %s', TG_RELID::regclass);
    PERFORM set_config('session_replication_role', replication_role, true);
    RETURN NULL;
END $millrace$;

-- How many of its original increments a sequence is short of this member's values.
CREATE OR REPLACE FUNCTION millrace.peer_offset(value int8, increment int8) RETURNS int8 LANGUAGE plpgsql :pinned AS $millrace$
BEGIN
    RETURN (SELECT (((remainder - floor(value::numeric / abs(increment / :step))) * sign(increment)::int) % :step + :step) % :step FROM millrace.peer);
END $millrace$;

-- The statements that a table or a sequence needs.
CREATE OR REPLACE FUNCTION millrace.peer_needs(target oid) RETURNS SETOF text LANGUAGE plpgsql :pinned AS $millrace$
DECLARE
    name text := target::regclass;
    selected boolean := millrace.peer_selects(target);
    increment int8 := (SELECT seqincrement FROM pg_sequence WHERE seqrelid = target);
    routine text := format('millrace.peer_version_%s()', target);
    body text;
    value int8;
    own record;
BEGIN
    IF increment IS NOT NULL THEN
        IF selected OR EXISTS (SELECT FROM millrace.peer_draws, pg_class c WHERE sequence = target AND c.oid = target
            AND pg_has_role(relowner, 'USAGE') AND millrace.peer_selects(drawer))
        THEN
            EXECUTE format('SELECT last_value FROM %s', name) INTO value;
            IF increment % :step <> 0 OR millrace.peer_offset(value, increment) <> 0 THEN
                RETURN NEXT format('SELECT millrace.peer_step(%s)', target);
            END IF;
        END IF;
        RETURN;
    ELSIF NOT EXISTS (SELECT FROM pg_class WHERE oid = target AND relkind = 'r') THEN
        RETURN;
    END IF;
    RETURN QUERY SELECT format('SELECT millrace.peer_identify(%s)', target) FROM pg_class c WHERE oid = target AND selected AND relreplident <> 'f'
        AND NOT :has_virtual_column AND NOT :is_published_in_part;
    body := CASE WHEN selected THEN millrace.peer_body(target) END;
    IF body IS DISTINCT FROM (SELECT prosrc FROM pg_proc WHERE oid = to_regprocedure(routine)) AND body IS NOT NULL THEN
        RETURN NEXT format('CREATE OR REPLACE FUNCTION %1$s RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER %2$s %3$s AS %4$L;
            REVOKE ALL ON FUNCTION %1$s FROM PUBLIC', routine, $$:pinned$$,
            -- The text of other types depends on the writer's settings.
            (SELECT $$SET DateStyle = 'ISO, MDY' SET IntervalStyle = postgres SET TimeZone = UTC SET extra_float_digits = 3
                SET bytea_output = hex SET lc_monetary = 'C'$$ FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey)
             WHERE indrelid = target AND indisprimary AND atttypid <> ALL ('{int2,int4,int8,uuid}'::regtype[]) LIMIT 1), body);
    END IF;
    FOR own IN SELECT wanted.*, tgenabled FROM (VALUES
        ('_millrace_peer_version', body IS NOT NULL, 'AFTER INSERT OR UPDATE OR DELETE', 'ROW', routine),
        ('_millrace_peer_truncate', selected, 'BEFORE TRUNCATE', 'STATEMENT', 'millrace.peer_truncate()')
    ) AS wanted (trigger, is_wanted, events, level, calls) LEFT JOIN pg_trigger ON tgrelid = target AND tgname = trigger LOOP
        IF own.is_wanted AND own.tgenabled IS NULL THEN
            RETURN NEXT format('CREATE TRIGGER %s %s ON %s FOR EACH %s WHEN (%s) EXECUTE FUNCTION %s', own.trigger, own.events, name, own.level, $$:is_local$$, own.calls);
        END IF;
        IF own.is_wanted AND own.tgenabled IS DISTINCT FROM 'A' THEN
            RETURN NEXT format('ALTER TABLE ONLY %s ENABLE ALWAYS TRIGGER %s', name, own.trigger);
        ELSIF NOT own.is_wanted AND own.tgenabled IS NOT NULL THEN
            RETURN NEXT format('DROP TRIGGER %s ON %s', own.trigger, name);
        END IF;
    END LOOP;
    RETURN QUERY SELECT format('DROP TRIGGER %I ON %s', tgname, name) FROM pg_trigger
    WHERE NOT selected AND tgrelid = target AND starts_with(tgname, '_millrace_peer_loading');
END $millrace$;

-- Moves a sequence on to the values that only this member hands out. ALTER keeps others from drawing meanwhile.
CREATE OR REPLACE FUNCTION millrace.peer_step(target oid) RETURNS void LANGUAGE plpgsql :pinned AS $millrace$
DECLARE
    it record;
    state record;
BEGIN
    SELECT seqstart, seqmin, seqmax, seqincrement * CASE seqincrement % :step WHEN 0 THEN 1 ELSE :step END AS increment
    INTO it FROM pg_sequence WHERE seqrelid = target;
    INSERT INTO millrace.increments SELECT target, seqincrement FROM pg_sequence WHERE seqrelid = target AND seqincrement <> it.increment
    ON CONFLICT (sequence) DO UPDATE SET increment = excluded.increment;
    EXECUTE format('ALTER SEQUENCE %s INCREMENT %s', target::regclass, it.increment);
    EXECUTE format('SELECT last_value + millrace.peer_offset(last_value, $1)::numeric * ($1 / :step) AS value,
        is_called OR last_value <> $2 AS is_used FROM %s', target::regclass) INTO state USING it.increment, it.seqstart;
    PERFORM setval(target, greatest(it.seqmin, least(it.seqmax, state.value))::int8, state.is_used OR state.value NOT BETWEEN it.seqmin AND it.seqmax);
END $millrace$;

CREATE OR REPLACE FUNCTION millrace.peer_identify(target oid) RETURNS void LANGUAGE plpgsql :pinned AS $millrace$
BEGIN
    INSERT INTO millrace.replica_identities SELECT oid, relreplident,
        (SELECT x.relname FROM pg_index JOIN pg_class x ON x.oid = indexrelid WHERE indrelid = target AND indisreplident)
    FROM pg_class WHERE oid = target ON CONFLICT (relation) DO UPDATE SET identity = excluded.identity, index_name = excluded.index_name;
    EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY FULL', target::regclass);
END $millrace$;

-- Millrace's own triggers are in no description, so the event triggers need not make one.
CREATE OR REPLACE FUNCTION millrace.peer_quietly(statement text) RETURNS void LANGUAGE plpgsql :pinned AS $millrace$
DECLARE
    caller text := coalesce(current_setting('millrace.caller', true), '');
BEGIN
    PERFORM set_config('millrace.caller', 'member', true);
    EXECUTE statement;
    PERFORM set_config('millrace.caller', caller, true);
END $millrace$;

CREATE OR REPLACE FUNCTION millrace.peer_note_rewrites(targets oid[]) RETURNS void LANGUAGE plpgsql SECURITY DEFINER :pinned AS $millrace$
BEGIN
    INSERT INTO millrace.peer_rewrites SELECT stream, id, pg_current_wal_insert_lsn() FROM millrace.peer, millrace.peer_streams, unnest(targets) id
    WHERE is_seeded AND :is_local AND millrace.peer_selects(id);
END $millrace$;

CREATE OR REPLACE FUNCTION millrace.peer_enlist(targets oid[]) RETURNS void LANGUAGE plpgsql SECURITY DEFINER :pinned AS $millrace$
DECLARE
    statement text;
BEGIN
    FOREACH statement IN ARRAY ARRAY(SELECT millrace.peer_needs(id) FROM (
        SELECT unnest(targets) UNION SELECT sequence FROM millrace.peer_draws WHERE drawer = ANY (targets)) AS touched (id))
    LOOP
        IF starts_with(statement, 'SELECT') THEN EXECUTE statement; ELSE PERFORM millrace.peer_quietly(statement); END IF;
    END LOOP;
END $millrace$
