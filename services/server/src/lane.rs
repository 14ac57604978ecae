//! The lanes of admission. A lower one never takes a higher one's share.

use strum::{EnumCount, IntoStaticStr, VariantArray};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, EnumCount, IntoStaticStr, VariantArray, strum::VariantNames,
)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Lane {
    /// Heartbeats and reports.
    Agents,
    /// Everything about workers, pools, tokens and settings.
    Operator,
    /// Renewals, releases, pauses and resumptions.
    Leases,
    Claims,
    /// Commands, files, ports, and reads of one thing.
    Calls,
    /// Lists, history and feeds.
    History,
    /// Calls that cannot be checked at once: signed URLs, and tokens of another region.
    Unverified,
}

impl Lane {
    /// One party gets half of it at most.
    pub fn capacity(self) -> usize {
        match self {
            Self::Agents | Self::Claims | Self::Calls => 128 << 20,
            Self::Operator | Self::Leases | Self::History => 64 << 20,
            Self::Unverified => 32 << 20,
        }
    }
}
