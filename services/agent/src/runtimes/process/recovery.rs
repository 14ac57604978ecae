//! Finds the sandboxes that an earlier run of the agent left in its data folder, and adopts or removes them.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use futures::future::join_all;
use sandfleet_events::{Driver, Resources};

use super::connection::Connection;
use super::folder::{ACTIVE_FOLDER, Folder, PREPARED_FOLDER, Record};
use super::instance::ProcessInstance;
use super::launcher::Profile;
use super::resources::HostResources;
use crate::cgroups::Cgroup;
use crate::lease::Lease;
use crate::machine::Machine;
use crate::runtime::{Adopted, Allocation, BootSpec, Ended, Instance};
use crate::runtimes::plugin::Found;

pub(super) async fn adopt(profile: &'static Profile, machine: &Machine) -> anyhow::Result<Found> {
    remove_all(profile, &machine.data.join(PREPARED_FOLDER)).await?;
    let (mut found, mut living) = (Found::default(), Vec::new());
    for resources in find_all(profile, &machine.data.join(ACTIVE_FOLDER)).await? {
        let allocation = resources.record.allocation.clone().filter(|it| it.log != Allocation::NO_LOG);
        match allocation.zip(resources.folder.read_lease().ok()) {
            None => resources.remove().await,
            Some((allocation, lease)) if resources.is_alive() => living.push((allocation, lease, resources)),
            Some((allocation, lease)) => {
                let instance = ProcessInstance::new(profile, resources, None, None);
                found.ended.push(Ended { allocation, lease, exit: instance.end().await });
            }
        }
    }
    // By now those that have ended have made room.
    for (allocation, lease, resources) in living {
        found.living.push(take_over(profile, machine, allocation, lease, resources).await);
    }
    Ok(found)
}

async fn take_over(
    profile: &'static Profile,
    machine: &Machine,
    allocation: Allocation,
    lease: Lease,
    mut resources: HostResources,
) -> Adopted {
    let uid = allocation.uid;
    resources.take_over(&machine.space).await;
    if let Some(pin) = resources.record.spec.pin.filter(|pin| !pin.is_on_host) {
        resources.image = machine.images.pin(pin.image);
    }
    let connection = Connection::resume(resources.folder.path(), &machine.data_threads)
        .inspect_err(|error| tracing::warn!(%uid, "cannot open the channel of a sandbox's guest: {error}"));
    let instance = ProcessInstance::new(profile, resources, connection.ok(), None);
    if let Err(error) = instance.take_over(lease) {
        tracing::warn!(%uid, "cannot set a sandbox's lease or freezer: {error}");
    }
    super::volumes::spawn_guards(profile, machine, uid, &instance.handles);
    Adopted { allocation, lease, instance: Arc::new(instance) }
}

pub(super) async fn remove_all(profile: &'static Profile, root: &Path) -> anyhow::Result<()> {
    join_all(find_all(profile, root).await?.into_iter().map(HostResources::remove)).await;
    Ok(())
}

/// This runtime's sandboxes, and any whose record cannot be read. Those have no allocation, and so are to be removed.
async fn find_all(profile: &'static Profile, root: &Path) -> anyhow::Result<Vec<HostResources>> {
    let mut found = Vec::new();
    for folder in Folder::all_in(root).with_context(|| format!("cannot read {}", root.display()))? {
        let path = folder.path().to_owned();
        let record = folder.read_record().unwrap_or_else(|error| {
            if folder.has_living_guest() {
                tracing::warn!(
                    "the record in {} cannot be read, so its sandbox is ended: {error}",
                    path.display()
                );
            }
            record_for_removal(&folder, profile.driver)
        });
        if record.runtime != profile.driver {
            continue;
        }
        match HostResources::find(profile, folder, record).await {
            // Nothing else tells of the sandbox, so the folder stays until the lease has ended it.
            Ok(lost)
                if lost.guest.is_none() && lost.record.cgroup.is_none() && lost.folder.has_living_guest() =>
            {
                tracing::warn!("the processes of the sandbox in {} cannot be found", path.display());
            }
            Ok(resources) => found.push(resources),
            Err(error) => tracing::warn!("cannot take over the sandbox in {}: {error}", path.display()),
        }
    }
    Ok(found)
}

/// The kernel knows the cgroup of a guest that lives, which must be thawed before the guest can die.
fn record_for_removal(folder: &Folder, runtime: Driver) -> Record {
    let cgroup = folder.read_pid().and_then(Cgroup::of_sandbox_with).filter(|_| folder.has_living_guest());
    Record::new(BootSpec::new(None, Resources::default()), runtime, cgroup)
}
