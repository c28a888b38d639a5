//! What can be said against rules without knowing their tables.

use millrace_config::{Definitions, Invalid, Kind};
use millrace_model::rule::Rule;

use crate::expr::check_syntax;

fn flaw(rule: &Rule) -> Result<(), String> {
    if let Some(text) = &rule.filter {
        check_syntax(text).map_err(|why| format!("where: {why}"))?;
    }
    if let Some(text) = &rule.subscribe_by {
        crate::slice::check_syntax(text, rule.joins()).map_err(|why| format!("subscribe_by: {why}"))?;
    }
    for (name, text) in &rule.computed {
        check_syntax(text).map_err(|why| format!("computed {name}: {why}"))?;
    }
    Ok(())
}

pub fn validate(definitions: &Definitions) -> Result<(), Invalid> {
    for (name, rule) in &definitions.rule_sets {
        flaw(rule).map_err(|why| Invalid::new(Kind::RuleSet, name, None, why))?;
    }
    for (name, load) in &definitions.loads {
        if let Some(text) = &load.filter {
            check_syntax(text).map_err(|why| Invalid::new(Kind::Load, name, Some("where"), format!("where: {why}")))?;
        }
    }
    for (name, subscription) in &definitions.subscriptions {
        for (pattern, rule) in &subscription.rules {
            flaw(rule).map_err(|why| Invalid::of_rule(name, pattern, &why))?;
        }
    }
    Ok(())
}
