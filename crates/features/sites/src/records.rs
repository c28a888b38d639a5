//! What a site keeps of one stream, and how its applications' changes become part of that.

use std::collections::{BTreeMap, BTreeSet};

use millrace_mailbox::{Header, KeyRange, LARGEST_MESSAGE, SiteTerms, Track, chained};
use millrace_model::{Id, Result, TableName, printable, report::Phase};
use serde::{Deserialize, Serialize};

use crate::{
    change::{Image, SiteChange},
    connection::{SiteConnection, unreadable},
    pending::Pending,
    table::{SiteColumn, SiteTable},
};

const FORMAT: u32 = 1;
const LARGEST_TRANSACTION: usize = LARGEST_MESSAGE / 2;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct State {
    format: u32,
    pub terms: SiteTerms,
    /// When the head office wrote `terms`.
    pub terms_at: i64,
    pub generation: u64,
    pub copy: Option<Id>,
    pub track: Track,
    /// The checksum that the next part must follow.
    pub digest: u32,
    /// The digest of the site's own last change.
    own_digest: u32,
    pub settled: u64,
    /// A copy of the checkpoint's sequence, for readers that do not open the checkpoint.
    pub sequence: u64,
    pub is_live: bool,
    /// Tables whose rows are of no use until a load, and those that the database does not have.
    pub wanted: BTreeSet<u32>,
    pub aside: BTreeSet<u32>,
    /// The last request for a load.
    pub wants: (u64, Vec<u32>),
    /// The tables that the site has filled before a reset.
    pub earlier: BTreeSet<TableName>,
    pub ranges: Vec<KeyRange>,
    /// The database is older than what the head office knows of it.
    pub has_gone_back: bool,
    pub trouble: Option<String>,
    pub posted_at: i64,
    pub reminders: u32,
}

/// A transaction that the source has not taken.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rejected {
    pub number: u64,
    pub reason: String,
    /// Each change, in words.
    pub said: Vec<String>,
    pub(crate) changes: Vec<SiteChange>,
}

pub(crate) struct Records {
    pub state: State,
    pub pending: Pending,
    pub site_tables: BTreeMap<u32, SiteTable>,
}

fn said(site_table: Option<&SiteTable>, change: &SiteChange) -> String {
    let Some(site_table) = site_table else { return format!("{} in a table that is gone", change.op().name()) };
    let values = |image: &Image, is_shown: &dyn Fn(&SiteColumn) -> bool| {
        let shown = site_table.columns.iter().filter(|column| is_shown(column)).filter_map(|column| {
            let value = image
                .get(&column.number)?
                .as_ref()
                .map_or("null".into(), |text| format!("{:?}", text.chars().take(200).collect::<String>()));
            Some(format!("{}={value}", column.name))
        });
        shown.collect::<Vec<_>>().join(", ")
    };
    let old = change.old.as_ref();
    let new = change.new.as_ref();
    let key = old.map(|old| format!(" with key ({})", values(old, &|column| column.is_key)));
    let set = new.map(|new| {
        format!(": {}", values(new, &|column| old.is_none_or(|old| old.get(&column.number) != new.get(&column.number))))
    });
    printable(&format!(
        "{} in {}{}{}",
        change.op().name(),
        site_table.schema.name,
        key.unwrap_or_default(),
        set.unwrap_or_default()
    ))
}

impl State {
    pub(crate) async fn read(connection: &mut SiteConnection) -> Result<Self> {
        let state: Self = connection.read("state").await?.pop().unwrap_or_default();
        (state.format <= FORMAT).then_some(state).ok_or_else(unreadable)
    }
}

impl Records {
    pub(crate) async fn read(connection: &mut SiteConnection) -> Result<Self> {
        let state = State::read(connection).await?;
        let pending = Pending::new(connection.read("change").await?, connection.read("row").await?);
        let mut records = Self { state: State { format: FORMAT, ..state }, pending, site_tables: BTreeMap::new() };
        records.state.copy.get_or_insert_with(Id::random);
        records.site_table(connection);
        Ok(records)
    }

    /// Rebuilds the table schemas from the checkpoint.
    pub(crate) fn site_table(&mut self, connection: &SiteConnection) {
        self.site_tables = connection
            .checkpoint
            .tables
            .iter()
            .filter_map(|entry| Some((entry.table.id, SiteTable::of(&entry.table)?)))
            .collect();
    }

    pub(crate) async fn save(&mut self, connection: &mut SiteConnection) -> Result<()> {
        let Pending { changes, held, unsaved_changes, unsaved_rows, .. } = &mut self.pending;
        connection
            .write(
                "change",
                std::mem::take(unsaved_changes).iter().map(|number| (number.to_string(), changes.get(number))),
            )
            .await?;
        let rows = std::mem::take(unsaved_rows);
        connection.write("row", rows.iter().map(|key| (serde_json::json!(key).to_string(), held.get(key)))).await?;
        self.state.sequence = connection.checkpoint.sequence();
        self.state.is_live = connection.checkpoint.phase() == Phase::Live;
        connection.write("state", [(String::new(), Some(&self.state))]).await
    }

    pub(crate) async fn reject(
        &mut self,
        connection: &mut SiteConnection,
        changes: Vec<SiteChange>,
        reason: &str,
    ) -> Result<Option<String>> {
        let changes: Vec<_> = changes.into_iter().filter(|change| !change.is_derived).collect();
        let Some(number) = changes.first().map(|first| first.number) else { return Ok(None) };
        let said: Vec<_> =
            changes.iter().take(20).map(|change| said(self.site_tables.get(&change.table), change)).collect();
        let what = match changes.len() {
            1 => said[0].clone(),
            count => format!("one of a transaction's {count} changes, which `millrace remote status` lists"),
        };
        let note = format!("change {number} is rejected and taken back: {} ({what})", printable(reason));
        let rejected = Rejected { number, reason: printable(reason), said, changes };
        connection.write("rejected", [(number.to_string(), Some(rejected))]).await.map(|()| Some(note))
    }

    /// Whether the changes that the head office confirms are this database's, and not those of its state before a restore.
    pub(crate) fn has_sent(&self, Header { confirms, confirms_digest, .. }: &Header) -> bool {
        let digest = self.pending.changes.get(&confirms.0).map(|change| change.digest);
        confirms.0 <= self.state.track.sent
            && digest.zip(*confirms_digest).is_none_or(|(sent, confirmed)| sent == confirmed)
    }

    /// Gives one transaction's changes the next numbers.
    pub(crate) fn number(&mut self, unit: &mut [SiteChange]) {
        let last = self.state.track.sent + unit.len() as u64;
        for change in unit {
            self.state.track.sent += 1;
            change.number = self.state.track.sent;
            change.goes_on = self.state.track.sent < last;
            let content = serde_json::json!([change.table, change.old, change.new]).to_string();
            change.follows = self.state.own_digest;
            change.digest = chained(self.state.own_digest, content.as_bytes());
            self.state.own_digest = change.digest;
        }
    }

    /// Takes over what the triggers have recorded. No application is writing, so all of that is committed.
    pub(crate) async fn seal(&mut self, connection: &mut SiteConnection, notes: &mut Vec<String>) -> Result<()> {
        let rows = format!("{} WHERE stream = '{}'", connection.engine.table("site_changes"), connection.stream);
        let found = connection
            .sink
            .query(&format!("SELECT table_id, old_row, new_row, unit, is_derived FROM {rows} ORDER BY number"))
            .await?;
        if found.is_empty() {
            return Ok(());
        }
        connection.sink.query(&format!("DELETE FROM {rows}")).await?;
        // A transaction that has seen another's write ends later. SQLite does not tell its transactions apart.
        let ends: BTreeMap<&String, usize> = found.iter().map(|row| &row[3]).zip(0..).collect();
        let mut units: BTreeMap<usize, (Vec<SiteChange>, usize)> = BTreeMap::new();
        for (at, row) in found.iter().enumerate() {
            let Some(site_table) = row[0].parse().ok().and_then(|id| self.site_tables.get(&id)) else { continue };
            let image = |json: &String| {
                (!json.is_empty())
                    .then(|| serde_json::from_str(json).map(|recorded| connection.engine.image(site_table, recorded)))
            };
            let [old, new] = [&row[1], &row[2]].map(|json| image(json).transpose().map_err(|_| unreadable()));
            let change = SiteChange {
                table: site_table.table.id,
                old: old?,
                new: new?,
                is_derived: row[4] == "1",
                ..SiteChange::default()
            };
            if change.old != change.new {
                let (unit, bytes) = units.entry(if row[3].is_empty() { at } else { ends[&row[3]] }).or_default();
                unit.push(change);
                *bytes += row[1].len() + row[2].len() + 100;
            }
        }
        for (mut unit, bytes) in units.into_values() {
            self.number(&mut unit);
            for change in &unit {
                self.pending.hold(&self.site_tables[&change.table], change);
            }
            if bytes > LARGEST_TRANSACTION {
                let empty = unit
                    .iter()
                    .map(|change| SiteChange { old: None, new: None, goes_on: false, is_derived: true, ..*change })
                    .collect();
                let reason = format!("a transaction has at most {} MiB", LARGEST_TRANSACTION >> 20);
                notes.extend(self.reject(connection, std::mem::replace(&mut unit, empty), &reason).await?);
            }
            for change in unit {
                self.pending.add(change);
            }
        }
        Ok(())
    }
}
