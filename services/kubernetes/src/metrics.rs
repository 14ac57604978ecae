//! What the API server counts.

use std::sync::LazyLock;

use prometheus::{HistogramVec, IntCounter, IntCounterVec, IntGauge, Registry, histogram_opts, opts};

const REQUEST_BUCKETS: [f64; 10] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0];

pub(crate) static METRICS: LazyLock<Metrics> =
    LazyLock::new(|| Metrics::new().expect("the names are well-formed"));

pub(crate) struct Metrics {
    pub requests: IntCounterVec,
    pub request_duration: HistogramVec,
    pub watches: IntGauge,
    pub feeds: IntGauge,
    pub expired_watches: IntCounter,
}

impl Metrics {
    fn new() -> prometheus::Result<Self> {
        Ok(Self {
            requests: IntCounterVec::new(
                opts!("sandfleet_kubernetes_requests_total", "Requests that were answered."),
                &["verb", "resource", "code"],
            )?,
            request_duration: HistogramVec::new(
                histogram_opts!(
                    "sandfleet_kubernetes_request_duration_seconds",
                    "The time until an answer began.",
                    REQUEST_BUCKETS.into()
                ),
                &["verb"],
            )?,
            watches: IntGauge::new("sandfleet_kubernetes_watches", "Open watches.")?,
            feeds: IntGauge::new("sandfleet_kubernetes_feeds", "The fleet's feeds that the watches share.")?,
            expired_watches: IntCounter::new(
                "sandfleet_kubernetes_expired_watches_total",
                "Watches that were ended with 410.",
            )?,
        })
    }
}

pub fn register_metrics(registry: &Registry) -> prometheus::Result<()> {
    registry.register(Box::new(METRICS.requests.clone()))?;
    registry.register(Box::new(METRICS.request_duration.clone()))?;
    registry.register(Box::new(METRICS.watches.clone()))?;
    registry.register(Box::new(METRICS.feeds.clone()))?;
    registry.register(Box::new(METRICS.expired_watches.clone()))
}

/// Counts one in a gauge for as long as it lives.
pub(crate) struct Counted(&'static IntGauge);

impl Counted {
    pub fn new(gauge: &'static IntGauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}
