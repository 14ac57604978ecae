//! Keeps an operator's edits when `init` runs again: a file gets only what has changed since `init` last wrote it.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, anyhow};

use super::files::Texts;
use crate::output;

const ADMIN_FILE: &str = "admin.env";
const TOKEN_VARIABLE: &str = "SANDFLEET_TOKEN";

/// The files to write, given what `init` made `before` and makes `now`. If an edit cannot be kept, it is an error.
pub(super) fn files_to_write(root: &Path, before: &Texts, now: &Texts) -> anyhow::Result<Texts> {
    let mut changed = Texts::new();
    for (name, new) in now {
        let path = root.join(name);
        let old = before.get(name);
        let present = match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            read => Some(read.with_context(|| format!("cannot read {}", path.display()))?),
        };
        let text = match (old, &present) {
            (Some(old), Some(present)) => merge(&path, old, present, new)?,
            // In a folder that has only authority.json, the operator has no other file with a token.
            (Some(_), None) if name == ADMIN_FILE && root.join("ca.pem").exists() => {
                without_token(&path, new)
            }
            _ => new.clone(),
        };
        if present.as_ref() != Some(&text) {
            changed.insert(name.clone(), text);
        }
    }
    Ok(changed)
}

fn merge(path: &Path, old: &str, present: &str, new: &str) -> anyhow::Result<String> {
    if old == new {
        return Ok(present.to_owned());
    }
    if path.extension().is_some_and(|extension| extension == "env") {
        return Ok(merge_variables(path, old, present, new));
    }
    diffy::merge(old, present, new).map_err(|_| {
        anyhow!(
            "{} has an edit at or beside a line that must change, so nothing was written: move the file aside, \
             run this again, and make the edit in the new file",
            path.display()
        )
    })
}

fn variable_in(line: &str) -> Option<&str> {
    Some(line.trim_start().trim_start_matches("export ").split_once('=')?.0)
}

fn line_of<'a>(text: &'a str, variable: &str) -> Option<&'a str> {
    text.lines().find(|line| variable_in(line) == Some(variable))
}

/// Neighbouring lines have nothing to do with each other here, so each variable is merged by itself.
fn merge_variables(path: &Path, old: &str, present: &str, new: &str) -> String {
    let mut lines = Vec::new();
    for line in present.lines() {
        let Some(variable) = variable_in(line) else {
            lines.push(line);
            continue;
        };
        let was = line_of(old, variable);
        let wanted = line_of(new, variable);
        if was == Some(line) {
            lines.extend(wanted);
            continue;
        }
        if was != wanted && wanted != Some(line) {
            output::note(format_args!(
                "{} keeps your own {variable}: check that it still suits the cluster",
                path.display()
            ));
        }
        lines.push(line);
    }
    let is_added = |variable| line_of(old, variable).or(line_of(present, variable)).is_none();
    lines.extend(new.lines().filter(|line| variable_in(line).is_some_and(is_added)));
    lines.join("\n") + "\n"
}

/// `init` cannot know whether the first token has been revoked.
fn without_token(path: &Path, text: &str) -> String {
    output::note(format_args!(
        "{} is written anew with no token: add yours as {TOKEN_VARIABLE}. The cluster's first one is `admin_token` in authority.json",
        path.display()
    ));
    text.split_inclusive('\n').filter(|line| variable_in(line) != Some(TOKEN_VARIABLE)).collect()
}
