//! The mount namespace on the host that has a sandbox's volumes. That is the guest's, or that of the process which
//! serves the files of a sandbox with a kernel of its own.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, anyhow, ensure};
use sandfleet_events::{MountedVolume, Uid};
use sandfleet_guest_protocol::mounts::{MOUNT_WORD, MountPlan, MountStep, NAMESPACE_FD, ROOT_FD};
use tokio::time::timeout;

use super::saved::SavedMount;
use crate::cgroups::Cgroup;
use crate::child::{self, OWN_PROGRAM, complaint_in};
use crate::guest::STEP_TIMEOUT;
use crate::runtimes::process::folder::Folder;
use crate::runtimes::process::handles::GONE;
use crate::runtimes::process::launcher::Profile;
use crate::volumes::FILES;

/// It keeps the sandbox's mounts from going, so hold it only for a moment.
pub(crate) struct MountNamespace {
    pid: i32,
    namespace: File,
    root: File,
}

#[derive(Debug, PartialEq)]
pub(super) struct Mount {
    pub id: u64,
    /// The sandbox can move it, by renaming a folder above.
    pub point: PathBuf,
    pub is_read_only: bool,
}

impl MountNamespace {
    pub(in crate::runtimes::process) fn open(
        profile: &Profile,
        folder: &Folder,
        cgroup: Option<&Cgroup>,
    ) -> anyhow::Result<Self> {
        let find = || match profile.binder {
            Some(binder) => binder.file_server(cgroup?),
            None => folder.read_pid().filter(|_| folder.has_living_guest()),
        };
        let pid = find().context(GONE)?;
        let open =
            |name| File::open(format!("/proc/{pid}/{name}")).context("the agent cannot reach its mounts");
        let opened = Self { pid, namespace: open("ns/mnt")?, root: open("root")? };
        // If that process still lives, the pid was its own.
        ensure!(find() == Some(pid), GONE);
        Ok(opened)
    }

    pub(super) fn find(&self, volume: Uid) -> anyhow::Result<Option<Mount>> {
        let table = fs::read(format!("/proc/{}/mountinfo", self.pid))?;
        Ok(find_in(&String::from_utf8_lossy(&table), volume))
    }

    pub(super) async fn change(&self, steps: Vec<MountStep>) -> anyhow::Result<()> {
        if steps.is_empty() {
            return Ok(());
        }
        let plan = serde_json::to_string(&MountPlan { enters: true, steps })?;
        let mut command = Command::new(OWN_PROGRAM);
        command.arg0("sandfleet").args(["guest", MOUNT_WORD, &plan]).stdin(Stdio::null());
        let inherited =
            [(NAMESPACE_FD, self.namespace.try_clone()?.into()), (ROOT_FD, self.root.try_clone()?.into())];
        child::detach(&mut command, Vec::new(), inherited)?;
        let running = tokio::process::Command::from(command).kill_on_drop(true).output();
        let output =
            timeout(STEP_TIMEOUT, running).await.context("the shared file system does not answer")??;
        ensure!(output.status.success(), complaint_in(&output.stderr).unwrap_or(output.status.to_string()));
        Ok(())
    }

    /// Writes into a dump of memory where the sandbox has its volumes.
    pub fn save(&self, volumes: &[MountedVolume], memory: &Path) -> anyhow::Result<()> {
        let describe = |volume: &MountedVolume| {
            let found = volume.pin.map(|pin| self.find(pin.uid)).transpose()?.flatten();
            let mount = found.ok_or_else(|| anyhow!("it has lost its volume {}", volume.name))?;
            anyhow::Ok(SavedMount {
                path: volume.path.clone(),
                read_only: volume.read_only,
                mount_point: mount.point,
            })
        };
        Ok(SavedMount::write_all(&volumes.iter().map(describe).collect::<Result<Vec<_>, _>>()?, memory)?)
    }
}

/// A mount names its folder in the field for its root, or on NFS in that for its source.
fn find_in(mountinfo: &str, volume: Uid) -> Option<Mount> {
    let folder = format!("/{volume}/{FILES}");
    mountinfo.lines().find_map(|line| {
        let (own, of_file_system) = line.split_once(" - ")?;
        let [id, _, _, root, point, options, ..] = own.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let source = of_file_system.split(' ').nth(1)?;
        let mount = Mount {
            id: id.parse().ok()?,
            point: point
                .replace("\\040", " ")
                .replace("\\011", "\t")
                .replace("\\012", "\n")
                .replace("\\134", "\\")
                .into(),
            is_read_only: options.split(',').any(|option| option == "ro"),
        };
        (root.ends_with(&folder) || source.ends_with(&folder)).then_some(mount)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_is_found_by_its_folder_and_never_by_its_mount_point() {
        let table = "1 0 8:1 /other /0000000000000001/files rw - ext4 /dev/sda rw\n\
                     2 0 8:1 /srv/0000000000000001/files /my\\040data ro,nosuid shared:1 - ext4 /dev/sda rw\n\
                     3 0 0:50 / /b rw,nosuid - nfs4 nas:/export/0000000000000002/files rw,vers=4.1";
        let mount = |id, point: &str, is_read_only| Some(Mount { id, point: point.into(), is_read_only });
        assert_eq!(
            [1, 2, 3].map(|uid| find_in(table, Uid(uid))),
            [mount(2, "/my data", true), mount(3, "/b", false), None]
        );
    }
}
