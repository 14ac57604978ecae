//! The log's archive in S3. The leader writes it ahead of any trim, and every server passes it on to auditors.

mod chain;
mod folder;
mod piece;
mod remote;
mod serve;
mod writer;

pub use chain::{MissingPiece, chain_to, first_in_log};
pub use piece::{Piece, PieceKind};
pub use remote::RemoteArchive;
pub(crate) use serve::serve;
pub(crate) use writer::Archiver;
