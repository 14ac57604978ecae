//! Two regions and their hub.

use futures::future::join_all;
use rustix::process::Signal;
use sandfleet_bus::internal::EventLog;
use serde_json::{Value, json};

use crate::harness::{
    Http, Process, QUICK_POOL, Regions, SMALL_GROUP, assert_has, assert_says, dev_file, json_of, outcome,
    refusal_of, until,
};

const SIMULATED: &str = "--driver simulated";
/// A simulated worker holds one of these.
const WHOLE_WORKER: u32 = 32_000;

fn field<'a>(items: &'a [Value], name: &str) -> Vec<&'a str> {
    items.iter().map(|item| item[name].as_str().unwrap()).collect()
}

fn code((status, body): &(u16, Value)) -> (u16, &str) {
    (*status, body["error"]["code"].as_str().unwrap_or_default())
}

async fn token(http: &Http, query: &str, body: Value) -> String {
    let (_, issued) = http.post(&format!("tokens?{query}"), body).await;
    issued["token"].as_str().or(issued["items"][0]["result"]["token"].as_str()).unwrap().to_owned()
}

#[tokio::test]
async fn any_call_is_forwarded_and_the_owning_region_checks_the_token() {
    let regions = Regions::start("", "").await;
    let (eu, us) = (&regions.eu, &regions.us);
    assert_has(&regions.file, json!({"region": "eu", "url": regions.file["regions"]["eu"]["url"]}));
    assert_eq!(outcome(&mut regions.cli("run --region us -- echo hello")).await.1, "hello\n");
    assert_eq!(
        (eu.list("sandboxes?state=ended").await.len(), us.list("sandboxes?state=ended").await.len()),
        (0, 1)
    );
    let backup = regions.home.path().join("us.snap");
    json_of(regions.cli("operator snapshot save --region us").arg(&backup)).await;
    json_of(regions.cli("operator snapshot restore --region us").arg(&backup)).await;
    assert_eq!((eu.history("type=Restored").await.len(), us.history("type=Restored").await.len()), (0, 1));

    let [of_eu, of_us] =
        [eu, us].map(async |http| Http::new(&eu.url, &token(http, "", json!({"role": "viewer"})).await));
    let (of_eu, of_us) = (of_eu.await, of_us.await);
    assert_eq!(code(&of_eu.get("workers?region=us").await), (401, "unauthenticated"));
    assert_eq!(of_us.get("workers?region=us").await.0, 200);
    assert_eq!(code(&of_us.post("sandboxes?region=us", json!({})).await), (403, "forbidden"));
    assert_eq!(code(&of_us.get("workers?region=*").await), (401, "unauthenticated"));
    let merged = of_eu.get("workers?region=*").await.1;
    assert_eq!(
        (field(merged["items"].as_array().unwrap(), "region"), &merged["stale"]),
        (vec!["eu"], &json!(["us"]))
    );
    let from_us = |event: &&Value| event["region"] == "us";
    let events = of_eu.history("region=*").await;
    assert_eq!(
        events.iter().filter(from_us).map(|event| &event["type"]).collect::<Vec<_>>(),
        ["RegionStale"]
    );

    let mistyped = eu.feed("region=*&from=usa:3&follow=false&type=PeerRemoved", &[]).await.rest().await;
    assert_has(&mistyped[0], json!({"region": "usa", "type": "RegionStale"}));
    assert_eq!(code(&eu.get("status?region=mars").await), (503, "region_unreachable"));
    for path in [
        "status?region=a.b",
        "status?region=eu&region=us",
        "operator/snapshot?region=*",
        "events?region=*&from=7",
    ] {
        assert_eq!(code(&eu.get(path).await), (400, "invalid"), "{path}");
    }
    assert_eq!(code(&eu.delete("sandboxes?state=running&region=*").await), (400, "invalid"));
    assert_says(&refusal_of(&mut regions.cli("run --region * -- true")).await, "--regions");
}

#[tokio::test]
async fn lists_and_the_feed_merge_all_regions_and_say_which_is_stale_while_both_serve_their_own() {
    let regions = Regions::start(SIMULATED, "").await;
    let (eu, us) = (&regions.eu, &regions.us);
    for (http, id) in [(eu, "a"), (eu, "b"), (eu, "c"), (us, "d"), (us, "e")] {
        http.claim(json!({"id": id})).await;
    }
    for size in 1..=6 {
        let all = us.list(&format!("sandboxes?region=*&page_size={size}")).await;
        assert_eq!(
            (field(&all, "id"), field(&all, "region")),
            (vec!["a", "b", "c", "d", "e"], vec!["eu", "eu", "eu", "us", "us"])
        );
    }
    let page = eu.get("sandboxes?region=*").await.1;
    assert_eq!(page["stale"], json!([]));
    let mut feed =
        eu.feed(&format!("region=*&type=SandboxClaimed&from={}", page["index"].as_str().unwrap()), &[]).await;
    us.claim(json!({"id": "f"})).await;
    let (place, event) = feed.next_with_id().await.unwrap();
    assert_has(&event, json!({"region": "us", "sandbox": "f"}));

    regions.signal("/hub_pid", Signal::STOP);
    assert_eq!(code(&eu.get("status?region=us").await), (503, "region_unreachable"));
    regions.until_us_has(json!({"reachable": false, "stale": true})).await;
    assert_has(&feed.next_with_id().await.unwrap().1, json!({"region": "us", "type": "RegionStale"}));
    us.claim(json!({"id": "g"})).await;
    eu.claim(json!({"id": "h"})).await;
    assert_has(&feed.next_with_id().await.unwrap().1, json!({"region": "eu", "sandbox": "h"}));
    let page = eu.get("sandboxes?region=*").await.1;
    assert_eq!(
        (field(page["items"].as_array().unwrap(), "id").concat(), &page["stale"]),
        ("abchdef".to_owned(), &json!(["us"]))
    );
    until("doctor blames the hub", async || {
        outcome(&mut regions.cli("doctor")).await.1.contains("the hub does not answer")
    })
    .await;
    assert_says(&outcome(&mut regions.cli("sandbox list --region *")).await.2, "region us is stale");
    let (code, table, _) =
        outcome(&mut regions.cli("operator scheduler set algorithm=spread --region *")).await;
    assert_eq!(code, 1);
    assert_says(&table, "region us cannot be reached");

    regions.signal("/hub_pid", Signal::CONT);
    feed.until(json!({"region": "us", "sandbox": "g"})).await;
    regions.until_us_has(json!({"stale": false, "lag_events": 0})).await;
    let resumed = eu.feed("region=*&type=SandboxClaimed&follow=false", &[("last-event-id", &place)]).await;
    let mut resumed = field(&resumed.rest().await, "sandbox").concat().into_bytes();
    resumed.sort_unstable();
    assert_eq!(resumed, b"gh");
    let whole = eu.history("region=*").await;
    let indexes =
        whole.iter().filter(|event| event["region"] == "us").map(|event| event["index"].as_u64().unwrap());
    assert!(indexes.eq(1..=us.history("").await.len() as u64));
    for (region, own, other) in
        [("us", "/regions/us/nats_url", "/nats_url"), ("eu", "/nats_url", "/regions/us/nats_url")]
    {
        until("each copy has its source's head", async || {
            let heads = join_all([own, other, "/hub_url"].map(|nats| regions.head(region, nats))).await;
            heads[0] == heads[1] && heads[0] == heads[2]
        })
        .await;
    }
}

#[tokio::test]
async fn a_claim_spills_to_the_first_region_with_room_and_no_repeat_makes_a_second_sandbox() {
    let regions = Regions::start(SIMULATED, "[snapshots]\ninterval = '100ms'").await;
    let (eu, us) = (&regions.eu, &regions.us);
    let body = |id: &str| json!({"id": id, "cpu_millis": WHOLE_WORKER, "regions": ["eu", "us"]});
    assert_eq!(us.claim(body("first")).await["region"], "eu");
    let spilled = eu.claim(body("second")).await;
    assert_eq!(spilled["region"], "us");
    assert_has(
        &eu.post("sandboxes?wait=none", body("third")).await.1,
        json!({"region": "eu", "status": {"state": "pending"}}),
    );
    for id in ["third", "first"] {
        eu.delete(&format!("sandboxes/{id}")).await;
    }

    // Region eu has room again, and its server knows of the spill from a snapshot alone.
    let bus = regions.bus("eu", "/nats_url").await;
    let last = EventLog::open(&bus).await.unwrap().last_sequence().await.unwrap();
    until("a snapshot is taken", async || {
        bus.snapshots().await.unwrap().iter().any(|name| name.sequence >= last)
    })
    .await;
    regions.signal("/server_pid", Signal::KILL);
    dev_file(&regions.data(), &regions.file).await;
    eu.until_leading().await;
    regions.until_us_has(json!({"reachable": true})).await;
    let (status, again) = eu.post("sandboxes", body("second")).await;
    assert_eq!((status, &again["uid"]), (200, &spilled["uid"]), "{again}");
    assert_says(&refusal_of(&mut regions.cli("sandbox get second")).await, "another region");
    assert_says(&outcome(&mut regions.cli("audit explain sandbox second")).await.1, "ClaimSpilled");
    eu.until("sandboxes/second/timeline", json!({"events": eu.history("sandbox=second").await})).await;
    assert_has(&eu.get("sandboxes/second/timeline").await.1["events"][0], json!({"type": "ClaimSpilled"}));

    // A region that hangs gets the claim only later.
    eu.claim(json!({"id": "filler", "cpu_millis": WHOLE_WORKER})).await;
    us.delete("sandboxes/second").await;
    regions.signal("/regions/us/server_pid", Signal::STOP);
    assert_eq!(code(&eu.post("sandboxes", body("late")).await), (503, "region_unreachable"));
    eu.delete("sandboxes/filler").await;
    regions.until_us_has(json!({"reachable": false})).await;
    assert_eq!(code(&eu.post("sandboxes", body("late")).await), (503, "region_unreachable"));
    assert_eq!(json_of(&mut regions.cli("sandbox create --regions us,eu")).await["region"], "eu");
    regions.signal("/regions/us/server_pid", Signal::CONT);
    until("it is answered", async || eu.post("sandboxes", body("late")).await.1["region"] == "us").await;
    let all = eu.list("sandboxes?region=*").await;
    assert_eq!(field(&all, "id").iter().filter(|&&id| id == "late").count(), 1);

    // It waits where only room is lacking.
    eu.put("tenants/acme", json!({"pools": ["other"]})).await;
    let stuck = json!({"id": "stuck", "pool": "none", "regions": ["eu", "us"]});
    for status in [201, 200] {
        let answer = eu.post("sandboxes?wait=none&tenant=acme", stuck.clone()).await;
        assert_eq!((answer.0, &answer.1["region"]), (status, &json!("us")), "{answer:?}");
    }
    for names in [json!([]), json!(["eu", "eu"]), json!(["eu", "mars"])] {
        assert_eq!(code(&eu.post("sandboxes", json!({"regions": names})).await), (400, "invalid"));
    }
}

#[tokio::test]
async fn claims_that_race_with_their_own_repeats_run_once() {
    let regions = Regions::start(SIMULATED, "").await;
    let claim = async |number: usize| {
        let body = json!({"id": format!("s{}", number % 24), "cpu_millis": WHOLE_WORKER / 8, "regions": ["eu", "us"]});
        let (status, sandbox) =
            [&regions.eu, &regions.us][number / 24 % 2].post("sandboxes?wait=none", body).await;
        assert!(status == 200 || status == 201, "{sandbox}");
        // Room comes free while the repeats are under way.
        if number % 24 < 4 {
            regions
                .eu
                .delete(&format!("sandboxes/s{}?region={}", number % 24, sandbox["region"].as_str().unwrap()))
                .await;
        }
    };
    join_all((0..96).map(claim)).await;
    let claimed = regions.eu.history("region=*&type=SandboxClaimed").await;
    let mut ids = field(&claimed, "sandbox");
    ids.sort_unstable();
    ids.dedup();
    assert_eq!((claimed.len(), ids.len()), (24, 24));
    assert!(field(&claimed, "region").contains(&"us"));
}

#[tokio::test]
async fn one_command_sets_all_regions_and_an_executor_and_an_auditor_follow_them_from_one_place() {
    let regions = Regions::start("--workers 0", &format!("{QUICK_POOL}{SMALL_GROUP}")).await;
    let (eu, us) = (&regions.eu, &regions.us);
    for command in [
        "pool set ci max_machines=7",
        "operator scheduler set algorithm=spread",
        "tenant set acme max_sandboxes=3",
    ] {
        let results = json_of(&mut regions.cli(&format!("{command} --region *"))).await;
        assert_eq!(field(results["items"].as_array().unwrap(), "region"), ["eu", "us"]);
    }
    assert_has(&us.get("pools/ci").await.1, json!({"max_machines": 7}));
    assert_has(&us.get("operator/scheduler/configuration").await.1, json!({"algorithm": "spread"}));
    assert_eq!(code(&eu.put("pools/ci?region=*&cas=1", json!({})).await), (400, "invalid"));

    let (script, machines) =
        (regions.home.path().join("executor.toml"), regions.home.path().join("machines"));
    std::fs::create_dir(&machines).unwrap();
    std::fs::write(&script, "create = ['touch', '{id}']\ndelete = ['rm', '{id}']\nlist = ['find', '.', '-type', 'f', '-printf', '%f small running\\n']\n").unwrap();
    let mut executor = regions.cli("executor --region us --provider command --interval 200ms --config");
    executor
        .arg(&script)
        .current_dir(&machines)
        .env("SANDFLEET_NATS", regions.file["hub_url"].as_str().unwrap());
    let _executor = Process::start(executor, regions.home.path().join("executor.log"));
    us.post("sandboxes?wait=none", json!({})).await;
    until("the machine is made and reported", async || {
        let plan = us.get("pools/default/plan").await.1;
        machines.read_dir().unwrap().count() == 1 && plan["create"] == json!([]) && plan["desired"] == 1
    })
    .await;

    let at_eu = |token: &str| {
        format!("nats://{token}@{}", regions.file["nats_url"].as_str().unwrap().rsplit('@').next().unwrap())
    };
    let audit = async |token: &str| {
        outcome(regions.cli("audit verify --region us").env("SANDFLEET_NATS", at_eu(token))).await.0
    };
    let (local, shared) = (
        token(eu, "", json!({"role": "auditor"})).await,
        token(eu, "region=*", json!({"role": "auditor"})).await,
    );
    until("the copy has the token", async || audit(&shared).await == 0).await;
    assert_eq!(audit(&local).await, 1);
    assert_eq!(us.post("tokens", json!({"role": "auditor", "token": local})).await.0, 201);
    until("the copy has the token", async || audit(&local).await == 0).await;
    assert_eq!(
        code(&us.post("tokens", json!({"role": "admin", "token": "sf_0000000000000001_weak"})).await),
        (400, "invalid")
    );
    json_of(&mut regions.cli(&format!("token revoke {shared} --region *"))).await;
    assert_eq!(Http::new(&us.url, &shared).get("status").await.0, 401);
}

#[tokio::test]
async fn copies_are_trimmed_like_their_source_and_one_of_a_lost_log_stays_until_it_is_forgotten() {
    let config = "[snapshots]\ninterval = '100ms'\nkeep = 2\nlog_retention = '1s'";
    let regions = Regions::start(SIMULATED, config).await;
    let copy = EventLog::open(&regions.bus("us", "/nats_url").await).await.unwrap();
    regions.us.claim(json!({"id": "old"})).await;
    until("the copy is trimmed", async || {
        regions.us.post("sandboxes/old/renew", json!({})).await;
        *copy.sequence_range().await.unwrap().start() > 1
    })
    .await;
    regions.head("us", "/nats_url").await;

    let mut feed = regions.eu.feed("region=*", &[]).await;
    for _ in 0..40 {
        regions.us.claim(json!({"cpu_millis": 1, "memory_mib": 1})).await;
    }
    regions.us.claim(json!({"id": "last"})).await;
    let last = feed.until(json!({"sandbox": "last"})).await;

    // Its server starts again only once NATS has lost the log.
    regions.dev.signal(Signal::STOP);
    regions.signal("/regions/us/server_pid", Signal::KILL);
    let jetstream = regions.bus("us", "/regions/us/nats_url").await.jetstream();
    for stream in ["LOG", "SNAPSHOTS", "DECISIONS"] {
        jetstream.delete_stream(format!("SANDFLEET_us_{stream}")).await.unwrap();
    }
    regions.dev.signal(Signal::CONT);
    regions.dev.until_it_says("sandfleet region forget us").await;
    regions.until_us_has(json!({"reachable": true, "stale": true, "mirrored_index": 0})).await;
    let state = json_of(
        regions
            .cli("audit state --region us")
            .env("SANDFLEET_NATS", regions.file["hub_url"].as_str().unwrap()),
    )
    .await;
    assert_eq!(state["sandboxes"][0]["id"], "old");

    json_of(&mut regions.cli("region forget us --region *")).await;
    feed.until(json!({"type": "RegionFresh"})).await;
    regions.until_us_has(json!({"stale": false})).await;
    regions.us.post("sandboxes?wait=none", json!({"id": "new"})).await;
    assert!(feed.until(json!({"sandbox": "new"})).await["index"].as_u64() < last["index"].as_u64());
    assert_eq!(code(&regions.eu.delete("regions/mars").await), (404, "not_found"));
    regions.eu.delete("regions/eu").await;
    regions.eu.claim(json!({})).await;
}
