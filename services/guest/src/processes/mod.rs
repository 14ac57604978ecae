//! Starts programs, and reaps every process in the sandbox, as PID 1 must.

mod command;
mod history;
mod journal;
mod listener;
mod output;
mod output_log;
mod pause;
pub(crate) mod procfs;
mod resumable;
mod rpc;
mod spawn;
mod startup;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{WaitOptions, WaitStatus};
use sandfleet_guest_protocol::handover::{Setup, Trust};
use sandfleet_guest_protocol::lease::{Lease, restore_id};
use sandfleet_guest_protocol::{End, Program, RpcCode, RpcError, Selector};
use tokio::sync::{Notify, SetOnce};

use self::command::{Command, unknown};
use self::history::History;
use self::journal::Journal;
pub(crate) use self::output::Process;
use self::pause::Pause;
pub(crate) use self::resumable::resumable;
pub(crate) use self::rpc::{call, stream_input};
use self::spawn::StdioMode;
use crate::descriptor::Descriptor;
use crate::users::{User, Users};

pub(crate) struct Processes {
    pub users: Users,
    pub env: RefCell<BTreeMap<String, String>>,
    /// Where programs find the sandbox's authority. `env` beats these, and no snapshot keeps them.
    trust_env: RefCell<BTreeMap<String, String>>,
    /// The exit of each child that has not been reaped.
    exits: RefCell<HashMap<u32, Rc<SetOnce<End>>>>,
    /// The children that a client has started, which the main command is not.
    commands: RefCell<BTreeMap<u32, Rc<Command>>>,
    history: History,
    pub journal: Rc<Journal>,
    lease: File,
    lease_read: Notify,
    is_always_kept: bool,
    /// The latest restore of this guest's memory that it has noticed.
    restore_id: Cell<Option<NonZeroU64>>,
    pause: Pause,
    service_is_up: SetOnce<()>,
}

impl Processes {
    pub fn new(setup: &Setup, lease: File) -> Self {
        Self {
            users: Users::new(setup),
            is_always_kept: setup.has_keeper,
            restore_id: Cell::default(),
            lease_read: Notify::new(),
            env: RefCell::new(setup.env.clone()),
            trust_env: RefCell::default(),
            exits: RefCell::default(),
            commands: RefCell::default(),
            history: History::default(),
            journal: Rc::default(),
            lease,
            pause: Pause::default(),
            service_is_up: SetOnce::new_with(setup.startup.is_none().then_some(())),
        }
    }

    /// Reads the lease, and stops or continues every process but the guest, which must go on keeping time.
    pub fn follow_lease(&self) -> io::Result<Lease> {
        let lease = Lease::read(&self.lease)?;
        self.restore_id.set(restore_id(&self.lease));
        self.pause.set(lease.is_frozen || (!self.has_keeper() && lease.time_to_run().is_zero()));
        self.lease_read.notify_waiters();
        Ok(lease)
    }

    /// A restored guest's clock goes on from where it stood, so it can count no lease of its new machine's.
    pub fn has_keeper(&self) -> bool {
        self.is_always_kept || self.restore_id.get().is_some()
    }

    /// Returns once the lease lets the sandbox run.
    pub async fn until_running(&self) {
        // A lease that cannot be read ends the sandbox.
        let _ = self.follow_lease();
        while self.pause.is_on() {
            self.lease_read.notified().await;
        }
    }

    pub fn trust(&self, trust: Option<&Trust>, has_service: bool) {
        self.trust_env.replace(crate::trust::install(trust, has_service));
    }

    /// For a copy of another sandbox. The commands that run go on, and are found only by their pids and tags.
    pub fn become_copy(&self, env: BTreeMap<String, String>) {
        self.env.replace(env);
        self.history.forget_clients();
        self.journal.clear();
    }

    /// Returns once the sandbox has run for `limit`, and never if there is none.
    pub async fn time_limit_passed(self: Rc<Self>, limit: Option<Duration>) -> RpcError {
        let Some(limit) = limit else { return std::future::pending().await };
        self.pause.run_for(limit).await;
        RpcError::new(RpcCode::DeadlineExceeded, format!("the time limit of {limit:?} has passed"))
    }

    pub fn start_main(&self, command: &[String]) -> Result<Process, RpcError> {
        Ok(self.start(&Program::of(command), &self.users.find(None)?, StdioMode::Main)?.0)
    }

    /// Also gives the process's input, if it has one.
    fn start(
        &self,
        program: &Program,
        user: &User,
        mode: StdioMode,
    ) -> Result<(Process, Option<Rc<Descriptor>>), RpcError> {
        if self.pause.is_on() {
            return Err(RpcError::new(RpcCode::FailedPrecondition, "the sandbox is paused: resume it first"));
        }
        let mut env = self.trust_env.borrow().clone();
        env.extend(self.env.borrow().clone());
        let (pid, ends) = spawn::spawn(program, &env, user, mode)?;
        let exit = Rc::new(SetOnce::new());
        self.exits.borrow_mut().insert(pid, Rc::clone(&exit));
        self.journal.note_start(pid, program);
        Ok((Process { pid, sources: ends.sources, exit, journal: Rc::clone(&self.journal) }, ends.input))
    }

    /// Of several with one tag, the one with the lowest pid.
    fn select(&self, selector: &Selector) -> Result<Rc<Command>, RpcError> {
        let commands = self.commands.borrow();
        let command = match selector {
            Selector::Pid(pid) => commands.get(pid),
            Selector::Tag(_) | Selector::Id(_) => {
                commands.values().find(|command| command.entry.is_named_by(selector))
            }
        };
        command.cloned().ok_or_else(|| unknown(selector))
    }

    /// Call this after each SIGCHLD.
    pub fn reap(&self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let pid = pid.as_raw_pid().cast_unsigned();
            self.commands.borrow_mut().remove(&pid);
            if let Some(exit) = self.exits.borrow_mut().remove(&pid) {
                let _ = exit.set(end_of(status));
            }
        }
    }
}

fn end_of(status: WaitStatus) -> End {
    let (exit_code, exited, status) =
        match (status.terminating_signal(), status.exit_status().unwrap_or_default()) {
            (Some(signal), _) => (128 + signal, false, format!("killed by signal {signal}")),
            (None, exit_code) => (exit_code, true, format!("exit status {exit_code}")),
        };
    End { exit_code, exited, error: (exit_code != 0).then(|| status.clone()), status }
}
