//! Each tenant's latest steps in its sandboxes' lives, for E2B's list of events.

use std::collections::{HashMap, VecDeque};

use sandfleet_events::frame::Frame;
use sandfleet_events::{LifecycleEvent, TenantId, Timestamp};
use sandfleet_model::View;
use serde::{Deserialize, Serialize};

/// For one tenant, and for all. Past the latter, whichever has most loses its older half.
const MAX_BYTES_EACH: usize = 8 << 20;
const MAX_BYTES: usize = 128 << 20;
/// About what a step takes beside the text of its labels.
const STEP_BYTES: usize = 256;

#[derive(Serialize, Deserialize)]
pub(crate) struct PastStep {
    pub index: u64,
    pub at: Timestamp,
    pub event: LifecycleEvent,
}

impl PastStep {
    fn bytes(&self) -> usize {
        STEP_BYTES + self.event.labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
    }
}

pub(crate) struct StepQuery {
    pub tenant: TenantId,
    /// Events up to this one are an earlier tenant's.
    pub hidden_through: u64,
    /// Its uid or its id.
    pub sandbox: Option<String>,
    /// With none, all of them.
    pub kinds: Vec<String>,
    pub is_oldest_first: bool,
    pub offset: usize,
    pub limit: usize,
}

#[derive(Default)]
struct OfTenant {
    steps: VecDeque<PastStep>,
    bytes: usize,
}

impl OfTenant {
    /// Gives the bytes that it has freed.
    fn keep_within(&mut self, most: usize) -> usize {
        let before = self.bytes;
        while self.bytes > most
            && let Some(oldest) = self.steps.pop_front()
        {
            self.bytes -= oldest.bytes();
        }
        before - self.bytes
    }
}

#[derive(Default)]
pub(super) struct Steps {
    tenants: HashMap<TenantId, OfTenant>,
    bytes: usize,
}

impl Steps {
    /// `view` is the state before the frame.
    pub fn note(&mut self, view: &View, frame: &Frame) {
        for (index, event) in frame.indexed() {
            let Some(event) = view.lifecycle_of(event) else { continue };
            let own = self.tenants.entry(event.sandbox.tenant.clone()).or_default();
            let step = PastStep { index, at: frame.at, event };
            own.bytes += step.bytes();
            self.bytes += step.bytes();
            own.steps.push_back(step);
            self.bytes -= own.keep_within(MAX_BYTES_EACH);
            if self.bytes > MAX_BYTES
                && let Some(fullest) = self.tenants.values_mut().max_by_key(|own| own.bytes)
            {
                self.bytes -= fullest.keep_within(fullest.bytes / 2);
                fullest.steps.shrink_to_fit();
            }
        }
    }

    pub fn page(&self, query: &StepQuery) -> Vec<&PastStep> {
        let uid = query.sandbox.as_ref().and_then(|id| id.parse().ok());
        let is_wanted = |PastStep { index, event, .. }: &&PastStep| {
            *index > query.hidden_through
                && query
                    .sandbox
                    .as_ref()
                    .is_none_or(|id| uid == Some(event.uid) || id == event.sandbox.id.as_str())
                && (query.kinds.is_empty() || query.kinds.iter().any(|kind| kind == event.kind()))
        };
        let mut found: Vec<_> = self
            .tenants
            .get(&query.tenant)
            .into_iter()
            .flat_map(|own| &own.steps)
            .filter(is_wanted)
            .collect();
        if !query.is_oldest_first {
            found.reverse();
        }
        found.into_iter().skip(query.offset).take(query.limit).collect()
    }
}
