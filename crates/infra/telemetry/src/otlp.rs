//! Whether and how to export. The exporters read the other `OTEL_*` variables themselves.

use opentelemetry::KeyValue;
use opentelemetry_otlp::{ExporterBuildError, MetricExporter, Protocol, SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;

fn variable(name: &str) -> Option<String> {
    std::env::var(format!("OTEL_{name}"))
        .ok()
        .map(|value| value.trim().to_lowercase())
        .filter(|value| !value.is_empty())
}

/// `None` unless a variable asks for this signal: nothing is sent to the default address unasked.
fn protocol(signal: &str) -> Result<Option<Protocol>, String> {
    let of_exporter =
        |key: &str| variable(&format!("EXPORTER_OTLP_{signal}_{key}")).or(variable(&format!("EXPORTER_OTLP_{key}")));
    let is_wanted = match variable(&format!("{signal}_EXPORTER")) {
        Some(names) => names.split(',').any(|name| name.trim() == "otlp"),
        None => of_exporter("ENDPOINT").is_some(),
    };
    match of_exporter("PROTOCOL").as_deref() {
        _ if !is_wanted || variable("SDK_DISABLED").as_deref() == Some("true") => Ok(None),
        None | Some("http/protobuf") => Ok(Some(Protocol::HttpBinary)),
        Some("http/json") => Ok(Some(Protocol::HttpJson)),
        Some("grpc") => Ok(Some(Protocol::Grpc)),
        Some(other) => Err(format!("OTEL_EXPORTER_OTLP_PROTOCOL is {other:?}; write http/protobuf, http/json or grpc")),
    }
}

fn unusable(error: ExporterBuildError) -> String {
    format!("the OTEL_EXPORTER_OTLP_* variables cannot be used: {error}")
}

pub(crate) fn span_exporter() -> Result<Option<SpanExporter>, String> {
    let build = |protocol| match protocol {
        Protocol::Grpc => SpanExporter::builder().with_tonic().build(),
        http => SpanExporter::builder().with_http().with_protocol(http).build(),
    };
    protocol("TRACES")?.map(build).transpose().map_err(unusable)
}

pub(crate) fn metric_exporter() -> Result<Option<MetricExporter>, String> {
    let build = |protocol| match protocol {
        Protocol::Grpc => MetricExporter::builder().with_tonic().build(),
        http => MetricExporter::builder().with_http().with_protocol(http).build(),
    };
    protocol("METRICS")?.map(build).transpose().map_err(unusable)
}

/// `service` and the other attributes count where the variables give none.
pub(crate) fn resource(service: &str) -> Resource {
    let given = Resource::builder().build();
    let instance = format!("{}-{}", std::process::id(), millrace_model::Id::random());
    let defaults = [("name", service), ("version", env!("CARGO_PKG_VERSION")), ("instance.id", &instance)];
    let given = given.iter().filter(|(_, value)| !value.as_str().starts_with("unknown_service"));
    Resource::builder_empty()
        .with_attributes(defaults.map(|(key, value)| KeyValue::new(format!("service.{key}"), value.to_owned())))
        .with_attributes(given.map(|(key, value)| KeyValue::new(key.clone(), value.clone())))
        .build()
}
