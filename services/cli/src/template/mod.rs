//! `sandfleet template`

mod add;
mod advice;
mod build;
mod builds;
mod settings;
mod upload;

use clap::Subcommand;
use hyper::Method;
use indicatif::HumanBytes;
use sandfleet_events::{NewTags, Page, Template, TemplateId, TemplateSettings};

use crate::arguments::Global;
use crate::client::Call;
use crate::everywhere;
use crate::output::{self, Shown};
pub use advice::advise;
use settings::Settings;

#[derive(Subcommand)]
pub enum TemplateCommand {
    /// Add a template from an image, or give one a new image. Without --tenant, every tenant may use it
    #[command(after_help = "Example: sandfleet template add python --image python:3.12-slim --warm 4")]
    Add(add::Options),
    /// Build a template from a Dockerfile, in the fleet's sandboxes. An admin's is shared unless it has --tenant
    #[command(
        after_help = "Example: sandfleet template build app . --start 'npm start' --ready 'curl -f localhost:3000'"
    )]
    Build(Box<build::Options>),
    /// List, follow and cancel builds, and see their cache
    Builds {
        #[command(subcommand)]
        command: Option<builds::BuildsCommand>,
    },
    /// Give a template further tags. `delete NAME:TAG` takes one away
    #[command(after_help = "Example: sandfleet template tag app:v2 default production")]
    Tag {
        /// NAME or NAME:TAG
        name: TemplateId,
        #[arg(required = true)]
        tags: Vec<String>,
    },
    /// List a template's tags
    Tags { name: TemplateId },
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

pub async fn run(global: &Global, command: TemplateCommand) -> anyhow::Result<()> {
    let client = global.client()?;
    let path = |name: &TemplateId| format!("templates/{name}");
    let template: Template = match command {
        TemplateCommand::List => {
            return everywhere::list::<Template>(global, &client, Call::get("templates")).await;
        }
        _ if global.is_everywhere() => {
            anyhow::bail!("each region has its own templates: name one with --region")
        }
        TemplateCommand::Get { name } => client.call(&Call::get(path(&name))).await?,
        TemplateCommand::Set { name, settings } => {
            client.call(&Call::new(Method::PUT, path(&name)).json(&settings.changes()?).repeatable()).await?
        }
        TemplateCommand::Add(options) => add::run(global, &client, options).await?,
        TemplateCommand::Build(options) => match build::run(global, &client, *options).await? {
            Some(template) => template,
            None => return Ok(()),
        },
        TemplateCommand::Builds { command } => return builds::run(global, &client, command).await,
        TemplateCommand::Tag { name, tags } => {
            let call = Call::post(format!("templates/{name}/tags"), &NewTags::new(tags)).repeatable();
            return Ok(output::list(global, &client.call::<Page<Template>>(&call).await?)?);
        }
        TemplateCommand::Tags { name } => {
            let call = Call::get(format!("templates/{name}/tags"));
            return Ok(output::list(global, &client.call::<Page<Template>>(&call).await?)?);
        }
        TemplateCommand::Delete { name } => {
            let template: Template = client.call(&Call::delete(path(&name))).await?;
            let shared = if template.tenant.is_none() { "shared " } else { "" };
            output::note(format_args!("{shared}template {} is deleted", template.key()));
            return Ok(if global.json { output::json(&template) } else { Ok(()) }?);
        }
    };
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
            ("build", output::or_empty(self.build)),
            ("warm_pool", warm_pool.to_string()),
            ("cpu_millis", cpu_millis.to_string()),
            ("cpu_max_millis", output::or_empty(self.settings.cpu_max_millis)),
            ("memory_mib", memory_mib.to_string()),
            ("disk_mib", disk_mib.to_string()),
            ("source", self.source.clone()),
            ("image", self.image.to_string()),
        ];
        brief.filter(|(name, _)| !["source", "image"].contains(name)).chain(full).collect()
    }
}
