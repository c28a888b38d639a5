//! The SQL by which a source and a destination hash their rows alike.

use millrace_model::{
    compare::{HashedAs, Hashing, Ranges},
    quote_identifier,
    request::Keys,
};
use millrace_postgres_client::sql::{column_list, list, literal};

/// Lets a query end soon after Millrace has stopped waiting for it. Not every system can do that.
pub const WATCH_CLIENT: &str =
    "DO $$ BEGIN SET client_connection_check_interval = 500; EXCEPTION WHEN invalid_parameter_value THEN NULL; END $$";

fn row_hash(columns: &[String], hashing: &Hashing) -> String {
    let hashes = columns.iter().zip(&hashing.columns).zip(1..).map(|((name, hashed_as), seed): (_, u32)| {
        let name = quote_identifier(name);
        let hash = match hashed_as {
            // As a value, a bigint would be folded to 32 bits; as the seed, it is not.
            HashedAs::Integer => format!("pg_catalog.hashint4extended({seed}, {name})"),
            HashedAs::Padded => format!("pg_catalog.hashbpcharextended({name} COLLATE pg_catalog.\"C\", {seed})"),
            HashedAs::Text => {
                format!("pg_catalog.hashtextextended({name}::pg_catalog.text COLLATE pg_catalog.\"C\", {seed})")
            }
        };
        format!("coalesce({hash}, {seed}) OPERATOR(pg_catalog.#) ")
    });
    // Without the last step, two rows that swap a value would keep their sum of bits.
    format!("pg_catalog.hashint4extended(0, {}0)", list(hashes, ""))
}

/// Gives each range that has rows, and its sum.
pub fn sums_sql(only: &str, columns: &[String], hashing: &Hashing) -> String {
    format!(
        "SET LOCAL work_mem = '32MB'; SET LOCAL enable_sort = off;
         SELECT hash & {}, sum(hash) FROM (SELECT {} FROM {only} OFFSET 0) AS hashed (hash) GROUP BY 1; SET LOCAL enable_sort = on",
        hashing.ranges - 1,
        row_hash(columns, hashing)
    )
}

pub fn read_sums<'a>(rows: impl Iterator<Item = [&'a str; 2]>, hashing: &Hashing) -> Option<Vec<u64>> {
    let mut sums = vec![0; hashing.ranges as usize];
    for [range, sum] in rows {
        *sums.get_mut(range.parse::<usize>().ok()?)? = sum.parse::<i128>().ok()? as u64;
    }
    Some(sums)
}

pub fn in_ranges(columns: &[String], hashing: &Hashing, Ranges(bits): &Ranges) -> String {
    format!(
        "pg_catalog.get_bit({}::pg_catalog.bytea, {} OPERATOR(pg_catalog.&) {}) OPERATOR(pg_catalog.=) 1",
        literal(&format!("\\x{bits}")),
        row_hash(columns, hashing),
        hashing.ranges - 1
    )
}

pub fn has_keys(Keys { columns, rows }: &Keys) -> String {
    let value = |(text, (_, kind)): (&String, &(String, String))| match kind.as_str() {
        "" => literal(text),
        kind => format!("{}::pg_catalog.{}", literal(text), quote_identifier(kind)),
    };
    let rows = list(rows.iter().map(|row| format!("({})", list(row.iter().zip(columns).map(value), ", "))), ", ");
    let values = if columns.iter().any(|(_, kind)| kind.is_empty()) { "" } else { "VALUES " };
    format!("{} IN ({values}{rows})", column_list(columns.iter().map(|(name, _)| name)))
}
