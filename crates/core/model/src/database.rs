//! What an application counts on in a PostgreSQL database, beside its schema and its rows.

use serde::{Deserialize, Serialize};

/// How a database compares text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Locale {
    pub encoding: String,
    /// Decides the order of text.
    pub collation: String,
    /// Decides what is a letter, and of which case.
    pub ctype: String,
    /// Keys, partition bounds, checks and generated columns whose meaning depends on the collation.
    pub ordering: Vec<String>,
    /// The objects that depend on the ctype.
    pub casing: Vec<String>,
    /// Set if a table has `money`, or for a database that is asked about no tables.
    #[serde(default)]
    pub money_digits: Option<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DatabaseFacts {
    /// The same in two sessions only if they are in one database of one running server.
    pub instance: String,
    pub name: String,
    pub locale: Locale,
    #[serde(default)]
    pub partition_triggers: Vec<PartitionTrigger>,
    /// The extensions that the tables or their columns' types belong to.
    #[serde(default)]
    pub needed_extensions: Vec<String>,
}

/// A trigger that fires otherwise on a partition than on its parent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PartitionTrigger {
    /// As in SQL.
    pub table: String,
    pub name: String,
    pub firing: char,
}

/// Who may use a database, and with which settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Access {
    /// The role that Millrace has there.
    pub own_role: String,
    /// `PUBLIC` may connect.
    pub is_open: bool,
    pub roles: Vec<Role>,
    pub settings: Vec<Setting>,
    pub extensions: Vec<String>,
    pub built_in_grants: Vec<BuiltInGrant>,
}

/// How the privileges on an object of PostgreSQL's own, or of an extension's, have been changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BuiltInGrant {
    /// The object, as it follows `ON` in a grant.
    pub object: String,
    pub extension: Option<String>,
    /// `None` for `PUBLIC`.
    pub role: Option<String>,
    pub privilege: String,
    /// False if the privilege has been revoked.
    pub held: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Creatable {
    Schemas,
    TemporaryTables,
    InPublic,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Role {
    pub name: String,
    pub is_superuser: bool,
    pub can_log_in: bool,
    pub can_connect: bool,
    /// The role's attributes, as `ALTER ROLE` names them.
    pub attributes: Vec<String>,
    pub may_create: Vec<Creatable>,
    /// `CONNECT` has been granted to the role by name.
    pub is_admitted: bool,
    pub member_of: Vec<String>,
}

/// From `ALTER DATABASE ... SET` or `ALTER ROLE ... SET`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub role: Option<String>,
    /// False for a role's setting in all databases.
    pub is_of_database: bool,
    pub name: String,
    /// Absent for an application's or an extension's setting, which may be a secret.
    pub value: Option<String>,
    pub digest: String,
}

impl Access {
    pub fn role(&self, name: &str) -> Option<&Role> {
        self.roles.iter().find(|role| role.name == name)
    }
}
