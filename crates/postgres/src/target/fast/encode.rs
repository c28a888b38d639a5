//! Rows as the server reads them: a column as an array, or all as COPY's text.

use bytes::{BufMut, Bytes, BytesMut};
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use super::{sets::SetRow, sql::Input};
use crate::target::copy::PIECE_BYTES;

/// One input of all rows, as a `text[]`.
pub struct Array<'r>(pub &'r [SetRow<'r, 'r>], pub Input);

impl std::fmt::Debug for Array<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} values", self.0.len())
    }
}

impl ToSql for Array<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        let (Self(rows, input), dimensions, may_hold_nulls, lower_bound) = (self, 1, 1, 1);
        [dimensions, may_hold_nulls, Type::TEXT.oid(), rows.len() as u32, lower_bound].into_iter().for_each(|word| out.put_u32(word));
        for row in *rows {
            let copies;
            let text = match *input {
                Input::Identity(column) => row.identity[column].text(),
                Input::New(column) => row.new[column].text(),
                Input::Copies => {
                    copies = row.copies.to_string();
                    Some(copies.as_bytes())
                }
            };
            out.put_i32(text.map_or(-1, |text| text.len() as i32));
            out.put_slice(text.unwrap_or_default());
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

/// These columns of the rows in COPY's text format, each piece made when it is asked for.
pub fn copy_text<'r>(mut rows: &'r [SetRow<'r, 'r>], columns: Vec<usize>) -> impl Iterator<Item = Bytes> + Send {
    std::iter::from_fn(move || {
        let mut out = Vec::with_capacity(if rows.is_empty() { 0 } else { PIECE_BYTES });
        while out.len() < PIECE_BYTES * 7 / 8
            && let Some(row) = rows.split_off_first()
        {
            for (number, column) in columns.iter().enumerate() {
                out.extend((number > 0).then_some(b'\t'));
                put_escaped(&mut out, row.new[*column].text());
            }
            out.push(b'\n');
        }
        (!out.is_empty()).then(|| out.into())
    })
}

fn put_escaped(out: &mut Vec<u8>, text: Option<&[u8]>) {
    let Some(text) = text else { return out.extend_from_slice(b"\\N") };
    // With no early way out, this loop compiles to vector instructions.
    if !text.iter().fold(false, |special, byte| special | (*byte <= b'\r') | (*byte == b'\\')) {
        return out.extend_from_slice(text);
    }
    for byte in text {
        match byte {
            b'\t' => out.extend_from_slice(b"\\t"),
            b'\n' => out.extend_from_slice(b"\\n"),
            b'\r' => out.extend_from_slice(b"\\r"),
            b'\\' => out.extend_from_slice(b"\\\\"),
            _ => out.push(*byte),
        }
    }
}
