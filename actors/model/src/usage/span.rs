//! What one sandbox has used.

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

/// The room that one sandbox held, from its binding on.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Span {
    pub tenant: TenantId,
    pub from: Timestamp,
    pub until: Timestamp,
    pub cpu_millis: u32,
    pub memory_mib: u32,
    /// The times within it that do not count.
    pub frozen: Vec<Range<Timestamp>>,
}

impl Span {
    /// With no leader, an agent stops a sandbox at its deadline, and the log hears later.
    pub(super) fn of(sandbox: &SandboxRecord, until: Timestamp) -> Option<Self> {
        let BoundSandbox { binding, lease, .. } = sandbox.as_bound()?;
        Some(Self {
            tenant: sandbox.key.tenant.clone(),
            from: binding.bound_at,
            until: until.min(lease.deadline).max(binding.bound_at),
            cpu_millis: sandbox.spec.cpu_millis,
            memory_mib: sandbox.spec.memory_mib,
            frozen: Vec::new(),
        })
    }

    pub(super) fn cut_at(mut self, time: Timestamp) -> Option<Self> {
        self.until = self.until.min(time);
        (self.from < self.until).then_some(self)
    }

    /// The sum of the span's part within `period`.
    pub(super) fn sum_in(&self, period: &Range<Timestamp>) -> Sum {
        let (from, until) = (self.from.max(period.start), self.until.min(period.end));
        let frozen = self.frozen.iter().map(|frozen| frozen.end.min(until).since(frozen.start.max(from)));
        let hours = frozen.fold(until.since(from), Duration::saturating_sub).as_secs_f64() / 3600.0;
        Sum {
            sandboxes: 1,
            sandbox_hours: hours,
            cpu_hours: hours * f64::from(self.cpu_millis) / 1000.0,
            memory_gib_hours: hours * f64::from(self.memory_mib) / 1024.0,
        }
    }
}
