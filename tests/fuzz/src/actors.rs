//! Runs the real actors on what a parser let through, in virtual time.

use std::sync::Arc;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;
use sandfleet_actors::{Candidate, Fleet, MemoryLog, Outlet, Restore, VirtualClock};
use sandfleet_events::Uid;
use sandfleet_events::agent::Order;
use sandfleet_events::frame::Frame;
use sandfleet_model::{Addressee, View};
use tokio::runtime::{Builder, Runtime};
use tokio::task::LocalSet;

use crate::history::now;

/// Long enough for the seeds' leases to end, for a worker to fall silent, and for a few plans.
const RUN_TIME: Duration = Duration::from_secs(35);

struct Nowhere;

impl Outlet for Nowhere {
    fn send_orders(&self, _: Vec<(Addressee, Vec<Order>)>) {}

    fn note_dropped(&self, _: &'static str, _: &str) {}
}

pub(crate) fn paused_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().expect("a runtime")
}

/// The leader must stay in office, and a standby must be able to read all that it logs.
pub(crate) fn lead(view: View, restore: Option<Restore>, act: impl AsyncFnOnce(&Fleet)) {
    let (standby, earlier) = (view.fork(), view.position().sequence as usize);
    let log = Arc::new(MemoryLog::with_frames(vec![Vec::new(); earlier]));
    LocalSet::new().block_on(&paused_runtime(), async {
        let candidate = Candidate {
            server: Uid(1).into(),
            region_keys: sandfleet_model::RegionKeys::new("simulated", []),
            first_token: None,
            first_revision: sandfleet_events::REVISION,
            restore,
            settings: Arc::default(),
            view: Arc::new(view),
            log: log.clone(),
            outlet: Arc::new(Nowhere),
            expander: None,
            clock: Arc::new(VirtualClock::starting_at(now())),
            random: StdRng::seed_from_u64(1),
        };
        let term = candidate.lead().await.expect("the log takes the election");
        act(&term.fleet).await;
        tokio::time::sleep(RUN_TIME).await;
        term.fleet.confirm_leadership().await.expect("it still leads");
    });
    for (sequence, bytes) in (1..).zip(log.frames().iter()).skip(earlier) {
        let folded = Frame::decode(bytes).and_then(|frame| standby.apply(sequence, frame));
        folded.expect("a standby can read the leader's frame");
    }
}
