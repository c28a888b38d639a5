//! Which connector serves which URL.

use std::{collections::BTreeMap, sync::Arc};

use millrace_model::{Fault, FaultCode, Result, Url};

use crate::{sink::SinkConnector, source::SourceConnector};

/// By URL scheme.
#[derive(Clone, Default)]
pub struct Connectors {
    sources: BTreeMap<&'static str, Arc<dyn SourceConnector>>,
    sinks: BTreeMap<&'static str, Arc<dyn SinkConnector>>,
}

fn unknown(what: &str, url: &Url) -> Fault {
    let cause = format!("this version does not know such a {what} as {url}");
    Fault::new(FaultCode::InvalidUrl, cause, "Run the version of Millrace that defined it.")
}

impl Connectors {
    pub fn with_source(mut self, schemes: &[&'static str], connector: impl SourceConnector + 'static) -> Self {
        let connector: Arc<dyn SourceConnector> = Arc::new(connector);
        self.sources.extend(schemes.iter().map(|scheme| (*scheme, connector.clone())));
        self
    }

    pub fn with_sink(mut self, schemes: &[&'static str], connector: impl SinkConnector + 'static) -> Self {
        let connector: Arc<dyn SinkConnector> = Arc::new(connector);
        self.sinks.extend(schemes.iter().map(|scheme| (*scheme, connector.clone())));
        self
    }

    pub fn source(&self, url: &Url) -> Result<&dyn SourceConnector> {
        self.sources.get(url.scheme().as_str()).map(Arc::as_ref).ok_or_else(|| unknown("source", url))
    }

    pub fn sink(&self, url: &Url) -> Result<&dyn SinkConnector> {
        self.sinks.get(url.scheme().as_str()).map(Arc::as_ref).ok_or_else(|| unknown("destination", url))
    }
}
