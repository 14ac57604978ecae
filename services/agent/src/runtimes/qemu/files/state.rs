//! What a checkpoint has of a file server: its nodes, and those files that the machine has and a tar of its root lacks.
//!
//! That is [`Saved`] as MessagePack, and then the content of each deleted file. A later release must be able to read it.

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, PermissionsExt, fchown};

use anyhow::{Context, ensure};
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Uid, chownat, mknodat, openat, unlinkat};
use sandfleet_events::excerpt;
use sandfleet_guest_protocol::machine::ROOT_FOLDER;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::nodes::{Nodes, OpenFile, Zone};
use super::protocol::Attributes;
use super::tree::{Tree, identity_of, status_of};
use crate::runtimes::qemu::first_process::wire::MAX_MESSAGE_BYTES;

const PIECE_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Saved<N> {
    nodes: N,
    restores: u64,
    /// The machine sends its request again if it has not had this.
    last_reply: ByteBuf,
    sockets: Vec<(u64, Attributes)>,
    /// Files that are open, and have no name.
    deleted: Vec<(u64, Attributes)>,
    /// Likewise, each with a node that is another name of the file.
    linked: Vec<(u64, u64)>,
}

/// Writes the number of bytes that follow, and those.
pub(super) fn save(tree: &mut Tree, last_reply: &[u8], mut out: impl Write) -> anyhow::Result<()> {
    let (mut sockets, mut deleted, mut linked) = (Vec::new(), Vec::new(), Vec::new());
    let named = tree.nodes.iter().filter(|(_, node)| node.place().is_some() && node.kind == libc::S_IFREG);
    let names: HashMap<_, _> = named.filter_map(|(id, node)| Some((node.identity?, id))).collect();
    let special = tree.nodes.iter().filter(|(_, node)| node.open.is_some() || node.kind == libc::S_IFSOCK);
    for id in special.map(|(id, _)| id).collect::<Vec<_>>() {
        let Ok(attributes) = tree.attributes(id) else { continue };
        let node = tree.nodes.get(id)?;
        match &node.open {
            None if node.zone == Zone::Own && node.place().is_some() => sockets.push((id, attributes)),
            Some(open) if node.place().is_none() || attributes.links == 0 => {
                match names.get(&identity_of(&status_of(&open.file, b"")?)).filter(|_| attributes.links > 0) {
                    Some(&other) => linked.push((id, other)),
                    None => deleted.push((id, attributes)),
                }
            }
            _ => {}
        }
    }
    let last_reply = ByteBuf::from(last_reply);
    let saved = Saved { nodes: &tree.nodes, restores: tree.restores, last_reply, sockets, deleted, linked };
    let head = rmp_serde::to_vec_named(&saved)?;
    let length = saved.deleted.iter().fold(head.len() as u64, |sum, (_, file)| sum.saturating_add(file.size));
    out.write_all(&length.to_le_bytes())?;
    out.write_all(&head)?;
    for (id, attributes) in &saved.deleted {
        let file = &tree.nodes.get(*id)?.open.as_ref().context("a file has been closed")?.file;
        in_pieces(attributes.size, |offset, piece| {
            file.read_exact_at(piece, offset).and_then(|()| out.write_all(piece))
        })?;
    }
    Ok(())
}

fn in_pieces(size: u64, mut carry: impl FnMut(u64, &mut [u8]) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = vec![0; size.min(PIECE_BYTES) as usize];
    let mut offsets = (0..size).step_by(PIECE_BYTES as usize);
    offsets.try_for_each(|offset| carry(offset, &mut buffer[..(size - offset).min(PIECE_BYTES) as usize]))
}

/// Also gives the last reply.
pub(super) fn restore(export: OwnedFd, state: File) -> anyhow::Result<(Tree, Vec<u8>)> {
    let mut state = BufReader::new(state);
    let saved: Saved<Nodes> =
        rmp_serde::from_read(&mut state).context("its file server's state is damaged")?;
    ensure!(saved.last_reply.len() <= MAX_MESSAGE_BYTES, "its file server's state is damaged");
    let mut tree = Tree { export, nodes: saved.nodes, restores: saved.restores.wrapping_add(1) };
    tree.nodes.index();
    for (id, attributes) in saved.sockets {
        restore_socket(&tree, id, &attributes).context("cannot restore a socket")?;
    }
    for (id, attributes) in saved.deleted {
        let file =
            restore_deleted(&tree, &attributes, &mut state).context("cannot restore a deleted file")?;
        set_open(&mut tree, id, OpenFile { file, is_writable: true })?;
    }
    for (id, other) in saved.linked {
        let is_writable = tree.nodes.get(id)?.writers > 0;
        let file =
            tree.file(other, is_writable).context("a file that it had open is missing")?.try_clone()?;
        tree.settle(other);
        set_open(&mut tree, id, OpenFile { file, is_writable })?;
    }
    // Those of its own root are opened when they are next used, since nobody else can remove them.
    let held = tree.nodes.iter().filter(|(_, node)| node.is_open() && node.zone == Zone::Shared);
    for id in held.filter(|(_, node)| node.place().is_some()).map(|(id, _)| id).collect::<Vec<_>>() {
        if let Err(error) = tree.file(id, false).map(drop) {
            let name =
                String::from_utf8_lossy(tree.nodes.names_to(id)?.pop().unwrap_or_default()).into_owned();
            return Err(error).context(format!("cannot open {} again", excerpt(&name)));
        }
    }
    Ok((tree, saved.last_reply.into_vec()))
}

fn set_open(tree: &mut Tree, id: u64, open: OpenFile) -> anyhow::Result<()> {
    let node = tree.nodes.get_mut(id)?;
    node.open = Some(open);
    if let Some(place) = node.place().cloned() {
        tree.nodes.take(&place);
    }
    Ok(())
}

fn restore_socket(tree: &Tree, id: u64, attributes: &Attributes) -> anyhow::Result<()> {
    let place = tree.nodes.get(id)?.place().context("it has no name")?;
    let (folder, name) = (tree.folder(place.parent)?, &place.name[..]);
    // A tar has a whiteout in its place, which shows where no overlay hides it.
    let _ = unlinkat(&folder, name, AtFlags::empty());
    mknodat(&folder, name, FileType::Socket, Mode::from_raw_mode(attributes.mode), 0)?;
    let (uid, gid) = (Uid::from_raw_unchecked(attributes.uid), Gid::from_raw_unchecked(attributes.gid));
    Ok(chownat(&folder, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?)
}

/// It goes on the sandbox's own disk, wherever it was.
fn restore_deleted(tree: &Tree, attributes: &Attributes, state: &mut impl Read) -> io::Result<File> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = File::from(openat(&tree.export, ROOT_FOLDER, flags, Mode::RUSR | Mode::WUSR)?);
    let zeros = vec![0_u8; attributes.size.min(PIECE_BYTES) as usize];
    file.set_len(attributes.size)?;
    in_pieces(attributes.size, |offset, piece| {
        state.read_exact(piece)?;
        if *piece == zeros[..piece.len()] { Ok(()) } else { file.write_all_at(piece, offset) }
    })?;
    fchown(&file, Some(attributes.uid), Some(attributes.gid))?;
    file.set_permissions(Permissions::from_mode(attributes.mode & 0o7777))?;
    Ok(file)
}
