//! What other users of the machine, and readers of the target's backups, can get at.

use std::{os::unix::fs::MetadataExt, path::Path, process::Command};

use millrace_rig::output;

use crate::{ITEMS, Pair, assert_says, messages::require, private_server};

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o777
}

#[test]
fn a_mirror_keeps_passwords_out_of_its_store_and_its_command_line() {
    let mut pair =
        Pair::on(&private_server(), &format!("{ITEMS} CREATE ROLE reader SUPERUSER LOGIN PASSWORD 'hunter2'"));
    require(&pair.source, "reader", "host all reader 127.0.0.1/32 scram-sha-256");
    let (source, target) = (pair.source.url_as("reader:hunter2"), pair.target.url());
    pair.millrace.mirror(&source, &target, &[]);
    pair.converges();
    let command_line =
        std::fs::read_to_string(format!("/proc/{}/cmdline", pair.millrace.pid("mirror").unwrap())).unwrap();
    assert!(command_line.contains("reader") && !command_line.contains("hunter2"), "{command_line}");
    assert!(!pair.target.dump().contains("hunter2"));

    pair.millrace.restart("mirror");
    pair.source.sql("DELETE FROM item WHERE id = 1");
    pair.converges();
    pair.millrace.stop("mirror");
    assert_says(&pair.millrace.log(), &["--url 'postgres://reader:****@"]);
    pair.millrace.ok(&["remove", "mirror", "--store", &target, "--url", &source]);
    assert_eq!(pair.source.sql("SELECT count(*) FROM pg_replication_slots"), "0");
}

#[test]
fn its_folders_are_private() {
    let pair = Pair::new(ITEMS);
    let folder = pair.millrace.folder().to_owned();
    std::fs::create_dir(folder.join("millrace-data")).unwrap();
    let pair = pair.start(&[]);
    pair.millrace.wait();
    pair.add_destinations(&[("lite", "sqlite:copy.db", "stop")]);
    pair.millrace.wait();
    assert_eq!(["millrace-data", "millrace-files"].map(|name| mode(&folder.join(name))), [0o700; 2]);
}

#[test]
fn without_a_token_the_api_answers_only_its_own_user() {
    let pair = Pair::live(ITEMS);
    let call = |user: &[&str], route: &str| {
        let url = format!("http://{}{route}", pair.millrace.address);
        output(Command::new("env").args(user).args([
            "curl",
            "-sS",
            "--noproxy",
            "*",
            "-o",
            "/dev/null",
            "-w",
            "%{http_code}",
            &url,
        ]))
    };
    assert_eq!(call(&[], "/v1/export"), "200");
    // Only root can act as another user.
    if pair.millrace.folder().metadata().unwrap().uid() == 0 {
        let nobody = ["setpriv", "--reuid=nobody"];
        let routes = ["/v1/export", "/v1/log?queue=source", "/healthz", "/metrics"];
        assert_eq!(routes.map(|route| call(&nobody, route)), ["403", "403", "200", "200"]);
    }
}

#[test]
fn a_failing_row_is_hidden_in_any_language() {
    let pair = Pair::live(ITEMS);
    pair.target.sql(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            RAISE check_violation USING MESSAGE = 'verletzt Check-Constraint', DETAIL = format('Fehlgeschlagene Zeile enthält %s', NEW); END $$;
         CREATE TRIGGER refuse BEFORE INSERT ON item FOR EACH ROW EXECUTE FUNCTION refuse(); ALTER TABLE item ENABLE ALWAYS TRIGGER refuse",
    );
    pair.source.sql("INSERT INTO item VALUES (6, 'planted')");
    let error = pair.millrace.until_state("mirror/target", "stopped")["error"].to_string();
    assert!(error.contains("verletzt") && !(error + &pair.millrace.log()).contains("planted"));
}
