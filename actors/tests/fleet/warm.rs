use sandfleet_events::agent::Order;
use sandfleet_events::{PoolId, SandboxState, WorkerState};
use sandfleet_model::{Control, Operation};
use serde_json::json;

use crate::cloud::overlaid;
use crate::world::{Manner, World, able, pass, template, through_bytes};

/// Each worker has room for four, and has been heard with its share ready.
pub async fn warm_world(workers: &[&str], warm: u32) -> World {
    let world = World::new().await;
    for id in workers {
        world.join(id, Manner::Obedient, able()).await;
    }
    world.save("one", json!({"warm": warm})).await;
    pass(5).await;
    world
}

pub fn shares(world: &World) -> Vec<u32> {
    world.workers().iter().map(|worker| worker.status.warm).collect()
}

fn held(world: &World, id: &str) -> u32 {
    world.agent(id, |agent| agent.heartbeat.warm.as_ref().unwrap().held)
}

async fn planned(world: &World) -> [u32; 3] {
    let pool = &world.leader.fleet.plan(PoolId::default()).await.unwrap().warm[0];
    [pool.wanted, pool.placed, pool.ready]
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn only_workers_that_can_keep_them_get_a_share_and_the_shares_then_stay() {
    let mut world = warm_world(&["w1", "w2"], 4).await;
    world.join("w3", Manner::Obedient, json!({"warm": {}})).await;
    world.join("w4", Manner::Obedient, overlaid(able(), json!({"warm": null}))).await;
    world.restart_after(3).await;
    pass(60).await;
    assert_eq!((shares(&world), world.count("WorkerWarmShared")), (vec![2, 2, 0, 0], 2));

    world.save("one", json!({"warm": 20})).await;
    pass(6).await;
    assert_eq!((shares(&world), planned(&world).await), (vec![4, 4, 0, 0], [20, 8, 8]));
    world.save("two", json!({"warm": 1})).await;
    pass(1).await;
    assert_eq!(planned(&world).await, [1, 1, 0], "none of the old image counts as ready");
    world.control(Control::DeleteTemplate(template("t", "", "", json!({})).key())).await.unwrap();
    pass(1).await;
    assert_eq!((shares(&world), held(&world, "w1"), held(&world, "w2")), (vec![0; 4], 0, 0));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_claim_goes_where_one_is_ready_and_writes_no_more_than_any_other() {
    let world = warm_world(&["w1"], 2).await;
    world.join("w2", Manner::Obedient, able()).await;
    world.schedule(json!({"algorithm": "spread"})).await;
    world.claim("a", json!({"template": "t"})).await;
    let before = world.events().len();
    for id in ["b", "c"] {
        world.claim(id, json!({"template": "t"})).await;
    }
    assert_eq!(["a", "b", "c"].map(|id| world.worker_of(id)), ["w1", "w1", "w2"]);
    assert_eq!(world.events().len() - before, 6, "each is claimed, bound and started");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn warm_ones_give_way_at_once_and_come_back_with_the_room() {
    let world = warm_world(&["w1"], 4).await;
    world.claim("a", json!({"template": "t"})).await;
    assert_eq!(shares(&world), [3]);
    assert!(
        world.agent("w1", |agent| matches!(agent.orders[..], [.., Order::Start { .. }, Order::Warm { .. }]))
    );
    assert_eq!(world.claim("b", json!({"cpu_millis": 1400})).await.status.state, SandboxState::Running);
    assert_eq!((shares(&world), world.count("SandboxWaiting")), (vec![0], 0));
    world.release("b").await;
    pass(1).await;
    assert_eq!(shares(&world), [3]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_cordon_or_a_silence_moves_the_share_and_no_claim_follows_the_old_one() {
    let world = warm_world(&["w1"], 2).await;
    world.operate("w1", Operation::Cordon { uid: None }).await.unwrap();
    assert_eq!(world.claim("a", json!({"template": "t"})).await.status.state, SandboxState::Pending);
    world.join("w2", Manner::Obedient, able()).await;
    pass(1).await;
    assert_eq!((shares(&world), held(&world, "w1")), (vec![0, 2], 0));
    world.operate("w1", Operation::Uncordon { uid: None }).await.unwrap();
    world.turn("w2", Manner::Silent);
    pass(20).await;
    assert_eq!(shares(&world), [2, 0]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_worker_retires_only_once_its_agent_holds_none_whatever_order_is_lost() {
    let mut world = warm_world(&["w1"], 2).await;
    world.turn("w1", Manner::Deaf);
    world.operate("w1", Operation::Drain { uid: None, within: None }).await.unwrap();
    world.restart_after(1).await;
    pass(60).await;
    assert_eq!(world.worker("w1").status.state, WorkerState::Draining);
    world.turn("w1", Manner::Obedient);
    pass(10).await;
    assert_eq!((world.worker("w1").status.state, held(&world, "w1")), (WorkerState::Retired, 0));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_agent_that_is_behind_or_ahead_of_the_log_is_brought_in_line() {
    let mut world = warm_world(&["w1"], 2).await;
    world.join("w1", Manner::Obedient, overlaid(able(), json!({"epoch": 2}))).await;
    assert_eq!(held(&world, "w1"), 2);

    let backup = through_bytes(&world.leader.view.snapshot());
    for warm in [1, 3, 1, 4] {
        world.save("one", json!({"warm": warm})).await;
        pass(1).await;
    }
    world.restore(backup, false).await.unwrap();
    // A restore keeps the present template, and takes the worker's share from the backup.
    world.save("one", json!({"warm": 2})).await;
    pass(11).await;
    assert_eq!((held(&world, "w1"), planned(&world).await), (2, [2, 2, 2]));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_leader_that_takes_over_at_any_event_ends_with_the_same_shares() {
    let world = warm_world(&["w1", "w2"], 4).await;
    let first = world.events().len();
    world.claim("a", json!({"cpu_millis": 1500})).await;
    world.operate("w1", Operation::Cordon { uid: None }).await.unwrap();
    pass(6).await;
    for frames in world.every_prefix().into_iter().skip(first) {
        let later = World::after(frames, Default::default()).await;
        for id in ["w1", "w2"] {
            later.join(id, Manner::Obedient, able()).await;
        }
        pass(2).await;
        let workers = later.workers();
        let open = workers.iter().filter(|worker| worker.status.state == WorkerState::Active);
        let room: u32 = open.map(|worker| 4 - worker.status.allocated.cpu_millis / 500).sum();
        assert_eq!(shares(&later), [held(&later, "w1"), held(&later, "w2")]);
        assert_eq!(shares(&later).iter().sum::<u32>(), room.min(4));
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn several_templates_share_the_room_and_each_keeps_to_its_own_pool() {
    let world = warm_world(&["w1", "w2"], 2).await;
    world.join("w3", Manner::Obedient, overlaid(able(), json!({"pool": "other"}))).await;
    for (name, settings) in [
        ("large", json!({"warm": 3, "cpu_millis": 1500})),
        ("elsewhere", json!({"warm": 1, "warm_pool": "other"})),
    ] {
        world.control(Control::SaveTemplate(template(name, "", name, settings))).await.unwrap();
    }
    pass(30).await;
    let plan = world.leader.fleet.plan(PoolId::default()).await.unwrap();
    let placed: Vec<_> = plan.warm.iter().map(|pool| (pool.template.as_str(), pool.placed)).collect();
    assert_eq!((placed, shares(&world)), (vec![("large", 2), ("t", 2)], vec![2, 2, 1]));
    assert_eq!(world.count("WorkerWarmShared"), 5);
}
