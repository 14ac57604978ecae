//! What a Scaler knows that is not logged. A new leader starts it afresh, so every grace starts again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use rand::rngs::StdRng;
use sandfleet_events::{GroupId, PoolId, Timestamp, WorkerId};

use super::headroom::Demand;
use super::packing::Platforms;
use crate::records::pool::Shape;

pub(super) struct Memory {
    pub term_began: Timestamp,
    pub random: StdRng,
    pub listing: Option<Listing>,
    pub demand: Demand,
    pub advice: Advice,
    pub samples: BTreeMap<GroupId, Sample>,
    /// When each machine last had a worker, or its last `scale_in`.
    pub waited_for_since: HashMap<WorkerId, Timestamp>,
    /// Machines in another pool whose group has been backed off for it.
    pub blamed: HashSet<WorkerId>,
    /// When each machine was last needed for warm sandboxes alone.
    pub needed_warm_at: HashMap<WorkerId, Timestamp>,
    /// The machines that are being emptied to save them, each with the time at which that is given up.
    pub emptying_until: HashMap<WorkerId, Timestamp>,
    /// Machines that are not emptied before these times.
    pub left_alone_until: HashMap<WorkerId, Timestamp>,
    /// When a batch of dead machines was last removed.
    pub dead_removed_at: Timestamp,
}

impl Memory {
    pub fn new(random: StdRng, term_began: Timestamp) -> Self {
        Self {
            term_began,
            random,
            listing: None,
            demand: Demand::default(),
            advice: Advice::default(),
            samples: BTreeMap::new(),
            waited_for_since: HashMap::new(),
            blamed: HashSet::new(),
            needed_warm_at: HashMap::new(),
            emptying_until: HashMap::new(),
            left_alone_until: HashMap::new(),
            dead_removed_at: Timestamp::default(),
        }
    }
}

/// The last inventory.
pub(super) struct Listing {
    pub machines: BTreeMap<WorkerId, sandfleet_events::executor::Machine>,
    pub sequence: u64,
    pub at: Timestamp,
}

/// What the newest machine of a group was asked to be, and how much of that it turned out to be.
pub(super) struct Sample {
    pub asked: Arc<Shape>,
    pub found: Shape,
    pub platforms: Platforms,
    pub number: u64,
    pub seen_at: Timestamp,
}

/// What the remote expander has said, by the groups that it was asked about. It lasts for one decision or a few.
#[derive(Default)]
pub(super) struct Advice {
    pub awaited: Option<Vec<GroupId>>,
    pub answers: HashMap<Vec<GroupId>, Vec<GroupId>>,
}

impl Advice {
    pub fn is_awaited(&self) -> bool {
        self.awaited.is_some()
    }

    /// The expander fails open: an answer that names no option keeps them all.
    pub fn take(&mut self, pool: &PoolId, answer: Result<Vec<GroupId>, String>) {
        let Some(asked) = self.awaited.take() else { return };
        let best = answer.and_then(|best| match best.iter().any(|group| asked.contains(group)) {
            true => Ok(best),
            false => Err("its answer names none of the options".to_owned()),
        });
        // Debug formatting escapes whatever the server put in `why`.
        let best = best.inspect_err(
            |why| tracing::warn!(%pool, ?why, "the grpc expander failed, so all options pass on"),
        );
        self.answers.insert(asked, best.unwrap_or_default());
    }

    pub fn end_round(&mut self) {
        if !self.is_awaited() {
            self.answers.clear();
        }
    }
}
