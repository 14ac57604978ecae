//! Builds through the native API. All but the one on the worker's `/usr` need root, runc and CRIU.

use std::fs;
use std::os::unix::fs::symlink;

use sandfleet_bus::Client;
use sandfleet_events::{BuildState, Digest, NewBuild};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use crate::harness::{Cluster, Http, assert_has, assert_says, json_of, soon, until};

/// Blobs that nothing names go at once, so a build that fails to name one breaks.
const EAGER_COLLECTOR: &str = "[images]\nkeep_unused = '300ms'\n";
/// It picks a random word as it starts, takes a while to come up, and then serves that word.
const SERVICE: &str = "mkdir -p /tmp/www; sleep 0.3; head -c 9 /dev/urandom | base64 > /tmp/www/word; \
                       echo listening; exec busybox httpd -f -p 127.0.0.1:8000 -h /tmp/www";
const ASK_SERVICE: &str = "busybox wget -qO- http://127.0.0.1:8000/word";

async fn add_busybox(cluster: &Cluster) {
    let root = cluster.home.path().join("busybox");
    for folder in ["bin", "etc"] {
        fs::create_dir_all(root.join(folder)).unwrap();
    }
    fs::write(root.join("etc/passwd"), "root:x:0:0::/:/bin/sh\nann:x:1000:100::/tmp:/bin/sh\n").unwrap();
    fs::write(root.join("etc/group"), "root:x:0:\nstaff:x:50:\n").unwrap();
    let busybox = which::which("busybox").expect("install busybox-static");
    fs::copy(&busybox, root.join("bin/busybox")).unwrap();
    let commands = std::process::Command::new(busybox).arg("--list").output().unwrap().stdout;
    for command in String::from_utf8(commands).unwrap().lines().filter(|&name| name != "busybox") {
        symlink("busybox", root.join("bin").join(command)).unwrap();
    }
    json_of(cluster.cli("template add busybox --disk-mib 64 --image").arg(root)).await;
}

async fn as_tenant(cluster: &Cluster, tenant: &str) -> Http {
    Http::new(&cluster.http.url, &cluster.token(json!({"role": "tenant", "tenant": tenant})).await)
}

/// A content that starts with `>` is a link's target. Names go in as they are.
fn tar(files: &[(&str, &str)], modified: u64) -> Vec<u8> {
    let mut tar = Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        let link = content.strip_prefix('>');
        let content = if link.is_some() { "" } else { content };
        header.set_entry_type(if link.is_some() { EntryType::Symlink } else { EntryType::Regular });
        header.set_link_name_literal(link.unwrap_or_default()).unwrap();
        header.set_mode(0o604);
        header.set_uid(777);
        header.set_mtime(modified);
        header.set_size(content.len() as u64);
        header.set_cksum();
        tar.append(&header, content.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

fn hash() -> Digest {
    Digest::of(&[b"whatever its uploader picks"])
}

async fn upload(http: &Http, tar: Vec<u8>) -> (u16, Value) {
    http.raw("PUT", &format!("build-files/{}", hash()), tar).await
}

fn sh(script: &str) -> Value {
    json!(["sh", "-c", script])
}

fn step(kind: &str, body: Value) -> Value {
    json!({"action": {kind: body}})
}

fn run(script: &str) -> Value {
    step("run", json!({"command": sh(script)}))
}

fn copy(paths: &[&str], to: &str) -> Value {
    step("copy", json!({"from": {"files": hash()}, "paths": paths, "to": to}))
}

fn on(template: &str, name: &str, steps: Value) -> Value {
    let stage = json!({"from": {"template": template}, "steps": steps});
    json!({"name": name, "plan": {"network": "none", "stages": [stage]}})
}

async fn begin(http: &Http, wanted: Value) -> String {
    let (status, build) = http.post("builds", wanted).await;
    assert_eq!(status, 201, "{build}");
    build["id"].as_str().unwrap().to_owned()
}

/// The build and its log, once it has ended or a line is `last_line`.
async fn follow(http: &Http, id: &str, last_line: Option<&str>) -> (Value, Vec<String>) {
    let following = async {
        let mut lines = Vec::new();
        loop {
            let (status, log) = http.get(&format!("builds/{id}/logs?wait=5s&offset={}", lines.len())).await;
            assert_eq!(status, 200, "{log}");
            let entries = log["entries"].as_array().unwrap();
            lines.extend(entries.iter().map(|entry| entry["message"].as_str().unwrap().to_owned()));
            assert_eq!(log["next_offset"], lines.len());
            let is_over = entries.is_empty() && !log["build"]["ended_at"].is_null();
            if is_over || lines.iter().any(|line| Some(line.as_str()) == last_line) {
                return (log["build"].clone(), lines);
            }
        }
    };
    soon("the build gets that far", following).await
}

/// How many of its steps have run, and how many came from the cache.
async fn build(http: &Http, wanted: Value) -> [u64; 2] {
    let (build, lines) = follow(http, &begin(http, wanted).await, None).await;
    assert_eq!(build["state"], "ready", "{build} {lines:#?}");
    ["steps_run", "steps_cached"].map(|field| build["totals"][field].as_u64().unwrap())
}

async fn failure_of(http: &Http, wanted: Value) -> Value {
    let (build, lines) = follow(http, &begin(http, wanted).await, None).await;
    assert_eq!(build["state"], "failed", "{build} {lines:#?}");
    assert_says(lines.last().unwrap(), build["failure"]["message"].as_str().unwrap());
    build["failure"].clone()
}

/// What `script` prints in a new sandbox.
async fn output_in(http: &Http, claim: Value, script: &str) -> String {
    let sandbox = http.claim(claim).await;
    let id = sandbox["id"].as_str().unwrap();
    let result = http.shell(id, script).await;
    assert_eq!(result["exit_code"], 0, "{result} in {sandbox}");
    http.delete(&format!("sandboxes/{id}")).await;
    result["stdout"].as_str().unwrap().to_owned()
}

async fn claims(http: &Http) -> usize {
    http.history("type=SandboxClaimed").await.len()
}

#[tokio::test]
async fn stages_copy_as_in_docker_and_the_result_has_their_files_and_settings() {
    let cluster = Cluster::start(EAGER_COLLECTOR).await;
    let _agent = cluster.worker_with("runc").await;
    add_busybox(&cluster).await;
    let http = as_tenant(&cluster, "acme").await;
    // It takes two pieces.
    let large = "x".repeat(5 << 20);
    let files =
        [("a.txt", "a"), ("b.txt", "b"), ("src/deep/c", "c"), ("src/link", ">../a.txt"), ("large", &large)];
    assert_eq!(upload(&http, tar(&files, 1)).await.0, 201);

    let from_stage =
        |paths: Value, to: &str| step("copy", json!({"from": {"stage": 0}, "paths": paths, "to": to}));
    let stages = json!([
        {"from": {"template": "busybox"}, "steps": [
            run("mkdir -p /out/lib; cd /out; echo made > tool; chown 5:6 tool; chmod 4755 tool; ln -s /out/tool alias; \
                 touch lib/1.so lib/2.so lib/notes /left-behind"),
        ]},
        {"from": {"template": "busybox"}, "steps": [run("exit 1")]},
        {"from": {"image": {"reference": "busybox"}}, "steps": [
            step("arg", json!({"WHERE": "app", "PATH": "$PATH"})),
            step("env", json!({"PATH": "/${WHERE}/bin:$PATH"})),
            step("workdir", json!("/$WHERE")),
            copy(&["*.txt", "src", "large", "none*"], "all"),
            step("copy", json!({"from": {"files": hash()}, "paths": ["a.txt"], "to": "own/renamed",
                                "owner": "ann:staff", "mode": 0o600})),
            from_stage(json!(["/out/alias", "out/lib/*.so"]), "bin/"),
            step("user", json!("ann:staff")),
            run("echo $WHERE $(id -u) $(id -g) $PWD > own/who"),
        ]},
    ]);
    let wanted = json!({"name": "app", "settings": {"memory_mib": 256}, "plan": {"network": "none", "stages": stages}});
    assert_eq!(build(&http, wanted).await, [6, 0]);

    let script = "echo $PWD ${WHERE-unset} ${PATH%%:*} $(id -u); cat own/who; test ! -e /left-behind || exit 1; \
                  for file in $(find . ! -type d | sort) own; do stat -c '%n %u:%g %a %s' $file | sed 's/own \\(.*\\) .*/own \\1/'; done";
    let expected = "/app unset /app/bin 1000\napp 1000 50 /app\n\
                    ./all/a.txt 0:0 604 1\n./all/b.txt 0:0 604 1\n./all/deep/c 0:0 604 1\n./all/large 0:0 604 5242880\n\
                    ./all/link 0:0 777 8\n./bin/1.so 0:0 644 0\n./bin/2.so 0:0 644 0\n./bin/alias 5:6 4755 5\n\
                    ./own/renamed 1000:50 600 1\n./own/who 1000:50 644 17\nown 1000:50 755\n";
    assert_eq!(output_in(&http, json!({"template": "app"}), script).await, expected);
    assert_has(
        &http.get("templates/app").await.1,
        json!({"tenant": "acme", "settings": {"memory_mib": 256, "disk_mib": 64}}),
    );

    let steps =
        json!([run("echo user:x:1001:100::/tmp:/bin/sh >> /etc/passwd"), step("workdir", json!("/app"))]);
    build(&http, on("busybox", "rooted:v1", steps)).await;
    assert_eq!(output_in(&http, json!({"template": "rooted:v1"}), "touch made && id -u").await, "0\n");
    let refusal = http.post("sandboxes", json!({"template": "rooted"})).await.1;
    assert!(refusal.to_string().contains("such as rooted:v1"), "{refusal}");
    cluster.check_log().await;
}

#[tokio::test]
async fn a_step_is_cached_by_content_and_for_one_tenant_and_tags_name_each_result() {
    let cluster = Cluster::start(EAGER_COLLECTOR).await;
    let _agent = cluster.worker_with("runc").await;
    add_busybox(&cluster).await;
    let (http, other) = (as_tenant(&cluster, "acme").await, as_tenant(&cluster, "other").await);
    let blobs = async || cluster.http.list("blobs?").await.len();
    let blobs_before = blobs().await;
    let wanted = |name: &str, last: Value| {
        on(
            "busybox",
            name,
            json!([copy(&["file"], "/"), last, run("echo $(cat /file) $A $(id -u) > /tmp/made")]),
        )
    };
    let env = |value: &str| step("env", json!({"A": value}));
    let made = async |template: &str| output_in(&http, json!({"template": template}), "cat /tmp/made").await;

    upload(&http, tar(&[("file", "one")], 1)).await;
    assert_eq!(build(&http, wanted("app:v1.0", env("x"))).await, [2, 0]);
    let claims_before = claims(&http).await;
    upload(&http, tar(&[("file", "one")], 2)).await;
    assert_eq!(build(&http, wanted("app:v1.0", env("x"))).await, [0, 2]);
    assert_eq!(claims(&http).await, claims_before);

    assert_eq!(build(&http, wanted("app:env", env("y"))).await, [1, 1]);
    let mut forced = env("x");
    forced["force"] = true.into();
    assert_eq!(build(&http, wanted("app:env", forced)).await, [1, 1]);
    assert_eq!(build(&http, on("app:v1.0", "later", json!([copy(&["file"], "/")]))).await, [1, 0]);
    upload(&http, tar(&[("file", "two")], 1)).await;
    assert_eq!(build(&http, wanted("app", env("x"))).await, [2, 0]);
    assert_eq!([made("app:v1.0").await, made("app:default").await], ["one x 0\n", "two x 0\n"]);

    // The hash, the cache and the build are the tenant's own.
    let id = http.list("builds?name=app").await[0]["id"].as_str().unwrap().to_owned();
    for path in
        [format!("build-files/{}", hash()), format!("builds/{id}/logs"), "templates/app/tags".to_owned()]
    {
        assert_eq!([http.get(&path).await.0, other.get(&path).await.0], [200, 404], "{path}");
    }
    assert_says(&other.post("builds", wanted("app", env("x"))).await.1.to_string(), "has uploaded none");
    upload(&other, tar(&[("file", "two")], 1)).await;
    assert_eq!(build(&other, wanted("app", env("x"))).await, [2, 0]);
    assert_eq!(other.history("type=BuildEnded").await.len(), 1);

    let client = Client::connect(&cluster.nats_url(), Default::default())
        .await
        .unwrap()
        .as_tenant("acme".parse().unwrap());
    let mut by_bus: NewBuild = serde_json::from_value(wanted("app:bus", step("user", json!("ann")))).unwrap();
    let plan = by_bus.plan.take().unwrap();
    let id = client.create_build(&by_bus).await.unwrap().id;
    assert_eq!(client.start_build(id, plan).await.unwrap().state, BuildState::Building);
    assert_says(&client.build_log(id, 0).await.unwrap().entries[0].message, "FROM busybox");
    http.until(&format!("builds/{id}"), json!({"state": "ready", "totals": {"steps_run": 1}})).await;
    assert_eq!(client.list_builds(None, None).await.unwrap().items[0], client.get_build(id).await.unwrap());
    client.assign_tags(&"app:bus".parse().unwrap(), vec!["prod".to_owned()]).await.unwrap();
    client.delete_tag(&"app:bus".parse().unwrap()).await.unwrap();
    assert_eq!(http.post("templates/app/tags", json!({"tags": ["a:b"]})).await.0, 400);
    assert_eq!(http.post("templates/busybox/tags", json!({"tags": ["mine"]})).await.0, 404);
    let tags = client.list_tags(&"app".parse().unwrap()).await.unwrap().items;
    assert_eq!(
        tags.iter().map(|tagged| tagged.name.tag()).collect::<Vec<_>>(),
        ["default", "env", "prod", "v1.0"]
    );

    // Steps are cached under a hash with the data key in it, against which no reader of the log can test a guess.
    let copying = || on("app:v1.0", "later", json!([copy(&["file"], "/")]));
    build(&http, copying()).await;
    assert_eq!(build(&http, copying()).await, [0, 1]);
    assert_eq!(cluster.http.raw("POST", "operator/keys/rotate", "").await.0, 200);
    assert_eq!(build(&http, copying()).await, [1, 0]);

    // A template needs no cache, and with both gone nothing is left.
    assert_eq!(client.clear_build_cache().await.unwrap().entries, 0);
    assert_eq!(other.delete("build-cache").await.1, json!({"entries": 0, "bytes": 0}));
    for template in cluster.http.list("templates?page_size=1").await {
        if let (Some(tenant), Some(name @ ("app" | "app:env" | "app:v1.0" | "later"))) =
            (template["tenant"].as_str(), template["name"].as_str())
        {
            assert_eq!(cluster.http.delete(&format!("templates/{name}?tenant={tenant}")).await.0, 200);
        }
    }
    until("only the manifest and the layers of one tag are left", async || blobs().await == blobs_before + 3)
        .await;
    assert_eq!(made("app:prod").await, "two 1000\n");
    cluster.check_log().await;
}

#[tokio::test]
async fn a_plans_values_are_stored_only_encrypted_and_a_tenant_picks_no_machines_and_no_weaker_driver() {
    use crate::secrets::{holds, random, stored};

    let cluster = Cluster::start("").await;
    let http = as_tenant(&cluster, "acme").await;
    let on_host = |steps: Value| json!({"name": "a", "plan": {"stages": [{"from": "host", "steps": steps}]}});
    let (secret, command) = (random(), random());
    // With no worker, it stays at its second step.
    let with = |value: &str| on_host(json!([step("arg", json!({"KEY": value})), run(&command)]));
    let id = begin(&http, with(&secret)).await;
    for (value, status) in [(secret.as_str(), 202), ("another", 409)] {
        assert_eq!(http.post(&format!("builds/{id}/start"), with(value)["plan"].clone()).await.0, status);
    }
    let failure =
        failure_of(&http, on_host(json!([step("env", json!({"KEY": format!("{secret}'")}))]))).await;
    assert_says(failure["message"].as_str().unwrap(), "cannot expand the value of KEY");
    let [frames, _] = stored(&cluster.bus().await).await;
    assert!(holds(&frames, &command) && !holds(&frames, &secret));

    // A shared build sees nothing that a token of tenant `default` has made, and that token nothing of it.
    let default = as_tenant(&cluster, "default").await;
    upload(&default, tar(&[("file", "x")], 1)).await;
    let mut shared = on_host(json!([copy(&["file"], "/")]));
    shared["shared"] = true.into();
    assert_says(&cluster.http.post("builds", shared.clone()).await.1.to_string(), "has uploaded none");
    cluster
        .http
        .raw("PUT", &format!("build-files/{}?tenant=sandfleet-builds", hash()), tar(&[("file", "y")], 1))
        .await;
    let id = begin(&cluster.http, shared).await;
    until("its sandbox waits", async || {
        cluster.http.get(&format!("sandboxes/build-{id}-0-1?tenant=sandfleet-builds")).await.0 == 200
    })
    .await;
    assert_eq!(default.list("sandboxes?").await, [] as [Value; 0]);
    assert_eq!(default.get(&format!("builds/{id}")).await.0, 404);
    assert_has(&cluster.http.delete(&format!("builds/{id}")).await.1, json!({"state": "failed"}));
    assert_eq!(
        cluster.http.post("tokens", json!({"role": "tenant", "tenant": "sandfleet-builds"})).await.0,
        400
    );

    // As one event it would not fit a message of NATS.
    let swelling = on_host(json!([step("arg", json!({"KEY": "\u{1}".repeat(30_000)}))]));
    assert_says(&http.post("builds", swelling).await.1.to_string(), "over 320 KiB");

    for (settings, status) in
        [(json!({"warm": 1}), 403), (json!({"driver": "runc"}), 403), (json!({"driver": "runsc"}), 201)]
    {
        let wanted = json!({"name": "b", "settings": settings});
        assert_eq!(http.post("builds", wanted.clone()).await.0, status, "{wanted}");
        assert_eq!(cluster.http.post("builds", wanted).await.0, 201);
    }
}

#[tokio::test]
async fn a_build_that_fails_names_its_step_and_leaves_nothing() {
    let cluster = Cluster::start(EAGER_COLLECTOR).await;
    let _agent = cluster.worker_with("runc").await;
    add_busybox(&cluster).await;
    let http = as_tenant(&cluster, "acme").await;
    let blobs_before = cluster.http.list("blobs?").await.len();
    for (files, words) in [
        (&[("../out", "x")][..], "leads out"),
        (&[("/etc/passwd", "x")], "leads out"),
        (&[("etc", ">/etc"), ("etc/passwd", "x")], "beneath a link"),
    ] {
        let (status, refusal) = upload(&http, tar(files, 1)).await;
        assert_eq!(status, 400);
        assert_says(&refusal.to_string(), words);
    }
    assert_eq!(upload(&http, vec![7; 1024]).await.0, 400);
    assert_eq!(http.get(&format!("build-files/{}", hash())).await.0, 404);
    upload(&http, tar(&[("file", "x")], 1)).await;

    let second = |step: Value| on("busybox", "broken", json!([self::step("env", json!({"A": "b"})), step]));
    let mut hanging = second(run("sleep 600"));
    hanging["plan"]["timeout_seconds"] = 1.into();
    let starting = |startup: Value| {
        let mut wanted = on("busybox", "broken", json!([]));
        wanted["plan"]["startup"] = startup;
        wanted
    };
    let doubling: Vec<_> = (0..40).map(|_| step("env", json!({"A": "x$A$A"}))).collect();
    for (wanted, part, words) in [
        (
            second(run("exit 3")),
            json!({"step": "2", "label": "RUN sh -c exit 3", "exit_code": 3}),
            "exited with 3",
        ),
        (
            second(step("run", json!({"command": ["id"], "user": "bob"}))),
            json!({"unknown_user": "bob"}),
            "no user",
        ),
        (second(copy(&["missing"], "/")), json!({"step": "2"}), "is not among the uploaded files"),
        (second(run("cat /dev/zero > /large")), json!({"step": "2"}), "its disk is full"),
        (second(run("yes $(printf %04000d 0)")), json!({"step": "2"}), "the log is over 8 MiB"),
        (hanging, json!({}), "timed out after 1s"),
        (on("busybox", "broken", doubling.into()), json!({"label": "ENV A"}), "send at most"),
        (on("absent", "broken", json!([])), json!({"step": "base"}), "no template absent"),
        (
            starting(json!({"command": sh("exit 4"), "ready": ["false"]})),
            json!({"step": "finalize"}),
            "exited with 4",
        ),
        (
            starting(json!({"command": ["true"], "ready": ["false"], "timeout_seconds": 1})),
            json!({}),
            "did not pass",
        ),
    ] {
        let failure = failure_of(&http, wanted).await;
        assert_has(&failure, part);
        assert_says(failure["message"].as_str().unwrap(), words);
        assert_eq!(http.list("sandboxes?").await, [] as [Value; 0], "after {failure}");
    }

    let id = begin(&http, second(run("echo begun; sleep 600"))).await;
    assert_eq!(follow(&http, &id, Some("begun")).await.0["state"], "building");
    assert_eq!(cluster.http.put("tenants/acme", json!({"max_sandboxes": 1})).await.0, 200);
    assert_says(&failure_of(&http, second(run("true"))).await.to_string(), "max_sandboxes");
    let cancelled = http.delete(&format!("builds/{id}")).await.1;
    assert_has(
        &cancelled,
        json!({"state": "failed", "failure": {"step": "2", "message": "it was cancelled"}}),
    );

    let mut shared = second(run("true"));
    shared["shared"] = true.into();
    assert_eq!(http.post("builds", shared).await.0, 403);
    assert_eq!(http.get("templates/broken").await.0, 404);
    assert_eq!(http.delete("build-cache").await.1["entries"], 0);
    cluster.until_worker_is_clean().await;
    until("its blobs are collected", async || cluster.http.list("blobs?").await.len() == blobs_before).await;
    cluster.check_log().await;
}

#[tokio::test]
async fn sandboxes_start_from_a_checkpoint_with_the_service_up_and_no_two_tenants_share_a_key() {
    let cluster = Cluster::start(EAGER_COLLECTOR).await;
    let _agent = cluster.worker_with("runc,runsc").await;
    add_busybox(&cluster).await;
    let (admin, http) = (&cluster.http, as_tenant(&cluster, "acme").await);
    for driver in ["runsc", "runc"] {
        let mut wanted = on(
            "busybox",
            "web",
            json!([step("env", json!({"A": "built", "B": "built"})), run("touch /ran")]),
        );
        wanted["shared"] = true.into();
        wanted["settings"] = json!({"driver": driver, "memory_mib": 256});
        wanted["plan"]["startup"] = json!({"command": sh(SERVICE), "ready": sh(ASK_SERVICE)});
        let (built, lines) = follow(admin, &begin(admin, wanted.clone()).await, None).await;
        assert!(built["state"] == "ready" && lines.contains(&"listening".to_owned()), "{built} {lines:#?}");

        let script = format!("ls /ran; echo $A $B; {ASK_SERVICE}");
        let claim = json!({"template": "web", "env": {"B": "claimed"}});
        let first = output_in(&http, claim.clone(), &script).await;
        assert!(first.starts_with("/ran\nbuilt claimed\n"), "{first}");
        let claims_before = claims(admin).await;
        assert_eq!(build(admin, wanted).await, [0, 1]);
        assert_eq!(claims(admin).await, claims_before);
        assert_eq!(output_in(&http, claim.clone(), &script).await, first);
        // It cannot use the checkpoint, so its service starts anew, and its first command waits for that.
        let larger = json!({"template": "web", "memory_mib": 300, "env": {"B": "claimed"}});
        let booted = output_in(&http, larger, &script).await;
        assert!(booted.len() == first.len() && booted != first, "{booted}");
    }

    // The last to name the template's checkpoint is not the tenant that it counts against.
    http.claim(json!({"id": "a", "template": "web"})).await;
    let shared_key = admin.delete("templates/web").await.1["checkpoint"]["key"].clone();
    assert_eq!(http.post("sandboxes/a/pause?wait=hibernated", json!({})).await.0, 200);
    let own_key = &http.history("type=SandboxSaved").await[0]["checkpoint"]["key"];
    assert!(own_key["salt"].is_string() && shared_key["salt"].is_string() && *own_key != shared_key);

    // This snapshot has its files in a checkpoint, and a build from it gets them and the startup.
    assert_eq!(http.post("sandboxes/a/snapshot", json!({"name": "saved"})).await.0, 201);
    assert_eq!(build(&http, on("saved", "later", json!([run("mv /tmp/www/word /earlier")]))).await, [2, 0]);
    output_in(&http, json!({"template": "later"}), &format!("test $(cat /earlier) != $({ASK_SERVICE})"))
        .await;
    for path in ["sandboxes/a", "templates/saved", "templates/later"] {
        http.delete(path).await;
    }
    admin.until("tenants/acme", json!({"checkpoint_bytes": 0})).await;
    cluster.check_log().await;
}

#[tokio::test]
async fn the_next_leader_finishes_a_build_and_a_driver_with_no_checkpoints_starts_the_service_at_boot() {
    let mut cluster = Cluster::start("").await;
    let (_standby, http) = cluster.another_server();
    until("the standby is ready", async || http.get("/readyz").await.0 == 200).await;
    let _agent = cluster.real_worker().await;
    assert_eq!(upload(&http, tar(&[("file", "copied\n")], 1)).await.0, 201);
    // The second step waits in the first attempt's sandbox, and the test lets it through in the next.
    let steps = json!([
        copy(&["file"], "."),
        run("echo waiting; until [ -e /tmp/go ]; do sleep 0.1; done; cp file ran")
    ]);
    let startup = json!({"command": sh("sleep 0.3; cp ran /dev/shm/up"), "ready": sh("test -s /dev/shm/up")});
    let stage = json!({"from": "host", "starts_in_home": true, "steps": steps});
    let plan = json!({"force": true, "network": "none", "stages": [stage], "startup": startup});
    let id = begin(&http, json!({"name": "plain", "plan": plan})).await;
    let (_, before) = follow(&http, &id, Some("waiting")).await;

    cluster.server.kill().await;
    http.until_leading().await;
    let sandbox = format!("build-{id}-1-1");
    http.until(&format!("sandboxes/{sandbox}"), json!({"status": {"state": "running"}})).await;
    http.post(&format!("sandboxes/{sandbox}/exec"), json!({"command": ["touch", "/tmp/go"]})).await;
    let (built, lines) = follow(&http, &id, None).await;
    assert_has(&built, json!({"state": "ready", "totals": {"steps_run": 1, "steps_cached": 1}}));
    assert!(lines.starts_with(&before), "{before:#?} {lines:#?}");
    assert_says(&lines.join("\n"), "cannot save memory");
    assert_eq!(http.list("sandboxes?").await, [] as [Value; 0]);
    assert_eq!(output_in(&http, json!({"template": "plain"}), "cat /dev/shm/up").await, "copied\n");
    cluster.check_log().await;
}
