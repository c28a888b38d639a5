//! The console in a real browser. With SCREENSHOTS set to a folder, it leaves a picture of each page there.

use std::path::Path;

use millrace_rig::{Browser, Deployment, until};
use serde_json::{Value, json};

use crate::{ITEMS, Pair, assert_says};

const TABLE: &str = r#""<img src=x onerror=alert(1)>""#;
const VALUE: &str = "<script>alert(2)</script><b>&amp;";

/// Whatever the page, users' text has made no element, and a narrow window needs no scrolling sideways.
#[track_caller]
fn inspect(browser: &Browser, name: &str, phrases: &[&str]) {
    browser.until_shown(phrases);
    assert_eq!(browser.evaluate("document.querySelectorAll('main img, main script, main b').length"), 0);
    for (width, height) in [(380, 1400), (1200, 1100)] {
        browser.resize(width, height);
        assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth"), true, "{name} at {width}");
        if let Ok(folder) = std::env::var("SCREENSHOTS") {
            browser.screenshot(&Path::new(&folder).join(format!("{name}-{width}.png")));
        }
    }
}

fn button(text: &str) -> String {
    format!("//button[text()='{text}']")
}

fn confirm(browser: &Browser, text: &str) {
    browser.click(&format!("//main{}", button(text)));
    browser.click(&format!("//dialog{}", button(text)));
}

fn subscribe(browser: &Browser, Pair { source, target, .. }: &Pair) {
    browser.press("Make a subscription");
    browser.type_in("source-name", "shop");
    browser.type_in("source-url", &format!("{}_absent", source.url()));
    browser.click(&button("Test the source"));
    browser.until_shown(&["does not exist"]);
    browser.type_in("source-url", &source.url());
    browser.click(&button("Test the source"));
    for name in ["onerror", "public.bulk"] {
        browser.click(&format!("//label[contains(., '{name}')]"));
    }
    browser.type_in("destination-name", "copy");
    browser.type_in("destination-url", &target.url());
    browser.click(&button("Test the destination"));
    browser.type_in("subscription-name", "sales");
    browser.press("Review");
    inspect(browser, "new", &[TABLE, "has 3 tables", "Nothing stands in the way", "publish 2 tables"]);
    browser.press("Create the subscription");
}

#[test]
fn an_operator_makes_a_subscription_watches_it_load_and_settles_conflicts() {
    let mut pair = Pair::new(&format!(
        "CREATE TABLE {TABLE} (id text PRIMARY KEY, note text); INSERT INTO {TABLE} VALUES ('{VALUE}', 'first'), ('b', 'first');
         CREATE TABLE bulk AS SELECT n FROM generate_series(1, 5000) n; CREATE TABLE left_out (id int)"
    ));
    let store = crate::TARGETS.database();
    pair.target.sql("CREATE TABLE bulk (n int)");
    // The load waits for this lock, and so can be watched.
    let mut lock = pair.target.session();
    lock.sql("BEGIN; LOCK bulk IN SHARE MODE");
    pair.millrace.set("MILLRACE_TOKEN", "s3cret");
    pair.millrace.serve(&store, "", &["--monitor-interval", "1s"]);
    let (Pair { millrace, source, target }, browser) = (&pair, Browser::start());
    millrace.until_answering();
    browser.resize(1200, 1100);
    browser.open(&format!("http://{}/", millrace.address));
    browser.type_in("token", "wrong\n");
    inspect(&browser, "sign-in", &["That token is wrong"]);
    browser.type_in("token", "s3cret\n");
    inspect(&browser, "empty", &["Nothing is replicated yet"]);
    assert!(browser.errors().iter().all(|error| error.contains("401")));

    subscribe(&browser, &pair);
    inspect(&browser, "loading", &["sales/copy", "loading", "of 2 tables", TABLE]);
    drop(lock);
    millrace.wait();
    assert_eq!(target.sql("SELECT count(*), to_regclass('left_out') FROM bulk"), "5000|");

    target.sql(&format!("DELETE FROM {TABLE}"));
    source.sql(&format!(
        "UPDATE {TABLE} SET note = 'second' WHERE id <> 'b'; UPDATE {TABLE} SET note = 'second' WHERE id = 'b'"
    ));
    browser.click("//nav/a[text()='Overview']");
    inspect(&browser, "overview", &["1 of 1 stream needs you", VALUE, "--force"]);
    browser.press("sales/copy");
    inspect(&browser, "stopped", &["is missing at the destination", &format!("WHERE \"id\" = '{VALUE}'")]);
    confirm(&browser, "Force it");
    browser.until_shown(&["WHERE \"id\" = 'b'"]);
    confirm(&browser, "Skip it");
    millrace.until_state("sales/copy", "live");
    assert_eq!(target.sql(&format!("TABLE {TABLE}")), format!("{VALUE}|second"));

    browser.click(&button("Diff"));
    until("the charts have bars", || {
        source.sql("INSERT INTO bulk VALUES (0)");
        browser.evaluate(
            "['Rate', 'Latency'].every(name => document.querySelector(`[aria-label=${name}] rect:not([height='0'])`))",
        ) == true
    });
    browser.click(&button("Light or dark"));
    inspect(&browser, "stream", &["Differences in 1 row", "capture", "queue", "apply"]);
    assert_eq!(browser.evaluate("getComputedStyle(document.documentElement).colorScheme"), "dark");
    browser.click(&button("Light or dark"));
    confirm(&browser, "Repair");
    browser.until_shown(&["Repaired 1 row"]);
    millrace.ok(&["diff", "sales"]);

    browser.press("Live");
    browser.until_shown(&["INSERT INTO \"public\".\"bulk\""]);
    source.sql(&format!("INSERT INTO {TABLE} VALUES ('c', '{VALUE}')"));
    inspect(&browser, "live", &[&format!("('c', '{VALUE}')"), "to sales/copy as"]);
    for (page, phrases) in [
        ("Conflicts", &["forced", "skipped", VALUE][..]),
        ("Check", &["There are no findings"]),
        ("Audit", &["console at 127.0.0.1", "subscription sales", "force=true", VALUE]),
    ] {
        browser.click(&format!("//nav/a[text()='{page}']"));
        inspect(&browser, &page.to_lowercase(), phrases);
    }
    browser.click("//nav/a[text()='API']");
    inspect(&browser, "api", &["Skip one transaction", "Add or replace a subscription"]);
    assert_eq!(browser.errors(), [""; 0]);

    browser.open(&format!("http://{}/", millrace.address));
    browser.until_shown(&["Topology"]);
    pair.millrace.kill("all");
    inspect(&browser, "away", &["The state is not known", "Millrace does not answer"]);
}

/// A reply to a review waits until the test calls its function in `held`, and the page has dealt with it right after.
const HOLD_REVIEWS: &str = "(() => {
    const send = window.fetch;
    window.held = [];
    window.fetch = async (url, options) => {
        const reply = await send(url, options);
        if (!url.includes('dry_run')) return reply;
        const text = await reply.text();
        reply.text = async () => text;
        await new Promise(release => held.push(release));
        return reply;
    };
})()";

fn open_page(millrace: &Deployment, page: &str) -> Browser {
    let browser = Browser::start();
    millrace.until_answering();
    browser.resize(1200, 1100);
    browser.open(&format!("http://{}/#/{page}", millrace.address));
    browser
}

fn fill_form(browser: &Browser, pair: &Pair) {
    browser.type_in("source-name", "shop");
    browser.type_in("source-url", &pair.source.url());
    browser.type_in("destination-name", "copy");
    browser.type_in("destination-url", &pair.target.url());
    browser.type_in("subscription-name", "sales");
}

fn exported(millrace: &Deployment) -> Value {
    serde_json::from_str(&millrace.fetch("/v1/export")).unwrap()
}

fn shown(browser: &Browser, selector: &str) -> String {
    browser.evaluate(&format!("document.querySelector('{selector}').innerText")).as_str().unwrap().to_owned()
}

#[test]
fn the_form_replaces_nothing_that_was_defined_after_it_was_opened() {
    let mut pair = Pair::new(ITEMS);
    pair.millrace.serve(&pair.target, "", &[]);
    let (millrace, browser) = (&pair.millrace, open_page(&pair.millrace, "new"));
    fill_form(&browser, &pair);
    browser.click(&button("Review"));
    browser.until_shown(&["Create the subscription"]);
    let theirs = format!(
        "sources.shop.url = '{}'\ndestinations.copy.url = 'null:'\n\
         subscriptions.sales = {{ source = 'shop', destinations = ['copy'] }}",
        pair.source.url()
    );
    millrace.define(&theirs, &[]).expect(0, &[]);
    let before = exported(millrace);
    browser.click(&button("Create the subscription"));
    browser.until_shown(&["A name is taken"]);
    assert_eq!(exported(millrace), before);

    let names = [("source-name", "shop"), ("destination-name", "copy"), ("subscription-name", "sales")];
    for (id, _) in names.iter() {
        browser.type_in(id, "mine");
    }
    for (id, taken) in names {
        browser.type_in(id, taken);
        browser.click(&button("Review"));
        browser.until_shown(&["A name is taken"]);
        assert_says(&shown(&browser, "main .notice.bad"), &[taken]);
        browser.type_in(id, "mine");
    }
    browser.click(&button("Review"));
    browser.click(&button("Create the subscription"));
    browser.until_shown(&["mine/mine"]);
    let after = exported(millrace);
    assert_eq!(after["destinations"]["mine"]["url"], pair.target.url());
    assert_eq!(after["destinations"]["copy"], before["destinations"]["copy"]);
    assert_eq!(after["subscriptions"]["sales"], before["subscriptions"]["sales"]);
}

#[test]
fn an_edit_voids_a_review_that_is_shown_or_under_way() {
    let mut pair = Pair::new(ITEMS);
    pair.millrace.serve(&pair.target, "", &[]);
    let browser = open_page(&pair.millrace, "new");
    fill_form(&browser, &pair);
    browser.evaluate(HOLD_REVIEWS);
    for (at, name) in ["first", "second", "third"].into_iter().enumerate() {
        browser.type_in("subscription-name", name);
        browser.click(&button("Review"));
        until("the reply is held", || browser.evaluate("held.length") == at + 1);
    }
    browser.type_in("subscription-name", "fourth");
    browser.evaluate("held[2]()");
    assert!(!shown(&browser, "main").contains("Millrace will"));

    browser.click(&button("Review"));
    until("the reply is held", || browser.evaluate("held.length") == 4);
    browser.evaluate("held[3]()");
    browser.until_shown(&["define the subscription fourth"]);
    browser.type_in("subscription-name", "fifth");
    assert!(!shown(&browser, "main").contains("Create the subscription"));

    browser.click(&button("Review"));
    until("the reply is held", || browser.evaluate("held.length") == 5);
    browser.evaluate("held[0]()");
    assert_says(&shown(&browser, "main"), &["Examining both ends"]);
    browser.evaluate("held[4]()");
    browser.until_shown(&["define the subscription fifth"]);
    browser.evaluate("held[1]()");
    assert_says(&shown(&browser, "main"), &["define the subscription fifth"]);
    browser.click(&button("Create the subscription"));
    browser.until_shown(&["fifth/copy"]);
    let subscriptions = json!({ "fifth": { "source": "shop", "destinations": ["copy"] } });
    assert_eq!(exported(&pair.millrace)["subscriptions"], subscriptions);
}

#[test]
fn a_destination_that_has_changed_since_the_review_needs_another() {
    let mut pair = Pair::new(ITEMS);
    let ends = format!("sources.shop.url = '{}'\ndestinations.copy.url = 'null:'", pair.source.url());
    pair.millrace.serve(&pair.target, "", &[]);
    pair.millrace.define(&ends, &[]).expect(0, &[]);
    let (millrace, browser) = (&pair.millrace, open_page(&pair.millrace, "new"));
    browser.type_in("subscription-name", "sales");
    browser.click(&button("Review"));
    browser.until_shown(&["use the destination copy at null:"]);
    millrace.define(&format!("destinations.copy.url = '{}'", pair.target.url()), &[]).expect(0, &[]);
    let before = exported(millrace);
    browser.click(&button("Create the subscription"));
    browser.until_shown(&["The destination copy has been changed since the review"]);
    assert_eq!(exported(millrace), before);

    browser.click(&button("Review"));
    inspect(&browser, "reviewed", &[&format!("use the destination copy at {}", pair.target.url())]);
    browser.click(&button("Create the subscription"));
    browser.until_shown(&["sales/copy"]);
    assert_eq!(exported(millrace)["destinations"], before["destinations"]);
}

fn fact(browser: &Browser, term: &str) -> String {
    let find =
        format!("[...document.querySelectorAll('dt')].find(it => it.textContent == '{term}')?.nextSibling.textContent");
    browser.evaluate(&find).as_str().unwrap_or_default().to_owned()
}

#[test]
fn the_stream_pages_figures_hold_against_the_databases_during_a_load_under_writes() {
    let pair = Pair::new(
        "CREATE FUNCTION gate(n int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT pg_advisory_xact_lock_shared(1); SELECT n';
         CREATE TABLE event (id serial PRIMARY KEY); CREATE INDEX ON event (gate(id)); INSERT INTO event VALUES (0)",
    );
    // The load has its rows in, and cannot build that index.
    let mut lock = pair.target.session();
    lock.sql("SELECT pg_advisory_lock(1)");
    let pair = pair.start(&[]);
    pair.target.until(
        "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory')",
    );
    let browser = open_page(&pair.millrace, "stream/mirror/target");
    let figures_hold = || {
        until("the page counts what the databases have", || {
            let [had, all] =
                [&pair.target, &pair.source].map(|database| database.sql("SELECT count(*) FROM event WHERE id > 0"));
            fact(&browser, "Delivered") == format!("{had} of {all}")
        })
    };
    for _ in 0..3 {
        pair.source.sql(&"INSERT INTO event DEFAULT VALUES;".repeat(20));
        figures_hold();
        assert!(fact(&browser, "Delivered").starts_with("0 of"));
        until("changes are waiting", || fact(&browser, "Lag") != "0 s" && fact(&browser, "Backlog") != "0 B");
    }
    drop(lock);
    pair.millrace.wait();
    figures_hold();
    until("nothing is waiting", || fact(&browser, "Lag") == "0 s" && fact(&browser, "Backlog") == "0 B");
    assert_eq!(fact(&browser, "Delivered"), "60 of 60");
}

#[test]
fn it_calls_nothing_equal_or_well_that_is_not_and_blames_the_store_when_that_is_silent() {
    let server = crate::private_server();
    let (mut millrace, source, target) = (crate::deployment(), crate::SOURCES.database(), server.database());
    source.sql(&format!("{ITEMS} CREATE TABLE other (id int PRIMARY KEY)"));
    millrace.mirror(&source.url(), &target.url(), &[]);
    millrace.wait();
    source.sql("INSERT INTO other VALUES (7)");
    for _ in 0..40 {
        source.sql("UPDATE item SET label = label");
        millrace.wait();
    }
    let browser = open_page(&millrace, "live");
    browser.evaluate("(input => { input.value = 'other'; input.onchange() })(document.querySelector('main input'))");
    until("only that table is shown", || {
        let text = shown(&browser, "#transactions");
        text.contains("INSERT INTO") && !text.contains("item")
    });

    millrace.ok(&["pause", "mirror/target", "--table", "other"]);
    browser.open(&format!("http://{}/#/stream/mirror/target", millrace.address));
    browser.until_shown(&["incomplete", "is set aside"]);
    browser.click(&button("Diff"));
    browser.until_shown(&["Not everything was compared", "Not compared: public.other", "As of"]);
    browser.click("//nav/a[text()='Overview']");
    browser.until_shown(&["with an incomplete copy"]);

    server.0.crash();
    browser.until_shown(&["The state is not known", "store"]);
    assert_says(browser.evaluate("document.title").as_str().unwrap(), &["not known"]);
    assert!(!shown(&browser, "#offline").contains("control service"));
}

#[test]
fn it_offers_no_force_that_cannot_work_and_calls_no_stuck_removal_well() {
    let server = crate::private_server();
    let mut pair = Pair::on(&server, ITEMS);
    pair.millrace.serve(&pair.target, &pair.definitions(), &["--monitor-interval", "1s"]);
    pair.millrace.wait();
    let browser = open_page(&pair.millrace, "stream/mirror/target");
    pair.source.sql("INSERT INTO item VALUES (6)");
    pair.millrace.wait();
    pair.millrace.run(&["passthrough", "mirror", "--sql", "SELECT 1 / 0"]);
    browser.until_shown(&["division by zero", "Skip it", "last at"]);
    assert!(!shown(&browser, "main").contains("Force it"));

    server.0.crash();
    let _removal = millrace_rig::Process(pair.millrace.command(&["remove", "mirror"]).spawn().unwrap());
    browser.click("//nav/a[text()='Overview']");
    browser.until_shown(&["1 removal not finished", "clearing the source"]);
}
