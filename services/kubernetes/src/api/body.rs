//! Reads a request's body, within bounds of size and nesting.

use std::time::Duration;

use axum::body::Body;
use futures::TryStreamExt;
use serde_json::Value;
use tokio::time::timeout;

use crate::admission::Share;
use crate::status::Status;

pub const JSON: &str = "application/json";
pub const YAML: &str = "application/yaml";
pub const MERGE_PATCH: &str = "application/merge-patch+json";
pub const JSON_PATCH: &str = "application/json-patch+json";
pub const APPLY_PATCH: &str = "application/apply-patch+yaml";

pub const MAX_BODY_BYTES: usize = 1 << 20;
pub const MAX_DEPTH: usize = 64;
/// Many clients send all of a body before they read its refusal.
const MAX_DISCARDED_BYTES: usize = 64 << 20;
/// What a byte of the densest JSON takes once it is parsed.
const PARSED_BYTES_PER_BYTE: usize = 36;
const MAX_YAML_NODES: usize = 100_000;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn read(body: Body, share: &mut Share) -> Result<Vec<u8>, Status> {
    let reading = async {
        let mut chunks = body.into_data_stream();
        let mut kept = Vec::new();
        let mut length = 0;
        let broken = |error: axum::Error| Status::bad_request(format!("the body cannot be read: {error}"));
        while length <= MAX_DISCARDED_BYTES
            && let Some(chunk) = chunks.try_next().await.map_err(broken)?
        {
            length += chunk.len();
            if length <= MAX_BODY_BYTES {
                share.grow(chunk.len() * PARSED_BYTES_PER_BYTE)?;
                kept.extend_from_slice(&chunk);
            }
        }
        if length > MAX_BODY_BYTES {
            Err(Status::too_large("the body is over 1 MiB: send less"))
        } else {
            Ok(kept)
        }
    };
    let late =
        |_| Status::bad_request(format!("the body did not arrive in {BODY_TIMEOUT:?}: check Content-Length"));
    timeout(BODY_TIMEOUT, reading).await.map_err(late)?
}

pub fn decode(bytes: &[u8], may_be_yaml: bool) -> Result<Value, Status> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let value = match serde_json::from_slice(bytes) {
        Ok(value) => value,
        Err(_) if may_be_yaml => from_yaml(bytes)?,
        Err(error) => return Err(Status::bad_request(format!("the body is not JSON: {error}"))),
    };
    if depth_of(&value) > MAX_DEPTH {
        return Err(Status::bad_request(format!(
            "the body is nested too deeply: use at most {MAX_DEPTH} levels"
        )));
    }
    Ok(value)
}

/// The budget holds for what aliases expand to as well.
fn from_yaml(bytes: &[u8]) -> Result<Value, Status> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_nodes: MAX_YAML_NODES,
            max_total_scalar_bytes: 2 * MAX_BODY_BYTES,
            max_recorded_anchor_bytes: 2 * MAX_BODY_BYTES,
        },
        // The text may hold the values of `env`.
        with_snippet: false,
    };
    serde_saphyr::from_slice_with_options(bytes, options)
        .map_err(|error| Status::bad_request(format!("the body is not YAML: {error}")))
}

pub fn depth_of(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth_of).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth_of).max().unwrap_or(0),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn yaml_as_people_save_it_is_read_and_aliases_cannot_blow_it_up() {
        assert_eq!(decode("\u{feff}a:\r\n- \"1\"\r\n- 2\r\n".as_bytes(), true), Ok(json!({"a": ["1", 2]})));
        let wide = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(90));
        let level = |n: usize| format!("a{}: &a{} [{}]\n", n + 1, n + 1, format!("*a{n},").repeat(9));
        let deep = format!("a0: &a0 x\n{}", (0..9).map(level).collect::<String>());
        for bomb in [wide, deep] {
            assert!(decode(bomb.as_bytes(), true).is_err());
        }
    }
}
