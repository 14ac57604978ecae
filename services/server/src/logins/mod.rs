//! Tokens on NATS. At each login NATS asks a server (its "auth callout"), so a new token needs no change to NATS.

mod counts;
mod grants;
mod issuer;
mod users;

use std::sync::Arc;
use std::time::Duration;

use async_nats::Message;
use futures::StreamExt;
use futures::future::join_all;
use sandfleet_bus::internal::{Bus, Subjects, System};
use sandfleet_events::{Digest, RegionId, Role};
use tokio::time::{Instant, sleep, timeout};

use crate::state::{Api, ServerRole};
use counts::ConnectionCounts;
use grants::Grant;
pub use issuer::Issuer;
use issuer::Question;
pub(crate) use users::token_of_user;
use users::user_of_token;

const CALLOUT: &str = "$SYS.REQ.USER.AUTH";
const MAX_AT_ONCE: usize = 4096;
/// The token may be another region's, whose server must be heard first.
const REFUSAL_DELAY: Duration = Duration::from_millis(300);
/// NATS waits 3 s for the answer to a login.
const COPY_TIMEOUT: Duration = Duration::from_millis(1500);
const REVOCATION_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A login that raced with its revocation, or a node that did not answer, is caught by the next sweep.
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

/// Every server answers, once it has read the log.
pub(crate) async fn serve(api: Arc<Api>, bus: Bus, issuer: Issuer) {
    drop(api.role().wait_for(|role| !matches!(role, ServerRole::Waiting(_))).await);
    let Ok(questions) = bus.nats.queue_subscribe(CALLOUT, format!("sandfleet-{}", api.region)).await else {
        return;
    };
    let counts = ConnectionCounts::default();
    let answering =
        questions.for_each_concurrent(MAX_AT_ONCE, |question| answer(&api, &bus, &issuer, &counts, question));
    tokio::select! {
        () = answering => {}
        () = counts.keep_true(&api) => {}
    }
}

async fn answer(
    api: &Api,
    bus: &Bus,
    issuer: &Issuer,
    counts: &ConnectionCounts,
    Message { reply, payload, .. }: Message,
) {
    let Some((reply, question)) = reply.zip(Question::read(&payload)) else {
        return bus
            .drops
            .note("logins", "NATS's question cannot be read: take `xkey` out of its auth_callout");
    };
    let digest = Digest::of_token(question.secret());
    let token = api.fresh_token(&digest).await.map_err(|error| error.message);
    let other_regions = match &token {
        Ok(token) if token.role == Role::Auditor => regions_that_it_audits(api, &digest).await,
        _ => Vec::new(),
    };
    let verdict = token.and_then(|token| {
        let grant = Grant::of(&token, &bus.subjects, &other_regions)
            .ok_or_else(|| format!("role {} is for HTTP alone", token.role))?;
        token.tenant.as_ref().map_or(Ok(()), |tenant| counts.admit(api, tenant))?;
        Ok((user_of_token(&api.region, &token.id), grant))
    });
    if let Err(why) = &verdict {
        bus.drops.note("logins", why);
        sleep(REFUSAL_DELAY).await;
    }
    let _ = bus.nats.publish(reply, issuer.answer(&question, verdict).into()).await;
}

/// Each region decides who reads its log, also in a copy.
async fn regions_that_it_audits(api: &Api, digest: &Digest) -> Vec<Subjects> {
    let if_it_audits = async |region: RegionId| {
        let asking = async { api.replica_of(&region).await?.token(digest).await };
        let token = timeout(COPY_TIMEOUT, asking).await.ok()?.ok()?;
        (token.role == Role::Auditor).then_some(Subjects(region))
    };
    let others = api.region_names().into_iter().filter(|region| *region != api.region);
    join_all(others.map(if_it_audits)).await.into_iter().flatten().collect()
}

/// The leader closes the connections of tokens that are no more. NATS itself closes those that expire.
pub(crate) async fn close_revoked(api: Arc<Api>, system: System) {
    let mut swept: Option<(u64, Instant)> = None;
    loop {
        sleep(REVOCATION_POLL_INTERVAL).await;
        let lost = api.view.tokens_lost();
        if !api.is_leader() || swept.is_some_and(|(seen, at)| seen == lost && at.elapsed() < SWEEP_INTERVAL) {
            continue;
        }
        let is_revoked = |user: &str| {
            token_of_user(&api.region, user).is_some_and(|token| api.view.token(&token).is_err())
        };
        match system.logins(is_revoked).await {
            Ok(logins) => {
                swept = Some((lost, Instant::now()));
                for login in logins {
                    tracing::info!("closing a connection of {}, which is revoked", login.user);
                    system.close(&login).await;
                }
            }
            Err(error) => system.0.drops.note("revocations", &error.to_string()),
        }
    }
}
