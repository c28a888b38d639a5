//! What a peer group's streams get of a member's log: its own writes, and no change that came from another.

use std::sync::Arc;

use millrace_model::{
    Change, Op, RowSchema, RowWriter, Value,
    peer::{Applied, Echo, Role, seen_schema},
};
use serde::{Deserialize, Serialize};

/// How far the member has applied each other member's changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    applied: Applied,
    /// The streams hear it with the member's next own write, so that an applied transaction sends nothing.
    is_news: bool,
}

pub struct Echoes {
    /// As of the last whole transaction.
    pub seen: Seen,
    /// Set if the open transaction is another member's.
    pub echo: Option<Echo>,
    has_told: bool,
    schema: Arc<RowSchema>,
}

impl Echoes {
    pub fn new(seen: Seen) -> Self {
        Self { seen, echo: None, has_told: false, schema: seen_schema() }
    }

    /// Whether the change goes to the other members. A truncate has been done as deletes. Of an applied transaction's
    /// versions, capture has kept only the removals.
    pub fn passes(&self, change: &Change<'_>, role: Role) -> bool {
        change.op != Op::Truncate && (self.echo.is_none() || role != Role::Row)
    }

    pub fn tell(&mut self, emit: &mut impl FnMut(&Change<'_>)) {
        if self.seen.is_news && !std::mem::replace(&mut self.has_told, true) {
            let json = serde_json::json!(self.seen.applied).to_string();
            let row: RowWriter = [Value::Text(json.as_bytes())].into_iter().collect();
            emit(&Change::new(&self.schema, Op::Insert, None, Some(row.row())));
        }
    }

    pub fn commit(&mut self) {
        self.seen.is_news &= !self.has_told;
        if let Some(Echo { member, at }) = self.echo.filter(|echo| self.seen.applied.get(&echo.member) < Some(&echo.at))
        {
            self.seen.applied.insert(member, at);
            self.seen.is_news = true;
        }
        self.abandon();
    }

    pub fn abandon(&mut self) {
        self.echo = None;
        self.has_told = false;
    }
}
