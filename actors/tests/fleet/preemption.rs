use futures::future::join_all;
use sandfleet_events::{Reason, SandboxState};
use serde_json::json;

use crate::world::{Manner, World, pass};

/// Each worker has 2,000 thousandths of a CPU, and is filled with its sandboxes' (id, priority, CPU).
async fn filled(workers: &[&[(&str, u32, u32)]]) -> World {
    let world = World::new().await;
    for (number, sandboxes) in workers.iter().enumerate() {
        world.join_all(&[&format!("w{number}")]).await;
        for &(id, priority, cpu_millis) in *sandboxes {
            world.claim(id, json!({"priority": priority, "cpu_millis": cpu_millis})).await;
        }
    }
    world
}

fn preempted(world: &World) -> Vec<String> {
    let ended = world.events().into_iter().filter_map(|event| match event {
        sandfleet_events::Event::Sandbox(event) => event
            .change
            .ending()
            .filter(|ending| ending.reason == Reason::Preempted)
            .map(|_| event.sandbox.to_string()),
        _ => None,
    });
    let mut ids: Vec<_> = ended.collect();
    ids.sort();
    ids
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_lowest_and_then_the_fewest_go_and_only_if_the_claim_then_fits() {
    let cases: [(&[&[_]], u32, &[&str]); 7] = [
        (&[&[("a", 40, 1000), ("b", 10, 1000)]], 1000, &["b"]),
        (&[&[("a", 41, 2000)]], 500, &[]),
        (&[&[("a", 40, 2000)]], 500, &["a"]),
        (&[&[("a", 10, 1000), ("b", 45, 1000)]], 1500, &[]),
        (&[&[("a", 10, 500), ("b", 10, 500), ("c", 10, 1000)]], 1000, &["c"]),
        (&[&[("a", 10, 500), ("b", 20, 1500)]], 1500, &["b"]),
        (&[&[("a", 30, 2000)], &[("b", 20, 1000), ("c", 20, 1000)], &[("d", 20, 2000)]], 2000, &["d"]),
    ];
    for (workers, cpu_millis, victims) in cases {
        let world = filled(workers).await;
        world.schedule(json!({"preemption": {"service": true}})).await;
        let state = world.claim("new", json!({"cpu_millis": cpu_millis})).await.status.state;
        assert_eq!(preempted(&world), victims);
        assert_eq!(state == SandboxState::Running, !victims.is_empty(), "{workers:?}");
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn each_class_has_its_own_switch_and_a_waiting_claim_preempts_once_it_may() {
    let world = filled(&[&[("low", 10, 1000), ("high", 90, 1000)]]).await;
    world.schedule(json!({"preemption": {"service": true}})).await;
    world.claim("batch", json!({"class": "batch", "cpu_millis": 2000})).await;
    world.claim("small", json!({"class": "batch", "cpu_millis": 2000, "priority": 5})).await;
    world.schedule(json!({"preemption": {"batch": true, "service": false}})).await;
    world.claim("service", json!({"priority": 20})).await;
    pass(5).await;
    assert!(preempted(&world).is_empty());
    world.release("high").await;
    pass(2).await;
    assert_eq!(
        (preempted(&world), world.state("batch")),
        (vec!["low".into(), "service".into()], SandboxState::Running)
    );
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_burst_takes_no_more_victims_than_it_needs_and_no_waiting_claim_takes_their_room() {
    let world = filled(&[&[("a", 10, 1000), ("b", 11, 1000)]]).await;
    world.claim("waits", json!({"priority": 12})).await;
    world.schedule(json!({"preemption": {"service": true}})).await;
    join_all(["x", "y"].map(|id| world.submit(id, json!({})))).await;
    pass(2).await;
    assert_eq!(preempted(&world), ["a"]);
    assert_eq!(["x", "y", "b"].map(|id| world.state(id)), [SandboxState::Running; 3]);
    assert_eq!(world.state("waits"), SandboxState::Pending);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_claim_that_was_named_as_a_victim_before_it_was_bound_can_still_be_preempted() {
    let world = filled(&[&[("a", 10, 1000), ("b", 90, 1000)]]).await;
    world.schedule(json!({"preemption": {"service": true}})).await;
    let claim = |id, priority: u32| world.submit(id, json!({"priority": priority, "cpu_millis": 1000}));
    // The restart makes room for both, which the Planner has not heard when it names `middle` as a victim.
    let restart = world.join("w0", Manner::Obedient, json!({"epoch": 2}));
    futures::future::join(restart, join_all([claim("middle", 50), claim("high", 80)])).await;
    claim("later", 80).await.unwrap();
    pass(2).await;
    assert_eq!(["high", "later"].map(|id| world.state(id)), [SandboxState::Running; 2]);
    assert_eq!(world.reason("middle"), Some(Reason::Preempted));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_new_leader_finishes_a_preemption_from_any_point() {
    let world = filled(&[&[("a", 10, 1000), ("b", 10, 1000)]]).await;
    world.schedule(json!({"preemption": {"service": true}})).await;
    let before = world.events().len();
    world.claim("new", json!({"cpu_millis": 2000})).await;
    for prefix in world.every_prefix().into_iter().skip(before) {
        let world = World::after(prefix, Default::default()).await;
        world.join_all(&["w0"]).await;
        pass(3).await;
        assert_eq!(world.state("new"), SandboxState::Running);
    }
}
