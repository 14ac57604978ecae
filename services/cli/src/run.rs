//! `sandfleet run`: claim, stream, release.

use std::convert::Infallible;
use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use backon::Retryable;
use clap::Args;
use sandfleet_actors::{Clock, SystemClock};
use sandfleet_bus::internal::retry_policy;
use sandfleet_events::{Labels, Renewal, Sandbox, ServerStatus, Uid, Wait};
use tokio::time::{sleep, timeout};

use crate::arguments::Global;
use crate::claiming::{self, ClaimOptions};
use crate::client::{Call, Client, OutOfReach, is_passing};
use crate::ending::describe_end;
use crate::signals::{Signals, exit_code_for};
use crate::{output, streaming};

const RUN_LABEL: &str = "sandfleet/run";
const SHORTEST_RENEWAL_DELAY: Duration = Duration::from_millis(200);
const RENEWAL_RETRY_DELAY: Duration = Duration::from_secs(1);
/// Longer than an election takes.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(20);
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
#[command(
    after_help = "Without --ttl or --shutdown-time, the lease is renewed for as long as the command runs.\n\
                        The exit status is the command's, or 125 if sandfleet itself failed."
)]
pub struct Options {
    #[command(flatten)]
    claim: ClaimOptions,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

pub async fn run(global: &Global, options: Options) -> anyhow::Result<ExitCode> {
    let client = global.client()?;
    let is_open_ended = options.claim.ttl.is_none() && options.claim.shutdown_time.is_none();
    let mut claim = options.claim.into_claim()?;
    // No other claim has this label, so an existing sandbox is refused, and not used and then released.
    let mark = Labels::new([(RUN_LABEL, Uid(rand::random()).to_string())])?;
    claim.labels = Some(claim.labels.unwrap_or_default().overlaid_with(&mark));
    let mut signals = Signals::catch()?;

    let mut submitting = pin!(claiming::submit(&client, &claim, Wait::Running));
    let (outcome, claimed) = tokio::select! {
        claimed = &mut submitting => {
            let (client, sandbox) = claimed?;
            let outcome = use_sandbox(&client, sandbox.clone(), &options.command, is_open_ended, &mut signals).await;
            if outcome.as_ref().is_err_and(anyhow::Error::is::<OutOfReach>) {
                output::note(format_args!("the command may still run, so sandbox {} is left to its lease", sandbox.id));
                return outcome;
            }
            (outcome, Some((client, sandbox)))
        }
        signal = signals.next() => (Ok(exit_code_for(signal as i32)), None),
    };
    let releasing = async {
        // A claim that is on its way must land before it can be released.
        let (client, Sandbox { id, .. }) = match claimed {
            Some(claimed) => claimed,
            None => submitting.await?,
        };
        client.call_through_outage::<Sandbox>(&Call::delete(format_args!("sandboxes/{id}"))).await
    };
    let is_released = tokio::select! {
        answer = timeout(RELEASE_TIMEOUT, releasing) => matches!(answer, Ok(Ok(_))),
        _ = signals.next() => false,
    };
    if !is_released {
        output::note("could not release the sandbox: it ends with its lease");
    }
    outcome
}

async fn use_sandbox(
    client: &Client,
    sandbox: Sandbox,
    command: &[String],
    is_open_ended: bool,
    signals: &mut Signals,
) -> anyhow::Result<ExitCode> {
    let sandbox = tokio::select! {
        sandbox = claiming::wait_until(client, sandbox, Wait::Running) => sandbox?,
        signal = signals.next() => return Ok(exit_code_for(signal as i32)),
    };
    let id = sandbox.id.clone();
    if let Some(end) = describe_end(&sandbox) {
        bail!("sandbox {id} {end}");
    }
    tokio::select! {
        outcome = streaming::stream(client, &id, command, None, None, signals) => outcome,
        never = keep_renewing(client, sandbox), if is_open_ended => match never {},
    }
}

/// Renews after a third of the lease, and soon again after a failure: a lease that ran out in an outage has
/// only a minute once a leader is back. If the lease ends, the stream says so.
async fn keep_renewing(client: &Client, mut sandbox: Sandbox) -> Infallible {
    let renewal = Call::post(format_args!("sandboxes/{}/renew", sandbox.id), &Renewal::default());
    loop {
        let left = time_left(client, &sandbox).await.unwrap_or(RENEWAL_RETRY_DELAY);
        sleep((left / 3).max(SHORTEST_RENEWAL_DELAY)).await;
        let renew = || async {
            timeout(RENEWAL_TIMEOUT, client.call::<Sandbox>(&renewal)).await.context("no answer")?
        };
        let longest_delay = (left / 10).clamp(SHORTEST_RENEWAL_DELAY, RENEWAL_RETRY_DELAY);
        let renewing = renew.retry(retry_policy(SHORTEST_RENEWAL_DELAY, longest_delay)).notify(|error, _| {
            if is_passing(error) {
                client.move_on();
            }
        });
        sandbox = renewing.await.unwrap_or(sandbox);
    }
}

/// By the server's time, since this machine's clock may be wrong. Servers of release 0.1.0 do not tell theirs.
pub async fn time_left(client: &Client, sandbox: &Sandbox) -> Option<Duration> {
    let call = Call::get("status").with("stale", [true]);
    let status: ServerStatus = timeout(RENEWAL_RETRY_DELAY, client.call(&call)).await.ok()?.ok()?;
    Some(sandbox.status.deadline?.since(status.time.unwrap_or_else(|| SystemClock.now())))
}
