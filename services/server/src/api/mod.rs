//! What callers can do, whichever way they come. Writes go to the actors, and reads to the view.

mod backups;
mod copies;
mod egress;
mod feed;
mod history;
mod links;
mod manifests;
mod metrics;
mod pausing;
mod peers;
mod pools;
mod readings;
mod samples;
mod sandboxes;
mod secrets;
mod store;
mod templates;
mod tenants;
mod tokens;
mod usage;
mod volumes;
mod webhooks;

pub(crate) use links::port_in;
pub(crate) use sandboxes::{IfFull, Progress};
pub(crate) use templates::key_of;
