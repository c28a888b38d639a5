//! The format of a message file. No I/O.
//!
//! A file is `"MRMAIL"`, the format version, the direction, its whole length and a CRC-32 of the rest (4 bytes each,
//! big-endian), an HMAC-SHA-256 of the direction and the rest or 32 zeros, the header's length, the header as JSON,
//! and the body as an LZ4 block.

use bytes::{Buf, BufMut};
use hmac::{Hmac, KeyInit, Mac};
use millrace_config::Upload;
use millrace_model::{Id, Selection, rule::DdlRules};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::Aside;

pub(crate) const MAGIC: &[u8] = b"MRMAIL";
const VERSION: u8 = 1;
const CHECKED_FROM: usize = MAGIC.len() + 10;
const SIGNATURE: usize = 32;
/// The size limit of a message, which also applies before compression.
pub const LARGEST_MESSAGE: usize = 256 << 20;

/// A position, and the number of a part at that position.
pub type Point = (u64, u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    ToSite,
    ToOffice,
}

impl Direction {
    pub fn other(self) -> Self {
        if self == Self::ToSite { Self::ToOffice } else { Self::ToSite }
    }

    pub(crate) fn prefix(self) -> &'static str {
        if self == Self::ToSite { "to-site." } else { "to-office." }
    }
}

#[derive(Clone)]
pub struct Key(Hmac<Sha256>);

impl Key {
    pub fn new(text: &str) -> Self {
        let text = text.trim_start_matches('\u{feff}').trim();
        Self(Hmac::new_from_slice(text.as_bytes()).expect("HMAC takes a key of any length"))
    }

    /// The token that lets a site exchange files with control. It cannot be used to sign a file.
    pub fn token(&self) -> String {
        hex::encode(self.0.clone().chain_update("exchange").finalize().into_bytes())
    }

    fn signer(&self, direction: Direction, signed: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update([direction as u8]).chain_update(signed)
    }
}

/// The stream that a message belongs to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Address {
    pub installation: Id,
    pub destination: String,
    pub subscription: String,
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&millrace_model::printable(&format!("{}/{}", self.subscription, self.destination)))
    }
}

/// What a site needs of its definitions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SiteTerms {
    /// The folder's name at the head office.
    pub mailbox: String,
    pub selection: Selection,
    pub ddl: DdlRules,
    pub trusted_owners: Vec<String>,
    pub upload: Upload,
    /// All subscriptions that go to this site.
    pub subscriptions: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SiteNews {
    /// The site knows the outcome of its changes up to this number.
    pub settled: u64,
    /// The tables that the site needs loaded, with a number that rises when there are more.
    pub wants: (u64, Vec<u32>),
    pub trouble: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub address: Address,
    /// Rises with each reset, which counts the head office's positions from 0 again.
    pub generation: u64,
    /// The site's database, whose changes have their own numbers.
    pub copy: Option<Id>,
    pub resend: u64,
    /// In a message without data, `start` and `end` are both where the last message ended.
    pub start: Point,
    pub end: Point,
    /// The position up to which the sender has had confirmation, and so no longer has the data.
    pub keeps_from: u64,
    /// What the sender has received. `asks` is the resend count that the sender expects.
    pub confirms: Point,
    pub confirms_digest: Option<u32>,
    pub asks: u64,
    pub written_at: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terms: Option<SiteTerms>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub news: Option<SiteNews>,
}

pub(crate) fn seal(direction: Direction, header: &Header, body: &[u8], key: Option<&Key>) -> Vec<u8> {
    let json = serde_json::to_vec(header).expect("a header has only string keys");
    let signed = [&(json.len() as u32).to_be_bytes(), &json[..], &lz4_flex::compress_prepend_size(body)].concat();
    let signature = key.map_or([0; SIGNATURE], |key| key.signer(direction, &signed).finalize().into_bytes().into());
    let checked = [&signature[..], &signed].concat();
    let mut out = [MAGIC, &[VERSION, direction as u8]].concat();
    out.put_u32((CHECKED_FROM + checked.len()) as u32);
    out.put_u32(crc32fast::hash(&checked));
    [out, checked].concat()
}

/// Whether a file that begins with `start` is a message in this direction, or may grow into one.
pub(crate) fn may_go(start: &[u8], direction: Direction) -> bool {
    start.iter().zip(MAGIC).all(|(byte, expected)| byte == expected)
        && start.get(MAGIC.len() + 1).is_none_or(|byte| *byte == direction as u8)
}

/// A whole message, whose signature has yet to be checked.
pub(crate) struct Opened<'a> {
    pub header: Header,
    signature: &'a [u8],
    signed: &'a [u8],
    packed: &'a [u8],
}

impl<'a> Opened<'a> {
    pub(crate) fn new(file: &'a [u8]) -> Result<Self, Aside> {
        let mut rest =
            file.strip_prefix(MAGIC).filter(|_| file.len() >= CHECKED_FROM + SIGNATURE).ok_or(Aside::CutShort)?;
        let version = rest.get_u8();
        let _direction = rest.get_u8();
        let length = rest.get_u32();
        let checksum = rest.get_u32();
        if file.len() < length as usize {
            return Err(Aside::CutShort);
        } else if checksum != crc32fast::hash(rest) {
            return Err(Aside::Damaged);
        } else if version > VERSION {
            return Err(Aside::NewerFormat(version));
        }
        let (signature, signed) = rest.split_at(SIGNATURE);
        let (length, rest) = signed.split_first_chunk().ok_or(Aside::Damaged)?;
        let (json, packed) = rest.split_at_checked(u32::from_be_bytes(*length) as usize).ok_or(Aside::Damaged)?;
        let header: Header = serde_json::from_slice(json).map_err(|_| Aside::Damaged)?;
        let numbers = [
            header.resend,
            header.asks,
            header.end.0,
            header.end.1,
            header.start.1,
            header.confirms.0,
            header.confirms.1,
        ];
        let is_sound = header.start <= header.end && numbers.iter().all(|number| *number < 1 << 62);
        is_sound.then_some(Self { header, signature, signed, packed }).ok_or(Aside::Damaged)
    }

    pub(crate) fn verify(&self, direction: Direction, key: Option<&Key>) -> Result<(), Aside> {
        match key {
            Some(key) => {
                key.signer(direction, self.signed).verify_slice(self.signature).map_err(|_| Aside::WrongSignature)
            }
            None if self.signature == [0; SIGNATURE] => Ok(()),
            None => Err(Aside::NeedsKey),
        }
    }

    pub(crate) fn body(&self) -> Option<Vec<u8>> {
        let (size, block) = lz4_flex::block::uncompressed_size(self.packed).ok()?;
        (size <= LARGEST_MESSAGE).then(|| lz4_flex::decompress(block, size).ok())?
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Track, track::tests::address};

    #[test]
    fn a_file_that_is_cut_changed_or_signed_by_another_is_refused() {
        let key = Key::new("k");
        let header = Track::default().header(address(), 1, None, (1, 0));
        let file = seal(Direction::ToSite, &header, b"rows", Some(&key));
        let opened = Opened::new(&file).unwrap();
        assert_eq!((&opened.header, opened.body().unwrap()), (&header, b"rows".to_vec()));
        assert_eq!(opened.verify(Direction::ToSite, Some(&Key::new("\u{feff}k\r\n"))), Ok(()));
        assert_eq!(opened.verify(Direction::ToOffice, Some(&key)), Err(Aside::WrongSignature));
        assert_eq!(opened.verify(Direction::ToSite, Some(&Key::new("other"))), Err(Aside::WrongSignature));
        assert_eq!(opened.verify(Direction::ToSite, None), Err(Aside::NeedsKey));
        let unsigned = seal(Direction::ToSite, &header, b"rows", None);
        assert_eq!(Opened::new(&unsigned).unwrap().verify(Direction::ToSite, Some(&key)), Err(Aside::WrongSignature));
        for at in 0..file.len() {
            assert_eq!(Opened::new(&file[..at]).err(), Some(Aside::CutShort));
            let mut changed = file.clone();
            changed[at] ^= 4;
            assert!(at < CHECKED_FROM || Opened::new(&changed).err() == Some(Aside::Damaged));
        }
    }
}
