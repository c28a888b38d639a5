//! The streams that definitions call for.

use millrace_config::{Definitions, Destination};
use millrace_peer_group::group_streams;
use millrace_store::{DueStream, Plan};

pub(crate) fn due_streams(definitions: &Definitions, plan: &Plan) -> Vec<DueStream> {
    let mut all = Vec::new();
    for (name, subscription) in &definitions.subscriptions {
        let is_current = |(destination, _): &(String, Destination)| {
            !plan.switchovers.iter().any(|switchover| switchover.has_retired() && switchover.is_of(name, destination))
        };
        all.extend(definitions.destinations_of(subscription).into_iter().filter(is_current).map(
            |(destination, settings)| DueStream {
                subscription: name.clone(),
                source: subscription.source.clone(),
                destination,
                selection: subscription.selection(),
                row_rules: definitions.row_rules(subscription),
                settings,
                peer: None,
            },
        ));
    }
    all.extend(definitions.peer_groups.iter().flat_map(|(name, group)| group_streams(name, group, definitions, plan)));
    all
}
