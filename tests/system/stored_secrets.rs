//! Stored secrets and changes of egress, through every way in. What an uplink makes of them is tested in `network`.

use std::fs;

use sandfleet_bus::Client;
use sandfleet_events::{Egress, NewSecret, e2b_key_of};
use serde_json::{Value, json};

use crate::harness::{
    Cluster, Http, assert_has, assert_says, eventually, in_clean_environment, json_of, outcome, refusal_of,
    repository, until,
};
use crate::secrets::{OFTEN, holds, is_under, random, stored};

#[track_caller]
fn assert_refused((status, answer): (u16, Value), expected: u16, words: &str) {
    assert_eq!(status, expected, "{answer}");
    assert_says(answer["error"]["message"].as_str().unwrap(), words);
}

/// Neither in NATS, a backup, an export, the feed, nor any program's log or data folder.
async fn assert_is_nowhere(cluster: &Cluster, value: &str) {
    let (home, bus, label) = (cluster.home.path(), cluster.bus().await, random());
    let last = cluster.http.put("secrets/last", json!({"value": value, "labels": {"seen": label}})).await;
    assert_eq!(last.0, 200, "{}", last.1);
    let has_label = |all: &[Vec<u8>; 2]| all.iter().all(|bytes| holds(bytes, &label));
    let read = eventually("a snapshot has it all", async || Some(stored(&bus).await).filter(has_label)).await;
    assert!(!read.iter().any(|bytes| holds(bytes, value)));
    json_of(cluster.cli("operator snapshot save").arg(home.join("backup"))).await;
    fs::write(home.join("export"), outcome(&mut cluster.cli("audit export")).await.1).unwrap();
    json_of(cluster.cli("audit verify --file").arg(home.join("export"))).await;
    let feed = json!(cluster.http.history("").await).to_string();
    assert!(!feed.contains("encrypted") && !feed.contains("nonce"), "{feed}");
    fs::write(home.join("feed"), feed).unwrap();
    assert!(["backup", "export", "feed"].iter().all(|file| is_under(&home.join(file), &label)));
    assert!(!is_under(home, value));
}

#[tokio::test]
async fn secrets_and_lists_are_set_through_a_standby_outlast_the_leader_and_are_stored_nowhere_in_the_clear()
{
    let mut cluster = Cluster::start(OFTEN).await;
    let (_agent, (_server, standby)) = (cluster.simulated_workers(1).await, cluster.another_server());
    until("the standby is ready", async || standby.get("/readyz").await.0 == 200).await;
    let token = cluster.token(json!({"role": "tenant", "tenant": "acme"})).await;
    let other = Http::new(&standby.url, &cluster.token(json!({"role": "tenant", "tenant": "other"})).await);
    let (acme, value) = (Http::new(&standby.url, &token), random());

    let (status, secret) = acme.put("secrets/key", json!({"value": value})).await;
    assert_eq!((status, &secret["version"]), (200, &json!(1)), "{secret}");
    assert_eq!(acme.list("secrets?").await, [acme.get("secrets/key").await.1]);
    assert!(!secret.to_string().contains(&value));
    assert_refused(acme.put("secrets/key?cas=0", json!({"value": "x"})).await, 409, "exists");
    assert_refused(acme.put("secrets/key", json!({"value": "a\r\nHost: b"})).await, 400, "line break");
    assert_refused(acme.put("secrets/key", json!({})).await, 400, "value");
    assert_refused(other.get("secrets/key").await, 404, "no secret key");
    assert_refused(other.delete("secrets/key").await, 404, "no secret key");
    assert_eq!(other.history("").await, [Value::Null; 0]);
    assert_has(&acme.history("").await[0], json!({"type": "SecretSaved", "secret": {"name": "key"}}));

    let headers = json!([{"host": "a.test", "header": "Authorization", "secret": "key", "prefix": "Bearer "},
                         {"host": "a.test", "header": "X-Own", "value": value}]);
    let claim =
        json!({"id": "a", "network": "outbound", "egress": {"allow": ["a.test"], "headers": headers}});
    assert_refused(other.post("sandboxes", claim.clone()).await, 400, "needs the secret key");
    let shown = json!([headers[0], {"host": "a.test", "header": "X-Own"}]);
    assert_has(
        &acme.claim(claim.clone()).await["spec"]["egress"],
        json!({"deny": ["0.0.0.0/0"], "headers": shown}),
    );

    let narrowed = json!({"allow": ["*.b.test"], "deny": ["0.0.0.0/0"], "headers": headers});
    let in_force = json!({"allow": ["*.b.test"], "headers": shown, "confirmed": true});
    let (status, changed) = acme.put("sandboxes/a/egress", narrowed).await;
    assert_eq!(status, 200, "{changed}");
    assert_has(&changed, in_force.clone());
    assert_refused(acme.raw("PUT", "sandboxes/a/egress", "").await, 400, "the body is empty");
    assert_refused(acme.put("sandboxes/a/egress", json!({"alow": []})).await, 400, "alow");
    assert_refused(other.put("sandboxes/a/egress", json!({})).await, 404, "sandbox a");
    acme.claim(json!({"id": "offline"})).await;
    assert_refused(acme.put("sandboxes/offline/egress", json!({})).await, 409, "network none");
    assert_is_nowhere(&cluster, &value).await;

    cluster.server.kill().await;
    standby.until_leading().await;
    assert_has(&acme.get("sandboxes/a/egress").await.1, in_force);
    assert_eq!(acme.post("sandboxes", claim).await.0, 200);

    let cli = |words: &str| {
        let mut command = cluster.cli(words);
        command.env("SANDFLEET_URL", &standby.url).env("SANDFLEET_TOKEN", &token);
        command
    };
    let file = cluster.home.path().join("value");
    fs::write(&file, "\u{feff}from a file\r\n").unwrap();
    assert_eq!(json_of(cli("secret set key --file").arg(&file)).await["version"], 2);
    assert_eq!(json_of(cli("secret set key").stdin(fs::File::open(&file).unwrap())).await["version"], 3);
    assert_says(&refusal_of(&mut cli("secret set key")).await, "has 0 bytes");
    assert_says(&outcome(&mut cli("secret list")).await.1, "key");
    let mut narrow = cli("sandbox egress a --allow c.test --header");
    let header = json!({"host": "c.test", "header": "X-Key", "secret": "key", "prefix": "token "});
    assert_has(
        &json_of(narrow.arg("c.test:X-Key=token key")).await,
        json!({"headers": [header], "confirmed": true}),
    );
    assert_says(
        &outcome(&mut cli("sandbox get a")).await.1,
        "allow c.test; deny 0.0.0.0/0; headers c.test:X-Key=token key",
    );
    assert_has(&json_of(&mut cli("sandbox egress a --clear")).await, json!({"deny": [], "headers": []}));

    let client = Client::connect(&cluster.nats_url_with(&token), Default::default()).await.unwrap();
    let (client, name, id) =
        (client.as_tenant("acme".parse().unwrap()), "bus".parse().unwrap(), "a".parse().unwrap());
    client.set_secret(&name, NewSecret::new("x")).await.unwrap();
    assert_eq!(client.list_secrets(None).await.unwrap().items[0], client.get_secret(&name).await.unwrap());
    let egress = Egress::from_lists(Vec::new(), vec!["d.test".parse().unwrap()]);
    assert!(client.set_egress(&id, egress.clone()).await.unwrap().confirmed);
    assert_eq!(client.egress(&id).await.unwrap().deny, egress.denied());
    client.delete_secret(&name).await.unwrap();
    assert!(client.get_secret(&name).await.is_err());
    cluster.check_log().await;
}

#[tokio::test]
async fn e2bs_sdk_stores_secrets_and_sets_rules_whose_values_are_stored_nowhere_in_the_clear() {
    let cluster = Cluster::start(OFTEN).await;
    let (_agent, value) = (cluster.simulated_workers(1).await, random());
    let key = e2b_key_of(&cluster.token(json!({"role": "tenant", "tenant": "acme"})).await);
    let python = repository().join("tests/e2b/.venvs/new/bin/python");
    let mut program = in_clean_environment(python.to_str().unwrap(), cluster.home.path());
    program.arg(repository().join("tests/system/stored_secrets.py")).arg(&value);
    program.envs([
        ("E2B_API_URL", &cluster.http.url),
        ("E2B_SANDBOX_URL", &cluster.http.url),
        ("E2B_API_KEY", &key),
    ]);
    let (code, stdout, stderr) = outcome(&mut program).await;
    assert_eq!((code, stdout.as_str()), (0, "passed\n"), "{stderr}");
    assert_is_nowhere(&cluster, &value).await;
}
