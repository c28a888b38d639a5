//! Tables that several sources fill, each migrating in its own time.
//!
//! Each stream makes whatever it needs unless that is there, touches only its own rows, and drops a thing
//! only if no other stream has it on record. So a column that one source has renamed is there under both
//! names until the last has.

use millrace_model::{
    binding::Origin,
    quote_identifier,
    schema::{Kind, Object},
};

use super::{columns::typed, step::Statement, write::Writer};
use crate::sql::literal;

/// The stream's own part in such tables.
#[derive(Debug)]
pub struct Share {
    pub stream: String,
    pub origin: Origin,
}

/// The condition that a row is from this source.
pub fn own_rows(origin: &Origin) -> String {
    format!("{} OPERATOR(pg_catalog.=) {}", quote_identifier(&origin.column), literal(&origin.source))
}

impl Writer<'_> {
    /// If the object is a shared table, or a part of one.
    pub(super) fn share(&self, object: &Object) -> Option<&Share> {
        self.powers
            .share
            .as_ref()
            .filter(|_| self.known.table_of(object).is_some_and(|table| table.table.binding.is_some()))
    }

    fn others_have(&self, object: &Object, share: &Share) -> String {
        let table = self.known.table_name(self.known.whole(object).unwrap_or(object));
        let part = object.whole.map(|_| {
            format!(
                "AND EXISTS (SELECT FROM millrace.done_objects part
                    WHERE (part.stream, part.whole, part.name) = (own.stream, own.key, {}) AND part.state <> 'absent')",
                literal(&object.name)
            )
        });
        format!(
            "EXISTS (SELECT FROM millrace.done_objects own WHERE stream <> {} AND name = {} AND state <> 'absent'
                AND record::json #>> '{{object,kind}}' = 'table' AND record::json #>> '{{object,schema,name}}' = {} {})",
            literal(&share.stream),
            literal(&table.name),
            literal(&table.schema),
            part.unwrap_or_default()
        )
    }

    fn update_own(&self, column: &Object, assignments: &str, share: &Share) -> Statement {
        Statement::new(format!(
            "UPDATE {} SET {assignments} WHERE {}",
            self.known.whole_name(column),
            own_rows(&share.origin)
        ))
    }

    /// Other sources' rows get their value when those add it too.
    pub(super) fn add_shared_column(&self, object: &Object, share: &Share) -> Vec<Statement> {
        let Some(column) = object.column() else { return Vec::new() };
        let name = self.known.name(object);
        let add = Statement::new(format!("{} ADD COLUMN {name} {}", self.known.alter_whole(object), typed(column)));
        let fill = column
            .missing
            .as_ref()
            .map(|value| self.update_own(object, &format!("{name} = {}", literal(value)), share));
        [add.unless(self.known.exists(object))].into_iter().chain(fill).collect()
    }

    pub(super) fn drop_shared(&self, object: &Object, drops: Vec<Statement>, share: &Share) -> Vec<Statement> {
        let (others, name) = (self.others_have(object, share), self.known.name(object));
        let clear = match object.kind {
            Kind::Table => Some(Statement::new(format!("DELETE FROM {name} WHERE {}", own_rows(&share.origin)))),
            Kind::Column => Some(self.update_own(object, &format!("{name} = NULL"), share)),
            _ => None,
        };
        let if_last = |drop: Statement| {
            let condition = format!("{} AND NOT {others}", drop.only_if.as_deref().unwrap_or("true"));
            drop.only_if(condition)
        };
        let exists = self.known.exists(object).unwrap_or("true".into());
        clear
            .map(|clear| clear.only_if(format!("{exists} AND {others}")))
            .into_iter()
            .chain(drops.into_iter().map(if_last))
            .collect()
    }

    pub(super) fn rename_shared_column(
        &self,
        object: &Object,
        rename: Statement,
        name: &str,
        share: &Share,
    ) -> Vec<Statement> {
        let renamed = Object { name: name.into(), ..object.clone() };
        let ([old, new], others) =
            ([object, &renamed].map(|it| self.known.column_where(it, "true")), self.others_have(object, share));
        let column = object.column().map(typed).unwrap_or_default();
        let (from, to, alter) = (self.known.name(object), quote_identifier(name), self.known.alter_whole(object));
        vec![
            rename.only_if(format!("{old} AND NOT {new} AND NOT {others}")),
            Statement::new(format!("{alter} ADD COLUMN {to} {column}")).only_if(format!("{old} AND NOT {new}")),
            self.update_own(object, &format!("{to} = {from}, {from} = NULL"), share).only_if(old.clone()),
            Statement::new(format!("{alter} DROP COLUMN {from}")).only_if(format!("{old} AND NOT {others}")),
        ]
    }
}
