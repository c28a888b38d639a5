//! A connection and its transaction.

use std::sync::Arc;

use foldhash::HashSet;
use futures_util::TryStreamExt;
use millrace_model::{Fault, FaultCode, Result};

use crate::{Cell, DbError, Dialect, Driver, Sql, Table};

pub(crate) struct Session {
    pub driver: Box<dyn Driver>,
    pub dialect: Arc<dyn Dialect>,
    /// The statements that commit and roll back the open transaction.
    ends: Option<[String; 2]>,
    /// A name for the session's transactions, if procedures are called in them.
    pub guard: Option<String>,
    /// Whether foreign keys act from the next transaction on, and whether they do now.
    pub wants_foreign_keys: bool,
    pub has_foreign_keys: bool,
    /// The tables whose plans are known to hold in the open transaction.
    pub checked: HashSet<u32>,
}

impl Session {
    pub(crate) fn new(driver: Box<dyn Driver>) -> Self {
        Self {
            dialect: driver.dialect(),
            driver,
            ends: None,
            guard: None,
            wants_foreign_keys: false,
            has_foreign_keys: false,
            checked: HashSet::default(),
        }
    }

    pub(crate) fn constant(&self, text: &str) -> String {
        let mut out = String::new();
        self.dialect.constant(&Cell::text(text), &mut out);
        out
    }

    pub(crate) async fn execute(&mut self, statement: impl Into<Sql>) -> Result<u64, DbError> {
        self.driver.execute(vec![statement.into()]).await
    }

    pub(crate) async fn rows(&mut self, query: impl Into<Sql>) -> Result<Vec<Vec<Cell<'static>>>, DbError> {
        self.driver.rows(query.into()).try_collect().await
    }

    /// NULL becomes an empty string.
    pub(crate) async fn text_rows(&mut self, query: impl Into<Sql>) -> Result<Vec<Vec<String>>, DbError> {
        Ok(self.rows(query).await?.iter().map(|row| row.iter().map(Cell::show).collect()).collect())
    }

    pub(crate) async fn describe(&mut self, table: &str) -> Result<Option<Table>> {
        self.driver.describe(table).await.map_err(|error| error.fault(&format!("describe {table} at the destination")))
    }

    pub(crate) async fn steer(&mut self, sql: &str) -> Result<()> {
        self.execute(sql).await.map(drop).map_err(|error| error.fault("control a transaction at the destination"))
    }

    /// Switches foreign keys on or off, as wanted. Works only between transactions.
    pub(crate) async fn heed_foreign_keys(&mut self) -> Result<()> {
        if self.has_foreign_keys != self.wants_foreign_keys {
            self.steer(&self.dialect.foreign_keys(self.wants_foreign_keys)).await?;
            self.has_foreign_keys = self.wants_foreign_keys;
        }
        Ok(())
    }

    pub(crate) async fn begin(&mut self) -> Result<()> {
        if self.ends.is_some() {
            return Ok(());
        }
        self.heed_foreign_keys().await?;
        let [begin, commit, roll_back] = self.dialect.transaction(self.guard.as_deref());
        self.steer(&begin).await?;
        self.ends = Some([commit, roll_back]);
        Ok(())
    }

    pub(crate) async fn commit(&mut self) -> Result<()> {
        self.checked.clear();
        if let Some([commit, _]) = self.ends.clone() {
            self.execute(commit).await.map_err(|error| error.rejection("commit"))?;
        }
        self.ends = None;
        Ok(())
    }

    pub(crate) async fn roll_back(&mut self) -> Result<()> {
        self.checked.clear();
        let Some([_, roll_back]) = self.ends.take() else { return Ok(()) };
        match self.execute(roll_back).await {
            // A trigger may have ended the transaction already.
            Err(error) if !error.objects_to_rows() => Err(error.fault("roll back at the destination")),
            _ => Ok(()),
        }
    }

    /// Runs a schema change, which may commit what is open.
    pub(crate) async fn alter(&mut self, statement: &str) -> Result<Result<(), DbError>> {
        self.checked.clear();
        if self.dialect.syntax().alters_in_transaction {
            self.begin().await?;
        } else {
            self.commit().await?;
        }
        Ok(self.execute(statement).await.map(drop))
    }

    pub(crate) async fn pass_through(&mut self, sql: &str) -> Result<()> {
        if let Some(why) = self.dialect.objection(sql) {
            return Err(Fault::new(
                FaultCode::InvalidRequest,
                format!("the SQL cannot be run: {why}"),
                "Run it at the destination manually.",
            ));
        }
        // The SQL may well be a schema change, which a guard would refuse.
        let guard = self.guard.take();
        let begun = self.begin().await;
        self.guard = guard;
        self.checked.clear();
        begun?;
        self.execute(sql).await.map_err(|error| error.rejection("run the SQL"))?;
        self.driver.reset().await.map_err(|error| error.fault("set up a session at the destination"))?;
        self.steer(&self.dialect.foreign_keys(self.has_foreign_keys)).await
    }
}
