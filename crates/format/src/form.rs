//! What consumers need to know of tables beyond what each change says: keys, defaults, and what is behind a type.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashMap;
use millrace_model::{
    Change, Conflict, ConflictKind, Shape, ShapeColumn, TableName, TableRef, schema,
    schema::{Detail, Key, Kind, Object, Order},
};
use serde::{Deserialize, Serialize};

use crate::Type;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Form {
    /// With its name at the destination, and its rule.
    pub table: TableRef,
    pub database: String,
    pub columns: Vec<ColumnForm>,
    /// The columns by which the log names its rows.
    pub key: Vec<String>,
    /// Set if its primary key has other columns than those.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub other_primary_key: Option<Vec<String>>,
    /// Those of `money` in its database, unless they are the usual ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fraction_digits: Option<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnForm {
    pub number: i32,
    pub name: String,
    pub kind: Type,
    pub not_null: bool,
    /// An expression in SQL.
    pub default: Option<String>,
    /// What rows that are older than the column have in it.
    pub fill: Option<String>,
    pub generated: bool,
    pub order: Order,
}

impl ColumnForm {
    pub fn new(number: i32, name: &str, kind: Type) -> Self {
        Self {
            number,
            name: name.into(),
            kind,
            not_null: false,
            default: None,
            fill: None,
            generated: false,
            order: Order::default(),
        }
    }
}

/// What a command has made of one table.
#[derive(Clone, Debug)]
pub struct Alteration {
    pub form: Form,
    pub former_name: Option<TableName>,
    pub dropped: bool,
    /// The source still has it, and the stream no longer.
    pub left: bool,
    /// Its rows have changed unlogged, and a load of them follows.
    pub reload: bool,
}

impl Form {
    /// `parts` are the table's.
    fn of(
        described: &schema::Table,
        database: &str,
        parts: &[&Object],
        labels: &dyn Fn(u32) -> Option<Vec<String>>,
    ) -> Self {
        let table = &described.table;
        let (mut columns, mut identity) = (BTreeMap::new(), Vec::new());
        for (object, column) in parts.iter().filter_map(|object| Some((object, object.column()?))) {
            let default = parts.iter().find(|part| part.kind == Kind::Default && part.name == object.key.2.to_string());
            let form = ColumnForm {
                not_null: column.not_null.is_some(),
                default: default.and_then(|it| Some(it.definition.as_ref()?.split_once(" SET DEFAULT ")?.1.to_owned())),
                fill: column.missing.clone(),
                generated: column.generated.is_some(),
                order: column.meaning.order,
                ..ColumnForm::new(
                    object.key.2,
                    &object.name,
                    Type { base: column.base.clone(), labels: labels(column.base.id) },
                )
            };
            columns.insert(form.number, form);
            identity.extend(column.meaning.in_key.then(|| object.name.clone()));
        }
        let primary = parts.iter().find_map(|part| match &part.detail {
            Some(Detail::Constraint { key: Some(key), columns, .. }) if key == "PRIMARY KEY" => Some(columns.clone()),
            _ => None,
        });
        let is_other =
            |key: &Vec<String>| !identity.is_empty() && BTreeSet::from_iter(key) != BTreeSet::from_iter(&identity);
        let (other_primary_key, primary) =
            if primary.as_ref().is_some_and(is_other) { (primary, None) } else { (None, primary) };
        let table = TableRef { name: table.target(), ancestors: Vec::new(), ..table.clone() };
        Self {
            table,
            database: database.into(),
            columns: columns.into_values().collect(),
            key: primary.unwrap_or(identity),
            fraction_digits: described.fraction_digits,
            other_primary_key,
        }
    }

    /// That of a load's rows, which have these columns.
    pub fn shape(&self, names: &[String]) -> Shape {
        let column = |name: &String| {
            let kind = self.columns.iter().find(|column| column.name == *name).map(|column| &column.kind);
            let (type_id, type_modifier) = kind.map_or((25, -1), |kind| (kind.id(), kind.base.modifier));
            ShapeColumn { name: name.clone(), type_id, type_modifier, identifies: true }
        };
        let (table, name) = (self.table.id, self.table.name.clone());
        Shape {
            table,
            name,
            full_identity: true,
            omissions: Default::default(),
            columns: names.iter().map(column).collect(),
        }
    }
}

/// A shape, with what is known of its columns.
pub struct Table {
    pub shape: Arc<Shape>,
    pub form: Form,
    pub shown_name: String,
    /// One for each of the shape's.
    pub columns: Vec<ColumnForm>,
    /// The columns by which a change names its row.
    pub identity: Vec<usize>,
}

impl Table {
    pub fn new(shape: &Arc<Shape>, form: Option<&Form>, database: &str) -> Self {
        let unknown = || Form {
            table: TableRef::named(shape.table, shape.name.clone()),
            database: database.into(),
            columns: Vec::new(),
            key: Vec::new(),
            other_primary_key: None,
            fraction_digits: None,
        };
        let form = form.cloned().unwrap_or_else(unknown);
        let column = |sent: &ShapeColumn| {
            let own = Type::of_sent(sent, form.fraction_digits);
            let known = form.columns.iter().find(|column| column.name == sent.name).cloned();
            // Without event triggers the form may be behind.
            let fits = |known: &ColumnForm| {
                own.id() != sent.type_id || (known.kind.id(), known.kind.base.modifier) == (own.id(), own.base.modifier)
            };
            known
                .filter(|known| fits(known) || !known.kind.is_built_in())
                .unwrap_or_else(|| ColumnForm::new(0, &sent.name, own))
        };
        let mut table = Self {
            shape: shape.clone(),
            shown_name: shape.name.to_string(),
            columns: shape.columns.iter().map(column).collect(),
            identity: Vec::new(),
            form,
        };
        let identifying = (0..shape.columns.len()).filter(|index| shape.columns[*index].identifies);
        table.identity =
            table.find(&table.form.key).filter(|_| shape.full_identity).unwrap_or_else(|| identifying.collect());
        // Only some versions log these, and no load has them.
        table.identity.iter().for_each(|index| table.columns[*index].generated &= shape.full_identity);
        table.identity.retain(|index| !table.columns[*index].generated);
        table
    }

    /// The columns of its primary key, in that key's order.
    pub fn key(&self) -> Option<Vec<usize>> {
        self.find(self.form.other_primary_key.as_ref().unwrap_or(&self.form.key))
    }

    fn find(&self, names: &[String]) -> Option<Vec<usize>> {
        let found = names.iter().map(|name| self.columns.iter().position(|column| column.name == *name));
        found.collect::<Option<Vec<_>>>().filter(|key| !key.is_empty())
    }

    /// Names a change for an operator.
    pub(crate) fn describe(&self, change: &Change<'_>) -> String {
        match change.message() {
            Some((prefix, _)) => format!(
                "the application's message with the prefix {:?}",
                String::from_utf8_lossy(&prefix[..prefix.len().min(200)])
            ),
            None if change.old.or(change.new).is_none() => format!("the truncate of {}", self.shape.name),
            None => format!(
                "the row of {} with key ({})",
                self.shape.name,
                Conflict::new(change, &self.identity, ConflictKind::RowExists).key_text()
            ),
        }
    }
}

#[derive(Clone, Default)]
pub struct Forms {
    forms: BTreeMap<u32, Form>,
    unsaved: BTreeSet<u32>,
    tables: HashMap<u32, Arc<Table>>,
}

impl Forms {
    pub fn new(forms: impl IntoIterator<Item = Form>) -> Self {
        Self { forms: forms.into_iter().map(|form| (form.table.id, form)).collect(), ..Self::default() }
    }

    pub fn get(&self, id: u32) -> Option<&Form> {
        self.forms.get(&id)
    }

    pub fn database(&self) -> Option<&str> {
        self.forms.values().next().map(|form| form.database.as_str())
    }

    /// Those that have changed since the last call; `None` for one that has gone.
    pub fn take_unsaved(&mut self) -> Vec<(u32, Option<&Form>)> {
        std::mem::take(&mut self.unsaved).into_iter().map(|id| (id, self.forms.get(&id))).collect()
    }

    pub fn table(&mut self, shape: &Arc<Shape>) -> &Arc<Table> {
        if !self.tables.get(&shape.table).is_some_and(|table| Arc::ptr_eq(&table.shape, shape) || table.shape == *shape)
        {
            let table = Table::new(shape, self.forms.get(&shape.table), self.database().unwrap_or_default());
            self.tables.insert(shape.table, table.into());
        }
        &self.tables[&shape.table]
    }

    /// Returns the one that it replaces.
    pub fn set(&mut self, id: u32, form: Option<Form>) -> Option<Form> {
        if self.forms.get(&id) != form.as_ref() {
            self.unsaved.insert(id);
            self.tables.remove(&id);
        }
        match form {
            Some(form) => self.forms.insert(id, form),
            None => self.forms.remove(&id),
        }
    }

    /// Takes in the tables among `objects` that are `wanted`. Returns each one's form before and after.
    pub fn learn(
        &mut self,
        objects: &[Object],
        database: &str,
        wanted: impl Fn(u32) -> bool,
    ) -> Vec<(Option<Form>, Form)> {
        let (mut parts, mut enums) = (BTreeMap::<Key, Vec<&Object>>::new(), BTreeMap::new());
        for object in objects {
            object.whole.into_iter().for_each(|whole| parts.entry(whole).or_default().push(object));
            if let Some(Detail::Labels(labels)) = &object.detail {
                enums.insert(object.key.1, labels.iter().map(|(_, label)| label.clone()).collect::<Vec<_>>());
            }
        }
        let has_enum = |form: &&Form| form.columns.iter().any(|column| enums.contains_key(&column.kind.base.id));
        for mut form in self.forms.values().filter(has_enum).cloned().collect::<Vec<_>>() {
            form.columns
                .iter_mut()
                .for_each(|it| it.kind.labels = enums.get(&it.kind.base.id).cloned().or(it.kind.labels.take()));
            self.set(form.table.id, Some(form));
        }
        let tables = objects
            .iter()
            .filter_map(Object::table)
            .filter(|table| table.partition_by.is_none() && wanted(table.table.id));
        let learned = tables.map(|table| {
            let id = table.table.id;
            let earlier = |type_id: u32| {
                self.get(id)?.columns.iter().find(|column| column.kind.base.id == type_id)?.kind.labels.clone()
            };
            let own = parts.get(&Key::relation(id)).map_or(&[][..], Vec::as_slice);
            let form =
                Form::of(table, database, own, &|type_id| enums.get(&type_id).cloned().or_else(|| earlier(type_id)));
            (self.set(id, Some(form.clone())), form)
        });
        learned.collect()
    }
}
