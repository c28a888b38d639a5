//! The checkpoint table: a stream's checkpoint, kept in the destination with the records of its tables' schemas.

use millrace_checkpoint::{Checkpoint, Stage};
use millrace_connector::superseded;
use millrace_model::{Fault, FaultCode, Result};
use serde::de::DeserializeOwned;

use crate::{Cell, DbError, Sql, SqlSink, catalog::DONE, schema::TableRecord};

const FORMAT: &str = "1";
const TABLES: &str = "millrace_done_tables";
/// Holds each table's [`TableRecord`].
const FORMS: &str = "millrace_done_forms";

fn unreadable() -> Fault {
    Fault::new(
        FaultCode::NewerFormat,
        "this stream's rows in the tables millrace_done* were written by a newer version, or edited",
        "Run the version of Millrace that wrote them, or remove the subscription and define it again.",
    )
}

fn recording(error: DbError) -> Fault {
    error.fault("use the checkpoint table millrace_done at the destination")
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|_| unreadable())
}

impl SqlSink {
    /// The condition for this stream's rows.
    fn is_own(&self) -> String {
        format!("stream = {}", self.session.constant(self.stream.id.as_str()))
    }

    async fn create_done_tables(&mut self) -> Result<()> {
        let syntax = self.session.dialect.syntax();
        let text = syntax.long_text;
        let options = syntax.table_options;
        let of_table = format!(
            "table_id BIGINT NOT NULL, table_name {text} NOT NULL, entry {text} NOT NULL, PRIMARY KEY (stream, table_id)"
        );
        let checkpoint_columns = format!(
            "installation {text} NOT NULL, name {text} NOT NULL, format INT NOT NULL, epoch BIGINT NOT NULL,
             sequence BIGINT NOT NULL, position {text} NOT NULL, progress {text} NOT NULL, PRIMARY KEY (stream)"
        );
        for (name, columns) in [(TABLES, &of_table), (FORMS, &of_table), (DONE, &checkpoint_columns)] {
            if self.session.describe(name).await?.is_none() {
                let sql =
                    format!("CREATE TABLE IF NOT EXISTS {name} (stream VARCHAR(64) NOT NULL, {columns}){options}");
                self.session.alter(&sql).await?.map_err(recording)?;
            }
        }
        Ok(())
    }

    /// `None` if the stream has no row.
    async fn read_checkpoint(&mut self) -> Result<Option<String>> {
        let query = format!("SELECT progress, format, epoch FROM {DONE} WHERE {}", self.is_own());
        match self.session.text_rows(query).await.map_err(recording)?.pop().as_deref() {
            None => Ok(None),
            Some([_, _, epoch]) if epoch.parse::<u64>().is_ok_and(|epoch| epoch > self.epoch) => Err(superseded()),
            Some([progress, format, _]) if format == FORMAT => Ok(Some(progress.clone())),
            Some(_) => Err(unreadable()),
        }
    }

    /// Ends the session that an earlier epoch still has for this work, with its locks and any schema change under way.
    pub(crate) async fn evict(&mut self, work: &str) -> Result<()> {
        self.read_checkpoint().await?;
        self.session.driver.lock(&format!("millrace_{work}_{}", self.stream.id), true).await.map_err(recording)
    }

    async fn entries<T: DeserializeOwned>(&mut self, table: &str) -> Result<Vec<T>> {
        let rows = self.session.text_rows(format!("SELECT entry FROM {table} WHERE {}", self.is_own())).await;
        rows.map_err(recording)?.concat().iter().map(|json| parse(json)).collect()
    }

    pub(crate) async fn read_records(&mut self) -> Result<()> {
        self.records = self.entries::<TableRecord>(FORMS).await?.into_iter().collect();
        self.plans.clear();
        Ok(())
    }

    pub(crate) async fn claim_checkpoint(&mut self) -> Result<Checkpoint> {
        self.session.driver.lock(DONE, false).await.map_err(recording)?;
        self.create_done_tables().await?;
        if self.read_checkpoint().await?.is_none() {
            let [id, installation, name] =
                [self.stream.id.as_str(), self.stream.installation.as_str(), &self.stream.name]
                    .map(|text| self.session.constant(text));
            let sql =
                format!("INSERT INTO {DONE} VALUES ({id}, {installation}, {name}, {FORMAT}, 0, 0, '0/0', '{{}}')");
            self.session.execute(sql).await.map_err(recording)?;
        }
        self.session.commit().await?;
        self.session.driver.unlock(DONE).await.map_err(recording)?;
        // A comparison of this epoch may be running if it claims again.
        let query = format!("SELECT 1 FROM {DONE} WHERE {} AND epoch < {}", self.is_own(), self.epoch);
        if !self.session.rows(query).await.map_err(recording)?.is_empty() {
            self.evict("compare").await?;
            self.session.driver.unlock(&format!("millrace_compare_{}", self.stream.id)).await.map_err(recording)?;
        }
        self.evict("apply").await?;
        self.session.begin().await?;
        let claim = format!("UPDATE {DONE} SET epoch = {0} WHERE {1} AND epoch <= {0}", self.epoch, self.is_own());
        self.session.execute(claim).await.map_err(recording)?;
        let progress = parse(&self.read_checkpoint().await?.ok_or_else(superseded)?)?;
        let checkpoint = Checkpoint::new(progress, self.entries(TABLES).await?);
        self.read_records().await?;
        self.session.commit().await?;
        self.choose_foreign_keys(&checkpoint);
        self.session.guard =
            self.stream.calls_procedures.then(|| format!("millrace_{}_{}", self.stream.id, self.epoch));
        Ok(checkpoint)
    }

    /// Foreign keys would refuse rows, or remove them, while a table is out of step with the others.
    fn choose_foreign_keys(&mut self, checkpoint: &Checkpoint) {
        self.session.wants_foreign_keys = self.stream.fires_triggers
            && !checkpoint.progress.schema.needs_description()
            && checkpoint.tables.iter().all(|entry| entry.stage == Stage::Live);
    }

    fn saving(&self, table: &str, id: u32, entry: Option<(&str, String)>) -> Sql {
        let Some((name, json)) = entry else {
            return format!("DELETE FROM {table} WHERE {} AND table_id = {id}", self.is_own()).into();
        };
        let mut sql = Sql::from(format!("REPLACE INTO {table} VALUES "));
        let values = [Cell::text(self.stream.id.as_str()), Cell::Int(id.into()), Cell::text(name), Cell::text(&json)];
        sql.values(&*self.session.dialect, &values);
        sql
    }

    /// `None` forgets the table.
    pub(crate) async fn save_record(&mut self, id: u32, record: Option<TableRecord>) -> Result<()> {
        self.session.begin().await?;
        let entry = record.as_ref().map(|record| (&*record.at, serde_json::json!(record).to_string()));
        self.session.execute(self.saving(FORMS, id, entry)).await.map_err(recording)?;
        self.plans.remove(&id);
        self.records.set(id, record);
        Ok(())
    }

    /// The other streams of this installation that have a record for a table of this name.
    pub(crate) async fn other_fillers(&mut self, table: &str) -> Result<Vec<(String, TableRecord)>> {
        let [table, id, installation] =
            [table, self.stream.id.as_str(), self.stream.installation.as_str()].map(|text| self.session.constant(text));
        let query = format!(
            "SELECT name, entry FROM {FORMS} f JOIN {DONE} d ON d.stream = f.stream
             WHERE table_name = {table} AND f.stream <> {id} AND installation = {installation}"
        );
        let rows = self.session.text_rows(query).await.map_err(recording)?;
        rows.into_iter().map(|row| Ok((row[0].clone(), parse(&row[1])?))).collect()
    }

    pub(crate) async fn commit_with_checkpoint(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.session.begin().await?;
        let progress = &checkpoint.progress;
        let dialect = self.session.dialect.clone();
        let mut sql = Sql::from(format!("UPDATE {DONE} SET sequence = "));
        sql.value(&*dialect, &Cell::Int(progress.log.sequence as i64)).push(", position = ");
        sql.value(&*dialect, &Cell::text(&progress.log.done.at.to_string())).push(", progress = ");
        sql.value(&*dialect, &Cell::text(&serde_json::json!(progress).to_string()));
        sql.push(&format!(" WHERE {} AND epoch = {} AND sequence = ", self.is_own(), self.epoch));
        sql.value(&*dialect, &Cell::Int(checkpoint.saved_sequence() as i64));
        if self.session.execute(sql).await.map_err(recording)? != 1 {
            return Err(superseded());
        }
        let saves = checkpoint.tables.unsaved().map(|(id, entry)| {
            let name = entry.map(|entry| entry.table.name.to_string());
            self.saving(TABLES, id, name.as_deref().zip(entry.map(|entry| serde_json::json!(entry).to_string())))
        });
        let saves = saves.collect();
        self.session.driver.execute(saves).await.map_err(recording)?;
        self.session.commit().await?;
        self.choose_foreign_keys(checkpoint);
        Ok(())
    }

    /// Commits work that the checkpoint does not cover, unless a newer epoch has claimed the stream.
    pub(crate) async fn commit_beside_checkpoint(&mut self) -> Result<()> {
        let sql = format!("UPDATE {DONE} SET epoch = epoch WHERE {} AND epoch = {}", self.is_own(), self.epoch);
        match self.session.execute(sql).await.map_err(recording)? {
            1 => self.session.commit().await,
            _ => Err(superseded()),
        }
    }

    pub(crate) async fn delete_checkpoint(&mut self) -> Result<()> {
        self.session.driver.lock(DONE, false).await.map_err(recording)?;
        self.create_done_tables().await?;
        self.evict("compare").await?;
        self.evict("apply").await?;
        self.session.begin().await?;
        for table in [DONE, TABLES, FORMS] {
            self.session.execute(format!("DELETE FROM {table} WHERE {}", self.is_own())).await.map_err(recording)?;
        }
        if self.session.rows(format!("SELECT 1 FROM {DONE} LIMIT 1")).await.map_err(recording)?.is_empty() {
            for table in [DONE, TABLES, FORMS] {
                self.session.alter(&format!("DROP TABLE {table}")).await?.map_err(recording)?;
            }
        }
        self.session.commit().await
    }
}
