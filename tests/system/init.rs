//! A cluster with TLS, from what `sandfleet init` writes.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::harness::{
    Home, Process, SANDFLEET, assert_has, assert_says, eventually, in_clean_environment, json_of, outcome,
    private_host, refusal_of, sandfleet, shell, until,
};

#[tokio::test]
async fn its_folders_start_a_cluster_that_runs_a_sandbox_and_replaces_a_node_that_lost_its_data() {
    let (home, hosts) = (Home::new(), [(); 3].map(|()| private_host()));
    let home = home.path();
    let init = format!("sandfleet init \"it's here\" --region eu --node {}", hosts.join(","));
    let folders = json_of(&mut shell(home, &init)).await["folders"].as_array().unwrap().clone();
    let secrets = fs::read(home.join("it's here/authority.json")).unwrap();
    json_of(&mut shell(home, "sandfleet init \"it's here\"")).await;
    assert_eq!((folders.len(), fs::read(home.join("it's here/authority.json")).unwrap()), (5, secrets));
    let start = |(number, folder): (usize, &serde_json::Value)| {
        Process::start(
            shell(home, &format!("exec \"{}/start\"", folder.as_str().unwrap())),
            home.join(format!("{number}.log")),
        )
    };
    let mut running: Vec<_> = folders.iter().enumerate().map(start).collect();
    let admin = |words: &str| shell(home, &format!(". \"./it's here/admin.env\"; exec sandfleet {words}"));
    let health = eventually("the cluster is healthy", async || {
        let (code, health, _) = outcome(&mut admin("operator autopilot health --json")).await;
        (code == 0).then(|| serde_json::from_str(&health).unwrap())
    });
    assert_has(&health.await, json!({"failure_tolerance": 1, "warnings": []}));

    let mut agent =
        shell(home, ". \"./it's here/worker.env\"; exec sandfleet agent --id w1 --data agents/w1");
    agent.env("SANDFLEET_JOIN_TOKEN", outcome(&mut admin("token create --role join")).await.1);
    let _agent = Process::start(agent, home.join("agent.log"));
    assert_eq!(outcome(&mut admin("run -- echo over TLS")).await.1, "over TLS\n");

    let names = async || {
        eventually("three copies are sound", async || {
            let (code, health, _) = outcome(&mut admin("operator autopilot health --json")).await;
            let health: serde_json::Value = serde_json::from_str(&health).ok().filter(|_| code == 0)?;
            let all = health["servers"].as_array()?.iter();
            Some(all.map(|peer| peer["name"].to_string()).collect::<Vec<_>>())
        })
        .await
    };
    json_of(&mut admin("operator autopilot set server_stabilization_time=1s")).await;
    let before = names().await;
    running[2].kill().await;
    fs::remove_dir_all(Path::new(folders[2].as_str().unwrap()).join("data/jetstream")).unwrap();
    running[2].start_again();
    until("the empty node has taken its own place, under another name", async || {
        let after = names().await;
        after.len() == before.len() && after.iter().filter(|name| !before.contains(name)).count() == 1
    })
    .await;

    let mut distrustful = sandfleet(home);
    distrustful.args(["worker", "list", "--token", "any", "--url", &format!("https://{}:7420", hosts[0])]);
    assert_says(&refusal_of(&mut distrustful).await, "check its certificate");
}

#[tokio::test]
async fn run_again_it_renews_certificates_and_keeps_every_edit() {
    let home = Home::new();
    let (home, conf) = (home.path(), "nats-a-4222/nats.conf");
    let init = |options: &str| shell(home, &format!("sandfleet init c {options}"));
    let read = |name: &str| fs::read_to_string(home.join("c").join(name)).unwrap();
    let edit = |name: &str, old: &str, new: &str| {
        assert_says(&read(name), old);
        fs::write(home.join("c").join(name), read(name).replace(old, new)).unwrap();
    };
    json_of(&mut init("--node a,b,c")).await;
    // As the first release left it, with no record of what it wrote, and a shorter script.
    let mut authority: serde_json::Value = serde_json::from_str(&read("authority.json")).unwrap();
    authority.as_object_mut().unwrap().remove("generated").unwrap();
    fs::write(home.join("c/authority.json"), authority.to_string()).unwrap();
    let script = read("nats-a-4222/start");
    let added =
        &script[script.find("# After a failed write").unwrap()..script.find("# The node's name").unwrap()];
    edit("nats-a-4222/start", added, "");

    let (revoked, certificate) = (authority["admin_token"].as_str().unwrap(), read("nats-a-4222/cert.pem"));
    edit("admin.env", revoked, "its-successor");
    edit(conf, "sync_interval: always\n", "sync_interval: always\n  max_file_store: 10G\n");
    edit("server-a-7420/start", "--tls-key key.pem", "--tls-key key.pem --config own.toml");
    let edited = [conf, "admin.env", "server-a-7420/start"];
    let before = edited.map(read);
    json_of(&mut init("")).await;
    assert_eq!((edited.map(read), read("nats-a-4222/start")), (before, script));
    assert_ne!(read("nats-a-4222/cert.pem"), certificate);

    json_of(&mut init("--node a,b,d --server a,d")).await;
    for (name, kept, new, gone) in [
        (conf, "max_file_store: 10G", "@d:6222", "@c:6222"),
        ("admin.env", "its-successor", "https://d:7420", revoked),
    ] {
        let text = read(name);
        assert!(text.contains(kept) && text.contains(new) && !text.contains(gone), "{text}");
    }

    edit(conf, "@d:6222", "@d:16222");
    let all = [conf, "authority.json", "nats-b-4222/nats.conf", "nats-a-4222/cert.pem"];
    let before = all.map(read);
    assert_says(&refusal_of(&mut init("--node a,b,e")).await, "nats-a-4222/nats.conf has an edit");
    assert_eq!(all.map(read), before);

    fs::remove_file(home.join("c/admin.env")).unwrap();
    assert_says(&outcome(&mut init("")).await.2, "add yours as SANDFLEET_TOKEN");
    assert!(read("admin.env").contains("https://d:7420") && !read("admin.env").contains(revoked));
}

/// Each runs in a network namespace of its own, in case it is not refused.
#[tokio::test]
async fn no_credential_leaves_the_machine_in_the_clear() {
    let home = Home::new();
    for words in [
        "worker list --token secret --url http://far.invalid:7420",
        "agent --driver simulated --nats nats://user:secret@far.invalid",
        "audit verify --nats nats://secret@far.invalid",
        "server --nats nats://far.invalid --listen 0.0.0.0:0",
        "dev --listen 0.0.0.0:0",
    ] {
        let mut command = in_clean_environment("bwrap", home.path());
        command
            .args(["--dev-bind", "/", "/", "--unshare-net", "--die-with-parent", SANDFLEET])
            .args(words.split(' '));
        assert_says(&refusal_of(&mut command).await, "--allow-plaintext");
    }
}

#[tokio::test]
async fn a_running_region_and_a_new_one_join_a_hub_over_tls() {
    let (home, hosts) = (Home::new(), [(); 5].map(|()| private_host()));
    let home = home.path();
    let start = async |init: String| {
        let folders = json_of(&mut shell(home, &format!("sandfleet init {init}"))).await["folders"].clone();
        let start = |folder: &serde_json::Value| {
            let folder = Path::new(folder.as_str().unwrap());
            Process::start(shell(home, &format!("exec {}/start", folder.display())), folder.join("log"))
        };
        folders.as_array().unwrap().iter().map(start).collect::<Vec<_>>()
    };
    let admin =
        |region: &str, words: &str| shell(home, &format!(". {region}/admin.env; exec sandfleet {words}"));
    let succeeds = async |region: &str, words: &str| {
        eventually(words, async || {
            Some(outcome(&mut admin(region, words)).await).filter(|outcome| outcome.0 == 0)
        })
        .await
        .1
    };
    let mut eu = start(format!("eu --region eu --node {}", hosts[3])).await;
    succeeds("eu", "worker create earlier").await;
    for process in &mut eu {
        process.kill().await;
    }

    let _hub = start(format!("hub --as-hub --node {}", hosts[..3].join(","))).await;
    let _eu = start("eu --hub hub".to_owned()).await;
    let _us = start(format!("us --region us --hub hub/link.json --node {}", hosts[4])).await;
    fs::write(home.join("secret"), succeeds("us", "token create --role admin").await).unwrap();
    succeeds("eu", "token create --role admin --secret-file secret").await;
    assert_says(&succeeds("us", "worker list --region eu --token $(cat secret)").await, "earlier");
    let at_hub = ". hub/hub.env; sandfleet audit state --region eu --json";
    until("the hub has the log", async || outcome(&mut shell(home, at_hub)).await.1.contains("earlier"))
        .await;
    until("both copies are up to date", async || {
        let regions =
            [succeeds("eu", "region list --json").await, succeeds("us", "region list --json").await];
        regions.iter().all(|regions| regions.matches(r#""stale":false"#).count() == 2)
    })
    .await;
    for (init, advice) in [
        ("x --hub hub", "add --region"),
        ("hub --region eu", "is for a hub"),
        ("x --region x --hub eu/authority.json", "copy it again"),
    ] {
        assert_says(&refusal_of(&mut shell(home, &format!("sandfleet init {init}"))).await, advice);
    }
}
