//! Decides which requests a server takes on, whichever way they come.
//!
//! Each lane has memory of its own, of which each party gets a fair share. A request holds its part until its
//! answer has been sent. Tenants also have rates, and costly reads wait in a queue for each party.

mod rates;

use std::sync::Arc;
use std::time::Duration;

use sandfleet_actors::{ConcurrencyLimit, FairShares, Party, Share};
use sandfleet_bus::internal::Drops;
use sandfleet_events::{ApiError, Role, SandboxId, SandboxKey, TenantId, Token, Wait};
use sandfleet_model::{View, text_bytes};
use strum::{EnumCount, VariantArray};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};

use crate::lane::Lane;
use crate::metrics::ACTIVITY;
use rates::{Meter, Rates, Spending};

/// About what a request takes in memory, besides its body and its answer.
pub(crate) const REQUEST_BYTES: usize = 4 << 10;
const REFUSALS_PER_ROUND: u32 = 64;
const RETRIES_AT_ONCE: u32 = 256;
/// Text grows in JSON by its escapes.
const ANSWER_GROWTH: usize = 2;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(30);

/// Work that may look at every sandbox, or at the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, VariantArray)]
pub(crate) enum Queue {
    Lists,
    Releases,
    History,
    /// A call to other regions waits for them, so it must not hold a turn that their calls to this one need.
    Regions,
}

impl Queue {
    fn turns_of_each_party(self) -> u32 {
        match self {
            Self::Lists | Self::Releases | Self::History => 2,
            Self::Regions => 8,
        }
    }
}

/// `named` gives the tenant that the request names.
pub(crate) fn party_of(token: &Token, named: impl FnOnce() -> Option<TenantId>) -> Party {
    match (&token.tenant, token.role) {
        (Some(tenant), _) => Party::Tenant(tenant.clone()),
        (None, Role::Admin) => Party::Admins(named().unwrap_or_default()),
        (None, _) => Party::Token(token.id.clone()),
    }
}

pub(crate) struct Admission {
    view: Arc<View>,
    memory: [FairShares; Lane::COUNT],
    queues: [ConcurrencyLimit; Queue::COUNT],
    refusals: ConcurrencyLimit,
    retries: [ConcurrencyLimit; Lane::COUNT],
    rates: Rates,
    began: Instant,
    warnings: Drops,
}

impl Admission {
    pub fn new(view: Arc<View>) -> Self {
        Self {
            view,
            memory: std::array::from_fn(|lane| FairShares::new(Lane::VARIANTS[lane].capacity())),
            queues: std::array::from_fn(|queue| {
                ConcurrencyLimit::new(Queue::VARIANTS[queue].turns_of_each_party())
            }),
            refusals: ConcurrencyLimit::new(REFUSALS_PER_ROUND),
            retries: std::array::from_fn(|_| ConcurrencyLimit::new(RETRIES_AT_ONCE)),
            rates: Rates::default(),
            began: Instant::now(),
            warnings: Drops::default(),
        }
    }

    /// Counts a refusal, and now and then tells the operator whose it was.
    pub fn refuse(&self, lane: Lane, message: String) -> ApiError {
        let refusal = ApiError::overloaded(message);
        let name = <&str>::from(lane);
        ACTIVITY.note_refusal(name);
        if lane == Lane::Claims {
            ACTIVITY.note_claim(Wait::None, Some(&refusal), Duration::ZERO);
        }
        if let Some(total) = self.warnings.count(name) {
            tracing::warn!(lane = name, total, "refused a request: {refusal}");
        }
        refusal
    }

    /// Lets only a few of a party's refusals out for each round of the scheduler. Clients that ask again at once
    /// then wait here, and not in front of everyone else's tasks.
    pub async fn pace_refusal(&self, party: &Party) {
        let _turn = self.refusals.acquire(party, 1).await;
        tokio::task::yield_now().await;
    }

    /// For a request that repeats one which has just been refused.
    pub async fn wait_for_retry(&self, party: &Party, lane: Lane) -> OwnedSemaphorePermit {
        self.retries[lane as usize].acquire(party, 1).await
    }

    pub fn refuse_for_memory(&self, party: &Party, lane: Lane) -> ApiError {
        let message = format!(
            "{party} has too many requests and unread answers under way, in lane {}: try again in a moment",
            <&str>::from(lane)
        );
        self.refuse(lane, message)
    }

    pub async fn wait_for_turn(
        &self,
        party: &Party,
        lane: Lane,
        queue: Queue,
    ) -> Result<OwnedSemaphorePermit, ApiError> {
        timeout(QUEUE_TIMEOUT, self.queues[queue as usize].acquire(party, 1)).await.map_err(|_| {
            self.refuse(
                lane,
                format!(
                    "{party} has had too many such requests waiting for {QUEUE_TIMEOUT:?}: send fewer at once"
                ),
            )
        })
    }

    /// `overhead` is the memory that the request takes besides its body.
    pub fn admit(
        &self,
        party: &Party,
        lane: Lane,
        overhead: usize,
        body_bytes: usize,
    ) -> Result<Share, ApiError> {
        let share = self.memory[lane as usize].try_take(party, overhead + body_bytes);
        let share = share.ok_or_else(|| self.refuse_for_memory(party, lane))?;
        self.spend(party, lane, Spending { requests: 1, bytes: body_bytes })?;
        Ok(share)
    }

    /// A change to a lease is answered with the whole sandbox, and that answer cannot be withheld. So this much
    /// is set aside before acting. E2B's routes name a sandbox by its uid.
    pub fn answer_bytes(&self, party: &Party, id: SandboxId) -> usize {
        let (Party::Tenant(tenant) | Party::Admins(tenant)) = party else { return 0 };
        let by_uid = id.as_str().parse().ok().and_then(|uid| self.view.sandbox_by_uid(uid));
        let sandbox = self.view.sandbox(&SandboxKey { tenant: tenant.clone(), id }).ok();
        let sandbox = sandbox.or(by_uid.filter(|sandbox| sandbox.key.tenant == *tenant));
        sandbox.map_or(0, |sandbox| ANSWER_GROWTH * text_bytes(sandbox.spec()))
    }

    /// For a further part of a body whose length was not declared.
    pub fn admit_more(&self, party: &Party, lane: Lane, share: &Share, bytes: usize) -> Result<(), ApiError> {
        if !share.try_grow(bytes) {
            return Err(self.refuse_for_memory(party, lane));
        }
        self.spend(party, lane, Spending { requests: 0, bytes })
    }

    /// The rate is that at which claims were stored, so a backlog that gathered in an outage is not refused.
    pub fn admit_queued(&self, tenant: &TenantId, bytes: usize, stored_at: Duration) -> Result<(), ApiError> {
        let spent = self.spend_at(tenant, Meter::WorkQueue, Spending { requests: 1, bytes }, stored_at);
        spent.map_err(|why| self.refuse(Lane::Claims, why))
    }

    fn spend(&self, party: &Party, lane: Lane, spending: Spending) -> Result<(), ApiError> {
        let Party::Tenant(tenant) = party else { return Ok(()) };
        let spent = self.spend_at(tenant, Meter::Lane(lane), spending, self.began.elapsed());
        spent.map_err(|why| self.refuse(lane, why))
    }

    fn spend_at(
        &self,
        tenant: &TenantId,
        meter: Meter,
        spending: Spending,
        now: Duration,
    ) -> Result<(), String> {
        let Some(limits) = self.view.limits_of(tenant) else { return Ok(()) };
        self.rates.spend(tenant, meter, &limits, spending, now)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_retried_renewal_waits_behind_no_retried_claim() {
        let admission = Admission::new(Arc::default());
        let party = Party::Tenant(TenantId::default());
        let retry = |lane| admission.wait_for_retry(&party, lane).now_or_never();
        let _turns: Vec<_> = (0..RETRIES_AT_ONCE).map(|_| retry(Lane::Claims).unwrap()).collect();
        assert!(retry(Lane::Claims).is_none());
        assert!(retry(Lane::Leases).is_some());
    }
}
