use std::ops::Range;

use sandfleet_events::{LeaseRequest, SandboxState, TenantId, Timestamp};
use sandfleet_model::{Control, Gap, LeaseChange, UsageScope, View};
use serde_json::json;

use crate::hibernation::{HIBERNATE, with_sandbox};
use crate::world::{World, key, pass, seconds, template, through_bytes};

const RESUME: LeaseChange = LeaseChange::Resume(LeaseRequest::Default);

/// How many sandboxes, for how many seconds, and the gaps. Both the log and a snapshot must tell the same.
fn usage(world: &World) -> (u64, u64, Vec<Gap>) {
    let (replayed, loaded, always) = (View::default(), View::default(), Timestamp::MIN..Timestamp::MAX);
    replayed.meter_usage(always.clone());
    world.frames().into_iter().for_each(|frame| replayed.apply(0, frame).unwrap());
    loaded.load(through_bytes(&world.leader.view.snapshot()));
    loaded.meter_usage(always);
    let [replayed, loaded] = [replayed, loaded].map(|view| {
        let report = view.metered_usage(None, world.now()).unwrap();
        let sum = report.tenants[&TenantId::default()];
        let seconds = (sum.sandbox_hours * 3600.0).round();
        let running = view.metered_tally(world.now()).unwrap().show().items[0].used.running_seconds;
        assert_eq!(running.round(), seconds, "none of these sandboxes stays paused on its worker");
        (sum.sandboxes, seconds as u64, report.gaps)
    });
    assert_eq!(replayed, loaded);
    loaded
}

async fn with_two_sandboxes() -> World {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    for id in ["ends", "runs"] {
        world.claim(id, json!({"ttl_seconds": 9000})).await;
    }
    pass(100).await;
    world
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_backup_carries_usage_into_another_log_once_and_the_time_between_is_a_gap() {
    let old = with_two_sandboxes().await;
    old.release("ends").await;
    old.release("runs").await;
    pass(700).await;
    assert_eq!(usage(&old), (2, 200, vec![]));
    let (backup, mut new) = (old.leader.view.snapshot(), old.successor().await);
    for _ in 0..2 {
        new.restore(through_bytes(&backup), false).await.unwrap();
        let (sandboxes, seconds, gaps) = usage(&new);
        assert_eq!((sandboxes, seconds, gaps.len(), gaps[0].from), (2, 200, 1, Some(backup.head().at)));
    }
    let (mut vouched, testimony) =
        (old.successor().await, backup.last_known_state(&old.leader.view.leader().unwrap()));
    vouched.restore_with(backup, vec![testimony], false).await.unwrap();
    assert_eq!(usage(&vouched), (2, 200, vec![]), "the last leader knows that nothing came after it");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_restore_of_its_own_backup_makes_a_log_forget_no_usage_and_count_none_twice() {
    let mut world = with_two_sandboxes().await;
    let backup = world.leader.view.snapshot();
    world.claim("newer", json!({"ttl_seconds": 9000})).await;
    pass(100).await;
    world.release("ends").await;
    assert_eq!(usage(&world), (3, 500, vec![]));
    world.restore(through_bytes(&backup), true).await.unwrap();
    pass(100).await;
    assert_eq!(usage(&world), (3, 700, vec![]));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_time_that_a_sandbox_stood_frozen_in_an_outage_does_not_count() {
    let mut world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({"ttl_seconds": 100})).await;
    world.restart_after(500).await;
    world.renew("a", 100).await.unwrap();
    pass(30).await;
    assert_eq!(usage(&world), (1, 130, vec![]));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_backup_of_frames_that_its_own_log_has_lost_leaves_a_gap() {
    let whole = with_two_sandboxes().await;
    let kept = whole.every_prefix().pop().unwrap();
    let claimed_at = whole.claim("lost", json!({"ttl_seconds": 9000})).await.created_at;
    pass(100).await;
    whole.release("lost").await;
    let mut cut = World::after(kept, Default::default()).await;
    pass(300).await;
    cut.restore(through_bytes(&whole.leader.view.snapshot()), true).await.unwrap();
    let gaps = usage(&cut).2;
    assert!(gaps.len() == 1 && gaps[0].from <= Some(claimed_at), "{gaps:?}");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_sandbox_whose_machine_a_restore_finds_replaced_keeps_its_usage() {
    let old = with_two_sandboxes().await;
    let (backup, mut new) = (old.leader.view.snapshot(), old.successor().await);
    new.join("w1", crate::world::Manner::Obedient, json!({"instance": "another"})).await;
    new.restore(through_bytes(&backup), false).await.unwrap();
    assert_eq!(new.reason("runs"), Some(sandfleet_events::Reason::WorkerRestarted));
    let (sandboxes, seconds, _) = usage(&new);
    assert_eq!((sandboxes, seconds), (2, 200));
}

/// The sandbox `a` has had 100 s on `w1` and 50 s on `w2`, and has hibernated for 1,000 s since.
async fn with_hibernated_sandbox() -> World {
    let world = with_sandbox(json!({"ttl_seconds": 9000})).await;
    world.join_saving(&["w2"]).await;
    pass(100).await;
    world.leader.fleet.move_sandbox(key("a"), None).await.unwrap();
    pass(50).await;
    world.change("a", HIBERNATE).await.unwrap();
    pass(1000).await;
    world
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn each_stay_counts_and_hibernated_time_does_not_and_the_sandbox_counts_once() {
    let world = with_hibernated_sandbox().await;
    assert_eq!(usage(&world), (1, 150, vec![]));
    let trimmed = world.leader.view.snapshot();
    world.change("a", RESUME).await.unwrap();
    pass(30).await;
    assert_eq!(usage(&world), (1, 180, vec![]));
    world.change("a", HIBERNATE).await.unwrap();
    pass(500).await;
    world.release("a").await;
    pass(100).await;
    assert_eq!(usage(&world), (1, 180, vec![]));

    let since = |from: Timestamp| {
        let view = View::default();
        view.load(through_bytes(&trimmed));
        view.meter_usage(from..Timestamp::MAX);
        let later = world.frames().into_iter().filter(|frame| frame.first_index > trimmed.head().index);
        later.for_each(|frame| view.apply(0, frame).unwrap());
        let tenants = view.metered_usage(None, world.now()).unwrap().tenants;
        tenants
            .get(&TenantId::default())
            .map(|sum| (sum.sandboxes, (sum.sandbox_hours * 3600.0).round() as u64))
    };
    let ago = |count| world.now() - seconds(count);
    assert_eq!(
        [Timestamp::MIN, ago(700), ago(200), ago(50)].map(since),
        [Some((1, 180)), Some((1, 30)), Some((1, 0)), None]
    );
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_hibernated_sandbox_counts_once_however_often_a_restore_brings_it_back() {
    let old = with_hibernated_sandbox().await;
    let (backup, mut new) = (old.leader.view.snapshot(), old.successor().await);
    for _ in 0..2 {
        new.restore(through_bytes(&backup), true).await.unwrap();
        assert_eq!(new.state("a"), SandboxState::Paused);
        pass(100).await;
        new.release("a").await;
        let (sandboxes, seconds, _) = usage(&new);
        assert_eq!((sandboxes, seconds), (1, 150));
        // Its record is dropped meanwhile.
        pass(1000).await;
    }
}

/// Each row's key and figures, in whole seconds. The leader, a replay and a snapshot must tell the same.
fn rows(world: &World, by: &str, period: Range<Timestamp>) -> Vec<(String, [u64; 5])> {
    let scope = UsageScope { by: by.parse().unwrap(), ..UsageScope::default() };
    let (replayed, loaded) = (View::default(), View::default());
    replayed.meter_usage_by(period.clone(), scope.clone());
    world.frames().into_iter().for_each(|frame| replayed.apply(0, frame).unwrap());
    let summary = replayed.metered_tally(world.now()).unwrap().show();
    loaded.load(through_bytes(&world.leader.view.snapshot()));
    for view in [&loaded, &world.leader.view] {
        let (tally, rest) = view.tally_usage(period.clone(), scope.clone(), world.now());
        assert_eq!((tally.show(), rest), (summary.clone(), Vec::new()));
    }
    let rows = summary.items.into_iter();
    rows.map(|row| (row.key.unwrap_or_default(), row.used.columns().map(|figure| figure.round() as u64)))
        .collect()
}

const ALWAYS: Range<Timestamp> = Timestamp::MIN..Timestamp::MAX;

#[tokio::test(flavor = "local", start_paused = true)]
async fn paused_time_is_not_running_time_and_any_period_is_summed_exactly() {
    let claim = json!({"ttl_seconds": 900_000, "cpu_millis": 2, "memory_mib": 3, "labels": {"team": "web"}});
    let world = with_sandbox(claim).await;
    let began = world.now();
    pass(100).await;
    world.change("a", LeaseChange::PAUSE).await.unwrap();
    pass(10).await;
    world.change("a", RESUME).await.unwrap();
    world.claim("b", json!({"ttl_seconds": 20, "cpu_millis": 1, "memory_mib": 2})).await;
    pass(50).await;
    world.change("a", LeaseChange::PAUSE).await.unwrap();
    pass(20_961).await;
    assert_eq!(world.worker_of("a"), "");
    // Its checkpoint has 100 bytes, so these 20,971 s come to 2 MiB for one.
    let expected = [("web".to_owned(), [150, 300, 450, 20_971, 2]), (String::new(), [20, 20, 40, 0, 0])];
    assert_eq!(rows(&world, "label.team", ALWAYS), expected);
    world.change("a", RESUME).await.unwrap();
    pass(7).await;
    world.release("a").await;
    pass(100).await;
    assert_eq!(rows(&world, "tenant", ALWAYS), [("default".to_owned(), [177, 334, 511, 20_971, 2])]);
    let within = rows(&world, "label.team", began + seconds(97)..began + seconds(115));
    assert_eq!(within, [("web".to_owned(), [8, 16, 24, 10, 0]), (String::new(), [5, 5, 10, 0, 0])]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_tenants_own_template_counts_as_stored_until_it_is_deleted_also_through_a_restore() {
    let old = World::new().await;
    let mut own = template("own", "default", "image", json!({}));
    own.bytes = 3 << 20;
    let mut shared = own.clone();
    shared.tenant = None;
    for template in [own.clone(), shared] {
        old.control(Control::SaveTemplate(template)).await.unwrap();
    }
    pass(100).await;
    old.schedule(json!({})).await;
    let (backup, mut new) = (old.leader.view.snapshot(), old.successor().await);
    new.restore(through_bytes(&backup), false).await.unwrap();
    pass(50).await;
    new.control(Control::DeleteTemplate(own.key())).await.unwrap();
    pass(70).await;
    assert_eq!(rows(&new, "tenant", ALWAYS), [("default".to_owned(), [0, 0, 0, 0, 450])]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn hibernated_time_counts_once_however_often_a_restore_brings_the_sandbox_back() {
    let old = with_hibernated_sandbox().await;
    let (backup, mut new) = (old.leader.view.snapshot(), old.successor().await);
    for paused in [1100, 1200] {
        new.restore(through_bytes(&backup), true).await.unwrap();
        pass(100).await;
        new.release("a").await;
        assert_eq!(rows(&new, "tenant", ALWAYS)[0].1[3], paused);
        pass(1000).await;
    }
}
