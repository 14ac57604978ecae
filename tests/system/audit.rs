//! `sandfleet audit`, with no server running.

use sandfleet_replay::audit::{Entry, Importer};
use serde_json::{Value, json};

use crate::harness::{
    Cluster, Http, QUICK_POOL, SMALL_GROUP, assert_has, assert_says, json_of, outcome, refusal_of,
};

fn is_sound(export: &[u8]) -> bool {
    let mut importer = Importer::new(export);
    std::iter::from_fn(|| importer.next_entry().transpose())
        .all(|entry| matches!(entry, Ok(Entry::Frame(..))))
}

#[tokio::test]
async fn an_export_verifies_to_the_logs_own_head_and_any_change_to_either_is_caught() {
    let mut cluster = Cluster::start(
        "[pools.p.groups.g]\ncpu_millis = 1\nmemory_mib = 1\nprice_per_hour = 0.1\npriority = -3",
    )
    .await;
    let (_agent, file) = (cluster.simulated_workers(1).await, cluster.home.path().join("export"));
    let earlier = json_of(&mut cluster.cli("audit verify")).await["head"].as_str().unwrap().to_owned();
    cluster.http.claim(json!({"env": {"KEY": "hunter2"}, "labels": {"é": "line\nbreak"}})).await;
    let auditor = cluster.nats_url_with(&cluster.token(json!({"role": "auditor"})).await);
    let export = outcome(cluster.cli("audit export").env("SANDFLEET_NATS", auditor)).await.1;
    cluster.server.kill().await;
    assert!(export.contains("KEY") && !export.contains("hunter2"));

    let verify = async |text: String, options: &str| {
        std::fs::write(&file, text).unwrap();
        outcome(cluster.cli(&format!("audit verify --json {options} --file")).arg(&file)).await
    };
    let saved_on_windows = format!("\u{feff}{}", export.replace('\n', "\r\n"));
    let verdict: Value =
        serde_json::from_str(&verify(saved_on_windows, &format!("--head {earlier}")).await.1).unwrap();
    assert_eq!(verdict["events"], export.lines().count());
    let live =
        json_of(&mut cluster.cli(&format!("audit verify --head {}", verdict["head"].as_str().unwrap())))
            .await;
    assert_eq!(live["earlier_head_index"], verdict["index"]);
    assert_says(
        &verify(export.clone(), &format!("--head {}", "0".repeat(63) + "1")).await.2,
        "no frame has the hash",
    );
    assert_says(
        &verify(export.replace("\"cpu_millis\":500", "\"cpu_millis\":400"), "").await.2,
        "hash does not match",
    );
    let frames: Vec<_> = export.split_inclusive("\"}}\n").collect();
    assert_says(&verify(frames[..frames.len() - 1].concat(), "").await.2, "cut short");

    assert!(is_sound(export.as_bytes()));
    for position in (0..export.len()).step_by(3) {
        let mut flipped = export.clone().into_bytes();
        flipped[position] ^= [1, 0x20, 0x80][position / 3 % 3];
        assert!(
            !is_sound(&flipped),
            "{}",
            String::from_utf8_lossy(&flipped[position.saturating_sub(40)..=position])
        );
    }

    let stream = cluster.bus().await.jetstream().get_stream("SANDFLEET_local_LOG").await.unwrap();
    stream.delete_message(2).await.unwrap();
    assert_says(&refusal_of(&mut cluster.cli("audit verify")).await, "frame 3 of the log");
}

#[tokio::test]
async fn the_log_tells_who_asked_why_it_happened_how_it_was_and_what_it_cost() {
    let mut cluster = Cluster::start(&format!("{QUICK_POOL}{SMALL_GROUP}")).await;
    let (http, _executor) = (cluster.http.clone(), cluster.start_executor("--driver simulated"));
    let acme =
        Http::new(&http.url, &cluster.token(json!({"role": "tenant", "tenant": "acme", "name": "ci"})).await);
    let sandbox = acme
        .claim(
            json!({"id": "a", "cpu_millis": 1000, "memory_mib": 512, "ttl_seconds": 600, "movable": false}),
        )
        .await;
    let (worker, index) =
        (sandbox["status"]["worker"].as_str().unwrap(), http.get("status").await.1["index"].clone());
    http.post(&format!("workers/{worker}/drain"), json!({"deadline_seconds": 1})).await;
    acme.until("sandboxes/a", json!({"status": {"reason": "drained"}})).await;
    http.until("workers", json!({"items": []})).await;
    cluster.server.kill().await;

    let story = async |words: &str| {
        json_of(&mut cluster.cli(&format!("audit explain {words}"))).await["steps"]
            .as_array()
            .unwrap()
            .clone()
    };
    let steps = story("sandbox a --tenant acme").await;
    assert_says(steps[0]["who"].as_str().unwrap(), "\"ci\"");
    let end = steps.last().unwrap();
    assert_has(end, json!({"type": "SandboxEnded", "cause": {"type": "WorkerDraining"}}));
    assert_says(end["cause"]["who"].as_str().unwrap(), "admin token");
    assert_has(
        &story(&format!("worker {worker}")).await[0],
        json!({"type": "PoolScaledOut", "who": "the planner"}),
    );
    let decision = cluster.decisions().await[0].1["id"].as_str().unwrap().to_owned();
    assert_has(
        &story(&format!("decision {decision}")).await[0],
        json!({"cause": {"type": "SandboxWaiting", "sandbox": "a"}}),
    );
    assert_says(&refusal_of(&mut cluster.cli("audit explain sandbox a")).await, "no event of sandbox a");

    let state = async |at: &str| json_of(&mut cluster.cli(&format!("audit state --at {at}"))).await;
    assert_eq!(state(&index.to_string()).await["sandboxes"], json!([sandbox]));
    assert_has(
        &state(&steps[0]["index"].to_string()).await["sandboxes"][0],
        json!({"status": {"state": "pending"}}),
    );
    assert_eq!(state(end["at"].as_str().unwrap()).await["sandboxes"], json!([]));

    let time = |text: &Value| text.as_str().unwrap().parse::<sandfleet_events::Timestamp>().unwrap();
    let bound = steps.iter().find(|step| step["type"] == "SandboxBound").unwrap();
    let seconds = time(&end["ended_at"]).since(time(&bound["bound_at"])).as_secs_f64();
    let usage = json_of(&mut cluster.cli("audit usage")).await;
    let hours = seconds / 3600.0;
    assert_has(
        &usage["tenants"][0],
        json!({"tenant": "acme", "sandbox_hours": hours, "memory_gib_hours": hours / 2.0}),
    );
    let (trace, file) =
        (outcome(&mut cluster.cli("audit export --trace")).await.1, cluster.home.path().join("trace.csv"));
    assert_says(&trace, &format!(",{seconds:.3},600,1000,512\n"));
    std::fs::write(&file, trace).unwrap();
    assert_has(&json_of(cluster.cli("simulate").arg(&file)).await, json!({"claims": 1}));
}

#[tokio::test]
async fn a_preempted_sandbox_is_explained_by_the_claim_that_took_its_room() {
    let cluster = Cluster::start("[scheduler.preemption]\nservice = true").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(1).await);
    http.claim(json!({"id": "low", "priority": 10, "cpu_millis": 16_000, "movable": false})).await;
    http.claim(json!({"id": "saved", "priority": 10, "cpu_millis": 16_000})).await;
    let high = http.claim(json!({"id": "high", "priority": 90, "cpu_millis": 32_000})).await;

    let story = json_of(&mut cluster.cli("audit explain sandbox low")).await;
    assert_has(
        story["steps"].as_array().unwrap().last().unwrap(),
        json!({"reason": "preempted", "preempted_by": high["uid"], "cause": {"sandbox": "high"}}),
    );
    let story = json_of(&mut cluster.cli("audit explain sandbox saved")).await;
    assert_has(&step(&story, "SandboxPaused"), json!({"who": "the planner", "cause": {"sandbox": "high"}}));
}

fn step(story: &Value, kind: &str) -> Value {
    let found = story["steps"].as_array().unwrap().iter().find(|step| step["type"] == kind);
    found.unwrap_or_else(|| panic!("no {kind} in {story}")).clone()
}

#[tokio::test]
async fn a_sandbox_that_moves_and_hibernates_is_explained_exported_and_counted_once() {
    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(2).await);
    let sandbox = http.claim(json!({"id": "a", "ttl_seconds": 600})).await;
    let first = sandbox["status"]["worker"].as_str().unwrap();
    http.post(&format!("workers/{first}/drain"), json!({})).await;
    http.until("sandboxes/a", json!({"status": {"moves": 1}})).await;
    let (_, hibernated) = http.post("sandboxes/a/pause?wait=hibernated", json!({})).await;
    assert_has(&hibernated["status"], json!({"saved": "memory", "worker": null}));
    let totals = json!({"hibernated": 1, "waiting": 0, "demand": {"slots": 0}, "allocated": {"slots": 0}});
    assert_has(&http.get("fleet").await.1["totals"], totals);
    assert_eq!(http.post("sandboxes/a/resume", json!({"ttl_seconds": 77})).await.0, 200);
    http.delete("sandboxes/a").await;

    let file = cluster.home.path().join("export");
    std::fs::write(&file, outcome(&mut cluster.cli("audit export")).await.1).unwrap();
    let audit = async |words: &str| json_of(cluster.cli(&format!("audit {words} --file")).arg(&file)).await;
    audit("verify").await;
    let story = audit("explain sandbox a").await;
    assert_has(
        &step(&story, "SandboxSaveStarted"),
        json!({"who": "the planner", "cause": {"type": "WorkerDraining"}}),
    );
    assert_says(step(&story, "SandboxWoken")["who"].as_str().unwrap(), "admin token");
    assert_has(
        &step(&audit(&format!("explain worker {first}")).await, "SandboxDeparted"),
        json!({"sandbox": "a"}),
    );
    let lines = outcome(&mut cluster.cli("audit explain sandbox a")).await.1;
    assert!(lines.contains("keeps=memory move=drain") && !lines.contains("salt"), "{lines}");
    let index = &step(&story, "SandboxHibernated")["index"];
    assert_eq!(audit(&format!("state --at {index}")).await["sandboxes"], json!([hibernated]));
    assert_has(&audit("usage").await["tenants"][0], json!({"sandboxes": 1}));

    let trace = outcome(&mut cluster.cli("audit export --trace")).await.1;
    let ttls: Vec<u32> =
        trace.lines().skip(1).map(|row| row.split(',').nth(2).unwrap().parse().unwrap()).collect();
    assert!(matches!(ttls[..], [600, 77..600]), "{trace}");
}
