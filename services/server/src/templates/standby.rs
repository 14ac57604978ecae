//! A standby tells the leader which jobs it is working on, which bucket it has, and which blobs it holds.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::calls::Call;
use super::collector::round_interval;
use crate::state::{Api, ServerRole};

const CHECK_IN_INTERVAL: Duration = Duration::from_secs(1);
/// So many digests fit one message of NATS.
const HOLDS_PER_CALL: usize = 10_000;

pub(super) async fn keep_checking_in(api: Arc<Api>) {
    let Ok(hold_interval) = api.blobs.config().map(|config| round_interval(config.limits.keep_unused)) else {
        return;
    };
    let mut role = api.role();
    let mut holds_due = Instant::now();
    while role.wait_for(|role| matches!(role, ServerRole::Standby(_))).await.is_ok() {
        let running = api.blobs.memory().running.clone();
        let check_in = Call::CheckIn { server: api.server.clone(), bucket: api.blobs.bucket_url(), running };
        if let Ok(Ok(warnings)) = timeout(CHECK_IN_INTERVAL, api.ask_leader_once(&check_in)).await {
            api.blobs.memory().warnings = warnings;
        }
        if Instant::now() >= holds_due {
            holds_due = Instant::now() + hold_interval;
            let _ = timeout(CHECK_IN_INTERVAL, renew_holds(&api)).await;
        }
        sleep(CHECK_IN_INTERVAL.min(hold_interval)).await;
    }
}

/// A lost call does no harm, since several are sent within `images.keep_unused`.
async fn renew_holds(api: &Api) {
    let held: Vec<_> = api.blobs.memory().holds.keys().copied().collect();
    for digests in held.chunks(HOLDS_PER_CALL) {
        let _ = api.ask_leader_once::<()>(&Call::Hold(digests.iter().copied().collect())).await;
    }
}
