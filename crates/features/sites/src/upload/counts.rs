//! Keeps the sites' upload counts when Millrace is uninstalled from their source.

use async_trait::async_trait;
use millrace_model::Result;
use millrace_postgres_client::{Explain, sql::from_json};
use millrace_postgres_source::{Extension, Outcome, SourceSession};
use millrace_store::Store;

/// How many changes each site's database has uploaded. Waits for uploads that are under way.
pub(crate) async fn upload_counts(session: &mut SourceSession) -> Result<Vec<(String, u64)>> {
    const DOING: &str = "read the sites' upload counts";
    if !session.scalar::<bool>("SELECT to_regclass('millrace.uploads') IS NOT NULL", DOING).await? {
        return Ok(Vec::new());
    }
    let query = "SELECT coalesce(json_agg(json_build_array(copy, received)), '[]')::text FROM (TABLE millrace.uploads FOR UPDATE) own";
    from_json(&session.scalar::<String>(query, DOING).await?).doing(DOING)
}

/// A site whose subscription is defined again sends once more whatever it has no verdict on.
pub struct KeepUploadCounts(pub Store);

#[async_trait]
impl Extension for KeepUploadCounts {
    async fn uninstall(&self, session: &mut SourceSession) -> Result<Outcome> {
        for (copy, received) in upload_counts(session).await? {
            self.0.record_upload(&copy, received, None).await?;
        }
        Ok(Outcome::Done)
    }
}
