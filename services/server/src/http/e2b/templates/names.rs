//! Lists, finds, tags and deletes templates. What E2B calls one template is here one for each of its tags.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Body;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use sandfleet_events::{ApiError, ErrorCode, NewTags, Page, Template, TemplateId, TemplateKey, TenantId};
use sandfleet_guest_protocol::Empty;
use sandfleet_model::View;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::builds::status_of;
use super::ids::{build_of, name_in, uuid_of};
use crate::http::answer::json;
use crate::http::e2b::call::{Call, finish};
use crate::http::e2b::failure::Outcome;
use crate::http::e2b::listing::{page, page_size};
use crate::http::e2b::shapes::{BASE_TEMPLATE, ENVD_VERSION};
use crate::http::request::{Query, read_json};
use crate::state::Freshness;

/// By name. Snapshots have a list of their own.
fn templates_of(view: &View, tenant: &TenantId) -> Result<BTreeMap<TemplateId, Vec<Template>>, ApiError> {
    let mut names = BTreeMap::<_, Vec<_>>::new();
    let mut token = None;
    loop {
        let page = view.list_templates(Some(tenant), None, token.as_deref())?;
        for template in
            page.items.into_iter().filter(|found| found.snapshot_of.is_none() || found.build.is_some())
        {
            names.entry(template.name.untagged()).or_default().push(template);
        }
        token = page.next_page_token;
        if token.is_none() {
            return Ok(names);
        }
    }
}

/// As its tag `default`, or else its newest.
fn listed(name: &TemplateId, tags: &[Template]) -> Option<Value> {
    let main = tags.iter().max_by_key(|tag| (!tag.name.has_tag(), tag.tenant.is_some(), tag.created_at))?;
    let times = || tags.iter().map(|tag| tag.created_at);
    let builds: std::collections::BTreeSet<_> = tags.iter().map(build_of).collect();
    Some(json!({
        "templateID": name,
        "buildID": build_of(main),
        "buildStatus": "ready",
        "buildCount": builds.len(),
        "aliases": [name],
        "names": [name],
        "public": main.tenant.is_none(),
        "cpuCount": main.settings.cpu_millis.div_ceil(1000),
        "memoryMB": main.settings.memory_mib,
        "diskSizeMB": main.settings.disk_mib,
        "envdVersion": ENVD_VERSION,
        "createdAt": times().min(),
        "updatedAt": times().max(),
        "createdBy": null,
        "lastSpawnedAt": null,
        "spawnCount": 0,
    }))
}

pub(super) async fn list(call: &Call, mut query: Query, is_paged: bool) -> Outcome {
    call.may(Method::GET, "templates")?;
    // The key says whose they are.
    query.text("teamID")?;
    let (after, size) = match is_paged {
        true => (query.text("nextToken")?, page_size(&mut query)?),
        false => (None, usize::MAX),
    };
    finish(&query)?;
    let tenant = call.tenant.clone();
    let names = call.api().scan(Freshness::Fresh, move |view| templates_of(view, &tenant)).await??;
    let rest = names.iter().filter(|(name, _)| after.as_deref() < Some(name.as_str()));
    let found = rest.filter_map(|(name, tags)| Some((name.to_string(), listed(name, tags)?)));
    page(found.take(size.saturating_add(1)).collect(), size)
}

/// Of the tenant's own template, or else of the shared one. With a tag in `name`, only that.
async fn tags_of(call: &Call, name: &TemplateId) -> Result<Vec<Arc<Template>>, ApiError> {
    call.may(Method::GET, "templates")?;
    let view = call.api().read(Freshness::Fresh).await?;
    let of_owner = |tenant| view.template_tags(&TemplateKey { name: name.clone(), tenant });
    let found = [Some(call.tenant.clone()), None].into_iter().map(of_owner).find(|tags| !tags.is_empty());
    match found.filter(|_| !name.has_tag()) {
        Some(tags) => Ok(tags),
        None => Ok(vec![view.template(&call.tenant, name)?]),
    }
}

/// With the tenant's builds of that name, newest first.
pub(super) async fn show(call: &Call, name: &str, mut query: Query) -> Outcome {
    let (token, size) = (query.text("nextToken")?, page_size(&mut query)?);
    finish(&query)?;
    let name = name_in(name)?.untagged();
    let tags: Vec<_> = tags_of(call, &name).await?.into_iter().map(Arc::unwrap_or_clone).collect();
    let found =
        call.api().view.list_builds(Some(&call.tenant), Some(&name), Some(size as u64), token.as_deref())?;
    let mut builds = Vec::new();
    for build in &found.items {
        let made = tags.iter().find(|tag| tag.build == Some(build.id)).or(tags.first());
        let settings = build.settings_over(&made.map(|tag| tag.settings.clone()).unwrap_or_default())?;
        let mut shown = json!({
            "buildID": uuid_of(build.id),
            "status": status_of(build),
            "createdAt": build.created_at,
            "updatedAt": build.ended_at.or(build.started_at).unwrap_or(build.created_at),
            "cpuCount": settings.cpu_millis.div_ceil(1000),
            "memoryMB": settings.memory_mib,
            "diskSizeMB": settings.disk_mib,
            "envdVersion": ENVD_VERSION,
        });
        if let Some(ended_at) = build.ended_at {
            shown["finishedAt"] = json!(ended_at);
        }
        builds.push(shown);
    }
    let mut shown = listed(&name, &tags).unwrap_or_default();
    shown["builds"] = builds.into();
    let mut response = json(StatusCode::OK, &shown);
    if let Some(token) = found.next_page_token.and_then(|token| token.parse().ok()) {
        response.headers_mut().insert("x-next-token", token);
    }
    Ok(response)
}

pub(super) async fn find(call: &Call, name: &str) -> Outcome {
    let name = name_in(name)?;
    let is_public = match tags_of(call, &name).await {
        Err(error) if error.code == ErrorCode::NotFound && name.as_str() == BASE_TEMPLATE => true,
        tags => tags?.iter().all(|tag| tag.tenant.is_none()),
    };
    Ok(json(StatusCode::OK, &json!({"templateID": name.untagged(), "public": is_public})))
}

pub(super) async fn tags(call: &Call, name: &str) -> Outcome {
    let tags = tags_of(call, &name_in(name)?.untagged()).await?;
    let shown = |tag: &Arc<Template>| json!({"tag": tag.name.tag(), "buildID": build_of(tag), "createdAt": tag.created_at});
    Ok(json(StatusCode::OK, &tags.iter().map(shown).collect::<Vec<_>>()))
}

pub(super) async fn assign_tags(call: &Call, body: Body) -> Outcome {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Assignment {
        target: TemplateId,
        tags: Vec<String>,
    }
    let Assignment { target, tags } = read_json(body).await?;
    let path = format!("templates/{target}/tags?tenant={}", call.tenant);
    let Page::<Template> { items, .. } = call.native(Method::POST, &path, &NewTags::new(tags)).await?;
    let tags: Vec<_> = items.iter().map(|tagged| tagged.name.tag()).collect();
    Ok(json(StatusCode::CREATED, &json!({"buildID": items.first().map(build_of), "tags": tags})))
}

/// This never reaches a shared template. It is `not_found` only if none of them is there.
async fn delete_all(call: &Call, names: Vec<TemplateId>) -> Outcome {
    let mut missing = None;
    let mut has_deleted = false;
    for name in names {
        let path = format!("templates/{name}?tenant={}", call.tenant);
        match call.native::<IgnoredAny>(Method::DELETE, &path, &Empty {}).await {
            Ok(_) => has_deleted = true,
            Err(error) if error.code == ErrorCode::NotFound => missing = Some(error),
            Err(error) => return Err(error.into()),
        }
    }
    missing
        .filter(|_| !has_deleted)
        .map_or(Ok(StatusCode::NO_CONTENT.into_response()), |error| Err(error.into()))
}

pub(super) async fn remove_tags(call: &Call, body: Body) -> Outcome {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Removal {
        name: TemplateId,
        tags: Vec<String>,
    }
    let Removal { name, tags } = read_json(body).await?;
    delete_all(call, NewTags::new(tags).names_for(&name)?).await
}

/// With every tag, unless it names one.
pub(super) async fn delete(call: &Call, text: &str, query: Query) -> Outcome {
    finish(&query)?;
    let name = name_in(text)?;
    let names = match text.contains(':') {
        true => vec![name],
        false => tags_of(call, &name).await?.iter().map(|tag| tag.name.clone()).collect(),
    };
    delete_all(call, names).await
}
