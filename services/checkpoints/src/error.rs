//! Why stored bytes cannot be used.

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("its bytes are not those that were stored")]
    Damaged,
    #[error("it has format {0}, which only a later release of sandfleet can read: upgrade this worker")]
    LaterFormat(u8),
    #[error("its manifest {0}")]
    Manifest(&'static str),
}

impl From<bytes::TryGetError> for FormatError {
    fn from(_: bytes::TryGetError) -> Self {
        Self::Manifest("is cut short")
    }
}
