//! `sandfleet run`: claim, stream, release.

use std::convert::Infallible;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use clap::Args;
use sandfleet_actors::{Clock, SystemClock};
use sandfleet_events::{Renewal, Sandbox, Wait};

use crate::arguments::Global;
use crate::claiming::{self, ClaimOptions};
use crate::client::{Call, Client};
use crate::sandbox::describe_end;
use crate::signals::{Signals, exit_code_for};
use crate::{output, streaming};

const SHORTEST_RENEWAL_PAUSE: Duration = Duration::from_millis(200);
const RELEASE_PATIENCE: Duration = Duration::from_secs(10);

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
    let claim = options.claim.into_claim()?;
    let mut signals = Signals::catch()?;
    let sandbox = claiming::submit(&client, &claim, Wait::Running).await?;
    let id = sandbox.id.clone();

    let using = async {
        let sandbox = tokio::select! {
            biased;
            signal = signals.next() => return Ok(exit_code_for(signal as i32)),
            sandbox = claiming::wait_until(&client, sandbox, Wait::Running) => sandbox?,
        };
        if let Some(end) = describe_end(&sandbox) {
            bail!("sandbox {id} {end}");
        }
        tokio::select! {
            outcome = streaming::stream(&client, &id, &options.command, &mut signals) => outcome,
            never = keep_renewing(&client, sandbox), if is_open_ended => match never {},
        }
    };
    let outcome = using.await;
    let release = Call::delete(format_args!("sandboxes/{id}"));
    if !matches!(tokio::time::timeout(RELEASE_PATIENCE, client.call::<Sandbox>(&release)).await, Ok(Ok(_))) {
        output::note(format_args!("could not release sandbox {id}: it ends with its lease"));
    }
    outcome
}

/// A renewal that fails is tried again, sooner each time. If the lease runs out, the stream says so.
async fn keep_renewing(client: &Client, mut sandbox: Sandbox) -> Infallible {
    let renewal = Call::post(format_args!("sandboxes/{}/renew", sandbox.id), &Renewal::default());
    loop {
        let left = sandbox.status.deadline.unwrap_or_default().since(SystemClock.now());
        tokio::time::sleep((left / 3).max(SHORTEST_RENEWAL_PAUSE)).await;
        sandbox = client.call(&renewal).await.unwrap_or(sandbox);
    }
}
