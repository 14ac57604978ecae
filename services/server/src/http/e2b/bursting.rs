//! E2B knows only whole CPUs. So a sandbox that is promised a part of one may use all that its `cpuCount` says.

use sandfleet_events::{Claim, TemplateSettings, TenantId};
use sandfleet_model::View;

/// None where the claim is for whole CPUs, or its template says how far it bursts.
pub(super) fn whole_cpus(view: &View, tenant: &TenantId, claim: &Claim) -> Option<u32> {
    if claim.cpu_millis.is_some() || view.revision() < 2 {
        return None;
    }
    let settings = match &claim.template {
        Some(name) => view.template(tenant, name).ok()?.settings.clone(),
        None => TemplateSettings::default(),
    };
    let promised = settings.cpu_millis;
    let allowed = view.limits_of(tenant).map_or(u32::MAX, |limits| limits.most_cpu_max(promised));
    let whole = promised.next_multiple_of(1000).min(allowed);
    (settings.cpu_max_millis.is_none() && whole > promised).then_some(whole)
}
