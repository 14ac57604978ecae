//! A token in a file of its own.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sandfleet_events::text;

const MAX_BYTES: u64 = 4096;

/// Without the line ending that an editor may have added.
pub fn read_secret(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
    let text = text::decode(&bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
    Ok(text.trim().to_owned())
}
