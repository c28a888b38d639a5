//! The store's migrations, which are a part of the binary. `sqlx::migrate!` would do the same, but makes cargo build
//! sqlx and its drivers a second time.

use include_dir::{Dir, File, include_dir};
use sqlx::{
    SqlSafeStr,
    migrate::{Migration, MigrationType, Migrator},
};

static FILES: Dir<'static> = include_dir!("$CARGO_MANIFEST_DIR/../../../migrations");

/// `None` for a file that is not named `VERSION_DESCRIPTION.sql`.
fn migration(file: &'static File<'static>) -> Option<Migration> {
    let (version, description) = file.path().to_str()?.strip_suffix(".sql")?.split_once('_')?;
    let description = description.replace('_', " ").into();
    let sql = file.contents_utf8()?.into_sql_str();
    Some(Migration::new(version.parse().ok()?, description, MigrationType::Simple, sql, false))
}

pub(crate) fn migrator() -> Migrator {
    Migrator::with_migrations(FILES.files().filter_map(migration).collect())
}
