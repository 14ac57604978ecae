//! What callers can do, whichever way they come. Writes go to the actors, and reads to the view.

mod backups;
mod copies;
mod feed;
mod history;
mod metrics;
mod peers;
mod pools;
mod sandboxes;
mod store;
mod templates;
mod tenants;
mod tokens;
mod tunnels;

pub(crate) use sandboxes::{IfFull, Progress};
pub(crate) use templates::key_of;

pub(crate) use crate::errors::try_again;
pub(crate) use crate::state::{Api, Duty, Freshness};
