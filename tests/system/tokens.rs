//! Tenants, revocation, and machines that join.

use http_body_util::BodyExt;
use sandfleet_bus::internal::Bus;
use sandfleet_bus::{Client, ClientError};
use sandfleet_events::{ErrorCode, TokenId};
use serde_json::{Value, json};

use crate::harness::{
    Cluster, Http, Process, QUICK_POOL, SMALL_GROUP, TOKEN, assert_has, assert_says, eventually, json_of,
    outcome, refusal_of, soon,
};

#[tokio::test]
async fn a_tenant_sees_only_its_own_and_the_bus_is_no_way_around_its_limits() {
    let cluster = Cluster::start("").await;
    let (admin, _agent) = (&cluster.http, cluster.simulated_workers(1).await);
    let secret = outcome(&mut cluster.cli("token create --role tenant --tenant acme --name ci"))
        .await
        .1
        .trim()
        .to_owned();
    let acme = Http::new(&admin.url, &secret);
    admin.claim(json!({"id": "a", "labels": {"k": "v"}})).await;
    assert_eq!(acme.get("sandboxes/a").await.0, 404);
    assert_eq!(acme.get("sandboxes/a?tenant=default").await.0, 403);
    assert_has(&acme.claim(json!({"id": "a", "labels": {"k": "v"}})).await, json!({"tenant": "acme"}));
    assert_eq!((acme.list("sandboxes?").await.len(), admin.list("sandboxes?").await.len()), (1, 2));
    let seen = acme.history("").await;
    assert!(
        !seen.is_empty() && seen.iter().all(|event| event["tenant"] == "acme" && event["sandbox"] == "a")
    );
    assert_eq!(acme.delete("sandboxes").await.0, 400);
    assert_eq!(acme.delete("sandboxes?label=k=v").await.1, json!({"released": 1}));

    json_of(&mut cluster.cli("tenant set acme max_sandboxes=1 max_priority=60 pools=default,ci")).await;
    let bus = Client::connect(&cluster.nats_url_with(&secret), Default::default()).await.unwrap();
    let bus = bus.as_tenant("acme".parse().unwrap());
    let refusal = async |body: Value| match bus.claim(serde_json::from_value(body).unwrap()).await {
        Err(ClientError::Api(error)) => Some(error.code),
        other => other.map(|_| None).unwrap(),
    };
    assert_eq!(refusal(json!({"priority": 61})).await, Some(ErrorCode::Forbidden));
    assert_eq!([refusal(json!({"id": "b"})).await, refusal(json!({})).await], [None, Some(ErrorCode::Quota)]);
    assert_eq!(acme.post("sandboxes", json!({})).await.0, 429);
    let id = TokenId::in_secret(&secret).unwrap();
    assert_has(&acme.history("sandbox=b").await[0], json!({"asked_by": id}));

    let mut forged = async_nats::HeaderMap::new();
    for _ in 0..2 {
        forged.append("Nats-Request-Info", r#"{"user": "nobody"}"#);
    }
    let raw = Bus::connect(&cluster.nats_url_with(&secret).parse().unwrap(), Default::default(), "test")
        .await
        .unwrap();
    raw.nats
        .request_with_headers(raw.subjects.api("acme", "release"), forged, r#"{"id": "b"}"#.into())
        .await
        .unwrap();
    assert_has(&acme.history("sandbox=b&type=SandboxEnded").await[0], json!({"asked_by": id}));
    json_of(&mut cluster.cli("operator scheduler set reject_claims=true")).await;
    assert_eq!(
        (refusal(json!({})).await, acme.post("sandboxes", json!({})).await.0),
        (Some(ErrorCode::Forbidden), 403)
    );
    let mut refusals = acme.feed("type=ClaimRefused", &[]).await;
    bus.enqueue(serde_json::from_value(json!({"id": "c"})).unwrap()).await.unwrap();
    assert_has(&refusals.next().await.unwrap(), json!({"error": {"code": "forbidden"}}));
    admin.claim(json!({})).await;

    let feed = acme.send("GET", "events", &[], "").await.unwrap().into_body();
    assert_says(&refusal_of(&mut cluster.cli("tenant delete acme")).await, "revoke its tokens");
    json_of(&mut cluster.cli(&format!("token revoke {id}"))).await;
    assert_eq!(acme.get("sandboxes").await.0, 401);
    assert!(soon("its feed ends", feed.collect()).await.is_err());
    cluster.server.until_it_says(&format!("closing a connection of token.local.{id}")).await;
    assert!(
        !admin
            .history("")
            .await
            .iter()
            .any(|event| event.to_string().contains(&secret[20..]) || event.get("digest").is_some())
    );
}

#[tokio::test]
async fn an_executor_hands_its_machines_a_join_token_and_each_gets_its_own_until_it_is_scaled_in() {
    let cluster = Cluster::start(&format!("{QUICK_POOL}{SMALL_GROUP}")).await;
    let (http, file) = (&cluster.http, cluster.home.path().join("join"));
    std::fs::write(&file, format!("\u{feff}{}\r\n", cluster.token(json!({"role": "join"})).await)).unwrap();
    let mut command = cluster.cli("executor --provider local --interval 200ms --data");
    command.arg(cluster.home.path().join("executor"));
    command.env("SANDFLEET_NATS", cluster.nats_url_with(&cluster.token(json!({"role": "executor"})).await));
    assert_says(&refusal_of(&mut command).await, "need a join token");
    command.arg("--join-token-file").arg(&file);
    let _executor = Process::start(command, cluster.home.path().join("executor.log"));

    let worker = http.claim(json!({"id": "a"})).await["status"]["worker"].clone();
    assert_eq!(http.shell("a", "echo joined").await["stdout"], "joined\n");
    let agents = async || {
        http.list("tokens?").await.into_iter().filter(|token| token["role"] == "agent").collect::<Vec<_>>()
    };
    assert_has(&agents().await[0], json!({"worker": worker, "pool": "default"}));
    http.delete("sandboxes/a").await;
    http.until("workers", json!({"items": []})).await;
    assert!(agents().await.is_empty());
}

#[tokio::test]
async fn an_agent_outlives_its_join_token_and_once_revoked_returns_only_with_a_new_one() {
    let cluster = Cluster::start("[heartbeats]\nnot_ready_after = '1s'").await;
    let (http, join) = (&cluster.http, cluster.token(json!({"role": "join", "pool": "ci"})).await);
    let start = |join: &str, folder: &str| {
        let mut command = cluster.cli("agent --id w1 --driver simulated --pool ci --data");
        command
            .arg(cluster.agent_folder(folder))
            .env("SANDFLEET_NATS", &cluster.host)
            .env("SANDFLEET_JOIN_TOKEN", join);
        Process::start(command, cluster.home.path().join(format!("{folder}.log")))
    };
    let is_ready =
        async |ready: bool| http.until("workers/w1", json!({"pool": "ci", "status": {"ready": ready}})).await;
    let mut agent = start(&join, "first");
    is_ready(true).await;
    let mut impostor = start(&join, "second");
    assert_eq!(impostor.exit_code().await, Some(1));
    assert_says(&impostor.log(), "has joined already");

    http.delete(&format!("tokens/{}", TokenId::in_secret(&join).unwrap())).await;
    agent.kill().await;
    is_ready(false).await;
    agent.start_again();
    is_ready(true).await;

    let own = http.list("tokens?").await.into_iter().find(|token| token["role"] == "agent").unwrap();
    http.delete(&format!("tokens/{}", own["id"].as_str().unwrap())).await;
    is_ready(false).await;
    agent.until_it_says("NATS refused the credentials").await;
    agent.kill().await;
    let _agent = start(&cluster.token(json!({"role": "join", "pool": "ci"})).await, "first");
    is_ready(true).await;

    let brief = cluster.token(json!({"role": "executor", "ttl": "2s"})).await;
    Http::new(&http.url, &brief).until("status", json!({"error": {"code": "unauthenticated"}})).await;
    assert!(Client::connect(&cluster.nats_url_with(&brief), Default::default()).await.is_err());
}

#[tokio::test]
async fn a_create_program_gets_the_join_token_and_never_the_executors_own() {
    let cluster = Cluster::start(&format!("[pools.default]\n{SMALL_GROUP}")).await;
    let (own, join) =
        (cluster.token(json!({"role": "executor"})).await, cluster.token(json!({"role": "join"})).await);
    let home = cluster.home.path();
    let programs = "create = ['sh', '-c', 'env > draft; mv draft seen', '{id}']\ndelete = ['true', '{id}']\nlist = ['true']";
    std::fs::write(home.join("programs.toml"), programs).unwrap();
    let mut command = cluster.cli("executor --provider command --config programs.toml");
    command
        .current_dir(home)
        .env("SANDFLEET_NATS", cluster.nats_url_with(&own))
        .env("SANDFLEET_JOIN_TOKEN", &join);
    let _executor = Process::start(command, home.join("executor.log"));
    let seen =
        eventually("a machine is created", async || std::fs::read_to_string(home.join("seen")).ok()).await;
    assert!(seen.contains(&join) && !seen.contains(&own) && !seen.contains(TOKEN), "{seen}");
}
