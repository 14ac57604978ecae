//! Webhooks, against receivers that these tests run on loopback.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::fs;
use std::sync::{Arc, Mutex};

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use sandfleet_bus::Client;
use sandfleet_events::{NewWebhook, WebhookChanges};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::process::Command;

use crate::harness::{
    Cluster, Http, TOKEN, assert_has, assert_says, eventually, json_of, outcome, private_host, repository,
};

/// Checks each delivery with the specification's own library, and E2B's signature as E2B's docs do.
const VERIFY: &str = r#"
import base64, hashlib, json, sys
from standardwebhooks import Webhook
secret, deliveries = sys.argv[1], json.loads(sys.argv[2])
for delivery in deliveries:
    body, headers = delivery["body"], delivery["headers"]
    Webhook(secret if secret.startswith("whsec_") else secret.encode()).verify(body, headers)
    if not secret.startswith("whsec_"):
        digest = hashlib.sha256((secret + body).encode()).digest()
        assert headers["e2b-signature"] == base64.b64encode(digest).decode().rstrip("=")
print(len(deliveries))
"#;
/// In place of a status: the receiver never answers.
const HANG: u16 = 0;

#[derive(Clone, Debug, Serialize)]
struct Delivery {
    headers: BTreeMap<String, String>,
    body: String,
    status: u16,
}

impl Delivery {
    fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

/// The status for a body.
type Manner = fn(&str) -> u16;

#[derive(Clone)]
struct Receiver {
    url: String,
    state: Arc<Mutex<(Manner, Vec<Delivery>)>>,
}

impl Receiver {
    async fn start(host: &str, manner: Manner) -> Self {
        let listener = TcpListener::bind((host, 0)).await.unwrap();
        let url = format!("http://{}/hook", listener.local_addr().unwrap());
        let receiver = Self { url, state: Arc::new(Mutex::new((manner, Vec::new()))) };
        let serving = receiver.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let receiver = serving.clone();
                let service = service_fn(move |request| receiver.clone().answer(request));
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(socket), service),
                );
            }
        });
        receiver
    }

    async fn answer(self, request: Request<Incoming>) -> Result<Response<String>, Infallible> {
        let (head, body) = request.into_parts();
        let Ok(body) = body.collect().await else { return Ok(Response::default()) };
        let body = String::from_utf8(body.to_bytes().into()).unwrap();
        let headers =
            head.headers.iter().map(|(name, value)| (name.to_string(), value.to_str().unwrap().to_owned()));
        let status = {
            let (manner, deliveries) = &mut *self.state.lock().unwrap();
            let status = manner(&body);
            deliveries.push(Delivery { headers: headers.collect(), body, status });
            status
        };
        if status == HANG {
            std::future::pending::<()>().await;
        }
        Ok(Response::builder().status(status).header("location", "/elsewhere").body(String::new()).unwrap())
    }

    fn turn(&self, manner: Manner) {
        self.state.lock().unwrap().0 = manner;
    }

    fn attempts(&self) -> Vec<Delivery> {
        self.state.lock().unwrap().1.clone()
    }

    /// Waits until it has accepted so many different messages, and gives them in the order of their arrival.
    async fn accepted(&self, count: usize) -> Vec<Value> {
        eventually(&format!("{count} deliveries are accepted"), async || {
            let mut ids = BTreeSet::new();
            let accepted = self.attempts().into_iter().filter(|attempt| attempt.status / 100 == 2);
            let accepted = accepted.filter(|attempt| ids.insert(attempt.headers["webhook-id"].clone()));
            Some(accepted.map(|attempt| attempt.json()).collect::<Vec<_>>()).filter(|all| all.len() >= count)
        })
        .await
    }

    async fn is_signed_by(&self, secret: &str) -> bool {
        let mut python = Command::new(repository().join("tests/e2b/.venvs/new/bin/python"));
        let attempts = self.attempts();
        let (_, stdout, stderr) =
            outcome(python.args(["-c", VERIFY, secret, &json!(attempts).to_string()])).await;
        assert!(stderr.is_empty() || stderr.contains("No matching signature"), "{stderr}");
        !attempts.is_empty() && stdout.trim() == attempts.len().to_string()
    }
}

/// Its path, and its secret.
async fn create(http: &Http, receiver: &Receiver, types: &[&str]) -> (String, String) {
    let (status, issued) = http.post("webhooks", json!({"url": receiver.url, "types": types})).await;
    assert_eq!(status, 201, "{issued}");
    (format!("webhooks/{}", issued["id"].as_str().unwrap()), issued["secret"].as_str().unwrap().to_owned())
}

async fn claim_and_release(http: &Http, id: &str) {
    http.claim(json!({"id": id})).await;
    assert_eq!(http.delete(&format!("sandboxes/{id}")).await.0, 200);
}

async fn until_it_fails_with(http: &Http, path: &str, words: &str) -> Value {
    eventually(&format!("{path} fails with {words}"), async || {
        let webhook = http.get(path).await.1;
        webhook["status"]["message"].as_str()?.contains(words).then(|| webhook.clone())
    })
    .await
}

#[tokio::test]
async fn every_event_arrives_signed_through_failures_a_trim_a_failover_and_a_restart() {
    const TYPES: &[&str] = &["SandboxClaimed", "sandbox_ended"];
    let mut cluster = Cluster::start("").await;
    let (_agent, (mut second, standby)) = (cluster.simulated_workers(1).await, cluster.another_server());
    let (http, host) = (cluster.http.clone(), private_host());
    let healthy = Receiver::start(&host, |_| 204).await;
    let down = Receiver::start(&host, |_| 503).await;
    let picky =
        Receiver::start(&host, |body| if body.contains(r#""sandbox":"s0""#) { 400 } else { 200 }).await;
    let (slow, gone) = (Receiver::start(&host, |_| HANG).await, Receiver::start(&host, |_| 410).await);
    let moved = Receiver::start(&host, |_| 307).await;
    standby.until("status", json!({"leader": http.get("status").await.1["server"]})).await;
    let (of_slow, of_picky) = (create(&standby, &slow, TYPES).await.0, create(&http, &picky, TYPES).await.0);
    let (of_gone, of_moved) = (create(&http, &gone, TYPES).await.0, create(&http, &moved, TYPES).await.0);
    let (of_healthy, healthy_secret) = create(&http, &healthy, TYPES).await;
    let (of_down, secret) = create(&http, &down, TYPES).await;
    for number in 0..10 {
        claim_and_release(&http, &format!("s{number}")).await;
    }

    let events = http.history("type=SandboxClaimed,SandboxEnded").await;
    let by_index = |mut bodies: Vec<Value>| {
        bodies.sort_by_key(|body| body["data"]["index"].as_u64());
        bodies
    };
    let expected: Vec<_> = events
        .iter()
        .map(|event| json!({"type": event["type"], "timestamp": event["at"], "data": event}))
        .collect();
    assert_eq!(by_index(healthy.accepted(20).await), expected);
    standby.until(&of_healthy, json!({"status": {"pending": 0, "delivered": 20, "message": null}})).await;
    assert_eq!(healthy.attempts().len(), 20);
    assert!(healthy.is_signed_by(&healthy_secret).await && !healthy.is_signed_by(&secret).await);
    assert_has(&http.get(&of_slow).await.1, json!({"status": {"pending": 20, "delivered": 0}}));
    http.until(&of_picky, json!({"status": {"pending": 2, "delivered": 18}})).await;
    assert_has(&until_it_fails_with(&http, &of_gone, "410").await, json!({"enabled": false}));
    until_it_fails_with(&http, &of_moved, "no redirect is followed").await;
    assert_has(&until_it_fails_with(&standby, &of_down, "503").await, json!({"status": {"pending": 20}}));
    let export = outcome(&mut cluster.cli("audit export")).await.1;
    assert!(export.contains("WebhookSaved") && !export.contains(&secret["whsec_".len()..]));
    assert!(http.history("type=WebhookSaved").await.iter().all(|event| event.get("data").is_none()));

    json_of(&mut cluster.cli("operator store trim --force")).await;
    cluster.server.kill().await;
    standby.until_leading().await;
    picky.turn(|_| 200);
    assert_eq!(by_index(picky.accepted(20).await), expected);
    second.kill().await;
    down.turn(|_| 200);
    cluster.server.start_again();
    let accepted = down.accepted(20).await;
    let place = |body: &Value| accepted.iter().position(|own| own == body).unwrap();
    assert!(expected.chunks(2).all(|life| place(&life[0]) < place(&life[1])), "each sandbox's come in order");
    let attempts: BTreeSet<_> = down
        .attempts()
        .into_iter()
        .map(|attempt| (attempt.headers["webhook-id"].clone(), attempt.body))
        .collect();
    assert_eq!(attempts.len(), 20, "a message keeps its id and its body");
    assert!(down.is_signed_by(&secret).await);

    let id = of_slow.trim_start_matches("webhooks/");
    let another = Receiver::start(&host, |_| 200).await;
    json_of(&mut cluster.cli(&format!("webhook set {id} --receiver {}", another.url))).await;
    assert_eq!(by_index(another.accepted(20).await), expected);
    json_of(&mut cluster.cli(&format!("webhook delete {id}"))).await;
    assert_eq!(json_of(&mut cluster.cli("webhook list")).await["items"].as_array().unwrap().len(), 5);
    assert_says(&outcome(&mut cluster.cli("webhook list")).await.1, "disabled");
}

#[tokio::test]
async fn a_tenants_webhook_gets_only_its_own_events_and_reaches_only_what_the_operator_allows() {
    let (host, closed_host) = (private_host(), private_host());
    let mut cluster = Cluster::start(&format!("[webhooks]\nallow = ['{host}', '127.0.0.1']")).await;
    let (_agent, http) = (cluster.simulated_workers(1).await, cluster.http.clone());
    let token = cluster.token(json!({"role": "tenant", "tenant": "acme"})).await;
    let acme = Http::new(&http.url, &token);
    let (own, closed) = (Receiver::start(&host, |_| 200).await, Receiver::start(&closed_host, |_| 200).await);
    let mut named = Receiver::start("127.0.0.1", |_| 200).await;
    named.url = named.url.replace("127.0.0.1", "localhost");
    for url in [closed.url.clone(), closed.url.replace(&closed_host, &format!("[::ffff:{closed_host}]"))] {
        let (status, refusal) = acme.post("webhooks", json!({"url": url})).await;
        assert_eq!(status, 400, "{refusal}");
        assert_says(&refusal.to_string(), "webhooks.allow");
    }
    for body in [json!({"url": own.url, "types": ["Nonsense"]}), json!({"url": own.url, "secret": "weak"})] {
        assert_eq!(acme.post("webhooks", body).await.0, 400);
    }
    let of_admin =
        json_of(&mut cluster.cli(&format!("webhook create {} --type SandboxEnded", closed.url))).await;
    let of_admin = format!("webhooks/{}", of_admin["id"].as_str().unwrap());
    assert_eq!(
        [acme.get(&of_admin).await.0, acme.put(&of_admin, json!({})).await.0, acme.delete(&of_admin).await.0],
        [404; 3]
    );

    let client = Client::connect(&cluster.nats_url_with(&token), Default::default()).await.unwrap();
    let client = client.as_tenant("acme".parse().unwrap());
    assert!(client.create_webhook(NewWebhook::new(&closed.url)).await.is_err());
    let (of_named, _) = create(&acme, &named, &["SandboxEnded"]).await;
    let issued = client.create_webhook(NewWebhook::new(&own.url)).await.unwrap();
    let (id, since) = (issued.webhook.id, http.get("status").await.1["index"].clone());
    claim_and_release(&http, "theirs").await;
    claim_and_release(&acme, "ours").await;
    let feed = acme.feed(&format!("from={since}&follow=false"), &[]).await.rest().await;
    let sent: Vec<_> = own.accepted(feed.len()).await.into_iter().map(|body| body["data"].clone()).collect();
    assert_eq!(sent, feed);
    assert!(own.is_signed_by(issued.secret.expose()).await);
    assert_eq!((named.accepted(1).await.len(), closed.accepted(2).await.len()), (1, 2));
    assert_eq!(client.list_webhooks().await.unwrap().items.len(), 2);
    let mut changes = WebhookChanges::default();
    changes.url = Some(closed.url.clone());
    assert!(client.update_webhook(&id, changes).await.is_err());

    let given = http.post("webhooks?tenant=acme", json!({"url": closed.url, "enabled": false})).await.1;
    assert_has(&given, json!({"tenant": "acme", "is_trusted": true}));
    let changed =
        acme.put(&format!("webhooks/{}", given["id"].as_str().unwrap()), json!({"url": own.url})).await.1;
    assert_has(&changed, json!({"is_trusted": false, "enabled": false}));

    acme.until(&of_named, json!({"status": {"pending": 0}})).await;
    cluster.server.kill().await;
    fs::write(cluster.home.path().join("config.toml"), "").unwrap();
    let before = [&own, &named].map(|receiver| receiver.attempts().len());
    cluster.server.start_again();
    http.until_leading().await;
    claim_and_release(&acme, "later").await;
    for path in [of_named, format!("webhooks/{id}")] {
        until_it_fails_with(&acme, &path, "closed to tenants").await;
    }
    closed.accepted(3).await;
    assert_eq!([&own, &named].map(|receiver| receiver.attempts().len()), before);
    assert!(client.get_webhook(&id).await.unwrap().status.pending > 0);
    client.delete_webhook(&id).await.unwrap();
    assert!(client.get_webhook(&id).await.is_err());
    cluster.check_log().await;
}

#[tokio::test]
async fn e2bs_routes_list_and_send_lifecycle_events() {
    let cluster = Cluster::start("").await;
    let (_agent, http) = (cluster.simulated_workers(1).await, &cluster.http);
    let other = cluster.token(json!({"role": "tenant", "tenant": "other"})).await;
    let call_as = async |key: &str, method: &str, path: &str, body: Value| {
        let answer =
            http.send(method, &format!("/events/{path}"), &[("x-api-key", key)], body.to_string()).await;
        let (head, body) = answer.unwrap().into_parts();
        (
            head.status.as_u16(),
            serde_json::from_slice::<Value>(&body.collect().await.unwrap().to_bytes()).unwrap(),
        )
    };
    let call = async |method: &str, path: &str, body: Value| call_as(TOKEN, method, path, body).await;
    let receiver = Receiver::start(&private_host(), |_| 200).await;
    let types =
        ["created", "updated", "paused", "resumed", "killed"].map(|step| format!("sandbox.lifecycle.{step}"));
    let wanted = json!({"name": "n", "url": receiver.url, "enabled": true, "events": types, "signatureSecret": "plain"});
    assert_eq!(call_as(&other, "POST", "webhooks", wanted.clone()).await.0, 400);
    let (status, webhook) = call("POST", "webhooks", wanted).await;
    assert!(status == 201 && webhook.get("signatureSecret").is_none(), "{webhook}");
    let path = format!("webhooks/{}", webhook["id"].as_str().unwrap());
    assert_eq!(call("GET", "webhooks", json!({})).await.1, json!([webhook]));
    assert_eq!(call_as(&other, "GET", &path, json!({})).await.0, 404);

    let uid = http.claim(json!({"id": "a", "labels": {"user": "u1"}})).await["uid"].clone();
    for action in ["renew", "pause", "resume"] {
        assert_eq!(http.post(&format!("sandboxes/a/{action}"), json!({})).await.0, 200);
    }
    http.delete("sandboxes/a").await;
    let sent = receiver.accepted(5).await;
    assert_eq!(sent.iter().map(|event| event["type"].as_str().unwrap()).collect::<Vec<_>>(), types);
    let data = json!({"sandbox_metadata": {"user": "u1"}, "kill_reason": "request"});
    assert_has(&sent[4], json!({"sandbox_id": uid, "sandboxId": uid, "event_data": data}));
    assert!(receiver.is_signed_by("plain").await);
    claim_and_release(http, "b").await;
    let listed =
        call("GET", &format!("sandboxes/{}?orderAsc=true", uid.as_str().unwrap()), json!({})).await.1;
    assert_eq!(listed, json!(sent));
    assert_eq!(call("GET", "sandboxes?offset=2&limit=2", json!({})).await.1, json!([sent[4], sent[3]]));
    assert_eq!(call_as(&other, "GET", "sandboxes", json!({})).await.1, json!([]));

    let changed =
        call("PATCH", &path, json!({"enabled": false, "events": ["sandbox.lifecycle.killed"]})).await.1;
    assert_has(&changed, json!({"enabled": false, "name": "n", "events": ["sandbox.lifecycle.killed"]}));
    assert_eq!(call("DELETE", &path, json!({})).await.0, 200);
    assert_eq!(call("GET", &path, json!({})).await.0, 404);
}
