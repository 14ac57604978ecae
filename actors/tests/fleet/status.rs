//! Starts that wait for an image, and sandboxes that hit a limit.

use sandfleet_events::agent::{Report, ReportedState, Reports};
use sandfleet_events::{Reason, SandboxState};
use serde_json::json;

use crate::world::{Manner, World, able, pass, seconds};

async fn fetching() -> World {
    let world = World::new().await;
    world.save("large", json!({})).await;
    world.join("w1", Manner::FetchesImages, able()).await;
    world
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn minutes_spent_on_an_image_cost_neither_the_ttl_nor_the_workers_standing() {
    let mut world = fetching().await;
    world.claim("a", json!({"template": "t", "ttl_seconds": 5})).await;
    pass(200).await;
    world.restart_after(5).await;
    pass(100).await;
    let waiting = world.sandbox("a").status;
    assert!(waiting.state == SandboxState::Starting && waiting.message.unwrap().contains("its image"));

    world.turn("w1", Manner::Obedient);
    pass(3).await;
    let status = world.sandbox("a").status;
    assert_eq!((status.state, status.confirmed, status.message), (SandboxState::Running, true, None));
    assert!((world.now()..world.now() + seconds(5)).contains(&status.deadline.unwrap()));
    assert_eq!(world.count("WorkerSetAside"), 0);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_wait_for_an_image_has_an_end_and_moves_no_shutdown_time() {
    let world = fetching().await;
    world.claim("a", json!({"template": "t", "ttl_seconds": 5})).await;
    world.claim("b", json!({"template": "t", "shutdown_time": world.now() + seconds(20)})).await;
    pass(21).await;
    assert_eq!((world.reason("a"), world.reason("b")), (None, Some(Reason::Expired)));
    pass(15 * 60 + 10).await;
    assert_eq!(world.reason("a"), Some(Reason::Expired));
}

async fn report_strain(world: &World, strain: Option<String>) {
    let sandbox = world.sandbox("a");
    let mut report = Report::new(sandbox.id, sandbox.uid, 2, ReportedState::Running);
    report.strain = strain;
    let reports = Reports::new("first".parse().unwrap(), 1.into(), vec![report]);
    world.leader.fleet.reports("w1".parse().unwrap(), reports).await;
    pass(1).await;
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_strain_shows_in_the_status_and_one_that_keeps_changing_is_seldom_logged() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({"ttl_seconds": 3600})).await;
    for strain in [Some("its disk is full".to_owned()), None] {
        report_strain(&world, strain.clone()).await;
        let status = world.sandbox("a").status;
        assert_eq!((status.state, status.confirmed, status.message), (SandboxState::Running, true, strain));
    }
    for number in 0..1000 {
        report_strain(&world, Some(number.to_string())).await;
    }
    assert!((3..=13).contains(&world.count("SandboxStrained")), "{}", world.count("SandboxStrained"));
    assert_eq!(world.agent("w1", |agent| agent.orders.len()), 1);
}
