//! A folder as an outlet: numbered files of one message a line, to which lines are only ever added.
//!
//! Lines are staged in a hidden folder. Renaming its `state` commits them, and they are then added to the
//! visible file. A crash between the two leaves the staged lines, and the next claim adds what is missing.

use std::{
    fs::{
        File, TryLockError, {self},
    },
    io::{
        Seek, SeekFrom, Write, {self},
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use async_trait::async_trait;
use millrace_config::Format;
use millrace_formats::{Author, Records};
use millrace_model::{Fault, FaultCode, Result};
use serde::{Deserialize, Serialize};

use crate::{
    Outlet,
    saved::{Entries, PROGRESS, Updates, unreadable},
};

const USUAL_FILE_BYTES: u64 = 64_000_000;

#[derive(Clone, Default, Serialize, Deserialize)]
struct State {
    /// Names this commit's staged lines.
    commit: u64,
    /// The number of the file that they go to, and its length before them.
    file: u64,
    length: u64,
    /// The commit that last changed the other entries, and names their file.
    entries: u64,
    /// The JSON of the `PROGRESS` entry.
    standing: Option<String>,
}

struct Folder {
    visible: PathBuf,
    hidden: PathBuf,
    /// What a file's name has before and after its number.
    name: (String, &'static str),
    file_bytes: u64,
    lock: Option<File>,
    state: State,
    staged: Option<File>,
}

pub(crate) struct Files(Arc<Mutex<Folder>>);

fn absent_is_fine(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn write_synced(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    file.sync_data()
}

impl Folder {
    fn file(&self, number: u64) -> PathBuf {
        self.visible.join(format!("{}{number:010}{}", self.name.0, self.name.1))
    }

    fn hidden_file(&self, kind: &str, commit: u64) -> PathBuf {
        self.hidden.join(format!("{kind}-{commit}"))
    }

    fn highest_number(&self) -> io::Result<u64> {
        let number = |name: &str| name.strip_prefix(&self.name.0)?.strip_suffix(self.name.1)?.parse().ok();
        Ok(fs::read_dir(&self.visible)?
            .flatten()
            .filter_map(|entry| number(entry.file_name().to_str()?))
            .max()
            .unwrap_or(0))
    }

    fn claim(&mut self) -> io::Result<Entries> {
        fs::create_dir_all(&self.hidden)?;
        let lock = File::create(self.hidden.join("lock"))?;
        lock.try_lock().map_err(|error: TryLockError| io::Error::from(error))?;
        self.lock = Some(lock);
        let state = self.hidden.join("state");
        self.state = if state.try_exists()? { serde_json::from_slice(&fs::read(state)?)? } else { State::default() };
        self.append_committed()?;
        let mut entries = if self.state.entries > 0 {
            serde_json::from_slice(&fs::read(self.hidden_file("entries", self.state.entries))?)?
        } else {
            Entries::new()
        };
        entries.extend(self.state.standing.clone().map(|json| (PROGRESS.into(), json)));
        Ok(entries)
    }

    fn stage(&mut self, lines: &[u8]) -> io::Result<()> {
        let file = match self.staged.take() {
            Some(file) => file,
            None => File::create(self.hidden_file("lines", self.state.commit + 1))?,
        };
        self.staged.insert(file).write_all(lines)
    }

    /// Adds those of the committed lines that their file lacks.
    fn append_committed(&self) -> io::Result<()> {
        let staged = self.hidden_file("lines", self.state.commit);
        let visible = self.file(self.state.file);
        if !staged.try_exists()? {
            return Ok(());
        }
        let mut lines = File::open(&staged)?;
        let mut file = File::options().append(true).create(true).open(visible)?;
        lines.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(self.state.length)))?;
        io::copy(&mut lines, &mut file)?;
        file.sync_data()?;
        if self.state.length == 0 {
            File::open(&self.visible)?.sync_all()?;
        }
        fs::remove_file(staged)
    }

    /// `entries` are given if any but the progress entry has changed.
    fn commit(&mut self, progress: Option<String>, entries: Option<Entries>) -> io::Result<()> {
        let mut state = State { commit: self.state.commit + 1, standing: progress, ..self.state.clone() };
        match self.staged.take() {
            Some(staged) => {
                staged.sync_data()?;
                // A reader may have taken the newest file away.
                let length = fs::metadata(self.file(state.file))
                    .map(|found| found.len())
                    .ok()
                    .filter(|length| *length < self.file_bytes);
                (state.file, state.length) = match length {
                    Some(length) => (state.file, length),
                    None => (state.file.max(self.highest_number()?) + 1, 0),
                };
            }
            None => absent_is_fine(fs::remove_file(self.hidden_file("lines", state.commit)))?,
        }
        if let Some(entries) = entries {
            state.entries = state.commit;
            write_synced(&self.hidden_file("entries", state.commit), &entries)?;
        }
        write_synced(&self.hidden.join("next"), &state)?;
        fs::rename(self.hidden.join("next"), self.hidden.join("state"))?;
        File::open(&self.hidden)?.sync_all()?;
        let earlier = std::mem::replace(&mut self.state, state).entries;
        if earlier != self.state.entries {
            absent_is_fine(fs::remove_file(self.hidden_file("entries", earlier)))?;
        }
        self.append_committed()
    }
}

impl Files {
    pub(crate) fn new(visible: PathBuf, author: &Author) -> Self {
        let name = (
            format!("{}-", author.subscription),
            if author.settings.format == Format::Xml { ".xml" } else { ".jsonl" },
        );
        let hidden = visible.join(format!(".millrace-{}", author.stream));
        let file_bytes = author.settings.max_file_bytes.map_or(USUAL_FILE_BYTES, |size| size.0);
        Self(Arc::new(Mutex::new(Folder {
            visible,
            hidden,
            name,
            file_bytes,
            lock: None,
            state: State::default(),
            staged: None,
        })))
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Folder) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.0.clone();
        let done = tokio::task::spawn_blocking(move || {
            let mut folder = folder.lock().unwrap_or_else(PoisonError::into_inner);
            work(&mut folder).map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock => FaultCode::Superseded
                    .fault(format!("another process is still writing this stream to {}", folder.visible.display())),
                io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => unreadable(),
                _ => Fault::new(
                    FaultCode::StorageFailed,
                    format!("cannot write to {}: {error}", folder.visible.display()),
                    "Free disk space for that folder and let Millrace write to it, or choose another with --files-dir.",
                ),
            })
        });
        done.await.map_err(Fault::interrupted)?
    }
}

#[async_trait]
impl Outlet for Files {
    async fn claim(&mut self) -> Result<Entries> {
        self.run(Folder::claim).await
    }

    async fn send(&mut self, records: &Records) -> Result<()> {
        let lines =
            records.iter().flat_map(|record| [record.value.unwrap_or_default(), b"\n"]).collect::<Vec<_>>().concat();
        if lines.is_empty() { Ok(()) } else { self.run(move |folder| folder.stage(&lines)).await }
    }

    async fn commit(&mut self, updates: &Updates, all: &Entries) -> Result<()> {
        let progress = all.get(PROGRESS).cloned();
        let entries = updates.iter().any(|(name, _)| name != PROGRESS).then(|| all.clone());
        self.run(|folder| folder.commit(progress, entries)).await
    }

    async fn roll_back(&mut self) -> Result<()> {
        self.run(|folder| {
            folder.staged = None;
            Ok(())
        })
        .await
    }

    async fn release(&mut self) -> Result<()> {
        self.run(|folder| {
            if folder.hidden.try_exists()? {
                folder.claim().and_then(|_| fs::remove_dir_all(&folder.hidden))
            } else {
                Ok(())
            }
        })
        .await
    }
}
