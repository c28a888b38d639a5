//! A cheap look at the whole catalog, which shows what has changed since an earlier one.

use std::collections::BTreeMap;

use millrace_model::{Result, schema::Key};
use serde::Deserialize;

use crate::{
    DbError, Explain,
    connect::{Connection, rows},
    extension::is_scripted,
    source::Source,
    sql::literal,
};

/// Differs after each refresh of the materialized view `c`. One made `CONCURRENTLY` leaves no trace in the catalog, so
/// without event triggers the statistics have to tell.
pub(super) const VIEW_VERSION: &str = "
    concat(relfilenode, CASE WHEN NOT EXISTS (SELECT FROM pg_event_trigger WHERE starts_with(evtname, '_millrace_') AND evtenabled = 'A')
        THEN ' ' || pg_stat_get_tuples_inserted(c.oid) + pg_stat_get_tuples_deleted(c.oid) END)";

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct Stamp {
    /// The relation that the object is, or is a part of. 0 if there is none.
    pub relation: u32,
    /// The last transaction that wrote it.
    pub writer: u32,
    /// Differs after any change to it.
    pub version: i64,
}

pub type Stamps = BTreeMap<Key, Stamp>;

#[derive(Default, Deserialize)]
struct Found {
    fingerprint: String,
    stamps: Option<Vec<(Key, Stamp)>>,
}

async fn look(connection: &mut Connection, wants_stamps: &str) -> Result<Found, DbError> {
    let query = include_str!("fingerprint.sql")
        .replace(":version", VIEW_VERSION)
        .replace(":is_scripted", &is_scripted("d.classid", "d.objid"))
        .replace(":wants_stamps", wants_stamps);
    Ok(rows(connection, &query).await?.pop().unwrap_or_default())
}

pub(super) async fn fingerprint(connection: &mut Connection) -> Result<String, DbError> {
    Ok(look(connection, "false").await?.fingerprint)
}

impl Source {
    /// Differs after any schema change.
    pub async fn schema_fingerprint(&mut self) -> Result<String> {
        fingerprint(&mut self.connection).await.doing("look for schema changes")
    }

    /// How many catalog rows the statistics have seen written. It costs next to nothing, and may be some seconds behind.
    pub async fn catalog_writes(&mut self) -> Result<i64> {
        let query = "SELECT sum(pg_stat_get_tuples_inserted(oid) + pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid))::int8
            FROM pg_class WHERE oid < 16384 AND relkind = 'r' AND NOT relisshared AND relname !~ '^pg_(statistic|largeobject)'";
        self.scalar(query, "look for schema changes").await
    }

    /// The fingerprint with what it is made of, unless it is the `known` one.
    pub async fn schema_stamps(&mut self, known: &str) -> Result<Option<(String, Stamps)>> {
        let differs = format!("fingerprint <> {}", literal(known));
        let found = look(&mut self.connection, &differs).await.doing("look for schema changes")?;
        Ok(found.stamps.map(|stamps| (found.fingerprint, stamps.into_iter().collect())))
    }
}
