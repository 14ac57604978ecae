//! `sandfleet sandbox cp`

use std::fs;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use clap::Args;
use futures::{Stream, TryStreamExt};
use http_body_util::{BodyExt, StreamBody};
use hyper::Method;
use hyper::body::Frame;
use hyper::header::CONTENT_TYPE;
use sandfleet_events::{ApiError, SandboxId};
use sandfleet_guest_protocol::filesystem::{AtPath, FileType, OneEntry};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use crate::client::{Call, Client, OtherStatus, accepted};
use crate::{output, stdio};

const PIECE_BYTES: usize = 256 << 10;

#[derive(Args)]
#[command(
    after_help = "As with cp -r, the source goes inside the target if that is a folder, or ends with /.\n\
                        Links stay links. Write ./a:b for a local name with a colon."
)]
pub struct Options {
    /// ID:PATH, a local path, or - for standard input
    source: Place,
    /// ID:PATH, a local path, or - for standard output
    target: Place,
    /// Whose home a relative path starts from, and who owns what is written [default: the sandbox's user]
    #[arg(long)]
    user: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
enum Place {
    Standard,
    Local(PathBuf),
    Inside(SandboxId, String),
}

impl FromStr for Place {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        Ok(match text.split_once(':').filter(|(id, _)| !id.contains('/')) {
            Some((id, path)) => {
                Self::Inside(id.parse()?, if path.is_empty() { "." } else { path }.to_owned())
            }
            None if text == "-" => Self::Standard,
            None => Self::Local(text.into()),
        })
    }
}

struct Remote<'a> {
    client: &'a Client,
    id: SandboxId,
    user: Option<String>,
}

pub async fn run(client: &Client, Options { source, target, user }: Options) -> anyhow::Result<()> {
    let remote = |id| Remote { client, id, user };
    match (source, target) {
        (Place::Standard, Place::Inside(id, path)) => {
            let pieces = futures::stream::try_unfold((), async |()| {
                let bytes = stdio::read_stdin(PIECE_BYTES).await?;
                Ok((!bytes.is_empty()).then(|| (bytes.into(), ())))
            });
            remote(id).put("files", &path, pieces).await
        }
        (Place::Inside(id, path), Place::Standard) => {
            let mut pieces = remote(id).get("files", &path).await?;
            while let Some(piece) = pieces.try_next().await? {
                stdio::write_all(rustix::stdio::stdout(), piece.into()).await?;
            }
            Ok(())
        }
        (Place::Local(local), Place::Inside(id, path)) => upload(&remote(id), local, &path).await,
        (Place::Inside(id, path), Place::Local(local)) => download(&remote(id), &path, local).await,
        _ => bail!("exactly one side must be in a sandbox: write it as ID:PATH"),
    }
}

impl Remote<'_> {
    fn call(&self, method: Method, route: &str, path: &str) -> Call {
        Call::new(method, format_args!("sandboxes/{}/{route}", self.id))
            .with("path", [path])
            .with("user", &self.user)
    }

    async fn get(
        &self,
        route: &str,
        path: &str,
    ) -> anyhow::Result<impl Stream<Item = io::Result<Bytes>> + Unpin + use<>> {
        let body = self.client.open(&self.call(Method::GET, route, path)).await?;
        Ok(body.into_data_stream().map_err(|_| io::Error::other("the copy broke off: try again")))
    }

    async fn put(
        &self,
        route: &str,
        path: &str,
        pieces: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> anyhow::Result<()> {
        let call = self.call(Method::PUT, route, path);
        let answer = self.client.send(&call, |mut request| {
            request.headers_mut().remove(CONTENT_TYPE);
            request.map(|_| StreamBody::new(pieces.map_ok(Frame::data)))
        });
        accepted(answer.await?).await.map(drop)
    }

    async fn is_folder(&self, path: &str) -> anyhow::Result<bool> {
        let call = Call::post(
            format_args!("sandboxes/{}/filesystem/Stat", self.id),
            &AtPath { path: path.to_owned() },
        );
        match self.client.call::<OneEntry>(&call.with("user", &self.user)).await {
            Err(error) if error.is::<OtherStatus>() => Ok(false),
            answer => Ok(answer?.entry.kind == FileType::Directory),
        }
    }
}

/// None for a path such as `.` or `a/.`, which stands for what is in the folder.
fn own_name(path: &Path) -> Option<PathBuf> {
    let is_contents = path.as_os_str().as_encoded_bytes().ends_with(b"/.") || path == "~";
    path.file_name().filter(|_| !is_contents).map(PathBuf::from)
}

async fn upload(remote: &Remote<'_>, local: PathBuf, path: &str) -> anyhow::Result<()> {
    let cannot_read = format!("cannot read {}", local.display());
    let is_folder = local.metadata().context(cannot_read.clone())?.is_dir();
    let (folder, name) = match own_name(&local) {
        None => (path, ".".into()),
        Some(name) if path.ends_with('/') || remote.is_folder(path).await? => (path, name),
        Some(_) => match path.rsplit_once('/') {
            Some((folder, name)) => (&path[..folder.len() + 1], name.into()),
            None => (".", path.into()),
        },
    };
    let (near, far) = tokio::io::duplex(PIECE_BYTES);
    let far = SyncIoBridge::new(far);
    let bar = output::byte_progress("copying");
    let packing = tokio::task::spawn_blocking(move || {
        let mut archive = tar::Builder::new(BufWriter::with_capacity(PIECE_BYTES, bar.wrap_write(far)));
        archive.follow_symlinks(false);
        archive.sparse(false);
        match is_folder {
            true => archive.append_dir_all(name, local),
            false => archive.append_file(name, &mut fs::File::open(local)?),
        }?;
        archive.into_inner()?.flush()
    });
    let (sent, packed) =
        tokio::join!(remote.put("archive", folder, ReaderStream::with_capacity(near, PIECE_BYTES)), packing);
    match packed? {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).context(cannot_read),
        _ => sent,
    }
}

async fn download(remote: &Remote<'_>, path: &str, local: PathBuf) -> anyhow::Result<()> {
    let is_into = local.is_dir() || local.as_os_str().as_encoded_bytes().ends_with(b"/");
    let target =
        own_name(Path::new(path)).filter(|_| is_into).map_or_else(|| local.clone(), |name| local.join(name));
    let archive = SyncIoBridge::new(StreamReader::new(remote.get("archive", path).await?));
    let archive = output::byte_progress("copying").wrap_read(archive);
    let is_root = Path::new(path) == "/";
    let unpacked = tokio::task::spawn_blocking(move || unpack(archive, &target, is_root)).await?;
    unpacked.with_context(|| format!("cannot copy to {}", local.display()))
}

/// The sandbox chooses the archive's names and links. So it is unpacked apart, and only then moved to `target`.
fn unpack(archive: impl Read, target: &Path, is_root: bool) -> anyhow::Result<()> {
    let beside = if target.is_dir() { Some(target) } else { target.parent().filter(|parent| *parent != "") };
    let beside = beside.unwrap_or(Path::new("."));
    fs::create_dir_all(beside)?;
    let staging = tempfile::Builder::new().prefix(".sandfleet-cp").tempdir_in(beside)?;
    let unpacked = staging.path().join("unpacked");
    let mut archive = tar::Archive::new(archive);
    archive.unpack(&unpacked)?;
    // A stream that broke between two entries shows only at its end.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    if is_root {
        return Ok(merge(&unpacked, target)?);
    }
    let tops = fs::read_dir(&unpacked)?.take(2).collect::<io::Result<Vec<_>>>()?;
    ensure!(tops.len() == 1, "the sandbox sent other files than were asked for");
    Ok(merge(&tops[0].path(), target)?)
}

/// Follows no link, on either side.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    if !(from.symlink_metadata()?.is_dir() && to.symlink_metadata().is_ok_and(|to| to.is_dir())) {
        return fs::rename(from, to);
    }
    fs::read_dir(from)?
        .try_for_each(|entry| entry.and_then(|entry| merge(&entry.path(), &to.join(entry.file_name()))))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An entry with a target is a link.
    fn archive(entries: &[(&str, Option<&Path>)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (name, target) in entries {
            let mut header = tar::Header::new_gnu();
            header.set_size(0);
            header.set_mode(0o644);
            match target {
                Some(target) => {
                    header.set_entry_type(tar::EntryType::Symlink);
                    archive.append_link(&mut header, name, target)
                }
                None => archive.append_data(&mut header, name, io::empty()),
            }
            .unwrap();
        }
        archive.into_inner().unwrap()
    }

    #[test]
    fn a_sandbox_writes_nowhere_but_the_target() {
        let folder = tempfile::tempdir().unwrap();
        let target = folder.path().join("target");
        let outside = folder.path().join("outside");
        fs::create_dir(&outside).unwrap();
        let copy = |entries: &[_]| unpack(&archive(entries)[..], &target, false);
        assert!(copy(&[("a", None), (".bashrc", None)]).is_err());
        assert!(copy(&[("a/link", Some(&outside)), ("a/link/file", None)]).is_err());
        assert!(!target.exists());
        copy(&[("any-name/link", Some(&outside))]).unwrap();
        assert!(copy(&[("a/link/file", None)]).is_err(), "a later copy does not follow the link");
        assert_eq!((outside.read_dir().unwrap().count(), folder.path().read_dir().unwrap().count()), (0, 2));
    }

    #[test]
    fn a_colon_names_a_sandbox_unless_a_slash_comes_first() {
        let inside = |path: &str| Place::Inside("a".parse().unwrap(), path.to_owned());
        let expected = [inside("/b:c"), inside("."), Place::Local("./a:b".into()), Place::Standard];
        assert_eq!(["a:/b:c", "a:", "./a:b", "-"].map(|text| text.parse::<Place>().unwrap()), expected);
    }
}
