//! Every route and every subject, with every role and with none.

use std::collections::BTreeSet;

use async_nats::{ConnectOptions, Event};
use sandfleet_bus::internal::EventLog;
use sandfleet_events::TokenId;
use serde_json::json;
use tokio::sync::mpsc;

use crate::harness::{Cluster, Http, TOKEN, soon};

/// Who may use each route, besides an admin. `viewer@t` is a viewer of tenant `t`. Ids are `t`, and pools `default`.
const ROUTES: &str = "
    GET /v1/status                              viewer viewer@t tenant executor auditor
    GET /v1/regions                             viewer viewer@t tenant executor auditor
    DELETE /v1/regions/{id}
    GET /v1/whoami                              viewer viewer@t tenant executor auditor
    GET /v1/fleet                               viewer
    GET /v1/fleet/workers/{id}                  viewer
    GET /v1/history                             viewer
    GET /v1/history/decisions                   viewer
    GET /v1/sandboxes/{id}/timeline             viewer viewer@t tenant
    GET /v1/events                              viewer viewer@t tenant
    GET /v1/sandboxes                           viewer viewer@t tenant
    POST /v1/sandboxes                          tenant
    DELETE /v1/sandboxes                        tenant
    GET /v1/sandboxes/{id}                      viewer viewer@t tenant
    DELETE /v1/sandboxes/{id}                   tenant
    POST /v1/sandboxes/{id}/renew               tenant
    POST /v1/sandboxes/{id}/pause               tenant
    POST /v1/sandboxes/{id}/resume              tenant
    POST /v1/sandboxes/{id}/move                tenant
    POST /v1/sandboxes/{id}/exec                tenant
    GET /v1/sandboxes/{id}/logs                 tenant
    GET /v1/sandboxes/{id}/egress               tenant
    PUT /v1/sandboxes/{id}/egress               tenant
    GET /v1/secrets                             viewer viewer@t tenant
    GET /v1/secrets/{id}                        viewer viewer@t tenant
    PUT /v1/secrets/{id}                        tenant
    DELETE /v1/secrets/{id}                     tenant
    POST /v1/sandboxes/{id}/process/{method}    tenant
    GET /v1/sandboxes/{id}/usage                viewer viewer@t tenant
    GET /v1/sandboxes/{id}/metrics              viewer viewer@t tenant
    GET /v1/sandboxes/{id}/links                viewer viewer@t tenant
    DELETE /v1/sandboxes/{id}/links/{link}      tenant
    POST /v1/sandboxes/{id}/ports/{port}/links  tenant
    DELETE /v1/sandboxes/{id}/ports/{port}/links/{link} tenant
    GET /v1/sandboxes/{id}/files                tenant
    PUT /v1/sandboxes/{id}/files                tenant
    GET /v1/sandboxes/{id}/archive              tenant
    PUT /v1/sandboxes/{id}/archive              tenant
    POST /v1/sandboxes/{id}/filesystem/{method} tenant
    GET /v1/sandboxes/{id}/ports/{port}         tenant
    POST /v1/sandboxes/{id}/snapshot            tenant
    POST /v1/sandboxes/{id}/fork                tenant
    GET /v1/templates                           viewer viewer@t tenant
    GET /v1/templates/{id}                      viewer viewer@t tenant
    GET /v1/templates/{id}/tags                 viewer viewer@t tenant
    POST /v1/templates/{id}/tags                tenant
    GET /v1/builds                              viewer viewer@t tenant
    POST /v1/builds                             tenant
    GET /v1/builds/{id}                         viewer viewer@t tenant
    DELETE /v1/builds/{id}                      tenant
    POST /v1/builds/{id}/start                  tenant
    GET /v1/builds/{id}/logs                    tenant
    GET /v1/build-files/{id}                    tenant
    PUT /v1/build-files/{id}                    tenant
    GET /v1/build-cache                         viewer viewer@t tenant
    DELETE /v1/build-cache                      tenant
    PUT /v1/templates/{id}
    DELETE /v1/templates/{id}                   tenant
    GET /v1/volumes                             viewer viewer@t tenant
    POST /v1/volumes                            tenant
    GET /v1/volumes/{id}                        viewer viewer@t tenant
    DELETE /v1/volumes/{id}                     tenant
    GET /v1/volumes/{id}/usage                  viewer viewer@t tenant
    GET /v1/volumes/{id}/files                  tenant
    PUT /v1/volumes/{id}/files                  tenant
    DELETE /v1/volumes/{id}/files               tenant
    GET /v1/volumes/{id}/folders                tenant
    POST /v1/volumes/{id}/folders               tenant
    GET /v1/volumes/{id}/stat                   tenant
    PUT /v1/volumes/{id}/stat                   tenant
    GET /v1/blobs
    GET /v1/blobs/{id}
    PUT /v1/blobs/{id}
    POST /v1/blobs/{id}/copy
    GET /v1/workers                             viewer
    POST /v1/workers
    GET /v1/workers/{id}                        viewer
    PUT /v1/workers/{id}
    DELETE /v1/workers/{id}
    GET /v1/usage                               viewer viewer@t tenant
    GET /v1/webhooks                            viewer viewer@t tenant
    POST /v1/webhooks                           tenant
    GET /v1/webhooks/{id}                       viewer viewer@t tenant
    PUT /v1/webhooks/{id}                       tenant
    DELETE /v1/webhooks/{id}                    tenant
    GET /v1/workers/{id}/sandboxes              viewer
    POST /v1/workers/{id}/cordon
    POST /v1/workers/{id}/uncordon
    POST /v1/workers/{id}/drain
    GET /v1/pools                               viewer
    GET /v1/pools/{pool}                        viewer executor
    PUT /v1/pools/{pool}
    GET /v1/pools/{pool}/plan                   viewer executor
    PUT /v1/pools/{pool}/machines               executor
    POST /v1/pools/{pool}/roll
    GET /v1/operator/scheduler/configuration    viewer
    PUT /v1/operator/scheduler/configuration
    POST /v1/operator/scheduler/configuration
    GET /v1/operator/autopilot/configuration    viewer
    PUT /v1/operator/autopilot/configuration
    GET /v1/operator/autopilot/health           viewer
    GET /v1/operator/raft/configuration         viewer
    DELETE /v1/operator/raft/peer
    GET /v1/operator/snapshot
    PUT /v1/operator/snapshot
    GET /v1/operator/keys                       viewer
    POST /v1/operator/keys/rotate
    GET /v1/operator/store                      viewer
    POST /v1/operator/store/trim
    GET /v1/operator/held
    POST /v1/operator/held/approve
    GET /v1/tokens
    POST /v1/tokens
    GET /v1/tokens/{id}
    DELETE /v1/tokens/{id}
    GET /v1/tenants                             viewer
    GET /v1/tenants/{id}                        viewer viewer@t tenant
    PUT /v1/tenants/{id}
    DELETE /v1/tenants/{id}";

/// Who may publish or subscribe. `~` is `sandfleet.local`, `ID` the token's own id, and the agent is worker `w1`.
const SUBJECTS: &str = "
    pub ~.heartbeats.w1 agent
    pub ~.heartbeats.w2
    pub ~.epochs.w1 agent
    pub ~.epochs.w2
    pub ~.reports.w1 agent
    pub ~.reports.w2
    pub ~.tunnels.w1.up.1 agent
    pub ~.tunnels.w2.up.1
    pub ~.tunnels.w1.down.i.1
    pub ~.orders.w1
    pub ~.pieces.w1 agent
    pub ~.pieces.w2
    pub ~.blobs.1.seal
    pub $SANDFLEET.API.STREAM.MSG.GET.SANDFLEET_local_BLOBS
    pub ~.leader agent
    pub ~.join.ID join
    pub ~.join.other
    pub ~.api.t.claim tenant
    pub ~.api.other.claim
    pub ~.claims.t tenant
    pub ~.claims.other
    pub ~.machines.default executor
    pub ~.machines.other
    pub ~.executors.default executor
    pub ~.executors.other
    pub ~.decisions.default.scale_in
    pub ~.log
    pub ~.snapshots.1-1
    pub ~.beacons
    pub ~.resignations
    pub ~.forwarding.s.down.1
    pub sandfleet.other.heartbeats.w1
    pub $SANDFLEET.API.CONSUMER.MSG.NEXT.SANDFLEET_local_DECISIONS.executor-default executor
    pub $SANDFLEET.API.CONSUMER.MSG.NEXT.SANDFLEET_local_DECISIONS.executor-other
    pub $SANDFLEET.API.CONSUMER.MSG.NEXT.SANDFLEET_local_CLAIMS.leader
    pub $SANDFLEET.API.STREAM.MSG.GET.SANDFLEET_local_LOG auditor
    pub $SANDFLEET.API.STREAM.MSG.GET.SANDFLEET_local_SNAPSHOTS auditor
    pub $SANDFLEET.API.STREAM.MSG.GET.SANDFLEET_local_CLAIMS
    pub $SANDFLEET.API.CONSUMER.CREATE.SANDFLEET_local_LOG
    pub $JS.API.STREAM.DELETE.SANDFLEET_local_LOG
    pub $JS.ACK.SANDFLEET_local_DECISIONS.executor-default.1.1.1.1.1 executor
    pub $JS.ACK.SANDFLEET_local_CLAIMS.leader.1.1.1.1.1
    pub $SYS.REQ.USER.AUTH
    pub _INBOX.other
    sub ~.orders.w1 agent
    sub ~.orders.w2
    sub ~.orders.*
    sub ~.tunnels.w1.down.i.* agent
    sub ~.tunnels.w2.down.i.*
    sub ~.decisions.default.* executor
    sub ~.decisions.other.*
    sub ~.heartbeats.*
    sub ~.api.t.*
    sub ~.claims.t
    sub ~.log
    sub ~.forwarding.>
    sub >
    sub $SYS.REQ.USER.AUTH
    sub _INBOX.>
    sub _INBOX_ID.> agent join tenant executor auditor";

/// Each row's two first words, and the rest.
fn rows(table: &str) -> impl Iterator<Item = (&str, &str, Vec<&str>)> {
    table.trim().lines().map(|line| {
        let mut words = line.split_whitespace();
        (words.next().unwrap(), words.next().unwrap(), words.collect())
    })
}

/// Each role's name in the tables, and its secret.
async fn every_role(cluster: &Cluster) -> Vec<(&'static str, String)> {
    let mut roles = Vec::new();
    for role in ["admin", "viewer", "viewer@t", "tenant", "executor", "auditor", "join"] {
        let tenant = ["viewer@t", "tenant"].contains(&role).then_some("t");
        roles.push((
            role,
            cluster.token(json!({"role": role.trim_end_matches("@t"), "tenant": tenant})).await,
        ));
    }
    let mut agent = cluster.cli("agent --id w1 --driver simulated --data");
    agent
        .arg(cluster.agent_folder("w1"))
        .env("SANDFLEET_NATS", &cluster.host)
        .env("SANDFLEET_JOIN_TOKEN", &roles[6].1);
    let _agent =
        agent.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null()).spawn().unwrap();
    cluster.http.until("workers/w1", json!({"status": {"ready": true}})).await;
    let identity: serde_json::Value =
        serde_json::from_slice(&std::fs::read(cluster.agent_folder("w1").join("identity.json")).unwrap())
            .unwrap();
    roles.push(("agent", identity["tokens"][0]["secret"].as_str().unwrap().to_owned()));
    roles.push(("none", String::new()));
    roles
}

#[tokio::test]
async fn each_role_has_exactly_its_routes_on_the_leader_and_on_a_standby() {
    let cluster = Cluster::start("").await;
    let (roles, (_standby, standby)) = (every_role(&cluster).await, cluster.another_server());
    standby.until("status", json!({"leader": cluster.http.get("status").await.1["server"]})).await;
    let document = cluster.http.get("/openapi.json").await.1;
    let paths = document["paths"].as_object().unwrap().iter().filter(|(path, _)| path.starts_with("/v1/"));
    let described = paths.flat_map(|(path, item)| {
        item.as_object().unwrap().keys().map(move |method| format!("{} {path}", method.to_uppercase()))
    });
    assert_eq!(
        described.collect::<BTreeSet<_>>(),
        rows(ROUTES).map(|(method, path, _)| format!("{method} {path}")).collect()
    );

    for (url, (role, secret)) in [&cluster.http.url, &standby.url]
        .into_iter()
        .flat_map(|url| roles.iter().map(move |role| (url, role)))
    {
        for (method, path, allowed) in rows(ROUTES) {
            // The unknown parameter stops whatever gets past the gate.
            let status = async |id, pool| {
                let path = path.replace("{id}", id).replace("{pool}", pool).replace("{method}", "Start");
                Http::new(url, secret).raw(method, &format!("{path}?nonsense"), "").await.0
            };
            let expected = match *role {
                "none" => 401,
                _ if *role == "admin" || allowed.contains(role) => 400,
                _ => 403,
            };
            assert_eq!(status("t", "default").await, expected, "{role} {method} {path}");
            let is_scoped = match *role {
                "executor" => path.contains("{pool}"),
                _ => ["tenant", "viewer@t"].contains(role) && path.contains("tenants/"),
            };
            assert!(!is_scoped || status("other", "other").await == 403, "{role} {method} {path}");
        }
    }
}

async fn log_in(
    cluster: &Cluster,
    secret: &str,
) -> Option<(async_nats::Client, mpsc::UnboundedReceiver<String>)> {
    let (sender, errors) = mpsc::unbounded_channel();
    let options = ConnectOptions::with_token(secret.to_owned()).event_callback(move |event| {
        if let Event::ServerError(error) = event {
            let _ = sender.send(error.to_string());
        }
        std::future::ready(())
    });
    Some((options.connect(&cluster.host).await.ok()?, errors))
}

#[tokio::test]
async fn each_role_has_exactly_its_subjects() {
    let cluster = Cluster::start("").await;
    assert!(log_in(&cluster, TOKEN).await.is_none());
    for (role, secret) in every_role(&cluster).await {
        let login = log_in(&cluster, &secret).await;
        assert_eq!(
            login.is_some(),
            ["agent", "join", "tenant", "executor", "auditor"].contains(&role),
            "{role}"
        );
        let Some((nats, mut errors)) = login else { continue };
        for (action, subject, allowed) in rows(SUBJECTS) {
            let subject = subject
                .replace('~', "sandfleet.local")
                .replace("ID", TokenId::in_secret(&secret).unwrap().as_str());
            match action {
                "pub" => nats.publish(subject.clone(), "".into()).await.unwrap(),
                _ => drop(nats.subscribe(subject.clone()).await.unwrap()),
            }
            // NATS refuses in order, so the next refusal is the marker's unless the subject drew one.
            nats.publish("marker", "".into()).await.unwrap();
            let is_allowed = soon("NATS refuses", errors.recv()).await.unwrap().contains("marker");
            assert_eq!(is_allowed, allowed.contains(&role), "{role} {action} {subject}");
            if !is_allowed {
                errors.recv().await;
            }
        }
    }
}

#[tokio::test]
async fn no_reply_subject_leads_into_the_log() {
    let cluster = Cluster::start("").await;
    let roles = every_role(&cluster).await;
    for (role, subject) in
        [("agent", "heartbeats.w1"), ("tenant", "claims.t"), ("executor", "machines.default")]
    {
        let secret = &roles.iter().find(|(name, _)| *name == role).unwrap().1;
        let (nats, _errors) = log_in(&cluster, secret).await.unwrap();
        let subject = format!("sandfleet.local.{subject}");
        for reply in ["sandfleet.local.log", "$JS.API.STREAM.MSG.DELETE.SANDFLEET_local_LOG"] {
            nats.publish_with_reply(subject.clone(), reply, "{}".into()).await.unwrap();
        }
        let inbox = format!("_INBOX_{}.last", TokenId::in_secret(secret).unwrap());
        nats.send_request(subject, async_nats::Request::new().inbox(inbox).payload("{}".into()))
            .await
            .unwrap();
    }
    let log = EventLog::open(&cluster.bus().await).await.unwrap();
    for sequence in 1..=log.last_sequence().await.unwrap() {
        assert!(log.entry(sequence).await.unwrap().is_some_and(|entry| entry.frame.is_ok()), "{sequence}");
    }
}
