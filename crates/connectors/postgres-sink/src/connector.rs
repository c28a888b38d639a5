//! Opens PostgreSQL destinations.

use std::sync::Arc;

use async_trait::async_trait;
use millrace_checkpoint::DestinationKind;
use millrace_config::Destination;
use millrace_connector::{
    INSPECTION_EPOCH, Preflight, Sink, SinkConnector, SinkContext, SinkInspector, SwitchoverTask,
};
use millrace_model::{Finding, Id, Result, RowSchema, Secrets, TableRef, Url};
use millrace_postgres_client::{Endpoint, Server};

use crate::{
    check::check_tables,
    connection::{ConnectOptions, Connection},
    modes::call_sql,
    preflight,
    sink::PostgresSink,
    switchover::{LOCK_VIEWS, REFRESH_VIEWS, allow_writes_sql},
};

pub struct PostgresSinks {
    pub secrets: Arc<dyn Secrets>,
}

impl PostgresSinks {
    /// Finds the server, which may be one of several hosts.
    pub async fn reach(&self, url: &Url, stream: SinkContext, epoch: u64) -> Result<ConnectOptions> {
        let server = Server::reach(&Endpoint::new(url, &self.secrets)?).await?;
        Ok(ConnectOptions { server, stream, epoch, local_writes: None })
    }
}

#[async_trait]
impl SinkConnector for PostgresSinks {
    fn kind(&self) -> DestinationKind {
        DestinationKind::Tables
    }

    fn memory(&self, usual: usize) -> usize {
        usual
    }

    async fn open(&self, settings: &Destination, context: SinkContext, epoch: u64) -> Result<Box<dyn Sink>> {
        Ok(Box::new(PostgresSink::connect(self.reach(&settings.url, context, epoch).await?).await?))
    }

    async fn inspect(&self, settings: &Destination, context: SinkContext) -> Result<Option<Box<dyn SinkInspector>>> {
        Ok(Some(Box::new(Inspector::open(self.reach(&settings.url, context, INSPECTION_EPOCH).await?).await?)))
    }

    fn switchover_sql(&self, task: SwitchoverTask, stream: &Id) -> Option<String> {
        Some(match task {
            SwitchoverTask::LockViews => LOCK_VIEWS.to_owned(),
            SwitchoverTask::RefreshViews => REFRESH_VIEWS.to_owned(),
            SwitchoverTask::AllowWrites => allow_writes_sql(stream),
        })
    }
}

pub struct Inspector(Connection);

impl Inspector {
    pub async fn open(options: ConnectOptions) -> Result<Self> {
        Connection::open(options).await.map(Self)
    }
}

#[async_trait]
impl SinkInspector for Inspector {
    async fn preflight(&mut self, planned: &Preflight) -> Result<Vec<Finding>> {
        preflight::findings(&self.0, planned).await
    }

    async fn check(&mut self, tables: &[TableRef]) -> Result<Vec<Finding>> {
        check_tables(&self.0, tables).await
    }

    async fn check_procedure(&mut self, schema: &RowSchema) -> Result<()> {
        call_sql(&self.0, schema).await.map(drop)
    }
}
