//! The work queues of claims and epoch bumps. A message is acknowledged once its effect is committed.

use std::sync::Arc;

use async_nats::Message;
use futures::{TryStreamExt, stream};
use sandfleet_actors::Fleet;
use sandfleet_bus::internal::{Ack, Bus, BusError, Queued, StreamKind, WorkQueue, last_token};
use sandfleet_events::agent::EpochBump;
use sandfleet_events::{ApiError, Claim, SandboxId, TenantId, TokenId, ValidClaim};
use sandfleet_model::Caller;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::messages::{check_sender, closed, decode, note_dropped, note_malformed};
use crate::state::Api;

/// No more is pulled while the messages that wait for their commit come to this much.
const MAX_UNCOMMITTED_BYTES: usize = 16 << 20;
/// A claim that waits for its image takes a place in the queue, and after 5 s would be delivered again.
const PULL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(4);

pub(super) async fn epochs(bus: Bus, fleet: Fleet) -> Result<impl Future<Output = BusError>, BusError> {
    consume(bus.clone(), StreamKind::Epochs, move |message, _| {
        let bump =
            decode(message).and_then(|bump: EpochBump| check_sender(message, &bump.worker).map(|()| bump));
        let bump = bump.inspect_err(|error| note_dropped(&bus, "epochs", &message.subject, error));
        let fleet = fleet.clone();
        async move {
            let Ok(bump) = bump else { return Ok(()) };
            fleet.bump_epoch(bump).await
        }
    })
    .await
}

pub(super) async fn claims(
    bus: Bus,
    api: Arc<Api>,
    fleet: Fleet,
) -> Result<impl Future<Output = BusError>, BusError> {
    /// Enough of a bad claim to name it in its refusal.
    #[derive(Deserialize)]
    struct Named {
        id: SandboxId,
    }

    consume(bus.clone(), StreamKind::Claims, move |message, ack| {
        let tenant = last_token(&message.subject).parse::<TenantId>();
        let claim = read_claim(message);
        if let Some(error) = tenant.as_ref().err().or(claim.as_ref().err()) {
            note_dropped(&bus, "claims", &message.subject, error);
        }
        let id = claim
            .as_ref()
            .map_or_else(|_| decode(message).ok().map(|Named { id }| id), |claim| claim.id.clone());
        // One that is delivered again may have been accepted the first time.
        let claim = claim.and_then(|claim| match &tenant {
            Ok(tenant) if !ack.is_redelivered => {
                api.admission.admit_queued(tenant, message.payload.len(), ack.stored_at).map(|()| claim)
            }
            _ => Ok(claim),
        });
        let fleet = fleet.clone();
        let api = api.clone();
        let bytes = message.payload.len();
        async move {
            let Ok(tenant) = tenant else { return Ok(()) };
            let caller = Caller { token: Some(TokenId::bus()), is_admin: false };
            let mut claim = claim;
            let pulled = match &mut claim {
                Ok(claim) if claim.spec.image.is_some() => {
                    Box::pin(api.pin_image(&caller, &tenant, claim, PULL_TIMEOUT)).await
                }
                _ => Ok(None),
            };
            let claim = pulled.as_ref().map_err(ApiError::clone).and(claim);
            let _room = api.until_room_for(bytes).await;
            fleet.on_behalf_of(caller).claim_or_record_refusal(tenant, id, claim).await
        }
    })
    .await
}

fn read_claim(message: &Message) -> Result<ValidClaim, ApiError> {
    let claim: Claim = decode(message)?;
    if claim.id.is_none() {
        return Err(ApiError::invalid(
            "id: a claim on the work queue needs one, since it may be delivered twice",
        ));
    }
    claim.validate()
}

async fn consume<Handling: Future<Output = Result<(), ApiError>>>(
    bus: Bus,
    kind: StreamKind,
    handle: impl Fn(&Message, &Ack) -> Handling,
) -> Result<impl Future<Output = BusError>, BusError> {
    let (queue, reading) = WorkQueue::open(&bus, kind).await?;
    let room = Arc::new(Semaphore::new(MAX_UNCOMMITTED_BYTES));
    let messages = stream::try_unfold((queue, room), |(mut queue, room)| async move {
        let queued = queue.next().await?;
        let bytes = queued.message.payload.len().min(MAX_UNCOMMITTED_BYTES) as u32;
        let permit = Arc::clone(&room).acquire_many_owned(bytes).await.expect("it is never closed");
        Ok::<_, BusError>(Some(((queued, permit), (queue, room))))
    });
    Ok(async move {
        let consuming =
            messages.try_for_each_concurrent(None, |(Queued { message, is_well_formed, ack }, permit)| {
                let handling = is_well_formed.then(|| handle(&message, &ack));
                if handling.is_none() {
                    note_malformed(&bus, &message.subject);
                }
                let bus = &bus;
                async move {
                    let _permit = permit;
                    if let Some(handling) = handling {
                        handling.await.map_err(BusError::while_doing("commit a queued message"))?;
                    }
                    bus.erase_if_secret(kind, ack.sequence, &message.payload).await?;
                    ack.send().await
                }
            });
        tokio::select! {
            consumed = consuming => consumed.err().unwrap_or_else(closed),
            error = reading => error,
        }
    })
}
