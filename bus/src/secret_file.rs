//! A token in a file of its own.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_BYTES: u64 = 4096;

/// Without the byte order mark and the line ending that an editor may have added.
pub fn read_secret(path: &Path) -> io::Result<String> {
    let mut text = String::new();
    File::open(path)?.take(MAX_BYTES).read_to_string(&mut text)?;
    Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
}
