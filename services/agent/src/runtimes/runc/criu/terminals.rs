//! Makes a process that has `/dev/tty` open savable, as an interactive dash, BusyBox's shell and `less` do.
//!
//! CRIU refuses that unless the same process holds the terminal's master, which here is the guest's. So the dump takes
//! `/dev/tty` for an outside terminal, and each such file is then rewritten as the terminal that it stood for.
//! The fields' numbers are those of CRIU's `pstree.proto`, `core.proto`, `fdinfo.proto` and `tty.proto`.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Context;
use prost::Message;

use super::images::{FILES, OpenFile, OpenTerminal, entries_in, read, write};

const PSEUDO_TERMINAL: i32 = 1;
const OUTSIDE_TERMINAL: i32 = 5;
const SLAVE_MAJOR: u32 = 136;

#[derive(Message)]
struct Process {
    #[prost(uint32, tag = "1")]
    pid: u32,
    #[prost(uint32, tag = "4")]
    session: u32,
}

#[derive(Message)]
struct ProcessIds {
    #[prost(uint32, tag = "2")]
    descriptor_table: u32,
}

#[derive(Message)]
struct Descriptor {
    #[prost(uint32, tag = "1")]
    file: u32,
}

#[derive(Message)]
struct Terminal {
    #[prost(uint32, tag = "1")]
    id: u32,
    #[prost(int32, tag = "2")]
    kind: i32,
    #[prost(uint32, tag = "6")]
    session: u32,
    #[prost(uint32, tag = "8")]
    device: u32,
}

pub(super) fn external_key() -> io::Result<String> {
    let device = fs::metadata("/dev/tty")?;
    Ok(format!("tty[{:x}:{:x}]", device.rdev(), device.dev()))
}

pub(super) fn rewrite(images: &Path) -> anyhow::Result<()> {
    let terminals: Vec<Terminal> = read(images, "tty-info")?;
    let Some(outside) = terminals.iter().find(|terminal| terminal.kind == OUTSIDE_TERMINAL) else {
        return Ok(());
    };
    let image = fs::read(images.join(FILES))?;
    let entries = entries_in(&image)?;
    let files = entries.iter().map(|&entry| OpenFile::decode(entry)).collect::<Result<Vec<_>, _>>()?;
    let sessions = sessions_by_file(images)?;
    let slave_of = |session: u32| {
        let is_slave =
            |terminal: &&Terminal| terminal.kind == PSEUDO_TERMINAL && terminal.device >> 8 == SLAVE_MAJOR;
        let slave = terminals.iter().filter(is_slave).find(|slave| slave.session == session)?;
        files.iter().filter_map(|file| file.terminal.as_ref()).find(|open| open.terminal == slave.id)
    };

    let mut rewritten = Vec::new();
    for (file, entry) in files.iter().zip(entries) {
        let entry = match file.terminal.clone().filter(|open| open.terminal == outside.id) {
            Some(open) => {
                let slave = sessions.get(&file.id).and_then(|&session| slave_of(session));
                let slave =
                    slave.context("a process has /dev/tty open, and none has its terminal open by name")?;
                let terminal = Some(OpenTerminal { terminal: slave.terminal, path: slave.path, ..open });
                OpenFile { kind: file.kind, id: file.id, regular: None, terminal }.encode_to_vec()
            }
            None => entry.to_vec(),
        };
        rewritten.push(entry);
    }
    write(&images.join(FILES), &image, rewritten)
}

/// The session of the first process that has each file open.
fn sessions_by_file(images: &Path) -> anyhow::Result<HashMap<u32, u32>> {
    let mut sessions = HashMap::new();
    for process in read::<Process>(images, "pstree")? {
        for ids in read::<ProcessIds>(images, &format!("ids-{}", process.pid))? {
            for descriptor in read::<Descriptor>(images, &format!("fdinfo-{}", ids.descriptor_table))? {
                sessions.entry(descriptor.file).or_insert(process.session);
            }
        }
    }
    Ok(sessions)
}
