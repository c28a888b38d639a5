//! Sequence values, which logical decoding does not deliver.

use millrace_model::{Result, TableRef, schema::SequenceValues};
use millrace_postgres_client::{Explain, run, sql::from_json};
use serde::Deserialize;

use crate::SourceSession;

/// Each sequence is read in a block that then fails, which gives its lock back.
const SAMPLE: &str = "
    DO $$ DECLARE found record; state record; samples jsonb[] = '{}'; locked jsonb[] = '{}'; BEGIN
        SET LOCAL lock_timeout = '50ms';
        FOR found IN SELECT c.oid FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid
            WHERE relpersistence <> 't' AND relnamespace::regnamespace::text <> 'millrace'
        LOOP BEGIN
            IF has_sequence_privilege(found.oid, 'SELECT') THEN
                EXECUTE format('SELECT last_value AS last, is_called AS called FROM %s', found.oid::regclass) INTO state;
                samples = samples || jsonb_build_array(found.oid::int8, state);
            END IF;
            RAISE SQLSTATE 'MR000';
        EXCEPTION WHEN SQLSTATE 'MR000' OR insufficient_privilege OR syntax_error THEN NULL;
            WHEN lock_not_available OR undefined_table OR invalid_schema_name OR undefined_column THEN
                locked = locked || ARRAY(SELECT jsonb_build_object('id', c.oid::int8, 'name', jsonb_build_object('schema', nspname, 'name', relname))
                    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = coalesce((SELECT refobjid FROM pg_depend
                        WHERE classid = 'pg_class'::regclass AND objid = found.oid AND refclassid = classid LIMIT 1), found.oid));
        END; END LOOP;
        PERFORM set_config('millrace.sample', jsonb_build_array(jsonb_build_object('samples', samples, 'locked', locked))::text, false);
    END $$";

/// The values of all sequences that this role may read, and those that a lock kept it from, each named after its table if it has one.
pub(crate) async fn sample_sequences(session: &mut SourceSession) -> Result<(SequenceValues, Vec<TableRef>)> {
    #[derive(Default, Deserialize)]
    struct Sample {
        samples: Vec<(u32, millrace_model::schema::SequenceValue)>,
        locked: Vec<TableRef>,
    }
    const DOING: &str = "read the source's sequences";
    run(&mut session.connection, SAMPLE).await.doing(DOING)?;
    let json: String = session.scalar("SELECT current_setting('millrace.sample')", DOING).await?;
    let Sample { samples, locked } = from_json(&json).doing(DOING)?.pop().unwrap_or_default();
    Ok((samples.into_iter().collect(), locked))
}

/// Some of the sequences whose values this role may not read.
pub(crate) async fn unreadable_sequences(session: &mut SourceSession) -> Result<Option<String>> {
    let query = "SELECT string_agg(seqrelid::regclass::text, ', ') FROM (
        SELECT seqrelid FROM pg_sequence WHERE (SELECT relpersistence <> 't' AND relnamespace::regnamespace::text <> 'millrace'
            FROM pg_class WHERE oid = seqrelid) AND NOT has_sequence_privilege(seqrelid, 'SELECT') LIMIT 5) AS found";
    session.scalar(query, "read the source's sequences").await
}
