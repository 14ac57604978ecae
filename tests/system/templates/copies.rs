//! Templates on real workers, and snapshots and forks of their sandboxes.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::{noise, tar};
use crate::harness::{Cluster, Http, Process, assert_has, assert_says, sandbox_folders, until};

/// A shell and a few of this machine's programs, with their libraries.
fn make_root(root: &Path) {
    let programs = ["sh", "cat", "head", "ls", "mkdir", "rm"].map(|name| format!("/bin/{name}"));
    let listing = std::process::Command::new("ldd").args(&programs).output().unwrap().stdout;
    let listing = String::from_utf8(listing).unwrap();
    let libraries = listing.split_whitespace().filter(|word| word.starts_with('/') && !word.ends_with(':'));
    let texts = ["/data/gone", "/data/old/inner"];
    for path in libraries.chain(programs.iter().map(String::as_str)).chain(texts) {
        let copy = root.join(&path[1..]);
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        if texts.contains(&path) { fs::write(copy, "image\n") } else { fs::copy(path, copy).map(drop) }
            .unwrap();
    }
}

async fn output(http: &Http, sandbox: &str, script: &str) -> Value {
    let result = http.shell(sandbox, script).await;
    assert_has(&result, json!({"exit_code": 0, "stderr": ""}));
    result["stdout"].clone()
}

async fn snapshot(http: &Http, sandbox: &str, name: &str) -> Value {
    let (status, template) = http.post(&format!("sandboxes/{sandbox}/snapshot"), json!({"name": name})).await;
    assert_eq!(status, 201, "{template}");
    template
}

/// It has only an agent's own rights on NATS.
async fn joined_worker(cluster: &Cluster, id: &str, options: &str) -> Process {
    let mut command =
        cluster.cli(&format!("agent --id {id} --cpu-millis 16000 --memory-mib 16000 {options} --data"));
    command.arg(cluster.agent_folder(id)).env("SANDFLEET_NATS", format!("nats://{}:4222", cluster.host));
    command.env("SANDFLEET_JOIN_TOKEN", cluster.token(json!({"role": "join"})).await);
    let agent = Process::start(command, cluster.home.path().join(format!("{id}.log")));
    cluster.http.until(&format!("workers/{id}"), json!({"status": {"ready": true}})).await;
    agent
}

#[tokio::test]
async fn a_snapshot_outlives_its_worker_and_its_template_and_a_fork_has_the_files_and_the_claim() {
    assert!(rustix::process::geteuid().is_root(), "images need root: run the tests as root");
    let cluster = Cluster::start("[images]\nkeep_unused = '200ms'\nmax_tenant_mib = 2").await;
    let (admin, root) = (&cluster.http, cluster.home.path().join("root"));
    let http = &Http::new(&admin.url, &cluster.token(json!({"role": "tenant", "tenant": "t"})).await);
    let mut first = joined_worker(&cluster, "w1", "--driver bubblewrap,runc").await;
    make_root(&root);
    let words = format!("small --disk-mib 64 --image {}", root.display());
    let template = cluster.add_template(&words).await.0;
    assert_eq!(cluster.add_template(&words).await.0, template);

    http.claim(json!({"id": "a", "template": "small", "memory_mib": 128})).await;
    output(http, "a", "cd /data; rm -r gone old; mkdir old; echo a >old/new; echo a >.wh.plain").await;
    let saved = snapshot(http, "a", "one").await;
    assert_has(
        &saved,
        json!({"tenant": "t", "snapshot_of": "a", "settings": {"memory_mib": 128, "disk_mib": 64}}),
    );
    output(http, "a", "head -c 2200000 /dev/urandom >/data/later").await;
    let (status, refusal) = http.post("sandboxes/a/snapshot", json!({})).await;
    assert_eq!(status, 429, "{refusal}");
    assert_says(&refusal.to_string(), "images.max_tenant_mib");

    // With no image, and paused.
    http.claim(json!({"id": "h", "env": {"KEY": "secret"}})).await;
    output(http, "h", "echo host >note").await;
    http.post("sandboxes/h/pause", json!({})).await;
    assert_has(&snapshot(http, "h", "hosted").await, json!({"is_on_host": true}));
    let copy = &http.post("sandboxes/h/fork", json!({})).await.1["items"][0]["sandbox"];
    assert_eq!(output(http, copy["id"].as_str().unwrap(), "cat note; echo $KEY").await, "host\nsecret\n");
    assert_has(&http.get("sandboxes/h").await.1, json!({"status": {"state": "paused"}}));

    for id in ["a", "h", copy["id"].as_str().unwrap()] {
        http.delete(&format!("sandboxes/{id}")).await;
    }
    cluster.until_worker_is_clean().await;
    admin.post("workers/w1/cordon", json!({})).await;
    first.kill().await;
    assert_eq!(admin.delete("templates/small").await.0, 200);
    let bus = cluster.bus().await;
    let image = template["image"].as_str().unwrap().parse().unwrap();
    until("its JSON is collected", async || bus.seal_of(image).await.unwrap().is_none()).await;

    let _second = joined_worker(&cluster, "w2", "--driver bubblewrap,runc --image-cache-mib 1").await;
    http.claim(json!({"id": "h2", "template": "hosted"})).await;
    assert_eq!(output(http, "h2", "cat note; echo $KEY").await, "host\n\n");
    http.claim(json!({"id": "b", "template": "one", "env": {"KEY": "secret"}, "labels": {"k": "v"}})).await;
    assert_eq!(output(http, "b", "cd /data; ls -A . old").await, ".:\n.wh.plain\nold\n\nold:\nnew\n");
    output(http, "b", "echo b >>/data/old/new").await;
    http.post("sandboxes/b/pause", json!({})).await;
    let fork =
        async || http.post("sandboxes/b/fork", json!({"id": "c", "count": 2, "ttl_seconds": 77})).await.1;
    let (forks, again) = (fork().await, fork().await);
    for number in 0..2 {
        let copy = &forks["items"][number]["sandbox"];
        let spec = json!({"ttl_seconds": 77, "memory_mib": 128, "labels": {"k": "v"}, "template": "one"});
        assert_has(copy, json!({"spec": spec, "status": {"state": "running"}}));
        assert_eq!(again["items"][number]["sandbox"]["uid"], copy["uid"]);
        let script = "cat /data/old/new; echo $KEY; echo mine >>/data/old/new";
        assert_eq!(output(http, &format!("c-{}", number + 1), script).await, "a\nb\nsecret\n");
    }
    assert_eq!(http.list("templates?").await.len(), 2);
    assert_eq!(http.post("sandboxes/b/fork", json!({"count": 0})).await.0, 400);
    assert_eq!(admin.post("sandboxes/b/snapshot", json!({})).await.0, 404);

    // A layer that cannot be unpacked fails its claim alone. The cache, which is over its size, keeps what is in use.
    let parts = || cluster.agent_folder("w2").join("images/parts").read_dir().unwrap().count();
    let held = parts();
    for id in ["b", "c-2", "h2"] {
        http.delete(&format!("sandboxes/{id}")).await;
    }
    let bad = cluster.home.path().join("bad.tar");
    fs::write(&bad, tar(&[("big", noise(2 << 20)), ("big/inner", Vec::new())])).unwrap();
    cluster.add_template(&format!("bad --image {}", bad.display())).await;
    until("the released sandboxes are gone", async || {
        sandbox_folders(&cluster.agent_folder("w2")).len() == 1
    })
    .await;
    let failed = http.post("sandboxes", json!({"template": "bad"})).await.1;
    assert_says(&failed.to_string(), "big/inner");
    assert!(parts() < held);
    assert_eq!(
        output(http, "c-1", "cat /data/old/new; ls /bin").await,
        "a\nb\nmine\ncat\nhead\nls\nmkdir\nrm\nsh\n"
    );
    http.delete("sandboxes/c-1").await;
    until("w2 is clean", async || sandbox_folders(&cluster.agent_folder("w2")).is_empty()).await;
    cluster.check_log().await;
}
