//! Hands pieces of blobs to agents. An agent must know a blob's digest, and can list none.

use async_nats::Message;
use bytes::Bytes;
use futures::StreamExt;
use sandfleet_bus::internal::{Bus, PieceRequest, encode_piece, is_inbox};
use sandfleet_events::{ApiError, Encoding};

use crate::api::try_again;

/// However many agents fetch, no more than this is ever ahead of a heartbeat on the server's connection.
const AT_ONCE: usize = 4;

pub(super) async fn serve(bus: Bus) -> anyhow::Result<impl Future<Output = ()>> {
    let requests = bus.nats.queue_subscribe(bus.subjects.pieces("*"), "servers".to_owned()).await?;
    Ok(async move { requests.for_each_concurrent(AT_ONCE, |request| answer(&bus, request)).await })
}

async fn answer(bus: &Bus, Message { reply, payload, .. }: Message) {
    match reply.filter(|reply| is_inbox(reply)) {
        Some(reply) => drop(bus.nats.publish(reply, encode_piece(read(bus, &payload).await)).await),
        None => bus.drops.note("pieces", "a request has no inbox to answer to"),
    }
}

async fn read(bus: &Bus, request: &[u8]) -> Result<Bytes, ApiError> {
    let PieceRequest { digest, number } = Encoding::MessagePack.decode(request)?;
    let missing = || super::manifests::missing(digest);
    let seal = bus.seal_of(digest).await.map_err(try_again)?.ok_or_else(missing)?;
    bus.read_piece(seal.upload, number).await.map_err(try_again)?.ok_or_else(missing)
}
