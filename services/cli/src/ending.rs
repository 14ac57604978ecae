//! Why a sandbox waits or has ended, in words.

use sandfleet_events::{Reason, Sandbox};

/// Such as `exited with code 3`.
pub fn why(sandbox: &Sandbox) -> String {
    let status = &sandbox.status;
    let reason = match (status.reason, status.exit_code) {
        (Some(Reason::Exited), Some(code)) => Some(format!("exited with code {code}")),
        (reason, _) => reason.map(|reason| reason.to_string()),
    };
    reason.into_iter().chain(status.message.clone()).collect::<Vec<_>>().join(": ")
}

/// Such as `has crashed: worker_lost`. None while the sandbox lives.
pub fn describe_end(sandbox: &Sandbox) -> Option<String> {
    (!sandbox.status.state.is_live()).then(|| format!("has {}: {}", sandbox.status.state, why(sandbox)))
}
