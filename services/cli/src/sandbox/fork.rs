//! `sandfleet sandbox snapshot` and `fork`

use anyhow::ensure;
use sandfleet_events::{Fork, Forked, Forks, NewSnapshot, SandboxId, Template, TemplateId};
use serde::de::DeserializeOwned;

use crate::arguments::Global;
use crate::client::{Call, Client, read_json};
use crate::output;

/// With no limit on the wait, since that grows with the files.
async fn save<T: DeserializeOwned>(client: &Client, call: &Call) -> anyhow::Result<T> {
    let _spinner = output::progress("saving it", None);
    read_json(client.open(call).await?).await
}

pub async fn snapshot(
    global: &Global,
    client: &Client,
    id: &SandboxId,
    name: Option<TemplateId>,
    memory: bool,
) -> anyhow::Result<()> {
    let mut wanted = NewSnapshot::new(name);
    wanted.memory = memory.then_some(true);
    let template: Template =
        save(client, &Call::post(format_args!("sandboxes/{id}/snapshot"), &wanted)).await?;
    let saved = if template.has_memory() { "memory and files" } else { "files" };
    match global.json {
        true => output::json(&template),
        false => output::line(format_args!("its {saved} are saved as template {}", template.name)),
    }?;
    crate::template::advise(client, &template).await;
    Ok(())
}

pub async fn fork(
    global: &Global,
    client: &Client,
    id: &SandboxId,
    count: Option<u32>,
    ttl: Option<u64>,
    memory: bool,
) -> anyhow::Result<()> {
    let mut wanted = Fork::new(count, ttl);
    wanted.memory = memory.then_some(true);
    let forks: Forks = save(client, &Call::post(format_args!("sandboxes/{id}/fork"), &wanted)).await?;
    let mut copies = Vec::new();
    for item in &forks.items {
        match item {
            Forked::Sandbox(sandbox) => copies.push((**sandbox).clone()),
            Forked::Error(error) => output::note(error),
            _ => output::note("a copy cannot be shown: upgrade sandfleet"),
        }
    }
    if global.json { output::json(&forks) } else { output::rows(&copies) }?;
    ensure!(
        copies.len() == forks.items.len(),
        "only {} of {} copies were claimed",
        copies.len(),
        forks.items.len()
    );
    Ok(())
}
