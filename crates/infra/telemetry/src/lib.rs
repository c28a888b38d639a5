//! Logs, metrics, traces and probes.

mod logs;
mod metrics;
mod otlp;
mod repeats;
mod traces;

use axum::{Router, http::header::CONTENT_TYPE, routing::get};
pub use logs::{LogFormat, start_logging};
pub use metrics::{Counter, Gauge, Latencies, Metric, Reading, count_fault, set_gauges};
pub use traces::{Span, TraceStage};

/// Starts whatever export the `OTEL_*` variables ask for. It must come before anything is counted.
pub fn start_export() -> Result<(), String> {
    metrics::start(otlp::metric_exporter()?);
    traces::start()
}

/// Sends what has not been exported yet. It blocks for as long as the collector does.
pub fn finish_export() {
    traces::finish();
    metrics::finish();
}

/// A listener opens only once its process has started up, so both probes pass whenever it answers.
pub fn probes() -> Router {
    let metrics = async || ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics::as_text());
    Router::new().route("/healthz", get("ok\n")).route("/readyz", get("ok\n")).route("/metrics", get(metrics))
}
