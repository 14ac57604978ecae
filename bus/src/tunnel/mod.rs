//! A flow-controlled byte stream from a server to an agent, or to another server, over NATS.
//! Nothing of a tunnel enters the log.
//!
//! The server sends `Open` and its first data without waiting for an answer. A repeated segment is
//! ignored. A lost one breaks the tunnel with an error, and never alters the stream.

mod listen;
mod open;
mod pump;
mod request;
mod segment;
mod stream;
pub(crate) mod volume;

pub use listen::Listener;
pub use open::Tunnel;
pub use pump::{Load, MIN_WINDOW, Meter, Peer, pump};
pub use request::{LogFollower, SANDBOX_AWAY, Service, TunnelRequest};
pub use segment::{Segment, TunnelError};
pub use stream::TunnelStream;
