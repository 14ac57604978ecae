//! Goals from the stream of decisions, through a durable consumer. A decision is acknowledged once it is carried out.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::message::Acker;
use futures::StreamExt;
use sandfleet_bus::internal::Bus;
use sandfleet_events::executor::{Decision, Inventory};
use sandfleet_events::{Encoding, PoolId, WorkerId};

use crate::control_plane::{ControlPlane, Goal};

const BATCH: u64 = 256;
/// Decisions that NATS has counted come at once, unless they have been deleted since.
const PULL_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Decisions {
    bus: Bus,
    pool: PoolId,
    /// None after any fault.
    reading: Option<Reading>,
}

struct Reading {
    consumer: PullConsumer,
    /// The consumer's number for the last delivery that has arrived here.
    delivered: u64,
    unacknowledged: Vec<(Vec<WorkerId>, Acker)>,
}

impl Decisions {
    pub fn new(bus: Bus, pool: PoolId) -> Self {
        Self { bus, pool, reading: None }
    }

    async fn open(&self) -> anyhow::Result<Reading> {
        let consumer = self.bus.open_decisions(&self.pool).await?;
        let info = consumer.cached_info();
        // While a replicated consumer elects a leader, it can tell the server that nothing is open.
        ensure!(info.num_ack_pending == 0, "decisions that are still open have not been rewound");
        let delivered = info.delivered.consumer_sequence;
        Ok(Reading { consumer, delivered, unacknowledged: Vec::new() })
    }

    /// In a cluster, NATS counts a delivery only once Raft has stored it, which may be before or after it arrives.
    /// So each delivery's own number shows whether one was missed, and NATS's count only matters if it is ahead.
    async fn read_all(&self, reading: &mut Reading, mut add: impl FnMut(Goal)) -> anyhow::Result<()> {
        let missed = || {
            anyhow!(
                "one did not arrive. If this repeats, check that pool {} has only one executor",
                self.pool
            )
        };
        loop {
            let info = reading.consumer.get_info().await?;
            ensure!(
                info.created == reading.consumer.cached_info().created,
                "their consumer has been replaced"
            );
            ensure!(info.delivered.consumer_sequence <= reading.delivered, missed());
            if info.num_pending == 0 {
                return Ok(());
            }
            // A pull that does not wait is ended by a status, which can overtake its replicated deliveries.
            let pull = reading.consumer.batch().max_messages(info.num_pending.min(BATCH) as usize);
            let mut batch = pull.expires(PULL_TIMEOUT).messages().await?;
            let before = reading.delivered;
            while let Some(message) = batch.next().await {
                let message = message.map_err(|error| anyhow!(error))?;
                let number = message.info().map_err(|error| anyhow!(error))?.consumer_sequence;
                ensure!(number == reading.delivered + 1, missed());
                reading.delivered = number;
                let (message, acker) = message.split();
                let goals = self.goals_in(&message.payload);
                reading.unacknowledged.push((goals.iter().map(Goal::machine).cloned().collect(), acker));
                goals.into_iter().for_each(&mut add);
            }
            ensure!(reading.delivered > before, "NATS has some, and sends none");
        }
    }

    fn goals_in(&self, payload: &[u8]) -> Vec<Goal> {
        let decision = Encoding::of(payload).decode::<Decision>(payload);
        let decision = decision.inspect_err(|error| self.bus.drops.note("decisions", &error.message));
        let own = decision.ok().filter(|decision| decision.pool == self.pool);
        own.map(|decision| Goal::all_of(decision.action)).unwrap_or_default()
    }
}

impl ControlPlane for Decisions {
    const POLL_INTERVAL: Duration = Duration::from_millis(200);

    async fn read_goals(&mut self, add: impl FnMut(Goal)) -> anyhow::Result<()> {
        let mut reading = match self.reading.take() {
            Some(reading) => reading,
            None => self.open().await?,
        };
        self.read_all(&mut reading, add).await.context("cannot read the decisions")?;
        self.reading = Some(reading);
        Ok(())
    }

    async fn report(&mut self, inventory: &Inventory) -> anyhow::Result<()> {
        Ok(self.bus.publish_inventory(&self.pool, inventory).await.map(drop)?)
    }

    async fn acknowledge(&mut self, is_open: impl Fn(&WorkerId) -> bool) -> anyhow::Result<()> {
        let Some(reading) = &mut self.reading else { return Ok(()) };
        for (_, acker) in
            reading.unacknowledged.extract_if(.., |(machines, _)| !machines.iter().any(&is_open))
        {
            acker.ack().await.map_err(|error| anyhow!("cannot acknowledge a decision: {error}"))?;
        }
        Ok(())
    }
}
