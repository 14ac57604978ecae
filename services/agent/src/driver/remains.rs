//! Finds, or removes, the sandboxes that an earlier run of the agent left in its data folder.

use std::path::Path;

use anyhow::Context;
use futures::future::join_all;

use super::enclosure::Enclosure;
use super::folder::Folder;

pub(super) const SANDBOXES_FOLDER: &str = "sandboxes";
/// For those that are prepared, and not yet activated.
pub(super) const BLANKS_FOLDER: &str = "blanks";

/// All but those of a run that died before it made a process or a cgroup.
pub(super) async fn find_all(root: &Path) -> anyhow::Result<Vec<Enclosure>> {
    let mut found = Vec::new();
    for folder in Folder::all_in(root).with_context(|| format!("cannot read {}", root.display()))? {
        match folder.read_record() {
            Ok(record) => found.push(Enclosure::find(folder, record).await?),
            Err(_) => folder.remove(),
        }
    }
    Ok(found)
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
