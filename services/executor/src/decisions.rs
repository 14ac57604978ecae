//! Goals from the stream of decisions, through a durable consumer. A decision is acknowledged once it is carried out.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::message::Acker;
use futures::StreamExt;
use sandfleet_bus::internal::Bus;
use sandfleet_events::executor::{Action, Decision, Inventory};
use sandfleet_events::{Creation, Encoding, Fields, PoolId, WorkerId};

use crate::{ControlPlane, Goal};

const BATCH: usize = 256;
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Decisions {
    bus: Bus,
    pool: PoolId,
    /// None after any fault.
    reading: Option<Reading>,
}

struct Reading {
    consumer: PullConsumer,
    /// The consumer's number for its last delivery.
    delivered: u64,
    unacknowledged: Vec<(Vec<WorkerId>, Acker)>,
}

impl Decisions {
    pub fn new(bus: Bus, pool: PoolId) -> Self {
        Self { bus, pool, reading: None }
    }

    async fn open(&self) -> anyhow::Result<Reading> {
        let consumer = self.bus.open_decisions(&self.pool).await?;
        let delivered = consumer.cached_info().delivered.consumer_sequence;
        Ok(Reading { consumer, delivered, unacknowledged: Vec::new() })
    }

    async fn read_all(&self, reading: &mut Reading, mut add: impl FnMut(Goal)) -> anyhow::Result<()> {
        loop {
            let info = reading.consumer.get_info().await?;
            ensure!(
                info.delivered.consumer_sequence == reading.delivered,
                "one went elsewhere: run only one executor for pool {}",
                self.pool
            );
            if info.num_pending == 0 {
                return Ok(());
            }
            let (mut batch, before) =
                (reading.consumer.fetch().max_messages(BATCH).messages().await?, reading.delivered);
            while let Some(message) = tokio::time::timeout(FETCH_TIMEOUT, batch.next()).await? {
                let (message, acker) = message.map_err(|error| anyhow!(error))?.split();
                let goals = self.goals_in(&message.payload);
                reading.delivered += 1;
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

impl Goal {
    pub fn all_of(action: Action) -> Vec<Self> {
        match action {
            Action::ScaleOut { group, machines, capacity, labels, .. } => {
                let create = |id| {
                    Self::Create(
                        Fields::<Creation> { id, group: group.clone(), capacity, labels: labels.clone() }
                            .into(),
                    )
                };
                machines.into_iter().map(create).collect()
            }
            Action::ScaleIn { machine, .. } => vec![Self::Delete(machine)],
            _ => Vec::new(),
        }
    }

    pub fn machine(&self) -> &WorkerId {
        match self {
            Self::Create(Creation { id, .. }) | Self::Delete(id) | Self::Withdraw(id) => id,
        }
    }
}

impl ControlPlane for Decisions {
    const PAUSE: Duration = Duration::from_millis(200);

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
