//! Loads the kernel's modules, by the lists that `depmod` writes.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use crate::module_lists::{files_of, names_of};
use crate::system;

pub fn load(path: &Path) -> io::Result<()> {
    match system::insert_module(&File::open(path)?, path.extension().is_some_and(|ending| ending != "ko")) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        loaded => loaded,
    }
}

/// `releases` has a folder for the kernel's release. `name` may be an alias, which can stand for several modules.
pub fn load_by_name(releases: &Path, name: &str) -> io::Result<()> {
    let folder = releases.join(fs::read_to_string("/proc/sys/kernel/osrelease")?.trim_end());
    let dependencies = fs::read_to_string(folder.join("modules.dep"))?;
    let load_one = |name: &str| -> io::Result<()> {
        let files = files_of(&dependencies, name).ok_or(ErrorKind::NotFound)?;
        files.into_iter().try_for_each(|file| load(&folder.join(file)))
    };
    if files_of(&dependencies, name).is_some() {
        return load_one(name);
    }
    let aliases = fs::read_to_string(folder.join("modules.alias"))?;
    let loaded = names_of(&aliases, name).filter(|name| load_one(name).is_ok()).count();
    if loaded > 0 { Ok(()) } else { Err(ErrorKind::NotFound.into()) }
}
