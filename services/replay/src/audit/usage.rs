//! What was used within a period: the room that each tenant's sandboxes held, paused or not, and the figures of
//! `/v1/usage`.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::anyhow;
use sandfleet_events::frame::Frame;
use sandfleet_events::{TenantId, Timestamp, UsageFigures, UsageGap, UsageSummary};
use sandfleet_model::{Snapshot, Sum, UsageScope, View, only_total_is_known};
use serde::Serialize;

use super::Reader;

#[derive(Serialize)]
pub struct TenantUsage {
    pub tenant: TenantId,
    #[serde(flatten)]
    pub sum: Sum,
    #[serde(flatten)]
    pub used: UsageFigures,
}

#[derive(Serialize)]
pub struct Usage {
    pub tenants: Vec<TenantUsage>,
    /// The times within the period of which not every sandbox is known.
    pub gaps: Vec<UsageGap>,
}

/// The log gives its part to the millisecond, and the ledger of a snapshot or a backup what came before.
pub struct UsageMeter {
    period: Range<Timestamp>,
    scope: UsageScope,
    view: View,
}

fn refusal(stretch: Range<Timestamp>) -> anyhow::Error {
    anyhow!("{}, or use an earlier export", only_total_is_known(&stretch, "--from and --to"))
}

impl UsageMeter {
    pub fn new(period: Range<Timestamp>, scope: UsageScope) -> Self {
        let view = View::default();
        view.meter_usage_by(period.clone(), scope.clone());
        Self { period, scope, view }
    }

    fn until(&self, now: Option<Timestamp>) -> Timestamp {
        self.view.position().head.at.max(now.unwrap_or_default())
    }

    /// A live sandbox counts up to `now`, or with none to the log's last frame.
    pub fn summary(&self, now: Option<Timestamp>) -> anyhow::Result<UsageSummary> {
        Ok(self.view.metered_tally(self.until(now)).map_err(refusal)?.show())
    }

    /// As [`Self::summary`], for a scope that goes by tenant.
    pub fn by_tenant(&self, now: Option<Timestamp>) -> anyhow::Result<Usage> {
        let held = self.view.metered_usage(self.scope.tenant.as_ref(), self.until(now)).map_err(refusal)?;
        let UsageSummary { items, gaps, .. } = self.summary(now)?;
        let used: BTreeMap<_, _> = items.into_iter().filter_map(|row| Some((row.key?, row.used))).collect();
        let row = |(tenant, sum): (TenantId, Sum)| TenantUsage {
            used: used.get(tenant.as_str()).copied().unwrap_or_default(),
            tenant,
            sum,
        };
        Ok(Usage { tenants: held.tenants.into_iter().map(row).collect(), gaps })
    }
}

impl Reader for UsageMeter {
    fn begin(&mut self, base: Snapshot) -> anyhow::Result<()> {
        self.view.load(base);
        self.view.meter_usage_by(self.period.clone(), self.scope.clone());
        Ok(())
    }

    fn take(&mut self, frame: Frame, _: &[u8]) -> anyhow::Result<()> {
        self.view.apply(0, frame)?;
        self.view.forget_ended();
        self.view.forget_backlogs();
        Ok(())
    }
}
