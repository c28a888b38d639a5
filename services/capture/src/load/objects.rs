//! The source's half of a comparison of objects.

use millrace_model::{
    Result, TableName,
    compare::{Ask, Container, Digest},
    schema::{Description, Key, Kind, Object},
};
use millrace_postgres::source::Snapshot;

/// The views and functions of a description, by which it shows what the rules take out of it.
pub(super) fn named(objects: &[Object]) -> Vec<(Key, TableName)> {
    let own = objects.iter().filter(|it| matches!(it.kind, Kind::View | Kind::MaterializedView | Kind::Function));
    own.filter_map(|it| Some((it.key, TableName::new(&it.schema.as_ref()?.name, &it.name)))).collect()
}

/// Reads the digests of what is in no log, some at a time.
pub(super) struct Digests {
    /// The next is the last.
    views: Vec<TableName>,
    /// The last large object that has been read, unless none is left.
    large_objects_after: Option<u32>,
}

impl Digests {
    pub(super) fn new(ask: &Ask, description: &Description) -> Self {
        let views = description.objects.iter().filter(|it| ask.with_views && it.kind == Kind::MaterializedView);
        // A view is younger than those that it reads, so a repair refreshes them in this order.
        let mut views: Vec<Object> = views.cloned().collect();
        views.sort_by_key(|view| std::cmp::Reverse(view.key));
        let large_objects_after = (ask.with_large_objects && description.has_large_objects).then_some(0);
        Self { views: named(&views).into_iter().map(|(_, name)| name).collect(), large_objects_after }
    }

    /// Empty once all have been read.
    pub(super) async fn next(&mut self, snapshot: &mut Snapshot) -> Result<Vec<Digest>> {
        while let Some(view) = self.views.pop() {
            if let Some(digest) = snapshot.view_digest(&view).await? {
                return Ok(vec![digest]);
            }
        }
        let Some(after) = self.large_objects_after.take() else { return Ok(Vec::new()) };
        let digests = snapshot.large_object_digests(after).await?;
        if let Some(Digest { container: Container::LargeObject(last), .. }) = digests.last() {
            self.large_objects_after = Some(*last);
        }
        Ok(digests)
    }
}
