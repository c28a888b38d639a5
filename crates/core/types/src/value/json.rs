//! Writing JSON piece by piece.

use std::io::Write;

use base64::{Engine, prelude::BASE64_STANDARD};

/// Escaped as Java's Jackson does it, so that Debezium's keys have the same bytes.
pub fn string(text: &[u8], out: &mut Vec<u8>) {
    const FIRST_OF_FOUR_BYTES: u8 = 0xF0;
    let text = String::from_utf8_lossy(text);
    let mut rest = &*text;
    out.push(b'"');
    while let Some(at) =
        rest.bytes().position(|byte| !(b' '..FIRST_OF_FOUR_BYTES).contains(&byte) || byte == b'"' || byte == b'\\')
    {
        out.extend_from_slice(&rest.as_bytes()[..at]);
        let mut chars = rest[at..].chars();
        match chars.next().unwrap_or_default() {
            c @ ('"' | '\\') => out.extend([b'\\', c as u8]),
            c @ ('\u{8}'..='\n' | '\u{c}' | '\r') => out.extend([b'\\', b"btn fr"[c as usize - 8]]),
            c => {
                for unit in c.encode_utf16(&mut [0; 2]).iter() {
                    _ = write!(out, "\\u{unit:04X}");
                }
            }
        }
        rest = chars.as_str();
    }
    out.extend_from_slice(rest.as_bytes());
    out.push(b'"');
}

pub fn quoted(text: &str) -> String {
    let mut out = Vec::new();
    string(text.as_bytes(), &mut out);
    String::from_utf8_lossy(&out).into_owned()
}

pub fn integer(number: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

pub fn base64(bytes: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    out.extend_from_slice(BASE64_STANDARD.encode(bytes).as_bytes());
    out.push(b'"');
}

/// The bytes of a `bytea` in its text form.
pub fn unhex(text: &[u8]) -> Option<Vec<u8>> {
    hex::decode(text.strip_prefix(b"\\x")?).ok()
}

/// Puts a comma before all but the first thing in a list or an object.
pub fn separate(out: &mut Vec<u8>) {
    if !matches!(out.last(), None | Some(b'[' | b'{' | b':')) {
        out.push(b',');
    }
}
