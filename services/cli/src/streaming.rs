//! Runs a command in a sandbox as if it ran here: input, both outputs, signals and the exit status pass through.

use std::convert::Infallible;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use hyper::body::Incoming;
use rustix::stdio::{stderr, stdout};
use sandfleet_events::{ErrorCode, Sandbox, SandboxId};
use sandfleet_guest::protocol::{
    Blob, CloseStdin, Events, INPUT_BYTES, Input, Method, Output, ProcessEvent, Program, RpcCode, RpcError,
    Selector, SendInput, SendSignal, Signal, Start, Update, to_json,
};
use tokio::signal::unix::{SignalKind, signal};

use crate::client::{Call, Client, OtherStatus, has_code};
use crate::sandbox::describe_end;
use crate::signals::{Signals, exit_code_for};
use crate::terminal::{Keys, TERM, Terminal};
use crate::{output, stdio};

/// After a stream breaks, the reason may take this many looks to show in the sandbox's status.
const LOOKS_FOR_A_REASON: usize = 15;
const LOOK_PAUSE: Duration = Duration::from_millis(100);
const DOUBLE_PRESS: Duration = Duration::from_secs(2);
const KILL_PATIENCE: Duration = Duration::from_secs(2);

struct Session<'a> {
    client: &'a Client,
    sandbox: &'a SandboxId,
    terminal: Option<&'a Terminal>,
}

pub async fn stream(
    client: &Client,
    sandbox: &SandboxId,
    command: &[String],
    terminal: Option<&Terminal>,
    signals: &mut Signals,
) -> anyhow::Result<ExitCode> {
    let session = Session { client, sandbox, terminal };
    let starting = async {
        let mut start =
            Start { process: Program::of(command), pty: terminal.map(Terminal::pty), ..Start::default() };
        start.process.envs.extend(terminal.map(|_| ("TERM".to_owned(), TERM.to_owned())));
        let mut events = Events::new(session.call(Method::Start, start.encode()).await?);
        anyhow::Ok((events.next().await, events))
    };
    let (pid, events) = tokio::select! {
        started = starting => match started? {
            (Ok(ProcessEvent::Start { pid }), events) => (pid, events),
            (Ok(_), _) => bail!("the guest's answer is out of order"),
            (Err(error), _) => return session.explain(error).await,
        },
        signal = signals.next() => return Ok(exit_code_for(signal as i32)),
    };
    let abandoned = tokio::select! {
        biased;
        shown = session.show_output(events) => match shown {
            Ok(exit_code) => return Ok(exit_code),
            Err(error) => Err(error),
        },
        signal = session.pass_signals(pid, signals) => Ok(exit_code_for(signal as i32)),
        Err(error) = session.pass_input(pid) => Err(error),
        Err(error) = session.pass_sizes(pid) => Err(error),
    };
    let _ = tokio::time::timeout(KILL_PATIENCE, session.signal(pid, Signal::Kill)).await;
    abandoned
}

impl Session<'_> {
    async fn call(&self, method: Method, body: bytes::Bytes) -> anyhow::Result<Incoming> {
        let path = format!("sandboxes/{}/process/{method:?}", self.sandbox);
        self.client.open(&Call::new(hyper::Method::POST, path).bytes(body)).await
    }

    async fn signal(&self, pid: u32, signal: Signal) {
        // The command may have ended already.
        let _ =
            self.call(Method::SendSignal, to_json(&SendSignal { process: Selector::Pid(pid), signal })).await;
    }

    async fn show_output(&self, mut events: Events<Incoming>) -> anyhow::Result<ExitCode> {
        loop {
            match events.next().await {
                Ok(ProcessEvent::Data(Output::Stdout(bytes) | Output::Pty(bytes))) => {
                    stdio::write_all(stdout(), bytes.0).await?
                }
                Ok(ProcessEvent::Data(Output::Stderr(bytes))) => stdio::write_all(stderr(), bytes.0).await?,
                Ok(ProcessEvent::Start { .. } | ProcessEvent::Keepalive {}) => {}
                Ok(ProcessEvent::End(end)) => {
                    if !end.exited && end.exit_code == 128 + Signal::Kill as i32 {
                        output::note(
                            "the command was killed, most likely for memory: try a larger --memory-mib",
                        );
                    }
                    return Ok((end.exit_code as u8).into());
                }
                Err(error) => return self.explain(error).await,
            }
        }
    }

    /// Each signal goes to the command, but two in quick succession give up on it.
    async fn pass_signals(&self, pid: u32, signals: &mut Signals) -> Signal {
        loop {
            let signal = signals.next().await;
            // On a terminal Ctrl-C is a key, so this one is meant for sandfleet itself.
            if self.terminal.is_some() {
                return signal;
            }
            tokio::select! {
                second = signals.next() => return second,
                _ = futures::future::join(self.signal(pid, signal), tokio::time::sleep(DOUBLE_PRESS)) => {}
            }
        }
    }

    /// Fails only if input was lost on the way, which must not pass for its end.
    async fn pass_input(&self, pid: u32) -> anyhow::Result<Infallible> {
        let mut keys = Keys::default();
        let input = if self.terminal.is_some() { Input::Pty } else { Input::Stdin };
        loop {
            let bytes = stdio::read_stdin(INPUT_BYTES)
                .await
                .map_err(|error| anyhow!("cannot read the input: {error}"))?;
            let is_end = bytes.is_empty();
            if self.terminal.is_some() && (is_end || keys.ask_to_leave(&bytes)) {
                bail!("the shell was cut off");
            }
            let (method, body) = match is_end {
                true => (Method::CloseStdin, to_json(&CloseStdin { process: Selector::Pid(pid) })),
                false => (
                    Method::SendInput,
                    to_json(&SendInput { process: Selector::Pid(pid), input: input(Blob(bytes)) }),
                ),
            };
            match self.call(method, body).await {
                Ok(_) if !is_end => {}
                // If the sandbox or the guest has refused, the output tells why.
                Err(error) if !is_refusal_by_the_sandbox(&error) => {
                    bail!("cannot pass the input on: {error}")
                }
                _ if self.terminal.is_some() => {}
                _ => return std::future::pending().await,
            }
        }
    }

    async fn pass_sizes(&self, pid: u32) -> anyhow::Result<Infallible> {
        let Some(terminal) = self.terminal else { return std::future::pending().await };
        let mut changes = signal(SignalKind::window_change())?;
        loop {
            changes.recv().await;
            // The output tells of a command that has ended.
            let _ = self
                .call(
                    Method::Update,
                    to_json(&Update { process: Selector::Pid(pid), pty: Some(terminal.pty()) }),
                )
                .await;
        }
    }

    async fn explain(&self, error: RpcError) -> anyhow::Result<ExitCode> {
        if let Some(exit_code) = error.exit_code() {
            output::note(&error.message);
            return Ok((exit_code as u8).into());
        }
        ensure!(error.code == RpcCode::Unavailable, "{}", error.message);
        for _ in 0..LOOKS_FOR_A_REASON {
            let sandbox =
                self.client.call::<Sandbox>(&Call::get(format_args!("sandboxes/{}", self.sandbox))).await;
            if let Some(end) = sandbox.ok().as_ref().and_then(describe_end) {
                bail!("sandbox {} {end}", self.sandbox);
            }
            tokio::time::sleep(LOOK_PAUSE).await;
        }
        Err(anyhow!("lost touch with sandbox {}: {}", self.sandbox, error.message))
    }
}

fn is_refusal_by_the_sandbox(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|OtherStatus(status)| matches!(status.as_u16(), 400 | 404))
        || has_code(error, ErrorCode::Conflict)
}
