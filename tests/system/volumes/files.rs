//! A volume's record and its files, with no sandbox.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Fleet, read, start, write};
use crate::harness::{Http, TOKEN, assert_has, assert_says, soon, until};

const MIB: usize = 1 << 20;

#[track_caller]
fn assert_refused((status, body): (u16, Value), expected: u16, words: &str) {
    assert_eq!(status, expected, "{body}");
    assert_says(body["error"]["message"].as_str().unwrap(), words);
}

async fn paths(http: &Http, query: &str) -> Vec<String> {
    let entries = http.list(&format!("volumes/v/folders?{query}")).await;
    entries.iter().map(|entry| entry["path"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn files_are_reached_through_a_standby_and_stay_within_the_volume_its_size_and_its_tenant() {
    let mut fleet = Fleet::start("bubblewrap", 2).await;
    let (_server, standby) = fleet.cluster.another_server();
    until("the standby is ready", async || standby.get("/readyz").await.0 == 200).await;
    let top = fleet.create("v", 8).await;
    files_are_written_listed_and_deleted(&standby).await;
    nothing_leads_out(&standby, &top, fleet.cluster.home.path()).await;
    the_size_holds(&standby, &top).await;

    let other =
        Http::new(&standby.url, &fleet.cluster.token(json!({"role": "tenant", "tenant": "other"})).await);
    assert_eq!((read(&other, "v", "kept").await.0, other.list("volumes?").await.len()), (404, 0));
    assert_eq!(other.post("sandboxes", json!({"volumes": [{"name": "v", "path": "/v"}]})).await.0, 400);
    assert_eq!(other.post("volumes", json!({"name": "v"})).await.0, 201);
    assert_eq!(read(&other, "v", "kept").await.0, 404);
    assert_eq!(other.history("type=VolumeCreated").await.len(), 1);
    standby.put("tenants/other", json!({"pools": ["elsewhere"]})).await;
    assert_refused(write(&other, "v", "kept", "").await, 503, "in the tenant's pools");
    let all = standby.list("volumes?page_size=1").await;
    assert_eq!(all.iter().map(|volume| &volume["tenant"]).collect::<Vec<_>>(), ["default", "other"]);

    // Whichever worker is asked first, the other can answer.
    for agent in &mut fleet.agents {
        agent.kill().await;
        assert_eq!(read(&standby, "v", "kept").await, (200, "kept".into()));
        agent.start_again();
        until("its agent is back", async || agent.log().matches("connected as").count() == 2).await;
    }

    start(&standby, json!({"id": "a", "volumes": [{"name": "v", "path": "/v", "read_only": true}]})).await;
    assert_has(&standby.get("volumes/v").await.1, json!({"mounts": 1, "size_mib": 8}));
    assert_refused(standby.delete("volumes/v").await, 409, "such as a");
    standby.delete("sandboxes/a").await;
    assert_eq!(standby.delete("volumes/v").await.0, 200);
    until("its files are gone", async || standby.history("type=VolumeFilesRemoved").await.len() == 1).await;
    assert!(!top.parent().unwrap().exists());
    assert_eq!(fs::read_to_string(fleet.cluster.home.path().join("outside/secret")).unwrap(), "secret");
    fleet.create("v", 1).await;
    assert_eq!(paths(&standby, "").await, [""; 0]);
    fleet.finish().await;
}

async fn files_are_written_listed_and_deleted(http: &Http) {
    assert_refused(http.post("volumes", json!({"name": "v"})).await, 409, "exists");
    assert_refused(http.post("volumes", json!({"name": "w", "size_mib": 0})).await, 400, "size_mib");
    let large: Vec<u8> = (0..3 * MIB + 1).map(|index| (index % 251) as u8).collect();
    let (_, entry) = write(http, "v", "/a/b/large", large.clone()).await;
    assert_has(
        &entry,
        json!({"path": "/a/b/large", "kind": "file", "bytes": large.len(), "uid": 1000, "mode": 0o644}),
    );
    assert!(read(http, "v", "a/./b/../b/large").await == (200, large.into()));
    assert_has(
        &write(http, "v", "a.txt&uid=0&mode=384", "").await.1,
        json!({"uid": 0, "gid": 1000, "mode": 0o600}),
    );
    assert_has(&write(http, "v", "a.txt", "again").await.1, json!({"uid": 0, "mode": 0o600, "bytes": 5}));
    assert_refused(write(http, "v", "a.txt&overwrite=false", "").await, 409, "exists");
    assert_has(
        &http.put("volumes/v/stat?path=a.txt", json!({"gid": 7})).await.1,
        json!({"uid": 0, "gid": 7}),
    );
    assert_has(
        &http.post("volumes/v/folders?path=a/c", json!({})).await.1,
        json!({"kind": "folder", "mode": 0o755}),
    );
    assert_eq!(write(http, "v", "kept", "kept").await.0, 200);

    assert_eq!(paths(http, "").await, ["/a", "/a.txt", "/kept"]);
    let whole = ["/a", "/a/b", "/a/b/large", "/a/c", "/a.txt", "/kept"];
    for size in [1, 2, 1000] {
        assert_eq!(paths(http, &format!("depth=9&page_size={size}")).await, whole);
    }
    assert_refused(http.get("volumes/v/files?path=a").await, 400, "is a folder");
    assert_refused(write(http, "v", "kept/below", "").await, 400, "Not a directory");
    assert_refused(http.delete("volumes/v/files?path=/").await, 400, "top of the volume");
    assert_eq!(http.delete("volumes/v/files?path=a").await.0, 200);
    assert_refused(http.get("volumes/v/stat?path=a/b").await, 404, "does not exist");
}

async fn nothing_leads_out(http: &Http, top: &Path, home: &Path) {
    let outside = home.join("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("secret"), "secret").unwrap();
    symlink(&outside, top.join("absolute")).unwrap();
    symlink("../../../outside", top.join("relative")).unwrap();
    symlink(outside.join("secret"), top.join("last")).unwrap();
    symlink("kept", top.join("inner")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, top.join("pipe"), rustix::fs::Mode::RWXU).unwrap();

    for folder in ["absolute", "relative", "../../../outside", "/../../../outside"] {
        for (method, route, body) in [
            ("GET", "files", ""),
            ("PUT", "files", "x"),
            ("DELETE", "files", ""),
            ("GET", "stat", ""),
            ("PUT", "stat", r#"{"mode": 0}"#),
            ("POST", "folders", ""),
        ] {
            let answer = http.raw(method, &format!("volumes/v/{route}?path={folder}/secret"), body).await;
            assert_refused(answer, 400, "leads out");
        }
        assert_refused(http.get(&format!("volumes/v/folders?path={folder}")).await, 400, "leads out");
    }
    assert_refused(http.get("volumes/v/files?path=last").await, 400, "leads out");
    assert_refused(http.put("volumes/v/stat?path=last", json!({"uid": 1})).await, 400, "leads out");
    assert_refused(write(http, "v", "last", "x").await, 400, "is a link");
    assert_refused(http.get("volumes/v/files?path=pipe").await, 400, "is a pipe");
    assert_refused(http.get("volumes/v/files?path=a%00b").await, 400, "NUL");
    assert_eq!(read(http, "v", "inner").await, (200, "kept".into()));
    assert_has(&http.get("volumes/v/stat?path=inner").await.1, json!({"kind": "link", "target": "kept"}));
    assert!(!paths(http, "depth=9").await.iter().any(|path| path.ends_with("secret")));
    assert_eq!(http.delete("volumes/v/files?path=absolute").await.0, 200);
    assert_eq!(fs::read_to_string(outside.join("secret")).unwrap(), "secret");
}

/// Sends so many chunks of 1 MiB, with no length.
async fn begin_chunked(http: &Http, path: &str, chunks: usize) -> TcpStream {
    let mut socket = TcpStream::connect(http.url.trim_start_matches("http://")).await.unwrap();
    let head = format!(
        "PUT /v1/volumes/v/files?path={path} HTTP/1.1\r\nhost: test\r\nauthorization: Bearer {TOKEN}\r\n\
         transfer-encoding: chunked\r\n\r\n"
    );
    let chunk = [format!("{MIB:x}\r\n").into_bytes(), vec![1; MIB], b"\r\n".into()].concat();
    socket.write_all(&[head.into_bytes(), chunk.repeat(chunks)].concat()).await.unwrap();
    socket
}

async fn the_size_holds(http: &Http, top: &Path) {
    assert_refused(write(http, "v", "large", vec![1; 9 * MIB]).await, 413, "of 8 MiB");
    let mut status = [0; 12];
    soon("it is refused", begin_chunked(http, "large", 10).await.read_exact(&mut status)).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");

    let uploads = || fs::read_dir(top.with_file_name("uploads")).unwrap().count();
    until("the refused upload is gone", async || uploads() == 0).await;
    let broken = begin_chunked(http, "kept", 1).await;
    until("the upload has begun", async || uploads() == 1).await;
    drop(broken);
    until("the broken upload is gone", async || uploads() == 0).await;
    assert_eq!(
        (read(http, "v", "kept").await, read(http, "v", "large").await.0),
        ((200, "kept".into()), 404)
    );

    let names = ["p0", "p1", "p2", "p3"];
    let outcomes = join_all(names.map(|name| write(http, "v", name, vec![1; 3 * MIB]))).await;
    let written: Vec<_> = names.iter().zip(&outcomes).filter(|(_, (status, _))| *status == 200).collect();
    assert_eq!(written.len(), 2, "{outcomes:?}");
    assert_eq!(
        write(http, "v", written[0].0, vec![1; 4 * MIB]).await.0,
        200,
        "it has the room of the file it replaces"
    );
    let used = http.get("volumes/v/usage").await.1["used_bytes"].as_u64().unwrap() as usize;
    assert!((7 * MIB..8 * MIB).contains(&used), "{used}");
}

#[tokio::test]
async fn a_worker_whose_file_system_is_not_mounted_writes_no_volume_to_its_own_disk() {
    let mut fleet = Fleet::start("bubblewrap", 1).await;
    let http = fleet.cluster.http.clone();
    let top = fleet.create("v", 1).await;
    let local = fleet.cluster.home.path().join("local");
    fs::create_dir(&local).unwrap();
    let _stranger = fleet.start_agent("w2", &format!("--driver bubblewrap --volumes {}", local.display()));
    fleet.until_ready("w2").await;
    let claim = json!({"selector": {"name": "w2"}, "volumes": [{"name": "v", "path": "/v"}]});
    let failed = http.post("sandboxes", claim).await.1;
    assert_says(&failed.to_string(), "is not the file system that has the region's volumes");
    assert_eq!(write(&http, "v", "kept", "kept").await.0, 200);

    // As if it were unmounted, under an agent that runs and then under one that starts.
    let away = fleet.cluster.home.path().join("away");
    fs::rename(fleet.shared(), &away).unwrap();
    fs::create_dir(fleet.shared()).unwrap();
    assert_refused(write(&http, "v", "lost", "lost").await, 503, "mount that there");
    assert_eq!(http.delete("volumes/v").await.0, 200);
    fleet.cluster.server.until_it_says("the files of a deleted volume are still there").await;
    fleet.agents[0].kill().await;
    fleet.agents[0].start_again();
    fleet.agents[0].until_it_says("seems not to be mounted").await;
    assert_eq!([fleet.shared(), local].map(|folder| fs::read_dir(folder).unwrap().count()), [0, 1]);

    fs::rename(&away, fleet.shared()).unwrap();
    assert!(top.join("kept").exists());
    fleet.agents[0].kill().await;
    fleet.agents[0].start_again();
    until("the deletion is finished", async || !top.exists()).await;
}
