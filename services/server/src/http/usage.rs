//! `/v1/usage`

use axum::http::header::ACCEPT;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use sandfleet_events::{Timestamp, UsageQuery, UsageSummary};
use serde::Deserialize;

use super::answer::{Answer, ok, typed};
use super::parameters::{AsTenant, Stale};
use super::request::{Query, State, word};

/// CSV has no place for `gaps` and `is_abridged`, so this says that the answer has either.
const INCOMPLETE_HEADER: &str = "sandfleet-incomplete";

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Json,
    Csv,
}

/// Sum what was used in a period, by tenant, template or label
#[utoipa::path(get, path = "/v1/usage", operation_id = "sum_usage", tag = "tenants",
    params(AsTenant, Stale,
        ("from" = Option<Timestamp>, Query, description = "An RFC 3339 time. The default is all that is known."),
        ("to" = Option<Timestamp>, Query, description = "An RFC 3339 time. The default is now."),
        ("by" = Option<String>, Query, pattern = "^(tenant|template|label\\.[^=]+)$", description = "`tenant`, which is the default, `template` or `label.KEY`"),
        ("format" = Option<String>, Query, pattern = "^(json|csv)$", description = "`json` or `csv`. The default is `json`, unless `Accept` starts with `text/csv`.")),
    responses((status = 200, description = "One row for each key",
        content((UsageSummary = "application/json"), (String = "text/csv")))))]
pub(super) async fn sum(api: State, mut query: Query, headers: HeaderMap) -> Answer {
    let mut wanted = UsageQuery::default();
    wanted.from = query.take("from")?;
    wanted.to = query.take("to")?;
    wanted.by = query.take("by")?.unwrap_or_default();
    let accepted = headers.get(ACCEPT).and_then(|value| value.as_bytes().get(..8));
    let format = match query.text("format")? {
        Some(text) => word("format", &text)?,
        None if accepted.is_some_and(|kind| kind.eq_ignore_ascii_case(b"text/csv")) => Format::Csv,
        None => Format::Json,
    };
    let summary =
        api.sum_usage(query.tenant.clone(), query.token.tenant.is_some(), wanted, query.finish()?).await?;
    let Format::Csv = format else { return ok(&summary) };
    let mut response = typed(StatusCode::OK, "text/csv; charset=utf-8", summary.to_csv().into());
    if summary.is_abridged || !summary.gaps.is_empty() {
        response.headers_mut().insert(INCOMPLETE_HEADER, HeaderValue::from_static("true"));
    }
    Ok(response)
}
