//! A Worker's Sandboxes. One is started for its mail and stops once that is read, so that a million of them need
//! no task and no timer each, and a new leader need not spawn them.

use std::collections::BTreeSet;

use sandfleet_events::{SandboxUid, Timestamp};
use sandfleet_model::deciders::Dormant;
use sandfleet_model::{SandboxMap, remove_and_shrink};

use crate::pacer::ExpiryPacer;

/// From a Sandbox: its state after this many commands.
pub(crate) struct Resting {
    pub state: Dormant,
    pub commands: u64,
}

pub(crate) struct Sandboxes<Address> {
    dormant: SandboxMap<Dormant>,
    /// When each dormant sandbox is due.
    deadlines: BTreeSet<(Timestamp, SandboxUid)>,
    /// When those that are due may be woken.
    turn: Option<Timestamp>,
    /// Each with the number of commands that it has been sent.
    running: SandboxMap<(Address, u64)>,
}

impl<Address> Default for Sandboxes<Address> {
    fn default() -> Self {
        Self {
            dormant: SandboxMap::default(),
            deadlines: BTreeSet::new(),
            turn: None,
            running: SandboxMap::default(),
        }
    }
}

impl<Address> Sandboxes<Address> {
    pub fn keep(&mut self, state: Dormant) {
        let uid = state.uid();
        self.deadlines.extend(state.due().map(|due| (due, uid)));
        self.dormant.insert(uid, state);
    }

    pub fn address_for_one_command(
        &mut self,
        uid: SandboxUid,
        spawn: impl FnOnce(Dormant) -> Address,
    ) -> &Address {
        let (address, commands) = self.running.entry(uid).or_insert_with(|| {
            let state = remove_and_shrink(&mut self.dormant, &uid)
                .expect("a Worker writes only to the sandboxes that it holds");
            state.due().map(|due| self.deadlines.remove(&(due, uid)));
            (spawn(state), 0)
        });
        *commands += 1;
        address
    }

    /// With a command still on its way, it runs on. Otherwise it stops, as nobody has its address.
    pub fn let_rest(&mut self, Resting { state, commands }: Resting) {
        let uid = state.uid();
        if self.running.get(&uid).is_some_and(|&(_, sent)| sent == commands) {
            self.forget(uid);
            self.keep(state);
        }
    }

    /// Only a running one can have ended.
    pub fn forget(&mut self, uid: SandboxUid) {
        remove_and_shrink(&mut self.running, &uid);
    }

    /// The sandboxes to wake now.
    pub fn take_turn(&mut self, now: Timestamp, pacer: &ExpiryPacer) -> Vec<SandboxUid> {
        let due = self.deadlines.iter().take_while(|&&(deadline, _)| deadline <= now);
        let book = || Some(pacer.book(due.clone().count(), due.clone().next()?.0, now));
        self.turn = self.turn.or_else(book).filter(|&turn| now < turn);
        if self.turn.is_some() { Vec::new() } else { due.map(|&(_, uid)| uid).collect() }
    }

    pub fn next_due(&self) -> Option<Timestamp> {
        self.turn.or_else(|| self.deadlines.first().map(|&(deadline, _)| deadline))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Timestamp {
        Timestamp::from_millis(seconds * 1000)
    }

    #[test]
    fn leases_that_end_together_are_woken_a_worker_at_a_time() {
        let deadlines: BTreeSet<_> = (0..600).map(|uid| (at(10), SandboxUid::new(uid))).collect();
        let [mut first, mut second] =
            [(); 2].map(|()| Sandboxes::<()> { deadlines: deadlines.clone(), ..Sandboxes::default() });
        let pacer = ExpiryPacer::default();
        assert_eq!([9, 10].map(|now| first.take_turn(at(now), &pacer).len()), [0, 600]);
        assert_eq!(second.take_turn(at(10), &pacer), []);
        let turn = second.next_due().unwrap();
        assert_eq!((turn.since(at(10)).as_millis(), second.take_turn(turn, &pacer).len()), (10, 600));
    }
}
