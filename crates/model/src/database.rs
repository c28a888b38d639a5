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
    /// Those that depend on the ctype.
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
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Role {
    pub name: String,
    pub is_superuser: bool,
    pub can_log_in: bool,
    pub can_connect: bool,
    /// `CONNECT` has been granted to it by name.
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
