-- A site's own records, and the triggers' functions. These run as their owner, so applications need no privilege.
DO $own$ BEGIN IF to_regclass('millrace.site') IS NULL THEN
    CREATE TABLE millrace.site (stream text, kind text, name text, body text NOT NULL, PRIMARY KEY (stream, kind, name));
    CREATE TABLE millrace.site_changes (
        number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, stream text NOT NULL, table_id bigint NOT NULL,
        old_row text, new_row text, unit text NOT NULL, is_derived int NOT NULL);

    -- Its arguments are the stream, the source's id for the table, and whether a foreign key is at work.
    CREATE FUNCTION millrace.record_site_change() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
    SET search_path = pg_catalog, pg_temp SET DateStyle = 'ISO, MDY' SET IntervalStyle = postgres SET TimeZone = UTC
    SET extra_float_digits = 3 SET bytea_output = hex SET lc_monetary = 'C' AS $$
    DECLARE image text; old_row text; new_row text;
    BEGIN
        IF starts_with(current_setting('application_name'), 'millrace_apply_site') THEN RETURN NULL; END IF;
        SELECT format('SELECT json_object(%L::text[], ARRAY[%s])::text', array_agg(attname::text ORDER BY attnum),
            string_agg(format('CASE num_nulls(($1).%1$I) WHEN 0 THEN concat(($1).%1$I) END', attname), ', ' ORDER BY attnum))
        INTO image FROM pg_attribute WHERE attrelid = TG_RELID AND attnum > 0 AND NOT attisdropped AND attgenerated = '';
        IF TG_OP <> 'INSERT' THEN EXECUTE image INTO old_row USING OLD; END IF;
        IF TG_OP <> 'DELETE' THEN EXECUTE image INTO new_row USING NEW; END IF;
        INSERT INTO millrace.site_changes (stream, table_id, old_row, new_row, unit, is_derived)
        VALUES (TG_ARGV[0], TG_ARGV[1]::bigint, old_row, new_row, pg_current_xact_id()::text, TG_ARGV[2]::int);
        RETURN NULL;
    END $$;

    -- Before a statement locks any row, it waits for a sync that is under way.
    CREATE FUNCTION millrace.await_site_sync() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
    BEGIN
        IF TG_OP = 'TRUNCATE' AND NOT starts_with(current_setting('application_name'), 'millrace_apply_site') THEN
            RAISE 'a site cannot upload a TRUNCATE of %', TG_TABLE_NAME USING HINT = 'Use DELETE.';
        END IF;
        PERFORM pg_advisory_xact_lock_shared(7883951835302617970);
        RETURN NULL;
    END $$;

    -- Statements queue behind its request, so it asks only for a short time, and again.
    CREATE FUNCTION millrace.begin_site_sync() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 AS $$
    DECLARE patience int := 100;
    BEGIN
        LOOP
            BEGIN
                PERFORM set_config('lock_timeout', patience::text, true);
                PERFORM pg_advisory_xact_lock(7883951835302617970);
                RETURN;
            EXCEPTION WHEN lock_not_available THEN
                patience := least(patience + 50, 1000);
                PERFORM pg_sleep(1);
            END;
        END LOOP;
    END $$;

    -- Whether the running statement is a foreign key's action. Only its text tells.
    CREATE FUNCTION millrace.is_cascading() RETURNS bool LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
    DECLARE stack text;
    BEGIN
        GET DIAGNOSTICS stack = PG_CONTEXT;
        RETURN split_part(stack, E'\n', 2) ~ '(DELETE FROM|UPDATE) (ONLY )?".* WHERE \$\d+(::.+)? OPERATOR\(';
    END $$;
    GRANT EXECUTE ON FUNCTION millrace.is_cascading() TO PUBLIC;

    -- A move would be recorded as a delete and an insert, and the delete would cascade at the source.
    CREATE FUNCTION millrace.keep_in_partition() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
    DECLARE stays bool;
    BEGIN
        EXECUTE format('SELECT %s FROM (SELECT ($1).*) own', coalesce(pg_get_partition_constraintdef(TG_RELID), 'true')) INTO stays USING NEW;
        IF NOT stays THEN
            RAISE 'a site cannot upload the move of a row out of the partition %', TG_TABLE_NAME
            USING HINT = 'Make the change at the head office, or delete the row and insert it again.';
        END IF;
        RETURN NEW;
    END $$;

    -- A table that a rule reshapes has come without its sequence.
    CREATE FUNCTION millrace.set_key_range(target regclass, key name, first bigint, last bigint, free bigint, is_reshaped bool)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
    DECLARE own regclass; due bigint;
    BEGIN
        SELECT coalesce(pg_get_serial_sequence(target::text, key)::regclass, (
            SELECT min(refobjid) FROM pg_attrdef d JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid
            JOIN pg_sequence ON seqrelid = refobjid WHERE adrelid = attrelid AND adnum = attnum)::regclass)
        INTO own FROM pg_attribute WHERE attrelid = target AND attname = key;
        IF own IS NULL AND is_reshaped THEN
            EXECUTE format('CREATE SEQUENCE IF NOT EXISTS %1$s; GRANT USAGE ON SEQUENCE %1$s TO PUBLIC;
                ALTER TABLE %2$s ALTER %3$I SET DEFAULT nextval(%1$L)', 'millrace.keys_' || target::oid, target, key);
            own := 'millrace.keys_' || target::oid;
        ELSIF own IS NULL THEN
            RETURN;
        END IF;
        EXECUTE format('SELECT least(greatest(max(%1$I)::bigint + 1, $3), $2) FROM %2$s WHERE %1$I BETWEEN $1 AND $2', key, target)
        INTO free USING first, last, free;
        IF (SELECT seqmin <> first FROM pg_sequence WHERE seqrelid = own) THEN
            EXECUTE format('ALTER SEQUENCE %s %s INCREMENT 1 MINVALUE %3$s MAXVALUE %4$s START %3$s RESTART %5$s NO CYCLE',
                own, CASE WHEN last > 2147483647 THEN 'AS bigint' END, first, last, free);
        END IF;
        EXECUTE format('SELECT last_value + is_called::int FROM %s', own) INTO due;
        PERFORM setval(own, free, false) WHERE due < free;
    END $$;
END IF; END $own$
