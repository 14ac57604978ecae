//! `Template.build` of the real SDKs, through a standby.

use futures::future::join_all;
use sandfleet_events::e2b_key_of;
use serde_json::json;

use super::registry::{Registry, busybox_layer};
use crate::harness::{Http, assert_has, in_clean_environment, outcome, repository, until};

const JAVASCRIPT: &str = r#"
import { Sandbox, Template } from "e2b-new";
const template = Template({ fileContextPath: "." }).fromImage("busybox:v1").copy("package.json", "copy.json");
await Template.build(template, "from-js:v1", { cpuCount: 1, memoryMB: 128 });
const sandbox = await Sandbox.create("from-js:v1");
if ((await sandbox.files.read("copy.json")).includes("e2b-new")) console.log("passed");
await sandbox.kill();
"#;

#[tokio::test]
async fn the_sdks_build_tag_and_start_templates_and_an_uploads_url_is_good_for_nothing_else() {
    let registry = Registry::start().await;
    let (cluster, _agent) = registry.fleet("runc").await;
    let (_server, standby) = cluster.another_server();
    let home = cluster.home.path();
    registry.publish("v1", &[&busybox_layer(home)], json!({"Env": ["PATH=/bin"]}));
    let (_, issued) = cluster.http.post("tokens", json!({"role": "tenant", "tenant": "acme"})).await;
    let token = issued["token"].as_str().unwrap();
    until("the standby is ready", async || standby.get("/readyz").await.0 == 200).await;

    let mut node = in_clean_environment("node", home);
    node.args(["--input-type=module", "--eval", JAVASCRIPT]).current_dir(repository().join("tests/e2b"));
    let mut programs = vec![node];
    for age in ["old", "new"] {
        let python = repository().join(format!("tests/e2b/.venvs/{age}/bin/python"));
        let mut python = in_clean_environment(python.to_str().unwrap(), home);
        python.arg(repository().join("tests/system/templates/builds.py")).args([age, &registry.address]);
        programs.push(python);
    }
    for program in &mut programs {
        let url = &standby.url;
        program.envs([("E2B_API_URL", url), ("E2B_SANDBOX_URL", url), ("E2B_API_KEY", &e2b_key_of(token))]);
    }
    for (code, stdout, stderr) in join_all(programs.iter_mut().map(outcome)).await {
        assert_eq!((code, stdout.as_str()), (0, "passed\n"), "{stderr}");
    }

    let acme = Http::new(&standby.url, token);
    let (_, listed) = acme.get("/templates?teamID=any").await;
    assert_eq!(listed.as_array().unwrap().len(), 3, "{listed}");
    assert_has(
        &listed[0],
        json!({"templateID": "from-js", "aliases": ["from-js"], "public": false, "memoryMB": 128}),
    );
    assert_eq!(cluster.http.get("/templates").await.1, json!([]));
    let built = acme.get("/templates/from-js").await.1["builds"][0].clone();
    assert_has(&built, json!({"buildID": listed[0]["buildID"], "status": "ready", "memoryMB": 128}));
    let logs = format!("/templates/from-js/builds/{}/logs?limit=1", built["buildID"].as_str().unwrap());
    for (direction, line) in [("forward", "FROM busybox:v1"), ("backward", "Saving from-js:v1")] {
        assert_eq!(acme.get(&format!("{logs}&direction={direction}")).await.1["logs"][0]["message"], line);
    }
    assert_eq!(cluster.http.get(&logs).await.0, 404);
    assert_eq!(acme.delete("/templates/new").await.0, 204);
    assert_eq!(acme.get("/templates/aliases/new").await.0, 404);

    let (hash, nobody) = ("ab".repeat(32), Http::new(&standby.url, "none"));
    let (_, offer) = acme.get(&format!("/templates/app/files/{hash}")).await;
    let path = offer["url"].as_str().unwrap().strip_prefix("http://test").unwrap();
    let files = super::tar(&[("a", "b")]);
    assert_eq!(nobody.raw("PUT", &path.replace(&hash, &"cd".repeat(32)), files.clone()).await.0, 403);
    assert_eq!(nobody.raw("PUT", path, files.clone()).await.0, 200);
    assert_has(&acme.get(&format!("/templates/app/files/{hash}")).await.1, json!({"present": true}));
    assert_has(&cluster.http.get(&format!("/templates/app/files/{hash}")).await.1, json!({"present": false}));
    assert_eq!(cluster.http.delete(&format!("tokens/{}", issued["id"].as_str().unwrap())).await.0, 200);
    assert_eq!(Http::new(&cluster.http.url, "none").raw("PUT", path, files).await.0, 403);
    cluster.check_log().await;
}
