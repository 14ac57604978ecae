//! Each sandbox's disk: a sparse file with an ext4 file system, on a loop device that goes with its last user.
//! `balloon` keeps the sandbox out of the holes.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use backon::BlockingRetryable;
use rustix::fs::{IFlags, MemfdFlags, SeekFrom, ioctl_getflags, ioctl_setflags, memfd_create, seek};
use rustix::io::Errno;
use sandfleet_bus::internal::retry_policy;

use crate::devices;

const BLOCK_BYTES: usize = 4096;
/// No sandbox outlives its machine, so a disk needs no journal or spare superblock. That leaves little to copy.
const FORMAT: &str = "-q -F -b 4096 -I 256 -i 16384 -m 0 -O ^has_journal,^resize_inode,sparse_super2 \
                      -E num_backup_sb=0,lazy_itable_init=1,nodiscard";
const MOST_SIZES_KEPT: usize = 32;
/// Another process may take a free device first.
const LOOP_ATTEMPTS: usize = 100;
const FIRST_RETRY_DELAY: Duration = Duration::from_micros(100);
const LONGEST_RETRY_DELAY: Duration = Duration::from_millis(2);
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4C82;
const LOOP_CONFIGURE: libc::Ioctl = 0x4C0A;
const LO_FLAGS_AUTOCLEAR: u32 = 4;

/// The blocks of an empty file system that are not all zeros, by their offsets.
type Pattern = Vec<(u64, [u8; BLOCK_BYTES])>;

pub(super) struct LoopDisks {
    mkfs: PathBuf,
    /// By size. Running mkfs takes longer than the rest of a start.
    patterns: Mutex<HashMap<u32, Arc<Pattern>>>,
}

/// The kernel's `struct loop_config`.
#[repr(C)]
struct LoopConfig {
    file: u32,
    before_flags: [u32; 14],
    flags: u32,
    after_flags: [u64; 30],
}

impl LoopDisks {
    pub fn new(mkfs: PathBuf) -> Self {
        Self { mkfs, patterns: Mutex::default() }
    }

    /// Makes `file` an empty disk. Gives its device, which lasts until it is neither open nor mounted.
    pub fn create(&self, file: &File, mib: u32) -> anyhow::Result<(PathBuf, File)> {
        // Btrfs would need new space to write over a block. Other file systems refuse the flag, and need none.
        let _ = ioctl_getflags(file).and_then(|flags| ioctl_setflags(file, flags | IFlags::NOCOW));
        file.set_len(u64::from(mib) << 20)?;
        for (offset, block) in self.pattern(mib)?.iter() {
            file.write_all_at(block, *offset)?;
        }
        attach(file).context("cannot set up a loop device")
    }

    fn pattern(&self, mib: u32) -> anyhow::Result<Arc<Pattern>> {
        let patterns = || self.patterns.lock().expect("nothing panics under this lock");
        if let Some(pattern) = patterns().get(&mib) {
            return Ok(Arc::clone(pattern));
        }
        let pattern = Arc::new(format(&self.mkfs, mib)?);
        let mut patterns = patterns();
        if patterns.len() == MOST_SIZES_KEPT {
            patterns.clear();
        }
        patterns.insert(mib, Arc::clone(&pattern));
        Ok(pattern)
    }
}

fn format(mkfs: &Path, mib: u32) -> anyhow::Result<Pattern> {
    let file = File::from(memfd_create("disk", MemfdFlags::CLOEXEC)?);
    file.set_len(u64::from(mib) << 20)?;
    let mut command = Command::new(mkfs);
    let made =
        command.args(FORMAT.split_whitespace()).arg("/proc/self/fd/0").stdin(file.try_clone()?).output()?;
    ensure!(made.status.success(), "mkfs.ext4 failed: {}", String::from_utf8_lossy(&made.stderr).trim());

    let (mut pattern, mut offset) = (Pattern::new(), 0);
    loop {
        offset = match seek(&file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(pattern),
            found => found?,
        };
        let mut block = [0; BLOCK_BYTES];
        file.read_exact_at(&mut block, offset)?;
        if block != [0; BLOCK_BYTES] {
            pattern.push((offset, block));
        }
        offset += BLOCK_BYTES as u64;
    }
}

#[expect(unsafe_code, reason = "there is no safe form of these ioctls")]
fn attach(file: &File) -> io::Result<(PathBuf, File)> {
    let open = |path: &Path| File::options().read(true).write(true).open(path);
    let checked = |result| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) };
    let control = open(devices::loop_control()?)?;
    let config = LoopConfig {
        file: file.as_raw_fd().cast_unsigned(),
        before_flags: [0; _],
        flags: LO_FLAGS_AUTOCLEAR,
        after_flags: [0; _],
    };
    let take_free_device = || {
        // SAFETY: the call takes no argument.
        let number = checked(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })?;
        let path = devices::loop_device(number)?;
        let device = open(&path)?;
        // SAFETY: the kernel reads one `loop_config`, whose layout `config` has.
        checked(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &raw const config) })?;
        io::Result::Ok((path, device))
    };
    take_free_device
        .retry(retry_policy(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY).with_max_times(LOOP_ATTEMPTS))
        .when(|error| matches!(error.raw_os_error(), Some(libc::EBUSY | libc::ENXIO)))
        .call()
}

const _: () = assert!(size_of::<LoopConfig>() == 304);
