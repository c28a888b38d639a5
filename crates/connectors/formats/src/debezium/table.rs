//! One table's topic, schemas and fields, worked out once.

use std::sync::Arc;

use millrace_config::Destination;
use millrace_model::{Topic, Value, schema::ColumnDefinition};
use millrace_types::{ColumnType, value::json};

use super::{coding::Coding, schemas};
use crate::Table;

struct Field {
    /// The column's index in the table's rows.
    index: usize,
    /// The field's name as it is written before a value.
    label: Vec<u8>,
    kind: ColumnType,
    coding: Coding,
    schema: String,
    /// What is written for null.
    absent: Vec<u8>,
}

pub(crate) struct Prepared {
    pub table: Arc<Table>,
    pub topic: Arc<str>,
    /// `schema.table`, without quotes.
    pub collection: String,
    /// The members of the source block that name the table.
    pub place: String,
    pub key_schema: String,
    pub value_schema: String,
    /// The schema of a value without a new row.
    pub removal_schema: String,
    pub wants_truncates: bool,
    fields: Vec<Field>,
    /// The key's columns, as indexes into `fields`.
    key: Option<Vec<usize>>,
}

/// The text of a default that is a constant. A call counts as the type's zero.
fn default_text(expression: &str, coding: &Coding) -> Option<String> {
    if let Some(rest) = expression.strip_prefix('\'') {
        let (text, cast) = rest.rsplit_once('\'')?;
        let is_constant = !text.replace("''", "").contains('\'') && !cast.contains(['|', '+', '*']);
        return is_constant.then(|| text.replace("''", "'"));
    }
    let name = expression.split('(').next()?;
    let is_call = name.len() < expression.len() && !name.is_empty() && !name.contains([' ', ':'])
        || name.starts_with("CURRENT_")
        || name.starts_with("LOCALTIME");
    match coding {
        Coding::Text(Some("Uuid")) if is_call => Some(uuid::Uuid::nil().to_string()),
        _ if is_call => Some(coding.zero().into()),
        _ => (matches!(expression, "true" | "false") || expression.parse::<f64>().is_ok()).then(|| expression.into()),
    }
}

impl Field {
    fn new(index: usize, column: &ColumnDefinition, settings: &Destination) -> Option<Self> {
        let coding = Coding::of(&column.kind, settings.decimals).filter(|_| !column.generated)?;
        let encoded = |text: &str| {
            let mut out = Vec::new();
            coding.write(&column.kind.shown(text.as_bytes()), &mut out).map(|()| out)
        };
        let may_have_default =
            !matches!(coding, Coding::Array(_) | Coding::VariableDecimal | Coding::Spatial(_) | Coding::Bytes);
        let default = column
            .default
            .as_ref()
            .filter(|_| may_have_default)
            .and_then(|expression| encoded(&default_text(expression, &coding)?));
        let shown_default = default
            .as_ref()
            .map(|value| format!(",\"default\":{}", String::from_utf8_lossy(value)))
            .unwrap_or_default();
        let name = json::quoted(&column.name);
        let absent = match column.not_null {
            true => default.or_else(|| {
                let mut out = Vec::new();
                coding.write_stand_in(&mut out).map(|()| out)
            }),
            false => default.filter(|_| settings.defaults_for_nulls != Some(false)),
        };
        let schema = format!("{{{}{shown_default},\"field\":{name}}}", coding.schema(!column.not_null));
        Some(Self {
            index,
            label: format!("{name}:").into_bytes(),
            kind: column.kind.clone(),
            coding,
            schema,
            absent: absent.unwrap_or(b"null".into()),
        })
    }

    fn write(&self, value: Value<'_>, out: &mut Vec<u8>) {
        json::separate(out);
        out.extend_from_slice(&self.label);
        match value {
            Value::Text(text) => self.coding.write_or(&self.kind.shown(text), &self.absent, out),
            Value::Null => out.extend_from_slice(&self.absent),
            Value::Unchanged => {
                let mut placeholder = Vec::new();
                out.extend_from_slice(if self.coding.write_unavailable(&mut placeholder).is_some() {
                    &placeholder
                } else {
                    &self.absent
                });
            }
        }
    }
}

impl Prepared {
    pub(crate) fn new(table: &Arc<Table>, prefix: &str, settings: &Destination) -> Self {
        let name = &table.schema.name;
        let rule = table.table_schema.table.binding.as_ref().map(|binding| &binding.rule);
        let collection = format!("{}.{}", name.schema, name.name);
        let default_topic = format!("{prefix}.{}", collection.replace(|c| !Topic::allows(c), "_"));
        let fields: Vec<Field> = table
            .columns
            .iter()
            .enumerate()
            .filter_map(|(index, column)| Field::new(index, column, settings))
            .collect();
        let key = table.key().or_else(|| (!table.schema.full_identity).then(|| table.identity.clone()));
        let key = key.map(|key| {
            key.iter().filter_map(|index| fields.iter().position(|field| field.index == *index)).collect::<Vec<_>>()
        });
        let key = key.filter(|key| !key.is_empty());
        let row: Vec<&str> = fields.iter().map(|field| field.schema.as_str()).collect();
        let value_schema = |optional| match settings.flatten {
            true => schemas::structure(&row, optional, &format!("{default_topic}.Value")),
            false => schemas::envelope(&row, &default_topic),
        };
        Self {
            table: table.clone(),
            topic: rule.and_then(|rule| rule.topic.as_ref()).map_or(default_topic.clone(), Topic::to_string).into(),
            collection,
            place: format!("\"schema\":{},\"table\":{}", json::quoted(&name.schema), json::quoted(&name.name)),
            key_schema: schemas::structure(
                &key.iter().flatten().map(|field| row[*field]).collect::<Vec<_>>(),
                false,
                &format!("{default_topic}.Key"),
            ),
            value_schema: value_schema(false),
            removal_schema: value_schema(true),
            wants_truncates: rule.is_some_and(|rule| rule.truncates == Some(true)),
            fields,
            key,
        }
    }

    pub(crate) fn write_row(&self, values: &[Value<'_>], out: &mut Vec<u8>) {
        out.push(b'{');
        for field in &self.fields {
            field.write(values[field.index], out);
        }
        out.push(b'}');
    }

    /// Writes nothing if the table has no key.
    pub(crate) fn write_key(&self, values: &[Value<'_>], out: &mut Vec<u8>) {
        if let Some(key) = &self.key {
            out.push(b'{');
            for index in key {
                let field = &self.fields[*index];
                field.write(values[field.index], out);
            }
            out.push(b'}');
        }
    }

    /// Whether old rows have the message key's values.
    pub(crate) fn logs_key(&self) -> bool {
        let schema = &self.table.schema;
        schema.full_identity
            || self.key.iter().flatten().all(|field| schema.columns[self.fields[*field].index].identifies)
    }
}
