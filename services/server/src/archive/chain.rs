//! Which pieces make up a log's history. A deposed leader may have left others that overlap them, and a log that
//! lost its end others that it no longer agrees with.

use std::fmt;

use sandfleet_bus::internal::{BusError, EventLog};
use sandfleet_events::frame::Frame;

use super::piece::{Piece, PieceKind};

#[derive(Debug, PartialEq)]
pub struct MissingPiece {
    first_index: u64,
    last_index: u64,
}

impl MissingPiece {
    /// What `pieces` lack right before the event `index`.
    pub fn before(index: u64, pieces: &[Piece]) -> Self {
        let last_index = index.saturating_sub(1);
        let ends = pieces.iter().map(|piece| piece.last_index).filter(|&end| end < last_index);
        Self { first_index: ends.max().unwrap_or(0) + 1, last_index }
    }
}

impl fmt::Display for MissingPiece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first_index, last_index } = self;
        write!(
            f,
            "the archive lacks events {first_index} to {last_index}, \
             from the piece whose name starts with {first_index:016}"
        )
    }
}

impl std::error::Error for MissingPiece {}

/// The first of `pieces` whose last frame the log still has, with that frame.
pub async fn first_in_log(log: &EventLog, pieces: Vec<Piece>) -> Result<Option<(Piece, Frame)>, BusError> {
    let kept = log.sequence_range().await?;
    for piece in pieces {
        if kept.contains(&piece.last_sequence)
            && let Some(frame) = log.entry(piece.last_sequence).await?.and_then(|entry| entry.frame.ok())
            && piece.ends_with(&frame)
        {
            return Ok(Some((piece, frame)));
        }
    }
    Ok(None)
}

/// The pieces that lead up to `last`, oldest first, from the one that has the event `from` or from a snapshot.
/// `pieces` must be sorted.
pub fn chain_to(last: Piece, pieces: &[Piece], from: u64) -> Result<Vec<Piece>, MissingPiece> {
    let mut chain = vec![last];
    let mut oldest = last;
    while oldest.kind == PieceKind::Frames && oldest.first_index > from {
        let earlier = &pieces[..pieces.partition_point(|piece| piece.last_index < oldest.first_index)];
        // Of two that end alike, frames sort after a snapshot, and so are preferred.
        let mut adjoining =
            earlier.iter().rev().take_while(|piece| piece.last_index + 1 == oldest.first_index);
        let before = adjoining.find(|piece| piece.hash == oldest.previous);
        oldest = *before.ok_or_else(|| MissingPiece::before(oldest.first_index, pieces))?;
        chain.push(oldest);
    }
    chain.reverse();
    Ok(chain)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On the main branch, a frame's hash is its last index.
    fn frames(first_index: u64, last_index: u64) -> Piece {
        let previous = first_index - 1;
        Piece {
            first_index,
            last_index,
            kind: PieceKind::Frames,
            last_sequence: 0,
            previous,
            hash: last_index,
        }
    }

    fn chain(mut pieces: Vec<Piece>, from: u64) -> Result<Vec<Piece>, MissingPiece> {
        pieces.sort();
        chain_to(pieces[pieces.len() - 1], &pieces, from)
    }

    #[test]
    fn a_chain_passes_over_overlaps_and_other_branches() {
        let main = vec![frames(1, 10), frames(11, 20), frames(21, 30)];
        let all = [main.clone(), vec![frames(11, 15), Piece { hash: 99, ..frames(11, 20) }]].concat();
        assert_eq!(chain(all.clone(), 1).unwrap(), main);
        assert_eq!(chain(all, 15).unwrap(), main[1..]);
    }

    #[test]
    fn a_gap_is_named_unless_a_snapshot_stands_for_it() {
        let gap = |first_index, last_index| Err(MissingPiece { first_index, last_index });
        assert_eq!(chain(vec![frames(1, 10), frames(21, 30)], 1), gap(11, 20));
        assert_eq!(chain(vec![frames(21, 30)], 1), gap(1, 20));
        let snapshot = Piece { kind: PieceKind::Snapshot, ..frames(1, 20) };
        assert_eq!(
            chain(vec![frames(1, 10), snapshot, frames(21, 30)], 1),
            Ok(vec![snapshot, frames(21, 30)])
        );
    }
}
