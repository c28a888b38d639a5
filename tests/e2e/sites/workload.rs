//! Random writes at the head office and at the sites, through kills and a careless carrier.

use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use fastrand::Rng;
use millrace_rig::until;

use super::{Field, sorted};
use crate::{KAFKA, Stop};

const WORK: &str = "
    ALTER TABLE orders ALTER note SET STORAGE EXTERNAL;
    INSERT INTO customer (name) SELECT 'c' || n FROM generate_series(4, 30) n;
    CREATE FUNCTION pick(among int) RETURNS int LANGUAGE sql AS 'SELECT 1 + floor(random() * among)::int';
    CREATE PROCEDURE work(seed float8) LANGUAGE plpgsql AS $$
    DECLARE c int; k int;
    BEGIN
        PERFORM setseed(seed);
        FOR i IN 1..15 LOOP
            FOR j IN 1..pick(4) LOOP
                c := pick(30); k := pick(60);
                BEGIN CASE pick(16)
                    WHEN 1, 2 THEN INSERT INTO link VALUES (pick(3), c);
                    WHEN 3 THEN DELETE FROM link WHERE customer_id = c AND rep_id <> k % 4;
                    WHEN 4 THEN UPDATE link SET rep_id = pick(3), customer_id = pick(30) WHERE customer_id = c;
                    WHEN 5 THEN INSERT INTO customer VALUES (c, 'c') ON CONFLICT (id) DO UPDATE SET name = random();
                    WHEN 6 THEN IF k > 40 THEN DELETE FROM customer WHERE id = c; ELSE UPDATE customer SET id = pick(30) WHERE id = c; END IF;
                    WHEN 7 THEN INSERT INTO contact VALUES (k, c, 'k') ON CONFLICT (id) DO UPDATE SET customer_id = c;
                    WHEN 8, 9 THEN INSERT INTO orders VALUES (k, c, 'open', repeat(md5(k::text), 80)) ON CONFLICT (id) DO UPDATE SET customer_id = c;
                    WHEN 10, 11 THEN INSERT INTO order_line VALUES (pick(90), k, 1, c) ON CONFLICT (id) DO UPDATE SET order_id = k;
                    WHEN 12 THEN DELETE FROM orders WHERE id = k; DELETE FROM contact WHERE id = c; DELETE FROM expense WHERE id = c;
                    WHEN 13 THEN INSERT INTO expense VALUES (k, pick(3), c) ON CONFLICT (id) DO UPDATE SET rep_id = excluded.rep_id;
                    WHEN 14 THEN UPDATE orders SET status = 'shipped' WHERE id BETWEEN k AND k + 9;
                    WHEN 15 THEN UPDATE product SET price = k; UPDATE region SET name = c;
                    ELSE UPDATE sales_rep SET name = k WHERE id = c % 3; INSERT INTO order_status VALUES (k);
                END CASE; EXCEPTION WHEN unique_violation OR foreign_key_violation OR deadlock_detected THEN NULL; END;
            END LOOP;
            COMMIT;
        END LOOP;
        PERFORM pg_sleep(0.1);
    END $$;";

fn rng() -> Rng {
    Rng::with_seed(std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap()))
}

#[test]
fn every_site_ends_equal_to_its_slice_through_kills() {
    let (mut field, mut rng) = (Field::new(WORK), rng());
    let (is_over, calls, office) =
        (AtomicBool::new(false), AtomicU64::new(0), field.office.server.existing(&field.office.name));
    std::thread::scope(|scope| {
        let _stop = Stop(&is_over);
        for mut rng in [rng.fork(), rng.fork()] {
            let (is_over, calls, mut session) = (&is_over, &calls, office.session());
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    session.sql(&format!("CALL work({})", rng.f64()));
                    calls.fetch_add(1, Relaxed);
                }
            });
        }
        field.millrace.serve_apart(&field.store, &field.definitions(""), &["--queue", &KAFKA.url()]);
        for round in 0..8 {
            let due = calls.load(Relaxed) + rng.u64(4..20);
            until("more has been written", || calls.load(Relaxed) >= due);
            match round {
                3 => field.millrace.wait(),
                // It comes in parts.
                4 => {
                    _ = office.sql(
                        "INSERT INTO customer VALUES (99, 'large');
                     BEGIN; INSERT INTO contact SELECT n, 99, repeat(md5(n::text), 9) FROM generate_series(100, 6000) n;
                     INSERT INTO link VALUES (1, 99); UPDATE link SET rep_id = 2 WHERE customer_id = 99; COMMIT",
                    )
                }
                _ => {}
            }
            field
                .millrace
                .restart(["router", "router", "capture", "router", "router", "apply", "router", "router"][round]);
        }
    });
    field.converges();
    assert_eq!(field.at(2).sql("SELECT count(*) FROM contact WHERE customer_id = 99"), "5901");
    assert_eq!(field.store.sql("SELECT count(*) FROM millrace.keepings WHERE state <> 'ended'"), "1");
}

/// Takes the files whose names begin so. A fifth are lost; others are repeated, late, cut short or misdirected.
fn carry(
    from: &Path,
    to: &[std::path::PathBuf; 2],
    prefix: &str,
    late: &mut Vec<(std::path::PathBuf, Vec<u8>)>,
    rng: &mut Rng,
) {
    for entry in from.read_dir().unwrap().map(|entry| entry.unwrap()) {
        let name = entry.file_name().into_string().unwrap();
        let Some(bytes) = name.starts_with(prefix).then(|| fs::read(entry.path()).ok()).flatten() else { continue };
        let _ = fs::remove_file(entry.path());
        match rng.u8(..20) {
            0..4 => {}
            4 => late.push((to[0].join(name), bytes[..rng.usize(..bytes.len())].to_vec())),
            5 => late.push((to[1].join(name), bytes)),
            6 | 7 => late.extend([name.clone(), format!("{name}.again")].map(|name| (to[0].join(name), bytes.clone()))),
            _ => late.push((to[0].join(name), bytes)),
        }
    }
    for (path, bytes) in late.extract_if(.., |_| rng.u8(..6) > 0) {
        fs::write(path, bytes).unwrap();
    }
}

#[test]
fn all_converge_and_nothing_is_applied_twice_whatever_the_carrier_does() {
    const COUNTED: &str = "
        CREATE TABLE booked (note text);
        CREATE FUNCTION book() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO booked VALUES (NEW.note); RETURN NULL; END';
        CREATE TRIGGER book AFTER INSERT ON expense FOR EACH ROW WHEN (NEW.note LIKE 'site%') EXECUTE FUNCTION book();
        INSERT INTO order_status SELECT repeat(md5(n::text), 9) FROM generate_series(1, 9000) n;";
    let (mut field, mut rng, mut late) = (Field::new(&format!("{WORK}{COUNTED}")), rng(), Vec::new());
    field.millrace.serve(&field.store, &field.definitions("on_conflict = 'force'"), &[]);
    field.millrace.wait();
    let boxes = [1, 2, 3].map(|rep| field.millrace.folder().join(format!("rep-{rep}")));
    for folder in &boxes {
        fs::create_dir(folder).unwrap();
    }
    let (mut round, mut written, booked) = (0, 0, "SELECT note FROM booked");
    until("all have converged", || {
        round += 1;
        let is_busy = written < 15;
        if is_busy {
            field.office.sql(&format!("CALL work({}); INSERT INTO booked VALUES ('round {round}')", rng.f64()));
        }
        if round % 4 == 3 && is_busy {
            field.millrace.restart("all");
        }
        let mut is_settled = !is_busy;
        for (rep, other) in [(1, 2), (2, 3), (3, 1)] {
            carry(
                &field.mailbox(rep),
                &[boxes[rep - 1].clone(), boxes[other - 1].clone()],
                "to-site",
                &mut late,
                &mut rng,
            );
            let outcome = field.sync_in(rep, &format!("rep-{rep}"), &["--json"]);
            let stream =
                serde_json::from_str::<serde_json::Value>(&outcome.stdout).unwrap_or_default()["streams"][0].clone();
            // A new site cannot tell another's file from its own under a wrong key.
            assert!(outcome.code == 0 || outcome.code == 1 && stream.is_null(), "{outcome:?}");
            let due = field.millrace.stream(&format!("field/rep-{rep}"))["sequence"].clone();
            is_settled &= stream["unsettled_changes"] == 0 && stream["sequence"] == due;
            if is_busy && stream["is_loading"] == false {
                written += 1;
                let some = rng.u8(..5);
                field.at(rep).sql(&format!(
                    "INSERT INTO expense (rep_id, amount, note) VALUES ({rep}, '1.00', 'site {written}'); UPDATE contact SET name = 'by {rep}' WHERE id % 5 = {some};
                     DELETE FROM order_line WHERE id % 15 = {some}; UPDATE customer SET email = 'mail {some}' WHERE id = (SELECT min(id) FROM customer)
                         AND NOT EXISTS (SELECT 1 FROM customer WHERE email = 'mail {some}')"
                ));
            }
            carry(&boxes[rep - 1], &[field.mailbox(rep), field.mailbox(other)], "to-office", &mut late, &mut rng);
        }
        field.millrace.wait();
        is_settled
    });
    for rep in 1..=3 {
        field.has_slice(rep);
        assert_eq!(sorted(&field.at(rep).sql(booked)), sorted(&field.office.sql(booked)));
    }
    assert_eq!(
        field.office.sql("SELECT count(*), count(DISTINCT note) FROM booked WHERE note LIKE 'site%'"),
        format!("{written}|{written}")
    );
    let counts = |key: &str| (1..=3).map(|rep| field.site(rep)["mailbox"][key].as_u64().unwrap()).sum::<u64>();
    assert!(counts("resend_count") > 0 && counts("receive_resend_count") > 0);
}
