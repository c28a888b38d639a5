//! Rows that do not fit their table: a rule has left it as it was, or nothing announced a change.

use std::sync::Arc;

use millrace_model::{
    Result, Shape, ShapeColumn, TableName,
    definitions::Ddl,
    quote_identifier,
    schema::{Key, Kind, Object},
};
use millrace_schedule::Refusal;

use super::{
    plan::{Known, Record, State},
    records::among,
    run::{BY_HAND, statement_fault},
};
use crate::{
    Explain,
    sql::literal,
    target::{
        Target,
        catalog::{FIRST_LOCAL_TYPE, TargetTable},
        plan::Plan,
    },
};

/// The catalog `pg_type`.
const TYPES: u32 = 1247;
/// The columns that rules add have greater numbers.
const MOST_COLUMNS: i32 = 1600;

fn is_same(recorded: &Object, sent: &ShapeColumn) -> bool {
    let column = recorded.column();
    recorded.name == sent.name
        && column.is_some_and(|it| (it.type_id, it.type_modifier) == (sent.type_id, sent.type_modifier))
}

/// The columns that `shape` has beyond the `recorded` ones. `None` if it differs in any other way.
fn added_columns(recorded: &[&Object], shape: &Shape, is_history: bool) -> Option<Vec<ShapeColumn>> {
    if !is_history {
        let (old, added) = shape.columns.split_at_checked(recorded.len())?;
        return recorded.iter().zip(old).all(|(recorded, sent)| is_same(recorded, sent)).then(|| added.to_vec());
    }
    // A history's own columns follow the source's, and it has base types for domains. A name that has gone
    // may have been changed into one that is new.
    let is_sent = |recorded: &&Object| shape.columns.iter().any(|sent| sent.name == recorded.name);
    let is_new = |sent: &&ShapeColumn| recorded.iter().all(|recorded| recorded.name != sent.name);
    // New columns come last. One that does not has been renamed, and another has taken its name.
    let is_sources = |sent: &ShapeColumn| {
        recorded.iter().any(|own| own.name == sent.name && (1..=MOST_COLUMNS).contains(&own.key.2))
    };
    let is_in_order = !shape.columns.iter().skip_while(|sent| !is_new(sent)).any(is_sources);
    (is_in_order && recorded.iter().all(is_sent)).then(|| shape.columns.iter().filter(is_new).cloned().collect())
}

impl Target {
    async fn records_of(&self, table: u32) -> Result<(Known, Option<Record>)> {
        let (mut known, key) = (Known::default(), Key::relation(table));
        self.fetch(&mut known, &[among("key", [key]), among("whole", [key])]).await?;
        let record = known.get(key).cloned();
        Ok((known, record))
    }

    fn rule_of(&self, record: Option<&Record>) -> Ddl {
        let own = record.and_then(|record| self.stream.rules.of_table(&record.object.table()?.table));
        own.unwrap_or(self.stream.rules.default)
    }

    /// Those of the truncated tables that may be emptied. The others are noted as holding more than the source's.
    pub(in crate::target) async fn not_kept(&self, truncated: Vec<&Arc<Shape>>) -> Result<Vec<TableName>> {
        let mut emptied = Vec::new();
        for shape in truncated {
            let name = self.plans[&shape.table].plan.table.clone();
            if !self.stream.rules.any(Ddl::Keep) {
                emptied.push(name);
                continue;
            }
            let (mut known, record) = self.records_of(shape.table).await?;
            if self.rule_of(record.as_ref()) != Ddl::Keep {
                emptied.push(name);
            } else if self.has_rows(&name).await? {
                known.edit(Key::relation(shape.table), |record| record.holds_more = true);
                self.save(&mut known).await?;
            }
        }
        Ok(emptied)
    }

    /// The plan for a shape, given what the destination has under its name.
    pub(in crate::target) async fn plan_for(
        &mut self,
        shape: &Arc<Shape>,
        found: Option<TargetTable>,
    ) -> Result<Plan, Box<Refusal>> {
        if self.stream.link.is_some() {
            return Ok(self.plan_at_member(shape).await?);
        }
        let is_complete = found.as_ref().is_some_and(|table| table.can_fill(shape));
        let as_it_is = Plan::new(shape, &shape.name, found, None);
        if as_it_is.is_ok() && is_complete && !self.stream.rules.any(Ddl::Ignore) {
            return Ok(as_it_is?);
        }
        let (known, record) = self.records_of(shape.table).await?;
        let (rule, Some(record)) = (self.rule_of(record.as_ref()), record) else { return Ok(as_it_is?) };
        let columns: Vec<&Record> = known
            .parts(record.object.key)
            .filter(|part| part.object.kind == Kind::Column && part.state != State::Kept)
            .collect();
        if rule == Ddl::Ignore {
            return Ok(self.plan_as_it_was(shape, &known, &record, &columns).await?);
        }
        // Before version 18, generated columns are not sent.
        let is_sent = |column: &&Object| {
            column.column().is_some_and(|it| it.generated.is_none())
                || shape.columns.iter().any(|sent| sent.name == column.name)
        };
        let recorded: Vec<&Object> = columns.iter().map(|record| &record.object).filter(is_sent).collect();
        let is_history = record.object.table().is_some_and(|own| !own.table.mode().is_copy());
        let added =
            added_columns(&recorded, shape, is_history).filter(|_| known.table_name(&record.object) == shape.name);
        let (only_grew, added) = (added.is_some(), &added.unwrap_or_default());
        if rule == Ddl::Stop || self.reordered || only_grew && added.is_empty() && !is_history {
            return Ok(as_it_is?);
        }
        if only_grew && !added.is_empty() && self.add_sent_columns(shape, added).await? {
            let found = self.describe(&shape.name).await.doing("describe a table at the destination")?;
            return Ok(Plan::new(shape, &shape.name, found, None)?);
        }
        match as_it_is {
            Ok(plan) if is_history => Ok(plan),
            Err(fault) if is_history && !fault.is_passing() => {
                Err(Box::new(Refusal { fault, change: None, conflict: None, misfit: Some(shape.table) }))
            }
            Err(fault) if rule == Ddl::Keep && record.holds_more => Err(fault.into()),
            Ok(plan) if rule == Ddl::Keep && record.holds_more => Ok(plan),
            _ => {
                let fault =
                    millrace_model::Fault::blocked(format!("{} has changed its form unannounced", shape.name), "");
                Err(Box::new(Refusal { fault, change: None, conflict: None, misfit: Some(shape.table) }))
            }
        }
    }

    /// Under the names that the destination still has, and without the columns that it lacks.
    async fn plan_as_it_was(
        &self,
        shape: &Arc<Shape>,
        known: &Known,
        table: &Record,
        columns: &[&Record],
    ) -> Result<Plan> {
        let former_schema =
            table.object.schema.as_ref().and_then(|schema| known.get(schema.key())?.former_name.as_ref());
        let in_former_schema = former_schema.map(|schema| TableName::new(&schema.name, &shape.name.name));
        let (mut name, mut found) = (&shape.name, None);
        for candidate in table.former_name.iter().chain(&in_former_schema).chain([&shape.name]) {
            if found.is_none() {
                (name, found) =
                    (candidate, self.describe(candidate).await.doing("describe a table at the destination")?);
            }
        }
        let former =
            columns.iter().filter_map(|column| Some((column.object.name.clone(), column.former_name.clone()?.name)));
        Plan::new(shape, name, found, Some(&former.collect()))
    }

    /// False if one is of a type that the destination may lack. A description brings their defaults and constraints.
    async fn add_sent_columns(&mut self, shape: &Shape, added: &[ShapeColumn]) -> Result<bool> {
        let mut known = Known::default();
        self.fetch(&mut known, &[among("key", added.iter().map(|column| Key(TYPES, column.type_id, 0)))]).await?;
        let mut types = Vec::new();
        for column in added {
            types.push(match known.object(Key(TYPES, column.type_id, 0)) {
                _ if column.type_id < FIRST_LOCAL_TYPE => {
                    format!("format_type({}, {})", column.type_id, column.type_modifier)
                }
                Some(own) if own.kind == Kind::Type => literal(&known.name(own)),
                _ => return Ok(false),
            });
        }
        // The statements of other tables stay good, and are about to be used.
        let plans = std::mem::take(&mut self.plans);
        self.begin_schema_work().await?;
        for (column, type_name) in added.iter().zip(types) {
            let query = format!(
                "SELECT format('ALTER TABLE %s ADD COLUMN IF NOT EXISTS %s %s', coalesce(pg_partition_root(id), id), {}, {type_name})
                 FROM to_regclass({}) id WHERE id IS NOT NULL",
                literal(&quote_identifier(&column.name)),
                literal(&shape.name.sql())
            );
            let sql = self.text_rows(&query).await.doing("describe a table at the destination")?.concat().concat();
            self.client.batch_execute(&sql).await.map_err(|error| statement_fault(&error.into(), &sql, BY_HAND))?;
        }
        self.end_schema_work().await?;
        self.plans = plans;
        Ok(true)
    }
}
