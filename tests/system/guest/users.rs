use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::client::{Guest, base64, shell};
use crate::harness::assert_has;

/// A root folder with three users, and a few of this machine's programs.
pub fn make_root(root: &Path) {
    let script = "for file in $(for name in bash sh id stat chmod stty sleep mkdir ln; do type -P $name; ldd $(type -P $name) | grep -o '/[^ ]*'; done)
                  do cp --parents -L $file .; done; mkdir -p etc root home/user home/ann";
    fs::create_dir(root).unwrap();
    assert!(Command::new("bash").args(["-ec", script]).current_dir(root).status().unwrap().success());
    let users = "root:x:0:0::/root:\nuser:x:1000:1000::/home/user:\nann:x:1001:100::/home/ann:\n";
    fs::write(root.join("etc/passwd"), users).unwrap();
    fs::write(root.join("etc/group"), "root:x:0:\nuser:x:1000:\nstaff:x:100:\nsudo:x:27:ann\n").unwrap();
}

pub async fn each_call_acts_for_its_user(guest: &Guest) {
    let run_as = async |user: &str, start| {
        let authorization = format!("Basic {}", base64(&format!("{user}:")));
        guest.follow("Start", &[("authorization", &authorization)], start).await.1.rest().await.0
    };
    let who = json!({"process": shell("echo $(id -u) $(id -G) $USER $HOME $PWD")});
    assert_eq!(run_as("", who.clone()).await, "1000 1000 user /home/user /home/user\n");
    assert_eq!(run_as("ann", who.clone()).await, "1001 100 27 ann /home/ann /home/ann\n");
    assert_eq!(run_as("root", who).await, "0 0 root /root /root\n");
    let on_terminal = json!({"process": shell("test -t 0 && id -u"), "pty": {}});
    assert_eq!(run_as("ann", on_terminal).await, "1001\r\n");

    assert_eq!(guest.json("POST /files?path=a&username=bob", &[], "").await.0, 401);
    assert_eq!(guest.json("POST /files?path=new/a&username=ann", &[], "text").await.0, 200);
    run_as("ann", json!({"process": shell("chmod 4700 new/a")})).await;
    let (_, archive) = guest.bytes("GET /archive?path=/home/ann/new", &[], "").await;
    for query in ["path=/given", "path=/kept&keep_owners=true"] {
        assert_eq!(guest.bytes(&format!("PUT /archive?{query}"), &[], archive.clone()).await.0, 204);
    }
    assert_eq!(
        guest.run("stat -c '%u:%g %a' /home/ann/new /given/new/a /kept/new/a").await,
        "1001:100 755\n1000:1000 700\n1001:100 4700"
    );
    let found = guest.filesystem("Stat", json!({"path": "/home/ann/new/a"})).await;
    assert_has(&found["entry"], json!({"owner": "ann", "group": "staff"}));

    for path in ["/proc/1/mem", "/proc/self/fd/4"] {
        assert_eq!(guest.json(&format!("GET /files?path={path}&username=root"), &[], "").await.0, 403);
    }
}
