//! The arguments for monitoring an installation.

use std::time::Duration;

use clap::{Args, ValueEnum};
use millrace_api::audit::AuditKind;
use millrace_model::Pattern;

use super::values::{duration, kind, period, size};

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum LogFormatName {
    Text,
    Json,
}

#[derive(Args)]
#[command(next_help_heading = "Monitor, in control")]
pub(crate) struct MonitorArgs {
    /// How often a sample of each stream is kept
    #[arg(long, value_name = "DURATION", env = "MILLRACE_MONITOR_INTERVAL", default_value = "10s", value_parser = period)]
    pub monitor_interval: Duration,
    /// How long samples, the audit log, resolved conflicts and passthroughs are kept
    #[arg(long, value_name = "DURATION", env = "MILLRACE_KEEP_HISTORY", default_value = "30d", value_parser = period)]
    pub keep_history: Duration,
    /// Where alerts are posted; may be ${secret:NAME}
    #[arg(long, value_name = "URL", env = "MILLRACE_WEBHOOK", hide_env_values = true)]
    pub webhook: Option<String>,
    /// Alert when a stream lags by more than this; 0 for never
    #[arg(long, value_name = "DURATION", env = "MILLRACE_ALERT_LAG", default_value = "5m", value_parser = duration)]
    pub alert_lag: Duration,
    /// Alert when a source retains more WAL than this for Millrace; 0 for never
    #[arg(long, value_name = "SIZE", env = "MILLRACE_ALERT_HELD_LOG", default_value = "5GB", value_parser = size)]
    pub alert_held_log: u64,
    /// Alert when a stream has had this many conflicts in 5 minutes; 0 for never
    #[arg(long, value_name = "N", env = "MILLRACE_ALERT_CONFLICTS", default_value = "1")]
    pub alert_conflicts: u64,
}

#[derive(Args)]
pub(crate) struct LogArgs {
    /// SOURCE, SUBSCRIPTION or SUBSCRIPTION/DESTINATION
    #[arg(value_name = "SOURCE|STREAM")]
    pub queue: String,
    /// start, end, a position, a stream's sequence number, a time, or how long ago, such as 5m [default: start]
    #[arg(long, value_name = "PLACE", visible_alias = "since")]
    pub from: Option<String>,
    /// Where to stop, written as for --from; both ends are included
    #[arg(long, value_name = "PLACE", visible_alias = "until")]
    pub to: Option<String>,
    /// Only changes to this table or pattern
    #[arg(long = "table", value_name = "TABLE")]
    pub tables: Vec<Pattern>,
    /// Show the changes as annotated SQL
    #[arg(long)]
    pub sql: bool,
    /// Go on showing transactions as they come; with --json, one on each line
    #[arg(short, long)]
    pub follow: bool,
    /// Stop after this many transactions of each queue
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub limit: Option<u64>,
}

#[derive(Args)]
pub(crate) struct AuditArgs {
    /// A stream, or the name of a subscription, a source or a destination; all by default
    pub subject: Option<String>,
    /// state, definition, command, alert or transaction
    #[arg(long, value_parser = kind)]
    pub kind: Option<AuditKind>,
    /// A time, or how long ago, such as 2h
    #[arg(long, value_name = "TIME")]
    pub since: Option<String>,
    /// Only entries with a lower id
    #[arg(long, value_name = "ID")]
    pub before: Option<u64>,
    /// Show only the newest N entries, up to 10000 [default: 200]
    #[arg(long, value_name = "N")]
    pub limit: Option<u64>,
}

#[derive(Args)]
pub(crate) struct HistoryArgs {
    /// SUBSCRIPTION or SUBSCRIPTION/DESTINATION; all by default
    pub stream: Option<String>,
    /// A time, or how long ago [default: 1h]
    #[arg(long, value_name = "TIME")]
    pub since: Option<String>,
    /// Merge samples into about this many for each stream [default: 240]
    #[arg(long, value_name = "N")]
    pub points: Option<u64>,
}
