use sandfleet_events::{ErrorCode, SandboxState, WorkerState};
use sandfleet_model::{LeaseChange, Operation};
use serde_json::json;

use crate::cloud::{Cloud, Reporting, group};
use crate::world::{Manner, pass};

#[tokio::test(flavor = "local", start_paused = true)]
async fn one_pending_claim_makes_one_machine_however_often_the_planner_looks_or_restarts() {
    for reporting in [Reporting::Truth, Reporting::Empty, Reporting::Nothing] {
        let mut cloud = Cloud::with(json!({"plan_interval": "1s"})).await;
        cloud.boot = 200;
        cloud.reporting = reporting;
        cloud.claim_all(0..1, json!({})).await;
        for _ in 0..6 {
            cloud.run(30).await;
            cloud.restart_after(1).await;
        }
        cloud.run(60).await;
        assert_eq!((cloud.created(), cloud.running()), (vec!["a"], 1));
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_burst_is_packed_into_one_decision_and_the_plan_says_why() {
    let mut cloud = Cloud::with(json!({"spare_machines": 1})).await;
    cloud.claim_all(0..3, json!({"cpu_millis": 1500})).await;
    cloud.claim_all(3..10, json!({})).await;
    pass(2).await;
    let plan = cloud.plan().await;
    assert_eq!((plan.desired, plan.create.len(), plan.waiting), (5, 5, 10));
    assert_eq!(plan.reason, "4 for waiting claims, 1 for spare_machines");
    cloud.run(1).await;
    assert_eq!(cloud.decisions[0].reason, "4 of group a for 10 waiting claims");
    assert_eq!(cloud.plan().await.create, []);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_minimum_and_both_maximums_hold_and_a_lower_maximum_ends_no_sandbox() {
    let groups = json!({"a": group(json!({"max_machines": 3, "priority": 1})), "b": group(json!({}))});
    let mut cloud = Cloud::with(
        json!({"min_machines": 2, "max_machines": 4, "expanders": ["priority"], "groups": groups}),
    )
    .await;
    cloud.run(600).await;
    assert_eq!(cloud.created(), ["a", "a"]);
    cloud.claim_all(0..17, json!({})).await;
    cloud.run(100).await;
    assert_eq!((cloud.created(), cloud.running()), (vec!["a", "a", "a", "b"], 16));
    assert!(cloud.warns("at max_machines").await);

    cloud.configure(json!({"max_machines": 3})).await.unwrap();
    cloud.run(300).await;
    assert_eq!((cloud.in_state(WorkerState::Cordoned), cloud.running()), (1, 16));
    cloud.release_all().await;
    cloud.run(600).await;
    assert_eq!((cloud.ids().len(), cloud.created().len()), (2, 4));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_spare_machine_is_replaced_once_it_is_used() {
    let mut cloud = Cloud::with(json!({"spare_machines": 2})).await;
    cloud.run(300).await;
    cloud.claim_all(0..3, json!({})).await;
    cloud.run(600).await;
    assert_eq!((cloud.count("SandboxWaiting"), cloud.created().len(), cloud.decided("cordon")), (0, 3, 0));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_caps_bind_both_placement_and_the_plan_and_a_paused_sandbox_keeps_its_room() {
    for (caps, claim) in [
        (json!({"max_sandboxes_per_machine": 2}), json!({})),
        (json!({"max_memory_percent": 50}), json!({"memory_mib": 1024})),
    ] {
        let mut cloud = Cloud::with(caps).await;
        cloud.claim_all(0..4, claim.clone()).await;
        cloud.run(60).await;
        assert_eq!((cloud.ids().len(), cloud.running()), (2, 4));
        cloud.change("s0", LeaseChange::PAUSE).await.unwrap();
        cloud.claim_all(4..5, claim.clone()).await;
        cloud.run(1).await;
        assert_eq!(cloud.state("s4"), SandboxState::Pending);
        cloud.claim_all(5..7, claim).await;
        cloud.configure(json!({"max_sandboxes_per_machine": null, "max_memory_percent": 100})).await.unwrap();
        pass(0).await;
        assert_eq!(cloud.running(), 6);
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn it_lifts_its_own_cordon_before_it_adds_a_machine_also_after_a_restart() {
    let mut cloud = Cloud::with(json!({"drain_grace": "10m"})).await;
    cloud.claim_all(0..1, json!({})).await;
    cloud.until(|cloud| cloud.running() == 1).await;
    cloud.release_all().await;
    cloud.until(|cloud| cloud.in_state(WorkerState::Cordoned) == 1).await;
    cloud.restart_after(5).await;
    cloud.run(5).await;
    cloud.claim_all(1..2, json!({})).await;
    cloud.run(2).await;
    assert_eq!((cloud.running(), cloud.created().len(), cloud.decided("uncordon")), (1, 1, 1));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_claim_that_nothing_could_ever_hold_is_refused_at_once() {
    let cloud = Cloud::with(
        json!({"max_memory_percent": 50, "groups": {"a": group(json!({"labels": {"gpu": "yes"}}))}}),
    )
    .await;
    let refusal = async |id, body| cloud.submit(id, body).await.err().map(|error| error.code);
    for body in [json!({"cpu_millis": 2001}), json!({"memory_mib": 2049}), json!({"selector": {"gpu": "no"}})]
    {
        assert_eq!(refusal("a", body).await, Some(ErrorCode::Invalid));
    }
    assert_eq!(cloud.count("SandboxClaimed"), 0);
    assert_eq!(refusal("a", json!({"selector": {"gpu": "yes"}})).await, None);
    cloud
        .join(
            "large",
            Manner::Obedient,
            json!({"capacity": {"cpu_millis": 9000, "memory_mib": 9000, "slots": 1}}),
        )
        .await;
    cloud.operate("large", Operation::Cordon { uid: None }).await.unwrap();
    assert_eq!(refusal("b", json!({"cpu_millis": 9000})).await, None);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn machines_that_are_less_than_their_group_promised_do_not_multiply() {
    for (truth, warning) in [
        (json!({"capacity": {"cpu_millis": 1900, "memory_mib": 4096, "slots": 64}}), "offer only 1.9 CPU"),
        (json!({"labels": {}}), "lack some of its labels"),
    ] {
        let mut cloud = Cloud::with(json!({"groups": {"a": group(json!({"labels": {"gpu": "yes"}}))}})).await;
        cloud.agent_says = truth;
        cloud.claim_all(0..1, json!({"cpu_millis": 2000, "selector": {"gpu": "yes"}})).await;
        cloud.run(800).await;
        assert_eq!(cloud.created().len(), 1);
        assert!(cloud.warns(warning).await, "{warning}");
    }
}

/// One claim of a minute every `pause` seconds.
async fn stream(cloud: &mut Cloud, numbers: std::ops::Range<u32>, pause: u64) {
    for number in numbers {
        cloud.claim_all(number..number + 1, json!({"ttl_seconds": 60})).await;
        cloud.run(pause).await;
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_steady_load_gives_a_steady_fleet_with_no_waiting_and_an_idle_pool_keeps_no_headroom() {
    let mut cloud = Cloud::with(json!({"headroom_window": "10m"})).await;
    stream(&mut cloud, 0..400, 4).await;
    let settled = (cloud.decisions.len(), cloud.count("SandboxWaiting"));
    stream(&mut cloud, 400..1000, 4).await;
    assert_eq!((cloud.decisions.len(), cloud.count("SandboxWaiting")), settled);
    assert!((4..=5).contains(&cloud.ids().len()), "{:?}", cloud.plan().await);
    assert!(cloud.until(|cloud| cloud.ids().is_empty()).await < 300);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn headroom_spares_a_rising_load_most_of_its_waiting() {
    let mut waited = Vec::new();
    for window in ["0s", "1h"] {
        let mut cloud = Cloud::with(json!({"headroom_window": window, "min_machines": 1})).await;
        cloud.run(60).await;
        for number in 0..100 {
            cloud.claim_all(number..number + 1, json!({})).await;
            cloud.run(5).await;
        }
        waited.push(cloud.count("SandboxWaiting"));
    }
    assert!(waited[0] > 50 && waited[1] < 15, "{waited:?}");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_long_leases_of_a_burst_share_one_of_its_new_machines() {
    let mut cloud = Cloud::with(json!({})).await;
    for number in 0..16 {
        cloud
            .claim_all(number..number + 1, json!({"ttl_seconds": if number % 4 == 3 { 9000 } else { 60 }}))
            .await;
    }
    cloud.run(400).await;
    assert_eq!((cloud.created().len(), cloud.ids().len(), cloud.running()), (4, 1, 4));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn headroom_for_large_claims_is_whole_machines_from_the_second_claim_on() {
    let mut cloud = Cloud::with(json!({"headroom_window": "6h", "min_machines": 1})).await;
    cloud.run(60).await;
    let large = json!({"cpu_millis": 1200});
    cloud.claim_all(0..1, large.clone()).await;
    cloud.run(60).await;
    assert_eq!(cloud.ids().len(), 1);
    for number in 1..12 {
        cloud.claim_all(number..number + 1, large.clone()).await;
        cloud.run(60).await;
    }
    assert_eq!((cloud.count("SandboxWaiting"), cloud.running()), (1, 12));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_empty_pool_keeps_its_headroom_between_rare_batches_and_not_after_a_lone_one() {
    for (batches, keeps_headroom) in [(1, false), (4, true)] {
        let mut cloud = Cloud::with(json!({"headroom_window": "6h", "min_machines": 1})).await;
        cloud.run(60).await;
        for batch in 0..batches {
            cloud.claim_all(2 * batch..2 * batch + 2, json!({"cpu_millis": 2000, "ttl_seconds": 60})).await;
            cloud.run(if batch + 1 < batches { 900 } else { 1800 }).await;
        }
        assert_eq!((cloud.running(), cloud.ids().len() > 1), (0, keeps_headroom));
        assert!(cloud.until(|cloud| cloud.ids().len() == 1).await < 1500);
    }
}
