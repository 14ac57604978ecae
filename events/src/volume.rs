//! Volumes: folders on a shared file system, which outlive the sandboxes that mount them.

use std::path::{Component, Path};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::growing::growing;
use crate::resources::within;
use crate::words::words;
use crate::{ApiError, TenantId, Timestamp, Uid, VolumeName, excerpt};

/// A worker that can mount volumes has this label, as `true`.
pub const VOLUMES_LABEL: &str = "sandfleet/volumes";
/// Its value tells one shared file system from another.
pub const VOLUME_STORE_LABEL: &str = "sandfleet/volume-store";

const DEFAULT_SIZE_MIB: u32 = 10 << 10;
const MAX_SIZE_MIB: u32 = 1_000_000_000;
const MAX_MOUNTS: usize = 16;
const MAX_MOUNT_PATH_BYTES: usize = 255;
/// Nothing can be mounted in these.
const KERNEL_FOLDERS: [&str; 3] = ["dev", "proc", "sys"];
/// A sandbox could run nothing with one of these hidden.
const SYSTEM_FOLDERS: [&str; 6] = ["bin", "etc", "lib", "lib64", "sbin", "usr"];
const MAX_OWNER: u32 = 65_535;
const MAX_MODE: u32 = 0o7777;

/// A request for a volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewVolume {
    pub name: VolumeName,
    /// What its files may take. The default is 10,240, or what is left of the tenant's quota if that is less.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 1000000000)]
    pub size_mib: Option<u32>,
}

impl NewVolume {
    pub fn new(name: VolumeName, size_mib: Option<u32>) -> Self {
        Self { name, size_mib }
    }

    #[doc(hidden)]
    pub fn checked_size_mib(&self) -> Result<u32, ApiError> {
        within("size_mib", self.size_mib.unwrap_or(DEFAULT_SIZE_MIB), 1, MAX_SIZE_MIB)
    }
}

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Volume {
        pub name: VolumeName,
        /// Also the name of its folder on the shared file system.
        pub uid: Uid,
        pub tenant: TenantId,
        pub size_mib: u32,
        pub created_at: Timestamp,
        /// How many live sandboxes have it, waiting and paused ones included.
        pub mounts: u64,
    }
}

growing! {
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct VolumeUsage {
        /// What its files take on the shared file system. Each file and folder counts as at least 4 KiB.
        pub used_bytes: u64,
        pub limit_bytes: u64,
    }
}

/// A volume that a claim asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct VolumeMount {
    pub name: VolumeName,
    /// Where the sandbox sees it: an absolute path, whose folders are made if they are missing.
    #[schema(max_length = 255)]
    pub path: String,
    #[serde(default)]
    pub read_only: bool,
}

impl VolumeMount {
    pub fn new(name: VolumeName, path: impl Into<String>, read_only: bool) -> Self {
        Self { name, path: path.into(), read_only }
    }
}

/// A volume that a sandbox has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct MountedVolume {
    pub name: VolumeName,
    pub path: String,
    pub read_only: bool,
    /// Set once the claim is accepted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pin: Option<VolumePin>,
}

impl From<MountedVolume> for VolumeMount {
    fn from(MountedVolume { name, path, read_only, .. }: MountedVolume) -> Self {
        Self { name, path, read_only }
    }
}

growing! {
    /// What a volume's name stands for, and all that a worker needs to know of it.
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct VolumePin {
        pub uid: Uid,
        pub size_mib: u32,
        /// The shared file system that has it. Absent until a worker of the region has offered one.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub store: Option<Uid>,
    }
}

impl VolumePin {
    pub fn limit_bytes(&self) -> u64 {
        u64::from(self.size_mib) << 20
    }
}

words! {
    EntryKind { File, Folder, Link, Other }
}

growing! {
    /// A file, folder or link in a volume.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct VolumeEntry {
        /// From the top of the volume, which is `/`.
        pub path: String,
        pub kind: EntryKind,
        pub bytes: u64,
        pub mode: u32,
        /// As sandboxes see them.
        pub uid: u32,
        pub gid: u32,
        pub accessed_at: Timestamp,
        pub modified_at: Timestamp,
        /// The last change to its content, name, owner or mode.
        pub changed_at: Timestamp,
        /// What a link points to.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub target: Option<String>,
    }
}

/// The owner and mode of a file or folder in a volume. An omitted field keeps its value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EntryAttributes {
    /// What is new belongs to 1000, which is a sandbox's `user`.
    #[schema(maximum = 65535)]
    pub uid: Option<u32>,
    #[schema(maximum = 65535)]
    pub gid: Option<u32>,
    /// In decimal. A new file has 420, which is 0644, and a new folder 493, which is 0755.
    #[schema(maximum = 4095)]
    pub mode: Option<u32>,
}

impl EntryAttributes {
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), ApiError> {
        [("uid", self.uid, MAX_OWNER), ("gid", self.gid, MAX_OWNER), ("mode", self.mode, MAX_MODE)]
            .into_iter()
            .try_for_each(|(name, value, most)| within(name, value.unwrap_or(0), 0, most).map(drop))
    }
}

/// Gives a claim's mounts with their paths in the shortest form.
pub(crate) fn validate_mounts(asked: Vec<VolumeMount>) -> Result<Vec<MountedVolume>, ApiError> {
    let refuse = |why: String| ApiError::invalid(format!("volumes: {why}"));
    if asked.len() > MAX_MOUNTS {
        return Err(refuse(format!("there are {}: name at most {MAX_MOUNTS}", asked.len())));
    }
    let mut mounts = Vec::<MountedVolume>::new();
    for VolumeMount { name, path, read_only } in asked {
        let path = mount_path(&path).map_err(|why| refuse(format!("the path {} {why}", excerpt(&path))))?;
        if mounts.iter().any(|other| other.name == name) {
            return Err(refuse(format!("{name} is there twice: mount it once")));
        }
        let is_within = |inner: &str, outer: &str| Path::new(inner).starts_with(outer);
        if let Some(other) =
            mounts.iter().find(|other| is_within(&path, &other.path) || is_within(&other.path, &path))
        {
            return Err(refuse(format!("{name} and {} overlap: mount them side by side", other.name)));
        }
        mounts.push(MountedVolume { name, path, read_only, pin: None });
    }
    Ok(mounts)
}

/// The error follows the path.
fn mount_path(text: &str) -> Result<String, &'static str> {
    if text.len() > MAX_MOUNT_PATH_BYTES {
        return Err("is too long: use at most 255 bytes");
    }
    // CRIU names a mount by its path in brackets.
    if text.contains(|c: char| c.is_control() || matches!(c, '[' | ']' | '\\')) {
        return Err("has a control character, a bracket or a backslash: leave it out");
    }
    if !text.starts_with('/') || Path::new(text).components().any(|part| part == Component::ParentDir) {
        return Err("must be absolute, with no `..`, such as /data");
    }
    let names: Vec<_> = text.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    let is_reserved = match names[..] {
        [] => true,
        [only] if SYSTEM_FOLDERS.contains(&only) => true,
        [first, ..] => KERNEL_FOLDERS.contains(&first),
    };
    if is_reserved {
        Err("is the system's: use another, such as /data")
    } else {
        Ok(format!("/{}", names.join("/")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(asked: &[(&str, &str)]) -> Result<Vec<String>, ApiError> {
        let asked = asked.iter().map(|(name, path)| VolumeMount::new(name.parse().unwrap(), *path, false));
        Ok(validate_mounts(asked.collect())?.into_iter().map(|mount| mount.path).collect())
    }

    #[test]
    fn a_path_is_tidied_and_may_share_a_prefix_with_another() {
        let tidied = paths(&[("a", "//data/./"), ("b", "/data2"), ("c", "/etc/app"), ("d", "/my déjà")]);
        assert_eq!(tidied.unwrap(), ["/data", "/data2", "/etc/app", "/my déjà"]);
    }

    #[test]
    fn a_mount_that_could_not_work_is_refused() {
        for path in
            ["", "data", "/", "/a/../b", "/proc/1", "/./dev", "/usr/", "/a\n", "/a]", &"/a".repeat(128)]
        {
            assert!(paths(&[("a", path)]).unwrap_err().message.starts_with("volumes: the path"), "{path}");
        }
        for pair in [[("a", "/x"), ("a", "/y")], [("a", "/x/y"), ("b", "/x")], [("a", "/x"), ("b", "/x/")]] {
            assert!(paths(&pair).is_err(), "{pair:?}");
        }
    }
}
