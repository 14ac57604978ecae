//! The checker must be able to fail: each test spoils a good log in one way.

use sandfleet_events::frame::{FrameBuilder, Head};
use sandfleet_events::{Event, Owner, SandboxChange, WorkerChange};
use sandfleet_model::{Checker, Operation};
use serde_json::json;

use crate::cloud::Cloud;
use crate::warm::warm_world;
use crate::world::{Manner, World, pass};

/// What the checker says once `spoil` has changed the log at its first event of this `kind`.
async fn verdict(kind: &str, spoil: impl FnOnce(&mut Vec<Event>, usize)) -> String {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({})).await;
    world.join("w1", Manner::Obedient, json!({"epoch": 2})).await;
    verdict_on(&world, kind, spoil)
}

fn verdict_on(world: &World, kind: &str, spoil: impl FnOnce(&mut Vec<Event>, usize)) -> String {
    let mut events = world.events();
    let position = events.iter().position(|event| event.kind() == kind).unwrap();
    spoil(&mut events, position);
    let mut builder = FrameBuilder::default();
    events.into_iter().for_each(|event| builder.push(event));
    Checker::default().check(&builder.finish(&Head::default(), 1, world.now()).0).unwrap_err().rule
}

fn of_worker(events: &[Event], change: WorkerChange) -> Event {
    let Some(Event::Worker(event)) = events.iter().find(|event| matches!(event, Event::Worker(_))) else {
        panic!()
    };
    Event::Worker(sandfleet_events::WorkerEvent { change, ..event.clone() })
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_second_binding_or_one_past_the_capacity_is_caught() {
    let twice = verdict("SandboxBound", |events, at| {
        let Event::Sandbox(mut again) = events[at].clone() else { panic!() };
        again.version += 1;
        events.insert(at + 1, again.into());
    });
    assert_eq!(twice.await, "SandboxBound: a sandbox is bound to at most one worker");
    let too_large = verdict("SandboxBound", |events, at| {
        if let Event::Sandbox(event) = &mut events[at]
            && let SandboxChange::Bound { size, .. } = &mut event.change
        {
            size.cpu_millis = 2001;
        }
    });
    assert_eq!(too_large.await, "SandboxBound: a worker is never given more than its capacity");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_falling_epoch_or_one_observed_too_early_is_caught() {
    let falls = verdict("WorkerEpochRaised", |events, at| {
        events[at] = of_worker(events, WorkerChange::EpochRaised { epoch: 0.into() })
    });
    assert_eq!(falls.await, "WorkerEpochRaised: an epoch only rises");
    let early = verdict("SandboxCrashed", |events, at| events.swap(at, at + 1));
    assert_eq!(early.await, "WorkerEpochObserved: an epoch is observed only when no earlier binding is left");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_binding_on_a_cordoned_worker_or_the_retiring_of_a_busy_one_is_caught() {
    let cordoned = verdict("SandboxBound", |events, at| {
        events.insert(at, of_worker(events, WorkerChange::Cordoned { by: Default::default(), reason: None }))
    });
    assert_eq!(cordoned.await, "SandboxBound: only a ready, active worker is given a sandbox");
    let busy = verdict("SandboxStarted", |events, at| {
        let steps = [WorkerChange::Draining { deadline: None }, WorkerChange::Retired {}]
            .map(|change| of_worker(events, change));
        events.splice(at..at, steps);
    });
    assert_eq!(busy.await, "WorkerRetired: only an empty, cordoned worker retires");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_writer_that_was_never_elected_is_caught() {
    let unelected = verdict("LeaderElected", |events, at| drop(events.remove(at)));
    assert_eq!(unelected.await, "a term has one writer, and begins with its election");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_scale_in_that_is_early_foreign_or_undone_is_caught() {
    let mut cloud = Cloud::with(json!({})).await;
    cloud.claim("a", json!({"ttl_seconds": 10})).await;
    cloud.run(200).await;
    let early = verdict_on(&cloud, "WorkerRetired", |events, at| drop(events.remove(at)));
    assert_eq!(early, "PoolScaledIn: a scale_in follows its worker's retiring and tombstone");
    let foreign = verdict_on(&cloud, "PoolScaledOut", |events, at| drop(events.remove(at)));
    assert_eq!(foreign, "PoolScaledIn: a scale_in names a machine of its pool");
    let reused = verdict_on(&cloud, "PoolScaledOut", |events, at| events.push(events[at].clone()));
    assert_eq!(reused, "PoolScaledOut: the planner never reuses an id");
    let returns = verdict_on(&cloud, "WorkerRegistered", |events, at| events.push(events[at].clone()));
    assert_eq!(returns, "WorkerRegistered: a machine that was scaled in never returns");
    let overruled = verdict_on(&cloud, "WorkerCordoned", |events, at| {
        events[at] = of_worker(events, WorkerChange::Cordoned { by: Owner::Operator, reason: None });
        events[at + 1] = of_worker(events, WorkerChange::Uncordoned { by: Owner::Planner, reason: None });
    });
    assert_eq!(overruled, "WorkerUncordoned: the planner leaves an operator's cordon alone");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn warm_sandboxes_past_the_capacity_on_a_closed_worker_or_on_one_that_retires_are_caught() {
    let world = warm_world(&["w1"], 4).await;
    world.claim("a", json!({})).await;
    world.release("a").await;
    world.operate("w1", Operation::Drain { uid: None, within: None }).await.unwrap();
    pass(6).await;
    let kept_on = verdict_on(&world, "SandboxBound", |events, at| drop(events.remove(at - 1)));
    assert_eq!(kept_on, "SandboxBound: a worker is never given more than its capacity");
    let cordoned = verdict_on(&world, "WorkerWarmShared", |events, at| {
        events.insert(at, of_worker(events, WorkerChange::Cordoned { by: Owner::Operator, reason: None }))
    });
    assert_eq!(cordoned, "WorkerWarmShared: only a ready, active worker keeps sandboxes warm");
    let early = verdict_on(&world, "WorkerWarmCleared", |events, at| events.swap(at - 1, at));
    assert_eq!(early, "WorkerWarmCleared: a worker is cleared only once its shares are withdrawn");
    let unreported = verdict_on(&world, "WorkerWarmCleared", |events, at| drop(events.remove(at)));
    assert_eq!(unreported, "WorkerRetired: a worker goes only once its agent has reported no warm sandbox");
}
