-- What apply calls at a member.

-- Streams take turns, so they cannot deadlock each other, and each finds what the others have done.
-- Locks these of the stream's tables, and says what they are here. From then on no lock is waited for long:
-- in a deadlock with the application, apply must be the one to give way.
CREATE OR REPLACE FUNCTION millrace.peer_turn(own text, ids int8[], names text[]) RETURNS text LANGUAGE plpgsql :pinned AS $millrace$
DECLARE
    turn jsonb;
    tables jsonb := '{}';
    it record;
BEGIN
    PERFORM set_config('lock_timeout', '0', true), pg_advisory_xact_lock(:turn), set_config('lock_timeout', '100ms', true);
    SELECT jsonb_build_object('floor', floor, 'is_seeded', is_seeded, 'schema_cuts', schema_cuts,
        'loader', (SELECT min(loader) FROM millrace.peer_loads), 'holds', EXISTS (SELECT FROM millrace.peer_loads WHERE holds),
        'streams', ARRAY(SELECT to_jsonb(s) FROM millrace.peer_streams s))
    INTO turn FROM millrace.peer;
    FOR it IN SELECT id, coalesce(relation, to_regclass(sent)) AS relation FROM unnest(ids, names) AS asked (id, sent)
        LEFT JOIN millrace.peer_names ON stream = own AND table_id = id AND name = ''
    LOOP
        IF EXISTS (SELECT FROM millrace.peer_loads WHERE relation = it.relation AND holds AND loader <> own) THEN
            RETURN turn || '{"tables": {}}';
        END IF;
        IF EXISTS (SELECT FROM pg_class WHERE oid = it.relation) THEN
            EXECUTE format('LOCK ONLY %s IN ROW EXCLUSIVE MODE', it.relation::regclass);
        END IF;
        tables := tables || jsonb_build_object(it.id, jsonb_build_object('relation', it.relation::int8,
            'name', (SELECT jsonb_build_object('schema', nspname, 'name', relname) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = it.relation),
            'columns', (SELECT coalesce(jsonb_object_agg(name, CASE WHEN attisdropped THEN '' ELSE attname END), '{}') FROM millrace.peer_names
                JOIN pg_attribute ON attrelid = relation AND attnum = number WHERE stream = own AND table_id = it.id),
            'counters', millrace.peer_counters(it.relation), 'version', (:version),
            'ties', (SELECT sum(k.oid::int8 + k.xmin::text::int8) FROM pg_trigger JOIN pg_constraint k ON k.oid = tgconstraint WHERE tgrelid = it.relation),
            'cuts', coalesce((SELECT cuts FROM millrace.peer_loads WHERE relation = it.relation), '{}')));
    END LOOP;
    RETURN turn || jsonb_build_object('tables', tables);
END $millrace$;

-- Looks up the names that streams have on record, for the tables with these keys or for all. A name that is not found keeps what it stood for.
CREATE OR REPLACE FUNCTION millrace.peer_name(streams text[], keys text[], anew boolean) RETURNS void LANGUAGE plpgsql :pinned AS $millrace$
BEGIN
    WITH known AS (
        SELECT stream, key, split_part(key, ' ', 2)::int8 AS table_id,
            to_regclass(format('%I.%I', record::jsonb #>> '{object,schema,name}', name))::oid AS named
        FROM millrace.done_objects WHERE stream = ANY (streams) AND whole IS NULL AND (keys IS NULL OR key = ANY (keys))
            AND state = 'present' AND record::jsonb #>> '{object,kind}' = 'table'
    ), placed AS (
        SELECT known.*, coalesce((SELECT relation FROM millrace.peer_names n JOIN pg_class c ON c.oid = relation
            WHERE (n.stream, n.table_id, name) = (known.stream, known.table_id, '')), named) AS relation FROM known
    )
    INSERT INTO millrace.peer_names
    SELECT stream, table_id, '', relation, 0 FROM placed WHERE relation IS NOT NULL
    UNION SELECT placed.stream, table_id, part.name, relation, attnum
    FROM placed JOIN millrace.done_objects part ON (part.stream, part.whole) = (placed.stream, placed.key) AND part.record::jsonb #>> '{object,kind}' = 'column'
        JOIN pg_attribute ON attrelid = relation AND attname = part.name
    ON CONFLICT (stream, table_id, name) DO UPDATE SET relation = excluded.relation, number = excluded.number WHERE anew;
END $millrace$;

-- From here on the member's own changes go to the others.
CREATE OR REPLACE FUNCTION millrace.peer_seed() RETURNS void LANGUAGE plpgsql :pinned AS $millrace$
DECLARE
    signals text;
BEGIN
    UPDATE millrace.peer SET is_seeded = true WHERE NOT is_seeded RETURNING objects INTO signals;
    IF FOUND THEN
        EXECUTE format('INSERT INTO millrace.%1$I (signal) VALUES (%2$L); DELETE FROM millrace.%1$I', signals, '"seeded"');
    END IF;
END $millrace$;

CREATE OR REPLACE FUNCTION millrace.peer_refuse() RETURNS trigger LANGUAGE plpgsql :pinned AS $millrace$
BEGIN
    RAISE read_only_sql_transaction USING MESSAGE = format('%s is being loaded from another member of its peer group', TG_RELID::regclass),
        HINT = 'Write to another member, or here once `millrace wait` has returned.';
END $millrace$;

-- Keeps all others from writing to a table that this stream is to load. Creating a trigger waits for its writers.
-- False if it is not there yet, or has rows that the load is going to refuse.
CREATE OR REPLACE FUNCTION millrace.peer_guard(own text, name text, may_have_rows boolean) RETURNS boolean LANGUAGE plpgsql :pinned AS $millrace$
DECLARE
    target oid := (SELECT oid FROM pg_class WHERE oid = to_regclass(name) AND relkind = 'r');
    has_rows boolean;
    guard record;
BEGIN
    IF target IS NULL THEN
        RETURN false;
    END IF;
    EXECUTE format('SELECT NOT $1 AND EXISTS (SELECT FROM ONLY %s)', name) INTO has_rows USING may_have_rows;
    IF has_rows THEN
        RETURN false;
    END IF;
    -- An update must not just find no rows. A statement on a parent fires only its heirs' row triggers.
    FOR guard IN SELECT id, '_millrace_peer_loading' AS trigger, 'BEFORE' AS moment, 'STATEMENT' AS level
        FROM (SELECT target UNION SELECT pg_partition_ancestors(target)) AS family (id)
        UNION ALL SELECT target, '_millrace_peer_loading_rows', 'AFTER', 'ROW' WHERE EXISTS (SELECT FROM pg_inherits WHERE inhrelid = target)
    LOOP
        IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = guard.id AND tgname = guard.trigger) THEN
            PERFORM millrace.peer_quietly(format('CREATE TRIGGER %1$s %2$s INSERT OR UPDATE OR DELETE ON %3$s FOR EACH %4$s WHEN (%5$s)
                EXECUTE FUNCTION millrace.peer_refuse(); ALTER TABLE ONLY %3$s ENABLE ALWAYS TRIGGER %1$s',
                guard.trigger, guard.moment, guard.id::regclass, guard.level, $$:is_local$$));
        END IF;
        INSERT INTO millrace.peer_loads VALUES (guard.id, own, true) ON CONFLICT (relation) DO UPDATE SET loader = own, holds = true;
    END LOOP;
    RETURN true;
END $millrace$;

-- Brings a sequence up to another member's value, for which rows may exist, but never beyond it.
CREATE OR REPLACE FUNCTION millrace.peer_advance(name text, theirs int8, is_called boolean) RETURNS void LANGUAGE plpgsql :pinned AS $millrace$
DECLARE
    it record;
    next_value numeric;
    steps numeric;
BEGIN
    SELECT * INTO it FROM pg_sequence WHERE seqrelid = to_regclass(name) AND seqincrement % :step = 0 AND theirs BETWEEN seqmin AND seqmax
        AND (is_called OR abs(theirs::numeric - seqstart) >= abs(seqincrement)) AND NOT seqcycle;
    IF FOUND THEN
        EXECUTE format('SELECT last_value::numeric + is_called::int * $1 FROM %s', name) INTO next_value USING it.seqincrement;
        steps := floor((theirs - next_value) / it.seqincrement) + 1;
        -- Unlike drawing, setting it could go back behind what the application draws meanwhile.
        IF steps > 100000 THEN
            PERFORM setval(it.seqrelid, (next_value + (steps - 1) * it.seqincrement)::int8);
        ELSE
            PERFORM count(nextval(it.seqrelid)) FROM generate_series(1, greatest(steps, 0)::int);
        END IF;
    END IF;
END $millrace$
