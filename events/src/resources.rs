//! Amounts of CPU, memory and slots.

use std::fmt;
use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::ApiError;

pub(crate) const DEFAULT_CPU_MILLIS: u32 = 500;
pub(crate) const DEFAULT_MEMORY_MIB: u32 = 512;

/// A capacity, an allocation or a sandbox's size. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Resources {
    pub cpu_millis: u32,
    pub memory_mib: u32,
    pub slots: u32,
}

impl Resources {
    /// The largest capacity or size. The sum of two never saturates.
    pub const MAX: Self = Self { cpu_millis: 1_000_000_000, memory_mib: 1_000_000_000, slots: 1_000_000 };

    pub const fn new(cpu_millis: u32, memory_mib: u32, slots: u32) -> Self {
        Self { cpu_millis, memory_mib, slots }
    }

    pub fn holds(self, size: Self) -> bool {
        self.cpu_millis >= size.cpu_millis && self.memory_mib >= size.memory_mib && self.slots >= size.slots
    }

    /// The larger of each amount.
    #[must_use]
    pub fn at_least(self, other: Self) -> Self {
        self.combine(other, u32::max)
    }

    /// The smaller of each amount.
    #[must_use]
    pub fn at_most(self, other: Self) -> Self {
        self.combine(other, u32::min)
    }

    #[must_use]
    pub fn times(self, count: u32) -> Self {
        self.combine(Self { cpu_millis: count, memory_mib: count, slots: count }, u32::saturating_mul)
    }

    /// How many of `size` it holds.
    pub fn count_of(self, size: Self) -> u32 {
        let counts = self.combine(size, |room, size| room.checked_div(size).unwrap_or(u32::MAX));
        counts.cpu_millis.min(counts.memory_mib).min(counts.slots)
    }

    /// Refuses amounts past [`Self::MAX`].
    #[doc(hidden)]
    pub fn check(self) -> Result<Self, ApiError> {
        within("cpu_millis", self.cpu_millis, 0, Self::MAX.cpu_millis)?;
        within("memory_mib", self.memory_mib, 0, Self::MAX.memory_mib)?;
        within("slots", self.slots, 0, Self::MAX.slots)?;
        Ok(self)
    }

    fn combine(self, other: Self, each: fn(u32, u32) -> u32) -> Self {
        Self {
            cpu_millis: each(self.cpu_millis, other.cpu_millis),
            memory_mib: each(self.memory_mib, other.memory_mib),
            slots: each(self.slots, other.slots),
        }
    }
}

pub(crate) fn within(field: &str, value: u32, least: u32, most: u32) -> Result<u32, ApiError> {
    if (least..=most).contains(&value) {
        return Ok(value);
    }
    Err(ApiError::invalid(format!("{field}: {value} is out of range: use {least} to {most}")))
}

impl Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u32::saturating_add)
    }
}

impl Sub for Resources {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u32::saturating_sub)
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} CPU and {} MiB", f64::from(self.cpu_millis) / 1000.0, self.memory_mib)
    }
}
