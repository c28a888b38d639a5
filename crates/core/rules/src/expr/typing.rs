//! Gives each part of an expression the type that PostgreSQL would, and makes the conversions explicit.

use millrace_model::schema::{ColumnTraits, Order};
use millrace_types::{
    DataType,
    value::{Arithmetic, Datum},
};

use super::{
    Flaw,
    eval::Term,
    syntax::{Comparison, Node, NodeKind},
};

/// A column's place in the rows and its traits, or why it cannot be used.
pub(crate) type Columns<'a> = dyn FnMut(&str) -> Result<(usize, ColumnTraits), String> + 'a;

/// A quoted constant or NULL has no type until it meets one.
pub(crate) struct Typed<'n> {
    node: &'n Node,
    known: Option<(Term, DataType)>,
    /// How its text compares, if it comes from a column.
    order: Option<Order>,
}

impl Typed<'_> {
    pub(crate) fn known_type(&self) -> Option<DataType> {
        self.known.as_ref().map(|(_, data_type)| *data_type)
    }

    pub(crate) fn into_term(self, to: DataType) -> Result<Term, Flaw> {
        let unreadable = |text: &str| {
            let hint = if to.is_moment() || to == DataType::Time {
                "; write dates and times as 2026-12-31 23:59:59+01"
            } else {
                ""
            };
            self.node.place.flaw(format!("{text:?} cannot be read as {}{hint}", type_name(to)))
        };
        Ok(match (self.known, &self.node.kind) {
            (Some((term, from)), _) if from == to => term,
            (Some((Term::Constant(datum), from)), _) => {
                Term::Constant(datum.convert(from, to).map_err(|failure| self.node.place.flaw(failure))?)
            }
            (Some((term, from)), _) => Term::Convert(term.into(), from, to),
            (None, NodeKind::Quoted(text)) => Term::Constant(match to {
                DataType::Uuid => {
                    Datum::Text(uuid::Uuid::try_parse(text).map_err(|_| unreadable(text))?.to_string().into())
                }
                _ if to.is_text() || matches!(to, DataType::Enum(_)) => Datum::Text(text.clone().into()),
                _ => to.read(text.trim()).ok_or_else(|| unreadable(text))?.into_owned(),
            }),
            (None, _) => Term::Constant(Datum::Null),
        })
    }

    pub(crate) fn condition(self) -> Result<Term, Flaw> {
        match self.known_type() {
            None | Some(DataType::Boolean) => self.into_term(DataType::Boolean),
            Some(other) => {
                Err(self.node.place.flaw(format!("a condition is needed here, and this is {}", type_name(other))))
            }
        }
    }

    fn settled(self, to: DataType) -> Result<Self, Flaw> {
        let node = self.node;
        let order = self.order;
        Ok(Self { node, order, known: Some((self.into_term(to)?, to)) })
    }
}

fn mismatch(node: &Node, a: DataType, b: DataType) -> Flaw {
    node.place.flaw(format!(
        "{} and {} do not go together here; a cast such as ::text may help",
        type_name(a),
        type_name(b)
    ))
}

/// The type of a CASE, a COALESCE or a list.
fn common_type<'a>(node: &Node, parts: impl Iterator<Item = &'a Typed<'a>>) -> Result<DataType, Flaw> {
    let mut types = parts.filter_map(Typed::known_type);
    let first = types.next().unwrap_or(DataType::Text);
    types.try_fold(first, |a, b| match (a.min(b), a.max(b)) {
        _ if a == b => Ok(a),
        (DataType::Varchar, DataType::Text) => Ok(a),
        (low, high) if high.is_number() || low.is_moment() && high.is_moment() => Ok(high),
        _ => Err(mismatch(node, a, b)),
    })
}

/// The type in which an operator takes two values.
fn operand_type(node: &Node, left: &Typed<'_>, right: &Typed<'_>) -> Result<DataType, Flaw> {
    Ok(match (left.known_type(), right.known_type()) {
        (None, None) => DataType::Text,
        (Some(known), None) | (None, Some(known)) => known,
        (Some(a), Some(b)) => match (a.min(b), a.max(b)) {
            _ if a == b => a,
            (_, DataType::Float4) => DataType::Float8,
            (DataType::Varchar, DataType::Char) => DataType::Char,
            (low, high) if low.is_text() && high.is_text() => DataType::Text,
            (low, high) if high.is_number() || low.is_moment() && high.is_moment() => high,
            _ => return Err(mismatch(node, a, b)),
        },
    })
}

pub(crate) struct Typer<'a, 'c> {
    pub columns: &'a mut Columns<'c>,
}

impl Typer<'_, '_> {
    fn check_order(&self, node: &Node, orders: [Option<Order>; 2], needed: Order) -> Result<(), Flaw> {
        match orders.into_iter().max().flatten().unwrap_or(Order::Locale) {
            order if order <= needed => Ok(()),
            Order::Locale => {
                Err(node.place.flaw("text can be ordered only under the collation \"C\"; use =, IN or LIKE"))
            }
            _ => Err(node.place.flaw("text under a nondeterministic collation cannot be compared")),
        }
    }

    fn compare(
        &self,
        node: &Node,
        comparison: Comparison,
        left: Typed<'_>,
        right: Typed<'_>,
    ) -> Result<Box<[Term; 2]>, Flaw> {
        let common = operand_type(node, &left, &right)?;
        let orders = !matches!(comparison, Comparison::Equal | Comparison::NotEqual);
        match common {
            DataType::Other | DataType::Composite => {
                return Err(node.place.flaw("values of this type cannot be compared in a rule"));
            }
            DataType::Enum(_) if orders => {
                return Err(node.place.flaw("enums cannot be ordered in a rule; list the values with IN"));
            }
            text if text.is_text() => {
                self.check_order(node, [left.order, right.order], if orders { Order::Bytes } else { Order::Locale })?
            }
            _ => {}
        }
        let compared = if common == DataType::Char { DataType::Text } else { common };
        Ok(Box::new([left.settled(common)?.into_term(compared)?, right.settled(common)?.into_term(compared)?]))
    }

    fn calculate(
        node: &Node,
        operation: Arithmetic,
        left: Typed<'_>,
        right: Typed<'_>,
    ) -> Result<(Term, DataType), Flaw> {
        let is_days = |data_type| matches!(data_type, Some(DataType::Int2 | DataType::Int4));
        let shift = matches!(operation, Arithmetic::Add | Arithmetic::Subtract);
        let sides = (left.known_type(), right.known_type());
        let (types, result) = match sides {
            (Some(DataType::Date), days) if shift && is_days(days) => {
                ([DataType::Date, DataType::Int4], DataType::Date)
            }
            (days, Some(DataType::Date)) if operation == Arithmetic::Add && is_days(days) => {
                ([DataType::Int4, DataType::Date], DataType::Date)
            }
            (Some(DataType::Date), Some(DataType::Date)) if operation == Arithmetic::Subtract => {
                ([DataType::Date; 2], DataType::Int4)
            }
            _ => match operand_type(node, &left, &right)? {
                DataType::Float4 | DataType::Float8 if operation == Arithmetic::Remainder => {
                    return Err(node.place.flaw("% takes no floats"));
                }
                number if number.is_number() => ([number; 2], number),
                other => return Err(node.place.flaw(format!("rules do no such arithmetic on {}", type_name(other)))),
            },
        };
        Ok((Term::Calculate(operation, [left.into_term(types[0])?, right.into_term(types[1])?].into(), result), result))
    }

    fn is_in(&mut self, node: &Node, tested: &Node, list: &[Node]) -> Result<Term, Flaw> {
        let mut items = list.iter().map(|item| self.typed(item)).collect::<Result<Vec<_>, _>>()?;
        // PostgreSQL first gives the constants, if there are several, one type with what they are compared to.
        let constants: Vec<Typed<'_>> =
            items.extract_if(.., |item| item.known.as_ref().is_none_or(|(term, _)| !term.uses_columns())).collect();
        let operand = self.typed(tested)?;
        let common = common_type(node, [&operand].into_iter().chain(&constants)).ok().filter(|_| constants.len() > 1);
        let constants =
            constants.into_iter().map(|item| if let Some(common) = common { item.settled(common) } else { Ok(item) });
        let mut tests = Vec::new();
        for item in constants.chain(items.into_iter().map(Ok)) {
            let operand = self.typed(tested)?;
            tests.push(Term::Compare(Comparison::Equal, self.compare(node, Comparison::Equal, operand, item?)?));
        }
        Ok(Term::any(tests))
    }

    fn both<'n>(&mut self, [left, right]: &'n [Node; 2]) -> Result<(Typed<'n>, Typed<'n>), Flaw> {
        Ok((self.typed(left)?, self.typed(right)?))
    }

    fn conditions(&mut self, [left, right]: &[Node; 2]) -> Result<Vec<Term>, Flaw> {
        Ok(vec![self.typed(left)?.condition()?, self.typed(right)?.condition()?])
    }

    /// The results of a CASE or a COALESCE, the one that decides a tie first.
    fn alternatives<'n>(
        &mut self,
        node: &Node,
        nodes: impl Iterator<Item = &'n Node>,
    ) -> Result<(Vec<Term>, DataType, Option<Order>), Flaw> {
        let results = nodes.map(|result| self.typed(result)).collect::<Result<Vec<_>, _>>()?;
        let common = common_type(node, results.iter())?;
        let order = results.iter().map(|result| result.order).max().flatten();
        Ok((results.into_iter().map(|result| result.into_term(common)).collect::<Result<_, _>>()?, common, order))
    }

    pub(crate) fn typed<'n>(&mut self, node: &'n Node) -> Result<Typed<'n>, Flaw> {
        let mut order = None;
        let known = match &node.kind {
            NodeKind::Null | NodeKind::Quoted(_) => return Ok(Typed { node, known: None, order }),
            NodeKind::Boolean(value) => (Term::Constant(Datum::Boolean(*value)), DataType::Boolean),
            NodeKind::Number(digits) => {
                let read =
                    |data_type: DataType| Some((Term::Constant(data_type.read(digits)?.into_owned()), data_type));
                [DataType::Int4, DataType::Int8, DataType::Numeric]
                    .into_iter()
                    .find_map(read)
                    .ok_or_else(|| node.place.flaw("this number cannot be read"))?
            }
            NodeKind::Column(name) => {
                let (index, traits) = (self.columns)(name).map_err(|why| node.place.flaw(why))?;
                let data_type = expression_type(&traits);
                order = data_type.is_text().then_some(traits.order);
                (Term::Column(index, data_type), data_type)
            }
            NodeKind::Cast(inner, to) => {
                let inner = self.typed(inner)?;
                let to = *to;
                let is_exact = |from: DataType| {
                    from == to
                        || to == DataType::Text && from < DataType::Other
                        || from.is_moment() && to.is_moment()
                        || to.is_number()
                            && (from.is_integer() || from < to || from == DataType::Float8 && to == DataType::Float4)
                };
                if let Some(from) = inner.known_type().filter(|from| !is_exact(*from)) {
                    return Err(node.place.flaw(format!("rules cannot cast {} to {}", type_name(from), type_name(to))));
                }
                order = inner.order;
                (inner.into_term(to)?, to)
            }
            NodeKind::Negate(inner) => match self.typed(inner)?.known {
                Some((term, data_type)) if data_type.is_number() => (Term::Negate(term.into(), data_type), data_type),
                _ => return Err(node.place.flaw("only a number can be negated")),
            },
            NodeKind::Arithmetic(operation, sides) => {
                self.both(sides).and_then(|(left, right)| Self::calculate(node, *operation, left, right))?
            }
            NodeKind::Concatenate(sides) => {
                let (left, right) = self.both(sides)?;
                let [a, b] = [&left, &right].map(|side| side.known_type().unwrap_or(DataType::Text));
                if !(a.is_text() || b.is_text()) || a.max(b) >= DataType::Other {
                    return Err(mismatch(node, a, b));
                }
                order = left.order.max(right.order);
                (
                    Term::Concatenate([left.into_term(DataType::Text)?, right.into_term(DataType::Text)?].into()),
                    DataType::Text,
                )
            }
            NodeKind::Case(branches, otherwise) => {
                let (mut results, common, result_order) = self
                    .alternatives(node, [&**otherwise].into_iter().chain(branches.iter().map(|[_, result]| result)))?;
                let otherwise = results.remove(0);
                let mut terms = Vec::new();
                for ([condition, _], result) in branches.iter().zip(results) {
                    terms.push([self.typed(condition)?.condition()?, result]);
                }
                order = result_order;
                (Term::Case(terms, otherwise.into()), common)
            }
            NodeKind::Coalesce(arguments) => {
                let (terms, common, result_order) = self.alternatives(node, arguments.iter())?;
                order = result_order;
                (Term::Coalesce(terms), common)
            }
            _ => (self.test(node)?, DataType::Boolean),
        };
        Ok(Typed { node, known: Some(known), order })
    }

    fn test(&mut self, node: &Node) -> Result<Term, Flaw> {
        Ok(match &node.kind {
            NodeKind::Compare(comparison, sides) => {
                let (left, right) = self.both(sides)?;
                Term::Compare(*comparison, self.compare(node, *comparison, left, right)?)
            }
            NodeKind::Distinct(sides) => {
                let (left, right) = self.both(sides)?;
                Term::Distinct(self.compare(node, Comparison::Equal, left, right)?)
            }
            NodeKind::IsNull(inner) => match self.typed(inner)? {
                composite if composite.known_type() == Some(DataType::Composite) => {
                    return Err(node.place.flaw("rules cannot test a composite value"));
                }
                inner => {
                    let data_type = inner.known_type().unwrap_or(DataType::Text);
                    Term::IsNull(inner.into_term(data_type)?.into())
                }
            },
            NodeKind::Is(inner, value) => Term::Is(self.typed(inner)?.condition()?.into(), *value),
            NodeKind::Not(inner) => Term::Not(self.typed(inner)?.condition()?.into()),
            NodeKind::And(sides) => Term::Junction(false, self.conditions(sides)?),
            NodeKind::Or(sides) => Term::Junction(true, self.conditions(sides)?),
            NodeKind::In(tested, list) => self.is_in(node, tested, list)?,
            NodeKind::Like(sides, escape) => {
                let (text, pattern) = self.both(sides)?;
                let [text_type, pattern_type] =
                    [&text, &pattern].map(|side| side.known_type().unwrap_or(DataType::Text));
                if !(text_type.is_text() && pattern_type.is_text()) {
                    return Err(mismatch(node, text_type, pattern_type));
                }
                self.check_order(node, [text.order, pattern.order], Order::Locale)?;
                Term::like(text.into_term(text_type)?, pattern.into_term(DataType::Text)?, *escape)
                    .map_err(|failure| sides[1].place.flaw(failure))?
            }
            _ => unreachable!("all other kinds of node are values"),
        })
    }
}

/// A type that expressions cannot look into is [`DataType::Other`], and can only be tested for null.
pub(crate) fn expression_type(traits: &ColumnTraits) -> DataType {
    match (traits.class, DataType::of_id(traits.base_type)) {
        ('e', _) => DataType::Enum(traits.base_type),
        ('c', _) => DataType::Composite,
        (_, DataType::Oid | DataType::Money(_) | DataType::Bytes | DataType::Json | DataType::Jsonb) => DataType::Other,
        (_, known) => known,
    }
}

pub(crate) fn type_name(data_type: DataType) -> &'static str {
    match data_type {
        DataType::Enum(_) => "an enum",
        DataType::Other | DataType::Composite => "a type that rules cannot look into",
        known => known.column_type().1,
    }
}
