use sandfleet_events::PoolId;
use sandfleet_model::LeaseChange;
use serde_json::{Value, json};

use crate::cloud::Cloud;
use crate::warm::shares;
use crate::world::able;

async fn cloud(pool: Value, warm: u32) -> Cloud {
    let mut cloud = Cloud::with(pool).await;
    cloud.agent_says = able();
    cloud.save("one", json!({"warm": warm})).await;
    cloud
}

fn kept(cloud: &Cloud) -> u32 {
    shares(cloud).iter().sum()
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn warm_sandboxes_get_machines_and_give_them_back() {
    let mut cloud = cloud(json!({}), 6).await;
    cloud.run(600).await;
    assert_eq!((cloud.created().len(), kept(&cloud)), (2, 6));
    assert_eq!(cloud.plan().await.reason, "2 for warm sandboxes");
    cloud.save("one", json!({"warm": 3})).await;
    cloud.run(200).await;
    assert_eq!(shares(&cloud), [3]);
    cloud.save("one", json!({})).await;
    cloud.until(|cloud| cloud.ids().is_empty()).await;
    assert_eq!(cloud.created().len(), 2);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn they_wait_on_a_spare_machine_and_cost_none_of_their_own() {
    let mut cloud = cloud(json!({"spare_machines": 1}), 4).await;
    cloud.run(200).await;
    assert_eq!((cloud.created().len(), kept(&cloud)), (1, 4));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn they_leave_a_machine_that_has_nothing_else_once_they_fit_elsewhere() {
    let mut cloud = cloud(json!({}), 2).await;
    cloud.claim_all(0..4, json!({})).await;
    cloud.until(|cloud| cloud.running() == 4 && kept(cloud) == 2).await;
    let busy = cloud.worker_of("s0");
    for id in ["s1", "s2", "s3"] {
        cloud.release(id).await;
    }
    // Claims follow the warm ones, and would keep their machine in use if those stayed.
    for number in 10..30 {
        cloud.claim_all(number..number + 1, json!({"template": "t", "ttl_seconds": 3})).await;
        cloud.run(13).await;
    }
    assert_eq!((cloud.ids(), kept(&cloud)), (vec![busy], 2));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_load_that_hovers_where_they_just_fit_makes_no_loop() {
    let mut cloud = cloud(json!({}), 2).await;
    cloud.claim_all(0..2, json!({})).await;
    cloud.until(|cloud| cloud.running() == 2).await;
    for number in 10..30 {
        cloud.claim_all(number..number + 1, json!({"ttl_seconds": 20})).await;
        cloud.run(50).await;
    }
    assert_eq!((cloud.created().len(), cloud.count("WorkerCordoned")), (2, 0));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_roll_moves_them_and_a_paused_sandbox_holds_its_machine() {
    let mut cloud = cloud(json!({}), 2).await;
    cloud.claim("a", json!({"template": "t"})).await;
    cloud.until(|cloud| cloud.running() == 1).await;
    cloud.change("a", LeaseChange::PAUSE).await.unwrap();
    cloud.leader.fleet.roll(PoolId::default()).await.unwrap();
    cloud.run(900).await;
    let old = cloud.worker(&cloud.worker_of("a"));
    assert_eq!((cloud.decided("scale_in"), old.status.warm, kept(&cloud)), (0, 0, 2));
    cloud.release("a").await;
    cloud.until(|cloud| cloud.decided("scale_in") == 1).await;
}
