//! A file that is larger than its sandbox is refused at once. It could only fail, after it had filled the sandbox.

use axum::body::{Body, HttpBody};
use axum::http::Request;
use sandfleet_actors::Party;
use sandfleet_events::{ApiError, ErrorCode, SandboxKey, TemplateSettings};

use super::request::may_name_region;
use crate::state::Api;

const DRIVER_LABEL: &str = "sandfleet/driver";
/// The sandboxes of these drivers keep files in memory.
const DISKLESS_DRIVERS: [&str; 2] = ["bubblewrap", "simulated"];

pub(super) fn check_file_fits(api: &Api, party: &Party, request: &Request<Body>) -> Result<(), ApiError> {
    let declared_mib = request.body().size_hint().lower() >> 20;
    let target = || {
        let (Party::Tenant(tenant) | Party::Admins(tenant)) = party else { return None };
        let id = request.uri().path().strip_prefix("/v1/sandboxes/")?.strip_suffix("/files")?.parse().ok()?;
        api.view
            .sandbox(&SandboxKey { tenant: tenant.clone(), id })
            .ok()
            .filter(|_| !may_name_region(request.uri()))
    };
    let Some(sandbox) = (declared_mib > 0).then(target).flatten() else { return Ok(()) };
    let spec = sandbox.spec();
    let driver =
        || api.view.worker(sandbox.worker()?).ok()?.status.labels.get(DRIVER_LABEL).map(str::to_owned);
    let disk_mib = match &spec.pin {
        Some(pin) => pin.disk_mib,
        None if driver().is_some_and(|driver| DISKLESS_DRIVERS.contains(&driver.as_str())) => 0,
        None => TemplateSettings::default().disk_mib,
    };
    let most_mib = u64::from(spec.memory_max_mib.unwrap_or(spec.memory_mib)) + u64::from(disk_mib);
    let most_mib =
        most_mib + spec.volumes.iter().filter_map(|mount| Some(u64::from(mount.pin?.size_mib))).sum::<u64>();
    if declared_mib <= most_mib {
        return Ok(());
    }
    let message = format!(
        "the file has {declared_mib} MiB, and sandbox {} holds at most {most_mib} MiB: claim a larger one",
        sandbox.key
    );
    Err(ApiError::new(ErrorCode::TooLarge, message))
}
