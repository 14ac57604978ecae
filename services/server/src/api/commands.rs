//! Commands in a sandbox, its main command's output, and what it uses. All go through a tunnel to its agent.

use std::time::Duration;

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::{Request, Response};
use sandfleet_actors::SandboxRecord;
use sandfleet_bus::internal::{Service, Tunnel};
use sandfleet_events::{
    ApiError, Encoding, Exec, ExecResult, Logs, MAX_MESSAGE_BYTES, SandboxKey, SandboxState, SandboxUsage,
};
use sandfleet_guest::protocol::{
    Blob, CloseStdin, Events, INPUT_BYTES, Input, Method, Output, ProcessEvent, Program, Selector, SendInput,
    Start, TIMEOUT_HEADER, to_json,
};
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::guest::{ANSWER_PATIENCE, START_PATIENCE};
use super::tunnels::{unreachable_sandbox, why_it_broke};
use super::{Api, Freshness};

impl Api {
    /// Calls one method of the guest's process service. The answer's body streams.
    pub async fn call_guest(
        &self,
        key: &SandboxKey,
        method: Method,
        body: Bytes,
        time_limit: Option<Duration>,
    ) -> Result<Response<Incoming>, ApiError> {
        // A command that runs already still takes input and signals, which wait for the resumption.
        let sandbox = match method {
            Method::Start | Method::Connect | Method::List => self.awake(key).await?,
            _ => self.once_started(key).await?,
        };
        let mut request = Request::post(method.path());
        if let Some(limit) = time_limit {
            request = request.header(TIMEOUT_HEADER, limit.as_millis().to_string());
        }
        self.relay(&sandbox, request.body(body.into()).expect("the path and headers are well-formed")).await
    }

    /// Keeps the first `most_bytes` of each output.
    pub async fn exec(
        &self,
        key: &SandboxKey,
        exec: Exec,
        most_bytes: usize,
    ) -> Result<ExecResult, ApiError> {
        let time_limit = exec.validate()?;
        let stdin = exec.stdin.unwrap_or_default();
        let start =
            Start { process: Program::of(&exec.command), stdin: Some(!stdin.is_empty()), ..Start::default() };
        let running = async {
            let answer = self.call_guest(key, Method::Start, start.encode(), Some(time_limit)).await?;
            let (started, pid) = tokio::sync::oneshot::channel();
            let feeding = async {
                if let Some(pid) = pid.await.ok().filter(|_| !stdin.is_empty()) {
                    self.feed_stdin(key, Selector::Pid(pid), stdin.as_bytes()).await?;
                }
                std::future::pending().await
            };
            tokio::select! {
                biased;
                collected = collect(Events::new(answer.into_body()), started, most_bytes) => Ok(collected),
                failed = feeding => failed,
            }
        };
        let why = match timeout(START_PATIENCE + time_limit + ANSWER_PATIENCE, running).await {
            Ok(Ok(Ok(result))) => return Ok(result),
            Ok(Ok(Err(why))) => why,
            Ok(Err(refusal)) => return Err(refusal),
            Err(_) => "its guest did not answer".to_owned(),
        };
        Err(self.explain(&self.view.sandbox(key)?.receipt(false), &why).await)
    }

    async fn feed_stdin(&self, key: &SandboxKey, process: Selector, bytes: &[u8]) -> Result<(), ApiError> {
        for chunk in bytes.chunks(INPUT_BYTES) {
            let input = SendInput { process: process.clone(), input: Input::Stdin(Blob(chunk.to_vec())) };
            // A command need not read its input.
            if !self.call_guest(key, Method::SendInput, to_json(&input), None).await?.status().is_success() {
                break;
            }
        }
        self.call_guest(key, Method::CloseStdin, to_json(&CloseStdin { process }), None).await.map(drop)
    }

    pub async fn logs(&self, key: &SandboxKey) -> Result<Logs, ApiError> {
        let sandbox = self.read(Freshness::Fresh).await?.sandbox(key)?;
        if sandbox.worker().is_none() || sandbox.state() == SandboxState::Starting {
            return Ok(Logs::default());
        }
        self.ask_agent(&sandbox, Service::Logs).await?.map_err(|why| match sandbox.ending() {
            Some(_) => ApiError::not_found(format!("sandbox {key} has no output to show: {why}")),
            None => unreachable_sandbox(key, &why),
        })
    }

    /// It resumes nothing.
    pub async fn usage(&self, key: &SandboxKey) -> Result<SandboxUsage, ApiError> {
        let sandbox = self.once_started(key).await?;
        match self.ask_agent(&sandbox, Service::Usage).await? {
            Ok(usage) => Ok(usage),
            Err(why) => Err(self.explain(&sandbox.receipt(false), &why).await),
        }
    }

    /// The inner error says why no answer came.
    pub(super) async fn ask_agent<T: DeserializeOwned>(
        &self,
        sandbox: &SandboxRecord,
        service: Service,
    ) -> Result<Result<T, String>, ApiError> {
        let (Tunnel { stream, outcome }, mut json) = (self.open_tunnel(sandbox, service).await?, Vec::new());
        let _ = timeout(ANSWER_PATIENCE, stream.take(MAX_MESSAGE_BYTES as u64).read_to_end(&mut json)).await;
        Ok(match Encoding::Json.decode(&json) {
            Ok(answer) => Ok(answer),
            Err(_) => Err(why_it_broke(outcome).await),
        })
    }
}

async fn collect(
    mut events: Events<Incoming>,
    started: tokio::sync::oneshot::Sender<u32>,
    most_bytes: usize,
) -> Result<ExecResult, String> {
    let (mut started, mut result) = (Some(started), ExecResult::default());
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    result.exit_code = loop {
        let (kept, Blob(bytes)) = match events.next().await {
            Ok(ProcessEvent::Start { pid }) => {
                started.take().map(|started| started.send(pid));
                continue;
            }
            Ok(ProcessEvent::Data(Output::Stdout(bytes) | Output::Pty(bytes))) => (&mut stdout, bytes),
            Ok(ProcessEvent::Keepalive {}) => continue,
            Ok(ProcessEvent::Data(Output::Stderr(bytes))) => (&mut stderr, bytes),
            Ok(ProcessEvent::End(end)) => break end.exit_code,
            Err(error) => {
                let Some(exit_code) = error.exit_code() else { return Err(error.message) };
                result.timed_out = started.is_none();
                if !result.timed_out {
                    stderr = error.message.into_bytes();
                }
                break exit_code;
            }
        };
        let room = most_bytes - kept.len();
        result.truncated |= bytes.len() > room;
        kept.extend_from_slice(&bytes[..bytes.len().min(room)]);
    };
    [result.stdout, result.stderr] =
        [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Ok(result)
}
