//! One source and two installations: one with two instances of each service over three brokers, and one on the embedded queue.

use millrace_rig::{Database, Deployment, Kafka, Postgres, Process, UnreliableProxy};

use super::bank;
use crate::{deployment, private_server};

pub(crate) const DATA_SERVICES: [&str; 3] = ["capture", "router", "apply"];
pub(crate) const STREAM: &str = "bank/copy";
pub(crate) const TOPIC: &str = "ticks";

/// A server, and Millrace's way to it.
pub(crate) struct Site {
    pub server: Postgres,
    pub way: UnreliableProxy,
}

impl Site {
    fn start() -> Self {
        let server = private_server();
        Self { way: UnreliableProxy::start(server.0.port), server }
    }

    fn url(&self, database: &Database) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{}?tcp_user_timeout=6000", self.way.port, database.name)
    }
}

/// Fields are dropped in order, so the processes go before their servers.
pub(crate) struct World {
    pub shared: Deployment,
    pub embedded: Deployment,
    pub transfers: Option<Process>,
    pub bank: Database,
    /// The shared installation's, and the embedded one's.
    pub copies: [Database; 2],
    _stores: [Database; 2],
    /// Source, target and store.
    pub sites: [Site; 3],
    pub brokers: Vec<Kafka>,
}

impl World {
    pub(crate) fn start() -> Self {
        let (brokers, sites) = (Kafka::cluster(3), [(); 3].map(|()| Site::start()));
        let [source, target, store] = &sites;
        let (bank, [copies, stores]) =
            (source.server.database(), [target, store].map(|site| [(); 2].map(|()| site.server.database())));
        bank.sql(bank::TABLES);
        let queue = format!(
            "kafka://{}",
            brokers.iter().map(|broker| format!("127.0.0.1:{}", broker.0.port)).collect::<Vec<_>>().join(",")
        );
        let definitions = |copy: &Database| {
            format!(
                "sources.bank = {{ url = '{}', resend_window = '5s', load_rate = '2 MB' }}
                 destinations.copy = {{ url = '{}', resend_window = '5s' }}
                 subscriptions.bank = {{ source = 'bank', destinations = ['copy'] }}\n",
                source.url(&bank),
                target.url(copy)
            )
        };
        let ticks = format!(
            "destinations.events = {{ url = '{queue}', topic = '{TOPIC}' }}
             subscriptions.ticks = {{ source = 'bank', destinations = ['events'], tables = ['clock'] }}"
        );
        let (mut shared, mut embedded) = (deployment(), deployment());
        shared.set("MILLRACE_QUEUE", &queue);
        for (millrace, store_database, text, what) in [
            (&mut shared, &stores[0], definitions(&copies[0]) + &ticks, &["control"][..]),
            (&mut embedded, &stores[1], definitions(&copies[1]), &[]),
        ] {
            millrace.set("MILLRACE_STORE", &store.url(store_database));
            millrace.write("start.toml", text);
            millrace.start(
                "control",
                &[&["serve", "-f", "start.toml", "--listen", &millrace.address.clone()], what].concat(),
            );
            millrace.until_answering();
        }
        for (service, number) in DATA_SERVICES.into_iter().flat_map(|service| [(service, 0), (service, 1)]) {
            shared.start(&format!("{service}{number}"), &["serve", service]);
        }
        let transfers = Some(bank::start_transfers(&bank));
        Self { shared, embedded, transfers, bank, copies, _stores: stores, sites, brokers }
    }

    pub(crate) fn installations(&self) -> [&Deployment; 2] {
        [&self.shared, &self.embedded]
    }
}
