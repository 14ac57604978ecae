//! Holds a sandbox still with the cgroup freezer, which nothing inside can undo. A stopped process, by contrast,
//! can have set a timer to send itself SIGCONT.
//!
//! The guest is frozen too, so meanwhile a keeper outside ends the sandbox once it has been kept long enough.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use backon::Retryable;
use sandfleet_bus::internal::retry_policy;
use sandfleet_guest_protocol::handover::{KEEPER_WORD, KEPT_FD, LEASE_FD, OUTCOME_FD, OUTPUT_FD, SWITCH_FD};
use tokio::task::spawn_blocking;

use super::checkpointer::Checkpointer;
use super::folder::{Folder, KeeperFiles};
use super::launcher::Profile;
use super::pidfd::Pidfd;
use crate::cgroups::{Cgroup, Switch};
use crate::child::{self, OWN_PROGRAM};

const FREEZE_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(1);
const LONGEST_RETRY_DELAY: Duration = Duration::from_millis(100);

pub(super) struct Freezer {
    folder: Folder,
    cgroup: Cgroup,
    switch: Switch,
    guest: Pidfd,
    /// Whether a keeper stays while the sandbox is thawed too.
    is_always_kept: bool,
    /// Set if the sandbox has a kernel of its own, which stops its processes for a dump.
    checkpointer: Option<&'static dyn Checkpointer>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_paused: bool,
    is_ending: bool,
    /// How many overrides are in force, by their kind.
    overrides: [u32; 2],
    is_frozen: bool,
    /// Whether this run of the agent has started a keeper.
    is_kept: bool,
    /// A checkpointer is at work, so changes wait for its end.
    is_lent: bool,
    /// Whether the sandbox's own kernel is known not to hold its processes stopped.
    is_released: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Override {
    /// The sandbox is frozen though it is not paused, for a save. This beats the other.
    Freeze,
    /// The sandbox is thawed though it is paused, so that its guest can answer.
    Thaw,
}

/// Keeps an override in force until it is dropped.
pub(super) struct OverrideGuard(Arc<Freezer>, Override);

/// Leaves the switch to a checkpointer until it is dropped.
pub(super) struct Loan(Arc<Freezer>);

impl Freezer {
    /// None if the cgroup cannot freeze.
    pub fn new(
        profile: &Profile,
        folder: Folder,
        cgroup: Cgroup,
        guest: Pidfd,
        is_always_kept: bool,
    ) -> Option<Arc<Self>> {
        let switch = cgroup.switch()?;
        let checkpointer = profile.checkpointer.filter(|_| profile.has_own_kernel);
        Some(Arc::new(Self {
            folder,
            cgroup,
            switch,
            guest,
            is_always_kept,
            checkpointer,
            state: Mutex::default(),
        }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    /// Starts a keeper if the sandbox always needs one. Call this before anything runs in the sandbox.
    pub fn ensure_keeper(&self) -> io::Result<()> {
        if self.is_always_kept { self.change(|_| ()) } else { Ok(()) }
    }

    pub fn is_paused(&self) -> bool {
        self.state().is_paused
    }

    pub fn set_paused(&self, is_paused: bool) -> io::Result<()> {
        self.change(|state| state.is_paused = is_paused)
    }

    /// Pauses the sandbox so that not even a later dump lets it run. `saving` is held during each save, and one that is
    /// under way has stopped the processes already.
    pub async fn halt_and_pause(self: &Arc<Self>, saving: &Arc<tokio::sync::Mutex<()>>) -> io::Result<()> {
        if let Some(checkpointer) = self.checkpointer
            && !self.is_paused()
            && !self.cgroup.is_frozen()
            && let Ok(turn) = Arc::clone(saving).try_lock_owned()
        {
            let (loan, folder) = (self.lend(), self.folder.clone());
            self.set_paused(true)?;
            let halting = spawn_blocking(move || {
                checkpointer.halt(&folder);
                drop(loan);
                drop(turn);
            });
            halting.await?;
        }
        self.set_paused(true)
    }

    /// Nothing freezes the sandbox again, which would keep it from dying.
    pub fn give_up(&self) {
        self.state().is_ending = true;
    }

    pub fn apply(self: &Arc<Self>, kind: Override) -> io::Result<OverrideGuard> {
        let guard = OverrideGuard(Arc::clone(self), kind);
        self.change(|state| state.overrides[kind as usize] += 1).map(|()| guard)
    }

    pub fn lend(self: &Arc<Self>) -> Loan {
        let mut state = self.state();
        state.is_lent = true;
        state.is_released = false;
        Loan(Arc::clone(self))
    }

    /// Waits until the last process has halted, unless the sandbox is no longer meant to be frozen.
    pub async fn until_still(&self) -> io::Result<()> {
        let check = || async {
            let is_awaited = {
                let state = self.state();
                state.is_frozen && !state.is_lent
            };
            if !is_awaited || self.cgroup.is_frozen() {
                return Ok(());
            }
            // Under v1 a process that was passed over is tried again only on request.
            self.change(|_| ())?;
            Err(io::Error::new(io::ErrorKind::TimedOut, "a process in it will not freeze"))
        };
        check
            .retry(
                retry_policy(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY).with_total_delay(Some(FREEZE_TIMEOUT)),
            )
            .when(|error| error.kind() == io::ErrorKind::TimedOut)
            .await
    }

    fn change(&self, change: impl FnOnce(&mut State)) -> io::Result<()> {
        let mut state = self.state();
        change(&mut state);
        if state.is_ending || state.is_lent {
            return Ok(());
        }
        let [freezes, thaws] = state.overrides;
        let should_freeze = freezes > 0 || (state.is_paused && thaws == 0);
        let needs_keeper = should_freeze || self.is_always_kept;
        if needs_keeper && !state.is_kept {
            self.start_keeper()?;
            state.is_kept = true;
        }
        if !should_freeze && !std::mem::replace(&mut state.is_released, true) {
            self.checkpointer.inspect(|checkpointer| checkpointer.release(&self.folder));
        }
        fs::write(&self.switch.path, if should_freeze { self.switch.freeze } else { self.switch.thaw })?;
        if !needs_keeper {
            self.folder.dismiss_keeper();
        }
        state.is_frozen = should_freeze;
        state.is_kept = needs_keeper;
        Ok(())
    }

    fn start_keeper(&self) -> io::Result<()> {
        let KeeperFiles { marker, files } = self.folder.open_for_keeper()?;
        let switch = File::options().write(true).open(&self.switch.path)?;
        let mut command = Command::new(OWN_PROGRAM);
        command.arg0("sandfleet").args(["guest", KEEPER_WORD, self.switch.freeze, self.switch.thaw]);
        command.stdin(marker).stdout(Stdio::null()).stderr(Stdio::null());
        let inherited = [
            (KEPT_FD, self.guest.get_ref().try_clone()?),
            (LEASE_FD, files.lease.into()),
            (SWITCH_FD, switch.into()),
            (OUTPUT_FD, files.output.into()),
            (OUTCOME_FD, files.outcome.into()),
        ];
        child::detach(&mut command, Vec::new(), inherited)?;
        // tokio reaps a child that was dropped.
        tokio::process::Command::from(command).spawn().map(drop)
    }
}

impl Drop for OverrideGuard {
    fn drop(&mut self) {
        if let Err(error) = self.0.change(|state| state.overrides[self.1 as usize] -= 1) {
            tracing::warn!("cannot set {}: {error}", self.0.switch.path.display());
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let taken_back = self.0.change(|state| state.is_lent = false);
        // A dump leaves even a sandbox that was killed meanwhile frozen, and a process must run in order to die.
        let outcome = if self.0.state().is_ending { self.0.cgroup.set_frozen(false) } else { taken_back };
        if let Err(error) = outcome {
            tracing::warn!("cannot set {}: {error}", self.0.switch.path.display());
        }
    }
}
