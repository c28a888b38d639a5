//! More connections for a load, which commit separately from the checkpoint.

use std::time::Duration;

use futures_util::future::try_join_all;
use millrace_connector::TableRows;
use millrace_model::Result;
use tokio::sync::Barrier;

use crate::{checkpoint::commit_beside_checkpoint, connection::Connection, copy::copy_for_load};

/// Fewer bytes are not worth another connection.
const LEAST_SHARE: usize = 1 << 20;
/// The connections commit together, so that a crash seldom leaves rows that come again.
/// The wait is limited, because one connection may be waiting for another's key.
const COMMIT_WAIT: Duration = Duration::from_secs(1);

/// Splits `rows` into at most `count` runs of about the same size.
fn share_out(rows: Vec<TableRows>, bytes: usize, count: usize) -> Vec<Vec<TableRows>> {
    let mut shares = vec![Vec::<TableRows>::new(); count];
    let mut given = 0;
    for mut table_rows in rows {
        for chunk in std::mem::take(&mut table_rows.chunks) {
            let share = &mut shares[(given + chunk.len() / 2) * count / (bytes + 1)];
            given += chunk.len();
            match share.last_mut().filter(|last| last.table == table_rows.table) {
                Some(last) => last.chunks.push(chunk),
                None => share.push(TableRows { chunks: vec![chunk], ..table_rows.clone() }),
            }
        }
    }
    shares
}

#[derive(Default)]
pub(crate) struct Loader {
    /// Opened for a load's first large rows.
    copiers: Option<Vec<Connection>>,
}

impl Loader {
    pub(super) async fn copy(
        &mut self,
        connection: &mut Connection,
        rows: Vec<TableRows>,
        may_commit: bool,
    ) -> Result<()> {
        let bytes: usize = rows.iter().flat_map(|table_rows| &table_rows.chunks).map(|chunk| chunk.len()).sum();
        let wanted = if may_commit { bytes / LEAST_SHARE } else { 0 };
        if wanted > 1 && self.copiers.is_none() {
            self.copiers = Some(connection.helpers(usize::MAX).await);
        }
        let Some(copiers) = self.copiers.as_mut().filter(|copiers| copiers.len().min(wanted) > 1) else {
            return copy_for_load(connection, rows).await;
        };
        let shares = share_out(rows, bytes, copiers.len().min(wanted));
        let barrier = Barrier::new(shares.len());
        let copy = async |copier: &mut Connection, share| {
            copy_for_load(copier, share).await?;
            let _ = tokio::time::timeout(COMMIT_WAIT, barrier.wait()).await;
            commit_beside_checkpoint(copier).await
        };
        try_join_all(copiers.iter_mut().zip(shares).map(|(copier, share)| copy(copier, share))).await.map(drop)
    }
}
