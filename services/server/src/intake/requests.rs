//! Request and reply on `api.<tenant>.<verb>`, `join.<token>` and `executors.<pool>`.

use std::sync::Arc;
use std::time::Duration;

use async_nats::{Message, Subject, Subscriber};
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::SelectAll;
use sandfleet_actors::{Caller, Control, Fleet, LeaseChange, SandboxFilter};
use sandfleet_bus::internal::{Bus, BusError, ExecRequest, Named, RenewRequest, is_inbox, last_token};
use sandfleet_events::{
    ApiError, Claim, Encoding, ErrorBody, ErrorCode, Exec, LeaseRequest, MAX_MESSAGE_BYTES, SandboxKey,
    TenantId, TokenId, Wait, excerpt,
};
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::{unconstrained, yield_now};

use super::{closed, decode, note_dropped};
use crate::api::{Api, Freshness, IfFull};
use crate::logins::token_of_user;
use crate::metrics::ACTIVITY;

/// Requests that are being answered, those that wait for a sandbox included.
const MAX_OPEN_REQUESTS: usize = 16_384;
const READ_AT_ONCE: usize = 2048;
/// For each output of `exec`. Both fit one reply even if every byte must be escaped.
const MAX_OUTPUT_BYTES: usize = 64 << 10;

pub(super) async fn serve(
    bus: Bus,
    messages: SelectAll<Subscriber>,
    api: Arc<Api>,
    fleet: Fleet,
) -> BusError {
    let (bus, open) = (Arc::new(bus), Arc::new(Semaphore::new(MAX_OPEN_REQUESTS)));
    let (replies, unsent) = mpsc::channel(MAX_OPEN_REQUESTS);
    // These tasks outlive the term, so that each caller hears that the server stepped down.
    tokio::spawn(send_replies(Arc::clone(&bus), unsent));
    let busy = ApiError::overloaded("too many requests are under way: try again in a moment");
    let [busy_in_json, busy_in_message_pack] = [Encoding::Json, Encoding::MessagePack]
        .map(|encoding| Bytes::from(encoding.encode(&ErrorBody::from(busy.clone()))));
    // A flood is read faster than tokio's budget allows, or the NATS client would drop it unanswered.
    let mut batches = messages.ready_chunks(READ_AT_ONCE);
    while let Some(batch) = unconstrained(batches.next()).await {
        let mut room = fleet.room();
        for mut message in batch {
            let Some(inbox) = message.reply.take().filter(|reply| is_inbox(reply)) else {
                let error = ApiError::invalid("its reply subject must start with _INBOX");
                note_dropped(&bus, "requests", &message, &error);
                continue;
            };
            // A claim that the door would refuse is not even decoded.
            let is_claim = last_token(&message.subject) == "claim";
            let pass = (!is_claim || room > 0).then(|| Arc::clone(&open).try_acquire_owned().ok()).flatten();
            let Some(pass) = pass else {
                if is_claim {
                    ACTIVITY.note_claim(Wait::None, Some(&busy), Duration::ZERO);
                }
                let is_json = Encoding::of(&message.payload) == Encoding::Json;
                let refusal = if is_json { &busy_in_json } else { &busy_in_message_pack };
                let _ = unconstrained(bus.nats.publish(inbox, refusal.clone())).await;
                continue;
            };
            room = room.saturating_sub(1);
            let (bus, api, replies) = (Arc::clone(&bus), Arc::clone(&api), replies.clone());
            tokio::spawn(async move {
                let answer = answer(&api, &message).await;
                let _ = replies.send((inbox, encode(&bus, &message, answer), pass)).await;
            });
        }
        yield_now().await;
    }
    closed()
}

/// Published by their own tasks, replies would cost a system call each, here and in NATS.
async fn send_replies(bus: Arc<Bus>, mut unsent: mpsc::Receiver<(Subject, Bytes, OwnedSemaphorePermit)>) {
    while let Some(first) = unsent.recv().await {
        // The others that the same commit has woken go first.
        yield_now().await;
        for (inbox, bytes, _pass) in [first].into_iter().chain(std::iter::from_fn(|| unsent.try_recv().ok()))
        {
            let _ = bus.nats.publish(inbox, bytes).await;
        }
    }
}

fn encode(bus: &Bus, request: &Message, answer: Result<Vec<u8>, ApiError>) -> Bytes {
    let answer = answer.and_then(|bytes| match bytes.len() {
        ..=MAX_MESSAGE_BYTES => Ok(bytes),
        _ => Err(ApiError::new(ErrorCode::TooLarge, "the answer is over 1 MiB: ask for a smaller page_size")),
    });
    let bytes = answer.unwrap_or_else(|error| {
        if error.code == ErrorCode::Invalid {
            note_dropped(bus, "requests", request, &error);
        }
        Encoding::of(&request.payload).encode(&ErrorBody::from(error))
    });
    bytes.into()
}

async fn answer(api: &Api, message: &Message) -> Result<Vec<u8>, ApiError> {
    let named = last_token(&message.subject);
    match message.subject.split('.').nth(2) {
        Some("join") => {
            let (with, join): (TokenId, _) = (named.parse()?, decode(message)?);
            let fleet = api.fleet(&Caller { token: Some(with.clone()), is_admin: false }).await?;
            Box::pin(fleet.control(Control::Join { with, join })).await?;
        }
        Some("executors") => Box::pin(api.rewind_decisions(&named.parse()?)).await?,
        _ => return answer_tenant(api, &caller(api, message)?, message).await,
    }
    Ok(Encoding::of(&message.payload).encode(&serde_json::Map::new()))
}

/// NATS names the user of a request that comes from another account, after any such header of the caller's own.
/// Nobody on the bus is an admin.
fn caller(api: &Api, message: &Message) -> Result<Caller, ApiError> {
    #[derive(Deserialize)]
    struct Sender<'a> {
        user: &'a str,
    }
    let header = message.headers.as_ref().and_then(|headers| headers.get_all("Nats-Request-Info").last());
    let sender = header.and_then(|header| serde_json::from_str::<Sender<'_>>(header.as_str()).ok());
    let token = sender.and_then(|sender| token_of_user(&api.region, sender.user));
    // Its connection is closed a moment after it is revoked.
    token.as_ref().map(|token| api.valid_token(token)).transpose()?;
    Ok(Caller { token: token.or_else(|| Some(TokenId::bus())), is_admin: false })
}

async fn answer_tenant(api: &Api, caller: &Caller, message: &Message) -> Result<Vec<u8>, ApiError> {
    let mut tokens = message.subject.rsplit('.');
    let (verb, tenant) = (tokens.next().unwrap_or_default(), tokens.next().unwrap_or_default());
    let tenant: TenantId = tenant.parse()?;
    let key = |id| SandboxKey { tenant: tenant.clone(), id };
    let named = || decode(message).map(|Named { id }| key(id));
    let encoding = Encoding::of(&message.payload);
    Ok(match verb {
        "claim" => encoding
            .encode(&api.claim(caller, tenant.clone(), decode::<Claim>(message)?, IfFull::Wait).await?.1),
        "get" => encoding.encode(&api.sandbox(&named()?, Freshness::Fresh).await?),
        "release" => encoding.encode(&api.release(caller, named()?).await?),
        "list" => {
            let filter = SandboxFilter { tenant: Some(tenant.clone()), query: decode(message)? };
            encoding.encode(&api.sandboxes(filter, Freshness::Fresh).await?)
        }
        "pause" => encoding.encode(&api.change_lease(caller, named()?, LeaseChange::Pause, None).await?.1),
        "renew" | "resume" => {
            let RenewRequest { id, ttl_seconds, shutdown_time, timeout } = decode(message)?;
            let lease = LeaseRequest::new(ttl_seconds, shutdown_time);
            let change = if verb == "renew" { LeaseChange::Renew(lease) } else { LeaseChange::Resume(lease) };
            encoding.encode(&api.change_lease(caller, key(id), change, timeout).await?.1)
        }
        // Boxed, so that their large futures do not make every request's task large.
        "logs" => encoding.encode(&Box::pin(api.logs(&named()?)).await?),
        "exec" => {
            let request: ExecRequest = decode(message)?;
            let mut exec = Exec::new(request.command);
            (exec.stdin, exec.timeout_seconds) = (request.stdin, request.timeout_seconds);
            encoding.encode(&Box::pin(api.exec(&key(request.id), exec, MAX_OUTPUT_BYTES)).await?)
        }
        _ => {
            let verbs = "claim, get, list, renew, pause, resume, release, exec or logs";
            return Err(ApiError::not_found(format!("{} is not a verb: use {verbs}", excerpt(verb))));
        }
    })
}
