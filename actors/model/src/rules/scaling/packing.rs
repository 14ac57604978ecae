//! First fit, largest first. Claims of one shape are packed together, so the work follows the number of shapes.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use sandfleet_events::{Ability, Labels, Platform, Resources, WarmShare, WorkerId};

use crate::records::sandbox::SandboxRecord;
use crate::rules::commands::notices::Availability;
use crate::rules::expansion::Want;
use crate::rules::load::Load;
use crate::rules::placement::members::Member;
use crate::rules::placement::queue::Queue;

/// Claims of further shapes are planned for once some of these are placed.
const MAX_SHAPES: usize = 4096;

/// What a machine has for a sandbox, room aside.
#[derive(Default)]
pub(super) struct Offer<'a> {
    pub labels: Cow<'a, Labels>,
    pub platforms: Platforms,
}

/// Which checkpoints a machine can restore.
#[derive(Clone, Default)]
pub(super) enum Platforms {
    /// No machine like it has booted, so it is taken to restore all.
    #[default]
    Unknown,
    /// Its agent knows nothing of checkpoints.
    Unsupported,
    Listed(Arc<[Platform]>),
}

impl Platforms {
    pub fn of(worker: &Availability) -> Self {
        worker.platforms.clone().map_or(Self::Unsupported, Self::Listed)
    }
}

impl<'a> Offer<'a> {
    pub fn of(worker: &'a Availability) -> Self {
        Self { labels: Cow::Borrowed(&worker.labels), platforms: Platforms::of(worker) }
    }

    pub fn suits(&self, want: &Want) -> bool {
        let restores = match &self.platforms {
            Platforms::Unknown => true,
            Platforms::Unsupported => !want.has_checkpoint,
            Platforms::Listed(all) => want.memory.as_ref().is_none_or(|saved| saved.is_restored_by(all)),
        };
        restores && self.labels.satisfy(&want.selector)
    }
}

/// The share of `machine` that `load` takes, in the resource that runs out first.
pub(super) fn share(load: impl Into<Load>, machine: Resources) -> f64 {
    let Load(shares) = load.into().zip(machine.into(), |load, machine| load / machine.max(1.0));
    shares.into_iter().fold(0.0, f64::max)
}

/// With the sandboxes that wait to be resumed.
pub(super) fn waiting_claims(queue: &Queue) -> Vec<Want> {
    by_shape(queue.claims().map(|claim| Want {
        size: claim.spec.size(),
        selector: claim.required_labels().into_owned(),
        count: 1,
        failed_on: claim.failed_starts.iter().map(|failure| failure.worker.clone()).collect(),
        has_checkpoint: claim.saved.is_some(),
        memory: claim.memory_to_restore().cloned(),
    }))
}

/// Each comes with the worker that it runs on.
pub(super) fn moving_sandboxes<'a>(
    sandboxes: impl Iterator<Item = (&'a Member, &'a SandboxRecord)>,
) -> Vec<Want> {
    by_shape(sandboxes.map(|(worker, sandbox)| Want {
        size: sandbox.spec.size(),
        selector: sandbox.required_labels().into_owned(),
        count: 1,
        failed_on: Vec::new(),
        has_checkpoint: true,
        memory: worker.availability.platform_of(sandbox),
    }))
}

fn by_shape(singles: impl Iterator<Item = Want>) -> Vec<Want> {
    let (mut wants, mut positions) = (Vec::<Want>::new(), HashMap::<_, Vec<usize>>::new());
    for single in singles {
        let shape = (single.size, single.selector.clone(), single.failed_on.clone(), single.has_checkpoint);
        let alike = positions.entry(shape).or_default();
        if let Some(&position) = alike.iter().find(|&&position| wants[position].memory == single.memory) {
            wants[position].count += 1;
        } else if wants.len() < MAX_SHAPES {
            alike.push(wants.len());
            wants.push(single);
        }
    }
    largest_first(wants)
}

pub(super) fn warm_sandboxes(wanted: &[WarmShare]) -> Vec<Want> {
    let want = |&WarmShare { pin, size, count, .. }: &WarmShare| Want {
        size,
        selector: Ability::labels(pin.needs()),
        count,
        ..Want::default()
    };
    largest_first(wanted.iter().map(want).collect())
}

fn largest_first(mut wants: Vec<Want>) -> Vec<Want> {
    wants.sort_by_key(|want| (!want.size.cpu_millis, !want.size.memory_mib));
    wants
}

impl Want {
    /// Moves as many as fit into `room`, and says whether any did.
    pub(super) fn move_into(&mut self, room: &mut Resources) -> bool {
        if self.count == 0 || !room.holds(self.size) {
            return false;
        }
        let moved = room.count_of(self.size).min(self.count);
        self.count -= moved;
        *room = *room - self.size.times(moved);
        true
    }
}

/// Fills one machine from `wants`, and says whether it took anything.
pub(super) fn fill(room: &mut Resources, offer: &Offer<'_>, id: &WorkerId, wants: &mut Vec<Want>) -> bool {
    let mut has_taken = false;
    for want in wants.iter_mut() {
        let is_allowed = room.holds(want.size) && offer.suits(want) && !want.failed_on.contains(id);
        has_taken |= is_allowed && want.move_into(room);
    }
    if has_taken {
        wants.retain(|want| want.count > 0);
    }
    has_taken
}

/// How many new machines `wants` would fill, up to `most`, and the claims that those would hold.
pub(super) fn fill_new(
    capacity: Resources,
    offer: &Offer<'_>,
    wants: &[Want],
    most: u32,
) -> (u32, Vec<Want>) {
    let fits = |want: &&Want| capacity.holds(want.size) && offer.suits(want);
    let mut held: Vec<_> = wants.iter().filter(fits).cloned().collect();
    let (mut left, mut machines) = (held.clone(), 0);
    while machines < most && left.iter().any(|want| want.count > 0) {
        let mut room = capacity;
        left.iter_mut().for_each(|want| _ = want.move_into(&mut room));
        machines += 1;
    }
    held.iter_mut().zip(left).for_each(|(held, left)| held.count -= left.count);
    held.retain(|want| want.count > 0);
    (machines, held)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(cpu_millis: u32, memory_mib: u32, slots: u32) -> Resources {
        Resources::new(cpu_millis, memory_mib, slots)
    }

    fn want(cpu_millis: u32, memory_mib: u32, count: u32) -> Want {
        Want { size: size(cpu_millis, memory_mib, 1), count, ..Want::default() }
    }

    #[test]
    fn claims_are_packed_whole_by_whichever_resource_runs_out() {
        let machines = |wants: &[Want]| fill_new(size(10, 10, 4), &Offer::default(), wants, 99).0;
        assert_eq!(machines(&[want(6, 1, 3)]), 3);
        assert_eq!(machines(&[want(6, 1, 3), want(4, 1, 3)]), 3);
        assert_eq!(machines(&[want(1, 5, 5)]), 3);
        assert_eq!(machines(&[want(1, 1, 9)]), 3);
        assert_eq!(machines(&[want(11, 1, 9)]), 0);
    }

    #[test]
    fn at_the_limit_only_what_fits_is_held() {
        let packed = fill_new(size(10, 10, 4), &Offer::default(), &[want(6, 1, 3), want(5, 1, 1)], 2);
        assert_eq!(packed, (2, vec![want(6, 1, 2)]));
    }
}
