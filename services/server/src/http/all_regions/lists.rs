//! One list of all regions, region after region. One that does not answer is read from the copy of its log.

use std::collections::BTreeMap;

use futures::future::join_all;
use sandfleet_events::{ApiError, Cursor, ErrorCode, MergedPage, Page, RegionId};
use sandfleet_model::{foreign_page_token, page_size};
use serde_json::Value;

use super::ask::ask;
use crate::errors::region_unreachable;
use crate::http::answer::{Answer, ok};
use crate::http::region_request::{RegionRequest, read_answer};
use crate::http::request::digest;
use crate::http::routes::Routes;

/// Where the next page starts. It carries the first page's index, so that the feed from any page misses no change.
struct PageToken {
    index: Cursor,
    region: RegionId,
    /// That region's own token.
    within: String,
}

impl PageToken {
    fn parse(token: &str) -> Result<Self, ApiError> {
        let read = || {
            let (index, rest) = token.split_once('~')?;
            let (region, within) = rest.split_once('~')?;
            Some(Self { index: index.parse().ok()?, region: region.parse().ok()?, within: within.to_owned() })
        };
        read().ok_or_else(|| foreign_page_token(token))
    }
}

/// One region's part of a page.
struct RegionPage {
    page: Option<Page<Value>>,
    /// Why the page is from a copy, or is missing.
    warning: Option<String>,
}

pub(super) async fn merge(routes: &Routes, mut region_request: RegionRequest) -> Answer {
    let size = region_request.take("page_size").map(|text| text.trim().parse()).transpose();
    let size =
        page_size(size.map_err(|_| ApiError::invalid("page_size: must be a whole number, 0 or more"))?);
    let token = region_request.take("page_token").filter(|token| !token.is_empty());
    let token = token.as_deref().map(PageToken::parse).transpose()?;
    let mut merged = MergedPage::default();
    let mut regions = routes.api.region_names();
    let mut ready = BTreeMap::new();
    let mut within = String::new();
    if let Some(token) = token {
        regions.retain(|region| *region >= token.region);
        within.extend(regions.contains(&token.region).then_some(token.within));
        merged.index = token.index;
    } else {
        // The first page asks all at once, which also gives each one's index, and tells of each that is stale.
        let parts =
            join_all(regions.iter().map(|region| page_of(routes, region, &region_request, size, "", 0)))
                .await;
        for (region, part) in regions.iter().zip(parts) {
            let part = part?;
            merged.index.0.extend(part.page.as_ref().map(|page| (region.clone(), page.index)));
            merged.warnings.extend(part.warning.clone().map(|warning| (region.clone(), warning)));
            ready.insert(region.clone(), part);
        }
    }
    for region in regions {
        let room = size - merged.items.len();
        let fits = |part: &RegionPage| part.page.as_ref().is_none_or(|page| page.items.len() <= room);
        let RegionPage { page, warning } = match ready.remove(&region).filter(fits) {
            Some(part) => part,
            None if room == 0 => {
                merged.next_page_token = Some(format!("{}~{region}~", merged.index));
                break;
            }
            None => {
                let index = merged.index.0.get(&region).copied().unwrap_or(0);
                page_of(routes, &region, &region_request, room, &std::mem::take(&mut within), index).await?
            }
        };
        merged.warnings.extend(warning.map(|warning| (region.clone(), warning)));
        let Some(Page { items, next_page_token, .. }) = page else { continue };
        merged.items.extend(items.into_iter().take(room).map(|item| in_region(item, &region)));
        if let Some(within) = next_page_token {
            merged.next_page_token = Some(format!("{}~{region}~{within}", merged.index));
            break;
        }
    }
    merged.stale = merged.warnings.keys().cloned().collect();
    ok(&merged)
}

fn in_region(mut item: Value, region: &RegionId) -> Value {
    if let Some(fields) = item.as_object_mut() {
        fields.insert("region".to_owned(), region.as_str().into());
    }
    item
}

/// An error is the caller's own, and any region would say the same. No item is older than `index`.
async fn page_of(
    routes: &Routes,
    region: &RegionId,
    region_request: &RegionRequest,
    size: usize,
    within: &str,
    index: u64,
) -> Result<RegionPage, ApiError> {
    let region_request = region_request.with("page_size", size).with("page_token", within);
    let refusal = match ask(routes, region, &region_request).await {
        Ok(page) => match serde_json::from_value(page) {
            Ok(page) => return Ok(RegionPage { page, warning: None }),
            Err(error) => {
                return Ok(RegionPage { page: None, warning: Some(format!("it is left out: {error}")) });
            }
        },
        Err(refusal) => refusal,
    };
    let copied = match refusal.code {
        ErrorCode::Invalid => return Err(refusal),
        ErrorCode::Unauthenticated | ErrorCode::Forbidden => Err(refusal),
        _ => from_copy(routes, region, region_request, index).await.map(|page| (page, refusal)),
    };
    Ok(match copied {
        Ok((page, why)) => RegionPage {
            page: Some(page),
            warning: Some(format!("it is read from a copy of its log: {why}")),
        },
        Err(why) => RegionPage { page: None, warning: Some(format!("it is left out: {why}")) },
    })
}

async fn from_copy(
    routes: &Routes,
    region: &RegionId,
    mut region_request: RegionRequest,
    index: u64,
) -> Result<Page<Value>, ApiError> {
    region_request.take("stale");
    let request = region_request.with("stale", true).to(region)?;
    let digest = digest(&region_request.headers)?;
    let answer = if *region == routes.api.region {
        routes.answer_as(routes.api.known_token(&digest)?, request).await
    } else {
        let replica = routes.api.replica_of(region).await?;
        let token = replica.token(&digest).await?;
        if replica.copied().index < index {
            return Err(region_unreachable(
                "the copy of its log is older than the first page: list again".to_owned(),
            ));
        }
        Routes::new(replica.api.clone()).answer_as(token, request).await
    };
    Ok(read_answer(answer.map_err(|refusal| refusal.0)?).await?.1)
}
