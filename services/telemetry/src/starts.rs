//! The header that gives an agent the trace of each `start` in a message of orders.

use std::fmt;

use sandfleet_events::{SandboxUid, Uid};

use crate::trace_parent::TraceParent;

/// Its value is `UID=TRACEPARENT` for each start, joined by commas.
pub const START_TRACES_HEADER: &str = "Sandfleet-Traces";
/// Further starts in the same message go without. This many take 19 KB.
const MAX_STARTS: usize = 256;

#[derive(Debug, Default, PartialEq)]
pub struct StartTraces(Vec<(SandboxUid, TraceParent)>);

impl StartTraces {
    /// Passes over what it cannot read.
    pub fn parse(header: &str) -> Self {
        let entry = |text: &str| {
            let (uid, parent) = text.split_once('=')?;
            Some((uid.parse::<Uid>().ok()?.into(), TraceParent::parse(parent)?))
        };
        header.split(',').filter_map(entry).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, sandbox: SandboxUid) -> Option<TraceParent> {
        self.0.iter().find(|(uid, _)| *uid == sandbox).map(|&(_, parent)| parent)
    }
}

impl FromIterator<(SandboxUid, TraceParent)> for StartTraces {
    fn from_iter<I: IntoIterator<Item = (SandboxUid, TraceParent)>>(entries: I) -> Self {
        Self(entries.into_iter().take(MAX_STARTS).collect())
    }
}

impl fmt::Display for StartTraces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries: Vec<_> = self.0.iter().map(|(uid, parent)| format!("{uid}={parent}")).collect();
        f.write_str(&entries.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_bounded_and_a_bad_entry_costs_only_itself() {
        let parent = TraceParent::parse("00-000102030405060708090a0b0c0d0e0f-0001020304050607-01").unwrap();
        let traces: StartTraces = (0..1000).map(|number| (SandboxUid::new(number), parent)).collect();
        assert_eq!(StartTraces::parse(&format!("junk,a=b,{traces}")), traces);
        assert_eq!([255, 256].map(|number| traces.of(SandboxUid::new(number))), [Some(parent), None]);
    }
}
