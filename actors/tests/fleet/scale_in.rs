use sandfleet_events::executor::{Action, Machine, MachineState};
use sandfleet_events::{ErrorCode, NewWorker, Owner, SandboxState, WorkerState};
use sandfleet_model::{LeaseChange, Operation, Settings};
use serde_json::{Value, json};

use crate::cloud::{Cloud, Reporting};
use crate::world::{Manner, World, pass};

/// A pool whose machines are all empty from now on.
async fn idle(machines: u32, settings: Value) -> Cloud {
    let mut cloud = Cloud::with(settings).await;
    cloud.claim_all(0..machines, json!({"cpu_millis": 2000})).await;
    cloud.until(|cloud| cloud.running() == machines as usize).await;
    cloud.release_all().await;
    cloud
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_idle_machine_is_cordoned_retired_and_scaled_in_after_its_graces_and_never_returns() {
    let mut cloud =
        idle(1, json!({"empty_grace": "100s", "drain_grace": "40s", "plan_interval": "1s"})).await;
    let (id, uid) = (cloud.ids().remove(0), cloud.workers()[0].uid);
    assert!((100..103).contains(&cloud.until(|cloud| cloud.decided("cordon") == 1).await));
    assert_eq!(cloud.worker(&id).status.cordoned_by, Some(Owner::Planner));
    cloud.deletes = false;
    assert!((39..43).contains(&cloud.until(|cloud| cloud.decided("scale_in") == 1).await));
    let Action::ScaleIn { machine, uid: named, .. } = &cloud.decisions[2].action else { panic!() };
    assert_eq!((machine.to_string(), *named), (id.to_string(), Some(uid)));
    assert_eq!((cloud.worker(&id).status.state, cloud.plan().await.delete.len()), (WorkerState::Retired, 1));
    assert_eq!(
        cloud.operate(&id, Operation::Uncordon { uid: None }).await.unwrap_err().code,
        ErrorCode::Conflict
    );

    // The executor missed it, so it is said again.
    cloud.deletes = true;
    cloud.until(|cloud| cloud.workers().is_empty()).await;
    assert_eq!(cloud.decided("scale_in"), 2);
    cloud.restart_after(1).await;
    cloud.join(&id, Manner::Obedient, json!({})).await;
    assert!(cloud.leader.fleet.register(NewWorker::new(id.parse().unwrap())).await.is_err());
    assert_eq!(cloud.workers(), []);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn starting_running_and_paused_sandboxes_each_block_a_scale_in() {
    let mut cloud = idle(3, json!({})).await;
    cloud.claim_all(3..5, json!({"cpu_millis": 2000})).await;
    cloud.run(1).await;
    cloud.change("s4", LeaseChange::PAUSE).await.unwrap();
    cloud.ids().iter().for_each(|id| cloud.turn(id, Manner::Deaf));
    cloud.claim_all(5..6, json!({"cpu_millis": 2000})).await;
    cloud.configure(json!({"max_machines": 0, "budget_percent": 100})).await.unwrap();
    cloud.run(900).await;
    assert_eq!(
        ["s3", "s4", "s5"].map(|id| cloud.state(id)),
        [SandboxState::Running, SandboxState::Paused, SandboxState::Starting]
    );
    assert_eq!((cloud.decided("cordon"), cloud.decided("scale_in")), (3, 0));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn work_that_arrives_at_any_moment_of_a_scale_in_is_never_on_the_machine_that_goes() {
    let mut machines_made = std::collections::BTreeSet::new();
    for millis in (0..1500).step_by(125) {
        let mut cloud =
            idle(1, json!({"empty_grace": "0s", "drain_grace": "0s", "plan_interval": "250ms"})).await;
        // The agent's next heartbeat says that it is empty.
        cloud.join(&cloud.ids()[0], Manner::Obedient, json!({})).await;
        tokio::time::sleep(std::time::Duration::from_millis(millis)).await;
        cloud.claim_all(1..2, json!({})).await;
        cloud.run(40).await;
        assert_eq!((cloud.running(), cloud.ids()), (1, vec![cloud.worker_of("s1")]));
        machines_made.insert(cloud.created().len());
    }
    assert_eq!(Vec::from_iter(machines_made), [1, 2]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_operators_cordon_is_neither_lifted_nor_removed_and_a_drained_machine_goes() {
    let mut cloud = idle(2, json!({"drain_grace": "5m", "budget_percent": 100})).await;
    let ids = cloud.ids();
    cloud.operate(&ids[0], Operation::Cordon { uid: None }).await.unwrap();
    cloud.until(|cloud| cloud.in_state(WorkerState::Cordoned) == 2).await;
    cloud.operate(&ids[1], Operation::Cordon { uid: None }).await.unwrap();
    cloud.restart_after(1).await;
    cloud.claim_all(2..3, json!({})).await;
    cloud.run(900).await;
    assert_eq!((cloud.decided("uncordon"), cloud.decided("scale_in"), cloud.created().len()), (0, 0, 3));
    cloud.operate(&ids[0], Operation::Drain { uid: None, within: None }).await.unwrap();
    cloud.until(|cloud| !cloud.machines.contains_key(&ids[0])).await;
    assert_eq!((cloud.decided("drain"), cloud.decided("scale_in")), (1, 1));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_hand_started_worker_and_another_pools_are_never_touched() {
    let mut cloud = Cloud::with(json!({})).await;
    cloud.join("mine", Manner::Obedient, json!({"group": "a"})).await;
    cloud.boot = 0;
    cloud.join("theirs", Manner::Obedient, json!({"pool": "other", "group": "a"})).await;
    cloud.rent("theirs", "a", json!({"pool": "other"}));
    cloud.rent("stranger", "unknown", json!({}));
    cloud.rent("found", "a", json!({}));
    cloud.run(900).await;
    assert_eq!(
        (cloud.ids(), cloud.in_state(WorkerState::Active)),
        (vec!["stranger".into(), "theirs".into()], 3)
    );
    assert!(cloud.warns("machine theirs of pool other").await && cloud.warns("group unknown").await);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_budget_bounds_how_many_go_at_once() {
    let mut cloud = idle(20, json!({"budget_percent": 20, "drain_grace": "1m"})).await;
    let mut most = 0;
    while !cloud.ids().is_empty() {
        cloud.run(1).await;
        most = most.max(cloud.in_state(WorkerState::Cordoned));
    }
    assert_eq!((most, cloud.decided("scale_in")), (4, 20));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_missing_stale_or_empty_inventory_deletes_nothing_and_creates_nothing() {
    for (reporting, restarts, warning) in [
        (Reporting::Nothing, false, "over 5 minutes old"),
        (Reporting::Nothing, true, "no executor has reported"),
        (Reporting::Empty, false, "lacks machines"),
    ] {
        let mut cloud = idle(8, json!({"min_machines": 4, "empty_grace": "6m"})).await;
        cloud.reporting = reporting;
        if restarts {
            cloud.restart_after(1).await;
        }
        let before = cloud.decisions.len();
        cloud.run(1800).await;
        assert_eq!(cloud.decisions.len(), before);
        assert!(cloud.warns(warning).await, "{warning}");
        cloud.reporting = Reporting::Truth;
        cloud.until(|cloud| cloud.ids().len() == 4).await;
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn neither_a_leaders_long_absence_nor_a_partition_removes_or_replaces_a_machine() {
    let mut cloud = Cloud::with(json!({"min_machines": 6, "spare_machines": 2})).await;
    cloud.run(60).await;
    cloud.restart_after(3600).await;
    cloud.run(60).await;
    cloud.ids().iter().for_each(|id| cloud.turn(id, Manner::Silent));
    cloud.run(1800).await;
    assert!(cloud.warns("network is suspect").await);
    cloud.ids().iter().for_each(|id| cloud.turn(id, Manner::Obedient));
    cloud.run(600).await;
    assert_eq!((cloud.created().len(), cloud.decided("cordon"), cloud.count("WorkerLost")), (6, 0, 0));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn after_a_crash_at_any_event_the_next_leader_finishes_the_scale_in() {
    let mut source = idle(1, json!({})).await;
    let id = source.ids().remove(0);
    source.run(120).await;
    assert_eq!(source.count("PoolMachineGone"), 1);
    let first = source.events().iter().position(|event| event.kind() == "SandboxEnded").unwrap();
    for frames in source.every_prefix().into_iter().skip(first) {
        let mut cloud = Cloud::of(World::after(frames, Settings::default()).await);
        cloud.boot = 0;
        cloud.rent(&id, "a", json!({}));
        cloud.run(420).await;
        assert_eq!((cloud.ids().len(), cloud.workers().len(), cloud.plan().await.machines.len()), (0, 0, 0));
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_pool_that_loses_its_groups_gets_its_cordoned_machines_back() {
    let mut cloud = idle(1, json!({"drain_grace": "5m"})).await;
    cloud.until(|cloud| cloud.in_state(WorkerState::Cordoned) == 1).await;
    cloud.configure(json!({"groups": {}})).await.unwrap();
    cloud.run(900).await;
    assert_eq!((cloud.in_state(WorkerState::Active), cloud.decided("scale_in")), (1, 0));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_inventory_for_a_pool_with_no_groups_changes_nothing() {
    let mut cloud = Cloud::with(json!({})).await;
    cloud.join("w1", Manner::Obedient, json!({"pool": "plain"})).await;
    let before = cloud.events().len();
    cloud
        .report(
            "plain",
            vec![Machine::new("w1".parse().unwrap(), "a".parse().unwrap(), MachineState::Failed)],
        )
        .await;
    pass(900).await;
    assert_eq!(cloud.events().len(), before);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_occupied_machine_never_holds_the_empty_ones_up_as_the_maximum_falls_and_rises() {
    let mut cloud = idle(5, json!({"empty_grace": "1h"})).await;
    cloud.claim_all(5..7, json!({"cpu_millis": 2000})).await;
    cloud.configure(json!({"max_machines": 1})).await.unwrap();
    cloud.run(120).await;
    assert_eq!((cloud.ids().len(), cloud.in_state(WorkerState::Cordoned)), (2, 1));
    cloud.configure(json!({"max_machines": 5})).await.unwrap();
    cloud.run(2).await;
    assert_eq!((cloud.running(), cloud.in_state(WorkerState::Active)), (2, 2));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn listed_machines_that_never_register_go_one_budget_at_a_time() {
    let mut cloud = Cloud::with(json!({"drain_grace": "1m"})).await;
    cloud.boot = 86_400;
    (0..50).for_each(|number| cloud.rent(&format!("m{number}"), "a", json!({})));
    cloud.until(|cloud| cloud.decided("scale_in") > 0).await;
    cloud.run(55).await;
    assert_eq!(cloud.decided("scale_in"), 10);
    cloud.until(|cloud| cloud.ids().is_empty()).await;
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_machine_that_has_gone_is_replaced_even_if_its_workers_record_was_never_heard() {
    let mut cloud = Cloud::with(json!({"min_machines": 1, "max_machines": 1})).await;
    cloud.until(|cloud| cloud.in_state(WorkerState::Active) == 1).await;
    cloud.run(20).await;
    let id = cloud.ids().remove(0);
    cloud.destroy(&id);
    // A leader that dies in the middle of a first heartbeat leaves the same record.
    cloud.operate(&id, Operation::Delete { uid: None, version: None }).await.unwrap();
    cloud.leader.fleet.register(NewWorker::new(id.parse().unwrap())).await.unwrap();
    cloud.run(300).await;
    let workers = cloud.workers();
    assert_eq!(workers.iter().map(|worker| worker.id.to_string()).collect::<Vec<_>>(), cloud.ids());
    assert!(workers.len() == 1 && workers[0].status.ready && workers[0].id.as_str() != id);
}
