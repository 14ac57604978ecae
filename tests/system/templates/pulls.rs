//! Claims that name an image, which a sandbox of their tenant pulls.

use std::fs;

use futures::future::join_all;
use sandfleet_bus::Client;
use sandfleet_events::Claim;
use serde_json::{Value, json};

use super::registry::{LOGIN, Registry, busybox_layer};
use super::{digest, noise, tar};
use crate::harness::{Http, assert_has, assert_says, outcome, until};

async fn assert_refused(http: &Http, claim: Value, status: u16, words: &str) {
    let (answered, body) = http.post("sandboxes", claim).await;
    assert_eq!(answered, status, "{body}");
    assert_says(body["error"]["message"].as_str().unwrap(), words);
}

#[tokio::test]
async fn claims_of_an_image_share_one_pull_that_has_only_their_tenants_network_and_rights() {
    let registry = Registry::start().await;
    let (cluster, _agent) = registry.fleet("bubblewrap,runc").await;
    let (address, home) = (&registry.address, cluster.home.path());
    let (base, secret) = (busybox_layer(home), tar(&[("secret", noise(300_000))]));
    registry.publish("v1", &[&base], json!({"Env": ["FROM_IMAGE=yes"], "WorkingDir": "/app"}));
    registry.publish("v2", &[&base, &secret], json!({}));
    let tenant = async |name: &str| {
        Http::new(&cluster.http.url, &cluster.token(json!({"role": "tenant", "tenant": name})).await)
    };
    let (red, blue) = (tenant("red").await, tenant("blue").await);

    // A worker that has not opened its loopback keeps a pull from it, as it would any sandbox.
    let _closed = cluster.start_agent("w2", "--driver bubblewrap --pool closed");
    cluster.http.until("workers/w2", json!({"status": {"ready": true}})).await;
    let elsewhere = json!({"image": format!("{address}/public:v1"), "pool": "closed"});
    assert_refused(&red, elsewhere, 400, "--allow-outbound").await;
    assert_eq!(registry.requests_for("/"), 0);

    let claim = |id: &str| json!({"id": id, "image": "busybox:v1", "memory_mib": 64});
    let (status, early) = red.post("sandboxes?timeout=1ms", claim("a")).await;
    assert_eq!((status, &early["error"]["code"]), (503, &json!("pulling")), "{early}");
    let sandboxes = join_all(["a", "b", "c"].map(|id| red.claim(claim(id)))).await;
    assert_has(
        &sandboxes[0],
        json!({"spec": {"image": "busybox:v1", "network": "none"}, "status": {"state": "running"}}),
    );
    assert_has(&red.shell("a", "echo $FROM_IMAGE $PWD").await, json!({"stdout": "yes /app\n"}));
    assert_eq!(red.post("sandboxes", claim("a")).await.0, 200);
    let (status, forks) = red.post("sandboxes/a/fork", json!({})).await;
    assert_eq!(
        (status, &forks["items"][0]["sandbox"]["spec"]["image"]),
        (200, &json!("busybox:v1")),
        "{forks}"
    );
    let client = Client::connect(&cluster.nats_url(), Default::default())
        .await
        .unwrap()
        .as_tenant("red".parse().unwrap());
    client.enqueue(serde_json::from_value::<Claim>(claim("queued")).unwrap()).await.unwrap();
    red.until("sandboxes/queued", json!({"status": {"state": "running"}})).await;
    assert_eq!((registry.requests_for("manifests/v1"), registry.requests_for(&digest(&base))), (1, 1));

    // A login opens a private image for who sends it, and of its layers only the new one is fetched.
    let private = format!("{address}/private:v2");
    fs::create_dir(home.join(".docker")).unwrap();
    fs::write(home.join(".docker/config.json"), json!({"auths": {address: {"auth": LOGIN}}}).to_string())
        .unwrap();
    let (code, stdout, stderr) =
        outcome(&mut cluster.cli(&format!("run --tenant red --image {private} -- ls /secret"))).await;
    assert_eq!((code, stdout.as_str()), (0, "/secret\n"), "{stderr}");
    assert_eq!(registry.requests_for(&digest(&base)), 1);
    let wrong = json!({"username": "me", "password": "a-wrong-password"});
    assert_refused(&blue, json!({"image": private}), 400, "send a login").await;
    assert_refused(
        &red,
        json!({"image": private, "image_login": wrong}),
        400,
        "check the name and the login",
    )
    .await;
    let blobs = cluster.http.list("blobs?").await;
    assert_has(
        blobs.iter().find(|blob| blob["digest"] == digest(&secret)).unwrap(),
        json!({"tenant": "red"}),
    );

    // The region has red's layer, but to name it in a manifest is not to have it.
    registry.publish("guess", &[&secret], json!({}));
    let guess = json!({"image": "thief:guess"});
    registry.files.lock().unwrap().insert(format!("sha256:{}", digest(&secret)), noise(secret.len()));
    assert_refused(&blue, guess.clone(), 400, "does not have its digest").await;
    registry.files.lock().unwrap().remove(&format!("sha256:{}", digest(&secret)));
    assert_refused(&blue, guess, 400, "404").await;

    let (status, limits) = cluster.http.put("tenants/blue", json!({"max_stored_mib": 1})).await;
    assert_eq!(status, 200, "{limits}");
    registry.publish("large", &[&tar(&[("a", noise(2 << 20))])], json!({}));
    assert_refused(&blue, json!({"image": "app:large"}), 429, "max_stored_mib").await;
    assert_refused(&blue, json!({"image": "No Image"}), 400, "no reference").await;
    assert_refused(&blue, json!({"image": "a", "template": "b"}), 400, "one of the two").await;

    until("the pulls' sandboxes have ended", async || {
        let sandboxes = cluster.http.list("sandboxes?").await;
        let mut pulls =
            sandboxes.iter().filter(|sandbox| sandbox["spec"]["labels"]["sandfleet/pull"].is_string());
        pulls.all(|pull| pull["status"]["state"] == "ended")
    })
    .await;
    let said = json!(cluster.http.history("").await).to_string() + &cluster.server.log();
    assert!(said.contains("sandfleet/pull") && !said.contains("a-wrong-password") && !said.contains(LOGIN));
    cluster.check_log().await;
}
