//! Forks and snapshots with memory, those of hibernated sandboxes, and long chains of forks.

use sandfleet_bus::Client;
use sandfleet_events::{Fork, Forked, NewSnapshot};
use serde_json::{Value, json};

use super::{Fleet, Keeper, ask};
use crate::harness::{Http, assert_has, assert_says, json_of, outcome};

macro_rules! with_memory {
    ($($driver:ident),*) => {$(
        mod $driver {
            #[tokio::test]
            async fn forks_and_snapshots_have_the_memory_and_go_their_own_ways() {
                super::copies_have_memory(stringify!($driver)).await;
            }
        }
    )*};
}

with_memory!(runc, runsc);

#[tokio::test]
#[ignore = "emulation is slow: run `make check-qemu`"]
async fn on_qemu_forks_and_snapshots_have_the_memory_and_go_their_own_ways() {
    copies_have_memory("qemu").await;
}

/// The ids of the copies, which all run.
async fn fork(http: &Http, id: &str, body: Value) -> Vec<String> {
    let (status, forks) = http.post(&format!("sandboxes/{id}/fork"), body).await;
    assert_eq!(status, 200, "{forks}");
    let id_of = |item: &Value| {
        assert_has(item, json!({"sandbox": {"status": {"state": "running"}}}));
        item["sandbox"]["id"].as_str().unwrap().to_owned()
    };
    forks["items"].as_array().unwrap().iter().map(id_of).collect()
}

fn copy_of(source: &Keeper, id: &str) -> Keeper {
    Keeper { id: id.to_owned(), ..source.clone() }
}

async fn copies_have_memory(driver: &str) {
    let fleet = Fleet::start(driver, 1, "").await;
    let http = &fleet.cluster.http;
    fleet.add_image().await;
    let claim = json!({"id": "a", "template": "busybox", "memory_mib": 128, "env": {"KEY": "secret"}});
    let mut source = fleet.keeper(claim).await;

    let wanted = json!({"id": "c", "count": 2, "memory": true});
    assert_eq!(fork(http, "a", wanted.clone()).await, ["c-1", "c-2"]);
    let mut first = copy_of(&source, "c-1");
    let mut second = copy_of(&source, "c-2");
    first.check(http).await;
    assert_eq!(fork(http, "a", wanted).await, ["c-1", "c-2"]);
    first.check(http).await;
    second.check(http).await;
    source.check(http).await;
    assert_eq!(fleet.run("c-1", "echo $KEY").await, "secret");
    let noise = "head -c 16 /dev/urandom | od -An -tx1";
    assert_ne!(fleet.run("c-1", noise).await, fleet.run("c-2", noise).await);

    // The template outlives its source, which is itself a copy.
    let template = json_of(&mut fleet.cluster.cli("sandbox snapshot c-1 --name warm --memory")).await;
    assert_has(&template, json!({"snapshot_of": "c-1", "settings": {"memory_mib": 128}}));
    for id in ["a", "c-1"] {
        http.delete(&format!("sandboxes/{id}")).await;
    }
    http.claim(json!({"id": "t", "template": "warm"})).await;
    copy_of(&first, "t").check(http).await;
    let (status, refusal) = http.post("sandboxes", json!({"template": "warm", "memory_mib": 256})).await;
    assert_eq!(status, 400, "{refusal}");
    let table = outcome(&mut fleet.cluster.cli("template list")).await.1;
    let row = |name| table.lines().find(|row| row.starts_with(name)).unwrap();
    assert!(
        row("warm").contains("saved") && row("warm").contains(driver) && !row("busybox").contains("saved")
    );

    // A start from its files runs the source's program, and the claim can be repeated without the template.
    http.delete("templates/warm?tenant=default").await;
    assert_eq!(http.post("sandboxes", json!({"id": "t", "template": "warm"})).await.0, 200);
    fleet.run("t", "rm pid").await;
    fleet.order("t", "pause?wait=hibernated", json!({"memory": false})).await;
    fleet.order("t", "resume", json!({"memory": false})).await;
    let told = ask(http, "t").await;
    assert!(told.ends_with(" 1") && !told.contains(&first.secret), "{told}");

    fleet.order("c-2", "pause?wait=hibernated", json!({})).await;
    copy_of(&second, &fork(http, "c-2", json!({"memory": true})).await[0]).check(http).await;
    fleet.until_status("c-2", json!({"state": "paused", "worker": null})).await;
    fleet.finish().await;
}

#[tokio::test]
async fn a_hibernated_sandbox_is_copied_from_its_checkpoint_and_memory_is_never_dropped_in_silence() {
    let fleet = Fleet::start("bubblewrap", 1, "").await;
    let http = &fleet.cluster.http;
    let refusal_of_memory = async || {
        let (status, refusal) = http.post("sandboxes/a/fork", json!({"memory": true})).await;
        assert_eq!(status, 409, "{refusal}");
        refusal.to_string()
    };
    http.claim(json!({"id": "a", "env": {"KEY": "secret"}})).await;
    fleet.run("a", "echo kept > note").await;
    assert_says(&refusal_of_memory().await, "cannot save memory");
    fleet.order("a", "pause?wait=hibernated", json!({"memory": false})).await;
    assert_says(&refusal_of_memory().await, "only its files");

    let copy = &fork(http, "a", json!({})).await[0];
    assert_eq!(fleet.run(copy, "cat note; echo $KEY").await, "kept\nsecret");
    assert_eq!(http.post("sandboxes/a/snapshot", json!({"name": "cold"})).await.0, 201);
    http.delete("sandboxes/a").await;
    http.claim(json!({"id": "b", "template": "cold"})).await;
    assert_eq!(fleet.run("b", "cat note; echo key: $KEY; echo more >> note").await, "kept\nkey:");
    let copy = &fork(http, "b", json!({})).await[0];
    assert_eq!(fleet.run(copy, "cat note").await, "kept\nmore");
    fleet.finish().await;
}

#[tokio::test]
async fn the_rust_client_forks_and_snapshots_with_memory() {
    let fleet = Fleet::start("runc", 1, "").await;
    let source = fleet.keeper(json!({"id": "a"})).await;
    let token = fleet.cluster.token(json!({"role": "tenant", "tenant": "default"})).await;
    let client = Client::connect(&fleet.cluster.nats_url_with(&token), Default::default()).await.unwrap();
    let id = &"a".parse().unwrap();
    let mut wanted = Fork::default();
    wanted.id = Some("c".parse().unwrap());
    wanted.memory = Some(true);
    assert!(matches!(client.fork(id, wanted).await.unwrap().items[..], [Forked::Sandbox(_)]));
    copy_of(&source, "c-1").check(&fleet.cluster.http).await;
    let mut wanted = NewSnapshot::default();
    wanted.memory = Some(true);
    assert!(client.snapshot(id, wanted).await.unwrap().has_memory());
    fleet.finish().await;
}

#[tokio::test]
async fn a_chain_of_forks_has_no_depth_limit() {
    let fleet = Fleet::start("runc", 1, "").await;
    let http = &fleet.cluster.http;
    fleet.add_image().await;
    http.claim(json!({"id": "a", "template": "busybox", "memory_mib": 64})).await;
    let mut id = "a".to_owned();
    // Each step adds a file, and deletes the one before the last.
    for step in 2..20 {
        fleet.run(&id, &format!("echo {step} > {step}; rm -f {}; echo {step} >> .all", step - 2)).await;
        let copy = fork(http, &id, json!({})).await.remove(0);
        http.delete(&format!("sandboxes/{}", std::mem::replace(&mut id, copy))).await;
    }
    assert_eq!(fleet.run(&id, "echo $(ls) $(wc -l < .all) $(head -n1 .all)").await, "18 19 18 2");
    fleet.finish().await;
}
