use sandfleet_events::agent::Order;
use sandfleet_events::{Claim, ErrorCode, Reason, SandboxState, TokenId};
use sandfleet_model::{Caller, Control};
use serde_json::{Value, json};

use crate::cloud::Cloud;
use crate::world::{World, pass};

fn configure(changes: Value, cas: u64) -> Control {
    Control::ConfigureScheduler { changes: serde_json::from_value(changes).unwrap(), cas: Some(cas) }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn of_two_changes_with_the_same_cas_one_wins_and_the_next_leader_goes_by_it() {
    let mut world = World::new().await;
    let before = world.leader.view.scheduler();
    let change = |algorithm| world.control(configure(json!({"algorithm": algorithm}), before.modify_index));
    let (first, second) = tokio::join!(change("spread"), change("binpack"));
    assert_eq!((first, second.map_err(|error| error.code)), (Ok(()), Err(ErrorCode::Conflict)));
    assert_eq!(world.leader.view.scheduler().create_index, before.create_index);
    world.restart_after(1).await;
    world.join_all(&["w1", "w2"]).await;
    let [a, b] = [world.claim("a", json!({})).await, world.claim("b", json!({})).await];
    assert_ne!(a.status.worker, b.status.worker);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn while_claims_are_rejected_only_an_admin_gets_one_and_the_log_says_who_asked() {
    let world = World::new().await;
    world.schedule(json!({"reject_claims": true})).await;
    assert_eq!(world.submit("a", json!({})).await.unwrap_err().code, ErrorCode::Forbidden);
    let admin = world.leader.fleet.on_behalf_of(Caller { token: Some(TokenId::bus()), is_admin: true });
    let receipt = admin.claim(Default::default(), Claim::default().validate().unwrap()).await.unwrap();
    admin.release(receipt.key).await.unwrap();
    let events = world.events();
    let asked: Vec<_> =
        events.iter().filter(|event| event.asked_by().is_some()).map(|event| event.kind()).collect();
    assert_eq!(asked, ["SandboxClaimed", "SandboxEnded"]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_order_has_memory_max_only_while_memory_is_oversubscribed() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    for (id, is_on, limit) in [("a", false, None), ("b", true, Some(4000))] {
        world.schedule(json!({"memory_oversubscription": is_on})).await;
        world.claim(id, json!({"memory_max_mib": 4000})).await;
        let Some(Order::Start { spec, .. }) = world.agent("w1", |agent| agent.orders.pop()) else { panic!() };
        assert_eq!(spec.memory_max_mib, limit);
    }
    assert_eq!(world.worker("w1").status.allocated.memory_mib, 1024);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_pause_survives_failover_runs_out_no_claim_and_lets_leases_go_on() {
    let mut world = World::new().await;
    world.join_all(&["w1"]).await;
    for id in ["renewed", "released", "reaped"] {
        world.claim(id, json!({"ttl_seconds": 60})).await;
    }
    world.claim("early", json!({"cpu_millis": 2000})).await;
    world.schedule(json!({"pause_placement": true})).await;
    world.claim("late", json!({"priority": 90})).await;
    world.renew("renewed", 86_400).await.unwrap();
    world.release("released").await;
    pass(3600).await;
    world.restart_after(5).await;
    pass(3600).await;
    assert_eq!((world.count("SandboxEnded"), world.state("renewed")), (2, SandboxState::Running));
    assert_eq!(["early", "late"].map(|id| world.state(id)), [SandboxState::Pending; 2]);
    assert_eq!(world.sandbox("early").status.message.unwrap(), "an operator has paused placement");

    world.schedule(json!({"pause_placement": false})).await;
    assert_eq!(world.state("late"), SandboxState::Running);
    world.restart_after(1).await;
    pass(890).await;
    assert_eq!(world.state("early"), SandboxState::Pending);
    pass(20).await;
    assert_eq!(world.reason("early"), Some(Reason::NoCapacity));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn while_placement_is_paused_no_machine_is_added_or_removed() {
    let mut cloud = Cloud::with(json!({"min_machines": 0})).await;
    cloud.claim_all(0..4, json!({})).await;
    cloud.until(|cloud| cloud.running() == 4).await;
    let decided = |cloud: &Cloud| ["scale_out", "cordon", "scale_in"].map(|kind| cloud.decided(kind));
    let before = decided(&cloud);
    cloud.schedule(json!({"pause_placement": true})).await;
    cloud.release_all().await;
    cloud.run(1800).await;
    cloud.claim_all(4..40, json!({})).await;
    cloud.run(1800).await;
    assert_eq!(decided(&cloud), before);
    let plan = cloud.plan().await;
    assert!(plan.reason.contains("paused") && plan.desired as usize == cloud.ids().len());
    cloud.schedule(json!({"pause_placement": false})).await;
    cloud.until(|cloud| cloud.running() == 36).await;
}
