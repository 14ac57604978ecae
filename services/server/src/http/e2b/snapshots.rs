//! Snapshots, which are templates of the caller's tenant, and forks.

use axum::body::Body;
use axum::http::{Method, StatusCode};
use sandfleet_events::{
    ApiError, Fork, Forked, Forks, Saved, Template, TemplateId, TemplateKey, TenantId, Uid,
};
use sandfleet_model::{SandboxRecord, View};
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::{Call, finish};
use super::failure::{Failure, Outcome};
use super::listing::{page, page_size};
use super::shapes;
use super::starting::{BRIEFLY, start_all};
use super::timeouts::ttl_of;
use crate::http::answer::json;
use crate::http::request::{Query, read_json};
use crate::state::Freshness;

fn shown(snapshot: &Template) -> Value {
    json!({"snapshotID": snapshot.name, "names": [snapshot.name]})
}

/// E2B's copies have memory by default.
fn can_keep_memory(source: &SandboxRecord) -> bool {
    match source.checkpoint() {
        Some(checkpoint) => checkpoint.keeps() == Saved::Memory,
        None => source.saves().is_some_and(|saves| saves.keeps == Saved::Memory),
    }
}

pub(super) async fn take(call: &Call, id: &str, body: Body) -> Outcome {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct NewSnapshot {
        name: Option<TemplateId>,
        memory: Option<bool>,
    }
    call.may(Method::POST, "sandboxes")?;
    let NewSnapshot { name, memory } = read_json(body).await?;
    let source = call.live(id).await?;
    let sandbox = source.show();
    let name = match (name, call.repeatable_name(&format!("snapshot {}", sandbox.uid))) {
        (Some(name), _) => name,
        (None, None) => format!("snapshot-{}", Uid(rand::random())).parse()?,
        (None, Some(name)) => {
            let key = TemplateKey { name: name.parse()?, tenant: Some(call.tenant.clone()) };
            if let Ok(earlier) = call.api().view.template_at(&key) {
                return Ok(json(StatusCode::CREATED, &shown(&earlier)));
            }
            key.name
        }
    };
    let mut wanted = sandfleet_events::NewSnapshot::new(Some(name));
    wanted.memory = memory.unwrap_or_else(|| can_keep_memory(&source)).then_some(true);
    Ok(json(StatusCode::CREATED, &shown(&call.act_on(&sandbox, "snapshot", &wanted).await?)))
}

/// In the order of their names.
fn templates_of(view: &View, tenant: &TenantId) -> Result<Vec<Template>, ApiError> {
    let mut templates = Vec::new();
    let mut token = None;
    loop {
        let page = view.list_templates(Some(tenant), None, token.as_deref())?;
        templates.extend(page.items.into_iter().filter(|template| template.tenant.as_ref() == Some(tenant)));
        token = page.next_page_token;
        if token.is_none() {
            return Ok(templates);
        }
    }
}

pub(super) async fn list(call: &Call, mut query: Query) -> Outcome {
    call.may(Method::GET, "templates")?;
    let name = query.text("name")?;
    let after = query.text("nextToken")?;
    let size = page_size(&mut query)?;
    let source = match query.text("sandboxID")? {
        Some(id) => Some(call.find(&id).await?.map_or(id, |sandbox| sandbox.key.id.to_string())),
        None => None,
    };
    finish(&query)?;
    let tenant = call.tenant.clone();
    let templates = call.api().scan(Freshness::Fresh, move |view| templates_of(view, &tenant)).await??;
    let found = templates.iter().filter(|template| {
        let is_from_source = |origin: &str| source.as_deref().is_none_or(|source| source == origin);
        template.snapshot_of.as_ref().is_some_and(|origin| is_from_source(origin.as_str()))
            && name.as_deref().is_none_or(|name| name == template.name.as_str())
            && after.as_deref() < Some(template.name.as_str())
    });
    page(found.take(size + 1).map(|snapshot| (snapshot.name.to_string(), shown(snapshot))).collect(), size)
}

pub(super) async fn fork(call: &Call, id: &str, body: Body) -> Outcome {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct NewForks {
        count: Option<u32>,
        timeout: Option<u64>,
    }
    let NewForks { count, timeout } = read_json(body).await?;
    let record = call.live(id).await?;
    let source = record.show();
    let signer = call.signer().await?;
    let caller = call.clone();
    let mut wanted = Fork::new(count, Some(ttl_of(call, &source.spec.pool, timeout)?));
    wanted.memory = can_keep_memory(&record).then_some(true);
    wanted.id = call.repeatable_name(&format!("fork {}", source.uid)).map(|id| id.parse()).transpose()?;
    let claiming = async move {
        let Forks { items, .. } = caller.act_on(&source, &format!("fork?{BRIEFLY}"), &wanted).await?;
        let claims = items.into_iter().map(|item| match item {
            Forked::Sandbox(sandbox) => Ok(*sandbox),
            Forked::Error(error) => Err(error),
            _ => Err(ApiError::invalid("the copy is of a later release: upgrade this server")),
        });
        Ok(claims.collect())
    };
    let results = start_all(call, claiming).await?.into_iter().map(|copy| match copy {
        Ok(sandbox) => json!({"sandbox": shapes::handle(&sandbox, &signer, &call.domain)}),
        Err(error) => json!({"error": Failure::from(error).body()}),
    });
    Ok(json(StatusCode::CREATED, &results.collect::<Vec<_>>()))
}
