//! Which of a source's changes a stream has, judged from what is in its queue. No I/O.

use std::collections::{HashMap, HashSet};

use millrace_model::{Change, Value};

/// How many candidates are examined for each change.
const MOST_CANDIDATES: usize = 400;

fn values<'a>(change: &Change<'a>) -> impl Iterator<Item = Value<'a>> + use<'a> {
    change.new.unwrap_or(change.identity()).values()
}

/// For each of `source`, whether it is among `sent`. A change keeps its table and its place in the log, which only
/// the rows of one bulk insert share.
pub(crate) fn are_sent(source: &[Change<'_>], sent: &[Change<'_>]) -> Vec<bool> {
    let mut groups: HashMap<_, (Vec<usize>, Vec<&Change<'_>>)> = HashMap::new();
    for (index, change) in source.iter().enumerate() {
        groups.entry((change.schema.table, change.lsn.0)).or_default().0.push(index);
    }
    for change in sent {
        if let Some((_, sent_in_group)) = groups.get_mut(&(change.schema.table, change.lsn.0)) {
            sent_in_group.push(change);
        }
    }
    let mut found = vec![false; source.len()];
    for (candidates, sent) in groups.values() {
        let mut rest = &candidates[..];
        for (done, change) in sent.iter().enumerate().take(candidates.len()) {
            // Order is kept, so enough must be left for those that follow.
            let choice = (rest.len() + 1).saturating_sub(sent.len() - done).clamp(1, MOST_CANDIDATES);
            // Rules rename and mask, so a value counts in whichever column it is.
            let sent_values: HashSet<Value<'_>> = values(change).collect();
            let similarity =
                |at: &usize| values(&source[rest[*at]]).filter(|value| sent_values.contains(value)).count();
            let best = (0..choice).rev().max_by_key(similarity).unwrap_or(0);
            found[rest[best]] = true;
            rest = &rest[best + 1..];
        }
    }
    found
}
