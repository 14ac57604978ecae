//! A registry on loopback, which wants a token and keeps its blobs at another origin, as the large ones do.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

/// `me:secret`
pub const LOGIN: &str = "bWU6c2VjcmV0";

#[derive(Clone)]
pub struct Registry {
    pub address: String,
    storage: String,
    /// By tag, or by `sha256:` and digest.
    pub files: Arc<Mutex<HashMap<String, Vec<u8>>>>,
}

impl Registry {
    pub async fn start() -> Self {
        let listeners = [TcpListener::bind("127.0.0.1:0").await, TcpListener::bind("127.0.0.1:0").await];
        let listeners = listeners.map(Result::unwrap);
        let [address, storage] =
            listeners.each_ref().map(|listener| listener.local_addr().unwrap().to_string());
        let registry = Self { address, storage, files: Arc::default() };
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

    /// Anyone gets a token for repository `public`. `private` needs a login for one, and `basic` the login itself.
    fn answer(&self, request: &Request<Incoming>) -> hyper::http::Result<Response<Full<Bytes>>> {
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
