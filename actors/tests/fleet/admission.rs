use futures::future::join_all;
use sandfleet_events::{Claim, ErrorCode, TenantId, ValidClaim};
use sandfleet_model::Control;
use serde_json::{Value, json};
use tokio::task::unconstrained;

use crate::world::{World, key};

fn valid(body: Value) -> ValidClaim {
    serde_json::from_value::<Claim>(body).unwrap().validate().unwrap()
}

fn loud() -> TenantId {
    "loud".parse().unwrap()
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_flood_of_claims_is_refused_first_and_most_of_it_is_committed_after_the_others_work() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("held", json!({})).await;
    let fleet = &world.leader.fleet;
    let flood =
        join_all((0..9000).map(|_| unconstrained(fleet.claim(loud(), valid(json!({"pool": "empty"}))))));
    let control =
        Control::ConfigureTenant { tenant: TenantId::default(), changes: Default::default(), cas: None };
    let (flood, claimed, released, configured) = tokio::join!(biased; unconstrained(flood), world.submit("new", json!({})), fleet.release(key("held")), fleet.control(control));
    assert!(
        flood.iter().any(|answer| answer.as_ref().is_err_and(|error| error.code == ErrorCode::Overloaded))
    );
    assert!(claimed.is_ok() && released.is_ok() && configured.is_ok());
    let events = world.events();
    let before_release = events.iter().take_while(|event| event.kind() != "SandboxEnded");
    assert!(before_release.filter(|event| event.kind() == "SandboxClaimed").count() < 3000);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn no_number_of_large_claims_makes_a_retry_run_twice() {
    let world = World::new().await;
    let (fleet, large) = (&world.leader.fleet, valid(json!({"command": ["x".repeat(65_504)]})));
    let named = |number: u64| ValidClaim { id: format!("s{number}").parse().ok(), ..large.clone() };
    world.submit("quiet", json!({})).await.unwrap();
    world.release("quiet").await;
    for number in 0..4200 {
        let claimed = fleet.claim(loud(), named(number)).await.unwrap();
        fleet.release(claimed.key).await.unwrap();
    }
    assert!(!world.submit("quiet", json!({})).await.unwrap().is_new);
    assert!(!fleet.claim(loud(), named(0)).await.unwrap().is_new);
}
