//! How the spare space is shared among disks, as plain arithmetic.

use std::ops::{Add, Sub};

use super::free::MIB;

/// A disk may borrow this much, a fifth of its size, or as much as it holds, whichever is most.
const USUAL_LOAN_BYTES: u64 = 1024 * MIB;
/// A smaller change is not worth making.
const LEAST_STEP_BYTES: u64 = MIB / 4;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub sandboxes: u32,
    pub disks: u32,
    /// Disks that have grown fuller lately.
    pub writers: u32,
    /// Free space in disks, beyond what they were promised.
    pub lent_bytes: u64,
    /// About to be allocated.
    pub set_aside_bytes: u64,
    /// What starts are waiting for.
    pub awaited_bytes: u64,
}

/// One sandbox's disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub used_bytes: u64,
    /// What the sandbox can write now.
    pub free_bytes: u64,
    /// The rest of its size, which takes nothing on the host.
    pub withheld_bytes: u64,
    pub is_writing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resize {
    Grow(u64),
    Shrink(u64),
}

/// The host's file system at one moment.
pub(super) struct Pool {
    pub free_bytes: u64,
    /// What must stay free.
    pub margin_bytes: u64,
    /// To each disk.
    pub promised_bytes: u64,
    pub tally: Tally,
}

impl Pool {
    fn spoken_for_bytes(&self) -> u64 {
        self.margin_bytes + self.tally.set_aside_bytes + self.tally.awaited_bytes
    }

    pub fn spare_bytes(&self) -> u64 {
        self.free_bytes.saturating_sub(self.spoken_for_bytes())
    }

    /// What is spare, and what disks would give back.
    pub fn bytes(&self) -> u64 {
        (self.free_bytes + self.tally.lent_bytes).saturating_sub(self.spoken_for_bytes())
    }

    /// Writers share half of the pool, and idle disks a quarter, so that some is always left to start a sandbox.
    fn loan_bytes(&self, disk: Usage, most_lent_bytes: u64) -> u64 {
        let share = match disk.is_writing {
            true => self.bytes() / 2 / u64::from(self.tally.writers.max(1)),
            false => self.bytes() / 4 / u64::from(self.tally.disks.max(1)),
        };
        let size = disk.used_bytes + disk.free_bytes + disk.withheld_bytes;
        share.min(USUAL_LOAN_BYTES.max(size / 5).max(disk.used_bytes)).min(most_lent_bytes)
    }

    pub fn wanted_bytes(&self, disk: Usage, most_lent_bytes: u64) -> u64 {
        (self.promised_bytes + self.loan_bytes(disk, most_lent_bytes))
            .min(disk.free_bytes + disk.withheld_bytes)
    }

    pub fn resize(&self, disk: Usage, most_lent_bytes: u64) -> Option<Resize> {
        let wanted = self.wanted_bytes(disk, most_lent_bytes);
        if let Some(excess) = disk.free_bytes.checked_sub(wanted) {
            let tolerated =
                if self.spare_bytes() == 0 { 0 } else { self.loan_bytes(disk, most_lent_bytes) / 2 };
            return (excess >= tolerated + LEAST_STEP_BYTES).then_some(Resize::Shrink(excess));
        }
        let step = (wanted - disk.free_bytes).min(self.spare_bytes());
        let is_short = disk.free_bytes < wanted - wanted / 8 && step >= LEAST_STEP_BYTES;
        (is_short || step == disk.withheld_bytes).then_some(Resize::Grow(step))
    }
}

/// Never more than there is `room` for. Each change is an event in the log, so what was `offered` stays if it can.
pub(super) fn slots_to_offer(offered: u32, held: u32, room: u32) -> u32 {
    let fair = held.saturating_add(room.div_ceil(2))..=held.saturating_add(room);
    if fair.contains(&offered) { offered } else { held.saturating_add(room - room / 4) }
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            sandboxes: self.sandboxes + other.sandboxes,
            disks: self.disks + other.disks,
            writers: self.writers + other.writers,
            lent_bytes: self.lent_bytes + other.lent_bytes,
            set_aside_bytes: self.set_aside_bytes + other.set_aside_bytes,
            awaited_bytes: self.awaited_bytes + other.awaited_bytes,
        }
    }
}

impl Sub for Tally {
    type Output = Self;

    fn sub(self, part: Self) -> Self {
        Self {
            sandboxes: self.sandboxes - part.sandboxes,
            disks: self.disks - part.disks,
            writers: self.writers - part.writers,
            lent_bytes: self.lent_bytes - part.lent_bytes,
            set_aside_bytes: self.set_aside_bytes - part.set_aside_bytes,
            awaited_bytes: self.awaited_bytes - part.awaited_bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1024 * MIB;
    const PROMISED: u64 = 64 * MIB;

    /// A host with a reserve of 1 GiB, and disks of 10 GiB that are each resized in turn.
    struct Host {
        free_bytes: u64,
        disks: Vec<Usage>,
    }

    impl Host {
        fn with(free_bytes: u64, disks: usize) -> Self {
            let empty =
                Usage { free_bytes: PROMISED, withheld_bytes: 10 * GIB - PROMISED, ..Usage::default() };
            let mut host = Self { free_bytes, disks: vec![empty; disks] };
            host.settle();
            host
        }

        fn pool(&self) -> Pool {
            let tally = Tally {
                disks: self.disks.len() as u32,
                writers: self.disks.iter().filter(|disk| disk.is_writing).count() as u32,
                lent_bytes: self.disks.iter().map(|disk| disk.free_bytes.saturating_sub(PROMISED)).sum(),
                ..Tally::default()
            };
            Pool { free_bytes: self.free_bytes, margin_bytes: GIB, promised_bytes: PROMISED, tally }
        }

        fn settle(&mut self) {
            for _ in 0..20 {
                let before = self.disks.clone();
                for position in 0..self.disks.len() {
                    let change = match self.pool().resize(self.disks[position], u64::MAX) {
                        Some(Resize::Grow(bytes)) => bytes.cast_signed(),
                        Some(Resize::Shrink(bytes)) => -bytes.cast_signed(),
                        None => 0,
                    };
                    let disk = &mut self.disks[position];
                    disk.free_bytes = disk.free_bytes.strict_add_signed(change);
                    disk.withheld_bytes = disk.withheld_bytes.strict_add_signed(-change);
                    self.free_bytes = self.free_bytes.strict_add_signed(-change);
                }
                if self.disks == before {
                    return;
                }
            }
            panic!("the disks are resized without end");
        }

        fn fill_first(&mut self) {
            while self.disks[0].free_bytes > 0 {
                let disk = &mut self.disks[0];
                disk.used_bytes += std::mem::take(&mut disk.free_bytes);
                disk.is_writing = true;
                self.settle();
            }
        }
    }

    #[test]
    fn idle_disks_leave_most_of_the_host_free() {
        assert_eq!(Host::with(100 * GIB, 1).disks[0].free_bytes, 2 * GIB + PROMISED);
        assert!(Host::with(100 * GIB, 300).free_bytes > 75 * GIB);
    }

    #[test]
    fn a_writer_gets_its_whole_size_if_the_host_has_it() {
        let mut host = Host::with(12 * GIB, 5);
        host.fill_first();
        assert_eq!(host.disks[0].used_bytes, 10 * GIB);
    }

    #[test]
    fn a_writer_gets_what_others_borrowed_but_neither_their_promise_nor_the_reserve() {
        let mut host = Host::with(5 * GIB, 5);
        host.fill_first();
        assert!(host.disks[0].used_bytes > 4 * GIB && host.free_bytes >= GIB, "{:?}", host.disks);
        assert!(host.disks[1..].iter().all(|disk| disk.free_bytes >= PROMISED), "{:?}", host.disks);
    }

    #[test]
    fn slots_never_exceed_the_room_and_change_seldom() {
        assert_eq!(
            [(9, 3, 0), (3, 3, 1), (u32::MAX, 0, 100)].map(|(a, b, c)| slots_to_offer(a, b, c)),
            [3, 4, 75]
        );
        assert_eq!([(75, 20, 80), (75, 10, 100)].map(|(a, b, c)| slots_to_offer(a, b, c)), [75, 75]);
    }
}
