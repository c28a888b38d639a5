//! The further contract of a destination whose tables can be compared with the source's.

use async_trait::async_trait;
use bytes::Bytes;
use millrace_model::{
    Omissions, Position, Result, TableRef,
    compare::{Compared, ComparedTable, Comparison, Digest, Ranges, SourceSchema},
};

use crate::Ledger;

#[derive(Clone, Debug)]
pub struct Examined {
    pub table: TableRef,
    pub compared: ComparedTable,
    /// What its rule leaves differing, which is no difference.
    pub omissions: Omissions,
    pub takes_updates: bool,
}

/// Why a table's rows cannot be compared.
pub enum Unfit {
    Missing,
    /// How its columns differ.
    Columns(String),
}

/// It is opened while the stream stands at the source's snapshot.
#[async_trait]
pub trait ObjectExaminer: Send {
    /// Must come first, and before the stream goes on. `asked` are the tables that the source has been told of.
    async fn compare_schema(
        &mut self,
        schema: &SourceSchema,
        ledger: &Ledger,
        asked: &[u32],
        position: Position,
    ) -> Result<()>;

    /// Takes some of the source's digests. An empty list ends them.
    async fn compare_digests(&mut self, digests: &[Digest]) -> Result<()>;
}

/// It has a connection of its own, and sees the tables as they were when it was opened.
#[async_trait]
pub trait Examiner: Send {
    /// `None` for a destination that has nothing of the source's but tables.
    fn objects(&mut self) -> Option<&mut dyn ObjectExaminer>;

    /// What has been found so far.
    fn found(&mut self) -> &mut Compared;

    /// If it is, none of the methods below is called for that table.
    async fn unfit(&mut self, table: &Examined) -> Result<Option<Unfit>>;

    /// For each range. `None` if it cannot hash as the source does.
    async fn sums(&mut self, table: &Examined) -> Result<Option<Vec<u64>>>;

    /// Takes some of the source's rows, in COPY's text format.
    async fn take_rows(&mut self, table: &Examined, rows: Bytes) -> Result<()>;

    /// Holds those against its own rows in `ranges`, or against all. If it is to mend, that is committed.
    async fn compare(&mut self, table: &Examined, ranges: Option<&Ranges>) -> Result<()>;

    fn finish(self: Box<Self>, asked: &Comparison) -> Compared;
}
