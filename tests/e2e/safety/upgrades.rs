//! `pg_upgrade` of a source and of a target.

use std::{os::unix::fs::MetadataExt, process::Command};

use millrace_rig::{Postgres, output, provide};

use crate::{ITEMS, Pair, deployment};

/// From 14 to 18. Both are left running, the new one with the old one's databases.
fn upgraded(old: &Postgres) -> Postgres {
    let new = Postgres::of_version("18", &["fsync=off"]);
    let [old_programs, new_programs] = ["14", "18"].map(|version| provide(&["postgres", version]));
    let [old_data, new_data] = [old, &new].map(|server| server.0.folder.join("data"));
    let owner = old_data.metadata().unwrap();
    let as_owner = |program: std::path::PathBuf| {
        let mut command = Command::new("setpriv");
        command
            .args([format!("--reuid={}", owner.uid()), "--keep-groups".into()])
            .arg(program)
            .current_dir(&new.0.folder);
        command
    };
    for (server, programs, data) in [(old, &old_programs, &old_data), (&new, &new_programs, &new_data)] {
        server.0.signal("INT");
        millrace_rig::until("it has shut down", || {
            output(Command::new(programs.join("pg_controldata")).arg(data)).contains("shut down\n")
        });
        server.0.crash();
    }
    output(as_owner(new_programs.join("pg_checksums")).arg("--disable").arg(&new_data));
    let mut upgrade = as_owner(new_programs.join("pg_upgrade"));
    upgrade.arg("-b").arg(old_programs).arg("-d").arg(old_data).arg("-D").arg(new_data);
    output(upgrade.args(["-U", "postgres", "--no-sync"]));
    new.0.restart();
    new
}

#[test]
fn a_mirror_goes_on_after_pg_upgrade_of_either_end() {
    let [source, target] = [(); 2].map(|()| Postgres::of_version("14", &["fsync=off"]));
    let pair =
        Pair { millrace: deployment(), source: source.existing("postgres"), target: target.existing("postgres") };
    pair.source.sql(&format!(
        "{ITEMS} CREATE TABLE tally (n int, twice int GENERATED ALWAYS AS (n * 2) STORED); INSERT INTO tally VALUES (1)"
    ));
    let mut pair = pair.start(&[]);
    pair.converges();

    pair.millrace.stop("mirror");
    pair.source.sql("UPDATE tally SET n = 2");
    pair.target = upgraded(&target).existing("postgres");
    let mut pair = pair.start(&[]);
    pair.converges();

    pair.millrace.stop("mirror");
    pair.source = upgraded(&source).existing("postgres");
    let pair = pair.start(&[]);
    pair.millrace.until_state("mirror/target", "lost");
    pair.source.sql("UPDATE tally SET n = 3");
    pair.millrace.follow_remedy("mirror/target", "pg_upgrade");
    pair.source.sql("CREATE TABLE afterwards (n int); INSERT INTO afterwards VALUES (1)");
    pair.converges();
}
