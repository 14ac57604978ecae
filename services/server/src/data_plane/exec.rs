//! `exec`: a command that runs to its end, once for each id.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::Request;
use sandfleet_bus::internal::{ExecAnswer, ExecRequest};
use sandfleet_events::{ApiError, Exec, ExecResult, SandboxKey, TenantId, TokenId};
use sandfleet_guest_protocol::{
    Blob, CAPTURED_BYTES, Capture, CloseStdin, Events, INPUT_BYTES, Input, Method, Output, ProcessEvent,
    Program, RECONNECT_TIMEOUT, RpcCode, Selector, SendInput, Start, TIMEOUT_HEADER, to_json,
};
use sandfleet_model::SandboxRecord;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::budget::Allocation;
use super::guest::{ANSWER_TIMEOUT, Guest, head_for};
use super::lookup::has_lapsed;
use super::plane::DataPlane;
use super::streams::{GuestStream, too_old_for};
use super::tunnels::OpenCall;
use super::whereabouts::{check_has_memory, stays_paused};

/// For each output over NATS. Both fit one reply even if every byte must be escaped.
const BUS_OUTPUT_BYTES: usize = 64 << 10;
/// Output up to this size takes nothing from the budget.
const FREE_BYTES: usize = 32 << 10;

/// A command's result, whose outputs are still bytes.
pub(crate) struct Finished {
    /// The result, without its outputs.
    pub result: ExecResult,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    /// None for little output.
    pub allocation: Option<Allocation>,
    _call: OpenCall,
}

impl Finished {
    pub fn into_result(self) -> ExecResult {
        let mut result = self.result;
        result.stdout = String::from_utf8_lossy(&self.stdout).into_owned();
        result.stderr = String::from_utf8_lossy(&self.stderr).into_owned();
        result
    }
}

impl DataPlane {
    pub async fn exec(&self, key: &SandboxKey, exec: Exec, token: TokenId) -> Result<Finished, ApiError> {
        let time_limit = exec.validate()?;
        self.exec_in(self.guest(self.awake(key).await?, Some(token)), exec, time_limit, CAPTURED_BYTES).await
    }

    pub async fn exec_over_bus(
        &self,
        tenant: TenantId,
        request: ExecRequest,
        token: Option<TokenId>,
    ) -> Result<ExecAnswer, ApiError> {
        let ExecRequest { id, command, stdin, timeout_seconds, exec_id, wait, is_repeat } = request;
        if wait.is_some() && exec_id.is_none() {
            return Err(ApiError::invalid("wait: needs an exec_id, with which to ask again"));
        }
        let key = SandboxKey { tenant, id };
        let mut exec = Exec::new(command);
        exec.id = exec_id;
        exec.stdin = stdin;
        exec.timeout_seconds = timeout_seconds;
        let time_limit = exec.validate()?;
        let running = async {
            // To ask for a result again is no reason to undo a pause that was asked for, which does not end the command.
            if let Some(sandbox) = self.view.sandbox(&key).ok().filter(|_| is_repeat) {
                let is_decided = |sandbox: &SandboxRecord| {
                    !(stays_paused(sandbox) || has_lapsed(sandbox)) || check_has_memory(sandbox).is_err()
                };
                let give_up = sleep(time_limit + RECONNECT_TIMEOUT);
                check_has_memory(&*self.view.wait_for(&sandbox.receipt(false), give_up, is_decided).await?)?;
            }
            self.exec_in(self.guest(self.awake(&key).await?, token), exec, time_limit, BUS_OUTPUT_BYTES).await
        };
        match timeout(wait.unwrap_or(Duration::MAX), running).await {
            Ok(finished) => Ok(ExecAnswer::Ended(finished?.into_result())),
            Err(_) => Ok(ExecAnswer::Unfinished { unfinished: true }),
        }
    }

    /// Keeps the first `most_bytes` of each output.
    async fn exec_in(
        &self,
        guest: Guest,
        exec: Exec,
        time_limit: Duration,
        most_bytes: usize,
    ) -> Result<Finished, ApiError> {
        let overdue = async {
            sleep(time_limit + ANSWER_TIMEOUT * 3).await;
            // An outage may have kept the result back, or frozen the sandbox.
            let _ = self
                .view
                .wait_for(&guest.sandbox.receipt(false), sleep(RECONNECT_TIMEOUT), stays_paused)
                .await;
        };
        tokio::select! {
            finished = guest.exec(exec, time_limit, most_bytes) => finished,
            () = overdue => Err(guest.explain("its guest did not answer").await),
        }
    }
}

impl Guest {
    async fn exec(&self, exec: Exec, time_limit: Duration, most_bytes: usize) -> Result<Finished, ApiError> {
        let _call = self.tunnels.begin_call();
        let mut head = head_for(hyper::Method::POST, &Method::Start.path());
        head.headers.insert(TIMEOUT_HEADER, (time_limit.as_millis() as u64).into());
        let Exec { id, command, stdin, .. } = exec;
        let stdin = stdin.unwrap_or_default().into_bytes();
        let plain =
            || Start { process: Program::of(&command), stdin: Some(!stdin.is_empty()), ..Start::default() };
        let capture = Some(Capture { stdin: Blob(stdin.clone()), most_bytes });
        let start = Start { id: id.as_ref().map(ToString::to_string), capture, ..plain() };
        match self.start(&head, start).await? {
            Some(stream) => {
                drop(stdin);
                return self.collect(stream, None, most_bytes).await;
            }
            None if id.is_some() => return Err(too_old_for("id")),
            None => {}
        }
        // A guest of release 0.1.0 takes the input in further calls, and sends the output as it comes.
        let stream = self.open_plainly(&head, plain().encode()).await?;
        let (started, pid) = oneshot::channel();
        let feeding = async {
            if let Some(pid) = pid.await.ok().filter(|_| !stdin.is_empty()) {
                self.feed_stdin(Selector::Pid(pid), &stdin).await?;
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            finished = self.collect(stream, Some(started), most_bytes) => finished,
            failed = feeding => failed,
        }
    }

    async fn feed_stdin(&self, process: Selector, bytes: &[u8]) -> Result<(), ApiError> {
        let call = |method: Method, body: Bytes| {
            self.relay(Request::from_parts(head_for(hyper::Method::POST, &method.path()), body.into()))
        };
        for chunk in bytes.chunks(INPUT_BYTES) {
            let input = SendInput {
                process: process.clone(),
                input: Input::Stdin(Blob(chunk.to_vec())),
                offset: None,
            };
            // A command need not read its input.
            if !call(Method::SendInput, to_json(&input)).await?.status().is_success() {
                break;
            }
        }
        call(Method::CloseStdin, to_json(&CloseStdin { process })).await.map(drop)
    }

    /// `started` is given only for a guest that does not capture, and gets the pid.
    async fn collect(
        &self,
        mut stream: GuestStream,
        mut started: Option<oneshot::Sender<u32>>,
        most_bytes: usize,
    ) -> Result<Finished, ApiError> {
        let most_bytes = stream.capture_limit.map_or(most_bytes, |limit| most_bytes.min(limit as usize));
        let is_captured = started.is_none();
        let mut has_started = false;
        let mut finished = Finished {
            result: ExecResult::default(),
            stdout: Vec::new(),
            stderr: Vec::new(),
            allocation: None,
            _call: self.tunnels.begin_call(),
        };
        finished.result.exit_code = loop {
            let cut = finished.allocation.as_ref().map(Allocation::until_cut);
            let message = tokio::select! {
                biased;
                Some(error) = futures::future::OptionFuture::from(cut) => return Err(error),
                message = stream.next() => message?,
            };
            let output = match Events::new(Full::new(message)).next().await {
                Ok(ProcessEvent::Start { pid }) => {
                    has_started = true;
                    started.take().map(|started| started.send(pid));
                    continue;
                }
                Ok(ProcessEvent::Data(output)) => output,
                Ok(ProcessEvent::Keepalive {}) => continue,
                Ok(ProcessEvent::End(end)) => break end.exit_code,
                Err(error) if error.code == RpcCode::OutOfRange => {
                    return Err(ApiError::conflict(
                        "the command has run, and its result is no longer kept: use another id to run it again",
                    ));
                }
                Err(error) => {
                    let Some(exit_code) = error.exit_code() else {
                        return Err(self.explain(&error.message).await);
                    };
                    finished.result.timed_out = has_started;
                    if !has_started {
                        finished.stderr = error.message.into_bytes();
                    }
                    break exit_code;
                }
            };
            let total = finished.stdout.len() + finished.stderr.len() + output.bytes().len();
            if total > FREE_BYTES && finished.allocation.is_none() {
                finished.allocation = Some(self.room_for_output(is_captured, total, most_bytes).await?);
            }
            let kept =
                if matches!(output, Output::Stderr(_)) { &mut finished.stderr } else { &mut finished.stdout };
            let bytes = output.bytes();
            let room = most_bytes - kept.len();
            finished.result.truncated |= bytes.len() > room;
            kept.extend_from_slice(&bytes[..bytes.len().min(room)]);
            if !is_captured {
                finished.charge();
            }
        };
        finished.stdout.shrink_to_fit();
        finished.stderr.shrink_to_fit();
        finished.charge();
        Ok(finished)
    }

    /// Captured output comes all at once and can wait in the guest, so its room is set aside first.
    async fn room_for_output(
        &self,
        is_captured: bool,
        bytes: usize,
        most_bytes: usize,
    ) -> Result<Allocation, ApiError> {
        let meanwhile = self.allocation();
        meanwhile.set(bytes);
        if !is_captured {
            return Ok(meanwhile);
        }
        let allocation = self.tunnels.results.open(&self.sandbox.key.tenant);
        let staying_fresh = async {
            // Stalled tunnels are then cut first, and those can be taken up again.
            loop {
                sleep(Duration::from_millis(500)).await;
                meanwhile.note_progress();
            }
        };
        tokio::select! {
            () = allocation.reserve(2 * most_bytes) => {}
            error = meanwhile.until_cut() => return Err(error),
            () = staying_fresh => {}
        }
        Ok(allocation)
    }
}

impl Finished {
    fn charge(&self) {
        if let Some(allocation) = &self.allocation {
            allocation.note_progress();
            allocation.set(self.stdout.len() + self.stderr.len());
        }
    }
}
