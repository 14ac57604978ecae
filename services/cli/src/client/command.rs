//! A command in a sandbox, whose stream is taken up again when it breaks. No output or input is lost or doubled.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use reqwest::Body;
use sandfleet_events::{ErrorCode, Sandbox, SandboxId, SandboxState, Uid};
use sandfleet_guest_protocol::{
    ACKNOWLEDGE_BYTES, Acknowledgement, Connect, Events, Method, ProcessEvent, Reader, RpcCode, RpcError,
    SMALL_OUTPUT_BYTES, Selector, Start, Update, WithCallId, envelope, to_json,
};
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::timeout;

use super::answer::has_code;
use super::api::Client;
use super::call::Call;
use super::outage::{Outage, SILENCE_TIMEOUT, unless_silent};

const DETACH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Command<'a> {
    client: &'a Client,
    sandbox: &'a SandboxId,
    pub process: Selector,
    /// The id of both the command and its reader. None if the sandbox's guest knows no ids.
    id: Option<String>,
    /// How many bytes of output have come.
    offset: watch::Sender<u64>,
}

fn new_id() -> String {
    format!("{}{}", Uid(rand::random()), Uid(rand::random()))
}

/// An error that the guest gave, or that the stream broke with, holds an [`RpcError`].
async fn next_event(events: &mut Events<Body>) -> anyhow::Result<ProcessEvent> {
    Ok(events.next().await?)
}

fn rpc_code(error: &anyhow::Error) -> Option<RpcCode> {
    error.downcast_ref::<RpcError>().map(|error| error.code)
}

fn is_final_error_of_guest(error: &anyhow::Error) -> bool {
    rpc_code(error).is_some_and(|code| code != RpcCode::Unavailable)
}

impl<'a> Command<'a> {
    /// With `start.id`, joins the command of that id if there is one.
    pub async fn start(
        client: &'a Client,
        sandbox: &'a SandboxId,
        mut start: Start,
    ) -> anyhow::Result<(Self, Events<Body>)> {
        let is_named = start.id.is_some();
        let id = start.id.take().unwrap_or_else(new_id);
        let mut command = Self {
            client,
            sandbox,
            process: Selector::Id(id.clone()),
            id: Some(id),
            offset: watch::Sender::new(0),
        };
        start.id = command.id.clone();
        start.reader = command.reader();
        let mut outage = Outage::new(client);
        let mut may_run = false;
        loop {
            let error = match unless_silent(command.open(Method::Start, start.encode())).await {
                Ok((pid, events)) => {
                    if command.id.is_none() {
                        command.process = Selector::Pid(pid);
                    }
                    return Ok((command, events));
                }
                Err(error) => error,
            };
            let is_invalid =
                has_code(&error, ErrorCode::Invalid) || rpc_code(&error) == Some(RpcCode::InvalidArgument);
            // The server has waited already, and has sent nothing.
            let is_unreachable = has_code(&error, ErrorCode::SandboxUnreachable) && !may_run;
            if is_invalid && !is_named && command.id.take().is_some() {
                // Nothing has run. The guest may be of a release that knows no ids.
                start.id = None;
                start.reader = None;
            } else if command.id.is_none() || is_unreachable || is_final_error_of_guest(&error) {
                return Err(error);
            } else {
                may_run = true;
                outage.wait(error).await?;
            }
        }
    }

    fn reader(&self) -> Option<Reader> {
        self.id.clone().map(|id| Reader { id, acknowledges: true })
    }

    async fn call(&self, method: Method, body: Bytes) -> anyhow::Result<Body> {
        let path = format!("sandboxes/{}/process/{method:?}", self.sandbox);
        self.client.open(&Call::new(hyper::Method::POST, path).bytes(body)).await
    }

    /// Gives the pid too.
    async fn open(&self, method: Method, body: Bytes) -> anyhow::Result<(u32, Events<Body>)> {
        let mut events = Events::new(self.call(method, body).await?);
        loop {
            match next_event(&mut events).await? {
                ProcessEvent::Start { pid } => return Ok((pid, events)),
                ProcessEvent::Keepalive {} => {}
                _ => {
                    return Err(RpcError::new(RpcCode::Internal, "the guest's answer is out of order").into());
                }
            }
        }
    }

    /// Replaces `events` if their stream breaks.
    pub async fn next(&self, events: &mut Events<Body>) -> anyhow::Result<ProcessEvent> {
        let Some(reader) = self.reader() else { return next_event(events).await };
        let mut outage = Outage::new(self.client);
        loop {
            let mut error = match unless_silent(next_event(events)).await {
                Ok(ProcessEvent::Data(output)) => {
                    self.offset.send_modify(|offset| *offset += output.bytes().len() as u64);
                    return Ok(ProcessEvent::Data(output));
                }
                Ok(event) => return Ok(event),
                Err(error) => error,
            };
            let offset = Some(*self.offset.borrow());
            let connect =
                envelope(&Connect { process: self.process.clone(), offset, reader: Some(reader.clone()) });
            *events = loop {
                if is_final_error_of_guest(&error) {
                    return Err(error);
                }
                outage.wait(error).await?;
                error = match timeout(SILENCE_TIMEOUT, self.open(Method::Connect, connect.clone())).await {
                    Ok(Ok((_, events))) => break events,
                    // To the caller, `not_found` would be the command's own status.
                    Ok(Err(error)) if rpc_code(&error) == Some(RpcCode::NotFound) => {
                        return Err(anyhow!("the sandbox no longer knows the command: {error}"));
                    }
                    Ok(Err(error)) => error,
                    Err(_) => {
                        if self.is_paused().await {
                            outage.end();
                        }
                        anyhow!("sandbox {} does not answer", self.sandbox)
                    }
                };
            };
            outage.end();
        }
    }

    async fn is_paused(&self) -> bool {
        let call = Call::get(format_args!("sandboxes/{}", self.sandbox));
        let sandbox = unless_silent(self.client.call::<Sandbox>(&call)).await;
        sandbox.is_ok_and(|sandbox| sandbox.status.state == SandboxState::Paused)
    }

    /// Calls a method that is no stream. The call takes effect once, however often it is sent.
    pub async fn send(&self, method: Method, request: &impl Serialize) -> anyhow::Result<()> {
        if self.id.is_none() {
            return self.call(method, to_json(request)).await.map(drop);
        }
        let body = to_json(&WithCallId { request, call_id: new_id() });
        let mut outage = Outage::new(self.client);
        loop {
            match timeout(SILENCE_TIMEOUT, self.call(method, body.clone())).await {
                Ok(Ok(_)) => return Ok(()),
                Ok(Err(error)) => outage.wait(error).await?,
                // Input waits for as long as the command does not read it.
                Err(_) => outage.end(),
            }
        }
    }

    /// Tells the guest what it need no longer keep. Without this, the command soon waits.
    pub async fn keep_acknowledging(&self) -> Infallible {
        let mut offsets = self.offset.subscribe();
        let mut acknowledged = 0;
        while let Some(reader) = self.id.clone() {
            let due = offsets.wait_for(|&offset| offset >= acknowledged + ACKNOWLEDGE_BYTES).await;
            let Ok(offset) = due.map(|offset| *offset) else { break };
            let acknowledge = Some(Acknowledgement { reader, offset });
            // The stream tells of any lasting failure.
            let _ =
                self.send(Method::Update, &Update { acknowledge, ..Update::of(self.process.clone()) }).await;
            acknowledged = offset;
        }
        std::future::pending().await
    }

    /// Lets the guest drop a long output.
    pub async fn detach(&self) {
        if self.id.is_some() && *self.offset.borrow() > SMALL_OUTPUT_BYTES {
            let update = Update { detach: self.id.clone(), ..Update::of(self.process.clone()) };
            let _ = timeout(DETACH_TIMEOUT, self.call(Method::Update, to_json(&update))).await;
        }
    }
}
