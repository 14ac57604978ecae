//! Every subject, written once. Each takes an id, which cannot hold subject syntax, or `*`.

use std::fmt::Display;

use sandfleet_events::{RegionId, TokenId};

/// Where the parts of JetStream's API are that NATS shares with a token's account.
pub const SHARED_API: &str = "$SANDFLEET.API";

/// The hub's JetStream domain. A region's is its own name.
pub const HUB: &str = "hub";

/// [`Subjects::presence`] of all regions.
pub const EVERY_PRESENCE: &str = "sandfleet.*.presence";

#[derive(Clone, Debug)]
pub struct Subjects(pub RegionId);

impl Subjects {
    fn of(&self, rest: std::fmt::Arguments<'_>) -> String {
        format!("sandfleet.{}.{rest}", self.0)
    }

    pub fn log(&self) -> String {
        self.of(format_args!("log"))
    }

    /// The leading server answers requests here.
    pub fn leader(&self) -> String {
        self.of(format_args!("leader"))
    }

    /// Each server says here that it lives, or leaves.
    pub fn beacons(&self) -> String {
        self.of(format_args!("beacons"))
    }

    /// What a server knew when NATS lost its log.
    pub fn testimonies(&self, server: impl Display) -> String {
        self.of(format_args!("testimonies.{server}"))
    }

    /// Each server tells the other regions here that it can be reached.
    pub fn presence(&self) -> String {
        self.of(format_args!("presence"))
    }

    /// A leader says here that it has stopped leading.
    pub fn resignations(&self) -> String {
        self.of(format_args!("resignations"))
    }

    pub(crate) fn snapshots(&self, name: impl Display) -> String {
        self.of(format_args!("snapshots.{name}"))
    }

    pub(crate) fn blobs(&self) -> String {
        self.of(format_args!("blobs.>"))
    }

    pub(crate) fn blob_piece(
        &self,
        digest: impl Display,
        upload: impl Display,
        number: impl Display,
    ) -> String {
        self.of(format_args!("blobs.{digest}.{upload}.{number}"))
    }

    pub(crate) fn blob_seal(&self, digest: impl Display) -> String {
        self.of(format_args!("blobs.{digest}.seal"))
    }

    pub(crate) fn chunk(&self, shard: impl Display, part: impl Display, name: impl Display) -> String {
        self.of(format_args!("blobs.parts.{shard}.{part}.{name}"))
    }

    pub(crate) fn build_log(&self, build: impl Display, offset: impl Display) -> String {
        self.of(format_args!("blobs.logs.{build}.from.{offset}"))
    }

    pub(crate) fn pins(&self, page: impl Display) -> String {
        self.of(format_args!("blobs.pins.{page}"))
    }

    pub(crate) fn parts_owner(&self) -> String {
        self.of(format_args!("blobs.parts.owner"))
    }

    /// An agent asks any server here for a piece of a blob, and about the chunks of checkpoints.
    pub fn pieces(&self, worker: impl Display) -> String {
        self.of(format_args!("pieces.{worker}"))
    }

    /// A server is asked here about uploads and snapshots.
    pub fn jobs(&self, server: impl Display) -> String {
        self.of(format_args!("jobs.{server}"))
    }

    /// The secret that the region's servers sign with.
    pub fn keys(&self) -> String {
        self.of(format_args!("keys"))
    }

    /// `way` is `down` for what goes to the server, and `up` for its answer.
    pub(crate) fn forwarding(&self, server: impl Display, way: &str, tunnel: impl Display) -> String {
        self.of(format_args!("forwarding.{server}.{way}.{tunnel}"))
    }

    /// An auditor asks any server here for the log's archive.
    pub fn archive(&self) -> String {
        self.of(format_args!("archive"))
    }

    pub fn join(&self, token: impl Display) -> String {
        self.of(format_args!("join.{token}"))
    }

    /// An executor asks here to have its consumer made ready.
    pub fn executors(&self, pool: impl Display) -> String {
        self.of(format_args!("executors.{pool}"))
    }

    pub fn heartbeats(&self, worker: impl Display) -> String {
        self.of(format_args!("heartbeats.{worker}"))
    }

    pub fn epochs(&self, worker: impl Display) -> String {
        self.of(format_args!("epochs.{worker}"))
    }

    pub fn claims(&self, tenant: impl Display) -> String {
        self.of(format_args!("claims.{tenant}"))
    }

    pub fn api(&self, tenant: impl Display, verb: &str) -> String {
        self.of(format_args!("api.{tenant}.{verb}"))
    }

    pub fn orders(&self, worker: impl Display) -> String {
        self.of(format_args!("orders.{worker}"))
    }

    pub fn reports(&self, worker: impl Display) -> String {
        self.of(format_args!("reports.{worker}"))
    }

    pub fn machines(&self, pool: impl Display) -> String {
        self.of(format_args!("machines.{pool}"))
    }

    pub fn decisions(&self, pool: impl Display, kind: &str) -> String {
        self.of(format_args!("decisions.{pool}.{kind}"))
    }

    pub fn tunnel_to_agent(
        &self,
        worker: impl Display,
        instance: impl Display,
        tunnel: impl Display,
    ) -> String {
        self.of(format_args!("tunnels.{worker}.down.{instance}.{tunnel}"))
    }

    pub fn tunnel_to_server(&self, worker: impl Display, tunnel: impl Display) -> String {
        self.of(format_args!("tunnels.{worker}.up.{tunnel}"))
    }
}

pub fn last_token(subject: &str) -> &str {
    subject.rsplit('.').next().unwrap_or(subject)
}

/// The prefix of the only replies that this token may read.
pub fn inbox_of(token: &TokenId) -> String {
    format!("_INBOX_{token}")
}

/// A reply subject is the caller's input. Anything but an inbox would let it publish with the server's rights.
/// Only NATS can make one with `_R_`, which leads back to the caller's own account.
pub fn is_inbox(subject: &str) -> bool {
    (subject.starts_with("_INBOX") || subject.starts_with("_R_."))
        && subject.len() <= 512
        && subject.split('.').all(|token| !matches!(token, "" | "*" | ">"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_inbox_is_answered() {
        assert!(is_inbox("_INBOX.abc.1") && is_inbox("_INBOX_team.abc"));
        for subject in ["sandfleet.local.log", "$JS.API.STREAM.DELETE.x", "_INBOX.*", "_INBOX.>", "_INBOX..a"]
        {
            assert!(!is_inbox(subject), "{subject}");
        }
    }
}
