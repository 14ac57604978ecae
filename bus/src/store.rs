//! How much NATS may store, and how much it has.

use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::response::Response;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::connection::Bus;
use crate::error::BusError;
use crate::streams::StreamKind;

const WHAT: &str = "measure NATS's store";
/// NATS keeps a stream in files of at most 8 MiB, and deletes a file only once all of its messages are gone.
pub const FILE_BYTES: usize = 8 << 20;
const MIB: u64 = 1 << 20;
const LARGEST_PROBE: u64 = 1 << 46;
const PROBE_STEPS: u64 = 32;
/// A cluster places streams by its nodes' reports, which come up to a second late. Until then a probe still has its room.
const REPORT_DELAY: Duration = Duration::from_secs(2);
/// The streams that others write, each with its part of the store, and the most that it ever gets.
/// Together they get a tenth, since no server can hold their writers back.
const SHARES: [(StreamKind, u64, u64); 4] = [
    (StreamKind::Claims, 20, 1024 * MIB),
    (StreamKind::Epochs, 100, 32 * MIB),
    (StreamKind::Machines, 50, 256 * MIB),
    (StreamKind::Decisions, 50, 512 * MIB),
];

/// Of one replica.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fill {
    pub used: u64,
    pub limit: u64,
}

impl Fill {
    /// None if NATS states no limit, which it writes as 0 or -1.
    pub(crate) fn of(used: &Value, limit: &Value) -> Option<Self> {
        Some(Self { used: used.as_u64()?, limit: limit.as_u64().filter(|&limit| limit > 0)? })
    }
}

/// What NATS tells a user who is not of its system account.
pub struct AccountUse {
    /// By one replica of every stream.
    pub used: u64,
    pub log_bytes: u64,
    /// The limits that are set on the account, and on the log.
    pub fills: Vec<Fill>,
    reserved: u64,
    replicas: u64,
}

impl Bus {
    /// Sets these keys of a stream's config. It keeps those that this client does not know.
    pub(crate) async fn reconfigure(&self, kind: StreamKind, changes: Value) -> Result<(), BusError> {
        const WHAT: &str = "change a stream";
        let before = self.stream_info::<Value>(kind, WHAT).await?["config"].take();
        let mut config = before.as_object().cloned().unwrap_or_default();
        config.extend(changes.as_object().cloned().unwrap_or_default());
        if before.as_object() == Some(&config) {
            return Ok(());
        }
        let subject = format!("STREAM.UPDATE.{}", kind.name(&self.subjects));
        self.ask::<IgnoredAny>(WHAT, subject, config.into()).await.map(drop)
    }

    pub async fn stream_bytes(&self, kind: StreamKind) -> Result<u64, BusError> {
        self.bytes_in(kind, WHAT).await
    }

    pub async fn account_use(&self) -> Result<AccountUse, BusError> {
        let log = self.stream_info::<Value>(StreamKind::Log, WHAT).await?;
        let account: Value = self.ask(WHAT, "INFO".to_owned(), json!({})).await?;
        let replicas = log["config"]["num_replicas"].as_u64().unwrap_or(1).max(1);
        // An account's figures count every replica.
        let each = |bytes: &Value| bytes.as_u64().unwrap_or(0) / replicas;
        let of_account = Fill::of(&account["storage"], &account["limits"]["max_storage"])
            .map(|Fill { used, limit }| Fill { used: used / replicas, limit: limit / replicas });
        Ok(AccountUse {
            used: each(&account["storage"]),
            log_bytes: log["state"]["bytes"].as_u64().unwrap_or(0),
            fills: of_account
                .into_iter()
                .chain(Fill::of(&log["state"]["bytes"], &log["config"]["max_bytes"]))
                .collect(),
            reserved: each(&account["reserved_storage"]),
            replicas,
        })
    }

    /// A node tells its limit only to the system account, but refuses anyone a stream that would not fit it.
    /// This finds the largest that does, to within 3%.
    pub async fn probe_store_limit(&self, account: &AccountUse) -> Result<u64, BusError> {
        let name = format!("SANDFLEET_{}_PROBE", self.subjects.0);
        let delete = || self.call::<IgnoredAny>(WHAT, format!("STREAM.DELETE.{name}"), json!({}));
        let settle = || tokio::time::sleep(if self.is_cluster() { REPORT_DELAY } else { Duration::ZERO });
        delete().await?;
        settle().await;
        let fits = async |bytes: u64| {
            let config = json!({"name": name, "max_bytes": bytes, "num_replicas": account.replicas});
            match self.call::<IgnoredAny>(WHAT, format!("STREAM.CREATE.{name}"), config).await? {
                Response::Ok(_) => delete().await.map(|_| true),
                Response::Err { error } => {
                    let why = error.to_string();
                    let is_too_large = error.error_code() == ErrorCode::STORAGE_RESOURCES_EXCEEDED
                        || why.contains("insufficient storage") && !why.contains("offline");
                    if is_too_large { Ok(false) } else { Err(BusError::while_doing(WHAT)(why)) }
                }
            }
        };
        // From above, since a refusal costs NATS nothing.
        let mut size = LARGEST_PROBE;
        while size >= MIB && !fits(size).await? {
            size /= 2;
        }
        settle().await;
        let mut found = size;
        for step in (1..PROBE_STEPS).rev().filter(|_| size >= MIB) {
            if fits(size + size / PROBE_STEPS * step).await? {
                found = size + size / PROBE_STEPS * step;
                break;
            }
        }
        // A cluster places a stream by what is free, and a lone node by what is not reserved.
        Ok(found + if self.is_cluster() { account.reserved.max(account.used) } else { account.reserved })
    }

    /// Keeps the work queues and the executors' streams to their parts of a store of `limit` bytes.
    pub async fn bound_queues(&self, limit: u64) -> Result<(), BusError> {
        for (kind, part, most) in SHARES {
            let info = self.stream_info::<Value>(kind, WHAT).await?;
            // NATS drops the oldest messages to meet a lower limit.
            let held = info["state"]["bytes"].as_u64().unwrap_or(0);
            let bytes = (limit / part).clamp(MIB, most).max(held + held / 8);
            let is_near = |present: u64| (bytes - bytes / 8..=bytes + bytes / 8).contains(&present);
            if !info["config"]["max_bytes"].as_u64().is_some_and(is_near) {
                self.reconfigure(kind, json!({"max_bytes": bytes})).await?;
            }
        }
        Ok(())
    }
}
