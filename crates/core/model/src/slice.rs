//! What the router needs to give each subscriber its own rows.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Id, TableName};

/// The part of a route that has `subscribe_by`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Slicing {
    pub subscribers: BTreeMap<Id, Vec<String>>,
    /// The tables that each table's foreign keys refer to.
    pub parents: BTreeMap<u32, Vec<u32>>,
    /// The router's join state, if there are subqueries.
    #[serde(rename = "keeping")]
    pub join_state: Option<JoinState>,
}

/// The router's copy of the tables that subqueries join. It takes every change from the position at which it
/// began, and capture fills in the rows that no change has touched.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinState {
    pub id: i64,
    /// The join state has all rows.
    pub is_filled: bool,
    pub tables: BTreeMap<u32, JoinedTable>,
    /// Tells the key under which its rows are masked from any other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mask_check: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinedTable {
    pub name: TableName,
    /// As rows are stored. None is ever taken out, and a row may lack the last.
    pub columns: Vec<JoinedColumn>,
    /// These name columns by their numbers.
    pub key: Vec<i32>,
    pub indexes: BTreeSet<Vec<i32>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinedColumn {
    pub number: i32,
    /// `None` once the column has been dropped.
    pub name: Option<String>,
    pub type_id: u32,
    pub base_type: u32,
    /// What rows that are older than the column have in it.
    pub fill: Option<String>,
    #[serde(default)]
    pub kept_as: KeptAs,
}

/// What the store has of a column's values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeptAs {
    #[default]
    Value,
    Mask,
    Null,
}

impl JoinState {
    pub fn has_masks(&self) -> bool {
        self.tables.values().flat_map(|table| &table.columns).any(|column| column.kept_as == KeptAs::Mask)
    }
}

/// The rows of one table that have the same values in one of its indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bucket {
    pub join_state: i64,
    pub hash: u128,
}

/// A row's place: its bucket, and the hash of its key.
pub type Spot = (Bucket, u128);
