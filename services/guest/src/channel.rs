//! The guest's end of its channel, which it is given as its standard input and output.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::stdio::{dup2_stdin, dup2_stdout};
use sandfleet_guest_protocol::channel::{Break, Listener, Stream};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::sleep;

use crate::descriptor::Descriptor;

/// A pipe or a serial port that no agent has open reads as ended, and gives no sign when one comes.
const AGENT_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Transport {
    input: OwnedFd,
    output: OwnedFd,
}

impl Transport {
    /// Leaves `/dev/null` in their place, since programs made for containers write their logs to `/proc/1/fd/1`.
    pub fn take_stdio() -> io::Result<Self> {
        let input = io::stdin().as_fd().try_clone_to_owned()?;
        let output = io::stdout().as_fd().try_clone_to_owned()?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdin(&null)?;
        dup2_stdout(&null)?;
        Ok(Self { input, output })
    }

    /// Passes on the streams of one agent after another. The agent bounds their number.
    ///
    /// Returns only if the first agent has gone before it opened any.
    pub async fn serve(self, mut listener: Listener, streams: UnboundedSender<Stream>) {
        let mut has_had_stream = false;
        loop {
            let accept = |stream| {
                has_had_stream = true;
                let _ = streams.send(stream);
            };
            let cause = match self.register() {
                Ok([input, output]) => listener.serve(input, output, accept).await,
                // Descriptors or memory have run out, and may come free again.
                Err(_) => Break::Closed,
            };
            match cause {
                Break::Garbled => {}
                Break::Closed if has_had_stream => sleep(AGENT_POLL_INTERVAL).await,
                Break::Closed => return,
            }
        }
    }

    /// Anew for each session, because tokio takes a descriptor that was once closed for closed for ever.
    fn register(&self) -> io::Result<[Descriptor; 2]> {
        Ok([Descriptor::new(self.input.try_clone()?)?, Descriptor::new(self.output.try_clone()?)?])
    }
}
