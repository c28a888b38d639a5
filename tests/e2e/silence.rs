//! A silent connection is given up, and a long statement is not.

use millrace_rig::{UnreliableProxy, until};

use crate::{ITEMS, MARIADB, Pair};

#[test]
fn a_swallowed_connection_is_replaced_and_one_that_waits_for_a_lock_is_kept() {
    let (mut pair, other) = (Pair::new(ITEMS), MARIADB.database());
    let port = other.url().rsplit_once(':').unwrap().1.split('/').next().unwrap().to_owned();
    let way = UnreliableProxy::start(port.parse().unwrap());
    let target = format!("{}?tcp_user_timeout=6000", pair.target.url());
    pair.millrace.mirror(&pair.source.url(), &target, &[]);
    pair.add_destinations(&[("other", &other.url().replace(&format!(":{port}/"), &format!(":{}/", way.port)), "stop")]);
    pair.millrace.wait();

    let mut holder = pair.target.session();
    holder.sql("BEGIN; LOCK item");
    way.black_hole();
    way.restore();
    pair.source.sql("DELETE FROM item WHERE id = 1");
    until("MariaDB's connection is given up", || pair.millrace.log().contains("[connection_lost]"));
    drop(holder);
    pair.converges();
    other.assert_equals(&pair.source);
    assert!(!pair.millrace.log().contains("mirror/target is retrying"));
}
