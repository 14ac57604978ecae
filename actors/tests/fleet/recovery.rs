use futures::FutureExt;
use sandfleet_actors::LogError;
use sandfleet_events::agent::Order;
use sandfleet_events::{Algorithm, ErrorCode, Reason, Resources, SandboxState, WorkerState};
use sandfleet_model::{Operation, Settings};
use serde_json::json;

use crate::world::{Manner, World, key, pass, seconds};

#[tokio::test(flavor = "local", start_paused = true)]
async fn nothing_leaves_before_its_cause_is_committed() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.disk.is_open.send_replace(false);
    let mut answers = [json!({}), json!({"priority": 9})].map(|body| world.submit("a", body).boxed_local());
    for _ in 0..2 {
        assert!(answers.iter_mut().all(|answer| answer.now_or_never().is_none()));
        pass(3).await;
    }
    assert!(
        world.leader.view.sandbox(&key("a")).is_err() && world.agent("w1", |agent| agent.orders.is_empty())
    );
    // A caller that hangs up cancels nothing.
    drop(answers);
    world.disk.is_open.send_replace(true);
    pass(0).await;
    assert_eq!(world.state("a"), SandboxState::Running);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_deposed_leader_appends_nothing_orders_nothing_and_refuses_nothing() {
    for id in ["old", "new"] {
        let mut world = World::new().await;
        world.join_all(&["w1"]).await;
        world.claim("old", json!({})).await;
        let mut deposed = world.elect_another().await;
        world.claim("new", json!({})).await;
        assert_eq!(deposed.fleet.release(key(id)).await.unwrap_err().code, ErrorCode::NoLeader, "{id}");
        assert_eq!((&mut deposed.deposed).await, Ok(LogError::Fenced));
        pass(10).await;
        assert_eq!(world.count("SandboxEnded"), 0);
        assert!(
            world.agent("w1", |agent| agent.orders.iter().all(|order| matches!(order, Order::Start { .. })))
        );
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_new_leader_gives_every_worker_a_full_grace_and_then_reaps_what_fell_due() {
    let mut world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("long", json!({"ttl_seconds": 9000})).await;
    world.claim("short", json!({})).await;
    world.turn("w1", Manner::Silent);
    world.restart_after(3600).await;
    pass(14).await;
    assert!(world.worker("w1").status.ready);
    pass(280).await;
    assert_eq!((world.worker("w1").status.ready, world.state("long")), (false, SandboxState::Running));
    assert_eq!(world.reason("short"), Some(Reason::Expired));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_new_leader_keeps_a_cordon_and_sends_the_orders_that_were_never_confirmed() {
    let mut world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("released", json!({})).await;
    world.turn("w1", Manner::Deaf);
    world.release("released").await;
    world.claim("starting", json!({"env": {"KEY": "hunter2"}})).await;
    world.operate("w1", Operation::Cordon { uid: None }).await.unwrap();
    world.agent("w1", |agent| (agent.manner, agent.orders) = (Manner::Obedient, vec![]));
    world.restart_after(0).await;
    assert_eq!(
        (world.state("starting"), world.worker("w1").status.state),
        (SandboxState::Running, WorkerState::Cordoned)
    );
    let orders = world.agent("w1", |agent| agent.orders.clone());
    assert!(orders.iter().any(|order| matches!(order, Order::Stop(_))));
    assert!(
        orders
            .iter()
            .any(|order| matches!(order, Order::Start { spec, .. } if spec.env.expose()["KEY"] == "hunter2"))
    );
}

/// A log with an epoch rise, a deletion, a drain, a failed start and a queue.
async fn eventful() -> World {
    let world = World::with(|settings| settings.scheduler.algorithm = Algorithm::Binpack).await;
    world.join_all(&["restarts", "deleted", "drained"]).await;
    for number in 0..14 {
        world.claim(&format!("s{number}"), json!({})).await;
    }
    world.join("restarts", Manner::Obedient, json!({"epoch": 2})).await;
    world.operate("deleted", Operation::Delete { uid: None, version: None }).await.unwrap();
    world.operate("drained", Operation::Drain { uid: None, within: Some(seconds(0)) }).await.unwrap();
    world
        .join(
            "fails",
            Manner::FailsStarts,
            json!({"capacity": {"cpu_millis": 500, "memory_mib": 512, "slots": 1}}),
        )
        .await;
    world.claim("retried", json!({})).await;
    world
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn after_a_crash_at_any_event_the_next_leader_finishes_every_job_and_leaks_no_room() {
    let source = eventful().await;
    let jobs = ["WorkerEpochObserved", "WorkerDeleted", "SandboxRequeued", "SandboxWaiting", "SandboxEnded"];
    assert!(jobs.iter().all(|kind| source.count(kind) > 0));
    for (index, frames) in (1..).zip(source.every_prefix()) {
        let world = World::after(frames, Settings::default()).await;
        pass(0).await;
        let live = world.live_sandboxes();
        assert_eq!(world.count("WorkerDeleting"), world.count("WorkerDeleted"), "after event {index}");
        for worker in world.workers() {
            let bound: Vec<_> =
                live.iter().filter(|sandbox| sandbox.status.worker.as_ref() == Some(&worker.id)).collect();
            let size = bound.iter().fold(Resources::default(), |sum, sandbox| sum + sandbox.spec.size());
            let has_room =
                worker.status.ready && worker.status.state == WorkerState::Active && bound.len() < 4;
            let is_finished = worker.status.observed_epoch == worker.epoch
                && worker.status.allocated == size
                && bound.iter().all(|sandbox| sandbox.status.epoch == Some(worker.epoch))
                && (worker.status.drain_deadline.is_none() || bound.is_empty())
                && !(has_room
                    && worker.id.as_str() != "fails"
                    && live.iter().any(|sandbox| sandbox.status.worker.is_none()));
            assert!(is_finished, "after event {index}: {worker:?}");
        }
    }
}

#[test]
fn actors_that_are_thrown_away_before_their_first_turn_do_not_panic() {
    // tokio would catch the panic, but a server's hook ends the process.
    thread_local!(static PANICS: std::cell::Cell<u32> = const { std::cell::Cell::new(0) });
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        PANICS.set(PANICS.get() + 1);
        report(panic);
    }));
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let actors = tokio::task::LocalSet::new();
    let _world = actors.block_on(&runtime, async {
        let mut world = World::new().await;
        world.join_all(&["w1"]).await;
        world.claim("a", json!({})).await;
        (world.elect_another().await, world)
    });
    drop(actors);
    assert_eq!(PANICS.get(), 0);
}
