//! `.dockerignore`: the last pattern that names a path, or a folder above it, decides.

use std::path::Path;

use anyhow::Context;
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use sandfleet_events::excerpt;

#[derive(Default)]
pub(super) struct Ignore {
    globs: GlobSet,
    /// For each pattern that starts with `!`, its start up to the first wildcard.
    exceptions: Vec<Option<String>>,
}

fn glob_of(pattern: &str) -> String {
    let mut names = Vec::new();
    for name in pattern.split('/') {
        // Docker has no `{a,b}`.
        let name = name.replace('{', "\\{").replace('}', "\\}");
        match name.as_str() {
            "" | "." => {}
            ".." => drop(names.pop()),
            "**" => names.push(name),
            _ if name.starts_with("**") => names.push(format!("**/*{}", name.trim_start_matches('*'))),
            _ => names.push(name.replace("**", "*")),
        }
    }
    names.join("/")
}

impl Ignore {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let mut globs = GlobSetBuilder::new();
        let mut exceptions = Vec::new();
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.starts_with('#')) {
            let excepted = line.trim().strip_prefix('!');
            let glob = glob_of(excepted.unwrap_or(line).trim());
            if glob.is_empty() {
                continue;
            }
            let built = GlobBuilder::new(&glob).literal_separator(true).backslash_escape(true).build();
            globs.add(built.with_context(|| format!("line {number}: {} is no pattern", excerpt(line)))?);
            exceptions.push(excepted.and(glob.split(['*', '?', '[', '\\']).next()).map(str::to_owned));
        }
        Ok(Self { globs: globs.build()?, exceptions })
    }

    /// `path` is from the context's root.
    pub fn has(&self, path: &Path) -> bool {
        let named = path.ancestors().filter(|path| !path.as_os_str().is_empty());
        let last = named.flat_map(|path| self.globs.matches(path)).max();
        last.is_some_and(|last| self.exceptions[last].is_none())
    }

    /// Whether an ignored folder may hold something that is not.
    pub fn may_spare_some_of(&self, folder: &Path) -> bool {
        let folder = format!("{}/", folder.display());
        self.exceptions.iter().flatten().any(|start| start.starts_with(&folder) || folder.starts_with(start))
    }
}
