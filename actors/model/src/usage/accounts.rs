//! What each tenant has used: in all, by template and by label. Each has a bound of its own, so a tenant whose labels
//! have values without end costs no other a figure.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use sandfleet_events::{TenantId, Timestamp, UsageGroup};
use serde::{Deserialize, Serialize};

use super::breakdown::{Breakdown, Dropped, take_lesser_half};
use super::buckets::share_of_buckets;
use super::segment::Segment;
use super::series::Series;
use super::tally::{Tally, UsageScope};

/// The accounts' breakdowns share these, each within the next two. Changing any changes what a log replays to.
const MAX_BYTES: usize = 256 << 20;
const FEWEST_BYTES_EACH: usize = 16 << 10;
const MOST_BYTES_EACH: usize = 16 << 20;
/// Twice as many as one sandbox can have.
const MAX_LABEL_KEYS: usize = 128;

#[derive(Clone, Copy)]
struct Bounds {
    /// For each series.
    buckets: usize,
    bytes: usize,
}

/// Its parts are shared with snapshots and questions one by one, so that the fold copies only what those hold.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Account {
    total: Arc<Series>,
    templates: Arc<Breakdown>,
    labels: BTreeMap<Box<str>, Arc<Breakdown>>,
    /// Of whole keys.
    dropped_labels: Dropped,
}

impl Account {
    fn add(&mut self, segment: &Segment<'_>, bounds: Bounds) {
        Arc::make_mut(&mut self.total).add_segment(segment, bounds.buckets);
        if let Some(template) = segment.template() {
            Arc::make_mut(&mut self.templates).add(template, segment, bounds.buckets);
        }
        for (key, value) in segment.spec.into_iter().flat_map(|spec| spec.labels.iter()) {
            self.label(key).add(value, segment, bounds.buckets);
        }
        self.keep_within(bounds);
    }

    /// A key that is new here may be one that was dropped.
    fn label(&mut self, key: &str) -> &mut Breakdown {
        if !self.labels.contains_key(key) {
            let new = Breakdown { dropped: self.dropped_labels.clone(), ..Breakdown::default() };
            self.labels.insert(key.into(), Arc::new(new));
        }
        Arc::make_mut(self.labels.get_mut(key).expect("it has just been put there"))
    }

    fn absorb(&mut self, other: &Self) {
        Arc::make_mut(&mut self.total).absorb(&other.total);
        Arc::make_mut(&mut self.templates).absorb(&other.templates);
        for (_, own) in self.labels.iter_mut().filter(|(key, _)| !other.labels.contains_key(*key)) {
            Arc::make_mut(own).dropped.extend(other.dropped_labels.0.clone());
        }
        other.labels.iter().for_each(|(key, breakdown)| self.label(key).absorb(breakdown));
        self.dropped_labels.extend(other.dropped_labels.0.clone());
    }

    fn bytes(&self) -> usize {
        self.labels.values().fold(self.templates.bytes, |sum, label| sum.saturating_add(label.bytes))
    }

    /// The largest breakdown gives way, so a label with few values loses nothing to one with many.
    fn keep_within(&mut self, bounds: Bounds) {
        Arc::make_mut(&mut self.total).keep_within(bounds.buckets);
        if self.labels.len() > MAX_LABEL_KEYS {
            for label in take_lesser_half(&mut self.labels, |label| label.lifetime()) {
                self.dropped_labels.extend(label.stretches().chain(label.dropped.0.clone()));
            }
        }
        while self.bytes() > bounds.bytes {
            let all = self.labels.values_mut().chain([&mut self.templates]);
            Arc::make_mut(all.max_by_key(|breakdown| breakdown.bytes).expect("there are the templates"))
                .shrink();
        }
    }

    /// None for usage by tenant, and for a label that it does not have. Also what was given up of it.
    fn breakdown(&self, by: &UsageGroup) -> (Option<&Breakdown>, Option<&Dropped>) {
        if let UsageGroup::Label(key) = by {
            let label = self.labels.get(key.as_str()).map(|label| &**label);
            return (label, Some(label.map_or(&self.dropped_labels, |label| &label.dropped)));
        }
        (*by == UsageGroup::Template).then_some((&*self.templates, &self.templates.dropped)).unzip()
    }

    /// With no other breakdown than that one.
    fn narrowed_to(&self, by: &UsageGroup) -> Self {
        let is_asked = |key: &str| matches!(by, UsageGroup::Label(asked) if asked == key);
        let labels = self.labels.iter().filter(|(key, _)| is_asked(key));
        Self {
            total: Arc::clone(&self.total),
            templates: if *by == UsageGroup::Template { Arc::clone(&self.templates) } else { Arc::default() },
            labels: labels.map(|(key, label)| (key.clone(), Arc::clone(label))).collect(),
            dropped_labels: self.dropped_labels.clone(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredAccount {
    tenant: TenantId,
    is_closed: bool,
    account: Arc<Account>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Accounts {
    open: BTreeMap<TenantId, Arc<Account>>,
    /// Of all the deleted tenants that have had a name.
    closed: BTreeMap<TenantId, Arc<Account>>,
}

impl Accounts {
    fn len(&self) -> usize {
        self.open.len() + self.closed.len()
    }

    fn bounds(&self) -> Bounds {
        let shares = self.len().next_power_of_two();
        let bytes = (MAX_BYTES / shares).clamp(FEWEST_BYTES_EACH, MOST_BYTES_EACH);
        Bounds { buckets: share_of_buckets(shares), bytes }
    }

    /// Also those that are idle, or together they would pass the bound.
    fn keep_all_within_bounds(&mut self) {
        let bounds = self.bounds();
        let is_over = |account: &&mut Arc<Account>| {
            account.bytes() > bounds.bytes || account.total.0.len() > bounds.buckets
        };
        let all = self.open.values_mut().chain(self.closed.values_mut());
        all.filter(is_over).for_each(|account| Arc::make_mut(account).keep_within(bounds));
    }

    pub fn add(&mut self, segment: &Segment<'_>) {
        let bounds = self.bounds();
        if let Some(account) = self.open.get_mut(segment.tenant) {
            return Arc::make_mut(account).add(segment, bounds);
        }
        let halves_the_shares = self.len().is_power_of_two();
        Arc::make_mut(self.open.entry(segment.tenant.clone()).or_default()).add(segment, bounds);
        if halves_the_shares {
            self.keep_all_within_bounds();
        }
    }

    pub fn close(&mut self, tenant: &TenantId) {
        let bounds = self.bounds();
        if let Some(account) = self.open.remove(tenant) {
            let closed = Arc::make_mut(self.closed.entry(tenant.clone()).or_default());
            closed.absorb(&account);
            closed.keep_within(bounds);
        }
    }

    pub fn absorb(&mut self, other: Self) {
        for (own, others) in [(&mut self.open, other.open), (&mut self.closed, other.closed)] {
            for (tenant, account) in others {
                Arc::make_mut(own.entry(tenant).or_default()).absorb(&account);
            }
        }
        self.keep_all_within_bounds();
    }

    pub fn into_stored(self) -> Vec<StoredAccount> {
        let stored = |is_closed| move |(tenant, account)| StoredAccount { tenant, is_closed, account };
        self.open.into_iter().map(stored(false)).chain(self.closed.into_iter().map(stored(true))).collect()
    }

    pub fn put(&mut self, StoredAccount { tenant, is_closed, account }: StoredAccount) {
        let accounts = if is_closed { &mut self.closed } else { &mut self.open };
        accounts.insert(tenant, account);
    }

    /// Only what a question of this scope reads.
    pub fn narrowed_to(&self, scope: &UsageScope) -> Self {
        let narrowed = |accounts: &BTreeMap<TenantId, Arc<Account>>| {
            let covered = accounts.iter().filter(|(tenant, _)| scope.covers(tenant));
            covered
                .map(|(tenant, account)| (tenant.clone(), Arc::new(account.narrowed_to(&scope.by))))
                .collect()
        };
        Self { open: narrowed(&self.open), closed: narrowed(&self.closed) }
    }

    fn within<'a>(&'a self, scope: &'a UsageScope) -> impl Iterator<Item = (&'a TenantId, &'a Arc<Account>)> {
        let closed = self.closed.iter().filter(|_| !scope.hides_deleted);
        self.open.iter().chain(closed).filter(|(tenant, _)| scope.covers(tenant))
    }

    /// The error is a stretch that `period` begins or ends within.
    pub fn add_to(
        &self,
        tally: &mut Tally,
        scope: &UsageScope,
        period: &Range<Timestamp>,
    ) -> Result<(), Range<Timestamp>> {
        for (tenant, account) in self.within(scope) {
            let total = account.total.amounts_in(period)?;
            tally.total += total;
            if scope.by == UsageGroup::Tenant {
                tally.add_row(tenant.as_str(), total);
            }
            let (breakdown, dropped) = account.breakdown(&scope.by);
            tally.is_abridged |= dropped.is_some_and(|dropped| dropped.end_if_within(period).is_some());
            for (value, series) in breakdown.into_iter().flat_map(|breakdown| &breakdown.values) {
                tally.add_row(value, series.amounts_in(period)?);
            }
        }
        Ok(())
    }

    /// The most of `period` that neither begins nor ends within a bucket, and in which no value was given up.
    pub fn exact_part(&self, scope: &UsageScope, period: &Range<Timestamp>) -> Range<Timestamp> {
        let (Range { mut start, mut end }, mut stretches) = (period.clone(), Vec::new());
        for (_, account) in self.within(scope) {
            let (breakdown, dropped) = account.breakdown(&scope.by);
            start = start.max(dropped.and_then(|dropped| dropped.end_if_within(period)).unwrap_or_default());
            let all = account.total.stretches().chain(breakdown.into_iter().flat_map(Breakdown::stretches));
            stretches.extend(all.filter(|stretch| !stretch.is_empty()));
        }
        let is_within =
            |time: Timestamp, stretch: &Range<Timestamp>| stretch.start < time && time < stretch.end;
        stretches.sort_unstable_by_key(|stretch| stretch.start);
        for stretch in &stretches {
            if is_within(start, stretch) {
                start = stretch.end;
            }
        }
        stretches.sort_unstable_by_key(|stretch| stretch.end);
        for stretch in stretches.iter().rev() {
            if is_within(end, stretch) {
                end = stretch.start;
            }
        }
        start..end
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::UsageSummary;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{at, bound};

    const ALWAYS: Range<Timestamp> = Timestamp::MIN..Timestamp::MAX;

    fn run(accounts: &mut Accounts, tenant: &str, labels: Value, seconds: Range<u64>) {
        let (sandbox, tenant) = (bound(json!({"labels": labels})), tenant.parse().unwrap());
        let time = at(seconds.start)..at(seconds.end);
        accounts.add(&Segment { tenant: &tenant, time, ..Segment::of(&sandbox, at(1)) });
    }

    fn scope(tenant: &str, by: &str) -> UsageScope {
        UsageScope { tenant: tenant.parse().ok(), by: by.parse().unwrap(), hides_deleted: false }
    }

    fn summary(accounts: &Accounts, scope: &UsageScope) -> UsageSummary {
        let mut tally = Tally::default();
        accounts.narrowed_to(scope).add_to(&mut tally, scope, &ALWAYS).unwrap();
        tally.show()
    }

    fn seconds(summary: &UsageSummary) -> Vec<(Option<&str>, f64)> {
        summary.items.iter().map(|row| (row.key.as_deref(), row.used.running_seconds)).collect()
    }

    #[test]
    fn endless_values_and_keys_are_bounded_and_cost_no_other_label_or_tenant_a_figure() {
        let mut accounts = Accounts::default();
        run(&mut accounts, "quiet", json!({"session": "only"}), 0..7);
        run(&mut accounts, "noisy", json!({"session": "long"}), 0..50_000);
        for number in 0..4000 {
            let labels =
                json!({"session": format!("{number:07000}"), "team": "web", format!("key-{number}"): ""});
            run(&mut accounts, "noisy", labels, number..number + 1);
            let account = &accounts.open[&"noisy".parse::<TenantId>().unwrap()];
            assert!(account.bytes() <= MOST_BYTES_EACH && account.labels.len() <= MAX_LABEL_KEYS);
        }
        let sessions = summary(&accounts, &scope("noisy", "label.session"));
        assert!(sessions.is_abridged && seconds(&sessions).contains(&(Some("long"), 50_000.0)));
        assert_eq!(seconds(&sessions).iter().map(|row| row.1).sum::<f64>(), 54_000.0);
        assert!(accounts.exact_part(&scope("noisy", "label.session"), &ALWAYS).start > at(0));
        assert!(summary(&accounts, &scope("noisy", "label.key-9")).is_abridged);
        for (scope, expected) in [
            (scope("noisy", "label.team"), vec![(Some("web"), 4000.0), (None, 50_000.0)]),
            (scope("quiet", "label.session"), vec![(Some("only"), 7.0)]),
            (scope("", "tenant"), vec![(Some("noisy"), 54_000.0), (Some("quiet"), 7.0)]),
        ] {
            let summary = summary(&accounts, &scope);
            assert_eq!((seconds(&summary), summary.is_abridged), (expected, false));
            assert_eq!(accounts.exact_part(&scope, &ALWAYS), ALWAYS);
        }
    }

    #[test]
    fn the_exact_part_of_a_period_can_be_summed_and_lacks_only_its_first_and_last_hour() {
        let (mut accounts, scope) = (Accounts::default(), scope("", "label.team"));
        for number in 0..4000 {
            run(&mut accounts, "a", json!({"team": (number % 2).to_string()}), 10 * number..10 * number + 25);
        }
        let exact = accounts.exact_part(&scope, &(at(1234)..at(12_345)));
        assert!((at(1235)..at(3600)).contains(&exact.start) && exact.end == at(10_800), "{exact:?}");
        assert!(accounts.add_to(&mut Tally::default(), &scope, &exact).is_ok());
    }

    #[test]
    fn a_later_tenant_of_a_name_sees_nothing_of_the_earlier_ones_usage() {
        let mut accounts = Accounts::default();
        run(&mut accounts, "a", json!({"team": "old"}), 0..5);
        accounts.close(&"a".parse().unwrap());
        run(&mut accounts, "a", json!({"team": "new"}), 9..10);
        let all = scope("a", "label.team");
        assert_eq!(seconds(&summary(&accounts, &all)), [(Some("new"), 1.0), (Some("old"), 5.0)]);
        let own = UsageScope { hides_deleted: true, ..all };
        assert_eq!(seconds(&summary(&accounts, &own)), [(Some("new"), 1.0)]);
    }
}
