//! Connection URLs, which may hold passwords and references to secrets.

use std::{fmt, ops::Range};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::Result;

pub(crate) const MASK: &str = "****";
const REFERENCE: &str = "${secret:";

/// Looks up the value of `${secret:NAME}`.
pub trait Secrets: Send + Sync {
    fn get(&self, name: &str) -> Result<String>;

    /// The URL with the password that this process has been given for it, and that is in no definition.
    fn complete(&self, _url: &Url) -> Option<&Url> {
        None
    }
}

/// What a URL leads to. Whoever connects matches every one, so a new kind cannot be taken for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UrlKind {
    Postgres,
    MySql,
    Sqlite,
    Kafka,
    File,
    Mailbox,
    Null,
}

#[derive(PartialEq)]
enum Holds {
    Tables,
    Messages,
    Neither,
}

impl UrlKind {
    fn holds(self) -> Holds {
        match self {
            Self::Postgres | Self::MySql | Self::Sqlite => Holds::Tables,
            Self::Kafka | Self::File => Holds::Messages,
            Self::Mailbox | Self::Null => Holds::Neither,
        }
    }

    /// Whether such a URL names a file or folder in `--files-dir`.
    fn is_among_files(self) -> bool {
        match self {
            Self::Sqlite | Self::File | Self::Mailbox => true,
            Self::Postgres | Self::MySql | Self::Kafka | Self::Null => false,
        }
    }
}

/// Prints masked. It serializes in full, for the store: call [`Url::masked`] for replies.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Url(String);

impl Url {
    const LONGEST: usize = 4096;

    /// In lower case.
    pub fn scheme(&self) -> String {
        self.0.split(':').next().unwrap_or_default().to_ascii_lowercase()
    }

    pub fn kind(&self) -> Option<UrlKind> {
        Some(match self.scheme().as_str() {
            "postgres" | "postgresql" => UrlKind::Postgres,
            "mysql" | "mariadb" => UrlKind::MySql,
            "sqlite" => UrlKind::Sqlite,
            "kafka" => UrlKind::Kafka,
            "file" => UrlKind::File,
            "mailbox" => UrlKind::Mailbox,
            _ if self.0.eq_ignore_ascii_case("null:") => UrlKind::Null,
            _ => return None,
        })
    }

    pub fn is_postgres(&self) -> bool {
        self.kind() == Some(UrlKind::Postgres)
    }

    pub fn is_kafka(&self) -> bool {
        self.kind() == Some(UrlKind::Kafka)
    }

    pub fn is_mailbox(&self) -> bool {
        self.kind() == Some(UrlKind::Mailbox)
    }

    pub fn is_database(&self) -> bool {
        self.kind().is_some_and(|kind| kind.holds() == Holds::Tables)
    }

    pub fn is_for_consumers(&self) -> bool {
        self.kind().is_some_and(|kind| kind.holds() == Holds::Messages)
    }

    /// The folder of a well-formed `mailbox:` URL.
    pub fn mailbox(&self) -> Option<&str> {
        self.file_name().filter(|_| self.is_mailbox())
    }

    /// The brokers of a well-formed `kafka://` URL.
    pub fn brokers(&self) -> Option<&str> {
        let brokers = self.0.split_once("://").filter(|_| self.is_kafka())?.1.trim_end_matches('/');
        let is_broker = |broker: &str| !broker.trim().is_empty() && !broker.contains(['/', '@', '?', '$']);
        brokers.split(',').all(is_broker).then_some(brokers)
    }

    /// The file name of a well-formed `file:`, `sqlite:` or `mailbox:` URL. It cannot lead out of its folder.
    pub fn file_name(&self) -> Option<&str> {
        let name = self.0.split_once(':').filter(|_| self.kind().is_some_and(UrlKind::is_among_files))?.1;
        let is_plain = name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c)) && !name.starts_with('.');
        (is_plain && (1..=200).contains(&name.len())).then_some(name)
    }

    /// The user before the `@`, or in the parameter `user`.
    pub fn user(&self) -> Option<String> {
        let shown = mask(&self.0);
        let (address, query) = shown.split_once('?').unwrap_or((&shown, ""));
        let login = address.split_once("://")?.1.rsplit_once('@').and_then(|(login, _)| login.split(':').next());
        let user = query.split('&').find_map(|pair| pair.strip_prefix("user=")).or(login)?;
        Some(percent_decode_str(user).decode_utf8_lossy().into_owned()).filter(|user| user != "*")
    }

    pub fn masked(&self) -> Url {
        Url(mask(&self.0))
    }

    /// References to secrets stay.
    pub fn without_password(&self) -> Url {
        let mut text = self.0.clone();
        for range in literal_passwords(&self.0).rev() {
            let colon = usize::from(text[..range.start].ends_with(':'));
            text.replace_range(range.start - colon..range.end, "");
        }
        Url(text)
    }

    /// Whether a password has been replaced by the mask, as in an export.
    pub fn has_mask(&self) -> bool {
        passwords(&self.0).into_iter().any(|range| &self.0[range] == MASK)
    }

    /// The text to connect with. Secrets are percent-encoded, so they may hold any character.
    pub fn resolve(&self, secrets: &dyn Secrets) -> Result<String> {
        let mut out = String::new();
        let mut rest = secrets.complete(self).unwrap_or(self).0.as_str();
        while let Some((before, name, after)) = split_reference(rest) {
            out.push_str(before);
            out.extend(utf8_percent_encode(&secrets.get(name)?, NON_ALPHANUMERIC));
            rest = after;
        }
        Ok(out + rest)
    }
}

pub(crate) fn split_reference(text: &str) -> Option<(&str, &str, &str)> {
    let (before, rest) = text.split_once(REFERENCE)?;
    let (name, after) = rest.split_once('}')?;
    let valid = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    (!name.is_empty() && name.chars().all(valid)).then_some((before, name, after))
}

/// Where passwords stand, in order. Generous, because one may hold an unescaped `@`, `/` or `?`.
fn passwords(text: &str) -> Vec<Range<usize>> {
    let mut found: Vec<Range<usize>> = Vec::new();
    for (at, key) in text.to_ascii_lowercase().match_indices("password") {
        let Some(value) = text[at + key.len()..].trim_start().strip_prefix('=') else { continue };
        // Only in a URL is it known where the value ends.
        let start = text.len() - value.len();
        let end = value.find('&').filter(|_| text[..at].contains("://"));
        if found.last().is_none_or(|last| last.end <= at) {
            found.push(start..end.map_or(text.len(), |end| start + end));
        }
    }
    let user = text.find("://").map_or(0, |at| at + 3);
    let outside = |at: &usize| !found.iter().any(|range| range.contains(at));
    let is_reference = |at: &usize| text[..=*at].ends_with(REFERENCE);
    let colon = text.match_indices(':').map(|(at, _)| at).find(|at| *at >= user && !is_reference(at));
    let host = text.rmatch_indices('@').map(|(at, _)| at).find(outside);
    if let (Some(colon), Some(host)) = (colon, host)
        && colon < host
    {
        found.retain(|range| range.start > host);
        found.insert(0, colon + 1..host);
    }
    found
}

/// Where passwords stand, without those that are references to secrets.
fn literal_passwords(text: &str) -> impl DoubleEndedIterator<Item = Range<usize>> {
    passwords(text).into_iter().filter(|range| !matches!(split_reference(&text[range.clone()]), Some(("", _, ""))))
}

/// Hides the passwords in any text that may be a URL. References to secrets stay.
pub fn mask(text: &str) -> String {
    let mut out = text.to_owned();
    for range in literal_passwords(text).rev() {
        out.replace_range(range, MASK);
    }
    out
}

impl TryFrom<String> for Url {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.len() > Self::LONGEST {
            return Err(format!("a URL has at most {} bytes", Self::LONGEST));
        }
        if text.trim().contains(char::is_control) {
            return Err("a URL cannot hold line breaks or other control characters".into());
        }
        let mut rest = text.as_str();
        while let Some((_, _, after)) = split_reference(rest).filter(|part| !part.0.contains("${")) {
            rest = after;
        }
        if rest.contains("${") {
            return Err("write a secret as ${secret:NAME}, with letters, digits, _ and - in NAME".into());
        }
        let is_pairs = text.split_once('=').is_some_and(|(key, _)| is_keyword(key.trim()));
        Ok(Self(if is_pairs { from_pairs(&text)? } else { text.trim().to_owned() }))
    }
}

fn is_keyword(word: &str) -> bool {
    !word.is_empty() && word.chars().all(|c| c.is_ascii_alphabetic() || c == '_')
}

/// libpq's `host=db dbname='my shop'` as a URL. Errors repeat none of it.
fn from_pairs(text: &str) -> Result<String, &'static str> {
    const KEPT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b',').remove(b'*');
    let mut rest = text.trim();
    let mut pairs = Vec::new();
    while !rest.is_empty() {
        let pair = rest.split_once('=').filter(|(key, _)| is_keyword(key.trim()));
        let (key, after) =
            pair.ok_or("write key=value with spaces between, and a value that has spaces in single quotes")?;
        let is_quoted = after.trim_start().starts_with('\'');
        let mut value = String::new();
        let mut chars = after.trim_start()[usize::from(is_quoted)..].chars();
        loop {
            match chars.next() {
                Some('\\') => value.extend(chars.next()),
                Some('\'') if is_quoted => break,
                None if is_quoted => return Err("a single quote is not closed"),
                Some(c) if is_quoted || !c.is_whitespace() => value.push(c),
                _ => break,
            }
        }
        if !is_quoted && value.split_once(';').is_some_and(|(_, more)| more.contains('=')) {
            return Err(
                "put spaces between its keys, not semicolons, and a value that has both ; and = in single quotes",
            );
        }
        let is_reference = matches!(split_reference(&value), Some(("", _, "")));
        let value = if is_reference { value } else { utf8_percent_encode(&value, KEPT).to_string() };
        pairs.push(format!("{}={value}", key.trim().to_ascii_lowercase()));
        rest = chars.as_str().trim_start();
    }
    Ok(format!("postgres://?{}", pairs.join("&")))
}

impl From<Url> for String {
    fn from(url: Url) -> String {
        url.0
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&mask(&self.0))
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_and_values_become_a_url_whose_password_is_hidden() {
        let read = |text: &str| Url::try_from(text.to_owned());
        let url = read(r" Host = db1,db2 user=u password='a b&\'@:/\\' dbname=${secret:name}").unwrap();
        assert_eq!(url.0, "postgres://?host=db1,db2&user=u&password=a%20b%26%27%40%3A%2F%5C&dbname=${secret:name}");
        assert_eq!(url.to_string(), "postgres://?host=db1,db2&user=u&password=****&dbname=${secret:name}");
        assert_eq!(url.user().as_deref(), Some("u"));
        for text in ["password='hunter", "password=a hunter", "Host=h;Password=hunter"] {
            assert!(!read(text).unwrap_err().contains("hunter"));
        }
        assert!(!mask("url = \"host=h password = a&hunter\"").contains("hunter"));
    }

    #[test]
    fn passwords_are_masked_however_they_are_written() {
        for (url, shown) in [
            ("postgres://u:pw@h:1/d", "postgres://u:****@h:1/d"),
            ("postgres://u:p@/w?:#@h/d", "postgres://u:****@h/d"),
            ("postgres://u@h:1/d", "postgres://u@h:1/d"),
            ("postgres://h:1/d?password=p@w&a=b", "postgres://h:1/d?password=****&a=b"),
            ("postgres://u:${secret:a}@h/d", "postgres://u:${secret:a}@h/d"),
            ("postgres://${secret:u}:pw@h/d", "postgres://${secret:u}:****@h/d"),
            ("host=h password=pw", "host=h password=****"),
            ("u:pw@h/d", "u:****@h/d"),
            ("postgres://h/d?Password=pw", "postgres://h/d?Password=****"),
        ] {
            assert_eq!(mask(url), shown);
        }
    }

    #[test]
    fn a_secret_may_hold_any_character() {
        struct Odd;
        impl Secrets for Odd {
            fn get(&self, _: &str) -> Result<String> {
                Ok("a@b/%".into())
            }
        }
        let url = Url::try_from("postgres://u:${secret:shop}@h/d".to_owned()).unwrap();
        assert_eq!(url.resolve(&Odd).unwrap(), "postgres://u:a%40b%2F%25@h/d");
    }

    #[test]
    fn malformed_references_are_refused() {
        for url in ["postgres://u:${shop}@h", "postgres://u:${secret:../x}@h", "x${a}${secret:b}"] {
            assert!(Url::try_from(url.to_owned()).is_err(), "{url}");
        }
    }
}
