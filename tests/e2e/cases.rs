//! The files in tests/cases, each through the fast path, through the exact path, and to the other databases.

use millrace_rig::{Other, repository};

use crate::{Pair, SOURCES, TARGETS, assert_says, force_exact_path};

pub(crate) fn section<'a>(case: &'a str, name: &str) -> &'a str {
    let Some((_, rest)) = case.split_once(&format!("\n--- {name}\n")) else { return "" };
    rest.find("\n--- ").map_or(rest, |end| &rest[..=end])
}

/// Those that a case takes the exact path under: one, or with EVERY_RULE all.
fn conflict_rules(case: &str) -> &'static [&'static str] {
    const ALL: &[&str] = &["stop", "force", "ignore"];
    if std::env::var_os("EVERY_RULE").is_some() { ALL } else { &ALL[case.len() % ALL.len()..][..1] }
}

/// Until each stream has all, or is one of the others and has stopped.
fn settle(pair: &Pair, case: &str) {
    if pair.millrace.try_wait(&[]).code != 0 {
        for name in ["target", "mariadb", "sqlite"].iter().chain(conflict_rules(case)) {
            let outcome = pair.millrace.try_wait(&[&format!("mirror/{name}")]);
            assert!(outcome.code == 0 || ["mariadb", "sqlite"].contains(name), "{outcome:?}");
        }
    }
}

fn judge(pair: &Pair, case: &str, name: &str, other: &Other) {
    let stream = pair.millrace.stream(&format!("mirror/{name}"));
    let mut versions = (14..=SOURCES.major_version()).map(|version| format!(" from {version}"));
    let says = |suffix: &str| case.lines().find_map(|line| line.strip_prefix(&format!("-- {name} stops{suffix}: ")));
    match says("").or(versions.find_map(|version| says(&version))) {
        Some(phrase) => {
            assert_eq!(stream["state"], "stopped", "{name}");
            assert_says(stream["error"].as_str().unwrap(), &[phrase]);
        }
        None => {
            assert_eq!(stream["state"], "live", "{name}: {}", stream["error"]);
            other.assert_equals(&pair.source);
        }
    }
}

fn run(name: &str, case: &str) {
    let exact: Vec<_> = conflict_rules(name).iter().map(|_| TARGETS.database()).collect();
    let pair = Pair::live(section(case, "setup"));
    let others = pair.others();
    let urls: Vec<_> = others.iter().map(Other::url).chain(exact.iter().map(|target| target.url())).collect();
    let named = [("mariadb", "stop"), ("sqlite", "stop")]
        .into_iter()
        .chain(conflict_rules(name).iter().map(|rule| (*rule, *rule)));
    pair.add_destinations(&named.zip(&urls).map(|((name, rule), url)| (name, url.as_str(), rule)).collect::<Vec<_>>());
    settle(&pair, name);
    exact.iter().for_each(force_exact_path);

    pair.source.sql(section(case, "changes"));
    settle(&pair, name);
    for (name, other) in ["mariadb", "sqlite"].into_iter().zip(&others) {
        judge(&pair, case, name, other);
    }
    let check = pair.source.sql(section(case, "check"));
    for target in [&pair.target].into_iter().chain(&exact) {
        target.assert_equals(&pair.source);
        assert_eq!(target.sql(section(case, "check")), check);
    }
    if name.starts_with("ddl-") && !case.contains("-- schemas differ") {
        pair.target.assert_same_schema(&pair.source);
    }
    if !case.contains("-- schemas differ") {
        pair.millrace.run(&["diff", "mirror/target"]).expect(0, &[]);
    }
    assert_eq!(pair.millrace.conflicts().len(), 0);
}

/// `CASE` narrows them down to those whose names contain it.
pub(crate) fn run_all(family: &str, run: fn(&str, &str)) {
    let only = std::env::var("CASE").unwrap_or_default();
    let files = repository().join("tests/cases").read_dir().unwrap().map(|entry| entry.unwrap());
    let cases: Vec<_> = files.map(|file| (file.file_name().into_string().unwrap(), file.path())).collect();
    let mut cases: Vec<_> = cases.into_iter().filter(|(name, _)| name.starts_with(family)).collect();
    assert!(!cases.is_empty());
    cases.sort();
    cases.retain(|(name, path)| {
        eprintln!("{name}");
        let case = std::fs::read_to_string(path).unwrap();
        let needs = case.lines().find_map(|line| line.strip_prefix("-- needs: ")?.parse::<u32>().ok());
        name.contains(&only)
            && needs <= Some(SOURCES.major_version())
            && std::panic::catch_unwind(|| run(name, &case)).is_err()
    });
    assert!(cases.is_empty(), "failed: {:?}", cases.iter().map(|case| &case.0).collect::<Vec<_>>());
}

#[test]
fn rows() {
    run_all("rows-", run);
}

#[test]
fn tables() {
    run_all("tables-", run);
}

#[test]
fn types() {
    run_all("types-", run);
}

#[test]
fn ddl() {
    run_all("ddl-", run);
}
