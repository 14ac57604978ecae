//! The options and the parsers of values that all commands share.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::Args;
use clap::builder::{FalseyValueParser, PossibleValuesParser, TypedValueParser};
use sandfleet_events::{RegionId, TenantId};
use secrecy::SecretString;
use strum::VariantNames;

use crate::logging::LogFormat;
use crate::scope::Scope;

/// With none of these set, commands find the local `sandfleet dev`.
#[derive(Args)]
#[command(next_help_heading = "Global options", about = None, long_about = None)]
pub struct Global {
    /// The server, such as https://HOST:7420, or several joined by commas [default: the local dev fleet]
    #[arg(long, global = true, env = "SANDFLEET_URL", hide_env_values = true)]
    pub url: Option<String>,
    /// The API token
    #[arg(long, global = true, env = "SANDFLEET_TOKEN", hide_env_values = true)]
    pub token: Option<SecretString>,
    /// NATS, as tls://TOKEN@HOST:PORT or with USER:PASSWORD@, or several joined by commas
    #[arg(long, global = true, env = "SANDFLEET_NATS", hide_env_values = true, value_name = "URL")]
    pub nats: Option<SecretString>,
    /// The authorities to trust for HTTP and NATS, in PEM [default: the system's]
    #[arg(long, global = true, env = "SANDFLEET_CA_FILE", value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
    /// Let credentials cross the network without TLS
    #[arg(long, global = true, env = "SANDFLEET_ALLOW_PLAINTEXT", value_parser = FalseyValueParser::new())]
    pub allow_plaintext: bool,
    /// The region, or * for all [default: the server's own, and on NATS `local`]
    #[arg(long = "region", global = true, env = "SANDFLEET_REGION", value_name = "REGION")]
    pub scope: Option<Scope>,
    /// Act as this tenant [default: default, but lists cover every tenant]
    #[arg(long, global = true, env = "SANDFLEET_TENANT")]
    pub tenant: Option<TenantId>,
    /// Read what the server has, even with no leader
    #[arg(long, global = true)]
    pub stale: bool,
    /// Print JSON, for scripts
    #[arg(long, global = true, env = "SANDFLEET_JSON", value_parser = FalseyValueParser::new())]
    pub json: bool,
    /// How a server, agent or executor writes its log
    #[arg(
        long,
        global = true,
        env = "SANDFLEET_LOG_FORMAT",
        value_enum,
        default_value_t,
        value_name = "FORMAT"
    )]
    pub log_format: LogFormat,
}

impl Global {
    pub fn region(&self) -> Option<RegionId> {
        match &self.scope {
            Some(Scope::One(region)) => Some(region.clone()),
            _ => None,
        }
    }

    pub fn is_everywhere(&self) -> bool {
        self.scope == Some(Scope::All)
    }
}

/// Reads one of an enum's words, and lists them in the help.
pub fn word<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|word| word.parse::<T>())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    sandfleet_events::duration::parse(text)
        .ok_or_else(|| "write a duration with a unit, such as 90s, 15m or 2h".to_owned())
}

/// A part of a second rounds up, so that a short time never becomes 0, which means the default.
pub fn seconds(text: &str) -> Result<u64, String> {
    duration(text).map(|duration| duration.as_secs().saturating_add(u64::from(duration.subsec_nanos() > 0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_of_a_second_rounds_up() {
        assert_eq!(["250ms", "1s", "1m 1ms"].map(seconds), [Ok(1), Ok(1), Ok(61)]);
    }
}
