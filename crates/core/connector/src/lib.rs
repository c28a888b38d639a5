//! The traits that sources and sinks implement. The services know connectors only through these.

mod preflight;
mod registry;
mod sink;
mod source;

pub use preflight::{About, DestinationQuestion, Inspection, Preflight, SourcePreflight, TableRequest};
pub use registry::Connectors;
pub use sink::{
    AlterOutcome, Build, ConsumerSink, DdlDecision, Durability, ForwardingSink, INSPECTION_EPOCH, Incomparable,
    Interface, LastRow, LoadSink, LoadedRows, MergeSink, ModeSink, ObjectVerifier, ParallelSink, PublishAs,
    RequestReader, ResolvedConflict, SchemaSink, Sink, SinkConnector, SinkContext, SinkFactory, SinkInspector,
    SqlSession, Subject, SwitchoverTask, TableRows, TableSink, TableVerifier, Transactions, Treatment, VerifiedTable,
    VerifySink, WriteError, WriteMode, at_offset, conflicts, files_dir, filled_twice, has_rows_fault, has_rows_finding,
    is_expected, new_table_has_rows, nothing_to_build, settle, superseded, treatment, unchanged, would_lose_rows,
    wrong_signature,
};
pub use source::{
    CaptureHost, HashRanges, KnownCommit, Lag, Lines, LoadRequester, Loads, LogCheckpoint, LogEvent, LogReader, Need,
    ObjectSnapshot, Purpose, Removal, ReportChange, ResumeToken, RoutedStream, Routes, Scan, Scanner, Snapshot,
    SnapshotRequest, SnapshotSource, SnapshotTable, Source, SourceConnector, SourceContext, Subscriptions, Synced,
    Teardown, WriteGuard, read_stored,
};
