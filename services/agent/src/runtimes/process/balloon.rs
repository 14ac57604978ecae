//! Keeps a sandbox's disk from offering space that the host does not have.
//!
//! A disk is a sparse file, and a write that finds no room for it on the host fails only after the sandbox was told
//! that it succeeded. So a file in the disk, out of the sandbox's reach, takes up the blocks that are holes. Every
//! other block is allocated on the host. The sandbox gets more room as this balloon shrinks.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, FallocateFlags, Mode, OFlags, fallocate, openat, statat};
use rustix::io::{Errno, retry_on_intr};

const FILE_NAME: &str = "balloon";
const BLOCK_BYTES: u64 = 4096;
const STAT_BLOCK_BYTES: u64 = 512;
const FS_IOC_FIEMAP: libc::Ioctl = 0xC020_660B_u32 as libc::Ioctl;
const EXTENTS_PER_CALL: usize = 64;

pub(super) struct Balloon<'a> {
    /// The root of the disk's file system.
    pub root: BorrowedFd<'a>,
    /// The disk, as a file of the host's.
    pub backing: &'a File,
}

/// The kernel's `struct fiemap`, with room for its answer.
#[repr(C)]
struct ExtentMap {
    start: u64,
    length: u64,
    flags: u32,
    found: u32,
    room: u32,
    reserved: u32,
    extents: [Extent; EXTENTS_PER_CALL],
}

/// The kernel's `struct fiemap_extent`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Extent {
    logical: u64,
    physical: u64,
    length: u64,
    rest: [u64; 4],
}

const _: () = assert!(size_of::<ExtentMap>() == 32 + 56 * EXTENTS_PER_CALL);

fn unsupported() -> io::Error {
    let why = "the data folder's file system cannot set space aside: put --data on ext4, XFS or Btrfs";
    io::Error::new(io::ErrorKind::Unsupported, why)
}

impl Balloon<'_> {
    fn open(&self) -> io::Result<File> {
        Ok(openat(self.root, FILE_NAME, OFlags::RDWR | OFlags::CREATE | OFlags::CLOEXEC, Mode::RUSR)?.into())
    }

    pub fn bytes(&self) -> io::Result<u64> {
        match statat(self.root, FILE_NAME, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(0),
            found => Ok(found?.st_size.unsigned_abs()),
        }
    }

    /// How much of the rest of the disk the host has yet to allocate.
    pub fn unbacked_bytes(&self) -> io::Result<u64> {
        let backing = self.backing.metadata()?;
        Ok(backing.len().saturating_sub(self.bytes()? + backing.blocks() * STAT_BLOCK_BYTES))
    }

    /// Takes up to this much of the disk's free space, and gives the host back all that the balloon holds.
    pub fn inflate(&self, bytes: u64) -> io::Result<()> {
        let (file, bytes) = (self.open()?, bytes - bytes % BLOCK_BYTES);
        if bytes > 0 {
            match fallocate(&file, FallocateFlags::empty(), file.metadata()?.len(), bytes) {
                // The sandbox has written meanwhile. The balloon keeps what it got.
                Ok(()) | Err(Errno::NOSPC) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        places(&file, 0)?.into_iter().try_for_each(|place| self.change_backing(hole, place))
    }

    /// Gives the disk this much more free space, once the host has allocated it.
    pub fn deflate(&self, bytes: u64) -> io::Result<()> {
        let file = self.open()?;
        let kept = file.metadata()?.len().saturating_sub(bytes).next_multiple_of(BLOCK_BYTES);
        places(&file, kept)?.into_iter().try_for_each(|place| self.allocate(place))?;
        file.set_len(kept)
    }

    /// Has the host allocate all that is not the balloon's.
    pub fn back_the_rest(&self) -> io::Result<()> {
        let (mut holes, end) = (places(&self.open()?, 0)?, self.backing.metadata()?.len());
        holes.sort_unstable_by_key(|hole| hole.start);
        let mut start = 0;
        for hole in holes {
            self.allocate(start..hole.start)?;
            start = hole.end;
        }
        self.allocate(start..end)?;
        // ZFS answers as if it had.
        if self.unbacked_bytes()? > 0 { Err(unsupported()) } else { Ok(()) }
    }

    /// Gives the disk its whole size, holes and all.
    pub fn remove(&self) -> io::Result<()> {
        self.open()?.set_len(0)
    }

    fn allocate(&self, place: Range<u64>) -> io::Result<()> {
        self.change_backing(FallocateFlags::empty(), place)
    }

    fn change_backing(&self, how: FallocateFlags, place: Range<u64>) -> io::Result<()> {
        if place.is_empty() {
            return Ok(());
        }
        match retry_on_intr(|| fallocate(self.backing, how, place.start, place.end - place.start)) {
            Err(Errno::OPNOTSUPP) => Err(unsupported()),
            changed => Ok(changed?),
        }
    }
}

/// Where in its file system the file's bytes lie, from offset `from` on.
#[expect(unsafe_code, reason = "there is no safe form of this ioctl")]
fn places(file: &File, mut from: u64) -> io::Result<Vec<Range<u64>>> {
    let (mut places, end) = (Vec::new(), file.metadata()?.len());
    while from < end {
        let mut map = ExtentMap {
            start: from,
            length: end - from,
            flags: 0,
            found: 0,
            room: EXTENTS_PER_CALL as u32,
            reserved: 0,
            extents: [Extent::default(); _],
        };
        // SAFETY: the kernel writes one `fiemap` and at most `room` extents after it, which is `map`.
        if unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP, &raw mut map) } < 0 {
            return Err(io::Error::last_os_error());
        }
        if map.found == 0 {
            return Err(io::Error::other("the balloon of its disk has a hole"));
        }
        for extent in map.extents.iter().take(map.found as usize) {
            // The first may begin before what was asked for, and the last may end after it.
            let (first, last) = (extent.logical.max(from), (extent.logical + extent.length).min(end));
            places
                .push(extent.physical + (first - extent.logical)..extent.physical + (last - extent.logical));
            from = last;
        }
    }
    Ok(places)
}
