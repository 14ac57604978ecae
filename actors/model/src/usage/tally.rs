//! The sums for one question.

use std::collections::BTreeMap;
use std::ops::Range;

use sandfleet_events::{Fields, TenantId, Timestamp, UsageGap, UsageGroup, UsageRow, UsageSummary};
use serde::{Deserialize, Serialize};

use super::breakdown::take_lesser_half;
use super::segment::{Amounts, Segment};

/// Past this the lesser half of the rows are given up. It holds 100,000 whose keys are UUIDs.
const MAX_BYTES: usize = 16 << 20;
/// About what a row takes beside its key.
const ROW_BYTES: usize = 128;

/// A time of which not every sandbox is known.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    /// None stands for all that came before `to`.
    pub from: Option<Timestamp>,
    pub to: Timestamp,
}

#[derive(Clone, Default)]
pub struct UsageScope {
    /// With none, every tenant.
    pub tenant: Option<TenantId>,
    pub by: UsageGroup,
    /// Leaves out the accounts of earlier tenants of the name. The period must then begin after their deletion.
    pub hides_deleted: bool,
}

impl UsageScope {
    pub(crate) fn covers(&self, tenant: &TenantId) -> bool {
        self.tenant.as_ref().is_none_or(|own| own == tenant)
    }
}

#[derive(Clone, Default)]
pub struct Tally {
    /// Also of what has no row.
    pub(super) total: Amounts,
    rows: BTreeMap<Box<str>, Amounts>,
    bytes: usize,
    pub(super) is_abridged: bool,
    pub(crate) gaps: Vec<Gap>,
}

impl Tally {
    pub(super) fn add_segment(
        &mut self,
        segment: &Segment<'_>,
        scope: &UsageScope,
        period: &Range<Timestamp>,
    ) {
        if !scope.covers(segment.tenant) {
            return;
        }
        let key = match &scope.by {
            UsageGroup::Label(key) => segment.spec.and_then(|spec| spec.labels.get(key)),
            UsageGroup::Template => segment.template(),
            _ => Some(segment.tenant.as_str()),
        };
        let amounts = segment.amounts_in(period);
        self.total += amounts;
        if let Some(key) = key {
            self.add_row(key, amounts);
        }
    }

    pub(super) fn add_row(&mut self, key: &str, amounts: Amounts) {
        if let Some(row) = self.rows.get_mut(key) {
            *row += amounts;
        } else if amounts != Amounts::default() {
            self.rows.insert(key.into(), amounts);
            self.bytes += ROW_BYTES + key.len();
        }
        if self.bytes > MAX_BYTES {
            take_lesser_half(&mut self.rows, Amounts::lifetime);
            self.bytes = self.rows.keys().map(|key| ROW_BYTES + key.len()).sum();
            self.is_abridged = true;
        }
    }

    /// For the tally of another part of the same period.
    pub fn absorb(&mut self, part: &Self) {
        self.total += part.total;
        part.rows.iter().for_each(|(key, &amounts)| self.add_row(key, amounts));
        self.is_abridged |= part.is_abridged;
    }

    pub fn show(self) -> UsageSummary {
        let mut rest = self.total;
        self.rows.values().for_each(|&amounts| rest -= amounts);
        let rows = self.rows.into_iter().map(|(key, amounts)| (Some(key.into_string()), amounts));
        let rows = rows.chain((rest != Amounts::default()).then_some((None, rest)));
        Fields::<UsageSummary> {
            items: rows
                .map(|(key, amounts)| Fields::<UsageRow> { key, used: amounts.show() }.into())
                .collect(),
            gaps: self
                .gaps
                .into_iter()
                .map(|Gap { from, to }| Fields::<UsageGap> { from, to }.into())
                .collect(),
            is_abridged: self.is_abridged,
        }
        .into()
    }
}

/// Why a period that begins or ends within `stretch` is refused. `bounds` names its two ends.
pub fn only_total_is_known(Range { start, end }: &Range<Timestamp>, bounds: &str) -> String {
    format!(
        "from {start} to {end} only the total is known, since the log has been trimmed or restored: \
         keep {bounds} outside that, as on a whole hour or day"
    )
}
