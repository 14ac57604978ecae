//! The sums of all tenants. A sandbox is added when it ends, and whoever asks adds the live ones.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{LogId, SandboxUid, TenantId, Timestamp};
use serde::{Deserialize, Serialize};

use super::buckets::Buckets;
use super::span::{Span, Sum};
use crate::records::sandbox::SandboxRecord;

/// The tenants share these, each within the next two. Changing any changes what a log replays to.
const MAX_BUCKETS: usize = 300_000;
const FEWEST_BUCKETS_EACH: usize = 256;
const MOST_BUCKETS_EACH: usize = 3000;
/// A pause at the deadline is logged just after it. A lease that is replaced later than this had run out.
const LATE: Duration = Duration::from_secs(2);

/// A time of which not every sandbox is known.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    /// None stands for all that came before `to`.
    pub from: Option<Timestamp>,
    pub to: Timestamp,
}

pub struct UsageReport {
    pub tenants: BTreeMap<TenantId, Sum>,
    /// The gaps that the period touches.
    pub gaps: Vec<Gap>,
}

/// Sums one period to the millisecond, in place of the buckets.
#[derive(Clone)]
struct Meter {
    period: Range<Timestamp>,
    sums: BTreeMap<TenantId, Sum>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Ledger {
    tenants: BTreeMap<TenantId, Arc<Buckets>>,
    gaps: Vec<Gap>,
    /// The logs whose usage a restore has brought in, or has found here.
    lineages: BTreeSet<LogId>,
    /// Sandboxes that a restore has dropped. Each is taken to finish its lease, unless it is listed again.
    unlisted: BTreeMap<SandboxUid, Span>,
    unlisted_until: Timestamp,
    /// Sandboxes that had ended before a restore brought them back, by when they were bound.
    counted: BTreeMap<SandboxUid, Timestamp>,
    /// When live sandboxes stood frozen past their deadlines, in an outage.
    frozen: BTreeMap<SandboxUid, Vec<Range<Timestamp>>>,
    /// Set within a restore, if a witness has vouched that the backup's log ended with it.
    pub is_final: bool,
    /// Set within a restore, if the backup has frames that its own log has lost: when the two may begin to differ.
    lost_since: Option<Timestamp>,
    #[serde(skip)]
    meter: Option<Meter>,
}

/// A restore, as usage sees it.
pub(crate) struct Restoration<'a> {
    pub present: &'a [Arc<SandboxRecord>],
    pub present_lineage: Option<LogId>,
    pub restored: &'a [Arc<SandboxRecord>],
    pub restored_lineage: Option<LogId>,
    pub backup_at: Timestamp,
    pub now: Timestamp,
}

impl Ledger {
    /// For a snapshot from a release of revision 1, which carries no usage.
    pub fn unknown_before(time: Timestamp) -> Self {
        Self { gaps: vec![Gap { from: None, to: time }], ..Self::default() }
    }

    pub fn start_meter(&mut self, period: Range<Timestamp>) {
        self.meter = Some(Meter { period, sums: BTreeMap::new() });
    }

    /// `sandbox` is as it was just before it got `deadline`. A frame that is later than the new deadline too has
    /// the date of a wrong clock, and tells of no outage.
    pub fn note_new_lease(&mut self, sandbox: &SandboxRecord, deadline: Timestamp, now: Timestamp) {
        if let Some(lease) = sandbox.lease().filter(|lease| lease.deadline + LATE < now && now < deadline) {
            let frozen = self.frozen.entry(sandbox.uid).or_default();
            let start = frozen.last().map_or(lease.deadline, |last| last.end.max(lease.deadline));
            frozen.extend((start < now).then_some(start..now));
        }
    }

    /// `sandbox` is as it was just before its end.
    pub fn note_end(&mut self, sandbox: &SandboxRecord, ended_at: Timestamp) {
        self.add_sandbox(sandbox, ended_at);
        if !self.unlisted.is_empty() && self.unlisted_until <= ended_at {
            self.add_unlisted(ended_at);
        }
    }

    fn add_sandbox(&mut self, sandbox: &SandboxRecord, until: Timestamp) {
        let frozen = self.frozen.remove(&sandbox.uid).unwrap_or_default();
        let Some(span) = Span::of(sandbox, until).map(|span| Span { frozen, ..span }) else { return };
        if let Some(earlier) =
            self.unlisted.remove(&sandbox.uid).and_then(|unlisted| unlisted.cut_at(span.from))
        {
            self.add(&earlier);
        }
        if self.counted.remove(&sandbox.uid) != Some(span.from) {
            self.add(&span);
        }
    }

    fn add_unlisted(&mut self, now: Timestamp) {
        for span in std::mem::take(&mut self.unlisted).into_values().filter_map(|span| span.cut_at(now)) {
            self.add(&span);
        }
    }

    fn add(&mut self, span: &Span) {
        if let Some(Meter { period, sums }) = &mut self.meter {
            if span.from < period.end && span.until >= period.start {
                sums.entry(span.tenant.clone()).or_default().add(span.sum_in(period));
            }
            return;
        }
        let most = (MAX_BUCKETS / self.tenants.len().max(1)).clamp(FEWEST_BUCKETS_EACH, MOST_BUCKETS_EACH);
        let buckets = Arc::make_mut(self.tenants.entry(span.tenant.clone()).or_default());
        buckets.add(span);
        buckets.coarsen(most);
    }

    /// For the usage in a backup, taken at `taken_at`, of frames that its log has lost since. `present` is that log's.
    pub fn note_lost_frames(backup: &mut Option<Self>, present: Option<&Self>, taken_at: Timestamp) {
        let since = backup.as_ref().zip(present).map_or(Timestamp::MIN, |(backup, present)| {
            let none = Buckets::default();
            let differences = backup.tenants.iter().filter_map(|(tenant, buckets)| {
                buckets.first_difference(present.tenants.get(tenant).map_or(&none, |own| &**own))
            });
            differences.fold(taken_at, Timestamp::min)
        });
        backup.get_or_insert_default().lost_since = Some(since);
    }

    /// A log knows more of its own past than its backup does. Of another log it knows only what the backup has.
    pub fn restore(&mut self, backup: Self, restoration: &Restoration<'_>) {
        let Restoration { present, present_lineage, restored, restored_lineage, backup_at, now } =
            *restoration;
        let spans = |sandboxes: &[Arc<SandboxRecord>]| -> BTreeMap<SandboxUid, Span> {
            sandboxes
                .iter()
                .filter_map(|sandbox| Some((sandbox.uid, Span::of(sandbox, Timestamp::MAX)?)))
                .collect()
        };
        let listed: BTreeSet<_> = present.iter().map(|sandbox| sandbox.uid).collect();
        let (present, restored) = (spans(present), spans(restored));
        self.lineages.extend(present_lineage);
        if restored_lineage.is_some_and(|lineage| self.lineages.insert(lineage)) {
            for (tenant, buckets) in &backup.tenants {
                Arc::make_mut(self.tenants.entry(tenant.clone()).or_default()).absorb(buckets);
            }
            self.gaps.extend(backup.gaps);
            self.gaps.extend((!backup.is_final).then_some(Gap { from: Some(backup_at), to: now }));
            self.lineages.extend(backup.lineages);
            self.unlisted.extend(backup.unlisted);
            self.counted.extend(backup.counted);
            self.frozen.extend(backup.frozen);
        } else {
            let has_ended = |uid: &SandboxUid| !present.contains_key(uid) && !self.unlisted.contains_key(uid);
            // What the log has lost, it has never counted.
            let is_lost = |uid: &SandboxUid| backup.lost_since.is_some() && !listed.contains(uid);
            let revived = restored.iter().filter(|(uid, _)| has_ended(uid) && !is_lost(uid));
            self.counted.extend(revived.map(|(&uid, span)| (uid, span.from)));
            if let Some(since) = backup.lost_since {
                let unknown = restored.iter().filter(|(uid, _)| is_lost(uid)).map(|(_, span)| span.from);
                let from = unknown.fold(since, Timestamp::min);
                self.gaps.push(Gap { from: (from > Timestamp::MIN).then_some(from), to: now });
            }
        }
        for (uid, span) in present.into_iter().filter(|(uid, _)| !restored.contains_key(uid)) {
            if self.counted.remove(&uid).is_none() {
                let frozen = self.frozen.get(&uid).cloned().unwrap_or_default();
                self.unlisted.insert(uid, Span { frozen, ..span });
            }
        }
        self.unlisted_until = self.unlisted.values().map(|span| span.until).max().unwrap_or_default();
    }

    /// Of the meter's period, with the live sandboxes up to `now`. The error is a stretch of which only the total is
    /// known, and that the period begins or ends within.
    pub fn report(
        mut self,
        live: impl Iterator<Item = Arc<SandboxRecord>>,
        only: Option<&TenantId>,
        now: Timestamp,
    ) -> Result<UsageReport, Range<Timestamp>> {
        live.for_each(|sandbox| self.add_sandbox(&sandbox, now));
        self.add_unlisted(now);
        let Meter { period, mut sums } = self.meter.expect("a meter has been started");
        let is_wanted = |tenant: &TenantId| only.is_none_or(|only| only == tenant);
        for (tenant, buckets) in self.tenants.iter().filter(|(tenant, _)| is_wanted(tenant)) {
            sums.entry(tenant.clone()).or_default().add(buckets.sum(&period)?);
        }
        sums.retain(|tenant, sum| is_wanted(tenant) && *sum != Sum::default());
        self.gaps.retain(|gap| gap.from.unwrap_or_default() < period.end && period.start < gap.to);
        Ok(UsageReport { tenants: sums, gaps: self.gaps })
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::SandboxChange;
    use serde_json::json;

    use super::*;
    use crate::testing::{at, bound};

    #[test]
    fn frames_that_are_ahead_of_the_leases_make_no_time_count_as_frozen() {
        let (mut ledger, mut sandbox) = (Ledger::default(), bound(json!({"ttl_seconds": 100})));
        ledger.start_meter(Timestamp::MIN..Timestamp::MAX);
        for deadline in [at(200), at(300)] {
            ledger.note_new_lease(&sandbox, deadline, at(3600));
            sandbox.record(SandboxChange::Renewed { deadline });
        }
        ledger.note_end(&sandbox, at(300));
        let report = ledger.report(std::iter::empty(), None, at(3600)).unwrap();
        assert_eq!(report.tenants[&TenantId::default()].sandbox_hours, 300.0 / 3600.0);
    }
}
