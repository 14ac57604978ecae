//! `sandfleet sandbox logs`

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use sandfleet_events::{Logs, Sandbox, SandboxId, Uid};
use serde::de::DeserializeOwned;

use super::describe_end;
use crate::arguments::Global;
use crate::client::{Call, Client};
use crate::output;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// After an answer of this size the command may be waiting for its follower.
const BUSY_BYTES: usize = 16 << 10;

pub async fn run(global: &Global, client: &Client, id: &SandboxId, follows: bool) -> anyhow::Result<()> {
    let (state, follower) = (Call::get(format_args!("sandboxes/{id}")), follows.then(|| Uid(rand::random())));
    let mut seen = 0;
    loop {
        // The state comes first, so that the last look at the output is after the end.
        let end = describe_end(&ask::<Sandbox>(client, &state, follows).await?);
        let logs = Call::get(format_args!("sandboxes/{id}/logs"))
            .with("follower", follower)
            .with("offset", follower.map(|_| seen));
        let news = after(seen, ask(client, &logs, follows).await?);
        if news.written > seen || !follows {
            print(global, &news)?;
        }
        if end.is_some() || !follows {
            if let Some(end) = end.filter(|_| !global.json) {
                output::note(format_args!("sandbox {id} {end}"));
            }
            return Ok(());
        }
        seen = seen.max(news.written);
        if news.output.len() < BUSY_BYTES {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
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

fn print(global: &Global, logs: &Logs) -> io::Result<()> {
    if global.json {
        return output::json(logs);
    }
    if logs.truncated {
        output::note("earlier output was dropped");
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
