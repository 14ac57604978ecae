//! What tunnels reach on a worker: its guests, their usage and files, and the output of main commands.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use sandfleet_blobs::write_line;
use sandfleet_bus::internal::{LogFollower, SANDBOX_AWAY, Service, TunnelRequest};
use sandfleet_events::agent::SaveOrder;
use sandfleet_events::{Encoding, Fields, Logs, SandboxUid};
use sandfleet_guest_protocol::usage_history::WithHistory;
use tokio::io::{AsyncReadExt, DuplexStream};
use tokio::time::timeout;

use crate::calls::Call;
use crate::driver::Driver;
use crate::followers::Followers;
use crate::images::snapshot::{self, Wanted};
use crate::machine::Machine;
use crate::resident::Resident;
use crate::runtime::Io;
use crate::supervisor::Supervisor;

/// For how long a call to a paused sandbox waits for a thaw. A tunnel that is silent for long breaks.
const THAW_TIMEOUT: Duration = Duration::from_secs(5);
const OUTCOME_BUFFER_BYTES: usize = 16 << 10;

pub(crate) struct Tunnels<D> {
    supervisor: Arc<Supervisor<D>>,
    machine: Arc<Machine>,
    followers: Arc<Followers>,
}

impl<D: Driver> Tunnels<D> {
    pub fn new(supervisor: Arc<Supervisor<D>>, machine: Arc<Machine>) -> Arc<Self> {
        Arc::new(Self { supervisor, machine, followers: Arc::default() })
    }

    /// An error is the reason for which the tunnel is refused.
    pub async fn connect(self: Arc<Self>, request: TunnelRequest) -> Result<Box<dyn Io>, String> {
        self.open(request).await.map_err(|error| format!("{error:#}"))
    }

    async fn open(&self, request: TunnelRequest) -> anyhow::Result<Box<dyn Io>> {
        let sandbox = || self.supervisor.instances.find(request.sandbox).context(SANDBOX_AWAY);
        let snapshot = |wanted| {
            let images = Arc::clone(&self.machine.images);
            anyhow::Ok(Box::new(snapshot::serve(images, sandbox()?, wanted)) as Box<dyn Io>)
        };
        let json = match request.service {
            Service::Guest => return call(&*sandbox()?, request.is_transfer).await,
            Service::Snapshot { most_bytes, offers_urls } => {
                return snapshot(Wanted { most_bytes, offers_urls, is_merged: false });
            }
            Service::MergedSnapshot { most_bytes, offers_urls } => {
                return snapshot(Wanted { most_bytes, offers_urls, is_merged: true });
            }
            Service::Checkpoint => {
                let order = request.save.context("the request names no save")?;
                return Ok(Box::new(self.checkpoint(sandbox()?, *order)));
            }
            Service::Prefetch { save } => {
                self.machine.chunks.prefetch(save, request.chunks).await?;
                b"{}".into()
            }
            Service::Volume => {
                let store = self.machine.volumes.as_ref().context("its agent has no --volumes")?;
                let call = request.volume.context("the request names no volume")?;
                return Ok(Box::new(crate::volumes::serve(store, *call)));
            }
            Service::GuestProgram { digest } => {
                return Ok(Box::new(self.machine.chunks.serve_guest(digest)?));
            }
            Service::Logs => Encoding::Json.encode(&self.logs(request.sandbox, request.follower)?),
            Service::Usage => {
                let sandbox = sandbox()?;
                let history =
                    if request.wants_history { sandbox.recorder.history() } else { Default::default() };
                Encoding::Json.encode(&WithHistory { present: sandbox.instance.usage().await?, history })
            }
            Service::Refusals => {
                Encoding::Json.encode(&sandfleet_events::Page::new(sandbox()?.instance.refusals()?, None, 0))
            }
            Service::Env => Encoding::Json.encode(&sandbox()?.instance.env().await?),
        };
        Ok(Box::new(tokio::io::join(std::io::Cursor::new(json), tokio::io::sink())))
    }

    /// The stream is there at once, and gets the outcome. A server that hangs up cancels the save.
    fn checkpoint(&self, sandbox: Arc<Resident>, order: SaveOrder) -> DuplexStream {
        let saver = Arc::clone(&self.supervisor.saver);
        let (near, mut server) = tokio::io::duplex(OUTCOME_BUFFER_BYTES);
        tokio::spawn(async move {
            let saving = async { saver.store(&sandbox, &order, saver.take_turn(&sandbox, true).await).await };
            let outcome = tokio::select! {
                outcome = saving => outcome,
                _ = server.read_u8() => return,
            };
            // The server's job notices a broken tunnel itself.
            let _ = write_line(&mut server, &outcome).await;
        });
        near
    }

    fn logs(&self, sandbox: SandboxUid, follower: Option<LogFollower>) -> anyhow::Result<Logs> {
        let offset = follower.as_ref().map(|follower| follower.offset);
        let instances = &self.supervisor.instances;
        let instance = instances.find(sandbox).map(|sandbox| Arc::clone(&sandbox.instance));
        let running = instance.and_then(|instance| Some((instance.output().ok()?, instance)));
        if let Some((mut follower, (present, instance))) = follower.zip(running.as_ref()) {
            // A follower that has only just come, or has missed some output, goes on from what it gets now.
            if follower.offset < present.written - present.bytes.len() as u64 {
                follower.offset = present.written.saturating_sub(char::MAX_LEN_UTF8 as u64 - 1);
            }
            self.followers.note(sandbox, instance, follower);
        }
        let has_ended = running.is_none();
        let tail = running.map(|(tail, _)| tail).or_else(|| instances.last_output(sandbox));
        let mut tail = tail.context("its output is no longer kept")?;
        if let Some(offset) = offset {
            tail = tail.after(offset, has_ended);
        }
        Ok(Fields::<Logs> {
            output: String::from_utf8_lossy(&tail.bytes).into_owned(),
            truncated: tail.is_truncated,
            written: tail.written,
            offset,
        }
        .into())
    }
}

/// No byte reaches a frozen guest, so that the server can make the call wherever the sandbox goes on.
async fn call(sandbox: &Resident, is_transfer: bool) -> anyhow::Result<Box<dyn Io>> {
    let admitting = async {
        // The call counts before it finds the sandbox open, so that no move overlooks it.
        let ticket = sandbox.calls.begin(is_transfer).await;
        sandbox.until_open().await.then_some(ticket)
    };
    let ticket = timeout(THAW_TIMEOUT, admitting).await.ok().flatten().context(SANDBOX_AWAY)?;
    Ok(Box::new(Call::new(sandbox.instance.connect().await?, ticket)))
}
