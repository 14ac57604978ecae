use sandfleet_events::agent::{Order, Report, ReportedState, Reports, Roster};
use sandfleet_events::{Reason, SandboxState, Uid};
use serde_json::json;

use crate::world::{Manner, World, pass, seconds};

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_lease_that_runs_out_in_an_outage_has_a_minute_for_its_renewal() {
    let mut world = World::new().await;
    world.join_all(&["w1"]).await;
    for (id, ttl) in [("renewed", 10), ("forgotten", 10), ("due-at-the-return", 33), ("due-later", 40)] {
        world.claim(id, json!({"ttl_seconds": ttl})).await;
    }
    world.restart_after(30).await;
    pass(59).await;
    assert_eq!(world.reason("due-later"), Some(Reason::Expired));
    assert_eq!([world.reason("forgotten"), world.reason("due-at-the-return")], [None, None]);
    let deadline = world.now() + seconds(100);
    let renewed = world.renew("renewed", 100).await.unwrap().status;
    assert_eq!((renewed.confirmed, renewed.deadline), (true, Some(deadline)));
    pass(1).await;
    assert_eq!([world.reason("forgotten"), world.reason("due-at-the-return")], [Some(Reason::Expired); 2]);
    assert!(world.sandbox("forgotten").status.message.unwrap().contains("outage"));
    pass(99).await;
    assert_eq!(world.sandbox("renewed").status.ended_at, Some(deadline));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_lease_that_is_granted_after_an_outage_ends_on_time() {
    let mut world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("shortened", json!({"ttl_seconds": 10})).await;
    world.restart_after(30).await;
    world.renew("shortened", 1).await.unwrap();
    world.claim("new", json!({"ttl_seconds": 1})).await;
    pass(1).await;
    assert_eq!([world.reason("shortened"), world.reason("new")], [Some(Reason::Expired); 2]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_leader_that_could_not_commit_for_a_while_has_had_an_outage_too() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("before", json!({"ttl_seconds": 5})).await;
    world.claim("during", json!({"ttl_seconds": 20})).await;
    for _ in 0..10 {
        world.leader.fleet.confirm_leadership().await.unwrap();
        pass(1).await;
    }
    world.disk.is_open.send_replace(false);
    pass(30).await;
    world.disk.is_open.send_replace(true);
    world.leader.fleet.confirm_leadership().await.unwrap();
    assert_eq!(world.reason("before"), Some(Reason::Expired));
    assert_eq!(world.renew("during", 100).await.unwrap().status.state, SandboxState::Running);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_sandbox_that_was_to_pause_in_an_outage_is_paused_after_it() {
    let mut world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({"ttl_seconds": 10, "on_deadline": "pause"})).await;
    world.restart_after(600).await;
    let status = world.sandbox("a").status;
    assert_eq!((status.state, status.confirmed), (SandboxState::Paused, true));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_exit_that_is_lost_on_its_way_with_a_roster_is_no_vanishing() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    let sandbox = world.claim("a", json!({})).await;
    world.join("w1", Manner::Obedient, json!({"roster_digest": Uid(0)})).await;
    let Some(Order::Roster { nonce, .. }) = world.agent("w1", |agent| agent.orders.pop()) else {
        panic!("no roster was asked for")
    };
    let mut message = Reports::new("first".parse().unwrap(), 1.into(), Vec::new());
    message.roster.insert(Roster::new(nonce, Vec::new())).ended.push(sandbox.uid);
    world.leader.fleet.reports("w1".parse().unwrap(), message.clone()).await;
    pass(0).await;
    assert_eq!(world.state("a"), SandboxState::Running);

    let mut exit = Report::new(sandbox.id, sandbox.uid, 2, ReportedState::Exited);
    exit.exit_code = Some(3);
    message.reports = vec![exit];
    message.roster = None;
    world.leader.fleet.reports("w1".parse().unwrap(), message).await;
    pass(0).await;
    assert_eq!((world.reason("a"), world.sandbox("a").status.exit_code), (Some(Reason::Exited), Some(3)));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn after_a_restart_only_a_start_that_its_agent_vouches_it_never_tried_is_placed_again() {
    for (since, missed) in [(1, SandboxState::Running), (2, SandboxState::Crashed)] {
        let world = World::new().await;
        world.join_all(&["w1"]).await;
        world.claim("ran", json!({})).await;
        world.turn("w1", Manner::Deaf);
        let tried = world.claim("tried", json!({})).await;
        world.claim("missed", json!({})).await;
        let beat = json!({"epoch": 2, "earlier_starts": {"since": since, "uids": [tried.uid]}});
        world.join("w1", Manner::Obedient, beat).await;
        let states = ["ran", "tried", "missed"].map(|id| world.state(id));
        assert_eq!(states, [SandboxState::Crashed, SandboxState::Crashed, missed]);
        assert_eq!(world.worker("w1").status.observed_epoch, 2.into());
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_slow_proof_of_leadership_holds_up_no_write() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({})).await;
    world.disk.hides_its_end.store(true, std::sync::atomic::Ordering::Relaxed);
    let repeat = tokio::task::spawn_local(world.submit("a", json!({})));
    pass(1).await;
    assert!(!repeat.is_finished());
    tokio::time::timeout(seconds(1), world.renew("a", 900)).await.unwrap().unwrap();
    assert!(!repeat.await.unwrap().unwrap().is_new);
}
