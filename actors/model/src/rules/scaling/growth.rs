//! Asks for machines: of which groups it may, within which limits, and under what ids.

use std::ops::Range;
use std::time::Duration;

use rand::RngExt;
use sandfleet_events::{Group, GroupId, PoolChange, Uid, WorkerId, backoff};

use super::expanders::prefer;
use super::packing::fill_new;
use super::round::Round;
use crate::rules::expansion::{Expansion, Want};

/// Keeps one decision well within a frame.
const MAX_IN_ONE_DECISION: u32 = 500;
/// Other groups are preferred for this long after a failure, doubling up to the longest.
const FIRST_BACKOFF: Duration = Duration::from_mins(5);
const LONGEST_BACKOFF: Duration = Duration::from_mins(30);
/// With no other group to try, the first pause is this part of `boot_timeout`.
const RETRY_PART: u32 = 5;
/// With both names cut to this, an id has at most 62 characters, and can be a host's name.
const NAME_PART: usize = 22;

pub(super) enum Growth<'a> {
    /// As many machines of one group as these claims fill.
    Claims(&'a [Want]),
    /// Of the group `like`, if that can be had.
    Machines { count: u32, like: Option<&'a GroupId> },
}

impl Round<'_> {
    /// Makes one decision, and gives the machines that it adds. `purpose` is told how many claims they hold.
    pub(super) fn scale_out(
        &mut self,
        order: Growth<'_>,
        purpose: &impl Fn(u32) -> String,
    ) -> Option<Range<usize>> {
        let options = self.options(&order);
        let (option, chosen_by) = self.choose(options)?;
        let Expansion { group, machines, .. } = &option;
        let machines: Vec<WorkerId> = (0..*machines).map(|_| self.new_id(group)).collect();
        let settings = &self.facts.settings.groups[group];
        let how = chosen_by.map(|expander| format!(", chosen by {expander}")).unwrap_or_default();
        self.record(PoolChange::ScaledOut {
            group: group.clone(),
            machines: machines.clone(),
            capacity: settings.capacity(),
            labels: settings.labels.clone(),
            asked_at: self.facts.now,
            reason: format!("{} of group {group} {}{how}", machines.len(), purpose(option.sandboxes())),
        });
        *self.paid_for.entry(group.clone()).or_default() += option.machines;
        let first = self.machines.len();
        for id in &machines {
            self.machines.push(self.look_at(id));
        }
        Some(first..self.machines.len())
    }

    fn options(&self, order: &Growth<'_>) -> Vec<Expansion> {
        let backoff = |name: &GroupId| self.record.backoffs.get(name);
        let (settings, now) = (self.facts.settings, self.facts.now);
        let open = settings
            .groups
            .iter()
            .filter(|(name, _)| backoff(name).is_none_or(|backoff| backoff.retry_at <= now));
        let mut options: Vec<_> = open.filter_map(|(name, group)| self.option(name, group, order)).collect();
        prefer(&mut options, |option| backoff(&option.group).is_none_or(|backoff| backoff.until <= now));
        if let Growth::Machines { like: Some(like), .. } = order {
            prefer(&mut options, |option| option.group == **like);
        }
        options
    }

    fn option(&self, name: &GroupId, group: &Group, order: &Growth<'_>) -> Option<Expansion> {
        let (shape, most) = (self.expected(name, group), self.room_in(name, group).min(MAX_IN_ONE_DECISION));
        let usable = self.facts.settings.usable(shape.capacity);
        let (machines, claims) = match *order {
            Growth::Claims(wants) => fill_new(usable, &self.expected_offer(name, shape.labels), wants, most),
            Growth::Machines { count, .. } => (count.min(most), Vec::new()),
        };
        (machines > 0).then(|| Expansion {
            group: name.clone(),
            settings: group.clone(),
            usable,
            machines,
            claims,
        })
    }

    /// How many more machines of the group the two maximums allow.
    pub(super) fn room_in(&self, name: &GroupId, group: &Group) -> u32 {
        let in_pool = self.facts.settings.max_machines.saturating_sub(self.paid_for.values().sum());
        let in_group = |most: u32| most.saturating_sub(self.paid_for.get(name).copied().unwrap_or(0));
        group.max_machines.map_or(in_pool, |most| in_pool.min(in_group(most)))
    }

    fn new_id(&mut self, group: &GroupId) -> WorkerId {
        let id = format!(
            "{:.NAME_PART$}-{group:.NAME_PART$}-{}",
            self.facts.pool,
            Uid(self.memory.random.random())
        );
        id.parse().expect("parts of ids joined by '-' are an id")
    }

    /// Machines that were asked for together fail together, and count as one failure.
    pub(super) fn back_off_for(&mut self, machine: usize) {
        let (machine, now) = (&self.machines[machine], self.facts.now);
        let (group, before) = (machine.record.group.clone(), self.record.backoffs.get(&machine.record.group));
        let Some(flaw) =
            machine.flaw.filter(|_| before.is_none_or(|before| before.since < machine.record.since))
        else {
            return;
        };
        let doubled = |first| backoff(first, before.map_or(0, |before| before.times), LONGEST_BACKOFF);
        let retry_at = now + doubled(self.facts.settings.boot_timeout / RETRY_PART);
        let until = retry_at.max(now + doubled(FIRST_BACKOFF));
        let reason = format!("machine {}: {}", machine.id, machine.explain(flaw));
        self.record(PoolChange::GroupBackedOff { group, since: now, retry_at, until, reason });
    }

    pub(super) fn warn_of_unmet(&mut self, wants: &[Want], what: &str) {
        if self.memory.advice.is_awaited() {
            return;
        }
        for want in wants {
            let holds_it = |&(name, group): &(&GroupId, &Group)| {
                let shape = self.expected(name, group);
                self.facts.settings.usable(shape.capacity).holds(want.size)
                    && self.expected_offer(name, shape.labels).suits(want)
            };
            let fitting: Vec<_> = self.facts.settings.groups.iter().filter(holds_it).collect();
            let why = if fitting.is_empty() && want.has_checkpoint {
                "no group's machines are large enough, match their selector and can restore them: add such a group"
            } else if fitting.is_empty() {
                "no group's machines are large enough, match their selector and can do what they need: add such a group"
            } else if fitting.iter().all(|(name, group)| self.room_in(name, group) == 0) {
                "the pool or their groups are at max_machines: raise it, or let them wait"
            } else {
                "their groups are backed off"
            };
            self.warn(format!("{what} that no machine is on its way for, because {why}"));
        }
    }
}
