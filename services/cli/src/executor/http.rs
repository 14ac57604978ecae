//! `sandfleet executor --http`, which follows a pool's plan and needs no NATS.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Context;
use hyper::Method;
use sandfleet_events::executor::Inventory;
use sandfleet_events::{Plan, PoolId, Standing, WorkerId};
use sandfleet_executor::{ControlPlane, Goal};
use serde::de::IgnoredAny;

use crate::client::{Call, Client};

/// The plan always holds what is left to do, so nothing needs acknowledging.
pub struct PlanOverHttp {
    client: Client,
    pool: PoolId,
    /// The plan stops saying to create a machine once it is reported, which may be before it is created.
    asked: HashSet<WorkerId>,
}

impl PlanOverHttp {
    pub fn new(client: Client, pool: PoolId) -> Self {
        Self { client, pool, asked: HashSet::new() }
    }
}

impl ControlPlane for PlanOverHttp {
    const POLL_INTERVAL: Duration = Duration::from_millis(500);

    async fn read_goals(&mut self, add: impl FnMut(Goal)) -> anyhow::Result<()> {
        let call = Call::get(format_args!("pools/{}/plan", self.pool));
        let Plan { create, delete, machines, .. } =
            self.client.call(&call).await.context("cannot read the plan")?;
        let booting = machines.into_iter().filter(|machine| machine.standing == Standing::Booting);
        let booting: HashSet<_> = booting.map(|machine| machine.id).collect();
        self.asked.extend(create.iter().map(|machine| machine.id.clone()));
        let withdrawals = self.asked.extract_if(|id| !booting.contains(id)).map(Goal::Withdraw);
        let deletions = delete.into_iter().map(|deletion| Goal::Delete(deletion.id));
        create.into_iter().map(Goal::Create).chain(deletions).chain(withdrawals).for_each(add);
        Ok(())
    }

    async fn report(&mut self, inventory: &Inventory) -> anyhow::Result<()> {
        let call = Call::new(Method::PUT, format_args!("pools/{}/machines", self.pool)).json(inventory);
        self.client.call::<IgnoredAny>(&call).await.map(drop).context("cannot report the machines")
    }

    async fn acknowledge(&mut self, _: impl Fn(&WorkerId) -> bool) -> anyhow::Result<()> {
        Ok(())
    }
}
