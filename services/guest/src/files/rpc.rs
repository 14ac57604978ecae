//! The methods of `filesystem.Filesystem`.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use futures::{StreamExt, TryStreamExt, stream};
use sandfleet_guest_protocol::filesystem::{AtPath, Changes, ListDir, Move, OneEntry, WatchEvent, WatcherId};
use sandfleet_guest_protocol::{Empty, FilesystemMethod as Method, RpcCode, RpcError, envelope};

use super::walk::Walk;
use super::watch::Watcher;
use super::{Watchers, cannot, entry, is_missing, make_folders, make_parents, pack, threads, unpack};
use crate::answer::{Answer, JSON_TYPE, json, rpc_stream, typed};
use crate::guard;
use crate::processes::{Processes, resumable};
use crate::request::Call;
use crate::users::{Accounts, User};

pub(crate) async fn call(
    method: Method,
    call: Call,
    processes: Rc<Processes>,
    watchers: &Watchers,
) -> Result<Answer, RpcError> {
    let user = processes.users.find(call.user_name()?.as_deref())?;
    Ok(match method {
        Method::Stat => {
            let path = user.resolve(&call.json::<AtPath>()?.path);
            json(&threads::run(move || stat(&path)).await?)
        }
        Method::MakeDir => {
            let path = user.resolve(&call.json::<AtPath>()?.path);
            json(&threads::run(move || make_dir(&path, &user)).await?)
        }
        Method::Move => {
            let Move { source, destination } = call.json()?;
            let (source, destination) =
                (named("source", &source, &user)?, named("destination", &destination, &user)?);
            json(&threads::run(move || move_to(&source, &destination, &user)).await?)
        }
        Method::Remove => {
            let path = named("path", &call.json::<AtPath>()?.path, &user)?;
            threads::run(move || remove(&path).map_err(cannot("remove", &path))).await?;
            json(&Empty {})
        }
        Method::ListDir => {
            let ListDir { path, depth } = call.json()?;
            list(user.resolve(&path), depth as usize).await?
        }
        Method::WatchDir => watch(&call, &user, processes).await?,
        Method::CreateWatcher => json(&watchers.keep(Watcher::open(call.json()?, &user).await?)),
        Method::GetWatcherEvents => json(&Changes { events: watchers.drain(&call.json::<WatcherId>()?)? }),
        Method::RemoveWatcher => json(&watchers.remove(&call.json()?).map(|()| Empty {})?),
    })
}

/// For calls that would do harm if a forgotten path meant the home.
fn named(field: &str, path: &str, user: &User) -> Result<PathBuf, RpcError> {
    match path {
        "" => Err(RpcError::invalid(format!("{field}: must name a file or a folder"))),
        _ => Ok(user.resolve(path)),
    }
}

fn stat(path: &Path) -> Result<OneEntry, RpcError> {
    let entry = guard::check(path).and_then(|()| entry::look_up(path, &Accounts::read()));
    Ok(OneEntry { entry: entry.map_err(cannot("look at", path))? })
}

fn make_dir(path: &Path, user: &User) -> Result<OneEntry, RpcError> {
    if path.is_dir() {
        return Err(RpcError::new(RpcCode::AlreadyExists, format!("the folder {path:?} exists already")));
    }
    make_folders(path, user).map_err(cannot("make", path))?;
    stat(path)
}

fn move_to(source: &Path, destination: &Path, user: &User) -> Result<OneEntry, RpcError> {
    guard::check(source).and_then(|()| fs::symlink_metadata(source)).map_err(cannot("move", source))?;
    let moved = make_parents(destination, user).and_then(|()| match fs::rename(source, destination) {
        // An overlay says so too, of a folder that comes from the image.
        Err(error) if error.kind() == ErrorKind::CrossesDevices => move_by_copy(source, destination, user),
        Err(error) if error.kind() == ErrorKind::NotADirectory => Err(io::Error::other(error)),
        renamed => renamed,
    });
    moved.map_err(cannot(&format!("move {source:?} to"), destination))?;
    stat(destination)
}

/// The destination appears whole or not at all, and only then is the source removed.
fn move_by_copy(source: &Path, destination: &Path, user: &User) -> io::Result<()> {
    let (parent, name) = source.parent().zip(source.file_name()).ok_or(ErrorKind::InvalidInput)?;
    if destination.starts_with(source) {
        return Err(io::Error::other("a folder cannot go into itself"));
    }
    rustix::fs::access(parent, rustix::fs::Access::WRITE_OK)?;
    let staging = destination.with_file_name(format!(".moving-{}", rustix::thread::gettid().as_raw_pid()));
    fs::create_dir(&staging)?;
    let copied = std::thread::scope(|scope| {
        let (mut reader, mut writer) = io::pipe()?;
        let packing =
            std::thread::Builder::new().spawn_scoped(scope, move || pack::pack(source, &mut writer))?;
        let unpacked = unpack::unpack(&mut reader, &staging, user, true);
        drop(reader);
        unpacked?;
        match packing.join().map_err(|_| ErrorKind::Other)?? {
            0 => fs::rename(staging.join(name), destination),
            left_out => {
                Err(io::Error::other(format!("{left_out} of its entries cannot be copied: use `mv`")))
            }
        }
    });
    let _ = fs::remove_dir_all(&staging);
    copied.and_then(|()| remove(source))
}

fn remove(path: &Path) -> io::Result<()> {
    let removed = fs::symlink_metadata(path)
        .and_then(|found| if found.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) });
    removed.or_else(|error| if is_missing(&error) { Ok(()) } else { Err(error) })
}

/// The answer is written as the tree is read, so its length is not bounded by memory.
async fn list(path: PathBuf, depth: usize) -> Result<Answer, RpcError> {
    let (path, mut walk) = threads::run(move || {
        let walk = Walk::of_folder(&path).map_err(cannot("list", &path))?;
        Ok((path, walk))
    })
    .await?;
    let write = move |json: &mut dyn Write| {
        let (accounts, mut separator) = (Accounts::read(), "");
        json.write_all(br#"{"entries":["#)?;
        while let Some((name, found)) = walk.next() {
            let Ok(found) = found else { continue };
            json.write_all(std::mem::replace(&mut separator, ",").as_bytes())?;
            serde_json::to_writer(&mut *json, &entry::describe(&path.join(&name), &found, &accounts))?;
            if found.is_dir() && walk.depth() < depth {
                walk.enter_if_possible(&name)?;
            }
        }
        json.write_all(b"]}")
    };
    Ok(typed(JSON_TYPE, threads::produce(write).await?))
}

async fn watch(call: &Call, user: &User, processes: Rc<Processes>) -> Result<Answer, RpcError> {
    let (time_limit, idle) = (call.time_limit()?, call.keepalive()?);
    let opening = async {
        let watcher = Watcher::open(call.enveloped().await?, user).await?;
        let batches = stream::unfold(watcher, async |watcher| Some((watcher.next().await, watcher)));
        let changes = batches
            .map_ok(|batch| stream::iter(batch).map(|change| Ok(WatchEvent::Filesystem(change))))
            .try_flatten();
        let events = stream::iter([Ok::<_, RpcError>(WatchEvent::Start {})]).chain(changes);
        Ok::<_, RpcError>(events.map_ok(|event| envelope(&event)))
    };
    let keepalive = envelope(&WatchEvent::Keepalive {});
    match call.id_in_header()? {
        Some(id) => resumable(call, id, processes, opening, keepalive).await,
        None => Ok(rpc_stream(opening.await?, processes.time_limit_passed(time_limit), idle, keepalive)),
    }
}
