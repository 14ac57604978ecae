//! Placement and scale-out go by what a claim needs of its worker.

use sandfleet_events::{ErrorCode, PoolId, Reason, SandboxState};
use serde_json::json;

use crate::cloud::{Cloud, group};
use crate::world::{Manner, World, able, pass};

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_claim_waits_for_a_worker_that_can_do_what_it_needs_and_says_what_that_is() {
    let world = World::new().await;
    world.join_all(&["plain"]).await;
    world.save("one", json!({"driver": "runsc"})).await;
    for (id, body, words) in [
        ("a", json!({"template": "t"}), "can run the driver runsc: start an agent with --driver runsc"),
        ("b", json!({"network": "outbound"}), "can give the network outbound: run `sandfleet doctor`"),
    ] {
        let message = world.claim(id, body).await.status.message.unwrap();
        assert!(message.contains(words), "{message}");
    }
    assert_eq!(world.claim("c", json!({})).await.status.state, SandboxState::Running);
    world.join("able", Manner::Obedient, able()).await;
    assert_eq!([world.worker_of("a"), world.worker_of("b")], ["able"; 2]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_claim_preempts_only_where_it_could_run() {
    let world = World::new().await;
    world.schedule(json!({"preemption": {"service": true}})).await;
    world.save("one", json!({})).await;
    world.join_all(&["plain"]).await;
    world.claim("lowest", json!({"cpu_millis": 2000, "priority": 1})).await;
    world.join("able", Manner::Obedient, able()).await;
    world.claim("low", json!({"cpu_millis": 2000, "priority": 20})).await;
    world.claim("a", json!({"template": "t"})).await;
    assert_eq!((world.reason("lowest"), world.reason("low")), (None, Some(Reason::Preempted)));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_image_that_fails_to_start_sets_no_worker_aside() {
    let world = World::new().await;
    world.save("broken", json!({})).await;
    world.join("w1", Manner::FailsStarts, able()).await;
    for id in ["a", "b", "c", "d"] {
        assert_eq!(world.claim(id, json!({"template": "t"})).await.status.reason, Some(Reason::StartFailed));
    }
    pass(1).await;
    assert_eq!(world.count("WorkerSetAside"), 0);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_template_scales_a_pool_out_from_zero_but_never_a_group_whose_labels_rule_it_out() {
    let without = group(json!({"labels": {"sandfleet/images": "false"}}));
    let mut cloud = Cloud::with(json!({"groups": {"a": without}})).await;
    cloud.agent_says = able();
    cloud.save("one", json!({})).await;
    assert_eq!(cloud.submit("a", json!({"template": "t"})).await.unwrap_err().code, ErrorCode::Invalid);
    cloud.configure(json!({"groups": {"a": without, "b": group(json!({}))}})).await.unwrap();
    cloud.claim("a", json!({"template": "t"})).await;
    cloud.until(|cloud| cloud.running() == 1).await;
    assert_eq!(cloud.created(), ["b"]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_group_whose_machine_lacked_an_ability_is_not_tried_for_it_again_until_a_roll() {
    let mut cloud = Cloud::with(json!({})).await;
    cloud.save("one", json!({"warm": 1})).await;
    cloud.claim("a", json!({"template": "t"})).await;
    cloud.run(300).await;
    cloud.restart_after(1).await;
    cloud.run(2400).await;
    assert_eq!((cloud.created(), cloud.ids()), (vec!["a"], vec![]));
    assert!(cloud.warns("no group's machines can run images").await);

    cloud.agent_says = able();
    cloud.leader.fleet.roll(PoolId::default()).await.unwrap();
    cloud.until(|cloud| cloud.workers().iter().any(|worker| worker.status.warm == 1)).await;
}
