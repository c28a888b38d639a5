//! Reads `subscribe_by` as joins. Nested subqueries become part of the join around them.

use sqlparser::{
    ast::{
        BinaryOperator, Distinct, Expr, Ident, InTarget, JoinConstraint, JoinOperator, ObjectName, Query, Select,
        SelectItem, SetExpr, SetOperator, TableFactor,
    },
    dialect::PostgreSqlDialect,
    parser::{Parser, ParserOptions},
    tokenizer::{Token, Tokenizer},
};

const LONGEST: usize = 4000;
const MOST_TOKENS: usize = 500;
const DEEPEST: usize = 30;
const MOST_TABLES: usize = 12;
/// Between a table and its column, in a condition's `qualified` text.
pub(crate) const DOT: char = '\u{1}';

/// Scope 0 has the table of the rule, and each SELECT makes another.
#[derive(Clone, Debug)]
pub(crate) struct ColumnName {
    pub table: Option<String>,
    pub column: String,
    pub scope: usize,
}

#[derive(Debug)]
pub(crate) struct Joined {
    pub schema: Option<String>,
    pub name: String,
    pub alias: String,
    pub scope: usize,
}

#[derive(Debug)]
pub(crate) struct Condition {
    pub qualified: String,
    /// Its columns have no table before them.
    pub bare: String,
    pub scope: usize,
}

/// One side of a UNION.
#[derive(Debug, Default)]
pub(crate) struct Branch {
    pub tables: Vec<Joined>,
    /// The scope around each one after 0.
    pub outer: Vec<usize>,
    /// Each with the condition that it is if its columns are of one table.
    pub equalities: Vec<([ColumnName; 2], Option<Condition>)>,
    pub conditions: Vec<Condition>,
    /// The columns that USING names.
    pub shared: Vec<String>,
    pub output: Option<ColumnName>,
}

fn folded(ident: &Ident) -> String {
    if ident.quote_style.is_some() { ident.value.replace("\"\"", "\"") } else { ident.value.to_ascii_lowercase() }
}

fn parts(name: &ObjectName) -> Vec<String> {
    name.0.iter().filter_map(|part| part.as_ident()).map(folded).collect()
}

fn column(expr: &Expr, scope: usize) -> Option<ColumnName> {
    match expr {
        Expr::Nested(inner) => column(inner, scope),
        Expr::Identifier(name) => Some(ColumnName { table: None, column: folded(name), scope }),
        Expr::CompoundIdentifier(idents) => match &idents[..] {
            [.., table, name] => Some(ColumnName { table: Some(folded(table)), column: folded(name), scope }),
            _ => None,
        },
        _ => None,
    }
}

/// Quoted text stays as it was typed, so that it can be written out again.
fn tokens(text: &str) -> Result<Vec<Token>, String> {
    Tokenizer::new(&PostgreSqlDialect {}, text).with_unescape(false).tokenize().map_err(|error| error.to_string())
}

fn condition(expr: &Expr, scope: usize) -> Result<Condition, String> {
    let tokens = tokens(&expr.to_string())?;
    let mut qualified = String::new();
    let mut bare = String::new();
    let mut table = None;
    for (at, token) in tokens.iter().enumerate() {
        let Token::Word(word) = token else {
            if *token != Token::Period {
                qualified += &token.to_string();
                bare += &token.to_string();
            }
            continue;
        };
        let name = folded(&Ident { quote_style: word.quote_style, ..Ident::new(&word.value) });
        if tokens.get(at + 1) == Some(&Token::Period) {
            table = Some(name);
        } else if let Some(table) = table.take() {
            qualified += &millrace_model::quote_identifier(&format!("{table}{DOT}{name}"));
            bare += &millrace_model::quote_identifier(&name);
        } else {
            qualified += &word.to_string();
            bare += &word.to_string();
        }
    }
    crate::expr::check_syntax(&bare).map_err(|why| format!("in `{expr}`: {why}"))?;
    Ok(Condition { qualified, bare, scope })
}

fn plain(query: &Query) -> Result<&SetExpr, String> {
    let is_plain = query.to_string() == query.body.to_string();
    is_plain.then_some(&*query.body).ok_or_else(|| "a subquery has no WITH, ORDER BY, LIMIT or FOR".into())
}

impl Branch {
    fn table(&mut self, factor: &TableFactor, scope: usize) -> Result<String, String> {
        let wrong = || format!("`{factor}` is no table's name; join tables, or use IN or EXISTS");
        let TableFactor::Table { name, alias, args: None, sample: None, .. } = factor else { return Err(wrong()) };
        let mut parts = parts(name);
        let name = parts.pop().ok_or_else(wrong)?;
        let schema = parts.pop();
        if !parts.is_empty() || alias.as_ref().is_some_and(|alias| !alias.columns.is_empty()) {
            return Err(wrong());
        } else if self.tables.len() == MOST_TABLES {
            return Err(format!("a subquery joins at most {MOST_TABLES} tables"));
        }
        let alias = alias.as_ref().map_or(name.clone(), |alias| folded(&alias.name));
        self.tables.push(Joined { schema, name, alias: alias.clone(), scope });
        Ok(alias)
    }

    /// Returns the column that it selects, if it is one.
    fn select(&mut self, select: &Select, outer: usize) -> Result<Option<ColumnName>, String> {
        let is_grouped =
            !matches!(&select.group_by, sqlparser::ast::GroupByExpr::Expressions(list, _) if list.is_empty());
        if is_grouped || select.having.is_some() || matches!(select.distinct, Some(Distinct::On(_))) {
            return Err("a subquery has no GROUP BY, HAVING or DISTINCT ON; repeated values do no harm".into());
        }
        self.outer.push(outer);
        let scope = self.outer.len();
        for from in &select.from {
            self.table(&from.relation, scope)?;
            for join in &from.joins {
                let alias = self.table(&join.relation, scope)?;
                match &join.join_operator {
                    JoinOperator::Join(JoinConstraint::On(on)) | JoinOperator::Inner(JoinConstraint::On(on)) => {
                        self.conjunct(on, scope)?
                    }
                    JoinOperator::Join(JoinConstraint::Using(names))
                    | JoinOperator::Inner(JoinConstraint::Using(names)) => {
                        for name in names.iter().flat_map(parts) {
                            let side = |table| ColumnName { table, column: name.clone(), scope };
                            self.equalities.push(([side(None), side(Some(alias.clone()))], None));
                            self.shared.push(name);
                        }
                    }
                    JoinOperator::CrossJoin(_) => {}
                    _ => return Err(format!("`{}` is no inner join with ON or USING", join.to_string().trim())),
                }
            }
        }
        if let Some(selection) = &select.selection {
            self.conjunct(selection, scope)?;
        }
        match &select.projection[..] {
            [SelectItem::UnnamedExpr(Expr::Value(_)) | SelectItem::Wildcard(_)] | [] => Ok(None),
            [SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }]
                if column(expr, scope).is_some() =>
            {
                Ok(column(expr, scope))
            }
            _ => Err(ONE_COLUMN.into()),
        }
    }

    fn nested(&mut self, query: &Query, outer: usize) -> Result<Option<ColumnName>, String> {
        match plain(query)? {
            SetExpr::Select(select) => self.select(select, outer),
            _ => Err("only the outermost subquery may have UNION".into()),
        }
    }

    fn conjunct(&mut self, expr: &Expr, scope: usize) -> Result<(), String> {
        let mut among = |tested: &Expr, query: &Query| {
            let tested = column(tested, scope).ok_or_else(|| format!("`{tested}` is no column"))?;
            let selected = self.nested(query, scope)?.ok_or(ONE_COLUMN)?;
            self.equalities.push(([tested, selected], None));
            Ok(())
        };
        match expr {
            Expr::In { expr, target: InTarget::Subquery(query), negated: false, .. } => among(expr, query),
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } if let Expr::Subquery(query) = &**right => {
                among(left, query)
            }
            Expr::Nested(inner) => self.conjunct(inner, scope),
            Expr::Exists { subquery, negated: false } => self.nested(subquery, scope).map(drop),
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                self.conjunct(left, scope).and_then(|()| self.conjunct(right, scope))
            }
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right }
                if let (Some(left), Some(right)) = (column(left, scope), column(right, scope)) =>
            {
                condition(expr, scope).map(|parsed| self.equalities.push(([left, right], Some(parsed))))
            }
            _ => condition(expr, scope).map(|parsed| self.conditions.push(parsed)),
        }
    }
}

const ONE_COLUMN: &str = "select exactly one column, as it is";

fn branches(body: &SetExpr, all: &mut Vec<Branch>) -> Result<(), String> {
    match body {
        SetExpr::Query(query) => branches(plain(query)?, all),
        SetExpr::SetOperation { op: SetOperator::Union, left, right, .. } => {
            branches(left, all).and_then(|()| branches(right, all))
        }
        SetExpr::Select(select) => {
            let branch = all.push_mut(Branch::default());
            branch.output = Some(branch.select(select, 0)?.ok_or(ONE_COLUMN)?);
            Ok(())
        }
        _ => Err("write one SELECT, or several with UNION between".into()),
    }
}

pub(crate) fn parse(text: &str, is_query: bool) -> Result<Vec<Branch>, String> {
    if text.len() > LONGEST || text.contains(['\0', DOT]) {
        return Err(format!("it has at most {LONGEST} bytes, and no control characters"));
    } else if let Some(c) = text.chars().find(|c| "‘’“”\u{a0}".contains(*c)).filter(|_| !text.contains('\'')) {
        return Err(format!("U+{:04X} only looks like a quote or a space; type it again", c as u32));
    }
    let tokens = tokens(text.trim_end().trim_end_matches(';'))?;
    if tokens.iter().filter(|token| !matches!(token, Token::Whitespace(_))).count() > MOST_TOKENS {
        return Err(format!("it has at most {MOST_TOKENS} words and signs"));
    }
    let options = ParserOptions::new().with_unescape(false);
    let mut parser =
        Parser::new(&PostgreSqlDialect {}).with_recursion_limit(DEEPEST).with_options(options).with_tokens(tokens);
    let mut all = Vec::new();
    let said = |error: sqlparser::parser::ParserError| error.to_string().replace("sql parser error: ", "");
    if is_query {
        branches(plain(&*parser.parse_query().map_err(said)?)?, &mut all)?;
    } else {
        let output = parser.parse_expr().ok().and_then(|expr| column(&expr, 0));
        let output = output.ok_or("write a column's name, or a subquery that begins with SELECT")?;
        all.push(Branch { output: Some(output), ..Branch::default() });
    }
    match parser.peek_token().token {
        Token::EOF => Ok(all),
        extra => Err(format!("it should end before `{extra}`")),
    }
}
