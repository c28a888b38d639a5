//! Writes changes by the fast path where it can, with the exact path behind it.

use bytes::{BufMut, BytesMut};
use futures_util::future::join;
use millrace_model::{Change, Fault, Op, Result, definitions::OnConflict};
use millrace_schedule::{Refusal, Settled};
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use super::{
    Target,
    plans::{Met, tables_of},
};
use crate::error::{DbError, INSUFFICIENT_PRIVILEGE, UNSUPPORTED};

/// A parameter that is already in its type's binary form.
#[derive(Debug)]
pub(super) struct Raw<'a>(pub Option<&'a [u8]>);

impl ToSql for Raw<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        out.put_slice(self.0.unwrap_or_default());
        Ok(if self.0.is_some() { IsNull::No } else { IsNull::Yes })
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

/// Whether the destination objects to the rows themselves, rather than to the role or the moment.
pub(super) fn objects_to_rows(error: &DbError) -> bool {
    !error.is_passing() && !error.is(INSUFFICIENT_PRIVILEGE) && !error.is(UNSUPPORTED)
}

pub(super) fn rejection(error: &DbError, doing: &str) -> Fault {
    if objects_to_rows(error) {
        Fault::blocked(
            format!("the destination refused to {doing}: {}", error.message),
            "Remove that cause at the destination.",
        )
    } else {
        error.fault(&format!("{doing} at the destination"), "Make the destination's table match the source's.")
    }
}

impl Target {
    pub(super) async fn write_changes(
        &mut self,
        changes: &[Change<'_>],
        on_conflict: OnConflict,
    ) -> Result<Vec<Settled>, Box<Refusal>> {
        let (mut settled, mut start) = (Vec::new(), 0);
        while start < changes.len() {
            // A run is all truncates, or has none.
            let truncates = changes[start].op == Op::Truncate;
            let tables = tables_of(&changes[start..], |change| (change.op == Op::Truncate) == truncates);
            let run = &changes[start..][..tables.iter().map(|table| table.count).sum()];
            match self.write_run(run, &tables, on_conflict).await {
                Ok(found) => {
                    settled.extend(found.into_iter().map(|found| Settled { change: start + found.change, ..found }))
                }
                Err(mut refusal) => {
                    refusal.change = refusal.change.map(|change| start + change);
                    return Err(refusal);
                }
            }
            start += run.len();
        }
        Ok(settled)
    }

    async fn write_run(
        &mut self,
        changes: &[Change<'_>],
        tables: &[Met<'_>],
        on_conflict: OnConflict,
    ) -> Result<Vec<Settled>, Box<Refusal>> {
        self.plan(tables).await?;
        if changes[0].op == Op::Truncate {
            self.begin().await?;
            let emptied = self.not_kept(tables.iter().map(|table| table.shape).collect()).await?;
            if !emptied.is_empty() {
                self.empty(&emptied.iter().collect::<Vec<_>>()).await?;
            }
            return Ok(Vec::new());
        }
        let before_exact = match self.reduce(changes, tables) {
            None => self.opening(),
            Some(nets) => {
                let attempt = self.attempt();
                if self.write_fast(&attempt.open, &nets, tables).await? {
                    return Ok(Vec::new());
                }
                attempt.undo
            }
        };
        let (steered, plans_hold) = join(self.steer(&before_exact), self.plans_hold(tables)).await;
        steered?;
        if !plans_hold? {
            self.plan_anew(tables).await?;
        }
        self.write_exact(changes, on_conflict).await
    }
}
