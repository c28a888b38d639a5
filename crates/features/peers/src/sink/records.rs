//! Reading and writing what a member holds under a key: its row, and its record in `millrace.peer_versions`.

use foldhash::{HashMap, HashMapExt};
use futures_util::future::join;
use millrace_model::{Result, RowWriter, Value, peer::state};
use millrace_postgres_client::{Explain, sql::list};
use millrace_postgres_sink::{WritePlan, Writer};
use tokio_postgres::types::{ToSql, Type};

use super::merger::{DOING, raced};
use crate::merge::{Amounts, Birth, ConflictRules, Held, Keying, Version, unversioned};

/// The driver keeps buffers as large as a connection's largest statement.
pub(crate) const KEYS_AT_ONCE: usize = 4096;

const READ: &str = "
    SELECT v.* FROM pg_catalog.unnest($2) asked, LATERAL (
        SELECT key, version::text, state::text, born::text, base::text, kept::text FROM millrace.peer_versions
        WHERE relation = $1 AND key = asked FOR UPDATE) v";

const WRITE: &str = "
    INSERT INTO millrace.peer_versions
    SELECT $1, pg_catalog.unnest($2), pg_catalog.unnest($3)::int8, pg_catalog.unnest($4)::int8[], pg_catalog.unnest($5)::\"char\",
        pg_catalog.unnest($6)::int8[], pg_catalog.unnest($7)::jsonb, pg_catalog.unnest($8)::jsonb,
        (pg_catalog.date_part('epoch', pg_catalog.statement_timestamp()) * 1000000::float8)::int8
    ON CONFLICT (relation, key)";
const OVERWRITE: &str = "DO UPDATE SET stamp = excluded.stamp, version = excluded.version, state = excluded.state,
    born = excluded.born, base = excluded.base, kept = excluded.kept, noted = excluded.noted";

pub(crate) type Parameters<'a> = Vec<(&'a (dyn ToSql + Sync), Type)>;

pub(crate) fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap_or_default()
}

/// One key while its table is being merged.
#[derive(Default)]
pub(crate) struct Entry {
    pub held: Held,
    /// The row as the table has it.
    pub stored: Option<RowWriter>,
    pub has_record: bool,
    /// This member has just removed the row in a clash.
    pub is_removing: bool,
    /// A concurrent write has replaced the row.
    pub is_overruled: bool,
}

pub(crate) type Entries = HashMap<Vec<u8>, Entry>;

impl Entry {
    /// Makes the row a loser, at every member.
    pub(super) fn remove(&mut self, rules: ConflictRules<'_>) {
        let removal = ConflictRules::removal(&self.held);
        rules.merge(&mut self.held, &removal);
        self.is_removing = true;
    }

    /// The version record's columns, as [`WRITE`] takes them.
    fn columns(&self, key: &[u8]) -> [Option<String>; 7] {
        let Held { version, is_removed, birth, kept, .. } = &self.held;
        let state = match (self.is_removing, is_removed) {
            (true, _) => state::REMOVING,
            (false, true) => state::REMOVED,
            (false, false) => state::WRITTEN,
        };
        let born = (birth.version != Version::default()).then(|| birth.version.to_string());
        let stamp = version.stamp().to_string();
        let version = version.to_string();
        [
            Some(text(key).into()),
            Some(stamp),
            Some(version),
            Some(state.into()),
            born,
            birth.amounts.json(),
            kept.json(),
        ]
    }
}

/// The query that reads and locks the rows. Its parameters are the values of the key's columns, in key order.
fn read_rows(plan: &WritePlan, key: &[usize]) -> String {
    let shown = plan.columns.iter().map(|column| match &*column.sql {
        "" => "NULL::pg_catalog.text".to_owned(),
        name => format!("CASE pg_catalog.num_nulls(t.{name}) WHEN 0 THEN pg_catalog.concat(t.{name}) END"),
    });
    let asked = key.iter().zip(1..).map(|(column, number)| format!("pg_catalog.unnest(${number}) AS c{column}"));
    format!(
        "SELECT t.* FROM (SELECT {}) s, LATERAL (SELECT {} FROM {} t WHERE {} FOR NO KEY UPDATE) t",
        list(asked, ", "),
        list(shown, ", "),
        plan.only,
        plan.identifies("t", &mut |column| plan.cast(column, &format!("s.c{column}")))
    )
}

/// Adds those of `keys` that `entries` lacks, and locks them.
pub(super) async fn read_entries(writer: &Writer, table: u32, keys: Vec<&[u8]>, entries: &mut Entries) -> Result<()> {
    let plan = &writer.plans[&table].plan;
    let keying = Keying(plan.primary_key.as_deref().unwrap_or_default());
    let mut keys: Vec<&str> = keys.into_iter().filter(|key| !entries.contains_key(*key)).map(text).collect();
    keys.sort_unstable();
    keys.dedup();
    let sql = read_rows(plan, keying.0);
    for keys in keys.chunks(KEYS_AT_ONCE) {
        let values: Option<Vec<_>> = keys.iter().map(|key| keying.values(key)).collect();
        let values = values.ok_or_else(|| unversioned(&plan.schema.name))?;
        let columns: Vec<Vec<&str>> =
            (0..keying.0.len()).map(|at| values.iter().map(|key_values| key_values[at]).collect()).collect();
        let of_rows: Parameters<'_> = columns.iter().map(|column| (column as _, Type::TEXT_ARRAY)).collect();
        let of_records: Parameters<'_> = vec![(&plan.id, Type::OID), (&keys, Type::TEXT_ARRAY)];
        let (rows, records) = join(
            writer.connection.client.query_typed(&sql, &of_rows),
            writer.connection.client.query_typed(READ, &of_records),
        )
        .await;
        let mut found = Entries::with_capacity(keys.len());
        found.extend(keys.iter().map(|key| (key.as_bytes().to_vec(), Entry::default())));
        for row in rows.doing(DOING)? {
            let value = |at| row.get::<_, Option<&str>>(at).map_or(Value::Null, |text| Value::Text(text.as_bytes()));
            let row: RowWriter = (0..row.len()).map(value).collect();
            // An equal key in another spelling is another row's, and clashes.
            if let Some(entry) = found.get_mut(&keying.key(row.row().values())) {
                entry.held.row = Some(row.clone());
                entry.stored = Some(row);
            }
        }
        for record in records.doing(DOING)? {
            let bytes = |at| record.get::<_, Option<&str>>(at).map(str::as_bytes);
            let version = |at| bytes(at).and_then(Version::parse).unwrap_or_default();
            let Some(entry) = bytes(0).and_then(|key| found.get_mut(key)) else { continue };
            entry.has_record = true;
            entry.held.version = version(1);
            entry.held.is_removed = bytes(2) != Some(state::WRITTEN.as_bytes());
            entry.held.birth = Birth { version: version(3), amounts: Amounts::parse(bytes(4)) };
            entry.held.kept = Amounts::parse(bytes(5));
        }
        entries.extend(found);
    }
    Ok(())
}

pub(super) async fn write_records(writer: &Writer, table: u32, entries: &Entries) -> Result<()> {
    let relation = writer.plans[&table].plan.id;
    // A key without a record could not be locked.
    for (has_record, if_there) in [(true, OVERWRITE), (false, "DO NOTHING")] {
        let matching = entries.iter().filter(|(_, entry)| entry.has_record == has_record);
        let records: Vec<_> = matching.map(|(key, entry)| entry.columns(key)).collect();
        for records in records.chunks(KEYS_AT_ONCE) {
            let columns: Vec<Vec<_>> =
                (0..7).map(|at| records.iter().map(|record| record[at].as_deref()).collect()).collect();
            let mut parameters: Parameters<'_> = vec![(&relation, Type::OID)];
            parameters.extend(columns.iter().map(|column| (column as _, Type::TEXT_ARRAY)));
            let count = writer
                .connection
                .client
                .execute_typed(&format!("{WRITE} {if_there}"), &parameters)
                .await
                .doing(DOING)?;
            if count != records.len() as u64 {
                return Err(raced());
            }
        }
    }
    Ok(())
}
