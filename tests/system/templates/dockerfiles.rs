//! `sandfleet template build`, from a Dockerfile to a sandbox.

use std::fs;

use serde_json::{Value, json};

use super::registry::{Registry, busybox_layer};
use super::tar;
use crate::harness::{assert_has, assert_says, json_of, outcome, refusal_of};

const DOCKERFILE: &str = r#"# syntax=docker/dockerfile:1
ARG TAG=none
FROM busybox:${TAG} AS tools
ARG WORD
RUN cat <<EOF >/word && echo a step is heard
$WORD
EOF

FROM tools AS broken
RUN echo its last words; exit 7

FROM busybox:${TAG}
ENV PATH="/app/bin:$PATH" \
    GREETING='hello $USER'
WORKDIR /app
COPY --chown=7:8 . .
COPY --from=tools --chmod=444 /word ./
COPY --chmod=755 <<-"EOF" bin/greet
	#!/bin/sh
	echo "$GREETING" $(cat /app/word)
EOF
ADD data.tar /data
SHELL ["/bin/sh", "-ec"]
RUN <<EOF
#!/bin/sh -e
greet >/app/greeting
EOF
USER 7
CMD ["greet"]
"#;

#[tokio::test]
async fn a_dockerfile_of_several_stages_becomes_a_tagged_template_whose_service_is_up() {
    let registry = Registry::start().await;
    let (cluster, _agent) = registry.fleet("runc").await;
    let (http, home) = (&cluster.http, cluster.home.path());
    registry.publish("v1", &[&busybox_layer(home)], json!({"Env": ["PATH=/bin"]}));
    let folder = home.join("app");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("Dockerfile"), format!("\u{feff}{}", DOCKERFILE.replace('\n', "\r\n"))).unwrap();
    fs::write(folder.join(".dockerignore"), ".*\nDockerfile\n").unwrap();
    fs::write(folder.join(".env"), "a secret").unwrap();
    fs::write(folder.join("data.tar"), tar(&[("in/side", "unpacked\n")])).unwrap();
    let token = cluster.token(json!({"role": "tenant", "tenant": "acme"})).await;
    let cli = |words: &str| {
        let mut command = cluster.cli(words);
        command.env("SANDFLEET_TOKEN", &token).current_dir(&folder);
        command
    };
    let build = |more: &str| {
        let mut command =
            cli(&format!("--json template build app . --build-arg TAG=v1 --memory-mib 64 {more}"));
        command.args(["--build-arg", "WORD=it's $PATH"]);
        command
    };

    let service =
        ["--start", "httpd -f -p 127.0.0.1:8000 -h /app", "--ready", "wget -qO- 127.0.0.1:8000/word"];
    let (code, stdout, log) = outcome(build("--tag v1").args(service)).await;
    assert_eq!(code, 0, "{log}");
    assert_has(&serde_json::from_str::<Value>(&stdout).unwrap(), json!({"name": "app:v1", "tenant": "acme"}));
    for words in [
        "  a step is heard",
        "line 13: ENV GREETING PATH\n",
        "line 16: COPY --chown=7:8 . .",
        "line 29: CMD is not run",
    ] {
        assert_says(&log, words);
    }
    json_of(&mut cli("template tag app:v1 default")).await;
    assert_eq!(json_of(&mut cli("template tags app")).await["items"].as_array().unwrap().len(), 2);
    let script = "id -u; ls -A; stat -c '%u:%g %a' data.tar word; cat /data/in/side; echo ${WORD-no ARG}; \
                  wget -qO- 127.0.0.1:8000/greeting";
    let (code, stdout, stderr) = outcome(cli("run --template app -- sh -c").arg(script)).await;
    let expected =
        "7\nbin\ndata.tar\ngreeting\nword\n7:8 644\n0:0 444\nunpacked\nno ARG\nhello $USER it's $PATH\n";
    assert_eq!((code, stdout.as_str()), (0, expected), "{stderr}");

    // A file's time is no part of its content.
    fs::File::open(folder.join("data.tar")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    json_of(&mut build("--tag v2")).await;
    let builds = json_of(&mut cli("template builds list app")).await;
    assert_has(&builds["items"][0], json!({"tags": ["v2"], "state": "ready", "totals": {"steps_run": 0}}));
    assert_eq!(registry.requests_for("manifests/v1"), 1);

    let said = refusal_of(&mut build("--target broken")).await;
    assert_says(&said, "(line 10: RUN echo its last words; exit 7) failed");
    let failed = &json_of(&mut cli("template builds")).await["items"][0];
    let (code, log, _) =
        outcome(&mut cli(&format!("template builds logs {}", failed["id"].as_str().unwrap()))).await;
    assert!(code == 1 && log.contains("  its last words\n"), "{log}");

    // A template stands in for an image, and an image may declare its service.
    let root = home.join("layer");
    fs::create_dir(root.join("etc/sandfleet")).unwrap();
    let declared = json!({"start": "echo up >/tmp/up", "ready": "test -s /tmp/up", "memory_mib": 96});
    fs::write(root.join("etc/sandfleet/template.json"), declared.to_string()).unwrap();
    let added = json_of(cluster.cli("template add ubuntu:22.04 --image").arg(root)).await;
    assert_has(&added, json!({"tenant": null, "settings": {"memory_mib": 96}}));
    assert!(added["build"].is_string(), "{added}");
    fs::write(
        folder.join("Other"),
        "FROM ubuntu:22.04\nCOPY data.tar /\nRUN test -f /etc/sandfleet/template.json\n",
    )
    .unwrap();
    assert_has(
        &json_of(cluster.cli("template build other --file Other").arg(&folder)).await,
        json!({"tenant": null}),
    );
    http.claim(json!({"id": "a", "template": "other"})).await;
    assert_has(&http.shell("a", "cat /tmp/up").await, json!({"stdout": "up\n"}));
    assert_eq!(registry.requests_for("22.04"), 0);
    cluster.check_log().await;
}
