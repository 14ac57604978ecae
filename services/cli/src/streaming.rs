//! Runs a command in a sandbox as if it ran here: input, both outputs, signals and the exit status pass through.

use std::convert::Infallible;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{anyhow, bail};
use rustix::stdio::{stderr, stdout};
use sandfleet_events::{ErrorCode, ExecId, Sandbox, SandboxId};
use sandfleet_guest_protocol::{
    Blob, CloseStdin, Events, INPUT_BYTES, Input, Method, Output, ProcessEvent, Program, RpcCode, RpcError,
    Selector, SendInput, SendSignal, Signal, Start, Update,
};
use tokio::signal::unix::{SignalKind, signal};

use crate::client::{Body, Call, Client, Command, OtherStatus, OutOfReach, has_code};
use crate::ending::describe_end;
use crate::signals::{Signals, exit_code_for};
use crate::terminal::{Keys, TERM, Terminal};
use crate::{output, stdio};

/// After a stream breaks, the reason may take this many polls to show in the sandbox's status.
const MAX_STATUS_POLLS: usize = 15;
const STATUS_POLL_INTERVAL: Duration = Duration::from_millis(100);
const DOUBLE_PRESS_WINDOW: Duration = Duration::from_secs(2);
const KILL_TIMEOUT: Duration = Duration::from_secs(2);

struct Session<'a> {
    command: Command<'a>,
    terminal: Option<&'a Terminal>,
    /// An earlier call with the same id may have sent some of the same input.
    may_be_repeat: bool,
}

/// After an [`OutOfReach`] the command is left to run. After any other error it is killed.
pub async fn stream(
    client: &Client,
    sandbox: &SandboxId,
    command: &[String],
    id: Option<&ExecId>,
    terminal: Option<&Terminal>,
    signals: &mut Signals,
) -> anyhow::Result<ExitCode> {
    let mut start =
        Start { process: Program::of(command), pty: terminal.map(Terminal::pty), ..Start::default() };
    start.id = id.map(ToString::to_string);
    start.process.envs.extend(terminal.map(|_| ("TERM".to_owned(), TERM.to_owned())));
    let (command, events) = tokio::select! {
        started = Command::start(client, sandbox, start) => match started {
            Ok(started) => started,
            Err(error) if error.is::<RpcError>() => return explain(client, sandbox, error).await,
            Err(error) => return Err(error),
        },
        signal = signals.next() => return Ok(exit_code_for(signal as i32)),
    };
    let session = Session { command, terminal, may_be_repeat: id.is_some() };
    let abandoned = tokio::select! {
        biased;
        shown = session.show_output(events) => match shown {
            Ok(exit_code) => return Ok(exit_code),
            Err(error) => Err(error),
        },
        signal = session.pass_signals(signals) => Ok(exit_code_for(signal as i32)),
        Err(error) = session.pass_input() => Err(error),
        Err(error) = session.pass_sizes() => Err(error),
        never = session.command.keep_acknowledging() => match never {},
    };
    let abandoned = match abandoned {
        Err(error) => explain(client, sandbox, error).await,
        by_signal => by_signal,
    };
    if !abandoned.as_ref().is_err_and(anyhow::Error::is::<OutOfReach>) {
        let _ = tokio::time::timeout(KILL_TIMEOUT, session.signal(Signal::Kill)).await;
    }
    abandoned
}

impl Session<'_> {
    fn process(&self) -> Selector {
        self.command.process.clone()
    }

    async fn signal(&self, signal: Signal) {
        // The command may have ended already.
        let _ = self.command.send(Method::SendSignal, &SendSignal { process: self.process(), signal }).await;
    }

    async fn show_output(&self, mut events: Events<Body>) -> anyhow::Result<ExitCode> {
        loop {
            match self.command.next(&mut events).await? {
                ProcessEvent::Data(Output::Stdout(bytes) | Output::Pty(bytes)) => {
                    stdio::write_all(stdout(), bytes.0).await?
                }
                ProcessEvent::Data(Output::Stderr(bytes)) => stdio::write_all(stderr(), bytes.0).await?,
                ProcessEvent::Start { .. } | ProcessEvent::Keepalive {} => {}
                ProcessEvent::End(end) => {
                    self.command.detach().await;
                    if !end.exited && end.exit_code == 128 + Signal::Kill as i32 {
                        output::note(
                            "the command was killed, most likely for memory: try a larger --memory-mib",
                        );
                    }
                    return Ok((end.exit_code as u8).into());
                }
            }
        }
    }

    /// Each signal goes to the command, but two in quick succession give up on it.
    async fn pass_signals(&self, signals: &mut Signals) -> Signal {
        loop {
            let signal = signals.next().await;
            // On a terminal Ctrl-C is a key, so this one is meant for sandfleet itself.
            if self.terminal.is_some() {
                return signal;
            }
            tokio::select! {
                second = signals.next() => return second,
                _ = futures::future::join(self.signal(signal), tokio::time::sleep(DOUBLE_PRESS_WINDOW)) => {}
            }
        }
    }

    /// Fails only if input was lost on the way, which must not pass for its end.
    async fn pass_input(&self) -> anyhow::Result<Infallible> {
        let mut keys = Keys::default();
        let mut read_bytes = 0;
        let input = if self.terminal.is_some() { Input::Pty } else { Input::Stdin };
        loop {
            let bytes = stdio::read_stdin(INPUT_BYTES)
                .await
                .map_err(|error| anyhow!("cannot read the input: {error}"))?;
            let is_end = bytes.is_empty();
            if self.terminal.is_some() && (is_end || keys.ask_to_leave(&bytes)) {
                bail!("the shell was cut off");
            }
            let process = self.process();
            let offset = self.may_be_repeat.then_some(read_bytes);
            read_bytes += bytes.len() as u64;
            let sent = match is_end {
                true => self.command.send(Method::CloseStdin, &CloseStdin { process }).await,
                false => {
                    self.command
                        .send(Method::SendInput, &SendInput { process, input: input(Blob(bytes)), offset })
                        .await
                }
            };
            match sent {
                Ok(()) if !is_end => {}
                Err(error) if error.is::<OutOfReach>() => return Err(error),
                // If the sandbox or the guest has refused, the output tells why.
                Err(error) if !is_refusal_by_the_sandbox(&error) => {
                    bail!("cannot pass the input on: {error}")
                }
                _ if self.terminal.is_some() => {}
                _ => return std::future::pending().await,
            }
        }
    }

    async fn pass_sizes(&self) -> anyhow::Result<Infallible> {
        let Some(terminal) = self.terminal else { return std::future::pending().await };
        let mut changes = signal(SignalKind::window_change())?;
        loop {
            changes.recv().await;
            // The output tells of a command that has ended.
            let update = Update { pty: Some(terminal.pty()), ..Update::of(self.process()) };
            let _ = self.command.send(Method::Update, &update).await;
        }
    }
}

/// Some of the guest's errors stand for an exit status. The likeliest reason for others is that the sandbox has ended.
async fn explain(client: &Client, sandbox: &SandboxId, error: anyhow::Error) -> anyhow::Result<ExitCode> {
    let from_guest = error.downcast_ref::<RpcError>();
    if let Some(exit_code) = from_guest.and_then(RpcError::exit_code) {
        output::note(&error);
        return Ok((exit_code as u8).into());
    }
    let is_broken = from_guest.is_some_and(|error| error.code == RpcCode::Unavailable);
    if !is_broken && !has_code(&error, ErrorCode::Conflict) {
        return Err(error);
    }
    for _ in 0..MAX_STATUS_POLLS {
        let latest = client.call::<Sandbox>(&Call::get(format_args!("sandboxes/{sandbox}"))).await;
        if let Some(end) = latest.ok().as_ref().and_then(describe_end) {
            bail!("sandbox {sandbox} {end}");
        }
        tokio::time::sleep(STATUS_POLL_INTERVAL).await;
    }
    Err(OutOfReach(anyhow!("lost touch with sandbox {sandbox}: {error}")).into())
}

fn is_refusal_by_the_sandbox(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|OtherStatus(status)| matches!(status.as_u16(), 400 | 404))
        || has_code(error, ErrorCode::Conflict)
}
