//! Where default data folders live.

use std::path::PathBuf;

use anyhow::Context;

pub fn state_folder() -> anyhow::Result<PathBuf> {
    let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = chosen.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(base.context("there is no home folder: set HOME, or pass --data")?.join("sandfleet"))
}
