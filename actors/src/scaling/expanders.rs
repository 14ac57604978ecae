//! Expanders choose among the groups that could be grown.

use std::collections::HashMap;

use futures::future::BoxFuture;
use rand::RngExt;
use sandfleet_events::{ExpanderKind, Group, GroupId, PoolId, Resources};

use super::growth::prefer;
use super::round::Round;
use super::{Load, Want};

/// Scores this close are equal.
const TOLERANCE: f64 = 1e-9;

/// One way to grow a pool.
#[derive(Clone, Debug, PartialEq)]
pub struct Expansion {
    pub group: GroupId,
    pub settings: Group,
    /// What each machine would give out.
    pub usable: Resources,
    pub machines: u32,
    /// The claims that the machines would hold: waiting ones, or typical ones for headroom.
    pub claims: Vec<Want>,
}

pub trait RemoteExpander: Send + Sync {
    /// The groups that it prefers, or why it could not say. It must not block, and must time out.
    fn best(
        &self,
        pool: &PoolId,
        options: Vec<Expansion>,
    ) -> BoxFuture<'static, Result<Vec<GroupId>, String>>;
}

impl Expansion {
    pub fn sandboxes(&self) -> u32 {
        self.claims.iter().map(|want| want.count).sum()
    }

    fn total(&self) -> Load {
        Load::from(self.usable).times(self.machines.into())
    }

    /// The shares of CPU and of memory that the claims would leave unused, added up.
    fn waste(&self) -> f64 {
        let used = self
            .claims
            .iter()
            .fold(Load::default(), |sum, want| sum + Load::from(want.size).times(want.count.into()));
        let Load([cpu, memory, _]) = used.zip(self.total(), |used, total| 1.0 - used / total.max(1.0));
        cpu + memory
    }

    /// For each sandbox, or with no claims for each machine.
    fn price(&self) -> f64 {
        let sandboxes = if self.claims.is_empty() { self.machines } else { self.sandboxes() };
        self.settings
            .price_per_hour
            .map_or(f64::MAX, |price| price * f64::from(self.machines) / f64::from(sandboxes))
    }
}

/// What the remote expander has said, by the groups that it was asked about. It lasts for one decision or a few.
#[derive(Default)]
pub(super) struct Advice {
    awaited: Option<Vec<GroupId>>,
    answers: HashMap<Vec<GroupId>, Vec<GroupId>>,
}

impl Advice {
    pub fn is_awaited(&self) -> bool {
        self.awaited.is_some()
    }

    /// It fails open: an answer that names no option keeps them all.
    pub fn take(&mut self, pool: &PoolId, answer: Result<Vec<GroupId>, String>) {
        let Some(asked) = self.awaited.take() else { return };
        let best = answer.and_then(|best| match best.iter().any(|group| asked.contains(group)) {
            true => Ok(best),
            false => Err("its answer names none of the options".to_owned()),
        });
        // Debug formatting escapes whatever the server put in `why`.
        let best = best.inspect_err(
            |why| tracing::warn!(%pool, ?why, "the grpc expander failed, so all options pass on"),
        );
        self.answers.insert(asked, best.unwrap_or_default());
    }

    pub fn end_round(&mut self) {
        if !self.is_awaited() {
            self.answers.clear();
        }
    }
}

impl Round<'_> {
    /// The option, and the expander that left only it. None with no options, and while an answer is awaited.
    pub(super) fn choose(
        &mut self,
        mut options: Vec<Expansion>,
    ) -> Option<(Expansion, Option<ExpanderKind>)> {
        // Machines asked for meanwhile would take the waiting claims, and the choice with them.
        if self.memory.advice.is_awaited() {
            return None;
        }
        let mut chosen_by = None;
        for &expander in &self.facts.settings.expanders {
            if options.len() > 1 {
                self.narrow(expander, &mut options)?;
                chosen_by = (options.len() == 1).then_some(expander);
            }
        }
        keep_least(&mut options, |option| option.total().0[0]);
        options.into_iter().next().map(|option| (option, chosen_by))
    }

    fn narrow(&mut self, expander: ExpanderKind, options: &mut Vec<Expansion>) -> Option<()> {
        match expander {
            ExpanderKind::Random => {
                *options = vec![options.swap_remove(self.memory.random.random_range(..options.len()))]
            }
            ExpanderKind::LeastWaste => keep_least(options, Expansion::waste),
            ExpanderKind::MostSandboxes => keep_least(options, |option| -f64::from(option.sandboxes())),
            ExpanderKind::LeastMachines => keep_least(options, |option| option.machines.into()),
            ExpanderKind::Price => keep_least(options, Expansion::price),
            ExpanderKind::Priority => keep_least(options, |option| -f64::from(option.settings.priority)),
            ExpanderKind::Grpc => {
                let groups: Vec<_> = options.iter().map(|option| option.group.clone()).collect();
                let Some(best) = self.memory.advice.answers.get(&groups) else {
                    (self.memory.advice.awaited, self.steps.question) = (Some(groups), Some(options.clone()));
                    return None;
                };
                prefer(options, |option| best.contains(&option.group));
            }
            _ => {}
        }
        Some(())
    }
}

fn keep_least(options: &mut Vec<Expansion>, score: impl Fn(&Expansion) -> f64) {
    let least = options.iter().map(&score).fold(f64::MAX, f64::min);
    options.retain(|option| score(option) <= least + TOLERANCE);
}
