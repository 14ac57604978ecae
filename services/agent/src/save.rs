//! From a `save` order to its outcome. The supervisor freezes the sandbox, and only a later order thaws it.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::agent::{SaveOrder, SaveOutcome};
use sandfleet_events::{PartId, SaveFailureCause, WorkerId};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tracing::{Instrument, info_span};

use crate::calls::TransferHold;
use crate::chunks::Precopy;
use crate::driver::{Driver, SaveError};
use crate::lease::Lease;
use crate::metrics::METRICS;
use crate::resident::Resident;
use crate::turns::{Queue, Turn, Turns};

/// Each takes a core, and room on the disk for the sandbox's memory.
const SAVES_AT_ONCE: usize = 2;
const QUIET_TIMEOUT: Duration = Duration::from_secs(5);
const QUIET_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long open transfers get to end, before a save that would cut them.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_FAILED_FREEZES: u32 = 3;

/// Stores the checkpoints of one worker's sandboxes.
pub(crate) struct Saver<D> {
    driver: Arc<D>,
    worker: WorkerId,
    turns: Turns,
}

/// A save that may begin.
pub(crate) struct Ready {
    turn: Turn,
    precopy: Option<Precopy>,
    /// Keeps a transfer from beginning before the sandbox is frozen.
    hold: Option<TransferHold>,
}

impl<D: Driver> Saver<D> {
    pub fn new(driver: Arc<D>, worker: WorkerId) -> Self {
        Self { driver, worker, turns: Turns::new(SAVES_AT_ONCE) }
    }

    pub async fn take_turn(&self, sandbox: &Resident, is_awaited: bool) -> Ready {
        Ready {
            turn: self.turns.take(Queue::of(&sandbox.allocation, is_awaited)).await,
            precopy: None,
            hold: None,
        }
    }

    /// Safe to cancel.
    pub async fn store(&self, sandbox: &Resident, order: &SaveOrder, ready: Ready) -> SaveOutcome {
        let Ready { turn, precopy, hold: _hold } = ready;
        let (uid, began) = (sandbox.allocation.uid, Instant::now());
        let span = info_span!("save_sandbox", %uid, part = %order.id, keeps = %order.keeps);
        let saving = self.driver.save(sandbox, order, precopy, &self.worker).instrument(span);
        let (saved, _turn) = sandbox.save_holding(turn, saving).await;
        match saved {
            Ok(checkpoint) => {
                METRICS.save_duration.observe(began.elapsed().as_secs_f64());
                SaveOutcome::Stored(Arc::new(checkpoint))
            }
            Err(error) => {
                tracing::warn!(sandbox = %sandbox.allocation.id, %uid, "cannot save a sandbox: {}", error.message);
                failure(order.id, error)
            }
        }
    }

    /// A sandbox that is to move runs until its turn, so that it stalls only for its own save. Once `is_urgent`, it
    /// waits for nothing else but the pages that are being stored, which its save would have to store anyway.
    async fn prepare_move(
        self: Arc<Self>,
        sandbox: Arc<Resident>,
        order: Arc<SaveOrder>,
        mut is_urgent: watch::Receiver<bool>,
    ) -> Result<Ready, SaveError> {
        // Nothing is copied of a sandbox that is never quiet.
        let first_turn = async {
            match order.waits_for_quiet {
                true => self.take_quiet_turn(&sandbox).await.map(|ready| ready.turn).ok_or_else(busy),
                false => Ok(self.take_turn(&sandbox, true).await.turn),
            }
        };
        let mut precopy = None;
        if let Some(turn) = unless_urgent(&mut is_urgent, first_turn).await {
            let _turn = turn?;
            let span = info_span!("precopy_sandbox", uid = %sandbox.allocation.uid, part = %order.id);
            precopy = self.driver.precopy(&sandbox, &order).instrument(span).await?;
        }
        let last_turn = async {
            if let Some(precopy) = &precopy {
                self.driver.forward(precopy).await;
            }
            match self.take_quiet_turn(&sandbox).await {
                Some(turn) => Ok(turn),
                None if order.waits_for_quiet => Err(busy()),
                None => Ok(self.take_turn_after_transfers(&sandbox, &order).await),
            }
        };
        let ready = match unless_urgent(&mut is_urgent, last_turn).await {
            Some(ready) => ready?,
            None => self.take_turn(&sandbox, true).await,
        };
        Ok(Ready { precopy, ..ready })
    }

    /// The turn comes first, so that no transfer is held for the length of the queue.
    async fn take_turn_after_transfers(&self, sandbox: &Resident, order: &SaveOrder) -> Ready {
        let turn = self.take_turn(sandbox, order.is_move).await;
        let hold = order.waits_for_transfers.then(|| sandbox.calls.hold_transfers());
        if hold.is_some() {
            let _ = timeout(TRANSFER_TIMEOUT, sandbox.calls.until_no_transfer()).await;
        }
        Ready { hold, ..turn }
    }

    /// None if the sandbox stays busy.
    async fn take_quiet_turn(&self, sandbox: &Resident) -> Option<Ready> {
        let mut waited = Duration::ZERO;
        while waited < QUIET_TIMEOUT {
            if sandbox.is_quiet()
                && let Some(turn) = if_quiet(sandbox, self.take_turn(sandbox, true).await)
            {
                return Some(turn);
            }
            sleep(QUIET_POLL_INTERVAL).await;
            waited += QUIET_POLL_INTERVAL;
        }
        None
    }
}

/// Gives the turn up unless the sandbox is quiet. If it is, no transfer begins from now on.
fn if_quiet(sandbox: &Resident, turn: Ready) -> Option<Ready> {
    let hold = Some(sandbox.calls.hold_transfers());
    sandbox.is_quiet().then_some(Ready { hold, ..turn })
}

async fn unless_urgent<T>(is_urgent: &mut watch::Receiver<bool>, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        _ = is_urgent.wait_for(|&is_urgent| is_urgent) => None,
        outcome = work => Some(outcome),
    }
}

fn busy() -> SaveError {
    let message = format!("for {QUIET_TIMEOUT:?} it had a connection or a transfer that a move would cut");
    SaveError { cause: SaveFailureCause::Busy, message }
}

fn failure(id: PartId, SaveError { cause, message }: SaveError) -> SaveOutcome {
    METRICS.note_failed_save(cause);
    SaveOutcome::Failed { id, cause, message }
}

/// One order, for as long as it is the latest.
pub(crate) struct Save {
    order: Arc<SaveOrder>,
    step: Step,
    is_urgent: watch::Sender<bool>,
    failed_freezes: u32,
}

enum Step {
    /// The sandbox still runs. The task goes on while the supervisor changes the lease.
    Preparing(JoinSet<Result<Ready, SaveError>>),
    /// It runs on, since it could not be got ready.
    CalledOff,
    Freezing(Option<Ready>),
    Storing(JoinSet<SaveOutcome>),
    Ended,
}

impl Save {
    pub fn begin<D: Driver>(
        saver: &Arc<Saver<D>>,
        sandbox: &Arc<Resident>,
        order: Arc<SaveOrder>,
        is_frozen: bool,
    ) -> Self {
        let is_urgent = watch::Sender::new(!order.precopies);
        let step = if order.is_move && !is_frozen {
            let mut task = JoinSet::new();
            task.spawn(Arc::clone(saver).prepare_move(
                Arc::clone(sandbox),
                Arc::clone(&order),
                is_urgent.subscribe(),
            ));
            Step::Preparing(task)
        } else {
            Step::Freezing(None)
        };
        Self { order, step, is_urgent, failed_freezes: 0 }
    }

    pub fn id(&self) -> PartId {
        self.order.id
    }

    /// For a repeat of the order.
    pub fn note_order(&self, order: &SaveOrder) {
        self.is_urgent.send_replace(!order.precopies);
    }

    /// The order's lease, as it is to hold at this step.
    pub fn adjust(&self, lease: Lease) -> Lease {
        Lease { is_paused: !matches!(self.step, Step::Preparing(_) | Step::CalledOff), ..lease }
    }

    /// Call this whenever the sandbox is paused, on the disk too.
    pub fn note_frozen<D: Driver>(&mut self, saver: &Arc<Saver<D>>, sandbox: &Arc<Resident>) {
        let Step::Freezing(ready) = &mut self.step else { return };
        let ready = ready.take();
        let (saver, sandbox, order) = (Arc::clone(saver), Arc::clone(sandbox), Arc::clone(&self.order));
        let mut task = JoinSet::new();
        task.spawn(async move {
            let ready = match ready {
                Some(ready) => ready,
                None => saver.take_turn_after_transfers(&sandbox, &order).await,
            };
            saver.store(&sandbox, &order, ready).await
        });
        self.step = Step::Storing(task);
    }

    /// Gives the outcome, if the save is given up.
    pub fn note_failed_freeze(&mut self, error: &std::io::Error) -> Option<SaveOutcome> {
        let Step::Freezing(_) = self.step else { return None };
        self.failed_freezes += 1;
        (self.failed_freezes == MAX_FAILED_FREEZES).then(|| {
            self.step = Step::Ended;
            failure(self.id(), SaveError::other(format_args!("it cannot be frozen: {error}")))
        })
    }

    /// Returns at the next step, with the outcome if that is the last. Safe to cancel.
    pub async fn advance(&mut self) -> Option<SaveOutcome> {
        let id = self.id();
        match &mut self.step {
            Step::Preparing(task) => {
                match task.join_next().await?.unwrap_or_else(|error| Err(SaveError::other(error))) {
                    Ok(ready) => {
                        self.step = Step::Freezing(Some(ready));
                        None
                    }
                    Err(error) => {
                        self.step = Step::CalledOff;
                        Some(failure(id, error))
                    }
                }
            }
            Step::Storing(task) => {
                let joined = task.join_next().await?;
                self.step = Step::Ended;
                Some(joined.unwrap_or_else(|error| failure(id, SaveError::other(error))))
            }
            Step::CalledOff | Step::Freezing(_) | Step::Ended => std::future::pending().await,
        }
    }

    /// Once this returns, the driver has been told to let go of the sandbox.
    pub async fn cancel(self) {
        if let Step::Storing(mut task) = self.step {
            task.shutdown().await;
        }
    }
}
