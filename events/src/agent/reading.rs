//! Reads an order in one pass. serde's own reader of tagged enums copies every field twice.

use std::fmt;

use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{Order, Target};

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Start,
    Renew,
    Pause,
    Resume,
    Stop,
    Save,
    Restore,
    Egress,
    Prefetch,
    Epoch,
    Roster,
    Revoked,
    Warm,
    Pace,
    Notice,
    #[serde(other)]
    Unknown,
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum Field {
    Kind,
    Id,
    Uid,
    Version,
    Epoch,
    Deadline,
    Spec,
    RequestId,
    Nonce,
    Expected,
    Tenancy,
    Recall,
    Proofs,
    Shares,
    IntervalMillis,
    Message,
    Save,
    Restore,
    Egress,
    Pin,
    #[serde(other)]
    Unknown,
}

impl<'de> Deserialize<'de> for Order {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(OrderVisitor)
    }
}

struct OrderVisitor;

impl<'de> Visitor<'de> for OrderVisitor {
    type Value = Order;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an order")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Order, A::Error> {
        let (mut kind, mut id, mut uid, mut version, mut epoch, mut deadline) =
            (None, None, None, None, None, None);
        let (mut spec, mut request_id, mut nonce, mut expected) = (None, None, None, None);
        let (mut shares, mut interval_millis, mut message) = (None, None, None);
        let (mut tenancy, mut recall, mut proofs) = (None, None, None);
        let (mut save, mut restore, mut pin, mut egress) = (None, None, None, None);
        while let Some(field) = map.next_key()? {
            // A server writes the kind first, so a later kind may give any field another meaning.
            match if kind == Some(Kind::Unknown) { Field::Unknown } else { field } {
                Field::Kind => kind = Some(map.next_value()?),
                Field::Id => id = map.next_value()?,
                Field::Uid => uid = map.next_value()?,
                Field::Version => version = map.next_value()?,
                Field::Epoch => epoch = map.next_value()?,
                Field::Deadline => deadline = map.next_value()?,
                Field::Spec => spec = map.next_value()?,
                Field::RequestId => request_id = map.next_value()?,
                Field::Nonce => nonce = map.next_value()?,
                Field::Expected => expected = map.next_value()?,
                Field::Tenancy => tenancy = map.next_value()?,
                Field::Recall => recall = map.next_value()?,
                Field::Proofs => proofs = map.next_value()?,
                Field::Shares => shares = map.next_value()?,
                Field::IntervalMillis => interval_millis = map.next_value()?,
                Field::Message => message = map.next_value()?,
                Field::Save => save = map.next_value()?,
                Field::Restore => restore = map.next_value()?,
                Field::Egress => egress = map.next_value()?,
                Field::Pin => pin = map.next_value()?,
                Field::Unknown => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        macro_rules! given {
            ($field:ident) => {
                $field.ok_or_else(|| A::Error::missing_field(stringify!($field)))?
            };
        }
        let target = || -> Result<_, A::Error> {
            Ok(Target {
                id: given!(id),
                uid: given!(uid),
                version: given!(version),
                epoch: given!(epoch),
                deadline: given!(deadline),
            })
        };
        Ok(match given!(kind) {
            Kind::Start => {
                Order::Start { target: target()?, spec: given!(spec), request_id, tenancy, egress }
            }
            Kind::Renew => Order::Renew(target()?),
            Kind::Pause => Order::Pause(target()?),
            Kind::Resume => Order::Resume(target()?),
            Kind::Stop => Order::Stop(target()?),
            Kind::Save => Order::Save { target: target()?, save: given!(save) },
            Kind::Restore => Order::Restore {
                target: target()?,
                spec: given!(spec),
                request_id,
                tenancy: given!(tenancy),
                restore: given!(restore),
                egress,
            },
            Kind::Egress => Order::Egress { uid: given!(uid), egress: given!(egress) },
            Kind::Prefetch => Order::Prefetch { pin: given!(pin) },
            Kind::Epoch => Order::Epoch { epoch: given!(epoch) },
            Kind::Roster => Order::Roster { nonce: given!(nonce), expected: given!(expected), recall },
            Kind::Revoked => Order::Revoked { proofs: given!(proofs) },
            Kind::Warm => Order::Warm { version: given!(version), shares: given!(shares) },
            Kind::Pace => Order::Pace { interval_millis: given!(interval_millis) },
            Kind::Notice => Order::Notice { message: given!(message) },
            Kind::Unknown => Order::Unknown,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Claim, Encoding};

    #[test]
    fn every_kind_reads_back_as_written_and_a_later_one_is_skipped() {
        let (uid, spec) = ("00000000000000ab", Claim::default().validate().unwrap().spec);
        let about = |kind| json!({"kind": kind, "id": "a", "uid": uid, "version": 2, "epoch": 1, "deadline": "2030-01-01T00:00:00Z"});
        let mut start = about("start");
        (start["spec"], start["request_id"]) = (json!(spec), json!("r"));
        start["tenancy"] = json!({"tenant": "acme"});
        let (digest, source) = ("ab".repeat(32), json!({"data_key": uid, "salt": uid}));
        let key = json!({"source": source, "secret": digest});
        let (mut save, mut restore) = (about("save"), start.clone());
        save["save"] = json!({"id": uid, "keeps": "memory", "key": key});
        let checkpoint = json!({"id": uid, "manifest": digest, "key": source, "parts": [], "worker": "w"});
        restore["kind"] = json!("restore");
        restore["restore"] = json!({"checkpoint": checkpoint, "key": key, "keeps": "files", "binding": 2});
        let others = [
            save,
            restore,
            json!({"kind": "prefetch", "pin": {"image": digest, "disk_mib": 1}}),
            json!({"kind": "roster", "nonce": uid, "expected": [], "recall": [uid]}),
            json!({"kind": "egress", "uid": uid, "egress": {
                "policy": {"stamp": {"lists": 1, "values": 2}, "egress": {"deny": ["a.com"]}}, "values": [null, "v"],
            }}),
            json!({"kind": "revoked", "proofs": [uid]}),
            json!({"kind": "epoch", "epoch": 3}),
            json!({"kind": "roster", "nonce": uid, "expected": [uid]}),
            json!({"kind": "warm", "version": 1, "shares": []}),
            json!({"kind": "pace", "interval_millis": 9}),
            json!({"kind": "notice", "message": "m"}),
        ];
        for encoding in [Encoding::Json, Encoding::MessagePack] {
            let read = |order: &serde_json::Value| encoding.decode::<Order>(&encoding.encode(order));
            for order in ["renew", "pause", "resume", "stop"].map(about).iter().chain(&others).chain([&start])
            {
                assert_eq!(json!(read(order).unwrap()), *order);
            }
            assert_eq!(read(&json!({"kind": "later", "id": [1], "epoch": "soon"})), Ok(Order::Unknown));
            assert!(read(&about("start")).unwrap_err().message.contains("missing field `spec`"));
        }
    }
}
