//! Request and reply on `api.<tenant>.<verb>`, `join.<token>` and `executors.<pool>`.

use std::sync::Arc;

use async_nats::{Message, Subscriber};
use futures::StreamExt;
use futures::stream::SelectAll;
use sandfleet_actors::{Caller, Control, LeaseChange, SandboxFilter};
use sandfleet_bus::internal::{Bus, BusError, ExecRequest, Named, RenewRequest, is_inbox, last_token};
use sandfleet_events::{
    ApiError, Claim, Encoding, ErrorBody, ErrorCode, Exec, LeaseRequest, MAX_MESSAGE_BYTES, SandboxKey,
    TenantId, TokenId, excerpt,
};
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::{closed, decode, note_dropped};
use crate::api::{Api, Freshness, IfFull};
use crate::logins::token_of_user;

/// Requests that are being answered, those that wait for a sandbox included.
const MAX_OPEN_REQUESTS: usize = 16_384;
/// For each output of `exec`. Both fit one reply even if every byte must be escaped.
const MAX_OUTPUT_BYTES: usize = 64 << 10;

pub(super) async fn serve(bus: Bus, mut messages: SelectAll<Subscriber>, api: Arc<Api>) -> BusError {
    let (bus, open) = (Arc::new(bus), Arc::new(Semaphore::new(MAX_OPEN_REQUESTS)));
    while let Some(message) = messages.next().await {
        if !message.reply.as_ref().is_some_and(|reply| is_inbox(reply)) {
            note_dropped(
                &bus,
                "requests",
                &message,
                &ApiError::invalid("its reply subject must start with _INBOX"),
            );
            continue;
        }
        let Ok(pass) = Arc::clone(&open).try_acquire_owned() else {
            let busy = format!("{MAX_OPEN_REQUESTS} requests are open: try again in a moment");
            reply(&bus, message, Err(ApiError::overloaded(busy))).await;
            continue;
        };
        let (bus, api) = (Arc::clone(&bus), Arc::clone(&api));
        // It outlives the term, so that the caller hears that the server stepped down.
        tokio::spawn(async move {
            let answer = answer(&api, &bus, &message).await;
            reply(&bus, message, answer).await;
            drop(pass);
        });
    }
    closed()
}

async fn reply(bus: &Bus, request: Message, answer: Result<Vec<u8>, ApiError>) {
    let answer = answer.and_then(|bytes| match bytes.len() {
        ..=MAX_MESSAGE_BYTES => Ok(bytes),
        _ => Err(ApiError::new(ErrorCode::TooLarge, "the answer is over 1 MiB: ask for a smaller page_size")),
    });
    let bytes = answer.unwrap_or_else(|error| {
        if error.code == ErrorCode::Invalid {
            note_dropped(bus, "requests", &request, &error);
        }
        Encoding::of(&request.payload).encode(&ErrorBody::from(error))
    });
    if let Some(inbox) = request.reply {
        let _ = bus.nats.publish(inbox, bytes.into()).await;
    }
}

async fn answer(api: &Api, bus: &Bus, message: &Message) -> Result<Vec<u8>, ApiError> {
    let named = last_token(&message.subject);
    match message.subject.split('.').nth(2) {
        Some("join") => {
            let (with, join): (TokenId, _) = (named.parse()?, decode(message)?);
            let fleet = api.fleet(&Caller { token: Some(with.clone()), is_admin: false }).await?;
            Box::pin(fleet.control(Control::Join { with, join })).await?;
        }
        Some("executors") => {
            let opened = Box::pin(bus.open_decisions(&named.parse()?)).await;
            opened.map_err(|error| ApiError::no_leader(error.to_string()))?;
        }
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
