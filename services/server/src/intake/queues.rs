//! The work queues of claims and epoch bumps. A message is acknowledged once its effect is committed.

use std::sync::Arc;
use std::time::Duration;

use async_nats::Message;
use futures::future::{Either, ready};
use futures::{TryStreamExt, stream};
use sandfleet_actors::{FairShares, Fleet, Party};
use sandfleet_bus::internal::{Ack, Bus, BusError, Queued, StreamKind, WorkQueue, last_token};
use sandfleet_events::agent::EpochBump;
use sandfleet_events::{ApiError, Claim, SandboxId, TenantId, TokenId, ValidClaim};
use sandfleet_model::Caller;
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::messages::{check_sender, closed, decode, note_dropped, note_malformed};
use crate::admission::REQUEST_BYTES;
use crate::state::Api;

/// No more is pulled while the messages that wait for their commit come to this much.
const MAX_UNCOMMITTED_BYTES: usize = 16 << 20;
/// A smaller message counts as this much, which bounds their number.
const MIN_MESSAGE_BYTES: usize = 16 << 10;
/// Claims that wait for their image have this much apart from that, which tenants share fairly.
const MAX_PULLING_BYTES: usize = 128 << 20;
/// After 5 s a claim would be delivered again.
const PULL_TIMEOUT: Duration = Duration::from_secs(4);

/// A message's place among those that wait for their commit.
struct Place {
    ack: Ack,
    permit: OwnedSemaphorePermit,
}

impl Place {
    async fn take(room: Arc<Semaphore>, bytes: usize, ack: Ack) -> Self {
        let bytes = bytes.clamp(MIN_MESSAGE_BYTES, MAX_UNCOMMITTED_BYTES) as u32;
        Self { ack, permit: room.acquire_many_owned(bytes).await.expect("it is never closed") }
    }

    /// Other messages have the place meanwhile.
    async fn vacate_during<T>(self, waiting: impl Future<Output = T>) -> (Self, T) {
        let Self { ack, permit } = self;
        let (room, bytes) = (Arc::clone(permit.semaphore()), permit.num_permits());
        drop(permit);
        let outcome = waiting.await;
        ack.extend().await;
        (Self::take(room, bytes, ack).await, outcome)
    }
}

pub(super) async fn epochs(bus: Bus, fleet: Fleet) -> Result<impl Future<Output = BusError>, BusError> {
    consume(bus.clone(), StreamKind::Epochs, move |message, place| {
        let bump =
            decode(message).and_then(|bump: EpochBump| check_sender(message, &bump.worker).map(|()| bump));
        let bump = bump.inspect_err(|error| note_dropped(&bus, "epochs", &message.subject, error));
        let fleet = fleet.clone();
        async move {
            let Ok(bump) = bump else { return Ok(place) };
            fleet.bump_epoch(bump).await.map(|()| place)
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

    let pulling = Arc::new(FairShares::new(MAX_PULLING_BYTES));
    consume(bus.clone(), StreamKind::Claims, move |message, place| {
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
            Ok(tenant) if !place.ack.is_redelivered => {
                api.admission.admit_queued(tenant, message.payload.len(), place.ack.stored_at).map(|()| claim)
            }
            _ => Ok(claim),
        });
        let fleet = fleet.clone();
        let api = api.clone();
        let pulling = Arc::clone(&pulling);
        let bytes = message.payload.len();
        async move {
            let Ok(tenant) = tenant else { return Ok(place) };
            let caller = Caller { token: Some(TokenId::bus()), is_admin: false };
            let mut claim = claim;
            let (place, pulled) = match &mut claim {
                Ok(claim) if claim.spec.image.is_some() => {
                    // The message and the claim that was read from it are both kept.
                    let share = pulling.try_take(&Party::Tenant(tenant.clone()), REQUEST_BYTES + 2 * bytes);
                    let patience = if share.is_some() { PULL_TIMEOUT } else { Duration::ZERO };
                    let pinning = Box::pin(api.pin_image(&caller, &tenant, claim, patience));
                    if share.is_some() { place.vacate_during(pinning).await } else { (place, pinning.await) }
                }
                _ => (place, Ok(None)),
            };
            let claim = pulled.as_ref().map_err(ApiError::clone).and(claim);
            let _room = api.until_room_for(bytes).await;
            fleet.on_behalf_of(caller).claim_or_record_refusal(tenant, id, claim).await.map(|()| place)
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

async fn consume<Handling: Future<Output = Result<Place, ApiError>>>(
    bus: Bus,
    kind: StreamKind,
    handle: impl Fn(&Message, Place) -> Handling,
) -> Result<impl Future<Output = BusError>, BusError> {
    let (queue, reading) = WorkQueue::open(&bus, kind).await?;
    let room = Arc::new(Semaphore::new(MAX_UNCOMMITTED_BYTES));
    let messages = stream::try_unfold((queue, room), |(mut queue, room)| async move {
        let Queued { message, is_well_formed, ack } = queue.next().await?;
        let place = Place::take(Arc::clone(&room), message.payload.len(), ack).await;
        Ok::<_, BusError>(Some(((message, is_well_formed, place), (queue, room))))
    });
    Ok(async move {
        let consuming = messages.try_for_each_concurrent(None, |(message, is_well_formed, place)| {
            let handling = if is_well_formed {
                Either::Left(handle(&message, place))
            } else {
                note_malformed(&bus, &message.subject);
                Either::Right(ready(Ok(place)))
            };
            let bus = &bus;
            async move {
                let place = handling.await.map_err(BusError::while_doing("commit a queued message"))?;
                bus.erase_if_secret(kind, place.ack.sequence, &message.payload).await?;
                place.ack.send().await
            }
        });
        tokio::select! {
            consumed = consuming => consumed.err().unwrap_or_else(closed),
            error = reading => error,
        }
    })
}
