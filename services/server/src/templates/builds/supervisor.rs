//! The leader runs every build that the log has under way, and drops what tenants are to keep no longer.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{ApiError, BuildId, BuildState, TenantId};
use sandfleet_model::{BuildCommand, Caller, PLAN_TIMEOUT, Surplus};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::Instrument;

use super::runner::attempt;
use crate::errors::try_again;
use crate::state::Api;

const RESUME_DELAY: Duration = Duration::from_secs(1);
/// A start whose caller has hung up wakes nobody.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const PRUNE_INTERVAL: Duration = Duration::from_secs(5);
/// The cache takes at most this part of what its tenant may store, so that pauses and snapshots find room.
const CACHE_SHARE: u64 = 4;

/// For one term. The attempts end with it.
pub(in crate::templates) async fn supervise(api: &Arc<Api>) -> Infallible {
    tokio::select! {
        never = keep_running(api) => never,
        never = keep_pruning(api) => never,
    }
}

fn building(api: &Api) -> Vec<(TenantId, BuildId)> {
    let builds = api.view.builds();
    let running = builds.active().filter(|record| record.job.is_some());
    running.map(|record| (record.build.tenant.clone(), record.build.id)).collect()
}

async fn keep_running(api: &Arc<Api>) -> Infallible {
    let mut inherited: HashSet<_> = building(api).into_iter().map(|(_, id)| id).collect();
    let mut running = HashSet::new();
    let mut tasks = JoinSet::new();
    loop {
        for (tenant, id) in building(api) {
            if running.insert(id) {
                let span = tracing::info_span!("build", build = %id, %tenant);
                tasks.spawn(run_to_end(Arc::clone(api), tenant, id, inherited.remove(&id)).instrument(span));
            }
        }
        tokio::select! {
            Some(Ok(id)) = tasks.join_next() => drop(running.remove(&id)),
            () = api.builds.wanted.notified() => {}
            () = sleep(LOOK_INTERVAL) => {}
        }
    }
}

async fn run_to_end(api: Arc<Api>, tenant: TenantId, id: BuildId, mut is_resumed: bool) -> BuildId {
    loop {
        if let Err(error) = attempt(Arc::clone(&api), tenant.clone(), id, is_resumed).await {
            tracing::debug!("an attempt at a build has failed: {error}");
        }
        if !api.view.builds().get(&tenant, id).is_ok_and(|record| record.job.is_some()) {
            return id;
        }
        is_resumed = true;
        sleep(RESUME_DELAY).await;
    }
}

async fn keep_pruning(api: &Api) -> Infallible {
    // The builds that there were when the logs were last looked through.
    let mut swept: Option<HashSet<BuildId>> = None;
    loop {
        sleep(PRUNE_INTERVAL).await;
        if let Err(error) = prune(api).await {
            tracing::debug!("could not prune builds: {error}");
        }
        let known = known_builds(api);
        if swept.as_ref() == Some(&known) {
            continue;
        }
        match delete_unnamed_logs(api).await {
            Ok(()) => swept = Some(known),
            Err(error) => tracing::debug!("could not delete the logs of builds: {error}"),
        }
    }
}

fn known_builds(api: &Api) -> HashSet<BuildId> {
    api.view.builds().tenants.values().flat_map(|own| own.records.keys().copied()).collect()
}

async fn prune(api: &Api) -> Result<(), ApiError> {
    let (builds, now) = (api.view.builds(), crate::clock::now());
    let usual_mib = api.blobs.config()?.limits.max_tenant_mib(api.bucket_for_uploads().is_some());
    let mut commands = Vec::new();
    for (tenant, own) in &builds.tenants {
        let mib = api.view.limits_of(tenant).and_then(|limits| limits.max_stored_mib).unwrap_or(usual_mib);
        let surplus = own.surplus(now, mib.saturating_mul(1 << 20) / CACHE_SHARE);
        if surplus != Surplus::default() {
            commands.push(BuildCommand::Prune { tenant: tenant.clone(), surplus });
        }
        for build in own.active().map(|record| &record.build) {
            if build.state == BuildState::Waiting && now.since(build.created_at) > PLAN_TIMEOUT {
                commands.push(BuildCommand::Cancel { tenant: tenant.clone(), build: build.id });
            }
        }
    }
    for command in commands {
        api.control_builds(&Caller::default(), command).await?;
    }
    Ok(())
}

/// A build is logged before its log is stored, so the logs are listed first.
async fn delete_unnamed_logs(api: &Api) -> Result<(), ApiError> {
    let bus = &api.link()?.bulk;
    let mut unnamed = bus.builds_with_logs().await.map_err(try_again)?;
    if !unnamed.is_empty() {
        api.confirm_leading().await?;
    }
    let known = known_builds(api);
    unnamed.retain(|id| !known.contains(id));
    for id in unnamed {
        bus.delete_build_log(id).await.map_err(try_again)?;
    }
    Ok(())
}
