-- Describes the objects in the roots (two arrays: catalogs and ids), with their parts and with all that they
-- need other than tables and views. The result is a JSON array of `millrace_model::schema::Object`.
-- Ids below 16384 come with the server; 2200 is the schema public. Columns that some versions lack are read as JSON.
WITH RECURSIVE node (class, id) AS (
    SELECT * FROM unnest(:roots)
    UNION
    SELECT next.* FROM node, LATERAL (
        SELECT d.refclassid, d.refobjid FROM pg_depend d
        WHERE d.classid = node.class AND d.objid = node.id AND (d.refobjid >= 16384 OR d.refobjid = 2200)
            AND d.deptype IN ('n', 'a', 'i', 'e') AND d.refclassid <> 'pg_constraint'::regclass
            AND (d.deptype = 'e' OR NOT :is_scripted)
            AND (d.refclassid <> 'pg_class'::regclass OR node.class = 'pg_type'::regclass
                OR (SELECT relkind FROM pg_class WHERE oid = d.refobjid) IN ('S', 'c'))
        UNION ALL
        SELECT d.classid, d.objid FROM pg_depend d
        WHERE node.class = ANY ('{pg_class,pg_type,pg_constraint}'::regclass[]) AND d.refclassid = node.class AND d.refobjid = node.id
            AND CASE d.classid
                WHEN 'pg_class'::regclass THEN d.deptype IN ('a', 'i') AND (SELECT relkind FROM pg_class WHERE oid = d.objid) IN ('i', 'I', 'S', 'c')
                WHEN 'pg_constraint'::regclass THEN d.deptype = 'a' OR (SELECT contype FROM pg_constraint WHERE oid = d.objid) = 'f'
                WHEN 'pg_trigger'::regclass THEN d.deptype IN ('a', 'i')
                    AND (SELECT tgname FROM pg_trigger WHERE oid = d.objid) !~ '^(_millrace_peer_|millrace_switched_)'
                ELSE d.deptype IN ('a', 'i') AND d.classid = ANY ('{pg_attrdef,pg_policy,pg_rewrite,pg_statistic_ext}'::regclass[]) END
        UNION ALL
        SELECT named.* FROM pg_proc p, LATERAL (:mentioned) AS named WHERE node.class = 'pg_proc'::regclass AND p.oid = node.id
    ) AS next
), own AS MATERIALIZED (
    SELECT * FROM node WHERE NOT :is_scripted AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = node.class AND objid = node.id
        AND deptype = 'i' AND node.class = ANY ('{pg_type,pg_proc,pg_cast}'::regclass[]) OFFSET 0)
), relation AS MATERIALIZED (
    SELECT c.xmin, c.oid, relname, relnamespace, relkind, reltype, reloftype, relowner, relacl, reloptions, reltoastrelid, relfilenode,
        relpersistence, relispartition, relpartbound, relispopulated, relreplident, relrowsecurity, relforcerowsecurity,
        c.oid::regclass::text AS name
    FROM own JOIN pg_class c ON own.class = 'pg_class'::regclass AND c.oid = own.id WHERE relpersistence <> 't'
), found (class, id, part, kind, whole, namespace, name, signature, definition, settings, owner, acl, base_acl, detail,
    writers, lifted_class, lifted_id, ties) AS (

    SELECT 'pg_namespace'::regclass::oid, n.oid, 0, 'schema', NULL::oid[], NULL::oid, nspname::text, NULL::text,
        format('CREATE SCHEMA %I', nspname), NULL::jsonb, nspowner, nspacl,
        coalesce((SELECT initprivs FROM pg_init_privs WHERE objoid = n.oid AND classoid = own.class), acldefault('n', nspowner)),
        NULL::jsonb, ARRAY[n.xmin], NULL::oid, NULL::oid, NULL::jsonb
    FROM own JOIN pg_namespace n ON own.class = 'pg_namespace'::regclass AND n.oid = own.id

    UNION ALL
    SELECT own.class, e.oid, 0, 'extension', NULL, extnamespace, extname, NULL,
        format('CREATE EXTENSION %I SCHEMA %s', extname, extnamespace::regnamespace), NULL, NULL, NULL, NULL,
        jsonb_build_object('version', extversion), ARRAY[e.xmin], NULL, NULL, NULL
    FROM own JOIN pg_extension e ON own.class = 'pg_extension'::regclass AND e.oid = own.id

    UNION ALL
    SELECT own.class, c.oid, 0, 'collation', NULL, collnamespace, collname, NULL,
        format('CREATE COLLATION %s.%I (%s)', collnamespace::regnamespace, collname, concat_ws(', ',
            CASE collprovider WHEN 'i' THEN 'PROVIDER = icu' WHEN 'b' THEN 'PROVIDER = builtin' END,
            CASE collprovider WHEN 'c' THEN format('LC_COLLATE = %L, LC_CTYPE = %L', j ->> 'collcollate', j ->> 'collctype')
                ELSE format('LOCALE = %L', coalesce(j ->> 'colllocale', j ->> 'colliculocale', j ->> 'collcollate')) END,
            'RULES = ' || quote_literal(j ->> 'collicurules'),
            CASE WHEN NOT collisdeterministic THEN 'DETERMINISTIC = false' END)),
        NULL, collowner, NULL, NULL, NULL, ARRAY[c.xmin], NULL, NULL, NULL
    FROM own JOIN pg_collation c ON own.class = 'pg_collation'::regclass AND c.oid = own.id, to_jsonb(c) j

    UNION ALL
    SELECT own.class, t.oid, 0, CASE typtype WHEN 'd' THEN 'domain' WHEN 'c' THEN 'composite' ELSE 'type' END, NULL, typnamespace, typname, NULL,
        CASE typtype
            WHEN 'e' THEN format('CREATE TYPE %s AS ENUM (%s)', name,
                (SELECT string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = t.oid))
            WHEN 'r' THEN (SELECT format('CREATE TYPE %s AS RANGE (%s)', name, concat_ws(', ',
                    'SUBTYPE = ' || format_type(rngsubtype, NULL),
                    'MULTIRANGE_TYPE_NAME = ' || format_type(rngmultitypid, NULL),
                    CASE WHEN NOT opcdefault THEN format('SUBTYPE_OPCLASS = %s.%I', opcnamespace::regnamespace, opcname) END,
                    'COLLATION = ' || nullif(rngcollation, 0)::regcollation::text,
                    (SELECT format('SUBTYPE_DIFF = %s.%I', pronamespace::regnamespace, proname) FROM pg_proc WHERE oid = rngsubdiff)))
                FROM pg_range JOIN pg_opclass o ON o.oid = rngsubopc WHERE rngtypid = t.oid)
            WHEN 'd' THEN concat_ws(' ', 'CREATE DOMAIN', name, 'AS', format_type(typbasetype, typtypmod),
                'COLLATE ' || nullif(typcollation, (SELECT base.typcollation FROM pg_type base WHERE base.oid = t.typbasetype))::regcollation::text)
        END,
        jsonb_build_object(
            'default', CASE WHEN typdefaultbin IS NOT NULL THEN ARRAY[format('SET DEFAULT (%s)', pg_get_expr(typdefaultbin, 0)), 'DROP DEFAULT'] END,
            'not null', CASE WHEN typnotnull THEN ARRAY['SET NOT NULL', 'DROP NOT NULL'] END),
        typowner, typacl, acldefault('T', typowner),
        CASE typtype WHEN 'e' THEN jsonb_build_object('labels',
            ARRAY(SELECT jsonb_build_array(oid::int8, enumlabel) FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)) END,
        ARRAY[t.xmin], NULL, NULL, NULL
    FROM own JOIN pg_type t ON own.class = 'pg_type'::regclass AND t.oid = own.id, format_type(t.oid, NULL) name
    WHERE typtype IN ('e', 'c', 'r', 'd')

    UNION ALL
    SELECT own.class, p.oid, 0, 'function', NULL, pronamespace, proname, format('(%s)', oidvectortypes(proargtypes)),
        pg_get_functiondef(p.oid), NULL, proowner, proacl, acldefault('f', proowner),
        jsonb_build_object('function', jsonb_build_object('runs_as_owner', prosecdef, 'mentions',
            ARRAY(SELECT ARRAY[class::int8, id::int8, 0] FROM (:mentioned) AS named (class, id)))),
        ARRAY[p.xmin], NULL, NULL, NULL
    FROM own JOIN pg_proc p ON own.class = 'pg_proc'::regclass AND p.oid = own.id WHERE prokind <> 'a'

    UNION ALL
    SELECT own.class, d.oid, 0, 'dictionary', NULL, dictnamespace, dictname, NULL,
        format('CREATE TEXT SEARCH DICTIONARY %s.%I (TEMPLATE = %s.%I%s)', dictnamespace::regnamespace, dictname,
            tmplnamespace::regnamespace, tmplname, ', ' || dictinitoption),
        jsonb_build_object('options', CASE WHEN dictinitoption IS NOT NULL THEN ARRAY[format('(%s)', dictinitoption), ''] END),
        dictowner, NULL, NULL, NULL, ARRAY[d.xmin], NULL, NULL, NULL
    FROM own JOIN pg_ts_dict d ON own.class = 'pg_ts_dict'::regclass AND d.oid = own.id JOIN pg_ts_template t ON t.oid = dicttemplate

    UNION ALL
    SELECT own.class, c.oid, 0, 'configuration', NULL, cfgnamespace, cfgname, NULL,
        format('CREATE TEXT SEARCH CONFIGURATION %s.%I (PARSER = %s.%I)', cfgnamespace::regnamespace, cfgname, prsnamespace::regnamespace, prsname),
        (SELECT jsonb_object_agg(alias, ARRAY[format('ALTER MAPPING FOR %I WITH %s', alias, dictionaries), format('DROP MAPPING IF EXISTS FOR %I', alias)])
         FROM (SELECT alias, string_agg(mapdict::regdictionary::text, ', ' ORDER BY mapseqno) AS dictionaries
               FROM pg_ts_config_map JOIN ts_token_type(p.oid) ON tokid = maptokentype WHERE mapcfg = c.oid GROUP BY alias) AS mapping),
        cfgowner, NULL, NULL, NULL, ARRAY[c.xmin] || ARRAY(SELECT xmin FROM pg_ts_config_map WHERE mapcfg = c.oid), NULL, NULL, NULL
    FROM own JOIN pg_ts_config c ON own.class = 'pg_ts_config'::regclass AND c.oid = own.id JOIN pg_ts_parser p ON p.oid = cfgparser

    UNION ALL
    SELECT own.class, a.oid, 0, 'default_grants', NULL, nullif(defaclnamespace, 0), pg_get_userbyid(defaclrole),
        CASE defaclobjtype WHEN 'r' THEN 'TABLES' WHEN 'S' THEN 'SEQUENCES' WHEN 'f' THEN 'ROUTINES' WHEN 'T' THEN 'TYPES'
            WHEN 'n' THEN 'SCHEMAS' ELSE 'LARGE OBJECTS' END,
        NULL, NULL, defaclrole, defaclacl,
        CASE defaclnamespace WHEN 0 THEN acldefault(translate(defaclobjtype::text, 'S', 's')::"char", defaclrole) END,
        NULL, ARRAY[a.xmin], NULL, NULL, NULL
    FROM own JOIN pg_default_acl a ON own.class = 'pg_default_acl'::regclass AND a.oid = own.id

    UNION ALL
    -- That of an identity column comes with its column.
    SELECT 'pg_class'::regclass, r.oid, 0, 'sequence', CASE WHEN d.refobjid IS NOT NULL THEN ARRAY[d.refclassid, d.refobjid] END,
        relnamespace, relname, NULL, CASE WHEN d.deptype IS DISTINCT FROM 'i' THEN format('CREATE SEQUENCE %s %s', name, options) END,
        jsonb_build_object('options', ARRAY[options, '']), relowner, relacl, acldefault('s', relowner), NULL, ARRAY[r.xmin, s.xmin], NULL, NULL, NULL
    FROM relation r JOIN pg_sequence s ON seqrelid = r.oid
        LEFT JOIN pg_depend d ON d.classid = 'pg_class'::regclass AND d.objid = r.oid AND d.refclassid = d.classid AND d.deptype IN ('a', 'i'),
        format('AS %s INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s', format_type(seqtypid, NULL), seqincrement, seqmin, seqmax,
            seqstart, seqcache, CASE WHEN seqcycle THEN 'CYCLE' ELSE 'NO CYCLE' END) options

    UNION ALL
    SELECT 'pg_class'::regclass, r.oid, -1, 'ownership', ARRAY['pg_class'::regclass::oid, r.oid], NULL, relname, NULL,
        format('ALTER SEQUENCE %s OWNED BY %s', name, coalesce(attrelid::regclass::text || '.' || quote_ident(attname), 'NONE')),
        NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, CASE WHEN attrelid IS NOT NULL THEN to_jsonb(ARRAY[ARRAY[d.refclassid::int8, attrelid::int8, 0]]) END
    FROM relation r LEFT JOIN pg_depend d ON d.classid = 'pg_class'::regclass AND d.objid = r.oid AND d.refclassid = d.classid AND d.deptype IN ('a', 'i')
        LEFT JOIN pg_attribute ON attrelid = d.refobjid AND attnum = d.refobjsubid
    WHERE relkind = 'S' AND d.deptype IS DISTINCT FROM 'i'

    UNION ALL
    SELECT 'pg_class'::regclass, r.oid, 0, CASE relkind WHEN 'v' THEN 'view' WHEN 'm' THEN 'materialized_view' ELSE 'table' END, NULL, relnamespace, relname, NULL,
        CASE relkind
            WHEN 'v' THEN format('CREATE OR REPLACE VIEW %s %s AS %s', name,
                (SELECT 'WITH (' || string_agg(format('%I = %L', option_name, option_value), ', ') || ')' FROM pg_options_to_table(reloptions)),
                rtrim(pg_get_viewdef(r.oid), ';'))
            WHEN 'm' THEN format('CREATE MATERIALIZED VIEW %s AS %s WITH NO DATA', name, rtrim(pg_get_viewdef(r.oid), ';'))
        END,
        jsonb_build_object(
            'identity', CASE relkind WHEN 'v' THEN NULL ELSE CASE relreplident WHEN 'f' THEN ARRAY['REPLICA IDENTITY FULL', 'REPLICA IDENTITY DEFAULT']
                WHEN 'n' THEN ARRAY['REPLICA IDENTITY NOTHING', 'REPLICA IDENTITY DEFAULT'] END END,
            'row security', CASE WHEN relrowsecurity THEN ARRAY['ENABLE ROW LEVEL SECURITY', 'DISABLE ROW LEVEL SECURITY'] END,
            'forced row security', CASE WHEN relforcerowsecurity THEN ARRAY['FORCE ROW LEVEL SECURITY', 'NO FORCE ROW LEVEL SECURITY'] END,
            'type', CASE WHEN reloftype <> 0 THEN ARRAY['OF ' || format_type(reloftype, NULL), 'NOT OF'] END,
            'unlogged', CASE WHEN relpersistence = 'u' THEN ARRAY['SET UNLOGGED', 'SET LOGGED'] END,
            'options', (SELECT ARRAY['SET (' || string_agg(format('%s = %L', option, value), ', ') || ')', 'RESET (' || string_agg(option, ', ') || ')']
                FROM (SELECT quote_ident(option_name), option_value FROM pg_options_to_table(reloptions)
                      UNION ALL SELECT 'toast.' || quote_ident(option_name), option_value
                      FROM pg_class toast, pg_options_to_table(toast.reloptions) WHERE toast.oid = r.reltoastrelid) AS options (option, value)
                HAVING count(*) > 0 AND relkind <> 'v')),
        relowner, relacl, acldefault('r', relowner),
        CASE WHEN relkind IN ('r', 'p') THEN jsonb_build_object('table', jsonb_build_object(
            'table', jsonb_build_object('id', r.oid::int8,
                -- These names are the present ones, whatever the transaction's snapshot.
                'name', (SELECT jsonb_build_object('schema', object_names[1], 'name', object_names[2])
                    FROM pg_identify_object_as_address('pg_class'::regclass, r.oid, 0)),
                'ancestors', ARRAY(SELECT jsonb_build_object('schema', object_names[1], 'name', object_names[2])
                    FROM pg_partition_ancestors(r.oid) a, pg_identify_object_as_address('pg_class'::regclass, a.relid, 0) WHERE a.relid <> r.oid),
                'inherits', :inherits),
            'partition_by', CASE relkind WHEN 'p' THEN pg_get_partkeydef(r.oid) END, 'unlogged', relpersistence = 'u', 'file', relfilenode::int8,
            'fraction_digits', nullif((:money_digits), 2),
            'depth', (WITH RECURSIVE up (id, depth) AS (SELECT r.oid, 0 UNION ALL SELECT inhparent, depth + 1 FROM up JOIN pg_inherits ON inhrelid = up.id)
                SELECT max(depth) FROM up))) END,
        ARRAY[r.xmin, rule.xmin], 'pg_rewrite'::regclass, rule.oid, NULL
    FROM relation r LEFT JOIN pg_rewrite rule ON ev_class = r.oid AND rulename = '_RETURN' WHERE relkind IN ('r', 'p', 'v', 'm')

    UNION ALL
    SELECT 'pg_class'::regclass, r.oid, -1, 'contents', ARRAY['pg_class'::regclass::oid, r.oid], NULL, relname, NULL,
        format('REFRESH MATERIALIZED VIEW %s%s', name, CASE WHEN NOT relispopulated THEN ' WITH NO DATA' END), NULL, NULL, NULL, NULL,
        jsonb_build_object('version', (SELECT :view_version FROM pg_class c WHERE c.oid = r.oid)), NULL, NULL, NULL,
        -- The materialized views that it reads, also through views.
        (WITH RECURSIVE read (id) AS (
            SELECT r.oid UNION SELECT refobjid FROM read JOIN pg_rewrite w ON ev_class = read.id AND rulename = '_RETURN'
            JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = w.oid AND refclassid = 'pg_class'::regclass)
         SELECT jsonb_agg(ARRAY['pg_class'::regclass::oid::int8, id::int8, -1]) FROM read
         WHERE (SELECT c.relkind FROM pg_class c WHERE c.oid = read.id) = 'm')
    FROM relation r WHERE relkind = 'm'

    UNION ALL
    SELECT 'pg_class'::regclass, r.oid, attnum, 'column',
        CASE relkind WHEN 'c' THEN ARRAY['pg_type'::regclass::oid, reltype] ELSE ARRAY['pg_class'::regclass::oid, r.oid] END, NULL, attname, NULL, NULL,
        CASE WHEN relkind IN ('r', 'p', 'm') THEN jsonb_build_object(
            'storage', CASE WHEN attstorage <> typstorage THEN ARRAY(SELECT 'SET STORAGE ' ||
                CASE storage WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' ELSE 'EXTENDED' END
                FROM unnest(ARRAY[attstorage, typstorage]) storage) END,
            'compression', CASE attcompression WHEN 'p' THEN ARRAY['SET COMPRESSION pglz', 'SET COMPRESSION default']
                WHEN 'l' THEN ARRAY['SET COMPRESSION lz4', 'SET COMPRESSION default'] END,
            'statistics', CASE WHEN attstattarget >= 0 THEN ARRAY['SET STATISTICS ' || attstattarget, 'SET STATISTICS -1'] END,
            'options', (SELECT ARRAY['SET (' || string_agg(format('%I = %L', option_name, option_value), ', ') || ')',
                'RESET (' || string_agg(quote_ident(option_name), ', ') || ')'] FROM pg_options_to_table(attoptions) HAVING count(*) > 0)) END,
        NULL, attacl, NULL,
        jsonb_build_object('column', jsonb_build_object(
            'type_name', format_type(atttypid, atttypmod), 'type_id', atttypid::int8, 'type_modifier', atttypmod,
            'collation', nullif(attcollation, typcollation)::regcollation::text, 'collation_id', attcollation::int8,
            -- From version 18 on it is a constraint with a name, which must not take that of a check.
            'not_null', CASE WHEN attnotnull AND n.convalidated IS NOT FALSE THEN coalesce(
                'CONSTRAINT ' || quote_ident(n.conname) || ' NOT NULL' || CASE WHEN n.connoinherit THEN ' NO INHERIT' ELSE '' END,
                (SELECT format('CONSTRAINT %I NOT NULL', left(conname, -1) || '1') FROM pg_constraint
                 WHERE conrelid = r.oid AND contypid = 0 AND conname = format('%s_%s_not_null', relname, attname)::name),
                'NOT NULL') END,
            'generated', CASE WHEN d.oid IS NOT NULL THEN jsonb_build_object(
                'id', d.oid::int8, 'expression', pg_get_expr(adbin, adrelid), 'stored', attgenerated = 's') END,
            'identity', (SELECT jsonb_build_object('always', attidentity = 'a', 'sequence', format(
                    'SEQUENCE NAME %s INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s', seqrelid::regclass, seqincrement, seqmin, seqmax,
                    seqstart, seqcache, CASE WHEN seqcycle THEN 'CYCLE' END))
                FROM pg_depend JOIN pg_sequence ON seqrelid = objid
                WHERE attidentity <> '' AND classid = 'pg_class'::regclass AND refclassid = 'pg_class'::regclass AND refobjid = r.oid
                    AND refobjsubid = attnum AND deptype = 'i' LIMIT 1),
            'missing', CASE WHEN atthasmissing THEN array_to_string(attmissingval, '') END, 'version', a.xmin::text::int8,
            'base', (WITH RECURSIVE chain (id, modifier, is_array, depth) AS (
                    SELECT a.atttypid, a.atttypmod, false, 0
                    UNION ALL SELECT coalesce(element.oid, above.typbasetype), greatest(modifier, above.typtypmod), is_array OR element.oid IS NOT NULL, depth + 1
                    FROM chain JOIN pg_type above ON above.oid = chain.id LEFT JOIN pg_type element ON element.oid = above.typelem AND element.typarray = above.oid
                    WHERE above.typtype = 'd' OR element.oid IS NOT NULL AND NOT is_array)
                SELECT jsonb_build_object('id', chain.id::int8, 'name', last.typname, 'modifier', modifier, 'is_array', is_array)
                    || CASE WHEN chain.id = 'money'::regtype THEN jsonb_build_object('fraction_digits', nullif((:money_digits), 2)) ELSE '{}' END
                FROM chain JOIN pg_type last ON last.oid = chain.id ORDER BY depth DESC LIMIT 1),
            'meaning', (:meaning))),
        ARRAY[a.xmin, d.xmin, n.xmin], 'pg_attrdef'::regclass, d.oid, NULL
    FROM relation r JOIN pg_attribute a ON attrelid = r.oid AND attnum > 0 AND NOT attisdropped JOIN pg_type t ON t.oid = atttypid
        LEFT JOIN pg_attrdef d ON attgenerated <> '' AND adrelid = r.oid AND adnum = attnum
        LEFT JOIN pg_constraint n ON n.conrelid = r.oid AND n.contype = 'n' AND n.conkey = ARRAY[attnum]
    WHERE relkind IN ('r', 'p', 'v', 'm', 'c')

    UNION ALL
    SELECT 'pg_attrdef'::regclass, d.oid, 0, 'default', ARRAY['pg_class'::regclass::oid, r.oid], NULL, attnum::text, NULL,
        -- A default names no column. Given the table, PostgreSQL would compare all its columns' names for each default.
        format('ALTER TABLE ONLY %s ALTER %I SET DEFAULT %s', name, attname, pg_get_expr(adbin, 0)),
        NULL, NULL, NULL, NULL, NULL, ARRAY[d.xmin], NULL, NULL, NULL
    FROM relation r JOIN pg_attrdef d ON adrelid = r.oid JOIN pg_attribute ON attrelid = r.oid AND attnum = adnum
    WHERE attgenerated = '' AND relkind <> 'f'

    UNION ALL
    SELECT own.class, c.oid, 0, CASE WHEN contypid <> 0 THEN 'domain_check' WHEN contype = 'f' THEN 'foreign_key' ELSE 'constraint' END,
        CASE contypid WHEN 0 THEN ARRAY['pg_class'::regclass::oid, conrelid] ELSE ARRAY['pg_type'::regclass::oid, contypid] END, NULL, conname, NULL,
        CASE WHEN contypid <> 0 THEN format('ALTER DOMAIN %s ADD CONSTRAINT %I %s', format_type(contypid, NULL), conname, pg_get_constraintdef(c.oid))
            -- It comes with its column, perhaps under another name.
            WHEN contype = 'n' AND convalidated THEN format('DO %L', format(
                'DECLARE named name; BEGIN FOR named IN SELECT conname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND ARRAY[attnum] = conkey'
                ' WHERE conrelid = %1$L::regclass AND contype = ''n'' AND attname = %2$L AND coninhcount = 0'
                ' LOOP EXECUTE format(''ALTER TABLE %%s RENAME CONSTRAINT %%I TO %%I'', %1$L, named, %3$L); END LOOP; END',
                conrelid::regclass, (SELECT attname FROM pg_attribute WHERE attrelid = conrelid AND attnum = conkey[1]), conname))
            ELSE format('ALTER TABLE %s%s ADD CONSTRAINT %I %s', CASE WHEN contype IN ('p', 'u', 'x') THEN 'ONLY ' END, conrelid::regclass,
                conname, pg_get_constraintdef(c.oid)) END,
        NULL, NULL, NULL, NULL,
        jsonb_build_object('constraint', jsonb_build_object('valid', convalidated,
            'key', CASE contype WHEN 'p' THEN 'PRIMARY KEY' WHEN 'u' THEN 'UNIQUE' END,
            'columns', ARRAY(SELECT (pg_identify_object_as_address('pg_class'::regclass, conrelid, number)).object_names[3] FROM unnest(conkey) number
                WHERE contype IN ('p', 'u', 'f')),
            'references', (SELECT jsonb_build_object('table', confrelid::int8,
                    'from', jsonb_build_object('schema', child.object_names[1], 'name', child.object_names[2]),
                    'to', jsonb_build_object('schema', parent.object_names[1], 'name', parent.object_names[2]),
                    'columns', ARRAY(SELECT (pg_identify_object_as_address('pg_class'::regclass, confrelid, number)).object_names[3] FROM unnest(confkey) number),
                    'is_partitioned', EXISTS (SELECT FROM pg_partitioned_table WHERE partrelid IN (conrelid, confrelid)))
                FROM pg_identify_object_as_address('pg_class'::regclass, conrelid, 0) child, pg_identify_object_as_address('pg_class'::regclass, confrelid, 0) parent
                WHERE contype = 'f'),
            'timing',
            CASE WHEN condeferred THEN 'DEFERRABLE INITIALLY DEFERRED' WHEN condeferrable THEN 'DEFERRABLE INITIALLY IMMEDIATE' ELSE 'NOT DEFERRABLE' END)),
        ARRAY[c.xmin], 'pg_class'::regclass, CASE WHEN contype IN ('p', 'u', 'x') THEN conindid END,
        (WITH RECURSIVE tree (id) AS (
            SELECT unnest(ARRAY[conrelid, confrelid]) WHERE contype = 'f'
            UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.id WHERE (SELECT relispartition FROM pg_class WHERE oid = inhrelid))
         SELECT jsonb_agg(ARRAY[catalog::oid::int8, id::int8, 0]) FROM tree, unnest('{pg_class,pg_inherits}'::regclass[]) catalog)
    FROM own JOIN pg_constraint c ON own.class = 'pg_constraint'::regclass AND c.oid = own.id
    WHERE contype <> 't' AND NOT (contype = 'f' AND conparentid <> 0) AND NOT (contype = 'n' AND contypid <> 0)

    UNION ALL
    -- That of a constraint comes with the constraint.
    SELECT 'pg_class'::regclass, r.oid, 0, 'index', ARRAY['pg_class'::regclass::oid, indrelid], NULL, relname, NULL,
        CASE WHEN NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = r.oid AND deptype = 'i') THEN pg_get_indexdef(r.oid) END,
        jsonb_build_object(
            'identity', CASE WHEN indisreplident THEN ARRAY[format('REPLICA IDENTITY USING INDEX %I', relname), 'REPLICA IDENTITY DEFAULT'] END,
            'cluster', CASE WHEN indisclustered THEN ARRAY[format('CLUSTER ON %I', relname), 'SET WITHOUT CLUSTER'] END,
            'options', (SELECT ARRAY['SET (' || string_agg(format('%I = %L', option_name, option_value), ', ') || ')',
                'RESET (' || string_agg(quote_ident(option_name), ', ') || ')'] FROM pg_options_to_table(reloptions) HAVING count(*) > 0 AND relkind = 'i')),
        NULL, NULL, NULL,
        jsonb_build_object('index', jsonb_build_object('unique', indisunique, 'columns',
            CASE WHEN indexprs IS NULL AND indpred IS NULL AND pg_indexam_has_property((SELECT relam FROM pg_class WHERE oid = r.oid), 'can_order')
                THEN ARRAY(SELECT (pg_identify_object_as_address('pg_class'::regclass, indrelid, number)).object_names[3]
                    FROM unnest(indkey[0:indnkeyatts - 1]) number) END)),
        ARRAY[r.xmin, i.xmin], NULL, NULL, NULL
    FROM relation r JOIN pg_index i ON indexrelid = r.oid WHERE indisvalid OR relkind = 'I'

    UNION ALL
    SELECT 'pg_inherits'::regclass, r.oid, 0, 'index_place', ARRAY['pg_class'::regclass::oid, r.oid], NULL, relname, NULL,
        format('ALTER INDEX %s ATTACH PARTITION %s', inhparent::regclass, name), NULL, NULL, NULL, NULL, NULL, ARRAY[h.xmin], NULL, NULL,
        to_jsonb(ARRAY[ARRAY['pg_class'::regclass::oid::int8, inhparent::int8, 0], ARRAY['pg_inherits'::regclass::oid::int8, indrelid::int8, 0]])
    FROM relation r JOIN pg_inherits h ON inhrelid = r.oid JOIN pg_index ON indexrelid = r.oid

    UNION ALL
    -- A table is created on its own, with the source's column order, and then joins its parents.
    SELECT 'pg_inherits'::regclass, r.oid, 0, 'place', ARRAY['pg_class'::regclass::oid, r.oid], NULL, relname, NULL, NULL, NULL, NULL, NULL, NULL,
        jsonb_build_object('place', jsonb_build_object(
            'parents', ARRAY(SELECT inhparent::int8 FROM pg_inherits WHERE inhrelid = r.oid ORDER BY inhseqno),
            'bound', pg_get_expr(relpartbound, 0),
            'inherited_columns', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = r.oid AND NOT (attislocal OR attisdropped OR relispartition)),
            'inherited_checks', ARRAY(SELECT conname FROM pg_constraint WHERE conrelid = r.oid AND NOT (conislocal OR relispartition)))),
        ARRAY[r.xmin], NULL, NULL, NULL
    FROM relation r WHERE relkind IN ('r', 'p')

    UNION ALL
    SELECT own.class, s.oid, 0, 'statistics', ARRAY['pg_class'::regclass::oid, stxrelid], stxnamespace, stxname, NULL, pg_get_statisticsobjdef(s.oid),
        jsonb_build_object('statistics', CASE WHEN stxstattarget >= 0 THEN ARRAY['SET STATISTICS ' || stxstattarget, 'SET STATISTICS -1'] END),
        stxowner, NULL, NULL, NULL, ARRAY[s.xmin], NULL, NULL, NULL
    FROM own JOIN pg_statistic_ext s ON own.class = 'pg_statistic_ext'::regclass AND s.oid = own.id

    UNION ALL
    -- A partition gets its parent's triggers by itself.
    SELECT own.class, t.oid, 0, 'trigger', ARRAY['pg_class'::regclass::oid, tgrelid], NULL, tgname, NULL,
        regexp_replace(pg_get_triggerdef(t.oid), '^CREATE TRIGGER', 'CREATE OR REPLACE TRIGGER'), NULL, NULL, NULL, NULL,
        jsonb_build_object('firing', tgenabled), ARRAY[t.xmin], NULL, NULL, NULL
    FROM own JOIN pg_trigger t ON own.class = 'pg_trigger'::regclass AND t.oid = own.id WHERE NOT tgisinternal AND tgparentid = 0

    UNION ALL
    SELECT own.class, w.oid, 0, 'rule', ARRAY['pg_class'::regclass::oid, ev_class], NULL, rulename, NULL,
        regexp_replace(pg_get_ruledef(w.oid), '^CREATE RULE', 'CREATE OR REPLACE RULE'), NULL, NULL, NULL, NULL,
        jsonb_build_object('firing', ev_enabled), ARRAY[w.xmin], NULL, NULL, NULL
    FROM own JOIN pg_rewrite w ON own.class = 'pg_rewrite'::regclass AND w.oid = own.id WHERE rulename <> '_RETURN'

    UNION ALL
    SELECT own.class, p.oid, 0, 'policy', ARRAY['pg_class'::regclass::oid, polrelid], NULL, polname, NULL,
        format('CREATE POLICY %I ON %s AS %s FOR %s', polname, polrelid::regclass, CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
            CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' ELSE 'ALL' END),
        NULL, NULL, NULL, NULL,
        jsonb_build_object('policy', jsonb_build_object(
            'roles', ARRAY(SELECT CASE role WHEN 0 THEN '"public"' ELSE jsonb_build_object('role', pg_get_userbyid(role)) END FROM unnest(polroles) role),
            'conditions', concat('USING (' || pg_get_expr(polqual, polrelid) || ')', ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')'))),
        ARRAY[p.xmin], NULL, NULL, NULL
    FROM own JOIN pg_policy p ON own.class = 'pg_policy'::regclass AND p.oid = own.id

    UNION ALL
    SELECT own.class, own.id, 0, 'other', NULL, to_regnamespace(o.schema), o.type || ' ' || o.identity, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
    FROM own, pg_identify_object(own.class, own.id, 0) o
    WHERE o.identity IS NOT NULL AND CASE own.class
        WHEN 'pg_class'::regclass THEN o.type = 'foreign table'
        WHEN 'pg_proc'::regclass THEN o.type = 'aggregate'
        WHEN 'pg_type'::regclass THEN (SELECT typtype FROM pg_type WHERE oid = own.id) = 'b'
        ELSE own.class = ANY ('{pg_cast,pg_operator,pg_opclass,pg_conversion,pg_ts_parser,pg_ts_template,pg_event_trigger}'::regclass[]) END
)
SELECT coalesce(jsonb_agg(jsonb_strip_nulls(jsonb_build_object(
    'key', ARRAY[class::int8, id::int8, part], 'kind', kind, 'name', name, 'signature', signature, 'definition', definition,
    'whole', CASE WHEN whole IS NOT NULL THEN ARRAY[whole[1]::int8, whole[2]::int8, 0] END,
    'schema', CASE WHEN namespace IS NOT NULL THEN jsonb_build_object('id', namespace::int8, 'name', (parse_ident(namespace::regnamespace::text))[1]) END,
    'settings', settings, 'detail', detail, 'owner', pg_get_userbyid(owner), 'changed', :changed, 'writers', :writers,
    'comment', (SELECT description FROM pg_description WHERE objoid = id AND classoid = class AND objsubid = part),
    -- How its privileges differ from those of a new object.
    'grants', CASE WHEN acl IS NOT NULL THEN (SELECT jsonb_agg(jsonb_build_object('held', held, 'privilege', privilege_type, 'grantable', is_grantable,
            'grantee', CASE grantee WHEN 0 THEN '"public"' WHEN owner THEN '"owner"' ELSE jsonb_build_object('role', pg_get_userbyid(grantee)) END))
        FROM (VALUES (false, base_acl, acl), (true, acl, base_acl)) AS side (held, these, those), aclexplode(nullif(these, '{}')) entry
        WHERE NOT EXISTS (SELECT FROM aclexplode(nullif(those, '{}')) other
            WHERE (other.grantee, other.privilege_type, other.is_grantable) = (entry.grantee, entry.privilege_type, entry.is_grantable))) END,
    'original', :original,
    'columns_used', CASE WHEN kind NOT IN ('column', 'table') THEN (SELECT jsonb_agg(DISTINCT ARRAY[d.refobjid::int8, d.refobjsubid])
        FROM (VALUES (class, id), (lifted_class, lifted_id)) AS needer (class, id)
        JOIN pg_depend d ON d.classid = needer.class AND d.objid = needer.id AND d.refobjsubid > 0) END,
    'needs', coalesce(ties, '[]') || to_jsonb(ARRAY(
        -- What is needed is the whole: the type of an array, the table of a row type, the extension of a member.
        SELECT DISTINCT (WITH RECURSIVE up (class, id, steps) AS (
                SELECT d.refclassid, d.refobjid, 0
                UNION ALL SELECT w.refclassid, w.refobjid, steps + 1 FROM up JOIN pg_depend w ON w.classid = up.class AND w.objid = up.id
                WHERE steps < 8 AND CASE w.deptype WHEN 'e' THEN up.id IS DISTINCT FROM whole[2] AND NOT :was_added
                    ELSE w.deptype = 'i' AND 'pg_type'::regclass IN (w.classid, w.refclassid) END)
            SELECT jsonb_build_array(up.class::int8, up.id::int8, 0) FROM up ORDER BY steps DESC LIMIT 1)
        FROM (VALUES (class, id, part), (lifted_class, lifted_id, 0)) AS needer (class, id, part)
        JOIN pg_depend d ON d.classid = needer.class AND d.objid = needer.id AND d.objsubid = needer.part
        WHERE (d.refobjid >= 16384 OR d.refobjid = 2200) AND d.deptype IN ('n', 'a', 'i')
            AND NOT (kind IN ('table', 'sequence') AND d.refclassid = 'pg_class'::regclass)))))), '[]')
FROM found
