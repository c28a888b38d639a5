//! The log, on standard error.

use std::io::IsTerminal;

use tracing_subscriber::{EnvFilter, fmt::format};

use crate::repeats::Limited;

#[derive(Clone, Copy)]
pub enum LogFormat {
    Text,
    /// An object on each line.
    Json,
}

/// `MILLRACE_LOG` takes a level, such as `debug`.
pub fn start_logging(log_format: LogFormat) {
    let level = std::env::var("MILLRACE_LOG").unwrap_or_else(|_| "info".into());
    // Other libraries stay quiet: their complaints reach the log as faults, and their traces may hold secrets.
    let filter = |level: &str| format!("off,opentelemetry_sdk=error,millrace={level}");
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::builder().parse(filter(&level)).unwrap_or_else(|_| filter("info").into()))
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    match log_format {
        LogFormat::Text => {
            let note = |line: &str, left_out| format!("{line} ({left_out} more like this were left out)");
            log.with_ansi(std::io::stderr().is_terminal())
                .event_format(Limited::new(format().with_target(false), note))
                .init();
        }
        LogFormat::Json => {
            let note =
                |line: &str, left_out| format!("{},\"left_out\":{left_out}}}", line.strip_suffix('}').unwrap_or(line));
            log.json().event_format(Limited::new(format().json().flatten_event(true), note)).init();
        }
    }
}
