//! The agent's talk with a guest that is starting, over its standard input and outputs.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout};
use tokio::time::timeout;

use super::enclosure::PATIENCE;

pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_SAID_BYTES: u64 = 4096;
const ENDED: &str = "the guest ended before it was ready";

pub(super) struct Pipes {
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    errors: ChildStderr,
}

impl Pipes {
    pub fn take(child: &mut Child) -> Option<Self> {
        Some(Self {
            input: child.stdin.take()?,
            output: BufReader::new(child.stdout.take()?),
            errors: child.stderr.take()?,
        })
    }

    pub async fn say(&mut self, line: &[u8]) -> anyhow::Result<()> {
        timeout(STEP_TIMEOUT, self.input.write_all(line))
            .await
            .context("the guest does not listen")?
            .context(ENDED)
    }

    pub async fn hear(&mut self) -> anyhow::Result<Vec<u8>> {
        let (mut output, mut line) = ((&mut self.output).take(MAX_SAID_BYTES), Vec::new());
        let heard = timeout(STEP_TIMEOUT, output.read_until(b'\n', &mut line)).await;
        heard.map_err(|_| anyhow!("it did not start in {STEP_TIMEOUT:?}"))??;
        ensure!(!line.is_empty(), ENDED);
        Ok(line)
    }

    pub async fn expect(&mut self, line: &[u8]) -> anyhow::Result<()> {
        ensure!(self.hear().await? == line, ENDED);
        Ok(())
    }

    /// What the runtime or the guest said of a failure.
    pub async fn read_complaint(self) -> Option<String> {
        let mut said = Vec::new();
        timeout(PATIENCE, self.errors.take(MAX_SAID_BYTES).read_to_end(&mut said)).await.ok()?.ok()?;
        Some(String::from_utf8_lossy(&said).trim().to_owned()).filter(|said| !said.is_empty())
    }
}
