//! Expanders choose among the groups that could be grown.

use rand::RngExt;
use sandfleet_events::ExpanderKind;

use super::round::Round;
use crate::rules::expansion::Expansion;

/// Scores this close are equal.
const TOLERANCE: f64 = 1e-9;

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
                    self.memory.advice.awaited = Some(groups);
                    self.steps.question = Some(options.clone());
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

/// Keeps the preferred options, if there are any.
pub(super) fn prefer(options: &mut Vec<Expansion>, is_preferred: impl Fn(&Expansion) -> bool) {
    if options.iter().any(&is_preferred) {
        options.retain(is_preferred);
    }
}
