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

/// Returns once the server is stopping. The calls that are under way go on.
pub(crate) async fn serve_guest_calls(api: Arc<Api>, bus: Bus) {
    let serving = async {
        let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
        // A server that is still replaying the log would refuse its share.
        while api.view.revision() < 2 || api.data_plane.confirm_view().await.is_err() {
            backoff.wait().await;
        }
        loop {
            let error = match subscribe(&bus).await {
                Ok(connection) => requests::serve(bus.clone(), connection, Arc::clone(&api), None).await,
                Err(error) => error,
            };
            tracing::debug!("cannot take calls to sandboxes from the bus: {error}");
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
