//! Random, overlapping requests and faults from one seed. The checker then reads the log.

use futures::FutureExt;
use futures::future::{LocalBoxFuture, join_all};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use sandfleet_actors::{LeaseChange, Operation};
use sandfleet_events::{Digest, ErrorCode, LeaseRequest};
use serde_json::json;

use crate::cloud::overlaid;
use crate::warm::shares;
use crate::world::{Manner, World, able, key, pass, seconds};

const WORKERS: [&str; 3] = ["w1", "w2", "w3"];

fn random_request<'a>(world: &'a World, random: &mut StdRng) -> LocalBoxFuture<'a, Option<ErrorCode>> {
    let (id, worker) = (format!("s{}", random.random_range(0..25)), *WORKERS.choose(random).unwrap());
    let (fleet, time) = (&world.leader.fleet, seconds(random.random_range(0..40)));
    let operate = |operation| world.operate(worker, operation).map(Result::err).boxed_local();
    let refusal = match random.random_range(0..32) {
        0..12 => {
            let body = json!({"ttl_seconds": time.as_secs(), "cpu_millis": random.random_range(1..5) * 400,
                              "template": random.random_bool(0.5).then_some("t")});
            world.submit(&id, body).map(Result::err).boxed_local()
        }
        12..16 => fleet.release(key(&id)).map(Result::err).boxed_local(),
        16..20 => {
            let lease = LeaseRequest::For(time);
            let change = *[LeaseChange::Renew(lease), LeaseChange::Pause, LeaseChange::Resume(lease)]
                .choose(random)
                .unwrap();
            fleet.change_lease(key(&id), change).map(Result::err).boxed_local()
        }
        20 => operate(Operation::Drain { uid: None, within: Some(time) }),
        21 => operate(Operation::Delete { uid: None, version: None }),
        22..25 => operate(Operation::Uncordon { uid: None }),
        25..27 => {
            let (image, warm) = (*["one", "two"].choose(random).unwrap(), random.random_range(0..12));
            world.save(image, json!({"warm": warm})).map(|()| None).boxed_local()
        }
        _ => {
            let manners =
                [Manner::Obedient, Manner::Obedient, Manner::FailsStarts, Manner::Deaf, Manner::Silent];
            let epoch = world.agent(worker, |agent| agent.heartbeat.epoch.get()) + random.random_range(0..2);
            let beat =
                json!({"epoch": epoch, "instance": if random.random_bool(0.9) { "first" } else { "second" }});
            world
                .join(worker, *manners.choose(random).unwrap(), overlaid(able(), beat))
                .map(|()| None)
                .boxed_local()
        }
    };
    refusal.map(|error| error.map(|error| error.code)).boxed_local()
}

async fn run(seed: u64) -> Digest {
    let mut random = StdRng::seed_from_u64(seed);
    let mut world = World::with(|settings| {
        (settings.leases.keep_ended, settings.leases.max_wait) = (seconds(5), seconds(60));
        (settings.leases.max_paused, settings.heartbeats.lost_after) = (seconds(90), seconds(30));
    })
    .await;
    world.save("one", json!({"warm": 5})).await;
    for worker in WORKERS {
        world.join(worker, Manner::Obedient, able()).await;
    }
    for _ in 0..40 {
        let requests = join_all((0..8).map(|_| random_request(&world, &mut random)));
        let refusals = tokio::time::timeout(seconds(1), requests)
            .await
            .unwrap_or_else(|_| panic!("seed {seed}: no answer"));
        assert!(!refusals.contains(&Some(ErrorCode::NoLeader)), "seed {seed}: a request was dropped");
        match random.random_range(0..10) {
            0 => world.restart_after(random.random_range(0..20)).await,
            pause => pass(pause).await,
        }
    }
    // With the faults over, everything must resolve, and all room must be usable again.
    WORKERS.iter().for_each(|worker| world.turn(worker, Manner::Obedient));
    pass(700).await;
    assert_eq!(world.live_sandboxes(), [], "seed {seed}");
    for worker in WORKERS {
        world.operate(worker, Operation::Uncordon { uid: None }).await.unwrap();
        let sandbox = world.claim(worker, json!({"cpu_millis": 2000})).await;
        assert!(sandbox.status.confirmed, "seed {seed}: {sandbox:?}");
    }
    assert_eq!(shares(&world), [0; 3], "seed {seed}");
    world.save("one", json!({"warm": 12})).await;
    for worker in WORKERS {
        world.release(worker).await;
    }
    pass(6).await;
    let held = WORKERS.map(|worker| world.agent(worker, |agent| agent.heartbeat.warm.as_ref().unwrap().held));
    assert_eq!(held, [4; 3], "seed {seed}");
    world.leader.view.position().head.hash
}

fn replay(seed: u64) -> Digest {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, run(seed))
}

#[test]
fn no_mix_of_requests_and_faults_breaks_an_invariant_or_leaks_room() {
    let heads: std::collections::HashSet<_> = (0..40).map(replay).collect();
    assert_eq!(heads.len(), 40);
}

#[test]
fn one_seed_writes_the_same_log_twice() {
    assert_eq!(replay(7), replay(7));
}
