//! Finds a program that a runtime needs.

use std::path::PathBuf;

use anyhow::anyhow;

pub(crate) fn find(program: &str, package: &str) -> anyhow::Result<PathBuf> {
    let found = which::which(program).or_else(|_| which::which_in(program, Some("/usr/sbin:/sbin"), "/"));
    Ok(std::path::absolute(
        found.map_err(|_| anyhow!("{program} is not on PATH: install the {package} package"))?,
    )?)
}
