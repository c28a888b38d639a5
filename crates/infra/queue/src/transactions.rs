//! A log or stream queue, read as transactions.

use futures_util::FutureExt;
use millrace_model::{Cursor, Position, Result};
use millrace_wire::{Event, Reader};

use crate::{Message, Messages, Queues};

pub struct TransactionReader {
    queue: String,
    messages: Box<dyn Messages>,
    reader: Reader,
    /// The cursor that reading began at, until the first event after it is found.
    start: Option<Cursor>,
}

impl TransactionReader {
    pub async fn open(queues: &dyn Queues, queue: &str, cursor: Cursor) -> Result<Self> {
        let messages = queues.read(queue, cursor.offset).await?;
        let start = Some(cursor).filter(|cursor| cursor.offset > 0 && cursor.at > Position::default());
        Ok(Self { queue: queue.to_owned(), messages, reader: Reader::new(cursor), start })
    }

    /// Waits until an event is here. Cancelling it loses nothing.
    pub async fn ready(&mut self) -> Result<()> {
        while self.reader.peek().is_none() {
            let message = self.messages.next().await?;
            self.receive(&message)?;
        }
        Ok(())
    }

    /// Waits for an event. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<Event> {
        self.ready().await?;
        Ok(self.pop().expect("an event is here"))
    }

    /// The next event, if it is already here. Never waits.
    pub fn peek(&mut self) -> Result<Option<&Event>> {
        if self.reader.peek().is_none() {
            self.ready().now_or_never().transpose()?;
        }
        Ok(self.reader.peek())
    }

    /// Takes the event that [`TransactionReader::peek`] has shown.
    pub fn pop(&mut self) -> Option<Event> {
        self.reader.pop()
    }

    fn receive(&mut self, message: &Message) -> Result<()> {
        let Err(unreadable) = self.reader.push(message.offset, &message.payload) else { return self.rewind_on_gap() };
        if let Some(fault) = unreadable.fault() {
            return Err(fault);
        }
        tracing::warn!("message {} in the queue {} is damaged or not Millrace's", message.offset, self.queue);
        Ok(())
    }

    /// A broker that has lost its newest messages, or a topic, gives their offsets again. What seems
    /// to be missing may then lie before the cursor, so the queue is read from its start before a gap counts.
    fn rewind_on_gap(&mut self) -> Result<()> {
        if let Some(start) = self.start.take_if(|_| self.reader.peek().is_some())
            && matches!(self.reader.peek(), Some(Event::Gap { .. }))
        {
            tracing::info!("the queue {} does not go on from {}, and is read from its start", self.queue, start.at);
            self.messages.rewind()?;
            self.reader = Reader::new(Cursor { offset: 0, ..start });
        }
        Ok(())
    }
}
