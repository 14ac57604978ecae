//! Checks of each frame as it is stored, and of each view that is folded from them.

use std::time::Duration;

use sandfleet_events::agent::Heartbeat;
use sandfleet_events::frame::Frame;
use sandfleet_events::{
    Event, PoolChange, PoolEvent, RegionChange, SandboxChange, SandboxEvent, Timestamp, WorkerChange,
    WorkerEvent, WorkerId,
};
use sandfleet_model::View;
use tokio::time::Instant;

use crate::state::plant::Plant;
use crate::state::rules::Rule;
use crate::state::scenario::LOST_AFTER;
use crate::state::store::LONGEST_APPEND;
use crate::tally::Sight;
use crate::world::World;

/// Which invariant the product's checker holds this event to.
fn rule_for(event: &Event) -> Rule {
    match event {
        Event::Worker(WorkerEvent { change, .. }) => match change {
            WorkerChange::EpochRaised { .. } | WorkerChange::EpochObserved { .. } => Rule::Epochs,
            WorkerChange::WarmShared { .. } | WorkerChange::Deleted {} => Rule::Binding,
            _ => Rule::ScaleIn,
        },
        Event::Pool(_) => Rule::ScaleIn,
        Event::Sandbox(SandboxEvent { change, .. }) => match change {
            SandboxChange::Hibernated { .. } | SandboxChange::Departed { .. } => Rule::OnePlace,
            SandboxChange::Crashed(_) | SandboxChange::Ended(_) => Rule::Survival,
            _ => Rule::Binding,
        },
        Event::Operator(_) if event.kind() == "PartsCollected" => Rule::NamedPartsStay,
        _ => Rule::LogIsTruth,
    }
}

impl World {
    pub fn check_frame(&mut self, office: usize, frame: &Frame) {
        frame
            .indexed()
            .for_each(|(index, event)| self.note(format_args!("LOG {index} by office {office}: {event:?}")));
        let is_election =
            matches!(frame.events.first(), Some(Event::Region(RegionChange::LeaderElected { .. })));
        let (term, present) = (*self.offices[office].term.get_or_insert(frame.term), self.history.term);
        let is_writer = term == frame.term && term == present + u64::from(is_election);
        let follows = self.disk.checker.head().follow(frame).is_ok();
        self.require(
            is_writer && follows,
            Rule::OneWriter,
            format_args!("office {office} of term {term} appended to term {present}, behind another's frame"),
        );
        if let Err(violation) = self.disk.checker.check(frame) {
            let event = frame.indexed().find(|&(index, _)| index == violation.index);
            self.require(
                false,
                event.map_or(Rule::LogIsTruth, |(_, event)| rule_for(event)),
                format_args!("{violation}"),
            );
        }
        for event in &frame.events {
            match event {
                Event::Worker(WorkerEvent { worker, change: WorkerChange::Lost {}, .. }) => {
                    self.check_loss(office, worker)
                }
                Event::Pool(PoolEvent {
                    change: PoolChange::ScaledIn { machine, uid: Some(_), .. }, ..
                }) => {
                    self.check_is_cold(machine);
                }
                Event::Sandbox(event) => {
                    self.check_is_no_repeat(event);
                    self.check_saved_goes_on(office, event);
                    self.check_unbinding(office, event);
                }
                _ => {}
            }
            self.history.apply(event, self.now());
            self.tally.count_event(event);
        }
        if is_election {
            let since_ever = Timestamp::MIN..self.now();
            self.offices[office].outages.push(since_ever);
        }
    }

    /// Call it once the log's own view has the frame.
    pub fn check_folded(&mut self, frame: &Frame) {
        let has = |kinds: &[&str]| frame.events.iter().any(|event| kinds.contains(&event.kind()));
        if has(&["Restored"]) {
            let mut state = self.disk.view.snapshot().show();
            if self.has(Plant::RestoreForgetsThePresent) {
                self.keep_only_the_backups(&mut state);
            }
            self.check_restore(&state);
            self.history.take_restored(&state, &self.disk.view);
            self.restores.note_restored();
        }
        if has(&["Restored", "SandboxClaimed", "SandboxSaved", "TemplateSaved"]) {
            self.check_named_parts_are_stored();
        }
        let may_end_lockout =
            self.restores.has_lost && has(&["HeldApproved", "TokenCreated", "TokenRevoked"]);
        if may_end_lockout || has(&["WorkerVerified", "SandboxLeaseAdopted"]) {
            // The leader acts on it only once it hears of the commit.
            self.history.troubled_at = self.now() + LONGEST_APPEND;
        }
        let is_tenants_claim = |event: &Event| matches!(event, Event::Sandbox(SandboxEvent { tenant, change: SandboxChange::Claimed { .. }, .. }) if *tenant != Default::default());
        if has(&["Restored", "TokenCreated", "HeldApproved", "TemplateSaved"])
            || frame.events.iter().any(is_tenants_claim)
        {
            self.check_tenants();
        }
    }

    fn check_is_no_repeat(&mut self, event: &SandboxEvent) {
        let SandboxChange::Claimed { spec, .. } = &event.change else { return };
        if self.history.sandboxes.contains_key(&event.uid.plain()) {
            return self.tally.count(Sight::NewerSandboxAdopted);
        }
        let Some(claim) = spec.labels.get("claim") else { return };
        let is_repeat = self
            .history
            .sandboxes
            .values()
            .any(|life| life.holds_its_id && life.claim.as_deref() == Some(claim));
        self.require(
            !is_repeat,
            Rule::AnyDelivery,
            format_args!("claim {claim} made a second sandbox, {}", event.uid),
        );
    }

    fn has_missed(&self, office: usize, worker: &WorkerId) -> bool {
        let office = &self.offices[office];
        let silence = office.heard_at.get(worker).unwrap_or(&office.opened_at).elapsed();
        office.missed.contains(worker) || LOST_AFTER <= silence + Duration::from_millis(10)
    }

    /// It counts from when a heartbeat reaches the server, even one that is frozen.
    pub fn note_heard(&mut self, office: usize, Heartbeat { worker, epoch, .. }: &Heartbeat) {
        let logged = self.history.workers.get(worker).map(|career| &career.highest_epoch);
        let is_stale = Some(epoch) < logged.max(self.wishes.epochs.get(worker));
        if is_stale || self.wishes.contested.contains(worker) {
            return;
        }
        if self.has_missed(office, worker) {
            self.offices[office].missed.insert(worker.clone());
        }
        self.offices[office].heard_at.insert(worker.clone(), Instant::now());
    }

    fn check_loss(&mut self, office: usize, worker: &WorkerId) {
        self.require(
            self.has_missed(office, worker),
            Rule::Survival,
            format_args!("office {office} gave worker {worker} up, though it never went {LOST_AFTER:?} without a heartbeat"),
        );
    }

    /// `view` has read the whole log, by whatever mix of snapshot, following and leading.
    pub fn check_view(&mut self, view: &View) {
        let lost = self.history.sandboxes.iter().find(|&(&uid, life)| {
            let version = view.sandbox_by_uid(uid.into()).map(|sandbox| sandbox.receipt(false).version);
            life.ended_at.is_none() && !life.is_forgotten && life.acknowledged > version.unwrap_or(0)
        });
        if let Some((&uid, version)) = lost.map(|(uid, life)| (uid, life.acknowledged)) {
            self.require(
                false,
                Rule::NothingLost,
                format_args!("a server lacks version {version} of sandbox {uid}"),
            );
        }
        let (own, logged) = (view.snapshot(), self.disk.view.snapshot());
        let sizes = [&own, &logged].map(|image| image.pieces().map(|piece| piece.len()).sum::<usize>());
        let (own, logged) = (own.show(), logged.show());
        self.require(
            own == logged && sizes[0] == sizes[1],
            Rule::LogIsTruth,
            format_args!(
                "a server's view differs from the log's (images of {sizes:?} bytes):\n{own:?}\n{logged:?}"
            ),
        );
        self.tally.count(Sight::ViewsCompared);
    }
}
