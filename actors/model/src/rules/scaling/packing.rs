//! First fit, largest first. Claims of one shape are packed together, so the work follows the number of shapes.

use std::collections::HashMap;

use sandfleet_events::{Ability, Labels, Resources, WarmShare, WorkerId};

use crate::rules::expansion::Want;
use crate::rules::placement::queue::Queue;

/// Claims of further shapes are planned for once some of these are placed.
const MAX_SHAPES: usize = 4096;

pub(super) fn waiting_claims(queue: &Queue) -> Vec<Want> {
    let (mut wants, mut positions) = (Vec::<Want>::new(), HashMap::new());
    for claim in queue.claims() {
        let failed_on: Vec<_> = claim.failed_starts.iter().map(|failure| failure.worker.clone()).collect();
        let (size, selector) = (claim.spec.size(), claim.required_labels());
        let shape = (size, selector, failed_on);
        if let Some(&position) = positions.get(&shape) {
            let want: &mut Want = &mut wants[position];
            want.count += 1;
        } else if wants.len() < MAX_SHAPES {
            wants.push(Want {
                size,
                selector: Labels::clone(&shape.1),
                count: 1,
                failed_on: shape.2.clone(),
            });
            positions.insert(shape, wants.len() - 1);
        }
    }
    largest_first(wants)
}

pub(super) fn warm_sandboxes(wanted: &[WarmShare]) -> Vec<Want> {
    let want = |&WarmShare { pin, size, count, .. }: &WarmShare| Want {
        size,
        selector: Ability::labels(pin.needs()),
        count,
        failed_on: Vec::new(),
    };
    largest_first(wanted.iter().map(want).collect())
}

fn largest_first(mut wants: Vec<Want>) -> Vec<Want> {
    wants.sort_by_key(|want| (!want.size.cpu_millis, !want.size.memory_mib));
    wants
}

impl Want {
    /// Moves as many as fit into `room`, and says whether any did.
    fn move_into(&mut self, room: &mut Resources) -> bool {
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
pub(super) fn fill(room: &mut Resources, labels: &Labels, id: &WorkerId, wants: &mut Vec<Want>) -> bool {
    let mut has_taken = false;
    for want in wants.iter_mut() {
        let is_allowed =
            room.holds(want.size) && labels.satisfy(&want.selector) && !want.failed_on.contains(id);
        has_taken |= is_allowed && want.move_into(room);
    }
    if has_taken {
        wants.retain(|want| want.count > 0);
    }
    has_taken
}

/// How many new machines `wants` would fill, up to `most`, and the claims that those would hold.
pub(super) fn fill_new(capacity: Resources, labels: &Labels, wants: &[Want], most: u32) -> (u32, Vec<Want>) {
    let fits = |want: &&Want| capacity.holds(want.size) && labels.satisfy(&want.selector);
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
        Want { size: size(cpu_millis, memory_mib, 1), selector: Labels::default(), count, failed_on: vec![] }
    }

    #[test]
    fn claims_are_packed_whole_by_whichever_resource_runs_out() {
        let machines = |wants: &[Want]| fill_new(size(10, 10, 4), &Labels::default(), wants, 99).0;
        assert_eq!(machines(&[want(6, 1, 3)]), 3);
        assert_eq!(machines(&[want(6, 1, 3), want(4, 1, 3)]), 3);
        assert_eq!(machines(&[want(1, 5, 5)]), 3);
        assert_eq!(machines(&[want(1, 1, 9)]), 3);
        assert_eq!(machines(&[want(11, 1, 9)]), 0);
    }

    #[test]
    fn at_the_limit_only_what_fits_is_held() {
        let packed = fill_new(size(10, 10, 4), &Labels::default(), &[want(6, 1, 3), want(5, 1, 1)], 2);
        assert_eq!(packed, (2, vec![want(6, 1, 2)]));
    }
}
