//! A request's parameters. As in Kubernetes, unknown ones are ignored.

use sandfleet_events::excerpt;

use super::selector::Selector;
use crate::status::Status;

const MAX_QUERY_BYTES: usize = 16 << 10;
const MAX_MANAGER_BYTES: usize = 128;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum UnknownFields {
    Ignore,
    #[default]
    Warn,
    Refuse,
}

#[derive(Default)]
pub struct Query {
    pub is_watch: bool,
    pub selector: Selector,
    /// None for "any", which is also written 0.
    pub version: Option<u64>,
    pub is_exact: bool,
    pub limit: Option<usize>,
    pub continuation: Option<String>,
    pub timeout_seconds: Option<u64>,
    pub allows_bookmarks: bool,
    pub sends_initial_events: Option<bool>,
    pub include_object: Option<String>,
    pub is_dry_run: bool,
    pub unknown_fields: UnknownFields,
    pub manager: Option<String>,
    pub is_forced: bool,
    pub orphans: bool,
}

impl Query {
    pub fn new(text: &str) -> Result<Self, Status> {
        if text.len() > MAX_QUERY_BYTES {
            return Err(Status::bad_request(format!(
                "the query is too long: send at most {MAX_QUERY_BYTES} bytes"
            )));
        }
        let pairs: Vec<(String, String)> =
            serde_urlencoded::from_str(text).map_err(|error| Status::bad_request(error.to_string()))?;
        let mut query = Self::default();
        for (name, value) in &pairs {
            query
                .set(name, value)
                .map_err(|why| Status::bad_request(format!("{name} {}: {why}", excerpt(value))))?;
        }
        Ok(query)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        // Python's client writes `True` and `False`.
        let flag = value != "0" && !value.eq_ignore_ascii_case("false");
        let number = || match value {
            "" => Ok(None),
            _ => value
                .parse::<u64>()
                .map(|number| (number > 0).then_some(number))
                .map_err(|_| "write a whole number"),
        };
        let text = || (!value.is_empty()).then(|| value.to_owned());
        match (name, value) {
            ("watch", _) => self.is_watch = flag,
            ("labelSelector", _) => self.selector.add_labels(value)?,
            ("fieldSelector", _) => self.selector.add_fields(value)?,
            ("resourceVersion", _) => self.version = number()?,
            ("resourceVersionMatch", "" | "NotOlderThan" | "Exact") => self.is_exact = value == "Exact",
            ("resourceVersionMatch", _) => return Err("write NotOlderThan or Exact".to_owned()),
            ("limit", _) => self.limit = number()?.and_then(|limit| limit.try_into().ok()),
            ("continue", _) => self.continuation = text(),
            ("timeoutSeconds", _) => self.timeout_seconds = number()?,
            ("allowWatchBookmarks", _) => self.allows_bookmarks = flag,
            ("sendInitialEvents", _) => self.sends_initial_events = Some(flag),
            ("includeObject", _) => self.include_object = text(),
            ("dryRun", "All") => self.is_dry_run = true,
            ("dryRun", _) => return Err("write All, or leave it out".to_owned()),
            ("fieldValidation", "Ignore") => self.unknown_fields = UnknownFields::Ignore,
            ("fieldValidation", "" | "Warn") => self.unknown_fields = UnknownFields::Warn,
            ("fieldValidation", "Strict") => self.unknown_fields = UnknownFields::Refuse,
            ("fieldValidation", _) => return Err("write Ignore, Warn or Strict".to_owned()),
            ("fieldManager", _) if value.len() > MAX_MANAGER_BYTES || value.contains(char::is_control) => {
                return Err(format!("use at most {MAX_MANAGER_BYTES} bytes, with no control character"));
            }
            ("fieldManager", _) => self.manager = text(),
            ("force", _) => self.is_forced = flag,
            ("propagationPolicy", _) => self.orphans |= value == "Orphan",
            ("orphanDependents", _) => self.orphans |= flag,
            _ => {}
        }
        Ok(())
    }
}
