//! How much room to keep free, so that claims need not wait for a machine to boot.
//!
//! A machine asked for now serves one lead time later. The headroom covers how much room may be taken by then:
//! what the last minutes foretell (`forecast`), and a base for what they have failed to foretell (`bursts`).
//! Amounts are in machines of the largest size.

use std::collections::VecDeque;
use std::time::Duration;

use sandfleet_events::{PoolSettings, Resources, Timestamp};

use super::bursts::{Burst, Bursts, Claimed, Summary};
use super::facts::Facts;
use super::forecast::Forecast;
use super::packing::share;
use crate::rules::load::Load;

const SAMPLE_PERIOD: Duration = Duration::from_secs(5);
const MAX_SAMPLES: usize = 4096;
/// Machines that boot faster than this are not worth keeping idle.
const SLOW_BOOT: Duration = Duration::from_secs(10);
/// There is no headroom before this many claims, unless they fill over a machine, and one more for each such time.
const FEWEST_CLAIMS: f64 = 10.0;
const BRISK: Duration = Duration::from_hours(1);
/// The base is at most this many times all that has been claimed.
const MOST_OF_CLAIMED: f64 = 2.0;
/// Base and trend are at most this many machines, plus a share of the load. One flood then cannot hold a
/// fleet up for hours.
const MOST_BASE: f64 = 2.0;
const MOST_TREND: f64 = 6.0;
const MOST_OF_LOAD: f64 = 0.5;
/// A handful of large claims is no flood, so the base may also hold this many of the mean size.
const HANDFUL: f64 = 8.0;
/// What is kept exceeds what is wanted by this share of the target, up to this part of a machine.
const MARGIN: f64 = 0.1;
const MOST_MARGIN: f64 = 0.25;
/// A claim of over this share of a machine does not wait for the next regular plan.
const PRESSING: f64 = 0.25;
/// An empty pool with a minimum keeps its headroom for this many of the usual gaps between its claims.
const QUIET_GAPS: u32 = 200;

/// Room, counted in claims of one size.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Headroom {
    /// Nearly every claim is this large at most. Smaller gaps do not count, since the next claim may not fit them.
    pub claim: Resources,
    /// With less, machines are added.
    pub wanted: u32,
    /// With more, machines are removed.
    pub kept: u32,
}

impl Headroom {
    pub fn room(&self) -> Resources {
        Load::from(self.claim).times(self.wanted.into()).shared_by(1)
    }
}

#[derive(Default)]
pub(super) struct Demand {
    /// Since the last sample.
    claimed: Claimed,
    samples: VecDeque<Sample>,
    forecast: Forecast,
    bursts: Bursts,
    busy_at: Timestamp,
    /// How many claims waited for a boot in the last plan.
    waiting: u32,
}

#[derive(Clone, Copy, Default)]
struct Sample {
    at: Timestamp,
    /// What live and waiting sandboxes use.
    load: f64,
    /// The load, and the gaps that are too small to count as room.
    taken: f64,
    /// What was expected to be taken one lead time later.
    foretold: f64,
    /// What was taken, plus the wanted headroom.
    target: f64,
}

/// None if the pool has no groups.
fn largest_machine(settings: &PoolSettings) -> Option<Resources> {
    settings.groups.values().map(|group| settings.usable(group.capacity())).reduce(Resources::at_least)
}

impl Demand {
    pub fn note_claim(&mut self, size: Resources, settings: &PoolSettings) {
        if let Some(machine) = largest_machine(settings) {
            self.claimed.add(size.at_most(machine), machine);
        }
    }

    /// So many claims wait for a boot now.
    pub fn note_waiting(&mut self, count: u32) {
        self.bursts.note_waits(count.saturating_sub(self.waiting));
        self.waiting = count;
    }

    /// Whether a claim has taken so much of the headroom that it should be made good at once.
    pub fn is_pressing(&self, size: Resources, settings: &PoolSettings) -> bool {
        self.samples.back().is_some_and(|last| last.target > last.taken)
            && largest_machine(settings).is_some_and(|machine| share(size, machine) > PRESSING)
    }

    pub fn size(&mut self, facts: &Facts<'_>, boot: Option<Duration>) -> Headroom {
        let Facts { settings, now, .. } = *facts;
        let Some(machine) = largest_machine(settings) else { return Headroom::default() };
        let lead = boot.unwrap_or_default() + settings.plan_interval;
        let mut present = self.measure(facts, machine);
        if present.load > 0.0 || self.claimed.count > 0.0 {
            self.busy_at = now;
        }
        let is_due = self.samples.back().is_none_or(|last| last.at + SAMPLE_PERIOD <= now);
        if is_due {
            self.end_period(present, lead);
        }
        let summary = self.bursts.summarize(settings.headroom_window, now);
        let trend = self.forecast.trend().min(MOST_TREND + MOST_OF_LOAD * present.load);
        present.foretold = present.taken + trend + self.forecast.scatter();

        let summary = summary.filter(|summary| boot >= Some(SLOW_BOOT) && self.is_worthwhile(summary, facts));
        let headroom = summary.map_or_else(Headroom::default, |summary| {
            let wanted = self.base(&summary, present.load) + trend;
            self.in_claims(wanted, present, summary.claim, machine, settings)
        });
        if is_due {
            let room = f64::from(headroom.wanted) / claims_in(machine, headroom.claim);
            self.samples.push_back(Sample { target: present.taken + room, ..present });
            self.samples.drain(..self.samples.len().saturating_sub(MAX_SAMPLES));
        }
        headroom
    }

    /// Saved sandboxes take nothing, since they give their room to any claim. One that moves counts once.
    fn measure(&self, Facts { members, queue, now, .. }: &Facts<'_>, machine: Resources) -> Sample {
        let claim = self.bursts.claim().or(self.claimed.largest()).unwrap_or(machine);
        let (mut saved, mut incoming, mut claims) = (Load::default(), Load::default(), 0.0);
        for member in members.iter().filter(|member| member.reserved.slots > 0) {
            saved = saved + member.saved.into();
            incoming = incoming + member.incoming.into();
            claims += f64::from(member.usable.count_of(claim) - member.room_for_claims().count_of(claim));
        }
        let taken =
            claims / claims_in(machine, claim) + share(queue.load, machine) - share(incoming, machine);
        let load = share(members.load + queue.load - saved, machine);
        Sample { at: *now, load, taken, ..Sample::default() }
    }

    fn end_period(&mut self, present: Sample, lead: Duration) {
        let claimed = std::mem::take(&mut self.claimed);
        // What a new leader finds running has not just arrived.
        let found = (present.taken - claimed.machines).max(0.0);
        let first = Sample { taken: found, foretold: found, ..present };
        let last = self.samples.back().copied().unwrap_or(first);
        let a_lead_ago = self.samples.iter().rfind(|sample| sample.at + lead <= present.at);
        let earlier = a_lead_ago.or(self.samples.front()).unwrap_or(&first);
        self.forecast.advance(&claimed, present.load - last.load, present.at.since(last.at), lead);
        if claimed.count > 0.0 {
            self.bursts.push(Burst {
                at: present.at,
                claimed,
                waited: 0.0,
                growth: present.taken - earlier.taken,
                surprise: (present.taken > last.taken).then_some(present.taken - earlier.foretold),
            });
        }
    }

    /// A pool that may shrink to nothing does so promptly.
    fn is_worthwhile(&self, summary: &Summary, Facts { settings, now, .. }: &Facts<'_>) -> bool {
        let span = now.since(summary.since);
        let in_use = self.busy_at.since(summary.since);
        let usual = (summary.usual_gap * QUIET_GAPS).min(in_use).min(settings.headroom_window);
        let quiet = if settings.min_machines == 0 { Duration::ZERO } else { usual };
        (summary.claims >= FEWEST_CLAIMS || summary.machines > 1.0 + span.div_duration_f64(BRISK))
            && now.since(self.busy_at) <= quiet.max(settings.empty_grace)
    }

    fn base(&self, summary: &Summary, load: f64) -> f64 {
        let learnt = summary.cover.map_or(0.0, |cover| cover + self.forecast.scatter());
        let most = MOST_BASE + MOST_OF_LOAD * load + HANDFUL * summary.machines / summary.claims;
        learnt.max(summary.prior).min(most).min(MOST_OF_CLAIMED * summary.machines)
    }

    fn in_claims(
        &self,
        wanted: f64,
        Sample { at: now, taken, .. }: Sample,
        claim: Resources,
        machine: Resources,
        settings: &PoolSettings,
    ) -> Headroom {
        let lately = self.samples.iter().rev().take_while(|sample| now < sample.at + settings.empty_grace);
        let target = lately.map(|sample| sample.target).fold(taken + wanted, f64::max);
        let (margin, claims) = ((MARGIN * target).min(MOST_MARGIN), claims_in(machine, claim));
        Headroom {
            claim,
            wanted: (wanted * claims).round() as u32,
            kept: (((target - taken) * claims).round() + (margin * claims).floor()) as u32,
        }
    }
}

fn claims_in(machine: Resources, claim: Resources) -> f64 {
    machine.count_of(claim).max(1).into()
}
