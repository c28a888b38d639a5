//! A typed expression, and its value for a row.

use millrace_model::Value;
use millrace_types::{
    DataType,
    value::{
        Arithmetic, Datum, Failure, OUT_OF_RANGE, calculate_floats, calculate_integers,
        time::{DAY, INFINITY, is_date},
        to_single,
    },
};

use super::{like::Pattern, syntax::Comparison};

pub const NOT_LOGGED: Failure =
    "the source has not logged a value that it needs, as the table lacks REPLICA IDENTITY FULL";

#[derive(Debug)]
pub(crate) enum Term {
    Constant(Datum<'static>),
    Column(usize, DataType),
    Convert(Box<Term>, DataType, DataType),
    Negate(Box<Term>, DataType),
    /// With the type of the result.
    Calculate(Arithmetic, Box<[Term; 2]>, DataType),
    Concatenate(Box<[Term; 2]>),
    Compare(Comparison, Box<[Term; 2]>),
    Distinct(Box<[Term; 2]>),
    IsNull(Box<Term>),
    Is(Box<Term>, Option<bool>),
    Not(Box<Term>),
    /// OR if true decides it, AND if false does.
    Junction(bool, Vec<Term>),
    /// Whether the term is one of these values, which ascend and are not null.
    Among(Box<Term>, Vec<Datum<'static>>),
    /// The pattern is there if it is constant.
    Like(Box<[Term; 2]>, Option<char>, Option<Pattern>),
    Case(Vec<[Term; 2]>, Box<Term>),
    Coalesce(Vec<Term>),
}

fn truth(value: Option<bool>) -> Datum<'static> {
    value.map_or(Datum::Null, Datum::Boolean)
}

fn calculate(a: Datum<'_>, operation: Arithmetic, b: Datum<'_>, result: DataType) -> Result<Datum<'static>, Failure> {
    Ok(match (a, b) {
        (Datum::Integer(a), Datum::Integer(b)) => result.integer(calculate_integers(a, operation, b)?)?,
        (Datum::Numeric(a), Datum::Numeric(b)) => Datum::Numeric(a.calculate(operation, &b)?),
        (Datum::Float(a), Datum::Float(b)) => {
            let value = calculate_floats(a, operation, b)?;
            Datum::Float(if result == DataType::Float4 { to_single(value)? } else { value })
        }
        (Datum::Moment(a), Datum::Moment(b)) if a.abs().max(b.abs()) == INFINITY => {
            return Err("an infinite date cannot be subtracted");
        }
        (Datum::Moment(a), Datum::Moment(b)) => Datum::Integer(((a - b) / DAY) as i64),
        (Datum::Moment(date), Datum::Integer(days)) | (Datum::Integer(days), Datum::Moment(date))
            if date.abs() != INFINITY =>
        {
            let shifted = date + DAY * i128::from(if operation == Arithmetic::Add { days } else { -days });
            Datum::Moment(Some(shifted).filter(|date| is_date(*date)).ok_or("a date is out of range")?)
        }
        (Datum::Moment(date), Datum::Integer(_)) | (Datum::Integer(_), Datum::Moment(date)) => Datum::Moment(date),
        _ => Datum::Null,
    })
}

impl Term {
    pub(crate) fn like(text: Term, pattern: Term, escape: Option<char>) -> Result<Self, Failure> {
        let compiled = if let Term::Constant(Datum::Text(pattern)) = &pattern {
            Some(Pattern::new(pattern, escape)?)
        } else {
            None
        };
        Ok(Term::Like([text, pattern].into(), escape, compiled))
    }

    /// A column that is compared with many constants is read once, and searched for.
    pub(crate) fn any(tests: Vec<Term>) -> Self {
        fn simple(test: &Term) -> Option<((usize, DataType), &Datum<'static>)> {
            let Term::Compare(_, sides) = test else { return None };
            let [Term::Column(index, data_type), Term::Constant(value)] = &**sides else { return None };
            Some(((*index, *data_type), value)).filter(|_| !matches!(value, Datum::Null))
        }
        let Some(pairs) = tests.iter().map(simple).collect::<Option<Vec<_>>>() else {
            return Term::Junction(true, tests);
        };
        let mut values: Vec<Datum<'static>> = pairs.iter().map(|(_, value)| (*value).clone()).collect();
        values.sort_by(|a, b| a.compare(b).unwrap_or(std::cmp::Ordering::Equal));
        Term::Among(Term::Column(pairs[0].0.0, pairs[0].0.1).into(), values)
    }

    pub(crate) fn uses_columns(&self) -> bool {
        match self {
            Term::Constant(_) => false,
            Term::Column(..) => true,
            Term::Convert(inner, ..)
            | Term::Negate(inner, _)
            | Term::IsNull(inner)
            | Term::Is(inner, _)
            | Term::Not(inner)
            | Term::Among(inner, _) => inner.uses_columns(),
            Term::Calculate(_, sides, _)
            | Term::Concatenate(sides)
            | Term::Compare(_, sides)
            | Term::Distinct(sides)
            | Term::Like(sides, ..) => sides.iter().any(Term::uses_columns),
            Term::Junction(_, terms) | Term::Coalesce(terms) => terms.iter().any(Term::uses_columns),
            Term::Case(branches, otherwise) => branches.iter().flatten().chain([&**otherwise]).any(Term::uses_columns),
        }
    }

    pub(crate) fn test(&self, row: &[Value<'_>]) -> Result<Option<bool>, Failure> {
        Ok(if let Datum::Boolean(value) = self.value(row)? { Some(value) } else { None })
    }

    pub(crate) fn value<'a>(&'a self, row: &[Value<'a>]) -> Result<Datum<'a>, Failure> {
        let both = |[left, right]: &'a [Term; 2]| Ok::<_, Failure>((left.value(row)?, right.value(row)?));
        Ok(match self {
            Term::Constant(datum) => datum.borrowed(),
            Term::Column(index, data_type) => match row[*index] {
                Value::Null => Datum::Null,
                Value::Unchanged => return Err(NOT_LOGGED),
                Value::Text(bytes) => str::from_utf8(bytes)
                    .ok()
                    .and_then(|text| data_type.read(text))
                    .ok_or("a column's value is not of the type that it had")?,
            },
            Term::Convert(inner, from, to) => inner.value(row)?.convert(*from, *to)?,
            Term::Negate(inner, data_type) => match inner.value(row)? {
                Datum::Integer(value) => data_type.integer(value.checked_neg().ok_or(OUT_OF_RANGE)?)?,
                Datum::Numeric(value) => Datum::Numeric(value.negated()),
                Datum::Float(value) => Datum::Float(-value),
                _ => Datum::Null,
            },
            Term::Calculate(operation, sides, result) => {
                both(sides).and_then(|(a, b)| calculate(a, *operation, b, *result))?
            }
            Term::Concatenate(sides) => match both(sides)? {
                (Datum::Text(a), Datum::Text(b)) => Datum::Text((a.into_owned() + &b).into()),
                _ => Datum::Null,
            },
            Term::Compare(comparison, sides) => {
                let (a, b) = both(sides)?;
                truth(a.compare(&b).map(|order| match comparison {
                    Comparison::Equal => order.is_eq(),
                    Comparison::NotEqual => order.is_ne(),
                    Comparison::Less => order.is_lt(),
                    Comparison::LessOrEqual => order.is_le(),
                    Comparison::Greater => order.is_gt(),
                    Comparison::GreaterOrEqual => order.is_ge(),
                }))
            }
            Term::Distinct(sides) => Datum::Boolean(match both(sides)? {
                (Datum::Null, Datum::Null) => false,
                (a, b) => a.compare(&b).is_none_or(|order| order.is_ne()),
            }),
            Term::IsNull(inner) => Datum::Boolean(matches!(inner.value(row)?, Datum::Null)),
            Term::Is(inner, value) => Datum::Boolean(inner.test(row)? == *value),
            Term::Not(inner) => truth(inner.test(row)?.map(|value| !value)),
            Term::Junction(decisive, terms) => {
                let mut result = Some(!decisive);
                for term in terms {
                    match term.test(row)? {
                        Some(value) if value == *decisive => return Ok(Datum::Boolean(value)),
                        Some(_) => {}
                        None => result = None,
                    }
                }
                truth(result)
            }
            Term::Among(inner, values) => match inner.value(row)? {
                Datum::Null => Datum::Null,
                tested => Datum::Boolean(
                    values.binary_search_by(|value| value.compare(&tested).unwrap_or(std::cmp::Ordering::Less)).is_ok(),
                ),
            },
            Term::Like(sides, escape, compiled) => match (both(sides)?, compiled) {
                ((Datum::Text(text), _), Some(pattern)) => Datum::Boolean(pattern.matches(&text)),
                ((Datum::Text(text), Datum::Text(pattern)), None) => {
                    Datum::Boolean(Pattern::new(&pattern, *escape)?.matches(&text))
                }
                _ => Datum::Null,
            },
            Term::Case(branches, otherwise) => {
                for [condition, result] in branches {
                    if condition.test(row)? == Some(true) {
                        return result.value(row);
                    }
                }
                otherwise.value(row)?
            }
            Term::Coalesce(terms) => {
                let mut values = terms.iter().map(|term| term.value(row));
                values.find(|value| !matches!(value, Ok(Datum::Null))).unwrap_or(Ok(Datum::Null))?
            }
        })
    }
}
