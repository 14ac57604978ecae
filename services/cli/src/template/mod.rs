//! `sandfleet template`

mod advice;
mod upload;

use clap::{Args, Subcommand};
use hyper::Method;
use indicatif::HumanBytes;
use sandfleet_events::{ApiError, Driver, PoolId, Template, TemplateChanges, TemplateId, TemplateSettings};
use sandfleet_images::Platform;
use serde_json::{Value, json};

use crate::arguments::Global;
use crate::client::Call;
use crate::everywhere;
use crate::output::{self, Shown};
pub use advice::advise;
use upload::upload;

#[derive(Subcommand)]
pub enum TemplateCommand {
    /// Add a template from an image, or give one a new image. Without --tenant, every tenant may use it
    #[command(after_help = "Example: sandfleet template add python --image python:3.12-slim --warm 4")]
    Add {
        name: TemplateId,
        /// A registry's reference, an archive of OCI or `docker save`, an OCI layout, or a root folder
        #[arg(long, value_name = "REF")]
        image: String,
        /// The workers' platform, which picks an image from an index
        #[arg(long, default_value_t)]
        platform: Platform,
        /// Also upload the layers that the region has, to mend a damaged one
        #[arg(long)]
        upload_all: bool,
        #[command(flatten)]
        settings: Settings,
    },
    /// List templates and snapshots
    #[command(visible_alias = "ls")]
    List,
    /// Show a template
    Get { name: TemplateId },
    /// Change some of a template's settings
    #[command(arg_required_else_help = true, after_help = "Example: sandfleet template set python --warm 8")]
    Set {
        name: TemplateId,
        #[command(flatten)]
        settings: Settings,
    },
    /// Delete a template. Its sandboxes run on
    #[command(visible_alias = "rm")]
    Delete { name: TemplateId },
}

/// What is left out keeps its value, or in a new template has its default.
#[derive(Args)]
pub struct Settings {
    /// runc or runsc, or `any` for a worker's first that runs images [default: any]
    #[arg(long, value_parser = driver)]
    driver: Option<Value>,
    /// How many sandboxes to keep started, for claims to take [default: 0]
    #[arg(long, value_name = "COUNT")]
    warm: Option<u32>,
    /// The pool that keeps the warm sandboxes [default: default]
    #[arg(long)]
    pool: Option<PoolId>,
    /// The CPU of warm sandboxes, and of claims that name no size [default: 500]
    #[arg(long, value_name = "N")]
    cpu_millis: Option<u32>,
    /// The memory of warm sandboxes, and of claims that name no size [default: 512]
    #[arg(long, value_name = "N")]
    memory_mib: Option<u32>,
    /// How much a sandbox may write over the image [default: 10240]
    #[arg(long, value_name = "N")]
    disk_mib: Option<u32>,
}

fn driver(word: &str) -> Result<Value, &'static str> {
    match word {
        "any" => Ok(Value::Null),
        _ => word.parse::<Driver>().map(|driver| json!(driver)).map_err(|_| "write runc, runsc or any"),
    }
}

impl Settings {
    fn changes(self) -> Result<TemplateChanges, ApiError> {
        let given = [
            ("driver", self.driver),
            ("warm", self.warm.map(Value::from)),
            ("warm_pool", self.pool.map(|pool| json!(pool))),
            ("cpu_millis", self.cpu_millis.map(Value::from)),
            ("memory_mib", self.memory_mib.map(Value::from)),
            ("disk_mib", self.disk_mib.map(Value::from)),
        ];
        let mut changes = TemplateChanges::default();
        changes
            .settings
            .extend(given.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
        changes.settings_over(&TemplateSettings::default()).map(|_| changes)
    }
}

pub async fn run(global: &Global, command: TemplateCommand) -> anyhow::Result<()> {
    let client = global.client()?;
    let path = |name: &TemplateId| format!("templates/{name}");
    let put =
        |name, changes: TemplateChanges| Call::new(Method::PUT, path(&name)).json(&changes).repeatable();
    let call = match command {
        TemplateCommand::List => {
            return everywhere::list::<Template>(global, &client, Call::get("templates")).await;
        }
        _ if global.is_everywhere() => {
            anyhow::bail!("each region has its own templates: name one with --region")
        }
        TemplateCommand::Get { name } => Call::get(path(&name)),
        TemplateCommand::Set { name, settings } => put(name, settings.changes()?),
        TemplateCommand::Add { name, image, platform, upload_all, settings } => {
            let mut changes = settings.changes()?;
            let source = upload(&client, image, platform, upload_all).await?;
            changes.image = Some(source.image.clone());
            changes.source = Some(source.name.clone());
            put(name, changes)
        }
        TemplateCommand::Delete { name } => {
            let template: Template = client.call(&Call::delete(path(&name))).await?;
            let shared = if template.tenant.is_none() { "shared " } else { "" };
            output::note(format_args!("{shared}template {} is deleted", template.key()));
            return Ok(if global.json { output::json(&template) } else { Ok(()) }?);
        }
    };
    let template: Template = client.call(&call).await?;
    output::one(global, &template)?;
    advise(&client, &template).await;
    Ok(())
}

impl Shown for Template {
    const COLUMNS: &[&str] =
        &["name", "tenant", "image", "size", "memory", "driver", "warm", "created", "source"];

    fn row(&self) -> Vec<String> {
        let memory = self.checkpoint.as_ref().and_then(|checkpoint| checkpoint.memory.as_deref());
        // Only the driver that has saved the memory can start it.
        let driver = memory.and_then(|platform| platform.driver).or(self.settings.driver);
        vec![
            self.name.to_string(),
            self.tenant.as_ref().map_or_else(|| "(shared)".to_owned(), ToString::to_string),
            format!("{:.12}", self.image),
            HumanBytes(self.bytes).to_string(),
            output::or_empty(memory.map(|_| "saved")),
            driver.map_or_else(|| "any".to_owned(), |driver| driver.to_string()),
            self.settings.warm.to_string(),
            output::relative(self.created_at),
            self.source.split("@sha256:").next().unwrap_or_default().to_owned(),
        ]
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let TemplateSettings { cpu_millis, memory_mib, disk_mib, warm_pool, .. } = &self.settings;
        let brief = Self::COLUMNS.iter().copied().zip(self.row());
        let full = [
            ("command", self.command.join(" ")),
            ("warm_pool", warm_pool.to_string()),
            ("cpu_millis", cpu_millis.to_string()),
            ("memory_mib", memory_mib.to_string()),
            ("disk_mib", disk_mib.to_string()),
            ("source", self.source.clone()),
            ("image", self.image.to_string()),
        ];
        brief.filter(|(name, _)| !["source", "image"].contains(name)).chain(full).collect()
    }
}
