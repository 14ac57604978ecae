//! Which sandboxes the planner could move off a worker, as far as their claims and the worker's heartbeat tell.

use sandfleet_events::{Driver, Platform, PoolSettings, Timestamp};

use crate::records::sandbox::SandboxRecord;
use crate::rules::commands::notices::{Availability, Reservation};

/// Names the driver of a sandbox whose template names none.
const FIRST_DRIVER_LABEL: &str = "sandfleet/driver";

/// The drivers whose sandboxes do not hold their machine. None stands for the worker's first.
#[derive(Default, PartialEq)]
pub(crate) struct Mobility(Vec<Option<Driver>>);

impl Mobility {
    pub fn of(worker: &Availability, pool: &PoolSettings) -> Self {
        let is_consolidated = pool.consolidate && !pool.groups.is_empty();
        let platforms = worker.platforms.as_deref().filter(|_| is_consolidated).unwrap_or_default();
        let mut drivers: Vec<_> = platforms.iter().map(|platform| platform.driver).collect();
        let first = worker.labels.get(FIRST_DRIVER_LABEL);
        if drivers.iter().flatten().any(|driver| first == Some(driver.to_string().as_str())) {
            drivers.push(None);
        }
        Self(drivers)
    }

    pub fn frees(&self, reservation: &Reservation) -> bool {
        reservation.may_move && self.0.contains(&reservation.driver)
    }

    /// Until when the sandbox keeps its machine from being removed.
    pub fn held_until(&self, reservation: &Reservation) -> Timestamp {
        if self.frees(reservation) { Timestamp::MIN } else { reservation.deadline }
    }
}

impl Availability {
    pub(crate) fn can_restore(&self, saved: &Platform) -> bool {
        saved.is_restored_by(self.platforms.as_deref().unwrap_or_default())
    }

    /// What the memory of one of the worker's sandboxes would need, if it were saved now.
    pub(crate) fn platform_of(&self, sandbox: &SandboxRecord) -> Option<Platform> {
        let driver = sandbox.saves()?.driver;
        let own = self.platforms.as_ref()?.iter().find(|platform| platform.driver == driver)?;
        let has_image = sandbox.spec.pin.as_ref().is_some_and(|pin| !pin.is_on_host);
        Some(Platform { host: own.host.filter(|_| !has_image), ..own.clone() })
    }
}
