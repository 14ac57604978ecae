use sandfleet_events::{PoolId, Reason, WorkerState};
use sandfleet_model::Operation;
use serde_json::{Value, json};

use crate::cloud::{Cloud, Fate, group, overlaid};
use crate::world::{Manner, seconds};

/// Group `a` is preferred to `b`.
async fn two_groups(changes: Value) -> Cloud {
    let groups = json!({"a": group(json!({"priority": 1})), "b": group(json!({}))});
    Cloud::with(overlaid(json!({"expanders": ["priority"], "groups": groups}), changes)).await
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_group_that_never_registers_is_sold_out_or_fails_starts_is_backed_off_and_the_next_is_tried() {
    for (fate, within) in [
        (Fate::NeverRegisters, 300..350),
        (Fate::SoldOut, 30..40),
        (Fate::Boots(Manner::FailsStarts), 60..80),
    ] {
        let mut cloud = two_groups(json!({"budget_percent": 100})).await;
        cloud.fates.insert("a", fate);
        cloud.claim_all(0..8, json!({})).await;
        let took = cloud.until(|cloud| cloud.running() == 8).await;
        assert!(within.contains(&took), "{took}");
        assert!(cloud.warns("group a is not tried").await);
        assert_eq!(cloud.warns("the executor reports: no stock xxx").await, fate == Fate::SoldOut);
        assert!(cloud.plan().await.warnings.iter().all(|warning| warning.len() < 500));
        cloud.run(60).await;
        assert_eq!((cloud.created(), cloud.ids().len()), (vec!["a", "a", "b", "b"], 2));
        assert_eq!(cloud.count("PoolGroupBackedOff"), 1);

        cloud.fates.clear();
        cloud.run(300).await;
        cloud.claim_all(8..9, json!({})).await;
        cloud.until(|cloud| cloud.running() == 9).await;
        assert_eq!(cloud.created()[4..], ["a"]);
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_only_group_is_tried_again_less_and_less_often() {
    let mut cloud = Cloud::with(json!({"min_machines": 1})).await;
    cloud.fates.insert("a", Fate::SoldOut);
    let mut minutes = Vec::new();
    for tries in 1..=8 {
        minutes.push(cloud.until(|cloud| cloud.created().len() == tries).await / 60);
    }
    assert_eq!(minutes, [0, 1, 2, 4, 8, 16, 30, 30]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_lost_machine_is_replaced_whether_or_not_the_inventory_still_has_it() {
    for is_listed in [true, false] {
        let mut cloud = Cloud::with(json!({"min_machines": 2})).await;
        cloud.claim_all(0..1, json!({})).await;
        cloud.run(60).await;
        let lost = cloud.worker_of("s0");
        if is_listed {
            cloud.turn(&lost, Manner::Silent)
        } else {
            cloud.destroy(&lost)
        }
        cloud.run(280).await;
        assert_eq!((cloud.running(), cloud.created().len()), (1, 2));
        cloud.run(100).await;
        assert_eq!(cloud.reason("s0"), Some(Reason::WorkerLost));
        assert_eq!((cloud.created().len(), cloud.workers().len(), cloud.decided("scale_in")), (3, 2, 1));
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_drain_with_a_deadline_orders_one_replacement_at_once() {
    let mut cloud = two_groups(json!({})).await;
    cloud.claim_all(0..1, json!({})).await;
    cloud.run(60).await;
    let doomed = cloud.worker_of("s0");
    cloud.operate(&doomed, Operation::Drain { uid: None, within: Some(seconds(120)) }).await.unwrap();
    cloud.run(2).await;
    assert_eq!(cloud.created(), ["a", "a"]);
    cloud.restart_after(1).await;
    cloud.until(|cloud| !cloud.machines.contains_key(&doomed)).await;
    assert_eq!((cloud.created().len(), cloud.reason("s0")), (2, Some(Reason::Drained)));
}

/// The heartbeat of an agent of group `a` that has had a spot notice.
fn on_notice() -> Value {
    json!({"group": "a", "stops_in_millis": 120_000, "labels": {"sandfleet/draining": "true"},
           "capacity": {"cpu_millis": 2000, "memory_mib": 4096, "slots": 0}})
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_machine_on_notice_gets_one_successor_at_once_and_teaches_nothing_of_its_group() {
    let mut cloud = Cloud::with(json!({})).await;
    cloud.claim_all(0..1, json!({})).await;
    cloud.run(60).await;
    let doomed = cloud.worker_of("s0");
    cloud.join(&doomed, Manner::Obedient, on_notice()).await;
    cloud.run(2).await;
    assert_eq!(cloud.created(), ["a", "a"]);
    assert!(!cloud.warns("offer only").await);
    cloud.restart_after(1).await;
    cloud.run(60).await;
    assert_eq!((cloud.created().len(), cloud.running(), cloud.decided("scale_in")), (2, 1, 0));
    cloud.release("s0").await;
    assert!(cloud.until(|cloud| !cloud.machines.contains_key(&doomed)).await < 20);
    assert_eq!(cloud.count("PoolGroupBackedOff"), 0);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_full_pool_replaces_a_machine_that_said_it_would_go_without_waiting_until_it_is_lost() {
    for sandboxes in [0, 1] {
        let mut cloud = Cloud::with(json!({"min_machines": 1, "max_machines": 1})).await;
        cloud.claim_all(0..sandboxes, json!({})).await;
        cloud.run(60).await;
        let doomed = cloud.ids().remove(0);
        cloud.join(&doomed, Manner::Obedient, on_notice()).await;
        cloud.destroy(&doomed);
        assert!(cloud.until(|cloud| cloud.created().len() == 2).await < 15);
        cloud.run(400).await;
        assert_eq!((cloud.created().len(), cloud.plan().await.machines.len()), (2, 1));
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_roll_replaces_every_machine_within_the_budget_and_ends_no_sandbox() {
    for (max_machines, fewest_serving) in [(250, 5), (5, 4)] {
        let mut cloud = Cloud::with(json!({"min_machines": 5, "max_machines": max_machines})).await;
        cloud.run(60).await;
        cloud.claim_all(0..8, json!({"ttl_seconds": 700})).await;
        let old = cloud.ids();
        cloud.leader.fleet.roll(PoolId::default()).await.unwrap();
        cloud.restart_after(1).await;
        for _ in 0..1100 {
            cloud.run(1).await;
            assert!(
                cloud.in_state(WorkerState::Active) >= fewest_serving
                    && cloud.ids().len() <= max_machines.min(7)
            );
        }
        assert!(old.iter().all(|id| !cloud.machines.contains_key(id)));
        assert_eq!((cloud.created().len(), cloud.ids().len(), cloud.count("SandboxCrashed")), (10, 5, 0));
        assert!((0..8).all(|number| cloud.reason(&format!("s{number}")) == Some(Reason::Expired)));
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_roll_onto_machines_that_cannot_boot_stops_before_it_empties_the_pool() {
    for (max_machines, left) in [(250, 3), (3, 2)] {
        let mut cloud = Cloud::with(json!({"min_machines": 3, "max_machines": max_machines})).await;
        cloud.run(60).await;
        cloud.fates.insert("a", Fate::NeverRegisters);
        cloud.leader.fleet.roll(PoolId::default()).await.unwrap();
        cloud.run(3600).await;
        assert_eq!(cloud.in_state(WorkerState::Active), left);
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_machine_past_the_maximum_age_is_replaced() {
    let mut cloud = Cloud::with(json!({"min_machines": 1, "max_machine_age": "20m"})).await;
    cloud.run(1200).await;
    let old = cloud.ids();
    cloud.run(200).await;
    assert!(cloud.created().len() == 2 && cloud.ids().len() == 1 && cloud.ids() != old);
    assert_eq!(cloud.decisions.last().unwrap().reason, "it is older than max_machine_age");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_machine_that_joins_another_pool_is_left_alone_and_stalls_nothing() {
    let mut cloud = two_groups(json!({})).await;
    cloud.agent_says = json!({"pool": "other"});
    cloud.claim_all(0..1, json!({})).await;
    cloud.run(60).await;
    assert!(cloud.warns("has joined pool other").await);
    let stray = cloud.ids().remove(0);
    cloud.agent_says = json!({});
    cloud.run(900).await;
    assert_eq!((cloud.created(), cloud.running(), cloud.decided("scale_in")), (vec!["a", "b"], 1, 0));
    cloud.destroy(&stray);
    cloud.run(2).await;
    assert_eq!(cloud.plan().await.machines.len(), 1);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn during_a_roll_an_old_machine_gets_a_claim_only_if_no_new_one_has_room() {
    let mut cloud = Cloud::with(json!({"min_machines": 3})).await;
    cloud.claim_all(0..3, json!({"cpu_millis": 1500})).await;
    cloud.run(60).await;
    let old = cloud.ids();
    cloud.leader.fleet.roll(PoolId::default()).await.unwrap();
    cloud.run(60).await;
    cloud.claim_all(3..8, json!({})).await;
    cloud.run(1).await;
    let is_on_old = |number| old.contains(&cloud.worker_of(&format!("s{number}")));
    assert_eq!([3, 4, 5, 6, 7].map(is_on_old), [false, false, false, false, true]);
}
