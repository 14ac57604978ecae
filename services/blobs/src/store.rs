//! The one interface for stored bytes.

use std::ops::Range;

use bytes::Bytes;
use futures::future::BoxFuture;
use sandfleet_bus::internal::Upload;
use sandfleet_events::ApiError;

pub type Call<'a, T> = BoxFuture<'a, Result<T, ApiError>>;

/// Keeps the pieces of uploads. Every call is safe to repeat, and has a deadline.
pub trait Store: Send + Sync {
    /// What messages call the store.
    fn name(&self) -> &str;

    /// The size of every piece but an upload's last.
    fn piece_bytes(&self) -> u64;

    fn put(&self, upload: Upload, number: u64, piece: Bytes) -> Call<'_, ()>;

    /// As much of `range` as the piece has. None if there is no such piece.
    fn get(&self, upload: Upload, number: u64, range: Range<u64>) -> Call<'_, Option<Bytes>>;

    /// Finished or not.
    fn uploads(&self) -> Call<'_, Vec<Upload>>;

    /// A seal that names the upload must be broken first.
    fn delete(&self, upload: Upload) -> Call<'_, ()>;
}
