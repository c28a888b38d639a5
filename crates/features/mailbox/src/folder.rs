//! The mailbox's files. Both directions share it, and each end leaves the other's alone.
//!
//! The reader goes by a file's contents alone. The name tells the writer when the file can be deleted.

use std::{
    fs,
    io::{ErrorKind, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use millrace_model::{Fault, FaultCode, Result, printable};
use serde::{Deserialize, Serialize};

use crate::{
    Address, Aside, Direction, Header, Key, LARGEST_MESSAGE, Track,
    message::{MAGIC, Opened, may_go, seal},
};

const ASIDE: &str = "aside";
const MOST_ASIDE: usize = 100;
/// Up to this age, an unreadable file may still be being written.
const WRITING_TIME: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Folder(pub PathBuf);

pub struct MailMessage {
    pub name: String,
    pub header: Header,
    /// Why the signature is not accepted.
    pub doubt: Option<Aside>,
}

#[derive(Default)]
pub struct Found {
    /// In the order in which they are to be applied.
    pub messages: Vec<MailMessage>,
    /// Each unreadable file's name, the reason, and whether the file may still be completed.
    pub unreadable: Vec<(String, Aside, bool)>,
}

/// A file in an exchange over HTTP.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    pub name: String,
    pub bytes: u64,
}

/// The files that control has for a site, and those that it has begun to receive from the site.
#[derive(Serialize, Deserialize)]
pub struct Exchanged {
    pub destination: String,
    pub waiting: Vec<Listed>,
    pub arriving: Vec<Listed>,
}

/// The most that one request of an exchange carries.
pub const PIECE_BYTES: u64 = 256 << 10;

fn unless_gone<T>(outcome: std::io::Result<T>) -> std::io::Result<Option<T>> {
    outcome.map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}

/// Files only, and no link that could lead out of the folder.
fn files(folder: &Path) -> std::io::Result<Vec<String>> {
    let entries = unless_gone(fs::read_dir(folder))?.into_iter().flatten().flatten();
    let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    let mut names: Vec<String> = files.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}

fn stem(direction: Direction, address: &Address) -> String {
    let plain = |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c), "_");
    format!("{}{}.{}.", direction.prefix(), plain(&address.subscription), plain(&address.destination))
}

impl Folder {
    fn doing<T>(&self, outcome: std::io::Result<T>) -> Result<T> {
        outcome.map_err(|error| {
            Fault::new(
                FaultCode::StorageFailed,
                format!("the mailbox {} cannot be used: {error}", self.0.display()),
                "Check its permissions and free space.",
            )
        })
    }

    pub fn create(&self) -> Result<()> {
        self.doing(fs::create_dir_all(&self.0))
    }

    /// The folder's modification time, which changes when a file is added or removed.
    pub fn touched_at(&self) -> Option<SystemTime> {
        fs::metadata(&self.0).and_then(|metadata| metadata.modified()).ok()
    }

    fn content(&self, name: &str, direction: Direction) -> std::io::Result<Option<Vec<u8>>> {
        let Some(mut file) = unless_gone(fs::File::open(self.0.join(name)))? else { return Ok(None) };
        let mut bytes = Vec::new();
        (&mut file).take(MAGIC.len() as u64 + 2).read_to_end(&mut bytes)?;
        if !may_go(&bytes, direction) || bytes.len() < MAGIC.len() && !name.contains(direction.prefix()) {
            return Ok(None);
        }
        file.take(LARGEST_MESSAGE as u64).read_to_end(&mut bytes).map(|_| Some(bytes))
    }

    fn coming(&self, direction: Direction) -> Result<impl Iterator<Item = String>> {
        let names = self.doing(files(&self.0))?.into_iter();
        Ok(names.filter(move |name| !name.starts_with('.') && !name.starts_with(direction.other().prefix())))
    }

    /// The messages in this direction.
    pub fn scan(&self, direction: Direction, key: Option<&Key>) -> Result<Found> {
        let mut found = Found::default();
        for name in self.coming(direction)? {
            match self.doing(self.content(&name, direction))?.as_deref().map(Opened::new) {
                None => {}
                Some(Ok(opened)) => found.messages.push(MailMessage {
                    name,
                    doubt: opened.verify(direction, key).err(),
                    header: opened.header,
                }),
                Some(Err(why)) => {
                    let age = fs::metadata(self.0.join(&name))
                        .and_then(|metadata| metadata.modified())
                        .map(|at| at.elapsed());
                    found.unreadable.push((name, why, !matches!(age, Ok(Ok(age)) if age > WRITING_TIME)));
                }
            }
        }
        found
            .messages
            .sort_by_key(|MailMessage { header, .. }| (header.generation, header.start, header.end, header.written_at));
        Ok(found)
    }

    /// `None` if the file has gone or changed since it was scanned.
    pub fn body(&self, message: &MailMessage, direction: Direction, key: Option<&Key>) -> Result<Option<Vec<u8>>> {
        let content = self.doing(self.content(&message.name, direction))?;
        let opened = content.as_deref().and_then(|content| Opened::new(content).ok());
        Ok(opened
            .filter(|opened| {
                opened.header == message.header && (key.is_none() || opened.verify(direction, key).is_ok())
            })
            .and_then(|opened| opened.body()))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        self.doing(unless_gone(fs::remove_file(self.0.join(name)))).map(drop)
    }

    /// Moves a file to `aside/`, where only the newest are kept. Returns a line for the log.
    pub fn set_aside(&self, name: &str, why: &Aside) -> Result<String> {
        let folder = self.0.join(ASIDE);
        let short = name.chars().take(200).collect::<String>();
        self.doing(fs::create_dir_all(&folder))?;
        let kept = format!("{}.{}.{short}", millrace_model::time::now() / 1_000_000, why.word());
        if unless_gone(fs::rename(self.0.join(name), folder.join(kept))).is_err() {
            self.remove(name)?;
        }
        for old in self.doing(files(&folder))?.iter().rev().skip(MOST_ASIDE) {
            self.doing(unless_gone(fs::remove_file(folder.join(old))))?;
        }
        Ok(format!("set aside {}: {why}", printable(name)))
    }

    /// Writes a message and returns its file name. There is no fsync: the sender keeps the data until it is confirmed.
    pub fn post(&self, direction: Direction, header: &Header, body: &[u8], key: Option<&Key>) -> Result<String> {
        let Header { generation, resend, start: (start, part), end: (end, end_part), written_at, .. } = header;
        let stem = stem(direction, &header.address);
        let name = format!("{stem}{generation}.{resend}.{start:010}.{part:04}.{end}.{end_part}.{written_at}.mr");
        let draft = self.0.join(format!(".{stem}draft"));
        self.create()?;
        self.doing(
            fs::write(&draft, seal(direction, header, body, key)).and_then(|()| fs::rename(&draft, self.0.join(&name))),
        )?;
        Ok(name)
    }

    /// Removes this end's files that are confirmed or superseded. Returns how many are left.
    pub fn tidy(&self, direction: Direction, address: &Address, generation: u64, track: &Track) -> Result<usize> {
        let stem = stem(direction, address);
        let numbered = |name: String| {
            let numbers = name.strip_prefix(&stem)?.strip_suffix(".mr")?.split('.').map(|number| number.parse().ok());
            let numbers: [u64; 7] = numbers.collect::<Option<Vec<_>>>()?.try_into().ok()?;
            Some((name, numbers))
        };
        let posted: Vec<_> = self.doing(files(&self.0))?.into_iter().filter_map(numbered).collect();
        let newest = posted.iter().map(|(_, [.., written_at])| *written_at).max();
        let mut left = 0;
        for (name, [file_generation, resend, start, part, end, end_part, written_at]) in posted {
            let is_wanted = match (start, part) == (end, end_part) {
                true => Some(written_at) == newest,
                false => (end, end_part) > track.confirmed && resend == track.resend,
            };
            if is_wanted && file_generation == generation { left += 1 } else { self.remove(&name)? }
        }
        Ok(left)
    }

    /// Whether a name from the other end of an exchange is that of a message in this direction, and no path.
    pub fn is_name(name: &str, direction: Direction) -> bool {
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        is_plain && name.len() <= 240 && name.starts_with(direction.prefix()) && name.ends_with(".mr")
    }

    /// The whole files, or those that have begun to arrive.
    pub fn list(&self, direction: Direction, is_whole: bool) -> Result<Vec<Listed>> {
        let listed = |file: String| {
            let name = if is_whole { &file } else { file.strip_prefix('.')? };
            Some(Listed { name: name.into(), bytes: fs::metadata(self.0.join(&file)).ok()?.len() })
        };
        Ok(self
            .doing(files(&self.0))?
            .into_iter()
            .filter_map(listed)
            .filter(|file| Self::is_name(&file.name, direction))
            .collect())
    }

    pub fn piece(&self, name: &str, from: u64, most: u64) -> Result<Option<Vec<u8>>> {
        let read = |mut file: fs::File| {
            let mut bytes = Vec::new();
            file.seek(SeekFrom::Start(from)).and_then(|_| file.take(most).read_to_end(&mut bytes)).map(|_| bytes)
        };
        let is_file = fs::symlink_metadata(self.0.join(name)).is_ok_and(|metadata| metadata.is_file());
        self.doing(unless_gone(fs::File::open(self.0.join(name)).and_then(read))).map(|bytes| bytes.filter(|_| is_file))
    }

    /// Adds a piece to a file that is arriving, if it is the next. Returns how many of its bytes are here.
    pub fn add_piece(&self, file: &Listed, from: u64, piece: &[u8]) -> Result<u64> {
        let path = self.0.join(format!(".{}", file.name));
        let add = || -> std::io::Result<u64> {
            let mut arriving = fs::OpenOptions::new().create(true).append(true).open(&path)?;
            arriving.lock()?;
            if arriving.metadata()?.len() == from && from + piece.len() as u64 <= file.bytes {
                arriving.write_all(piece)?;
            }
            let length = arriving.metadata()?.len();
            if length >= file.bytes {
                fs::rename(&path, self.0.join(&file.name))?;
            }
            Ok(length)
        };
        self.create().and_then(|()| self.doing(add()))
    }
}
