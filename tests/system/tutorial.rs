//! The commands of docs/tutorial.md work as they stand, with a stand-in for its API. They need root, runc and CRIU.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Home, Process, assert_says, dev_file, repository, sandfleet, shell};
use crate::network::sites::Sites;
use crate::network::world::on_stand_in_host;

const KEY: &str = "a-key-that-the-agent-never-sees";

#[test]
fn the_tutorial_can_be_followed_from_top_to_bottom() {
    let page = fs::read_to_string(repository().join("docs/tutorial.md")).unwrap();
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let script: String = ["set -ex\n"].into_iter().chain(blocks).collect();
    on_stand_in_host(async || {
        let sites = Sites::start().await;
        let home = Home::new();
        let data = home.path().join("dev");
        let mut command = sandfleet(home.path());
        let path = format!("{}:{}", repository().join(".tools").display(), std::env::var("PATH").unwrap());
        command.args(["dev", "--driver", "runc", "--data"]).arg(&data);
        command.env("PATH", path).env("SSL_CERT_FILE", sites.authority());
        let mut dev = Process::start(command, home.path().join("dev.log"));
        let (_, http) = dev_file(&data, &Value::Null).await;
        // The real base takes minutes to build. This one has the host's Python and curl.
        let base =
            json!({"name": "base", "shared": true, "plan": {"stages": [{"from": "host", "steps": []}]}});
        let (status, build) = http.post("builds", base).await;
        assert_eq!(status, 201, "{build}");
        http.until("templates/base", json!({"name": "base"})).await;

        let output = shell(home.path(), &script).env("GITHUB_TOKEN", KEY).output().await.unwrap();
        dev.signal(Signal::INT);
        dev.exit_code().await;
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{stdout}{}", String::from_utf8_lossy(&output.stderr));
        // Once by the link, and once from the volume. The stand-in answers with the key, which is taken out.
        assert_eq!(stdout.matches("GitHub says: Bearer ").count(), 2, "{stdout}");
        assert!(!stdout.contains(KEY), "{stdout}");
        for words in ["\nrefused\n", "example.com", "1 /data/notes.txt"] {
            assert_says(&stdout, words);
        }
        let requests: Vec<_> =
            sites.take_seen().into_iter().filter(|seen| seen["host"].is_string()).collect();
        let sent: Vec<_> = requests.iter().map(|seen| json!([seen["host"], seen["key"]])).collect();
        assert_eq!(sent, [json!(["api.github.com", format!("Bearer {KEY}")])]);
    });
}
