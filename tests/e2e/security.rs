//! The whole job with TLS and a login on every connection, and the least privileges that the manual lists.

use std::process::Command;

use millrace_rig::{Database, Kafka, Server, free_port, output, until};

use crate::{ITEMS, Pair, assert_says, deployment, private_server};

const CERTIFICATES: &str = "
    set -e; key='-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes'; echo subjectAltName=IP:127.0.0.1 > names
    openssl req -x509 $key -subj /CN=ca -keyout ca.key -out ca.crt
    for name in server reader writer keeper; do
        openssl req $key -subj /CN=$name -keyout $name.key | openssl x509 -req -CA ca.crt -CAkey ca.key -extfile names -out $name.crt
    done
    cat server.key server.crt > server.pem";

const TOPIC: u8 = 2;
const TRANSACTIONAL_ID: u8 = 5;
const READ: u8 = 3;
const WRITE: u8 = 4;
const CREATE: u8 = 5;
const DELETE: u8 = 6;
const DESCRIBE_CONFIGS: u8 = 10;

/// Its plain listener is the test's own. Returns the address of the other, too.
fn secured_broker(folder: &std::path::Path) -> (Kafka, String) {
    let (port, folder) = (free_port(), folder.display());
    let jaas = |mechanism, module| {
        format!("listener.name.sasl_ssl.{mechanism}.sasl.jaas.config=org.apache.kafka.common.security.{module};")
    };
    let properties = [
        format!("listeners=PLAINTEXT://127.0.0.1:@PORT@,CONTROLLER://127.0.0.1:@PORT2@,SASL_SSL://127.0.0.1:{port}"),
        format!(
            "ssl.keystore.type=PEM\nssl.keystore.location={folder}/server.pem\nsasl.enabled.mechanisms=SCRAM-SHA-512,PLAIN"
        ),
        "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL".into(),
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer\nsuper.users=User:ANONYMOUS"
            .into(),
        jaas("scram-sha-512", "scram.ScramLoginModule required"),
        jaas("plain", "plain.PlainLoginModule required user_publisher=\"hush-plain\""),
    ];
    let scram = [("SCRAM", "SCRAM-SHA-512=[name=queuer,password=hush-scram]")];
    let kafka = Kafka(Server::start_with("kafka", &properties.each_ref().map(String::as_str), &scram));
    for operation in [CREATE, DELETE, READ, WRITE, DESCRIBE_CONFIGS] {
        kafka.allow("User:queuer", (TOPIC, "millrace."), operation);
    }
    (kafka, format!("kafka://127.0.0.1:{port}"))
}

fn url(database: &Database, role: &str) -> String {
    let login = format!("{role}:${{secret:{role}}}");
    format!("{}?sslmode=verify-full&sslrootcert=ca.crt&sslcert={role}.crt&sslkey={role}.key", database.url_as(&login))
}

#[test]
fn the_main_job_behind_tls_and_logins_with_no_superuser() {
    let server = private_server();
    let (mut pair, store) =
        (Pair { millrace: deployment(), source: server.database(), target: server.database() }, server.database());
    let (folder, data) = (pair.millrace.folder().to_owned(), server.0.folder.join("data"));
    let install =
        format!("; cp server.crt server.key ca.crt {0}; chown --reference={0} {0}/server.* {0}/ca.crt", data.display());
    output(Command::new("sh").args(["-c", &(CERTIFICATES.to_owned() + &install)]).current_dir(&folder));
    let (kafka, brokers) = secured_broker(&folder);
    pair.source.sql(&format!(
        "ALTER SYSTEM SET ssl = on; ALTER SYSTEM SET ssl_ca_file = 'ca.crt'; CREATE ROLE app;
         CREATE ROLE reader LOGIN REPLICATION PASSWORD 'hush-reader' IN ROLE app; GRANT CREATE ON DATABASE {} TO reader;
         CREATE ROLE writer LOGIN PASSWORD 'hush-writer'; GRANT CREATE ON DATABASE {} TO writer;
         CREATE ROLE keeper LOGIN PASSWORD 'hush-keeper'; GRANT CREATE ON DATABASE {} TO keeper;
         GRANT CREATE ON SCHEMA public TO app; SET ROLE app; {ITEMS}",
        pair.source.name, pair.target.name, store.name
    ));
    pair.target.sql("GRANT CREATE ON SCHEMA public TO writer");
    crate::messages::require(
        &pair.source,
        "reader",
        "hostssl all reader,writer,keeper 127.0.0.1/32 scram-sha-256 clientcert=verify-full",
    );
    pair.source.until("SELECT current_setting('ssl')::bool");

    // Each service has only the secrets that it uses.
    let secrets = [("capture", "reader scram"), ("router", "scram"), ("apply", "writer scram plain"), ("control", "")];
    pair.millrace.set("MILLRACE_STORE", &url(&store, "keeper"));
    pair.millrace.set("MILLRACE_QUEUE", &brokers);
    pair.millrace.set(
        "MILLRACE_KAFKA_OPTIONS",
        "security.protocol=SASL_SSL;ssl.ca.location=ca.crt;sasl.mechanism=SCRAM-SHA-512;sasl.username=queuer;sasl.password=${secret:scram}",
    );
    let address = pair.millrace.address.clone();
    let door = [
        "--listen",
        &address,
        "--tls-cert",
        "server.crt",
        "--tls-key",
        "server.key",
        "--token",
        "hush-admin",
        "--read-token",
        "hush-look",
    ];
    for (service, names) in secrets {
        std::fs::create_dir(folder.join(service)).unwrap();
        for name in names.split_whitespace().chain(["keeper"]) {
            pair.millrace.write(&format!("{service}/{name}"), format!("hush-{name}"));
        }
        let door = if service == "control" { &door[..] } else { &[] };
        pair.millrace.start(service, &[&["serve", service, "--secrets-dir", service], door].concat());
    }
    pair.millrace.set("MILLRACE_API", &format!("https://{address}"));
    pair.millrace.try_wait(&[]).expect(3, &["certificate", "--api-ca"]);
    pair.millrace.set("MILLRACE_API_CA", "ca.crt");
    pair.millrace.set("MILLRACE_TOKEN", "hush-admin");
    let definitions = format!(
        "sources.shop.url = '{}'\ndestinations.copy.url = '{}'\nsubscriptions.all = {{ source = 'shop', destinations = ['copy', 'events'] }}
         [destinations.events]\nurl = '{brokers}'\ntopic = 'shop'
         options = {{ security.protocol = 'SASL_SSL', ssl.ca.location = 'ca.crt', sasl.mechanism = 'PLAIN', sasl.username = 'publisher', sasl.password = '${{secret:plain}}' }}",
        url(&pair.source, "reader"),
        url(&pair.target, "writer")
    );
    pair.millrace.define(&definitions, &[]).expect(0, &[]);
    pair.millrace.try_wait(&["all/events"]).expect(1, &["stopped", "Grant this Kafka user"]);
    for operation in [CREATE, READ, WRITE] {
        kafka.allow("User:publisher", (TOPIC, "shop"), operation);
    }
    for operation in [CREATE, DELETE, READ, WRITE] {
        kafka.allow("User:publisher", (TOPIC, "_millrace."), operation);
    }
    kafka.allow("User:publisher", (TRANSACTIONAL_ID, "_millrace."), WRITE);
    pair.millrace.until_state("all/events", "live");
    pair.source.sql("SET ROLE app; ALTER TABLE item ADD price int; INSERT INTO item VALUES (6, 'secured', 1)");
    pair.converges();
    assert!(
        kafka
            .records("shop")
            .iter()
            .any(|record| String::from_utf8_lossy(record.value.as_ref().unwrap()).contains("secured"))
    );

    // A comparison opens new connections for workers that keep running; then the store's are cut.
    for (role, services) in [("reader", &["capture"][..]), ("writer", &["apply"]), ("keeper", &millrace_rig::SERVICES)]
    {
        pair.source.sql(&format!("ALTER ROLE {role} PASSWORD 'hush-new'"));
        for service in services.iter() {
            pair.millrace.write(&format!("{service}/{role}"), "hush-new");
        }
    }
    store.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'keeper'");
    pair.target.sql("DELETE FROM item WHERE id = 1");
    until("the store is back", || pair.millrace.try_wait(&[]).code == 0);
    pair.millrace.ok(&["repair", "all/copy"]);
    pair.converges();

    let as_reader = |command: &[&str]| pair.millrace.run(&[command, &["--token", "hush-look"]].concat());
    as_reader(&["pause", "all"]).expect(3, &["read-only"]);
    as_reader(&["define", "-f", "more.toml"]).expect(3, &["read-only"]);
    let shown = ["status", "export", "wait", "check"].map(|command| as_reader(&[command]).stdout).concat();
    assert_says(&shown, &["live", "${secret:reader}", "no event triggers"]);
    assert!(!shown.contains("Kafka"), "{shown}");
    let mut curl = Command::new("curl");
    curl.args([
        "-sS",
        "--noproxy",
        "*",
        "--cacert",
        "ca.crt",
        "-H",
        "Authorization: Bearer hush-admin",
        "-H",
        "Origin: https://example.org",
    ]);
    assert_says(&output(curl.arg(format!("https://{address}/v1/status")).current_dir(&folder)), &["403"]);

    pair.millrace.define("destinations.void.url = 'null:'", &["--prune"]).expect(0, &[]);
    until("all is cleared away", || [kafka.topics("millrace."), kafka.topics("_millrace.")].concat().is_empty());
    assert_eq!(crate::removal::traces(&pair.source), "");
    let said = pair.millrace.log() + &shown + &store.dump();
    assert!(!said.contains("hush-"), "{said}");
}
