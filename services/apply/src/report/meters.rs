//! Counts what a stream delivers, and times the transactions that carry a trace stamp.

use millrace_model::{Header, Position, Result, TraceStamp, time};
use millrace_telemetry::{Counter, Latencies, Metric, Span, TraceStage};
use millrace_wire::Piece;

use super::Reporter;

pub(crate) struct Meters<'a> {
    pub ahead: Counter,
    pub given_up: Counter,
    pub conflicts: Counter,
    transactions: Counter,
    changes: Counter,
    rows: Counter,
    latencies: Latencies,
    stream: String,
    reporter: &'a Reporter,
}

/// The stamped transactions of a batch whose turn has come.
pub(crate) struct Timing {
    begun_at: i64,
    stamped: Vec<(Header, TraceStamp, Span)>,
}

impl<'a> Meters<'a> {
    pub(crate) fn new(stream: String, reporter: &'a Reporter) -> Self {
        Self {
            ahead: Metric::BatchesAhead.counter(&stream),
            given_up: Metric::BatchesGivenUp.counter(&stream),
            conflicts: Metric::Conflicts.counter(&stream),
            transactions: Metric::AppliedTransactions.counter(&stream),
            changes: Metric::AppliedChanges.counter(&stream),
            rows: Metric::LoadedRows.counter(&stream),
            latencies: Latencies::new(&stream),
            stream,
            reporter,
        }
    }

    pub(crate) fn delivered(&self, transactions: u64, changes: u64) {
        self.transactions.add(transactions);
        self.changes.add(changes);
        self.reporter.count(|totals| {
            totals.transactions += transactions;
            totals.changes += changes;
        });
    }

    pub(crate) fn loaded(&self, rows: u64) {
        self.rows.add(rows);
        self.reporter.count(|totals| totals.loaded_rows += rows);
    }

    /// Pieces up to `done` are only read again, after a load.
    pub(crate) fn begin(&self, pieces: &[Piece], done: Position) -> Timing {
        let begun_at = time::now();
        let stamped = pieces.iter().filter_map(|piece| {
            let trace_stamp = **piece.trace_stamp.as_ref().filter(|_| piece.header.position > done)?;
            Some((
                piece.header,
                trace_stamp,
                TraceStage::Apply.span(&self.stream, piece.header, trace_stamp.trace, begun_at),
            ))
        });
        Timing { begun_at, stamped: stamped.collect() }
    }

    /// `done` is how far the stream has come now.
    pub(crate) fn end(&self, Timing { begun_at, stamped }: Timing, done: Position, outcome: &Result<()>) {
        for (header, trace_stamp, span) in stamped {
            if let Err(fault) = outcome {
                span.fail(fault);
            } else if header.position <= done {
                let latency = trace_stamp.latency(header.committed_at, begun_at, time::now());
                self.latencies.record(latency);
                self.reporter.count(|totals| {
                    totals.timed += 1;
                    totals.latency = totals.latency.combined(latency, u64::wrapping_add);
                });
            }
        }
    }
}
