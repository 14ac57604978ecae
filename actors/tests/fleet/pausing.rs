use sandfleet_events::agent::Order;
use sandfleet_events::{ErrorCode, LeaseRequest, Reason, SandboxState, WorkerState};
use sandfleet_model::{LeaseChange, Operation};
use serde_json::json;

use crate::world::{Manner, World, pass, seconds};

const RESUME: LeaseChange = LeaseChange::Resume(LeaseRequest::Default);

#[tokio::test(flavor = "local", start_paused = true)]
async fn pausing_replaces_the_lease_and_resuming_grants_a_new_ttl() {
    let mut world = World::with(|settings| settings.leases.max_paused = seconds(1000)).await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({"ttl_seconds": 60})).await;
    let paused_at = world.now();
    let paused = world.change("a", LeaseChange::PAUSE).await.unwrap();
    assert_eq!((paused.status.confirmed, paused.status.deadline), (true, Some(paused_at + seconds(1000))));
    world.restart_after(500).await;
    assert_eq!(world.change("a", LeaseChange::PAUSE).await.unwrap(), paused);
    assert_eq!(world.renew("a", 60).await.unwrap_err().code, ErrorCode::Conflict);

    let resumed_at = world.now();
    let resumed = world.change("a", RESUME).await.unwrap();
    assert_eq!(
        (resumed.status.state, resumed.status.deadline),
        (SandboxState::Running, Some(resumed_at + seconds(60)))
    );
    assert_eq!(world.change("a", RESUME).await.unwrap(), resumed);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn on_deadline_pause_pauses_once_and_a_paused_lease_expires() {
    let world = World::with(|settings| settings.leases.max_paused = seconds(100)).await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({"ttl_seconds": 60, "on_deadline": "pause"})).await;
    pass(159).await;
    assert_eq!(world.state("a"), SandboxState::Paused);
    pass(1).await;
    assert_eq!(world.reason("a"), Some(Reason::Expired));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_paused_sandbox_keeps_its_worker_from_retiring_and_crashes_on_an_epoch_rise() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({})).await;
    world.change("a", LeaseChange::PAUSE).await.unwrap();
    world.operate("w1", Operation::Drain { uid: None, within: None }).await.unwrap();
    pass(3600).await;
    assert_eq!(world.worker("w1").status.state, WorkerState::Draining);
    world.join("w1", Manner::Obedient, json!({"epoch": 2})).await;
    assert_eq!(world.reason("a"), Some(Reason::WorkerRestarted));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_renewal_cannot_take_the_place_of_a_lost_resume_and_a_starting_sandbox_cannot_pause() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({})).await;
    world.change("a", LeaseChange::PAUSE).await.unwrap();
    world.turn("w1", Manner::Deaf);
    world.change("a", RESUME).await.unwrap();
    let version = world.renew("a", 900).await.unwrap().version;
    assert!(world.agent(
        "w1",
        |agent| matches!(agent.orders.last(), Some(Order::Resume(target)) if target.version == version)
    ));
    world.claim("b", json!({})).await;
    assert_eq!(world.change("b", LeaseChange::PAUSE).await.unwrap_err().code, ErrorCode::Conflict);
}
