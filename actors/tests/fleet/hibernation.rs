//! A pause is saved, gives up its room, and resumes on any worker that can restore it.

use futures::future::join_all;
use sandfleet_events::agent::{Order, Report, ReportedState, Reports};
use sandfleet_events::{
    Claim, ErrorCode, Event, LeaseRequest, PartId, Reason, SandboxChange, SandboxEvent, SandboxState,
    SaveFailureCause, Saved,
};
use sandfleet_model::{Control, LeaseChange, Operation};
use serde_json::{Value, json};

use crate::world::{Manner, Saving, World, key, pass, saving, seconds, through_bytes};

const RESUME: LeaseChange = LeaseChange::Resume(LeaseRequest::Default);
pub const HIBERNATE: LeaseChange = LeaseChange::Pause { keeps: Saved::Memory, hibernates: true };

/// The sandbox `a` runs on `w1`.
pub async fn with_sandbox(claim: Value) -> World {
    let world = World::new().await;
    world.join_saving(&["w1"]).await;
    world.claim("a", claim).await;
    world
}

fn standing(world: &World, id: &str) -> (SandboxState, Option<Saved>, String) {
    let status = world.sandbox(id).status;
    (status.state, status.saved, world.worker_of(id))
}

fn paused(saved: Saved, worker: &str) -> (SandboxState, Option<Saved>, String) {
    (SandboxState::Paused, Some(saved), worker.to_owned())
}

fn running(worker: &str) -> (SandboxState, Option<Saved>, String) {
    (SandboxState::Running, None, worker.to_owned())
}

fn part_of(world: &World, id: &str) -> PartId {
    world.leader.view.sandbox(&key(id)).unwrap().last_checkpoint().unwrap().id
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_pause_is_saved_at_once_and_gives_up_its_room_after_hibernate_after() {
    let world = with_sandbox(json!({"ttl_seconds": 60})).await;
    world.change("a", LeaseChange::PAUSE).await.unwrap();
    pass(29).await;
    assert_eq!(standing(&world, "a"), paused(Saved::Memory, "w1"));
    pass(1).await;
    assert_eq!(standing(&world, "a"), paused(Saved::Memory, ""));
    assert_eq!((world.worker("w1").status.sandboxes, world.leader.view.demand().memory_mib), (0, 0));

    world.join_saving(&["w0"]).await;
    let status = world.change("a", RESUME).await.unwrap().status;
    assert_eq!((standing(&world, "a"), status.moves, status.confirmed), (running("w1"), 0, true));
    pass(61).await;
    assert_eq!(world.reason("a"), Some(Reason::Expired));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_saved_sandbox_survives_its_worker_until_it_is_thawed() {
    for fate in ["reboot", "loss", "deletion", "drain"] {
        let world = World::with(|settings| settings.leases.hibernate_after = seconds(9999)).await;
        world.join_saving(&["w1"]).await;
        for id in ["a", "thawed"] {
            world.claim(id, json!({"ttl_seconds": 9999, "movable": false})).await;
            world.change(id, LeaseChange::PAUSE).await.unwrap();
        }
        world.change("thawed", RESUME).await.unwrap();
        world.join_saving(&["w2", "w3", "w4"]).await;
        match fate {
            "reboot" => world.agent("w1", |agent| agent.heartbeat.epoch = 2.into()),
            "loss" => world.turn("w1", Manner::Silent),
            "deletion" => drop(world.operate("w1", Operation::Delete { uid: None, version: None }).await),
            _ => drop(world.operate("w1", Operation::Drain { uid: None, within: Some(seconds(0)) }).await),
        }
        pass(400).await;
        assert_eq!(standing(&world, "a"), paused(Saved::Memory, ""), "{fate}");
        assert!(!world.state("thawed").is_live(), "{fate}");
        assert_eq!(world.change("a", RESUME).await.unwrap().status.state, SandboxState::Running, "{fate}");
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_claim_takes_the_room_of_a_saved_sandbox_at_once() {
    let world = with_sandbox(json!({"cpu_millis": 2000})).await;
    world.change("a", LeaseChange::PAUSE).await.unwrap();
    world.claim("b", json!({"cpu_millis": 2000})).await;
    assert_eq!((standing(&world, "a"), standing(&world, "b")), (paused(Saved::Memory, ""), running("w1")));
    assert_eq!(world.count("SandboxWaiting"), 0);

    assert_eq!(world.change("a", RESUME).await.unwrap().status.state, SandboxState::Pending);
    world.change("b", LeaseChange::PAUSE).await.unwrap();
    assert_eq!((standing(&world, "a"), standing(&world, "b")), (running("w1"), paused(Saved::Memory, "")));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn resumes_wait_in_the_order_of_their_requests_and_are_paused_again_if_no_room_comes() {
    let mut world = World::new().await;
    world.join_saving(&["w1"]).await;
    let whole = json!({"cpu_millis": 2000, "ttl_seconds": 9999});
    for id in ["oldest", "older"] {
        world.claim(id, whole.clone()).await;
        world.change(id, HIBERNATE).await.unwrap();
    }
    world.claim("running", whole.clone()).await;
    world.change("older", RESUME).await.unwrap();
    world.claim("new", whole).await;
    world.change("oldest", RESUME).await.unwrap();
    world.restart_after(1).await;
    for (leaving, next) in [("running", "older"), ("older", "new")] {
        world.release(leaving).await;
        assert_eq!(world.state(next), SandboxState::Running);
    }
    pass(900).await;
    assert_eq!(standing(&world, "oldest"), paused(Saved::Memory, ""));
    assert!(world.sandbox("oldest").status.message.unwrap().contains("too full"));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn memory_goes_only_to_a_worker_that_can_restore_it_and_files_to_any_that_knows_checkpoints() {
    let world = with_sandbox(json!({})).await;
    world.change("a", HIBERNATE).await.unwrap();
    world.operate("w1", Operation::Cordon { uid: None }).await.unwrap();
    world.join_all(&["old"]).await;
    world.join("lesser", Manner::Obedient, saving(2)).await;
    let status = world.change("a", RESUME).await.unwrap().status;
    assert!(status.state == SandboxState::Pending && status.message.unwrap().contains("CPU"));
    world.change("a", LeaseChange::PAUSE).await.unwrap();
    let status = world.change("a", LeaseChange::Restart(LeaseRequest::Default)).await.unwrap().status;
    assert_eq!((standing(&world, "a"), status.moves), (running("lesser"), 1));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_restore_that_fails_or_is_not_answered_goes_to_another_worker_and_never_loses_the_checkpoint() {
    for manner in [Manner::FailsStarts, Manner::Deaf] {
        let world = with_sandbox(json!({})).await;
        world.change("a", HIBERNATE).await.unwrap();
        world.turn("w1", manner);
        world.change("a", RESUME).await.unwrap();
        pass(31).await;
        assert_eq!(standing(&world, "a"), paused(Saved::Memory, ""));
        assert!(world.sandbox("a").status.message.unwrap().contains("worker w1"));
        world.join_saving(&["w2"]).await;
        world.change("a", RESUME).await.unwrap();
        pass(31).await;
        assert_eq!(standing(&world, "a"), running("w2"));
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_failed_save_says_why_keeps_the_room_and_is_tried_ever_more_rarely() {
    let world = with_sandbox(json!({})).await;
    world.agent("w1", |agent| agent.saves = Saving::Fails(SaveFailureCause::Other));
    world.change("a", HIBERNATE).await.unwrap();
    pass(600).await;
    assert_eq!(standing(&world, "a"), (SandboxState::Paused, None, "w1".to_owned()));
    assert!(world.sandbox("a").status.message.unwrap().contains("it went wrong"));
    assert!((5..12).contains(&world.count("SandboxSaveStarted")));
    world.agent("w1", |agent| agent.saves = Saving::Stores);
    world.change("a", HIBERNATE).await.unwrap();
    assert_eq!(standing(&world, "a"), paused(Saved::Memory, ""));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn memory_that_cannot_be_saved_keeps_its_room_until_max_resident_and_then_only_files_are_left() {
    let world = World::with(|settings| settings.leases.max_resident = seconds(100)).await;
    world.join_saving(&["w1"]).await;
    world.agent("w1", |agent| agent.saves = Saving::Fails(SaveFailureCause::Memory));
    world.claim("a", json!({"cpu_millis": 2000})).await;
    world.change("a", HIBERNATE).await.unwrap();
    world.claim("b", json!({})).await;
    pass(99).await;
    assert_eq!(standing(&world, "a"), paused(Saved::Files, "w1"));
    pass(1).await;
    assert_eq!(standing(&world, "a"), paused(Saved::Files, ""));
    assert_eq!(world.change("a", RESUME).await.unwrap_err().code, ErrorCode::Conflict);
    world.release("b").await;
    world.change("a", LeaseChange::Restart(LeaseRequest::Default)).await.unwrap();
    assert_eq!(standing(&world, "a"), running("w1"));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_idle_sandbox_pauses_can_be_renewed_and_wakes_with_the_lease_that_it_was_promised() {
    let world = with_sandbox(json!({"idle_pause_seconds": 5, "ttl_seconds": 60})).await;
    report_idle(&world, 2).await;
    pass(100).await;
    assert_eq!(standing(&world, "a"), paused(Saved::Memory, ""));
    let promised = world.now() + seconds(5000);
    assert_eq!(world.renew("a", 5000).await.unwrap().status.state, SandboxState::Paused);
    let woken = world.change("a", LeaseChange::Wake(LeaseRequest::For(seconds(300)))).await.unwrap();
    assert_eq!(woken.status.deadline, Some(promised.rounded_up_to_second()));
    report_idle(&world, 2).await;
    assert_eq!(standing(&world, "a"), running("w1"));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn preemption_hibernates_what_can_be_saved_and_ends_the_rest() {
    for (claim, saves, state) in [
        (json!({"priority": 1, "cpu_millis": 2000}), Saving::Stores, SandboxState::Paused),
        (json!({"priority": 1, "cpu_millis": 2000, "movable": false}), Saving::Stores, SandboxState::Ended),
        (json!({"priority": 1, "cpu_millis": 2000}), Saving::Hangs, SandboxState::Ended),
    ] {
        let world = with_sandbox(claim).await;
        world.agent("w1", |agent| agent.saves = saves);
        world.schedule(json!({"preemption": {"service": true}})).await;
        world.claim("b", json!({"ttl_seconds": 999})).await;
        pass(181).await;
        assert_eq!((world.state("a"), standing(&world, "b")), (state, running("w1")), "{saves:?}");
    }
}

/// For each save that was begun, whether the tenant's limit was waived.
fn exemptions(world: &World) -> Vec<bool> {
    let events = world.frames().into_iter().flat_map(|frame| frame.events);
    let save = |event: Event| {
        let Event::Sandbox(SandboxEvent { change: SandboxChange::SaveStarted { save }, .. }) = event else {
            return None;
        };
        Some(save.is_exempt)
    };
    events.filter_map(save).collect()
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_tenant_cannot_pass_its_storage_limit_by_preempting_itself_and_loses_nothing_by_trying() {
    for is_paused in [false, true] {
        let world = with_sandbox(json!({"priority": 1, "cpu_millis": 2000, "ttl_seconds": 999})).await;
        world.agent("w1", |agent| agent.saves = Saving::Fails(SaveFailureCause::Quota));
        world.schedule(json!({"preemption": {"service": true}})).await;
        if is_paused {
            world.change("a", LeaseChange::PAUSE).await.unwrap();
        }
        let before = world.sandbox("a").status;
        world.claim("b", json!({})).await;
        pass(200).await;
        let after = world.sandbox("a").status;
        assert_eq!((after.state, after.worker), (before.state, before.worker));
        assert!(is_paused || after.deadline == before.deadline);
        assert_ne!(world.state("b"), SandboxState::Running);
        let tries = exemptions(&world);
        assert!(!tries.contains(&true) && (1..6).contains(&tries.len()), "{tries:?}");

        world.agent("w1", |agent| agent.saves = Saving::Stores);
        let claim = serde_json::from_value::<Claim>(json!({})).unwrap().validate().unwrap();
        world.leader.fleet.claim("other".parse().unwrap(), claim).await.unwrap();
        pass(1).await;
        assert_eq!(
            (standing(&world, "a"), exemptions(&world).pop()),
            (paused(Saved::Memory, ""), Some(true))
        );
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_thousand_resumes_at_once_are_all_taken_and_get_room_in_the_order_of_their_requests() {
    let world = World::new().await;
    let mut beat = saving(1);
    beat["capacity"] = json!({"cpu_millis": 100_000, "memory_mib": 100_000, "slots": 100});
    world.join("w1", Manner::Obedient, beat).await;
    let mut ids: Vec<_> = (0..1000).map(|number| format!("s{number}")).collect();
    let fleet = &world.leader.fleet;
    for hundred in ids.chunks(100) {
        assert!(
            join_all(hundred.iter().map(|id| world.submit(id, json!({})))).await.iter().all(Result::is_ok)
        );
        pass(0).await;
        assert!(
            join_all(hundred.iter().map(|id| fleet.change_lease(key(id), HIBERNATE)))
                .await
                .iter()
                .all(Result::is_ok)
        );
        pass(0).await;
    }
    // The age of a claim must give its resume no advantage.
    ids.reverse();
    assert!(
        join_all(ids.iter().map(|id| fleet.change_lease(key(id), RESUME))).await.iter().all(Result::is_ok)
    );
    for hundred in ids.chunks(100) {
        pass(1).await;
        assert!(hundred.iter().all(|id| world.state(id) == SandboxState::Running), "from {}", hundred[0]);
        assert!(join_all(hundred.iter().map(|id| fleet.release(key(id)))).await.iter().all(Result::is_ok));
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_claim_that_waits_for_its_victims_save_gives_way_to_a_higher_one() {
    let world = with_sandbox(json!({"priority": 1, "cpu_millis": 2000})).await;
    world.agent("w1", |agent| agent.saves = Saving::Hangs);
    world.schedule(json!({"preemption": {"service": true}})).await;
    world.claim("b", json!({"priority": 50, "cpu_millis": 2000})).await;
    world.claim("c", json!({"priority": 90, "cpu_millis": 2000})).await;
    pass(181).await;
    assert_eq!((world.state("b"), standing(&world, "c")), (SandboxState::Pending, running("w1")));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_hibernated_sandbox_counts_as_a_sandbox_and_its_resume_must_fit_the_quotas() {
    let world = with_sandbox(json!({})).await;
    let changes = serde_json::from_value(json!({"max_memory_mib": 512, "max_sandboxes": 2})).unwrap();
    world.control(Control::ConfigureTenant { tenant: Default::default(), changes, cas: None }).await.unwrap();
    world.change("a", HIBERNATE).await.unwrap();
    world.claim("b", json!({})).await;
    assert_eq!(world.change("a", RESUME).await.unwrap_err().code, ErrorCode::Quota);
    world.change("b", HIBERNATE).await.unwrap();
    assert_eq!(world.submit("c", json!({})).await.unwrap_err().code, ErrorCode::Quota);
    assert_eq!(world.change("a", RESUME).await.unwrap().status.state, SandboxState::Running);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_hibernated_sandbox_ends_at_max_paused_but_not_for_an_outage() {
    let mut world = World::with(|settings| settings.leases.max_paused = seconds(100)).await;
    world.join_saving(&["w1"]).await;
    for id in ["a", "b"] {
        world.claim(id, json!({})).await;
        world.change(id, HIBERNATE).await.unwrap();
    }
    world.restart_after(200).await;
    pass(50).await;
    assert_eq!(world.change("a", RESUME).await.unwrap().status.state, SandboxState::Running);
    pass(11).await;
    assert_eq!((world.reason("b"), world.leader.view.hibernated_count()), (Some(Reason::Expired), 0));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_part_is_collected_only_once_nothing_names_it() {
    let world = with_sandbox(json!({})).await;
    let collect = async |parts: &[PartId]| world.leader.fleet.collect_parts(parts.to_vec()).await.unwrap();
    world.change("a", HIBERNATE).await.unwrap();
    let first = part_of(&world, "a");
    world.change("a", RESUME).await.unwrap();
    world.agent("w1", |agent| agent.saves = Saving::Hangs);
    world.change("a", HIBERNATE).await.unwrap();
    let Some(Order::Save { save, .. }) = world.agent("w1", |agent| agent.orders.pop()) else { panic!() };
    assert_eq!((save.base, collect(&[first, save.id]).await), (Some(first), vec![]));
    world.agent("w1", |agent| agent.saves = Saving::Stores);
    pass(3).await;
    assert_eq!(collect(&[first, save.id]).await, [first]);
    assert_eq!(world.leader.view.checkpoint_bytes(&Default::default()), 100);
    world.release("a").await;
    assert_eq!((collect(&[save.id]).await, world.leader.view.total_checkpoint_bytes()), (vec![save.id], 0));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_checkpoint_in_a_backup_waits_until_every_agent_has_reported() {
    let world = with_sandbox(json!({})).await;
    world.change("a", HIBERNATE).await.unwrap();
    let mut later = world.successor().await;
    later.restore(through_bytes(&world.leader.view.snapshot()), true).await.unwrap();
    later.join_saving(&["w2"]).await;
    assert_eq!(later.change("a", RESUME).await.unwrap_err().code, ErrorCode::SandboxUnreachable);
    later.join_saving(&["w1"]).await;
    pass(20).await;
    assert_eq!(later.change("a", RESUME).await.unwrap().status.state, SandboxState::Running);
}

async fn report_idle(world: &World, version: u64) {
    let sandbox = world.sandbox("a");
    let mut report = Report::new(sandbox.id, sandbox.uid, version, ReportedState::Running);
    report.is_idle = true;
    world
        .leader
        .fleet
        .reports("w1".parse().unwrap(), Reports::new("first".parse().unwrap(), 1.into(), vec![report]))
        .await;
    pass(0).await;
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_call_wakes_no_sandbox_for_longer_than_its_shutdown_time() {
    let world = World::new().await;
    world.join_saving(&["w1"]).await;
    let end = (world.now() + seconds(100)).rounded_up_to_second();
    world.claim("a", json!({"idle_pause_seconds": 5, "shutdown_time": end})).await;
    report_idle(&world, 2).await;
    let woken = world.change("a", LeaseChange::Wake(LeaseRequest::For(seconds(300)))).await.unwrap();
    assert_eq!((woken.status.state, woken.status.deadline), (SandboxState::Running, Some(end)));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn memory_that_does_not_fit_leaves_the_files_at_max_resident_or_at_the_end_of_a_drain() {
    for is_drained in [false, true] {
        let world = World::with(|settings| settings.leases.max_resident = seconds(2000)).await;
        world.join_saving(&["w1"]).await;
        world.agent("w1", |agent| agent.saves = Saving::LacksRoom);
        world.claim("a", json!({})).await;
        world.change("a", LeaseChange::PAUSE).await.unwrap();
        if is_drained {
            world.operate("w1", Operation::Drain { uid: None, within: Some(seconds(0)) }).await.unwrap();
        }
        pass(if is_drained { 100 } else { 1999 }).await;
        assert_eq!(standing(&world, "a"), (SandboxState::Paused, None, "w1".to_owned()));
        pass(if is_drained { 79 } else { 700 }).await;
        assert_eq!(standing(&world, "a"), paused(Saved::Files, ""));
    }
}
