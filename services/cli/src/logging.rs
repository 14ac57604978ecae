//! The log of a daemon, on standard error.

use std::io::IsTerminal;
use std::sync::OnceLock;

use anyhow::anyhow;
use clap::ValueEnum;
use tokio::process::Command;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    /// One object on each line
    Json,
}

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

pub fn start(format: LogFormat) -> anyhow::Result<()> {
    FORMAT.get_or_init(|| format);
    let level = match std::env::var("SANDFLEET_LOG") {
        Ok(text) => {
            text.parse().map_err(|_| anyhow!("SANDFLEET_LOG is {text:?}: use error, warn, info or debug"))
        }
        Err(_) => Ok(Level::INFO),
    };
    // Libraries are left out: at some levels they log whole messages, secrets included.
    let filter = Targets::new().with_target("sandfleet", *level.as_ref().unwrap_or(&Level::INFO));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(filter).init();
    level.map(drop)
}

/// Then all that it has to say goes through the log.
pub fn is_json() -> bool {
    FORMAT.get() == Some(&LogFormat::Json)
}

/// A child logs as its parent does, and leaves it the port for metrics.
pub fn pass_on(child: &mut Command) {
    child.env("SANDFLEET_LOG_FORMAT", if is_json() { "json" } else { "text" });
    child.env_remove("SANDFLEET_METRICS_LISTEN");
}
