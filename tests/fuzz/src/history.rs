//! A small region's log, with every kind of event. Seeds are cut from it, and inputs are laid over it.

use std::sync::{Arc, LazyLock};

use sandfleet_events::frame::{Frame, FrameBuilder, Head};
use sandfleet_events::{Claim, Digest, Event, SandboxChange, StoredEnv, Timestamp, Uid};
use sandfleet_model::View;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub(crate) const NOW: &str = "2030-01-01T00:00:00Z";
/// Within the time that the actors are left to run.
pub(crate) const SOON: &str = "2030-01-01T00:00:20Z";

pub(crate) fn typed<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).expect("a seed is well-formed")
}

pub(crate) fn size(slots: u32) -> Value {
    json!({"cpu_millis": 500 * slots, "memory_mib": 512 * slots, "slots": slots})
}

pub(crate) fn claim() -> Value {
    json!({"cpu_millis": 500, "memory_mib": 512, "ttl_seconds": 20, "priority": 70, "labels": {"a": "b"},
           "env": {"KEY": "value"}, "command": ["sleep", "9"], "network": "outbound", "on_deadline": "pause",
           "egress": {"deny": ["203.0.113.0/24"]}})
}

pub(crate) fn pool_settings() -> Value {
    json!({"max_machines": 5, "spare_machines": 1, "max_ttl": "1h 30m", "max_machine_age": "30s", "expanders": ["price"],
           "groups": {"g": {"cpu_millis": 4000, "memory_mib": 4096, "slots": 8, "price_per_hour": 0.5}}})
}

pub(crate) fn warm_share() -> Value {
    let pin = json!({"image": Digest::default(), "disk_mib": 64});
    json!({"template": {"name": "t", "tenant": null}, "pin": pin, "size": size(1), "count": 1})
}

fn region(change: Value) -> Event {
    typed(json!({"region": change}))
}

fn operator(change: Value) -> Event {
    typed(json!({"operator": {"asked_by": "root", "change": change}}))
}

fn pool(change: Value) -> Event {
    typed(json!({"pool": {"pool": "default", "change": change}}))
}

fn worker(change: Value) -> Event {
    typed(json!({"worker": {"worker": "w1", "uid": Uid(100), "pool": "default", "change": change}}))
}

/// Sandboxes 1 to 3 are on `w1`, from their second version on.
fn sandbox(number: u64, version: u64, change: Value) -> Event {
    let worker = (version > 1 && (number <= 3 || change.get("Bound").is_some())).then_some("w1");
    typed(json!({"sandbox": {"sandbox": format!("s{number}"), "tenant": "default", "uid": Uid(number),
                             "pool": "default", "worker": worker, "version": version, "change": change}}))
}

fn claimed(number: u64) -> Event {
    let claim = typed::<Claim>(claim()).validate().expect("the claim is valid");
    let values = Arc::new(StoredEnv::Clear { salt: [7; 16], values: claim.env });
    let change = json!({"Claimed": {"created_at": NOW, "spec": claim.spec, "env_digest": values.digest()}});
    let mut event = sandbox(number, 1, change);
    if let Event::Sandbox(event) = &mut event
        && let SandboxChange::Claimed { env, .. } = &mut event.change
    {
        *env = Some(values);
    }
    event
}

fn bound(number: u64, version: u64) -> Event {
    sandbox(
        number,
        version,
        json!({"Bound": {"epoch": 1, "size": size(1), "bound_at": NOW, "deadline": SOON}}),
    )
}

/// They leave something in every part of an image. `s1` runs, `s2` starts, `s3` has ended and `s4` waits.
fn past() -> Vec<Event> {
    let token = |id: &str| json!({"token": {"id": id, "role": "admin", "created_at": NOW}, "digest": Digest::of(&[id.as_bytes()])});
    let template = json!({"name": "t", "created_at": NOW, "image": Digest::default(), "is_on_host": true,
                          "bytes": 9, "source": "a folder", "settings": {"warm": 1}});
    let agent = json!({"instance": "i1", "capacity": size(8), "labels": {"zone": "a"}, "group": "g",
                       "encoding": "json", "keeps_warm": true});
    vec![
        region(json!({"LeaderElected": {"server": "a", "term": 1, "log": Uid(9)}})),
        region(json!({"TokenSeeded": {"digest": Digest::default()}})),
        region(
            json!({"ClaimSpilled": {"tenant": "default", "sandbox": "far", "until": SOON, "may_wait": true, "message": "full"}}),
        ),
        operator(json!({"SchedulerConfigured": {"settings": {"preemption": {"service": true}}}})),
        operator(json!({"AutopilotConfigured": {"settings": {"last_contact_threshold": "1s"}}})),
        operator(
            json!({"TenantConfigured": {"tenant": "default", "limits": {"max_sandboxes": 9, "pools": ["default"]}}}),
        ),
        operator(json!({"TokenCreated": token("kept")})),
        operator(json!({"TokenCreated": token("lost")})),
        operator(json!({"TokenRevoked": {"token": "lost"}})),
        operator(json!({"TemplateSaved": {"template": template}})),
        pool(json!({"Configured": {"settings": pool_settings()}})),
        pool(
            json!({"ScaledOut": {"group": "g", "machines": ["w1", "w2", "w3"], "capacity": size(8), "labels": {},
                                  "asked_at": NOW, "reason": "demand"}}),
        ),
        pool(json!({"ScaledIn": {"machine": "w3", "uid": null, "reason": "idle"}})),
        pool(
            json!({"GroupBackedOff": {"group": "g", "since": NOW, "retry_at": SOON, "until": SOON, "reason": "failed"}}),
        ),
        worker(json!({"Registered": {"epoch": 1, "labels": {"a": "b"}}})),
        worker(json!({"Described": {"agent": agent}})),
        worker(json!({"Ready": {}})),
        pool(json!({"MachineBooted": {"machine": "w1", "booted_at": NOW, "abilities": {}}})),
        worker(json!({"WarmShared": {"version": 1, "shares": [warm_share()]}})),
        claimed(1),
        bound(1, 2),
        sandbox(1, 3, json!({"Started": {"confirmed": 2}})),
        sandbox(1, 4, json!({"Strained": {"message": "memory", "since": NOW}})),
        claimed(2),
        bound(2, 2),
        claimed(3),
        bound(3, 2),
        sandbox(3, 3, json!({"Ended": {"reason": "released", "ended_at": NOW, "needs_stop": true}})),
        claimed(4),
        sandbox(4, 2, json!({"Waiting": {"message": "no room"}})),
    ]
}

/// Each could come next.
pub(crate) fn sequels() -> Vec<Event> {
    let stray = json!({"id": "s9", "uid": Uid(9), "version": 2, "deadline": SOON, "size": size(1)});
    let link = json!({"id": "l", "tenant": "default", "sandbox": "s4", "uid": Uid(4), "port": 80,
                      "created_at": NOW, "expires_at": SOON});
    let bare =
        ["NotReady", "Lost", "Retired", "Tombstoned", "Reinstated", "WarmCleared", "Unverified", "Verified"];
    let mut events = vec![
        region(
            json!({"ClaimRefused": {"tenant": "t", "sandbox": "s", "error": {"code": "quota", "message": "no"}}}),
        ),
        region(json!({"EndedSandboxesDropped": {"ended_before": SOON}})),
        region(json!({"DecisionsPublished": {"through": 12}})),
        region(json!({"RevisionRaised": {"revision": 2}})),
        operator(json!({"HeldApproved": {"tokens": ["kept"], "claims": [Uid(4)]}})),
        operator(json!({"SecretSaved": {
            "secret": {"name": "k", "uid": Uid(1), "tenant": "t", "version": 1, "created_at": NOW, "updated_at": NOW},
            "data": {"key": Uid(1), "nonce": "00".repeat(16), "bytes": "00"}}})),
        operator(json!({"SecretDeleted": {"tenant": "t", "name": "k"}})),
        operator(
            json!({"ManifestSaved": {"tenant": "t", "kind": "sandbox", "id": "m", "name": "m", "uid": Uid(1),
            "data": {"document": "{}", "is_due": true}}}),
        ),
        operator(
            json!({"ManifestDeleted": {"tenant": "t", "kind": "sandbox", "id": "m", "name": "m", "uid": Uid(1)}}),
        ),
        sandbox(
            1,
            5,
            json!({"EgressChanged": {"changed_at": NOW, "egress": {
            "allow": ["*.a.test"], "headers": [{"host": "a.test", "header": "X-Key", "secret": "k"}]}}}),
        ),
        sandbox(1, 5, json!({"EgressConfirmed": {}})),
        operator(json!({"LinkCreated": {"link": link, "digest": Digest::default()}})),
        operator(json!({"LinkRevoked": {"link": link}})),
        operator(json!({"TenantDeleted": {"tenant": "default"}})),
        operator(json!({"TemplateDeleted": {"template": {"name": "t"}}})),
        operator(
            json!({"UploadStarted": {"upload": {"id": Uid(1), "server": "s", "blob": Digest::default(), "bytes": 1, "awaits_template": true}}}),
        ),
        operator(json!({"UploadVerified": {"job": Uid(1)}})),
        operator(
            json!({"BuildCreated": {"build": {"id": Uid(8), "tenant": "t", "name": "b", "tags": ["v1.0"],
            "shared": false, "settings": {}, "state": "waiting", "created_at": NOW, "totals": {}}}}),
        ),
        operator(json!({"BuildStarted": {"tenant": "t", "build": Uid(8), "data": {"is_admin": false,
            "plan": {"stages": [{"from": "scratch", "steps": [{"action": {"workdir": "/app"}}]}]}}}})),
        operator(json!({"BuildCached": {"tenant": "t", "key": Digest::default(),
            "entry": {"image": Digest::default(), "bytes": 1, "origin": {"step": {"build": Uid(8)}}}}})),
        operator(json!({"BuildResumed": {"tenant": "t", "build": Uid(8)}})),
        operator(json!({"BuildCancelled": {"tenant": "t", "build": Uid(8)}})),
        operator(
            json!({"BuildEnded": {"tenant": "t", "build": Uid(8), "failure": {"step": "1"}, "totals": {},
            "used": [Digest::default()]}}),
        ),
        operator(json!({"BuildsPruned": {"tenant": "t", "builds": [Uid(8)], "keys": [Digest::default()]}})),
        operator(json!({"VolumeStoreChosen": {"store": Uid(1)}})),
        operator(json!({"VolumeCreated": {"tenant": "t", "volume": "v", "uid": Uid(7), "size_mib": 1}})),
        operator(json!({"VolumeDeleted": {"tenant": "t", "volume": "v", "uid": Uid(7)}})),
        operator(json!({"VolumeFilesRemoved": {"uid": Uid(7)}})),
        operator(json!({"UploadEnded": {"job": Uid(1)}})),
        operator(
            json!({"SnapshotStarted": {"snapshot": {"id": Uid(2), "server": "s", "tenant": "t", "sandbox": "s", "uid": Uid(4),
            "purpose": {"fork": {"count": 2}}, "is_admin": false}}}),
        ),
        operator(
            json!({"SnapshotCaptured": {"job": Uid(2), "server": "s", "capture": {"layer": {"digest": Digest::default(), "bytes": 1},
            "template": {"name": "t", "created_at": NOW, "image": Digest::default(), "is_on_host": true, "bytes": 1, "source": "", "settings": {}}}}}),
        ),
        operator(json!({"SnapshotTakenOver": {"job": Uid(2), "server": "t"}})),
        operator(json!({"SnapshotEnded": {"job": Uid(2), "server": "t"}})),
        operator(json!({"KeysChanged": {"region_key": Uid(1), "data": {"signs_access": true}}})),
        operator(json!({"StoreFilling": {"used_bytes": 6, "limit_bytes": 10, "keeps_all_history": false}})),
        operator(json!({"LogTrimmed": {"through": 1, "through_at": NOW, "reason": "room"}})),
        operator(json!({"LogPadded": {"data": "AAAA"}})),
        operator(json!({"WebhookSaved": {
            "webhook": {"id": "h", "version": 1, "created_at": NOW, "url": "https://h", "types": [], "enabled": true, "is_trusted": true},
            "data": {"key": Uid(1), "nonce": "07".repeat(16), "bytes": "07"}}})),
        operator(
            json!({"WebhooksProgressed": {"progress": [{"webhook": {"id": "h"}, "version": 1, "through": 2,
            "except": [1], "given_up": [2], "failure": {"since": NOW, "message": "no"}, "disables": true}]}}),
        ),
        operator(json!({"WebhookDeleted": {"webhook": {"id": "h"}}})),
        operator(json!({"PeerRemoved": {"peer": "n1", "reason": "dead"}})),
        operator(json!({"RestoreChunk": {"data": "c2FuZGZsZWV0IHNuYXBzaG90IDEK"}})),
        operator(json!({"RestoreEnv": {"uid": Uid(1), "env_digest": Digest::default()}})),
        operator(json!({"Restored": {"backup_index": 1, "backup_at": NOW}})),
        pool(json!({"RollStarted": {}})),
        pool(json!({"MachineAdopted": {"machine": "w4", "group": "g", "found_at": NOW}})),
        pool(json!({"SuccessorChosen": {"machine": "w1", "successor": "w2"}})),
        pool(json!({"MachineGone": {"machine": "w3"}})),
        worker(json!({"Relabelled": {"labels": {"c": "d"}}})),
        worker(json!({"EpochRaised": {"epoch": 2}})),
        worker(json!({"EpochObserved": {"epoch": 1}})),
        worker(json!({"Cordoned": {"by": "planner", "reason": "idle"}})),
        worker(json!({"Uncordoned": {}})),
        worker(json!({"Draining": {"deadline": SOON}})),
        worker(json!({"SetAside": {"until": SOON}})),
        worker(json!({"StrayFound": {"stray": stray, "give_up_at": SOON}})),
        worker(json!({"StraySpared": {"stray": stray}})),
        worker(json!({"StopsSettled": {"uids": [Uid(3)]}})),
        worker(json!({"Deleting": {"reason": "worker_deleted"}})),
        bound(4, 3),
        sandbox(2, 3, json!({"Delayed": {"deadline": SOON}})),
        sandbox(2, 3, json!({"Requeued": {"message": "failed"}})),
        sandbox(1, 5, json!({"LeaseConfirmed": {"confirmed": 2}})),
        sandbox(1, 5, json!({"LeaseAdopted": {"deadline": SOON, "is_paused": true}})),
    ];
    events.extend(
        ["Renewed", "Paused", "Resumed"].map(|kind| sandbox(1, 5, json!({kind: {"deadline": SOON}}))),
    );
    events.push(sandbox(1, 5, json!({"Crashed": {"reason": "vanished", "ended_at": NOW, "exit_code": 1}})));
    events.extend(saves());
    events.extend(bare.into_iter().chain(["Deleted"]).map(|kind| worker(json!({kind: {}}))));
    events
}

fn saves() -> Vec<Event> {
    let key = json!({"data_key": Uid(1), "salt": Uid(2)});
    let save =
        json!({"id": Uid(3), "keeps": "memory", "key": key, "started_at": NOW, "move": {"reason": "drain"}});
    let checkpoint = json!({"id": Uid(3), "manifest": Digest::default(), "key": key, "parts": [{"id": Uid(3), "bytes": 9}],
                            "worker": "w1", "memory": {"format": "f", "version": 1, "cpu_features": [1]}});
    let resumption = json!({"since": NOW, "keeps": "memory", "deadline": SOON, "is_move": true});
    let changes = [
        json!({"SaveStarted": {"save": save}}),
        json!({"Saved": {"checkpoint": checkpoint}}),
        json!({"SaveFailed": {"failure": {"cause": "other", "message": "no", "retry_at": SOON}}}),
        json!({"Hibernated": {"deadline": SOON}}),
        json!({"Departed": {"resumption": resumption}}),
        json!({"Woken": {"resumption": resumption}}),
    ];
    let collected = operator(json!({"PartsCollected": {"parts": [Uid(4)]}}));
    changes.into_iter().map(|change| sandbox(1, 5, change)).chain([collected]).collect()
}

pub(crate) fn every_event() -> Vec<Event> {
    let events = [past(), sequels()].concat();
    let missing: Vec<_> =
        Event::kinds().filter(|&kind| events.iter().all(|event| event.kind() != kind)).collect();
    assert!(missing.is_empty(), "add {missing:?} to {}", file!());
    events
}

pub(crate) fn frame_after(head: &Head, events: impl IntoIterator<Item = Event>) -> (Frame, Vec<u8>) {
    let mut builder = FrameBuilder::default();
    events.into_iter().for_each(|event| builder.push(event));
    builder.finish(head, head.term.max(1), now())
}

pub(crate) fn now() -> Timestamp {
    typed(NOW.into())
}

/// The state that the past leads to, at sequence 1.
pub(crate) fn present() -> View {
    static PRESENT: LazyLock<View> = LazyLock::new(|| {
        let view = View::default();
        view.apply(1, frame_after(&Head::default(), past()).0).expect("the frame is the first");
        view
    });
    PRESENT.fork()
}
