//! The signals that ask a command to stop.

use std::io;
use std::process::ExitCode;

use futures::future::OptionFuture;
use sandfleet_guest_protocol::Signal;
use tokio::signal::unix::{self, SignalKind};

/// Once this exists, these signals no longer end the process.
pub struct Signals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
    /// None under nohup.
    hangup: Option<unix::Signal>,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self {
            interrupt: unix::signal(SignalKind::interrupt())?,
            terminate: unix::signal(SignalKind::terminate())?,
            hangup: (!is_ignored(Signal::Hangup)).then(|| unix::signal(SignalKind::hangup())).transpose()?,
        })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.interrupt.recv() => Signal::Interrupt,
            _ = self.terminate.recv() => Signal::Terminate,
            Some(_) = OptionFuture::from(self.hangup.as_mut().map(unix::Signal::recv)) => Signal::Hangup,
        }
    }
}

fn is_ignored(signal: Signal) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal as u32 - 1) & 1 == 1)
}

/// The status that a shell gives a command which this signal ended.
pub fn exit_code_for(signal: i32) -> ExitCode {
    (128 + signal as u8).into()
}
