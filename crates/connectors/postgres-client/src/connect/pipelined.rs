//! The socket of a driver that has many statements in flight. A liveness probe runs for as long as a reply is owed.

use std::{
    io,
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{
    socket::Stream,
    watch::{LivenessProbe, Watch},
};

const QUERY: u8 = b'Q';
const SYNC: u8 = b'S';
const READY: u8 = b'Z';
/// The server ignores the Sync that came with such a COPY.
const COPY_IN: u8 = b'G';

/// Finds where messages begin in one direction.
#[derive(Default)]
struct Tags {
    header: [u8; 5],
    filled: usize,
    body_left: usize,
}

impl Tags {
    /// How many messages with these tags begin in `bytes`.
    fn count(&mut self, mut bytes: &[u8], tags: [u8; 2]) -> usize {
        let mut found = 0;
        loop {
            let skipped = self.body_left.min(bytes.len());
            self.body_left -= skipped;
            let Some((byte, rest)) = bytes[skipped..].split_first() else { return found };
            self.header[self.filled] = *byte;
            self.filled += 1;
            bytes = rest;
            if self.filled == self.header.len() {
                let [tag, length @ ..] = self.header;
                self.filled = 0;
                self.body_left = (u32::from_be_bytes(length) as usize).saturating_sub(length.len());
                found += usize::from(tags.contains(&tag));
            }
        }
    }
}

pub(super) struct Pipelined {
    stream: Box<dyn Stream>,
    /// Set between two statements, once the backend is known. Counting starts there.
    watch: Arc<OnceLock<Watch>>,
    sent: Tags,
    received: Tags,
    owed: usize,
    probe: LivenessProbe,
}

impl Pipelined {
    pub(crate) fn new(stream: Box<dyn Stream>, watch: Arc<OnceLock<Watch>>) -> Self {
        Self {
            stream,
            watch,
            sent: Tags::default(),
            received: Tags::default(),
            owed: 0,
            probe: LivenessProbe::default(),
        }
    }
}

impl AsyncRead for Pipelined {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let before = buffer.filled().len();
        let read = Pin::new(&mut this.stream).poll_read(context, buffer);
        if read.is_pending() {
            return this.probe.poll(this.watch.get().filter(|_| this.owed > 0), context).map(Err);
        }
        if this.watch.get().is_some() {
            this.owed = this.owed.saturating_sub(this.received.count(&buffer.filled()[before..], [READY, COPY_IN]));
            this.probe.reset();
        }
        read
    }
}

impl AsyncWrite for Pipelined {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let written = Pin::new(&mut this.stream).poll_write(context, bytes);
        if let (Poll::Ready(Ok(length)), Some(_)) = (&written, this.watch.get()) {
            this.owed += this.sent.count(&bytes[..*length], [QUERY, SYNC]);
            this.probe.reset();
        }
        // The driver reads before it writes, so only this has the task woken for the first probe.
        let is_waiting = this.owed > 0 || written.is_pending();
        match this.probe.poll(this.watch.get().filter(|_| is_waiting), context) {
            Poll::Ready(error) => Poll::Ready(Err(error)),
            Poll::Pending => written,
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_counted_however_they_are_cut() {
        let bytes = b"Q\0\0\0\x09SQSQ\0d\0\0\0\x05QS\0\0\0\x04";
        for size in 1..=bytes.len() {
            let mut tags = Tags::default();
            assert_eq!(bytes.chunks(size).map(|chunk| tags.count(chunk, [QUERY, SYNC])).sum::<usize>(), 2);
        }
    }
}
