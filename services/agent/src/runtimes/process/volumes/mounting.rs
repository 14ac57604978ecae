//! Gives a sandbox the volumes of its claim, and takes from a copy those that only its checkpoint had.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use sandfleet_events::{MountedVolume, SandboxSpec};
use sandfleet_guest_protocol::mounts::{MountPlan, MountStep};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::namespace::MountNamespace;
use super::saved::{SavedMount, slot_of};
use crate::guest::STEP_TIMEOUT;
use crate::machine::Machine;
use crate::runtimes::process::binder::{Binder, SLOTS_MOUNT_POINT, Slot};
use crate::runtimes::process::guests::GuestPrograms;
use crate::runtimes::process::launcher::Profile;
use crate::runtimes::process::resources::HostResources;
use crate::volumes::{FILES, Volume};

/// A start waits this long to learn whether a volume is full. The sandbox's guard sees to a larger one.
const MEASURE_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) struct Mounting {
    profile: &'static Profile,
    wanted: Vec<Wanted>,
    saved: Vec<SavedMount>,
}

struct Wanted {
    mount: MountedVolume,
    volume: Arc<Volume>,
    is_full: bool,
}

impl Wanted {
    async fn find(machine: &Machine, mount: &MountedVolume) -> anyhow::Result<Self> {
        let store =
            machine.volumes.as_ref().context("this worker has none: start its agent with --volumes")?;
        let pin = mount.pin.context("its order does not say which volume that is")?;
        let volume = store.volume(pin);
        timeout(STEP_TIMEOUT, volume.ensure(pin.store))
            .await
            .context("the shared file system does not answer")??;
        let mut is_full = false;
        if !mount.read_only {
            let measured = Arc::clone(&volume);
            // In a task, so that a long walk is not begun again for each start.
            let level = timeout(MEASURE_TIMEOUT, tokio::spawn(async move { measured.level().await })).await;
            is_full = matches!(level, Ok(Ok(Ok(level))) if level.is_over());
        }
        Ok(Self { mount: mount.clone(), volume, is_full })
    }
}

impl Mounting {
    /// `memory` is the dump that the sandbox is to be restored from.
    pub(in crate::runtimes::process) async fn prepare(
        profile: &'static Profile,
        machine: &Machine,
        spec: &SandboxSpec,
        memory: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let mut wanted = Vec::new();
        for mount in &spec.volumes {
            let found = Wanted::find(machine, mount).await;
            wanted.push(found.with_context(|| format!("cannot mount volume {}", mount.name))?);
        }
        Ok(Self { profile, wanted, saved: memory.map(SavedMount::all_in).transpose()?.unwrap_or_default() })
    }

    fn wanted_at(&self, path: &str) -> Option<&Wanted> {
        self.wanted.iter().find(|wanted| wanted.mount.path == path)
    }

    /// A restore needs a folder for each volume of its checkpoint: the claim's own at that path, or an empty one.
    pub fn slots(&self) -> Vec<Slot> {
        let slot = |saved: &SavedMount| {
            let wanted = self.wanted_at(&saved.path);
            Slot {
                name: slot_of(&saved.path),
                source: wanted.map(|wanted| wanted.volume.folder().join(FILES)),
                // CRIU gives a mount the flags that it had, and leaves the sandbox frozen until they are put right.
                is_read_only: self.profile.binder.is_some() && wanted.is_some_and(|it| it.mount.read_only),
            }
        };
        self.saved.iter().map(slot).collect()
    }

    /// A restored sandbox is frozen before and after.
    pub(in crate::runtimes::process) async fn apply(
        &self,
        machine: &Machine,
        sandbox: &HostResources,
    ) -> anyhow::Result<()> {
        if self.wanted.is_empty() && self.saved.is_empty() {
            return Ok(());
        }
        let namespace = MountNamespace::open(self.profile, &sandbox.folder, sandbox.record.cgroup.as_ref())?;
        let (mut outside, mut inside) = (Vec::new(), Vec::new());
        for saved in self.saved.iter().filter(|saved| self.wanted_at(&saved.path).is_none()) {
            match self.profile.binder {
                Some(_) => inside.push(MountStep::Detach { target: saved.path.clone().into() }),
                None => outside.push(MountStep::Detach { target: saved.mount_point.clone() }),
            }
        }
        for Wanted { mount, volume, is_full } in &self.wanted {
            let (read_only, source) = (mount.read_only || *is_full, volume.folder().join(FILES));
            match (namespace.find(volume.pin.uid)?, self.profile.binder) {
                // Restored processes may be writing in a full volume, and only the guard stops them.
                (Some(found), _) if found.is_read_only == read_only || read_only != mount.read_only => {}
                (Some(found), _) => {
                    outside.push(MountStep::SetReadOnly {
                        target: found.point,
                        mount_id: found.id,
                        read_only,
                    });
                }
                (None, None) => {
                    outside.push(MountStep::Attach { source, target: mount.path.clone().into(), read_only })
                }
                (None, Some(_)) => {
                    let slot = Path::new(SLOTS_MOUNT_POINT).join(slot_of(&mount.path));
                    outside.push(MountStep::Attach { source, target: slot.clone(), read_only });
                    inside.push(MountStep::Bind { source: slot, target: mount.path.clone().into() });
                }
            }
            let was_read_only = self.saved.iter().any(|saved| saved.path == mount.path && saved.read_only);
            if self.profile.binder.is_some() && mount.read_only != was_read_only {
                inside.push(MountStep::Remount {
                    target: mount.path.clone().into(),
                    read_only: mount.read_only,
                });
            }
        }
        let changing = async {
            namespace.change(outside).await?;
            match self.profile.binder.filter(|_| !inside.is_empty()) {
                Some(binder) => change_inside(binder, machine, sandbox, inside).await,
                None => Ok(()),
            }
        };
        changing.await.context("cannot mount its volumes").map_err(|error| self.explain(error))
    }

    /// Adds what the processes of a checkpoint may have needed.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let paths: Vec<_> = self.saved.iter().map(|saved| saved.path.as_str()).collect();
        match paths.is_empty() {
            true => error,
            false => {
                error.context(format!("what its processes had open in {} may be missing", paths.join(", ")))
            }
        }
    }
}

/// The sandbox's kernel must run for this.
async fn change_inside(
    binder: &'static dyn Binder,
    machine: &Machine,
    sandbox: &HostResources,
    steps: Vec<MountStep>,
) -> anyhow::Result<()> {
    let guest =
        GuestPrograms::new(&machine.data).folder(sandbox.record.guest.context("its guest is not known")?);
    let (folder, plan) = (sandbox.folder.clone(), MountPlan { enters: false, steps });
    let frozen = sandbox.record.cgroup.as_ref().filter(|_| sandbox.record.is_restored);
    frozen.map(|cgroup| cgroup.set_frozen(false)).transpose()?;
    let running = spawn_blocking(move || binder.run(&folder, &guest, &plan));
    timeout(STEP_TIMEOUT, running).await.context("its kernel does not answer")???;
    frozen.map(|cgroup| cgroup.set_frozen(true)).transpose()?;
    Ok(())
}
