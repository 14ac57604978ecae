//! The agent's talk with a guest that is starting, over its standard input and outputs.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout};
use tokio::time::timeout;

use super::enclosure::PATIENCE;

pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_SAID_BYTES: u64 = 4096;
const ENDED: &str = "the guest ended before it was ready";

pub(super) struct Pipes {
    input: ChildStdin,
    output: ChildStdout,
    errors: ChildStderr,
}

impl Pipes {
    pub fn take(child: &mut Child) -> Option<Self> {
        Some(Self { input: child.stdin.take()?, output: child.stdout.take()?, errors: child.stderr.take()? })
    }

    pub async fn say(&mut self, line: &[u8]) -> anyhow::Result<()> {
        timeout(STEP_TIMEOUT, self.input.write_all(line))
            .await
            .context("the guest does not listen")?
            .context(ENDED)
    }

    pub async fn expect(&mut self, line: &[u8]) -> anyhow::Result<()> {
        let mut answer = vec![0; line.len()];
        let heard = timeout(STEP_TIMEOUT, self.output.read_exact(&mut answer)).await;
        let heard = heard.map_err(|_| anyhow!("it did not start in {STEP_TIMEOUT:?}"))?;
        ensure!(heard.is_ok() && answer == line, ENDED);
        Ok(())
    }

    /// What the runtime or the guest said of a failure.
    pub async fn read_complaint(self) -> Option<String> {
        let mut said = Vec::new();
        timeout(PATIENCE, self.errors.take(MAX_SAID_BYTES).read_to_end(&mut said)).await.ok()?.ok()?;
        Some(String::from_utf8_lossy(&said).trim().to_owned()).filter(|said| !said.is_empty())
    }
}
