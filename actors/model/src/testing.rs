//! Values that tests of the rules start from.

use sandfleet_events::agent::{Heartbeat, Report, ReportedState};
use sandfleet_events::{Claim, Env, SandboxChange, SandboxUid, StoredEnv, Timestamp};
use serde_json::{Value, json};

use crate::records::sandbox::{SandboxRecord, claimed_event};
use crate::rules::leases::grant;
use crate::settings::Settings;

/// This many seconds into a test.
pub(crate) fn at(seconds: u64) -> Timestamp {
    Timestamp::from_millis((1_800_000_000 + seconds) * 1000)
}

pub(crate) fn clear(values: Env) -> StoredEnv {
    StoredEnv::Clear { salt: [0; 16], values }
}

/// A pending claim, made at second 0. `number` is its uid and its place in the order of arrival.
pub(crate) fn claim(number: u64, body: Value) -> SandboxRecord {
    let claim = serde_json::from_value::<Claim>(body).unwrap().validate().unwrap();
    let event = claimed_event(Default::default(), claim, SandboxUid::new(number), clear, at(0));
    SandboxRecord::claimed(&event, number).unwrap()
}

/// A sandbox bound to `w1` at second 0, at version 2.
pub(crate) fn bound(body: Value) -> SandboxRecord {
    let mut sandbox = claim(1, body);
    let deadline = grant(sandbox.spec.lease(), &sandbox.spec.pool, &Settings::default(), at(0));
    let change = SandboxChange::Bound {
        epoch: 1.into(),
        size: sandbox.spec.size(),
        bound_at: at(0),
        deadline,
        is_pinned: sandbox.spec.pin.is_some(),
        is_restore: false,
    };
    sandbox.record_on("w1".parse().ok(), change);
    sandbox
}

pub(crate) fn report(sandbox: &SandboxRecord, version: u64, state: ReportedState) -> Report {
    Report::new(sandbox.key.id.clone(), sandbox.uid.plain(), version, state)
}

/// A heartbeat of `w1`, with `changes` laid over it.
pub(crate) fn heartbeat(changes: Value) -> Heartbeat {
    let mut beat = json!({"worker": "w1", "instance": "i1", "epoch": 1, "labels": {"zone": "a", "gpu": "no"},
                          "capacity": {"cpu_millis": 4000, "memory_mib": 4096, "slots": 3}});
    beat.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    serde_json::from_value(beat).unwrap()
}
