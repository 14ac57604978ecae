//! The HTTP API, from the outside.

mod answer;
mod api;
mod body;
mod call;
mod command;
mod outage;
mod transport;

pub use answer::{OtherStatus, accepted, has_code, is_passing, read_json};
pub use api::Client;
pub use call::Call;
pub use command::Command;
pub use outage::OutOfReach;
pub use reqwest::Body;
pub use transport::{CONNECT_TIMEOUT, Endpoint, tls_config};
