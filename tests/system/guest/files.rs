use serde_json::{Value, json};

use super::client::Guest;
use crate::harness::{assert_has, assert_says};

pub const FORM: (&str, &str) = ("content-type", "multipart/form-data; boundary=edge");

pub fn form(files: &[(&str, &str)]) -> String {
    let part = |(name, content): &(&str, &str)| {
        format!(
            "--edge\r\ncontent-disposition: form-data; name=\"file\"; filename=\"{name}\"\r\n\r\n{content}\r\n"
        )
    };
    files.iter().map(part).collect::<String>() + "--edge--\r\n"
}

/// Two fields of each item, with a space between them.
fn pairs(items: &Value, first: &str, second: &str) -> Vec<String> {
    let pair = |item: &Value| format!("{} {}", item[first].as_str().unwrap(), item[second].as_str().unwrap());
    items.as_array().unwrap().iter().map(pair).collect()
}

pub async fn entries_are_made_listed_moved_and_removed(guest: &Guest) {
    let at = async |method, path: &str| guest.filesystem(method, json!({"path": path})).await;
    assert_has(
        &at("MakeDir", "top/b/deep").await["entry"],
        json!({"name": "deep", "path": "/home/user/top/b/deep", "mode": 0o755, "permissions": "drwxr-xr-x", "owner": "user", "group": "user"}),
    );
    assert_eq!(at("MakeDir", "~/top").await["code"], "already_exists");
    guest.run("cd top; printf four > a; touch -d @86400 a b/deep/hidden; ln -s a c; ln -s nowhere d").await;
    assert_eq!(at("MakeDir", "top/a").await["code"], "invalid_argument");
    assert_has(
        &at("Stat", "top/a").await["entry"],
        json!({"size": "4", "modifiedTime": "1970-01-02T00:00:00Z"}),
    );
    assert_eq!(at("Stat", "top/c").await["entry"]["symlinkTarget"], "/home/user/top/a");
    assert_eq!(
        pairs(
            &guest.filesystem("ListDir", json!({"path": "top", "depth": 2})).await["entries"],
            "name",
            "type"
        ),
        [
            "a FILE_TYPE_FILE",
            "b FILE_TYPE_DIRECTORY",
            "deep FILE_TYPE_DIRECTORY",
            "c FILE_TYPE_FILE",
            "d FILE_TYPE_SYMLINK"
        ]
    );
    assert_eq!(at("ListDir", "top/a").await["code"], "invalid_argument");

    // The second is on another file system.
    for (source, destination) in [("top", "/tmp/new/top"), ("/tmp/new/top", "/dev/shm/moved")] {
        let request = json!({"source": source, "destination": destination});
        assert_eq!(guest.filesystem("Move", request.clone()).await["entry"]["path"], destination);
        assert_eq!(guest.filesystem("Move", request).await["code"], "not_found");
    }
    assert_eq!(guest.run("ls -A /dev/shm; cat /dev/shm/moved/c").await, "moved\nfour");
    assert_eq!(
        [at("Remove", "/dev/shm/moved").await, at("Remove", "/dev/shm/moved").await],
        [json!({}), json!({})]
    );
    assert_eq!(at("Stat", "/dev/shm/moved").await["code"], "not_found");
    assert_eq!(at("Remove", "").await["code"], "invalid_argument");
}

pub async fn contents_go_in_and_out_in_every_form(guest: &Guest) {
    let written =
        guest.json("POST /files", &[FORM], form(&[("in/one", "1"), ("/tmp/two", "0123456789")])).await.1;
    assert_eq!(
        written,
        json!([{"name": "one", "path": "/home/user/in/one", "type": "file"}, {"name": "two", "path": "/tmp/two", "type": "file"}])
    );
    let part = guest.send("GET /files?path=/tmp/two", &[("range", "bytes=2-4")], "").await;
    assert_eq!(part.headers()["content-range"], "bytes 2-4/10");
    assert_eq!(
        guest.bytes("GET /files?path=/tmp/two", &[("range", "bytes=-2")], "").await,
        (206, "89".into())
    );
    assert_eq!(guest.bytes("GET /files?path=/tmp/two", &[("range", "bytes=10-")], "").await.0, 416);
    assert_eq!(guest.bytes("GET /files?path=/proc/sys/kernel/random/boot_id", &[], "").await.1.len(), 37);

    guest.run("seq 100000 > numbers").await;
    let (_, packed) = guest.bytes("GET /files?path=numbers", &[("accept-encoding", "gzip")], "").await;
    let gzip = [("content-encoding", "gzip")];
    guest.bytes("POST /files?path=numbers.gz", &[], packed.clone()).await;
    guest.bytes("POST /files?path=again", &gzip, packed.clone()).await;
    guest.run("cmp numbers again && zcat numbers.gz | cmp numbers").await;
    assert_eq!(guest.bytes("POST /files?path=cut", &gzip, packed.slice(..packed.len() - 9)).await.0, 400);
    assert_eq!(guest.bytes("GET /files?path=numbers", &[("range", "bytes=-7")], "").await.1, "100000\n");

    // A sandbox without an image keeps its files in a tmpfs, which has these attributes from Linux 6.6.
    let (status, answer) = guest.json("POST /files?path=again", &[("X-Metadata-Author", "ann")], "new").await;
    let metadata =
        async || guest.filesystem("Stat", json!({"path": "again"})).await["entry"]["metadata"].clone();
    if guest
        .run("python3 -c 'import os; os.setxattr(\"numbers\", \"user.a\", b\"\")' 2>&1; true")
        .await
        .is_empty()
    {
        assert_eq!((status, metadata().await), (200, json!({"author": "ann"})));
    } else {
        assert_says(answer["message"].as_str().unwrap(), "keeps no metadata");
    }
    guest.json("POST /files?path=again", &[FORM], form(&[("ignored", "x")])).await;
    assert_eq!((metadata().await, guest.run("cat again").await), (Value::Null, "x".into()));

    for (line, expected) in [
        ("GET /files?path=cut", 404),
        ("GET /files?path=in", 400),
        ("GET /files?path=again&username=root", 401),
        ("POST /files?path=again/below", 400),
        ("POST /files?path=/usr/new", 403),
        ("POST /files", 400),
    ] {
        let (status, refusal) = guest.json(line, &[], "").await;
        assert_eq!((status, &refusal["code"]), (expected, &json!(expected)), "{line}: {refusal}");
    }
}

pub async fn large_files_stream_and_a_full_disk_is_an_error(guest: &Guest) {
    guest.run("truncate -s 100M sparse").await;
    let (_, large) = guest.bytes("GET /files?path=sparse", &[], "").await;
    assert_eq!(large.len(), 100 << 20);
    let (status, refusal) = guest.json("POST /files?path=large", &[], large.clone()).await;
    assert_eq!(status, 507, "{refusal}");
    assert_eq!(guest.bytes("POST /files?path=large", &[], large.slice(..30 << 20)).await.0, 200);
    let disk = guest.json("GET /disk", &[], "").await.1;
    assert_eq!(disk["total"], 48 << 20);
    assert!((30 << 20..35 << 20).contains(&disk["used"].as_u64().unwrap()), "{disk}");
    guest.run("rm large sparse").await;
}

pub async fn only_regular_files_that_are_not_the_guests_are_opened(guest: &Guest) {
    guest.run("mkfifo pipe; ln -s /proc/1/fd/4 lease; ln -s /proc/self own; ln -s loop loop").await;
    let guests =
        ["/proc/1/mem", "/proc/self/environ", "/proc/thread-self/fd/5", "lease", "own/fd/6", "/dev/stdout"];
    let others = ["pipe", "/dev/zero", "loop"];
    for (path, expected) in guests.map(|path| (path, 403)).into_iter().chain(others.map(|path| (path, 400))) {
        for method in ["GET", "POST"] {
            let (status, refusal) = guest.json(&format!("{method} /files?path={path}"), &[], "").await;
            assert_eq!(status, expected, "{method} {path}: {refusal}");
        }
    }
    assert_eq!(guest.filesystem("ListDir", json!({"path": "own/fd"})).await["code"], "permission_denied");
    assert_eq!(guest.json("GET /archive?path=/proc/1", &[], "").await.0, 403);
    assert_eq!(guest.bytes("GET /files?path=/proc/mounts", &[], "").await.0, 200);
}

pub async fn changes_are_reported(guest: &Guest) {
    guest.run("mkdir -p watched/old").await;
    let watcher = guest.filesystem("CreateWatcher", json!({"path": "watched", "recursive": true})).await;
    let poll = async || {
        let changes =
            pairs(&guest.filesystem("GetWatcherEvents", watcher.clone()).await["events"], "name", "type");
        changes.join(", ").replace("EVENT_TYPE_", "")
    };
    guest.json("POST /files", &[FORM], form(&[("watched/old/a", "text")])).await;
    assert_eq!(poll().await, "old/a CREATE, old/a CHMOD, old/a WRITE");
    guest.run("cd watched; mkdir -p x/y/z; echo > x/y/z/b").await;
    assert_says(&poll().await, "x/y/z/b WRITE");
    guest.run("mv watched/x watched/w").await;
    assert_eq!(poll().await, "x RENAME, w CREATE");
    guest.run("rm watched/w/y/z/b").await;
    assert_eq!(poll().await, "w/y/z/b REMOVE");
    guest.run("cd watched; for n in {1..6000}; do echo > old/a; echo > b; done").await;
    assert_eq!(guest.filesystem("GetWatcherEvents", watcher.clone()).await["code"], "resource_exhausted");
    assert_eq!(guest.filesystem("RemoveWatcher", watcher.clone()).await, json!({}));
    assert_eq!(guest.filesystem("GetWatcherEvents", watcher).await["code"], "not_found");

    let mut stream = guest.stream("WatchDir", &[], &[json!({"path": "watched", "includeEntry": true})]).await;
    assert_eq!(stream.next().await, json!({"start": {}}));
    guest.run("touch watched/old/unseen watched/seen").await;
    assert_has(
        &stream.next().await["filesystem"],
        json!({"name": "seen", "type": "EVENT_TYPE_CREATE", "entry": {"path": "/home/user/watched/seen"}}),
    );
    for (path, code) in [("gone", "not_found"), ("watched/seen", "invalid_argument")] {
        assert_eq!(
            guest.stream("WatchDir", &[], &[json!({"path": path})]).await.next().await["error"]["code"],
            code
        );
    }
}

pub async fn a_tree_survives_an_archive_and_a_bad_one_is_refused(guest: &Guest) {
    guest
        .run(
            "mkdir -p tree/shut; cd tree; seq 50000 > shut/$(printf %0150d 1); echo > run; \
               ln -s ..//./nowhere link; chmod 750 run; chmod 500 shut; touch -d @86400 shut run; ln run same; touch -d @86400 .",
        )
        .await;
    let (_, archive) = guest.bytes("GET /archive?path=tree", &[], "").await;
    assert_eq!(guest.bytes("PUT /archive?path=copy", &[], archive.clone()).await.0, 204);
    let describe =
        "find tree -printf '%p %M %n %s %l\\n' ! -type l -printf '%Ts\\n' | sort; cat tree/shut/* | cksum";
    assert_eq!(guest.run(&format!("cd copy; {describe}")).await, guest.run(describe).await);

    let (_, everything) = guest.bytes("GET /archive?path=/", &[], "").await;
    let mut entries = tar::Archive::new(&everything[..]);
    let names: Vec<_> =
        entries.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().into_owned()).collect();
    assert!(names.contains(&"home/user/tree/run".into()));
    assert!(!names.iter().any(|name| ["usr", "proc", "dev"].iter().any(|mount| name.starts_with(mount))));
    guest.run("chmod 700 {.,copy}/tree/shut; rm tree/run").await;
    assert_eq!(guest.json("PUT /archive?path=/&keep_owners=true", &[], everything).await, (204, Value::Null));
    assert_eq!(guest.run(describe).await, guest.run(&format!("cd copy; {describe}")).await);

    guest
        .run("echo > out; tar -cPf up.tar ../user/out; ln -s /tmp exit; tar -cf through.tar exit exit/two")
        .await;
    let read = async |name| guest.bytes(&format!("GET /files?path={name}"), &[], "").await.1;
    for (archive, words) in [
        (read("up.tar").await, "leads out"),
        (read("through.tar").await, "leads out"),
        (archive.slice(..archive.len() / 2), "cut short"),
        (read("numbers").await, "not a whole tar"),
    ] {
        let (status, refusal) = guest.json("PUT /archive?path=bad", &[], archive).await;
        assert_eq!(status, 400, "{refusal}");
        assert_says(refusal["message"].as_str().unwrap(), words);
    }
}
