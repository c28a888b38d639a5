//! Applies a site's changes at the source as an application would, with triggers and foreign keys.
//!
//! Invariant: the changes commit together with the site's row in `millrace.uploads`, which is locked first, and with
//! the signals that tell the site's stream of them. Each of the site's transactions is taken or rejected as a whole.

mod counts;
mod sql;

use std::collections::{BTreeMap, BTreeSet};

pub use counts::KeepUploadCounts;
use millrace_mailbox::KeyRange;
use millrace_model::{
    Change, Conflict, ConflictKind, ConflictRecord, Fault, FaultCode, Id, Op, Resolution, Result, Signal, TableRef,
    Uploading, Value, printable,
    settings::OnConflict,
    site::{Rejection, Uploaded, Verdict},
};
use millrace_postgres_catalog::database::MONEY_DIGITS;
use millrace_postgres_client::{
    DbError, Explain, Server, Session, TextRow, UNDEFINED_COLUMN,
    sql::{create_schema, literal, oids, signal_sql},
};
use sql::Catalogued;
pub(crate) use sql::Writable;

use crate::change::{Image, SiteChange};

const DOING: &str = "make a site's changes at the source";
const OUTSIDE: &str = "the row is outside the site's slice";
const SETTINGS: &str =
    "SET search_path TO DEFAULT; SET lock_timeout = '5s'; SET idle_in_transaction_session_timeout = '30s';
    SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off'";
const CREATE_TABLE: &str = "DO $$ BEGIN IF pg_catalog.to_regclass('millrace.uploads') IS NULL THEN
    CREATE TABLE millrace.uploads (copy text PRIMARY KEY, received bigint NOT NULL); END IF; END $$";

/// One message's changes.
pub(crate) struct Upload<'a> {
    pub copy: &'a Id,
    pub generation: u64,
    pub changes: &'a [SiteChange],
    pub on_conflict: OnConflict,
}

/// How much an attempt isolates the site's transactions. Each failed attempt raises the level.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Care {
    None,
    Savepoints,
    /// Deferred constraints are checked after each of the site's transactions.
    Constraints,
}

enum UploadError {
    Fault(Fault),
    Rejected(ConflictKind, String),
}

impl From<DbError> for UploadError {
    fn from(error: DbError) -> Self {
        let is_ours = error.is_missing_table() || error.is(UNDEFINED_COLUMN);
        // A switchover's guard, like a standby, refuses only for a time.
        if is_ours || error.is_transient() {
            return UploadError::Fault(
                error.fault(DOING, "They follow once the stream has the table as the source has it."),
            );
        }
        UploadError::Rejected(ConflictKind::Refused, error.message)
    }
}

/// The result of one attempt.
#[derive(Default)]
struct Made {
    /// The rows that the attempt has written, by table and key.
    written: BTreeSet<(u32, Image)>,
    /// Rows that were outside the slice when written, each with its change's number. A later change may bring them in.
    strays: Vec<(u64, u32, Image)>,
    /// The resolved conflicts, by change number.
    settled: BTreeMap<u64, (ConflictKind, String)>,
}

pub(crate) struct Uploader {
    server: Server,
    session: Session,
    /// Sees the source as it was before the upload.
    observer: Option<Session>,
    objects: String,
    stream: Id,
    tables: BTreeMap<u32, Writable>,
    /// The names of all tables, including those that the site may not change.
    names: BTreeMap<u32, String>,
}

fn is_true(row: &TextRow, at: usize) -> bool {
    row[at].as_deref() == Some("t")
}

impl Uploader {
    pub(crate) async fn connect(
        server: Server,
        objects: String,
        stream: Id,
        mut tables: BTreeMap<u32, Writable>,
        all: &[TableRef],
    ) -> Result<Self> {
        let mut session = server.session("millrace_upload").await?;
        session.hides_details = true;
        let sql = format!(
            "SELECT attrelid::int8, attnum, format_type(atttypid, atttypmod), attnotnull AND (atthasdef OR attidentity <> ''),
                 attidentity = 'a', has_any_column_privilege(attrelid, 'UPDATE'),
                 CASE WHEN 'money'::regtype IN (SELECT unnest(ARRAY[oid, typelem, typbasetype]) FROM pg_type WHERE oid = atttypid) THEN nullif(({MONEY_DIGITS}), 2) END
             FROM pg_attribute WHERE attrelid = ANY ({}) AND attnum > 0 AND NOT attisdropped",
            oids(tables.keys().copied())
        );
        for row in session.query(&sql).await.doing(DOING)? {
            let number = |at: usize| row[at].as_deref().and_then(|text| text.parse::<u32>().ok()).unwrap_or_default();
            let kind = row[2].clone().unwrap_or_default();
            let money_digits = row[6].as_deref().and_then(|text| text.parse().ok());
            let column =
                Catalogued { kind, money_digits, has_default: is_true(&row, 3), is_always_numbered: is_true(&row, 4) };
            tables.entry(number(0)).and_modify(|table| {
                table.catalog.insert(number(1) as i32, column);
                table.is_forbidden = !is_true(&row, 5);
            });
        }
        session.query(SETTINGS).await.doing(DOING)?;
        let names = all.iter().map(|table| (table.id, table.name.to_string())).collect();
        Ok(Self { server, session, observer: None, objects, stream, tables, names })
    }

    pub(crate) async fn close(self) {
        for session in [self.session].into_iter().chain(self.observer) {
            session.close().await;
        }
    }

    pub(crate) async fn key_ranges(&mut self, site: i64) -> Result<Vec<KeyRange>> {
        let mut ranges = Vec::new();
        for (id, table) in &self.tables {
            let Some(range) = table.site_table.single_key().and_then(|key| KeyRange::of(*id, site, key.base_type))
            else {
                continue;
            };
            let Some(sql) = table.greatest_key(range.first, range.last) else { continue };
            let rows = match self.session.query(&sql).await {
                // The schema change that follows brings the ranges again.
                Err(error) if error.is_missing_table() || error.is(UNDEFINED_COLUMN) => continue,
                rows => rows.doing("look for a site's keys at the source")?,
            };
            let greatest = rows.concat().into_iter().flatten().find_map(|text| text.parse::<i64>().ok());
            ranges.push(KeyRange { next: greatest.map_or(range.first, |key| key + 1), ..range });
        }
        Ok(ranges)
    }

    fn signal(&self, uploaded: Uploaded) -> String {
        signal_sql(&self.objects, &Signal::Upload(self.stream.clone(), uploaded.into()))
    }

    /// Opens the transaction, and returns how many of this copy's changes the source has had.
    /// The result is no less than `at_least`, though the source's count may have been dropped with a subscription.
    async fn begin(&mut self, copy: &Id, at_least: u64) -> Result<u64> {
        let sql = format!(
            "BEGIN; INSERT INTO millrace.uploads AS own VALUES ({}, {at_least})
             ON CONFLICT (copy) DO UPDATE SET received = greatest(own.received, {at_least}) RETURNING received",
            literal(copy.as_str())
        );
        let mut rows = self.session.query(&sql).await;
        if rows.as_ref().is_err_and(DbError::is_missing_table) {
            self.session
                .query(&format!(
                    "ROLLBACK; {}; {CREATE_TABLE}; {}",
                    create_schema(),
                    millrace_postgres_client::sql::SET_PRIVILEGES
                ))
                .await
                .doing(DOING)?;
            rows = self.session.query(&sql).await;
        }
        Ok(rows.doing(DOING)?.concat().into_iter().flatten().find_map(|text| text.parse().ok()).unwrap_or_default())
    }

    /// Commits what [`Uploader::make`] has left open, or only repeats a verdict.
    pub(crate) async fn end(&mut self, verdict: Verdict) -> Result<()> {
        let copy = literal(verdict.copy.as_str());
        let upto = verdict.upto;
        let count = format!("UPDATE millrace.uploads SET received = {upto} WHERE copy = {copy} AND received < {upto}");
        let sql = format!("{count}; {}; COMMIT", self.signal(Uploaded::Ended(verdict)));
        self.session.query(&sql).await.map(drop).doing(DOING)
    }

    /// Repeats a verdict that the site may have missed.
    pub(crate) async fn repeat(&mut self, verdict: Verdict) -> Result<()> {
        self.begin(&verdict.copy, 0).await?;
        self.end(verdict).await
    }

    async fn was_in_slice(&mut self, look: &str) -> Result<bool, UploadError> {
        let observer = match &mut self.observer {
            Some(observer) => observer,
            none => {
                let session = none.insert(self.server.session("millrace_upload").await.map_err(UploadError::Fault)?);
                session.query(SETTINGS).await.map(|_| session)?
            }
        };
        Ok(observer.query(look).await?.first().is_some_and(|row| is_true(row, 0)))
    }

    async fn make_change(
        &mut self,
        change: &SiteChange,
        on_conflict: OnConflict,
        made: &mut Made,
    ) -> Result<(), UploadError> {
        let refused = |why: &str| UploadError::Rejected(ConflictKind::Refused, why.into());
        let table = self.tables.get(&change.table).ok_or_else(|| {
            refused("the site may not change this table, as its destination's `upload` does not name it")
        })?;
        // Any other lack of privilege is the source's answer to this one change.
        if table.is_forbidden {
            let grant = format!("Run GRANT INSERT, UPDATE, DELETE ON {} TO Millrace's role.", table.table());
            return Err(UploadError::Fault(Fault::new(
                FaultCode::PermissionDenied,
                "Millrace's role may not write to the table",
                grant,
            )));
        }
        if let Some(why) = table.flaw(change) {
            return Err(refused(&why));
        }
        let old = change.old.as_ref();
        let new = change.new.as_ref();
        let key = table.site_table.key_of(old.or(new).ok_or_else(|| refused("it has no row"))?);
        let was_written = made.written.contains(&(change.table, key.clone()));
        let look = table.look(&key, old.zip(new).filter(|_| !was_written));
        let found = self.session.query(&format!("{look} FOR UPDATE")).await?.pop();
        if found.as_ref().is_some_and(|row| !is_true(row, 0)) && !was_written && !self.was_in_slice(&look).await? {
            return Err(refused(OUTSIDE));
        }
        let conflict = match (change.op(), &found) {
            (Op::Insert, Some(_)) => Some((ConflictKind::RowExists, "the source already has a row with that key")),
            (Op::Update, None) => Some((ConflictKind::RowMissing, "the source no longer has the row")),
            (Op::Update, Some(row)) if !is_true(row, 1) => {
                Some((ConflictKind::RowChanged, "the source has changed the same column"))
            }
            _ => None,
        };
        match (conflict, on_conflict) {
            (Some((kind, why)), OnConflict::Stop) => return Err(UploadError::Rejected(kind, why.into())),
            (Some((kind, why)), _) => _ = made.settled.insert(change.number, (kind, why.into())),
            (None, _) => {}
        }
        let table = &self.tables[&change.table];
        let sql = table
            .write(found.map(|_| &key), old, new)
            .filter(|_| conflict.is_none() || on_conflict == OnConflict::Force);
        let Some(sql) = sql else { return Ok(()) };
        if let Some(row) = self.session.query(&(sql + &table.returning())).await?.pop().filter(|_| new.is_some()) {
            let key: Image = table.site_table.key().map(|column| column.number).zip(row[1..].iter().cloned()).collect();
            if !is_true(&row, 0) {
                made.strays.push((change.number, change.table, key.clone()));
            }
            made.written.insert((change.table, key));
        }
        Ok(())
    }

    /// The error has the number of the change to blame.
    async fn make_unit(
        &mut self,
        unit: &[SiteChange],
        upload: &Upload<'_>,
        care: Care,
        made: &mut Made,
    ) -> Result<(), (u64, UploadError)> {
        let at_first = |error: DbError| (unit[0].number, error.into());
        let (before, after) = match care {
            Care::None => ("", ""),
            Care::Savepoints => ("SAVEPOINT unit", "RELEASE unit"),
            Care::Constraints => {
                ("SAVEPOINT unit; SET CONSTRAINTS ALL DEFERRED", "SET CONSTRAINTS ALL IMMEDIATE; RELEASE unit")
            }
        };
        if care > Care::None {
            self.session.query(before).await.map_err(at_first)?;
        }
        for change in unit.iter().filter(|change| !change.is_derived) {
            self.make_change(change, upload.on_conflict, made).await.map_err(|error| (change.number, error))?;
        }
        if care > Care::None {
            self.session.query(after).await.map_err(at_first)?;
        }
        Ok(())
    }

    /// `None` if the upload must be tried again, with more `care` or more changes `rejected`.
    async fn try_all(
        &mut self,
        units: &[&[SiteChange]],
        upload: &Upload<'_>,
        care: &mut Care,
        rejected: &mut BTreeMap<u64, (ConflictKind, String)>,
    ) -> Result<Option<Made>> {
        // What has failed in one try may have done so only for a row that is now left out, or not yet.
        let mut made = Made::default();
        let mut failed = BTreeMap::new();
        for unit in units.iter().filter(|unit| unit.iter().all(|change| !rejected.contains_key(&change.number))) {
            let before = made.strays.len();
            match self.make_unit(unit, upload, *care, &mut made).await {
                Ok(()) => {}
                Err((_, UploadError::Fault(fault))) => return Err(fault),
                Err(_) if *care == Care::None => {
                    *care = Care::Savepoints;
                    return Ok(None);
                }
                Err((number, UploadError::Rejected(kind, why))) => {
                    self.session.query("ROLLBACK TO unit; RELEASE unit").await.doing(DOING)?;
                    made.strays.truncate(before);
                    made.written.retain(|(table, key)| {
                        let writes_row = |change: &SiteChange| {
                            change.table == *table
                                && change
                                    .new
                                    .as_ref()
                                    .is_some_and(|new| self.tables[table].site_table.key_of(new) == *key)
                        };
                        !unit.iter().any(writes_row)
                    });
                    failed.insert(number, (kind, why));
                }
            }
        }
        match self.session.query("SET CONSTRAINTS ALL IMMEDIATE").await.map_err(UploadError::from) {
            Err(UploadError::Fault(fault)) => return Err(fault),
            Err(UploadError::Rejected(_, why)) if *care == Care::Constraints => {
                return Err(FaultCode::ServerBusy.fault(why));
            }
            Err(UploadError::Rejected(..)) => {
                *care = Care::Constraints;
                return Ok(None);
            }
            Ok(_) => {}
        }
        let before = rejected.len();
        for (number, table, key) in &made.strays {
            if self
                .session
                .query(&self.tables[table].look(key, None))
                .await
                .doing(DOING)?
                .first()
                .is_some_and(|row| !is_true(row, 0))
            {
                rejected.insert(*number, (ConflictKind::Refused, OUTSIDE.into()));
            }
        }
        if rejected.len() != before {
            return Ok(None);
        }
        rejected.extend(failed);
        Ok(Some(made))
    }

    fn record(
        &self,
        copy: &Id,
        change: &SiteChange,
        resolution: Resolution,
        kind: ConflictKind,
        reason: &str,
    ) -> ConflictRecord {
        let table = self.tables.get(&change.table);
        let old = change.old.as_ref();
        let new = change.new.as_ref();
        let known = table.zip(old.or(new)).map(|(table, image)| {
            let site_table = &table.site_table;
            let row = site_table.row(image, Value::Null);
            let key: Vec<usize> = (0..site_table.columns.len()).filter(|at| site_table.columns[*at].is_key).collect();
            Conflict::new(&Change::new(&site_table.schema, change.op(), Some(row.row()), None), &key, kind)
        });
        let name = self.names.get(&change.table).cloned();
        let name = name.unwrap_or_else(|| format!("the table with the id {}", change.table));
        let op = change.op().name().into();
        let conflict = known.unwrap_or(Conflict {
            table: name,
            op,
            kind,
            key: Default::default(),
            contest: None,
            uploading: None,
        });
        let sql = table.and_then(|table| table.write(old, old, new)).unwrap_or_default();
        let conflict = Some(Conflict {
            uploading: Some(Uploading { reason: printable(reason), sql, site_database: copy.to_string() }.into()),
            ..conflict
        });
        ConflictRecord { sequence: 0, change: change.number, position: String::new(), resolution, conflict }
    }

    /// Applies the changes that the source has not had, and leaves the transaction open for [`Uploader::end`].
    /// `earlier` is the last verdict on that site's database.
    pub(crate) async fn make(
        &mut self,
        upload: &Upload<'_>,
        earlier: &Verdict,
    ) -> Result<(Verdict, Vec<ConflictRecord>)> {
        let pin = |change: &SiteChange| {
            self.tables.get(&change.table).map_or_else(|| change.clone(), |table| table.pin_money(change))
        };
        let changes: Vec<SiteChange> = upload.changes.iter().map(pin).collect();
        let upload = &Upload { changes: &changes, ..*upload };
        let mut care = Care::None;
        let mut rejected = BTreeMap::new();
        let (had, units, made) = loop {
            let had = self.begin(upload.copy, earlier.upto).await?;
            let new = &upload.changes[upload.changes.partition_point(|change| change.number <= had)..];
            let digests = new
                .iter()
                .filter_map(|change| Some((change.number, self.tables.get(&change.table)?.site_table.digest(change))));
            let begun = self.signal(Uploaded::Begun { generation: upload.generation, digests: digests.collect() });
            self.session.query(&begun).await.doing(DOING)?;
            let units: Vec<&[SiteChange]> = new.split_inclusive(|change| !change.goes_on).collect();
            match self.try_all(&units, upload, &mut care, &mut rejected).await? {
                Some(made) => break (had, units, made),
                None => self.session.query("ROLLBACK").await.doing(DOING)?,
            };
        };
        let upto = upload.changes.last().map_or(had, |last| last.number.max(had));
        let first = upload.changes.first().map_or(u64::MAX, |first| first.number);
        let repeated = earlier
            .rejections
            .iter()
            .filter(|rejection| (first..=had).contains(&rejection.changes.0))
            .cloned()
            .collect();
        let mut verdict = Verdict { copy: upload.copy.clone(), upto, rejections: repeated };
        let mut records = Vec::new();
        let settled = if upload.on_conflict == OnConflict::Force { Resolution::Forced } else { Resolution::Ignored };
        for unit in units {
            let blamed = unit.iter().find_map(|change| rejected.get_key_value(&change.number));
            for change in unit.iter().filter(|change| !change.is_derived) {
                records.extend(match blamed {
                    Some((number, (kind, why))) if *number == change.number => {
                        Some(self.record(upload.copy, change, Resolution::Rejected, *kind, why))
                    }
                    Some(_) => Some(self.record(
                        upload.copy,
                        change,
                        Resolution::Rejected,
                        ConflictKind::Refused,
                        "another change of its transaction is rejected",
                    )),
                    None => made
                        .settled
                        .get(&change.number)
                        .map(|(kind, why)| self.record(upload.copy, change, settled, *kind, why)),
                });
            }
            let changes = (unit[0].number, unit[unit.len() - 1].number);
            verdict.rejections.extend(blamed.map(|(_, (_, why))| Rejection { changes, reason: printable(why) }));
        }
        Ok((verdict, records))
    }
}
