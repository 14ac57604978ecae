//! Commands to a QEMU, in its protocol QMP, over two named pipes that no device of the guest's reaches.
//!
//! A pipe has no connections. So a command can wait in it for a QEMU that is frozen, and outlasts the agent that wrote it.
//! Answers that nobody has read are passed over by their ids.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use backon::BlockingRetryable;
use sandfleet_bus::internal::retry_policy;
use serde::Deserialize;
use serde_json::{Value, json};

use super::timed::Timed;

/// QEMU names the two pipes of a device so.
pub(super) const PIPES: [&str; 2] = ["monitor.in", "monitor.out"];
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// Far more than any answer that is awaited.
const MAX_LINE_BYTES: u64 = 16 << 10;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(1);
const LONGEST_RETRY_DELAY: Duration = Duration::from_millis(20);
const ENDED: &str = "QEMU has ended";

pub(super) struct Monitor {
    commands: File,
    answers: BufReader<Timed<File>>,
}

/// A command that has been sent.
pub(super) struct Pending(u32);

#[derive(Deserialize)]
struct Answer {
    id: u32,
    #[serde(default, rename = "return")]
    result: Value,
    error: Option<Refusal>,
}

#[derive(Deserialize)]
struct Refusal {
    desc: String,
}

impl Monitor {
    /// `folder` has the pipes. One caller at a time may wait for answers.
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let open = |name, writes: bool| {
            File::options().read(!writes).write(writes).custom_flags(libc::O_NONBLOCK).open(folder.join(name))
        };
        let answers = Timed::new(open(PIPES[1], false)?, ANSWER_TIMEOUT)?;
        Ok(Self { commands: open(PIPES[0], true).context(ENDED)?, answers: BufReader::new(answers) })
    }

    /// It never waits. A line this short is written whole, or not at all.
    pub fn send(&mut self, command: &str, arguments: Value) -> anyhow::Result<Pending> {
        let id: u32 = rand::random();
        let line = json!({"execute": command, "arguments": arguments, "id": id}).to_string() + "\n";
        self.commands.write_all(line.as_bytes()).context("QEMU takes no commands")?;
        Ok(Pending(id))
    }

    pub fn receive(&mut self, pending: Pending) -> anyhow::Result<Value> {
        self.receive_within(pending, ANSWER_TIMEOUT)
    }

    pub fn receive_within(&mut self, Pending(id): Pending, limit: Duration) -> anyhow::Result<Value> {
        self.answers.get_mut().restart(limit);
        let mut line = Vec::new();
        loop {
            line.clear();
            ensure!(self.answers.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0, ENDED);
            match serde_json::from_slice::<Answer>(&line).ok().filter(|answer| answer.id == id) {
                Some(Answer { error: Some(Refusal { desc }), .. }) => bail!("QEMU says: {}", quote(&desc)),
                Some(Answer { result, .. }) => return Ok(result),
                None => {}
            }
        }
    }

    pub fn call(&mut self, command: &str, arguments: Value) -> anyhow::Result<Value> {
        let pending = self.send(command, arguments)?;
        self.receive(pending)
    }

    /// Repeats a query until its `status` is none of those that are `passing`, and gives that answer.
    pub fn settle(&mut self, query: &str, passing: &[&str]) -> anyhow::Result<Value> {
        let ask = || match self.call(query, json!({})) {
            Ok(answer) if passing.iter().any(|status| answer["status"] == *status) => Err(None),
            answer => answer.map_err(Some),
        };
        let policy = retry_policy(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY);
        let started = Instant::now();
        let settled =
            ask.retry(policy).when(|error| error.is_none() && started.elapsed() < ANSWER_TIMEOUT).call();
        settled.map_err(|error| error.unwrap_or_else(|| anyhow!("QEMU is stuck in a migration")))
    }
}

/// What QEMU has said, fit for a message.
pub(super) fn quote(said: &str) -> String {
    format!("{:?}", said.chars().take(300).collect::<String>())
}

#[cfg(test)]
mod tests {
    use rustix::fs::{CWD, Mode, mkfifoat};

    use super::*;

    #[test]
    fn an_answer_is_found_among_events_stale_answers_and_rubbish_and_an_end_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let [_commands, mut answers] = PIPES.map(|name| {
            mkfifoat(CWD, folder.path().join(name), Mode::RWXU).unwrap();
            File::options().read(true).write(true).open(folder.path().join(name)).unwrap()
        });
        let mut monitor = Monitor::open(folder.path()).unwrap();
        let rubbish = "[".repeat(3 * MAX_LINE_BYTES as usize);
        let said = [
            "\"half\": 1}",
            r#"{"event": "STOP"}"#,
            r#"{"id": 6, "return": "stale"}"#,
            &rubbish,
            r#"{"id": 7, "return": "fresh"}"#,
            r#"{"id": 8, "error": {"desc": "\u001b[2Jno"}}"#,
        ];
        writeln!(answers, "{}", said.join("\r\n")).unwrap();
        drop(answers);
        assert_eq!(monitor.receive(Pending(7)).unwrap(), "fresh");
        assert_eq!(monitor.receive(Pending(8)).unwrap_err().to_string(), r#"QEMU says: "\u{1b}[2Jno""#);
        assert_eq!(monitor.receive(Pending(9)).unwrap_err().to_string(), ENDED);
    }
}
