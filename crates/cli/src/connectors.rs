//! The one place that maps URL schemes to connectors.

use std::{path::Path, sync::Arc};

use millrace_connector::Connectors;
use millrace_kafka_source::TopicSources;
use millrace_model::Secrets;
use millrace_mysql_sink::MySqlSinks;
use millrace_peers::{
    sink::MemberSinks,
    source::{Discharge, MemberSource},
};
use millrace_postgres_sink::PostgresSinks;
use millrace_postgres_source::{Extension, PostgresSources};
use millrace_sites::{KeepUploadCounts, MailboxSinks};
use millrace_sqlite_sink::SqliteSinks;
use millrace_store::Node;
use millrace_stream_sink::{FileSinks, TopicSinks};

const POSTGRES: &[&str] = &["postgres", "postgresql"];

/// The connectors that need no store. They are enough to inspect a source or a destination.
pub(crate) fn without_store(secrets: &Arc<dyn Secrets>, files: &Path) -> Connectors {
    Connectors::default()
        .with_source(POSTGRES, PostgresSources { secrets: secrets.clone(), extensions: Vec::new() })
        .with_source(&["kafka"], TopicSources { secrets: secrets.clone() })
        .with_sink(POSTGRES, PostgresSinks { secrets: secrets.clone() })
        .with_sink(&["mysql", "mariadb"], MySqlSinks { secrets: secrets.clone() })
        .with_sink(&["sqlite"], SqliteSinks { files: files.into() })
        .with_sink(&["kafka"], TopicSinks { secrets: secrets.clone() })
        .with_sink(&["file"], FileSinks { files: files.into() })
}

/// All connectors, including those for peer groups and sites.
pub(crate) fn of_node(node: &Node) -> Connectors {
    let secrets = &node.secrets;
    let extensions: Vec<Arc<dyn Extension>> =
        vec![Arc::new(MemberSource(node.clone())), Arc::new(KeepUploadCounts(node.store.clone())), Arc::new(Discharge)];
    without_store(secrets, &node.files)
        .with_source(POSTGRES, PostgresSources { secrets: secrets.clone(), extensions })
        .with_sink(POSTGRES, MemberSinks { node: node.clone(), postgres: PostgresSinks { secrets: secrets.clone() } })
        .with_sink(&["mailbox"], MailboxSinks { node: node.clone() })
}
