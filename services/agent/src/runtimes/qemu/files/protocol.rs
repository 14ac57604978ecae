//! The requests and replies of FUSE, as the kernel's `linux/fuse.h` has them. A machine can send any bytes.

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::runtimes::qemu::first_process::wire::{MAX_DATA_BYTES, REPLY_HEADER_BYTES};

pub(super) const ROOT_NODE: u64 = 1;
const MAJOR: u32 = 7;
/// That of Linux 5.4. Later kernels agree on their additions by flags.
const MINOR: u32 = 31;
const ASYNC_READ: u32 = 1 << 0;
const BIG_WRITES: u32 = 1 << 5;
const DO_READDIRPLUS: u32 = 1 << 13;
const READDIRPLUS_AUTO: u32 = 1 << 14;
const PARALLEL_DIROPS: u32 = 1 << 18;
const CACHE_SYMLINKS: u32 = 1 << 23;
/// The host's kernel clears setuid bits and capabilities at a write, which saves a request before each.
const HANDLE_KILLPRIV_V2: u32 = 1 << 28;
/// With no cache of writes, a write that has succeeded is on the host.
const FEATURES: u32 = ASYNC_READ
    | BIG_WRITES
    | DO_READDIRPLUS
    | READDIRPLUS_AUTO
    | PARALLEL_DIROPS
    | CACHE_SYMLINKS
    | HANDLE_KILLPRIV_V2;
/// The write is of a page that was mapped.
const WRITE_CACHE: u32 = 1;
pub(super) const DIRECT_IO: u32 = 1 << 0;
pub(super) const KEEP_CACHE: u32 = 1 << 1;
pub(super) const CACHE_FOLDER: u32 = 1 << 3;
const ENTRY_BYTES: usize = 128;
const BLOCK_BYTES: u32 = 4096;

pub(super) type Outcome<T> = Result<T, Errno>;
/// Seconds and nanoseconds.
pub(super) type Time = (i64, u32);

pub(super) struct Request<'a> {
    pub unique: u64,
    pub node: u64,
    pub uid: u32,
    pub gid: u32,
    pub operation: Outcome<Operation<'a>>,
}

/// Each `name` but an attribute's is one step of a path.
pub(super) enum Operation<'a> {
    Init {
        max_readahead: u32,
        features: u32,
    },
    Lookup {
        name: &'a [u8],
    },
    /// Each node, with the number of its lookups.
    Forget(Vec<(u64, u64)>),
    GetAttributes,
    SetAttributes(Changes),
    ReadLink,
    Symlink {
        name: &'a [u8],
        target: &'a [u8],
    },
    MakeNode {
        name: &'a [u8],
        mode: u32,
        device: u32,
    },
    MakeFolder {
        name: &'a [u8],
        mode: u32,
    },
    Remove {
        name: &'a [u8],
        is_folder: bool,
    },
    Rename {
        name: &'a [u8],
        new_parent: u64,
        new_name: &'a [u8],
        flags: u32,
    },
    Link {
        source: u64,
        name: &'a [u8],
    },
    Open {
        flags: i32,
    },
    Create {
        name: &'a [u8],
        flags: i32,
        mode: u32,
    },
    Read {
        offset: u64,
        size: usize,
    },
    Write {
        offset: u64,
        appends: bool,
        data: &'a [u8],
    },
    Allocate {
        offset: u64,
        length: u64,
        mode: u32,
    },
    Sync,
    Release {
        handle: u64,
    },
    StatFs,
    SetXattr {
        name: &'a [u8],
        value: &'a [u8],
        flags: u32,
    },
    GetXattr {
        name: &'a [u8],
        size: usize,
    },
    ListXattrs {
        size: usize,
    },
    RemoveXattr {
        name: &'a [u8],
    },
    OpenFolder,
    ReadFolder {
        offset: u64,
        size: usize,
        with_entries: bool,
    },
    ReleaseFolder,
}

pub(super) struct Changes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    /// Of the last access and the last change of content. An inner `None` is now.
    pub times: [Option<Option<Time>>; 2],
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Attributes {
    pub inode: u64,
    pub size: u64,
    pub blocks: u64,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub device: u32,
}

/// What a name leads to, and for how many seconds the machine may believe each part.
pub(super) struct Entry {
    pub node: u64,
    pub name_seconds: u64,
    pub attribute_seconds: u64,
    pub attributes: Attributes,
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes(&mut self, count: usize) -> Outcome<&'a [u8]> {
        self.0.split_off(..count).ok_or(Errno::INVAL)
    }

    fn array<const COUNT: usize>(&mut self) -> Outcome<[u8; COUNT]> {
        self.bytes(COUNT)?.first_chunk().copied().ok_or(Errno::INVAL)
    }

    fn u32(&mut self) -> Outcome<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Outcome<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn size(&mut self) -> Outcome<usize> {
        Ok((self.u32()? as usize).min(MAX_DATA_BYTES))
    }

    fn skip(&mut self, count: usize) -> Outcome<&mut Self> {
        self.bytes(count)?;
        Ok(self)
    }

    fn text(&mut self) -> Outcome<&'a [u8]> {
        let length = self.0.iter().position(|&byte| byte == 0).ok_or(Errno::INVAL)?;
        Ok(&self.bytes(length + 1)?[..length])
    }

    fn name(&mut self) -> Outcome<&'a [u8]> {
        match self.text()? {
            b"" | b"." | b".." => Err(Errno::INVAL),
            name if name.contains(&b'/') => Err(Errno::INVAL),
            name => Ok(name),
        }
    }

    fn changes(&mut self) -> Outcome<Changes> {
        let valid = self.u32()?;
        let has = |bit: u32| valid & (1 << bit) != 0;
        let size = self.skip(12)?.u64()?;
        let seconds = [self.skip(8)?.u64()?, self.u64()?];
        let nanos = [self.skip(8)?.u32()?, self.u32()?];
        let [mode, uid, gid] = [self.skip(4)?.u32()?, self.skip(4)?.u32()?, self.u32()?];
        let time = |which: usize| {
            let (is_set, is_now) = (has(4 + which as u32), has(7 + which as u32));
            is_set.then_some((!is_now).then_some((seconds[which].cast_signed(), nanos[which])))
        };
        Ok(Changes {
            mode: has(0).then_some(mode),
            // To the kernel the largest number means "leave it as it is".
            uid: (has(1) && uid != u32::MAX).then_some(uid),
            gid: (has(2) && gid != u32::MAX).then_some(gid),
            size: has(3).then_some(size),
            times: [time(0), time(1)],
        })
    }

    /// A struct's fields are read in the order in which they are written here.
    fn operation(&mut self, opcode: u32, node: u64) -> Outcome<Operation<'a>> {
        Ok(match opcode {
            1 => Operation::Lookup { name: self.name()? },
            2 => Operation::Forget(vec![(node, self.u64()?)]),
            3 => Operation::GetAttributes,
            4 => Operation::SetAttributes(self.changes()?),
            5 => Operation::ReadLink,
            6 => Operation::Symlink { name: self.name()?, target: self.text()? },
            8 => Operation::MakeNode { mode: self.u32()?, device: self.u32()?, name: self.skip(8)?.name()? },
            9 => Operation::MakeFolder { mode: self.u32()?, name: self.skip(4)?.name()? },
            10 | 11 => Operation::Remove { name: self.name()?, is_folder: opcode == 11 },
            12 => Operation::Rename {
                new_parent: self.u64()?,
                name: self.name()?,
                new_name: self.name()?,
                flags: 0,
            },
            13 => Operation::Link { source: self.u64()?, name: self.name()? },
            14 => Operation::Open { flags: self.u32()?.cast_signed() },
            15 => Operation::Read { offset: self.skip(8)?.u64()?, size: self.size()? },
            16 => {
                let [offset, size, write_flags] =
                    [self.skip(8)?.u64()?, self.u32()?.into(), self.u32()?.into()];
                let has_append_flag = self.skip(8)?.u32()?.cast_signed() & libc::O_APPEND != 0;
                let appends = has_append_flag && write_flags & u64::from(WRITE_CACHE) == 0;
                Operation::Write { offset, appends, data: self.skip(4)?.bytes(size as usize)? }
            }
            17 => Operation::StatFs,
            18 => Operation::Release { handle: self.u64()? },
            20 | 30 => Operation::Sync,
            21 => {
                let size = self.u32()? as usize;
                Operation::SetXattr { flags: self.u32()?, name: self.text()?, value: self.bytes(size)? }
            }
            22 => Operation::GetXattr { size: self.size()?, name: self.skip(4)?.text()? },
            23 => Operation::ListXattrs { size: self.size()? },
            24 => Operation::RemoveXattr { name: self.text()? },
            26 => Operation::Init { max_readahead: self.skip(8)?.u32()?, features: self.u32()? },
            27 => Operation::OpenFolder,
            28 | 44 => Operation::ReadFolder {
                offset: self.skip(8)?.u64()?,
                size: self.size()?,
                with_entries: opcode == 44,
            },
            29 => Operation::ReleaseFolder,
            35 => Operation::Create {
                flags: self.u32()?.cast_signed(),
                mode: self.u32()?,
                name: self.skip(8)?.name()?,
            },
            42 => {
                let count = self.u32()?;
                self.skip(4)?;
                Operation::Forget((0..count).map(|_| Ok((self.u64()?, self.u64()?))).collect::<Outcome<_>>()?)
            }
            43 => {
                Operation::Allocate { offset: self.skip(8)?.u64()?, length: self.u64()?, mode: self.u32()? }
            }
            45 => Operation::Rename {
                new_parent: self.u64()?,
                flags: self.u32()?,
                name: self.skip(4)?.name()?,
                new_name: self.name()?,
            },
            // The kernel then does without it, and does not ask again.
            _ => return Err(Errno::NOSYS),
        })
    }
}

impl<'a> Request<'a> {
    pub fn parse(bytes: &'a [u8]) -> Outcome<Self> {
        let mut fields = Fields(bytes);
        let opcode = fields.skip(4)?.u32()?;
        let [unique, node] = [fields.u64()?, fields.u64()?];
        let [uid, gid] = [fields.u32()?, fields.u32()?];
        Ok(Self { unique, node, uid, gid, operation: fields.skip(8)?.operation(opcode, node) })
    }
}

/// For the fuzzer: the names that a request would have the server use as steps of a path, if it is one that is served.
pub fn names_in_file_request(bytes: &[u8]) -> Option<Vec<&[u8]>> {
    Some(match Request::parse(bytes).ok()?.operation.ok()? {
        Operation::Rename { name, new_name, .. } => vec![name, new_name],
        Operation::Lookup { name }
        | Operation::Symlink { name, .. }
        | Operation::MakeNode { name, .. }
        | Operation::MakeFolder { name, .. }
        | Operation::Remove { name, .. }
        | Operation::Link { name, .. }
        | Operation::Create { name, .. } => vec![name],
        _ => Vec::new(),
    })
}

/// Every structure of a reply has its wide numbers first.
pub(super) fn numbers(wide: &[u64], narrow: &[u32]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(ENTRY_BYTES);
    wide.iter().for_each(|number| bytes.extend_from_slice(&number.to_le_bytes()));
    narrow.iter().for_each(|number| bytes.extend_from_slice(&number.to_le_bytes()));
    bytes
}

pub(super) fn reply(unique: u64, outcome: Outcome<Vec<u8>>) -> Vec<u8> {
    let (error, body) = outcome.map_or_else(|error| (-error.raw_os_error(), Vec::new()), |body| (0, body));
    let length = (REPLY_HEADER_BYTES + body.len()) as u32;
    [&length.to_le_bytes()[..], &error.to_le_bytes(), &unique.to_le_bytes(), &body].concat()
}

pub(super) fn is_reply_to(reply: &[u8], unique: u64) -> bool {
    reply.get(8..REPLY_HEADER_BYTES) == Some(&unique.to_le_bytes()[..])
}

pub(super) fn init(max_readahead: u32, offered: u32) -> Vec<u8> {
    let (max_write, time_granularity) = (MAX_DATA_BYTES as u32, 1);
    let mut body =
        numbers(&[], &[MAJOR, MINOR, max_readahead, offered & FEATURES, 0, max_write, time_granularity]);
    body.resize(64, 0);
    body
}

pub(super) fn opened(handle: u64, flags: u32) -> Vec<u8> {
    numbers(&[handle], &[flags, 0])
}

/// The machine may remember for so long that a name leads nowhere.
pub(super) fn no_entry(seconds: u64) -> Vec<u8> {
    let mut body = numbers(&[0, 0, seconds], &[]);
    body.resize(ENTRY_BYTES, 0);
    body
}

pub(super) fn folder_record_bytes(name: &[u8], with_entry: bool) -> usize {
    (24 + name.len()).next_multiple_of(8) + if with_entry { ENTRY_BYTES } else { 0 }
}

/// A listing goes on after this record from `offset`.
pub(super) fn folder_record(name: &[u8], offset: u64, inode: u64, mode: u32) -> Vec<u8> {
    let mut record = numbers(&[inode, offset], &[name.len() as u32, mode >> 12]);
    record.extend_from_slice(name);
    record.resize(folder_record_bytes(name, false), 0);
    record
}

impl Attributes {
    fn encode(&self) -> Vec<u8> {
        let times = [self.accessed, self.modified, self.changed];
        let [seconds_a, seconds_m, seconds_c] = times.map(|(seconds, _)| seconds.cast_unsigned());
        let [nanos_a, nanos_m, nanos_c] = times.map(|(_, nanos)| nanos);
        numbers(
            &[self.inode, self.size, self.blocks, seconds_a, seconds_m, seconds_c],
            &[
                nanos_a,
                nanos_m,
                nanos_c,
                self.mode,
                self.links,
                self.uid,
                self.gid,
                self.device,
                BLOCK_BYTES,
                0,
            ],
        )
    }

    pub fn valid_for(&self, seconds: u64) -> Vec<u8> {
        [numbers(&[seconds], &[0, 0]), self.encode()].concat()
    }
}

impl Entry {
    pub fn encode(&self) -> Vec<u8> {
        let start = numbers(&[self.node, 0, self.name_seconds, self.attribute_seconds], &[0, 0]);
        [start, self.attributes.encode()].concat()
    }
}
