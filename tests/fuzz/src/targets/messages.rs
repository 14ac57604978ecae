//! Bus messages and request bodies, in MessagePack and JSON. An input's first byte says which type it is.

use sandfleet_actors::Fleet;
use sandfleet_bus::internal::{ExecRequest, Named, PieceRequest, RenewRequest, TunnelRequest};
use sandfleet_events::agent::{EpochBump, Heartbeat, Orders, Reports};
use sandfleet_events::executor::{Decision, Inventory};
use sandfleet_events::{
    Claim, Digest, Encoding, ErrorBody, Join, NewToken, Pool, Sandbox, SandboxQuery, Uid,
};
use sandfleet_model::Changes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::history::{NOW, SOON, claim, now, pool_settings, present, size, typed, warm_share};
use crate::{actors, bounded};

const ENCODINGS: [Encoding; 2] = [Encoding::MessagePack, Encoding::Json];

/// How a type is read, and an example of it.
type Type = (fn(&[u8]) -> bool, fn() -> Value);

/// Kept inputs go by these places, so add to the end.
const TYPES: [Type; 18] = [
    (reads::<Heartbeat>, heartbeat),
    (reads::<Reports>, reports),
    (reads::<EpochBump>, || json!({"worker": "w1", "instance": "i1", "epoch": 2})),
    (reads::<Claim>, || {
        joined(claim(), json!({"id": "s5", "template": "t", "shutdown_time": SOON, "timeout": "1m 5s"}))
    }),
    (reads::<Pool>, || {
        joined(pool_settings(), json!({"id": "default", "create_index": 1, "modify_index": 2}))
    }),
    (reads::<Orders>, orders),
    (reads::<Inventory>, || json!({"machines": [{"id": "w1", "group": "g", "state": "running"}]})),
    (
        reads::<Decision>,
        || json!({"id": "d", "kind": "scale_out", "group": "g", "machines": ["w1"], "pool": "p", "at": NOW, "reason": "why"}),
    ),
    (reads::<Join>, || json!({"worker": "w1", "instance": "i1", "id": Uid(1), "digest": Digest::default()})),
    (reads::<Named>, || json!({"id": "s1"})),
    (reads::<RenewRequest>, || json!({"id": "s1", "ttl_seconds": 5, "shutdown_time": SOON, "timeout": "5s"})),
    (reads::<ExecRequest>, || json!({"id": "s1", "command": ["ls"], "stdin": "", "timeout_seconds": 5})),
    (reads::<SandboxQuery>, || json!({"state": ["running"], "labels": {"a": "b"}, "page_size": 5})),
    (reads::<PieceRequest>, || json!({"digest": Digest::default(), "number": 1})),
    (reads::<TunnelRequest>, || json!({"sandbox": Uid(1), "service": {"snapshot": {"most_bytes": 9}}})),
    (reads::<NewToken>, || json!({"role": "join", "pool": "p", "ttl": "1day 2h"})),
    (reads::<Sandbox>, || json!(present().snapshot().show().sandboxes[0])),
    (reads::<ErrorBody>, || json!({"error": {"code": "invalid", "message": "why"}})),
];
/// The first few go on to the actors, in [`act`].
const TYPES_ACTED_ON: usize = 5;

fn joined(one: Value, other: Value) -> Value {
    typed::<Changes>(one).into_iter().chain(typed::<Changes>(other)).collect()
}

pub(super) fn heartbeat() -> Value {
    json!({"worker": "w1", "instance": "i1", "epoch": 1, "capacity": size(8), "labels": {"zone": "a"}, "group": "g",
           "sandboxes": 2, "roster_digest": Uid(5), "interval_millis": 5000, "earlier_exits": reports()["reports"],
           "warm": {"version": 1, "held": 1, "ready": [1]}})
}

pub(super) fn reports() -> Value {
    let stray = json!({"id": "s9", "uid": Uid(9), "version": 2, "deadline": SOON, "size": size(1)});
    json!({"instance": "i1", "epoch": 1, "roster": {"nonce": Uid(5), "sandboxes": [stray]},
           "reports": [{"id": "s1", "uid": Uid(1), "version": 2, "state": "running", "strain": "disk"},
                       {"id": "s2", "uid": Uid(2), "version": 2, "state": "failed", "message": "why"},
                       {"id": "s3", "uid": Uid(3), "version": 3, "state": "exited", "exit_code": 1}]})
}

fn orders() -> Value {
    let spec = typed::<Claim>(claim()).validate().expect("the claim is valid").spec;
    let target = json!({"id": "s1", "uid": Uid(1), "version": 2, "epoch": 1, "deadline": SOON});
    json!({"instance": "i1", "log": Uid(9), "elected_at": NOW,
           "orders": [joined(target.clone(), json!({"kind": "start", "spec": spec})), joined(target, json!({"kind": "stop"})),
                      {"kind": "roster", "nonce": Uid(5), "expected": [Uid(1)]},
                      {"kind": "warm", "version": 1, "shares": [warm_share()]}]})
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let both = |(place, (_, example)): (u8, Type)| {
        ENCODINGS.map(|encoding| [vec![place], encoding.encode(&example())].concat())
    };
    (0..).zip(TYPES).flat_map(both).collect()
}

pub(super) fn seeds_to_act_on() -> Vec<Vec<u8>> {
    seeds()[..TYPES_ACTED_ON * ENCODINGS.len()].to_vec()
}

pub(super) fn read(input: &[u8]) -> bool {
    input.split_first().is_some_and(|(&place, message)| TYPES[usize::from(place) % TYPES.len()].0(message))
}

fn decode<T: DeserializeOwned>(message: &[u8]) -> Option<T> {
    bounded(message, || Encoding::of(message).decode(message)).ok()
}

fn reads<T: Serialize + DeserializeOwned>(message: &[u8]) -> bool {
    let Some(value) = decode::<T>(message) else { return false };
    for encoding in ENCODINGS {
        let written = encoding.encode(&value);
        let again: T = encoding.decode(&written).expect("what was written can be read");
        assert_eq!(encoding.encode(&again), written);
    }
    true
}

/// Makes the checks that the server makes, and gives the message to a leader.
pub(super) fn act(input: &[u8]) -> bool {
    fn give<T>(message: Option<T>, to: impl AsyncFnOnce(&Fleet, T)) -> bool {
        let lead = |message| {
            actors::lead(present(), None, async |fleet| {
                fleet.heartbeat(typed(heartbeat()), Encoding::Json, now()).await;
                to(fleet, message).await;
            });
        };
        message.map(lead).is_some()
    }
    let Some((&place, message)) = input.split_first() else { return false };
    match usize::from(place) % TYPES_ACTED_ON {
        0 => give(
            decode::<Heartbeat>(message).filter(|beat| beat.capacity.check().is_ok()),
            async |fleet, beat| {
                fleet.heartbeat(beat, Encoding::of(message), now()).await;
            },
        ),
        1 => give(decode(message), async |fleet, reports| fleet.reports(typed("w1".into()), reports).await),
        2 => give(decode(message), async |fleet, bump| drop(fleet.bump_epoch(bump).await)),
        3 => give(decode::<Claim>(message).and_then(|claim| claim.validate().ok()), async |fleet, claim| {
            drop(fleet.claim(Default::default(), claim).await);
        }),
        _ => give(decode(message), async |fleet, changes| {
            drop(fleet.configure(Default::default(), changes, None).await)
        }),
    }
}
