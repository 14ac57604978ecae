//! Request and reply on `api.<tenant>.<verb>`, `join.<token>` and `executors.<pool>`.

use std::sync::Arc;

use async_nats::{Message, Subject};
use sandfleet_actors::{Fleet, Party, Share};
use sandfleet_bus::internal::{
    Bus, BusError, Delivery, ForkRequest, MoveRequest, Named, Outgoing, PauseRequest, RawConnection,
    RenewRequest, ResumeRequest, SnapshotRequest, is_inbox, last_token,
};
use sandfleet_events::{
    ApiError, Claim, Encoding, ErrorBody, ErrorCode, Fields, Fork, Forks, LeaseRequest, MAX_MESSAGE_BYTES,
    MoveOptions, NewSnapshot, PauseOptions, ResumeOptions, SandboxId, SandboxKey, TenantId, TokenId, excerpt,
};
use sandfleet_model::{Caller, Control, SandboxFilter};
use sandfleet_telemetry::{TRACEPARENT_HEADER, TraceParent, continue_trace, mark_failed};
use serde::Deserialize;
use tokio::sync::mpsc;
use tracing::{Instrument, Span};

use super::messages::{decode, malformed, note_dropped, note_malformed};
use crate::admission::{Queue, REQUEST_BYTES};
use crate::api::IfFull;
use crate::lane::Lane;
use crate::logins::token_of_user;
use crate::state::{Api, Freshness};

/// NATS names the user of a request that comes from another account, after any such header of the caller's own.
const SENDER_HEADER: &str = "Nats-Request-Info";

pub(super) const GUEST_VERBS: [&str; 2] = ["exec", "logs"];

struct Responder {
    api: Arc<Api>,
    bus: Bus,
    outbox: mpsc::Sender<Outgoing>,
}

/// A request that has been let in.
struct Admitted {
    message: Message,
    sender: Option<String>,
    party: Party,
    lane: Lane,
    share: Share,
}

/// What every change to a lease has.
#[derive(Deserialize)]
struct Target {
    id: SandboxId,
}

pub(super) async fn subscribe(bus: &Bus) -> Result<RawConnection, BusError> {
    let subjects = &bus.subjects;
    RawConnection::open(
        bus,
        "requests",
        vec![subjects.api("*", "*"), subjects.join("*"), subjects.executors("*")],
    )
    .await
}

/// A request is let in or refused as it is read, so none waits behind another party's flood.
/// With `fleet` this is the leader's subscription to every verb, which leaves the calls to guests to their queue group.
pub(super) async fn serve(
    bus: Bus,
    connection: RawConnection,
    api: Arc<Api>,
    fleet: Option<Fleet>,
) -> BusError {
    let responder = Arc::new(Responder { api, bus, outbox: connection.outbox() });
    let serving = connection.serve(move |delivery| {
        if fleet.is_some() && is_guest_call(&delivery.subject) {
            return;
        }
        let Some(inbox) = delivery.reply.filter(|reply| is_inbox(reply)).map(Subject::from) else {
            let error = ApiError::invalid("its reply subject must start with _INBOX");
            return note_dropped(&responder.bus, "requests", &delivery.subject, &error);
        };
        match responder.admit(fleet.as_ref(), &delivery) {
            // The task outlives the term, so that its caller hears that the server stepped down.
            Ok(request) => {
                let span = span_of(&delivery);
                tokio::spawn(Arc::clone(&responder).respond(inbox, request).instrument(span));
            }
            Err(refusal) => {
                let payload = Encoding::of(delivery.payload).encode(&ErrorBody::from(refusal));
                if responder.outbox.try_send(Outgoing::new(inbox, payload.into())).is_err() {
                    responder
                        .bus
                        .drops
                        .note("refusals", "requests came faster than NATS took their refusals");
                }
            }
        }
    });
    serving.await
}

/// Named for the verb of `api.<tenant>.<verb>`, or else for `join` or `executors`.
fn span_of(delivery: &Delivery<'_>) -> Span {
    let word = |index| delivery.subject.split('.').nth(index);
    let span = tracing::info_span!(
        "request",
        otel.name = format!("NATS {:.10}", word(4).or(word(2)).unwrap_or_default()),
        otel.kind = "server",
    );
    continue_trace(span, || TraceParent::parse(delivery.header(TRACEPARENT_HEADER)?))
}

fn is_guest_call(subject: &str) -> bool {
    subject.split('.').nth(4).is_some_and(|verb| GUEST_VERBS.contains(&verb))
}

fn classify(subject: &str) -> Result<(Party, Lane), ApiError> {
    let mut tokens = subject.split('.').skip(2);
    let kind = tokens.next();
    let name = tokens.next().unwrap_or_default();
    let lane = match tokens.next().filter(|_| kind == Some("api")) {
        None => return Ok((Party::Token(name.parse()?), Lane::Operator)),
        Some("create_build" | "start_build") => Lane::Claims,
        Some("list_builds") => Lane::History,
        Some("revoke_link") => Lane::Leases,
        Some("create_link") => Lane::Claims,
        Some("renew" | "release" | "pause" | "resume") => Lane::Leases,
        Some("claim" | "move" | "fork" | "snapshot") => Lane::Claims,
        Some("list" | "usage") => Lane::History,
        Some("list_volumes") => Lane::History,
        Some(_) => Lane::Calls,
    };
    Ok((Party::Tenant(name.parse()?), lane))
}

impl Responder {
    fn admit(&self, fleet: Option<&Fleet>, delivery: &Delivery<'_>) -> Result<Admitted, ApiError> {
        if !delivery.is_well_formed() {
            note_malformed(&self.bus, &delivery.subject);
            return Err(malformed());
        }
        let (party, lane) = classify(&delivery.subject)
            .inspect_err(|error| note_dropped(&self.bus, "requests", &delivery.subject, error))?;
        // A claim that the actors would refuse is not even decoded.
        if lane == Lane::Claims && fleet.is_some_and(|fleet| !fleet.has_room_for_claim(&party)) {
            return Err(self.api.admission.refuse_for_memory(&party, lane));
        }
        let share = self.api.admission.admit(&party, lane, REQUEST_BYTES, delivery.payload.len())?;
        let sender = delivery.header(SENDER_HEADER).map(str::to_owned);
        Ok(Admitted { message: delivery.to_message(), sender, party, lane, share })
    }

    async fn respond(self: Arc<Self>, inbox: Subject, request: Admitted) {
        let payload = self.answer_in_turn(&request).await.unwrap_or_else(|error| {
            mark_failed(&Span::current(), error.code);
            if error.code == ErrorCode::Invalid {
                note_dropped(&self.bus, "requests", &request.message.subject, &error);
            }
            Encoding::of(&request.message.payload).encode(&ErrorBody::from(error))
        });
        let mut reply = Outgoing::new(inbox, payload.into());
        reply.guard = Some(Box::new(request.share));
        let _ = self.outbox.send(reply).await;
    }

    async fn answer_in_turn(&self, request: &Admitted) -> Result<Vec<u8>, ApiError> {
        let (Admitted { message, sender, party, lane, share }, admission) = (request, &self.api.admission);
        let _turn = match lane {
            Lane::History => Some(Box::pin(admission.wait_for_turn(party, *lane, Queue::Lists)).await?),
            _ => None,
        };
        if *lane == Lane::Leases
            && let Ok(Target { id }) = decode::<Target>(message)
            && !share.try_grow(self.api.admission.answer_bytes(party, id))
        {
            return Err(admission.refuse_for_memory(party, *lane));
        }
        let bytes = answer(&self.api, message, sender.as_deref()).await?;
        if bytes.len() > MAX_MESSAGE_BYTES {
            return Err(ApiError::new(
                ErrorCode::TooLarge,
                "the answer is over 1 MiB: ask for a smaller page_size",
            ));
        }
        // Only the answer to a read can be withheld.
        if !matches!(last_token(&message.subject), "get" | "list" | "usage" | "logs" | "links" | "metrics") {
            share.overdraw_to(bytes.len());
        } else if bytes.len() > REQUEST_BYTES && !share.try_grow(bytes.len()) {
            return Err(admission.refuse_for_memory(party, *lane));
        }
        Ok(bytes)
    }
}

async fn answer(api: &Arc<Api>, message: &Message, sender: Option<&str>) -> Result<Vec<u8>, ApiError> {
    let named = last_token(&message.subject);
    match message.subject.split('.').nth(2) {
        Some("join") => {
            let (with, join): (TokenId, _) = (named.parse()?, decode(message)?);
            let fleet = api.fleet(&Caller { token: Some(with.clone()), is_admin: false }).await?;
            Box::pin(fleet.control(Control::Join { with, join })).await?;
        }
        Some("executors") => Box::pin(api.rewind_decisions(&named.parse()?)).await?,
        // Boxed, so that its large future does not make every request's task large.
        _ if is_guest_call(&message.subject) => {
            return Box::pin(answer_guest_call(api, message, sender)).await;
        }
        _ => return answer_tenant(api, &caller(api, sender)?, message).await,
    }
    Ok(Encoding::of(&message.payload).encode(&serde_json::Map::new()))
}

/// Nobody on the bus is an admin.
fn caller(api: &Api, header: Option<&str>) -> Result<Caller, ApiError> {
    Ok(Caller { token: valid_token_of(api, header)?.or_else(|| Some(TokenId::bus())), is_admin: false })
}

/// None for a sender that has the servers' own login.
fn valid_token_of(api: &Api, header: Option<&str>) -> Result<Option<TokenId>, ApiError> {
    #[derive(Deserialize)]
    struct Sender<'a> {
        user: &'a str,
    }
    let sender = header.and_then(|header| serde_json::from_str::<Sender<'_>>(header).ok());
    let token = sender.and_then(|sender| token_of_user(&api.region, sender.user));
    // A token's connection is closed only a moment after the token is revoked.
    token.as_ref().map(|token| api.valid_token(token)).transpose()?;
    Ok(token)
}

async fn answer_guest_call(api: &Api, message: &Message, sender: Option<&str>) -> Result<Vec<u8>, ApiError> {
    let tenant: TenantId = message.subject.rsplit('.').nth(1).unwrap_or_default().parse()?;
    let data_plane = &api.data_plane;
    data_plane.catch_up().await?;
    let token = valid_token_of(api, sender)?;
    let encoding = Encoding::of(&message.payload);
    if last_token(&message.subject) == "exec" {
        return Ok(encoding.encode(&data_plane.exec_over_bus(tenant, decode(message)?, token).await?));
    }
    let Named { id } = decode(message)?;
    Ok(encoding.encode(&api.logs(&SandboxKey { tenant, id }, None).await?))
}

async fn answer_tenant(api: &Arc<Api>, caller: &Caller, message: &Message) -> Result<Vec<u8>, ApiError> {
    let mut tokens = message.subject.rsplit('.');
    let verb = tokens.next().unwrap_or_default();
    let tenant = tokens.next().unwrap_or_default();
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
        "usage" => {
            let summing = api.sum_usage(Some(tenant.clone()), true, decode(message)?, Freshness::Fresh);
            encoding.encode(&Box::pin(summing).await?)
        }
        _ if super::webhooks::VERBS.contains(&verb) => {
            Box::pin(super::webhooks::answer(api, caller, tenant.clone(), verb, message)).await?
        }
        "renew" => {
            let RenewRequest { id, ttl_seconds, shutdown_time, timeout } = decode(message)?;
            let lease = LeaseRequest::new(ttl_seconds, shutdown_time);
            encoding.encode(&api.renew(caller, key(id), lease, timeout).await?.1)
        }
        "pause" => {
            let PauseRequest { id, memory, wait, timeout } = decode(message)?;
            let mut options = PauseOptions::default();
            options.memory = memory;
            encoding.encode(&api.pause(caller, key(id), &options, wait.unwrap_or_default(), timeout).await?.1)
        }
        "resume" => {
            let ResumeRequest { id, ttl_seconds, shutdown_time, timeout, memory, is_wake } = decode(message)?;
            let mut options = ResumeOptions::default();
            options.ttl_seconds = ttl_seconds;
            options.shutdown_time = shutdown_time;
            options.memory = memory;
            encoding.encode(&Box::pin(api.resume(caller, key(id), &options, is_wake, timeout)).await?.1)
        }
        "move" => {
            let MoveRequest { id, worker, timeout } = decode(message)?;
            let mut options = MoveOptions::default();
            options.worker = worker;
            encoding.encode(&Box::pin(api.move_sandbox(caller, key(id), &options, timeout)).await?.1)
        }
        _ if super::volumes::VERBS.contains(&verb) => {
            Box::pin(super::volumes::answer(api, caller, tenant.clone(), verb, message)).await?
        }
        _ if super::secrets::VERBS.contains(&verb) => {
            Box::pin(super::secrets::answer(api, caller, tenant.clone(), verb, message)).await?
        }
        "snapshot" => {
            let SnapshotRequest { id, name, memory } = decode(message)?;
            let mut wanted = NewSnapshot::new(name);
            wanted.memory = memory;
            encoding.encode(&Box::pin(api.snapshot(caller, &key(id), wanted)).await?)
        }
        "create_link" | "links" | "revoke_link" => {
            Box::pin(super::links::answer(api, caller, tenant.clone(), verb, message)).await?
        }
        "metrics" => {
            let sandfleet_bus::internal::MetricsRequest { id, from, to } = decode(message)?;
            encoding.encode(&Box::pin(api.sandbox_metrics(&key(id), from, to)).await?)
        }
        _ if super::builds::VERBS.contains(&verb) => {
            Box::pin(super::builds::answer(api, caller, tenant.clone(), verb, message)).await?
        }
        "fork" => {
            let ForkRequest { id, fork_id, count, ttl_seconds, memory, timeout } = decode(message)?;
            let mut fork = Fork::new(count, ttl_seconds);
            fork.id = fork_id;
            fork.memory = memory;
            let copies = Box::pin(api.fork(caller, &key(id), fork, timeout)).await?;
            encoding
                .encode(&Forks::from(Fields::<Forks> { items: copies.into_iter().map(Into::into).collect() }))
        }
        _ => {
            let verbs = "claim, get, list, renew, pause, resume, move, snapshot, fork, create_link, links, revoke_link, metrics, release, exec or logs";
            return Err(ApiError::not_found(format!(
                "{} is not a verb: use {verbs}, or another of docs/api.md",
                excerpt(verb)
            )));
        }
    })
}
