use sandfleet_events::agent::{EpochBump, Order, Report, ReportedState, Reports};
use sandfleet_events::{ErrorCode, NewWorker, Reason, SandboxState, WorkerState};
use sandfleet_model::Operation;
use serde_json::json;

use crate::world::{Manner, World, pass, seconds};

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_silent_worker_turns_not_ready_and_much_later_lost() {
    let world = World::new().await;
    world.join("w1", Manner::Obedient, json!({})).await;
    world.claim("a", json!({"ttl_seconds": 9000})).await;
    world.turn("w1", Manner::Silent);
    pass(14).await;
    assert!(world.worker("w1").status.ready);
    pass(1).await;
    assert_eq!(world.claim("b", json!({})).await.status.state, SandboxState::Pending);
    pass(284).await;
    assert_eq!(world.state("a"), SandboxState::Running);
    pass(1).await;
    assert_eq!((world.reason("a"), world.worker("w1").status.lost), (Some(Reason::WorkerLost), true));

    world.turn("w1", Manner::Obedient);
    pass(8).await;
    assert_eq!((world.state("b"), world.worker("w1").version), (SandboxState::Running, 1));
    let was_stopped = |order: &Order| matches!(order, Order::Stop(target) if target.id.as_str() == "a");
    assert!(world.agent("w1", |agent| agent.orders.iter().any(was_stopped)));
    assert_eq!(world.count("WorkerStopsSettled"), 1);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn while_much_of_a_pool_is_silent_nothing_crashes() {
    let (world, ids) = (World::new().await, ["w1", "w2", "w3", "w4", "w5"]);
    world.join_all(&ids).await;
    for id in ids {
        world.claim(id, json!({"cpu_millis": 2000, "ttl_seconds": 9000})).await;
    }
    ids.iter().for_each(|id| world.turn(id, Manner::Silent));
    pass(3000).await;
    ids[..4].iter().for_each(|id| world.turn(id, Manner::Obedient));
    pass(290).await;
    assert_eq!(world.count("SandboxCrashed"), 0);
    pass(20).await;
    assert_eq!((world.count("SandboxCrashed"), world.worker("w5").status.lost), (1, true));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_rise_by_heartbeat_subject_or_api_crashes_earlier_sandboxes_and_then_is_observed() {
    for way in ["heartbeat", "subject", "api"] {
        let world = World::new().await;
        world.join_all(&["w1"]).await;
        world.claim("old", json!({"cpu_millis": 2000})).await;
        world.claim("waiting", json!({"cpu_millis": 2000})).await;
        let worker = world.worker("w1");
        match way {
            "heartbeat" => world.join("w1", Manner::Obedient, json!({"epoch": 5})).await,
            "subject" => {
                let bump = EpochBump::new(worker.id, worker.status.instance.unwrap(), 5.into());
                world.leader.fleet.bump_epoch(bump).await.unwrap();
            }
            _ => {
                let update =
                    serde_json::from_value(json!({"uid": worker.uid, "version": worker.version, "epoch": 5}));
                world.operate("w1", Operation::Update(update.unwrap())).await.unwrap();
            }
        }
        pass(0).await;
        let (worker, waiting) = (world.worker("w1").status, world.sandbox("waiting").status);
        assert_eq!(
            (world.reason("old"), worker.observed_epoch),
            (Some(Reason::WorkerRestarted), 5.into()),
            "{way}"
        );
        assert_eq!((waiting.state, waiting.epoch), (SandboxState::Running, Some(5.into())), "{way}");
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn reports_from_an_earlier_epoch_or_another_instance_change_nothing() {
    let world = World::new().await;
    world.join("w1", Manner::Obedient, json!({"epoch": 2})).await;
    let sandbox = world.claim("a", json!({})).await;
    for (instance, epoch, expected) in
        [("first", 1, None), ("other", 2, None), ("first", 2, Some(Reason::Exited))]
    {
        let reports = vec![Report::new(sandbox.id.clone(), sandbox.uid, 2, ReportedState::Exited)];
        let reports = Reports::new(instance.parse().unwrap(), epoch.into(), reports);
        world.leader.fleet.reports("w1".parse().unwrap(), reports).await;
        pass(0).await;
        assert_eq!(world.reason("a"), expected);
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_second_instance_is_refused_until_the_first_is_silent() {
    let world = World::new().await;
    world.join("w1", Manner::Obedient, json!({"epoch": 9})).await;
    world.claim("a", json!({})).await;
    let first = world.worker("w1");
    world.join("w1", Manner::Obedient, json!({"instance": "second"})).await;
    pass(10).await;
    assert_eq!((world.worker("w1"), world.state("a")), (first.clone(), SandboxState::Running));
    pass(10).await;
    let second = world.worker("w1");
    assert!(second.uid != first.uid && second.status.ready && second.epoch == 1.into());
    assert_eq!(world.reason("a"), Some(Reason::WorkerRestarted));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_draining_worker_keeps_its_sandboxes_gets_no_new_ones_and_retires_when_empty() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("kept", json!({})).await;
    // The Planner offers this claim before it hears of the drain, so the Worker must hand it back.
    let drain = Operation::Drain { uid: None, within: None };
    let (_, racing) = futures::join!(world.operate("w1", drain), world.claim("racing", json!({})));
    pass(100).await;
    assert_eq!((racing.status.state, world.state("kept")), (SandboxState::Pending, SandboxState::Running));
    assert_eq!(world.worker("w1").status.state, WorkerState::Draining);
    world.release("kept").await;
    pass(5).await;
    assert_eq!(
        (world.worker("w1").status.state, world.state("racing")),
        (WorkerState::Retired, SandboxState::Pending)
    );
    world.operate("w1", Operation::Uncordon { uid: None }).await.unwrap();
    assert_eq!(world.state("racing"), SandboxState::Running);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_drain_deadline_ends_what_is_left() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({})).await;
    world.operate("w1", Operation::Drain { uid: None, within: Some(seconds(30)) }).await.unwrap();
    pass(29).await;
    assert_eq!(world.reason("a"), None);
    pass(1).await;
    assert_eq!(world.reason("a"), Some(Reason::Drained));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_worker_deleted_just_as_work_is_placed_loses_no_claim_and_returns_as_a_new_record() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    let first = world.worker("w1");
    world.claim("bound", json!({})).await;
    let delete = || world.operate("w1", Operation::Delete { uid: None, version: None });
    let (deleted, again, racing) = futures::join!(delete(), delete(), world.claim("racing", json!({})));
    assert_eq!((deleted.unwrap().status.sandboxes, again.unwrap_err().code), (0, ErrorCode::NotFound));
    assert_eq!(
        (world.reason("bound"), racing.status.state),
        (Some(Reason::WorkerDeleted), SandboxState::Pending)
    );
    pass(5).await;
    assert!(world.worker("w1").uid != first.uid && world.state("racing") == SandboxState::Running);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_worker_registered_ahead_gets_nothing_until_it_reports_and_keeps_its_record() {
    let world = World::new().await;
    let mut ahead = NewWorker::new("w1".parse().unwrap());
    ahead.epoch = Some(4.into());
    let registered = world.leader.fleet.register(ahead).await.unwrap();
    world.claim("a", json!({})).await;
    pass(600).await;
    assert_eq!((world.state("a"), world.worker("w1")), (SandboxState::Pending, registered.clone()));
    world.join_all(&["w1"]).await;
    pass(5).await;
    assert_eq!((world.sandbox("a").status.epoch, world.worker("w1").uid), (Some(4.into()), registered.uid));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_worker_that_shrinks_keeps_its_sandboxes_and_is_not_refilled() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    for id in ["a", "b", "c"] {
        world.claim(id, json!({})).await;
    }
    world
        .join(
            "w1",
            Manner::Obedient,
            json!({"capacity": {"cpu_millis": 1000, "memory_mib": 4096, "slots": 9}}),
        )
        .await;
    assert_eq!(world.worker("w1").status.capacity.cpu_millis, 1500);
    world.claim("d", json!({})).await;
    world.release("a").await;
    assert_eq!(
        (world.state("d"), world.worker("w1").status.capacity.cpu_millis),
        (SandboxState::Pending, 1000)
    );
    world.release("b").await;
    assert_eq!(world.state("d"), SandboxState::Running);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn retired_workers_that_are_powered_off_cast_no_suspicion_on_the_network() {
    let (world, retired) = (World::new().await, ["r1", "r2", "r3", "r4"]);
    world.join_all(&retired).await;
    world.join_all(&["w1"]).await;
    for id in retired {
        world.operate(id, Operation::Drain { uid: None, within: None }).await.unwrap();
        world.turn(id, Manner::Silent);
    }
    world.claim("a", json!({"ttl_seconds": 9000})).await;
    world.turn("w1", Manner::Silent);
    pass(301).await;
    assert_eq!(world.reason("a"), Some(Reason::WorkerLost));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_exit_that_rides_the_new_epochs_heartbeat_is_no_crash() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    let exited = world.claim("exited", json!({})).await;
    world.claim("died", json!({})).await;
    let mut exit = Report::new(exited.id, exited.uid, 2, ReportedState::Exited);
    exit.exit_code = Some(3);
    world.join("w1", Manner::Obedient, json!({"epoch": 2, "earlier_exits": [exit]})).await;
    assert_eq!(
        (world.sandbox("exited").status.exit_code, world.reason("died")),
        (Some(3), Some(Reason::WorkerRestarted))
    );
}
