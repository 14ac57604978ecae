//! The tables that the committed state consists of. The view holds them, and a snapshot stores them.

#![warn(clippy::wildcard_enum_match_arm)]

pub(crate) mod arrivals;
pub(crate) mod asset_table;
pub(crate) mod assets;
pub(crate) mod backlogs;
pub(crate) mod builds;
pub(crate) mod controls;
pub(crate) mod deletions;
pub(crate) mod ended;
pub(crate) mod jobs;
pub(crate) mod kept;
pub(crate) mod keys;
pub(crate) mod links;
pub(crate) mod locks;
pub(crate) mod manifest_updates;
pub(crate) mod manifests;
pub(crate) mod mounts;
pub(crate) mod parts;
pub(crate) mod pools;
pub(crate) mod region;
pub(crate) mod sandboxes;
pub(crate) mod secrets;
pub(crate) mod spills;
pub(crate) mod templates;
pub(crate) mod tokens;
pub(crate) mod tombstones;
pub(crate) mod used_ids;
pub(crate) mod volumes;
pub(crate) mod webhooks;
pub(crate) mod workers;
