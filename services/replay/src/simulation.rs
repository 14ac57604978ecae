//! One run: a region with one pool, which has one ready machine when the first claim arrives.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use rand::SeedableRng;
use rand::rngs::StdRng;
use sandfleet_actors::{Candidate, VirtualClock};
use sandfleet_events::{Group, PoolId, PoolSettings, Resources, Uid};
use sandfleet_model::{Settings, View};
use tokio::sync::mpsc;

use crate::cloud::{Cloud, Wire};
use crate::log::{CheckedLog, Sink};
use crate::region::Region;
use crate::{Outcome, Trace, users};

/// The group of a pool whose settings name none.
const DEFAULT_MACHINE: Resources = Resources::new(32_000, 65_536, 64);
/// The first machine is asked for this long before it must have started to boot.
const WARM_UP: Duration = Duration::from_secs(5);

pub struct Simulation {
    /// Names the run in its outcome.
    pub name: String,
    pub settings: Settings,
    /// With none, the settings' only pool, or else `default`.
    pub pool: Option<PoolId>,
    pub boot: Duration,
    pub seed: u64,
    /// Is given each event as a line of JSON.
    pub log: Option<Sink>,
}

impl Simulation {
    /// It has a runtime of its own, so call it where blocking is allowed.
    pub fn run(self, trace: &Trace) -> anyhow::Result<Outcome> {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
        tokio::task::LocalSet::new().block_on(&runtime, self.play(trace))
    }

    fn pool(&self) -> anyhow::Result<(PoolId, PoolSettings)> {
        let pools = &self.settings.pools;
        let only = pools.keys().next().filter(|_| pools.len() == 1);
        let id = self.pool.as_ref().or(only).cloned().unwrap_or_default();
        if !pools.is_empty() && !pools.contains_key(&id) {
            bail!("it has no [pools.{id}]: name one of its pools with --pool");
        }
        let mut pool = self.settings.pool(&id).clone();
        if pool.groups.is_empty() {
            pool.groups.insert("simulated".parse()?, Group::new(DEFAULT_MACHINE));
        }
        ensure!(
            self.boot < pool.boot_timeout,
            "no machine would boot in time: lower --boot, or raise boot_timeout"
        );
        let may_grow =
            pool.max_machines > 0 && pool.groups.values().any(|group| group.max_machines != Some(0));
        ensure!(may_grow, "the fleet starts with one machine: raise max_machines");
        Ok((id, pool))
    }

    async fn play(mut self, trace: &Trace) -> anyhow::Result<Outcome> {
        let (pool, settings) = self.pool()?;
        let mut one_machine = settings.clone();
        one_machine.min_machines = 1;
        one_machine.max_machines = 1;
        one_machine.spare_machines = 0;
        self.settings.pools = [(pool.clone(), Arc::new(one_machine))].into();

        // The run is about cost, and these two would only stop it.
        self.settings.scheduler.pause_placement = false;
        self.settings.scheduler.reject_claims = false;
        let clock = Arc::new(VirtualClock::starting_at(trace.start() - self.boot - WARM_UP));
        let (view, log) = (Arc::<View>::default(), Arc::new(CheckedLog::new(self.log)));
        let ((wire, orders), pace) = (mpsc::unbounded_channel(), self.settings.heartbeats.pace());
        let max_wait = self.settings.leases.max_wait;
        let candidate = Candidate {
            server: Uid(self.seed).into(),
            region_keys: sandfleet_model::RegionKeys::new("simulated", []),
            first_token: None,
            first_revision: sandfleet_events::REVISION,
            restore: None,
            settings: Arc::new(self.settings),
            view: Arc::clone(&view),
            log: log.clone(),
            outlet: Arc::new(Wire(wire)),
            expander: None,
            clock: clock.clone(),
            random: StdRng::seed_from_u64(self.seed),
        };
        let term = candidate.lead().await?;
        let region = Rc::new(Region { fleet: term.fleet, view, pool, clock });
        let cloud = Cloud::new(Rc::clone(&region), self.boot);
        let playing = async {
            region.sleep_until(trace.start()).await;
            let changes = serde_json::from_value(serde_json::to_value(&settings)?)?;
            region.fleet.configure(region.pool.clone(), changes, None).await?;
            users::play(&region, trace, max_wait).await
        };
        let waits = tokio::select! {
            biased;
            why = term.deposed => return Err(anyhow!(why?).context("the log refused an event")),
            Err(error) = cloud.run(orders, pace) => return Err(error.into()),
            waits = playing => waits?,
        };
        log.flush().context("cannot write the log")?;
        Ok(Outcome::of(self.name, trace, &settings, &cloud.rentals(), &cloud.moves(), waits))
    }
}
