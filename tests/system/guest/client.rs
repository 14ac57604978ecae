//! A client of a guest's routes that shares none of their code with the product. It comes by tunnel, as a server does.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use sandfleet_bus::internal::{Bus, Load, Meter, Service, Tunnel, TunnelRequest, TunnelStream};
use sandfleet_events::{InstanceId, SandboxUid, Uid};
use serde_json::{Value, json};

use crate::harness::{Cluster, soon};

pub type Headers<'a> = &'a [(&'a str, &'a str)];

pub struct Guest {
    bus: Bus,
    instance: InstanceId,
    sandbox: SandboxUid,
}

struct WidestWindow;

impl Meter for WidestWindow {
    fn window(&self) -> u64 {
        512 << 10
    }

    fn note(&self, _: Load) {}
}

pub struct Stream {
    body: Incoming,
    unread: Vec<u8>,
}

pub fn base64(text: &str) -> String {
    BASE64_STANDARD.encode(text)
}

pub fn envelope(message: &Value) -> Vec<u8> {
    let json = message.to_string();
    [&[0][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat()
}

pub fn shell(script: &str) -> Value {
    json!({"cmd": "bash", "args": ["-c", script]})
}

impl Guest {
    /// The sandbox must be on worker `w1`.
    pub async fn of(cluster: &Cluster, id: &str) -> Self {
        let worker = cluster.http.get("workers/w1").await.1;
        let sandbox = cluster.http.get(&format!("sandboxes/{id}")).await.1;
        Self {
            bus: cluster.bus().await,
            instance: worker["status"]["instance"].as_str().unwrap().parse().unwrap(),
            sandbox: sandbox["uid"].as_str().unwrap().parse().unwrap(),
        }
    }

    pub async fn connect(&self) -> TunnelStream {
        let (worker, id) = ("w1".parse().unwrap(), Uid(rand::random()));
        let request = TunnelRequest::new(self.sandbox, Service::Guest);
        let opening = Tunnel::open(
            &self.bus,
            &worker,
            &self.instance,
            id,
            request,
            WidestWindow,
            std::future::pending(),
        );
        opening.await.unwrap().stream
    }

    pub async fn send(&self, line: &str, headers: Headers<'_>, body: impl Into<Bytes>) -> Response<Incoming> {
        let socket = self.connect().await;
        let (mut connection, io) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await.unwrap();
        tokio::spawn(io.with_upgrades());
        let (method, path) = line.split_once(' ').unwrap();
        let request = Request::builder().method(method).uri(path);
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        soon(line, connection.send_request(request.body(Full::new(body.into())).unwrap())).await.unwrap()
    }

    pub async fn bytes(&self, line: &str, headers: Headers<'_>, body: impl Into<Bytes>) -> (u16, Bytes) {
        let (head, body) = self.send(line, headers, body).await.into_parts();
        (head.status.as_u16(), soon(line, body.collect()).await.unwrap().to_bytes())
    }

    pub async fn json(&self, line: &str, headers: Headers<'_>, body: impl Into<Bytes>) -> (u16, Value) {
        let (status, body) = self.bytes(line, headers, body).await;
        (status, serde_json::from_slice(&body).unwrap_or_default())
    }

    pub async fn process(&self, method: &str, request: Value) -> Value {
        self.json(&format!("POST /process.Process/{method}"), &[], request.to_string()).await.1
    }

    pub async fn filesystem(&self, method: &str, request: Value) -> Value {
        self.json(&format!("POST /filesystem.Filesystem/{method}"), &[], request.to_string()).await.1
    }

    pub async fn stream(&self, method: &str, headers: Headers<'_>, messages: &[Value]) -> Stream {
        let service = if method == "WatchDir" { "filesystem.Filesystem" } else { "process.Process" };
        let body: Vec<_> = messages.iter().flat_map(envelope).collect();
        let answer = self.send(&format!("POST /{service}/{method}"), headers, body).await;
        assert_eq!(answer.headers()["content-type"], "application/connect+json");
        Stream::of(answer.into_body())
    }

    /// Opens `Start` or `Connect`, and gives the selector of the process too.
    pub async fn follow(&self, method: &str, headers: Headers<'_>, request: Value) -> (Value, Stream) {
        let mut stream = self.stream(method, headers, &[request]).await;
        let first = stream.next().await;
        assert!(first["event"]["start"]["pid"].is_u64(), "{first}");
        (first["event"]["start"].clone(), stream)
    }

    /// Both outputs of a script that must succeed.
    pub async fn run(&self, script: &str) -> String {
        let (output, last) =
            self.follow("Start", &[], json!({"process": shell(script)})).await.1.rest().await;
        assert_eq!(last["event"]["end"]["exitCode"], 0, "{script}: {output}");
        output.trim().to_owned()
    }
}

impl Stream {
    pub fn of(body: Incoming) -> Self {
        Self { body, unread: Vec::new() }
    }

    pub async fn next(&mut self) -> Value {
        loop {
            if let Some(&[flag, length @ ..]) = self.unread.first_chunk::<5>()
                && let end = 5 + u32::from_be_bytes(length) as usize
                && self.unread.len() >= end
            {
                let message: Value = serde_json::from_slice(&self.unread[5..end]).unwrap();
                assert!(flag == 2 || (flag == 0 && message.get("error").is_none()));
                self.unread.drain(..end);
                return message;
            }
            let frame = soon("a message comes", self.body.frame()).await.unwrap().unwrap();
            self.unread.extend_from_slice(frame.data_ref().unwrap());
        }
    }

    async fn output(&mut self) -> Result<String, Value> {
        let mut message = self.next().await;
        while message["event"].get("keepalive").is_some() {
            message = self.next().await;
        }
        let Some(data) = message["event"]["data"].as_object() else { return Err(message) };
        let bytes = BASE64_STANDARD.decode(data.values().next().unwrap().as_str().unwrap()).unwrap();
        Ok(String::from_utf8(bytes).unwrap())
    }

    pub async fn until_it_says(&mut self, words: &str) {
        let mut said = String::new();
        while !said.contains(words) {
            said += &self.output().await.unwrap_or_else(|last| panic!("{last} came after {said:?}"));
        }
    }

    /// The output still to come, and the message after it.
    pub async fn rest(mut self) -> (String, Value) {
        let mut said = String::new();
        loop {
            match self.output().await {
                Ok(more) => said += &more,
                Err(last) => return (said, last),
            }
        }
    }
}
