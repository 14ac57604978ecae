//! E2B's API, as an adapter over sandfleet's own.
