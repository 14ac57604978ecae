use std::collections::BTreeSet;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use sandfleet_actors::RemoteExpander;
use sandfleet_events::{GroupId, PoolId, SandboxState};
use sandfleet_model::Expansion;
use serde_json::{Value, json};

use crate::cloud::{Cloud, group};
use crate::world::{Manner, pass, seconds};

/// Each is the best by one measure, for six default claims and one that only `labelled` can hold.
async fn pool(expanders: Value) -> Cloud {
    let groups = json!({
        "cheap": group(json!({"price_per_hour": 1})),
        "exact": {"cpu_millis": 1500, "memory_mib": 1536, "price_per_hour": 2},
        "favoured": group(json!({"priority": 5})),
        "huge": {"cpu_millis": 64_000, "memory_mib": 64_000, "price_per_hour": 3, "priority": 5},
        "labelled": group(json!({"labels": {"gpu": "yes"}})),
    });
    Cloud::with(json!({"expanders": expanders, "groups": groups})).await
}

async fn first_choice(cloud: &mut Cloud) -> String {
    cloud.claim_all(0..6, json!({})).await;
    cloud.claim_all(6..7, json!({"selector": {"gpu": "yes"}})).await;
    cloud.until(|cloud| cloud.running() == 7).await;
    cloud.created()[0].to_owned()
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn each_expander_chooses_by_its_own_measure_and_a_chain_breaks_ties() {
    for (expanders, expected) in [
        (json!(["least-waste"]), "exact"),
        (json!(["most-sandboxes"]), "labelled"),
        (json!(["least-machines"]), "huge"),
        (json!(["price"]), "cheap"),
        (json!(["priority", "least-waste"]), "favoured"),
        (json!(["priority", "price"]), "huge"),
        (json!(["grpc", "price"]), "cheap"),
    ] {
        assert_eq!(first_choice(&mut pool(expanders.clone()).await).await, expected, "{expanders}");
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_random_expander_spreads_its_choices() {
    let mut cloud = pool(json!(["random"])).await;
    cloud.boot = 0;
    for count in 1..=30 {
        cloud.configure(json!({"min_machines": count})).await.unwrap();
        cloud.run(2).await;
    }
    assert_eq!(BTreeSet::from_iter(cloud.created()).len(), 5);
}

/// It takes 4 s to answer.
struct Remote(Result<Vec<&'static str>, String>);

impl RemoteExpander for Remote {
    fn best(&self, _: &PoolId, _: Vec<Expansion>) -> BoxFuture<'static, Result<Vec<GroupId>, String>> {
        let answer = self.0.clone().map(|names| names.iter().map(|name| name.parse().unwrap()).collect());
        tokio::time::sleep(seconds(4)).map(|()| answer).boxed()
    }
}

async fn advised(answer: Result<Vec<&'static str>, String>) -> Cloud {
    let mut cloud = pool(json!(["grpc", "price"])).await;
    cloud.expander = Some(Arc::new(Remote(answer)));
    cloud.restart_after(0).await;
    cloud
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_remote_expander_narrows_the_options_and_any_failure_keeps_them_all() {
    for (answer, expected) in [
        (Ok(vec!["unknown", "favoured"]), "favoured"),
        (Ok(vec!["favoured", "huge"]), "huge"),
        (Ok(vec!["unknown"]), "cheap"),
        (Ok(vec![]), "cheap"),
        (Err("it is down".to_owned()), "cheap"),
    ] {
        assert_eq!(first_choice(&mut advised(answer).await).await, expected);
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn claims_are_placed_while_a_remote_expander_thinks() {
    let cloud = advised(Ok(vec!["huge"])).await;
    cloud.claim_all(0..1, json!({})).await;
    pass(2).await;
    cloud.join("w1", Manner::Obedient, json!({})).await;
    assert_eq!(cloud.state("s0"), SandboxState::Running);
    pass(60).await;
    assert_eq!(cloud.count("PoolScaledOut"), 0);
}
