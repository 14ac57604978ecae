//! A guest's stream of messages. When its tunnel breaks, the server takes it up again at the same offset.

use std::collections::HashMap;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode};
use sandfleet_events::ApiError;
use sandfleet_guest_protocol::filesystem::WatchEvent;
use sandfleet_guest_protocol::{
    CALL_ID_HEADER, CAPTURE_HEADER, Connect, FilesystemMethod, KEEPALIVE_HEADER, LAST_FLAG,
    MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES, Messages, Method, OFFSET_HEADER, PREFIX_BYTES, ProcessEvent,
    Reader, Rpc, RpcCode, SMALL_OUTPUT_BYTES, Selector, Start, TIMEOUT_HEADER, Update, envelope,
    event_message, last_message, to_json,
};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::time::{Instant, sleep, timeout};

use super::guest::{FIRST_RETRY_DELAY, Guest, Payload, Repeat, head_for, knows_ids, new_id, read_if_small};
use super::tunnels::{OpenCall, unreachable_sandbox};

/// So that neither a client nor a proxy takes an outage, or a frozen guest, for a dead server.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const DETACH_TIMEOUT: Duration = Duration::from_mins(1);

pub(crate) struct GuestStream {
    guest: Guest,
    messages: Messages<Incoming>,
    /// Of the stream's first byte of output, if the guest counts them.
    pub offset: Option<u64>,
    /// How much the guest keeps of each output, if it captures them.
    pub(super) capture_limit: Option<u64>,
    /// None if a break ends the stream.
    resume_point: Option<ResumePoint>,
    keepalive: Option<Bytes>,
    has_ended: bool,
    /// None if the client connects again by itself, and so need not be waited for.
    _call: Option<OpenCall>,
}

/// What it takes to go on after a break. Dropping it tells the guest that this reader will not return.
struct ResumePoint {
    guest: Guest,
    source: Source,
    process: Selector,
    reader: String,
    offset: u64,
    /// From the client's own limit on the stream.
    deadline: Option<Instant>,
    has_started: bool,
    detaches: bool,
}

enum Source {
    Command,
    /// With the request.
    Watch(Box<Parts>, Bytes),
}

/// As much of a command's event as it takes to count.
#[derive(Deserialize)]
struct Outline<'a> {
    #[serde(borrow)]
    event: EventOutline<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum EventOutline<'a> {
    Start { pid: u32 },
    Data(#[serde(borrow)] HashMap<&'a str, &'a str>),
    End(IgnoredAny),
    Keepalive(IgnoredAny),
}

/// For a field that the guests of release 0.1.0 do not know.
pub(super) fn too_old_for(field: &str) -> ApiError {
    ApiError::invalid(format!(
        "{field}: this sandbox was started by an earlier release, which keeps no record of commands: \
         leave it out, or use a new sandbox"
    ))
}

async fn decode<T: DeserializeOwned>(body: &Bytes) -> Option<T> {
    Messages::new(Full::new(body.clone()), MAX_REQUEST_BYTES).next().await.ok().flatten()
}

fn deadline_of(head: &Parts) -> Option<Instant> {
    let millis = head.headers.get(TIMEOUT_HEADER)?.to_str().ok()?.trim().parse().ok();
    Instant::now().checked_add(Duration::from_millis(millis.filter(|&millis| millis > 0)?))
}

impl Guest {
    /// For the methods that answer with a stream.
    pub async fn open_stream(&self, request: Request<Body>) -> Result<GuestStream, ApiError> {
        let (head, body) = request.into_parts();
        let _call = self.tunnels.begin_call();
        let body = match read_if_small(&head, body, &self.allocation()).await? {
            Payload::Kept(body) => body,
            Payload::Streamed(body) => return self.stream_of(self.send_streamed(&head, body).await?, None),
        };
        let opened = match Rpc::at(head.uri.path()) {
            Some(Rpc::Process(Method::Start)) => match decode::<Start>(&body).await {
                Some(start) => {
                    let needs_ids = start.id.is_some() || start.reader.is_some() || start.capture.is_some();
                    match self.start(&head, start).await? {
                        None if needs_ids => return Err(too_old_for("id")),
                        opened => opened,
                    }
                }
                None => None,
            },
            Some(Rpc::Process(Method::Connect)) => match decode(&body).await {
                Some(connect) => Some(self.connect(&head, connect).await?),
                None => None,
            },
            Some(Rpc::Filesystem(FilesystemMethod::WatchDir)) => return self.watch(head, body).await,
            _ => None,
        };
        let stream = match opened {
            Some(stream) => stream,
            // The guest is an old one, or has the words for what is wrong with the request.
            None => self.open_plainly(&head, body).await?,
        };
        Ok(GuestStream { keepalive: Some(event_message(ProcessEvent::Keepalive {})), ..stream })
    }

    pub(super) async fn open_plainly(&self, head: &Parts, body: Bytes) -> Result<GuestStream, ApiError> {
        self.stream_of(self.send(head, body, Repeat::Never, None).await?, None)
    }

    /// None if the guest knows no ids. It has then refused the request, and run nothing.
    pub(super) async fn start(
        &self,
        head: &Parts,
        mut start: Start,
    ) -> Result<Option<GuestStream>, ApiError> {
        // Whoever names a captured command may come back for its result.
        let is_awaited = start.id.is_some() && start.capture.is_some();
        let id = start.id.get_or_insert_with(new_id).clone();
        let mut resume_point =
            start.reader.is_none().then(|| self.resume_point(Source::Command, Selector::Id(id.clone())));
        if let Some(resume_point) = &mut resume_point {
            if is_awaited {
                resume_point.reader = id;
                resume_point.detaches = false;
            }
            start.reader = Some(resume_point.reader());
        }
        let body = start.encode();
        drop(start);
        let answer = self.send_for(resume_point.as_mut(), head, body).await?;
        let is_served = knows_ids(&answer);
        Ok(Some(self.stream_for_reader(answer, resume_point)?).filter(|_| is_served))
    }

    async fn connect(&self, head: &Parts, mut connect: Connect) -> Result<GuestStream, ApiError> {
        let mut resume_point =
            connect.reader.is_none().then(|| self.resume_point(Source::Command, connect.process.clone()));
        if let Some(resume_point) = &mut resume_point {
            resume_point.deadline = deadline_of(head);
            connect.reader = Some(resume_point.reader());
        }
        let answer = self.send_for(resume_point.as_mut(), head, envelope(&connect)).await?;
        let is_served = knows_ids(&answer) || connect.offset.is_none();
        Some(self.stream_for_reader(answer, resume_point)?)
            .filter(|_| is_served)
            .ok_or_else(|| too_old_for("offset"))
    }

    async fn watch(&self, mut head: Parts, body: Bytes) -> Result<GuestStream, ApiError> {
        let id = new_id();
        head.headers.insert(CALL_ID_HEADER, id.as_str().try_into().expect("an id is digits"));
        let mut resume_point =
            self.resume_point(Source::Watch(Box::new(head.clone()), body.clone()), Selector::Id(id.clone()));
        resume_point.reader = id;
        resume_point.deadline = deadline_of(&head);
        let answer = self.send_for(Some(&mut resume_point), &head, body).await?;
        let stream = self.stream_of(answer, Some(resume_point))?;
        Ok(GuestStream { keepalive: Some(envelope(&WatchEvent::Keepalive {})), ..stream })
    }

    /// After a refusal, the guest has no reader to be told of.
    async fn send_for(
        &self,
        resume_point: Option<&mut ResumePoint>,
        head: &Parts,
        body: Bytes,
    ) -> Result<Response<Incoming>, ApiError> {
        let answer = self.send(head, body, Repeat::Safe, None).await;
        if let (Err(_), Some(resume_point)) = (&answer, resume_point) {
            resume_point.detaches = false;
        }
        answer
    }

    fn resume_point(&self, source: Source, process: Selector) -> ResumePoint {
        let guest = self.clone();
        let reader = new_id();
        ResumePoint {
            guest,
            source,
            process,
            reader,
            offset: 0,
            deadline: None,
            has_started: false,
            detaches: true,
        }
    }

    /// With no resume point, the client is the reader.
    fn stream_for_reader(
        &self,
        answer: Response<Incoming>,
        resume_point: Option<ResumePoint>,
    ) -> Result<GuestStream, ApiError> {
        let is_own = resume_point.is_some();
        let stream = self.stream_of(answer, resume_point)?;
        Ok(if is_own { stream } else { GuestStream { _call: None, ..stream } })
    }

    fn stream_of(
        &self,
        answer: Response<Incoming>,
        resume_point: Option<ResumePoint>,
    ) -> Result<GuestStream, ApiError> {
        let number =
            |name| answer.headers().get(name).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        let offset = number(OFFSET_HEADER);
        let capture_limit = number(CAPTURE_HEADER);
        let resume_point = resume_point.and_then(|mut resume_point| {
            // Without an offset the guest has refused, or is an old one.
            resume_point.detaches &= offset.is_some();
            resume_point.offset = offset?;
            Some(resume_point)
        });
        Ok(GuestStream {
            guest: self.clone(),
            messages: self.messages_of(answer)?,
            offset,
            capture_limit,
            resume_point,
            keepalive: None,
            has_ended: false,
            _call: Some(self.tunnels.begin_call()),
        })
    }

    fn messages_of(&self, answer: Response<Incoming>) -> Result<Messages<Incoming>, ApiError> {
        match answer.status() {
            StatusCode::OK => Ok(Messages::new(answer.into_body(), MAX_MESSAGE_BYTES)),
            status => Err(unreachable_sandbox(&self.sandbox.key, &format!("its guest answered {status}"))),
        }
    }
}

impl GuestStream {
    /// One whole message. Stop after the one that has [`LAST_FLAG`], or after an error.
    pub(super) async fn next(&mut self) -> Result<Bytes, ApiError> {
        if self.has_ended {
            return Ok(last_message(None));
        }
        loop {
            match (self.messages.next_envelope().await, &mut self.resume_point) {
                (Ok(Some(message)), None) => return Ok(message),
                (Ok(Some(message)), Some(resume_point)) => match resume_point.pass(&message) {
                    MessageKind::Repeat => {}
                    kind => {
                        self.has_ended = kind == MessageKind::End;
                        return Ok(message);
                    }
                },
                (Err(error), _) if error.code != RpcCode::Unavailable => {
                    return Err(self.guest.explain(&error.message).await);
                }
                (_, None) => return Err(self.guest.explain_break().await),
                (_, Some(resume_point)) => self.messages = resume_point.resume().await?,
            }
        }
    }

    /// The guest's stream is read only as the caller does.
    pub fn into_messages(self) -> BoxStream<'static, Result<Bytes, ApiError>> {
        let keepalive = self.keepalive.clone();
        let messages = stream::unfold(Some(self), |stream| async move {
            let mut stream = stream?;
            let message = stream.next().await;
            let has_more = message.as_ref().is_ok_and(|message| message[0] & LAST_FLAG == 0);
            Some((message, has_more.then_some(stream)))
        });
        let Some(keepalive) = keepalive else { return messages.boxed() };
        stream::unfold((messages.boxed(), keepalive), |(mut messages, keepalive)| async move {
            let next = timeout(KEEPALIVE_INTERVAL, messages.next()).await;
            Some((next.unwrap_or_else(|_| Some(Ok(keepalive.clone())))?, (messages, keepalive)))
        })
        .boxed()
    }
}

#[derive(PartialEq)]
enum MessageKind {
    New,
    /// The client has had it before the break.
    Repeat,
    End,
}

impl ResumePoint {
    fn reader(&self) -> Reader {
        Reader { id: self.reader.clone(), acknowledges: false }
    }

    fn pass(&mut self, message: &Bytes) -> MessageKind {
        if message[0] & LAST_FLAG != 0 {
            self.detaches = true;
            return MessageKind::New;
        }
        if let Source::Watch(..) = self.source {
            if *message != envelope(&WatchEvent::Keepalive {}) {
                self.offset = self.offset.saturating_add(message.len() as u64);
            }
            return MessageKind::New;
        }
        match serde_json::from_slice(&message[PREFIX_BYTES..]).map(|Outline { event }| event) {
            Ok(EventOutline::Start { .. }) if self.has_started => return MessageKind::Repeat,
            Ok(EventOutline::Start { pid }) => {
                self.has_started = true;
                // Another command may get the same tag.
                if let Selector::Tag(_) = self.process {
                    self.process = Selector::Pid(pid);
                }
            }
            Ok(EventOutline::Data(outputs)) => {
                let bytes: usize =
                    outputs.values().map(|base64| base64.trim_end_matches('=').len() * 3 / 4).sum();
                self.offset = self.offset.saturating_add(bytes as u64);
            }
            Ok(EventOutline::End(IgnoredAny)) => {
                self.detaches = self.offset > SMALL_OUTPUT_BYTES;
                return MessageKind::End;
            }
            Ok(EventOutline::Keepalive(IgnoredAny)) | Err(_) => {}
        }
        MessageKind::New
    }

    async fn resume(&self) -> Result<Messages<Incoming>, ApiError> {
        sleep(FIRST_RETRY_DELAY).await;
        let (mut head, body) = match &self.source {
            Source::Command => {
                let process = self.process.clone();
                let offset = Some(self.offset);
                let connect = Connect { process, offset, reader: Some(self.reader()) };
                (head_for(hyper::Method::POST, &Method::Connect.path()), envelope(&connect))
            }
            Source::Watch(head, body) => (Parts::clone(head), body.clone()),
        };
        head.headers.insert(OFFSET_HEADER, self.offset.into());
        head.headers.remove(KEEPALIVE_HEADER);
        if let Some(deadline) = self.deadline {
            let left = deadline.saturating_duration_since(Instant::now());
            head.headers.insert(TIMEOUT_HEADER, (left.as_millis() as u64).max(1).into());
        }
        self.guest.messages_of(self.guest.send(&head, body, Repeat::Resumption, None).await?)
    }
}

impl Drop for ResumePoint {
    fn drop(&mut self) {
        let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| self.detaches) else {
            return;
        };
        let update = Update { detach: Some(self.reader.clone()), ..Update::of(self.process.clone()) };
        // The command must not wait for this reader even if the reader's token has been revoked.
        let guest = Guest { token: None, ..self.guest.clone() };
        runtime.spawn(async move {
            let head = head_for(hyper::Method::POST, &Method::Update.path());
            // If the update is lost, the guest stops waiting by itself.
            let _ =
                timeout(DETACH_TIMEOUT, guest.send(&head, to_json(&update), Repeat::Resumption, None)).await;
        });
    }
}
