//! A span for each stage of a transaction's way. Each service is a resource of its own, also within one process.

use std::{
    sync::OnceLock,
    time::{Duration, UNIX_EPOCH},
};

use millrace_model::{Fault, Header, TraceContext};
use opentelemetry::{
    Context, KeyValue, SpanId, TraceFlags, TraceId,
    trace::{Span as _, SpanContext, SpanKind, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

use crate::otlp;

#[derive(Clone, Copy)]
pub enum TraceStage {
    Capture,
    Route,
    Apply,
}

/// One for each stage, or none.
static TRACERS: OnceLock<Vec<(SdkTracer, SdkTracerProvider)>> = OnceLock::new();

pub(crate) fn start() -> Result<(), String> {
    let mut tracers = Vec::new();
    for service in ["millrace-capture", "millrace-router", "millrace-apply"] {
        let Some(exporter) = otlp::span_exporter()? else { return Ok(()) };
        let provider =
            SdkTracerProvider::builder().with_resource(otlp::resource(service)).with_batch_exporter(exporter).build();
        tracers.push((provider.tracer(service), provider));
    }
    TRACERS.get_or_init(|| tracers);
    Ok(())
}

pub(crate) fn finish() {
    for (_, provider) in TRACERS.get().into_iter().flatten() {
        let _ = provider.force_flush();
    }
}

/// A span ends when it is dropped.
pub struct Span {
    inner: Option<Box<opentelemetry_sdk::trace::Span>>,
    parent: Option<TraceContext>,
}

fn remote(TraceContext { trace, span, flags }: TraceContext) -> Context {
    let trace = TraceId::from_bytes(trace);
    let span = SpanId::from_bytes(span);
    Context::new().with_remote_span_context(SpanContext::new(trace, span, TraceFlags::new(flags), true, <_>::default()))
}

impl TraceStage {
    /// `of` is the name of the source or, for apply, of the stream. `from` is in microseconds since 1970.
    pub fn span(self, of: &str, transaction: Header, parent: Option<TraceContext>, from: i64) -> Span {
        let Some(tracers) = TRACERS.get() else { return Span { inner: None, parent } };
        let (name, kind, key) = match self {
            TraceStage::Capture => ("capture", SpanKind::Producer, "millrace.source"),
            TraceStage::Route => ("route", SpanKind::Consumer, "millrace.source"),
            TraceStage::Apply => ("apply", SpanKind::Consumer, "millrace.stream"),
        };
        let mut attributes = vec![
            KeyValue::new(key, of.to_owned()),
            KeyValue::new("millrace.position", transaction.position.to_string()),
        ];
        let sequence = Some(transaction.sequence as i64).filter(|sequence| *sequence > 0);
        attributes.extend(sequence.map(|sequence| KeyValue::new("millrace.sequence", sequence)));
        let tracer = &tracers[self as usize].0;
        let span = tracer.span_builder(name).with_kind(kind).with_attributes(attributes);
        let span = span.with_start_time(UNIX_EPOCH + Duration::from_micros(from.max(0) as u64));
        Span { inner: Some(span.start_with_context(tracer, &parent.map(remote).unwrap_or_default()).into()), parent }
    }
}

impl Span {
    /// The trace context for the next stage. A process that exports nothing passes on what it was given.
    pub fn context(&self) -> Option<TraceContext> {
        let context = self.inner.as_ref().map(|span| span.span_context()).map(|context| TraceContext {
            trace: context.trace_id().to_bytes(),
            span: context.span_id().to_bytes(),
            flags: context.trace_flags().to_u8(),
        });
        context.or(self.parent)
    }

    /// The cause stays out, because it may quote a row.
    pub fn fail(mut self, fault: &Fault) {
        let state = millrace_api::State::from(fault.severity);
        if let Some(span) = &mut self.inner {
            span.set_status(Status::error(state.to_string()));
        }
    }
}
