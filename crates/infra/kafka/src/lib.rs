//! What queues, sources and destinations on Kafka have in common.

mod clients;
mod reading;
mod topics;

use std::time::Duration;

pub use clients::{CONSUMER_BYTES, Clients, Closing, Context, Producer, Resolve};
pub use reading::{Read, Reading};
pub use topics::{TopicPlan, admin_options, partition};

pub const TIMEOUT: Duration = Duration::from_secs(10);
