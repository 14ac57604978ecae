//! The leader takes snapshots, and trims the log behind them.

mod erasure;
mod keeper;
mod retention;
mod room;
mod schedule;
mod watch;

pub(crate) use schedule::keep;
pub(crate) use watch::watch_store;
