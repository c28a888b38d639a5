//! Debezium's encodings of geometric types, of PostGIS's types and of pgvector's.

use std::io::Write;

use millrace_types::value::json;

use super::{coding::float, schemas::data_structure};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Spatial {
    Point,
    Box,
    Segment,
    Path,
    Polygon,
    Circle,
    Line,
    Geometry,
    Geography,
    Vector { single: bool },
    SparseVector,
}

const WKB_POINT: u32 = 1;
const WKB_LINE_STRING: u32 = 2;
const WKB_POLYGON: u32 = 3;
/// A flag in the type of PostGIS's extended WKB.
const HAS_SRID: u32 = 0x2000_0000;

fn field(name: &str, kind: &str, optional: bool) -> String {
    format!(r#"{{"type":"{kind}","optional":{optional},"field":"{name}"}}"#)
}

fn map_field(name: &str, [keys, values]: [&str; 2], optional: bool) -> String {
    let [keys, values] = [keys, values].map(|kind| format!(r#"{{"type":"{kind}","optional":false}}"#));
    format!(r#"{{"type":"map","keys":{keys},"values":{values},"optional":{optional},"field":"{name}"}}"#)
}

/// All the numbers of a value's text, whatever brackets stand between them.
fn numbers(text: &str) -> Option<Vec<f64>> {
    text.split(['(', ')', '[', ']', '{', '}', '<', '>', ','])
        .filter(|number| !number.is_empty())
        .map(|number| number.parse().ok())
        .collect()
}

/// Well-known binary, little-endian. `header` is the type, with the counts of rings and of points if it has those.
fn wkb(header: &[u32], coordinates: &[f64]) -> Vec<u8> {
    let header = header.iter().flat_map(|number| number.to_le_bytes());
    [1].into_iter().chain(header).chain(coordinates.iter().flat_map(|number| number.to_le_bytes())).collect()
}

fn ring(mut coordinates: Vec<f64>) -> Vec<u8> {
    if coordinates.len() >= 4 && coordinates[..2] != coordinates[coordinates.len() - 2..] {
        coordinates.extend_from_within(..2);
    }
    wkb(&[WKB_POLYGON, 1, coordinates.len() as u32 / 2], &coordinates)
}

fn srid(extended: &[u8]) -> Option<u32> {
    let (order, rest) = extended.split_first()?;
    let read = if *order == 1 { u32::from_le_bytes } else { u32::from_be_bytes };
    let (kind, rest) = rest.split_first_chunk()?;
    rest.first_chunk().filter(|_| read(*kind) & HAS_SRID != 0).map(|srid| read(*srid))
}

fn write_members(members: &[(&str, f64)], out: &mut Vec<u8>) {
    for (name, value) in members {
        json::separate(out);
        out.extend(format!("\"{name}\":").bytes());
        float(*value, false, out);
    }
}

fn write_wkb(wkb: &[u8], srid: Option<u32>, out: &mut Vec<u8>) {
    json::separate(out);
    out.extend(b"\"wkb\":");
    json::base64(wkb, out);
    out.extend(format!(",\"srid\":{}", srid.map_or("null".into(), |srid| srid.to_string())).bytes());
}

impl Spatial {
    pub(crate) fn of(type_name: &str) -> Option<Self> {
        Some(match type_name {
            "point" => Self::Point,
            "box" => Self::Box,
            "lseg" => Self::Segment,
            "path" => Self::Path,
            "polygon" => Self::Polygon,
            "circle" => Self::Circle,
            "line" => Self::Line,
            "geometry" => Self::Geometry,
            "geography" => Self::Geography,
            "vector" | "halfvec" => Self::Vector { single: type_name == "halfvec" },
            "sparsevec" => Self::SparseVector,
            _ => return None,
        })
    }

    /// The members of the type's schema, other than `field`.
    pub(crate) fn schema(self, optional: bool) -> String {
        let doubles = |names: &[&str]| names.iter().map(|name| field(name, "double", false)).collect::<Vec<_>>();
        let wkb_fields = |optional| vec![field("wkb", "bytes", optional), field("srid", "int32", true)];
        let (fields, name, version, doc) = match self {
            Self::Point => ([doubles(&["x", "y"]), wkb_fields(true)].concat(), "geometry.Point", 1, "Geometry (POINT)"),
            Self::Box | Self::Segment | Self::Path | Self::Polygon | Self::Geometry => {
                let fields = [wkb_fields(false), vec![map_field("extensions", ["string"; 2], true)]].concat();
                (fields, "geometry.Geometry", 2, "Geometry")
            }
            Self::Circle => {
                let center = format!(r#"{{{},"field":"center"}}"#, Self::Point.schema(false));
                ([vec![center], doubles(&["radius"])].concat(), "geometry.Circle", 1, "Geometry (CIRCLE)")
            }
            Self::Line => (doubles(&["a", "b", "c"]), "geometry.Line", 1, "Geometry (LINE)"),
            Self::Geography => (wkb_fields(false), "geometry.Geography", 1, "Geography"),
            Self::Vector { single } => {
                let (kind, name) = if single { ("float", "Float") } else { ("double", "Double") };
                return format!(
                    r#""type":"array","items":{{"type":"{kind}","optional":false}},"optional":{optional},"name":"io.debezium.data.{name}Vector","version":1"#
                );
            }
            Self::SparseVector => {
                let fields = vec![field("dimensions", "int16", false), map_field("vector", ["int16", "double"], false)];
                (fields, "SparseDoubleVector", 1, "Sparse double vector")
            }
        };
        // Debezium has no stand-in for these, and makes them optional even in a column that takes no nulls.
        data_structure(&fields, optional || self.zero().is_none(), name, version, doc)
    }

    /// The text of the value that stands in for one which is needed and not known. `None` if null does.
    pub(crate) fn zero(self) -> Option<&'static str> {
        match self {
            Self::Point => Some("(0,0)"),

            Self::Geography => Some("010700000000000000"),
            Self::Vector { .. } => Some("[]"),
            Self::SparseVector => Some("{}/0"),
            Self::Box | Self::Segment | Self::Path | Self::Polygon | Self::Circle | Self::Line | Self::Geometry => None,
        }
    }

    pub(crate) fn write(self, text: &str, out: &mut Vec<u8>) -> Option<()> {
        if let Self::Vector { single } = self {
            out.push(b'[');
            for number in numbers(text)? {
                json::separate(out);
                float(number, single, out);
            }
            out.push(b']');
            return Some(());
        }
        out.push(b'{');
        match self {
            Self::Geometry | Self::Geography => {
                let extended = hex::decode(text).ok()?;
                write_wkb(&extended, srid(&extended), out);
                out.extend(if self == Self::Geometry { &b",\"extensions\":null"[..] } else { b"" });
            }
            Self::SparseVector => write_sparse_vector(text, out)?,
            _ => self.write_geometric(text, out)?,
        }
        out.push(b'}');
        Some(())
    }

    fn write_geometric(self, text: &str, out: &mut Vec<u8>) -> Option<()> {
        let numbers = numbers(text)?;
        let line_string = || wkb(&[WKB_LINE_STRING, numbers.len() as u32 / 2], &numbers);
        let (geometry, extensions) = match (self, &numbers[..]) {
            (Self::Point, &[x, y]) => {
                write_members(&[("x", x), ("y", y)], out);
                write_wkb(&wkb(&[WKB_POINT], &numbers), None, out);
                return Some(());
            }
            (Self::Circle, &[x, y, radius]) => {
                out.extend(b"\"center\":");
                Self::Point.write(&format!("({x:e},{y:e})"), out)?;
                write_members(&[("radius", radius)], out);
                return Some(());
            }
            (Self::Line, &[a, b, c]) => {
                write_members(&[("a", a), ("b", b), ("c", c)], out);
                return Some(());
            }
            (Self::Box, &[x1, y1, x2, y2]) => {
                (wkb(&[WKB_POLYGON, 1, 5], &[x1, y1, x1, y2, x2, y2, x2, y1, x1, y1]), r#""box""#.into())
            }
            (Self::Segment, _) => (line_string(), r#""lseg""#.into()),
            (Self::Path, _) => (line_string(), format!(r#""path","closed":"{}""#, text.starts_with('('))),
            (Self::Polygon, _) => (ring(numbers), r#""polygon""#.into()),
            _ => return None,
        };
        write_wkb(&geometry, None, out);
        write!(out, r#","extensions":{{"type":{extensions}}}"#).ok()
    }
}

/// Kafka Connect writes a map whose keys are no strings as a list of pairs.
fn write_sparse_vector(text: &str, out: &mut Vec<u8>) -> Option<()> {
    let (pairs, dimensions) = text.split_once('/')?;
    write!(out, r#""dimensions":{},"vector":["#, dimensions.parse::<u32>().ok()?).ok()?;
    for pair in pairs.trim_matches(['{', '}']).split_terminator(',') {
        let (index, value) = pair.split_once(':')?;
        json::separate(out);
        write!(out, "[{},", index.parse::<u32>().ok()?).ok()?;
        float(value.parse().ok()?, false, out);
        out.push(b']');
    }
    out.push(b']');
    Some(())
}
