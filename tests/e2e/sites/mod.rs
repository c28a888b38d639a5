//! Slices and remote sites, on the example of sales reps.

mod example;
mod recording;
mod recovery;
mod slices;
mod uploads;
mod workload;

use std::path::PathBuf;

use millrace_rig::{Database, Deployment, Other, Outcome, until};
use serde_json::Value;

use crate::{SOURCES, TARGETS, deployment};

const SCHEMA: &str = include_str!("../../../examples/sales-reps/schema.sql");
const DEFINITIONS: &str = include_str!("../../../examples/sales-reps/millrace.toml");

/// Each table with the condition for the slice of `REPS`.
const SLICES: [(&str, &str); 10] = [
    ("region", "true"),
    ("product", "true"),
    ("order_status", "true"),
    ("sales_rep", "true"),
    ("expense", "rep_id IN (REPS)"),
    ("link", "rep_id IN (REPS)"),
    ("customer", "id IN (SELECT customer_id FROM link WHERE rep_id IN (REPS))"),
    ("contact", "customer_id IN (SELECT customer_id FROM link WHERE rep_id IN (REPS))"),
    ("orders", "customer_id IN (SELECT customer_id FROM link WHERE rep_id IN (REPS))"),
    ("order_line", "order_id IN (SELECT id FROM orders JOIN link USING (customer_id) WHERE rep_id IN (REPS))"),
];

fn sorted(rows: &str) -> String {
    let mut lines: Vec<_> = rows.lines().map(|line| line.replace("NULL", "")).collect();
    lines.sort();
    lines.join("\n")
}

/// As PostgreSQL computes it; without `reps`, all rows.
fn slice_sql(reps: Option<&str>) -> String {
    let query = |(table, test): (&str, &str)| {
        format!(
            "SELECT '{table}', * FROM {table} WHERE {};",
            reps.map_or("true".into(), |reps| test.replace("REPS", reps))
        )
    };
    SLICES.map(query).concat()
}

enum Laptop {
    Sqlite(Other),
    Postgres(Database),
}

impl Laptop {
    fn try_sql(&self, script: &str) -> Result<String, String> {
        match self {
            Laptop::Sqlite(database) => database.try_sql(script),
            Laptop::Postgres(database) => database.try_sql(script),
        }
    }

    #[track_caller]
    fn sql(&self, script: &str) -> String {
        self.try_sql(script).unwrap_or_else(|error| panic!("{error}\nin: {script}"))
    }

    fn url(&self) -> String {
        match self {
            Laptop::Sqlite(database) => database.url(),
            Laptop::Postgres(database) => database.url(),
        }
    }
}

/// Reps 1 and 3 have SQLite, and rep 2 has PostgreSQL.
struct Field {
    millrace: Deployment,
    office: Database,
    store: Database,
    laptops: [Laptop; 3],
}

impl Field {
    fn new(setup: &str) -> Self {
        let (mut millrace, office) = (deployment(), SOURCES.database());
        office.sql(&format!("{SCHEMA}{setup}"));
        for rep in 1..=3 {
            millrace.set(&format!("MILLRACE_SECRET_REP_{rep}"), &format!("secret of {rep}"));
            millrace.write(&format!("key-{rep}"), format!("secret of {rep}\r\n"));
        }
        let sqlite = |name: &str| Laptop::Sqlite(Other::Sqlite(millrace.folder().join(name)));
        let laptops = [sqlite("1.db"), Laptop::Postgres(TARGETS.database()), sqlite("3.db")];
        Self { millrace, office, store: TARGETS.database(), laptops }
    }

    /// `more` are further keys of the template.
    fn definitions(&self, more: &str) -> String {
        DEFINITIONS
            .replace("postgres://localhost/office", &self.office.url())
            .replace("sites = ", &format!("{more}\nsites = "))
    }

    fn live(setup: &str, more: &str) -> Self {
        let mut field = Self::new(setup);
        field.millrace.serve(&field.store, &field.definitions(more), &[]);
        field.converges();
        field
    }

    fn at(&self, rep: usize) -> &Laptop {
        &self.laptops[rep - 1]
    }

    fn mailbox(&self, rep: usize) -> PathBuf {
        self.millrace.folder().join(format!("millrace-files/rep-{rep}"))
    }

    fn sync_in(&self, rep: usize, mailbox: &str, more: &[&str]) -> Outcome {
        let (database, key) = (self.at(rep).url(), format!("key-{rep}"));
        self.millrace
            .run(&[&["remote", "sync", "--mailbox", mailbox, "--database", &database, "--key", &key], more].concat())
    }

    #[track_caller]
    fn sync(&self, rep: usize) -> Outcome {
        let outcome = self.sync_in(rep, &format!("millrace-files/rep-{rep}"), &[]);
        outcome.expect(0, &[]);
        outcome
    }

    /// Its changes go to the head office, and the answer comes back.
    #[track_caller]
    fn exchange(&self, rep: usize) -> Outcome {
        self.sync(rep);
        self.millrace.wait();
        self.sync(rep)
    }

    fn site(&self, rep: usize) -> Value {
        self.millrace.list("streams", &["remote", "status", "--database", &self.at(rep).url()]).remove(0)
    }

    /// What the site has, and what it should.
    fn rows(&self, rep: usize) -> [String; 2] {
        let at_site = self.at(rep).try_sql(&slice_sql(None)).unwrap_or_else(|error| error);
        [sorted(&at_site), sorted(&self.office.sql(&slice_sql(Some(&rep.to_string()))))]
    }

    #[track_caller]
    fn has_slice(&self, rep: usize) {
        let [at_site, due] = self.rows(rep);
        let only = |a: &str, b: &str| {
            a.lines().filter(|line| !b.lines().any(|other| other == *line)).take(10).collect::<Vec<_>>().join("\n")
        };
        assert!(
            at_site == due,
            "rep {rep} has too much:\n{}\nand lacks:\n{}",
            only(&at_site, &due),
            only(&due, &at_site)
        );
    }

    #[track_caller]
    fn converges(&self) {
        self.millrace.wait();
        for rep in 1..=3 {
            self.sync(rep);
        }
        for rep in 1..=3 {
            self.has_slice(rep);
        }
    }

    /// For what takes several exchanges.
    #[track_caller]
    fn until_equal(&self, rep: usize) {
        until("the site has its slice", || {
            self.exchange(rep);
            let [at_site, due] = self.rows(rep);
            at_site == due
        });
    }
}
