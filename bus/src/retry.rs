//! The one retry policy: delays that double, with jitter, so that a fleet does not come back in step.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Delays from `first` up to `longest`, without end. Bound it with `with_max_times` or `with_total_delay`.
pub fn retry_policy(first: Duration, longest: Duration) -> ExponentialBuilder {
    // Jitter adds up to a whole delay to each.
    ExponentialBuilder::new()
        .with_min_delay(first / 2)
        .with_max_delay(longest / 2)
        .with_jitter()
        .without_max_times()
}

/// The delays of [`retry_policy`], for a loop that keeps state between its attempts.
pub struct Backoff {
    policy: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        let policy = retry_policy(first, longest);
        Self { policy, delays: policy.build() }
    }

    pub fn next_delay(&mut self) -> Duration {
        self.delays.next().expect("the policy has no end")
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    pub fn reset(&mut self) {
        self.delays = self.policy.build();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_and_differ_and_never_pass_the_longest() {
        let first = Duration::from_millis(100);
        let longest = Duration::from_secs(2);
        let delays: Vec<_> = retry_policy(first, longest).with_jitter_seed(1).build().take(100).collect();
        assert!((first / 2..=first).contains(&delays[0]));
        assert!(delays[10..].iter().all(|delay| (longest / 2..=longest).contains(delay)));
        assert_ne!(delays[98], delays[99]);
    }
}
