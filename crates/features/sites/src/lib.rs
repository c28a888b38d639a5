//! A remote site: it applies its mailbox to its database, and posts its own changes and confirmations.
//!
//! Invariant: rows, the received position and what is known of the site's own changes commit together. A file is
//! deleted only after that, so a run may be killed at any point.

mod change;
mod connection;
mod identity;
mod line;
mod mail;
mod outbox;
mod pending;
mod records;
mod replay;
mod report;
mod table;
mod triggers;
mod upload;

pub use connection::Database;
use connection::{SiteConnection, stream_id};
use identity::Identity;
use line::SiteStream;
pub use mail::Mail;
use millrace_mailbox::Direction;
use millrace_model::{Id, Result};
pub use outbox::MailboxSinks;
pub use records::Rejected;
pub use report::{Report, StreamReport};
pub use upload::KeepUploadCounts;

pub struct Site {
    database: Database,
    connection: SiteConnection,
    identity: Identity,
    /// When a stream is next to remind the head office of its changes.
    reminder: i64,
}

impl Site {
    /// Creates the database's own records, and a SQLite file, if need be.
    pub async fn open(database: Database) -> Result<Self> {
        let mut connection =
            SiteConnection::open(&database, "", &Id::from_stored("site".into()), &Default::default(), 0).await?;
        connection.create_records().await?;
        let identity = connection.read("identity").await?.pop().unwrap_or_default();
        connection.commit().await?;
        Ok(Self { database, connection, identity, reminder: 0 })
    }

    pub fn destination(&self) -> Option<&str> {
        self.identity.destination()
    }

    async fn stored_identity(&mut self) -> Result<Identity> {
        Ok(self.connection.read("identity").await?.pop().unwrap_or_default())
    }

    /// Whether a run would do anything but report the site's positions.
    pub async fn has_work(&mut self, mail: &Mail) -> Result<bool> {
        let has_mail = !mail.folder.scan(Direction::ToSite, None)?.messages.is_empty();
        let has_other_run = self.stored_identity().await?.epoch != self.identity.epoch;
        Ok(self.connection.has_changes().await?
            || has_mail
            || has_other_run
            || self.reminder < millrace_model::time::now())
    }

    /// Fences off any other run.
    async fn take_over(&mut self, revise: impl FnOnce(&Identity) -> Result<Identity>) -> Result<()> {
        self.connection.begin().await?;
        self.identity = revise(&self.stored_identity().await?)?;
        self.identity.epoch += 1;
        self.connection.write("identity", [(String::new(), Some(&self.identity))]).await?;
        self.connection.commit().await
    }

    pub async fn status(mut self) -> Result<Report> {
        let mut report = Report::default();
        for (address, name) in self.identity.streams() {
            self.connection.stream = stream_id(&address.installation, &name);
            report.streams.push(StreamReport::read(&mut self.connection, &address).await?);
        }
        Ok(report)
    }

    /// With `speaks`, the site posts its positions even if nothing has changed.
    pub async fn sync(&mut self, mail: &Mail, speaks: bool) -> Result<Report> {
        let mut report = Report::default();
        self.take_over(|identity| identity.sort(mail, &mut report)).await?;
        self.reminder = i64::MAX;
        for address in self.identity.streams() {
            let mut stream = SiteStream::open(&self.database, address, self.identity.epoch, Some(mail)).await?;
            stream.sync(mail, speaks, &mut report).await?;
            self.reminder = self.reminder.min(stream.reminder());
        }
        if let Database::Sqlite(path) = &self.database {
            millrace_sqlite_sink::checkpoint(path).await?;
        }
        Ok(report)
    }

    /// First sends the `chosen` rejected transactions again, or with `is_for_good` forgets them.
    pub async fn review(&mut self, chosen: impl Fn(u64) -> bool, is_for_good: bool) -> Result<(Report, usize)> {
        let mut report = Report::default();
        let mut count = 0;
        self.take_over(|identity| Ok(identity.clone())).await?;
        for address in self.identity.streams() {
            let mut stream = SiteStream::open(&self.database, address, self.identity.epoch, None).await?;
            count += stream.review(&chosen, is_for_good).await?;
            report.streams.push(stream.report().await?);
        }
        Ok((report, count))
    }
}
