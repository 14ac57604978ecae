//! A running sandbox changes its worker, and its client sees nothing but that.

use sandfleet_events::{
    ApiError, ErrorCode, Reason, Sandbox, SandboxState, SaveFailureCause, Saved, WorkerState,
};
use sandfleet_model::{LeaseChange, Operation, View};
use serde_json::json;

use crate::hibernation::with_sandbox;
use crate::world::{Manner, Saving, World, key, pass, saving, seconds};

async fn move_to(world: &World, worker: Option<&str>) -> Result<Sandbox, ApiError> {
    world.leader.fleet.move_sandbox(key("a"), worker.map(|id| id.parse().unwrap())).await?;
    pass(0).await;
    Ok(world.sandbox("a"))
}

async fn drain(world: &World, within: Option<u64>) {
    world.operate("w1", Operation::Drain { uid: None, within: within.map(seconds) }).await.unwrap();
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_move_keeps_the_state_and_the_lease_throughout_and_leaves_no_checkpoint() {
    let world = with_sandbox(json!({})).await;
    world.join_saving(&["w2"]).await;
    let (before, frames) = (world.sandbox("a").status, world.frames().len());
    let after = move_to(&world, None).await.unwrap().status;
    assert_eq!((world.worker_of("a").as_str(), after.moves, after.confirmed), ("w2", 1, true));
    assert_eq!((world.worker("w1").status.sandboxes, world.leader.view.named_part_count()), (0, 0));
    let view = View::default();
    for (sequence, frame) in (1..).zip(world.frames()) {
        view.apply(sequence, frame).unwrap();
        if sequence as usize >= frames {
            let status = view.sandbox(&key("a")).unwrap().show().status;
            assert_eq!((status.state, status.deadline), (SandboxState::Running, before.deadline));
        }
    }
    assert_eq!(move_to(&world, Some("w2")).await.unwrap().status.moves, 1);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_new_leader_finishes_a_move_from_any_event() {
    let world = with_sandbox(json!({})).await;
    world.join_saving(&["w2"]).await;
    let before = world.events().len();
    move_to(&world, None).await.unwrap();
    for frames in world.every_prefix().into_iter().skip(before) {
        let later = World::after(frames, Default::default()).await;
        later.join_saving(&["w1", "w2"]).await;
        pass(3).await;
        let status = later.sandbox("a").status;
        assert_eq!((status.state, status.confirmed), (SandboxState::Running, true));
        assert_eq!(later.workers().iter().map(|worker| worker.status.sandboxes).sum::<u32>(), 1);
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_move_that_cannot_happen_is_refused_with_its_cause() {
    let world = with_sandbox(json!({})).await;
    world.join("lesser", Manner::Obedient, saving(2)).await;
    world.join_saving(&["full"]).await;
    world.claim("b", json!({"cpu_millis": 2000})).await;
    world.claim("c", json!({"cpu_millis": 2000})).await;
    for (worker, cause) in [
        (None, "no other worker"),
        (Some("lesser"), "its CPU"),
        (Some("full"), "too full"),
        (Some("x"), "no worker x"),
    ] {
        let refusal = move_to(&world, worker).await.unwrap_err();
        assert!(refusal.code == ErrorCode::Conflict && refusal.message.contains(cause), "{refusal}");
    }
    let fixed = with_sandbox(json!({"movable": false})).await;
    assert!(move_to(&fixed, None).await.unwrap_err().message.contains("movable"));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn room_is_kept_on_the_new_worker_and_freed_if_the_save_fails() {
    let world = with_sandbox(json!({"cpu_millis": 2000})).await;
    world.join_saving(&["w2"]).await;
    world.agent("w1", |agent| agent.saves = Saving::Hangs);
    move_to(&world, None).await.unwrap();
    assert_eq!(world.claim("b", json!({})).await.status.state, SandboxState::Pending);
    let renewed = world.renew("a", 1000).await.unwrap().status.deadline;
    world.agent("w1", |agent| agent.saves = Saving::Fails(SaveFailureCause::Memory));
    pass(3).await;
    let status = world.sandbox("a").status;
    assert_eq!((status.state, status.deadline, status.confirmed), (SandboxState::Running, renewed, true));
    assert!(status.message.unwrap().contains("it went wrong"));
    assert_eq!([world.worker_of("a"), world.worker_of("b")], ["w1", "w2"]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_sandbox_runs_on_until_its_new_worker_has_its_image() {
    let world = World::new().await;
    let able = json!({"labels": {"sandfleet/images": "true"}, "platforms": saving(1)["platforms"]});
    world.join("w1", Manner::Obedient, able.clone()).await;
    world.save("image", json!({})).await;
    world.claim("a", json!({"template": "t"})).await;
    world.join("w2", Manner::FetchesImages, able).await;
    drain(&world, None).await;
    pass(60).await;
    assert_eq!(world.count("SandboxSaveStarted"), 0);
    world.turn("w2", Manner::Obedient);
    pass(1).await;
    assert_eq!(world.worker_of("a"), "w2");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_drain_moves_what_can_move_and_its_deadline_ends_only_the_rest() {
    let world = with_sandbox(json!({})).await;
    world.claim("fixed", json!({"movable": false})).await;
    world.join_saving(&["w2"]).await;
    drain(&world, Some(60)).await;
    pass(1).await;
    assert_eq!([world.worker_of("a"), world.worker_of("fixed")], ["w2", "w1"]);
    pass(65).await;
    assert_eq!((world.state("a"), world.reason("fixed")), (SandboxState::Running, Some(Reason::Drained)));
    assert_eq!(world.worker("w1").status.state, WorkerState::Retired);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_drain_says_what_it_waits_for() {
    let world = with_sandbox(json!({})).await;
    let assert_says = |words: &str| {
        let message = world.worker("w1").status.message.unwrap();
        assert!(message.contains(words), "{message}");
    };
    world.claim("fixed", json!({"movable": false})).await;
    assert_eq!(world.worker("w1").status.message, None);
    drain(&world, None).await;
    pass(1).await;
    assert_says("movable set to false");
    world.leader.fleet.release(key("fixed")).await.unwrap();
    pass(1).await;
    assert_says("waits for another worker");
    world.agent("w1", |agent| agent.saves = Saving::Fails(SaveFailureCause::Memory));
    world.join_saving(&["w2"]).await;
    pass(2).await;
    assert_says("its last save failed: it went wrong");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn with_no_room_a_drained_sandbox_is_saved_in_time_and_goes_on_by_itself_when_room_comes() {
    let world = with_sandbox(json!({"ttl_seconds": 3600})).await;
    drain(&world, Some(100)).await;
    pass(49).await;
    assert_eq!(world.state("a"), SandboxState::Running);
    pass(2).await;
    let status = world.sandbox("a").status;
    assert_eq!(
        (status.state, status.saved, status.worker),
        (SandboxState::Paused, Some(Saved::Memory), None)
    );
    let renewed = world.renew("a", 5000).await.unwrap().status.deadline;
    pass(200).await;
    world.join("w2", Manner::FailsStarts, saving(1)).await;
    world.turn("w2", Manner::Obedient);
    pass(11).await;
    let status = world.sandbox("a").status;
    assert_eq!((status.state, status.deadline, status.moves), (SandboxState::Running, renewed, 1));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_sandbox_whose_memory_cannot_be_saved_keeps_its_files_at_a_drains_deadline() {
    let world = with_sandbox(json!({})).await;
    world.join_saving(&["w2"]).await;
    world.agent("w1", |agent| agent.saves = Saving::Fails(SaveFailureCause::Memory));
    drain(&world, Some(30)).await;
    pass(29).await;
    assert_eq!((world.state("a"), world.count("SandboxSaveFailed")), (SandboxState::Running, 1));
    pass(2).await;
    let status = world.sandbox("a").status;
    assert_eq!((status.state, status.saved, status.worker), (SandboxState::Paused, Some(Saved::Files), None));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn with_no_room_the_saves_before_an_agents_own_deadline_begin_in_time_for_their_size() {
    for (memory_mib, begins_after) in [(1024, 47), (3072, 23)] {
        let world = with_sandbox(json!({"memory_mib": memory_mib})).await;
        let mut stopping = saving(1);
        stopping["stops_in_millis"] = json!(120_000);
        stopping["capacity"] = json!({"cpu_millis": 2000, "memory_mib": 4096, "slots": 0});
        world.join("w1", Manner::Obedient, stopping).await;
        pass(begins_after).await;
        assert_eq!(world.count("SandboxSaveStarted"), 0);
        pass(1).await;
        assert_eq!(world.count("SandboxSaveStarted"), 1);
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_stopping_agents_sandboxes_leave_and_its_worker_is_not_cordoned() {
    let world = with_sandbox(json!({})).await;
    world.claim("fixed", json!({"movable": false})).await;
    world.claim("paused", json!({})).await;
    world.change("paused", LeaseChange::PAUSE).await.unwrap();
    let mut stopping = saving(1);
    stopping["stops_in_millis"] = json!(10_000);
    stopping["labels"] = json!({"sandfleet/draining": "true"});
    stopping["capacity"] = json!({"cpu_millis": 2000, "memory_mib": 4096, "slots": 0});
    world.join("w1", Manner::Obedient, stopping).await;
    world.join_saving(&["w2"]).await;
    pass(20).await;
    assert_eq!(["a", "paused", "fixed"].map(|id| world.worker_of(id)), ["w2", "", "w1"]);
    assert_eq!(
        (world.state("fixed"), world.worker("w1").status.state),
        (SandboxState::Running, WorkerState::Active)
    );
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_waiting_move_that_an_outage_has_outlasted_can_still_be_renewed() {
    let mut world = with_sandbox(json!({"ttl_seconds": 600})).await;
    drain(&world, Some(0)).await;
    pass(1).await;
    world.restart_after(2000).await;
    pass(30).await;
    world.renew("a", 600).await.unwrap();
    pass(1).await;
    assert_eq!(world.sandbox("a").status.saved, Some(Saved::Memory));
}
