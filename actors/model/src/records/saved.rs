//! What a sandbox's record keeps of its checkpoint, and of the saves of one binding.

use std::sync::Arc;

use sandfleet_events::{
    Checkpoint, Pause, PauseCause, Resumption, Save, SaveFailure, SaveFailureCause, Saved,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedState {
    pub checkpoint: Arc<Checkpoint>,
    pub standing: Standing,
    /// The checkpoint has only files, and its pause asked for more.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_memory: bool,
    /// Set from when the sandbox sets out for a worker until that has confirmed its thaw.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resuming: Option<Box<Resuming>>,
}

/// What a checkpoint is to its sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Standing {
    /// The sandbox has not run since.
    Current,
    /// So a restored backup says, and only the agents can know better.
    FromBackup,
    /// The sandbox is a copy, and has yet to start from it.
    Origin,
    /// The sandbox may have run since, so it serves only as the base of the next save.
    Spent,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Resuming {
    pub resumption: Resumption,
    /// Its place among the waiting claims. A move goes first.
    pub turn: u64,
}

/// Most bindings have none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SaveState {
    /// The version of a binding that began with a restore. Reports of lower ones are about an earlier binding.
    pub first_version: u64,
    pub pause: Option<Pause>,
    pub open: Option<Arc<Save>>,
    pub failure: Option<SaveFailure>,
    /// In a row.
    pub failures: u32,
    /// Why this pause saves only files.
    pub memory_failure: Option<String>,
}

impl SavedState {
    pub fn new(checkpoint: Arc<Checkpoint>, standing: Standing) -> Box<Self> {
        Box::new(Self { checkpoint, standing, lacks_memory: false, resuming: None })
    }

    /// The agent vouches that the sandbox has not run after all.
    pub fn unspend(&mut self) {
        if self.standing == Standing::Spent {
            self.standing = Standing::Current;
        }
    }
}

impl SaveState {
    /// A repeated pause leaves its save going on, or has a failed one tried again.
    pub fn note_pause(&mut self, pause: Option<&Pause>) {
        if self.pause.is_none() {
            self.forget_saves();
        }
        self.failure = None;
        self.pause = pause.cloned();
    }

    pub fn note_failure(&mut self, failure: &SaveFailure) {
        self.open = None;
        self.failure = Some(failure.clone());
        self.failures = self.failures.saturating_add(1);
        // Its caller is told of the failure, and would not expect a later save of files to cost the memory.
        if let Some(pause) = self.pause.as_mut().filter(|pause| pause.cause == PauseCause::Request) {
            pause.hibernates &= pause.keeps == Saved::Files;
        }
        if failure.cause == SaveFailureCause::Memory && self.pause.is_some() {
            self.memory_failure = Some(failure.message.clone());
        }
    }

    pub fn note_saved(&mut self) {
        self.open = None;
        self.failure = None;
        self.failures = 0;
    }

    pub fn forget_saves(&mut self) {
        *self = Self { first_version: self.first_version, ..Self::default() };
    }
}
