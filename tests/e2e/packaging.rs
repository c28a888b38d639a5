//! The demo, the tutorial with the archive, and the compose file with its containers replaced by processes on loopback.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use millrace_rig::{Database, Kafka, Postgres, Process, SERVICES, output, provide, repository, until};
use serde_json::Value;

use crate::{Pair, assert_says, deployment};

#[test]
fn the_demo_runs_on_both_queues() {
    for queue in ["embedded", "kafka"] {
        let shown = output(
            Command::new(repository().join("scripts/demo")).arg(env!("CARGO_BIN_EXE_millrace")).env("QUEUE", queue),
        );
        assert_says(&shown, &["mirror/target  live", "Both sides are equal.", "removed mirror"]);
    }
}

#[test]
fn the_tutorial_runs_with_the_binary_from_the_archive() {
    let Pair { millrace, source, target } = &Pair::new("");
    let mut packing = Command::new(repository().join("scripts/dist"));
    let archive = output(packing.arg(env!("CARGO_BIN_EXE_millrace")).arg(millrace.folder()).env("GZIP_LEVEL", "1"));
    let unpacked =
        output(Command::new("tar").args(["--strip-components=1", "-xvzf", &archive]).current_dir(millrace.folder()));
    assert_says(&unpacked, &["completions/millrace", "_millrace", "systemd/system/millrace@.service", "LICENSE"]);

    let tutorial = std::fs::read_to_string(millrace.folder().join("share/doc/millrace/docs/tutorial.md")).unwrap();
    let blocks = tutorial.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    // A comment is what the last line before it ends with.
    let check = |block: &str| {
        let (commands, shown) = block.trim_end().rsplit_once("\n# ").unwrap();
        format!("{{\n{commands}\n}} > shown\ncat shown\n[[ $(tail -n 1 shown) == *'{shown}' ]]\n")
    };
    let script = format!("set -e\ntrap 'kill $! 2> /dev/null || true' EXIT\n{}", blocks.map(check).collect::<String>());
    let programs = [millrace.folder().join("bin"), source.program("psql").get_program().into(), provide(&["sqlite3"])];
    let folders =
        programs.iter().map(|path| if path.is_dir() { path } else { path.parent().unwrap() }.display().to_string());
    let mut shell = Command::new("bash");
    shell.args(["-c", &script]).current_dir(millrace.folder()).env("SOURCE", source.url()).env("TARGET", target.url());
    shell.env("PATH", format!("{}:/usr/bin:/bin", folders.collect::<Vec<_>>().join(":")));
    shell.env("MILLRACE_LISTEN", &millrace.address).env("MILLRACE_API", format!("http://{}", millrace.address));
    assert_says(&output(&mut shell), &["gift", "20,7", "removed mirror"]);
    target.assert_equals(source);
}

fn words(list: &Value) -> Vec<&str> {
    list.as_array().map(|list| list.iter().map(|word| word.as_str().unwrap()).collect()).unwrap_or_default()
}

fn environment(service: &Value) -> impl Iterator<Item = (&str, &str)> {
    service["environment"].as_object().unwrap().iter().map(|(name, value)| (name.as_str(), value.as_str().unwrap()))
}

/// The files that a service has mounted: where it sees each, and where it is.
fn mounts(service: &Value) -> Vec<(&str, &str)> {
    let binds = service["volumes"].as_array().into_iter().flatten().filter(|volume| volume["type"] == "bind");
    binds.map(|volume| (volume["target"].as_str().unwrap(), volume["source"].as_str().unwrap())).collect()
}

/// What the postgres image does with its command, its variables and its folder of scripts.
fn start_postgres(service: &Value) -> Database {
    let settings: Vec<&str> = words(&service["command"]).into_iter().filter(|word| word.contains('=')).collect();
    let server = Postgres::start(&[&["wal_level=replica"], &settings[..]].concat());
    let variables: BTreeMap<_, _> = environment(service).collect();
    let [user, password, name] = ["USER", "PASSWORD", "DB"].map(|key| variables[format!("POSTGRES_{key}").as_str()]);
    server
        .existing("postgres")
        .sql(&format!("CREATE ROLE {user} SUPERUSER LOGIN PASSWORD '{password}'; CREATE DATABASE {name}"));
    let database = server.existing(name);
    crate::messages::require(&database, user, &format!("host all {user} 127.0.0.1/32 scram-sha-256"));
    for (_, script) in &mounts(service) {
        database.sql(&std::fs::read_to_string(script).unwrap());
    }
    let check = words(&service["healthcheck"]["test"]);
    output(database.program(check[1]).args(&check[2..]));
    database
}

/// What the Kafka image does with its variables.
fn start_kafka(service: &Value) -> Kafka {
    let property = |(name, value): (&str, &str)| {
        let value =
            value.replace("kafka:", ":").replace(":9092", "127.0.0.1:@PORT@").replace(":9093", "127.0.0.1:@PORT2@");
        let value = value.replace("127.0.0.1:9094", ":9094").replace(":9094", "127.0.0.1:@PORT3@");
        Some(format!("{}={value}", name.strip_prefix("KAFKA_")?.to_lowercase().replace('_', ".")))
    };
    let properties: Vec<String> = environment(service).filter_map(property).collect();
    Kafka::start(&properties.iter().map(String::as_str).collect::<Vec<_>>())
}

#[test]
fn the_compose_file_is_valid_and_its_commands_replicate() {
    let config = output(
        Command::new(provide(&["docker-compose"])).args(["config", "--format", "json"]).current_dir(repository()),
    );
    // It prints a dollar sign as it must be written, and passes on one.
    let services = serde_json::from_str::<Value>(&config.replace("$$", "$")).unwrap()["services"].take();
    for (name, service) in services.as_object().unwrap() {
        let tag = service["image"].as_str().unwrap().rsplit_once(':').unwrap().1;
        assert!(
            tag.contains('.') && service["healthcheck"].is_object(),
            "{name} needs a pinned image and a health check"
        );
        assert!(service["ports"].as_array().into_iter().flatten().all(|port| port["host_ip"] == "127.0.0.1"));
    }

    let kafka = start_kafka(&services["kafka"]);
    let [store, source, target] = ["store", "source", "target"].map(|name| start_postgres(&services[name]));
    let mut hosts = vec![("kafka://kafka:9092".to_owned(), kafka.url())];
    for (name, database) in [("store", &store), ("source", &source), ("target", &target)] {
        hosts.push((format!("@{name}:5432"), format!("@127.0.0.1:{}", database.server.0.port)));
    }
    let on_loopback = |text: &str| hosts.iter().fold(text.to_owned(), |text, (host, here)| text.replace(host, here));
    let check = words(&services["kafka"]["healthcheck"]["test"]);
    output(
        Command::new(check[1])
            .args(check[2..].iter().map(|word| word.replace("9092", kafka.url().rsplit(':').next().unwrap()))),
    );

    // Each has only its own variables, so a secret that is given to the wrong one would show.
    let running = SERVICES.map(|name| {
        let (service, mut millrace) = (&services[name], deployment());
        let address = millrace.address.clone();
        let here = |text: &str| {
            on_loopback(text)
                .replace("0.0.0.0:7480", &address)
                .replace("127.0.0.1:7480", &address)
                .replace("/etc/millrace/", "")
        };
        for (variable, value) in environment(service) {
            millrace.set(variable, &here(value));
        }
        for (seen_as, file) in mounts(service) {
            millrace.write(&here(seen_as), on_loopback(&std::fs::read_to_string(file).unwrap()));
        }
        let command: Vec<String> = words(&service["command"]).into_iter().map(here).collect();
        millrace.start(name, &command.iter().map(String::as_str).collect::<Vec<_>>());
        let check: Vec<String> = words(&service["healthcheck"]["test"]).into_iter().map(here).collect();
        until("it is healthy", || Command::new(&check[1]).args(&check[2..]).output().unwrap().status.success());
        millrace
    });
    let control = &running[3];
    control.wait();
    source.sql("INSERT INTO orders (customer_id, total) VALUES (1, 42)");
    control.wait();
    target.assert_equals(&source);
    assert_eq!(target.sql("SELECT count(*) FROM orders WHERE total = 42"), "1");

    let example = Path::new(env!("CARGO_BIN_EXE_millrace")).with_file_name("examples/consumer");
    let from_host = format!("127.0.0.1:{}", kafka.0.port + 2);
    let mut consumer =
        Process(Command::new(example).args([&from_host, "shop"]).stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(consumer.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let orders = format!("public.orders {}", source.sql("SELECT count(*) FROM orders"));
    assert_says(&lines.find(|line| line.contains("transaction")).unwrap(), &[&orders]);
}
