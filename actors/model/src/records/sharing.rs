//! Hibernated sandboxes are many, and most have the same spec and platform as others, so they share one copy.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use sandfleet_events::{Platform, SandboxSpec};

use super::sandbox::SandboxRecord;

/// Each hibernation compares with this many.
const REMEMBERED: usize = 16;

thread_local! {
    static SPECS: RefCell<VecDeque<Arc<SandboxSpec>>> = RefCell::default();
    static PLATFORMS: RefCell<VecDeque<Arc<Platform>>> = RefCell::default();
}

/// An equal value that was seen lately, or else this one.
fn shared<T: PartialEq>(recent: &mut VecDeque<Arc<T>>, value: &Arc<T>) -> Arc<T> {
    let known = recent.iter().position(|known| known == value).and_then(|place| recent.remove(place));
    let value = known.unwrap_or_else(|| Arc::clone(value));
    recent.truncate(REMEMBERED - 1);
    recent.push_front(Arc::clone(&value));
    value
}

impl SandboxRecord {
    /// Changes no value, only where it is in memory.
    pub(crate) fn share_if_hibernated(&mut self) {
        if !self.is_hibernated() {
            return;
        }
        self.spec = SPECS.with_borrow_mut(|recent| shared(recent, &self.spec));
        if let Some(saved) = &mut self.saved
            && let Some(platform) = &mut Arc::make_mut(&mut saved.checkpoint).memory
        {
            *platform = PLATFORMS.with_borrow_mut(|recent| shared(recent, platform));
        }
    }
}
