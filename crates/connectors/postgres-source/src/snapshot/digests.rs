//! The source's half of a comparison of objects.

use millrace_model::{
    FaultCode, Result, TableName,
    compare::{Ask, Container, Digest},
    schema::{Description, Kind, Object, views_and_functions},
};
use millrace_postgres_catalog::digest;
use millrace_postgres_client::{DIVISION_BY_ZERO, Explain, Session, rows, run};
use serde::Deserialize;

use super::scanner::UNLOCK;

/// Reads the digests of materialized views and large objects, some at a time.
#[derive(Default)]
pub(super) struct Digests {
    /// The views left to read, in reverse order.
    views: Vec<TableName>,
    /// The last large object that has been read, unless none is left.
    large_objects_after: Option<u32>,
}

impl Digests {
    pub(super) fn new(ask: &Ask, description: &Description) -> Self {
        let views = description.objects.iter().filter(|object| ask.with_views && object.kind == Kind::MaterializedView);
        // A view is younger than those that it reads, so a repair refreshes them in this order.
        let mut views: Vec<Object> = views.cloned().collect();
        views.sort_by_key(|view| std::cmp::Reverse(view.key));
        let large_objects_after = (ask.with_large_objects && description.has_large_objects).then_some(0);
        Self { views: views_and_functions(&views).into_iter().map(|(_, name)| name).collect(), large_objects_after }
    }

    /// Empty once all have been read.
    pub(super) async fn next(&mut self, connection: &mut Session) -> Result<Vec<Digest>> {
        while let Some(view) = self.views.pop() {
            if let Some(digest) = view_digest(connection, &view).await? {
                return Ok(vec![digest]);
            }
        }
        let Some(after) = self.large_objects_after.take() else { return Ok(Vec::new()) };
        let digests = large_object_digests(connection, after).await?;
        if let Some(Digest { container: Container::LargeObject(last), .. }) = digests.last() {
            self.large_objects_after = Some(*last);
        }
        Ok(digests)
    }
}

/// `None` if the view is not populated.
async fn view_digest(connection: &mut Session, view: &TableName) -> Result<Option<Digest>> {
    #[derive(Deserialize)]
    struct State {
        is_readable: bool,
    }
    let state = digest::view_state_sql(view);
    let reading = async {
        let Some(State { is_readable }) = rows(connection, &state).await?.pop() else { return Ok(None) };
        if !is_readable {
            return Ok(Some(Digest { container: Container::MaterializedView(view.clone()), size: 0, hash: None }));
        }
        let found = rows(connection, &digest::view_sql(view)).await?.pop();
        run(connection, &format!("{state}; {UNLOCK}")).await.map(|()| found)
    };
    match reading.await {
        Err(error) if error.is(DIVISION_BY_ZERO) || error.is_missing_table() => {
            Err(FaultCode::ConcurrentDdl.fault(format!("{view} was refreshed or altered after the snapshot")))
        }
        outcome => outcome.doing(&format!("read {view}")),
    }
}

/// The next large objects after the one with this id.
async fn large_object_digests(connection: &mut Session, after: u32) -> Result<Vec<Digest>> {
    let query = digest::large_objects_sql(&format!("oid > {after}"));
    rows(connection, &query).await.doing("read the source's large objects")
}
