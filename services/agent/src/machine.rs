//! What this machine offers its runtimes, and what they share.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use sandfleet_bus::internal::data_threads;
use sandfleet_events::{Pin, TemplateSettings};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use crate::cgroups::Cgroups;
use crate::child::OWN_PROGRAM;
use crate::chunks::Chunks;
use crate::images::Images;
use crate::network::Outbound;
use crate::runtime::Capabilities;
use crate::space::{Need, Space};

const IMAGES_FOLDER: &str = "images";
const CHUNKS_FOLDER: &str = "chunks";
const BOOTS_AT_ONCE: usize = 8;

/// What each cache may keep of what is not in use.
#[derive(Clone, Copy, Default)]
pub(crate) struct CacheSizes {
    pub image_bytes: u64,
    pub chunk_bytes: u64,
}

pub(crate) struct Machine {
    /// The data folder. The path is absolute, since a runtime's programs start in another folder.
    pub data: PathBuf,
    /// An error says why there are none.
    pub cgroups: Result<Cgroups, String>,
    /// Likewise.
    pub outbound: Result<Outbound, String>,
    pub space: Arc<Space>,
    pub images: Arc<Images>,
    pub chunks: Arc<Chunks>,
    /// None if the worker has no shared file system.
    pub volumes: Option<crate::volumes::Store>,
    pub guest_program: File,
    /// Hold a permit while a guest boots.
    pub boots: Semaphore,
    /// The guests' channels run here, so that no order or heartbeat waits behind their bytes.
    pub data_threads: Handle,
}

impl Machine {
    pub fn open(
        data: &Path,
        cgroups: Result<Cgroups, String>,
        outbound: Result<Outbound, String>,
        min_disk_mib: Option<u32>,
        caches: CacheSizes,
    ) -> anyhow::Result<Self> {
        let space = Space::open(data, min_disk_mib)?;
        Ok(Self {
            data: std::path::absolute(data)?,
            cgroups,
            outbound,
            images: Images::open(&data.join(IMAGES_FOLDER), caches.image_bytes, Arc::clone(&space))?,
            chunks: Chunks::open(&data.join(CHUNKS_FOLDER), caches.chunk_bytes, Arc::clone(&space))?,
            space,
            guest_program: sealed_program().context("cannot copy the guest's program")?,
            volumes: None,
            boots: Semaphore::new(BOOTS_AT_ONCE),
            data_threads: data_threads()?,
        })
    }

    pub fn can_freeze(&self) -> bool {
        self.cgroups.as_ref().is_ok_and(Cgroups::can_freeze)
    }

    /// The space that such a runtime needs to start a sandbox of this template, or of none.
    pub fn space_needed(&self, runtime: Capabilities, pin: Option<Pin>) -> Need {
        let disk_mib = pin.map_or(TemplateSettings::default().disk_mib, |pin| pin.disk_mib);
        self.space.need(runtime.has_disk.then_some(disk_mib))
    }
}

/// A copy of the agent's own program that no sandbox can alter and no upgrade can take away. Guests share its pages.
fn sealed_program() -> io::Result<File> {
    let mut copy =
        File::from(memfd_create("sandfleet-guest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    io::copy(&mut File::open(OWN_PROGRAM)?, &mut copy)?;
    fcntl_add_seals(&copy, SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE)?;
    // A program that is open for writing cannot be run.
    File::open(format!("/proc/self/fd/{}", copy.as_raw_fd()))
}
