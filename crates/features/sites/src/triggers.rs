//! The SQL by which a site's database records its applications' changes, and hands out its keys. No I/O.

use std::collections::BTreeMap;

use millrace_mailbox::KeyRange;
use millrace_model::{quote_identifier, quote_literal};
use millrace_sql_sink::flat_name;
use millrace_types::oid;

use crate::{
    change::Image,
    table::{SiteColumn, SiteTable},
};

const SQLITE_RECORDS: &str = "
    CREATE TABLE IF NOT EXISTS millrace_site (stream TEXT, kind TEXT, name TEXT, body TEXT NOT NULL, PRIMARY KEY (stream, kind, name));
    CREATE TABLE IF NOT EXISTS millrace_site_changes (number INTEGER PRIMARY KEY, stream TEXT NOT NULL, table_id INTEGER NOT NULL,
        old_row TEXT, new_row TEXT, unit TEXT NOT NULL DEFAULT '', is_derived INTEGER NOT NULL DEFAULT 0);
    CREATE TABLE IF NOT EXISTS millrace_keys (table_name TEXT PRIMARY KEY, first INTEGER NOT NULL, last INTEGER NOT NULL, next INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS millrace_site_flags (is_applying INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS millrace_site_writes (table_id INTEGER NOT NULL, displaced TEXT, since INTEGER, lacks_key INTEGER);
    INSERT INTO millrace_site_flags SELECT 0 WHERE NOT EXISTS (SELECT 1 FROM millrace_site_flags)";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Engine {
    Sqlite,
    Postgres,
}

/// The row `of` as JSON, with `key` in place of its single key if that is given.
fn sqlite_image(columns: &[&SiteColumn], of: &str, key: Option<&str>) -> String {
    let pair = |column: &&SiteColumn| {
        let value =
            key.filter(|_| column.is_key).map_or(format!("{of}.{}", quote_identifier(&column.name)), Into::into);
        let text = match column.base_type {
            16 => format!("CASE {value} WHEN 1 THEN 't' WHEN 0 THEN 'f' ELSE CAST({value} AS TEXT) END"),
            17 => format!(r"CASE WHEN {value} IS NOT NULL THEN '\x' || lower(hex({value})) END"),
            // A cast would round a real.
            _ => format!("CASE typeof({value}) WHEN 'real' THEN quote({value}) ELSE CAST({value} AS TEXT) END"),
        };
        format!("({}, {text})", quote_literal(&column.name))
    };
    format!(
        "(SELECT json_group_object(column1, column2) FROM (VALUES {}))",
        columns.iter().map(pair).collect::<Vec<_>>().join(", ")
    )
}

/// Records an insert. SQLite gives a row without a key the greatest one plus 1, which may be another site's. It is
/// moved into the range.
fn sqlite_insert(
    site_table: &SiteTable,
    columns: &[&SiteColumn],
    write: &str,
    record: impl Fn(&str) -> String,
) -> String {
    let Some(key) = site_table.single_key().filter(|key| KeyRange::of(0, 0, key.base_type).is_some()) else {
        return record(&sqlite_image(columns, "NEW", None));
    };
    let name = flat_name(&site_table.schema.name);
    let key = quote_identifier(&key.name);
    let lacking =
        format!("millrace_keys WHERE table_name = {} AND (SELECT lacks_key FROM {write})", quote_literal(&name));
    let given = format!("coalesce((SELECT next FROM {lacking}), NEW.{key})");
    format!(
        "SELECT RAISE(ABORT, 'this site has used up its keys for the table') FROM {lacking} AND next > last;
         {}; UPDATE millrace_site_flags SET is_applying = 1;
         UPDATE {} SET {key} = {given} WHERE {key} = NEW.{key} AND {key} <> {given};
         UPDATE millrace_site_flags SET is_applying = 0;
         UPDATE millrace_keys SET next = {given} + 1 WHERE table_name = {} AND {given} BETWEEN next AND last",
        record(&sqlite_image(columns, "NEW", Some(&given))),
        quote_identifier(&name),
        quote_literal(&name)
    )
}

/// `OR REPLACE` tells of the row that it removes only with `recursive_triggers`, and then as a delete, which would
/// cascade at the source. So each write first notes the row whose key it takes.
fn sqlite_triggers(stream: &str, site_table: &SiteTable, columns: &[&SiteColumn]) -> String {
    let id = site_table.table.id;
    let table = quote_identifier(&flat_name(&site_table.schema.name));
    let image = |of| sqlite_image(columns, of, None);
    let write = format!("millrace_site_writes WHERE table_id = {id}");
    let recording =
        format!("INSERT INTO millrace_site_changes (stream, table_id, old_row, new_row) SELECT '{stream}', {id}");
    let has_new_key = |row: &str| {
        let same = site_table.key().map(|column| format!("{row}.{0} IS NEW.{0}", quote_identifier(&column.name)));
        same.collect::<Vec<_>>().join(" AND ")
    };
    // Before an insert, -1 also stands for a key that is yet to be chosen.
    let is_unkeyed =
        site_table.single_key().map_or("0".into(), |key| format!("NEW.{} IS -1", quote_identifier(&key.name)));
    let note = |may_displace: &str| {
        format!(
            "DELETE FROM {write}; INSERT INTO millrace_site_writes SELECT {id}, (SELECT {} FROM {table} own WHERE {may_displace} AND {}),
                 (SELECT coalesce(max(number), 0) FROM millrace_site_changes), {is_unkeyed}",
            image("own"),
            has_new_key("own")
        )
    };
    let displaced = format!("(SELECT displaced FROM {write})");
    let forget_delete = format!(
        "DELETE FROM millrace_site_changes WHERE number > (SELECT since FROM {write}) AND table_id = {id} AND new_row IS NULL AND old_row = {displaced}"
    );
    let insert = format!(
        "UPDATE millrace_site_writes SET lacks_key = NOT ({is_unkeyed}), displaced = iif({is_unkeyed}, displaced, NULL)
         WHERE table_id = {id} AND lacks_key; {forget_delete}; {}",
        sqlite_insert(site_table, columns, &write, |new| format!("{recording}, {displaced}, {new}"))
    );
    let update = format!(
        "{forget_delete}; {recording}, displaced, NULL FROM {write} AND displaced IS NOT NULL AND NOT ({}); {recording}, {}, {}",
        has_new_key("OLD"),
        image("OLD"),
        image("NEW")
    );
    let all = [
        ("BEFORE INSERT", note("1")),
        ("AFTER INSERT", insert),
        ("BEFORE UPDATE", note(&format!("NOT ({})", has_new_key("OLD")))),
        ("AFTER UPDATE", update),
        ("AFTER DELETE", format!("{recording}, {}, NULL", image("OLD"))),
    ];
    let trigger = |(at, (when, body)): (usize, (&str, String))| {
        format!(
            "CREATE TRIGGER millrace_{stream}_{id}_{at} {when} ON {table} WHEN NOT (SELECT is_applying FROM millrace_site_flags) BEGIN {body}; END;"
        )
    };
    all.into_iter().enumerate().map(trigger).collect()
}

/// A partitioned table has no rows of its own.
fn postgres_triggers(stream: &str, site_table: &SiteTable, is_partitioned: bool) -> String {
    let id = site_table.table.id;
    let table = site_table.schema.name.sql();
    let events = "INSERT OR UPDATE OR DELETE";
    let rows = ["NOT", ""].into_iter().zip(0..).map(|(not, is_derived)| {
        format!(
            "{is_derived} AFTER {events} ON {table} FOR EACH ROW WHEN ({not} (pg_trigger_depth() > 0 AND millrace.is_cascading()))
             EXECUTE FUNCTION millrace.record_site_change('{stream}', '{id}', '{is_derived}')"
        )
    });
    let stay = format!("stay BEFORE UPDATE ON {table} FOR EACH ROW EXECUTE FUNCTION millrace.keep_in_partition()");
    let rows = rows.chain((!site_table.table.ancestors.is_empty()).then_some(stay)).filter(|_| !is_partitioned);
    let wait = format!("wait BEFORE {events} OR TRUNCATE ON {table} EXECUTE FUNCTION millrace.await_site_sync()");
    rows.chain([wait]).map(|rest| format!("CREATE TRIGGER _millrace_{stream}_{rest};")).collect()
}

impl Engine {
    pub(crate) fn table(self, name: &str) -> String {
        format!("millrace{}{name}", if self == Self::Sqlite { '_' } else { '.' })
    }

    pub(crate) fn records(self) -> String {
        if self == Self::Sqlite {
            return SQLITE_RECORDS.into();
        }
        format!("{}; {}", include_str!("postgres.sql"), millrace_postgres_client::sql::SET_PRIVILEGES)
    }

    pub(crate) fn applying(self, is_on: bool) -> &'static str {
        match (self, is_on) {
            (Self::Sqlite, true) => "UPDATE millrace_site_flags SET is_applying = 1",
            (Self::Sqlite, false) => "UPDATE millrace_site_flags SET is_applying = 0",
            (Self::Postgres, true) => "SELECT millrace.begin_site_sync()",
            (Self::Postgres, false) => "SELECT",
        }
    }

    /// A query whose rows are the statements that drop the stream's triggers.
    pub(crate) fn find_triggers(self, stream: &str) -> String {
        match self {
            Self::Sqlite => format!(
                "SELECT 'DROP TRIGGER ' || name FROM sqlite_schema WHERE type = 'trigger' AND name GLOB 'millrace_{stream}_*'"
            ),
            Self::Postgres => format!(
                "SELECT format('DROP TRIGGER %I ON %s', tgname, tgrelid::regclass) FROM pg_trigger WHERE starts_with(tgname, '_millrace_{stream}_')"
            ),
        }
    }

    /// A query whose rows are the names of the table's columns, if the table exists.
    pub(crate) fn find_columns(self, site_table: &SiteTable) -> String {
        let name = &site_table.schema.name;
        match self {
            Self::Sqlite => format!(
                "SELECT c.name FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.type = 'table' AND t.name = {} COLLATE NOCASE",
                quote_literal(&flat_name(name))
            ),
            Self::Postgres => {
                format!("SELECT attname FROM pg_attribute WHERE attrelid = to_regclass({})", quote_literal(&name.sql()))
            }
        }
    }

    pub(crate) fn triggers(
        self,
        stream: &str,
        site_table: &SiteTable,
        present: &[String],
        is_partitioned: bool,
    ) -> String {
        let columns: Vec<_> = site_table.columns.iter().filter(|column| present.contains(&column.name)).collect();
        match self {
            Self::Sqlite => sqlite_triggers(stream, site_table, &columns),
            Self::Postgres => postgres_triggers(stream, site_table, is_partitioned),
        }
    }

    pub(crate) fn set_range(
        self,
        site_table: &SiteTable,
        KeyRange { first, last, next, .. }: &KeyRange,
    ) -> Option<String> {
        let name = &site_table.schema.name;
        let key = &site_table.single_key()?.name;
        Some(match self {
            Self::Sqlite => format!(
                "INSERT INTO millrace_keys SELECT {}, {first}, {last}, max({next}, coalesce(max({key}) + 1, 0)) FROM {} WHERE {key} BETWEEN {first} AND {last}
                 ON CONFLICT (table_name) DO UPDATE SET first = {first}, last = {last}, next = max(excluded.next, iif(first = {first}, next, 0))",
                quote_literal(&flat_name(name)),
                quote_identifier(&flat_name(name)),
                key = quote_identifier(key)
            ),
            Self::Postgres => format!(
                "SELECT millrace.set_key_range({}, {}, {first}, {last}, {next}, {})",
                quote_literal(&name.sql()),
                quote_literal(key),
                site_table.table.binding.as_ref().is_some_and(|binding| binding.changes_schema())
            ),
        })
    }

    /// A row that a trigger has recorded, as the source would write it.
    pub(crate) fn image(self, site_table: &SiteTable, mut recorded: BTreeMap<String, Option<String>>) -> Image {
        let spelled = |text: String, base_type: u32| match (self, base_type) {
            (Self::Sqlite, oid::FLOAT4 | oid::FLOAT8) => match text.parse::<f64>() {
                Ok(number) if number.is_infinite() => if number > 0.0 { "Infinity" } else { "-Infinity" }.into(),
                Ok(number) if (1e-4..1e15).contains(&number.abs()) || number == 0.0 => number.to_string(),
                _ => text,
            },
            (Self::Sqlite, oid::TIMESTAMPTZ) => {
                text.strip_suffix("+00:00").map_or(text.clone(), |time| format!("{time}+00"))
            }
            _ => text,
        };
        let value = |column: &SiteColumn| {
            Some((column.number, recorded.remove(&column.name)?.map(|text| spelled(text, column.base_type))))
        };
        site_table.columns.iter().filter_map(value).collect()
    }
}
