//! A sandbox as callers see it.

use sandfleet_events::{Fields, Sandbox, SandboxState, SandboxStatus, SaveFailureCause, Timestamp};

use super::lease::{LeasePhase, LeaseSource};
use super::sandbox::{Phase, Receipt, SandboxRecord};

impl SandboxRecord {
    /// A move is hidden, unless it has to wait for room.
    pub fn state(&self) -> SandboxState {
        let is_moving = || self.resumption().is_some_and(|resumption| resumption.is_move);
        match &self.phase {
            Phase::Pending { why: None, .. } if is_moving() => SandboxState::Running,
            Phase::Pending { why: Some(_), .. } if is_moving() => SandboxState::Paused,
            Phase::Pending { .. } => SandboxState::Pending,
            Phase::Bound { lease, .. } if lease.phase == LeasePhase::Restoring && is_moving() => {
                SandboxState::Running
            }
            Phase::Bound { lease, .. } => lease.state(),
            Phase::Hibernated { .. } => SandboxState::Paused,
            Phase::Ended { ending, .. } => ending.reason.state(),
        }
    }

    /// Whether this change of the lease, or a later one, is certain to be honoured. A new binding is neither.
    /// For a resume, see [`Self::has_resumed`] too.
    pub fn has_confirmed(&self, change: &Receipt) -> bool {
        // No agent runs it, so the log alone has its lease.
        if self.is_hibernated() || self.is_between_workers() {
            return true;
        }
        self.lease().is_some_and(|lease| match change.is_new && lease.ordered >= change.version {
            true => lease.source == LeaseSource::Replacement && lease.confirmed >= change.version,
            false => lease.is_confirmed(),
        })
    }

    fn is_between_workers(&self) -> bool {
        self.resumption().is_some() && self.lease().is_none_or(|lease| !lease.has_started())
    }

    fn shown_deadline(&self) -> Option<Timestamp> {
        match (&self.phase, self.resumption()) {
            (&Phase::Hibernated { deadline, .. }, _) => Some(deadline),
            (Phase::Pending { .. } | Phase::Bound { .. }, Some(resumption)) if self.is_between_workers() => {
                resumption.deadline
            }
            (Phase::Pending { .. } | Phase::Bound { .. } | Phase::Ended { .. }, _) => {
                self.lease().map(|lease| lease.deadline)
            }
        }
    }

    /// Tells of a slow start, or of a limit that the sandbox has hit.
    fn binding_message(&self) -> Option<String> {
        let binding = self.binding()?;
        if self.lease()?.phase == LeasePhase::FetchingImage {
            return Some(format!("worker {} has not finished getting its image ready", binding.worker));
        }
        binding.limit_reached.as_ref()?.message.clone()
    }

    fn pause_message(&self) -> Option<String> {
        self.pause()?;
        let failure = self.save_state()?.failure.as_ref();
        if let Some(failure) = failure.filter(|failure| failure.cause != SaveFailureCause::Memory) {
            return Some(format!(
                "it is not saved yet, and would not survive its machine: {}",
                failure.message
            ));
        }
        let why = match self.memory_failure() {
            Some(why) => why,
            None if self.has_lost_memory() && self.saves_memory() => "its memory could not be stored",
            None if self.has_lost_memory() => "its driver cannot save memory",
            None => return None,
        };
        Some(format!("only its files would survive its machine: {why}"))
    }

    fn move_message(&self) -> Option<String> {
        Some(format!("its last move did not happen: {}", self.save_failure()?.message))
    }

    /// The sandbox as replies show it.
    pub fn show(&self) -> Sandbox {
        let (state, ending) = (self.state(), self.ending());
        let message = match &self.phase {
            Phase::Pending { why: Some(why), .. } if self.is_moving() => {
                Some(format!("it has left its worker, and goes on by itself once it has another: {why}"))
            }
            Phase::Pending { why, .. } => why.clone(),
            Phase::Bound { .. } => {
                self.pause_message().or_else(|| self.binding_message()).or_else(|| self.move_message())
            }
            Phase::Hibernated { message, .. } => message.as_deref().map(str::to_owned),
            Phase::Ended { ending, .. } => ending.message.clone().or_else(|| self.binding_message()),
        };
        Fields::<Sandbox> {
            id: self.key.id.clone(),
            uid: self.uid.plain(),
            tenant: self.key.tenant.clone(),
            version: self.version,
            created_at: self.created_at,
            spec: self.shown_spec(),
            region: None,
            status: Fields::<SandboxStatus> {
                state,
                worker: self.worker().cloned(),
                epoch: self.binding().map(|binding| binding.epoch),
                deadline: self.shown_deadline(),
                confirmed: self.is_hibernated() || self.lease().is_some_and(|lease| lease.is_confirmed()),
                reason: ending.map(|ending| ending.reason),
                exit_code: ending.and_then(|ending| ending.exit_code),
                message,
                ended_at: ending.map(|ending| ending.ended_at),
                saved: self
                    .checkpoint()
                    .filter(|_| state != SandboxState::Running)
                    .map(|checkpoint| checkpoint.keeps()),
                moves: self.moves,
            }
            .into(),
        }
        .into()
    }
}
