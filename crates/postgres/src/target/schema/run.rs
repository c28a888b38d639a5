//! Runs the steps of a plan in the open transaction.

use millrace_model::{Code, Fault, Finding, Result, printable};

use super::plan::{Statement, Step, Treatment};
use crate::{
    Explain,
    error::DbError,
    target::{Target, locks::LAST_RESORT},
};

/// The remedy for a statement that the destination refuses.
pub(super) const BY_HAND: &str = "Remove that cause at the destination, or make the change there by hand.";

pub(in crate::target) fn shown(statement: &str) -> String {
    const LONGEST: usize = 300;
    statement.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(LONGEST).collect()
}

pub(in crate::target) fn statement_fault(error: &DbError, statement: &str, remedy: &str) -> Fault {
    const SYNTAX_ERROR: &str = "42601";
    let hint = if error.is(SYNTAX_ERROR) { ", so it is probably too old for what the source uses" } else { "" };
    let cause = format!("the destination refused `{}`: {}{hint}", shown(statement), error.message);
    // Another stream may have made the same object a moment ago.
    let is_race = error.is(crate::error::UNIQUE_VIOLATION) && error.message.contains("\"pg_");
    if error.is_passing() || is_race { Fault::passing(cause) } else { Fault::blocked(cause, remedy) }
}

#[derive(Default)]
pub(super) struct Run {
    pub notes: Vec<Finding>,
    /// What `ddl = "stop"` holds back.
    pub held: Vec<String>,
    /// Statements since this was last reset.
    pub count: usize,
}

impl Target {
    pub(in crate::target) async fn holds(&self, condition: Option<&String>) -> Result<bool> {
        let Some(condition) = condition else { return Ok(true) };
        Ok(self.text_rows(&format!("SELECT {condition}")).await.doing("look at the destination's schema")?.concat()
            == ["t"])
    }

    /// Undoes `work` if the destination refuses it, and returns why.
    pub(super) async fn attempt_statements(&self, work: impl Future<Output = Result<()>>) -> Result<Option<Fault>> {
        const DOING: &str = "change the destination's schema";
        self.client.batch_execute("SAVEPOINT optional").await.doing(DOING)?;
        match work.await {
            Ok(()) => self.client.batch_execute("RELEASE optional").await.map(|()| None).doing(DOING),
            Err(fault) if fault.is_passing() => Err(fault),
            Err(fault) => self
                .client
                .batch_execute("ROLLBACK TO optional; RELEASE optional")
                .await
                .map(|()| Some(fault))
                .doing(DOING),
        }
    }

    async fn run_statements(&self, step: &Step, run: &mut Run) -> Result<()> {
        for Statement { sql, only_if, optional } in &step.statements {
            if !self.holds(only_if.as_ref()).await? {
                continue;
            }
            let execute = async {
                let refused = |error: tokio_postgres::Error| statement_fault(&error.into(), sql, BY_HAND);
                let limited = format!("{LAST_RESORT}; {sql}\n; SET LOCAL lock_timeout = 0");
                // A builder waits for the stream's own writes, and a member's transaction has a limit of its own.
                let is_limited = !self.is_builder && self.stream.link.is_none();
                self.client.batch_execute(if is_limited { &limited } else { sql }).await.map_err(refused)
            };
            tracing::debug!("{}: {:?}: {}", self.stream.name, step.treatment, printable(&shown(sql)));
            run.count += 1;
            match step.treatment {
                Treatment::Stop => run.held.push(shown(sql)),
                Treatment::Ignore => {
                    run.notes.push(Code::NotCopied.finding(format!(
                        "this change of the source's was not made, as its ddl rule says: {}",
                        shown(sql)
                    )));
                    break;
                }
                _ if !run.held.is_empty() => {}
                _ if *optional => run.notes.extend(
                    self.attempt_statements(execute)
                        .await?
                        .map(|fault| Code::NotCopied.finding(format!("{}.", fault.cause))),
                ),
                _ => execute.await?,
            }
        }
        Ok(())
    }

    async fn is_due(&self, step: &Step) -> Result<bool> {
        Ok(!step.statements.is_empty()
            && step.treatment != Treatment::Assume
            && self.holds(step.only_if.as_ref()).await?)
    }

    /// False if it is optional and has been refused.
    pub(super) async fn run_step(&self, step: &Step, run: &mut Run) -> Result<bool> {
        if !self.is_due(step).await? {
            return Ok(true);
        }
        if !step.optional {
            return self.run_statements(step, run).await.map(|()| true);
        }
        let refusal = self.attempt_statements(self.run_statements(step, run)).await?;
        run.notes.extend(
            refusal
                .iter()
                .map(|fault| Code::NotCopied.finding(format!("{}. No replicated table needs it.", fault.cause))),
        );
        Ok(refusal.is_none())
    }

    /// Goes round until no more of them succeed, so their order need not be exact. Returns why optional ones were refused.
    pub(super) async fn run_drops(&self, mut steps: Vec<Step>, run: &mut Run) -> Result<Vec<Fault>> {
        loop {
            let (mut refused, before) = (Vec::new(), steps.len());
            for step in steps {
                if self.is_due(&step).await?
                    && let Some(fault) = self.attempt_statements(self.run_statements(&step, run)).await?
                {
                    refused.push((step, fault));
                }
            }
            if refused.is_empty() || refused.len() == before {
                return refused
                    .into_iter()
                    .map(|(step, fault)| if step.optional { Ok(fault) } else { Err(fault) })
                    .collect();
            }
            steps = refused.into_iter().map(|(step, _)| step).collect();
        }
    }
}
