//! `sandfleet secret`

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Subcommand;
use hyper::Method;
use sandfleet_events::{Labels, MAX_SECRET_BYTES, NewSecret, Secret, SecretName, SecretValue, text};

use crate::arguments::Global;
use crate::client::Call;
use crate::output::{self, Shown, relative};

/// Room for the longest value in UTF-16, with space around it.
const MAX_INPUT_BYTES: usize = 4 * MAX_SECRET_BYTES;

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Store a secret from standard input, or give it a new value, which running sandboxes then use
    #[command(alias = "put")]
    Set {
        name: SecretName,
        /// Read the value from this file
        #[arg(long, value_name = "FILE")]
        file: Option<PathBuf>,
        /// Take the value from this environment variable
        #[arg(long, value_name = "NAME", conflicts_with = "file")]
        from_env: Option<String>,
        /// A note on the secret, which is not encrypted [default: those that it has]
        #[arg(long, short, value_name = "KEY=VALUE")]
        label: Vec<String>,
    },
    /// List secrets, without their values
    #[command(visible_alias = "ls")]
    List,
    /// Show when a secret was set. Nothing shows its value
    Get { name: SecretName },
    /// Delete a secret. Sandboxes that use it run on, without its header
    #[command(visible_alias = "rm")]
    Delete { name: SecretName },
}

pub async fn run(global: &Global, command: SecretCommand) -> anyhow::Result<()> {
    let client = global.client()?;
    let call = match command {
        SecretCommand::Set { name, file, from_env, label } => {
            let mut secret = NewSecret::new(match (file, from_env) {
                (Some(file), _) => from_file(&file).with_context(|| format!("--file {}", file.display()))?,
                (None, Some(variable)) => {
                    let value = std::env::var(&variable).ok();
                    value
                        .with_context(|| format!("--from-env {variable}: it is not set here: export it"))?
                        .into()
                }
                (None, None) => from_stdin()?,
            });
            if !label.is_empty() {
                secret.labels = Some(Labels::from_pairs(&label).context("--label")?);
            }
            Call::new(Method::PUT, format_args!("secrets/{name}")).json(&secret).repeatable()
        }
        SecretCommand::List => {
            return Ok(output::list::<Secret>(global, &client.all(&Call::get("secrets")).await?)?);
        }
        SecretCommand::Get { name } => Call::get(format_args!("secrets/{name}")),
        SecretCommand::Delete { name } => Call::delete(format_args!("secrets/{name}")),
    };
    Ok(output::one(global, &client.call::<Secret>(&call).await?)?)
}

fn from_file(path: &Path) -> anyhow::Result<SecretValue> {
    read_value(File::open(path)?)
}

fn from_stdin() -> anyhow::Result<SecretValue> {
    ensure!(
        !io::stdin().is_terminal(),
        "a value that is typed would stay on the screen: pipe it in, or use --file or --from-env"
    );
    read_value(io::stdin()).context("standard input")
}

fn read_value(source: impl Read) -> anyhow::Result<SecretValue> {
    let mut bytes = Vec::new();
    source.take(MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_INPUT_BYTES, "it is too long: a secret has at most {MAX_SECRET_BYTES} bytes");
    Ok(text::decode(&bytes)?.trim().into())
}

impl Shown for Secret {
    const COLUMNS: &[&str] = &["name", "tenant", "version", "created", "updated", "labels"];

    fn row(&self) -> Vec<String> {
        let labels: Vec<_> = self.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        vec![
            self.name.to_string(),
            self.tenant.to_string(),
            self.version.to_string(),
            relative(self.created_at),
            relative(self.updated_at),
            labels.join(" "),
        ]
    }
}
