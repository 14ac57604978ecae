//! The sums of all tenants. A stay on a worker is added when it ends, and whoever asks adds those that go on.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{LogId, SandboxUid, TenantId, Timestamp};
use serde::{Deserialize, Serialize};

use super::buckets::Buckets;
use super::span::{Span, Subtotal, Sum};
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
    sums: BTreeMap<TenantId, Subtotal>,
}

/// What of one sandbox's life the sums have counted.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Progress {
    Nothing,
    Begun,
    Ended,
}

impl Progress {
    /// For a live sandbox whose whole life this ledger has followed.
    fn of(sandbox: &SandboxRecord) -> Self {
        if sandbox.has_left_a_worker() { Self::Begun } else { Self::Nothing }
    }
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
    /// Stays that had ended before a restore brought them back, by when they began.
    counted: BTreeMap<SandboxUid, Timestamp>,
    /// Only for the sandboxes whose records a restore has made say otherwise.
    progress: BTreeMap<SandboxUid, Progress>,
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
        let lease = sandbox.as_bound().map(|bound| bound.lease);
        if let Some(lease) = lease.filter(|lease| lease.deadline + LATE < now && now < deadline) {
            let frozen = self.frozen.entry(sandbox.uid).or_default();
            let start = frozen.last().map_or(lease.deadline, |last| last.end.max(lease.deadline));
            frozen.extend((start < now).then_some(start..now));
        }
    }

    /// `sandbox` is as it was just before it hibernated, or left its worker for another.
    pub fn note_departure(&mut self, sandbox: &SandboxRecord, now: Timestamp) {
        self.add_stay(sandbox, now, false);
    }

    /// `sandbox` is as it was just before its end.
    pub fn note_end(&mut self, sandbox: &SandboxRecord, ended_at: Timestamp) {
        self.add_stay(sandbox, ended_at, true);
        if !self.unlisted.is_empty() && self.unlisted_until <= ended_at {
            self.add_unlisted(ended_at);
        }
    }

    fn progress_of(&self, sandbox: &SandboxRecord) -> Progress {
        self.progress.get(&sandbox.uid).copied().unwrap_or_else(|| Progress::of(sandbox))
    }

    fn add_stay(&mut self, sandbox: &SandboxRecord, until: Timestamp, is_last: bool) {
        let (uid, mut progress) = (sandbox.uid, self.progress_of(sandbox));
        let frozen = self.frozen.remove(&uid).unwrap_or_default();
        if is_last || progress != Progress::Ended {
            self.progress.remove(&uid);
        }
        let stay = Span::of(sandbox, until);
        if stay.is_none() && !sandbox.has_left_a_worker() {
            return;
        }
        let mut stay = stay.unwrap_or_else(|| Span::empty(sandbox, until));
        if let Some(earlier) = self.unlisted.remove(&uid) {
            let has_begun = !earlier.is_first;
            let earlier = earlier.cut_at(stay.from).map(|earlier| Span { is_last: false, ..earlier });
            if progress != Progress::Ended {
                progress = if has_begun || earlier.is_some() { Progress::Begun } else { Progress::Nothing };
            }
            earlier.iter().for_each(|earlier| self.add(earlier));
        }
        if self.counted.remove(&uid) == Some(stay.from) {
            stay = Span::empty(sandbox, until);
        }
        stay.frozen = frozen;
        stay.is_first = progress == Progress::Nothing;
        stay.is_last = is_last && progress != Progress::Ended;
        if stay.is_first || stay.is_last || stay.from < stay.until {
            self.add(&stay);
        }
    }

    fn add_unlisted(&mut self, now: Timestamp) {
        for span in std::mem::take(&mut self.unlisted).into_values() {
            self.add(&Span { until: span.until.min(now).max(span.from), ..span });
        }
    }

    fn add(&mut self, span: &Span) {
        if let Some(Meter { period, sums }) = &mut self.meter {
            return sums.entry(span.tenant.clone()).or_default().add_span(span, period);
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
        let Restoration { present_lineage, restored_lineage, backup_at, now, .. } = *restoration;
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
            self.progress.extend(backup.progress);
            self.frozen.extend(backup.frozen);
        } else {
            self.note_revived(restoration, backup.lost_since);
        }
        self.note_dropped(restoration);
    }

    /// For a backup of a log whose usage is here already, so that nothing of it counts twice.
    fn note_revived(&mut self, restoration: &Restoration<'_>, lost_since: Option<Timestamp>) {
        let present: BTreeMap<_, _> =
            restoration.present.iter().map(|sandbox| (sandbox.uid, sandbox)).collect();
        let mut gap_from = lost_since;
        for sandbox in restoration.restored.iter().filter(|sandbox| has_begun(sandbox)) {
            let (uid, own) = (sandbox.uid, present.get(&sandbox.uid));
            let bound_at = sandbox.as_bound().map(|bound| bound.binding.bound_at);
            // What the log has lost, it has never counted.
            let is_lost = lost_since.is_some() && own.is_none();
            if is_lost {
                gap_from = gap_from.min(bound_at.or(gap_from));
            }
            if self.unlisted.contains_key(&uid) {
                continue;
            }
            if !is_lost && own.is_none_or(|own| own.as_bound().is_none()) {
                self.counted.extend(bound_at.map(|bound_at| (uid, bound_at)));
            }
            let progress = match own.filter(|own| own.ending().is_none()) {
                Some(own) => self.progress_of(own),
                None if is_lost => Progress::Nothing,
                None => Progress::Ended,
            };
            if progress == Progress::of(sandbox) {
                self.progress.remove(&uid);
            } else {
                self.progress.insert(uid, progress);
            }
        }
        let gap = |from| Gap { from: (from > Timestamp::MIN).then_some(from), to: restoration.now };
        self.gaps.extend(gap_from.map(gap));
    }

    fn note_dropped(&mut self, restoration: &Restoration<'_>) {
        let kept = restoration.restored.iter().filter(|sandbox| has_begun(sandbox));
        let kept: BTreeSet<_> = kept.map(|sandbox| sandbox.uid).collect();
        for sandbox in restoration.present.iter().filter(|own| has_begun(own) && !kept.contains(&own.uid)) {
            let progress = self.progress_of(sandbox);
            match Span::of(sandbox, Timestamp::MAX).filter(|_| !self.counted.contains_key(&sandbox.uid)) {
                Some(mut span) => {
                    span.frozen = self.frozen.get(&sandbox.uid).cloned().unwrap_or_default();
                    span.is_first = progress == Progress::Nothing;
                    span.is_last = progress != Progress::Ended;
                    self.unlisted.insert(sandbox.uid, span);
                }
                None => self.add_stay(sandbox, restoration.now, true),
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
        live.for_each(|sandbox| self.add_stay(&sandbox, now, true));
        self.add_unlisted(now);
        let Meter { period, mut sums } = self.meter.expect("a meter has been started");
        let is_wanted = |tenant: &TenantId| only.is_none_or(|only| only == tenant);
        for (tenant, buckets) in self.tenants.iter().filter(|(tenant, _)| is_wanted(tenant)) {
            buckets.add_to(sums.entry(tenant.clone()).or_default(), &period)?;
        }
        let mut sums: BTreeMap<_, _> = sums.into_iter().map(|(tenant, sum)| (tenant, sum.total())).collect();
        sums.retain(|tenant, sum| is_wanted(tenant) && *sum != Sum::default());
        self.gaps.retain(|gap| gap.from.unwrap_or_default() < period.end && period.start < gap.to);
        Ok(UsageReport { tenants: sums, gaps: self.gaps })
    }
}

/// Whether the sandbox lives, and has or has had a stay on a worker.
fn has_begun(sandbox: &SandboxRecord) -> bool {
    sandbox.ending().is_none() && (sandbox.as_bound().is_some() || sandbox.has_left_a_worker())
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
