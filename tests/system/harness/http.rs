use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use super::{eventually, has, soon};

/// A plain client that shares no code with the product. A path without a leading `/` is under `/v1/`.
#[derive(Clone)]
pub struct Http {
    pub url: String,
    token: String,
}

/// Server-sent events.
pub struct Feed {
    body: Incoming,
    unread: String,
}

impl Http {
    pub fn new(url: &str, token: &str) -> Self {
        Self { url: url.to_owned(), token: token.to_owned() }
    }

    pub async fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> Option<Response<Incoming>> {
        let socket = TcpStream::connect(self.url.trim_start_matches("http://")).await.ok()?;
        let (mut connection, io) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await.ok()?;
        tokio::spawn(io);
        let uri = if path.starts_with('/') { path.to_owned() } else { format!("/v1/{path}") };
        let request = Request::builder().method(method).uri(uri).header("host", "test");
        let request = request.header("authorization", format!("Bearer {}", self.token));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        soon("the server answers", connection.send_request(request.body(Full::new(body.into())).unwrap()))
            .await
            .ok()
    }

    /// Status 0 means that no answer came.
    pub async fn raw(&self, method: &str, path: &str, body: impl Into<Bytes>) -> (u16, Value) {
        let asking = async {
            let (head, body) = self.send(method, path, &[], body).await?.into_parts();
            Some((
                head.status.as_u16(),
                serde_json::from_slice(&body.collect().await.ok()?.to_bytes()).unwrap_or_default(),
            ))
        };
        asking.await.unwrap_or_default()
    }

    pub async fn get(&self, path: &str) -> (u16, Value) {
        self.raw("GET", path, "").await
    }

    pub async fn post(&self, path: &str, body: Value) -> (u16, Value) {
        self.raw("POST", path, body.to_string()).await
    }

    pub async fn put(&self, path: &str, body: Value) -> (u16, Value) {
        self.raw("PUT", path, body.to_string()).await
    }

    pub async fn delete(&self, path: &str) -> (u16, Value) {
        self.raw("DELETE", path, "").await
    }

    /// A sandbox that runs, or has run.
    pub async fn claim(&self, body: Value) -> Value {
        let path = if super::EMULATES.get() { "sandboxes?timeout=4m" } else { "sandboxes" };
        let (status, sandbox) = self.post(path, body).await;
        assert_eq!(status, 201, "{sandbox}");
        sandbox
    }

    pub async fn shell(&self, sandbox: &str, script: &str) -> Value {
        let (status, result) =
            self.post(&format!("sandboxes/{sandbox}/exec"), json!({"command": ["sh", "-c", script]})).await;
        assert_eq!(status, 200, "{result}");
        result
    }

    /// Every page. `path` must have a `?`.
    pub async fn list(&self, path: &str) -> Vec<Value> {
        let (mut items, mut token) = (Vec::new(), String::new());
        loop {
            let (status, page) = self.get(&format!("{path}&page_token={token}")).await;
            assert_eq!(status, 200, "{page}");
            items.extend(page["items"].as_array().unwrap().iter().cloned());
            let Some(next) = page["next_page_token"].as_str() else { return items };
            token = next.to_owned();
        }
    }

    pub async fn until(&self, path: &str, part: Value) -> Value {
        eventually(&format!("{path} has {part}"), async || {
            Some(self.get(path).await.1).filter(|value| has(value, &part))
        })
        .await
    }

    pub async fn until_leading(&self) {
        self.until("status", json!({"is_leader": true})).await;
    }

    pub async fn feed(&self, query: &str, headers: &[(&str, &str)]) -> Feed {
        let answer = self.send("GET", &format!("events?{query}"), headers, "").await.unwrap();
        assert_eq!(answer.headers()["content-type"], "text/event-stream");
        Feed { body: answer.into_body(), unread: String::new() }
    }

    /// The events so far.
    pub async fn history(&self, filters: &str) -> Vec<Value> {
        self.feed(&format!("from=0&follow=false&{filters}"), &[]).await.rest().await
    }
}

impl Feed {
    /// Passes over events until one has `part`.
    pub async fn until(&mut self, part: Value) -> Value {
        let finding = async {
            loop {
                let (_, event) = self.next_with_id().await.unwrap();
                if has(&event, &part) {
                    return event;
                }
            }
        };
        soon(&format!("an event has {part}"), finding).await
    }

    pub async fn rest(mut self) -> Vec<Value> {
        let mut events = Vec::new();
        while let Some((_, event)) = self.next_with_id().await {
            events.push(event);
        }
        events
    }

    pub async fn next(&mut self) -> Option<Value> {
        let (id, event) = self.next_with_id().await?;
        assert_eq!(id, event["index"].to_string());
        Some(event)
    }

    pub async fn next_with_id(&mut self) -> Option<(String, Value)> {
        loop {
            while let Some(end) = self.unread.find("\n\n") {
                let message: String = self.unread.drain(..end + 2).collect();
                if let Some((head, data)) = message.split_once("\ndata: ") {
                    let id = head.split_once("id: ").unwrap().1;
                    return Some((id.to_owned(), serde_json::from_str(data).unwrap()));
                }
            }
            let bytes = soon("an event comes", self.body.frame()).await?.unwrap().into_data().unwrap();
            self.unread.push_str(&String::from_utf8_lossy(&bytes));
        }
    }
}
