//! Sends a daemon's spans to an OpenTelemetry collector, by OTLP over HTTP, as the standard variables ask.
//!
//! A thread of its own sends them, from a bounded queue that drops spans when it is full.

use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, ensure};
use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::WithHttpConfig;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter};
use reqwest::Url;
use reqwest::redirect::Policy;
use sandfleet_bus::Security;
use sandfleet_bus::internal::{Reminder, is_loopback};

use crate::client::tls_config;

const DEFAULT_EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest that a slow collector can delay an exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const PROTOCOL: &str = "http/protobuf";

/// Flushes the waiting spans when it is dropped.
pub struct SpanExport(SdkTracerProvider);

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// The variable for traces beats the one for all signals.
fn exporter_setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

impl SpanExport {
    /// None unless a collector is named. Must run outside tokio, as the exporter's HTTP client blocks.
    pub fn from_environment(service: &'static str) -> anyhow::Result<Option<Self>> {
        let is_off = variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
            || variable("OTEL_TRACES_EXPORTER").is_some_and(|names| !names.contains("otlp"));
        let Some(endpoint) = exporter_setting("ENDPOINT").filter(|_| !is_off) else { return Ok(None) };
        ensure!(
            exporter_setting("PROTOCOL").is_none_or(|protocol| protocol == PROTOCOL),
            "only {PROTOCOL} is supported: set OTEL_EXPORTER_OTLP_PROTOCOL to that, and name the collector's HTTP port"
        );
        let otlp =
            opentelemetry_otlp::SpanExporter::builder().with_http().with_http_client(http_client(&endpoint)?);
        let exporter = LoggingExporter { otlp: otlp.build()?, reminder: Mutex::default() };
        let provider =
            SdkTracerProvider::builder().with_resource(resource(service)).with_batch_exporter(exporter);
        Ok(Some(Self(provider.build())))
    }

    pub fn tracer(&self) -> SdkTracer {
        self.0.tracer("sandfleet")
    }
}

impl Drop for SpanExport {
    fn drop(&mut self) {
        if let Err(error) = self.0.shutdown_with_timeout(FLUSH_TIMEOUT) {
            tracing::warn!("the last spans were not exported: {error}");
        }
    }
}

/// The requests may carry the collector's credentials, so they follow no redirect, and reach loopback by no proxy.
fn http_client(endpoint: &str) -> anyhow::Result<reqwest::blocking::Client> {
    let url = Url::parse(endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("OTEL_EXPORTER_OTLP_ENDPOINT is no URL: write it like http://127.0.0.1:4318")?;
    let mut security = Security::default();
    security.ca_file = exporter_setting("CERTIFICATE").map(Into::into);
    let tls = tls_config(&security, url.scheme() == "https").context("OTEL_EXPORTER_OTLP_CERTIFICATE")?;
    let timeout =
        exporter_setting("TIMEOUT").and_then(|millis| millis.parse().ok()).map(Duration::from_millis);
    let client = reqwest::blocking::Client::builder()
        .tls_backend_preconfigured(rustls::ClientConfig::clone(&tls))
        .redirect(Policy::none())
        .timeout(timeout.unwrap_or(DEFAULT_EXPORT_TIMEOUT));
    Ok(if url.host_str().is_some_and(is_loopback) { client.no_proxy() } else { client }.build()?)
}

/// `OTEL_SERVICE_NAME` and `OTEL_RESOURCE_ATTRIBUTES` beat these defaults.
fn resource(service: &'static str) -> Resource {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    Resource::builder_empty()
        .with_service_name(service)
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attribute(KeyValue::new("host.name", host))
        .with_attribute(KeyValue::new("process.pid", i64::from(std::process::id())))
        .with_detector(Box::new(opentelemetry_sdk::resource::EnvResourceDetector::new()))
        .with_attributes(variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)))
        .build()
}

/// The library drops a batch that it cannot send, and says nothing.
struct LoggingExporter {
    otlp: opentelemetry_otlp::SpanExporter,
    reminder: Mutex<Reminder>,
}

impl fmt::Debug for LoggingExporter {
    /// Leaves out the headers, which may hold credentials.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoggingExporter").finish_non_exhaustive()
    }
}

impl SpanExporter for LoggingExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.otlp.export(batch).await;
        if let Err(error) = &outcome
            && self.reminder.lock().unwrap_or_else(PoisonError::into_inner).is_due(&error.to_string())
        {
            tracing::warn!(
                "spans are being dropped ({error}): check the collector at OTEL_EXPORTER_OTLP_ENDPOINT"
            );
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}
