//! Random claims, operators, faults and restarts on a pool that is scaled, from one seed.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use sandfleet_events::executor::MachineState;
use sandfleet_events::{PoolId, WorkerState};
use sandfleet_model::Operation;
use serde_json::json;

use crate::cloud::{Cloud, Fate, Reporting, group};
use crate::warm::shares;
use crate::world::{Manner, able, seconds};

const MOST: usize = 8;

async fn disturb(cloud: &mut Cloud, random: &mut StdRng, step: u32) {
    let running = cloud.machines.iter().filter(|(_, rented)| rented.machine.state == MachineState::Running);
    let victim = running.map(|(id, _)| id.clone()).collect::<Vec<_>>().choose(random).cloned();
    let operations = [
        Operation::Cordon { uid: None },
        Operation::Uncordon { uid: None },
        Operation::Drain { uid: None, within: Some(seconds(30)) },
        Operation::Delete { uid: None, version: None },
    ];
    let fates = [
        Fate::Boots(Manner::Obedient),
        Fate::Boots(Manner::FailsStarts),
        Fate::NeverRegisters,
        Fate::SoldOut,
    ];
    match (random.random_range(0..17), victim) {
        (0, _) => cloud.restart_after(random.random_range(0..90)).await,
        (1, _) => drop(cloud.fates.insert("a", *fates.choose(random).unwrap())),
        (2, _) => {
            cloud.reporting = *[Reporting::Truth, Reporting::Truth, Reporting::Empty, Reporting::Nothing]
                .choose(random)
                .unwrap()
        }
        (3, _) => drop(cloud.leader.fleet.roll(PoolId::default()).await.unwrap()),
        (4..7, Some(id)) => drop(cloud.operate(&id, operations.choose(random).unwrap().clone()).await),
        (7, Some(id)) => cloud.turn(&id, Manner::Silent),
        (8, Some(id)) => cloud.destroy(&id),
        (9, _) => cloud.save("one", json!({"warm": random.random_range(0..10)})).await,
        _ => {
            let body = json!({"ttl_seconds": random.random_range(1..200), "cpu_millis": random.random_range(1..6) * 500,
                              "template": random.random_bool(0.5).then_some("t")});
            cloud.claim_all(step * 10..step * 10 + random.random_range(1..8), body).await;
        }
    }
}

async fn run(seed: u64) {
    let groups = json!({"a": group(json!({"priority": 1})), "b": group(json!({"cpu_millis": 4000}))});
    let settings = json!({"min_machines": 2, "max_machines": MOST, "boot_timeout": "1m", "headroom_window": "1h",
                          "empty_grace": "20s", "expanders": ["priority"], "groups": groups});
    let (mut cloud, mut random) = (Cloud::with(settings).await, StdRng::seed_from_u64(seed));
    cloud.agent_says = able();
    cloud.save("one", json!({"warm": 3})).await;
    for step in 0..60 {
        disturb(&mut cloud, &mut random, step).await;
        cloud.run(random.random_range(0..30)).await;
        let is_up = |id: &&String| cloud.machines[*id].machine.state != MachineState::Failed;
        assert!(cloud.machines.keys().filter(is_up).count() <= MOST, "seed {seed}");
        for sandbox in cloud.live_sandboxes() {
            let is_on_removed = |decision: &sandfleet_events::executor::Decision| {
                sandbox
                    .status
                    .worker
                    .as_ref()
                    .is_some_and(|id| decision.summary() == format!("scale_in {id}"))
            };
            assert!(!cloud.decisions.iter().any(is_on_removed), "seed {seed}");
        }
    }
    // With the faults over and the operator's part done, the fleet must settle at its minimum.
    cloud.reporting = Reporting::Truth;
    cloud.fates = Default::default();
    cloud.save("one", json!({"warm": 6})).await;
    cloud.run(60).await;
    for worker in cloud.workers() {
        let is_up = cloud.machines.contains_key(worker.id.as_str());
        if is_up {
            cloud.turn(worker.id.as_str(), Manner::Obedient);
        }
        let operation = if is_up {
            Operation::Uncordon { uid: None }
        } else {
            Operation::Delete { uid: None, version: None }
        };
        drop(cloud.operate(worker.id.as_str(), operation).await);
    }
    cloud.run(2400).await;
    let found = (
        cloud.live_sandboxes().len(),
        cloud.ids().len(),
        cloud.workers().len(),
        cloud.in_state(WorkerState::Active),
        shares(&cloud).iter().sum::<u32>(),
    );
    assert_eq!(found, (0, 2, 2, 2, 6), "seed {seed}: {:#?}", cloud.plan().await);
}

#[test]
fn no_mix_of_faults_breaks_an_invariant_passes_the_maximum_or_keeps_the_fleet_from_settling() {
    for seed in 0..std::env::var("SEEDS").map_or(12, |count| count.parse().unwrap()) {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        tokio::task::LocalSet::new().block_on(&runtime, run(seed));
    }
}
