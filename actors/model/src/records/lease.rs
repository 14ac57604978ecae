//! A bound sandbox's lease, and its one fold. The sandbox's record and its worker's each keep the result.

use sandfleet_events::{SandboxChange, SandboxEvent, SandboxState, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Lease {
    pub phase: LeasePhase,
    pub source: LeaseSource,
    pub deadline: Timestamp,
    /// The latest deadline that the agent may have, since it may not have heard of a shortening.
    pub latest_deadline: Timestamp,
    /// The version that set `deadline`.
    pub ordered: u64,
    /// The highest version that the agent has echoed.
    pub confirmed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LeasePhase {
    Starting,
    /// The start waits for the sandbox's image.
    FetchingImage,
    /// The sandbox is being restored, and `deadline` is only the time that this may take.
    Restoring,
    Running,
    /// The sandbox is being saved for a move.
    Moving,
    Paused,
    /// Until the agent confirms, every order is a `resume`, so that a renewal cannot take its place.
    Resuming,
}

/// What gave the lease its deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LeaseSource {
    Claim,
    /// A renewal, a pause, a resume or an adoption.
    Replacement,
}

impl Lease {
    /// The lease that a `SandboxBound` event of this version begins.
    pub fn granted(deadline: Timestamp, version: u64, is_restore: bool) -> Self {
        Self {
            phase: if is_restore { LeasePhase::Restoring } else { LeasePhase::Starting },
            source: LeaseSource::Claim,
            deadline,
            latest_deadline: deadline,
            ordered: version,
            confirmed: 0,
        }
    }

    pub fn apply(&mut self, event: &SandboxEvent) {
        let version = event.version;
        match event.change {
            SandboxChange::Delayed { deadline } => {
                self.set_deadline(deadline, version);
                if self.phase == LeasePhase::Starting {
                    self.phase = LeasePhase::FetchingImage;
                }
            }
            SandboxChange::Started { confirmed, deadline, .. } => {
                self.phase = LeasePhase::Running;
                self.confirmed = confirmed;
                if let Some(deadline) = deadline {
                    self.set_deadline(deadline, version);
                }
            }
            // The sandbox's record keeps this deadline for when it runs.
            SandboxChange::Renewed { .. }
                if matches!(self.phase, LeasePhase::Paused | LeasePhase::Restoring) => {}
            SandboxChange::SaveStarted { ref save } => {
                self.ordered = version;
                if save.for_move.is_some() {
                    self.phase = LeasePhase::Moving;
                }
            }
            SandboxChange::SaveFailed { .. } => {
                if self.phase == LeasePhase::Moving {
                    self.phase = LeasePhase::Resuming;
                    self.ordered = version;
                }
            }
            SandboxChange::Renewed { deadline } => self.replace(self.phase, deadline, version),
            SandboxChange::Paused { deadline, .. }
            | SandboxChange::LeaseAdopted { deadline, is_paused: true } => {
                self.replace(LeasePhase::Paused, deadline, version);
            }
            SandboxChange::Resumed { deadline } => self.replace(LeasePhase::Resuming, deadline, version),
            SandboxChange::LeaseAdopted { deadline, is_paused: false } => {
                self.replace(LeasePhase::Running, deadline, version);
            }
            SandboxChange::LeaseConfirmed { confirmed, .. } => {
                self.confirmed = confirmed;
                if self.phase == LeasePhase::Resuming && confirmed == self.ordered {
                    self.phase = LeasePhase::Running;
                }
            }
            SandboxChange::Claimed { .. }
            | SandboxChange::Waiting { .. }
            | SandboxChange::Bound { .. }
            | SandboxChange::Strained { .. }
            | SandboxChange::EgressChanged { .. }
            | SandboxChange::EgressConfirmed {}
            | SandboxChange::Requeued { .. }
            | SandboxChange::Saved { .. }
            | SandboxChange::Hibernated { .. }
            | SandboxChange::Departed { .. }
            | SandboxChange::Woken { .. }
            | SandboxChange::Crashed(_)
            | SandboxChange::Ended(_) => {}
        }
    }

    fn replace(&mut self, phase: LeasePhase, deadline: Timestamp, version: u64) {
        self.phase = phase;
        self.source = LeaseSource::Replacement;
        self.set_deadline(deadline, version);
    }

    fn set_deadline(&mut self, deadline: Timestamp, version: u64) {
        self.deadline = deadline;
        self.latest_deadline = self.latest_deadline.max(deadline);
        self.ordered = version;
    }

    pub fn state(&self) -> SandboxState {
        match self.phase {
            LeasePhase::Starting | LeasePhase::FetchingImage | LeasePhase::Restoring => {
                SandboxState::Starting
            }
            LeasePhase::Running | LeasePhase::Moving | LeasePhase::Resuming => SandboxState::Running,
            LeasePhase::Paused => SandboxState::Paused,
        }
    }

    pub fn has_started(&self) -> bool {
        self.state() != SandboxState::Starting
    }

    /// Whether the agent has carried out the last order.
    pub fn is_confirmed(&self) -> bool {
        self.confirmed >= self.ordered
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{at, bound};

    #[test]
    fn a_renewal_does_not_take_the_place_of_an_unconfirmed_resume() {
        let mut sandbox = bound(json!({}));
        let mut phase_after = |change: SandboxChange| {
            sandbox.record(change);
            sandbox.lease().unwrap().phase
        };
        assert_eq!(
            phase_after(SandboxChange::Started { confirmed: 2, deadline: None, saves: None }),
            LeasePhase::Running
        );
        assert_eq!(phase_after(SandboxChange::Paused { deadline: at(900), pause: None }), LeasePhase::Paused);
        assert_eq!(phase_after(SandboxChange::Resumed { deadline: at(60) }), LeasePhase::Resuming);
        assert_eq!(phase_after(SandboxChange::Renewed { deadline: at(70) }), LeasePhase::Resuming);
        assert_eq!(
            phase_after(SandboxChange::LeaseConfirmed { confirmed: 5, saves: None }),
            LeasePhase::Resuming
        );
        assert_eq!(
            phase_after(SandboxChange::LeaseConfirmed { confirmed: 6, saves: None }),
            LeasePhase::Running
        );
        assert_eq!(sandbox.lease().unwrap().latest_deadline, at(900));
    }
}
