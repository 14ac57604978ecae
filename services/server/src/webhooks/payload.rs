//! The body of a delivery, and its id. Both are the same in every attempt, on every server.

use sandfleet_events::{Encoding, LifecycleEvent, LifecycleStep, Reason, Timestamp};
use sandfleet_model::{Message, Payload};
use serde_json::{Value, json};

pub(super) struct Body {
    pub id: String,
    pub bytes: Vec<u8>,
    pub is_e2b: bool,
}

/// A UUID of version 7, as E2B's clients expect. Its time tells apart the events of two logs.
fn event_id(index: u64, at: Timestamp) -> String {
    let (millis, high, low) = (at.as_millis(), index >> 48 & 0xfff, index & 0xffff_ffff_ffff);
    format!("{:08x}-{:04x}-7000-8{high:03x}-{low:012x}", millis >> 16, millis & 0xffff)
}

pub(super) fn body_of(message: &Message) -> Result<Body, String> {
    let (body, is_e2b) = match message.payload()? {
        Payload::Feed(item) => (json!({"type": item.kind, "timestamp": item.at, "data": item}), false),
        Payload::Lifecycle(event) => (e2b_event(message.index, message.at, &event), true),
    };
    Ok(Body { id: event_id(message.index, message.at), bytes: Encoding::Json.encode(&body), is_e2b })
}

/// E2B has spelt these keys in two ways, and receivers of both are in use.
pub(crate) fn e2b_event(index: u64, at: Timestamp, event: &LifecycleEvent) -> Value {
    let mut data = json!({"sandbox_metadata": event.labels});
    match event.step {
        LifecycleStep::Updated { deadline: Some(deadline) } => data["set_timeout"] = json!(deadline),
        LifecycleStep::Killed { reason: Reason::Released } => data["kill_reason"] = json!("request"),
        LifecycleStep::Killed { reason: Reason::Expired } => data["kill_reason"] = json!("timeout"),
        LifecycleStep::Killed { reason } => data["kill_reason"] = json!(reason),
        LifecycleStep::Created
        | LifecycleStep::Updated { deadline: None }
        | LifecycleStep::Paused
        | LifecycleStep::Resumed
        | LifecycleStep::Checkpointed => {}
    }
    let mut shown =
        json!({"version": "v2", "id": event_id(index, at), "type": event.kind(), "timestamp": at});
    for (newer, older, value) in [
        ("event_data", "eventData", data),
        ("sandbox_id", "sandboxId", json!(event.uid)),
        ("sandbox_execution_id", "sandboxExecutionId", json!(event.uid)),
        (
            "sandbox_template_id",
            "sandboxTemplateId",
            json!(event.template.as_ref().map_or("base", |name| name.as_str())),
        ),
        ("sandbox_build_id", "sandboxBuildId", json!("")),
        ("sandbox_team_id", "sandboxTeamId", json!(event.sandbox.tenant)),
    ] {
        shown[newer] = value.clone();
        shown[older] = value;
    }
    shown
}
