//! Counters, latencies and gauges, for Prometheus and for OTLP alike.

use std::sync::{Mutex, OnceLock, PoisonError};

use millrace_model::{FaultCode, Latency};
use opentelemetry::{
    KeyValue,
    metrics::{Histogram, Meter, MeterProvider},
};
use opentelemetry_otlp::MetricExporter;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use prometheus::{Registry, TextEncoder};

use crate::otlp;

struct Metrics {
    registry: Registry,
    meter: Meter,
    provider: SdkMeterProvider,
}

static METRICS: OnceLock<Metrics> = OnceLock::new();
static READINGS: Mutex<Vec<Reading>> = Mutex::new(Vec::new());

impl Metrics {
    fn new(export: Option<MetricExporter>) -> Self {
        let registry = Registry::new();
        let scrape = opentelemetry_prometheus::exporter().with_registry(registry.clone()).without_target_info();
        let provider = SdkMeterProvider::builder()
            .with_resource(otlp::resource("millrace"))
            .with_reader(scrape.without_units().build().expect("the registry is empty"));
        let provider =
            export.into_iter().fold(provider, |builder, export| builder.with_periodic_exporter(export)).build();
        let meter = provider.meter("millrace");
        for gauge in [Gauge::State, Gauge::Lag, Gauge::Backlog, Gauge::HeldLog] {
            gauge.register(&meter);
        }
        Self { registry, meter, provider }
    }
}

fn metrics() -> &'static Metrics {
    METRICS.get_or_init(|| Metrics::new(None))
}

pub(crate) fn start(export: Option<MetricExporter>) {
    METRICS.get_or_init(|| Metrics::new(export));
}

pub(crate) fn finish() {
    let _ = metrics().provider.force_flush();
}

pub(crate) fn as_text() -> String {
    TextEncoder::new().encode_to_string(&metrics().registry.gather()).unwrap_or_default()
}

/// Everything that is counted.
#[derive(Clone, Copy)]
pub enum Metric {
    CapturedTransactions,
    RoutedTransactions,
    AppliedTransactions,
    AppliedChanges,
    BatchesAhead,
    BatchesGivenUp,
    LoadedRows,
    Conflicts,
}

pub struct Counter {
    counter: opentelemetry::metrics::Counter<u64>,
    label: [KeyValue; 1],
}

impl Metric {
    /// `of` is the name of a source, or of a stream.
    pub fn counter(self, of: &str) -> Counter {
        let (name, label, description) = match self {
            Metric::CapturedTransactions => {
                ("captured_transactions", "source", "Transactions read from the source's log")
            }
            Metric::RoutedTransactions => ("routed_transactions", "stream", "Transactions numbered for a stream"),
            Metric::AppliedTransactions => {
                ("applied_transactions", "stream", "Transactions committed at the destination")
            }
            Metric::AppliedChanges => ("applied_changes", "stream", "Row changes committed at the destination"),
            Metric::BatchesAhead => ("batches_ahead", "stream", "Batches that an agent began before their turn"),
            Metric::BatchesGivenUp => {
                ("batches_given_up", "stream", "Those of them that were rolled back and written again")
            }
            Metric::LoadedRows => ("loaded_rows", "stream", "Rows that loads have copied"),
            Metric::Conflicts => ("conflicts", "stream", "Conflicts that force or ignore settled"),
        };
        let counter = metrics().meter.u64_counter(format!("millrace_{name}")).with_description(description).build();
        let counter = Counter { counter, label: [KeyValue::new(label, of.to_owned())] };
        counter.add(0);
        counter
    }
}

impl Counter {
    pub fn add(&self, amount: u64) {
        self.counter.add(amount, &self.label);
    }
}

/// One stream's latencies, by stage.
pub struct Latencies {
    histogram: Histogram<f64>,
    labels: [[KeyValue; 2]; 3],
}

impl Latencies {
    pub fn new(stream: &str) -> Self {
        const BOUNDS: [f64; 16] =
            [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0, 3600.0];
        let histogram = metrics().meter.f64_histogram("millrace_latency_seconds").with_unit("s");
        let histogram = histogram.with_description("The time that sampled transactions took in each stage");
        let labels = |(stage, _)| [KeyValue::new("stream", stream.to_owned()), KeyValue::new("stage", stage)];
        Self {
            histogram: histogram.with_boundaries(BOUNDS.into()).build(),
            labels: Latency::default().stages().map(labels),
        }
    }

    pub fn record(&self, latency: Latency) {
        for ((_, micros), labels) in latency.stages().into_iter().zip(&self.labels) {
            self.histogram.record(micros as f64 / 1e6, labels);
        }
    }
}

/// What control sees in the store.
#[derive(Clone, Copy, PartialEq)]
pub enum Gauge {
    State,
    Lag,
    Backlog,
    HeldLog,
}

pub struct Reading {
    gauge: Gauge,
    labels: Vec<KeyValue>,
    value: f64,
}

impl Gauge {
    pub fn reads(self, value: f64, labels: &[(&'static str, &str)]) -> Reading {
        let labels = labels.iter().map(|(key, value)| KeyValue::new(*key, (*value).to_owned())).collect();
        Reading { gauge: self, labels, value }
    }

    fn register(self, meter: &Meter) {
        let (name, unit, description) = match self {
            Gauge::State => ("millrace_stream_state", "", "1 for the state that a stream is in, and 0 for the others"),
            Gauge::Lag => ("millrace_lag_seconds", "s", "The age of the oldest transaction that awaits delivery"),
            Gauge::Backlog => ("millrace_backlog_bytes", "By", "What awaits delivery, before compression"),
            Gauge::HeldLog => ("millrace_held_log_bytes", "By", "The WAL that a source retains for Millrace"),
        };
        let gauge = meter.f64_observable_gauge(name).with_unit(unit).with_description(description);
        let gauge = gauge.with_callback(move |observer| {
            let readings = READINGS.lock().unwrap_or_else(PoisonError::into_inner);
            for reading in readings.iter().filter(|reading| reading.gauge == self) {
                observer.observe(reading.value, &reading.labels);
            }
        });
        gauge.build();
    }
}

/// Replaces all readings, so that those of removed streams go.
pub fn set_gauges(readings: Vec<Reading>) {
    *READINGS.lock().unwrap_or_else(PoisonError::into_inner) = readings;
}

/// Counts a fault that has ended a worker of this service.
pub fn count_fault(service: &'static str, code: FaultCode) {
    let counter = metrics().meter.u64_counter("millrace_faults").with_description("Faults that have ended a worker");
    counter.build().add(1, &[KeyValue::new("service", service), KeyValue::new("code", code.to_string())]);
}
