//! The network `outbound`.
