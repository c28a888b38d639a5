//! Forgetting old history.

use std::time::Duration;

use millrace_model::Result;
use sqlx::AssertSqlSafe;

use crate::{InTime, Store};

/// Each table, and which of its rows are history that ended before `$cutoff`.
const OLD: [(&str, &str); 7] = [
    ("audit", "at < $cutoff"),
    ("samples", "stream = ANY (ARRAY(SELECT id FROM streams)) AND at < $cutoff"),
    ("webhook_calls", "at < $cutoff"),
    ("conflicts", "recorded_at < $cutoff AND record ->> 'resolution' <> 'stopped'"),
    ("passthroughs", "requested_at < $cutoff AND outcome IS NOT NULL"),
    // A job that a command still follows is no history, however short that is kept.
    ("jobs", "created_at < least($cutoff, now() - interval '1 hour') AND outcome IS NOT NULL"),
    // A stream's last whole diff is a part of its status, and tells when the next is due.
    (
        "comparisons",
        "ended_at < least($cutoff, now() - interval '1 hour') AND number NOT IN
             (SELECT max(number) FROM comparisons WHERE remaining IS NOT NULL GROUP BY stream)",
    ),
];

impl Store {
    /// Deletes history older than `keep` in small steps, which hold no other work up.
    pub async fn prune(&self, keep: Duration) -> Result<()> {
        const AT_ONCE: u64 = 10_000;
        for (table, is_old) in OLD {
            let is_old = is_old.replace("$cutoff", "(now() - $1 * interval '1 second')");
            let sql = format!(
                "DELETE FROM {table} WHERE ctid = ANY (ARRAY(SELECT ctid FROM {table} WHERE {is_old} LIMIT {AT_ONCE}))"
            );
            let query = || sqlx::query(AssertSqlSafe(sql.as_str())).bind(keep.as_secs_f64());
            while query().execute(&self.pool()).in_time(self, "prune the store").await?.rows_affected() == AT_ONCE {}
        }
        Ok(())
    }
}
