//! An active sandbox: its lease, its pauses and its end.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use anyhow::Context;
use futures::future::BoxFuture;
use hyper::Method;
use sandfleet_events::agent::{Cause, EgressOrder, EgressPolicy};
use sandfleet_events::{Network, Refusal};
use sandfleet_events::{Platform, SandboxUsage, Saved, Saves};
use sandfleet_guest_protocol::handover::{KILLED, Outcome};
use sandfleet_guest_protocol::tail::Tail;
use sandfleet_guest_protocol::{Disk, ENVS_PATH, HEALTH_PATH, READ_LEASE_PATH};
use tokio::sync::OnceCell;

use super::connection::Connection;
use super::files::Standstill;
use super::freezer::{Freezer, Override};
use super::handles::Handles;
use super::launcher::Profile;
use super::resources::HostResources;
use super::usage::{self, LimitsHit};
use super::{files, memory, pidfd};
use crate::lease::Lease;
use crate::network::{EgressFiles, read_refusals, read_traffic};
use crate::runtime::{Checkpoint, Exit, Instance, Io, Meter, SaveError, SaveLimits, Traffic};

pub(super) struct ProcessInstance {
    profile: &'static Profile,
    pub handles: Arc<Handles>,
    /// Only the guest of an adopted sandbox knows it at first.
    env: OnceCell<BTreeMap<String, String>>,
    state: Mutex<State>,
    /// Set before the folder is removed.
    last_output: OnceLock<Tail>,
}

struct State {
    /// None once the sandbox is being removed.
    resources: Option<HostResources>,
    limits_hit: LimitsHit,
    /// The lease on disk, once it has been changed or taken over.
    written: Option<Lease>,
    /// Whether the guest may have stopped its processes.
    may_be_stopped: bool,
}

impl ProcessInstance {
    pub fn new(
        profile: &'static Profile,
        resources: HostResources,
        connection: Option<Connection>,
        env: Option<BTreeMap<String, String>>,
    ) -> Self {
        let handles = Arc::new(Handles::new(&resources, connection));
        let state = State {
            resources: Some(resources),
            limits_hit: LimitsHit::default(),
            written: None,
            may_be_stopped: false,
        };
        Self {
            profile,
            handles,
            env: OnceCell::new_with(env),
            state: Mutex::new(state),
            last_output: OnceLock::new(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    /// An earlier run of the agent may have died while it held the sandbox frozen or awake, or had eased its limits.
    pub fn take_over(&self, lease: Lease) -> io::Result<()> {
        memory::reimpose_limits(&self.handles);
        self.set_first_lease(lease)
    }

    /// Freezes or thaws the sandbox, with no word to its guest.
    pub fn set_first_lease(&self, lease: Lease) -> io::Result<()> {
        // An earlier release wrote less than a keeper reads.
        let written = self.write_lease(lease);
        written.and(self.set_paused(lease.is_frozen()))
    }

    fn network(&self) -> Option<Network> {
        let state = self.state();
        Some(state.resources.as_ref()?.record.allocation.as_ref()?.origin.as_ref()?.spec.network)
    }

    fn set_paused(&self, is_paused: bool) -> io::Result<()> {
        self.handles.freezer.as_ref().map_or(Ok(()), |freezer| freezer.set_paused(is_paused))
    }

    fn write_lease(&self, lease: Lease) -> io::Result<()> {
        let mut state = self.state();
        state.may_be_stopped |= lease.is_frozen();
        self.handles.folder.write_lease(lease)?;
        state.written = Some(lease);
        Ok(())
    }

    pub async fn have_guest_read_lease(&self) -> io::Result<()> {
        self.handles.ask_guest(Method::POST, READ_LEASE_PATH).await.map(drop).map_err(io::Error::other)
    }

    /// The guest is frozen before its lease says so. It would stop its processes, which their parents can notice.
    async fn freeze_with(&self, freezer: &Arc<Freezer>, lease: Lease) -> io::Result<()> {
        let written = self.state().written;
        let is_paused = written.is_some_and(|was| was.is_paused);
        let is_lapsed = written.is_some_and(|was| was.is_lapsed);
        self.write_lease(Lease { is_paused, is_lapsed, ..lease })?;
        let frozen = async {
            freezer.halt_and_pause(&self.handles.saving).await?;
            freezer.until_still().await?;
            self.write_lease(lease)
        };
        frozen.await.inspect_err(|_| drop(freezer.set_paused(is_paused || lease.is_lapsed)))
    }
}

fn explain_exit(resources: &HostResources) -> Exit {
    let output = resources.folder.read_output().unwrap_or_default();
    let exit = Exit { output, never_ran: resources.folder.never_ran(), ..Exit::default() };
    match resources.folder.read_outcome() {
        None | Some(Outcome::Exited { exit_code: KILLED, .. }) if resources.ran_out_of_memory() => {
            let allocation = resources.record.allocation.as_ref();
            let message = format!(
                "it needed more than its {} MiB: raise {}",
                resources.record.spec.limits.memory_mib,
                allocation.and_then(|it| it.memory_max_mib).map_or("memory_mib", |_| "memory_max_mib")
            );
            Exit { exit_code: Some(KILLED), message: Some(message), cause: Some(Cause::OutOfMemory), ..exit }
        }
        Some(Outcome::Exited { exit_code, message }) => Exit { exit_code: Some(exit_code), message, ..exit },
        Some(Outcome::Expired) => Exit { cause: Some(Cause::Expired), ..exit },
        None => {
            let message = Some("its guest was killed from outside".to_owned());
            Exit { message, cause: Some(Cause::Vanished), ..exit }
        }
    }
}

impl Instance for ProcessInstance {
    fn run(&self, lease: Lease) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async move {
            let may_be_stopped = self.state().may_be_stopped;
            if may_be_stopped {
                self.handles.folder.mark_ran()?;
            }
            self.write_lease(lease)?;
            // The guest finds a new deadline by itself in time, so a renewal does not depend on its answer.
            if may_be_stopped {
                self.set_paused(false)?;
                drop(self.handles.saving.lock().await);
                // The sandbox runs either way, and the next order or thaw tries again.
                let _ = self.handles.send_trust_if_due().await;
                self.have_guest_read_lease().await?;
                self.state().may_be_stopped = false;
            }
            Ok(())
        })
    }

    fn freeze(&self, lease: Lease) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async move {
            match &self.handles.freezer {
                Some(freezer) => self.freeze_with(freezer, lease).await,
                None => {
                    self.write_lease(lease)?;
                    self.have_guest_read_lease().await
                }
            }
        })
    }

    fn saves(&self) -> Option<Saves> {
        let keeps_memory = self.profile.checkpointer.is_some() && self.handles.program.is_some();
        let keeps = if keeps_memory { Saved::Memory } else { Saved::Files };
        Some(Saves { keeps, driver: Some(self.profile.driver) })
    }

    fn save(
        &self,
        checkpoint: Checkpoint,
        limits: SaveLimits,
    ) -> BoxFuture<'_, Result<Option<Platform>, SaveError>> {
        Box::pin(async move {
            let standstill = Standstill::begin(&self.handles).await?;
            let Some(folder) = checkpoint.memory else {
                files::save(&self.handles, standstill, checkpoint.files, limits).await?;
                return Ok(None);
            };
            let saving = async {
                let dumped =
                    memory::save(self.profile, &self.handles, standstill, folder, limits.room_bytes).await?;
                let limits =
                    SaveLimits { room_bytes: limits.room_bytes.saturating_sub(dumped.bytes), ..limits };
                files::save(&self.handles, dumped.standstill, checkpoint.files, limits).await?;
                Ok(Some(dumped.platform))
            };
            let saved = saving.await;
            // gVisor has taken what was in the guest's pipe, and shows that to the guest only once more comes.
            let is_gvisor = self.profile.has_own_kernel && self.profile.virtual_machine.is_none();
            if is_gvisor && self.handles.freezer.as_ref().is_some_and(|it| !it.is_paused()) {
                let _ = self.handles.ask_guest(Method::GET, HEALTH_PATH).await;
            }
            saved
        })
    }

    fn precopy(&self, checkpoint: Checkpoint, limits: SaveLimits) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async move {
            let limits = SaveLimits { room_bytes: limits.room_bytes / 2, ..limits };
            let files = files::precopy(&self.handles, checkpoint.files, limits).await;
            // The memory changes faster, so it comes last.
            if let Some(folder) = checkpoint.memory {
                memory::precopy(self.profile, &self.handles, folder, limits.room_bytes).await?;
            }
            files
        })
    }

    fn until_saves_have_ended(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { drop(self.handles.saving.lock().await) })
    }

    fn env(&self) -> BoxFuture<'_, anyhow::Result<BTreeMap<String, String>>> {
        let ask = || async {
            let _awake = self.wake_guest().await?;
            anyhow::Ok(serde_json::from_slice(&self.handles.ask_guest(Method::GET, ENVS_PATH).await?)?)
        };
        Box::pin(async move {
            self.env.get_or_try_init(ask).await.cloned().context("its guest did not tell its env")
        })
    }

    fn cpu_time(&self) -> Option<Duration> {
        Some(usage::cpu_time(&self.handles, self.profile.has_own_kernel))
    }

    fn traffic(&self) -> Traffic {
        if self.handles.has_uplink { read_traffic(self.handles.folder.path()) } else { Traffic::default() }
    }

    fn set_egress<'a>(&'a self, order: &'a EgressOrder) -> BoxFuture<'a, anyhow::Result<EgressPolicy>> {
        Box::pin(async move {
            // A sandbox with the network `none` may have an uplink too, which must stay closed.
            anyhow::ensure!(
                self.network() == Some(Network::Outbound),
                "it is not known to have the network outbound"
            );
            let policy = EgressFiles(self.handles.folder.path()).change(order)?;
            let is_running = !self.state().may_be_stopped;
            if is_running {
                self.handles.send_trust_if_due().await?;
            }
            Ok(policy)
        })
    }

    fn refusals(&self) -> io::Result<Vec<Refusal>> {
        read_refusals(self.handles.folder.path())
    }

    fn usage(&self) -> BoxFuture<'_, anyhow::Result<SandboxUsage>> {
        Box::pin(async { Ok(usage::measure(&self.handles).await) })
    }

    fn meter(&self) -> Option<&dyn Meter> {
        Some(&*self.handles)
    }

    fn disk(&self) -> BoxFuture<'_, Disk> {
        Box::pin(usage::measure_disk(&self.handles))
    }

    fn limit_message(&self) -> Option<String> {
        let mut state = self.state();
        state.resources.as_ref()?.revive_monitor();
        state.limits_hit.message(&self.handles)
    }

    fn connect(&self) -> BoxFuture<'_, anyhow::Result<Box<dyn Io>>> {
        Box::pin(self.handles.connect())
    }

    fn wake_guest(&self) -> BoxFuture<'_, anyhow::Result<Box<dyn Send>>> {
        Box::pin(async {
            let freezer = self.handles.freezer.as_ref().filter(|freezer| freezer.is_paused());
            let thawed = freezer.map(|freezer| freezer.apply(Override::Thaw)).transpose()?;
            if thawed.is_some() {
                let answered = self.have_guest_read_lease().await;
                answered.context("the guest of the paused sandbox does not answer: try again")?;
            }
            Ok(Box::new(thawed) as Box<dyn Send>)
        })
    }

    fn output(&self) -> io::Result<Tail> {
        self.handles.folder.read_output().or_else(|error| self.last_output.get().cloned().ok_or(error))
    }

    fn keep_output_from(&self, offset: Option<u64>) {
        // A sandbox that has ended has no file, and writes no more.
        let _ = self.handles.folder.keep_output_from(offset);
    }

    fn ended(&self) -> BoxFuture<'_, ()> {
        Box::pin(pidfd::until_gone(self.handles.guest.as_ref()))
    }

    fn end(&self) -> BoxFuture<'_, Exit> {
        Box::pin(async {
            let resources = self.state().resources.take();
            let Some(mut resources) = resources else { return Exit::default() };
            resources.kill().await;
            let exit = explain_exit(&resources);
            let _ = self.last_output.set(exit.output.clone());
            resources.clear().await;
            exit
        })
    }
}
