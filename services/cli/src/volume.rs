//! `sandfleet volume`

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use clap::Subcommand;
use futures::{Stream, TryStreamExt};
use http_body_util::{BodyExt, StreamBody};
use hyper::Method;
use hyper::body::Frame;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE};
use sandfleet_events::{
    ApiError, EntryKind, ErrorCode, NewVolume, Volume, VolumeEntry, VolumeMount, VolumeName, VolumeUsage,
};
use serde::de::IgnoredAny;
use tokio_util::io::ReaderStream;

use crate::arguments::Global;
use crate::client::{Call, Client, accepted, has_code, read_json};
use crate::output::{self, Shown, or_empty, relative};
use crate::stdio;

const PIECE_BYTES: usize = 256 << 10;
const ALL_LEVELS: u32 = 128;

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// Create an empty volume
    Create {
        name: VolumeName,
        /// What its files may take [default: 10240, or what is left of the tenant's quota]
        #[arg(long, value_name = "N")]
        size_mib: Option<u32>,
    },
    /// List volumes
    List,
    /// Show a volume
    Get { name: VolumeName },
    /// Measure what a volume's files take
    Usage { name: VolumeName },
    /// Delete a volume that no live sandbox has, with all its files
    Delete { name: VolumeName },
    /// List a folder of a volume
    Ls {
        #[arg(value_name = "NAME[:PATH]", value_parser = in_volume)]
        folder: InVolume,
        /// Also list what is in its folders
        #[arg(long, short)]
        recursive: bool,
    },
    /// Copy a file or a folder to or from a volume, with no sandbox
    #[command(
        after_help = "As with cp -r, the source goes inside the target if that is a folder, or ends with /.\n\
                            Links are left out. Write ./a:b for a local name with a colon."
    )]
    Cp {
        /// NAME:PATH, a local path, or - for standard input
        source: String,
        /// NAME:PATH, a local path, or - for standard output
        target: String,
    },
    /// Make a folder in a volume, and those above it
    Mkdir {
        #[arg(value_name = "NAME:PATH", value_parser = in_volume)]
        folder: InVolume,
    },
    /// Delete a file of a volume, or a folder with all that is in it
    Rm {
        #[arg(value_name = "NAME:PATH", value_parser = in_volume)]
        file: InVolume,
    },
}

#[derive(Clone)]
pub struct InVolume {
    name: VolumeName,
    path: PathBuf,
}

fn in_volume(text: &str) -> Result<InVolume, ApiError> {
    let (name, path) = text.split_once(':').unwrap_or((text, ""));
    Ok(InVolume { name: name.parse()?, path: path.into() })
}

/// Reads `NAME:PATH`, with `:ro` or `:rw` after it.
pub fn mount(text: &str) -> Result<VolumeMount, ApiError> {
    let malformed = || ApiError::invalid("write NAME:PATH, or NAME:PATH:ro, such as data:/data");
    let (name, rest) = text.split_once(':').ok_or_else(malformed)?;
    let (path, read_only) = match rest.split_once(':') {
        None => (rest, false),
        Some((path, access @ ("ro" | "rw"))) => (path, access == "ro"),
        Some(_) => return Err(malformed()),
    };
    Ok(VolumeMount::new(name.parse()?, path, read_only))
}

pub async fn run(global: &Global, command: VolumeCommand) -> anyhow::Result<()> {
    let client = global.client()?;
    let show = async |call: Call| anyhow::Ok(output::one(global, &client.call::<Volume>(&call).await?)?);
    match command {
        VolumeCommand::Create { name, size_mib } => {
            show(Call::post("volumes", &NewVolume::new(name, size_mib))).await?
        }
        VolumeCommand::List => output::list::<Volume>(global, &client.all(&Call::get("volumes")).await?)?,
        VolumeCommand::Get { name } => show(Call::get(format_args!("volumes/{name}"))).await?,
        VolumeCommand::Usage { name } => {
            let usage: VolumeUsage =
                read_json(client.open(&Call::get(format_args!("volumes/{name}/usage"))).await?).await?;
            output::one(global, &usage)?;
        }
        VolumeCommand::Delete { name } => {
            show(Call::delete(format_args!("volumes/{name}"))).await?;
            output::note(format_args!("volume {name} is deleted"));
        }
        VolumeCommand::Ls { folder, recursive } => {
            let call = folder.call(Method::GET, "folders")?.with("depth", recursive.then_some(ALL_LEVELS));
            output::list::<VolumeEntry>(global, &client.all(&call).await?)?;
        }
        VolumeCommand::Cp { source, target } => copy(&client, &source, &target).await?,
        VolumeCommand::Mkdir { folder } => {
            output::one(global, &client.call::<VolumeEntry>(&folder.call(Method::POST, "folders")?).await?)?;
        }
        // A large folder takes longer than an ordinary call may.
        VolumeCommand::Rm { file } => drop(client.open(&file.call(Method::DELETE, "files")?).await?),
    }
    Ok(())
}

impl InVolume {
    fn call(&self, method: Method, route: &str) -> anyhow::Result<Call> {
        let path = self.path.to_str().with_context(|| format!("{:?} is not UTF-8: rename it", self.path))?;
        Ok(Call::new(method, format_args!("volumes/{}/{route}", self.name)).with("path", [path]))
    }

    fn join(&self, name: impl AsRef<Path>) -> Self {
        Self { name: self.name.clone(), path: self.path.join(name) }
    }

    async fn stat(&self, client: &Client) -> anyhow::Result<VolumeEntry> {
        client.call(&self.call(Method::GET, "stat")?).await
    }

    async fn get(
        &self,
        client: &Client,
    ) -> anyhow::Result<impl Stream<Item = io::Result<Bytes>> + Unpin + use<>> {
        let body = client.open(&self.call(Method::GET, "files")?).await?;
        Ok(body.into_data_stream().map_err(|_| io::Error::other("the copy broke off: try again")))
    }

    async fn put(
        &self,
        client: &Client,
        local: Option<&fs::Metadata>,
        pieces: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> anyhow::Result<()> {
        let call = self
            .call(Method::PUT, "files")?
            .with("mode", local.map(|file| file.permissions().mode() & 0o777));
        let answer = client.send(&call, |mut request| {
            request.headers_mut().remove(CONTENT_TYPE);
            // With its length, a file that cannot fit is refused before it is sent.
            request
                .headers_mut()
                .extend(local.filter(|file| file.is_file()).map(|file| (CONTENT_LENGTH, file.len().into())));
            request.map(|_| StreamBody::new(pieces.map_ok(Frame::data)))
        });
        accepted(answer.await?).await.map(drop)
    }
}

async fn copy(client: &Client, source: &str, target: &str) -> anyhow::Result<()> {
    let inside = |text: &str| {
        let is_inside = text.split_once(':').is_some_and(|(name, _)| !name.contains('/'));
        is_inside.then(|| in_volume(text)).transpose()
    };
    match (inside(source)?, inside(target)?) {
        (None, Some(file)) if source == "-" => {
            let pieces = futures::stream::try_unfold((), async |()| {
                let bytes = stdio::read_stdin(PIECE_BYTES).await?;
                Ok((!bytes.is_empty()).then(|| (bytes.into(), ())))
            });
            file.put(client, None, pieces).await
        }
        (Some(file), None) if target == "-" => {
            let mut pieces = file.get(client).await?;
            while let Some(piece) = pieces.try_next().await? {
                stdio::write_all(rustix::stdio::stdout(), piece.into()).await?;
            }
            Ok(())
        }
        (None, Some(place)) => {
            let is_folder = match place.stat(client).await {
                Err(error) if has_code(&error, ErrorCode::NotFound) => target.ends_with('/'),
                found => found?.kind == EntryKind::Folder,
            };
            let own_name = name_of(source).filter(|_| is_folder);
            upload(client, source.into(), own_name.map_or_else(|| place.clone(), |name| place.join(name)))
                .await
        }
        (Some(place), None) => {
            let own_name = place
                .path
                .to_str()
                .and_then(name_of)
                .filter(|_| target.ends_with('/') || Path::new(target).is_dir());
            let local = own_name.map_or_else(|| target.into(), |name| Path::new(target).join(name));
            download(client, &place, &local).await
        }
        _ => bail!("exactly one side must be in a volume: write it as NAME:PATH"),
    }
}

/// None for a path such as `.` or `a/.`, which stands for what is in the folder.
fn name_of(path: &str) -> Option<&Path> {
    Path::new(path).file_name().filter(|_| !path.ends_with("/.")).map(Path::new)
}

async fn upload(client: &Client, top: PathBuf, place: InVolume) -> anyhow::Result<()> {
    let cannot_read = |path: &Path| format!("cannot read {}", path.display());
    let mut left = vec![(fs::metadata(&top).with_context(|| cannot_read(&top))?, top, place)];
    while let Some((metadata, local, place)) = left.pop() {
        if !metadata.is_dir() {
            let file = tokio::fs::File::open(&local).await.with_context(|| cannot_read(&local))?;
            place.put(client, Some(&metadata), ReaderStream::with_capacity(file, PIECE_BYTES)).await?;
            continue;
        }
        client.call::<IgnoredAny>(&place.call(Method::POST, "folders")?).await?;
        for entry in fs::read_dir(&local).with_context(|| cannot_read(&local))? {
            let entry = entry?;
            match entry.metadata()? {
                inner if inner.is_dir() || inner.is_file() => {
                    left.push((inner, entry.path(), place.join(entry.file_name())))
                }
                _ => leave_out(entry.path().display()),
            }
        }
    }
    Ok(())
}

fn leave_out(path: impl std::fmt::Display) {
    output::note(format_args!("{path} is left out, since it is no file or folder"));
}

async fn download(client: &Client, place: &InVolume, local: &Path) -> anyhow::Result<()> {
    let top = place.stat(client).await?;
    if top.kind != EntryKind::Folder {
        return download_file(client, place, top.mode, local).await;
    }
    let make = |folder: &Path| {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))
    };
    make(local)?;
    for entry in client
        .all::<VolumeEntry>(&place.call(Method::GET, "folders")?.with("depth", [ALL_LEVELS]))
        .await?
        .items
    {
        let name = Path::new(&entry.path).strip_prefix(&top.path).unwrap_or(Path::new("/"));
        let is_inside = name.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside, "the server lists {:?}, which is not in {:?}", entry.path, top.path);
        match entry.kind {
            EntryKind::Folder => make(&local.join(name))?,
            EntryKind::File => {
                download_file(client, &place.join(name), entry.mode, &local.join(name)).await?
            }
            _ => leave_out(&entry.path),
        }
    }
    Ok(())
}

/// A new file can be run if the volume's can, and gets no other bit of its mode.
async fn download_file(client: &Client, place: &InVolume, mode: u32, local: &Path) -> anyhow::Result<()> {
    let mut pieces = place.get(client).await?;
    let cannot_write = || format!("cannot write {}", local.display());
    let mut options = fs::File::options();
    options.write(true).create(true).truncate(true).mode(0o666 | (mode & 0o111));
    let mut file = options.open(local).with_context(cannot_write)?;
    while let Some(piece) = pieces.try_next().await? {
        file.write_all(&piece).with_context(cannot_write)?;
    }
    Ok(())
}

impl Shown for Volume {
    const COLUMNS: &[&str] = &["name", "tenant", "size_mib", "mounts", "created", "uid"];

    fn row(&self) -> Vec<String> {
        vec![
            self.name.to_string(),
            self.tenant.to_string(),
            self.size_mib.to_string(),
            self.mounts.to_string(),
            relative(self.created_at),
            self.uid.to_string(),
        ]
    }
}

impl Shown for VolumeUsage {
    const COLUMNS: &[&str] = &["used"];

    fn row(&self) -> Vec<String> {
        vec![format!("{} of {} MiB", self.used_bytes.div_ceil(1 << 20), self.limit_bytes >> 20)]
    }
}

impl Shown for VolumeEntry {
    const COLUMNS: &[&str] = &["kind", "mode", "owner", "bytes", "modified", "path", "target"];

    fn row(&self) -> Vec<String> {
        vec![
            self.kind.to_string(),
            format!("{:04o}", self.mode),
            format!("{}:{}", self.uid, self.gid),
            self.bytes.to_string(),
            relative(self.modified_at),
            self.path.clone(),
            or_empty(self.target.as_ref()),
        ]
    }
}
