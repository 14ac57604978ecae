//! Carries a real sandbox between its runtime and the store of chunks, through a scratch folder.
//!
//! ```text
//! files.tar   the sandbox's own files
//! memory/     its memory and processes, as its runtime writes them
//! ```
//!
//! The values of its `env` and its [`Summary`] are the checkpoint's metadata, which is never on the disk in the clear.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::sync::Arc;

use anyhow::Context;
use sandfleet_events::agent::{RestoreOrder, SaveOrder};
use sandfleet_events::{
    Checkpoint, Digest, Env, Platform, SandboxUid, SaveFailureCause, Saved, TemplateSettings, WorkerId,
};
use sandfleet_guest_protocol::Summary;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::{Loaded, SaveError};
use crate::chunks::{self, Fetched, GuestProgram, MEMORY_FOLDER, Precopy, Scratch};
use crate::machine::Machine;
use crate::resident::Resident;
use crate::runtime::{self, Restore, SaveLimits, SavedMemory};
use crate::runtimes::GuestPrograms;

const FILES: &str = "files.tar";

#[derive(Serialize, Deserialize)]
struct Metadata {
    env: Env,
    #[serde(flatten)]
    summary: Summary,
}

/// Where a runtime writes a sandbox.
struct Target {
    folder: Scratch,
    checkpoint: runtime::Checkpoint,
    limits: SaveLimits,
}

impl Target {
    async fn create(machine: &Machine, sandbox: &Resident, keeps: Saved) -> Result<Self, runtime::SaveError> {
        let has_memory = keeps == Saved::Memory;
        // The most that its memory, or files that are in memory, can come to. Only the cache makes way for it.
        let memory_bytes = u64::from(sandbox.allocation.limits().memory_mib) << 20;
        let folder = machine.chunks.scratch(memory_bytes).await?;
        let memory = has_memory.then(|| folder.path().join(MEMORY_FOLDER));
        memory.iter().try_for_each(fs::create_dir)?;
        let checkpoint = runtime::Checkpoint { files: File::create_new(folder.path().join(FILES))?, memory };
        let pin = sandbox.allocation.origin.as_ref().map(|origin| origin.spec.pin.as_deref());
        let files_bytes = match pin {
            Some(Some(pin)) => memory_bytes.max(u64::from(pin.disk_mib) << 20),
            Some(None) => memory_bytes.max(u64::from(TemplateSettings::default().disk_mib) << 20),
            None => folder.room_bytes(),
        };
        let limits = SaveLimits { files_bytes, room_bytes: folder.room_bytes() };
        Ok(Self { folder, checkpoint, limits })
    }
}

impl From<runtime::SaveError> for SaveError {
    fn from(error: runtime::SaveError) -> Self {
        let cause = match error {
            runtime::SaveError::Memory(_) => SaveFailureCause::Memory,
            runtime::SaveError::Other(_) => SaveFailureCause::Other,
        };
        Self { cause, message: error.to_string() }
    }
}

impl From<chunks::SaveError> for SaveError {
    fn from(error: chunks::SaveError) -> Self {
        Self { cause: error.cause, message: error.message }
    }
}

pub(super) async fn precopy(
    machine: &Machine,
    sandbox: &Resident,
    order: &SaveOrder,
) -> Result<Precopy, SaveError> {
    let Target { folder, checkpoint, limits } = Target::create(machine, sandbox, order.keeps).await?;
    if let Err(error) = sandbox.instance.precopy(checkpoint, limits).await {
        tracing::debug!(uid = %sandbox.allocation.uid, "only some of a sandbox is copied ahead: {error:#}");
    }
    let key = order.key.clone();
    let save =
        chunks::Save { id: order.id, key, folder, metadata: Vec::new(), guest: None, is_leaving: true };
    Ok(machine.chunks.precopy(save).await?)
}

pub(super) async fn save(
    machine: &Machine,
    sandbox: &Resident,
    order: &SaveOrder,
    precopy: Option<Precopy>,
    worker: &WorkerId,
) -> Result<Checkpoint, SaveError> {
    let env = match sandbox.may_have_env() {
        true => sandbox.instance.env().await.map_err(SaveError::other)?,
        false => BTreeMap::new(),
    };
    let disk = sandbox.instance.disk().await;
    let Target { folder, checkpoint, limits } = Target::create(machine, sandbox, order.keeps).await?;
    let (memory, folder) = sandbox.save_holding(folder, sandbox.instance.save(checkpoint, limits)).await;
    let memory = memory?;
    let summary =
        Summary::new(disk, sandbox.recorder.history(), sandbox.instance.output().unwrap_or_default());
    let metadata = serde_json::to_vec(&Metadata { env: env.into_iter().collect(), summary })
        .map_err(SaveError::other)?;
    let guest = memory.as_ref().and_then(|platform| platform.guest);
    let save = chunks::Save {
        id: order.id,
        key: order.key.clone(),
        folder,
        metadata,
        guest: guest
            .map(|digest| GuestProgram { digest, path: GuestPrograms::new(&machine.data).path(digest) }),
        is_leaving: order.is_move,
    };
    let stored = machine.chunks.store(save, precopy).await?;
    Ok(Checkpoint {
        id: order.id,
        manifest: stored.manifest,
        key: order.key.source,
        parts: stored.parts,
        worker: worker.clone(),
        memory: memory.map(Arc::new),
    })
}

/// The platform whose memory is to be restored, if any is.
pub(super) fn memory_of(order: &RestoreOrder) -> Option<&Platform> {
    order.checkpoint.memory.as_deref().filter(|_| order.keeps == Saved::Memory)
}

pub(super) async fn load(
    machine: &Machine,
    sandbox: SandboxUid,
    order: &RestoreOrder,
) -> anyhow::Result<Loaded<Arc<Fetched>>> {
    let guest = async {
        let Some(digest) = memory_of(order).and_then(|platform| platform.guest) else { return Ok(()) };
        fetch_guest(machine, sandbox, digest).await.context("cannot get the guest that is in its memory")
    };
    let chunks = machine.chunks.fetch(sandbox, &order.checkpoint, &order.key, order.keeps);
    let (content, ()) = tokio::try_join!(chunks, guest)?;
    // The parser's message could quote a value.
    let Metadata { env, summary, .. } =
        serde_json::from_slice(content.metadata()).ok().context("its env cannot be read")?;
    Ok(Loaded { content, env, history: summary.history })
}

async fn fetch_guest(machine: &Machine, sandbox: SandboxUid, digest: Digest) -> anyhow::Result<()> {
    let programs = GuestPrograms::new(&machine.data);
    if programs.has(digest) {
        return Ok(());
    }
    let guest = machine.chunks.fetch_guest(sandbox, digest).await?;
    spawn_blocking(move || programs.add(digest, guest)).await?
}

pub(super) fn open(content: &Fetched, order: &RestoreOrder) -> anyhow::Result<Restore> {
    let memory = |platform: &Platform| SavedMemory {
        folder: content.path().join(MEMORY_FOLDER),
        guest: platform.guest,
    };
    Ok(Restore {
        files: File::open(content.path().join(FILES)).context("its checkpoint has no files")?,
        memory: memory_of(order).map(memory),
        is_copy: order.is_copy,
    })
}
