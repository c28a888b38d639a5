//! A member's tables may have been renamed, or have gained or lost columns, while rows were on their way.

use std::sync::Arc;

use millrace_model::{
    Fault, Result, Shape, ShapeColumn,
    schema::{Key, SchemaChange},
};
use millrace_schedule::{Refusal, peer::unversioned, runs::Met};

use super::{DOING, Share, Work};
use crate::{
    Explain,
    sql::{list, literal},
    target::{Target, plan::Plan},
};

/// For the tables that a load has created, which the other streams had on record before they were there.
pub(crate) const NAME_ALL: &str = "millrace.peer_name(ARRAY(SELECT stream FROM millrace.peer_streams), NULL, false)";

impl Target {
    /// After a change, or with `None` after a description.
    pub(in crate::target) async fn look_up_names(&self, change: Option<&SchemaChange>) -> Result<()> {
        if self.stream.link.is_none() {
            return Ok(());
        }
        let keys = change.map_or("NULL".into(), |change| {
            let tables = change.objects.iter().filter_map(|object| object.table());
            format!("'{{{}}}'", list(tables.map(|own| Key::relation(own.table.id).to_string()), ","))
        });
        let sql = format!("SELECT millrace.peer_name(ARRAY[{}], {keys}, true)", literal(self.stream.id.as_str()));
        self.text_rows(&sql).await.map(drop).doing(DOING)
    }

    fn lacks(&self, shape: &Shape, what: &str) -> Fault {
        Fault::blocked(
            format!("{} {what} at the member", shape.name),
            format!(
                "Make it match there, or run `millrace load {} --table {}`.",
                self.stream.name,
                shape.name.shell_word()
            ),
        )
    }

    pub(in crate::target) async fn plan_at_member(&self, shape: &Arc<Shape>) -> Result<Plan> {
        let found = &self.member.tables[&shape.table];
        let name = found.name.as_ref().ok_or_else(|| self.lacks(shape, "does not exist"))?;
        let plan = Plan::new(shape, name, self.describe(name).await.doing(DOING)?, Some(&found.columns))?;
        let mut columns = shape.columns.iter().zip(&plan.columns);
        match columns.find(|(sent, own)| own.sql.is_empty() && !found.columns.contains_key(&sent.name)) {
            Some((sent, _)) => Err(self.lacks(shape, &format!("lacks the column {}", sent.name))),
            None => Ok(plan),
        }
    }

    /// For a table of which only removals have come.
    async fn own_shape(&self, table: u32) -> Result<Arc<Shape>> {
        let unknown = || {
            Fault::blocked("a table of the sender's is not known at the member", "Run `millrace load` for this stream.")
        };
        let name = self.member.tables[&table].name.clone().ok_or_else(unknown)?;
        let found = self.describe(&name).await.doing(DOING)?.ok_or_else(unknown)?;
        let columns = found.columns.into_iter().map(|column| ShapeColumn {
            name: column.name,
            type_id: column.type_id,
            type_modifier: ShapeColumn::GUESSED,
            identifies: true,
        });
        Ok(Shape { table, name, full_identity: true, omissions: Default::default(), columns: columns.collect() }.into())
    }

    /// Returns the shape that the table is planned for.
    pub(super) async fn plan_share(
        &mut self,
        table: u32,
        share: &Share<'_>,
        work: &Work<'_, '_>,
    ) -> Result<Arc<Shape>, Box<Refusal>> {
        let found = &work.turn.tables[&table];
        if self.member.tables.get(&table) != Some(found) {
            self.member.tables.insert(table, found.clone());
            self.plans.remove(&table);
            self.member.ties.remove(&table);
        }
        let mut shapes = share.rows.iter().map(|at| work.changes[*at].shape);
        let shape = match shapes.next().or(self.member.open.shapes.get(&table)) {
            Some(shape) => shape.clone(),
            None => self.own_shape(table).await?,
        };
        if shapes.any(|other| *other != shape) {
            return Err(unversioned(&shape.name).into());
        }
        self.member.open.shapes.insert(table, shape.clone());
        let first_change = share.rows.first().copied().or(share.stamps.first().map(|(at, _)| *at)).unwrap_or(0);
        self.plan(&[Met { shape: &shape, first_change, count: 0 }]).await?;
        Ok(shape)
    }
}
