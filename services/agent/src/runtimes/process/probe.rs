//! Tries a real save and restore, since a version number does not tell whether a runtime's works on this kernel.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use hyper::Method;
use sandfleet_events::{Claim, Platform};
use sandfleet_guest_protocol::HEALTH_PATH;
use sandfleet_guest_protocol::lease::uptime;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::guests::GuestPrograms;
use super::launcher::Profile;
use super::platform;
use crate::data_folder::create_private;
use crate::guest::{self, STEP_TIMEOUT};
use crate::lease::Lease;
use crate::runtime::{Allocation, BootSpec, Checkpoint, Purpose, Restore, Runtime, SaveLimits, SavedMemory};

const LEASE: Duration = Duration::from_mins(1);
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// A success is remembered until the machine boots again, or the runtime or the agent changes.
pub(super) async fn run(
    runtime: &dyn Runtime,
    profile: &'static Profile,
    data: &Path,
) -> anyhow::Result<Platform> {
    let checkpointer = profile.checkpointer.context("it keeps only files: use runc, runsc or qemu")?;
    let guests = GuestPrograms::new(data);
    let describing = spawn_blocking(move || {
        anyhow::Ok((platform::describe(profile.driver, checkpointer)?, guests.install_own()?))
    });
    let (platform, guest) = describing.await??;
    let proof = format!("{platform:?} {guest} {}", fs::read_to_string(BOOT_ID)?);
    let proof_path = data.join(format!("saves-memory-{}", profile.driver));
    if fs::read_to_string(&proof_path).is_ok_and(|earlier| earlier == proof) {
        return Ok(platform);
    }
    let scratch = data.join(format!("probe-{}", profile.driver));
    let _ = fs::remove_dir_all(&scratch);
    let outcome = save_and_restore(runtime, &scratch).await;
    let _ = fs::remove_dir_all(&scratch);
    if let Err(error) = outcome {
        bail!("{}. It needs {}", format!("{error:#}").trim_end_matches('.'), checkpointer.requirements());
    }
    let _ = fs::write(proof_path, proof);
    Ok(platform)
}

async fn save_and_restore(runtime: &dyn Runtime, scratch: &Path) -> anyhow::Result<()> {
    let spec = Claim::default().validate()?.spec;
    let allocation = Allocation::for_self_test(&spec);
    let (tar, folder) = (scratch.join("files.tar"), scratch.join("memory"));
    create_private(scratch)?;
    create_private(&folder)?;
    let checkpoint = Checkpoint { files: File::create(&tar)?, memory: Some(folder.clone()) };
    let lease = || Lease::until(uptime() + LEASE);

    let prepared = runtime.start(BootSpec::of(&allocation, &spec), Purpose::SelfTest).await?;
    let original = prepared.activate(&allocation, lease(), &spec).await?;
    let saved = original.save(checkpoint, SaveLimits { files_bytes: u64::MAX, room_bytes: u64::MAX }).await;
    original.end().await;
    let guest = saved.context("a trial save has failed")?.and_then(|platform| platform.guest);

    let restoring = async {
        let restore =
            Restore { files: File::open(&tar)?, memory: Some(SavedMemory { folder, guest }), is_copy: false };
        let restored =
            runtime.restore(restore, &allocation, &spec).await?.activate(&allocation, lease(), &spec).await?;
        let asking = async { guest::ask(restored.connect().await?, Method::GET, HEALTH_PATH).await };
        let answer = timeout(STEP_TIMEOUT, asking).await;
        restored.end().await;
        answer.context("its guest does not answer")?.map(drop)
    };
    restoring.await.context("a trial restore has failed")
}
