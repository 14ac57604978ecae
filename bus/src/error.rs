//! Why a call to NATS failed.

use std::fmt;

#[derive(Debug, thiserror::Error)]
pub enum BusError {
    /// Trying again may work.
    #[error("{0}")]
    Unavailable(String),
    /// An operator must change something.
    #[error("{0}")]
    Unusable(String),
}

impl BusError {
    pub fn while_doing<E: fmt::Display>(what: &str) -> impl FnOnce(E) -> Self {
        move |error| Self::Unavailable(format!("could not {what}: {error}"))
    }

    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unavailable(_))
    }
}
