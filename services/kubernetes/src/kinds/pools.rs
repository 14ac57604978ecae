//! SandboxTemplates, and the SandboxWarmPools that keep their sandboxes warm.

use sandfleet_events::{ApiError, ErrorCode, ManifestKind, ManifestWrite, WarmCounts, WarmRequest};
use serde_json::Value;

use super::document::{Document, Problem, Record, Stock, generation_of, manifest_kind, name_of, to_keep};
use super::fields::{Faults, Fields, first_difference};
use super::lease::Lease;
use super::{claims, manifests, pod, render};
use crate::fleet::Fleet;
use crate::kind::Kind;
use crate::status::Status;

const MAX_REPLICAS: u32 = 1000;

/// Creates the object, or replaces that of `present`.
pub async fn save(
    fleet: &Fleet,
    kind: Kind,
    present: Option<Record>,
    object: Value,
    is_dry_run: bool,
) -> Result<Value, Status> {
    let name = name_of(&object).to_owned();
    let before = present.as_ref().and_then(|record| record.document.object.as_ref());
    let after = to_keep(object, before);
    let mut warm = None;
    if kind == Kind::Template {
        check_template(&name, before, &after)?;
    } else {
        check_pool(&name, &after)?;
        let is_changed = before.is_none_or(|before| before["spec"] != after["spec"]);
        if is_changed {
            warm = request_of(fleet, &after).await?.ok().flatten();
        }
    }
    let mut document = present.as_ref().map(|record| record.document.clone()).unwrap_or_default();
    document.object = Some(after);
    let cas = present.as_ref().map_or(0, |record| record.manifest.modify_index);
    let write = ManifestWrite { warm, is_dry_run, ..document.to_write(&name, cas) };
    let saved = manifests::save(fleet, manifest_kind(kind), &write).await;
    let record = match (saved.map_err(|error| manifests::refusal(kind, &write, error))?, present) {
        (Some(saved), _) => saved,
        (None, Some(present)) => Record { document, ..present },
        (None, None) => render::unsaved(fleet, kind, &name, document),
    };
    render::object(&record, kind).ok_or_else(|| Status::not_found(kind, &name))
}

fn check_template(name: &str, before: Option<&Value>, after: &Value) -> Result<(), Status> {
    Lease::of(Kind::Template, after)?;
    pod::claim_for(Kind::Template, name, "", after)?;
    // Upstream's would reach the sandboxes that run already, and whoever tightens a policy counts on that.
    let changed = before.and_then(|before| {
        let differs = |field: &str| {
            first_difference(&format!("spec.{field}"), &policy(before, field), &policy(after, field))
        };
        differs("networkPolicyManagement").or_else(|| differs("networkPolicy"))
    });
    match changed {
        Some(path) => {
            let why = "a change would not reach the sandboxes that run: create another template, and have the pool name it";
            Err(Status::invalid(Kind::Template, name, &path, why))
        }
        None => Ok(()),
    }
}

/// In a form that tells an empty policy, which closes everything, from none.
fn policy(template: &Value, field: &str) -> Value {
    match &template["spec"][field] {
        Value::Object(rules) if rules.values().all(|list| list.as_array().is_none_or(Vec::is_empty)) => {
            "closed".into()
        }
        Value::String(word) if word == "Managed" => Value::Null,
        other => other.clone(),
    }
}

fn check_pool(name: &str, pool: &Value) -> Result<(), Status> {
    let faults = Faults::default();
    {
        let spec = Fields::new("spec".to_owned(), &pool["spec"], &faults);
        spec.number("replicas", MAX_REPLICAS);
        spec.object("sandboxTemplateRef").required_text("name");
        // A warm sandbox has run nothing, so replacing it at once serves either strategy.
        spec.accept(&["updateStrategy"]);
    }
    faults.check(Kind::WarmPool, name)
}

pub fn replicas_of(pool: &Value) -> u32 {
    pool["spec"]["replicas"].as_u64().map_or(1, |count| count.try_into().unwrap_or(u32::MAX))
}

/// None if the pool is to keep no sandbox.
async fn request_of(fleet: &Fleet, pool: &Value) -> Result<Result<Option<WarmRequest>, Problem>, ApiError> {
    Ok(claims::template_of(fleet, pool).await?.and_then(|(name, template)| {
        let wanted = pod::claim_for(Kind::Template, &name, "", &template)
            .map_err(|status| Problem::passing(status.message))?;
        let request = WarmRequest {
            count: replicas_of(pool),
            image: wanted.image,
            needs: wanted.needs,
            cpu_millis: wanted.claim.cpu_millis,
            memory_mib: wanted.claim.memory_mib,
            pool: wanted.claim.pool.unwrap_or_default(),
        };
        Ok((request.count > 0).then_some(request))
    }))
}

/// Has the fleet keep what the pool asks for, and notes how far it has got. Gives what is in the way.
pub async fn refresh(fleet: &Fleet, record: &Record) -> Result<Option<Problem>, ApiError> {
    let Some(pool) = &record.document.object else { return Ok(None) };
    let kept = match request_of(fleet, pool).await? {
        Ok(request) => match manifests::keep_warm(fleet, &record.manifest, request.as_ref()).await {
            Ok(counts) => Ok(counts),
            Err(error) if error.code == ErrorCode::Pulling => Err(Problem::passing(error.message)),
            Err(error) if error.code == ErrorCode::Conflict || error.code.is_transient() => {
                return Err(error);
            }
            Err(error) => Err(Problem::new("ReconcilerError", error.message)),
        },
        Err(problem) => Err(problem),
    };
    // Those of an earlier template are of no use to its claims.
    if kept.is_err() {
        manifests::keep_warm(fleet, &record.manifest, None).await?;
    }
    let stock = Stock {
        generation: generation_of(pool),
        counts: kept.as_ref().map_or(WarmCounts::default(), |counts| *counts),
    };
    let document = Document { stock: Some(stock), problem: kept.err(), ..record.document.clone() };
    if document != record.document {
        record.check_is_whole()?;
        manifests::save(fleet, ManifestKind::WarmPool, &record.write_of(&document)).await?;
    }
    Ok(document.problem)
}
