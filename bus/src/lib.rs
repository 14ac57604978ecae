//! A typed client for sandfleet over NATS.
//!
//! ```no_run
//! use sandfleet_bus::Client;
//! use sandfleet_events::{Claim, Exec, RegionId};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::connect("nats://127.0.0.1:4222", RegionId::default()).await?;
//! let sandbox = client.claim(Claim::default()).await?;
//! let result = client.exec(&sandbox.id, Exec::new(["python3", "-c", "print(6*7)"])).await?;
//! assert_eq!(result.stdout, "42\n");
//! client.release(&sandbox.id).await?;
//! # Ok(())
//! # }
//! ```

mod client;
mod connection;
mod drops;
mod log;
mod reminder;
mod scaling;
mod stored;
mod streams;
mod subjects;
mod tunnel;
mod verbs;

pub use client::{Client, ClientError};

/// What sandfleet's own programs use. It is no part of the API, and changes without notice.
#[doc(hidden)]
pub mod internal {
    pub use crate::connection::{Bus, BusError, MIN_NATS_VERSION, NatsUrl, is_supported_version};
    pub use crate::drops::Drops;
    pub use crate::log::{AppendError, EventLog, LogEntry};
    pub use crate::reminder::Reminder;
    pub use crate::streams::{StreamKind, ensure_streams};
    pub use crate::subjects::{Subjects, is_inbox, last_token};
    pub use crate::tunnel::{Listener, Service, Tunnel, TunnelError, TunnelRequest};
    pub use crate::verbs::{DEFAULT_CLAIM_TIMEOUT, DEFAULT_RENEW_TIMEOUT, ExecRequest, Named, RenewRequest};
}
