//! Finds, or removes, the sandboxes that an earlier run of the agent left in its data folder.

use std::path::Path;

use anyhow::Context;
use futures::future::join_all;
use sandfleet_events::{Driver as Kind, Resources};

use super::Blank;
use super::cgroups::Cgroup;
use super::enclosure::Enclosure;
use super::folder::{Folder, Record};

pub(super) const SANDBOXES_FOLDER: &str = "sandboxes";
/// For those that are prepared, and not yet activated.
pub(super) const BLANKS_FOLDER: &str = "blanks";

/// One whose record cannot be read comes with no tag, and so is to be removed.
pub(super) async fn find_all(root: &Path) -> anyhow::Result<Vec<Enclosure>> {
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
            record_for_removal(&folder)
        });
        match Enclosure::find(folder, record).await {
            // Its keeper leaves with the folder, so that stays until the lease has ended the sandbox.
            Ok(lost)
                if lost.guest.is_none() && lost.record.cgroup.is_none() && lost.folder.has_living_guest() =>
            {
                tracing::warn!("the processes of the sandbox in {} cannot be found", path.display());
            }
            Ok(enclosure) => found.push(enclosure),
            Err(error) => tracing::warn!("cannot take over the sandbox in {}: {error}", path.display()),
        }
    }
    Ok(found)
}

/// The kernel knows the cgroup of a guest that lives, which must be thawed before the guest can die.
fn record_for_removal(folder: &Folder) -> Record {
    let cgroup = folder.read_pid().and_then(Cgroup::of_sandbox_with).filter(|_| folder.has_living_guest());
    let blank = Blank { pin: None, limits: Resources::default() };
    Record { tag: None, blank, runtime: Kind::Unknown, cgroup }
}

/// Ends and removes whatever sandboxes are in the data folder of an agent that has stopped for good.
pub async fn remove_sandboxes(data: &Path) -> anyhow::Result<()> {
    remove_blanks(data).await?;
    remove_all(&data.join(SANDBOXES_FOLDER)).await
}

/// Removes those that no claim has taken, which are of no use to a later run of the agent.
pub async fn remove_blanks(data: &Path) -> anyhow::Result<()> {
    remove_all(&data.join(BLANKS_FOLDER)).await
}

pub(super) async fn remove_all(root: &Path) -> anyhow::Result<()> {
    if root.exists() {
        join_all(find_all(root).await?.into_iter().map(Enclosure::remove)).await;
    }
    Ok(())
}
