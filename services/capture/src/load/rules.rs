//! A stream's rules over a load's description and rows.

use millrace_model::{Fault, Result, Secrets, TableRef, schema::Description};
use millrace_postgres::source::SourceTable;
use millrace_rules::{
    CopyShaper, Masker, described_columns, is_current, project, rebind,
    slice::{Plans, slice_condition},
    withhold_tables,
};
use millrace_store::StreamPlan;

pub(crate) type Slices = std::collections::BTreeMap<u32, String>;

pub(crate) fn rule_fault(table: &TableRef, why: &str) -> Fault {
    Fault::setup(
        format!("the rule for {} cannot be followed: {why}", table.name),
        "Change the rule or the row; the load then goes on.",
    )
}

type Shapers = Vec<Option<(TableRef, CopyShaper)>>;

/// Shapes the description by the bindings that apply has reported. Returns a shaper for each of `loaded` that needs one,
/// and the conditions for the rows of the stream's slice.
pub(crate) fn shape(
    stream: &StreamPlan,
    secrets: &dyn Secrets,
    mut tables: Vec<TableRef>,
    description: &mut Description,
    loaded: &[SourceTable],
) -> Result<(Shapers, Slices)> {
    tables.retain(|table| stream.selection.selects(table));
    if let Some(table) = tables.iter().find(|table| !is_current(&stream.shaping, table)) {
        return Err(Fault::passing(format!(
            "the load waits until the stream has come to the changed rule for {}",
            table.name
        )));
    }
    if stream.shaping.holds_new_objects() {
        let described = description.objects.iter().filter_map(|object| object.table());
        let selected = described.filter(|it| !it.unlogged && stream.selection.selects(&it.table)).map(|it| it.table.id);
        let held: Vec<u32> = selected.filter(|id| tables.iter().all(|table| table.id != *id)).collect();
        withhold_tables(&mut description.objects, held.into_iter());
    }
    if !stream.shaping.binds_any() {
        return Ok((loaded.iter().map(|_| None).collect(), Slices::new()));
    }
    let mut columns: std::collections::BTreeMap<u32, Vec<_>> = Default::default();
    for object in description.objects.iter().filter(|object| object.column().is_some()) {
        columns.entry(object.key.1).or_default().push(object.clone());
    }
    let described = description.objects.iter().filter_map(|object| object.table());
    let names: std::collections::BTreeMap<u32, _> = described.map(|it| (it.table.id, it.table.name.clone())).collect();
    for table in &mut tables {
        names.get(&table.id).into_iter().for_each(|name| table.name = name.clone());
        if let Some((binding, own)) = table.binding.as_ref().zip(columns.get(&table.id)) {
            table.binding = Some(rebind(binding, described_columns(own, table.id)));
        }
    }
    let (objects, gone) = project(std::mem::take(&mut description.objects), tables.iter());
    description.objects = objects;
    description.others.retain(|key| !gone.contains(key));
    let masker = Masker::open(&stream.shaping, secrets)?;
    let shaper = |SourceTable { loaded, .. }: &SourceTable| {
        let table = tables.iter().find(|table| table.id == loaded.id)?;
        let binding = table.binding.as_ref().filter(|binding| stream.shaping.shapes_all() || binding.has_effect())?;
        let shaper = CopyShaper::new(table, binding, loaded.columns.as_ref()?, masker.as_ref());
        Some(shaper.map(|shaper| (table.clone(), shaper)).map_err(|why| rule_fault(table, &why)))
    };
    let (plans, mut slices) = (Plans::new(&tables), Slices::new());
    for table in tables.iter().filter(|table| loaded.iter().any(|own| own.loaded.id == table.id)) {
        let slice = slice_condition(&plans, table.id, stream.subscribers()).map_err(|why| rule_fault(table, &why))?;
        slices.extend(slice.map(|slice| (table.id, slice)));
    }
    Ok((loaded.iter().map(|loaded| shaper(loaded).transpose()).collect::<Result<_>>()?, slices))
}
