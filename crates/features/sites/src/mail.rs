//! The site's mailbox.

use millrace_mailbox::{Direction, Folder, Key};
use millrace_model::Result;

pub struct Mail {
    pub folder: Folder,
    pub key: Option<Key>,
    /// The destination that a new database is to be.
    pub site: Option<String>,
    /// The files have come from control itself, to make a database for another place. Nothing is posted.
    pub is_extract: bool,
}

impl Mail {
    pub(crate) fn scan(&self) -> Result<millrace_mailbox::Found> {
        let mut found = self.folder.scan(Direction::ToSite, self.key.as_ref())?;
        if self.is_extract {
            for message in &mut found.messages {
                message.doubt = None;
            }
        }
        Ok(found)
    }
}
