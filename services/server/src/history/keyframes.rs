//! States to replay from. They lie close together in the recent past, and further apart before it.

use sandfleet_events::Timestamp;
use sandfleet_model::View;

const MAX_KEYFRAMES: usize = 64;
/// Workers and live sandboxes, over all keyframes but the base.
const MAX_RECORDS: u64 = 1_000_000;
const MIN_EVENTS_APART: u64 = 2000;

pub(super) struct Keyframes {
    /// The state at which the log begins.
    base: View,
    /// Oldest first.
    later: Vec<Keyframe>,
}

struct Keyframe {
    view: View,
    records: u64,
}

fn index(view: &View) -> u64 {
    view.position().head.index
}

impl Keyframes {
    pub fn starting_at(base: View) -> Self {
        Self { base, later: Vec::new() }
    }

    pub fn base(&self) -> &View {
        &self.base
    }

    pub fn rebase(&mut self, base: View) {
        self.later.retain(|keyframe| index(&keyframe.view) > index(&base));
        self.base = base;
    }

    pub fn before(&self, at: Timestamp) -> &View {
        let mut newest_first = self.later.iter().rev().map(|keyframe| &keyframe.view);
        newest_first.find(|view| view.position().head.at <= at).unwrap_or(&self.base)
    }

    /// A fork costs as much as its records, so a large state is kept less often.
    pub fn offer(&mut self, view: &View, records: u64) {
        let newest = self.later.last().map_or(&self.base, |keyframe| &keyframe.view);
        if index(view) < index(newest) + records.max(MIN_EVENTS_APART) || records > MAX_RECORDS {
            return;
        }
        self.later.push(Keyframe { view: view.fork(), records });
        while self.later.len() > MAX_KEYFRAMES
            || self.later.iter().map(|keyframe| keyframe.records).sum::<u64>() > MAX_RECORDS
        {
            let views = [&self.base].into_iter().chain(self.later.iter().map(|keyframe| &keyframe.view));
            let indexes: Vec<_> = views.map(index).collect();
            self.later.remove(least_missed(&indexes));
        }
    }
}

/// Which one after the first leaves the smallest gap for its age. The root keeps old gaps from growing too fast.
fn least_missed(indexes: &[u64]) -> usize {
    let end = indexes.last().copied().unwrap_or_default();
    let costs = indexes.windows(3).map(|near| (near[2] - near[0]) / (end - near[1]).isqrt().max(1));
    costs.enumerate().min_by_key(|&(_, cost)| cost).map_or(0, |(place, _)| place)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_leaves_no_wide_gap_and_keeps_the_recent_past_close() {
        const EVENTS: u64 = 10_000_000;
        let mut indexes = vec![0];
        for index in (1..=EVENTS / MIN_EVENTS_APART).map(|number| number * MIN_EVENTS_APART) {
            indexes.push(index);
            if indexes.len() > MAX_KEYFRAMES + 1 {
                indexes.remove(1 + least_missed(&indexes));
            }
        }
        let gaps: Vec<_> = indexes.windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert!(gaps.iter().all(|&gap| gap <= EVENTS / 16), "{gaps:?}");
        assert!(gaps[gaps.len() - 1] <= EVENTS / 500, "{gaps:?}");
    }
}
