//! Commands in a sandbox, and its main command's output. Both go through a tunnel to its agent.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use sandfleet_actors::{Receipt, SandboxRecord};
use sandfleet_bus::internal::{Service, Tunnel, TunnelError, TunnelRequest};
use sandfleet_events::{
    ApiError, Encoding, ErrorCode, Exec, ExecResult, Logs, MAX_MESSAGE_BYTES, SandboxKey, SandboxState, Uid,
};
use sandfleet_guest::protocol::{
    Blob, CloseStdin, Events, INPUT_BYTES, Input, Method, Output, ProcessEvent, Program, Selector, SendInput,
    Start, TIMEOUT_HEADER, to_json,
};
use tokio::io::AsyncReadExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::{Api, Freshness, MAX_TUNNELS};

/// How long a command waits for a sandbox that is still starting.
const START_PATIENCE: Duration = Duration::from_secs(10);
/// When a stream breaks, the reason may take this long to reach the log.
const END_PATIENCE: Duration = Duration::from_secs(1);
/// How long an agent or guest may take beyond what it was asked to wait.
const ANSWER_PATIENCE: Duration = Duration::from_secs(5);

impl Api {
    /// Calls one method of the guest's process service. The answer's body streams.
    pub async fn call_guest(
        &self,
        key: &SandboxKey,
        method: Method,
        body: Bytes,
        time_limit: Option<Duration>,
    ) -> Result<Response<Incoming>, ApiError> {
        let sandbox = self.once_started(key).await?;
        if let Some(refusal) = sandbox.refusal_if_over() {
            return Err(refusal);
        }
        // A command that runs already still takes input and signals, which wait for the resumption.
        if method == Method::Start && sandbox.state() == SandboxState::Paused {
            return Err(ApiError::conflict(format!("sandbox {key} is paused: resume it first")));
        }
        let (Tunnel { stream, outcome }, pass) = self.open_tunnel(&sandbox, Service::Guest).await?;
        let mut request = Request::post(method.path()).header("host", "guest");
        if let Some(limit) = time_limit {
            request = request.header(TIMEOUT_HEADER, limit.as_millis().to_string());
        }
        let request = request.body(Full::new(body)).expect("the path and headers are well-formed");
        let calling = async {
            let (mut guest, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(async move {
                let _pass = pass;
                connection.await
            });
            guest.send_request(request).await
        };
        match calling.await {
            Ok(answer) => Ok(answer),
            Err(_) => Err(self.explain(&sandbox.receipt(false), &why_it_broke(outcome).await).await),
        }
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
        let (Tunnel { stream, outcome }, _pass) = self.open_tunnel(&sandbox, Service::Logs).await?;
        let mut json = Vec::new();
        let _ = timeout(ANSWER_PATIENCE, stream.take(MAX_MESSAGE_BYTES as u64).read_to_end(&mut json)).await;
        match Encoding::Json.decode(&json) {
            Ok(logs) => Ok(logs),
            Err(_) if sandbox.ending().is_some() => Err(ApiError::not_found(format!(
                "sandbox {key} has no output to show: {}",
                why_it_broke(outcome).await
            ))),
            Err(_) => Err(unreachable_sandbox(key, &why_it_broke(outcome).await)),
        }
    }

    async fn once_started(&self, key: &SandboxKey) -> Result<std::sync::Arc<SandboxRecord>, ApiError> {
        let receipt = self.read(Freshness::Fresh).await?.sandbox(key)?.receipt(false);
        let sandbox = self
            .view
            .wait_for(&receipt, START_PATIENCE, |sandbox| sandbox.state() != SandboxState::Starting)
            .await?;
        match sandbox.state() {
            state @ (SandboxState::Pending | SandboxState::Starting) => {
                Err(ApiError::conflict(format!("sandbox {key} is still {state}: wait until it runs")))
            }
            _ => Ok(sandbox),
        }
    }

    async fn open_tunnel(
        &self,
        sandbox: &SandboxRecord,
        service: Service,
    ) -> Result<(Tunnel, OwnedSemaphorePermit), ApiError> {
        let pass = self.tunnels.clone().try_acquire_owned();
        let pass = pass.map_err(|_| {
            ApiError::overloaded(format!("{MAX_TUNNELS} commands are under way: try again later"))
        })?;
        let worker = sandbox.worker().and_then(|worker| self.view.worker(worker).ok());
        let agent = worker.and_then(|worker| worker.status.instance.map(|instance| (worker.id, instance)));
        let (worker, instance) = agent
            .ok_or_else(|| ApiError::not_found(format!("the worker of sandbox {} is gone", sandbox.key)))?;
        let request = TunnelRequest { sandbox: sandbox.uid, service };
        let tunnel = Tunnel::open(&self.link()?.bus, &worker, &instance, Uid(rand::random()), request).await;
        Ok((tunnel.map_err(|error| unreachable_sandbox(&sandbox.key, &error.to_string()))?, pass))
    }

    /// The likeliest reason for a broken stream is that the sandbox has ended.
    async fn explain(&self, sandbox: &Receipt, why: &str) -> ApiError {
        let latest = self.view.wait_for(sandbox, END_PATIENCE, |sandbox| sandbox.ending().is_some()).await;
        latest
            .ok()
            .and_then(|latest| latest.refusal_if_over())
            .unwrap_or_else(|| unreachable_sandbox(&sandbox.key, why))
    }
}

fn unreachable_sandbox(key: &SandboxKey, why: &str) -> ApiError {
    ApiError::new(ErrorCode::SandboxUnreachable, format!("cannot reach sandbox {key}: {why}"))
}

async fn why_it_broke(outcome: JoinHandle<Result<(), TunnelError>>) -> String {
    match timeout(END_PATIENCE, outcome).await {
        Ok(Ok(Err(error))) => error.to_string(),
        _ => "it gave no answer".to_owned(),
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
