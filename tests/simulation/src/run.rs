//! One seed: a storm of faults under load, and then a calm in which the fleet must recover.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Once};

use rand::RngExt;
use sandfleet_events::Resources;
use sandfleet_model::Settings;
use serde_json::json;
use tokio::task::{LocalSet, spawn_local};

use crate::progress::require_progress;
use crate::state::plant::Plant;
use crate::state::rules::{Failure, Rule};
use crate::state::scenario::{LOST_AFTER, MIN_MACHINES, scaled_pool};
use crate::tally::Tally;
use crate::weather::Fault;
use crate::world::{Shared, Trace, World, parsed};
use crate::{clients, faults, server, tenants};

const STORM_MILLIS: std::ops::RangeInclusive<u64> = 40_000..=120_000;

thread_local! {
    static PLAYING: Cell<Option<Run>> = const { Cell::new(None) };
    /// tokio would let a task's panic pass.
    static PANIC: RefCell<Option<Failure>> = const { RefCell::new(None) };
}

#[derive(Clone, Copy)]
pub struct Run {
    pub seed: u64,
    pub plant: Option<Plant>,
    /// It strikes often, whatever the seed has drawn.
    pub fault: Option<Fault>,
}

pub struct Outcome {
    pub failure: Option<Failure>,
    pub tally: Tally,
    #[cfg(test)]
    pub trace: Trace,
}

/// The defaults, shortened so that every grace can run out within a storm.
fn settings(world: &mut World) -> Settings {
    let settings: Settings = parsed(json!({
        "leases": {"max_wait": "30s", "max_paused": world.one_of(["40s", "10m"]), "max_waiting": 12,
                   "hibernate_after": world.one_of(["0s", "3s", "30s"]), "max_resident": "25s", "keep_ended": "30s",
                   "max_outage": world.one_of(["20s", "150s", "150s"])},
        "heartbeats": {"not_ready_after": "9s", "lost_after": format!("{LOST_AFTER:?}")},
        "scheduler": {"preemption": {"service": world.chance(0.3)}},
        "pools": {scaled_pool().as_str(): {
            "min_machines": MIN_MACHINES, "max_machines": 5, "budget_percent": 40, "plan_interval": "5s",
            "empty_grace": world.one_of(["0s", "8s"]), "drain_grace": world.one_of(["0s", "3s"]),
            "boot_timeout": "30s", "headroom_window": "1m",
            "expanders": [world.one_of(["random", "least-waste"])],
            "groups": {
                "a": {"cpu_millis": 2000, "memory_mib": 4096, "slots": 4},
                "b": {"cpu_millis": 4000, "memory_mib": 4096, "slots": 6},
            },
        }},
    }));
    settings.check().expect("a server would take these settings");
    settings
}

impl Run {
    pub fn play(self, trace: Trace) -> Outcome {
        watch_for_panics();
        PLAYING.set(Some(self));
        // The jitter of retries comes from this thread's generator.
        fastrand::seed(self.seed);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let runtime = runtime.expect("a runtime without I/O can be built");
        let mut outcome = LocalSet::new().block_on(&runtime, async {
            let shared = Shared::new(self.seed, self.plant, trace);
            tokio::select! {
                biased;
                () = shared.follow_agenda() => {}
                () = storm_then_calm(&shared, self.fault) => {}
            }
            shared.clear_agenda();
            shared.with(|world| {
                let head = world.disk.view.position().head;
                world.note(format_args!("the log ends at {head:?}"));
                (0..world.servers.len()).for_each(|server| world.close_offices_of(server));
                Outcome {
                    failure: world.failure.take(),
                    tally: std::mem::take(&mut world.tally),
                    #[cfg(test)]
                    trace: std::mem::replace(&mut world.trace, Trace::Off),
                }
            })
        });
        drop(runtime);
        PLAYING.set(None);
        outcome.failure = PANIC.take().or(outcome.failure);
        outcome
    }

    pub fn explain(self, Failure { rule, why }: &Failure) -> String {
        let (seed, plant) =
            (self.seed, self.plant.map(|plant| format!(" PLANT={plant}")).unwrap_or_default());
        let fault = self.fault.map(|fault| format!(" FAULT={fault}")).unwrap_or_default();
        format!("seed {seed} broke {rule}: {why}\n  replay it: make simulation SEED={seed}{plant}{fault}")
    }
}

/// An optimised build ends at a panic, so the seed is printed at once.
fn watch_for_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            usual(panic);
            if let Some(run) = PLAYING.get() {
                let failure = Failure { rule: Rule::NoPanic, why: panic.to_string() };
                eprintln!("{}", run.explain(&failure));
                PANIC.with_borrow_mut(|first| _ = first.get_or_insert(failure));
            }
        }));
    });
}

async fn storm_then_calm(shared: &Shared, fault: Option<Fault>) {
    let (settings, servers) = shared.with(|world| (Arc::new(settings(world)), world.one_of([1, 2, 2, 3])));
    shared.with(|world| {
        world.settings = Arc::clone(&settings);
        world.clocks.nats = (0..world.one_of([1, 3])).map(|_| world.draw_skew()).collect();
        fault
            .or(world.plant.and_then(Plant::fault_that_shows_it))
            .inspect(|&fault| world.weather.bring_on(fault));
    });
    (0..servers).for_each(|_| server::spawn(shared, &settings));
    shared.with(|world| {
        for number in 1..=world.random.random_range(1..=5) {
            let capacity = Resources::new(world.one_of([2000, 3000]), 4096, world.one_of([3, 6]));
            let host = world.add_host(parsed(json!(format!("w{number}"))), capacity, None);
            world.start_agent(shared, host);
        }
    });
    spawn_local(faults::disturb(shared.clone()));
    spawn_local(clients::use_the_fleet(shared.clone()));
    spawn_local(clients::take_snapshots(shared.clone()));
    spawn_local(clients::operate(shared.clone()));
    spawn_local(clients::review_what_is_held(shared.clone()));
    for name in ["acme", "zeta"] {
        spawn_local(tenants::let_a_name(shared.clone(), parsed(json!(name))));
    }
    shared.pause(STORM_MILLIS).await;
    shared.with(|world| {
        world.note(format_args!("CALM"));
        world.weather.is_calm = true;
    });
    require_progress(shared).await;
}
