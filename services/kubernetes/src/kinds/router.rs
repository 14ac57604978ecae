//! The calls that the Python client makes to the runtime in a Pod. Here the sandbox's guest answers them, so an image
//! needs no such runtime.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{HeaderMap, Method};
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use percent_encoding::percent_decode_str;
use sandfleet_events::{ApiError, Exec, MAX_MESSAGE_BYTES, ManifestKind, SandboxId, excerpt};
use sandfleet_guest_protocol::filesystem::{Entry, FileType, OneEntry};
use serde::Deserialize;
use serde_json::json;

use super::pod::RUNTIME_PORT;
use super::{manifests, ports, render, words};
use crate::fleet::Fleet;
use crate::kind::Kind;
use crate::status::Status;

const PORT_HEADER: &str = "x-sandbox-port";
/// As in the client's own runtime.
const DEFAULT_TIMEOUT_SECONDS: f64 = 300.0;
const MAX_TIMEOUT_SECONDS: f64 = 3600.0;
/// What a form may have before its file begins, which is kept in memory.
const MAX_PREAMBLE_BYTES: usize = 8 << 20;
/// The sandbox writes these answers, and may write any.
const MAX_LISTING_BYTES: usize = 32 << 20;

pub async fn answer(fleet: &Fleet, name: &str, request: Request) -> Result<Response, Status> {
    let port = match request.headers().get(PORT_HEADER) {
        None => Some(RUNTIME_PORT),
        Some(text) => text.to_str().ok().and_then(|text| text.trim().parse().ok()).filter(|&port| port > 0),
    };
    let port = port.ok_or_else(|| Status::bad_request("X-Sandbox-Port: must be a number from 1 to 65535"))?;
    let record = manifests::find(fleet, ManifestKind::Sandbox, name).await?;
    let record = record.filter(|record| render::object(record, Kind::Sandbox).is_some());
    let record = record.ok_or_else(|| Status::not_found(Kind::Sandbox, name))?;
    if record.manifest.status.is_none() || record.is_over() {
        return Err(Status::conflict(Kind::Sandbox, name, "it is not running: see its conditions"));
    }
    let sandbox = Guest { fleet, id: &record.manifest.key.id };
    let (method, path) = (request.method().clone(), request.uri().path().trim_start_matches('/').to_owned());
    let (verb, rest) = path.split_once('/').unwrap_or((&path, ""));
    match (method, verb) {
        _ if port != RUNTIME_PORT => ports::forward(fleet, sandbox.id, port, request).await,
        (Method::GET, "") => Ok(Json(json!({"status": "ok"})).into_response()),
        (Method::POST, "execute") => sandbox.execute(request.into_body()).await,
        (Method::POST, "upload") => sandbox.upload(request).await,
        (Method::GET, "download") => sandbox.download(&decoded(rest)?).await,
        (Method::GET, "list") => sandbox.list(&decoded(rest)?).await,
        (Method::GET, "exists") => sandbox.exists(&decoded(rest)?).await,
        _ => ports::forward(fleet, sandbox.id, port, request).await,
    }
}

fn decoded(path: &str) -> Result<String, Status> {
    let path =
        percent_decode_str(path).decode_utf8().map_err(|_| Status::bad_request("the path is not UTF-8"))?;
    Ok(path.into_owned())
}

fn streamed(answer: reqwest::Response) -> Response {
    let kept = [CONTENT_TYPE, CONTENT_LENGTH].into_iter();
    let headers = HeaderMap::from_iter(
        kept.filter_map(|name| Some((name.clone(), answer.headers().get(name)?.clone()))),
    );
    (headers, Body::from_stream(answer.bytes_stream())).into_response()
}

struct Guest<'a> {
    fleet: &'a Fleet,
    id: &'a SandboxId,
}

impl Guest<'_> {
    async fn send(
        &self,
        method: Method,
        route: &str,
        query: &[(&str, &str)],
        body: reqwest::Body,
    ) -> Result<reqwest::Response, ApiError> {
        self.fleet
            .send(method, &format!("sandboxes/{}/{route}", self.id), query, HeaderMap::new(), body)
            .await
    }

    async fn execute(&self, body: Body) -> Result<Response, Status> {
        #[derive(Deserialize)]
        struct Execute {
            command: String,
            timeout_seconds: Option<f64>,
        }
        let body = axum::body::to_bytes(body, MAX_MESSAGE_BYTES).await;
        let body =
            body.map_err(|_| Status::too_large("the body is over 1 MiB, or has broken off: send less"))?;
        let Execute { command, timeout_seconds } = serde_json::from_slice(&body).map_err(|_| {
            Status::bad_request(
                "the body must be JSON such as {\"command\": \"ls -l\", \"timeout_seconds\": 60}",
            )
        })?;
        let seconds = timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        if seconds <= 0.0 || seconds > MAX_TIMEOUT_SECONDS {
            return Err(Status::bad_request(format!(
                "timeout_seconds: must be over 0, and at most {MAX_TIMEOUT_SECONDS}"
            )));
        }
        let Some(words) =
            words::split(&command).filter(|words| words.first().is_some_and(|first| !first.is_empty()))
        else {
            let stderr = "the command is empty, leaves a quote open, or ends in a backslash";
            return Ok(Json(json!({"stdout": "", "stderr": stderr, "exit_code": 1})).into_response());
        };
        let mut exec = Exec::new(words);
        exec.timeout_seconds = Some(seconds.ceil() as u32);
        Ok(streamed(self.send(Method::POST, "exec", &[], json!(exec).to_string().into()).await?))
    }

    /// None if there is no such path.
    async fn ask<T: serde::de::DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
    ) -> Result<Option<T>, Status> {
        let body = json!({"path": path}).to_string();
        let route = format!("sandboxes/{}/filesystem/{method}", self.id);
        let answer = self.fleet.send_raw(Method::POST, &route, &[], HeaderMap::new(), body.into()).await?;
        let status = answer.status();
        let body = axum::body::to_bytes(Body::from_stream(answer.bytes_stream()), MAX_LISTING_BYTES).await;
        let body =
            body.map_err(|_| Status::too_large("the sandbox's answer is over 32 MiB, or has broken off"))?;
        if status.is_success() {
            return serde_json::from_slice(&body)
                .map(Some)
                .map_err(|_| Status::internal("the sandbox's answer cannot be read"));
        }
        if let Ok(sandfleet_events::ErrorBody { error, .. }) = serde_json::from_slice(&body) {
            return Err(error.into());
        }
        match serde_json::from_slice::<sandfleet_guest_protocol::RpcError>(&body) {
            Ok(error) if error.code == sandfleet_guest_protocol::RpcCode::NotFound => Ok(None),
            Ok(error) => Err(Status::bad_request(error.message)),
            Err(_) => Err(Status::unavailable(format!("the sandbox answered {status}"))),
        }
    }

    /// As in the client's own runtime, every path starts from where commands do, even one with a `/` in front.
    async fn resolve(&self, path: &str) -> Result<String, Status> {
        let mut parts = Vec::new();
        for part in path.split('/') {
            match part {
                "" | "." => {}
                ".." if parts.pop().is_some() => {}
                ".." => {
                    return Err(Status::forbidden(format!(
                        "{} leads out of the working folder",
                        excerpt(path)
                    )));
                }
                _ => parts.push(part),
            }
        }
        let base = self.ask::<OneEntry>("Stat", "").await?;
        let base =
            base.ok_or_else(|| ApiError::not_found("the sandbox's working folder is gone"))?.entry.path;
        Ok(format!("{}/{}", base.trim_end_matches('/'), parts.join("/")))
    }

    async fn upload(&self, request: Request) -> Result<Response, Status> {
        let unreadable =
            |error: multer::Error| Status::bad_request(format!("the form cannot be read: {error}"));
        let content_type = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let boundary = multer::parse_boundary(content_type.unwrap_or_default()).map_err(unreadable)?;
        let room = Arc::new(AtomicUsize::new(MAX_PREAMBLE_BYTES));
        let left = Arc::clone(&room);
        let chunks = request.into_body().into_data_stream().map(move |chunk| {
            let chunk = chunk.map_err(std::io::Error::other)?;
            let taken = left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(chunk.len()));
            taken.map(|_| chunk).map_err(|_| std::io::Error::other("too much comes before the file"))
        });
        let mut form = multer::Multipart::new(chunks, boundary);
        let file = loop {
            match form.next_field().await.map_err(unreadable)? {
                Some(field) if field.name() == Some("file") => break field,
                Some(_) => {}
                None => {
                    return Err(Status::bad_request(
                        "the form has no field `file`: send one, with the path as its filename",
                    ));
                }
            }
        };
        room.store(usize::MAX, Relaxed);
        let name = file.file_name().unwrap_or_default().to_owned();
        let path = self.resolve(&name).await?;
        self.send(Method::PUT, "files", &[("path", &path)], reqwest::Body::wrap_stream(file)).await?;
        Ok(Json(json!({"message": format!("{} is written", excerpt(&name))})).into_response())
    }

    async fn download(&self, path: &str) -> Result<Response, Status> {
        let path = self.resolve(path).await?;
        Ok(streamed(self.send(Method::GET, "files", &[("path", &path)], Vec::new().into()).await?))
    }

    async fn list(&self, path: &str) -> Result<Response, Status> {
        #[derive(Deserialize)]
        struct Listing {
            #[serde(default)]
            entries: Vec<Entry>,
        }
        let listing = self.ask::<Listing>("ListDir", &self.resolve(path).await?).await?;
        let listing =
            listing.ok_or_else(|| ApiError::not_found(format!("there is no folder {}", excerpt(path))))?;
        let show = |entry: Entry| {
            json!({
                "name": entry.name,
                "size": entry.size.parse::<u64>().unwrap_or(0),
                "type": if entry.kind == FileType::Directory { "directory" } else { "file" },
                "mod_time": entry.modified_time.timestamp_micros() as f64 / 1e6,
            })
        };
        Ok(Json(listing.entries.into_iter().map(show).collect::<Vec<_>>()).into_response())
    }

    async fn exists(&self, path: &str) -> Result<Response, Status> {
        let found = self.ask::<OneEntry>("Stat", &self.resolve(path).await?).await?;
        let exists = found.is_some_and(|found| found.entry.kind != FileType::Symlink);
        Ok(Json(json!({"path": path, "exists": exists})).into_response())
    }
}
