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

use sandfleet_events::Driver as Kind;
use sandfleet_guest::handover::{KEEPER_WORD, KEPT_FD, LEASE_FD, OUTCOME_FD, OUTPUT_FD, SWITCH_FD};

use super::cgroups::{Cgroup, Switch};
use super::child;
use super::enclosure::{Enclosure, Pidfd};
use super::folder::Folder;
use super::program::OWN_PROGRAM;

/// The pauses between them grow by a millisecond, and come to 5 s.
const FREEZE_ATTEMPTS: u64 = 100;

pub(super) struct Freezer {
    folder: Folder,
    cgroup: Cgroup,
    switch: Switch,
    guest: Pidfd,
    /// gVisor lets a sandbox stop or trace its own guest, so there the keeper never leaves.
    is_always_kept: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_paused: bool,
    is_ending: bool,
    /// How many holds there are, by `Purpose`.
    holds: [u32; 2],
    is_frozen: bool,
    /// Whether this run of the agent has posted a keeper.
    is_kept: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// It is frozen, though it is not paused. This beats the other.
    ReadFiles,
    /// It is thawed, though it is paused.
    AskGuest,
}

pub(crate) struct Hold(Arc<Freezer>, Purpose);

impl Freezer {
    /// None if it has no cgroup that freezes, or has ended.
    pub fn of(enclosure: &Enclosure) -> Option<Arc<Self>> {
        let (cgroup, guest) = enclosure.record.cgroup.clone().zip(enclosure.guest.clone())?;
        let (folder, switch) = (enclosure.folder.clone(), cgroup.switch()?);
        let is_always_kept = enclosure.record.runtime == Kind::Runsc;
        Some(Arc::new(Self { folder, cgroup, switch, guest, is_always_kept, state: Mutex::default() }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    /// Posts a keeper if it always needs one. Call it before anything runs in the sandbox.
    pub fn guard(&self) -> io::Result<()> {
        if self.is_always_kept { self.change(|_| ()) } else { Ok(()) }
    }

    pub fn is_paused(&self) -> bool {
        self.state().is_paused
    }

    pub fn set_paused(&self, is_paused: bool) -> io::Result<()> {
        self.change(|state| state.is_paused = is_paused)
    }

    /// Nothing freezes it again, which would keep it from dying.
    pub fn give_up(&self) {
        self.state().is_ending = true;
    }

    pub fn hold(self: &Arc<Self>, purpose: Purpose) -> io::Result<Hold> {
        let hold = Hold(Arc::clone(self), purpose);
        self.change(|state| state.holds[purpose as usize] += 1).map(|()| hold)
    }

    /// Waits until the last process has halted, unless it is no longer meant to.
    pub async fn until_still(&self) -> io::Result<()> {
        for pause in (1..FREEZE_ATTEMPTS).map(Duration::from_millis) {
            if self.cgroup.is_frozen() || !self.state().is_frozen {
                return Ok(());
            }
            tokio::time::sleep(pause).await;
            // Under v1 a process that was passed over is tried again only on request.
            self.change(|_| ())?;
        }
        Err(io::Error::other("a process in it will not freeze"))
    }

    fn change(&self, change: impl FnOnce(&mut State)) -> io::Result<()> {
        let mut state = self.state();
        change(&mut state);
        if state.is_ending {
            return Ok(());
        }
        let [readers, askers] = state.holds;
        let should_freeze = readers > 0 || (state.is_paused && askers == 0);
        let needs_keeper = should_freeze || self.is_always_kept;
        if needs_keeper && !state.is_kept {
            self.post_keeper()?;
            state.is_kept = true;
        }
        fs::write(&self.switch.path, if should_freeze { self.switch.freeze } else { self.switch.thaw })?;
        if !needs_keeper {
            self.folder.dismiss_keeper();
        }
        (state.is_frozen, state.is_kept) = (should_freeze, needs_keeper);
        Ok(())
    }

    fn post_keeper(&self) -> io::Result<()> {
        let [post, lease, outcome, output] = self.folder.open_for_keeper()?;
        let switch = File::options().write(true).open(&self.switch.path)?;
        let mut command = Command::new(OWN_PROGRAM);
        command.arg0("sandfleet").args(["guest", KEEPER_WORD, self.switch.freeze, self.switch.thaw]);
        command.stdin(post).stdout(Stdio::null()).stderr(Stdio::null());
        let inherited = [
            (KEPT_FD, self.guest.get_ref().try_clone()?),
            (LEASE_FD, lease.into()),
            (SWITCH_FD, switch.into()),
            (OUTPUT_FD, output.into()),
            (OUTCOME_FD, outcome.into()),
        ];
        child::detach(&mut command, Vec::new(), inherited)?;
        // tokio reaps a child that was dropped.
        tokio::process::Command::from(command).spawn().map(drop)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Err(error) = self.0.change(|state| state.holds[self.1 as usize] -= 1) {
            tracing::warn!("cannot set {}: {error}", self.0.switch.path.display());
        }
    }
}
