//! What a sandbox's record says of its pause, its saves and its moves.

use std::borrow::Cow;
use std::sync::Arc;

use sandfleet_events::{
    Ability, Checkpoint, Labels, Pause, Platform, Resources, Resumption, SandboxState, Save, SaveFailure,
    Saved, Saves, Timestamp,
};

use super::lease::LeasePhase;
use super::sandbox::{Phase, SandboxRecord};
use super::saved::{SaveState, Standing};

impl SandboxRecord {
    /// The checkpoint that the sandbox has not run since.
    pub fn checkpoint(&self) -> Option<&Arc<Checkpoint>> {
        let saved = self.saved.as_ref()?;
        matches!(saved.standing, Standing::Current | Standing::FromBackup).then_some(&saved.checkpoint)
    }

    /// Also one that is spent, or that the sandbox is a copy of.
    pub fn last_checkpoint(&self) -> Option<&Arc<Checkpoint>> {
        self.saved.as_ref().map(|saved| &saved.checkpoint)
    }

    pub(crate) fn standing(&self) -> Option<Standing> {
        self.saved.as_ref().map(|saved| saved.standing)
    }

    pub(crate) fn save_state(&self) -> Option<&SaveState> {
        self.as_bound()?.binding.save_state.as_deref()
    }

    pub fn open_save(&self) -> Option<&Arc<Save>> {
        self.save_state()?.open.as_ref()
    }

    /// How the last save has failed, unless another has begun or the sandbox was paused or resumed since.
    pub fn save_failure(&self) -> Option<&SaveFailure> {
        self.save_state().filter(|state| state.open.is_none())?.failure.as_ref()
    }

    /// Why this pause saves only files, though its driver can save memory.
    pub fn memory_failure(&self) -> Option<&str> {
        self.save_state()?.memory_failure.as_deref()
    }

    /// None once the sandbox is hibernated.
    pub fn pause(&self) -> Option<&Pause> {
        self.save_state()?.pause.as_ref()
    }

    pub fn resumption(&self) -> Option<&Resumption> {
        self.saved.as_ref()?.resuming.as_ref().map(|resuming| &resuming.resumption)
    }

    /// For a sandbox that waits for a worker: when it was claimed, or else resumed.
    pub fn waiting_since(&self) -> Timestamp {
        self.resumption().map_or(self.created_at, |resumption| resumption.since)
    }

    /// What its agent could save of it.
    pub fn saves(&self) -> Option<Saves> {
        self.as_bound()?.binding.saves
    }

    pub(crate) fn saves_memory(&self) -> bool {
        self.saves().is_some_and(|saves| saves.keeps == Saved::Memory)
    }

    /// Whether it could move while it runs, now or later.
    pub fn is_movable(&self) -> bool {
        self.spec.movable && self.saves_memory()
    }

    pub fn is_hibernated(&self) -> bool {
        matches!(self.phase, Phase::Hibernated { .. })
    }

    /// From its save until it is confirmed to run elsewhere.
    pub fn is_moving(&self) -> bool {
        self.resumption().is_some_and(|resumption| resumption.is_move)
            || self.as_bound().is_some_and(|bound| bound.lease.phase == LeasePhase::Moving)
    }

    /// Whether it has ever hibernated or moved, also if it has ended since.
    pub fn has_left_a_worker(&self) -> bool {
        self.has_left_a_worker
    }

    /// Whether only its files are saved, though its pause asked for its memory too.
    pub fn has_lost_memory(&self) -> bool {
        self.checkpoint().is_some() && self.saved.as_ref().is_some_and(|saved| saved.lacks_memory)
    }

    pub fn moves(&self) -> u32 {
        self.moves
    }

    /// Whether it runs, on a lease that its worker has confirmed.
    pub fn has_resumed(&self) -> bool {
        self.resumption().is_none()
            && self.as_bound().is_some_and(|bound| bound.lease.phase == LeasePhase::Running)
    }

    /// Whether it is frozen as a restore at this time has left it, so that it may have gone on elsewhere before that.
    pub(crate) fn may_be_stale(&self, restored_at: Option<Timestamp>) -> bool {
        let Some((bound, restored_at)) = self.as_bound().zip(restored_at) else { return false };
        let is_untouched = match bound.lease.phase {
            LeasePhase::Paused => self.pause().is_none_or(|pause| pause.since <= restored_at),
            LeasePhase::Moving => self.open_save().is_some_and(|save| save.started_at <= restored_at),
            LeasePhase::Starting
            | LeasePhase::FetchingImage
            | LeasePhase::Restoring
            | LeasePhase::Running
            | LeasePhase::Resuming => false,
        };
        is_untouched && self.standing() != Some(Standing::Current)
    }

    /// Whether it could give up its room at once, and lose nothing.
    pub(crate) fn can_hibernate(&self) -> bool {
        self.standing() == Some(Standing::Current)
            && self.state() == SandboxState::Paused
            && self.last_checkpoint().is_some_and(|checkpoint| checkpoint.memory.is_some())
    }

    /// The lease that an idle sandbox had, or has been promised since.
    pub fn lease_until(&self) -> Option<Timestamp> {
        match &self.phase {
            Phase::Hibernated { lease_until, .. } => *lease_until,
            Phase::Bound { .. } => self.pause()?.lease_until,
            Phase::Pending { .. } | Phase::Ended { .. } => None,
        }
    }

    /// Why it cannot begin a move now.
    pub(crate) fn obstacle_to_move(&self) -> Option<&'static str> {
        if !self.spec.movable {
            Some("it was claimed with movable set to false: pause it and resume it instead")
        } else if self.state() == SandboxState::Paused {
            Some("it is paused: hibernate it, and it is placed anew when it resumes")
        } else if self.is_moving() || self.resumption().is_some() || self.state() != SandboxState::Running {
            Some("it is on its way to a worker: wait until it runs")
        } else if !self.saves_memory() {
            Some("its driver cannot save memory: use runc with CRIU, or runsc")
        } else {
            None
        }
    }

    /// The memory that its next worker must restore.
    pub(crate) fn memory_to_restore(&self) -> Option<&Platform> {
        let is_fresh = self.resumption().is_some_and(|resumption| resumption.keeps != Saved::Memory);
        self.last_checkpoint().filter(|_| !is_fresh)?.memory.as_deref()
    }

    /// What a waiting sandbox needs of its worker.
    pub(crate) fn needs(&self) -> impl Iterator<Item = Ability> {
        let driver = self.memory_to_restore().and_then(|platform| platform.driver);
        let of_memory = driver.into_iter().flat_map(|driver| [Ability::Checkpoints, Ability::Driver(driver)]);
        let is_new = |need: &Ability| self.spec.needs().all(|own| own != *need);
        self.spec.needs().chain(of_memory.filter(is_new))
    }

    /// The labels that its worker must have: its selector, and those of its needs.
    pub(crate) fn required_labels(&self) -> Cow<'_, Labels> {
        match self.needs().next() {
            None => Cow::Borrowed(&self.spec.selector),
            Some(_) => Cow::Owned(self.spec.selector.overlaid_with(&Ability::labels(self.needs()))),
        }
    }

    /// Whether an agent that offers these could start it. With none, the agent knows nothing of checkpoints.
    pub(crate) fn suits(&self, platforms: Option<&[Platform]>) -> bool {
        let restores =
            |offered: &[Platform]| self.memory_to_restore().is_none_or(|saved| saved.is_restored_by(offered));
        self.saved.is_none() || platforms.is_some_and(restores)
    }

    /// What counts against its tenant's quotas. None once it has ended.
    pub(crate) fn charge(&self) -> Option<Resources> {
        match self.phase {
            Phase::Pending { .. } | Phase::Bound { .. } => Some(self.spec.size()),
            Phase::Hibernated { .. } => Some(Resources::new(0, 0, 1)),
            Phase::Ended { .. } => None,
        }
    }
}
