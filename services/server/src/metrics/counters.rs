//! Counters with one label, whose values are known beforehand.

use prometheus::{IntCounterVec, opts};

/// Each series is there from the start, since `increase` misses the first step of one that appears later.
pub(super) fn counters<'a>(
    name: &str,
    help: &str,
    label: &str,
    values: impl IntoIterator<Item = &'a str>,
) -> prometheus::Result<IntCounterVec> {
    let counters = IntCounterVec::new(opts!(name, help), &[label])?;
    values.into_iter().for_each(|value| drop(counters.with_label_values(&[value])));
    Ok(counters)
}
