//! Traces, metrics and logs, as the tools that read them see them.

use std::{collections::BTreeSet, fs::File, process::Command};

use millrace_rig::{Receiver, SERVICES, output, provide, repository, until, until_some};
use serde_json::Value;

use crate::{ITEMS, KAFKA, Pair, assert_says};

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Each with the name of its service.
fn spans(collector: &Receiver) -> Vec<(String, Value)> {
    let mut spans = Vec::new();
    for resource in collector.json("/v1/traces").iter().flat_map(|export| each(&export["resourceSpans"])) {
        let name =
            each(&resource["resource"]["attributes"]).find(|attribute| attribute["key"] == "service.name").unwrap();
        let exported = each(&resource["scopeSpans"]).flat_map(|scope| each(&scope["spans"]));
        spans.extend(exported.map(|span| (name["value"]["stringValue"].as_str().unwrap().to_owned(), span.clone())));
    }
    spans
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("millrace_")).collect()
}

#[test]
fn one_trace_follows_a_transaction_through_three_processes() {
    let (mut pair, collector) = (Pair::new(ITEMS), Receiver::start());
    for (name, value) in [
        ("EXPORTER_OTLP_ENDPOINT", &*collector.url),
        ("EXPORTER_OTLP_TRACES_PROTOCOL", "http/json"),
        ("BSP_SCHEDULE_DELAY", "100"),
        ("METRIC_EXPORT_INTERVAL", "500"),
    ] {
        pair.millrace.set(&format!("OTEL_{name}"), value);
    }
    pair.millrace.set("MILLRACE_LOG_FORMAT", "json");
    pair.millrace.serve_apart(&pair.target, &pair.definitions(), &["--queue", &KAFKA.url()]);
    pair.millrace.wait();
    pair.source.sql("INSERT INTO item VALUES (6, 'confidential')");
    let chain = until_some("a trace is whole", || {
        let all = spans(&collector);
        let parent =
            |(_, child): &(String, Value)| all.iter().find(|(_, span)| span["spanId"] == child["parentSpanId"]);
        let chain: Vec<_> =
            std::iter::successors(all.iter().find(|(_, span)| span["name"] == "apply"), |span| parent(span))
                .cloned()
                .collect();
        (chain.len() == 3).then_some(chain)
    });
    assert_eq!(
        chain.iter().map(|(service, _)| service).collect::<Vec<_>>(),
        ["millrace-apply", "millrace-router", "millrace-capture"]
    );
    assert!(
        chain
            .iter()
            .all(|(_, span)| span["traceId"] == chain[0].1["traceId"] && !span.to_string().contains("confidential"))
    );
    until("metrics have come as protobuf", || {
        let exported = String::from_utf8_lossy(&collector.bodies("/v1/metrics").concat()).into_owned();
        ["captured_transactions", "latency_seconds", "stream_state"].iter().all(|name| exported.contains(name))
    });

    // A control that runs alone reads the queues too.
    assert_says(&pair.millrace.ok(&["log", "source"]), &["confidential", "to mirror/target as 1"]);
    for service in SERVICES {
        assert_eq!(pair.millrace.stop(service), Some(0));
    }
    let lines: Vec<Value> = pair.millrace.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["level"] == "INFO" && line["message"] == "mirror/target is live"));
}

#[test]
fn promtool_accepts_the_metrics_and_the_rules_and_the_dashboard_names_real_metrics() {
    let pair = Pair::live(ITEMS);
    pair.source.sql("DELETE FROM item");
    let metrics = until_some("all is measured", || {
        let metrics = pair.millrace.fetch("/metrics");
        let is_live = metrics.lines().any(|line| line.contains("state=\"live\"") && line.ends_with(" 1"));
        (is_live && metrics.contains("millrace_held_log_bytes") && metrics.contains("stage=\"queue\""))
            .then_some(metrics)
    });
    pair.millrace.write("metrics", format!("{metrics}\n"));
    let (program, deploy) = (provide(&["promtool"]), repository().join("deploy"));
    let promtool = |arguments: &str| {
        let scraped = File::open(pair.millrace.folder().join("metrics")).unwrap();
        output(Command::new(&program).current_dir(repository()).args(arguments.split(' ')).stdin(scraped))
    };
    promtool("check metrics");
    promtool("check rules --lint-fatal deploy/alert-rules.yml");
    promtool("test rules tests/alert-rules.test.yml");

    let [rules, dashboard] =
        ["alert-rules.yml", "grafana-dashboard.json"].map(|name| std::fs::read_to_string(deploy.join(name)).unwrap());
    assert!([&rules, &dashboard].iter().all(|text| metric_names(text).is_subset(&metric_names(&metrics))));
    let panels: Value = serde_json::from_str(&dashboard).unwrap();
    let queries = each(&panels["panels"]).flat_map(|panel| each(&panel["targets"])).map(|target| {
        serde_json::json!({ "record": "panel", "expr": target["expr"].as_str().unwrap().replace("$__rate_interval", "1m") })
    });
    pair.millrace.write(
        "panels.yml",
        serde_json::json!({ "groups": [{ "name": "panels", "rules": queries.collect::<Vec<_>>() }] }).to_string(),
    );
    promtool(&format!("check rules --lint=none {}/panels.yml", pair.millrace.folder().display()));

    pair.millrace.ok(&["remove", "mirror"]);
    until("a removed stream has no gauges", || !pair.millrace.fetch("/metrics").contains("millrace_stream_state{"));
}

#[test]
fn a_collector_that_is_away_costs_nothing_and_a_wrong_protocol_is_named() {
    let mut pair = Pair::new(ITEMS);
    pair.millrace.set("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://127.0.0.1:{}", millrace_rig::free_port()));
    pair.millrace.set("OTEL_EXPORTER_OTLP_PROTOCOL", "pigeon");
    pair.millrace.run(&["serve", "--store", &pair.target.url()]).expect(2, &["pigeon", "http/protobuf"]);
    pair.millrace.set("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc");
    pair.millrace.set("OTEL_BSP_SCHEDULE_DELAY", "100");
    let mut pair = pair.start(&[]);
    pair.millrace.wait();
    pair.source.sql("DELETE FROM item");
    pair.converges();
    until("the log tells of it", || pair.millrace.log().contains("ExportError"));
    assert_eq!(pair.millrace.stop("mirror"), Some(0));
}
