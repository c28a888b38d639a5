//! Transfers a mailbox's files over HTTP. An interrupted transfer resumes where it stopped.

use millrace_mailbox::{Direction, Exchanged, Folder, Listed, PIECE_BYTES};
use reqwest::{Method, RequestBuilder};

use crate::{
    exit::Outcome,
    operate::{CallError, Client},
};

pub(crate) struct Exchange {
    pub client: Client,
    /// Set when an operator only copies the mailbox, and leaves its files in place.
    pub is_copy: bool,
    pub destination: Option<String>,
}

fn listed_bytes(listed: &[Listed], file: &Listed) -> u64 {
    listed.iter().find(|entry| entry.name == file.name).map_or(0, |entry| entry.bytes)
}

impl Exchange {
    fn request(&self, method: Method, file: &str) -> RequestBuilder {
        let path = format!("{}mailbox/{file}", if self.is_copy { "v1/" } else { "" });
        self.client.at(method, path.trim_end_matches('/')).query(&[("destination", &self.destination)])
    }

    async fn fetch(&self, folder: &Folder, file: &Listed, mut from: u64) -> Outcome {
        loop {
            let piece = match self.client.bytes(self.request(Method::GET, &file.name).query(&[("from", from)])).await {
                // A newer file has replaced this one.
                Err(CallError::Refused(problem)) if problem.status == 404 => return Ok(()),
                piece => piece?,
            };
            let before = from;
            from = folder.add_piece(file, from, &piece)?;
            if from >= file.bytes || from == before {
                break;
            }
        }
        if !self.is_copy {
            self.client.bytes(self.request(Method::DELETE, &file.name)).await?;
        }
        Ok(())
    }

    async fn send(&self, folder: &Folder, file: &Listed, mut from: u64) -> Outcome {
        while let Some(piece) = folder.piece(&file.name, from, PIECE_BYTES)? {
            let request = self.request(Method::PUT, &file.name).query(&[("from", from), ("bytes", file.bytes)]);
            let before = std::mem::replace(&mut from, self.client.call(request.body(piece)).await?);
            if from >= file.bytes || from == before {
                return Ok(folder.remove(&file.name)?);
            }
        }
        Ok(())
    }

    /// Sends the site's files and, if it `fetches`, takes the head office's.
    pub(crate) async fn run(&mut self, folder: &Folder, fetches: bool) -> Outcome {
        let Exchanged { destination, mut waiting, arriving } = self.client.call(self.request(Method::GET, "")).await?;
        self.destination = Some(destination);
        for file in folder.list(Direction::ToOffice, true)? {
            self.send(folder, &file, listed_bytes(&arriving, &file)).await?;
        }
        waiting.retain(|file| Folder::is_name(&file.name, Direction::ToSite));
        let partial_files = folder.list(Direction::ToSite, false)?;
        for stale in partial_files.iter().filter(|file| listed_bytes(&waiting, file) == 0) {
            folder.remove(&format!(".{}", stale.name))?;
        }
        for file in waiting.iter().filter(|_| fetches) {
            self.fetch(folder, file, listed_bytes(&partial_files, file)).await?;
        }
        Ok(())
    }
}
