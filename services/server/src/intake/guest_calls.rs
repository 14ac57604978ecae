//! `exec` and `logs` on the bus need no leader. The servers form a queue group, and NATS hands each request to one.
//!
//! A leader of revision 1 answers every request itself, so a standby that joined the group would run a command a second
//! time. Servers therefore join once the log's revision rules such a leader out. A term has a member of its own too.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_bus::internal::{Backoff, Bus, BusError, RawConnection};

use super::requests::{self, GUEST_VERBS};
use crate::state::{Api, GUEST_CALLS};

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);

pub(super) async fn subscribe(bus: &Bus) -> Result<RawConnection, BusError> {
    let subscriptions = GUEST_VERBS.map(|verb| format!("{} servers", bus.subjects.api("*", verb)));
    RawConnection::open(bus, GUEST_CALLS, subscriptions.into()).await
}

async fn take_calls(api: &Arc<Api>, bus: &Bus) -> BusError {
    match subscribe(bus).await {
        Ok(connection) => requests::serve(bus.clone(), connection, Arc::clone(api), None).await,
        Err(error) => error,
    }
}

/// Returns once the server is stopping. The calls that are under way go on.
pub(crate) async fn serve_guest_calls(api: Arc<Api>, bus: Bus) {
    let serving = async {
        let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
        loop {
            // A server that is behind the log would refuse its share.
            if api.view.revision() >= 2 && api.data_plane.catch_up().await.is_ok() {
                tokio::select! {
                    error = take_calls(&api, &bus) => {
                        tracing::debug!("cannot take calls to sandboxes from the bus: {error}");
                    }
                    () = api.data_plane.until_view_is_unusable() => {
                        tracing::warn!("cannot catch up with the log: leaving calls to sandboxes to other servers");
                    }
                }
            }
            backoff.wait().await;
        }
    };
    let mut is_leaving = api.is_leaving();
    let leaving = async { drop(is_leaving.wait_for(|&is_leaving| is_leaving).await) };
    tokio::select! {
        () = serving => {}
        () = leaving => {}
    }
}
