//! What the last claims say of the next lead time. Amounts are in machines of the largest size.
//!
//! A hundred small claims in a minute are a trend, and a batch of large ones is not, though it takes as much room. So
//! growth counts only where it passes what chance explains, and that of large claims only once many come.

use std::time::Duration;

use super::bursts::Claimed;

/// Each average forgets over this many lead times: a surge, one user's session, and the time of day.
const BRIEF: f64 = 0.25;
const SESSION: f64 = 6.0;
const HOURS: f64 = 48.0;
/// Claims of over this share of a machine are a batch, and no trend, until they come at so many in a lead time.
const LARGE: f64 = 0.125;
const MANY_CLAIMS: f64 = 32.0;
/// Growth within this many standard deviations is chance.
const CHANCE: f64 = 2.0;
/// The rest of it is expected again, times this, since a surge is seen only once it has begun.
const TREND: f64 = 3.0;
/// This many standard deviations of the claims of each span are kept free.
const SCATTER_OF_SESSION: f64 = 1.5;
const SCATTER_OF_HOURS: f64 = 3.0;

/// Moving averages, each for one lead time.
#[derive(Default)]
pub(super) struct Forecast {
    growth: f64,
    machines: f64,
    /// Of what is claimed, if claims come independently.
    brief_variance: f64,
    session_variance: f64,
    hours_variance: f64,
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
        self.machines = average(self.machines, claimed.machines, BRIEF);
        self.brief_variance = average(self.brief_variance, claimed.squares, BRIEF);
        self.session_variance = average(self.session_variance, claimed.squares, SESSION);
        self.hours_variance = average(self.hours_variance, claimed.squares, HOURS);
    }

    pub fn trend(&self) -> f64 {
        // Each claim weighs by its size.
        let are_large = self.brief_variance > LARGE * self.machines;
        let are_few = self.machines.powi(2) < MANY_CLAIMS * self.brief_variance;
        let beyond_chance = (self.growth - CHANCE * self.brief_variance.sqrt()).max(0.0);
        if are_large && are_few { 0.0 } else { TREND * beyond_chance }
    }

    pub fn scatter(&self) -> f64 {
        SCATTER_OF_SESSION * self.session_variance.sqrt() + SCATTER_OF_HOURS * self.hours_variance.sqrt()
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Resources;

    use super::*;

    const LEAD: Duration = Duration::from_secs(100);

    /// Within ten seconds, `count` claims fill four machines.
    fn after_a_batch_of(count: u32) -> Forecast {
        let (mut forecast, mut claimed) = (Forecast::default(), Claimed::default());
        (0..count).for_each(|_| claimed.add(Resources::new(256 / count, 1, 1), Resources::new(64, 64, 64)));
        forecast.advance(&claimed, 4.0, LEAD / 10, LEAD);
        forecast
    }

    #[test]
    fn many_small_claims_are_a_trend_and_a_batch_of_large_ones_is_scatter() {
        let (small, large) = (after_a_batch_of(256), after_a_batch_of(4));
        assert!(small.trend() > 12.0 && small.scatter() < 0.3);
        assert!(large.trend() == 0.0 && large.scatter() > 2.0);
        assert!(after_a_batch_of(16).trend() > 12.0, "many large claims are a trend too");
    }

    #[test]
    fn a_trend_ends_with_its_claims_and_the_scatter_fades_over_hours() {
        let after = |count, leads| {
            let mut forecast = after_a_batch_of(count);
            forecast.advance(&Claimed::default(), 0.0, LEAD * leads, LEAD);
            forecast
        };
        assert_eq!(after(256, 2).trend(), 0.0);
        assert!(after(4, 36).scatter() > 0.5 && after(4, 360).scatter() < 0.05);
    }
}
