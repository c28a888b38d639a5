//! More connections for a load, which commit beside the ledger.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use millrace_model::Result;
use millrace_schedule::TableRows;
use tokio::sync::Barrier;

use super::Target;

/// Fewer bytes are not worth another connection.
const LEAST_SHARE: usize = 1 << 20;
/// They commit together, so that a crash seldom leaves rows that come again. But one may be waiting for another's key.
const PATIENCE: Duration = Duration::from_secs(1);

/// Into at most `count` runs of about the same size.
fn share_out(rows: Vec<TableRows>, bytes: usize, count: usize) -> Vec<Vec<TableRows>> {
    let (mut shares, mut given) = (vec![Vec::<TableRows>::new(); count], 0);
    for mut own in rows {
        for chunk in std::mem::take(&mut own.chunks) {
            let share = &mut shares[(given + chunk.len() / 2) * count / (bytes + 1)];
            given += chunk.len();
            match share.last_mut().filter(|last| last.table == own.table) {
                Some(last) => last.chunks.push(chunk),
                None => share.push(TableRows { chunks: vec![chunk], ..own.clone() }),
            }
        }
    }
    shares
}

impl Target {
    /// As many of `wanted` as the stream may have and the destination lets in.
    pub(super) async fn helpers(&self, wanted: usize) -> Vec<Target> {
        let connect = |_| Self::connect(self.server.clone(), self.stream.clone(), self.epoch);
        let wanted = Some(wanted.min(self.stream.agents)).filter(|_| self.stream.agents > 1).unwrap_or(0);
        join_all((0..wanted).map(connect)).await.into_iter().flatten().collect()
    }

    pub(super) async fn copy_side_by_side(&mut self, rows: Vec<TableRows>, may_commit: bool) -> Result<()> {
        let bytes: usize = rows.iter().flat_map(|own| &own.chunks).map(|chunk| chunk.len()).sum();
        let wanted = if may_commit { bytes / LEAST_SHARE } else { 0 };
        if wanted > 1 && self.copiers.is_none() {
            self.copiers = Some(self.helpers(usize::MAX).await);
        }
        let Some(copiers) = self.copiers.as_mut().filter(|copiers| copiers.len().min(wanted) > 1) else {
            return self.copy_for_load(rows).await;
        };
        let shares = share_out(rows, bytes, copiers.len().min(wanted));
        let barrier = Barrier::new(shares.len());
        let copy = async |copier: &mut Target, share| {
            copier.copy_for_load(share).await?;
            let _ = tokio::time::timeout(PATIENCE, barrier.wait()).await;
            copier.commit_beside_ledger().await
        };
        try_join_all(copiers.iter_mut().zip(shares).map(|(copier, share)| copy(copier, share))).await.map(drop)
    }
}
