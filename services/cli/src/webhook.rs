//! `sandfleet webhook`

use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Subcommand};
use hyper::Method;
use sandfleet_bus::internal::read_secret;
use sandfleet_events::{IssuedWebhook, NewWebhook, SecretValue, Webhook, WebhookChanges, WebhookId};

use crate::arguments::Global;
use crate::client::Call;
use crate::output::{self, Shown, or_empty, relative};

#[derive(Subcommand)]
pub enum WebhookCommand {
    /// Have events sent to a URL, and print the secret that signs them
    #[command(after_help = "Example: sandfleet webhook create https://example.com/hook --type SandboxEnded")]
    Create {
        /// Where the events are sent
        #[arg(value_name = "URL")]
        receiver: String,
        #[command(flatten)]
        settings: Settings,
    },
    /// List webhooks, with what waits for each
    #[command(visible_alias = "ls")]
    List,
    /// Show a webhook, and how its deliveries have gone
    Get { id: WebhookId },
    /// Change a webhook, and try what waits again at once
    Set {
        id: WebhookId,
        /// Send to this URL from now on
        #[arg(long, value_name = "URL")]
        receiver: Option<String>,
        /// While it is false, nothing is sent and no event is added
        #[arg(long, value_name = "true|false")]
        enabled: Option<bool>,
        #[command(flatten)]
        settings: Settings,
    },
    /// Delete a webhook, with the events that wait for it
    Delete { id: WebhookId },
}

#[derive(Args)]
pub struct Settings {
    /// Only these types of event, such as SandboxEnded. A new webhook gets all by default
    #[arg(long = "type", value_delimiter = ',', value_name = "TYPE")]
    types: Vec<String>,
    /// Says what it is for, in lists
    #[arg(long)]
    name: Option<String>,
    /// Sign with the secret in this file: whsec_ and then 24 to 64 bytes in base64
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
}

impl Settings {
    fn secret(&self) -> anyhow::Result<Option<SecretValue>> {
        let Some(path) = &self.secret_file else { return Ok(None) };
        let cannot_read = || format!("cannot read --secret-file {} as UTF-8 text", path.display());
        Ok(Some(read_secret(path).with_context(cannot_read)?.into()))
    }
}

pub async fn run(global: &Global, command: WebhookCommand) -> anyhow::Result<()> {
    let client = global.client()?;
    let path = |id: &WebhookId| format!("webhooks/{id}");
    let call = match command {
        WebhookCommand::Create { receiver, settings } => {
            let mut wanted = NewWebhook::new(receiver);
            wanted.secret = settings.secret()?;
            wanted.types = settings.types;
            wanted.name = settings.name;
            let issued: IssuedWebhook = client.call(&Call::post("webhooks", &wanted)).await?;
            if global.json {
                return Ok(output::json(&issued)?);
            }
            output::note(format_args!(
                "webhook {} is created. Its secret cannot be shown again",
                issued.webhook.id
            ));
            return Ok(output::line(output::escaped(issued.secret.expose(), &[]))?);
        }
        WebhookCommand::List => {
            return Ok(output::list(global, &client.all::<Webhook>(&Call::get("webhooks")).await?)?);
        }
        WebhookCommand::Get { id } => Call::get(path(&id)),
        WebhookCommand::Set { id, receiver, enabled, settings } => {
            let mut changes = WebhookChanges::default();
            changes.secret = settings.secret()?;
            changes.url = receiver;
            changes.types = Some(settings.types).filter(|types| !types.is_empty());
            changes.name = settings.name;
            changes.enabled = enabled;
            Call::new(Method::PUT, path(&id)).json(&changes).repeatable()
        }
        WebhookCommand::Delete { id } => Call::delete(path(&id)),
    };
    Ok(output::one(global, &client.call::<Webhook>(&call).await?)?)
}

fn state(webhook: &Webhook) -> &'static str {
    match (webhook.enabled, webhook.status.failing_since) {
        (false, _) => "disabled",
        (true, Some(_)) => "failing",
        (true, None) => "ok",
    }
}

impl Shown for Webhook {
    const COLUMNS: &[&str] = &["id", "tenant", "name", "url", "state", "pending", "delivered", "dropped"];

    fn row(&self) -> Vec<String> {
        vec![
            self.id.to_string(),
            or_empty(self.tenant.as_ref()),
            or_empty(self.name.as_ref()),
            self.url.clone(),
            state(self).to_owned(),
            self.status.pending.to_string(),
            self.status.delivered.to_string(),
            self.status.dropped.to_string(),
        ]
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let status = &self.status;
        let more = [
            ("last dropped index", or_empty(status.last_dropped_index)),
            ("oldest pending", or_empty(status.oldest_pending_at.map(relative))),
            ("failing since", or_empty(status.failing_since.map(relative))),
            ("message", or_empty(status.message.as_ref())),
            ("types", if self.types.is_empty() { "all".to_owned() } else { self.types.join(",") }),
            ("created", relative(self.created_at)),
        ];
        Self::COLUMNS.iter().copied().zip(self.row()).chain(more).collect()
    }
}
