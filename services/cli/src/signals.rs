//! The signals that ask a command to stop.

use std::io;
use std::process::ExitCode;

use sandfleet_guest::protocol::Signal;
use tokio::signal::unix::{self, SignalKind};

/// From its creation on, these signals no longer end the process.
pub struct Signals([unix::Signal; 3]);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self([
            unix::signal(SignalKind::interrupt())?,
            unix::signal(SignalKind::terminate())?,
            unix::signal(SignalKind::hangup())?,
        ]))
    }

    pub async fn next(&mut self) -> Signal {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => Signal::Interrupt,
            _ = terminate.recv() => Signal::Terminate,
            _ = hangup.recv() => Signal::Hangup,
        }
    }
}

/// The status that a shell gives a command which this signal ended.
pub fn exit_code_for(signal: i32) -> ExitCode {
    (128 + signal as u8).into()
}
