//! Compares all that is no table's rows. Both sides are read from the catalogs, by one query, so a stream's own records
//! play no part in what is found.

mod catalog;
mod contents;
mod differences;
mod facets;
mod sequences;

use std::collections::BTreeSet;

use async_trait::async_trait;
use millrace_model::{
    Code, Position, Result, TableName,
    compare::{Compared, Digest, SourceSchema},
    database::{Access, DatabaseFacts},
    schema::{Key, Kind, Object, SequenceValues},
};
use millrace_schedule::{Ledger, ObjectExaminer, Stage};
use serde::de::DeserializeOwned;

use self::{
    catalog::Catalog,
    differences::{Comparing, Mismatch, named_roles},
};
pub(super) use contents::Contents;

use super::Comparer;
use crate::{
    DbError, Explain, Target,
    database::{ACCESS, access_findings, facts_sql, locale_findings, partition_trigger_differences},
    source::{Standalone, destination_queries},
    sql::{as_json, from_json},
    target::schema::{Known, mend, scope},
};

const DOING: &str = "read the destination's schema";
/// Differences that are listed. The others are counted.
const MOST_LISTED: usize = 1000;

/// What one comparison of the schemas has found.
#[derive(Default)]
struct Round {
    found: Compared,
    /// The source's objects that differ, each with the destination's if that has one.
    differing: Vec<(Key, Option<Object>)>,
    lagging_sequences: SequenceValues,
}

pub(in crate::target) async fn read<T: DeserializeOwned>(target: &Target, query: &str) -> Result<Vec<T>> {
    target.text_rows(&as_json(query)).await.and_then(|rows| from_json(&rows.concat().concat())).doing(DOING)
}

/// The destination's objects that may be the counterparts of these.
async fn describe(target: &Target, source: &Catalog<'_>) -> Result<Vec<Object>> {
    let names: BTreeSet<TableName> = source.by_key().values().map(|object| source.name(object)).collect();
    let mut schemas: BTreeSet<&str> = names.iter().map(|name| name.schema.as_str()).collect();
    schemas.extend(
        source.by_key().values().filter(|object| object.kind == Kind::Schema).map(|schema| schema.name.as_str()),
    );
    let others: Vec<&str> =
        source.by_key().values().filter(|it| it.kind == Kind::Other).map(|it| it.name.as_str()).collect();
    let is_wanted = |own: &&Standalone| match (&own.schema, &own.name) {
        (Some(schema), Some(name)) => {
            names.contains(&TableName::new(schema, name)) || others.iter().any(|it| it.contains(name))
        }
        (Some(schema), None) => schemas.contains(schema.as_str()) || own.key.is_extension(),
        (None, _) => true,
    };
    let (standalone, describe_sql) = destination_queries();
    let roots: Vec<Key> =
        read::<Standalone>(target, &standalone).await?.iter().filter(is_wanted).map(|own| own.key).collect();
    // Describing locks each table.
    let sql = format!("SAVEPOINT describing; SELECT ({})::text; ROLLBACK TO describing", describe_sql(&roots));
    target.text_rows(&sql).await.and_then(|rows| from_json(&rows.concat().concat())).doing(DOING)
}

/// How the destination prints what these statements make. `None` if it refuses them.
async fn print_twin(target: &Target, statements: &[String]) -> Result<Option<String>> {
    target.client.batch_execute("SAVEPOINT twin").await.doing(DOING)?;
    let printing = async {
        for statement in statements {
            target.client.execute_typed(statement, &[]).await?;
        }
        target.text_rows(include_str!("twins.sql")).await
    };
    let printed: Result<_, DbError> = printing.await;
    target.client.batch_execute("ROLLBACK TO twin; RELEASE twin").await.doing(DOING)?;
    match printed {
        Err(error) if error.is_passing() => Err(error).doing(DOING),
        printed => Ok(printed.ok().map(|rows| rows.concat().concat())),
    }
}

async fn means_the_same(target: &Target, mismatch: &Mismatch) -> Result<bool> {
    let Some([theirs, ours]) = &mismatch.twins else { return Ok(false) };
    let printed = print_twin(target, theirs).await?;
    Ok(printed.is_some() && printed == print_twin(target, ours).await?)
}

impl Comparer {
    /// The source's objects that are to be compared, and notes on those that the stream cannot carry.
    fn expected(&self, source: &Catalog<'_>, ledger: &Ledger, asked: &[u32], found: &mut Compared) -> BTreeSet<Key> {
        let selection = &self.target.stream.selection;
        let carries = |object: &Object| {
            object.table().is_some_and(|table| match ledger.table(table.table.id) {
                Some(entry) => {
                    entry.stage == Stage::Live && entry.table.mode().has_table() && asked.contains(&table.table.id)
                }
                None => table.unlogged && selection.selects(&table.table),
            })
        };
        let scope = scope(source.by_key(), &Known::default(), selection, &carries);
        let is_asked_for = |key: &Key| {
            let table = source.get(*key).and_then(|object| source.table_of(object));
            self.asked.tables.is_empty() || table.is_some_and(|table| self.asked.takes(&table.table))
        };
        for object in scope.left_out.iter().filter(|key| is_asked_for(key)).filter_map(|key| source.get(*key)) {
            let message = format!(
                "the {} is not copied: it needs a table that this stream does not carry.",
                source.label(object)
            );
            found.findings.push(Code::LeftOutByRule.finding(message));
        }
        scope.ordered.into_iter().filter(is_asked_for).collect()
    }

    async fn compare_once(&mut self, schema: &SourceSchema, ledger: &Ledger, asked: &[u32]) -> Result<Round> {
        let (target, source, mut round) = (&self.target, Catalog::new(&schema.description.objects), Round::default());
        let expected = self.expected(&source, ledger, asked, &mut round.found);
        let (objects, powers) = (describe(target, &source).await?, target.powers().await?);
        let (destination, access) =
            (Catalog::new(&objects), read::<Access>(target, ACCESS).await?.pop().unwrap_or_default());
        let mut comparing = Comparing {
            source: &source,
            destination: &destination,
            schema,
            access: &access,
            stream: &target.stream,
            powers: &powers,
            mismatches: Vec::new(),
            findings: Vec::new(),
        };
        comparing.compare(&expected);
        for mismatch in &comparing.mismatches {
            if means_the_same(target, mismatch).await? {
                continue;
            } else if let Some(code) = mismatch.excuse {
                round.found.findings.push(code.finding(format!("{}.", mismatch.difference)));
                continue;
            }
            round
                .differing
                .extend(mismatch.key.map(|key| (key, destination.find(&mismatch.difference.object).cloned())));
            round.found.schema.push(mismatch.difference.clone());
        }
        round.found.findings.append(&mut comparing.findings);

        let carried = || expected.iter().filter_map(|key| source.get(*key));
        let of_both = |kind: Kind| {
            carried()
                .filter(move |object| object.kind == kind)
                .filter_map(|object| Some((object, destination.find(&source.label(object))?)))
        };
        // Members of a peer group, and sources that share tables, each have their own values.
        if target.stream.link.is_none() && target.stream.origin.is_none() {
            let both: Vec<_> = of_both(Kind::Sequence).map(|(object, _)| (object.key, source.name(object))).collect();
            round.lagging_sequences = sequences::compare(target, schema, &both, &mut round.found).await?;
        }
        for (view, own) in of_both(Kind::MaterializedView) {
            // A refresh runs the view's code as its owner at the destination.
            let is_safe = view.owner == own.owner || view.owner.as_ref().is_some_and(|owner| powers.trusts(owner));
            self.contents.views.insert(source.name(view));
            self.contents.refreshable.extend(is_safe.then(|| source.name(view)));
        }
        if self.asked.tables.is_empty() {
            let facts: DatabaseFacts = read(target, &facts_sql([])).await?.pop().unwrap_or_default();
            let mut named = named_roles(carried(), &schema.access.own_role);
            named.retain(|role| !(target.stream.reverses && *role == schema.access.own_role));
            round.found.findings.extend(access_findings(&schema.access, &named, &access, &facts));
            round.found.schema.extend(partition_trigger_differences(&schema.database, &facts));
            round.found.findings.extend(locale_findings(&schema.database.locale, &facts.locale));
            round.found.findings.extend(schema.omitted.iter().map(|name| {
                Code::LeftOutByRule.finding(format!(
                    "{name} is not copied: it needs a table or a column that a rule changes or holds back."
                ))
            }));
        }
        Ok(round)
    }
}

#[async_trait]
impl ObjectExaminer for Comparer {
    async fn compare_schema(
        &mut self,
        schema: &SourceSchema,
        ledger: &Ledger,
        asked: &[u32],
        position: Position,
    ) -> Result<()> {
        if self.asked.mends {
            self.target.begin().await?;
        }
        let mut round = self.compare_once(schema, ledger, asked).await?;
        // What a member alters reaches the others, and what several sources share is not one's to alter.
        let may_mend = self.target.stream.link.is_none() && self.target.stream.origin.is_none();
        if self.asked.mends && may_mend && schema.description.exact && !round.found.schema.is_empty() {
            let refusals = mend(
                &mut self.target,
                &schema.description,
                ledger,
                position,
                &round.differing,
                &round.lagging_sequences,
            )
            .await?;
            let before = std::mem::replace(&mut round, self.compare_once(schema, ledger, asked).await?).found.schema;
            round.found.mended =
                before.into_iter().filter(|was| round.found.schema.iter().all(|is| is != was)).collect();
            round.found.findings.extend(refusals);
        }
        if self.asked.mends {
            self.target.commit_beside_ledger().await?;
            self.hold_snapshot(&[]).await?;
        }
        if let more @ 1.. = round.found.schema.len().saturating_sub(MOST_LISTED) {
            round.found.schema.truncate(MOST_LISTED);
            round
                .found
                .schema
                .push(millrace_model::compare::SchemaDifference::new("other objects", format!("{more} more differ")));
        }
        round.found.findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
        round.found.findings.truncate(MOST_LISTED);
        *self.findings.compared() = round.found;
        Ok(())
    }

    async fn compare_digests(&mut self, digests: &[Digest]) -> Result<()> {
        let found = self.findings.compared();
        self.contents.compare(&self.target, digests, found).await?;
        if digests.is_empty() {
            self.contents.conclude(found);
            if self.asked.mends {
                self.target.abort_transaction().await?;
                self.contents.refresh(&mut self.target, found).await?;
            }
        }
        Ok(())
    }
}
