//! A registry on loopback, which wants a token and keeps its blobs at another origin, as the large ones do.

use std::collections::HashMap;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::digest;
use crate::harness::{Cluster, Process};

/// `me:secret`
pub const LOGIN: &str = "bWU6c2VjcmV0";

#[derive(Clone)]
pub struct Registry {
    pub address: String,
    storage: String,
    /// By tag, or by `sha256:` and digest.
    pub files: Arc<Mutex<HashMap<String, Vec<u8>>>>,
    /// The path of each request.
    requests: Arc<Mutex<Vec<String>>>,
}

/// A layer with all of busybox's commands, and no user but root.
pub fn busybox_layer(scratch: &Path) -> Vec<u8> {
    let root = scratch.join("layer");
    for folder in ["bin", "etc/skel", "root"] {
        std::fs::create_dir_all(root.join(folder)).unwrap();
    }
    std::fs::write(root.join("etc/passwd"), "root:x:0:0::/root:/bin/sh\n").unwrap();
    std::fs::write(root.join("etc/skel/.profile"), "export FROM_PROFILE=yes\n").unwrap();
    let busybox = which::which("busybox").expect("install busybox-static");
    std::fs::copy(&busybox, root.join("bin/busybox")).unwrap();
    let commands = std::process::Command::new(busybox).arg("--list").output().unwrap().stdout;
    for command in String::from_utf8(commands).unwrap().lines().filter(|&name| name != "busybox") {
        symlink("busybox", root.join("bin").join(command)).unwrap();
    }
    let mut tar = tar::Builder::new(Vec::new());
    tar.follow_symlinks(false);
    tar.append_dir_all(".", root).unwrap();
    tar.into_inner().unwrap()
}

impl Registry {
    pub async fn start() -> Self {
        let listeners = [TcpListener::bind("127.0.0.1:0").await, TcpListener::bind("127.0.0.1:0").await];
        let listeners = listeners.map(Result::unwrap);
        let [address, storage] =
            listeners.each_ref().map(|listener| listener.local_addr().unwrap().to_string());
        let registry = Self { address, storage, files: Arc::default(), requests: Arc::default() };
        for listener in listeners {
            let registry = registry.clone();
            tokio::spawn(async move {
                while let Ok((socket, _)) = listener.accept().await {
                    let registry = registry.clone();
                    let service = service_fn(move |request| std::future::ready(registry.answer(&request)));
                    tokio::spawn(
                        hyper::server::conn::http1::Builder::new()
                            .serve_connection(TokioIo::new(socket), service),
                    );
                }
            });
        }
        registry
    }

    /// A fleet for which this registry is Docker Hub too, and whose worker lets sandboxes reach it.
    pub async fn fleet(&self, drivers: &str) -> (Cluster, Process) {
        let cluster =
            Cluster::start(&format!("[images.mirrors]\n'docker.io' = 'http://{}'", self.address)).await;
        let agent = cluster.worker_with(&format!("{drivers} --allow-outbound 127.0.0.1")).await;
        (cluster, agent)
    }

    /// In every repository.
    pub fn publish(&self, tag: &str, layers: &[&[u8]], config: Value) {
        let mut files = self.files.lock().unwrap();
        let mut add = |kind: &str, bytes: &[u8]| {
            let name = format!("sha256:{}", digest(bytes));
            files.insert(name.clone(), bytes.to_vec());
            json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": name, "size": bytes.len()})
        };
        let layers: Vec<_> = layers.iter().map(|layer| add("layer.v1.tar", layer)).collect();
        let config = add("config.v1+json", json!({"config": config}).to_string().as_bytes());
        files.insert(tag.to_owned(), json!({"config": config, "layers": layers}).to_string().into_bytes());
    }

    /// How many requests have had this in their path.
    pub fn requests_for(&self, part: &str) -> usize {
        self.requests.lock().unwrap().iter().filter(|path| path.contains(part)).count()
    }

    /// Anyone gets a token for repository `public`. `private` needs a login for one, and `basic` the login itself.
    fn answer(&self, request: &Request<Incoming>) -> hyper::http::Result<Response<Full<Bytes>>> {
        self.requests.lock().unwrap().push(request.uri().path().to_owned());
        let sent = request.headers().get("authorization").map(|value| value.to_str().unwrap());
        let (is_logged_in, status) =
            (sent == Some(&format!("Basic {LOGIN}")), |code| Response::builder().status(code));
        let file = |name: &str| match self.files.lock().unwrap().get(name) {
            Some(content) => status(200).body(content.clone().into()),
            None => status(404).body(r#"{"errors": [{"message": "manifest unknown"}]}"#.into()),
        };
        let challenge = |text: &str| status(401).header("www-authenticate", text).body(Full::default());
        let redirect = |url: &str| status(307).header("location", url).body(Full::default());
        match request.uri().path().split('/').skip(1).collect::<Vec<_>>()[..] {
            ["token"] => match request.uri().query().unwrap() {
                "service=a%2Cb&scope=repository%3Apublic%3Apull" => {
                    status(200).body(r#"{"token": "public"}"#.into())
                }
                _ if is_logged_in => status(200).body(r#"{"access_token": "private"}"#.into()),
                _ => status(401).body(Full::default()),
            },
            ["storage", name] if sent.is_none() => file(name),
            ["v2", "library" | "e2bdev", _, _, name] => file(name),
            ["v2", "loop", ..] => redirect(request.uri().path()),
            ["v2", "basic", ..] if !is_logged_in => challenge("Basic realm=\"test\""),
            ["v2", name, ..] if name != "basic" && sent != Some(&format!("Bearer {name}")) => {
                challenge(&format!("Bearer service=\"a,b\",realm=\"http://{}/token\"", self.address))
            }
            ["v2", _, "manifests", name] => file(name),
            ["v2", _, "blobs", name] => redirect(&format!("http://{}/storage/{name}", self.storage)),
            _ => status(400).body(Full::default()),
        }
    }
}
