//! `sandfleet mcp`, driven by the protocol's official client.

use std::process::Stdio;

use rmcp::model::{CallToolRequest, CallToolRequestParams, CallToolResult, ClientRequest};
use rmcp::service::{PeerRequestOptions, RunningService};
use rmcp::{RoleClient, ServiceExt};
use serde_json::{Value, json};
use tokio::process::Child;

use crate::harness::{Cluster, assert_has, assert_says, refusal_of, soon, until};

struct Session {
    client: RunningService<RoleClient, ()>,
    server: Child,
}

fn request(tool: &'static str, arguments: Value) -> CallToolRequestParams {
    CallToolRequestParams::new(tool).with_arguments(arguments.as_object().unwrap().clone())
}

impl Session {
    async fn start(cluster: &Cluster, token: &str, options: &str) -> Self {
        let mut command = cluster.cli(&format!("mcp {options}"));
        command.env("SANDFLEET_TOKEN", token).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut server = command.spawn().unwrap();
        let pipes = (server.stdout.take().unwrap(), server.stdin.take().unwrap());
        Self { client: soon("the session begins", ().serve(pipes)).await.unwrap(), server }
    }

    async fn send(&self, tool: &'static str, arguments: Value) -> CallToolResult {
        soon(tool, self.client.call_tool(request(tool, arguments))).await.unwrap()
    }

    async fn call(&self, tool: &'static str, arguments: Value) -> Value {
        let result = self.send(tool, arguments).await;
        assert_ne!(result.is_error, Some(true), "{tool}: {result:?}");
        result.structured_content.unwrap()
    }

    async fn refusal(&self, tool: &'static str, arguments: Value) -> String {
        let result = self.send(tool, arguments).await;
        assert_eq!(result.is_error, Some(true), "{tool}: {result:?}");
        result.content[0].as_text().unwrap().text.clone()
    }

    async fn run(&self, sandbox: &Value, command: &str) -> Value {
        self.call("run", json!({"sandbox": sandbox, "command": command})).await
    }
}

#[tokio::test]
async fn the_official_client_drives_a_whole_session() {
    let cluster = Cluster::start("[leases]\ndefault_ttl = '6s'").await;
    let _agent = cluster.real_worker().await;
    let token = cluster.token(json!({"role": "tenant", "tenant": "acme"})).await;
    let mut session = Session::start(&cluster, &token, "--env FROM_FLAG=one --label by=model").await;
    let tools = session.client.list_all_tools().await.unwrap();
    let mut names: Vec<_> = tools.iter().map(|tool| tool.name.to_string()).collect();
    names.sort();
    assert_eq!(names, ["create", "fork", "list", "pause", "read", "release", "resume", "run", "write"]);
    assert!(tools.iter().all(|tool| tool.description.is_some() && tool.output_schema.is_some()));

    let created = session.call("create", json!({"env": {"FROM_MODEL": "two"}})).await;
    assert_eq!(created["state"], "running");
    let id = &created["id"];
    let path_of = |id: &Value| format!("sandboxes/{}?tenant=acme", id.as_str().unwrap());
    let first = cluster.http.until(&path_of(id), json!({"spec": {"labels": {"by": "model"}}})).await;
    let script = "echo $FROM_FLAG $FROM_MODEL; echo é >&2; exit 3";
    session.call("write", json!({"sandbox": id, "path": "a b/run.sh", "content": script})).await;
    let ran = session.call("run", json!({"sandbox": id, "command": "sh run.sh", "cwd": "a b"})).await;
    assert_has(&ran, json!({"exit_code": 3, "stdout": "one two\n", "stderr": "é\n", "truncated": false}));

    outputs_are_bounded(&session, id).await;
    commands_that_nobody_awaits_are_killed(&session, id).await;
    mistakes_are_told_to_the_model(&session, id).await;
    until("the session has renewed the lease", async || {
        cluster.http.get(&path_of(id)).await.1["status"]["deadline"] != first["status"]["deadline"]
    })
    .await;

    let copies = session.call("fork", json!({"sandbox": id, "count": 2})).await;
    let [changed, unchanged] = [0, 1].map(|place| &copies["sandboxes"][place]["id"]);
    assert_has(&session.run(changed, "rm 'a b/run.sh'").await, json!({"exit_code": 0}));
    let read = session.call("read", json!({"sandbox": unchanged, "path": "a b/run.sh"})).await;
    assert_eq!(read, json!({"content": script, "encoding": "text"}));

    assert_eq!(session.call("pause", json!({"sandbox": id})).await["state"], "paused");
    assert_says(&session.refusal("run", json!({"sandbox": id, "command": "true"})).await, "paused");
    assert_eq!(session.call("resume", json!({"sandbox": id})).await["state"], "running");
    assert_eq!(session.run(id, "ls 'a b'").await["stdout"], "run.sh\n");
    for sandbox in [id, changed] {
        assert_eq!(session.call("release", json!({"sandbox": sandbox})).await["state"], "ended");
    }
    let listed = session.call("list", json!({})).await;
    assert_eq!(listed["sandboxes"], json!([{"id": unchanged, "state": "running"}]));

    let kept = &session.call("create", json!({})).await["id"];
    session.call("pause", json!({"sandbox": kept})).await;
    session.client.cancel().await.unwrap();
    assert!(soon("the server exits", session.server.wait()).await.unwrap().success());
    let later = Session::start(&cluster, &token, "--label by=later").await;
    later.call("resume", json!({"sandbox": kept})).await;
    let resumed = cluster.http.get(&path_of(kept)).await.1;
    cluster.http.until(&path_of(unchanged), json!({"status": {"reason": "expired"}})).await;
    until("the later session has renewed what it resumed", async || {
        let now = cluster.http.get(&path_of(kept)).await.1;
        now["status"]["state"] == "running" && now["status"]["deadline"] != resumed["status"]["deadline"]
    })
    .await;
    later.call("release", json!({"sandbox": kept})).await;
    assert_says(&refusal_of(&mut cluster.cli("mcp --id one")).await, "--id");
    cluster.until_worker_is_clean().await;
}

async fn outputs_are_bounded(session: &Session, id: &Value) {
    let flood = session.run(id, "seq 500000").await;
    let text = flood["stdout"].as_str().unwrap();
    assert!(text.len() < 17 << 10 && text.starts_with("1\n2\n") && text.ends_with("\n500000\n"), "{text}");
    assert_says(text, "[3372511 bytes are left out here]");
    assert_eq!(flood["truncated"], true);

    // No piece can end at 32 KiB, which is within a character.
    let long = "€".repeat(30_000);
    session.call("write", json!({"sandbox": id, "path": "long", "content": long})).await;
    let mut whole = String::new();
    let mut offset = json!(0);
    while !offset.is_null() {
        let piece = session.call("read", json!({"sandbox": id, "path": "long", "offset": offset})).await;
        let content = piece["content"].as_str().unwrap();
        assert!(content.len() <= 32 << 10);
        whole += content;
        offset = piece["next_offset"].clone();
    }
    assert!(whole == long);

    session
        .call("write", json!({"sandbox": id, "path": "bytes", "content": "AP8K", "encoding": "base64"}))
        .await;
    let bytes = session.call("read", json!({"sandbox": id, "path": "bytes"})).await;
    assert_eq!(bytes, json!({"content": "AP8K", "encoding": "base64"}));
}

async fn commands_that_nobody_awaits_are_killed(session: &Session, id: &Value) {
    let is_alive =
        async |file: &str| session.run(id, &format!("kill -0 $(cat {file})")).await["exit_code"] == 0;
    let slow =
        json!({"sandbox": id, "command": "echo $$ >slow; echo begun; sleep 600", "timeout_seconds": 2});
    assert_has(
        &session.call("run", slow).await,
        json!({"exit_code": 124, "timed_out": true, "stdout": "begun\n"}),
    );
    assert!(!is_alive("slow").await);

    let endless = json!({"sandbox": id, "command": "echo $$ >endless; sleep 600", "timeout_seconds": 600});
    let call = ClientRequest::CallToolRequest(CallToolRequest::new(request("run", endless)));
    let sent = session.client.send_cancellable_request(call, PeerRequestOptions::no_options()).await.unwrap();
    until("the command runs", async || is_alive("endless").await).await;
    sent.cancel(None).await.unwrap();
    until("the command is killed", async || !is_alive("endless").await).await;
}

async fn mistakes_are_told_to_the_model(session: &Session, id: &Value) {
    for (tool, arguments, words) in [
        ("create", json!({"network": "outbound"}), "unknown field `network`"),
        ("create", json!({"template": "missing"}), "missing"),
        ("release", json!({"sandbox": "../tokens"}), "sandbox: "),
        ("run", json!({"sandbox": "nobody", "command": "true"}), "nobody"),
        ("run", json!({"sandbox": id, "command": "true", "timeout_seconds": 0}), "use 1 to 3600"),
        ("read", json!({"sandbox": id, "path": "absent"}), "absent"),
        ("read", json!({"sandbox": id, "path": "bytes", "offset": 4}), "use at most 3"),
        ("write", json!({"sandbox": id, "path": "a", "content": "!", "encoding": "base64"}), "not base64"),
    ] {
        assert_says(&session.refusal(tool, arguments).await, words);
    }
}
