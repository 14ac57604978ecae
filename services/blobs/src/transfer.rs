//! Whole blobs into and out of any store, verified both ways.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::stream::{self, BoxStream, FuturesUnordered};
use futures::{Stream, StreamExt, TryStreamExt};
use sandfleet_bus::internal::Upload;
use sandfleet_events::{ApiError, Digest};
use sha2::{Digest as _, Sha256};
use tokio::time::timeout;

use crate::errors::{Remedy, damaged};
use crate::store::Store;

/// A transfer has this many pieces in memory.
const PIECES_AT_ONCE: usize = 2;
/// An upload that stands still this long is given up.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

fn digest_of(sum: &Sha256) -> Digest {
    <[u8; 32]>::from(sum.clone().finalize()).into()
}

/// Cuts a body into pieces.
struct Pieces<S> {
    body: S,
    digest: Digest,
    unread: Bytes,
    sum: Sha256,
}

impl<S: Stream<Item = Result<Bytes, ApiError>> + Unpin> Pieces<S> {
    fn refusal(&self, why: &str) -> ApiError {
        ApiError::invalid(format!("blob {:.12} was not stored: {why}", self.digest))
    }

    async fn next(&mut self, bytes: usize) -> Result<Bytes, ApiError> {
        let mut piece = BytesMut::with_capacity(bytes);
        while piece.len() < bytes {
            if self.unread.is_empty() {
                let chunk = timeout(STALL_TIMEOUT, self.body.next()).await;
                let chunk = chunk.map_err(|_| self.refusal("it stopped arriving"))?;
                self.unread = chunk.ok_or_else(|| self.refusal("it broke off"))??;
            }
            let part = self.unread.split_to(self.unread.len().min(bytes - piece.len()));
            self.sum.update(&part);
            piece.extend_from_slice(&part);
        }
        Ok(piece.freeze())
    }
}

/// Fails unless `body` has `bytes` bytes, and the upload's digest. The pieces are then for the caller to delete.
pub(crate) async fn write(
    store: &dyn Store,
    upload: Upload,
    bytes: u64,
    body: impl Stream<Item = Result<Bytes, ApiError>> + Unpin,
) -> Result<(), ApiError> {
    let mut pieces = Pieces { body, digest: upload.digest, unread: Bytes::new(), sum: Sha256::new() };
    let mut puts = FuturesUnordered::new();
    let size = store.piece_bytes();
    for number in 0..bytes.div_ceil(size) {
        if puts.len() >= PIECES_AT_ONCE {
            puts.try_next().await?;
        }
        let mut cutting = std::pin::pin!(pieces.next(size.min(bytes - number * size) as usize));
        let piece = loop {
            tokio::select! {
                piece = &mut cutting => break piece?,
                Some(stored) = puts.next() => stored?,
            }
        };
        puts.push(store.put(upload, number, piece));
    }
    let found = digest_of(&pieces.sum);
    if !pieces.unread.is_empty() {
        return Err(pieces.refusal(&format!("it has over {bytes} bytes")));
    }
    if found != upload.digest {
        return Err(pieces.refusal(&format!("its bytes have the digest {found}: check where they came from")));
    }
    while puts.try_next().await?.is_some() {}
    Ok(())
}

/// `range` is of the whole blob, and lies within one piece.
pub(crate) async fn read_range(
    store: &dyn Store,
    upload: Upload,
    range: Range<u64>,
    remedy: Remedy,
) -> Result<Bytes, ApiError> {
    let number = range.start / store.piece_bytes();
    let start = range.start % store.piece_bytes();
    let wanted = range.end - range.start;
    let found = store.get(upload, number, start..start + wanted).await?;
    check_length(found, wanted, number).map_err(|why| damaged(upload.digest, store.name(), why, remedy))
}

/// Asks for one byte too many, so that an object with more in it is not taken for sound.
async fn read_piece(
    store: &dyn Store,
    upload: Upload,
    number: u64,
    wanted: u64,
    remedy: Remedy,
) -> Result<Bytes, ApiError> {
    let found = store.get(upload, number, 0..wanted + 1).await?;
    check_length(found, wanted, number).map_err(|why| damaged(upload.digest, store.name(), why, remedy))
}

fn check_length(found: Option<Bytes>, wanted: u64, number: u64) -> Result<Bytes, String> {
    let bytes = found.ok_or_else(|| format!("piece {number} is missing"))?;
    match (bytes.len() as u64).cmp(&wanted) {
        Ordering::Equal => Ok(bytes),
        Ordering::Less => Err(format!("piece {number} is short, with {} of {wanted} bytes", bytes.len())),
        Ordering::Greater => Err(format!("piece {number} is long, with over {wanted} bytes")),
    }
}

/// A damaged blob ends with an error in place of its last piece.
pub(crate) fn read(
    store: Arc<dyn Store>,
    upload: Upload,
    bytes: u64,
    remedy: Remedy,
) -> BoxStream<'static, Result<Bytes, ApiError>> {
    let name = store.name().to_owned();
    let size = store.piece_bytes();
    let pieces = stream::iter(0..bytes.div_ceil(size)).map(move |number| {
        let store = Arc::clone(&store);
        async move { read_piece(&*store, upload, number, size.min(bytes - number * size), remedy).await }
    });
    let mut sum = Sha256::new();
    let mut left = bytes;
    let verify = move |piece: Result<Bytes, ApiError>| {
        let piece = piece?;
        sum.update(&piece);
        left -= piece.len() as u64;
        if left == 0 && digest_of(&sum) != upload.digest {
            return Err(damaged(upload.digest, &name, "its bytes have the wrong digest", remedy));
        }
        Ok(piece)
    };
    pieces.buffered(PIECES_AT_ONCE).map(verify).boxed()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Mutex;

    use sandfleet_events::Uid;

    use super::*;
    use crate::store::Call;

    const TEXT: &[u8] = b"ten bytes.";

    /// One upload, in pieces of 4 bytes.
    #[derive(Default)]
    struct Memory(Mutex<BTreeMap<u64, Bytes>>);

    impl Store for Memory {
        fn name(&self) -> &str {
            "memory"
        }

        fn piece_bytes(&self) -> u64 {
            4
        }

        fn put(&self, _: Upload, number: u64, piece: Bytes) -> Call<'_, ()> {
            self.0.lock().unwrap().insert(number, piece);
            Box::pin(async { Ok(()) })
        }

        fn get(&self, _: Upload, number: u64, range: Range<u64>) -> Call<'_, Option<Bytes>> {
            let piece = self.0.lock().unwrap().get(&number).cloned();
            let part =
                piece.map(|piece| piece.slice(range.start as usize..piece.len().min(range.end as usize)));
            Box::pin(std::future::ready(Ok(part)))
        }

        fn uploads(&self) -> Call<'_, Vec<Upload>> {
            unreachable!()
        }

        fn delete(&self, _: Upload) -> Call<'_, ()> {
            unreachable!()
        }
    }

    fn upload() -> Upload {
        Upload { digest: Digest::of(&[TEXT]), id: Uid(1) }
    }

    fn body(bytes: &'static [u8], chunk: usize) -> BoxStream<'static, Result<Bytes, ApiError>> {
        stream::iter(bytes.chunks(chunk).map(|chunk| Ok(Bytes::from_static(chunk)))).boxed()
    }

    #[tokio::test]
    async fn a_blob_comes_back_the_same_however_its_body_was_cut() {
        for chunk in 1..=TEXT.len() {
            let store = Arc::new(Memory::default());
            write(&*store, upload(), 10, body(TEXT, chunk)).await.unwrap();
            let pieces: Vec<_> = read(store, upload(), 10, Remedy::UploadAgain).try_collect().await.unwrap();
            assert_eq!(pieces, ["ten ", "byte", "s."]);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_that_is_wrong_short_long_or_stalled_is_refused() {
        for (body, why) in [
            (body(b"ten bites.", 3), "have the digest"),
            (body(b"ten", 3), "broke off"),
            (body(b"ten bytes..", 11), "over 10 bytes"),
            (stream::pending().boxed(), "stopped arriving"),
        ] {
            let refusal = write(&Memory::default(), upload(), 10, body).await.unwrap_err();
            assert!(refusal.message.contains(why), "{refusal}");
        }
    }

    #[tokio::test]
    async fn a_damaged_blob_never_reads_to_its_end() {
        for (piece, why) in [
            (Some("bite"), "wrong digest"),
            (Some("by"), "short"),
            (Some("bytes"), "long"),
            (None, "missing"),
        ] {
            let store = Arc::new(Memory::default());
            write(&*store, upload(), 10, body(TEXT, 10)).await.unwrap();
            match piece {
                Some(piece) => store.0.lock().unwrap().insert(1, piece.into()),
                None => store.0.lock().unwrap().remove(&1),
            };
            let outcome: Result<Vec<_>, _> =
                read(store, upload(), 10, Remedy::UploadAgain).try_collect().await;
            assert!(outcome.unwrap_err().message.contains(why), "{why}");
        }
    }
}
