//! Pools through HTTP, the bus and the CLI.

use serde_json::{Value, json};

use crate::harness::{Cluster, QUICK_POOL, SMALL_GROUP, assert_has, assert_says, eventually, outcome};

async fn put(cluster: &Cluster, path: &str, body: Value) -> (u16, Value) {
    cluster.http.raw("PUT", path, body.to_string()).await
}

#[tokio::test]
async fn a_pools_settings_live_in_the_log_and_bad_ones_are_refused_by_name() {
    let mut cluster = Cluster::start("[pools.ci]\nspare_machines = 2").await;
    let (_, read) = cluster.http.get("pools/ci").await;
    assert_has(&read, json!({"spare_machines": 2, "max_machines": 250, "boot_timeout": "5m"}));
    let cas = format!("pools/ci?cas={}", read["modify_index"]);
    assert_has(
        &put(&cluster, &cas, json!({"max_machines": 9})).await.1,
        json!({"max_machines": 9, "spare_machines": 2}),
    );
    assert_eq!(put(&cluster, &cas, read).await.0, 409);
    for (path, body, words) in [
        ("pools/ci", json!({"min_machines": 10}), "min_machines: 10 is above max_machines"),
        ("pools/ci", json!({"expanders": ["cheap"]}), "unknown variant `cheap`"),
        ("pools/ci", json!({"groups": {"g": {"cpu_millis": 1, "memory_mib": 0}}}), "groups.g.memory_mib"),
        ("pools/ci/machines", json!({}), "missing field `machines`"),
        (
            "pools/ci/machines",
            json!({"machines": [{"id": "a", "group": "g", "state": "up"}]}),
            "machines[0].state",
        ),
    ] {
        let (status, refusal) = put(&cluster, path, body).await;
        assert_eq!(status, 400);
        assert_says(refusal["error"]["message"].as_str().unwrap(), words);
    }
    assert_eq!(cluster.http.get("pools/nope/plan").await.0, 404);
    assert_eq!(cluster.http.post("pools/ci/roll", json!({})).await.0, 409);

    cluster.server.kill().await;
    cluster.server.start_again();
    cluster.server.until_it_says("[pools.ci] in the file differs").await;
    cluster.http.until_leading().await;
    let set =
        outcome(&mut cluster.cli("pool set new groups.g.cpu_millis=1 groups.g.memory_mib=1 min_machines=0"))
            .await;
    assert_eq!(set.0, 0, "{set:?}");
    let maximums = async || {
        Vec::from_iter(
            cluster.http.list("pools?page_size=1").await.iter().map(|pool| pool["max_machines"].clone()),
        )
    };
    assert_eq!(maximums().await, [9, 250, 250]);
    assert_eq!(outcome(cluster.cli("pool apply").arg(cluster.home.path().join("config.toml"))).await.0, 0);
    assert_eq!(maximums().await, [250, 250, 250]);
}

#[tokio::test]
async fn the_documented_messages_are_enough_for_an_executor_and_its_inventory_outlives_the_leader() {
    let mut cluster = Cluster::start(&format!("{QUICK_POOL}{SMALL_GROUP}")).await;
    cluster.http.post("sandboxes?wait=none", json!({"id": "a"})).await;
    let (subject, decision) = eventually("it decides", async || cluster.decisions().await.pop()).await;
    assert_eq!(subject, "sandfleet.local.decisions.default.scale_out");
    assert_has(
        &decision,
        json!({"kind": "scale_out", "pool": "default", "group": "small", "reason": "1 of group small for 1 waiting claim"}),
    );
    let id = decision["machines"][0].as_str().unwrap();
    assert_eq!(cluster.http.get("pools/default/plan").await.1["create"][0]["id"], id);

    let _agent = cluster.start_agent(id, "--driver simulated");
    let bus = cluster.bus().await;
    let inventory =
        json!({"machines": [{"id": id, "group": "small", "state": "running", "zone": "a"}], "by": "me"});
    for message in ["garbage".to_owned(), inventory.to_string()] {
        bus.nats.request("sandfleet.local.machines.default", message.into()).await.unwrap();
    }
    let worker = cluster.http.until(&format!("workers/{id}"), json!({"status": {"sandboxes": 1}})).await;
    cluster.server.kill().await;
    cluster.server.start_again();
    cluster.http.until_leading().await;
    cluster.http.delete("sandboxes/a").await;
    cluster.http.until("pools/default/plan", json!({"delete": [{"id": id, "uid": worker["uid"]}]})).await;
    let decisions =
        eventually("it is published", async || Some(cluster.decisions().await).filter(|all| all.len() == 3))
            .await;
    for ((_, decision), kind) in decisions[1..].iter().zip(["cordon", "scale_in"]) {
        assert_has(decision, json!({"kind": kind, "machine": id, "uid": worker["uid"]}));
    }
    assert_has(
        &put(&cluster, "pools/default/machines", json!({"machines": []})).await.1,
        json!({"delete": []}),
    );
}
