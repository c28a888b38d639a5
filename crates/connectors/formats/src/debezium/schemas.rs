//! The schemas of Debezium's own structures, as Kafka Connect's JSON converter writes them.

use millrace_types::value::json::quoted;

use super::coding::Coding;

const POSTGRESQL: &str = "io.debezium.connector.postgresql";
const COMMON: &str = "io.debezium.connector.common";

/// Each of `fields` is `NAME:TYPE`, with `?` after an optional one.
fn plain(fields: &str) -> String {
    let field = |field: &str| {
        let (name, kind) = field.split_once(':').expect("a field has a type");
        format!(r#"{{"type":"{}","optional":{},"field":"{name}"}}"#, kind.trim_end_matches('?'), kind.ends_with('?'))
    };
    fields.split(' ').map(field).collect::<Vec<_>>().join(",")
}

/// `rest` are the struct's members after the name.
fn named(fields: &str, optional: bool, name: &str, rest: &str) -> String {
    format!(r#"{{"type":"struct","fields":[{fields}],"optional":{optional},"name":{}{rest}}}"#, quoted(name))
}

fn versioned(fields: &str, name: &str) -> String {
    named(fields, false, name, r#","version":1"#)
}

fn member(fields: &str, optional: bool, name: &str, field: &str) -> String {
    named(fields, optional, name, &format!(r#","version":1,"field":"{field}""#))
}

pub(crate) fn structure(fields: &[&str], optional: bool, name: &str) -> String {
    named(&fields.join(","), optional, name, "")
}

/// The members of the schema of one of Debezium's types for values.
pub(crate) fn data_structure(fields: &[String], optional: bool, name: &str, version: u8, doc: &str) -> String {
    format!(
        r#""type":"struct","fields":[{}],"optional":{optional},"name":"io.debezium.data.{name}","version":{version},"doc":"{doc}""#,
        fields.join(",")
    )
}

pub(crate) fn variable_decimal(optional: bool) -> String {
    data_structure(&[plain("scale:int32 value:bytes")], optional, "VariableScaleDecimal", 1, "Variable scaled decimal")
}

fn source_and_transaction() -> String {
    let marks =
        Coding::Enum("true,first,first_in_data_collection,last_in_data_collection,last,false,incremental".into());
    let source = [
        plain("version:string connector:string name:string ts_ms:int64"),
        format!(r#"{{{},"default":"false","field":"snapshot"}}"#, marks.schema(true)),
        plain("db:string sequence:string? ts_us:int64? ts_ns:int64? schema:string table:string"),
        plain("txId:int64? lsn:int64? xmin:int64? origin:string? origin_lsn:int64?"),
    ];
    let block =
        member(&plain("id:string total_order:int64 data_collection_order:int64"), true, "event.block", "transaction");
    format!("{},{block}", member(&source.join(","), false, &format!("{POSTGRESQL}.Source"), "source"))
}

/// `name` is the topic's default name.
pub(crate) fn envelope(row: &[&str], name: &str) -> String {
    let [before, after] = ["before", "after"]
        .map(|field| named(&row.join(","), true, &format!("{name}.Value"), &format!(r#","field":"{field}""#)));
    let fields = [before, after, source_and_transaction(), plain("op:string ts_ms:int64? ts_us:int64? ts_ns:int64?")];
    named(&fields.join(","), false, &format!("{name}.Envelope"), r#","version":2"#)
}

/// This function and the next two return the key's schema and the value's.
pub(crate) fn of_message() -> [String; 2] {
    let message = member(&plain("prefix:string? content:bytes?"), false, &format!("{POSTGRESQL}.Message"), "message");
    let fields = [plain("op:string ts_ms:int64?"), source_and_transaction(), message];
    [
        versioned(&plain("prefix:string?"), &format!("{POSTGRESQL}.MessageKey")),
        versioned(&fields.join(","), &format!("{POSTGRESQL}.MessageValue")),
    ]
}

pub(crate) fn of_transaction() -> [String; 2] {
    let collection =
        named(&plain("data_collection:string event_count:int64"), true, "event.collection", r#","version":1"#);
    let collections = format!(r#"{{"type":"array","items":{collection},"optional":true,"field":"data_collections"}}"#);
    let fields = [plain("status:string id:string event_count:int64?"), collections, plain("ts_ms:int64")];
    [
        versioned(&plain("id:string"), &format!("{COMMON}.TransactionMetadataKey")),
        versioned(&fields.join(","), &format!("{COMMON}.TransactionMetadataValue")),
    ]
}

pub(crate) fn of_heartbeat() -> [String; 2] {
    [
        versioned(&plain("serverName:string"), &format!("{COMMON}.ServerNameKey")),
        versioned(&plain("ts_ms:int64"), &format!("{COMMON}.Heartbeat")),
    ]
}
