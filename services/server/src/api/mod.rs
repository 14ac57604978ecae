//! What callers can do, whichever way they come. Writes go to the actors, and reads to the view.

mod backups;
mod copies;
mod feed;
mod history;
mod metrics;
mod pausing;
mod peers;
mod pools;
mod readings;
mod sandboxes;
mod store;
mod templates;
mod tenants;
mod tokens;

pub(crate) use sandboxes::{IfFull, Progress};
pub(crate) use templates::key_of;
