//! A table's defaults are set by one statement. At a destination that is also a source, each statement has the
//! event triggers describe the whole table.

use millrace_connector::Treatment;
use millrace_model::schema::{Kind, Object};

use super::DdlStep;

pub(crate) fn go_together(one: &Object, next: &Object) -> bool {
    one.kind == Kind::Default && next.kind == Kind::Default && one.whole == next.whole
}

/// The two halves of `ALTER TABLE ONLY t ALTER c ...`, if that is all of the step and has to succeed.
fn halves(step: &DdlStep) -> Option<(&str, &str)> {
    let [statement] = &step.statements[..] else { return None };
    let is_certain = step.treatment == Treatment::Make
        && !(step.optional || statement.optional)
        && step.only_if.is_none()
        && statement.only_if.is_none();
    let sql = Some(&statement.sql).filter(|sql| is_certain && sql.starts_with("ALTER TABLE ONLY "))?;
    let is_outside_name = |at: &usize| sql[..*at].matches('"').count() % 2 == 0;
    sql.match_indices(" ALTER ").map(|(at, _)| at).find(is_outside_name).map(|at| sql.split_at(at))
}

pub(crate) fn join(mut steps: Vec<DdlStep>) -> Vec<DdlStep> {
    steps.dedup_by(|next, earlier| match halves(earlier).zip(halves(next)) {
        Some(((table, _), (same, clause))) if table == same => {
            earlier.statements[0].sql += &format!(",{clause}");
            true
        }
        _ => false,
    });
    steps
}

#[cfg(test)]
mod tests {
    use millrace_model::schema::Key;

    use super::{super::Statement, *};

    #[test]
    fn only_statements_that_must_succeed_are_joined() {
        let table = r#"ALTER TABLE ONLY s."a ALTER ""b""""#;
        let step = |column, optional| DdlStep {
            key: Key::relation(1),
            treatment: Treatment::Make,
            only_if: None,
            statements: vec![Statement::new(format!("{table} ALTER {column} SET DEFAULT '\"'"))],
            optional,
        };
        let joined = join(vec![step("x", false), step("y", false), step("z", true)]);
        assert_eq!(
            joined.iter().map(|step| step.statements[0].sql.strip_prefix(table).unwrap()).collect::<Vec<_>>(),
            [r#" ALTER x SET DEFAULT '"', ALTER y SET DEFAULT '"'"#, r#" ALTER z SET DEFAULT '"'"#]
        );
    }
}
