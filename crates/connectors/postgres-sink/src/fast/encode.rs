//! Rows as the server reads them: a column as an array, or all as the data of a COPY.

use bytes::{BufMut, Bytes, BytesMut};
use millrace_postgres_client::sql::BINARY_COPY_HEADER;
use millrace_types::{DataType, value::copy::write_values};
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use super::{
    binary::{binary_type, put_binary},
    sets::SetRow,
    sql::Input,
};
use crate::{copy::PIECE_BYTES, plan::WritePlan};

/// One input of all rows, as a `text[]`.
pub(crate) struct Array<'r>(pub &'r [SetRow<'r, 'r>], pub Input);

impl std::fmt::Debug for Array<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} values", self.0.len())
    }
}

impl ToSql for Array<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        let Self(rows, input) = self;
        let dimensions = 1;
        let may_hold_nulls = 1;
        let lower_bound = 1;
        for word in [dimensions, may_hold_nulls, Type::TEXT.oid(), rows.len() as u32, lower_bound] {
            out.put_u32(word);
        }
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

/// The format of each written column, if COPY can take all of them in binary.
pub(crate) fn binary_formats(plan: &WritePlan) -> Option<Vec<DataType>> {
    plan.written()
        .map(|column| binary_type(plan.schema.columns[column].type_id, plan.columns[column].type_id))
        .collect()
}

/// The data of a COPY, each piece made when it is asked for.
pub(crate) fn copy_data<'r>(
    plan: &WritePlan,
    mut rows: &'r [SetRow<'r, 'r>],
) -> impl Iterator<Item = Bytes> + Send + use<'r> {
    let columns: Vec<usize> = plan.written().collect();
    let formats = binary_formats(plan);
    let header = formats.is_some().then(|| Bytes::from_static(BINARY_COPY_HEADER));
    header.into_iter().chain(std::iter::from_fn(move || {
        let mut out = Vec::with_capacity(if rows.is_empty() { 0 } else { PIECE_BYTES });
        while out.len() < PIECE_BYTES * 7 / 8
            && let Some(row) = rows.split_off_first()
        {
            let values = columns.iter().map(|column| row.new[*column].text());
            match &formats {
                Some(formats) => put_binary_row(&mut out, formats, values),
                None => write_values(values, &mut out),
            }
        }
        (!out.is_empty()).then(|| out.into())
    }))
}

fn put_binary_row<'v>(out: &mut Vec<u8>, formats: &[DataType], values: impl Iterator<Item = Option<&'v [u8]>>) {
    const NULL: i32 = -1;
    /// The server refuses this length, and the exact path then gives it the text.
    const NO_LENGTH: i32 = -2;
    out.put_i16(formats.len() as i16);
    for (format, text) in formats.iter().zip(values) {
        out.put_i32(NULL);
        if let Some(text) = text {
            let start = out.len();
            let length = put_binary(*format, out, text).map_or(NO_LENGTH, |()| (out.len() - start) as i32);
            out[start - 4..start].copy_from_slice(&length.to_be_bytes());
        }
    }
}
