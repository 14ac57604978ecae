//! Volumes through the CLI, the Rust client and E2B's SDK.

use std::fs;

use sandfleet_bus::{Client, ClientError};
use sandfleet_events::{Claim, ErrorCode, Exec, NewVolume, VolumeMount, VolumeName, e2b_key_of};
use serde_json::{Value, json};

use super::mounts::held_to_the_size;
use super::{Fleet, start};
use crate::drivers::unprivileged::as_user;
use crate::harness::{
    Home, Http, Process, TOKEN, dev_file, dev_options, in_clean_environment, outcome, repository, shell,
    until,
};

#[tokio::test]
async fn the_page_on_volumes_can_be_followed_on_dev_with_no_root() {
    let home = Home::new();
    let data = home.path().join("data");
    let mut command = as_user(home.path(), &data);
    command.args(dev_options(&data, ""));
    let mut dev = Process::start(command, home.path().join("dev.log"));
    let (file, http) = dev_file(&data, &Value::Null).await;
    assert_eq!(file["e2b"]["E2B_VOLUME_API_URL"], file["url"]);

    let page = fs::read_to_string(repository().join("docs/volumes.md")).unwrap();
    let for_users = page.split_once("## Set up the workers").unwrap().0;
    let blocks = for_users.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let copies =
        "sandfleet volume create v; mkdir -p tree/in; echo deep > tree/in/file; sandfleet volume cp tree v:/
                  sandfleet volume cp v:tree back; diff -r tree back\n";
    let script: String = ["set -ex\n", copies].into_iter().chain(blocks).collect();
    let mut command = shell(home.path(), &script);
    command.env("SANDFLEET_URL", &http.url).env("SANDFLEET_TOKEN", file["token"].as_str().unwrap());
    let (code, stdout, stderr) = outcome(&mut command).await;
    assert!(code == 0 && stdout.lines().filter(|line| *line == "hello").count() == 2, "{stdout}{stderr}");

    http.post("volumes", json!({"name": "small", "size_mib": 4})).await;
    start(&http, json!({"id": "a", "volumes": [{"name": "small", "path": "/data"}]})).await;
    held_to_the_size(&http, "a", "small").await;
    http.shell("a", "mkdir -p /data/closed/in; chmod 0 /data/closed").await;
    http.delete("sandboxes?pool=default").await;
    for name in ["v", "small"] {
        assert_eq!(http.delete(&format!("volumes/{name}")).await.0, 200);
    }
    let count = |folder: &str| fs::read_dir(data.join(folder)).map_or(0, Iterator::count);
    until("only the store's id and three tombstones are left", async || {
        count("volumes") == 2 && count("volumes/deleted") == 3
    })
    .await;
    dev.signal(rustix::process::Signal::TERM);
    dev.exit_code().await;
}

#[tokio::test]
async fn the_rust_client_and_e2bs_sdks_have_volumes() {
    let fleet = Fleet::start("bubblewrap", 1).await;
    let token = fleet.cluster.token(json!({"role": "tenant", "tenant": "acme"})).await;
    let client = Client::connect(&fleet.cluster.nats_url_with(&token), Default::default()).await.unwrap();
    let (client, name) = (client.as_tenant("acme".parse().unwrap()), "v".parse::<VolumeName>().unwrap());
    assert_eq!(client.create_volume(NewVolume::new(name.clone(), Some(3))).await.unwrap().size_mib, 3);
    let mut claim = Claim::default();
    claim.volumes = Some(vec![VolumeMount::new(name.clone(), "/data", false)]);
    let sandbox = client.claim(claim).await.unwrap();
    assert_eq!(client.exec(&sandbox.id, Exec::new(["touch", "/data/a"])).await.unwrap().stderr, "");
    assert_eq!(client.list_volumes(None).await.unwrap().items, [client.get_volume(&name).await.unwrap()]);
    let refusal = client.delete_volume(&name).await.unwrap_err();
    assert!(matches!(&refusal, ClientError::Api(error) if error.code == ErrorCode::Conflict), "{refusal}");
    client.release(&sandbox.id).await.unwrap();
    client.delete_volume(&name).await.unwrap();

    let (url, home) = (&fleet.cluster.http.url, fleet.cluster.home.path());
    for age in ["old", "new"] {
        let python = repository().join(format!("tests/e2b/.venvs/{age}/bin/python"));
        let mut program = in_clean_environment(python.to_str().unwrap(), home);
        program.arg(repository().join("tests/system/volumes/sdk.py")).env("E2B_API_KEY", e2b_key_of(&token));
        program.envs(["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"].map(|name| (name, url)));
        let (code, stdout, stderr) = outcome(program.env("E2B_DOMAIN", "localhost")).await;
        assert_eq!((code, stdout.as_str()), (0, "passed\n"), "{age}: {stderr}");
    }

    // A volume's token opens that volume alone, and ends with the key that got it.
    let tenant = Http::new(url, &token);
    let [one, two] = [
        tenant.post("/volumes", json!({"name": "one"})).await.1,
        tenant.post("/volumes", json!({"name": "two"})).await.1,
    ];
    let list = async |volume: &Value, token: &str| {
        Http::new(url, token)
            .get(&format!("/volumecontent/{}/dir?path=/", volume["volumeID"].as_str().unwrap()))
            .await
            .0
    };
    let own = one["token"].as_str().unwrap();
    assert_eq!([list(&one, own).await, list(&two, own).await, list(&one, TOKEN).await], [200, 401, 401]);
    fleet
        .cluster
        .http
        .delete(&format!("tokens/{}", sandfleet_events::TokenId::in_secret(&token).unwrap()))
        .await;
    assert_eq!(list(&one, own).await, 401);
    fleet.finish().await;
}
