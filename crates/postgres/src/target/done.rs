//! The done-message table: a stream's ledger, kept in the destination.

use futures_util::future::{OptionFuture, join4};
use millrace_model::{Fault, Result};
use millrace_schedule::{Durability, Ledger, superseded};
use tokio_postgres::{
    SimpleQueryMessage,
    types::{ToSql, Type},
};

use super::{Target, schema::CREATE_TABLE, write::rejection};
use crate::{
    Explain, create_schema,
    error::DbError,
    sql::{SET_PRIVILEGES, end_sessions_before, literal},
};

const FORMAT: &str = "1";

const CREATE_TABLES: &str = "
    DO $$ BEGIN IF pg_catalog.to_regclass('millrace.done') IS NULL THEN
        CREATE TABLE millrace.done (
            stream text PRIMARY KEY, installation text NOT NULL, name text NOT NULL, format int NOT NULL,
            epoch bigint NOT NULL, sequence bigint NOT NULL, position text NOT NULL, progress text NOT NULL);
        CREATE TABLE millrace.done_tables (
            stream text, table_id bigint, table_name text NOT NULL, entry text NOT NULL, PRIMARY KEY (stream, table_id));
        CREATE TABLE millrace.done_steps (
            id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            stream text NOT NULL, phase int NOT NULL, subject text NOT NULL, statement text NOT NULL);
    END IF; END $$";

/// It fails rather than move no row, so COMMIT can be sent right behind it.
const MOVE: &str = "
    WITH moved AS (UPDATE millrace.done SET sequence = $4, position = $5, progress = $6
                   WHERE stream = $1 AND epoch = $2 AND sequence = $3 RETURNING 1)
    SELECT 1::bigint OPERATOR(pg_catalog./) pg_catalog.count(*),
        CASE WHEN $7 THEN pg_catalog.set_config('synchronous_commit', 'off', true) END FROM moved";
const DIVISION_BY_ZERO: &str = "22012";

pub(super) fn unreadable() -> Fault {
    Fault::blocked(
        "this stream's rows in the tables millrace.done* were written by a newer version, or edited",
        "Run the version of Millrace that wrote them, or remove the subscription and define it again.",
    )
}

impl Target {
    /// The rows of several statements, as text.
    pub(super) async fn text_rows(&self, sql: &str) -> Result<Vec<Vec<String>>, DbError> {
        // No object of a user's may stand in for a function or an operator in these.
        let sql = format!(
            "DO $$ BEGIN PERFORM pg_catalog.set_config('millrace.path', pg_catalog.current_setting('search_path'), true); END $$;
             SET LOCAL search_path = ''; {sql};
             DO $$ BEGIN PERFORM set_config('search_path', current_setting('millrace.path'), true); END $$"
        );
        let rows = self.client.simple_query(&sql).await?.into_iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|at| row.get(at).unwrap_or_default().to_owned()).collect())
            }
            _ => None,
        });
        Ok(rows.collect())
    }

    pub(super) async fn claim_done_row(&mut self) -> Result<Ledger> {
        const DOING: &str = "set up the done-message table at the destination";
        let (epoch, stream) = (self.epoch, literal(self.stream.id.as_str()));
        self.text_rows(&end_sessions_before(&super::work(&self.stream), epoch)).await.doing(DOING)?;
        self.begin_plainly().await?;
        self.text_rows(&format!("{}; {CREATE_TABLES}; {CREATE_TABLE}; {SET_PRIVILEGES}", create_schema()))
            .await
            .doing(DOING)?;
        let claim = format!(
            "INSERT INTO millrace.done AS done VALUES ({stream}, {}, {}, {FORMAT}, {epoch}, 0, '0/0', '{{}}')
             ON CONFLICT (stream) DO UPDATE SET epoch = {epoch} WHERE done.epoch <= {epoch} RETURNING progress, format;
             SELECT entry FROM millrace.done_tables WHERE stream = {stream}",
            literal(self.stream.installation.as_str()),
            literal(&self.stream.name),
        );
        let rows = self.text_rows(&claim).await.doing(DOING)?;
        let Some(([progress, format], tables)) = rows.split_first().map(|(done, tables)| (&done[..], tables)) else {
            return Err(superseded());
        };
        let tables = tables.iter().map(|row| serde_json::from_str(&row[0])).collect::<Result<Vec<_>, _>>();
        let (Ok(progress), Ok(tables), FORMAT) = (serde_json::from_str(progress), tables, format.as_str()) else {
            return Err(unreadable());
        };
        self.end_transaction().await?;
        Ok(Ledger::new(progress, tables))
    }

    pub(super) async fn commit_with_done_row(&mut self, ledger: &Ledger, durability: Durability) -> Result<()> {
        const DOING: &str = "record progress at the destination";
        let statement = match &self.move_done_row {
            Some(statement) => statement.clone(),
            None => {
                let types = [Type::TEXT, Type::INT8, Type::INT8, Type::INT8, Type::TEXT, Type::TEXT, Type::BOOL];
                self.move_done_row.insert(self.client.prepare_typed(MOVE, &types).await.doing(DOING)?).clone()
            }
        };
        let saves = self.table_saves(ledger) + &self.member_saves(ledger);
        let (opening, progress) = (self.plain_opening(), ledger.progress());
        self.ending();
        let [epoch, was, now] = [self.epoch, ledger.saved_sequence(), progress.sequence].map(|number| number as i64);
        let json = serde_json::to_string(progress).expect("progress has only string keys");
        let (position, later) = (progress.done.at.to_string(), durability == Durability::Later);
        let parameters: [&(dyn ToSql + Sync); _] =
            [&self.stream.id.as_str(), &epoch, &was, &now, &position, &json, &later];
        let (opened, moved, saved, committed) = join4(
            self.steer(&opening),
            self.client.execute(&statement, &parameters),
            OptionFuture::from((!saves.is_empty()).then(|| self.text_rows(&saves))),
            self.send_commit(),
        )
        .await;
        opened?;
        match moved.map_err(DbError::from) {
            Err(error) if error.is(DIVISION_BY_ZERO) => return Err(superseded()),
            moved => moved.doing(DOING)?,
        };
        saved.transpose().doing(DOING)?;
        committed
    }

    /// Commits work that the ledger does not cover yet, unless a newer epoch has claimed the stream.
    /// The ledger's next synced commit makes it durable.
    pub(super) async fn commit_beside_ledger(&mut self) -> Result<()> {
        let sql = format!(
            "SELECT 1 FROM millrace.done WHERE stream = {} AND epoch = {} FOR SHARE; SET LOCAL synchronous_commit = off",
            literal(self.stream.id.as_str()),
            self.epoch
        );
        self.begin().await?;
        if self.text_rows(&sql).await.doing("read the done-message table")?.is_empty() {
            return Err(superseded());
        }
        self.end_transaction().await
    }

    fn table_saves(&self, ledger: &Ledger) -> String {
        let stream = literal(self.stream.id.as_str());
        let saves = ledger.unsaved().map(|(id, entry)| match entry {
            None => format!("DELETE FROM millrace.done_tables WHERE stream = {stream} AND table_id = {id};"),
            Some(entry) => format!(
                "INSERT INTO millrace.done_tables VALUES ({stream}, {id}, {}, {})
                 ON CONFLICT (stream, table_id) DO UPDATE SET table_name = excluded.table_name, entry = excluded.entry;",
                literal(&entry.table.target().sql()),
                literal(&serde_json::json!(entry).to_string())
            ),
        });
        saves.collect()
    }

    pub(super) async fn end_transaction(&mut self) -> Result<()> {
        self.ending();
        self.send_commit().await
    }

    /// Every earlier result must be checked: COMMIT after an error rolls back and says nothing.
    async fn send_commit(&self) -> Result<()> {
        self.client.batch_execute("COMMIT").await.map_err(|error| rejection(&error.into(), "commit"))
    }
}
