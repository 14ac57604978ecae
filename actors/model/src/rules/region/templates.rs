//! Which templates may be saved, and what a claim's template stands for.

use std::sync::Arc;

use sandfleet_events::{
    ApiError, Driver, ErrorCode, OperatorChange, Template, TemplateSettings, TenantId, TenantLimits,
    ValidClaim,
};

use crate::records::sandbox::SandboxRecord;
use crate::state::controls::Controls;
use crate::state::jobs::{JOBS_REVISION, JobStep};
use crate::view::View;

/// Each for one owner, and then for the region. The shared templates count as one owner's.
const MAX_TEMPLATES: [usize; 2] = [2000, 50_000];
/// A worker's shares are one event and one order, which this keeps small.
const MAX_WARM_TEMPLATES: [usize; 2] = [32, 256];

pub(super) fn save_template(controls: &Controls, template: Template) -> Result<OperatorChange, ApiError> {
    template.check()?;
    let is_another =
        |other: &&Arc<Template>| (&other.name, &other.tenant) != (&template.name, &template.tenant);
    check_count(
        controls.templates.iter().filter(is_another),
        &template,
        MAX_TEMPLATES,
        "templates: delete one",
    )?;
    if template.settings.warm > 0 {
        let others = || controls.templates.warm().filter(is_another);
        check_count(others(), &template, MAX_WARM_TEMPLATES, "warm templates: set warm to 0 in one")?;
        if let Some((tenant, limits)) =
            template.tenant.as_ref().and_then(|id| controls.tenants.get_key_value(id))
        {
            let own = others().filter(|other| other.tenant == template.tenant).map(|other| &other.settings);
            check_warm_limits(tenant, &limits.settings, &template.settings, own.collect())?;
        }
    }
    Ok(OperatorChange::TemplateSaved { template: Arc::new(template) })
}

pub(super) fn advance_job(
    controls: &Controls,
    revision: u32,
    step: JobStep,
    saves: Option<Template>,
) -> Result<Vec<OperatorChange>, ApiError> {
    if revision < JOBS_REVISION {
        return Err(ApiError::conflict("the log has no jobs at revision 1: finish the upgrade first"));
    }
    if !controls.jobs.check(&step)? {
        return Ok(Vec::new());
    }
    let saved = saves.map(|template| save_template(controls, template)).transpose()?;
    Ok(saved.into_iter().chain([step.into_event()]).collect())
}

fn check_count<'a>(
    others: impl Iterator<Item = &'a Arc<Template>>,
    template: &Template,
    [most_owned, most]: [usize; 2],
    what_and_fix: &str,
) -> Result<(), ApiError> {
    let (owned, all) = others
        .fold((0, 0), |(owned, all), other| (owned + usize::from(other.tenant == template.tenant), all + 1));
    let message = match &template.tenant {
        Some(tenant) if owned >= most_owned => format!("tenant {tenant} has {most_owned} {what_and_fix}"),
        None if owned >= most_owned => format!("there are {most_owned} shared {what_and_fix}"),
        _ if all >= most => format!("the region has {most} {what_and_fix}"),
        _ => return Ok(()),
    };
    Err(ApiError::new(ErrorCode::Quota, message))
}

/// Warm sandboxes cost machines, so a tenant keeps no more of them than it could claim.
fn check_warm_limits(
    tenant: &TenantId,
    limits: &TenantLimits,
    new: &TemplateSettings,
    others: Vec<&TemplateSettings>,
) -> Result<(), ApiError> {
    if limits.pools.as_ref().is_some_and(|pools| !pools.contains(&new.warm_pool)) {
        let message =
            format!("warm_pool: tenant {tenant} may not use {}: name one of its pools", new.warm_pool);
        return Err(ApiError::new(ErrorCode::Forbidden, message));
    }
    let total = |amount: fn(&TemplateSettings) -> u32| -> u64 {
        others
            .iter()
            .chain([&new])
            .map(|settings| u64::from(settings.warm) * u64::from(amount(settings)))
            .sum()
    };
    for (name, most, wanted) in [
        ("sandboxes", limits.max_sandboxes, total(|_| 1)),
        ("cpu_millis", limits.max_cpu_millis, total(|settings| settings.cpu_millis)),
        ("memory_mib", limits.max_memory_mib, total(|settings| settings.memory_mib)),
    ] {
        if let Some(most) = most.filter(|&most| wanted > most) {
            let message = format!(
                "warm: tenant {tenant} would keep {wanted} {name} warm, and may have {most}: \
                 keep fewer, or have max_{name} raised"
            );
            return Err(ApiError::new(ErrorCode::Quota, message));
        }
    }
    Ok(())
}

/// A claim for an id that is taken goes by what its template stood for then, so a repeat stays a repeat.
pub(super) fn pin_as_before(claim: &mut ValidClaim, existing: &SandboxRecord) {
    let is_to_be_pinned = claim.spec.template.is_some() && claim.spec.pin.is_none();
    if claim.spec.image.is_some() && claim.spec.pin.is_none() {
        claim.spec.pin.clone_from(&existing.spec.pin);
    }
    if let Some(pin) = existing.spec.pin.as_deref().filter(|_| is_to_be_pinned) {
        // What does not suit these sizes is another body, and is refused as that.
        let _ = claim.start_from(*pin, existing.spec.size());
        claim.spec.cpu_max_millis = claim.spec.cpu_max_millis.or(existing.spec.cpu_max_millis);
        if pin.has_command && claim.spec.command.is_empty() {
            claim.spec.command.clone_from(&existing.spec.command);
        }
    }
}

pub(super) fn pin(claim: &mut ValidClaim, tenant: &TenantId, view: &View) -> Result<(), ApiError> {
    if claim.spec.image.is_some() && claim.spec.pin.is_none() {
        return Err(ApiError::new(
            ErrorCode::Pulling,
            "image: has not been pulled yet: send the claim again",
        ));
    }
    let Some(name) = claim.spec.template.as_ref().filter(|_| claim.spec.pin.is_none()) else { return Ok(()) };
    let template = view
        .template(tenant, name)
        .map_err(|error| ApiError::invalid(format!("template: {}", error.message)))?;
    let mut pin = template.pin();
    pin.has_command = !template.command.is_empty();
    claim.start_from(pin, template.settings.size())?;
    if claim.spec.cpu_max_millis.is_none() && view.revision() >= 2 {
        // The tenant has not asked for it, so its limits lower it, and refuse nothing.
        let promised = claim.spec.cpu_millis;
        let allowed = view.limits_of(tenant).map_or(u32::MAX, |limits| limits.most_cpu_max(promised));
        let limit = template.settings.cpu_max_millis.map(|limit| limit.min(allowed));
        claim.spec.cpu_max_millis = limit.filter(|&limit| limit > promised);
    }
    // A build's checkpoint only saves time, so a claim that it does not suit boots, and runs the image's startup.
    let suits = claim.spec.memory_mib == template.settings.memory_mib && claim.spec.command.is_empty();
    if template.build.is_some() && (!suits || claim.spec.process.is_some()) {
        return Ok(());
    }
    claim.checkpoint.clone_from(&template.checkpoint);
    let (name, memory_mib) = (&template.name, template.settings.memory_mib);
    let fix = "or take a snapshot without memory";
    if template.has_memory() && claim.spec.memory_mib != memory_mib {
        return Err(ApiError::invalid(format!(
            "memory_mib: template {name} has the memory of a sandbox of {memory_mib} MiB: send that, {fix}"
        )));
    }
    if template.has_memory() && !claim.spec.command.is_empty() {
        return Err(ApiError::invalid(format!(
            "command: the processes of template {name} run already: send none, {fix}"
        )));
    }
    if template.has_memory() && claim.spec.process.is_some() {
        return Err(ApiError::invalid(format!(
            "process: the processes of template {name} have their workdir and user: send none, {fix}"
        )));
    }
    // The program is not started now. A later start from the sandbox's files needs it.
    if pin.has_command {
        claim.spec.command.clone_from(&template.command);
    }
    Ok(())
}

/// An older server would stop at the name of a later driver.
pub(super) fn check_driver_is_known(driver: Option<Driver>, revision: u32) -> Result<(), ApiError> {
    match driver.filter(|driver| driver.first_revision() > revision) {
        Some(driver) => Err(ApiError::conflict(format!(
            "the log has no driver {driver} at revision {revision}: finish the upgrade first"
        ))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn qemu_is_named_only_in_a_log_whose_readers_know_it() {
        let cases = [(Driver::Runsc, 1), (Driver::Qemu, 1), (Driver::Qemu, 2)];
        let is_taken = cases.map(|(driver, revision)| check_driver_is_known(Some(driver), revision).is_ok());
        assert_eq!(is_taken, [true, false, true]);
    }
}
