//! What a SandboxClaim asks for, by way of its warm pool and that pool's template.

use sandfleet_events::{ApiError, ManifestClaim, ManifestKind, excerpt};
use serde_json::{Map, Value, json};

use super::document::{Problem, annotation, id_for};
use super::fields::{Faults, Fields};
use super::lease::TTL_ANNOTATION;
use super::manifests;
use super::pod::{self, NETWORK_ANNOTATION, POOL_ANNOTATION};
use crate::fleet::Fleet;
use crate::kind::Kind;
use crate::status::Status;

const TEMPLATE_ANNOTATION: &str = "agents.x-k8s.io/sandbox-template-ref";
const ENV_REJECTED: &str = "EnvVarsInjectionRejected";

pub struct Resolved {
    pub sandbox: Value,
    pub wanted: ManifestClaim,
}

pub fn check(name: &str, claim: &Value) -> Result<(), Status> {
    let faults = Faults::default();
    pod::refuse_unknown_annotations(claim, &faults);
    for own in
        [NETWORK_ANNOTATION, POOL_ANNOTATION].into_iter().filter(|own| annotation(claim, own).is_some())
    {
        faults.add(format!("metadata.annotations[{own}]"), "is the template's to say: put it there");
    }
    {
        let spec = Fields::new("spec".to_owned(), &claim["spec"], &faults);
        spec.object("warmPoolRef").required_text("name");
        spec.never("volumeClaimTemplates", "create a sandfleet volume, and name it in the template");
        spec.accept(&["env", "additionalPodMetadata"]);
        let lifecycle = spec.object("lifecycle");
        lifecycle.accept(&["shutdownTime", "shutdownPolicy"]);
        lifecycle.number("ttlSecondsAfterFinished", i32::MAX.unsigned_abs());
    }
    faults.check(Kind::Claim, name)
}

/// A warm pool's template, with its name. The error says that there is none.
pub async fn template_of(fleet: &Fleet, pool: &Value) -> Result<Result<(String, Value), Problem>, ApiError> {
    let name = pool["spec"]["sandboxTemplateRef"]["name"].as_str().unwrap_or_default();
    let record = manifests::find(fleet, ManifestKind::Template, name).await?;
    record.iter().try_for_each(|record| record.check_is_whole())?;
    let missing = || Problem::new("TemplateNotFound", format!("SandboxTemplate {} not found", excerpt(name)));
    Ok(record
        .and_then(|record| record.document.object)
        .map(|template| (name.to_owned(), template))
        .ok_or_else(missing))
}

/// A problem is no reason to refuse the claim, since its pool or template may yet come or change.
pub async fn resolve(
    fleet: &Fleet,
    name: &str,
    claim: &Value,
) -> Result<Result<Resolved, Problem>, ApiError> {
    let pool_name = claim["spec"]["warmPoolRef"]["name"].as_str().unwrap_or_default();
    let pool = manifests::find(fleet, ManifestKind::WarmPool, pool_name).await?;
    let Some(pool) = pool.and_then(|record| record.document.object) else {
        return Ok(Err(Problem::new(
            "WarmPoolNotFound",
            format!("SandboxWarmPool {} not found", excerpt(pool_name)),
        )));
    };
    let namespace = fleet.tenant().map_or("", |tenant| tenant.as_str());
    Ok(template_of(fleet, &pool).await?.and_then(|(template_name, mut template)| {
        let invalid = |status: Status| Problem::new("InvalidConfiguration", status.message);
        // This shows that the template has the shape which the next steps change.
        pod::claim_for(Kind::Template, name, namespace, &template).map_err(invalid)?;
        add_env(claim, &mut template)?;
        add_pod_metadata(claim, &mut template["spec"]["podTemplate"])?;
        template["metadata"]["labels"] = claim["metadata"]["labels"].clone();
        let mut wanted = pod::claim_for(Kind::Template, name, namespace, &template).map_err(invalid)?;
        wanted.warm_pool = Some(id_for(pool_name));
        let inherited = [NETWORK_ANNOTATION, POOL_ANNOTATION, TTL_ANNOTATION];
        let inherited = inherited.into_iter().filter_map(|own| Some((own, annotation(&template, own)?)));
        let annotations = inherited.chain([(TEMPLATE_ANNOTATION, template_name.as_str())]);
        let annotations: Map<_, _> =
            annotations.map(|(name, value)| (name.to_owned(), value.into())).collect();
        let mut sandbox = json!({
            "metadata": {"annotations": annotations, "generation": 1},
            "spec": {"podTemplate": template["spec"]["podTemplate"]},
        });
        if claim["metadata"]["labels"].is_object() {
            sandbox["metadata"]["labels"] = claim["metadata"]["labels"].clone();
        }
        Ok(Resolved { sandbox, wanted })
    }))
}

fn add_env(claim: &Value, template: &mut Value) -> Result<(), Problem> {
    let Some(added) = claim["spec"]["env"].as_array().filter(|added| !added.is_empty()) else {
        return Ok(());
    };
    let policy = template["spec"]["envVarsInjectionPolicy"].as_str().unwrap_or("Disallowed").to_owned();
    if policy == "Disallowed" {
        let message =
            "the template takes no env from claims: set its envVarsInjectionPolicy to Allowed or Overrides";
        return Err(Problem::new(ENV_REJECTED, message));
    }
    let container = &mut template["spec"]["podTemplate"]["spec"]["containers"][0];
    let mut env = container["env"].as_array().cloned().unwrap_or_default();
    let own_name = |variable: &Value| variable["name"].as_str().unwrap_or_default().to_owned();
    let places: std::collections::HashMap<_, _> = env.iter().map(own_name).zip(0usize..).collect();
    for variable in added {
        let name = own_name(variable);
        if variable["containerName"]
            .as_str()
            .is_some_and(|target| !target.is_empty() && container["name"] != target)
        {
            return Err(Problem::new(
                ENV_REJECTED,
                format!("{} is for a container that the template lacks", excerpt(&name)),
            ));
        }
        let variable = json!({"name": name, "value": variable["value"]});
        match places.get(&name) {
            None => env.push(variable),
            Some(&place) if policy == "Overrides" => env[place] = variable,
            Some(_) => {
                let message = format!(
                    "the template sets {}: set its envVarsInjectionPolicy to Overrides",
                    excerpt(&name)
                );
                return Err(Problem::new(ENV_REJECTED, message));
            }
        }
    }
    container["env"] = env.into();
    Ok(())
}

fn add_pod_metadata(claim: &Value, pod: &mut Value) -> Result<(), Problem> {
    for field in ["labels", "annotations"] {
        for (key, value) in claim["spec"]["additionalPodMetadata"][field].as_object().into_iter().flatten() {
            let own = &mut pod["metadata"][field][key];
            if !own.is_null() && own != value {
                let message =
                    format!("the template has another value for {} in its Pod's {field}", excerpt(key));
                return Err(Problem::new("InvalidMetadata", message));
            }
            *own = value.clone();
        }
    }
    Ok(())
}
