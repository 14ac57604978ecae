//! Request and reply on `api.<tenant>.<verb>`.

use std::sync::Arc;

use async_nats::Message;
use futures::StreamExt;
use sandfleet_actors::{LeaseChange, SandboxFilter};
use sandfleet_bus::internal::{Bus, BusError, ExecRequest, Named, RenewRequest, is_inbox};
use sandfleet_events::{
    ApiError, Claim, Encoding, ErrorBody, ErrorCode, Exec, LeaseRequest, MAX_MESSAGE_BYTES, SandboxKey,
    TenantId, excerpt,
};
use tokio::sync::Semaphore;

use super::{closed, decode, note_dropped};
use crate::api::{Api, Freshness};

/// Requests that are being answered, those that wait for a sandbox included.
const MAX_OPEN_REQUESTS: usize = 16_384;
/// For each output of `exec`. Both fit one reply even if every byte must be escaped.
const MAX_OUTPUT_BYTES: usize = 64 << 10;

pub(super) async fn serve(bus: Bus, api: Arc<Api>) -> Result<impl Future<Output = BusError>, BusError> {
    let messages = bus.nats.subscribe(bus.subjects.api("*", "*")).await;
    let mut messages = messages.map_err(BusError::while_doing("listen for requests"))?;
    let (bus, open) = (Arc::new(bus), Arc::new(Semaphore::new(MAX_OPEN_REQUESTS)));
    Ok(async move {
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
                let answer = answer(&api, &message).await;
                reply(&bus, message, answer).await;
                drop(pass);
            });
        }
        closed()
    })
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
        Encoding::of(&request.payload).encode(&ErrorBody { error })
    });
    if let Some(inbox) = request.reply {
        let _ = bus.nats.publish(inbox, bytes.into()).await;
    }
}

async fn answer(api: &Api, message: &Message) -> Result<Vec<u8>, ApiError> {
    let mut tokens = message.subject.rsplit('.');
    let (verb, tenant) = (tokens.next().unwrap_or_default(), tokens.next().unwrap_or_default());
    let tenant: TenantId = tenant.parse()?;
    let key = |id| SandboxKey { tenant: tenant.clone(), id };
    let named = || decode(message).map(|Named { id }| key(id));
    let encoding = Encoding::of(&message.payload);
    Ok(match verb {
        "claim" => encoding.encode(&api.claim(tenant.clone(), decode::<Claim>(message)?).await?.1),
        "get" => encoding.encode(&api.sandbox(&named()?, Freshness::Fresh).await?),
        "release" => encoding.encode(&api.release(named()?).await?),
        "list" => {
            let filter = SandboxFilter { tenant: Some(tenant.clone()), query: decode(message)? };
            encoding.encode(&api.sandboxes(filter, Freshness::Fresh).await?)
        }
        "pause" => encoding.encode(&api.change_lease(named()?, LeaseChange::Pause, None).await?.1),
        "renew" | "resume" => {
            let RenewRequest { id, ttl_seconds, shutdown_time, timeout } = decode(message)?;
            let lease = LeaseRequest::new(ttl_seconds, shutdown_time);
            let change = if verb == "renew" { LeaseChange::Renew(lease) } else { LeaseChange::Resume(lease) };
            encoding.encode(&api.change_lease(key(id), change, timeout).await?.1)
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
