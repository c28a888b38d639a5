//! What tools read: the OpenAPI document, the definitions' schema, and completions.

use std::process::Command;

use millrace_rig::{output, provide, repository};
use serde_json::{Value, json};

use crate::{ITEMS, Pair, assert_says, deployment};

/// Some of the names that it tries are real ones.
const SETTINGS: &str = r#"
[dictionaries.names]
values = ["mirror", "mirror/target", "source", "target"]

[dictionaries.streams]
values = ["mirror", "mirror/target"]

[parameters]
# No job ends while only control runs.
"query.wait" = 0
"body.stream" = { dictionary = "streams", probability = 0.8 }
"query.queue" = { dictionary = "names", probability = 0.8 }

[generation.dictionaries]
string = { dictionary = "names", probability = 0.3 }
"#;

/// Only control runs meanwhile, so nothing connects to a URL that has been made up. EXAMPLES makes it try more.
#[test]
fn schemathesis_finds_no_server_error_and_no_reply_that_breaks_the_document() {
    let mut pair = Pair::new(ITEMS).start(&["--monitor-interval", "1s", "--queue", &crate::KAFKA.url()]);
    pair.millrace.wait();
    pair.target.sql("DELETE FROM item WHERE id = 1");
    pair.source.sql("INSERT INTO item VALUES (6); DELETE FROM item WHERE id = 1");
    pair.millrace.until_state("mirror/target", "stopped");
    pair.target.until("SELECT EXISTS (SELECT FROM millrace.samples)");
    pair.millrace.kill("mirror");
    let address = pair.millrace.address.clone();
    pair.millrace.start("control", &["serve", "control", "--store", &pair.target.url(), "--listen", &address]);
    pair.millrace.until_answering();

    let document: Value = serde_json::from_str(&pair.millrace.fetch("/openapi.json")).unwrap();
    let manual = std::fs::read_to_string(repository().join("docs/commands.md")).unwrap();
    for (method, rest) in
        manual.split('`').filter_map(|part| part.split_once(" /v1/")).filter(|(_, rest)| !rest.starts_with('{'))
    {
        let path = format!("/v1/{}", rest.split('?').next().unwrap());
        assert!(document["paths"][&path][method.to_lowercase()].is_object(), "{method} {path}");
    }
    pair.millrace.write("schemathesis.toml", SETTINGS);
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance";
    let examples = std::env::var("EXAMPLES").unwrap_or("8".into());
    // The last run removes what the others work on.
    for choice in ["--include-method GET", "--include-tag Commands --exclude-path /v1/remove", "--exclude-method GET"] {
        let mut run = Command::new(provide(&["schemathesis"]));
        run.args(["run", &format!("http://{address}/openapi.json"), "--checks", checks, "--max-examples", &examples]);
        run.args(choice.split(' ')).args(["--phases", "coverage,fuzzing", "--seed", "1", "--request-timeout", "40"]);
        let outcome = run.current_dir(pair.millrace.folder()).env("NO_PROXY", "*").output().unwrap();
        let said = String::from_utf8_lossy(&outcome.stdout);
        assert!(outcome.status.success() && !pair.millrace.log().contains("panicked"), "{said}");
        println!("{said}");
    }
}

#[test]
fn the_schema_takes_the_sample_definitions_and_refuses_mistakes() {
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    compiler.add_resource("urn:definitions", serde_json::from_str(&deployment().ok(&["schema"])).unwrap()).unwrap();
    let schema = compiler.compile("urn:definitions", &mut schemas).unwrap();
    let sample: Value =
        toml::from_str(&std::fs::read_to_string(repository().join("deploy/millrace.toml")).unwrap()).unwrap();
    let destination = |key: &str, value: Value| json!({ "destinations": { "d": { "url": "null:", key: value } } });
    for (definitions, is_valid) in [
        (sample, true),
        (destination("max_backlog", json!("50 GB")), true),
        (destination("on_conflict", json!("force")), true),
        (destination("on_conflict", json!("fight")), false),
        (destination("agents", json!(0)), false),
        (destination("agnets", json!(2)), false),
        (json!({ "subscriptions": { "s": { "source": "a" } } }), false),
    ] {
        assert_eq!(schemas.validate(&definitions, schema).is_ok(), is_valid, "{definitions}");
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let millrace = deployment();
    let complete = |words: &str| {
        let ask = "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _millrace millrace ${COMP_WORDS[-1]} ${COMP_WORDS[-2]}; echo ${COMPREPLY[@]}";
        millrace.write("script", format!("{}\nCOMP_WORDS=({words}); {ask}", millrace.ok(&["completions", "bash"])));
        output(Command::new("bash").arg(millrace.folder().join("script")))
    };
    assert_eq!([complete("millrace sw"), complete("millrace status --wa")], ["switchover", "--watch"]);
    for shell in ["zsh", "fish"] {
        assert_says(&millrace.ok(&["completions", shell]), &["switchover"]);
    }
}
