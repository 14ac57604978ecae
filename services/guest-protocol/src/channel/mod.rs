//! Many streams between an agent and a guest, over one byte stream: a socket, two pipes or a serial port.
//!
//! Pipes and serial ports have no connections. An agent that dies leaves half a frame in them, and the next agent, or
//! the one that has restored the guest, finds what is left of the last conversation. So the two ends talk in
//! sessions. A `handshake` begins one, and any byte that is not the session's next `frame` ends it.
//!
//! A stream lasts as long as its session. It then gives what had arrived whole, and an error, so no stream ever has
//! a gap or a wrong byte. Whoever used it opens another, and goes on by the offsets and call ids of the guest's routes.
//!
//! Each stream has its own credit in each direction, so a reader that stalls stops only its own writer.

mod agent_end;
mod frame;
mod guest_end;
mod handshake;
mod input;
mod session;
mod stream;
mod table;
#[cfg(test)]
mod tests;

pub use agent_end::Channel;
pub use guest_end::{Backlog, Listener};
pub use input::Break;
pub use stream::Stream;
pub use table::{MAX_STREAMS, WINDOW_BYTES};
