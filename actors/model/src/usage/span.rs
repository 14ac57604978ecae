//! What a sandbox has used in one stay on a worker.

use std::ops::Range;
use std::time::Duration;

use sandfleet_events::{TenantId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::records::sandbox::{BoundSandbox, SandboxRecord};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sum {
    pub sandboxes: u64,
    pub sandbox_hours: f64,
    pub cpu_hours: f64,
    pub memory_gib_hours: f64,
}

impl Sum {
    pub(super) fn add(&mut self, more: Self) {
        self.sandboxes = self.sandboxes.saturating_add(more.sandboxes);
        self.sandbox_hours += more.sandbox_hours;
        self.cpu_hours += more.cpu_hours;
        self.memory_gib_hours += more.memory_gib_hours;
    }
}

/// The room that one sandbox held, from a binding on. A sandbox counts in each period between the beginning of its
/// first span and the end of its last.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Span {
    pub tenant: TenantId,
    pub from: Timestamp,
    pub until: Timestamp,
    pub cpu_millis: u32,
    pub memory_mib: u32,
    /// The times within it that do not count.
    pub frozen: Vec<Range<Timestamp>>,
    pub is_first: bool,
    pub is_last: bool,
}

/// What was used in a period. Spans are summed apart, so the sandboxes can be counted only once all are in.
#[derive(Clone, Copy, Default)]
pub(super) struct Subtotal {
    /// `sandboxes` counts those that began before the period's end.
    pub sum: Sum,
    pub ended_before: u64,
}

impl Subtotal {
    pub fn add_span(&mut self, span: &Span, period: &Range<Timestamp>) {
        if span.from < period.end {
            self.sum.add(span.sum_in(period));
            self.ended_before += u64::from(span.is_last && span.until < period.start);
        }
    }

    pub fn total(self) -> Sum {
        Sum { sandboxes: self.sum.sandboxes.saturating_sub(self.ended_before), ..self.sum }
    }
}

impl Span {
    /// With no leader, an agent stops a sandbox at its deadline, and the log hears later.
    pub(super) fn of(sandbox: &SandboxRecord, until: Timestamp) -> Option<Self> {
        let BoundSandbox { binding, lease, .. } = sandbox.as_bound()?;
        Some(Self {
            until: until.min(lease.deadline).max(binding.bound_at),
            ..Self::empty(sandbox, binding.bound_at)
        })
    }

    pub(super) fn empty(sandbox: &SandboxRecord, at: Timestamp) -> Self {
        Self {
            tenant: sandbox.key.tenant.clone(),
            from: at,
            until: at,
            cpu_millis: sandbox.spec.cpu_millis,
            memory_mib: sandbox.spec.memory_mib,
            frozen: Vec::new(),
            is_first: true,
            is_last: true,
        }
    }

    pub(super) fn cut_at(mut self, time: Timestamp) -> Option<Self> {
        self.until = self.until.min(time);
        (self.from < self.until).then_some(self)
    }

    /// The hours of the span's part within `period`.
    pub(super) fn sum_in(&self, period: &Range<Timestamp>) -> Sum {
        let (from, until) = (self.from.max(period.start), self.until.min(period.end));
        let frozen = self.frozen.iter().map(|frozen| frozen.end.min(until).since(frozen.start.max(from)));
        let hours = frozen.fold(until.since(from), Duration::saturating_sub).as_secs_f64() / 3600.0;
        Sum {
            sandboxes: self.is_first.into(),
            sandbox_hours: hours,
            cpu_hours: hours * f64::from(self.cpu_millis) / 1000.0,
            memory_gib_hours: hours * f64::from(self.memory_mib) / 1024.0,
        }
    }
}
