//! The further contract of a destination whose tables can be compared with the source's.

use async_trait::async_trait;
use bytes::Bytes;
use millrace_model::{
    Omissions, Result, TableRef,
    compare::{Compared, ComparedTable, Comparison, Ranges},
};

#[derive(Clone, Debug)]
pub struct Examined {
    pub table: TableRef,
    pub compared: ComparedTable,
    /// What its rule leaves differing, which is no difference.
    pub omissions: Omissions,
    pub takes_updates: bool,
}

/// It has a connection of its own, and sees the tables as they were when it was opened.
#[async_trait]
pub trait Examiner: Send {
    /// For each range. `None` if it cannot hash as the source does.
    async fn sums(&mut self, table: &Examined) -> Result<Option<Vec<u64>>>;

    /// Takes some of the source's rows, in COPY's text format.
    async fn take_rows(&mut self, table: &Examined, rows: Bytes) -> Result<()>;

    /// Holds those against its own rows in `ranges`, or against all. If it is to mend, that is committed.
    async fn compare(&mut self, table: &Examined, ranges: Option<&Ranges>) -> Result<()>;

    fn finish(self: Box<Self>, asked: &Comparison) -> Compared;
}
