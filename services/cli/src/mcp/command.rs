//! The tool that runs a command.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use reqwest::Body;
use rmcp::schemars::{self, JsonSchema};
use sandfleet_guest_protocol::{Events, Method, Output, ProcessEvent, Program, SendSignal, Signal, Start};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::sandboxes::id_in;
use crate::client::{Client, Command};

/// Of each output, this much of the start is kept, and as much of the end.
const KEPT_BYTES: usize = 8 << 10;
const DEFAULT_TIMEOUT_SECONDS: u64 = 60;
const MAX_TIMEOUT_SECONDS: u64 = 3600;
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// Models write for bash, so that runs the command where there is one.
const SHELL: [&str; 3] = ["/bin/sh", "-c", r#"exec "$(command -v bash || echo /bin/sh)" -c "$0""#];
/// As for `exec`.
const TIMED_OUT: i32 = 124;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunArguments {
    /// The sandbox's id.
    sandbox: String,
    /// A command line for bash, or for sh where there is no bash. It gets no input.
    command: String,
    /// The folder in which it starts.
    cwd: Option<String>,
    /// It is killed after this long. The default is 60, and the most is 3600.
    timeout_seconds: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
pub struct RunResult {
    /// 124 after a timeout, and 128 plus the number of a signal that ended it.
    exit_code: i32,
    stdout: String,
    stderr: String,
    /// Whether the middle of either output is left out.
    truncated: bool,
    timed_out: bool,
}

/// The start and the end of an output.
#[derive(Default)]
struct Excerpt {
    start: Vec<u8>,
    end: VecDeque<u8>,
    dropped_bytes: u64,
}

impl Excerpt {
    fn add(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(KEPT_BYTES - self.start.len()));
        self.start.extend_from_slice(first);
        self.end.extend(rest);
        let excess = self.end.len().saturating_sub(KEPT_BYTES);
        self.end.drain(..excess);
        self.dropped_bytes += excess as u64;
    }

    fn into_text(self) -> String {
        let mut bytes = self.start;
        if self.dropped_bytes > 0 {
            bytes.extend(format!("\n[{} bytes are left out here]\n", self.dropped_bytes).bytes());
        }
        bytes.extend(self.end);
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

pub async fn run(
    client: &Client,
    arguments: RunArguments,
    cancelled: CancellationToken,
) -> anyhow::Result<RunResult> {
    let sandbox = id_in(&arguments.sandbox)?;
    let seconds = arguments.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    ensure!(
        (1..=MAX_TIMEOUT_SECONDS).contains(&seconds),
        "timeout_seconds: is {seconds}: use 1 to {MAX_TIMEOUT_SECONDS}"
    );
    let mut process = Program::of(&SHELL.map(str::to_owned));
    process.args.push(arguments.command);
    process.cwd = arguments.cwd;
    let start = Start { process, stdin: Some(false), ..Start::default() };
    let (command, events) = Command::start(client, &sandbox, start).await?;

    let mut stdout = Excerpt::default();
    let mut stderr = Excerpt::default();
    let ended = tokio::select! {
        exit_code = collect(&command, events, &mut stdout, &mut stderr) => exit_code.map(Some),
        () = sleep(Duration::from_secs(seconds)) => Ok(None),
        () = cancelled.cancelled() => Err(anyhow!("the call was cancelled")),
        never = command.keep_acknowledging() => match never {},
    };
    if !matches!(ended, Ok(Some(_))) {
        let kill = SendSignal { process: command.process.clone(), signal: Signal::Kill };
        // It may have ended meanwhile.
        let _ = timeout(KILL_TIMEOUT, command.send(Method::SendSignal, &kill)).await;
    }
    command.detach().await;
    let exit_code = ended?;
    Ok(RunResult {
        exit_code: exit_code.unwrap_or(TIMED_OUT),
        truncated: stdout.dropped_bytes > 0 || stderr.dropped_bytes > 0,
        timed_out: exit_code.is_none(),
        stdout: stdout.into_text(),
        stderr: stderr.into_text(),
    })
}

/// Gives the exit code.
async fn collect(
    command: &Command<'_>,
    mut events: Events<Body>,
    stdout: &mut Excerpt,
    stderr: &mut Excerpt,
) -> anyhow::Result<i32> {
    loop {
        match command.next(&mut events).await? {
            ProcessEvent::Data(Output::Stdout(bytes) | Output::Pty(bytes)) => stdout.add(&bytes.0),
            ProcessEvent::Data(Output::Stderr(bytes)) => stderr.add(&bytes.0),
            ProcessEvent::Start { .. } | ProcessEvent::Keepalive {} => {}
            ProcessEvent::End(end) => return Ok(end.exit_code),
        }
    }
}
