:drop_triggers;

-- What the triggers learn on the way is kept in a setting that ends with the transaction. Anyone can write to
-- a setting, so it counts only with its seal. A table would bring serializable transactions into conflict.
-- The database's owner must be able to run pg_dump without being able to read the secret. pg_dump passes over the
-- information schema, and needs no right on a materialized view.
DO $$ DECLARE secret regclass; grantee text; BEGIN
    IF pg_catalog.current_setting('is_superuser')::boolean THEN
        CREATE TABLE information_schema._millrace_secret AS SELECT pg_catalog.gen_random_uuid() AS secret;
        secret := pg_catalog.to_regclass('information_schema._millrace_secret');
    ELSE
        CREATE MATERIALIZED VIEW millrace._millrace_secret AS SELECT pg_catalog.gen_random_uuid() AS secret;
        secret := pg_catalog.to_regclass('millrace._millrace_secret');
    END IF;
    FOR grantee IN SELECT DISTINCT CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
        FROM pg_catalog.pg_class c, pg_catalog.aclexplode(c.relacl) a WHERE c.oid = secret AND a.grantee <> c.relowner
    LOOP EXECUTE pg_catalog.format('REVOKE ALL ON %s FROM %s', secret, grantee); END LOOP;
END $$;

CREATE OR REPLACE FUNCTION millrace.seal(noted text) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, information_schema, millrace, pg_temp AS $millrace$
BEGIN
    RETURN (SELECT encode(sha256(uuid_send(secret) || sha256(textsend(concat(pg_current_xact_id_if_assigned(), ' ', noted)))), 'hex')
        FROM _millrace_secret LIMIT 1);
END $millrace$;

CREATE OR REPLACE FUNCTION millrace.note(noted jsonb) RETURNS void LANGUAGE plpgsql AS $millrace$
BEGIN
    PERFORM pg_current_xact_id();
    PERFORM set_config('millrace.noted', millrace.seal(noted::text) || noted::text, true);
END $millrace$;

-- Whether this transaction wrote a catalog row that it sees.
CREATE OR REPLACE FUNCTION millrace.is_own(writer xid) RETURNS boolean LANGUAGE plpgsql STRICT AS $millrace$
DECLARE
    own int8 := pg_current_xact_id()::text;
    whole int8 := own + ((writer::text::int8 - own) & 4294967295);
    unfinished int8 := pg_snapshot_xmax(pg_current_snapshot())::text;
BEGIN
    RETURN CASE WHEN whole < unfinished THEN pg_xact_status(whole::text::xid8) = 'in progress' ELSE whole < unfinished + 1000000 END;
END $millrace$;

-- The captures at this database. Each keeps its subscriptions' patterns as the comment on its signal table.
-- One without a slot is not live: this is a copy of the source, or its log is lost.
CREATE OR REPLACE FUNCTION millrace.captures() RETURNS TABLE (id oid, objects name, owner oid, selections jsonb, is_live boolean)
LANGUAGE plpgsql AS $millrace$
BEGIN
    RETURN QUERY SELECT p.oid, pubname, pubowner, description::jsonb, EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = pubname AND database = current_database())
    FROM pg_publication p JOIN pg_class c ON relname = pubname AND relnamespace = 'millrace'::regnamespace
    JOIN pg_description ON objoid = c.oid AND classoid = 'pg_class'::regclass AND objsubid = 0 WHERE pubname ~ :ours;
END $millrace$;

-- Keeps a table that a capture wants in its publication, with an identity that lets it be updated.
-- Says if it has joined or left.
CREATE OR REPLACE FUNCTION millrace.publish(capture record, target oid) RETURNS text LANGUAGE plpgsql AS $millrace$
DECLARE
    wish record;
    it record;
BEGIN
    -- A rule may need whole old rows.
    SELECT count(*) > 0 AS selects, coalesce(bool_or(needs_full), false) AS needs_full INTO wish FROM jsonb_array_elements(capture.selections) selection, LATERAL (
        WITH RECURSIVE family (id) AS (SELECT target UNION SELECT inhparent FROM family JOIN pg_inherits ON inhrelid = id)
        SELECT bool_or(list = 'full') AS needs_full
        FROM jsonb_each(selection) AS lists (list, patterns), jsonb_array_elements(patterns) pattern,
            family, pg_identify_object_as_address('pg_class'::regclass, id, 0)
        WHERE object_names[1] LIKE pattern ->> 0 AND object_names[2] LIKE pattern ->> 1
            -- A rule reaches all heirs, and a selection only partitions.
            AND (list = 'full' OR id = target OR (SELECT relispartition FROM pg_class WHERE oid = target))
        HAVING bool_or(list = 'tables') AND NOT bool_or(list = 'exclude')) AS matched;
    IF capture.is_live AND NOT wish.needs_full AND EXISTS (SELECT FROM pg_index WHERE indrelid = target AND indisprimary AND millrace.is_own(xmin))
        AND (SELECT relreplident = 'f' AND :has_usable_primary_key FROM pg_class c WHERE c.oid = target)
        -- So may another publication's row filter.
        AND NOT EXISTS (SELECT FROM pg_publication_rel r WHERE to_jsonb(r) ->> 'prqual' IS NOT NULL
            AND r.prrelid IN (SELECT target UNION SELECT relid::oid FROM pg_partition_ancestors(target)))
    THEN
        DELETE FROM millrace.replica_identities WHERE relation = target AND identity = 'd';
        IF FOUND THEN
            EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY DEFAULT', target::regclass);
        END IF;
    END IF;
    SELECT relreplident, :identified AS identified, :has_virtual_column OR :is_published_in_part AS refuses_full,
        EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = c.oid AND prpubid = capture.id) AS published,
        pg_has_role(capture.owner, relowner, 'USAGE') AND wish.selects AND capture.is_live AS wanted
    INTO it FROM pg_class c WHERE c.oid = target AND relkind = 'r' AND relpersistence = 'p';
    IF NOT FOUND OR NOT (it.published OR it.wanted) THEN
        RETURN NULL;
    ELSIF NOT it.identified AND (it.refuses_full OR NOT capture.is_live) THEN
        IF it.published THEN
            EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', capture.objects, target::regclass);
        END IF;
        RETURN 'left';
    ELSIF NOT it.identified OR wish.needs_full AND NOT it.published AND it.relreplident <> 'f' AND NOT it.refuses_full THEN
        INSERT INTO millrace.replica_identities VALUES (target, it.relreplident)
        ON CONFLICT (relation) DO UPDATE SET identity = excluded.identity, index_name = NULL;
        EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY FULL', target::regclass);
    END IF;
    IF it.published THEN
        RETURN NULL;
    END IF;
    EXECUTE format('LOCK ONLY %2$s IN SHARE MODE; ALTER PUBLICATION %1$I ADD TABLE ONLY %2$s', capture.objects, target::regclass);
    RETURN 'joined';
-- Another transaction holds the publication. Capture adds the table later, and loads it.
EXCEPTION WHEN OTHERS THEN
    RETURN NULL;
END $millrace$;

-- Puts back the identities under which someone's publication refuses updates. Null stands for all tables.
CREATE OR REPLACE FUNCTION millrace.give_way(tables oid[]) RETURNS void LANGUAGE plpgsql AS $millrace$
DECLARE
    it record;
BEGIN
    FOR it IN SELECT r.relation, :original_identity AS original FROM millrace.replica_identities r JOIN pg_class c ON c.oid = r.relation
        WHERE CASE WHEN relreplident = 'f' AND (tables IS NULL OR c.oid = ANY (tables)) THEN :must_give_way END
    LOOP
        BEGIN
            DELETE FROM millrace.replica_identities WHERE relation = it.relation;
            EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY %s', it.relation, it.original);
        -- Capture does it at its next look.
        EXCEPTION WHEN lock_not_available THEN NULL;
        END;
    END LOOP;
END $millrace$;

-- For a published table PostgreSQL refuses SET UNLOGGED, and SET EXPRESSION on a virtual column. It says
-- beforehand only what was typed. So this takes out the tables that may be meant, and returns them, so that
-- those that stay logged are put back.
-- ALTER PUBLICATION would wait for any open transaction that has created a table, which could deadlock the application.
-- So a superuser moves the catalog's row itself.
CREATE OR REPLACE FUNCTION millrace.release(statement text) RETURNS jsonb LANGUAGE plpgsql SET lock_timeout = '30s' AS $millrace$
DECLARE
    part text := '(?:"(?:[^"]|"")+"|[[:alpha:]_][[:alnum:]_$]*)';
    meant record;
    released jsonb := '[]';
    entry oid;
BEGIN
    FOR meant IN SELECT DISTINCT c.oid, objects, prpubid
        FROM regexp_matches(statement, format('alter\s+table\s+(?:if\s+exists\s+)?(?:only\s+)?(%1$s(?:\s*\.\s*%1$s)?)[^;]*set\s+(unlogged|expression)', part), 'gi') typed,
            parse_ident(typed[1]) name, pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            JOIN pg_publication_rel ON prrelid = c.oid JOIN millrace.captures() ON id = prpubid
        WHERE relname = name[cardinality(name)]::name AND (cardinality(name) = 1 OR nspname = name[1]) AND nspname <> 'millrace'
            AND pg_has_role(session_user, relowner, 'MEMBER') AND (lower(typed[2]) = 'unlogged' OR :has_virtual_column)
    LOOP
        IF has_table_privilege('pg_publication_rel', 'DELETE') THEN
            DELETE FROM pg_publication_rel WHERE prrelid = meant.oid AND prpubid = meant.prpubid RETURNING oid INTO entry;
            CONTINUE WHEN NOT FOUND;
        ELSE
            EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', meant.objects, meant.oid::regclass);
        END IF;
        released := released || jsonb_build_object('id', meant.oid::int8, 'publication', meant.objects, 'entry', entry::int8);
    END LOOP;
    RETURN released;
END $millrace$;

-- After the command, publishes the released tables that are still logged.
CREATE OR REPLACE FUNCTION millrace.take_back(released jsonb) RETURNS void LANGUAGE plpgsql AS $millrace$
DECLARE
    it record;
BEGIN
    FOR it IN SELECT own.*, relpersistence = 'p' AS is_logged
        FROM jsonb_to_recordset(released) AS own (id oid, publication text, entry oid) LEFT JOIN pg_class c ON c.oid = id
    LOOP
        IF it.entry IS NULL AND it.is_logged THEN
            EXECUTE format('ALTER PUBLICATION %I ADD TABLE ONLY %s', it.publication, it.id::regclass);
        ELSIF it.is_logged THEN
            INSERT INTO pg_publication_rel (oid, prpubid, prrelid) SELECT it.entry, oid, it.id FROM pg_publication WHERE pubname = it.publication;
        ELSIF it.entry IS NOT NULL THEN
            DELETE FROM pg_depend WHERE classid = 'pg_publication_rel'::regclass AND objid = it.entry;
        END IF;
    END LOOP;
END $millrace$;

-- The objects to describe after a command: those that it names, and those that it may have changed without saying.
CREATE OR REPLACE FUNCTION millrace.touched(tag text, statement text, named_classes oid[], named_ids oid[], tables oid[], since int8,
    OUT classes oid[], OUT ids oid[]) LANGUAGE plpgsql AS $millrace$
DECLARE
    grants boolean := tag IN ('GRANT', 'REVOKE', 'DROP OWNED');
    detaches boolean := CASE tag WHEN 'ALTER TABLE' THEN statement ~* 'detach|SQL function' ELSE false END;
BEGIN
    SELECT array_agg(class), array_agg(id) INTO classes, ids FROM (
        SELECT 'pg_class'::regclass::oid AS class, unnest(tables) AS id
        UNION SELECT class, id FROM unnest(named_classes, named_ids) AS named (class, id)
        UNION SELECT 'pg_default_acl'::regclass, oid FROM pg_default_acl WHERE tag = 'ALTER DEFAULT PRIVILEGES'
        UNION SELECT 'pg_class'::regclass, unnest(extconfig) FROM pg_extension WHERE tag ~ '^(CREATE|ALTER) EXTENSION' AND oid = ANY (named_ids)
        -- Their names have changed with the schema's.
        UNION SELECT 'pg_class'::regclass, oid FROM pg_class WHERE tag = 'ALTER SCHEMA' AND relkind IN ('r', 'p') AND relnamespace = ANY (named_ids)
        UNION SELECT class, id FROM (
            SELECT 'pg_class'::regclass, oid, xmin, cmin FROM pg_class WHERE grants
            UNION ALL SELECT 'pg_class', oid, xmin, cmin FROM pg_class WHERE detaches AND relkind IN ('r', 'p')
            UNION ALL SELECT 'pg_class', attrelid, xmin, cmin FROM pg_attribute WHERE grants AND attrelid >= 16384
            UNION ALL SELECT 'pg_proc', oid, xmin, cmin FROM pg_proc WHERE grants AND oid >= 16384
            UNION ALL SELECT 'pg_type', oid, xmin, cmin FROM pg_type WHERE grants AND oid >= 16384
            UNION ALL SELECT 'pg_namespace', oid, xmin, cmin FROM pg_namespace WHERE grants
            UNION ALL SELECT 'pg_ts_config', mapcfg, xmin, cmin FROM pg_ts_config_map WHERE tag = 'ALTER TEXT SEARCH CONFIGURATION'
        ) AS entries (class, id, writer, command)
        WHERE CASE WHEN age(writer) <= 0 THEN command::text::int8 >= since AND millrace.is_own(writer) END
    ) AS listed;

    WITH RECURSIVE root (class, id) AS (
        SELECT CASE WHEN whole IS NULL THEN class ELSE 'pg_class'::regclass END, coalesce(whole, id)
        FROM unnest(classes, ids) AS found (class, id), LATERAL (SELECT CASE class
            WHEN 'pg_class'::regclass THEN (SELECT indrelid FROM pg_index WHERE indexrelid = id)
            WHEN 'pg_constraint'::regclass THEN (SELECT nullif(conrelid, 0) FROM pg_constraint WHERE oid = id)
            WHEN 'pg_trigger'::regclass THEN (SELECT tgrelid FROM pg_trigger WHERE oid = id)
            WHEN 'pg_policy'::regclass THEN (SELECT polrelid FROM pg_policy WHERE oid = id)
            WHEN 'pg_rewrite'::regclass THEN (SELECT ev_class FROM pg_rewrite WHERE oid = id)
            WHEN 'pg_statistic_ext'::regclass THEN (SELECT stxrelid FROM pg_statistic_ext WHERE oid = id) END) AS part (whole)
    ), heir (id, moved) AS (
        SELECT id, false FROM root WHERE class = 'pg_class'::regclass
        -- A pattern may match a partition by its parent's name or place.
        UNION SELECT inhrelid, moved OR tag = 'ALTER TABLE'
            AND (relkind = 'p' AND c.cmin::text::int8 >= since AND millrace.is_own(c.xmin) OR relkind = 'r' AND statement ~* 'inherit|rename|schema')
        FROM heir JOIN pg_class c ON c.oid = heir.id JOIN pg_inherits ON inhparent = heir.id
    )
    SELECT array_agg(class), array_agg(id) INTO classes, ids FROM (
        TABLE root
        UNION SELECT 'pg_class'::regclass, id FROM heir WHERE moved OR EXISTS (SELECT FROM (
            SELECT xmin, cmin FROM pg_class WHERE oid = id
            UNION ALL SELECT xmin, cmin FROM pg_attribute WHERE attrelid = id
            UNION ALL SELECT xmin, cmin FROM pg_attrdef WHERE adrelid = id
            UNION ALL SELECT xmin, cmin FROM pg_constraint WHERE conrelid = id
            UNION ALL SELECT xmin, cmin FROM pg_index WHERE indrelid = id
            UNION ALL SELECT h.xmin, h.cmin FROM pg_index JOIN pg_inherits h ON inhrelid = indexrelid WHERE indrelid = id
        ) AS entries (writer, command) WHERE CASE WHEN age(writer) <= 0 THEN command::text::int8 >= since AND millrace.is_own(writer) END)
    ) AS found, pg_identify_object(class, id, 0) o, coalesce(CASE class WHEN 'pg_namespace'::regclass THEN o.name END, o.schema, '') AS home
    WHERE (id >= 16384 OR id = 2200) AND o.identity IS NOT NULL AND class <> ALL ('{pg_publication,pg_publication_rel,pg_subscription}'::regclass[])
        AND home NOT IN ('millrace', 'information_schema') AND NOT starts_with(home, 'pg_')
        AND NOT :is_scripted;
END $millrace$;

-- The first of the named keys is the command. Locks that describing takes are given back, by way of an error.
CREATE OR REPLACE FUNCTION millrace.describe(root_classes oid[], root_ids oid[], named_keys text[]) RETURNS jsonb LANGUAGE plpgsql AS $millrace$
DECLARE
    described jsonb;
BEGIN
    described := (
:describe
    );
    RAISE SQLSTATE 'MR000';
EXCEPTION WHEN SQLSTATE 'MR000' THEN
    RETURN described;
END $millrace$;

-- Runs around each command. No error leaves it: if a change cannot be described, the signal says that there was one.
CREATE OR REPLACE FUNCTION millrace._millrace_follow_schema() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' SET jit = off SET enable_seqscan = off SET max_parallel_workers_per_gather = 0
SET plan_cache_mode = force_generic_plan SET client_min_messages = warning SET row_security = off SET quote_all_identifiers = off
SET standard_conforming_strings = on SET DateStyle = 'ISO, MDY' SET IntervalStyle = postgres SET TimeZone = UTC SET extra_float_digits = 3
SET bytea_output = hex SET lc_monetary = 'C' AS $millrace$
DECLARE
    sealed text := current_setting('millrace.noted', true);
    noted jsonb := '{}';
    publishes boolean := current_setting('millrace.caller', true) IS DISTINCT FROM 'capture';
    statement text;
    capture record;
    named record;
    roots record;
    target oid;
    moves jsonb := '[]';
    signal jsonb;
    place tid;
    command cid;
BEGIN
    -- The schema may have been dropped, and be someone else's now.
    IF NOT EXISTS (SELECT FROM pg_proc WHERE oid = to_regprocedure('millrace.captures()') AND pg_get_userbyid(proowner) = current_user) THEN
        RETURN;
    ELSIF tg_tag ~ 'SUBSCRIPTION' OR NOT EXISTS (SELECT FROM millrace.captures()) OR current_setting('millrace.caller', true) = 'member'
        AND EXISTS (SELECT FROM millrace.captures() WHERE pg_has_role(session_user, owner, 'MEMBER'))
    THEN
        RETURN;
    END IF;
    IF sealed <> '' AND left(sealed, 64) = millrace.seal(substr(sealed, 65)) THEN
        noted := substr(sealed, 65);
    END IF;
    IF noted ? 'busy' THEN
        RETURN;
    ELSIF tg_tag ~ 'PUBLICATION' THEN
        IF publishes AND tg_event = 'ddl_command_end' THEN
            PERFORM millrace.give_way(NULL);
        END IF;
        RETURN;
    ELSIF tg_tag = 'ALTER TABLE' THEN
        GET DIAGNOSTICS statement = PG_CONTEXT;
        statement := concat(statement, ' ', current_query());
    END IF;

    IF tg_event = 'ddl_command_start' THEN
        IF statement ~* 'unlogged|expression' THEN
            PERFORM millrace.note(noted || jsonb_build_object('released', millrace.release(statement)));
        END IF;
        RETURN;
    ELSIF tg_event = 'table_rewrite' THEN
        -- The other reasons leave the values as they are.
        IF pg_event_trigger_table_rewrite_reason() & 6 <> 0 THEN
            PERFORM millrace.note(noted || jsonb_build_object('rewritten',
                coalesce(noted -> 'rewritten', '[]') || to_jsonb(pg_event_trigger_table_rewrite_oid()::int8),
                'recast', coalesce(noted -> 'recast', '[]') || to_jsonb(ARRAY(SELECT attrelid::int8 FROM pg_attribute
                    WHERE attrelid = pg_event_trigger_table_rewrite_oid() AND attnum > 0 AND millrace.is_own(xmin)
                        AND cmin::text::int8 >= coalesce((noted ->> 'since')::int8, 0) AND pg_event_trigger_table_rewrite_reason() = 4
                        AND regexp_replace(statement, '("?\w+"?)\s+(?:set\s+data\s+)?type\s+(\w+)\s+using\s+\1\s*::\s*\2(?=\s*(?:[,;"]|$))', '', 'gi') !~* 'using'
                    GROUP BY attrelid HAVING bool_and(atttypid IN (20, 21, 23, 1700))))));
        END IF;
        RETURN;
    ELSIF tg_event = 'sql_drop' THEN
        PERFORM millrace.note(noted || jsonb_build_object(
            'dropped', jsonb_agg(jsonb_strip_nulls(jsonb_build_object('key', ARRAY[classid::int8, objid::int8, objsubid], 'original', original,
                'index', CASE object_type WHEN 'index' THEN jsonb_build_object('schema', schema_name, 'name', object_name) END,
                'table', CASE WHEN object_type IN ('table', 'view', 'materialized view', 'table column', 'table constraint', 'default value')
                    THEN jsonb_build_object('schema', address_names[1], 'name', address_names[2]) END,
                'signature', CASE classid WHEN 'pg_proc'::regclass THEN format('(%s)', array_to_string(address_args, ', ')) END))),
            'lost_index', bool_or(object_type = 'index' AND tg_tag <> 'DROP TABLE')))
        FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary AND coalesce(schema_name, '') NOT IN ('millrace', 'pg_toast')
            AND classid <> 'pg_publication_rel'::regclass AND coalesce(address_names[1], '') !~ '^pg_temp'
        HAVING count(*) > 0;
        RETURN;
    END IF;

    SELECT array_agg(classid) AS classes, array_agg(objid) AS ids, array_agg(concat_ws(' ', classid, objid, objsubid)) AS keys,
        bool_and(in_extension) AS in_extension, count(*) FILTER (WHERE schema_name IS DISTINCT FROM 'pg_temp') AS lasting
    INTO named FROM pg_event_trigger_ddl_commands();
    IF named.in_extension AND tg_tag !~ 'EXTENSION' OR named.lasting = 0 AND noted - 'since' = '{}' AND tg_tag <> 'DROP OWNED' THEN
        RETURN;
    END IF;
    PERFORM millrace.note('{"busy": true}');
    IF noted ? 'released' THEN
        PERFORM millrace.take_back(noted -> 'released');
    END IF;
    signal := jsonb_strip_nulls(jsonb_build_object('command', tg_tag, 'dropped', noted -> 'dropped', 'rewritten', noted -> 'rewritten',
        'recast', noted -> 'recast', 'is_setup', nullif(NOT publishes, false), 'is_local', nullif(current_setting('millrace.only_here', true) = 'on', false)));
    SELECT NULL::oid[] AS classes, NULL::oid[] AS ids INTO roots;
    BEGIN
        SELECT * INTO roots FROM millrace.touched(tg_tag, statement, named.classes, named.ids, ARRAY(
            SELECT jsonb_array_elements_text(noted -> 'rewritten')::oid
            UNION SELECT c.oid FROM millrace.captures() JOIN pg_publication_rel ON prpubid = id JOIN pg_class c ON c.oid = prrelid
            WHERE (noted -> 'lost_index')::boolean AND NOT :identified),
            coalesce((noted ->> 'since')::int8, 0));
        IF publishes AND statement ~* 'replica\s+identity\s+full' THEN
            -- It is now the user's own choice.
            DELETE FROM millrace.replica_identities USING pg_class c WHERE c.oid = relation AND relation = ANY (named.ids) AND relreplident = 'f';
        END IF;
        IF publishes AND tg_tag = 'ALTER TABLE' THEN
            PERFORM millrace.give_way(coalesce(roots.ids, '{}'));
        END IF;
        IF publishes AND to_regclass('millrace.peer') IS NOT NULL AND EXISTS (SELECT FROM millrace.captures() WHERE is_live) THEN
            PERFORM millrace.peer_enlist(ARRAY(SELECT id FROM unnest(roots.classes, roots.ids) AS root (class, id) WHERE class = 'pg_class'::regclass
                UNION SELECT jsonb_path_query(noted, '$.dropped[*] ? (@.key[2] > 0).key[1]')::int8::oid));
            PERFORM millrace.peer_note_rewrites(ARRAY(SELECT id::oid FROM jsonb_array_elements_text(noted -> 'rewritten') id
                WHERE NOT (signal ? 'is_local' OR noted -> 'recast' @> id::jsonb OR pg_relation_size(id::oid) = 0)));
        END IF;
        FOR capture IN SELECT * FROM millrace.captures() WHERE publishes LOOP
            FOR target IN SELECT id FROM unnest(roots.classes, roots.ids) AS root (class, id) WHERE class = 'pg_class'::regclass LOOP
                moves := moves || jsonb_build_object('publication', capture.id::int8, 'id', target::int8, 'move', millrace.publish(capture, target));
            END LOOP;
        END LOOP;
    EXCEPTION WHEN OTHERS THEN
        signal := signal || jsonb_build_object('undescribed', SQLERRM);
    END;
    BEGIN
        signal := signal || jsonb_build_object('objects', millrace.describe(roots.classes, roots.ids, lower(tg_tag) || named.keys));
        IF signal -> 'objects' = '[]' AND NOT signal ?| '{dropped,undescribed}' THEN
            PERFORM millrace.note(jsonb_build_object('since', noted -> 'since'));
            RETURN;
        END IF;
        IF current_setting('transaction_isolation') !~ 'committed' THEN
            signal := signal || '{"undescribed": "its snapshot may hide what others have changed"}';
        END IF;
        -- Capture signals no list of tables while this transaction is open, since the list would be stale.
        PERFORM pg_advisory_xact_lock_shared(:routes_lock);
    EXCEPTION WHEN OTHERS THEN
        signal := signal || jsonb_build_object('undescribed', SQLERRM);
    END;

    FOR capture IN SELECT * FROM millrace.captures() WHERE is_live LOOP
        EXECUTE format('INSERT INTO millrace.%I (signal) VALUES ($1) RETURNING ctid, cmin', capture.objects) INTO place, command
        USING jsonb_build_object('schema', signal || (
            WITH moved AS (SELECT id, move FROM jsonb_to_recordset(moves) AS it (publication oid, id int8, move text) WHERE publication = capture.id)
            SELECT jsonb_build_object(
                'joined', ARRAY(SELECT id FROM moved WHERE move = 'joined'), 'left', ARRAY(SELECT id FROM moved WHERE move = 'left'),
                'empty', ARRAY(SELECT id FROM (SELECT id FROM moved WHERE move = 'joined' UNION SELECT jsonb_array_elements_text(noted -> 'rewritten')::int8)
                    AS unseen WHERE pg_relation_size(id::oid) = 0 OR tg_tag = 'CREATE EXTENSION' AND :users_rows <> 'true'),
                'entries', (SELECT coalesce(jsonb_object_agg(prrelid, r.oid::int8), '{}') FROM pg_publication_rel r WHERE prpubid = capture.id
                    AND prrelid = ANY (ARRAY(SELECT id::oid FROM moved WHERE move = 'joined'
                        UNION SELECT jsonb_path_query(noted, '$.released[*].id')::int8::oid))),
                'published', ARRAY(SELECT prrelid::int8 FROM pg_publication_rel WHERE prpubid = capture.id AND prrelid = ANY (ARRAY(
                    SELECT jsonb_path_query(signal, '$.objects[*].detail.table.table.id')::int8::oid))))))::text;
        EXECUTE format('DELETE FROM millrace.%I WHERE ctid = $1', capture.objects) USING place;
    END LOOP;
    PERFORM millrace.note(jsonb_strip_nulls(jsonb_build_object('since', command::text)));
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'Millrace could not record this schema change: %', SQLERRM USING HINT = 'Run millrace load to bring its destinations in line.';
END $millrace$;

COMMENT ON FUNCTION millrace._millrace_follow_schema IS ':version';
REVOKE ALL ON FUNCTION :functions FROM PUBLIC;

-- Lets Millrace's role drop all this with its last subscription, if it owns the schema.
CREATE OR REPLACE FUNCTION millrace.retire_triggers() RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $millrace$
BEGIN
    IF pg_has_role(session_user, (SELECT nspowner FROM pg_namespace WHERE nspname = 'millrace'), 'USAGE')
        AND NOT EXISTS (SELECT FROM pg_publication WHERE pubname ~ :ours) THEN
        :drop_triggers;
    END IF;
END $millrace$;

-- Their names put them before others' triggers, which may run commands of their own.
DO $$ DECLARE event text; BEGIN
    SET LOCAL client_min_messages = warning;
    FOREACH event IN ARRAY ARRAY['ddl_command_start', 'table_rewrite', 'sql_drop', 'ddl_command_end'] LOOP
        EXECUTE pg_catalog.format('CREATE EVENT TRIGGER _millrace_%1$s ON %1$s %2$s EXECUTE FUNCTION millrace._millrace_follow_schema();
            ALTER EVENT TRIGGER _millrace_%1$s ENABLE ALWAYS', event, CASE event WHEN 'ddl_command_start' THEN 'WHEN TAG IN (''ALTER TABLE'')' END);
    END LOOP;
    -- Only a superuser could restore a dump with event triggers, and in the copy they would go on working. pg_dump leaves
    -- out the members of an extension. Their function leaves the schema millrace, or dropping that would cascade to plpgsql.
    IF pg_catalog.current_setting('is_superuser')::boolean THEN
        ALTER FUNCTION millrace._millrace_follow_schema SET SCHEMA pg_catalog;
        ALTER EXTENSION plpgsql ADD FUNCTION pg_catalog._millrace_follow_schema;
        FOR event IN SELECT evtname FROM pg_catalog.pg_event_trigger WHERE pg_catalog.starts_with(evtname, '_millrace_') LOOP
            EXECUTE pg_catalog.format('ALTER EXTENSION plpgsql ADD EVENT TRIGGER %I', event);
        END LOOP;
    END IF;
END $$
