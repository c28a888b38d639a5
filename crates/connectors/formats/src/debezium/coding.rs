//! How Debezium writes each type's values, and what its schemas say of them.

use std::io::Write;

use millrace_config::Decimals;
use millrace_types::{
    ColumnType,
    value::{
        Numeric, array, json,
        time::{DAY, INFINITY, parse_interval, parse_moment, parse_time, show_moment, show_time},
    },
};
use num_bigint::BigInt;

use super::{schemas, spatial::Spatial};

const UNAVAILABLE: &[u8] = b"__debezium_unavailable_value";
/// What Java's `UUID.nameUUIDFromBytes` makes of that.
const UNAVAILABLE_UUID: &[u8] = b"b68a35a7-17ad-35b3-af2a-ae46edb4545a";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Coding {
    Boolean,
    /// With its name in schemas.
    Integer(&'static str),
    Float {
        single: bool,
    },
    /// With its logical type, if it has one.
    Text(Option<&'static str>),
    Enum(String),
    Hstore,
    Bytes,
    Bits(i32),
    /// With its precision and scale.
    Decimal(Option<i32>, i32),
    VariableDecimal,
    DecimalAsDouble,
    /// With its scale.
    DecimalAsString(usize),
    Date,
    Time {
        millis: bool,
    },
    ZonedTime,
    Timestamp {
        millis: bool,
    },
    /// With its number of fractional digits.
    ZonedTimestamp(usize),
    Interval,
    Spatial(Spatial),
    Array(Box<Coding>),
}

impl Coding {
    /// `None` for the types that Debezium leaves out.
    pub(crate) fn of(kind: &ColumnType, decimals: Decimals) -> Option<Self> {
        let modifier = kind.base.modifier;
        let millis = (0..=3).contains(&modifier);
        let element = match (kind.base.name.as_str(), decimals) {
            _ if let Some(labels) = &kind.labels => Self::Enum(labels.join(",")),
            ("bool", _) => Self::Boolean,
            ("bit" | "varbit", _) if modifier == 1 => Self::Boolean,
            ("bit" | "varbit", _) => Self::Bits(if modifier < 0 { i32::MAX } else { modifier }),
            ("int2", _) => Self::Integer("int16"),
            ("int4", _) => Self::Integer("int32"),
            ("int8" | "oid", _) => Self::Integer("int64"),
            ("float4" | "float8", _) => Self::Float { single: kind.base.name == "float4" },
            ("numeric" | "money", Decimals::Double) => Self::DecimalAsDouble,
            ("money", Decimals::String) => Self::DecimalAsString(kind.base.money_digits().into()),
            ("numeric", Decimals::String) => {
                Self::DecimalAsString(kind.precision_and_scale().map_or(0, |(_, scale)| scale.max(0) as usize))
            }
            ("money", _) => Self::Decimal(None, kind.base.money_digits().into()),
            ("numeric", _) => kind
                .precision_and_scale()
                .map_or(Self::VariableDecimal, |(precision, scale)| Self::Decimal(Some(precision), scale)),
            ("json" | "jsonb", _) => Self::Text(Some("Json")),
            ("uuid", _) => Self::Text(Some("Uuid")),
            ("xml", _) => Self::Text(Some("Xml")),
            ("ltree", _) => Self::Text(Some("Ltree")),
            ("tsvector", _) => Self::Text(Some("Tsvector")),
            (
                "text" | "varchar" | "bpchar" | "char" | "name" | "citext" | "inet" | "cidr" | "macaddr" | "macaddr8"
                | "isbn",
                _,
            ) => Self::Text(None),
            ("int4range" | "int8range" | "numrange" | "daterange" | "tsrange" | "tstzrange", _) => Self::Text(None),
            ("hstore", _) => Self::Hstore,
            ("bytea", _) => Self::Bytes,
            ("date", _) => Self::Date,
            ("time", _) => Self::Time { millis },
            ("timetz", _) => Self::ZonedTime,
            ("timestamp", _) => Self::Timestamp { millis },
            ("timestamptz", _) => Self::ZonedTimestamp(usize::try_from(modifier).unwrap_or(6)),
            ("interval", _) => Self::Interval,
            // An array of boxes has a delimiter of its own, and Debezium has no encoding for it.
            ("box", _) if kind.base.is_array => return None,
            (name, _) => Self::Spatial(Spatial::of(name)?),
        };
        Some(if kind.base.is_array { Self::Array(element.into()) } else { element })
    }

    /// The members of the type's schema, other than `default` and `field`.
    pub(crate) fn schema(&self, optional: bool) -> String {
        let plain = |kind: &str| format!(r#""type":"{kind}","optional":{optional}"#);
        let named = |kind: &str, name: &str| format!(r#"{},"name":"io.debezium.{name}","version":1"#, plain(kind));

        match self {
            Self::Boolean => plain("boolean"),
            Self::Integer(kind) => plain(kind),
            Self::Float { single: true } => plain("float"),
            Self::Float { .. } | Self::DecimalAsDouble => plain("double"),
            Self::Text(None) | Self::DecimalAsString(_) => plain("string"),
            Self::Text(Some(name)) => named("string", &format!("data.{name}")),
            Self::Hstore => named("string", "data.Json"),
            Self::Enum(labels) => {
                format!(r#"{},"parameters":{{"allowed":{}}}"#, named("string", "data.Enum"), json::quoted(labels))
            }
            Self::Bytes => plain("bytes"),
            Self::Bits(length) => format!(r#"{},"parameters":{{"length":"{length}"}}"#, named("bytes", "data.Bits")),
            Self::Decimal(precision, scale) => {
                let precision = precision
                    .map(|precision| format!(r#","connect.decimal.precision":"{precision}""#))
                    .unwrap_or_default();
                format!(
                    r#"{},"name":"org.apache.kafka.connect.data.Decimal","version":1,"parameters":{{"scale":"{scale}"{precision}}}"#,
                    plain("bytes")
                )
            }
            Self::VariableDecimal => schemas::variable_decimal(optional),
            Self::Date => named("int32", "time.Date"),
            Self::Time { millis: true } => named("int32", "time.Time"),
            Self::Time { .. } => named("int64", "time.MicroTime"),
            Self::ZonedTime => named("string", "time.ZonedTime"),
            Self::Timestamp { millis: true } => named("int64", "time.Timestamp"),
            Self::Timestamp { .. } => named("int64", "time.MicroTimestamp"),
            Self::ZonedTimestamp(_) => named("string", "time.ZonedTimestamp"),
            Self::Interval => named("int64", "time.MicroDuration"),
            Self::Spatial(spatial) => spatial.schema(optional),
            Self::Array(element) => format!(
                r#""type":"array","items":{{{}}},"optional":{optional}"#,
                element.schema(!matches!(**element, Self::Enum(_)))
            ),
        }
    }

    /// Writes a stand-in for a value that is needed and not known.
    pub(crate) fn write_stand_in(&self, out: &mut Vec<u8>) -> Option<()> {
        match self {
            Self::Text(_) => self.write(b"", out),
            Self::Spatial(spatial) => spatial.write(spatial.zero()?, out),
            Self::ZonedTimestamp(_) => Self::ZonedTimestamp(0).write(self.zero().as_bytes(), out),
            Self::DecimalAsString(scale) => self.write(format!("{:.scale$}", 0.0).as_bytes(), out),
            _ => self.write(self.zero().as_bytes(), out),
        }
    }

    /// The text of the value that stands in for a default which is a call.
    pub(crate) fn zero(&self) -> &'static str {
        match self {
            Self::Text(Some("Json")) | Self::Array(_) => "{}",
            Self::Text(_) | Self::Enum(_) | Self::Hstore => "",
            Self::Bytes => "\\x",
            Self::Date | Self::Timestamp { .. } | Self::ZonedTimestamp(_) => "1970-01-01",
            Self::Time { .. } | Self::ZonedTime | Self::Interval => "00:00:00",
            Self::Spatial(spatial) => spatial.zero().unwrap_or_default(),
            _ => "0",
        }
    }

    /// Writes the placeholder for an unchanged TOAST value, which was not logged again.
    pub(crate) fn write_unavailable(&self, out: &mut Vec<u8>) -> Option<()> {
        match self {
            Self::Text(_) | Self::Enum(_) => json::string(UNAVAILABLE, out),
            Self::Bytes => json::base64(UNAVAILABLE, out),
            Self::Hstore => json::string(&[b"{\"", UNAVAILABLE, b"\":\"", UNAVAILABLE, b"\"}"].concat(), out),
            Self::Array(element) if **element == Self::Text(Some("Uuid")) => {
                out.extend([b"[\"", UNAVAILABLE_UUID, b"\"]"].concat())
            }
            Self::Array(element) if matches!(**element, Self::Integer(_) | Self::Date) => {
                out.extend(format!("{UNAVAILABLE:?}").replace(' ', "").bytes())
            }
            Self::Array(element) => {
                out.push(b'[');
                element.write_unavailable(out)?;
                out.push(b']');
            }
            _ => return None,
        }
        Some(())
    }

    /// `None` if Debezium has no encoding for this value. What has been written must then be dropped.
    pub(crate) fn write(&self, bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
        let text = || str::from_utf8(bytes).ok();
        let unit = |millis: &bool| if *millis { 1000 } else { 1 };
        match self {
            Self::Boolean => {
                out.extend_from_slice(if matches!(bytes, b"t" | b"1" | b"true") { b"true" } else { b"false" })
            }
            Self::Integer(_) => json::integer(text()?.parse::<i64>().ok()?, out),
            Self::Text(_) | Self::Enum(_) => json::string(bytes, out),
            Self::Float { single } => float(text()?.parse().ok()?, *single, out),
            Self::DecimalAsDouble => float(plain_decimal(text()?).parse().ok()?, false, out),
            Self::DecimalAsString(_) => {
                let special = [("NaN", "NAN"), ("Infinity", "POSITIVE_INFINITY"), ("-Infinity", "NEGATIVE_INFINITY")]
                    .into_iter()
                    .find(|(spelling, _)| spelling.as_bytes() == bytes);
                json::string(special.map_or(plain_decimal(text()?), |(_, name)| name.into()).as_bytes(), out);
            }
            Self::Decimal(_, scale) => json::base64(&unscaled(&plain_decimal(text()?), *scale)?, out),
            Self::VariableDecimal => {
                let scale = text()?.split_once('.').map_or(0, |(_, fraction)| fraction.trim_end_matches('0').len());
                write!(out, r#"{{"scale":{scale},"value":"#).ok()?;
                json::base64(&unscaled(text()?, scale as i32)?, out);
                out.push(b'}');
            }
            Self::Bytes => json::base64(&json::unhex(bytes)?, out),
            Self::Bits(_) => {
                let (_, number) = BigInt::parse_bytes(bytes, 2).unwrap_or_default().to_bytes_le();
                json::base64(if number == [0] { &[] } else { &number }, out);
            }
            Self::Hstore => json::string(&hstore(text()?)?, out),
            Self::Date => json::integer(
                parse_moment(text()?).map(|(date, ..)| (date / DAY).clamp(i32::MIN.into(), i32::MAX.into()))?,
                out,
            ),
            Self::Time { millis } => json::integer(parse_time(text()?)? / unit(millis), out),
            Self::ZonedTime => {
                let (_, time, offset) = parse_moment(&format!("1970-01-01 {}", text()?))?;
                write!(out, "\"{}Z\"", show_time((time - offset).rem_euclid(DAY))).ok()?;
            }
            Self::Timestamp { millis } => match (parse_moment(text()?)?, millis) {
                ((INFINITY, ..), true) => json::integer(9_223_372_036_825_200_000_i64, out),
                ((date, ..), true) if date == -INFINITY => json::integer(-9_223_372_036_832_400_000_i64, out),
                ((date, time, _), _) => {
                    json::integer((date + time).div_euclid(unit(millis)).clamp(i64::MIN.into(), i64::MAX.into()), out)
                }
            },
            Self::ZonedTimestamp(digits) => json::string(zoned_timestamp(text()?, *digits)?.as_bytes(), out),
            Self::Interval => json::integer(parse_interval(text()?)?.clamp(i64::MIN.into(), i64::MAX.into()), out),
            Self::Spatial(spatial) => spatial.write(text()?, out)?,
            Self::Array(element) => {
                array::to_json(bytes, b',', out, &mut |value, out| element.write_or(value, b"null", out))?
            }
        }
        Some(())
    }

    pub(crate) fn write_or(&self, text: &[u8], otherwise: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        if self.write(text, out).is_none() {
            out.truncate(start);
            out.extend_from_slice(otherwise);
        }
    }
}

/// Writes a float as Java does.
pub(super) fn float(value: f64, single: bool, out: &mut Vec<u8>) {
    if !value.is_finite() {
        return json::string(
            if value.is_nan() {
                b"NaN"
            } else if value > 0.0 {
                b"Infinity"
            } else {
                b"-Infinity"
            },
            out,
        );
    }
    let text = match (value == 0.0 || (1e-3..1e7).contains(&value.abs()), single) {
        (true, true) => format!("{}", value as f32),
        (true, false) => format!("{value}"),
        (false, true) => format!("{:E}", value as f32),
        (false, false) => format!("{value:E}"),
    };
    let (digits, exponent) = text.split_at(text.find('E').unwrap_or(text.len()));
    out.extend([digits, if digits.contains('.') { "" } else { ".0" }, exponent].concat().bytes());
}

/// A decimal without the currency sign and the group separators of `money`.
fn plain_decimal(text: &str) -> String {
    text.replace(['$', ','], "")
}

fn zoned_timestamp(text: &str, digits: usize) -> Option<String> {
    let (date, time, offset) = parse_moment(text)?;
    if date.abs() == INFINITY {
        return Some(text.into());
    }
    let moment = date + time - offset;
    let shown = show_moment(moment - moment.rem_euclid(1_000_000), Some(""));
    let fraction = format!(".{:06}", moment.rem_euclid(1_000_000));
    let (year, rest) = shown.split_once('-')?;
    let year = match (year.parse::<i64>().ok()?, rest.ends_with("BC")) {
        (year @ 2.., true) => format!("-{:04}", year - 1),
        (_, true) => "0000".into(),
        (year @ 10_000.., _) => format!("+{year}"),
        _ => year.into(),
    };
    Some(format!(
        "{year}-{}{}Z",
        rest.trim_end_matches(" BC").replace(' ', "T"),
        &fraction[..digits + usize::from(digits > 0)]
    ))
}

/// An hstore as a JSON object. Its keys and values are quoted as an array's are.
fn hstore(text: &str) -> Option<Vec<u8>> {
    let mut rest = text.as_bytes();
    let mut out = vec![b'{'];
    while !rest.is_empty() {
        json::separate(&mut out);
        json::string(&array::take_element(&mut rest, b'=')?, &mut out);
        out.push(b':');
        rest = rest.strip_prefix(b"=>")?;
        match rest.strip_prefix(b"NULL") {
            Some(after) => {
                out.extend(b"null");
                rest = after;
            }
            None => json::string(&array::take_element(&mut rest, b',')?, &mut out),
        }
        rest = rest.strip_prefix(b", ").unwrap_or(rest);
    }
    out.push(b'}');
    Some(out)
}

/// The digits at this scale, in two's complement.
fn unscaled(text: &str, scale: i32) -> Option<Vec<u8>> {
    Some(Numeric::parse(text)?.unscaled(scale)?.to_signed_bytes_be())
}
