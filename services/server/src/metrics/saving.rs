//! Counts and times pauses, saves, resumes and moves, by following their events.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use prometheus::core::Collector;
use prometheus::{Histogram, IntCounter, IntCounterVec, Registry, histogram_opts};
use sandfleet_events::{
    Checkpoint, MoveReason, SandboxChange, SandboxEvent, SandboxUid, SaveFailureCause, Saved, Timestamp,
};
use sandfleet_model::remove_and_shrink;
use strum::VariantNames;

use super::counters::counters;

const SECONDS: [f64; 13] = [0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0];

pub(super) struct Saving {
    pauses: IntCounterVec,
    saves: IntCounterVec,
    save_failures: IntCounterVec,
    restore_failures: IntCounter,
    saved_bytes: IntCounter,
    moves: IntCounterVec,
    save_duration: Histogram,
    resume_duration: Histogram,
    move_stall: Histogram,
    /// At most one for each live sandbox that is not hibernated.
    underway: Mutex<HashMap<SandboxUid, Underway>>,
}

#[derive(Clone, Copy)]
enum Underway {
    Pause {
        save_started_at: Option<Timestamp>,
    },
    Resume {
        since: Timestamp,
    },
    /// `frozen_at` is set once the agent has confirmed the freeze, which may wait for a quiet moment.
    MoveOut {
        reason: MoveReason,
        save_started_at: Timestamp,
        frozen_at: Option<Timestamp>,
    },
    MoveIn {
        reason: MoveReason,
        frozen_at: Timestamp,
    },
}

fn label_of(cause: SaveFailureCause) -> &'static str {
    match cause {
        SaveFailureCause::Memory => "memory",
        SaveFailureCause::Quota => "quota",
        SaveFailureCause::Busy => "busy",
        SaveFailureCause::Other => "other",
    }
}

impl Saving {
    pub fn new() -> prometheus::Result<Self> {
        let histogram =
            |name: &str, help: &str| Histogram::with_opts(histogram_opts!(name, help, SECONDS.into()));
        Ok(Self {
            pauses: counters(
                "sandfleet_pauses_total",
                "Sandboxes that were paused.",
                "cause",
                ["request", "deadline", "idle", "preemption", "drain"],
            )?,
            saves: counters(
                "sandfleet_saves_total",
                "Checkpoints that were stored for pauses and moves.",
                "keeps",
                Saved::VARIANTS.iter().copied(),
            )?,
            save_failures: counters(
                "sandfleet_save_failures_total",
                "Saves that failed.",
                "cause",
                ["memory", "quota", "busy", "other"],
            )?,
            restore_failures: IntCounter::new(
                "sandfleet_restore_failures_total",
                "Restores that a worker failed, or did not finish in time.",
            )?,
            saved_bytes: IntCounter::new(
                "sandfleet_saved_bytes_total",
                "What saves added to the blob store.",
            )?,
            moves: counters(
                "sandfleet_moves_total",
                "Moves that were completed.",
                "reason",
                ["request", "drain", "roll", "consolidation"],
            )?,
            save_duration: histogram(
                "sandfleet_save_duration_seconds",
                "From the order to save until the checkpoint is logged.",
            )?,
            resume_duration: histogram(
                "sandfleet_resume_duration_seconds",
                "From the waking of a hibernated sandbox until it runs, with any wait for room.",
            )?,
            move_stall: histogram("sandfleet_move_stall_seconds", "How long a moving sandbox stood still.")?,
            underway: Mutex::default(),
        })
    }

    pub fn register(&self, registry: &Registry) -> prometheus::Result<()> {
        let all: [Box<dyn Collector>; _] = [
            Box::new(self.pauses.clone()),
            Box::new(self.saves.clone()),
            Box::new(self.save_failures.clone()),
            Box::new(self.restore_failures.clone()),
            Box::new(self.saved_bytes.clone()),
            Box::new(self.moves.clone()),
            Box::new(self.save_duration.clone()),
            Box::new(self.resume_duration.clone()),
            Box::new(self.move_stall.clone()),
        ];
        all.into_iter().try_for_each(|collector| registry.register(collector))
    }

    fn underway(&self) -> MutexGuard<'_, HashMap<SandboxUid, Underway>> {
        self.underway.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Another leader, or a restore, may have finished what was under way.
    pub fn forget_underway(&self) {
        *self.underway() = HashMap::new();
    }

    pub fn note(&self, event: &SandboxEvent, at: Timestamp) {
        let mut underway = self.underway();
        let before = if underway.is_empty() { None } else { remove_and_shrink(&mut underway, &event.uid) };
        underway.extend(self.advance(before, &event.change, at).map(|after| (event.uid, after)));
    }

    fn advance(&self, before: Option<Underway>, change: &SandboxChange, at: Timestamp) -> Option<Underway> {
        let is_paused = matches!(before, Some(Underway::Pause { .. }));
        match change {
            SandboxChange::Paused { .. } if is_paused => before,
            SandboxChange::Paused { pause, .. } => {
                let cause: &str = pause.as_ref()?.cause.into();
                self.pauses.with_label_values(&[cause]).inc();
                Some(Underway::Pause { save_started_at: None })
            }
            SandboxChange::SaveStarted { save } => Some(match &save.for_move {
                Some(to) => Underway::MoveOut { reason: to.reason, save_started_at: at, frozen_at: None },
                None => Underway::Pause { save_started_at: Some(at) },
            }),
            SandboxChange::Saved { checkpoint } => {
                self.note_saved(checkpoint, before, at);
                before
            }
            SandboxChange::SaveFailed { failure } => {
                self.save_failures.with_label_values(&[label_of(failure.cause)]).inc();
                before.filter(|_| is_paused)
            }
            SandboxChange::Departed { .. } => {
                let Underway::MoveOut { reason, save_started_at, frozen_at } = before? else { return None };
                Some(Underway::MoveIn { reason, frozen_at: frozen_at.unwrap_or(save_started_at) })
            }
            SandboxChange::Woken { resumption } if resumption.is_move => before,
            SandboxChange::Woken { .. } => Some(Underway::Resume { since: at }),
            SandboxChange::Requeued { is_untried, needs_stop, .. } => {
                // Only a restore leaves a copy to stop.
                self.restore_failures.inc_by(u64::from(*needs_stop && !*is_untried));
                before
            }
            SandboxChange::Resumed { .. } => before.filter(|_| !is_paused),
            SandboxChange::LeaseConfirmed { .. } => self.note_confirmation(before?, at),
            SandboxChange::Hibernated { .. }
            | SandboxChange::LeaseAdopted { .. }
            | SandboxChange::Crashed(_)
            | SandboxChange::Ended(_) => None,
            SandboxChange::Claimed { .. }
            | SandboxChange::Waiting { .. }
            | SandboxChange::Bound { .. }
            | SandboxChange::Delayed { .. }
            | SandboxChange::Started { .. }
            | SandboxChange::Renewed { .. }
            | SandboxChange::EgressChanged { .. }
            | SandboxChange::EgressConfirmed {}
            | SandboxChange::Strained { .. } => before,
        }
    }

    fn note_saved(&self, checkpoint: &Checkpoint, underway: Option<Underway>, at: Timestamp) {
        self.saves.with_label_values(&[<&str>::from(checkpoint.keeps())]).inc();
        let own = checkpoint.parts.iter().find(|part| part.id == checkpoint.id);
        self.saved_bytes.inc_by(own.map_or(0, |part| part.bytes));
        if let Some(
            Underway::Pause { save_started_at: Some(since) }
            | Underway::MoveOut { save_started_at: since, .. },
        ) = underway
        {
            self.save_duration.observe(at.since(since).as_secs_f64());
        }
    }

    /// A restored sandbox's first confirmation is that of its thaw.
    fn note_confirmation(&self, underway: Underway, at: Timestamp) -> Option<Underway> {
        match underway {
            Underway::Pause { .. } => Some(underway),
            Underway::MoveOut { reason, save_started_at, frozen_at } => {
                Some(Underway::MoveOut { reason, save_started_at, frozen_at: frozen_at.or(Some(at)) })
            }
            Underway::Resume { since } => {
                self.resume_duration.observe(at.since(since).as_secs_f64());
                None
            }
            Underway::MoveIn { reason, frozen_at } => {
                self.moves.with_label_values(&[<&str>::from(reason)]).inc();
                self.move_stall.observe(at.since(frozen_at).as_secs_f64());
                None
            }
        }
    }
}
