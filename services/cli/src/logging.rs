//! The log of a daemon, on standard error, and the way of its spans to their exporter.

use std::io::IsTerminal;
use std::sync::OnceLock;

use anyhow::anyhow;
use clap::ValueEnum;
use opentelemetry_sdk::trace::SdkTracer;
use tokio::process::Command;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    /// One object on each line
    Json,
}

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

/// Log lines show no span, and spans go to `tracer` with no log line in them. With no tracer, no span is made.
pub fn start(format: LogFormat, tracer: Option<SdkTracer>) -> anyhow::Result<()> {
    FORMAT.get_or_init(|| format);
    let level = match std::env::var("SANDFLEET_LOG") {
        Ok(text) => {
            text.parse().map_err(|_| anyhow!("SANDFLEET_LOG is {text:?}: use error, warn, info or debug"))
        }
        Err(_) => Ok(Level::INFO),
    };
    let max_level = *level.as_ref().unwrap_or(&Level::INFO);
    let is_line =
        filter_fn(move |about| about.is_event() && is_own(about, max_level)).with_max_level_hint(max_level);
    let is_span =
        filter_fn(|about| about.is_span() && is_own(about, Level::INFO)).with_max_level_hint(Level::INFO);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    match tracer {
        None => tracing_subscriber::registry().with(lines).with(is_line).init(),
        Some(tracer) => {
            let spans = tracing_opentelemetry::layer()
                .with_tracer(tracer)
                .with_location(false)
                .with_threads(false)
                .with_target(false)
                .with_tracked_inactivity(false);
            tracing_subscriber::registry()
                .with(lines.with_filter(is_line))
                .with(spans.with_filter(is_span))
                .init();
        }
    }
    level.map(drop)
}

/// Libraries are left out: at some levels they log whole messages, secrets included.
fn is_own(about: &Metadata<'_>, max_level: Level) -> bool {
    about.target().starts_with("sandfleet") && *about.level() <= max_level
}

/// If so, a daemon prints nothing but log lines.
pub fn is_json() -> bool {
    FORMAT.get() == Some(&LogFormat::Json)
}

/// A child logs as its parent does, and does not take the same port for metrics.
pub fn pass_on(child: &mut Command) {
    child.env("SANDFLEET_LOG_FORMAT", if is_json() { "json" } else { "text" });
    child.env_remove("SANDFLEET_METRICS_LISTEN");
}
