use sandfleet_events::agent::{DEFAULT_MAX_OUTAGE, Order};
use sandfleet_events::{ErrorCode, LeaseRequest, Reason, SandboxState};
use sandfleet_model::{LeaseChange, Operation};
use serde_json::json;

use crate::world::{Manner, World, key, pass, seconds};

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_lease_is_reaped_at_its_deadline_and_its_room_is_released() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    let deadline = world.claim("a", json!({"ttl_seconds": 60})).await.status.deadline;
    pass(59).await;
    assert_eq!(world.state("a"), SandboxState::Running);
    pass(1).await;
    assert_eq!((world.reason("a"), world.sandbox("a").status.ended_at), (Some(Reason::Expired), deadline));
    assert_eq!(world.worker("w1").status.allocated, Default::default());
    assert!(world.agent("w1", |agent| matches!(agent.orders[..], [Order::Start { .. }, Order::Stop(_)])));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_ttl_counts_from_binding_and_the_spec_stays_as_sent() {
    let world = World::with(|settings| settings.leases.max_ttl = seconds(100)).await;
    world.claim("a", json!({"ttl_seconds": 5000})).await;
    pass(200).await;
    let bound_at = world.now();
    world.join_all(&["w1"]).await;
    let sandbox = world.sandbox("a");
    assert_eq!(
        (sandbox.status.deadline, sandbox.spec.ttl_seconds),
        (Some(bound_at + seconds(100)), Some(5000))
    );
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_confirmed_renewal_holds_and_a_late_one_is_a_conflict() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({"ttl_seconds": 10})).await;
    pass(9).await;
    assert!(world.renew("a", 100).await.unwrap().status.confirmed);
    pass(99).await;
    assert_eq!(world.state("a"), SandboxState::Running);
    assert!(world.renew("a", 0).await.is_ok(), "a renewal may shorten a lease");
    assert_eq!(world.renew("a", 100).await.unwrap_err().code, ErrorCode::Conflict);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_renewal_is_never_acknowledged_while_an_eviction_is_under_way() {
    let evictions = [
        Operation::Delete { uid: None, version: None },
        Operation::Drain { uid: None, within: Some(seconds(0)) },
    ];
    for eviction in evictions {
        let world = World::new().await;
        world.join_all(&["w1"]).await;
        world.claim("a", json!({})).await;
        let (evicted, renewed) = futures::join!(world.operate("w1", eviction), world.renew("a", 900));
        assert!(evicted.is_ok());
        assert_eq!((renewed.unwrap_err().code, world.count("SandboxRenewed")), (ErrorCode::Conflict, 0));
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_renewal_promises_nothing_past_a_drain_deadline() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({})).await;
    let worker =
        world.operate("w1", Operation::Drain { uid: None, within: Some(seconds(30)) }).await.unwrap();
    assert_eq!(world.renew("a", 900).await.unwrap().status.deadline, worker.status.drain_deadline);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_order_is_sent_again_until_it_is_confirmed() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({})).await;
    world.turn("w1", Manner::Deaf);
    assert!(!world.renew("a", 900).await.unwrap().status.confirmed);
    pass(10).await;
    world.turn("w1", Manner::Obedient);
    pass(2).await;
    assert!(world.sandbox("a").status.confirmed);
    let sent = world.agent("w1", |agent| agent.orders.len());
    pass(60).await;
    assert!(sent > 4 && world.agent("w1", |agent| agent.orders.len()) == sent);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_slow_start_is_given_back_and_the_agent_is_told() {
    let world = World::new().await;
    world.join("w1", Manner::Deaf, json!({})).await;
    let first = world.claim("a", json!({"ttl_seconds": 60})).await.status.deadline.unwrap();
    pass(20).await;
    world.turn("w1", Manner::Obedient);
    pass(2).await;
    let status = world.sandbox("a").status;
    assert!(
        status.confirmed && (20..=22).contains(&status.deadline.unwrap().since(first).as_secs()),
        "{status:?}"
    );
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_claim_leaves_the_queue_at_its_shutdown_time_or_after_max_wait() {
    let world = World::new().await;
    world.claim("timed", json!({"shutdown_time": world.now() + seconds(30)})).await;
    let first = world.claim("patient", json!({})).await;
    assert_eq!(world.renew("patient", 60).await.unwrap_err().code, ErrorCode::Conflict);
    pass(31).await;
    assert_eq!((world.reason("timed"), world.reason("patient")), (Some(Reason::Expired), None));
    pass(870).await;
    assert_eq!(world.reason("patient"), Some(Reason::NoCapacity));
    world.join_all(&["w1"]).await;
    let again = world.claim("patient", json!({"priority": 1})).await;
    assert!(again.uid != first.uid && again.status.state == SandboxState::Running);
    pass(299).await;
    world.renew("patient", 900).await.unwrap();
    pass(400).await;
    assert_eq!(world.sandbox("patient").uid, again.uid, "dropping the old record leaves the new one");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_ended_sandbox_is_readable_for_keep_ended_and_then_its_id_is_free() {
    let world = World::new().await;
    let first = world.claim("a", json!({})).await;
    world.release("a").await;
    pass(599).await;
    assert_eq!(world.claim("a", json!({})).await.uid, first.uid);
    pass(12).await;
    assert_eq!(world.leader.view.sandbox(&key("a")).unwrap_err().code, ErrorCode::NotFound);
    assert_ne!(world.claim("a", json!({})).await.uid, first.uid);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn requests_that_race_a_claim_are_answered_in_order_and_act_once() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    let fleet = &world.leader.fleet;
    let (first, repeat, other, released, again, renewed) = futures::join!(
        world.submit("a", json!({})),
        world.submit("a", json!({})),
        world.submit("a", json!({"priority": 9})),
        fleet.release(key("a")),
        fleet.release(key("a")),
        fleet.change_lease(key("a"), LeaseChange::Renew(LeaseRequest::Default)),
    );
    assert_eq!(
        [first, repeat, released, again].map(|answer| answer.unwrap().is_new),
        [true, false, true, false]
    );
    assert_eq!(
        [other, renewed].map(|answer| answer.unwrap_err().code),
        [ErrorCode::AlreadyExists, ErrorCode::Conflict]
    );
    assert_eq!((world.count("SandboxClaimed"), world.count("SandboxEnded")), (1, 1));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_stop_is_sent_for_as_long_as_the_agent_may_keep_the_sandbox_by_the_old_deadline() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({"ttl_seconds": 1000})).await;
    world.turn("w1", Manner::Deaf);
    world.renew("a", 1).await.unwrap();
    pass(1000 + DEFAULT_MAX_OUTAGE.as_secs()).await;
    assert_eq!(world.count("WorkerStopsSettled"), 0);
    pass(65).await;
    assert_eq!(world.count("WorkerStopsSettled"), 1);
}
