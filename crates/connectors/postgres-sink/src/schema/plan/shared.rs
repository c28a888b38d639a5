//! Tables that several sources fill, each migrating in its own time.
//!
//! Each stream makes whatever it needs unless that is there, touches only its own rows, and drops a thing
//! only if no other stream has it on record. So a column that one source has renamed is there under both
//! names until the last has. What could refuse rows goes the other way: it is there only while all have it.

use millrace_model::{
    binding::Origin,
    quote_identifier,
    schema::{Detail, Kind, Object},
};
use millrace_postgres_client::sql::{list, literal};
use millrace_types::oid;

use super::{columns::typed, step::Statement, write::DdlWriter};

/// The stream's own part in such tables.
#[derive(Debug)]
pub(crate) struct Share {
    pub stream: String,
    pub origin: Origin,
}

/// The condition that a row is from this source.
pub(crate) fn own_rows(origin: &Origin) -> String {
    format!("{} OPERATOR(pg_catalog.=) {}", quote_identifier(&origin.column), literal(&origin.source))
}

/// Types by id and name. Without a length or precision, each takes all values of those before it.
const LADDERS: [&[(u32, &str)]; 4] = [
    &[(oid::INT2, "smallint"), (oid::INT4, "integer"), (oid::INT8, "bigint"), (oid::NUMERIC, "numeric")],
    &[(oid::FLOAT4, "real"), (oid::FLOAT8, "double precision")],
    &[(oid::DATE, "date"), (oid::TIMESTAMP, "timestamp"), (oid::TIMESTAMPTZ, "timestamptz")],
    &[(oid::VARCHAR, "varchar"), (oid::TEXT, "text")],
];

/// The rows of each `part` of the table `own` which passes `test`.
fn parts(test: &str) -> String {
    format!(
        "FROM millrace.done_objects part WHERE (part.stream, part.whole) = (own.stream, own.key) AND part.state <> 'absent' AND {test}"
    )
}

fn has_part(test: &str) -> String {
    format!("EXISTS (SELECT {})", parts(test))
}

/// The condition that `part` is the same key as `object`, which each source may call something else.
fn is_twin(object: &Object) -> String {
    match object.kind {
        Kind::ForeignKey => format!("part.name = {}", literal(&object.name)),
        _ => format!(
            "part.record::jsonb #> '{{object,detail}}' = {}",
            literal(&serde_json::json!(object.detail).to_string())
        ),
    }
}

fn can_refuse_rows(object: &Object) -> bool {
    object.definition.is_some()
        && matches!(object.detail, Some(Detail::Constraint { .. } | Detail::Index { unique: true, .. }))
}

impl DdlWriter<'_> {
    /// The stream's share, if the object is a shared table, or a part of one.
    pub(super) fn share(&self, object: &Object) -> Option<&Share> {
        self.powers
            .share
            .as_ref()
            .filter(|_| self.known.table_of(object).is_some_and(|table| table.table.binding.is_some()))
    }

    /// The condition that `own` is a stream's record of the table of `object`.
    fn is_its_table(&self, object: &Object) -> String {
        let table = self.known.table_name(self.known.whole(object).unwrap_or(object));
        format!(
            "own.name = {} AND own.state <> 'absent' AND own.record::json #>> '{{object,kind}}' = 'table'
             AND own.record::json #>> '{{object,schema,name}}' = {}",
            literal(&table.name),
            literal(&table.schema)
        )
    }

    /// The condition that another stream has the table of `object` on record, as `own`, and that this passes `test`.
    fn any_other(&self, object: &Object, share: &Share, test: &str) -> String {
        let stream = literal(&share.stream);
        let is_its_table = self.is_its_table(object);
        format!("EXISTS (SELECT FROM millrace.done_objects own WHERE stream <> {stream} AND {is_its_table} AND {test})")
    }

    fn others_have(&self, object: &Object, share: &Share) -> String {
        let test = object.whole.map_or("true".into(), |_| has_part(&format!("part.name = {}", literal(&object.name))));
        self.any_other(object, share, &test)
    }

    /// A key or a foreign key waits for the last source. A table has one primary key, whatever each calls it.
    pub(super) fn may_create_shared(&self, object: &Object) -> Option<String> {
        let share = self.share(object).filter(|_| can_refuse_rows(object))?;
        let all_have = format!("NOT {}", self.any_other(object, share, &format!("NOT {}", has_part(&is_twin(object)))));
        let is_primary =
            matches!(&object.detail, Some(Detail::Constraint { key: Some(key), .. }) if key == "PRIMARY KEY");
        let table = literal(&self.known.whole_name(object));
        Some(format!(
            "{all_have} AND NOT EXISTS (SELECT FROM pg_index WHERE {is_primary} AND indisprimary AND indrelid = to_regclass({table}))"
        ))
    }

    /// While the sources differ, the column has a type that takes the values of all.
    pub(super) fn retype_shared(&self, object: &Object, share: &Share) -> Vec<Statement> {
        let Some(column) = object.column() else { return Vec::new() };
        let name = self.known.name(object);
        let wanted = literal(&column.type_name);
        let is_other_type = format!(
            "part.name = {} AND part.record::json #>> '{{object,detail,column,type_name}}' <> {wanted}",
            literal(&object.name)
        );
        let others_differ = self.any_other(object, share, &has_part(&is_other_type));
        let to = |type_name: &str, test: String| {
            let sql = format!(
                "{} ALTER {name} TYPE {type_name} USING {name}::pg_catalog.text::{type_name}",
                self.known.alter_whole(object)
            );
            Statement::new(sql).only_if(
                self.known.column_where(object, &format!("format_type(atttypid, atttypmod) <> {wanted} AND {test}")),
            )
        };
        let rungs =
            LADDERS.into_iter().find(|ladder| ladder.iter().any(|(id, _)| *id == column.type_id)).unwrap_or_default();
        let source_rung = rungs.iter().position(|(id, _)| *id == column.type_id).unwrap_or(0);
        let widen = rungs.iter().enumerate().map(|(rung, (id, _))| {
            let (wider, wider_name) = rungs[rung.max(source_rung)];
            to(wider_name, format!("atttypid = {id} AND (atttypid, atttypmod) <> ({wider}, -1) AND {others_differ}"))
        });
        let kin = list(rungs.iter().map(|(id, _)| format!(", {id}")), "");
        let last_resort = to("text", format!("atttypid NOT IN (25{kin}) AND {others_differ}"));
        widen.chain([last_resort, to(&column.type_name, format!("NOT {others_differ}"))]).collect()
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
        [add.unless(self.known.exists(object))]
            .into_iter()
            .chain(self.retype_shared(object, share))
            .chain(fill)
            .collect()
    }

    /// Drops a key under the names that only other sources have for it.
    fn drop_twins(&self, object: &Object, share: &Share) -> Statement {
        let table = format!("to_regclass({})", literal(&self.known.whole_name(object)));
        let names = format!(
            "SELECT twin.name FROM millrace.done_objects own, LATERAL (SELECT part.name {}) twin WHERE {}
             GROUP BY 1 HAVING bool_and(own.stream <> {})",
            parts(&is_twin(object)),
            self.is_its_table(object),
            literal(&share.stream)
        );
        let drops = match object.kind {
            Kind::Index => format!(
                "SELECT format('DROP INDEX %s', oid::regclass) FROM pg_class JOIN pg_index ON indexrelid = oid
                 WHERE indrelid = {table} AND relname IN ({names})"
            ),
            _ => format!(
                "SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname) FROM pg_constraint
                 WHERE conrelid = {table} AND conname IN ({names})"
            ),
        };
        let block = format!("DECLARE step text; BEGIN FOR step IN {drops} LOOP EXECUTE step; END LOOP; END");
        Statement::new(format!("DO {}", literal(&block))).only_if(format!("EXISTS ({drops})"))
    }

    pub(super) fn drop_shared(&self, object: &Object, drops: Vec<Statement>, share: &Share) -> Vec<Statement> {
        if can_refuse_rows(object) {
            return drops.into_iter().chain([self.drop_twins(object, share)]).collect();
        }
        let others = self.others_have(object, share);
        let name = self.known.name(object);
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
        let [old, new] = [object, &renamed].map(|column| self.known.column_where(column, "true"));
        let others = self.others_have(object, share);
        let (column, own_type) = object.column().map(|detail| (typed(detail), &*detail.type_name)).unwrap_or_default();
        let from = self.known.name(object);
        let to = quote_identifier(name);
        let alter = self.known.alter_whole(object);
        vec![
            rename.only_if(format!("{old} AND NOT {new} AND NOT {others}")),
            Statement::new(format!("{alter} ADD COLUMN {to} {column}")).only_if(format!("{old} AND NOT {new}")),
            self.update_own(object, &format!("{to} = {from}::pg_catalog.text::{own_type}, {from} = NULL"), share)
                .only_if(old.clone()),
            Statement::new(format!("{alter} DROP COLUMN {from}")).only_if(format!("{old} AND NOT {others}")),
        ]
    }
}
