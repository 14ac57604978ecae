//! Runs one of the operator's programs: with no shell, a timeout, and bounded output.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;

use crate::{JoinToken, Refusal};

const MAX_OUTPUT_BYTES: u64 = 16 << 20;
const SHOWN_ERROR_BYTES: usize = 500;
/// A program that has exited may have left a child that keeps its output open.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);

/// Kills the program and its children, unless it has exited.
struct Running(tokio::process::Child);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(group) = self.0.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

/// Gives the program's standard output, if the program succeeds. A failure that prints one of `sold_out` is a
/// [`Refusal`].
pub(super) async fn run(
    arguments: &[String],
    join_token: &JoinToken,
    timeout: Duration,
    sold_out: &[String],
) -> anyhow::Result<Vec<u8>> {
    let (program, arguments) = arguments.split_first().context("no program is named")?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0);
    join_token.hand_to(&mut command)?;
    let mut running = Running(command.spawn().with_context(|| format!("cannot start {program}"))?);
    let (stdout, stderr) =
        running.0.stdout.take().zip(running.0.stderr.take()).context("it has no output")?;
    let mut output = Vec::new();
    let mut errors = Vec::new();
    let finishing = async {
        let mut reading =
            std::pin::pin!(async { tokio::try_join!(read(stdout, &mut output), read(stderr, &mut errors)) });
        tokio::select! {
            read = &mut reading => read.map(drop)?,
            _ = running.0.wait() => drop(tokio::time::timeout(OUTPUT_TIMEOUT, reading).await.ok().transpose()?),
        }
        anyhow::Ok(running.0.wait().await?)
    };
    let Ok(status) = tokio::time::timeout(timeout, finishing).await else {
        bail!(
            "{program} was killed after {}: mend it, or raise timeout",
            humantime::format_duration(timeout)
        );
    };
    let status = status.context(program.clone())?;
    if !status.success()
        && let Some(line) = line_with(sold_out, &errors).or_else(|| line_with(sold_out, &output))
    {
        bail!(Refusal::SoldOut(line));
    }
    let error_tail = String::from_utf8_lossy(&errors[errors.len().saturating_sub(SHOWN_ERROR_BYTES)..]);
    ensure!(status.success(), "{program} failed ({status}): {:?}", error_tail.trim());
    Ok(output)
}

/// The line will be logged, so it loses any word that could hold a token.
fn line_with(phrases: &[String], printed: &[u8]) -> Option<String> {
    let printed = String::from_utf8_lossy(printed);
    let line = printed.lines().find(|line| phrases.iter().any(|phrase| line.contains(phrase)))?;
    Some(line.split_whitespace().filter(|word| !word.contains("sf_")).collect::<Vec<_>>().join(" "))
}

async fn read(from: impl AsyncRead + Unpin, bytes: &mut Vec<u8>) -> anyhow::Result<()> {
    from.take(MAX_OUTPUT_BYTES + 1).read_to_end(bytes).await?;
    ensure!(bytes.len() as u64 <= MAX_OUTPUT_BYTES, "it printed over 16 MiB: make it print less");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn shell(script: &str, timeout: Duration) -> Result<String, String> {
        let outcome = run(
            &["sh", "-c", script].map(str::to_owned),
            &JoinToken::None,
            timeout,
            &["STOCKOUT".to_owned()],
        )
        .await;
        outcome.map(|output| String::from_utf8(output).unwrap()).map_err(|error| format!("{error:#}"))
    }

    #[tokio::test]
    async fn a_program_that_fails_hangs_or_floods_is_an_error_that_says_so() {
        let long = Duration::from_mins(1);
        assert_eq!(shell("echo a; sleep 5 &", long).await.unwrap(), "a\n");
        let failure = shell("echo a; echo sold out >&2; exit 3", long).await.unwrap_err();
        assert_eq!(failure, r#"sh failed (exit status: 3): "sold out""#);
        assert!(
            shell("sleep 600", Duration::from_millis(50))
                .await
                .unwrap_err()
                .starts_with("sh was killed after 50ms")
        );
        let sold_out = shell("echo a; echo 'STOCKOUT in z token=sf_1_2' >&2; exit 1", long).await;
        assert_eq!(sold_out.unwrap_err(), "sold out: STOCKOUT in z");
        assert_eq!(shell("echo STOCKOUT", long).await.unwrap(), "STOCKOUT\n");
        assert!(shell("yes", long).await.unwrap_err().contains("over 16 MiB"));
    }
}
