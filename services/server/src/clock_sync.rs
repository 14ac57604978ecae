//! Sets the log's time before a term, and keeps it near what most wall clocks show during one.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_actors::{Clock, SystemClock};
use sandfleet_bus::internal::{Bus, BusError};
use sandfleet_model::{CLOCK_TOLERANCE, TimeEvidence, agreed_time};
use tokio::time::sleep;

use crate::clock::{known, now, set, set_to_wall_clock, shift, time_by_stamp};
use crate::state::Api;

const NATS_POLL_INTERVAL: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// In each check: NTP's own limit of 0.05%, so that no lease notices.
const SLEW_MICROS: i64 = 500;
/// Readings of other machines' clocks are not more exact than this. Within it, this machine's own is the better one.
const NOISE: Duration = Duration::from_millis(250);
/// After a stall, the last readings are old for a moment.
const CHECKS_BEFORE_STEP: u32 = 5;

fn has_live_sandboxes(api: &Api) -> bool {
    api.view.demand().sandboxes > 0
}

/// For a server that is about to lead, and whose view is at the end of the log.
pub(crate) async fn settle(api: &Api, bus: &Bus) -> Result<(), BusError> {
    let position = api.view.position();
    let mut evidence = TimeEvidence {
        carried: known(),
        clocks: api.peer_clocks.clocks(),
        last_frame_at: position.head.at,
        expected: Default::default(),
        has_live_sandboxes: has_live_sandboxes(api),
    };
    // A standby that takes over has the time already, and loses none in asking.
    if evidence.carried == Some(evidence.time()) {
        return Ok(());
    }
    ask_nats(api).await?;
    let stamp = bus.frame_stamp(position.frame_sequence).await?;
    let nats_time = bus.log_leaders_clock().await?.time;
    evidence.carried = known().or_else(|| time_by_stamp(stamp.as_ref()?.writers_clock.as_ref()?));
    evidence.clocks = api.peer_clocks.clocks();
    evidence.expected = stamp.map_or(nats_time, |stamp| position.head.at + nats_time.since(stamp.stored_at));
    match evidence.time() {
        time if time.distance(SystemClock.now()) <= NOISE => set_to_wall_clock(),
        time => set(time),
    }
    Ok(())
}

/// A leader's task. It ends the term if the time is to be set, since no actor may see it jump.
pub(crate) async fn keep_in_step(api: Arc<Api>) -> BusError {
    let mut checks_apart = 0;
    while checks_apart < CHECKS_BEFORE_STEP {
        sleep(CHECK_INTERVAL).await;
        let agreed = agreed_time(&api.peer_clocks.clocks());
        let own = now();
        let gap = agreed.map_or(Duration::ZERO, |agreed| agreed.distance(own));
        if gap > NOISE {
            shift(if agreed > Some(own) { SLEW_MICROS } else { -SLEW_MICROS });
        }
        checks_apart = if gap > CLOCK_TOLERANCE && !has_live_sandboxes(&api) { checks_apart + 1 } else { 0 };
    }
    BusError::Unavailable(
        "no sandbox lives, so the log's time is being set to what most clocks show".to_owned(),
    )
}

/// Without the system account, only the node that leads the log can be asked.
async fn ask_nats(api: &Api) -> Result<(), BusError> {
    let link = api.link().map_err(|error| BusError::Unavailable(error.message))?;
    let clocks = match link.system.as_ref().filter(|_| link.bus.nats.server_info().cluster.is_some()) {
        Some(system) => system.clocks().await?,
        None => vec![link.bus.log_leaders_clock().await?],
    };
    for clock in clocks.into_iter().filter(|clock| clock.heard_at - clock.asked_at < CLOCK_TOLERANCE) {
        let heard_at = clock.asked_at + (clock.heard_at - clock.asked_at) / 2;
        let name = format!("NATS node {}", clock.node);
        api.peer_clocks.hear_voter(name, clock.time, heard_at);
    }
    Ok(())
}

/// Every server's task.
pub(crate) async fn watch_nats(api: Arc<Api>) {
    loop {
        // Health tells of a NATS that does not answer.
        let _ = ask_nats(&api).await;
        sleep(NATS_POLL_INTERVAL).await;
    }
}
