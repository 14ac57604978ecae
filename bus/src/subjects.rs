//! Every subject, written once. Each takes an id, which cannot hold subject syntax, or `*`.

use std::fmt::Display;

use sandfleet_events::RegionId;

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

    pub(crate) fn tunnel_to_agent(
        &self,
        worker: impl Display,
        instance: impl Display,
        tunnel: impl Display,
    ) -> String {
        self.of(format_args!("tunnels.{worker}.down.{instance}.{tunnel}"))
    }

    pub(crate) fn tunnel_to_server(&self, worker: impl Display, tunnel: impl Display) -> String {
        self.of(format_args!("tunnels.{worker}.up.{tunnel}"))
    }
}

pub fn last_token(subject: &str) -> &str {
    subject.rsplit('.').next().unwrap_or(subject)
}

/// A reply subject is the caller's input. Anything but an inbox would let it publish with the server's rights.
pub fn is_inbox(subject: &str) -> bool {
    subject.starts_with("_INBOX")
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
