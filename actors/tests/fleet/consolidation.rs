//! The planner moves sandboxes to save machines and to replace them, and adds machines for those that need room.

use sandfleet_events::{LeaseRequest, PoolId, SandboxState, SaveFailureCause, Standing, WorkerState};
use sandfleet_model::{LeaseChange, Operation};
use serde_json::{Value, json};

use crate::cloud::{Cloud, overlaid};
use crate::world::{Manner, Saving, able, pass, saving};

async fn saving_cloud(changes: Value) -> Cloud {
    let mut cloud = Cloud::with(changes).await;
    cloud.agent_says = saving(1);
    cloud
}

/// Fills one machine after another with four claims of each body, and gives the machines.
async fn fill(cloud: &mut Cloud, bodies: &[Value]) -> Vec<String> {
    let mut machines = Vec::new();
    for (first, body) in (0..).step_by(4).zip(bodies) {
        cloud.claim_all(first..first + 4, body.clone()).await;
        cloud.until(|cloud| cloud.running() == first as usize + 4).await;
        machines.push(cloud.worker_of(&format!("s{first}")));
    }
    machines
}

async fn release(cloud: &Cloud, numbers: &[u32]) {
    for number in numbers {
        cloud.release(&format!("s{number}")).await;
    }
}

/// The first machine is left with `s0`, and the second with `s4` and `s5`.
async fn fragment(cloud: &mut Cloud, bodies: [Value; 2]) -> Vec<String> {
    let machines = fill(cloud, &bodies).await;
    release(cloud, &[1, 2, 3, 6, 7]).await;
    machines
}

fn moves(cloud: &Cloud) -> Vec<u32> {
    let mut sandboxes = cloud.live_sandboxes();
    sandboxes.sort_by(|a, b| a.id.cmp(&b.id));
    sandboxes.iter().map(|sandbox| sandbox.status.moves).collect()
}

async fn drain(cloud: &Cloud, machine: &str) {
    cloud.operate(machine, Operation::Drain { uid: None, within: None }).await.unwrap();
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_machine_with_the_least_to_move_is_emptied_and_removed_and_the_log_says_why() {
    let mut cloud = saving_cloud(json!({})).await;
    let machines = fragment(&mut cloud, [json!({}), json!({})]).await;
    assert!(cloud.until(|cloud| cloud.ids() == machines[1..]).await < 60);
    assert_eq!((moves(&cloud), cloud.running(), cloud.created().len()), (vec![1, 0, 0], 3, 2));
    let cordon = cloud.decisions.iter().find(|decision| decision.kind() == "cordon").unwrap();
    assert!(cordon.reason.starts_with("its 1 sandbox fits on other machines: the moves take about"));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn nothing_moves_that_may_not_or_cannot_or_would_save_no_machine() {
    for (settings, agent, claim) in [
        (json!({"consolidate": false}), saving(1), json!({})),
        (json!({"min_machines": 2}), saving(1), json!({})),
        (json!({}), json!({}), json!({})),
        (json!({}), saving(1), json!({"movable": false})),
        (json!({}), saving(1), json!({"ttl_seconds": 120})),
    ] {
        let mut cloud = Cloud::with(settings.clone()).await;
        cloud.agent_says = agent;
        fragment(&mut cloud, [claim.clone(), claim.clone()]).await;
        cloud.run(60).await;
        let found = (cloud.count("SandboxSaveStarted"), cloud.decided("cordon"), cloud.running());
        assert_eq!(found, (0, 0, 3), "{settings} {claim}");
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn no_machine_is_emptied_onto_workers_that_could_not_restore_its_memory() {
    let mut cloud = saving_cloud(json!({})).await;
    fill(&mut cloud, &[json!({})]).await;
    cloud.agent_says = saving(2);
    cloud.claim_all(4..5, json!({})).await;
    cloud.until(|cloud| cloud.running() == 5).await;
    release(&cloud, &[1, 2, 3]).await;
    cloud.run(60).await;
    assert_eq!((cloud.decided("cordon"), cloud.ids().len()), (0, 2));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn sandboxes_that_cannot_move_are_placed_together_and_the_others_come_to_them() {
    let mut cloud = saving_cloud(json!({})).await;
    let machines = fragment(&mut cloud, [json!({"movable": false}), json!({})]).await;
    cloud.claim_all(8..9, json!({"movable": false})).await;
    assert!(cloud.until(|cloud| cloud.ids() == machines[..1]).await < 60);
    assert_eq!((moves(&cloud), cloud.running()), (vec![0, 1, 1, 0], 4));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_sandbox_that_has_just_moved_is_left_in_peace() {
    let mut cloud = saving_cloud(json!({})).await;
    let machines = fill(&mut cloud, &[json!({}), json!({}), json!({"movable": false})]).await;
    release(&cloud, &[1, 2, 3, 6, 7]).await;
    cloud.until(|cloud| cloud.ids().len() == 2).await;
    release(&cloud, &[4, 5, 8]).await;
    let waited = cloud.until(|cloud| cloud.ids() == machines[2..]).await;
    assert!((1700..1900).contains(&waited), "{waited}");
    assert_eq!(cloud.sandbox("s0").status.moves, 2);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_machine_that_is_being_emptied_is_taken_back_before_one_is_added() {
    let mut cloud = saving_cloud(json!({})).await;
    let machines = fragment(&mut cloud, [json!({}), json!({})]).await;
    cloud.agent(&machines[0], |agent| agent.saves = Saving::Hangs);
    cloud.until(|cloud| cloud.count("SandboxSaveStarted") == 1).await;
    let plan = cloud.plan().await;
    assert_eq!((plan.desired, plan.machines[0].standing), (1, Standing::Resting));
    assert_eq!(plan.machines[0].reason, "its sandboxes fit on other machines, and are moving there");
    cloud.claim_all(8..11, json!({})).await;
    cloud.run(2).await;
    assert_eq!((cloud.running(), cloud.created().len(), cloud.decided("uncordon")), (6, 2, 1));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_machine_whose_sandbox_is_never_quiet_serves_again_and_is_left_alone() {
    let mut cloud = saving_cloud(json!({})).await;
    let machines = fragment(&mut cloud, [json!({}), json!({"movable": false})]).await;
    cloud.agent(&machines[0], |agent| agent.saves = Saving::Fails(SaveFailureCause::Busy));
    assert!(cloud.until(|cloud| cloud.decided("uncordon") == 1).await < 400);
    let tries = cloud.count("SandboxSaveStarted");
    cloud.run(900).await;
    assert_eq!((cloud.count("SandboxSaveStarted"), cloud.in_state(WorkerState::Active)), (tries, 2));
    assert_eq!((moves(&cloud), cloud.running()), (vec![0, 0, 0], 3));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_neighbours_of_a_sandbox_that_has_failed_to_move_stay_while_it_tries_again() {
    let mut cloud = saving_cloud(json!({})).await;
    let machines = fragment(&mut cloud, [json!({}), json!({"movable": false})]).await;
    cloud.agent(&machines[0], |agent| agent.saves = Saving::Fails(SaveFailureCause::Busy));
    cloud.until(|cloud| cloud.decided("uncordon") == 1).await;
    cloud.claim_all(8..10, json!({})).await;
    cloud.run(1).await;
    assert_eq!([cloud.worker_of("s9"), cloud.worker_of("s8")], *machines);
    release(&cloud, &[8]).await;

    let tries = cloud.count("SandboxSaveStarted");
    cloud.agent(&machines[0], |agent| agent.saves = Saving::Hangs);
    cloud.until(|cloud| cloud.count("SandboxSaveStarted") > tries).await;
    cloud.run(30).await;
    assert_eq!(cloud.count("SandboxSaveStarted"), tries + 1);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_move_that_waits_for_its_image_is_called_off_once_it_could_not_begin() {
    for change in ["none", "placement pauses", "the target closes", "the source is taken back"] {
        let mut cloud = Cloud::with(json!({})).await;
        cloud.agent_says = overlaid(able(), saving(1));
        cloud.save("image", json!({})).await;
        let machines = fragment(&mut cloud, [json!({"template": "t"}), json!({"movable": false})]).await;
        cloud.turn(&machines[1], Manner::FetchesImages);
        cloud.until(|cloud| cloud.decided("cordon") == 1).await;
        cloud.run(2).await;
        match change {
            "placement pauses" => cloud.schedule(json!({"pause_placement": true})).await,
            "the target closes" => {
                drop(cloud.operate(&machines[1], Operation::Cordon { uid: None }).await.unwrap())
            }
            "the source is taken back" => cloud.configure(json!({"consolidate": false})).await.unwrap(),
            _ => {}
        }
        cloud.run(2).await;
        cloud.turn(&machines[1], Manner::Obedient);
        cloud.run(15).await;
        let expected = (usize::from(change == "none"), 3);
        assert_eq!((cloud.count("SandboxSaveStarted"), cloud.running()), expected, "{change}");
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn sandboxes_with_nowhere_to_go_hold_up_none_of_another_size_or_platform() {
    let cloud = saving_cloud(json!({"groups": {}})).await;
    for (worker, features) in [("w1", 1), ("w2", 2)] {
        cloud.join(worker, Manner::Obedient, saving(features)).await;
        for size in [1000, 500] {
            cloud.claim(&format!("{worker}-{size}"), json!({"cpu_millis": size})).await;
        }
        drain(&cloud, worker).await;
    }
    let capacity = json!({"capacity": {"cpu_millis": 500, "memory_mib": 4096, "slots": 10}});
    cloud.join("w3", Manner::Obedient, overlaid(saving(2), capacity)).await;
    pass(2).await;
    assert_eq!((moves(&cloud), cloud.worker_of("w2-500")), (vec![0, 0, 0, 1], "w3".to_owned()));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_new_leader_finishes_what_the_last_began() {
    let mut cloud = saving_cloud(json!({})).await;
    let machines = fragment(&mut cloud, [json!({}), json!({"movable": false})]).await;
    cloud.agent(&machines[0], |agent| agent.saves = Saving::Hangs);
    cloud.until(|cloud| cloud.count("SandboxSaveStarted") == 1).await;
    cloud.restart_after(1).await;
    cloud.agent(&machines[0], |agent| agent.saves = Saving::Stores);
    cloud.until(|cloud| cloud.ids() == machines[1..]).await;
    assert_eq!((moves(&cloud), cloud.running(), cloud.created().len()), (vec![1, 0, 0], 3, 2));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_roll_and_the_maximum_age_move_each_sandbox_once_and_wait_for_no_lease() {
    for age in [None, Some("10m")] {
        let mut cloud = saving_cloud(json!({"max_machine_age": age, "consolidate": false})).await;
        let old = fill(&mut cloud, &[json!({}), json!({})]).await;
        if age.is_none() {
            cloud.leader.fleet.roll(PoolId::default()).await.unwrap();
        }
        let took = cloud.until(|cloud| old.iter().all(|id| !cloud.machines.contains_key(id))).await;
        assert!(took < 200 + age.map_or(0, |_| 600), "{took}");
        assert_eq!((moves(&cloud), cloud.running(), cloud.created().len()), (vec![1; 8], 8, 4));
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_drain_adds_a_machine_only_for_sandboxes_that_can_move_and_lack_room() {
    for (claim, created, moved) in [(json!({}), 2, 1), (json!({"movable": false}), 1, 0)] {
        let mut cloud = saving_cloud(json!({})).await;
        let machines = fill(&mut cloud, &[claim]).await;
        drain(&cloud, &machines[0]).await;
        cloud.run(100).await;
        assert_eq!((cloud.created().len(), moves(&cloud), cloud.ids().len()), (created, vec![moved; 4], 1));
    }
    let mut cloud = saving_cloud(json!({"consolidate": false})).await;
    let machines = fragment(&mut cloud, [json!({}), json!({})]).await;
    drain(&cloud, &machines[1]).await;
    cloud.run(100).await;
    assert_eq!((cloud.created().len(), moves(&cloud)), (2, vec![0, 1, 1]));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_waiting_resume_adds_a_machine_and_no_more_if_that_cannot_restore_it() {
    for (features, state) in [(1, SandboxState::Running), (2, SandboxState::Pending)] {
        let mut cloud = saving_cloud(json!({})).await;
        cloud.claim_all(0..1, json!({})).await;
        cloud.until(|cloud| cloud.running() == 1).await;
        cloud.change("s0", LeaseChange::PAUSE).await.unwrap();
        cloud.until(|cloud| cloud.ids().is_empty()).await;
        cloud.agent_says = saving(features);
        cloud.change("s0", LeaseChange::Resume(LeaseRequest::new(None, None))).await.unwrap();
        cloud.run(200).await;
        assert_eq!((cloud.created().len(), cloud.state("s0")), (2, state));
        assert_eq!(cloud.warns("can restore them").await, state == SandboxState::Pending);
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn saved_sandboxes_give_their_room_to_claims_and_cause_no_machine() {
    let mut cloud = saving_cloud(json!({})).await;
    fill(&mut cloud, &[json!({})]).await;
    for number in 0..4 {
        cloud.change(&format!("s{number}"), LeaseChange::PAUSE).await.unwrap();
    }
    cloud.run(1).await;
    cloud.claim_all(4..8, json!({})).await;
    cloud.run(20).await;
    assert_eq!((cloud.created().len(), cloud.running()), (1, 4));
}
