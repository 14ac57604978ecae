//! A `COPY`: finds its sources and its target, and streams the files from the one to the other.

use std::io::{self, BufWriter, Read};
use std::path::{Path, PathBuf};

use axum::body::Body;
use futures::TryStreamExt;
use sandfleet_events::{ApiError, Image, excerpt};
use sandfleet_guest_protocol::filesystem::{Entry, FileType, OneEntry};
use sandfleet_guest_protocol::{ARCHIVE_PATH, FILES_PATH, FileQuery, FilesystemMethod};
use sandfleet_images::{PathPattern, Placement, matches_several, place};
use serde::{Deserialize, Serialize};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::fault::Fault;
use super::sandbox::StepSandbox;
use super::stage::{Stage, absolute};
use super::uploads::{in_background, tar_refusal};

const BUFFER_BYTES: usize = 128 << 10;
/// Each takes two calls to each sandbox.
const MAX_MATCHES: usize = 10_000;

/// A copy whose words are expanded.
#[derive(Serialize)]
pub(super) struct Wanted {
    pub paths: Vec<String>,
    pub to: String,
    pub owner: Option<String>,
    pub mode: Option<u32>,
}

/// A sandbox, with the stage that it has the files of.
#[derive(Clone, Copy)]
pub(super) struct Side<'a> {
    pub sandbox: &'a StepSandbox<'a>,
    pub stage: &'a Stage,
}

#[derive(Deserialize)]
struct Listing {
    entries: Vec<Entry>,
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn not_there(path: &str, place: &str) -> Fault {
    Fault::new(format!("{} is not {place}: check the path", excerpt(path)))
}

/// The fields of the line of `/etc/passwd` or `/etc/group` that has this name, or else this number.
fn row_of<'a>(file: &'a str, name: &str) -> Option<Vec<&'a str>> {
    let rows = || file.lines().map(|line| line.split(':').collect::<Vec<_>>());
    rows().find(|row| row[0] == name).or_else(|| rows().find(|row| row.get(2) == Some(&name)))
}

/// As in Docker, a number with no group is also the group's.
fn ids_of(owner: &str, passwd: &str, groups: &str) -> Option<(u32, u32)> {
    let (user, group) = owner.split_once(':').unwrap_or((owner, ""));
    let number = |name: &str| if name == "root" { Some(0) } else { name.parse::<u32>().ok() };
    let field = |file: &str, name: &str, place: usize| row_of(file, name)?.get(place)?.parse::<u32>().ok();
    let uid = number(user).or_else(|| field(passwd, user, 2))?;
    let gid = match group {
        "" => number(user).or_else(|| field(passwd, user, 3)),
        _ => number(group).or_else(|| field(groups, group, 2)),
    };
    Some((uid, gid?))
}

impl Side<'_> {
    fn query(&self, path: &str) -> FileQuery {
        FileQuery { path: Some(path.to_owned()), username: self.stage.root(), keep_owners: false }
    }

    async fn read(&self, path: &str) -> Result<String, Fault> {
        let bytes = self.sandbox.get(&self.query(path).at(FILES_PATH)).await?;
        Ok(String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned())
    }

    async fn stat(&self, path: &Path) -> Result<Option<Entry>, Fault> {
        let found =
            self.sandbox.call(FilesystemMethod::Stat, self.stage.root().as_deref(), &text(path)).await?;
        Ok(found.map(|OneEntry { entry }| entry))
    }

    /// Where a relative path starts from.
    async fn start(&self) -> Result<PathBuf, Fault> {
        if let Some(workdir) = self.stage.workdir() {
            return Ok(workdir.into());
        }
        let (passwd, user) = (self.read("/etc/passwd").await?, self.stage.user());
        let name = user.as_deref().and_then(|user| user.split(':').next()).unwrap_or("user");
        Ok(row_of(&passwd, name).and_then(|row| row.get(5).map(PathBuf::from)).unwrap_or_else(|| "/".into()))
    }

    pub async fn resolve(&self, path: &str) -> Result<String, Fault> {
        Ok(text(&absolute(&self.start().await?, path)))
    }

    pub async fn make_folder(&self, path: &str, owner: Option<String>) -> Result<(), Fault> {
        self.sandbox.unpack(&FileQuery { username: owner, ..self.query(path) }, Body::empty()).await
    }

    async fn placement(&self, wanted: &Wanted) -> Result<Placement, Fault> {
        let to = absolute(&self.start().await?, &wanted.to);
        let found = self.stat(&to).await?;
        let mut owner = None;
        if let Some(name) = wanted.owner.as_deref().filter(|name| !name.is_empty()) {
            let ids = ids_of(name, &self.read("/etc/passwd").await?, &self.read("/etc/group").await?);
            let unknown =
                || Fault::new(format!("the image has no user or group {}: add it first", excerpt(name)));
            owner = Some(ids.ok_or_else(unknown)?);
        }
        let is_folder = matches!(wanted.to.rsplit('/').next(), Some("" | "." | ".."))
            || wanted.paths.len() > 1
            || found.as_ref().is_some_and(|found| found.kind == FileType::Directory);
        Ok(Placement { to, is_folder, is_new: found.is_none(), owner, mode: wanted.mode })
    }

    /// Who owns the folders that are made on the way.
    fn maker(&self, placement: &Placement) -> Option<String> {
        self.stage.root().map(|root| placement.owner.map_or(root, |(uid, gid)| format!("{uid}:{gid}")))
    }

    /// False if `pattern` names nothing in `tar`.
    async fn receive(
        &self,
        tar: impl Read + Send + 'static,
        pattern: PathPattern,
        placement: Placement,
    ) -> Result<bool, Fault> {
        // With no image, `keep_owners` would pass over the read-only `/usr` in silence.
        let keep_owners = !self.stage.image.is_on_host;
        let query = FileQuery { username: self.maker(&placement), keep_owners, ..self.query("/") };
        let (writer, reader) = tokio::io::duplex(BUFFER_BYTES);
        let writer = BufWriter::with_capacity(BUFFER_BYTES, SyncIoBridge::new(writer));
        let placing = in_background(move || place(tar, &pattern, &placement, writer));
        let body = Body::from_stream(ReaderStream::with_capacity(reader, BUFFER_BYTES));
        let unpacked = self.sandbox.unpack(&query, body).await;
        let is_cut_off = |error: &anyhow::Error| {
            error
                .root_cause()
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
        };
        // Either end's failure fails the other, and the first says why.
        match (placing.await?, unpacked) {
            (Err(error), Err(fault)) if is_cut_off(&error) => Err(fault),
            (Err(error), _) => Err(tar_refusal("the files cannot be copied", &error).into()),
            (Ok(has_matched), unpacked) => unpacked.map(|()| has_matched),
        }
    }

    pub async fn copy_from_upload(&self, pieces: &Image, wanted: &Wanted) -> Result<(), Fault> {
        let api = &self.sandbox.run.api;
        let mut placement = self.placement(wanted).await?;
        placement.owner.get_or_insert((0, 0));
        for path in &wanted.paths {
            let pattern = PathPattern::new(path);
            if pattern.0.is_empty() {
                self.make_folder(&text(&placement.to), self.maker(&placement)).await?;
            } else if pattern.has_wildcard() && !placement.is_folder {
                let (tar, pattern) = (api.read_upload(pieces), pattern.clone());
                let several = in_background(move || matches_several(tar, &pattern)).await?;
                placement.is_folder =
                    several.map_err(|error| tar_refusal("the files cannot be read", &error))?;
            }
            let may_be_absent = pattern.has_wildcard() || pattern.0.is_empty();
            if !self.receive(api.read_upload(pieces), pattern, placement.clone()).await? && !may_be_absent {
                return Err(not_there(path, "among the uploaded files"));
            }
        }
        Ok(())
    }

    async fn find(&self, pattern: &PathPattern) -> Result<Vec<PathBuf>, Fault> {
        let mut paths = vec![PathBuf::from("/")];
        for name in &pattern.0 {
            if !name.has_wildcard() {
                paths.iter_mut().for_each(|path| path.push(&name.text));
                continue;
            }
            for folder in std::mem::take(&mut paths) {
                if self.stat(&folder).await?.is_none_or(|found| found.kind != FileType::Directory) {
                    continue;
                }
                let root = self.stage.root();
                let listing = self
                    .sandbox
                    .call::<Listing>(FilesystemMethod::ListDir, root.as_deref(), &text(&folder))
                    .await?;
                let names = listing.into_iter().flat_map(|listing| listing.entries).map(|entry| entry.name);
                paths.extend(
                    names.filter(|found| name.matches(found.as_ref())).map(|found| folder.join(found)),
                );
                if paths.len() > MAX_MATCHES {
                    return Err(Fault::new(format!(
                        "a wildcard names over {MAX_MATCHES} files: copy their folder"
                    )));
                }
            }
        }
        paths.sort();
        Ok(paths)
    }

    pub async fn copy_from_stage(&self, source: Side<'_>, wanted: &Wanted) -> Result<(), Fault> {
        let mut placement = self.placement(wanted).await?;
        let mut sources = Vec::new();
        for path in &wanted.paths {
            let pattern = PathPattern::new(path);
            for found in source.find(&pattern).await? {
                match source.stat(&found).await? {
                    Some(entry) => sources.push((entry, pattern.has_wildcard())),
                    None if pattern.has_wildcard() => {}
                    None => return Err(not_there(path, "in that stage")),
                }
            }
        }
        placement.is_folder |= sources.len() > 1;
        for (entry, is_of_wildcard) in sources {
            // A link that is named is followed, and the copy keeps the link's name.
            let real = entry.symlink_target.filter(|_| !is_of_wildcard && entry.kind != FileType::Symlink);
            let mut placement = placement.clone();
            if real.is_some() && entry.kind == FileType::File && std::mem::take(&mut placement.is_folder) {
                placement.to.push(Path::new(&entry.name).file_name().unwrap_or_default());
            }
            let path = real.unwrap_or(entry.path);
            let answer = source.sandbox.open(&source.query(&path).at(ARCHIVE_PATH)).await?;
            let chunks =
                answer.ok_or_else(|| not_there(&path, "in that stage"))?.into_body().into_data_stream();
            let broke = |error| {
                io::Error::other(ApiError::unavailable(format!("the stage's files broke off: {error}")))
            };
            let tar = SyncIoBridge::new(StreamReader::new(chunks.map_err(broke)));
            let pattern = PathPattern::of_name(Path::new(&path).file_name().and_then(|name| name.to_str()));
            self.receive(tar, pattern, placement).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_is_found_as_docker_finds_it() {
        let ids = |owner| ids_of(owner, "broken\nann:x:1000:100::/home/ann:/bin/sh", "staff:x:50:");
        let found = ["ann", "ann:staff", "1000", "7:staff", "root", "ann:8"].map(|owner| ids(owner).unwrap());
        assert_eq!(found, [(1000, 100), (1000, 50), (1000, 1000), (7, 50), (0, 0), (1000, 8)]);
        assert_eq!(["bob", "ann:wheel", "broken"].map(ids), [None; 3]);
    }
}
