//! What earlier releases wrote still opens, and what programs rely on has not changed: see `docs/compatibility.md`.

mod folders;
mod gate;
mod interface;
mod later;
mod program;
mod reference;
pub mod region;
mod schemas;
mod story;
mod write;

use std::fs;
use std::path::{Path, PathBuf};

use sandfleet_events::REVISION;
use serde_json::Value;

use crate::harness::repository;

fn set_of(revision: u32) -> PathBuf {
    repository().join(format!("tests/compat/fixtures/{revision}"))
}

/// The fixtures of each revision so far, oldest first.
fn sets() -> impl Iterator<Item = PathBuf> {
    (1..=REVISION).map(set_of).inspect(|set| assert!(set.is_dir(), "{set:?} is missing: run `make fixtures`"))
}

fn read_json(path: impl AsRef<Path>) -> Value {
    let path = path.as_ref();
    serde_json::from_slice(&fs::read(path).unwrap_or_else(|error| panic!("{path:?}: {error}"))).unwrap()
}

fn write_json(path: impl AsRef<Path>, value: &Value) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, format!("{value:#}\n")).unwrap();
}

/// Only what git would keep: no socket and no empty folder.
fn copy_folder(from: &Path, to: &Path) {
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (kind, copy) = (entry.file_type().unwrap(), to.join(entry.file_name()));
        if kind.is_dir() {
            copy_folder(&entry.path(), &copy);
        } else if kind.is_file() {
            fs::create_dir_all(to).unwrap();
            fs::copy(entry.path(), copy).unwrap();
        }
    }
}

/// Where `found` lacks or differs from `expected`. It may have more fields, but not more items.
fn losses(place: &str, expected: &Value, found: Option<&Value>) -> Vec<String> {
    match (expected, found) {
        (Value::Object(fields), Some(Value::Object(found))) => fields
            .iter()
            .flat_map(|(name, field)| losses(&format!("{place}.{name}"), field, found.get(name)))
            .collect(),
        (Value::Array(items), Some(Value::Array(found))) if items.len() == found.len() => (0..items.len())
            .flat_map(|position| {
                losses(&format!("{place}[{position}]"), &items[position], found.get(position))
            })
            .collect(),
        (_, Some(found)) if found == expected => Vec::new(),
        (_, Some(found)) => vec![format!("{place}: was {expected}, and is {found}")],
        (_, None) => vec![format!("{place}: was {expected}, and is missing")],
    }
}

#[track_caller]
fn assert_keeps(set: &Path, expected: &Value, found: &Value) {
    let losses = losses("", expected, Some(found));
    assert!(losses.is_empty(), "{set:?} no longer opens whole:\n{}", losses.join("\n"));
}

#[test]
fn only_an_added_field_is_no_loss() {
    use serde_json::json;
    let count = |found| losses("", &json!({"a": [{"b": 1, "c": null}]}), Some(&found)).len();
    assert_eq!(count(json!({"a": [{"b": 1, "c": null, "new": 2}], "new": 3})), 0);
    for found in [json!({"a": [{"b": 2, "c": null}]}), json!({"a": [{"b": 1}]}), json!({"a": []}), json!({})]
    {
        assert_eq!(count(found), 1);
    }
}
