//! The subset of SQL that rules may use, read from its text. All else is refused here, with its place.

use millrace_types::{DataType, value::Arithmetic};
use sqlparser::{
    ast::{
        BinaryOperator, CastKind, FunctionArg, FunctionArgExpr, FunctionArguments, Spanned, UnaryOperator, Value,
        {self},
    },
    dialect::PostgreSqlDialect,
    parser::{Parser, ParserError},
    tokenizer::{Location, Token, Tokenizer},
};

use super::{Flaw, Place};

const LONGEST: usize = 16_384;
const MOST_OPERATORS: usize = 200;
const DEEPEST: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub place: Place,
    pub kind: NodeKind,
}

#[derive(Clone, Debug)]
pub(crate) enum NodeKind {
    Column(String),
    Null,
    Boolean(bool),
    Number(String),
    /// A quoted constant, which takes its type from its context.
    Quoted(String),
    Cast(Box<Node>, DataType),
    Negate(Box<Node>),
    Arithmetic(Arithmetic, Box<[Node; 2]>),
    Concatenate(Box<[Node; 2]>),
    Compare(Comparison, Box<[Node; 2]>),
    Distinct(Box<[Node; 2]>),
    IsNull(Box<Node>),
    Is(Box<Node>, Option<bool>),
    Not(Box<Node>),
    And(Box<[Node; 2]>),
    Or(Box<[Node; 2]>),
    In(Box<Node>, Vec<Node>),
    Like(Box<[Node; 2]>, Option<char>),
    Case(Vec<[Node; 2]>, Box<Node>),
    Coalesce(Vec<Node>),
}

fn place(location: Location) -> Place {
    Place { line: location.line.max(1) as usize, column: location.column.max(1) as usize }
}

pub(crate) fn parse(text: &str) -> Result<Node, Flaw> {
    let start = Place { line: 1, column: 1 };
    if text.len() > LONGEST || text.contains('\0') {
        return Err(start.flaw(format!("an expression has at most {LONGEST} bytes, and no NUL")));
    }
    let dialect = PostgreSqlDialect {};
    let tokens = Tokenizer::new(&dialect, text).tokenize_with_location();
    let tokens = tokens.map_err(|error| place(error.location).flaw(error.message.to_lowercase()))?;
    let is_operator = |token: &Token| match token {
        Token::Word(word) => word.keyword != sqlparser::keywords::Keyword::NoKeyword,
        other => !matches!(
            other,
            Token::Whitespace(_)
                | Token::Comma
                | Token::Number(..)
                | Token::SingleQuotedString(_)
                | Token::LParen
                | Token::RParen
        ),
    };
    if let Some(excess) = tokens.iter().filter(|token| is_operator(&token.token)).nth(MOST_OPERATORS) {
        return Err(place(excess.span.start).flaw(format!(
            "an expression has at most {MOST_OPERATORS} operators and keywords; use IN for a long list"
        )));
    }
    let pasted = text.lines().zip(1..).find_map(|(line, number)| {
        let mut outside = line.chars().zip(1..).scan(false, |quoted, (c, column)| {
            *quoted ^= c == '\'' || c == '"';
            Some((!*quoted, c, column))
        });
        let (_, c, column) = outside.find(|(is_outside, c, _)| *is_outside && "‘’“”\u{a0}".contains(*c))?;
        Some(
            Place { line: number, column }
                .flaw(format!("U+{:04X} only looks like a quote or a space; type it again", c as u32)),
        )
    });
    if let Some(flaw) = pasted {
        return Err(flaw);
    }
    let end = tokens.last().map_or(start, |token| place(token.span.end));
    let mut parser = Parser::new(&dialect).with_recursion_limit(DEEPEST).with_tokens_with_locations(tokens);
    let expression = parser.parse_expr().map_err(|error| match error {
        ParserError::RecursionLimitExceeded => start.flaw(format!("it is nested more than {DEEPEST} deep")),
        ParserError::ParserError(message) | ParserError::TokenizerError(message) => {
            let (what, location) = message.rsplit_once(" at Line: ").unwrap_or((&message, ""));
            let numbers =
                location.split_once(", Column: ").and_then(|(line, column)| line.parse().ok().zip(column.parse().ok()));
            numbers
                .map_or(end, |(line, column)| Place { line, column })
                .flaw(what.replacen("Expected:", "expected", 1).replace("found: EOF", "found the end"))
        }
    })?;
    let next = parser.peek_token();
    if next.token != Token::EOF {
        return Err(place(next.span.start).flaw("the expression has ended before this"));
    }
    convert(&expression)
}

fn type_named(name: &ast::DataType) -> Option<DataType> {
    Some(match name.to_string().to_lowercase().as_str() {
        "boolean" | "bool" => DataType::Boolean,
        "smallint" | "int2" => DataType::Int2,
        "integer" | "int" | "int4" => DataType::Int4,
        "bigint" | "int8" => DataType::Int8,
        "numeric" | "decimal" => DataType::Numeric,
        "real" | "float4" => DataType::Float4,
        "double precision" | "float8" => DataType::Float8,
        "text" => DataType::Text,
        "date" => DataType::Date,
        "time" => DataType::Time,
        "timestamp" | "timestamp without time zone" => DataType::Timestamp,
        "timestamptz" | "timestamp with time zone" => DataType::Timestamptz,
        "uuid" => DataType::Uuid,
        _ => return None,
    })
}

/// Without parentheses PostgreSQL refuses these, or groups them in its own way.
fn is_test(expression: &ast::Expr) -> bool {
    use BinaryOperator::*;
    use ast::Expr::*;
    matches!(
        expression,
        BinaryOp { op: Eq | NotEq | Lt | LtEq | Gt | GtEq | And | Or, .. } | UnaryOp { op: UnaryOperator::Not, .. }
    ) || matches!(expression, Between { .. } | In { .. } | Like { .. } | IsDistinctFrom(..) | IsNotDistinctFrom(..))
        || matches!(
            expression,
            IsNull(_)
                | IsNotNull(_)
                | IsTrue(_)
                | IsNotTrue(_)
                | IsFalse(_)
                | IsNotFalse(_)
                | IsUnknown(_)
                | IsNotUnknown(_)
        )
}

fn operand(expression: &ast::Expr) -> Result<Node, Flaw> {
    let node = convert(expression)?;
    if is_test(expression) { Err(node.place.flaw("put this condition in parentheses")) } else { Ok(node) }
}

fn pair(left: &ast::Expr, right: &ast::Expr) -> Result<Box<[Node; 2]>, Flaw> {
    Ok(Box::new([operand(left)?, operand(right)?]))
}

fn convert(expression: &ast::Expr) -> Result<Node, Flaw> {
    use ast::Expr as E;
    let from = |first: Place, kind: NodeKind| Node { place: first, kind };
    let not = |negated: bool, node: Node| if negated { from(node.place, NodeKind::Not(node.into())) } else { node };
    let unary = |inner: Node, kind: &dyn Fn(Box<Node>) -> NodeKind| from(inner.place, kind(inner.into()));
    let binary = |pair: Box<[Node; 2]>, kind: &dyn Fn(Box<[Node; 2]>) -> NodeKind| from(pair[0].place, kind(pair));
    let here = || place(expression.span().start);
    let unknown = |what: &str| Err(here().flaw(format!("{what} is not in the subset of SQL that rules can use")));
    let is = |inner: &E, value, negated| Ok(not(negated, unary(operand(inner)?, &|inner| NodeKind::Is(inner, value))));
    Ok(match expression {
        E::Nested(inner) => convert(inner)?,
        E::Identifier(name) if name.quote_style.is_some() => from(here(), NodeKind::Column(name.value.clone())),
        E::Identifier(name) => from(here(), NodeKind::Column(name.value.to_ascii_lowercase())),
        E::Value(value) => from(
            here(),
            match &value.value {
                Value::Null => NodeKind::Null,
                Value::Boolean(value) => NodeKind::Boolean(*value),
                Value::Number(digits, false) => NodeKind::Number(digits.clone()),
                Value::SingleQuotedString(text) => NodeKind::Quoted(text.clone()),
                _ => return unknown("this kind of constant"),
            },
        ),
        E::TypedString(typed) => match (type_named(&typed.data_type), &typed.value.value) {
            (Some(to), Value::SingleQuotedString(text)) => {
                from(here(), NodeKind::Cast(from(here(), NodeKind::Quoted(text.clone())).into(), to))
            }
            _ => return unknown(&format!("the type {}", typed.data_type)),
        },
        E::Cast { kind: CastKind::Cast | CastKind::DoubleColon, expr, data_type, format: None, .. } => {
            match type_named(data_type) {
                Some(to) => unary(convert(expr)?, &|inner| NodeKind::Cast(inner, to)),
                None => return unknown(&format!("a cast to {data_type}")),
            }
        }
        E::UnaryOp { op: UnaryOperator::Not, expr } => not(true, convert(expr)?),
        E::UnaryOp { op: UnaryOperator::Minus, expr } => unary(operand(expr)?, &|inner| match &inner.kind {
            NodeKind::Number(digits) => {
                NodeKind::Number(digits.strip_prefix('-').map_or_else(|| format!("-{digits}"), str::to_owned))
            }
            _ => NodeKind::Negate(inner),
        }),
        E::BinaryOp { left, op: BinaryOperator::And, right } => {
            binary([convert(left)?, convert(right)?].into(), &NodeKind::And)
        }
        E::BinaryOp { left, op: BinaryOperator::Or, right } => {
            binary([convert(left)?, convert(right)?].into(), &NodeKind::Or)
        }
        E::BinaryOp { left, op, right } => {
            let sides = pair(left, right)?;
            let compare = NodeKind::Compare;
            let calculate = NodeKind::Arithmetic;
            from(
                sides[0].place,
                match op {
                    BinaryOperator::Eq => compare(Comparison::Equal, sides),
                    BinaryOperator::NotEq => compare(Comparison::NotEqual, sides),
                    BinaryOperator::Lt => compare(Comparison::Less, sides),
                    BinaryOperator::LtEq => compare(Comparison::LessOrEqual, sides),
                    BinaryOperator::Gt => compare(Comparison::Greater, sides),
                    BinaryOperator::GtEq => compare(Comparison::GreaterOrEqual, sides),
                    BinaryOperator::Plus => calculate(Arithmetic::Add, sides),
                    BinaryOperator::Minus => calculate(Arithmetic::Subtract, sides),
                    BinaryOperator::Multiply => calculate(Arithmetic::Multiply, sides),
                    BinaryOperator::Divide => calculate(Arithmetic::Divide, sides),
                    BinaryOperator::Modulo => calculate(Arithmetic::Remainder, sides),
                    BinaryOperator::StringConcat => NodeKind::Concatenate(sides),
                    _ => return unknown(&format!("the operator {op}")),
                },
            )
        }
        E::IsNull(inner) | E::IsNotNull(inner) => {
            not(matches!(expression, E::IsNotNull(_)), unary(operand(inner)?, &NodeKind::IsNull))
        }
        E::IsTrue(inner) | E::IsNotTrue(inner) => is(inner, Some(true), matches!(expression, E::IsNotTrue(_)))?,
        E::IsFalse(inner) | E::IsNotFalse(inner) => is(inner, Some(false), matches!(expression, E::IsNotFalse(_)))?,
        E::IsUnknown(inner) | E::IsNotUnknown(inner) => is(inner, None, matches!(expression, E::IsNotUnknown(_)))?,
        E::IsDistinctFrom(left, right) | E::IsNotDistinctFrom(left, right) => {
            not(matches!(expression, E::IsNotDistinctFrom(..)), binary(pair(left, right)?, &NodeKind::Distinct))
        }
        E::In { expr, target: ast::InTarget::List(list), negated, global: false } if !list.is_empty() => {
            let tested = operand(expr)?;
            let list = list.iter().map(convert).collect::<Result<_, _>>()?;
            not(*negated, from(tested.place, NodeKind::In(tested.into(), list)))
        }
        E::Between { expr, negated, low, high } => {
            let side =
                |comparison, bound| Ok(binary(pair(expr, bound)?, &|sides| NodeKind::Compare(comparison, sides)));
            not(
                *negated,
                binary(
                    [side(Comparison::GreaterOrEqual, low)?, side(Comparison::LessOrEqual, high)?].into(),
                    &NodeKind::And,
                ),
            )
        }
        E::Like { negated, any: false, expr, pattern, escape_char } => {
            let escape = match escape_char.as_ref().map(|escape| escape.to_string()) {
                None => Some('\\'),
                Some(quoted) => match quoted.chars().collect::<Vec<_>>()[..] {
                    ['\'', '\''] => None,
                    ['\'', escape, '\''] => Some(escape),
                    _ => return unknown("an ESCAPE of other than one character"),
                },
            };
            not(*negated, binary(pair(expr, pattern)?, &|sides| NodeKind::Like(sides, escape)))
        }
        E::Case { operand: tested, conditions, else_result, .. } => {
            // Here a constant does not take the type of what it meets.
            let settled = |node: Node| match node.kind {
                NodeKind::Quoted(_) | NodeKind::Null => unary(node, &|inner| NodeKind::Cast(inner, DataType::Text)),
                _ => node,
            };
            let branch = |branch: &ast::CaseWhen| {
                let condition = match tested {
                    None => convert(&branch.condition)?,
                    Some(tested) => binary([settled(convert(tested)?), convert(&branch.condition)?].into(), &|sides| {
                        NodeKind::Compare(Comparison::Equal, sides)
                    }),
                };
                Ok([condition, convert(&branch.result)?])
            };
            let otherwise = else_result.as_deref().map_or_else(|| Ok(from(here(), NodeKind::Null)), convert)?;
            from(here(), NodeKind::Case(conditions.iter().map(branch).collect::<Result<_, _>>()?, otherwise.into()))
        }
        E::Function(function) => {
            let is_plain = function.filter.is_none() && function.over.is_none() && function.within_group.is_empty();
            let arguments = match &function.args {
                FunctionArguments::List(list)
                    if is_plain && list.clauses.is_empty() && list.duplicate_treatment.is_none() =>
                {
                    &list.args[..]
                }
                _ => &[],
            };
            if !function.name.to_string().eq_ignore_ascii_case("coalesce") || arguments.is_empty() {
                return unknown(&format!("the function {}", function.name));
            }
            let argument = |argument: &FunctionArg| match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(argument)) => convert(argument),
                _ => unknown("this argument"),
            };
            from(here(), NodeKind::Coalesce(arguments.iter().map(argument).collect::<Result<_, _>>()?))
        }
        E::CompoundIdentifier(_) => return Err(here().flaw("name a column without its table")),
        E::Subquery(_) | E::In { .. } | E::Exists { .. } => return unknown("a subquery"),
        E::ILike { .. } => return unknown("ILIKE, which depends on the locale,"),
        _ => return unknown("this"),
    })
}
