use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use millrace_model::{
    Change, ColumnSchema, Op, RowSchema, RowWriter, TableName, TableRef, Value,
    binding::{Binding, BoundColumn},
    rule::Rule,
    schema::ColumnTraits,
    slice::{Bucket, JoinState, Slicing},
};

use super::*;

const LINK: &str = "select rep from link where link.customer = customer.id and link.kind <> 0";
const LINE: &str = "select l.rep from sale s join link l using (customer) where s.id = line.sale and l.kind <> 0";
const SALE: &str = "select rep from link where kind <> 0 and link.customer = sale.customer union select sale.rep";
/// A customer's rep also sees the customers one level below.
const BELOW: &str =
    "select rep from link where kind <> 0 and customer in (select id from customer p where p.id = customer.parent)";

/// Each has an id and three more integers.
fn table(id: u32, name: &str, columns: [&str; 3], subscribe_by: &str) -> TableRef {
    let column = |(number, name): (i32, &str)| BoundColumn {
        number,
        name: name.into(),
        meaning: ColumnTraits { base_type: 23, class: 'b', in_key: number == 1, ..ColumnTraits::default() },
        type_id: 23,
        ..BoundColumn::default()
    };
    let bound_as = TableRef::named(id, TableName::new("public", name));
    let rule = Rule { subscribe_by: Some(subscribe_by.into()), ..Rule::default() };
    let columns = (1..).zip(["id"].into_iter().chain(columns)).map(column).collect();
    let binding = Binding {
        rule,
        origin: None,
        mask_key: None,
        bound_as: bound_as.clone(),
        columns,
        hold: Default::default(),
        later_names: Vec::new(),
    };
    TableRef { binding: Some(binding.into()), ..bound_as }
}

fn tables(customer: &str) -> Vec<TableRef> {
    vec![
        table(1, "customer", ["parent", "b", "c"], customer),
        table(2, "link", ["rep", "customer", "kind"], "rep"),
        table(3, "sale", ["rep", "customer", "c"], SALE),
        table(4, "line", ["sale", "b", "c"], LINE),
    ]
}

type Data = BTreeMap<(u32, u8), [u8; 3]>;

fn slice_of(data: &Data, reps: &[u8]) -> Data {
    let is_linked = |customer: u8| {
        data.iter().any(|(key, link)| key.0 == 2 && reps.contains(&link[0]) && link[1] == customer && link[2] != 0)
    };
    let is_in = |&(&(table, id), row): &(&(u32, u8), &[u8; 3])| match table {
        1 => is_linked(id) || data.contains_key(&(1, row[0])) && is_linked(row[0]),
        2 => reps.contains(&row[0]),
        3 => reps.contains(&row[0]) || is_linked(row[1]),
        _ => data.get(&(3, row[0])).is_some_and(|sale| is_linked(sale[1])),
    };
    data.iter().filter(is_in).map(|(key, row)| (*key, *row)).collect()
}

#[test]
fn each_subscriber_has_its_slice_after_every_change_and_gets_parents_first() {
    let tables = tables(&format!("{LINK} union {BELOW}"));
    let reps = [vec![0], vec![1], vec![1, 2]];
    let join_state =
        review(None, &tables, &Plans::new(&tables), None, 1, None).map(|state| JoinState { is_filled: true, ..state });
    let parents = [(2, vec![1]), (3, vec![1]), (4, vec![3])].into();
    let slicing = Slicing { join_state, parents, ..Slicing::default() };
    let names = reps.clone().map(|site_reps| site_reps.iter().map(u8::to_string).collect::<Vec<_>>());
    let row_schema = |table: &TableRef| {
        let column = |bound: &BoundColumn| ColumnSchema {
            name: bound.name.clone(),
            type_id: 23,
            type_modifier: -1,
            identifies: true,
        };
        let columns = table.binding.as_ref().unwrap().columns.iter().map(column).collect();
        Arc::new(RowSchema {
            table: table.id,
            name: table.name.clone(),
            full_identity: true,
            omissions: Default::default(),
            columns,
        })
    };
    let written = |(id, rest): (u8, [u8; 3])| {
        [[id].as_slice(), &rest]
            .concat()
            .iter()
            .map(|digit| Value::Text(std::slice::from_ref(&b"0123456789"[*digit as usize])))
            .collect::<RowWriter>()
    };
    for seed in 0..30 {
        let mut slicer = Slicer::new(&tables, &slicing, None, names.iter().map(Vec::as_slice).enumerate());
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut joins = BTreeMap::<Bucket, Rows>::new();
        let mut data = Data::new();
        let mut sites = [Data::new(), Data::new(), Data::new()];
        for _ in 0..200 {
            let table = rng.u32(1..5);
            let id = rng.u8(..5);
            let old = data.remove(&(table, id)).map(|row| (id, row));
            let new_id = Some(rng.u8(..5))
                .filter(|other| rng.u8(..5) == 0 && !data.contains_key(&(table, *other)))
                .unwrap_or(id);
            let new = (old.is_none() || rng.u8(..4) > 0).then(|| (new_id, [rng.u8(..5), rng.u8(..5), rng.u8(..3)]));
            data.extend(new.map(|(id, row)| ((table, id), row)));
            let op = Op::between(&old, &new);
            let schema = row_schema(&tables[table as usize - 1]);
            let [old, new] = [old, new].map(|row| row.map(written));
            let change = Change::new(&schema, op, old.as_ref().map(RowWriter::row), new.as_ref().map(RowWriter::row));
            let mut arrived = BTreeSet::new();
            let mut deliver = |table: &TableRef, change: &Change<'_>, takers: &[usize]| {
                let read = |row: millrace_model::Row<'_>| {
                    row.values().map(|value| value.text().unwrap()[0] - b'0').collect::<Vec<_>>()
                };
                for &taker in takers {
                    if let Some(old) = change.old.map(read) {
                        assert_eq!(sites[taker].remove(&(table.id, old[0])).unwrap(), old[1..], "seed {seed}");
                    }
                    if let Some(new) = change.new.map(read) {
                        assert_eq!(
                            sites[taker].insert((table.id, new[0]), [new[1], new[2], new[3]]),
                            None,
                            "seed {seed}"
                        );
                    }
                }
                if change.op == Op::Insert {
                    assert!(arrived.iter().all(|child| {
                        !slicing.parents.get(child).is_some_and(|parents| parents.contains(&table.id))
                    }));
                    arrived.insert(table.id);
                }
            };
            slicer.slice(&change, &mut joins, &mut deliver).unwrap();
            assert_eq!(sites, reps.each_ref().map(|site_reps| slice_of(&data, site_reps)), "seed {seed}");
        }
    }
}

#[test]
fn what_cannot_be_followed_is_refused_with_its_cause() {
    let deep = format!("select rep from link where {}1{}", "(".repeat(100), ")".repeat(100));
    for (text, said) in [
        ("select rep from link", "nothing ties public.link"),
        ("select rep from lnik where lnik.customer = customer.id", "the nearest is \"link\""),
        ("select rep from link where link.customer > customer.id", "equal columns"),
        ("select rep from link where link.customer = customer.id or link.kind = 1", "equal columns"),
        ("select max(rep) from link where link.customer = customer.id", "exactly one column"),
        ("select rep from link where link.customer = customer.id limit 1", "LIMIT"),
        ("select rep from link left join sale on sale.id = link.id", "no inner join"),
        ("select rep from link, sale where link.id = sale.id and sale.id = customer.id", "several tables have"),
        ("select rep from link where link.customer = customer.di", "no column \"di\""),
        ("select rep from link where link.customer = customer.id and not exists (select from sale)", "in `NOT EXISTS"),
        ("select rep from link; drop table link", "should end before"),
        ("parent + 1", "a column's name"),
        (&deep, "recursion"),
    ] {
        let plans = Plans::new(&tables(text));
        let refusal = plans.invalid_rules().map(|(_, why)| why.as_str()).collect::<String>();
        assert!(refusal.contains(said), "{text}: {refusal}");
    }
}
