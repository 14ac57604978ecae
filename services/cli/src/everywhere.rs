//! `--region '*'`: lists of all regions, and changes with a result for each.

use anyhow::{Context, ensure};
use futures::future::join_all;
use sandfleet_events::{ApiError, ErrorCode, MergedPage, Region, RegionResult, RegionResults};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::arguments::Global;
use crate::client::{Call, Client};
use crate::output::{self, Shown};

/// Prints every page of a list, of one region or of all.
pub async fn list<T: Shown + DeserializeOwned>(
    global: &Global,
    client: &Client,
    call: Call,
) -> anyhow::Result<()> {
    if !global.is_everywhere() {
        return Ok(output::list::<T>(global, &client.all(&call).await?)?);
    }
    let mut all: MergedPage = client.call(&call).await?;
    while let Some(token) = all.next_page_token.take() {
        let page: MergedPage = client.call(&call.clone().with("page_token", [&token])).await?;
        ensure!(page.next_page_token != Some(token), "the server repeats a page");
        all.items.extend(page.items);
        all.warnings.extend(page.warnings);
        all.next_page_token = page.next_page_token;
    }
    all.stale = all.warnings.keys().cloned().collect();
    if global.json {
        return Ok(output::json(&all)?);
    }
    let header = ["region"].iter().chain(T::COLUMNS).map(|name| name.to_uppercase()).collect();
    let row = |item: &Value| {
        let region = item["region"].as_str().unwrap_or_default().to_owned();
        T::deserialize(item).map(|item| [vec![region], item.row()].concat())
    };
    let rows = all.items.iter().map(row).collect::<Result<Vec<_>, _>>().context("an item cannot be read")?;
    output::table([header].into_iter().chain(rows))?;
    all.warnings
        .iter()
        .for_each(|(region, why)| output::note(format_args!("region {region} is stale: {why}")));
    Ok(())
}

/// For a change that takes more than one call, so that the server cannot pass it on by itself.
pub async fn in_each_region<T: Serialize>(
    global: &Global,
    change: impl AsyncFn(&Client) -> anyhow::Result<T>,
) -> anyhow::Result<RegionResults> {
    let client = global.client()?.in_region(None);
    let in_region = async |Region { name, .. }| {
        let outcome =
            async { Ok(serde_json::to_value(change(&client.in_region(Some(&name))).await?)?) }.await;
        let refusal = |error: anyhow::Error| {
            let code = error.downcast_ref::<ApiError>().map_or(ErrorCode::Unknown, |refusal| refusal.code);
            ApiError::new(code, format!("{error:#}"))
        };
        (name, outcome.map_err(refusal))
    };
    let regions = client.all::<Region>(&Call::get("regions")).await?.items;
    Ok(join_all(regions.into_iter().map(in_region)).await.into_iter().collect())
}

/// Fails unless every region did what was asked.
pub fn show_results(global: &Global, results: &RegionResults) -> anyhow::Result<()> {
    if global.json { output::json(results) } else { output::rows(&results.items) }?;
    check_results(results)
}

pub fn check_results(results: &RegionResults) -> anyhow::Result<()> {
    let failed = results.items.iter().filter(|item| item.error.is_some());
    let failed: Vec<_> = failed.map(|item| item.region.as_str()).collect();
    ensure!(
        failed.is_empty(),
        "it failed in {}: once that is mended, run it again for each with --region",
        failed.join(", ")
    );
    Ok(())
}

impl Shown for RegionResult {
    const COLUMNS: &[&str] = &["region", "result"];

    fn row(&self) -> Vec<String> {
        vec![self.region.to_string(), self.error.as_ref().map_or("done".to_owned(), ApiError::to_string)]
    }
}
