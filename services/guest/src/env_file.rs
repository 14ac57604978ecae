//! Tells the programs of a copy, which began under another claim, what their own claim's `env` is.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown};

use sandfleet_guest_protocol::to_json;

use crate::users::User;

/// In memory, so that no snapshot of the files has it.
const PATH: &str = "/dev/shm/sandfleet-env.json";

/// Only `owner` and root can read it.
pub(crate) fn write(env: &BTreeMap<String, String>, owner: Option<User>) -> io::Result<()> {
    // A command may have put a link there.
    let _ = fs::remove_file(PATH);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(PATH)?;
    file.write_all(&to_json(env))?;
    fchown(&file, owner.map(|owner| owner.uid), None)
}
