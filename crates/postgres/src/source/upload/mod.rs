//! Makes a site's changes at the source as an application would, with triggers and foreign keys.
//!
//! Invariant: they commit together with the site's row in `millrace.uploads`, which is locked first, and with the
//! signals that tell the site's stream of them. Each of the site's transactions is taken or rejected as a whole.

mod sql;

use std::collections::{BTreeMap, BTreeSet};

use millrace_model::{
    Change, Conflict, ConflictKind, ConflictRecord, Fault, Id, Op, Resolution, Result, Signal, TableRef, Uploading,
    Value,
    definitions::OnConflict,
    printable,
    site::{Image, KeyRange, Rejection, SiteChange, Uploaded, Verdict},
};

use sql::Catalogued;
pub use sql::Writable;

use crate::{
    DbError, Explain, Server,
    connect::{Session, TextRow},
    create_schema,
    database::MONEY_DIGITS,
    error::UNDEFINED_COLUMN,
    sql::{literal, oids, signal_sql},
};

const DOING: &str = "make a site's changes at the source";
const OUTSIDE: &str = "the row is outside the site's slice";
const SETTINGS: &str =
    "SET search_path TO DEFAULT; SET lock_timeout = '5s'; SET idle_in_transaction_session_timeout = '30s';
    SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off'";
const CREATE_TABLE: &str = "DO $$ BEGIN IF pg_catalog.to_regclass('millrace.uploads') IS NULL THEN
    CREATE TABLE millrace.uploads (copy text PRIMARY KEY, received bigint NOT NULL); END IF; END $$";

/// One message's changes.
pub struct Upload<'a> {
    pub copy: &'a Id,
    pub generation: u64,
    pub changes: &'a [SiteChange],
    pub on_conflict: OnConflict,
}

/// Each try that fails takes more care.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Care {
    None,
    Savepoints,
    /// Deferred constraints are checked behind each of the site's transactions.
    Constraints,
}

enum Setback {
    Fault(Fault),
    Rejected(ConflictKind, String),
}

impl From<DbError> for Setback {
    fn from(error: DbError) -> Self {
        let is_ours = error.is_missing_table() || error.is(UNDEFINED_COLUMN);
        // A switchover's guard, like a standby, refuses only for a time.
        if is_ours || error.is_passing() {
            return Setback::Fault(
                error.fault(DOING, "They follow once the stream has the table as the source has it."),
            );
        }
        Setback::Rejected(ConflictKind::Refused, error.message)
    }
}

/// What one try has come to.
#[derive(Default)]
struct Made {
    /// The rows that it has written, by table and key.
    written: BTreeSet<(u32, Image)>,
    /// Those that were outside the slice then, each with its change's number. A later change may bring them in.
    strays: Vec<(u64, u32, Image)>,
    /// By number.
    settled: BTreeMap<u64, (ConflictKind, String)>,
}

pub struct Uploader {
    server: Server,
    session: Session,
    /// Sees the source as it was before the upload.
    onlooker: Option<Session>,
    objects: String,
    stream: Id,
    tables: BTreeMap<u32, Writable>,
    /// Also of the tables that the site may not change.
    names: BTreeMap<u32, String>,
}

fn is_true(row: &TextRow, at: usize) -> bool {
    row[at].as_deref() == Some("t")
}

impl Uploader {
    pub async fn connect(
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
        Ok(Self { server, session, onlooker: None, objects, stream, tables, names })
    }

    pub async fn close(self) {
        for session in [self.session].into_iter().chain(self.onlooker) {
            session.close().await;
        }
    }

    pub async fn key_ranges(&mut self, site: i64) -> Result<Vec<KeyRange>> {
        let mut ranges = Vec::new();
        for (id, table) in &self.tables {
            let Some(range) = table.outline.single_key().and_then(|key| KeyRange::of(*id, site, key.base_type)) else {
                continue;
            };
            let Some(sql) = table.greatest_key(range.first, range.last) else { continue };
            let rows = match self.session.query(&sql).await {
                // The schema change that follows brings the ranges again.
                Err(error) if error.is_missing_table() || error.is(UNDEFINED_COLUMN) => continue,
                rows => rows.doing("look for a site's keys at the source")?,
            };
            let greatest = rows.concat().into_iter().flatten().find_map(|text| text.parse::<i64>().ok());
            ranges.push(KeyRange { next: greatest.map_or(range.first, |own| own + 1), ..range });
        }
        Ok(ranges)
    }

    fn signal(&self, uploaded: Uploaded) -> String {
        signal_sql(&self.objects, &Signal::Upload(self.stream.clone(), uploaded.into()))
    }

    /// Opens the transaction, and returns how many of this copy's changes the source has had.
    /// It has had `at_least` so many, though its count may have gone with a subscription.
    async fn begin(&mut self, copy: &Id, at_least: u64) -> Result<u64> {
        let sql = format!(
            "BEGIN; INSERT INTO millrace.uploads AS own VALUES ({}, {at_least})
             ON CONFLICT (copy) DO UPDATE SET received = greatest(own.received, {at_least}) RETURNING received",
            literal(copy.as_str())
        );
        let mut rows = self.session.query(&sql).await;
        if rows.as_ref().is_err_and(DbError::is_missing_table) {
            self.session
                .query(&format!("ROLLBACK; {}; {CREATE_TABLE}; {}", create_schema(), crate::SET_PRIVILEGES))
                .await
                .doing(DOING)?;
            rows = self.session.query(&sql).await;
        }
        Ok(rows.doing(DOING)?.concat().into_iter().flatten().find_map(|text| text.parse().ok()).unwrap_or_default())
    }

    /// Commits what [`Uploader::make`] has left open, or only repeats a verdict.
    pub async fn end(&mut self, verdict: Verdict) -> Result<()> {
        let (copy, upto) = (literal(verdict.copy.as_str()), verdict.upto);
        let count = format!("UPDATE millrace.uploads SET received = {upto} WHERE copy = {copy} AND received < {upto}");
        let sql = format!("{count}; {}; COMMIT", self.signal(Uploaded::Ended(verdict)));
        self.session.query(&sql).await.map(drop).doing(DOING)
    }

    /// Says again what the site may have missed.
    pub async fn repeat(&mut self, verdict: Verdict) -> Result<()> {
        self.begin(&verdict.copy, 0).await?;
        self.end(verdict).await
    }

    async fn was_in_slice(&mut self, look: &str) -> Result<bool, Setback> {
        let onlooker = match &mut self.onlooker {
            Some(onlooker) => onlooker,
            none => {
                let own = none.insert(self.server.session("millrace_upload").await.map_err(Setback::Fault)?);
                own.query(SETTINGS).await.map(|_| own)?
            }
        };
        Ok(onlooker.query(look).await?.first().is_some_and(|row| is_true(row, 0)))
    }

    async fn make_change(
        &mut self,
        change: &SiteChange,
        on_conflict: OnConflict,
        made: &mut Made,
    ) -> Result<(), Setback> {
        let refused = |why: &str| Setback::Rejected(ConflictKind::Refused, why.into());
        let table = self.tables.get(&change.table).ok_or_else(|| {
            refused("the site may not change this table, as its destination's `upload` does not name it")
        })?;
        // Any other lack of privilege is the source's answer to this one change.
        if table.is_forbidden {
            let grant = format!("Run GRANT INSERT, UPDATE, DELETE ON {} TO Millrace's role.", table.table());
            return Err(Setback::Fault(Fault::setup("Millrace's role may not write to the table", grant)));
        }
        table.flaw(change).map_or(Ok(()), |why| Err(refused(&why)))?;
        let (old, new) = (change.old.as_ref(), change.new.as_ref());
        let key = table.outline.key_of(old.or(new).ok_or_else(|| refused("it has no row"))?);
        let is_own = made.written.contains(&(change.table, key.clone()));
        let look = table.look(&key, old.zip(new).filter(|_| !is_own));
        let found = self.session.query(&format!("{look} FOR UPDATE")).await?.pop();
        if found.as_ref().is_some_and(|row| !is_true(row, 0)) && !is_own && !self.was_in_slice(&look).await? {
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
            (Some((kind, why)), OnConflict::Stop) => return Err(Setback::Rejected(kind, why.into())),
            (Some((kind, why)), _) => _ = made.settled.insert(change.number, (kind, why.into())),
            (None, _) => {}
        }
        let table = &self.tables[&change.table];
        let sql = table
            .write(found.map(|_| &key), old, new)
            .filter(|_| conflict.is_none() || on_conflict == OnConflict::Force);
        let Some(sql) = sql else { return Ok(()) };
        if let Some(row) = self.session.query(&(sql + &table.returning())).await?.pop().filter(|_| new.is_some()) {
            let key: Image = table.outline.key().map(|own| own.number).zip(row[1..].iter().cloned()).collect();
            made.strays.extend((!is_true(&row, 0)).then(|| (change.number, change.table, key.clone())));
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
    ) -> Result<(), (u64, Setback)> {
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
            self.make_change(change, upload.on_conflict, made).await.map_err(|setback| (change.number, setback))?;
        }
        if care > Care::None {
            self.session.query(after).await.map_err(at_first)?;
        }
        Ok(())
    }

    /// `None` if it must be tried again, with more `care` or more of them `rejected`.
    async fn try_all(
        &mut self,
        units: &[&[SiteChange]],
        upload: &Upload<'_>,
        care: &mut Care,
        rejected: &mut BTreeMap<u64, (ConflictKind, String)>,
    ) -> Result<Option<Made>> {
        // What has failed in one try may have done so only for a row that is now left out, or not yet.
        let (mut made, mut failed) = (Made::default(), BTreeMap::new());
        for unit in units.iter().filter(|unit| unit.iter().all(|own| !rejected.contains_key(&own.number))) {
            let before = made.strays.len();
            match self.make_unit(unit, upload, *care, &mut made).await {
                Ok(()) => {}
                Err((_, Setback::Fault(fault))) => return Err(fault),
                Err(_) if *care == Care::None => return Ok(None).inspect(|_| *care = Care::Savepoints),
                Err((number, Setback::Rejected(kind, why))) => {
                    self.session.query("ROLLBACK TO unit; RELEASE unit").await.doing(DOING)?;
                    made.strays.truncate(before);
                    made.written.retain(|(table, key)| {
                        let is_it = |own: &SiteChange| {
                            own.table == *table
                                && own.new.as_ref().is_some_and(|new| self.tables[table].outline.key_of(new) == *key)
                        };
                        !unit.iter().any(is_it)
                    });
                    failed.insert(number, (kind, why));
                }
            }
        }
        match self.session.query("SET CONSTRAINTS ALL IMMEDIATE").await.map_err(Setback::from) {
            Err(Setback::Fault(fault)) => return Err(fault),
            Err(Setback::Rejected(_, why)) if *care == Care::Constraints => return Err(Fault::passing(why)),
            Err(Setback::Rejected(..)) => return Ok(None).inspect(|_| *care = Care::Constraints),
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
        Ok((rejected.len() == before).then(|| rejected.extend(failed)).map(|()| made))
    }

    fn record(
        &self,
        copy: &Id,
        change: &SiteChange,
        resolution: Resolution,
        kind: ConflictKind,
        reason: &str,
    ) -> ConflictRecord {
        let (table, (old, new)) = (self.tables.get(&change.table), (change.old.as_ref(), change.new.as_ref()));
        let known = table.zip(old.or(new)).map(|(table, image)| {
            let (outline, row) = (&table.outline, table.outline.row(image, Value::Null));
            let key: Vec<usize> = (0..outline.columns.len()).filter(|at| outline.columns[*at].is_key).collect();
            Conflict::new(&Change::new(&outline.shape, change.op(), Some(row.row()), None), &key, kind)
        });
        let name = self.names.get(&change.table).cloned();
        let (name, op) =
            (name.unwrap_or_else(|| format!("the table with the id {}", change.table)), change.op().name().into());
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

    /// Makes those that the source has not had, and leaves the transaction open for [`Uploader::end`].
    /// `earlier` is the last verdict on that site's database.
    pub async fn make(&mut self, upload: &Upload<'_>, earlier: &Verdict) -> Result<(Verdict, Vec<ConflictRecord>)> {
        let pin = |change: &SiteChange| {
            self.tables.get(&change.table).map_or_else(|| change.clone(), |table| table.pin_money(change))
        };
        let changes: Vec<SiteChange> = upload.changes.iter().map(pin).collect();
        let upload = &Upload { changes: &changes, ..*upload };
        let (mut care, mut rejected) = (Care::None, BTreeMap::new());
        let (had, units, made) = loop {
            let had = self.begin(upload.copy, earlier.upto).await?;
            let new = &upload.changes[upload.changes.partition_point(|change| change.number <= had)..];
            let digests =
                new.iter().filter_map(|own| Some((own.number, self.tables.get(&own.table)?.outline.digest(own))));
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
        let repeated =
            earlier.rejections.iter().filter(|own| (first..=had).contains(&own.changes.0)).cloned().collect();
        let (mut verdict, mut records) =
            (Verdict { copy: upload.copy.clone(), upto, rejections: repeated }, Vec::new());
        let settled = if upload.on_conflict == OnConflict::Force { Resolution::Forced } else { Resolution::Ignored };
        for unit in units {
            let blamed = unit.iter().find_map(|own| rejected.get_key_value(&own.number));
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
