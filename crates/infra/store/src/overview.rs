//! The plan together with what each worker last said.

use std::collections::HashMap;

use millrace_model::{
    Cursor, Fault, Id, Position, Result,
    report::{RouterReport, SourceReport, StreamReport},
};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{InTime, Plan, Service, Store, StreamPlan, decode};

#[derive(Clone, Debug, Default, Deserialize)]
pub struct WorkerState<R> {
    /// A live instance holds the lease.
    pub alive: bool,
    /// The revision of the work that it has taken up.
    pub revision: u64,
    /// Set only while a live instance holds the lease.
    pub fault: Option<Fault>,
    pub report: R,
}

#[derive(Debug, Default)]
pub struct Overview {
    pub plan: Plan,
    pub capture: HashMap<Id, WorkerState<SourceReport>>,
    pub router: HashMap<Id, WorkerState<RouterReport>>,
    pub apply: HashMap<Id, WorkerState<StreamReport>>,
    /// Microseconds since 1970.
    pub now: i64,
}

impl Store {
    pub async fn overview(&self) -> Result<Overview> {
        Ok(Overview {
            plan: self.plan().await?,
            capture: self.workers(Service::Capture).await?,
            router: self.workers(Service::Router).await?,
            apply: self.workers(Service::Apply).await?,
            now: millrace_model::time::now(),
        })
    }

    /// The last transaction that the router has reported for a stream.
    pub async fn routed_sequence(&self, stream: &StreamPlan) -> Result<u64> {
        let report: Option<RouterReport> = self.saved(Service::Router, &stream.capture, "report").await?;
        Ok(report.and_then(|report| Some(report.get(&stream.id)?.sequence)).unwrap_or(0))
    }

    /// How far capture has queued its source's log, in the incarnation that it is on or is about to begin.
    pub async fn captured_position(&self, capture: &Id) -> Result<Position> {
        #[derive(Deserialize)]
        struct Checkpoint {
            #[serde(default)]
            durable: Position,
        }
        let saved: Option<Checkpoint> = self.saved(Service::Capture, capture, "checkpoint").await?;
        // The checkpoint of a topic has none.
        let position = saved.map(|saved| saved.durable).unwrap_or_default().max(self.routed_position(capture).await?);
        Ok(Position { incarnation: position.incarnation.max(1), ..position })
    }

    /// How far the router has read a capture's log queue.
    pub async fn routed_position(&self, capture: &Id) -> Result<Position> {
        #[derive(Deserialize)]
        struct Checkpoint {
            cursor: Cursor,
        }
        let saved: Option<Checkpoint> = self.saved(Service::Router, capture, "checkpoint").await?;
        Ok(saved.map(|saved| saved.cursor.at).unwrap_or_default())
    }

    /// The sequence and the position that apply has reported for each stream of a capture, and the position that all its tables have.
    pub async fn delivered(&self, capture: &Id) -> Result<HashMap<Id, (u64, Position, Position)>> {
        let json: String = sqlx::query_scalar(
            "SELECT coalesce(json_object_agg(id, json_build_array(report -> 'sequence', report -> 'position',
                 coalesce(report #> '{held,position}', report -> 'position'))), '{}')::text
             FROM streams JOIN leases ON service = 'apply' AND work = id WHERE capture = $1 AND report IS NOT NULL",
        )
        .bind(capture.as_str())
        .fetch_one(&self.pool())
        .in_time(self, "read the store")
        .await?;
        decode(&json)
    }

    async fn workers<R: DeserializeOwned>(&self, service: Service) -> Result<HashMap<Id, WorkerState<R>>> {
        let json: String = sqlx::query_scalar(
            "SELECT coalesce(json_object_agg(work, json_build_object('alive', name IS NOT NULL, 'revision', revision,
                 'fault', CASE WHEN name IS NOT NULL THEN fault END, 'report', coalesce(report, '{}'))), '{}')::text
             FROM leases LEFT JOIN live_instances ON name = instance WHERE service = $1",
        )
        .bind(service.name())
        .fetch_one(&self.pool())
        .in_time(self, "read the store")
        .await?;
        decode(&json)
    }
}
