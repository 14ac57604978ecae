use futures::future::join_all;
use sandfleet_events::Algorithm;
use sandfleet_events::{ErrorCode, Reason, Resources, SandboxState};
use sandfleet_model::Operation;
use serde_json::json;

use crate::world::{Manner, World, pass};

fn counts(world: &World) -> Vec<u32> {
    let mut counts: Vec<_> = world.workers().iter().map(|worker| worker.status.sandboxes).collect();
    counts.sort_unstable();
    counts
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_burst_reserves_room_and_never_piles_onto_the_worker_that_looked_emptiest() {
    for (algorithm, expected) in [(Algorithm::Binpack, [0, 2, 4]), (Algorithm::Spread, [2, 2, 2])] {
        let world = World::with(|settings| settings.scheduler.algorithm = algorithm).await;
        world.join_all(&["w1", "w2", "w3"]).await;
        let burst = |numbers: std::ops::Range<u32>| {
            join_all(numbers.map(|number| world.submit(&format!("s{number}"), json!({}))))
        };
        burst(0..6).await;
        pass(0).await;
        assert_eq!(counts(&world), expected);
        burst(6..40).await;
        pass(0).await;
        assert_eq!((counts(&world), world.count("SandboxWaiting")), (vec![4, 4, 4], 28));
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_lone_claim_and_its_binding_share_one_commit() {
    let world = World::new().await;
    world.join("w1", Manner::Deaf, json!({})).await;
    world.claim("a", json!({})).await;
    let kinds: Vec<_> = world.frames().pop().unwrap().events.iter().map(|event| event.kind()).collect();
    assert_eq!(kinds, ["SandboxClaimed", "SandboxBound"]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn claims_wait_by_priority_then_age_across_a_restart_and_one_that_cannot_fit_blocks_no_other() {
    let mut world = World::new().await;
    world.claim("huge", json!({"priority": 100, "memory_mib": 9999})).await;
    for (id, priority) in [("low", 10), ("old", 50)] {
        world.claim(id, json!({"priority": priority, "cpu_millis": 2000})).await;
    }
    world.restart_after(1).await;
    for (id, priority) in [("young", 50), ("high", 90)] {
        world.claim(id, json!({"priority": priority, "cpu_millis": 2000})).await;
    }
    world.join_all(&["w1"]).await;
    for id in ["high", "old", "young", "low"] {
        assert_eq!(world.state(id), SandboxState::Running, "{id}");
        world.release(id).await;
    }
    assert_eq!(world.state("huge"), SandboxState::Pending);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_waiting_claim_says_why_as_the_fleet_changes() {
    let world = World::new().await;
    let body = json!({"selector": {"gpu": "yes"}, "cpu_millis": 3000});
    world.claim("a", body.clone()).await;
    let says = async |id, words: &str| {
        pass(1).await;
        let message = world.sandbox(id).status.message.unwrap();
        assert!(message.contains(words), "{message}");
    };
    says("a", "pool default has no workers").await;
    world.join("elsewhere", Manner::Obedient, json!({"pool": "other", "labels": {"gpu": "yes"}})).await;
    world.join_all(&["w1"]).await;
    says("a", "matches the selector").await;
    world.operate("w1", Operation::Cordon { uid: None }).await.unwrap();
    says("a", "not ready, cordoned").await;
    world.join("w2", Manner::Obedient, json!({"labels": {"gpu": "yes"}})).await;
    says("a", "large enough for 3 CPU and 512 MiB").await;
    let capacity = Resources::new(4000, 4096, 9);
    world.join("w3", Manner::Obedient, json!({"labels": {"gpu": "yes"}, "capacity": capacity})).await;
    assert_eq!(world.worker_of("a"), "w3");
    world.claim("b", body).await;
    says("b", "too full").await;
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_full_queue_refuses_only_claims_that_would_wait() {
    let world = World::with(|settings| settings.leases.max_waiting = 2).await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({"cpu_millis": 9000})).await;
    world.claim("b", json!({"pool": "other"})).await;
    assert_eq!(world.submit("c", json!({"cpu_millis": 9000})).await.unwrap_err().code, ErrorCode::Overloaded);
    assert_eq!(
        world.claim("c", json!({})).await.status.state,
        SandboxState::Running,
        "a refusal spends no id"
    );
    world.release("b").await;
    assert!(world.submit("d", json!({"cpu_millis": 9000})).await.is_ok());
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn work_past_the_doors_bound_is_refused_at_once() {
    let world = World::new().await;
    let answers = join_all(
        (0..9000)
            .map(|number| world.submit(&format!("s{number}"), json!({})))
            .map(tokio::task::unconstrained),
    );
    let answers = tokio::task::unconstrained(answers).await;
    let refused = answers
        .iter()
        .filter(|answer| answer.as_ref().is_err_and(|error| error.code == ErrorCode::Overloaded));
    let refused = refused.count();
    assert!(refused > 0);
    assert_eq!(world.count("SandboxClaimed"), 9000 - refused);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_worker_that_keeps_failing_is_set_aside_with_backoff_and_its_claims_go_elsewhere() {
    let world = World::with(|settings| settings.scheduler.algorithm = Algorithm::Binpack).await;
    let roomy = Resources::new(64_000, 64_000, 99);
    world.join("good", Manner::Obedient, json!({"capacity": roomy})).await;
    world.join("bad", Manner::FailsStarts, json!({})).await;
    let tries = || world.count("SandboxRequeued");
    let pause = || {
        world.worker("bad").status.set_aside_until.map(|until| until.since(world.now()).as_secs_f32().round())
    };
    for number in 0..10 {
        let sandbox = world.claim(&format!("s{number}"), json!({"ttl_seconds": 900})).await;
        assert_eq!(
            (sandbox.status.state, sandbox.status.worker.unwrap().as_str()),
            (SandboxState::Running, "good")
        );
    }
    assert_eq!((tries(), pause()), (3, Some(30.0)));
    pass(30).await;
    world.claim("probe", json!({})).await;
    assert_eq!((tries(), pause()), (4, Some(60.0)));
    world.turn("bad", Manner::Obedient);
    pass(60).await;
    world.claim("mended", json!({})).await;
    assert_eq!(world.worker_of("mended"), "bad");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_claim_crashes_when_no_other_worker_is_left_or_five_have_failed() {
    for (workers, tries) in [(1, 1), (7, 5)] {
        let world = World::new().await;
        for number in 0..workers {
            world.join(&format!("w{number}"), Manner::FailsStarts, json!({})).await;
        }
        let status = world.claim("a", json!({})).await.status;
        assert_eq!((status.reason, world.count("SandboxBound")), (Some(Reason::StartFailed), tries));
        assert!(status.message.unwrap().starts_with("the start failed on worker w"));
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_silent_start_is_never_tried_elsewhere() {
    let world = World::new().await;
    world.join("w1", Manner::Deaf, json!({})).await;
    world.claim("a", json!({})).await;
    world.join_all(&["w2"]).await;
    pass(300).await;
    assert_eq!((world.reason("a"), world.count("SandboxBound")), (Some(Reason::Expired), 1));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_largest_capacity_wraps_nothing() {
    let world = World::new().await;
    world.join("w1", Manner::Obedient, json!({"capacity": Resources::MAX})).await;
    let all = json!({"cpu_millis": Resources::MAX.cpu_millis, "memory_mib": Resources::MAX.memory_mib});
    join_all((0..6).map(|number| world.submit(&format!("s{number}"), all.clone()))).await;
    pass(0).await;
    assert_eq!(
        world.worker("w1").status.allocated,
        Resources::new(Resources::MAX.cpu_millis, Resources::MAX.memory_mib, 1)
    );
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_worker_that_beats_and_answers_no_start_is_set_aside() {
    let world = World::new().await;
    world.join("w1", Manner::Deaf, json!({})).await;
    world.claim("a", json!({})).await;
    pass(110).await;
    assert_eq!(world.count("WorkerSetAside"), 0);
    pass(15).await;
    assert_eq!(world.claim("b", json!({})).await.status.state, SandboxState::Pending);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn pools_are_bounded_and_one_with_nothing_in_it_stops_counting() {
    let world = World::new().await;
    let in_own_pool =
        |number: u32| world.submit(&format!("s{number}"), json!({"pool": format!("p{number}")}));
    assert!(join_all((0..1024).map(in_own_pool)).await.iter().all(Result::is_ok));
    assert_eq!(in_own_pool(1024).await.unwrap_err().code, ErrorCode::Overloaded);
    world.release("s7").await;
    assert!(in_own_pool(1024).await.is_ok());
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn leases_that_end_together_share_a_worker_and_a_renewal_moves_its_horizon() {
    let world = World::new().await;
    world.join_all(&["w1", "w2"]).await;
    let place = async |id, ttl: u32, cpu_millis: u32| {
        world.claim(id, json!({"ttl_seconds": ttl, "cpu_millis": cpu_millis})).await;
        world.worker_of(id)
    };
    let (brief, lasting) = (place("a", 600, 1500).await, place("b", 20_000, 1000).await);
    // Packing alone would put all of these on the fuller worker.
    assert_eq!([place("c", 20_000, 100).await, place("d", 30_000, 100).await], [lasting.clone(), lasting]);
    assert_eq!(place("e", 500, 100).await, brief);
    world.renew("a", 60_000).await.unwrap();
    assert_eq!(place("f", 50_000, 100).await, brief);
}
