//! Four processes over Kafka, with default settings.

use std::time::Duration;

use millrace_rig::{Database, DelayingProxy, Deployment};

use super::{Contender, End};
use crate::{
    stage::{Stage, definitions, time_until},
    usage::{Named, services},
    workload::arrived,
};

pub struct Millrace {
    pub deployment: Deployment,
    pub target: Database,
    broker: u32,
}

impl Millrace {
    /// The store is in the target, but stays near if that is a `round_trip` away.
    pub fn enter(stage: &Stage, source: &Database, round_trip: Option<Duration>) -> Self {
        Self::defined(stage, |target| {
            let proxy = round_trip.map(|round_trip| DelayingProxy::start(target.server.0.port, round_trip));
            definitions(source, &[proxy.map_or(target.url(), |proxy| proxy.url(&target.url()))])
        })
    }

    pub fn defined(stage: &Stage, definitions: impl FnOnce(&Database) -> String) -> Self {
        let target = stage.targets.database();
        let deployment = stage.deploy(&target, &definitions(&target), &[]);
        Self { deployment, target, broker: stage.kafka.0.pid() }
    }
}

impl Contender for Millrace {
    fn hold(&mut self) {
        // So that the next start has none of this round to repeat.
        self.deployment.wait();
        self.deployment.stop("capture");
    }

    fn drain(&mut self, round: u32) -> f64 {
        time_until(&self.target, &arrived(round), || self.deployment.restart("capture"))
    }

    fn end(&self) -> End<'_> {
        End::Target(&self.target)
    }

    fn processes(&self) -> Vec<Named> {
        services(&self.deployment).into_iter().chain([("broker", self.broker)]).collect()
    }
}

impl Drop for Millrace {
    fn drop(&mut self) {
        self.deployment.run(&["remove", "bench", "--store", &self.target.url()]);
    }
}
