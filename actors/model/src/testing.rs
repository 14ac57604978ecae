//! Values that tests of the rules start from.

use std::sync::Arc;

use sandfleet_events::agent::{Heartbeat, Report, ReportedState};
use sandfleet_events::{
    Checkpoint, Claim, Digest, Env, KeySource, Part, PartId, SandboxChange, SandboxUid, StoredEnv, Timestamp,
    Uid,
};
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

/// A sandbox whose memory `w1` has saved in two parts. `number` is as for a claim.
pub(crate) fn hibernated(number: u64, body: Value) -> SandboxRecord {
    let part = |earlier: u64| Part { id: PartId::new(u64::MAX - 2 * number - earlier), bytes: 64 << 20 };
    let platform = json!({"driver": "runsc", "format": "x86_64", "version": 1, "cpu_features": [1, 2]});
    let checkpoint = Arc::new(Checkpoint {
        id: part(0).id,
        manifest: Digest::of(&[&number.to_be_bytes()]),
        key: KeySource { data_key: Uid(u64::MAX), salt: Uid(u64::MAX - number) },
        parts: vec![part(0), part(1)],
        worker: "w1".parse().unwrap(),
        memory: serde_json::from_value(platform).unwrap(),
    });
    let mut sandbox = claim(number, body);
    sandbox.env = None;
    sandbox.metered_until = at(5);
    sandbox.record(SandboxChange::Saved { checkpoint });
    sandbox.record(SandboxChange::Hibernated { deadline: at(900), lease_until: None, message: None });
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
