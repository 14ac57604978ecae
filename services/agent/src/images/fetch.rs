//! Downloads a blob from the servers, piece by piece.

use std::fs::File;
use std::io::{Seek, Write};
use std::time::Duration;

use anyhow::{bail, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use sandfleet_bus::internal::{Bus, PIECE_BYTES, PieceRequest};
use sandfleet_events::{Digest, ErrorCode, WorkerId};
use sandfleet_images::Hashing;
use tokio::task::spawn_blocking;

/// No more than this is ever ahead of an order on the agent's connection, for each download.
const PIECES_AT_ONCE: usize = 2;
/// They outlast the loss of a server or of a NATS node.
const ATTEMPTS: u32 = 10;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Link {
    pub bus: Bus,
    pub worker: WorkerId,
}

impl Link {
    /// Gives `file` back verified and rewound. A blob of unknown size must fit one piece.
    pub async fn download(&self, digest: Digest, bytes: Option<u64>, file: File) -> anyhow::Result<File> {
        let numbers = 0..bytes.map_or(1, |bytes| bytes.div_ceil(PIECE_BYTES as u64));
        let pieces = futures::stream::iter(numbers).map(|number| self.piece(PieceRequest { digest, number }));
        let (mut pieces, mut written) = (pieces.buffered(PIECES_AT_ONCE), Hashing::new(file));
        while let Some(piece) = pieces.try_next().await? {
            written = spawn_blocking(move || written.write_all(&piece).map(|()| written)).await??;
        }
        ensure!(
            written.digest() == digest,
            "blob {digest:.12} is damaged in the store: add the template again"
        );
        let mut file = written.into_inner();
        file.rewind()?;
        Ok(file)
    }

    async fn piece(&self, request: PieceRequest) -> anyhow::Result<Bytes> {
        let mut why = String::new();
        for _ in 0..ATTEMPTS {
            why = match self.bus.ask_for_piece(&self.worker, request).await {
                Ok(Ok(piece)) => return Ok(piece),
                Ok(Err(refusal)) if refusal.code == ErrorCode::NotFound => bail!(refusal),
                Ok(Err(refusal)) => refusal.message,
                Err(error) => error.to_string(),
            };
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        bail!(why)
    }
}
