//! The dashboard's files. `tests/ui` drives them in a browser.

use std::fs;
use std::path::{Path, PathBuf};

use http_body_util::BodyExt;
use serde_json::json;

use crate::harness::{Cluster, Http, assert_has, assert_says, repository};

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

#[tokio::test]
async fn every_file_is_served_with_no_token_under_a_strict_policy_and_nothing_else_is() {
    let cluster = Cluster::start("").await;
    let (stranger, root) = (Http::new(&cluster.http.url, ""), repository().join("services/server/ui"));
    let files = files_under(&root);
    assert!(files.contains(&root.join("index.html")));
    for file in files.iter().filter(|file| !file.ends_with("replies.d.ts")) {
        let path = format!("/ui/{}", file.strip_prefix(&root).unwrap().display()).replace("index.html", "");
        let (head, body) = stranger.send("GET", &path, &[], "").await.unwrap().into_parts();
        assert_eq!(head.status, 200, "{path} is missing from FILES");
        assert_eq!(body.collect().await.unwrap().to_bytes(), fs::read(file).unwrap(), "{path}");
        assert_says(head.headers["content-security-policy"].to_str().unwrap(), "default-src 'none'");
        assert_eq!(head.headers["x-content-type-options"], "nosniff");
        let held = [("if-none-match", head.headers["etag"].to_str().unwrap())];
        assert_eq!(stranger.send("GET", &path, &held, "").await.unwrap().status(), 304);
    }
    assert_eq!(stranger.send("GET", "/ui", &[], "").await.unwrap().headers()["location"], "ui/");
    assert_eq!(stranger.get("/ui/../v1/status").await.0, 404);
    assert_eq!(stranger.get("/uix").await.0, 401);
}

#[tokio::test]
async fn a_token_can_read_its_own_role() {
    let cluster = Cluster::start("").await;
    let secret = cluster.token(json!({"role": "viewer", "tenant": "t", "name": "wall"})).await;
    let (_, caller) = Http::new(&cluster.http.url, &secret).get("whoami").await;
    assert_has(&caller, json!({"role": "viewer", "tenant": "t", "name": "wall"}));
    assert!(!caller.to_string().contains(&secret));
}
