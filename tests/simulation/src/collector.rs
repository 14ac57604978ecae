//! The leader's collector, as in `services/server`: it lists the store, asks the log what may go, and deletes that.

use sandfleet_actors::Fleet;
use sandfleet_events::PartId;

use crate::seat::Seat;
use crate::state::plant::Plant;
use crate::tally::Sight;
use crate::world::World;

/// Returns once the term is over.
pub async fn collect(seat: &Seat, fleet: &Fleet) {
    let shared = &seat.shared;
    loop {
        shared.pause(200..=5000).await;
        let listed = shared.with(|world| world.list_parts());
        let restores_before = shared.with(|world| world.restores.attempts_if_none_is_wanted());
        if listed.is_empty() || restores_before.is_none() {
            continue;
        }
        shared.pause(0..=500).await;
        let Ok(mut unnamed) = fleet.collect_parts(listed.clone()).await else { return };
        shared.with(|world| {
            unnamed.extend(listed.into_iter().filter(|&part| world.is_collected_by_plant(part)))
        });
        // By now the server may be deposed, and the part's save may have stored more.
        shared.pause(0..=2000).await;
        shared.with(|world| {
            // A restore brings parts back, so a collector deletes nothing that it had chosen before one.
            if world.restores.attempts_if_none_is_wanted() == restores_before {
                world.delete_parts(seat.office, &unnamed);
            }
        });
    }
}

impl World {
    fn list_parts(&self) -> Vec<PartId> {
        let is_listed =
            |is_whole| self.blobs.is_up() && (is_whole || !self.has(Plant::CollectorListsOnlyManifests));
        let listed = self.blobs.parts.iter().filter(|(_, content)| is_listed(content.is_some()));
        listed.map(|(&part, _)| part).collect()
    }

    fn delete_parts(&mut self, office: usize, parts: &[PartId]) {
        for &part in parts {
            if self.blobs.is_up() && self.blobs.parts.remove(&part).is_some() {
                self.note(format_args!("office {office} deletes part {part}"));
                self.check_part_may_go(part);
                self.tally.count(Sight::PartDeleted);
            }
        }
    }
}
