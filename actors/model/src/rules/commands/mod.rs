//! What goes into a decider, and what comes out.

pub(crate) mod actors;
pub(crate) mod batch;
pub(crate) mod manifests;
pub(crate) mod notices;
pub(crate) mod output;
pub(crate) mod requests;
