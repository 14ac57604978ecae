//! The latest decisions, with their reasons.

use std::collections::VecDeque;

use sandfleet_events::executor::{Action, Decision};
use sandfleet_events::frame::Frame;
use sandfleet_events::{ApiError, Event, GroupId, LogId, Page, PoolId, Timestamp, TokenId, WorkerId};
use sandfleet_model::{foreign_page_token, page_size};
use serde::Serialize;
use utoipa::ToSchema;

const MAX_DECISIONS: usize = 20_000;
const MAX_NAMED_MACHINES: usize = 8;

#[derive(Clone, Serialize, ToSchema)]
pub(crate) struct PastDecision {
    /// That of its event.
    index: u64,
    at: Timestamp,
    /// `scale_out`, `scale_in`, `cordon`, `uncordon` or `drain`.
    kind: &'static str,
    pool: PoolId,
    /// Set for a `scale_out`.
    group: Option<GroupId>,
    /// The first 8 that it names.
    machines: Vec<WorkerId>,
    machine_count: usize,
    reason: String,
    /// The token whose request it answers. Null if the planner decided.
    asked_by: Option<TokenId>,
}

impl PastDecision {
    fn of(index: u64, at: Timestamp, event: &Event) -> Option<Self> {
        // The log's id goes only into the decision's own, which is not shown.
        let decision = Decision::of(LogId::MIN, index, at, event)?;
        let machines = event.machines();
        Some(Self {
            index,
            at,
            kind: decision.kind(),
            pool: decision.pool,
            group: if let Action::ScaleOut { group, .. } = decision.action { Some(group) } else { None },
            machines: machines.iter().take(MAX_NAMED_MACHINES).cloned().collect(),
            machine_count: machines.len(),
            reason: decision.reason,
            asked_by: event.asked_by().cloned(),
        })
    }
}

pub(crate) struct DecisionQuery {
    pub to: Timestamp,
    pool: Option<PoolId>,
    size: usize,
    before_index: u64,
}

impl DecisionQuery {
    pub fn new(
        to: Option<Timestamp>,
        pool: Option<PoolId>,
        (size, token): (Option<u64>, Option<String>),
    ) -> Result<Self, ApiError> {
        let before_index = token
            .filter(|token| !token.is_empty())
            .map_or(Ok(u64::MAX), |token| token.parse().map_err(|_| foreign_page_token(&token)))?;
        Ok(Self { to: to.unwrap_or(Timestamp::MAX), pool, size: page_size(size), before_index })
    }

    fn passes(&self, decision: &PastDecision) -> bool {
        decision.index < self.before_index
            && decision.at <= self.to
            && self.pool.as_ref().is_none_or(|pool| *pool == decision.pool)
    }
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Decisions(VecDeque<PastDecision>);

impl Decisions {
    pub fn note(&mut self, frame: &Frame) {
        self.0.extend(frame.indexed().filter_map(|(index, event)| PastDecision::of(index, frame.at, event)));
        self.0.drain(..self.0.len().saturating_sub(MAX_DECISIONS));
    }

    pub fn page(&self, query: &DecisionQuery, index: u64) -> Page<PastDecision> {
        let mut found = self.0.iter().rev().filter(|decision| query.passes(decision));
        let items: Vec<_> = found.by_ref().take(query.size).cloned().collect();
        let next_page_token = found.next().and(items.last()).map(|last| last.index.to_string());
        Page::new(items, next_page_token, index)
    }
}
