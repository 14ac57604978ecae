//! Which steps a build may take, and how many builds and cached steps there may be.

use std::sync::Arc;

use sandfleet_events::{
    ApiError, BuildFailure, BuildId, BuildJob, BuildTotals, ErrorCode, OperatorChange, Template, TenantId,
};

use super::templates::save_template;
use crate::state::builds::{BuildCommand, BuildEnd, Builds, Surplus, TenantBuilds, upload_key};
use crate::state::controls::Controls;
use crate::state::jobs::JOBS_REVISION;
use crate::view::View;

/// Each for one tenant, and then for the region. A tenant may have no more than are still free.
const MAX_ACTIVE: [usize; 2] = [32, 512];
/// The leader prunes far below these, so only a flood or a very large region meets them.
const MAX_RECORDS: [usize; 2] = [1000, 100_000];
const MAX_ENTRIES: [usize; 2] = [3000, 200_000];

pub(super) fn decide_build(
    controls: &Controls,
    view: &View,
    command: BuildCommand,
) -> Result<Vec<OperatorChange>, ApiError> {
    if view.revision() < JOBS_REVISION {
        return Err(ApiError::conflict(
            "the log has no builds or tags at revision 1: finish the upgrade first",
        ));
    }
    let builds = &*controls.assets.builds;
    Ok(match command {
        BuildCommand::Create { build, job } => {
            let tenant = &build.tenant;
            check_count(
                builds,
                tenant,
                |own| own.active().count(),
                MAX_ACTIVE,
                "builds under way: cancel one",
            )?;
            check_count(
                builds,
                tenant,
                |own| own.records.len(),
                MAX_RECORDS,
                "recent builds: try again later",
            )?;
            let started = job.map(|job| start(builds, tenant.clone(), build.id, job)).transpose()?;
            [OperatorChange::BuildCreated { build }].into_iter().chain(started).collect()
        }
        BuildCommand::Start { tenant, build, job } => {
            let record = builds.get(&tenant, build)?;
            match &record.job {
                Some(present) if present.plan == job.plan => Vec::new(),
                None if !record.build.state.has_ended() => vec![start(builds, tenant, build, job)?],
                _ => {
                    let state = record.build.state;
                    return Err(ApiError::conflict(format!(
                        "build {build} is {state} already: create another"
                    )));
                }
            }
        }
        BuildCommand::Resume { tenant, build } => {
            let is_running = builds.get(&tenant, build)?.job.is_some();
            Vec::from_iter(is_running.then_some(OperatorChange::BuildResumed { tenant, build }))
        }
        BuildCommand::Cancel { tenant, build } => {
            let record = builds.get(&tenant, build)?;
            match &record.job {
                _ if record.is_cancelled || record.build.state.has_ended() => Vec::new(),
                // Its runner ends it, once its sandboxes are released.
                Some(_) => vec![OperatorChange::BuildCancelled { tenant, build }],
                None => {
                    let mut failure = BuildFailure::default();
                    failure.step = "base".to_owned();
                    failure.message = "it was cancelled, or got no plan within an hour".to_owned();
                    let (failure, totals) = (Some(failure), BuildTotals::default());
                    vec![OperatorChange::BuildEnded { tenant, build, failure, totals, used: Vec::new() }]
                }
            }
        }
        BuildCommand::Cache { tenant, key, entry } => {
            check_count(
                builds,
                &tenant,
                |own| own.cache.len(),
                MAX_ENTRIES,
                "entries in the cache: clear it",
            )?;
            vec![OperatorChange::BuildCached { tenant, key, entry }]
        }
        BuildCommand::End { tenant, build, end: BuildEnd { outcome, totals, used } } => {
            let record = builds.get(&tenant, build)?;
            let (saved, failure) = match outcome {
                _ if record.job.is_none() => return Ok(Vec::new()),
                Ok(_) if record.is_cancelled => return Err(ApiError::conflict("it was cancelled")),
                Ok(templates) => (save_all(controls, view, templates)?, None),
                Err(failure) => (Vec::new(), Some(failure)),
            };
            saved
                .into_iter()
                .chain([OperatorChange::BuildEnded { tenant, build, failure, totals, used }])
                .collect()
        }
        BuildCommand::Prune { tenant, surplus: Surplus { builds: ended, mut keys } } => {
            let needed = builds.tenants.get(&tenant).map(|own| own.needed_uploads()).unwrap_or_default();
            keys.retain(|key| !needed.contains(key));
            let has_any = !ended.is_empty() || !keys.is_empty();
            Vec::from_iter(has_any.then_some(OperatorChange::BuildsPruned { tenant, builds: ended, keys }))
        }
        BuildCommand::SaveTags(templates) => save_all(controls, view, templates)?,
    })
}

fn start(
    builds: &Builds,
    tenant: TenantId,
    build: BuildId,
    job: BuildJob,
) -> Result<OperatorChange, ApiError> {
    if let Some(hash) = job.plan.files().find(|&hash| builds.cached(&tenant, upload_key(hash)).is_none()) {
        return Err(ApiError::invalid(format!(
            "files: tenant {tenant} has uploaded none as {hash}: PUT them to /v1/build-files first"
        )));
    }
    Ok(OperatorChange::BuildStarted { tenant, build, data: Arc::new(job) })
}

fn save_all(
    controls: &Controls,
    view: &View,
    templates: Vec<Template>,
) -> Result<Vec<OperatorChange>, ApiError> {
    let save = |template: Template| {
        view.check_is_kept(template.checkpoint.as_ref())?;
        save_template(controls, template)
    };
    templates.into_iter().map(save).collect()
}

fn check_count(
    builds: &Builds,
    tenant: &TenantId,
    count: impl Fn(&TenantBuilds) -> usize,
    [most_owned, most]: [usize; 2],
    what_and_fix: &str,
) -> Result<(), ApiError> {
    let owned = builds.tenants.get(tenant).map_or(0, |own| count(own));
    let all: usize = builds.tenants.values().map(|own| count(own)).sum();
    let message = match () {
        () if owned >= most_owned => format!("tenant {tenant} has {owned} {what_and_fix}"),
        () if owned + all >= most => {
            format!("the region has {all}, and tenant {tenant} {owned} {what_and_fix}")
        }
        () => return Ok(()),
    };
    Err(ApiError::new(ErrorCode::Quota, message))
}
