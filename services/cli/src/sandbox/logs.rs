//! `sandfleet sandbox logs`

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use sandfleet_events::{ErrorCode, Logs, Sandbox, SandboxId, Uid};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use crate::arguments::Global;
use crate::client::{Call, Client, has_code};
use crate::ending::describe_end;
use crate::output;

const SHORTEST_POLL_INTERVAL: Duration = Duration::from_millis(1);
const LONGEST_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// After an answer of this size the command may be waiting for its follower.
const BUSY_BYTES: usize = 16 << 10;
/// Answers of up to 64 KiB each wait here for a reader such as a pager, and the command goes on.
const MAX_UNPRINTED_ANSWERS: usize = 4096;

pub async fn run(global: &Global, client: &Client, id: &SandboxId, follows: bool) -> anyhow::Result<()> {
    let (answers, mut unprinted) = mpsc::channel(MAX_UNPRINTED_ANSWERS);
    let is_json = global.json;
    let printing = spawn_blocking(move || {
        let mut all = std::iter::from_fn(|| unprinted.blocking_recv()).enumerate();
        all.try_for_each(|(number, logs)| print(&logs, is_json, number == 0))
    });
    let end = tokio::select! {
        end = read(client, id, follows, &answers) => end,
        () = answers.closed() => Ok(None),
    };
    drop(answers);
    printing.await??;
    if let Some(end) = end?.filter(|_| !is_json) {
        output::note(format_args!("sandbox {id} {end}"));
    }
    Ok(())
}

/// Gives how the sandbox has ended, if it has.
async fn read(
    client: &Client,
    id: &SandboxId,
    follows: bool,
    answers: &mpsc::Sender<Logs>,
) -> anyhow::Result<Option<String>> {
    let mut state = Call::get(format_args!("sandboxes/{id}"));
    let follower = follows.then(|| Uid(rand::random()));
    let mut seen = 0;
    let mut interval = LONGEST_POLL_INTERVAL;
    loop {
        // The state comes first, so that the last look at the output is after the end.
        let end = describe_end(&ask::<Sandbox>(client, &state, follows).await?);
        // A fresh read waits for an election, and the follower would lose its place meanwhile.
        state = Call::get(format_args!("sandboxes/{id}")).with("stale", [true]);
        let logs = Call::get(format_args!("sandboxes/{id}/logs"))
            .with("follower", follower)
            .with("offset", follower.map(|_| seen));
        let news = match ask(client, &logs, follows).await {
            // The offset is past the end, since a start from the sandbox's files has begun a new log.
            Err(error) if seen > 0 && has_code(&error, ErrorCode::Invalid) => {
                seen = 0;
                continue;
            }
            answer => after(seen, answer?),
        };
        interval = if news.output.len() < BUSY_BYTES {
            LONGEST_POLL_INTERVAL.min(interval * 2)
        } else {
            SHORTEST_POLL_INTERVAL
        };
        if news.written > seen || !follows {
            seen = news.written;
            // The printer's own error says why it takes no more.
            let _ = answers.send(news).await;
        }
        if end.is_some() || !follows {
            return Ok(end);
        }
        tokio::time::sleep(interval).await;
    }
}

async fn ask<T: DeserializeOwned>(client: &Client, call: &Call, follows: bool) -> anyhow::Result<T> {
    if follows { client.call_through_outage(call).await } else { client.call(call).await }
}

/// What came after the first `seen` bytes. An agent that has yet to be upgraded sends all that it has.
fn after(seen: u64, mut logs: Logs) -> Logs {
    let new = usize::try_from(logs.written.saturating_sub(seen)).unwrap_or(usize::MAX);
    if let Some(old) = logs.output.len().checked_sub(new).filter(|_| seen > 0 && logs.offset.is_none()) {
        logs.output.drain(..logs.output.floor_char_boundary(old));
        logs.truncated = false;
    }
    logs
}

fn print(logs: &Logs, is_json: bool, is_first: bool) -> io::Result<()> {
    if is_json {
        return output::json(logs);
    }
    if logs.truncated {
        output::note(if is_first {
            "earlier output was dropped"
        } else {
            "output is missing here: this follower was out of touch for over 3 s"
        });
    }
    let mut stdout = io::stdout();
    let escaped = stdout.is_terminal().then(|| output::escaped(&logs.output, &['\n', '\t']));
    stdout.write_all(escaped.as_ref().unwrap_or(&logs.output).as_bytes()).and_then(|()| stdout.flush())
}

#[cfg(test)]
mod tests {
    use super::*;
    use sandfleet_events::Fields;

    #[test]
    fn a_follower_gets_each_byte_once_and_hears_of_a_gap() {
        let news = |seen| {
            let logs = after(
                seen,
                Fields::<Logs> { output: "cdef".into(), truncated: true, written: 6, offset: None }.into(),
            );
            (logs.output, logs.truncated)
        };
        let expected = [("cdef", true), ("cdef", true), ("cdef", false), ("f", false), ("", false)];
        assert_eq!([0, 1, 2, 5, 6].map(news), expected.map(|(text, is_cut)| (text.to_owned(), is_cut)));
    }
}
