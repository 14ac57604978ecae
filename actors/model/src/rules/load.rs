//! Sums over a whole pool, which can pass what [`Resources`] holds.

use std::ops::{Add, Sub};

use sandfleet_events::Resources;

/// CPU, memory and slots. Sums of whole numbers stay exact.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Load(pub [f64; 3]);

impl Load {
    pub fn zip(self, other: Self, each: impl Fn(f64, f64) -> f64) -> Self {
        Self(std::array::from_fn(|resource| each(self.0[resource], other.0[resource])))
    }

    pub fn times(self, factor: f64) -> Self {
        Self(self.0.map(|amount| amount * factor))
    }

    /// An equal share for each of `count`, rounded down.
    pub fn shared_by(self, count: usize) -> Resources {
        let [cpu_millis, memory_mib, slots] = self.0.map(|amount| (amount / count.max(1) as f64) as u32);
        Resources::new(cpu_millis, memory_mib, slots)
    }
}

impl From<Resources> for Load {
    fn from(Resources { cpu_millis, memory_mib, slots, .. }: Resources) -> Self {
        Self([cpu_millis, memory_mib, slots].map(f64::from))
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, f64::add)
    }
}

impl Sub for Load {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, f64::sub)
    }
}
