//! One log's folder in the bucket.

use sandfleet_blobs::Bucket;
use sandfleet_bus::internal::BusError;

use super::piece::Piece;
use crate::state::Api;

pub(super) struct Folder {
    pub bucket: Bucket,
    path: String,
}

impl Folder {
    /// None if the blob store is JetStream.
    pub fn of(api: &Api) -> Result<Option<Self>, BusError> {
        let Some(bucket) = api.blobs.bucket() else { return Ok(None) };
        let unread = || BusError::Unavailable("this server has not read the log yet".to_owned());
        let log = api.view.log_id().ok_or_else(unread)?;
        Ok(Some(Self { bucket: bucket.clone(), path: format!("{log}/log") }))
    }

    pub fn key(&self, piece: Piece) -> String {
        format!("{}/{piece}", self.path)
    }

    /// Sorted.
    pub async fn pieces(&self) -> Result<Vec<Piece>, BusError> {
        let objects = self.bucket.list(&self.path).await.map_err(unavailable)?;
        let names =
            objects.iter().filter_map(|object| object.key.strip_prefix(&self.path)?.strip_prefix('/'));
        let mut pieces: Vec<_> = names.filter_map(Piece::named).collect();
        pieces.sort();
        Ok(pieces)
    }
}

pub(super) fn unavailable(error: impl ToString) -> BusError {
    BusError::Unavailable(error.to_string())
}
