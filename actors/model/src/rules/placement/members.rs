//! A pool's workers, and the room that is reserved on them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeInclusive;

use sandfleet_events::{Labels, PoolSettings, Resources, SandboxUid, Timestamp, WorkerId, WorkerUid};

use super::fit_tree::{Amounts, End};
use super::index::{ANY_TIME, Index, NO_TIME, amounts};
use super::mobility::Mobility;
use crate::maps::{SandboxMap, WorkerMap, remove_and_shrink};
use crate::records::sandbox::SandboxRecord;
use crate::rules::commands::notices::{Availability, Reservation};
use crate::rules::load::Load;

#[derive(Default)]
pub(crate) struct Members {
    by_uid: WorkerMap<Member>,
    by_id: HashMap<WorkerId, WorkerUid>,
    /// The sandboxes that would give their room to any claim.
    pub(crate) saved: BTreeSet<(WorkerUid, SandboxUid)>,
    /// Each claim that has been offered or bound.
    pub(crate) reservations: SandboxMap<Reservation>,
    /// All but the last hold only workers that take claims. An outdated one is not in the first two.
    by_room: Index,
    by_horizon: Index,
    outdated_by_room: Index,
    by_capacity: Index,
    all_by_capacity: Index,
    /// The workers that hold sandboxes, by the lowest priority among those.
    pub(crate) by_lowest_priority: BTreeSet<(u32, WorkerUid)>,
    /// The workers whose machines await their replacement.
    pub(crate) outdated: BTreeSet<WorkerUid>,
    /// What all the reservations take.
    pub load: Load,
    total_capacity: Load,
}

pub(crate) struct Member {
    pub uid: WorkerUid,
    pub availability: Availability,
    /// The worker's capacity within the pool's caps.
    pub(crate) usable: Resources,
    /// It includes `incoming`.
    pub reserved: Resources,
    /// Kept for sandboxes that are moving here.
    pub incoming: Resources,
    /// What its saved sandboxes take of `reserved`.
    pub saved: Resources,
    pub(super) mobility: Mobility,
    /// By [`Mobility::held_until`].
    deadlines: BTreeSet<(Timestamp, SandboxUid)>,
    /// How many of its reservations have each priority.
    priorities: BTreeMap<u32, u32>,
    /// When it joined, changed its state, or last lost a sandbox.
    pub quiet_since: Timestamp,
}

/// With none, every worker passes.
pub(crate) type Filter<'a> = Option<&'a dyn Fn(&Member) -> bool>;

/// What workers are searched by.
pub(crate) enum By {
    Room,
    RoomOfOutdated,
    /// The horizon, if it is within these times, and then the room.
    Horizon(RangeInclusive<Timestamp>),
    /// The room that they would have if they were empty.
    Capacity,
    /// Likewise, whether or not they take claims now.
    CapacityOfAll,
}

impl Member {
    pub(crate) fn sandboxes(&self) -> impl Iterator<Item = SandboxUid> {
        self.deadlines.iter().map(|&(_, sandbox)| sandbox)
    }

    fn lowest_priority(&self) -> Option<(u32, WorkerUid)> {
        self.priorities.first_key_value().map(|(&priority, _)| (priority, self.uid))
    }

    pub fn room(&self) -> Resources {
        self.usable - self.reserved
    }

    /// The room, with what saved sandboxes would give up.
    pub fn room_for_claims(&self) -> Resources {
        self.usable - (self.reserved - self.saved)
    }

    /// When the last lease ends that could not be moved away. The earliest time of all, if there is none.
    pub fn horizon(&self) -> Timestamp {
        self.deadlines.last().map_or(Timestamp::MIN, |&(deadline, _)| deadline)
    }
}

impl Members {
    pub fn get(&self, uid: WorkerUid) -> Option<&Member> {
        self.by_uid.get(&uid)
    }

    pub(crate) fn named(&self, id: &WorkerId) -> Option<&Member> {
        self.get(*self.by_id.get(id)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Member> {
        self.by_uid.values()
    }

    pub fn is_empty(&self) -> bool {
        self.by_uid.is_empty()
    }

    pub(crate) fn has_reservations(&self) -> bool {
        !self.reservations.is_empty()
    }

    pub(crate) fn any_takes_claims(&self) -> bool {
        !self.by_capacity.is_empty()
    }

    pub(crate) fn mean_capacity(&self) -> Resources {
        self.total_capacity.shared_by(self.by_uid.len())
    }

    pub(crate) fn worker_of(&self, sandbox: SandboxUid) -> Option<WorkerUid> {
        self.reservations.get(&sandbox).map(|reservation| reservation.worker)
    }

    /// Adds a worker, or changes what is known of it.
    pub(crate) fn set(
        &mut self,
        uid: WorkerUid,
        availability: Availability,
        caps: &PoolSettings,
        now: Timestamp,
    ) {
        let before = self.remove(uid);
        let is_same_state = |member: &&Member| member.availability.state == availability.state;
        let quiet_since = before.as_ref().filter(is_same_state).map_or(now, |member| member.quiet_since);
        let mobility = Mobility::of(&availability, caps);
        let keeps_order = before.as_ref().is_some_and(|member| member.mobility == mobility);
        let (reserved, incoming, saved, mut deadlines, priorities) = before
            .map(|member| {
                (member.reserved, member.incoming, member.saved, member.deadlines, member.priorities)
            })
            .unwrap_or_default();
        if !keeps_order {
            let held_until = |sandbox| Some((mobility.held_until(self.reservations.get(&sandbox)?), sandbox));
            deadlines = deadlines.into_iter().filter_map(|(_, sandbox)| held_until(sandbox)).collect();
        }
        self.by_id.insert(availability.id.clone(), uid);
        let usable = caps.usable(availability.capacity);
        let member = Member {
            uid,
            availability,
            usable,
            reserved,
            incoming,
            saved,
            mobility,
            deadlines,
            priorities,
            quiet_since,
        };
        self.by_lowest_priority.extend(member.lowest_priority());
        let labels = &member.availability.labels;
        if member.availability.takes_claims {
            if self.outdated.contains(&uid) {
                self.outdated_by_room.insert(uid, labels.clone(), NO_TIME, member.room());
            } else {
                self.by_room.insert(uid, labels.clone(), NO_TIME, member.room());
                self.by_horizon.insert(uid, labels.clone(), member.horizon(), member.room());
            }
            self.by_capacity.insert(uid, labels.clone(), NO_TIME, usable);
        }
        self.all_by_capacity.insert(uid, labels.clone(), NO_TIME, usable);
        self.total_capacity = self.total_capacity + usable.into();
        self.by_uid.insert(uid, member);
    }

    pub(crate) fn set_outdated(
        &mut self,
        outdated: BTreeSet<WorkerUid>,
        caps: &PoolSettings,
        now: Timestamp,
    ) {
        let before = std::mem::replace(&mut self.outdated, outdated);
        for uid in before.symmetric_difference(&self.outdated).copied().collect::<Vec<_>>() {
            if let Some(member) = self.get(uid) {
                self.set(uid, member.availability.clone(), caps, now);
            }
        }
    }

    pub(crate) fn remove(&mut self, uid: WorkerUid) -> Option<Member> {
        let member = self.by_uid.remove(&uid)?;
        if self.by_id.get(&member.availability.id) == Some(&uid) {
            self.by_id.remove(&member.availability.id);
        }
        for index in [
            &mut self.by_room,
            &mut self.by_horizon,
            &mut self.outdated_by_room,
            &mut self.by_capacity,
            &mut self.all_by_capacity,
        ] {
            index.remove(uid);
        }
        member.lowest_priority().map(|entry| self.by_lowest_priority.remove(&entry));
        self.total_capacity = self.total_capacity - member.usable.into();
        Some(member)
    }

    /// All of them are on `worker`, which then moves in the indexes once.
    pub(crate) fn reserve(&mut self, worker: WorkerUid, sandboxes: &[(SandboxUid, Reservation)]) {
        for &(sandbox, reservation) in sandboxes {
            self.reservations.insert(sandbox, reservation);
            self.saved.extend(reservation.is_saved.then_some((worker, sandbox)));
            self.load = self.load + reservation.size.into();
        }
        self.change(worker, |member| {
            for &(sandbox, reservation) in sandboxes {
                member.reserved = member.reserved + reservation.size;
                member.saved = member.saved + reservation.size.times(reservation.is_saved.into());
                member.deadlines.insert((member.mobility.held_until(&reservation), sandbox));
                *member.priorities.entry(reservation.priority).or_default() += 1;
            }
        });
    }

    pub(crate) fn unreserve(&mut self, sandbox: SandboxUid, now: Timestamp) -> Option<Reservation> {
        let reservation = remove_and_shrink(&mut self.reservations, &sandbox)?;
        self.load = self.load - reservation.size.into();
        self.saved.remove(&(reservation.worker, sandbox));
        self.change(reservation.worker, |member| {
            member.reserved = member.reserved - reservation.size;
            member.quiet_since = now;
            member.saved = member.saved - reservation.size.times(reservation.is_saved.into());
            member.deadlines.remove(&(member.mobility.held_until(&reservation), sandbox));
            match member.priorities.get_mut(&reservation.priority) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(member.priorities.remove(&reservation.priority)),
            }
        });
        Some(reservation)
    }

    /// Keeps room for a sandbox that is still on another worker.
    pub(crate) fn expect(&mut self, worker: WorkerUid, size: Resources) {
        self.change(worker, |member| {
            member.reserved = member.reserved + size;
            member.incoming = member.incoming + size;
        });
    }

    pub(crate) fn expect_no_more(&mut self, worker: WorkerUid, size: Resources) {
        self.change(worker, |member| {
            member.reserved = member.reserved - size;
            member.incoming = member.incoming - size;
        });
    }

    /// Gives the sandbox's worker.
    pub(crate) fn set_saved(&mut self, sandbox: SandboxUid, is_saved: bool) -> Option<WorkerUid> {
        let reservation = self.reservations.get_mut(&sandbox)?;
        let was_saved = std::mem::replace(&mut reservation.is_saved, is_saved);
        if let Some(member) = self.by_uid.get_mut(&reservation.worker) {
            let size = reservation.size;
            member.saved = member.saved - size.times(was_saved.into()) + size.times(is_saved.into());
        }
        let entry = (reservation.worker, sandbox);
        if is_saved {
            self.saved.insert(entry)
        } else {
            self.saved.remove(&entry)
        };
        Some(entry.0)
    }

    pub(crate) fn move_deadline(&mut self, sandbox: SandboxUid, deadline: Timestamp) {
        let Some(reservation) = self.reservations.get_mut(&sandbox) else { return };
        let before = *reservation;
        reservation.deadline = deadline;
        self.change(before.worker, |member| {
            member.deadlines.remove(&(member.mobility.held_until(&before), sandbox));
            member
                .deadlines
                .insert((member.mobility.held_until(&Reservation { deadline, ..before }), sandbox));
        });
    }

    fn change(&mut self, worker: WorkerUid, change: impl FnOnce(&mut Member)) {
        if let Some(member) = self.by_uid.get_mut(&worker) {
            let lowest = member.lowest_priority();
            change(member);
            if lowest != member.lowest_priority() {
                lowest.map(|entry| self.by_lowest_priority.remove(&entry));
                self.by_lowest_priority.extend(member.lowest_priority());
            }
            self.by_room.update(worker, NO_TIME, member.room());
            self.outdated_by_room.update(worker, NO_TIME, member.room());
            self.by_horizon.update(worker, member.horizon(), member.room());
        }
    }

    /// The first or last worker that has the labels that the claim requires, has `need`, and may start it.
    pub(crate) fn find(&mut self, by: By, end: End, claim: &SandboxRecord, need: Amounts) -> Option<&Member> {
        self.find_among(None, by, end, claim, need)
    }

    /// As [`Self::find`], among the workers that the filter passes.
    pub(crate) fn find_among(
        &mut self,
        filter: Filter<'_>,
        by: By,
        end: End,
        claim: &SandboxRecord,
        need: Amounts,
    ) -> Option<&Member> {
        let (index, times) = match by {
            By::Room => (&mut self.by_room, ANY_TIME),
            By::RoomOfOutdated => (&mut self.outdated_by_room, ANY_TIME),
            By::Horizon(times) => (&mut self.by_horizon, times),
            By::Capacity => (&mut self.by_capacity, ANY_TIME),
            By::CapacityOfAll => (&mut self.all_by_capacity, ANY_TIME),
        };
        let suits_all = filter.is_none() && claim.failed_starts.is_empty() && claim.saved.is_none();
        let suits = |member: &Member| {
            member.availability.may_start(claim) && filter.is_none_or(|passes| passes(member))
        };
        let is_allowed = |uid| suits_all || suits(&self.by_uid[&uid]);
        index.find(times, end, need, &claim.required_labels(), is_allowed).map(|uid| &self.by_uid[&uid])
    }

    /// Whether any worker that takes claims has these labels.
    pub(crate) fn any_has(&mut self, labels: &Labels) -> bool {
        self.by_capacity.find(ANY_TIME, End::First, (0, 0), labels, |_| true).is_some()
    }

    pub(crate) fn any_holds(&mut self, by: By, claim: &SandboxRecord) -> bool {
        self.find(by, End::First, claim, amounts(claim.spec.size())).is_some()
    }
}
