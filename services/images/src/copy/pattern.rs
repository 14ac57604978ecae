//! The paths that a `COPY` names. As in Docker, a wildcard stays within one name, and also matches a leading dot.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

/// A file's name, which may have `*`, `?` and `[…]`. It also matches its own text, such as `[id].tsx`.
#[derive(Clone)]
pub struct NamePattern {
    pub text: String,
    glob: Option<GlobMatcher>,
}

impl NamePattern {
    fn new(text: &str) -> Self {
        // Docker has no `{a,b}`.
        let escaped = text.replace('{', "\\{").replace('}', "\\}");
        let glob =
            text.contains(['*', '?', '[']).then(|| GlobBuilder::new(&escaped).backslash_escape(true).build());
        Self { text: text.to_owned(), glob: glob.and_then(Result::ok).map(|glob| glob.compile_matcher()) }
    }

    pub fn has_wildcard(&self) -> bool {
        self.glob.is_some()
    }

    pub fn matches(&self, name: &OsStr) -> bool {
        name == self.text.as_str() || self.glob.as_ref().is_some_and(|glob| glob.is_match(name))
    }
}

/// A path from a root, which `..` does not leave. With no names it is the root.
#[derive(Clone)]
pub struct PathPattern(pub Vec<NamePattern>);

impl PathPattern {
    pub fn new(text: &str) -> Self {
        let mut names = Vec::new();
        for name in text.split('/') {
            match name {
                "" | "." => {}
                ".." => drop(names.pop()),
                _ => names.push(NamePattern::new(name)),
            }
        }
        Self(names)
    }

    /// Names only this entry of the root, or with none the root.
    pub fn of_name(name: Option<&str>) -> Self {
        Self(name.map(|name| NamePattern { text: name.to_owned(), glob: None }).into_iter().collect())
    }

    pub fn has_wildcard(&self) -> bool {
        self.0.iter().any(NamePattern::has_wildcard)
    }

    /// If the pattern names `path` or a folder above it: that, and the rest of the path.
    pub(super) fn split(&self, path: &Path) -> Option<(PathBuf, PathBuf)> {
        let mut names = path.iter();
        let take = |pattern: &NamePattern| names.next().filter(|name| pattern.matches(name));
        let matched = self.0.iter().map(take).collect::<Option<PathBuf>>()?;
        Some((matched, names.collect()))
    }
}
