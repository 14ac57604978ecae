//! A time in which nothing changes about what a sandbox uses.

use std::num::Wrapping;
use std::ops::{AddAssign, Range, SubAssign};

use sandfleet_events::{Fields, SandboxSpec, SandboxState, TenantId, Timestamp, UsageFigures};
use serde::{Deserialize, Serialize};

use crate::records::lease::LeasePhase;
use crate::records::sandbox::SandboxRecord;

const RUNNING: usize = 0;
const CPU_MILLIS: usize = 1;
const MEMORY_MIB: usize = 2;
const PAUSED: usize = 3;
const STORED_BYTES: usize = 4;
const MIB: f64 = (1 << 20) as f64;

/// What is in use at one moment, or a change of that.
pub(super) type Rates = [Wrapping<i64>; 5];

/// Rates multiplied by milliseconds. They are whole numbers, so that a difference of two large sums is exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Amounts([Wrapping<i128>; 5]);

impl Amounts {
    pub fn of(rates: &Rates, millis: u64) -> Self {
        Self(rates.map(|rate| Wrapping(i128::from(rate.0) * i128::from(millis))))
    }

    /// For how long sandboxes lived, running or paused.
    pub fn lifetime(&self) -> i128 {
        (self.0[RUNNING] + self.0[PAUSED]).0
    }

    pub fn show(&self) -> UsageFigures {
        let seconds = |place: usize, unit: f64| (self.0[place].0 as f64 / unit).round() / 1000.0;
        Fields::<UsageFigures> {
            running_seconds: seconds(RUNNING, 1.0),
            cpu_millis_seconds: seconds(CPU_MILLIS, 1.0),
            memory_mib_seconds: seconds(MEMORY_MIB, 1.0),
            paused_seconds: seconds(PAUSED, 1.0),
            stored_mib_seconds: seconds(STORED_BYTES, MIB),
        }
        .into()
    }
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, more: Self) {
        self.0.iter_mut().zip(more.0).for_each(|(amount, more)| *amount += more);
    }
}

impl SubAssign for Amounts {
    fn sub_assign(&mut self, less: Self) {
        self.0.iter_mut().zip(less.0).for_each(|(amount, less)| *amount -= less);
    }
}

pub(super) struct Segment<'a> {
    pub tenant: &'a TenantId,
    /// None for what a tenant stores beside its sandboxes.
    pub spec: Option<&'a SandboxSpec>,
    pub time: Range<Timestamp>,
    pub rates: Rates,
}

impl<'a> Segment<'a> {
    /// The sandbox's latest. With no leader, an agent stops a sandbox at its deadline, and the log hears later.
    pub fn of(sandbox: &'a SandboxRecord, until: Timestamp) -> Self {
        let (mut rates, bound) = (Rates::default(), sandbox.as_bound());
        let is_paused = match bound {
            Some(bound) => bound.lease.phase == LeasePhase::Paused,
            None => {
                sandbox.state() == SandboxState::Paused
                    || sandbox.resumption().is_some_and(|resumption| !resumption.is_move)
            }
        };
        if is_paused {
            let parts = sandbox.checkpoint().into_iter().flat_map(|checkpoint| &checkpoint.parts);
            rates[PAUSED] = Wrapping(1);
            rates[STORED_BYTES] = parts.map(|part| Wrapping(part.bytes.cast_signed())).sum();
        } else if bound.is_some() {
            rates[RUNNING] = Wrapping(1);
            rates[CPU_MILLIS] = Wrapping(sandbox.spec.cpu_millis.into());
            rates[MEMORY_MIB] = Wrapping(sandbox.spec.memory_mib.into());
        }
        let from =
            sandbox.metered_until.max(bound.map_or(sandbox.created_at, |bound| bound.binding.bound_at));
        let until = sandbox.deadline().map_or(until, |deadline| deadline.min(until)).max(from);
        Self { tenant: &sandbox.key.tenant, spec: Some(&sandbox.spec), time: from..until, rates }
    }

    pub fn of_storage(tenant: &'a TenantId, bytes: u64, time: Range<Timestamp>) -> Self {
        let mut rates = Rates::default();
        rates[STORED_BYTES] = Wrapping(bytes.cast_signed());
        Self { tenant, spec: None, time, rates }
    }

    pub fn is_empty(&self) -> bool {
        self.time.is_empty() || self.rates == Rates::default()
    }

    pub fn template(&self) -> Option<&'a str> {
        Some(self.spec?.template.as_ref()?.as_str())
    }

    pub fn amounts_in(&self, period: &Range<Timestamp>) -> Amounts {
        let (from, until) = (self.time.start.max(period.start), self.time.end.min(period.end));
        Amounts::of(&self.rates, until.as_millis().saturating_sub(from.as_millis()))
    }
}
