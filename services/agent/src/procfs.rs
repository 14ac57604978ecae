//! Reads the files of `/proc` that have a key and a value on each line, such as a process's `status`.

use std::fs;
use std::path::Path;
use std::str::FromStr;

/// The file's text, or nothing if its process has gone. A process's name may hold any byte.
pub(crate) fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The first word after `key`, on the first line that starts so.
pub(crate) fn word<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()
}

pub(crate) fn number<T: FromStr>(text: &str, key: &str) -> Option<T> {
    word(text, key)?.parse().ok()
}
