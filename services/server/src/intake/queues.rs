//! The work queues of claims and epoch bumps. A message is acknowledged once its effect is committed.

use std::convert::Infallible;
use std::time::Duration;

use async_nats::Message;
use async_nats::jetstream::consumer::{PullConsumer, pull};
use futures::{StreamExt, TryStreamExt};
use sandfleet_actors::{Caller, Fleet};
use sandfleet_bus::internal::{Bus, BusError, QUEUE_CONSUMER, StreamKind, last_token};
use sandfleet_events::agent::EpochBump;
use sandfleet_events::{ApiError, Claim, SandboxId, TokenId, ValidClaim};
use serde::Deserialize;

use super::{check_sender, closed, decode, note_dropped};

const MAX_UNACKNOWLEDGED: usize = 1024;
/// What a dead leader had taken is delivered again after this long.
const REDELIVER_AFTER: Duration = Duration::from_secs(5);
/// Keeps a batch of the largest messages within what NATS buffers for one connection.
const BATCH_BYTES: usize = 8 << 20;

pub(super) async fn epochs(bus: Bus, fleet: Fleet) -> Result<impl Future<Output = BusError>, BusError> {
    consume(bus.clone(), StreamKind::Epochs, move |message| {
        let bump =
            decode(message).and_then(|bump: EpochBump| check_sender(message, &bump.worker).map(|()| bump));
        let bump = bump.inspect_err(|error| note_dropped(&bus, "epochs", message, error));
        let fleet = fleet.clone();
        async move {
            let Ok(bump) = bump else { return Ok(()) };
            fleet.bump_epoch(bump).await
        }
    })
    .await
}

pub(super) async fn claims(bus: Bus, fleet: Fleet) -> Result<impl Future<Output = BusError>, BusError> {
    /// Enough of a bad claim to name it in its refusal.
    #[derive(Deserialize)]
    struct Named {
        id: SandboxId,
    }

    consume(bus.clone(), StreamKind::Claims, move |message| {
        let (tenant, claim) = (last_token(&message.subject).parse(), read_claim(message));
        if let Some(error) = tenant.as_ref().err().or(claim.as_ref().err()) {
            note_dropped(&bus, "claims", message, error);
        }
        let id = claim
            .as_ref()
            .map_or_else(|_| decode(message).ok().map(|Named { id }| id), |claim| claim.id.clone());
        let fleet = fleet.clone();
        async move {
            let Ok(tenant) = tenant else { return Ok(()) };
            let fleet = fleet.on_behalf_of(Caller { token: Some(TokenId::bus()), is_admin: false });
            fleet.claim_or_record_refusal(tenant, id, claim).await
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
    queue: StreamKind,
    handle: impl Fn(&Message) -> Handling,
) -> Result<impl Future<Output = BusError>, BusError> {
    let config = pull::Config {
        durable_name: Some(QUEUE_CONSUMER.to_owned()),
        ack_wait: REDELIVER_AFTER,
        max_ack_pending: MAX_UNACKNOWLEDGED as i64,
        ..Default::default()
    };
    let consumer = bus.jetstream().create_consumer_on_stream(config, queue.name(&bus.subjects)).await;
    let consumer = consumer.map_err(BusError::while_doing("open a work queue"))?;
    bus.clear(queue, 1..=consumer.cached_info().delivered.stream_sequence).await?;
    let batches =
        consumer.stream().max_messages_per_batch(MAX_UNACKNOWLEDGED).max_bytes_per_batch(BATCH_BYTES);
    let messages = batches.messages().await.map_err(BusError::while_doing("read a work queue"))?;

    Ok(async move {
        let messages = messages.map(|message| message.map_err(BusError::while_doing("read a work queue")));
        let consuming = messages.try_for_each_concurrent(MAX_UNACKNOWLEDGED, |message| {
            let handling = handle(&message);
            async move {
                handling.await.map_err(BusError::while_doing("commit a queued message"))?;
                message.ack().await.map_err(BusError::while_doing("acknowledge a queued message"))
            }
        });
        tokio::select! {
            consumed = consuming => consumed.err().unwrap_or_else(closed),
            Err(error) = clear_what_keeps_returning(&bus, queue, &consumer) => error,
        }
    })
}

async fn clear_what_keeps_returning(
    bus: &Bus,
    queue: StreamKind,
    consumer: &PullConsumer,
) -> Result<Infallible, BusError> {
    loop {
        tokio::time::sleep(REDELIVER_AFTER).await;
        let info = consumer.get_info().await.map_err(BusError::while_doing("look at a work queue"))?;
        if info.num_redelivered > 0 {
            bus.clear(queue, 1..=info.delivered.stream_sequence).await?;
        }
    }
}
