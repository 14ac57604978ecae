//! Serves the process protocol over HTTP/1.1.

use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited, StreamBody, combinators::BoxBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::net::UnixListener;
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use crate::handover::READ_LEASE_PATH;
use crate::processes::{Processes, Wiring};
use crate::protocol::{
    CloseStdin, Input, MAX_MESSAGE_BYTES, Messages, Method, ProcessEvent, RpcCode, RpcError, STREAM_TYPE,
    Selector, SendInput, SendSignal, Signal, Start, TIMEOUT_HEADER, event_message, last_message, to_json,
};

type Answer = Response<BoxBody<Bytes, Infallible>>;

/// After a failed accept, which means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The agent bounds the number of connections.
pub(crate) async fn serve(listener: UnixListener, processes: Rc<Processes>) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let processes = Rc::clone(&processes);
        let service = hyper::service::service_fn(move |request| {
            let processes = Rc::clone(&processes);
            async move {
                Ok::<_, Infallible>(call(request, processes).await.unwrap_or_else(|error| refusal(&error)))
            }
        });
        spawn_local(
            hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service),
        );
    }
}

async fn call(request: Request<Incoming>, processes: Rc<Processes>) -> Result<Answer, RpcError> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_MESSAGE_BYTES).collect().await.map_err(invalid)?.to_bytes();
    match Method::at(head.uri.path()) {
        Some(Method::Start) => {
            let timeout =
                head.headers.get(TIMEOUT_HEADER).map(|value| value.to_str().unwrap_or_default().parse());
            let timeout = timeout.transpose().map_err(invalid)?.map_or(Duration::MAX, Duration::from_millis);
            return Ok(start(
                Messages::new(Full::new(body), MAX_MESSAGE_BYTES)
                    .next()
                    .await?
                    .ok_or_else(|| invalid("the request is empty"))?,
                timeout,
                processes,
            ));
        }
        Some(Method::SendInput) => {
            let SendInput { process, input: Input::Stdin(bytes) | Input::Pty(bytes) } = parse(&body)?;
            processes.write_stdin(pid(&process)?, &bytes.0).await?;
        }
        Some(Method::CloseStdin) => processes.close_stdin(pid(&parse::<CloseStdin>(&body)?.process)?)?,
        Some(Method::SendSignal) => {
            let SendSignal { process, signal } = parse(&body)?;
            processes.signal(pid(&process)?, signal)?;
        }
        None if head.uri.path() == READ_LEASE_PATH => drop(processes.follow_lease().map_err(invalid)?),
        _ => {
            return Err(RpcError::new(
                RpcCode::Unimplemented,
                "use Start, SendInput, CloseStdin or SendSignal",
            ));
        }
    }
    Ok(answer(StatusCode::OK, "application/json", Full::from("{}").boxed()))
}

fn start(request: Start, timeout: Duration, processes: Rc<Processes>) -> Answer {
    let (messages, mut stream) = mpsc::channel(2);
    spawn_local(async move {
        let outcome = run(&request, timeout, &processes, &messages).await;
        let _ = messages.send(last_message(outcome.err())).await;
    });
    let frames = futures::stream::poll_fn(move |context| {
        stream.poll_recv(context).map(|next| next.map(Frame::data).map(Ok))
    });
    answer(StatusCode::OK, STREAM_TYPE, StreamBody::new(frames).boxed())
}

async fn run(
    request: &Start,
    timeout: Duration,
    processes: &Processes,
    messages: &mpsc::Sender<Bytes>,
) -> Result<(), RpcError> {
    // A client that hangs up does not end the process. Its output is then dropped.
    let send = async |event| drop(messages.send(event_message(event)).await);
    let wiring = if request.stdin == Some(false) { Wiring::WithoutInput } else { Wiring::WithInput };
    let process = processes.start(&request.process, wiring)?;
    let pid = process.pid;
    send(ProcessEvent::Start { pid }).await;
    let mut following = pin!(process.follow(async |output| send(ProcessEvent::Data(output)).await));
    let Ok(end) = tokio::time::timeout(timeout, &mut following).await else {
        let _ = processes.signal(pid, Signal::Kill);
        following.await;
        return Err(RpcError::new(
            RpcCode::DeadlineExceeded,
            format!("the command was killed after {timeout:?}"),
        ));
    };
    send(ProcessEvent::End(end)).await;
    Ok(())
}

fn pid(selector: &Selector) -> Result<u32, RpcError> {
    match selector {
        Selector::Pid(pid) => Ok(*pid),
        Selector::Tag(_) => Err(RpcError::new(RpcCode::NotFound, format!("no command has the {selector}"))),
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, RpcError> {
    serde_json::from_slice(body).map_err(invalid)
}

fn invalid(error: impl std::fmt::Display) -> RpcError {
    RpcError::new(RpcCode::InvalidArgument, error.to_string())
}

fn refusal(error: &RpcError) -> Answer {
    let status = error.code.status();
    answer(status, "application/json", Full::new(to_json(error)).boxed())
}

fn answer(status: StatusCode, content_type: &'static str, body: BoxBody<Bytes, Infallible>) -> Answer {
    let mut answer = Response::new(body);
    *answer.status_mut() = status;
    answer.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    answer
}
