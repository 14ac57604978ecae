//! The room that each tenant's sandboxes held within a period, paused or not. A hibernated one holds none.

use std::ops::Range;

use anyhow::anyhow;
use sandfleet_events::frame::Frame;
use sandfleet_events::{TenantId, Timestamp};
use sandfleet_model::{Gap, Snapshot, Sum, View};
use serde::Serialize;

use super::Reader;

#[derive(Serialize)]
pub struct TenantUsage {
    pub tenant: TenantId,
    #[serde(flatten)]
    pub sum: Sum,
}

#[derive(Serialize)]
pub struct Usage {
    pub tenants: Vec<TenantUsage>,
    /// The times within the period of which not every sandbox is known.
    pub gaps: Vec<Gap>,
}

/// The log gives its part to the millisecond, and a snapshot or a backup what came before, by the hour.
pub struct UsageMeter {
    period: Range<Timestamp>,
    view: View,
}

impl UsageMeter {
    pub fn new(period: Range<Timestamp>) -> Self {
        let view = View::default();
        view.meter_usage(period.clone());
        Self { period, view }
    }

    /// A live sandbox counts up to `now`, or with none to the log's last frame.
    pub fn finish(self, only: Option<&TenantId>, now: Option<Timestamp>) -> anyhow::Result<Usage> {
        let last = self.view.position().head.at;
        let report = self.view.metered_usage(only, now.unwrap_or(last).max(last)).map_err(|Range { start, end }| {
            anyhow!(
                "from {start} to {end} only the total is known, since the log has been trimmed or restored: \
                 keep --from and --to outside that, as on a whole hour or day, or use an earlier export"
            )
        })?;
        let tenants = report.tenants.into_iter().map(|(tenant, sum)| TenantUsage { tenant, sum }).collect();
        Ok(Usage { tenants, gaps: report.gaps })
    }
}

impl Reader for UsageMeter {
    fn begin(&mut self, base: Snapshot) -> anyhow::Result<()> {
        self.view.load(base);
        self.view.meter_usage(self.period.clone());
        Ok(())
    }

    fn take(&mut self, frame: Frame, _: &[u8]) -> anyhow::Result<()> {
        self.view.apply(0, frame)?;
        self.view.forget_ended();
        Ok(())
    }
}
