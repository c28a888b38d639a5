//! What rules make of the schema.
//!
//! A table whose rows are only filtered keeps all its parts. One whose columns or name change keeps only
//! those that can be said again in the new names: columns, keys, plain indexes and foreign keys. The text
//! of a default, a check or a view would name what is not there, and might show what is to be hidden.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use millrace_model::{
    TableName, TableRef,
    binding::Binding,
    hold::ColumnId,
    quote_identifier,
    rule::{Mode, Rule, history},
    schema::{Column, ColumnTraits, Detail, Key, Kind, Object, Reference, SchemaRef, number_for},
};
use millrace_types::oid;

use crate::{
    layout::{Content, Layout, Output},
    modes::without_domain,
};

/// Beyond the numbers of real columns.
const FIRST_ADDED_COLUMN: i32 = 2000;
const ORIGIN_COLUMN: i32 = 9000;

/// Whether the destination may have rows that the source has not, or lack some.
fn may_differ(rule: &Rule) -> bool {
    rule.leaves_out_changes() || !rule.mode().is_copy()
}

/// A table that has a rule.
struct Ruled {
    binding: Arc<Binding>,
    target: TableName,
    /// `None` if the rule does not fit its columns.
    layout: Option<Layout>,
}

fn column_list(names: &[String]) -> String {
    names.iter().map(|name| quote_identifier(name)).collect::<Vec<_>>().join(", ")
}

impl Ruled {
    fn output(&self, is_wanted: impl Fn(i32, &str) -> bool) -> Option<&Output> {
        let index = self.binding.columns.iter().position(|column| is_wanted(column.number, &column.name))?;
        self.layout.as_ref()?.outputs.iter().find(|output| output.source() == Some(index))
    }

    /// The names under which these are sent, if all are, and which of them are masked.
    fn sent(&self, names: &[String], is_key: bool) -> Option<(Vec<String>, Vec<bool>)> {
        let outputs = names.iter().map(|name| self.output(|_, column_name| column_name == name));
        let (mut names, masks): (Vec<_>, _) = outputs
            .map(|output| output.map(|output| (output.name.clone(), matches!(output.content, Content::Masked(_)))))
            .collect::<Option<_>>()?;
        names.extend(self.binding.origin.iter().filter(|_| is_key).map(|origin| origin.column.clone()));
        Some((names, masks))
    }

    /// The table, with the schema, columns and key that the rule adds.
    fn table(&self, mut table: Object) -> Vec<Object> {
        let whole = Some(table.key);
        let mut objects = Vec::new();
        if table.schema.as_ref().is_some_and(|schema| schema.name != self.target.schema) {
            let (schema, object) = SchemaRef::made_up(&self.target.schema);
            objects.push(object);
            table.needs = vec![schema.key()];
            table.schema = Some(schema);
        }
        table.name.clone_from(&self.target.name);
        table.settings.retain(|name, _| !matches!(name.as_str(), "identity" | "type"));
        let outputs = self.layout.iter().flat_map(|layout| &layout.outputs);
        for (number, output) in (FIRST_ADDED_COLUMN..).zip(outputs.clone().filter(|output| output.source().is_none())) {
            let column = match &output.content {
                Content::Computed(expression, _) => Column::of_type(expression.column_type()),
                _ => Column { not_null: Some("NOT NULL".into()), ..Column::of_type((oid::TEXT, "text")) },
            };
            let number = if matches!(output.content, Content::Origin(_)) { ORIGIN_COLUMN } else { number };
            let object = Object::new(Key(table.key.0, table.key.1, number), Kind::Column, whole, &output.name);
            objects.extend(self.with_before(Object { detail: Some(Detail::Column(column)), ..object }));
        }
        let rule = &self.binding.rule;
        let origin = self.binding.origin.as_ref();
        let stamp = (ORIGIN_COLUMN + 1..).zip(history::COLUMNS).filter(|_| rule.mode() == Mode::History);
        for (number, (name, kind)) in stamp {
            let object = Object::new(Key(table.key.0, table.key.1, number), Kind::Column, whole, name);
            let not_null = (name != history::COMMITTED_AT).then(|| "NOT NULL".into());
            objects
                .push(Object { detail: Some(Detail::Column(Column { not_null, ..Column::of_type(kind) })), ..object });
        }
        let (key, seed): (Vec<String>, _) = if rule.is_full_history() {
            let key = origin.map(|origin| &*origin.column).into_iter().chain([history::SEQUENCE, history::ORDER]);
            // It must outlast a rename, and be the same for all sources that share the table.
            (key.map(Into::into).collect(), origin.map_or(table.key.to_string(), |_| self.target.to_string()))
        } else {
            let key = outputs.filter(|output| output.is_key && rule.key.is_some());
            (key.map(|output| output.name.clone()).collect(), format!("{} {:?}", self.target, rule.key))
        };
        if !key.is_empty() && table.table().is_some_and(|described| described.partition_by.is_none()) {
            objects.push(Object::primary_key(
                &TableRef::named(table.key.1, self.target.clone()),
                number_for(&seed),
                key,
            ));
        }
        objects.push(table);
        objects
    }

    /// A column, and that for its values before a change if there is one.
    fn with_before(&self, object: Object) -> Vec<Object> {
        let column = object.column().filter(|_| self.binding.rule.shows_before() && object.key.2 != ORIGIN_COLUMN);
        let before = column.map(|column| {
            let meaning = ColumnTraits { in_key: false, ..column.meaning };
            Object {
                key: Key(object.key.0, object.key.1, object.key.2 + history::BEFORE_NUMBER),
                name: history::before(&object.name),
                detail: Some(Detail::Column(Column { not_null: None, meaning, ..column.clone() })),
                ..object.clone()
            }
        });
        [object].into_iter().chain(before).collect()
    }

    fn column(&self, mut object: Object) -> Option<Object> {
        let output = self.output(|number, _| number == object.key.2)?;
        let mut column = Column { identity: None, ..object.column()?.clone() };
        if matches!(output.content, Content::Masked(_)) {
            column =
                Column { not_null: column.not_null, version: column.version, ..Column::of_type((oid::TEXT, "text")) };
            object.needs = Vec::new();
            object.settings = BTreeMap::new();
        }
        // Another source may have no value for it yet.
        column.not_null =
            column.not_null.filter(|_| self.binding.origin.is_none() || output.is_key).map(|_| "NOT NULL".into());
        if !self.binding.rule.mode().is_copy() {
            column.not_null.take_if(|_| !(self.binding.rule.is_condensed() && output.is_key));
            column = without_domain(column);
        }
        Some(Object { name: output.name.clone(), detail: Some(Detail::Column(column)), ..object })
    }

    /// The table's links to `parents`, unless the destination's tables could not have them.
    fn place<'r>(&self, mut object: Object, parents: impl Fn(u32) -> Option<&'r Ruled>) -> Option<Object> {
        let Some(Detail::Place(place)) = &mut object.detail else { return None };
        let kind_of = |output: &Output| (output.name.clone(), std::mem::discriminant(&output.content));
        let child_outputs: Vec<_> = self.layout.iter().flat_map(|layout| &layout.outputs).map(kind_of).collect();
        let can_inherit = |id: &u32| {
            let parent =
                parents(*id).filter(|parent| parent.binding.changes_schema() && parent.binding.rule.mode().is_copy());
            let layout = parent.and_then(|parent| parent.layout.as_ref());
            layout.is_some_and(|layout| layout.outputs.iter().all(|output| child_outputs.contains(&kind_of(output))))
        };
        // A history has rows without values, which no partition takes.
        let keeps_parents =
            self.binding.rule.mode().is_copy() && (place.bound.is_some() || place.parents.iter().all(can_inherit));
        if !keeps_parents {
            return None;
        }
        if place.bound.is_none() {
            let sent = |name: &String| Some(self.output(|_, column_name| column_name == name)?.name.clone());
            place.inherited_columns = place.inherited_columns.iter().filter_map(sent).collect();
            place.inherited_checks.clear();
        }
        Some(object)
    }

    fn key_or_index(&self, mut object: Object) -> Option<Object> {
        let table = self.target.sql();
        let name = quote_identifier(&object.name);
        let definition = match object.detail.as_mut()? {
            Detail::Constraint { key: Some(key), columns, timing, .. }
                if key != "PRIMARY KEY" || self.binding.rule.key.is_none() =>
            {
                *columns = self.sent(columns, true)?.0;
                format!("ALTER TABLE {table} ADD CONSTRAINT {name} {key} ({}) {timing}", column_list(columns))
            }
            Detail::Index { unique, columns: Some(columns), .. } if object.definition.is_some() => {
                *columns = self.sent(columns, *unique)?.0;
                let kind = if *unique { "UNIQUE INDEX" } else { "INDEX" };
                format!("CREATE {kind} {name} ON {table} ({})", column_list(columns))
            }
            _ => return None,
        };
        object.settings.clear();
        Some(Object { definition: Some(definition), ..object })
    }

    /// Rows that the source no longer has may break a later constraint, or hold a unique value again. So only the key stays.
    fn could_refuse_rows(&self, object: &Object) -> bool {
        let is_key = |names: &[String]| {
            !self.binding.rule.is_full_history()
                && self.sent(names, false).is_some_and(|(sent, _)| {
                    self.layout
                        .iter()
                        .flat_map(|layout| &layout.outputs)
                        .filter(|output| output.is_key && output.source().is_some())
                        .all(|key| sent.contains(&key.name))
                        && self.layout.iter().flat_map(|layout| &layout.outputs).any(|output| output.is_key)
                })
        };
        may_differ(&self.binding.rule)
            && match &object.detail {
                Some(Detail::Constraint { key, columns, .. }) => key.is_none() || !is_key(columns),
                Some(Detail::Index { unique: true, columns, .. }) => {
                    object.definition.is_some() && !columns.as_deref().is_some_and(is_key)
                }
                _ => false,
            }
    }
}

fn foreign_key(mut object: Object, from: Option<&Ruled>, to: Option<&Ruled>) -> Option<Object> {
    let Some(Detail::Constraint { columns, references: Some(reference), timing, valid, .. }) = &mut object.detail
    else {
        return None;
    };
    let Reference { from: from_name, to: to_name, columns: referenced, is_partitioned, table: parent_id } =
        reference.clone();
    let rules = || [from, to].into_iter().flatten().map(|ruled| &ruled.binding);
    let lacks_rows = to.is_some_and(|to| to.binding.rule.leaves_out_rows() || to.binding.rule.key.is_some());
    if lacks_rows || rules().any(|binding| may_differ(&binding.rule)) {
        return None;
    } else if !rules().any(|binding| binding.changes_schema()) {
        return Some(object);
    }
    let side = |ruled: Option<&Ruled>, table: &TableName, names: &[String]| match ruled {
        Some(ruled) => ruled.sent(names, true).map(|(names, masks)| (ruled.target.sql(), column_list(&names), masks)),
        None => Some((table.sql(), column_list(names), vec![false; names.len()])),
    };
    let (table, child_columns, masks) = side(from, &from_name, columns)?;
    let (parent, parent_columns, parent_masks) = side(to, &to_name, &referenced)?;
    if masks != parent_masks || is_partitioned {
        return None;
    }
    // Another source's rows may be half loaded.
    *valid &= rules().all(|binding| binding.origin.is_none());
    let name = quote_identifier(&object.name);
    let unchecked = if *valid { "" } else { " NOT VALID" };
    let timing = if timing.starts_with("NOT") { "" } else { timing };
    object.definition = Some(format!(
        "ALTER TABLE {table} ADD CONSTRAINT {name} FOREIGN KEY ({child_columns}) REFERENCES {parent} ({parent_columns}) {timing}{unchecked}"
    ));
    object.needs = object.whole.into_iter().chain([Key::relation(parent_id)]).collect();
    Some(object)
}

/// `tables` are the stream's, with their bindings. Returns the objects that it gets, and those that it does not.
pub fn project<'t>(objects: Vec<Object>, tables: impl Iterator<Item = &'t TableRef>) -> (Vec<Object>, BTreeSet<Key>) {
    let keys: BTreeSet<Key> = objects.iter().map(|object| object.key).collect();
    let related: BTreeSet<Key> = objects
        .iter()
        .flat_map(|object| object.needs.iter().chain(&object.whole).chain([&object.key]))
        .copied()
        .chain(objects.iter().filter_map(Object::place).flat_map(|place| &place.parents).copied().map(Key::relation))
        .collect();
    let ruled = tables.filter(|table| related.contains(&Key::relation(table.id))).filter_map(|table| {
        let binding = table.binding.clone()?;
        Some((
            table.id,
            Ruled { layout: Layout::new(&binding, &binding.columns).ok(), target: table.target(), binding },
        ))
    });
    let ruled: BTreeMap<u32, Ruled> = ruled.collect();
    let of = |key: Key| ruled.get(&key.as_relation()?);
    let has_changed_schema = |key: &Key| of(*key).is_some_and(|ruled| ruled.binding.changes_schema());
    let partitioned: BTreeSet<Key> = objects
        .iter()
        .filter(|object| object.table().is_some_and(|table| table.partition_by.is_some()))
        .map(|object| object.key)
        .collect();

    let held_columns: BTreeSet<ColumnId> = ruled
        .iter()
        .flat_map(|(id, ruled)| {
            ruled.binding.columns.iter().filter(|column| column.is_held).map(|column| (*id, column.number))
        })
        .collect();
    let is_held = |object: &Object| {
        let column_id = object.column().map(|_| (object.key.1, object.key.2));
        column_id.iter().chain(&object.columns_used).any(|column| held_columns.contains(column))
    };
    let mut kept = Vec::new();
    for mut object in objects.into_iter().filter(|object| !is_held(object)) {
        if let (Some(Detail::Table(described)), Some(ruled)) = (&mut object.detail, of(object.key)) {
            described.table.binding = Some(ruled.binding.clone());
        }
        let table = object.whole.unwrap_or(object.key);
        if let (Some(Detail::Column(column)), Some(ruled)) = (&mut object.detail, of(table)) {
            let may_lack_value =
                ruled.binding.rule.leaves_out_changes() && column.identity.is_none() && !column.meaning.in_key;
            column.not_null.take_if(|_| may_lack_value && ruled.binding.rule.key.is_none());
        }
        match (object.kind, of(table)) {
            (Kind::ForeignKey, from) => {
                let Some(Detail::Constraint { references: Some(reference), .. }) = &object.detail else { continue };
                let to = ruled.get(&reference.table);
                kept.extend(foreign_key(object, from, to));
            }
            (_, Some(ruled)) if ruled.could_refuse_rows(&object) => {}
            (kind, Some(ruled)) if ruled.binding.changes_schema() => match kind {
                Kind::Table => kept.extend(ruled.table(object)),
                Kind::Column => {
                    kept.extend(ruled.column(object).into_iter().flat_map(|column| ruled.with_before(column)))
                }
                Kind::Constraint | Kind::Index if !partitioned.contains(&table) => {
                    kept.extend(ruled.key_or_index(object))
                }
                Kind::Place => kept.extend(ruled.place(object, |id| of(Key::relation(id)))),
                _ => {}
            },
            _ if object.needs.iter().any(has_changed_schema) => {}
            _ => kept.push(object),
        }
    }
    loop {
        let left: BTreeSet<Key> = kept.iter().map(|object| object.key).collect();
        let gone = &keys - &left;
        let is_orphan = |object: &Object| {
            let needs = object
                .needs
                .iter()
                .filter(|_| !matches!(object.kind, Kind::Table | Kind::Column | Kind::Constraint | Kind::ForeignKey));
            needs.chain(&object.whole).any(|key| gone.contains(key))
        };
        if kept.extract_if(.., |object| is_orphan(object)).count() == 0 {
            return (kept, gone);
        }
    }
}
