//! The options that say what a sandbox may reach, and `sandfleet sandbox egress`.

use std::fmt::Display;

use anyhow::{Context, ensure};
use clap::Args;
use hyper::Method;
use sandfleet_events::{Destination, Egress, EgressHeader, EgressStatus, Refusal, SandboxId};

use crate::arguments::Global;
use crate::client::{Call, Client};
use crate::output::{self, Shown, or_empty, relative};

#[derive(Args)]
pub struct EgressOptions {
    /// With the network outbound, what it cannot reach, such as 0.0.0.0/0 or *.example.com
    #[arg(long, value_delimiter = ',', value_name = "RANGE|HOST")]
    deny: Vec<Destination>,
    /// Exceptions to --deny. A host that is under no denied one also denies all else
    #[arg(long, value_delimiter = ',', value_name = "RANGE|HOST")]
    allow: Vec<Destination>,
    /// Add a stored secret to its requests for a host, as in 'api.example.com:Authorization=Bearer my-secret'
    #[arg(long, value_parser = header, value_name = "HOST:HEADER=[PREFIX ]SECRET")]
    header: Vec<EgressHeader>,
}

impl EgressOptions {
    pub fn into_egress(self) -> anyhow::Result<Egress> {
        let mut egress = Egress::from_lists(self.allow, self.deny);
        let has_effect =
            egress.allow.is_empty() || !egress.allow_hosts.is_empty() || !egress.denied().is_empty();
        ensure!(has_effect, "--allow makes exceptions to --deny: add --deny 0.0.0.0/0 to close all else");
        egress.headers = self.header;
        Ok(egress)
    }
}

/// The last word is the secret's name.
fn header(text: &str) -> anyhow::Result<EgressHeader> {
    let parts = text.split_once('=').and_then(|(place, value)| Some((place.split_once(':')?, value.trim())));
    let ((host, name), value) =
        parts.context("write HOST:HEADER=SECRET, with the name of a stored secret")?;
    let (prefix, secret) = value.split_at(value.rfind(' ').map_or(0, |space| space + 1));
    let mut header = EgressHeader::new(host.parse()?, name.parse()?, secret.parse()?);
    header.prefix = prefix.to_owned();
    Ok(header)
}

#[derive(Args)]
pub struct Options {
    id: SandboxId,
    #[command(flatten)]
    lists: EgressOptions,
    /// Lift all its own limits, and take its headers away
    #[arg(long, conflicts_with_all = ["allow", "deny", "header"])]
    clear: bool,
}

pub async fn run(global: &Global, client: &Client, options: Options) -> anyhow::Result<()> {
    let (path, egress) = (format!("sandboxes/{}/egress", options.id), options.lists.into_egress()?);
    let is_change = options.clear || !egress.is_empty();
    let call =
        if is_change { Call::new(Method::PUT, path).json(&egress).repeatable() } else { Call::get(path) };
    let status: EgressStatus = client.call(&call).await?;
    output::with_rows(global, &status, status.refused.as_deref().unwrap_or_default())?;
    ensure!(
        status.confirmed || !is_change,
        "the worker has not confirmed it, so the old lists may still hold: try again"
    );
    Ok(())
}

fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// As `--header` takes them.
fn shown_headers(headers: &[EgressHeader]) -> String {
    let shown = |EgressHeader { host, header, secret, prefix, .. }: &EgressHeader| {
        format!("{host}:{header}={prefix}{}", secret.as_ref().map_or("<redacted>", |name| name.as_str()))
    };
    joined(headers.iter().map(shown), ", ")
}

/// For a sandbox's details.
pub fn summary(egress: &Egress) -> String {
    let parts = [
        ("allow", joined(egress.allowed(), ",")),
        ("deny", joined(egress.denied(), ",")),
        ("headers", shown_headers(&egress.headers)),
    ];
    joined(
        parts.iter().filter(|(_, list)| !list.is_empty()).map(|(name, list)| format!("{name} {list}")),
        "; ",
    )
}

impl Shown for EgressStatus {
    const COLUMNS: &[&str] = &["allow", "deny", "headers", "confirmed", "refused"];

    fn row(&self) -> Vec<String> {
        let count = |refused: &Vec<Refusal>| refused.iter().fold(0, |sum, one| one.count.saturating_add(sum));
        vec![
            joined(&self.allow, ","),
            joined(&self.deny, ","),
            shown_headers(&self.headers),
            if self.confirmed { "yes" } else { "no" }.to_owned(),
            or_empty(self.refused.as_ref().map(count)),
        ]
    }
}

impl Shown for Refusal {
    const COLUMNS: &[&str] = &["last", "count", "protocol", "host", "address", "port", "reason"];

    fn row(&self) -> Vec<String> {
        vec![
            relative(self.last_at),
            self.count.to_string(),
            self.protocol.clone(),
            or_empty(self.host.as_ref()),
            or_empty(self.address),
            or_empty(self.port),
            self.reason.clone(),
        ]
    }
}
