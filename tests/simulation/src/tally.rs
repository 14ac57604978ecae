//! How often each fault struck, and each outcome was reached.

use std::collections::BTreeMap;
use std::fmt;
use std::fmt::Debug;

use sandfleet_events::{Event, SandboxChange, SandboxEvent};
use strum::VariantArray;

use crate::weather::Fault;

/// What the log alone does not show.
#[derive(Clone, Copy, Debug, strum::IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Sight {
    ClaimAcknowledged,
    ClaimRepeatAnswered,
    RenewalConfirmed,
    AppendFenced,
    LeaderWokeDeposed,
    SnapshotLoaded,
    ViewsCompared,
    SandboxAdopted,
    WarmSandboxTaken,
    GuestEndedItsLease,
    SandboxFrozen,
    SandboxThawed,
    NameReused,
    LogLost,
    NewerSandboxAdopted,
    TokenHeld,
    ClaimHeld,
    MemoryRestored,
    FilesRestored,
    CopyRestored,
    LeaseMoved,
    MovePrecopied,
    WentBackToBackup,
    BackupHadGoneMachine,
    PartShared,
    PartDeleted,
    MachineDeleted,
    FleetSettled,
}

#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    pub faults: BTreeMap<Fault, u64>,
    pub sights: BTreeMap<&'static str, u64>,
    pub events: BTreeMap<&'static str, u64>,
    pub endings: BTreeMap<&'static str, u64>,
    pub pauses: BTreeMap<&'static str, u64>,
    pub moves: BTreeMap<&'static str, u64>,
}

impl Tally {
    pub fn count_fault(&mut self, fault: Fault) {
        *self.faults.entry(fault).or_default() += 1;
    }

    pub fn count(&mut self, sight: Sight) {
        *self.sights.entry(sight.into()).or_default() += 1;
    }

    pub fn count_event(&mut self, event: &Event) {
        *self.events.entry(event.kind()).or_default() += 1;
        let Event::Sandbox(SandboxEvent { change, .. }) = event else { return };
        if let Some(ending) = change.ending() {
            *self.endings.entry(ending.reason.into()).or_default() += 1;
        } else if let SandboxChange::Paused { pause: Some(pause), .. } = change {
            *self.pauses.entry(pause.cause.into()).or_default() += 1;
        } else if let SandboxChange::SaveStarted { save } = change
            && let Some(to) = &save.for_move
        {
            *self.moves.entry(to.reason.into()).or_default() += 1;
        }
    }

    pub fn add(&mut self, other: &Self) {
        fn add<K: Copy + Ord>(sums: &mut BTreeMap<K, u64>, counts: &BTreeMap<K, u64>) {
            counts.iter().for_each(|(&key, count)| *sums.entry(key).or_default() += count);
        }
        add(&mut self.faults, &other.faults);
        add(&mut self.sights, &other.sights);
        add(&mut self.events, &other.events);
        add(&mut self.endings, &other.endings);
        add(&mut self.pauses, &other.pauses);
        add(&mut self.moves, &other.moves);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn list(
            f: &mut fmt::Formatter<'_>,
            title: &str,
            counts: &BTreeMap<impl fmt::Display, u64>,
        ) -> fmt::Result {
            writeln!(f, "{title}")?;
            counts.iter().try_for_each(|(name, count)| writeln!(f, "{count:>12}  {name}"))
        }
        list(f, "Faults", &self.faults)?;
        list(f, "Events", &self.events)?;
        list(f, "Why sandboxes ended", &self.endings)?;
        list(f, "Why sandboxes were paused", &self.pauses)?;
        list(f, "Why moves began", &self.moves)?;
        list(f, "Other outcomes", &self.sights)
    }
}
