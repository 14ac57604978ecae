//! A sandbox's metrics over time: from its agent, or from its checkpoint while it has no worker.

use sandfleet_events::{
    ApiError, Fields, Metrics, MetricsSample, SandboxKey, SandboxState, SandboxUsage, Timestamp,
};
use sandfleet_guest_protocol::usage_history::{Figures, WithHistory};

use crate::state::Api;

/// The limits are the present ones, since a sandbox's never change.
fn usage_with(figures: Figures, present: &SandboxUsage) -> SandboxUsage {
    let mut usage = present.clone();
    usage.cpu_millis = figures.cpu_millis.try_into().unwrap_or(u32::MAX);
    usage.memory_bytes = figures.memory_bytes;
    usage.cache_bytes = figures.cache_bytes;
    usage.disk_bytes = figures.disk_bytes;
    usage.tasks = figures.tasks.try_into().unwrap_or(u32::MAX);
    usage
}

impl Api {
    /// A paused sandbox stays paused.
    pub async fn sandbox_metrics(
        &self,
        key: &SandboxKey,
        from: Option<Timestamp>,
        to: Option<Timestamp>,
    ) -> Result<Metrics, ApiError> {
        let (from, to) = (from.unwrap_or(Timestamp::MIN), to.unwrap_or(Timestamp::MAX));
        if to < from {
            return Err(ApiError::invalid(format!(
                "the range ends at {to}, before it starts at {from}: swap them"
            )));
        }
        let now = crate::clock::now();
        let WithHistory { present, history } = self.usage_and_history(key, true).await?;
        let is_running = self.view.sandbox(key).is_ok_and(|sandbox| sandbox.state() == SandboxState::Running);
        let has_present = is_running && (from..=to).contains(&now);
        let past = history.samples(from.as_millis()..=to.as_millis());
        let past = past.map(|(at, figures)| (Timestamp::from_millis(at), usage_with(figures, &present)));
        let samples = past.filter(|&(at, _)| !has_present || at < now);
        let samples = samples.chain(has_present.then(|| (now, present.clone())));
        let items = samples.map(|(at, usage)| Fields::<MetricsSample> { at, usage }.into()).collect();
        Ok(Fields::<Metrics> { items }.into())
    }
}
