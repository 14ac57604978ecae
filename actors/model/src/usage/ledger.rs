//! The sums of all tenants. A stay on a worker is added when it ends, and so is a segment, in which nothing changes
//! about what is used. Whoever asks adds those that go on.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{LogId, SandboxUid, TenantId, Timestamp};
use serde::{Deserialize, Serialize};

use super::accounts::{Accounts, StoredAccount};
use super::buckets::{Buckets, share_of_buckets};
use super::segment::Segment;
use super::span::{Span, Subtotal, Sum};
use super::tally::{Gap, Tally, UsageScope};
use crate::records::sandbox::SandboxRecord;

/// A pause at the deadline is logged just after it. A lease that is replaced later than this had run out.
const LATE: Duration = Duration::from_secs(2);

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
    scope: UsageScope,
    tally: Tally,
}

/// What a tenant stores beside its sandboxes.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Storage {
    bytes: u64,
    since: Timestamp,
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
    /// The room that stays have held.
    tenants: BTreeMap<TenantId, Arc<Buckets>>,
    /// What segments have used.
    accounts: Accounts,
    storage: BTreeMap<TenantId, Storage>,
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

    pub fn start_meter(&mut self, period: Range<Timestamp>, scope: UsageScope) {
        self.meter = Some(Meter { period, sums: BTreeMap::new(), scope, tally: Tally::default() });
    }

    /// A snapshot stores each in a part of its own, since together they may be too large for one.
    pub fn take_accounts(&mut self) -> Vec<StoredAccount> {
        std::mem::take(&mut self.accounts).into_stored()
    }

    pub fn put_account(&mut self, account: StoredAccount) {
        self.accounts.put(account);
    }

    /// Ends the sandbox's segment, and says when its next begins. `sandbox` is as it was just before the change.
    pub fn note_change(&mut self, sandbox: &SandboxRecord, now: Timestamp) -> Timestamp {
        let segment = Segment::of(sandbox, now);
        let is_counted =
            |bound_at: &Timestamp| sandbox.binding().is_some_and(|own| own.bound_at == *bound_at);
        if !self.counted.get(&sandbox.uid).is_some_and(is_counted) {
            self.add_segment(&segment);
        }
        segment.time.end.min(now)
    }

    pub fn note_storage(&mut self, tenant: &TenantId, bytes: u64, now: Timestamp) {
        if self.storage.get(tenant).map_or(0, |storage| storage.bytes) == bytes {
            return;
        }
        if let Some(Storage { bytes, since }) = self.storage.remove(tenant) {
            self.add_segment(&Segment::of_storage(tenant, bytes, since..now));
        }
        self.storage.extend((bytes > 0).then(|| (tenant.clone(), Storage { bytes, since: now })));
    }

    /// A tenant that `all` lacks stores nothing.
    pub fn note_all_storage(&mut self, mut all: BTreeMap<TenantId, u64>, now: Timestamp) {
        self.storage.keys().for_each(|tenant| _ = all.entry(tenant.clone()).or_default());
        all.iter().for_each(|(tenant, &bytes)| self.note_storage(tenant, bytes, now));
    }

    pub fn note_deletion(&mut self, tenant: &TenantId, now: Timestamp) {
        self.note_storage(tenant, 0, now);
        self.accounts.close(tenant);
    }

    fn add_storage(&mut self, all: BTreeMap<TenantId, Storage>, until: Timestamp) {
        for (tenant, Storage { bytes, since }) in all {
            self.add_segment(&Segment::of_storage(&tenant, bytes, since..until));
        }
    }

    fn add_segment(&mut self, segment: &Segment<'_>) {
        match &mut self.meter {
            _ if segment.is_empty() => {}
            Some(Meter { period, scope, tally, .. }) => tally.add_segment(segment, scope, period),
            None => self.accounts.add(segment),
        }
    }

    /// `sandbox` is as it was just before it got `deadline`. A frame that is later than the new deadline too has
    /// the date of a wrong clock, and tells of no outage. Says whether the sandbox stood frozen until now.
    pub fn note_new_lease(&mut self, sandbox: &SandboxRecord, deadline: Timestamp, now: Timestamp) -> bool {
        let Some(missed) = sandbox.deadline().filter(|&old| old + LATE < now && now < deadline) else {
            return false;
        };
        let frozen = self.frozen.entry(sandbox.uid).or_default();
        let start = frozen.last().map_or(missed, |last| last.end.max(missed));
        frozen.extend((start < now).then_some(start..now));
        true
    }

    /// `sandbox` is as it was just before it hibernated, or left its worker for another.
    pub fn note_departure(&mut self, sandbox: &SandboxRecord, now: Timestamp) {
        self.note_change(sandbox, now);
        self.add_stay(sandbox, now, false);
    }

    /// `sandbox` is as it was just before its end.
    pub fn note_end(&mut self, sandbox: &SandboxRecord, ended_at: Timestamp) {
        self.note_change(sandbox, ended_at);
        self.add_stay(sandbox, ended_at, true);
        if !self.unlisted.is_empty() && self.unlisted_until <= ended_at {
            self.add_unlisted(ended_at);
        }
    }

    /// Whether a restore has brought the sandbox back after its end.
    pub fn has_counted_end_of(&self, sandbox: &SandboxRecord) -> bool {
        self.progress_of(sandbox) == Progress::Ended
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
        if let Some(Meter { period, sums, .. }) = &mut self.meter {
            return sums.entry(span.tenant.clone()).or_default().add_span(span, period);
        }
        let most = share_of_buckets(self.tenants.len());
        let buckets = Arc::make_mut(self.tenants.entry(span.tenant.clone()).or_default());
        buckets.add(span);
        buckets.coarsen(most);
    }

    /// For the usage in a backup, taken at `taken_at`, of frames that its log has lost since. `present` is that log's.
    pub fn note_lost_frames(backup: &mut Option<Self>, present: Option<&Self>, taken_at: Timestamp) {
        let since = backup.as_ref().zip(present).map_or(Timestamp::MIN, |(backup, present)| {
            let none = <Buckets>::default();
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
            self.accounts.absorb(backup.accounts);
            self.add_storage(backup.storage, backup_at);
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
            self.note_change(sandbox, restoration.now);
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
        let Meter { period, mut sums, .. } = self.meter.take().expect("a meter has been started");
        let is_wanted = |tenant: &TenantId| only.is_none_or(|only| only == tenant);
        for (tenant, buckets) in self.tenants.iter().filter(|(tenant, _)| is_wanted(tenant)) {
            buckets.add_to(sums.entry(tenant.clone()).or_default(), &period)?;
        }
        let mut sums: BTreeMap<_, _> = sums.into_iter().map(|(tenant, sum)| (tenant, sum.total())).collect();
        sums.retain(|tenant, sum| is_wanted(tenant) && *sum != Sum::default());
        Ok(UsageReport { tenants: sums, gaps: self.gaps_in(&period) })
    }

    /// As [`Self::report`], for the meter's scope.
    pub fn tally(
        mut self,
        live: impl Iterator<Item = Arc<SandboxRecord>>,
        now: Timestamp,
    ) -> Result<Tally, Range<Timestamp>> {
        live.for_each(|sandbox| _ = self.note_change(&sandbox, now));
        let storage = std::mem::take(&mut self.storage);
        self.add_storage(storage, now);
        let Meter { period, scope, mut tally, .. } = self.meter.take().expect("a meter has been started");
        self.accounts.add_to(&mut tally, &scope, &period)?;
        tally.gaps = self.gaps_in(&period);
        Ok(tally)
    }

    /// Only what [`Self::tally`] reads for this scope. The fold must copy whatever it changes of that while it lives.
    pub fn narrowed_to(&self, scope: &UsageScope) -> Self {
        let storage = self.storage.iter().filter(|(tenant, _)| scope.covers(tenant));
        Self {
            accounts: self.accounts.narrowed_to(scope),
            storage: storage.map(|(tenant, &storage)| (tenant.clone(), storage)).collect(),
            gaps: self.gaps.clone(),
            counted: self.counted.clone(),
            ..Self::default()
        }
    }

    /// The most of `period` that [`Self::tally`] can sum exactly. It may be empty.
    pub fn exact_part(&self, scope: &UsageScope, period: &Range<Timestamp>) -> Range<Timestamp> {
        self.accounts.exact_part(scope, period)
    }

    pub fn gaps_in(&self, period: &Range<Timestamp>) -> Vec<Gap> {
        let is_touched = |gap: &&Gap| gap.from.unwrap_or_default() < period.end && period.start < gap.to;
        self.gaps.iter().filter(is_touched).copied().collect()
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
        ledger.start_meter(Timestamp::MIN..Timestamp::MAX, UsageScope::default());
        for deadline in [at(200), at(300)] {
            ledger.note_new_lease(&sandbox, deadline, at(3600));
            sandbox.record(SandboxChange::Renewed { deadline });
        }
        ledger.note_end(&sandbox, at(300));
        let report = ledger.report(std::iter::empty(), None, at(3600)).unwrap();
        assert_eq!(report.tenants[&TenantId::default()].sandbox_hours, 300.0 / 3600.0);
    }
}
