//! What is written in one go: whole transactions, or parts of a large one.

use millrace_batch::dependencies::Footprint;
use millrace_model::{Budget, Change, Reservation, report::Orders};
use millrace_wire::Piece;
use tokio::sync::OnceCell;

pub(crate) struct Batch {
    pub pieces: Vec<Piece>,
    /// The memory that the batch takes while it is written.
    pub weight: usize,
    reservation: Reservation,
    /// Worked out by the first later batch that needs it.
    pub footprint: OnceCell<Footprint>,
}

/// Frames are cut well below this, so only a large row makes a piece so large.
const LARGE_PIECE: usize = 3 << 19;

/// Each byte is in a frame and in a statement; each change and each value is in several lists.
pub(crate) fn weight(piece: &Piece) -> usize {
    // A large row cannot be sent in slices, so every buffer on its way grows to hold it.
    let bytes = if piece.size() > LARGE_PIECE { 6 * piece.size() } else { 5 * piece.size() / 2 };
    size_of::<Piece>() + bytes + 260 * piece.change_count + 28 * piece.value_count
}

/// Whether the piece is a whole transaction that needs no treatment of its own.
pub(crate) fn is_plain(piece: &Piece, orders: &Orders) -> bool {
    let sequence = piece.header.sequence;
    piece.first && piece.last && !piece.has_signal && orders.force != Some(sequence) && !orders.skip.contains(&sequence)
}

/// Whether the two can be committed together as plain transactions.
pub(crate) fn follows(previous: &Piece, next: &Piece, orders: &Orders) -> bool {
    is_plain(previous, orders) && is_plain(next, orders) && next.header.sequence == previous.header.sequence + 1
}

impl Batch {
    pub(crate) fn new(first: Piece, reservation: Reservation) -> Self {
        Self { weight: weight(&first), pieces: vec![first], reservation, footprint: OnceCell::new() }
    }

    pub(crate) fn first(&self) -> &Piece {
        &self.pieces[0]
    }

    pub(crate) fn last(&self) -> &Piece {
        &self.pieces[self.pieces.len() - 1]
    }

    /// Whether `next` belongs here, and memory for it has been found.
    pub(crate) fn make_room(&mut self, next: &Piece, orders: &Orders, heaviest: usize, memory: &Budget) -> bool {
        let belongs = !self.last().last && !next.first || follows(self.last(), next, orders);
        let weight = self.weight + weight(next);
        belongs && weight <= heaviest && memory.try_grow(&mut self.reservation, weight)
    }

    /// The connection that writes such a row keeps buffers of its size.
    pub(crate) fn has_large_row(&self) -> bool {
        self.pieces.iter().any(|piece| piece.size() > LARGE_PIECE)
    }

    pub(crate) fn push(&mut self, next: Piece) {
        self.weight += weight(&next);
        self.pieces.push(next);
    }

    /// The batch's changes to `tables`, which are ascending.
    pub(crate) fn changes(&self, tables: &[u32]) -> Vec<Change<'_>> {
        let mut changes = Vec::with_capacity(self.pieces.iter().map(|piece| piece.change_count).sum());
        changes.extend(
            self.pieces
                .iter()
                .flat_map(Piece::changes)
                .filter(|change| tables.binary_search(&change.schema.table).is_ok()),
        );
        changes
    }
}
