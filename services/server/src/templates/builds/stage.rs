//! A stage of a build as it stands between two steps.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use sandfleet_events::{ApiError, Image, excerpt};
use sandfleet_guest_protocol::DEFAULT_PATH;

#[derive(Clone, Default)]
pub(super) struct Stage {
    pub image: Image,
    args: BTreeMap<String, String>,
    pub starts_in_home: bool,
    /// None of its further steps is taken from the cache.
    pub is_forced: bool,
}

/// `path` from the folder `start`, with no `.` or `..`.
pub(super) fn absolute(start: &Path, path: &str) -> PathBuf {
    let mut resolved = PathBuf::from("/");
    for part in start.join(path).components() {
        match part {
            Component::Normal(name) => resolved.push(name),
            Component::ParentDir => drop(resolved.pop()),
            _ => {}
        }
    }
    resolved
}

impl Stage {
    pub fn new(image: Image, starts_in_home: bool, is_forced: bool) -> Self {
        Self { image, args: BTreeMap::new(), starts_in_home, is_forced }
    }

    /// The image with nothing but its files, which is all that a step's sandbox starts from.
    pub fn files(&self) -> Image {
        let mut files = Image::default();
        files.is_on_host = self.image.is_on_host;
        files.layers.clone_from(&self.image.layers);
        files
    }

    /// What a command gets.
    pub fn variables(&self) -> BTreeMap<String, String> {
        self.args.iter().chain(&self.image.env).map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    /// None on the worker's `/usr`, where there is one user.
    pub fn root(&self) -> Option<String> {
        (!self.image.is_on_host).then(|| "root".to_owned())
    }

    pub fn user(&self) -> Option<String> {
        self.image.user.clone().filter(|user| !user.is_empty()).or_else(|| self.root())
    }

    /// None for the home of the step's user.
    pub fn workdir(&self) -> Option<String> {
        let own = self.image.workdir.clone().filter(|workdir| !workdir.is_empty());
        own.or_else(|| (!self.starts_in_home).then(|| "/".to_owned()))
    }

    pub fn expand(&self, word: &str) -> Result<String, ApiError> {
        let lookup = |name: &str| {
            let own = self.image.env.get(name).or(self.args.get(name)).cloned();
            own.or_else(|| (name == "PATH").then(|| DEFAULT_PATH.to_owned()))
        };
        sandfleet_images::expand(word, &lookup)
    }

    pub fn set_variables(
        &mut self,
        words: &BTreeMap<String, String>,
        is_saved: bool,
    ) -> Result<(), ApiError> {
        let mut values = Vec::new();
        for (name, word) in words {
            // A failure is logged, so it must not quote the value.
            let unquoted = |error: ApiError| {
                ApiError::invalid(error.message.replacen(&excerpt(word), &format!("the value of {name}"), 1))
            };
            values.push((name.clone(), self.expand(word).map_err(unquoted)?));
        }
        let variables = if is_saved { &mut self.image.env } else { &mut self.args };
        variables.extend(values);
        // Each step could double a value.
        self.variables().into_iter().collect::<sandfleet_events::Env>().check()
    }
}
