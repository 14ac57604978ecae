//! Where a group's folder is. Under v1 a container is shown only its own part of each hierarchy, while
//! `/proc/self/cgroup` still gives the whole path.

use std::fs;
use std::path::{Path, PathBuf};

/// The text of `/proc/self/mountinfo`.
#[derive(Default)]
pub(super) struct Mounts(String);

impl Mounts {
    pub fn read() -> Self {
        Self(String::from_utf8_lossy(&fs::read("/proc/self/mountinfo").unwrap_or_default()).into_owned())
    }

    /// The folder of the group at `path`, in the hierarchy that is mounted at `mount_point`.
    pub fn folder(&self, mount_point: &Path, path: &str) -> PathBuf {
        // `cpu` is often a link to `cpu,cpuacct`.
        let real = mount_point.canonicalize().unwrap_or_else(|_| mount_point.to_owned());
        let shown = self.0.lines().rev().find_map(|line| {
            let mut fields = line.split(' ').skip(3);
            let (root, point) = (fields.next()?, fields.next()?);
            (Path::new(point) == real).then(|| root.replace(r"\040", " ").replace(r"\134", r"\"))
        });
        let beneath = shown.and_then(|root| Path::new(path).strip_prefix(root).ok());
        mount_point.join(beneath.unwrap_or(Path::new(path.trim_start_matches('/'))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_found_beneath_whatever_part_of_its_hierarchy_is_mounted() {
        let lines = [
            "1 0 0:1 / /m/pids rw - cgroup cgroup rw,pids",
            "2 0 0:2 / /m/memory rw - cgroup cgroup rw,memory",
            r"3 2 0:2 /docker/a\134x2db /m/memory rw - cgroup cgroup rw,memory",
        ];
        let mounts = Mounts(lines.join("\n"));
        let folder = |mount_point, path| mounts.folder(Path::new(mount_point), path);
        assert_eq!(folder("/m/pids", "/docker/a"), Path::new("/m/pids/docker/a"));
        assert_eq!(folder("/m/memory", r"/docker/a\x2db"), Path::new("/m/memory"));
        assert_eq!(folder("/m/memory", r"/docker/a\x2db/c"), Path::new("/m/memory/c"));
        assert_eq!(folder("/m/cpu", "/a"), Path::new("/m/cpu/a"));
    }
}
