//! What the claims of the last minutes say of the next lead time. Amounts are in machines of the largest size.
//!
//! A hundred small claims in a minute are a trend, and one large claim is not, though it takes as much room. So growth
//! counts only where it passes what chance explains, and chance grows with the size of the claims.

use std::time::Duration;

use super::bursts::Claimed;

/// Each average forgets over this many lead times.
const BRIEF: f64 = 0.5;
const LONG: f64 = 6.0;
/// Growth within this many standard deviations is chance.
const CHANCE: f64 = 1.5;
/// The rest of it is expected again, times this, since a surge is seen only once it has begun.
const TREND: f64 = 2.5;
/// While claims come, this many standard deviations of them are kept free.
const SCATTER: f64 = 3.0;

/// Moving averages, each for one lead time.
#[derive(Default)]
pub(super) struct Forecast {
    growth: f64,
    /// Of what is claimed, if claims come independently.
    brief_variance: f64,
    long_variance: f64,
}

impl Forecast {
    /// Within `elapsed`, these claims came and the load grew by `growth`.
    pub fn advance(&mut self, claimed: &Claimed, growth: f64, elapsed: Duration, lead: Duration) {
        let average = |before: f64, amount: f64, span: f64| {
            let spans = elapsed.div_duration_f64(lead) / span;
            // The amount is taken to have come evenly, so a long period cannot pass for a surge.
            let weight = if spans > 0.0 { -(-spans).exp_m1() / spans } else { 1.0 };
            before * (-spans).exp() + weight * amount / span
        };
        self.growth = average(self.growth, growth, BRIEF);
        self.brief_variance = average(self.brief_variance, claimed.squares, BRIEF);
        self.long_variance = average(self.long_variance, claimed.squares, LONG);
    }

    pub fn trend(&self) -> f64 {
        TREND * (self.growth - CHANCE * self.brief_variance.sqrt()).max(0.0)
    }

    pub fn scatter(&self) -> f64 {
        SCATTER * self.long_variance.sqrt()
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Resources;

    use super::*;

    const LEAD: Duration = Duration::from_secs(100);

    /// Within ten seconds, `count` claims fill one machine.
    fn after_a_machine_of(count: u32) -> Forecast {
        let (mut forecast, mut claimed) = (Forecast::default(), Claimed::default());
        (0..count).for_each(|_| claimed.add(Resources::new(64 / count, 1, 1), Resources::new(64, 64, 64)));
        forecast.advance(&claimed, 1.0, LEAD / 10, LEAD);
        forecast
    }

    #[test]
    fn many_small_claims_are_a_trend_and_one_large_claim_is_scatter() {
        let (small, large) = (after_a_machine_of(64), after_a_machine_of(1));
        assert!(small.trend() > 3.0 && small.scatter() < 0.2);
        assert!(large.trend() == 0.0 && large.scatter() > 1.0);
    }

    #[test]
    fn both_fade_once_claims_stop() {
        let mut forecast = after_a_machine_of(64);
        forecast.advance(&Claimed::default(), 0.0, LEAD * 36, LEAD);
        assert!(forecast.trend() == 0.0 && forecast.scatter() < 0.01);
    }
}
