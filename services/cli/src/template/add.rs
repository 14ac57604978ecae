//! `sandfleet template add`

use anyhow::{Context, ensure};
use clap::Args;
use hyper::Method;
use sandfleet_events::{BuildBase, BuildPlan, BuildStage, NewBuild, Template, TemplateId, Worker};
use sandfleet_images::{Defaults, Platform};

use super::build::{build, is_shared};
use super::settings::{Service, Settings};
use super::upload::upload;
use crate::arguments::Global;
use crate::client::{Call, Client};
use crate::output;

/// What an image may set. Any other setting costs machines, or weakens isolation.
const SETTINGS_OF_IMAGES: [&str; 4] = ["cpu_millis", "cpu_max_millis", "memory_mib", "disk_mib"];

#[derive(Args)]
pub struct Options {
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
    service: Service,
    #[command(flatten)]
    settings: Settings,
}

pub async fn run(global: &Global, client: &Client, options: Options) -> anyhow::Result<Template> {
    let Options { name, image, platform, upload_all, service, settings } = options;
    let mut changes = settings.changes()?;
    let source = upload(client, image, platform, upload_all).await?;
    let Defaults { start, ready, settings } = source.defaults.clone();
    for (key, value) in settings {
        let known = SETTINGS_OF_IMAGES.join(", ");
        ensure!(
            SETTINGS_OF_IMAGES.contains(&key.as_str()),
            "its template.json sets {key}: use start, ready, {known}"
        );
        changes.settings.entry(key).or_insert(value);
    }
    let mut image = source.image.clone();
    image.startup = service.startup().or(Service { start, ready }.startup());
    image.startup.take_if(|startup| startup.command.is_empty());
    let has_service = image.startup.is_some();
    changes.image = Some(image);
    changes.source = Some(source.name.clone());
    let call = Call::new(Method::PUT, format!("templates/{name}")).json(&changes).repeatable();
    let template: Template = client.call(&call).await?;
    if !has_service || template.settings.warm > 0 {
        return Ok(template);
    }

    let can_run = |worker: &Worker| {
        worker.status.ready
            && worker.pool == template.settings.warm_pool
            && template.pin().needs().all(|need| need.is_among(&worker.status.labels))
    };
    if !client.all::<Worker>(&Call::get("workers")).await?.items.iter().any(can_run) {
        output::note(
            "each of its sandboxes will start its service: add it again once a worker can run it, to save that",
        );
        return Ok(template);
    }
    // A build with no steps starts the service, and saves the sandbox with it up.
    let mut plan = BuildPlan::new(vec![BuildStage::new(BuildBase::Template(name.clone()), Vec::new())]);
    plan.pool = Some(template.settings.warm_pool.clone());
    let mut wanted = NewBuild::new(name, Some(plan));
    wanted.shared = is_shared(global, client).await?;
    build(client, &wanted).await.context("the template is added, but its service did not come up")
}
