//! Answers a server's call about a volume. A slow caller holds no thread.

use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;
use sandfleet_bus::internal::{VolumeAction, VolumeCall, read_volume_frame, write_volume_answer};
use sandfleet_events::{ApiError, EntryAttributes, ErrorCode, VolumeEntry, excerpt};
use serde::Serialize;
use tokio::io::{AsyncWriteExt, DuplexStream};

use super::files::{Files, Upload, relative};
use super::store::Store;
use super::tree::{cost_of, cost_on_disk};
use super::volume::{Deleted, Volume};

const PIECE_BYTES: usize = 256 << 10;

struct Call {
    volume: Arc<Volume>,
    /// As the caller wrote it.
    text: String,
    server: DuplexStream,
}

/// The stream is there at once, and gets the answers.
pub(crate) fn serve(store: &Store, asked: VolumeCall) -> DuplexStream {
    let (near, server) = tokio::io::duplex(PIECE_BYTES);
    let mut call = Call { volume: store.volume(asked.volume), text: asked.path, server };
    call.volume.count_calls_against(&asked.tenant);
    tokio::spawn(async move {
        // The server notices a broken tunnel itself.
        if call.carry_out(asked.action, asked.volume.store).await.is_ok()
            && call.server.shutdown().await.is_ok()
        {
            // The rest of an upload that was refused must not break the tunnel before the refusal has arrived.
            let _ = tokio::io::copy(&mut call.server, &mut tokio::io::sink()).await;
        }
    });
    near
}

impl Call {
    async fn carry_out(
        &mut self,
        action: VolumeAction,
        store: Option<sandfleet_events::Uid>,
    ) -> io::Result<()> {
        let reached = match action {
            VolumeAction::Remove => self.volume.step(move |volume| volume.check_store(store)).await,
            _ => self.volume.step(move |volume| volume.make_folder(store)).await,
        };
        if let Err(error) = reached {
            let refusal = match error.downcast::<Deleted>() {
                Ok(deleted) => ApiError::not_found(deleted.to_string()),
                Err(error) => ApiError::unavailable(error.to_string()),
            };
            return write_volume_answer(&mut self.server, Err::<(), _>(refusal)).await;
        }
        let path = match relative(&self.text) {
            Ok(path) => path,
            Err(error) => return self.answer("use", Err::<(), _>(error)).await,
        };
        match action {
            VolumeAction::Stat => self.run("find", move |files| files.stat(&path)).await,
            VolumeAction::Read => self.read(path).await,
            VolumeAction::Write { attributes, overwrites, bytes } => {
                let written = self.write(path, attributes, overwrites, bytes).await;
                self.answer("write", written).await
            }
            VolumeAction::List { depth, after, most } => {
                let list = move |files: Files| {
                    files.list(
                        &path,
                        depth,
                        after.as_deref().map(|after| Path::new(after.trim_start_matches('/'))),
                        most,
                    )
                };
                self.run("list", list).await
            }
            VolumeAction::MakeFolder { attributes, parents } => {
                let made = make_folder(&self.volume, path, attributes, parents).await;
                self.answer("make", made).await
            }
            VolumeAction::Change { attributes } => {
                self.run("change", move |files| files.change(&path, attributes)).await
            }
            VolumeAction::Delete => self.run("delete", move |files| files.delete(&path)).await,
            VolumeAction::Measure => {
                let level = self.volume.measure().await;
                let used =
                    level.map(|level| if level.is_unknown() { level.limit_bytes } else { level.used_bytes });
                self.answer("measure", used).await
            }
            VolumeAction::Remove => {
                let removed = self.volume.step(Volume::remove).await;
                self.answer("remove", removed).await
            }
        }
    }

    async fn run<T: Serialize + Send + 'static>(
        &mut self,
        verb: &str,
        work: impl FnOnce(Files) -> io::Result<T> + Send + 'static,
    ) -> io::Result<()> {
        let outcome = self.volume.step(|volume| work(Files::of(volume)?)).await;
        self.answer(verb, outcome).await
    }

    async fn answer(&mut self, verb: &str, outcome: io::Result<impl Serialize + Send>) -> io::Result<()> {
        let answer = outcome.map_err(|error| refusal(verb, &self.text, &error));
        write_volume_answer(&mut self.server, answer).await
    }

    async fn read(&mut self, path: PathBuf) -> io::Result<()> {
        let (entry, file) = match self.volume.step(move |volume| Files::of(volume)?.open(&path)).await {
            Ok((entry, file)) => (entry, Arc::new(file)),
            Err(error) => return self.answer("read", Err::<(), _>(error)).await,
        };
        let bytes = entry.bytes;
        self.answer("read", Ok(entry)).await?;
        for offset in (0..bytes).step_by(PIECE_BYTES) {
            let (file, length) = (Arc::clone(&file), (bytes - offset).min(PIECE_BYTES as u64) as usize);
            let reading = self.volume.step(move |_| {
                let mut piece = vec![0; length];
                file.read_exact_at(&mut piece, offset).map(|()| piece)
            });
            self.server.write_all(&reading.await?).await?;
        }
        Ok(())
    }

    async fn write(
        &mut self,
        path: PathBuf,
        attributes: EntryAttributes,
        overwrites: bool,
        declared_bytes: Option<u64>,
    ) -> io::Result<VolumeEntry> {
        let wanted = path.clone();
        let checking = self.volume.step(move |volume| {
            let files = Files::of(volume)?;
            let replaced = files.replaced(&wanted, overwrites)?.filter(|old| old.st_nlink == 1);
            let folders = files.count_missing(wanted.parent().unwrap_or(&wanted))?;
            Ok((replaced.as_ref().map_or(0, cost_on_disk), folders * cost_of(0)))
        });
        let (freed_bytes, folder_bytes) = checking.await?;
        let cost = |bytes: u64| cost_of(bytes).saturating_add(folder_bytes);
        let mut room = self.volume.reserve(cost(declared_bytes.unwrap_or(0)), freed_bytes).await?;
        let upload = Arc::new(self.volume.step(Upload::begin).await?);

        let receiving = async {
            write_volume_answer(&mut self.server, Ok(())).await?;
            let (mut bytes, mut piece) = (0, Vec::new());
            loop {
                let frame = read_volume_frame(&mut self.server).await?;
                piece.extend(&frame);
                if frame.is_empty() || piece.len() >= PIECE_BYTES {
                    bytes += piece.len() as u64;
                    room.grow_to(cost(bytes)).await?;
                    let (upload, piece) = (Arc::clone(&upload), std::mem::take(&mut piece));
                    self.volume.step(move |_| (&upload.file).write_all(&piece)).await?;
                }
                if frame.is_empty() {
                    return io::Result::Ok(());
                }
            }
        };
        let received = receiving.await;
        let finishing = self.volume.step(move |volume| {
            received?;
            Files::of(volume)?.finish(&upload, &path, attributes, overwrites)
        });
        finishing.await.inspect(|_| room.keep())
    }
}

async fn make_folder(
    volume: &Arc<Volume>,
    path: PathBuf,
    attributes: EntryAttributes,
    parents: bool,
) -> io::Result<VolumeEntry> {
    let wanted = path.clone();
    let missing = volume.step(move |volume| Files::of(volume)?.count_missing(&wanted)).await?;
    let room = volume.reserve(missing * cost_of(0), 0).await?;
    let making = volume.step(move |volume| {
        let files = Files::of(volume)?;
        files.make_folder(&path, attributes, parents)?;
        files.stat(&path)
    });
    making.await.inspect(|_| room.keep())
}

fn refusal(verb: &str, path: &str, error: &io::Error) -> ApiError {
    let errno = Errno::from_io_error(error);
    let (code, why) = match (error.kind(), errno) {
        (_, Some(Errno::XDEV)) => (
            ErrorCode::Invalid,
            "it leads out of the volume, by `..` or by a link: name a path inside, and make links relative"
                .to_owned(),
        ),
        (ErrorKind::NotFound, _) => {
            (ErrorCode::NotFound, "it does not exist, or its folder does not".to_owned())
        }
        (ErrorKind::AlreadyExists, _) => {
            (ErrorCode::AlreadyExists, "it exists: delete it, or use another path".to_owned())
        }
        (ErrorKind::QuotaExceeded | ErrorKind::StorageFull | ErrorKind::FileTooLarge, _) => {
            (ErrorCode::TooLarge, error.to_string())
        }
        (ErrorKind::DirectoryNotEmpty, _) | (_, Some(Errno::AGAIN)) => {
            (ErrorCode::Conflict, "a sandbox is changing it: try again".to_owned())
        }
        (ErrorKind::InvalidInput | ErrorKind::InvalidFilename | ErrorKind::PermissionDenied, _)
        | (_, Some(Errno::NOTDIR | Errno::ISDIR | Errno::LOOP)) => (ErrorCode::Invalid, error.to_string()),
        _ => (ErrorCode::Internal, format!("the shared file system says: {error}")),
    };
    ApiError::new(code, format!("cannot {verb} {}: {why}", excerpt(path)))
}
