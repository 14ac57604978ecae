//! Hands pieces of blobs to agents. An agent must know a blob's digest, and can list none.

use std::sync::Arc;
use std::time::Duration;

use async_nats::Message;
use bytes::Bytes;
use sandfleet_actors::{FairShares, Party};
use sandfleet_bus::internal::{
    Bus, BusError, Outgoing, PieceRequest, RawConnection, encode_piece, is_inbox, last_token,
};
use sandfleet_events::{ApiError, Encoding};
use tokio::sync::{Semaphore, mpsc};

use crate::api::try_again;

/// However many agents fetch, no more than this is ever ahead of an append's answer on the server's connection.
const AT_ONCE: usize = 4;
const MAX_WAITING: usize = 65_536;
const MAX_REQUEST_BYTES: usize = 1 << 10;
const RETRY_DELAY: Duration = Duration::from_millis(250);

pub(super) async fn serve(bus: Bus) {
    loop {
        let Err(error) = serve_until_broken(&bus).await;
        tracing::debug!("cannot serve pieces of images: {error}");
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

async fn serve_until_broken(bus: &Bus) -> Result<std::convert::Infallible, BusError> {
    let requests =
        RawConnection::open(bus, "pieces", vec![format!("{} servers", bus.subjects.pieces("*"))]).await?;
    let (bus, outbox) = (Arc::new(bus.clone()), requests.outbox());
    let (waiting, turns) = (FairShares::new(MAX_WAITING), Arc::new(Semaphore::new(AT_ONCE)));
    let serving = requests.serve(move |request| {
        let is_sound = request.reply.is_some_and(is_inbox) && request.payload.len() <= MAX_REQUEST_BYTES;
        let worker = last_token(&request.subject).parse().ok().filter(|_| is_sound).map(Party::Worker);
        let Some(share) = worker.and_then(|worker| waiting.try_take(&worker, 1)) else {
            return bus.drops.note("pieces", "a request is malformed, or its worker has too many waiting");
        };
        let answering = answer(Arc::clone(&bus), Arc::clone(&turns), outbox.clone(), request.to_message());
        tokio::spawn(async move {
            answering.await;
            drop(share);
        });
    });
    Err(serving.await)
}

async fn answer(bus: Arc<Bus>, turns: Arc<Semaphore>, outbox: mpsc::Sender<Outgoing>, request: Message) {
    let (Some(inbox), turn) = (request.reply, turns.acquire_owned().await) else { return };
    let mut reply = Outgoing::new(inbox, encode_piece(Box::pin(read(&bus, &request.payload)).await));
    reply.guard = Some(Box::new(turn));
    let _ = outbox.send(reply).await;
}

async fn read(bus: &Bus, request: &[u8]) -> Result<Bytes, ApiError> {
    let PieceRequest { digest, number } = Encoding::MessagePack.decode(request)?;
    let missing = || super::manifests::missing(digest);
    let seal = bus.seal_of(digest).await.map_err(try_again)?.ok_or_else(missing)?;
    bus.read_piece(seal.upload, number).await.map_err(try_again)?.ok_or_else(missing)
}
