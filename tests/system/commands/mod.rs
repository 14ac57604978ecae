//! Commands through restarts, and what their callers can make a server hold.

mod memory;
mod repeats;
mod restarts;

use serde_json::Value;

use crate::guest::client::{Stream, envelope};
use crate::harness::Http;

/// Opens `Start` or `Connect` in sandbox `a`.
async fn stream(http: &Http, method: &str, request: Value) -> Stream {
    let answer =
        http.send("POST", &format!("sandboxes/a/process/{method}"), &[], envelope(&request)).await.unwrap();
    assert_eq!(answer.status(), 200);
    Stream::of(answer.into_body())
}

fn numbered(lines: std::ops::RangeInclusive<u32>) -> String {
    lines.map(|number| format!("{number}\n")).collect()
}
