//! Peer groups on their way through the services.

use std::{collections::BTreeMap, sync::Arc};

use millrace_types::oid;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Change, ColumnSchema, Id, Position, RowSchema, TableName, Value, name::Pattern};

/// Members are numbered as they join. No number is given twice.
pub type MemberNumber = u16;

/// How far each member's changes have been applied at another.
pub type Applied = BTreeMap<MemberNumber, Position>;

/// What all streams from one member have in common.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    /// Differs if the group is removed and defined again.
    pub group: Id,
    pub winner: Winner,
    pub counters: Counters,
    pub member: MemberNumber,
    /// The number of the next member to join.
    pub next_member: MemberNumber,
    /// The remainder of the member's sequence values, when they are divided by their increment.
    pub remainder: u8,
    /// The member had the data when it joined.
    pub had_data: bool,
    /// Of the members that are left, this one joined first. New members and tables are loaded from it.
    pub leads: bool,
    /// The member is leaving, and its streams end at this marker.
    pub leaves_at: Option<u64>,
}

/// The member at the far end of a stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub source: String,
    pub member: MemberNumber,
    /// This stream brings the member its first rows.
    pub is_seeded: bool,
}

/// Another member's transaction, as it is applied here.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Echo {
    pub member: MemberNumber,
    /// The position in that member's log. The default until it is known.
    pub at: Position,
}

/// What a member's snapshot holds of the group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SnapshotVersions {
    pub applied: Applied,
    pub floor: i64,
    /// The member stamps no more writes at or before this.
    pub promised: i64,
}

/// Starts the lines of a load that are a table's versions rather than its rows. COPY writes no such escape.
pub const VERSION_LINE: &[u8] = br"\V";

const VERSIONS: &str = "peer_versions";
const SEEN: &str = "peer_seen";

/// What a change in a group's stream is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Row,
    /// The version that an earlier change of its transaction has given to a row of this table.
    Version(u32),
    /// Its one value is the [`Applied`] of the member, from here on.
    Seen,
}

impl Role {
    pub fn of(change: &Change<'_>) -> Self {
        let table = || str::from_utf8(change.identity().values().next()?.text()?).ok()?.parse().ok();
        match (&*change.schema.name.schema, &*change.schema.name.name) {
            ("millrace", VERSIONS) => Role::Version(table().unwrap_or_default()),
            ("millrace", SEEN) => Role::Seen,
            _ => Role::Row,
        }
    }

    /// The user's table that the change is about.
    pub fn table(change: &Change<'_>) -> Option<u32> {
        match Self::of(change) {
            Role::Row => Some(change.schema.table),
            Role::Version(table) => Some(table),
            Role::Seen => None,
        }
    }
}

/// Whether no stream needs the change: a version that was pruned, or came with another member's transaction.
pub fn is_bookkeeping(change: &Change<'_>, is_echo: bool) -> bool {
    let is_removing = || change.new_values().nth(state::COLUMN) == Some(Value::Text(state::REMOVING.as_bytes()));
    (change.new.is_none() || is_echo) && matches!(Role::of(change), Role::Version(_)) && !is_removing()
}

/// The `state` of a row in `millrace.peer_versions`.
pub mod state {
    pub const WRITTEN: &str = "w";
    /// This member has removed the row in a clash, which the others have yet to hear.
    pub const REMOVING: &str = "R";
    pub const REMOVED: &str = "r";
    /// The index of `state` among the columns.
    pub(super) const COLUMN: usize = 4;
}

/// The row schema of [`Role::Seen`], which travels as a change, since a signal would end a batch.
pub fn seen_schema() -> Arc<RowSchema> {
    const NO_REAL_TABLE: u32 = 1;
    let column = ColumnSchema { name: "applied".into(), type_id: oid::JSON, type_modifier: -1, identifies: false };
    let name = TableName::new("millrace", SEEN);
    RowSchema { table: NO_REAL_TABLE, name, columns: vec![column], ..RowSchema::of_messages() }.into()
}

pub type Counters = BTreeMap<Pattern, Vec<String>>;

/// Which of two concurrent changes stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Winner {
    #[default]
    Latest,
    /// The change of the member listed first.
    Primary,
}
