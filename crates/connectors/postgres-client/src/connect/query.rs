//! Queries over a bare session, whose values come as text.

use serde::de::DeserializeOwned;

use super::Session;
use crate::{
    error::DbError,
    sql::{as_json, from_json},
};

/// A type that a query's one value can be read as.
pub trait Scalar: Sized {
    /// `text` is `None` for null.
    fn parse(text: Option<String>) -> Option<Self>;
}

impl Scalar for String {
    fn parse(text: Option<String>) -> Option<Self> {
        text
    }
}

impl Scalar for bool {
    fn parse(text: Option<String>) -> Option<Self> {
        Some(text? == "t")
    }
}

impl Scalar for i64 {
    fn parse(text: Option<String>) -> Option<Self> {
        text?.parse().ok()
    }
}

impl<T: Scalar> Scalar for Option<T> {
    fn parse(text: Option<String>) -> Option<Self> {
        if text.is_none() { Some(None) } else { T::parse(text).map(Some) }
    }
}

/// The first value of the first row.
pub async fn scalar<T: Scalar>(session: &mut Session, query: &str) -> Result<T, DbError> {
    let first = session.query(query).await?.into_iter().flatten().next();
    first.and_then(T::parse).ok_or_else(|| DbError::broken("the server gave an unexpected reply"))
}

pub async fn rows<T: DeserializeOwned>(session: &mut Session, query: &str) -> Result<Vec<T>, DbError> {
    from_json(&scalar::<String>(session, &as_json(query)).await?)
}

/// Runs statements whose names and values the caller has quoted.
pub async fn run(session: &mut Session, statements: &str) -> Result<(), DbError> {
    session.query(statements).await.map(drop)
}

/// The query gives a JSON array.
impl Scalar for Vec<String> {
    fn parse(text: Option<String>) -> Option<Self> {
        serde_json::from_str(&text?).ok()
    }
}
