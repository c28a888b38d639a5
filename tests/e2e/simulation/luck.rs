//! All chance, from one seed.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use millrace_model::{FaultCode, Result};

struct State {
    rng: fastrand::Rng,
    is_calm: bool,
    /// Some runs have few faults, so that long work gets done among them.
    rarity: u64,
}

#[derive(Clone)]
pub(crate) struct Luck(Arc<Mutex<State>>);

impl Luck {
    pub(crate) fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self(Arc::new(Mutex::new(State { rarity: 1 << rng.u8(..4), rng, is_calm: false })))
    }

    pub(crate) fn below(&self, limit: u64) -> u64 {
        self.0.lock().unwrap().rng.u64(..limit)
    }

    /// Never, once the faults have ended.
    pub(crate) fn strikes(&self, one_in: u64) -> bool {
        let is_calm = self.0.lock().unwrap().is_calm;
        !is_calm && self.below(one_in) == 0
    }

    pub(crate) fn calm_down(&self) {
        self.0.lock().unwrap().is_calm = true;
    }

    fn rarity(&self) -> u64 {
        self.0.lock().unwrap().rarity
    }

    /// One way of a call to a server. It takes time, and may fail.
    pub(crate) async fn travel(&self) -> Result<()> {
        let longest = if self.strikes(30) { 400 } else { 4 };
        tokio::time::sleep(Duration::from_millis(self.below(longest))).await;
        if self.strikes(50 * self.rarity()) {
            Err(FaultCode::ConnectionLost.fault("the connection is lost"))
        } else {
            Ok(())
        }
    }

    pub(crate) async fn until_crash(&self) {
        tokio::time::sleep(Duration::from_millis(self.below(1500 * self.rarity()))).await;
        if !self.strikes(1) {
            std::future::pending().await
        }
    }
}
