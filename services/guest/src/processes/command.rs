//! A process that a client has started, and what clients can do to it.

use std::cell::RefCell;
use std::pin::pin;
use std::rc::Rc;

use rustix::process::{Pid, kill_process, kill_process_group};
use sandfleet_guest_protocol::{End, Input, ProcessInfo, RpcCode, RpcError, Selector, Signal, Size};
use tokio::sync::{Mutex, SetOnce};

use super::history::{Entry, History, take_turn};
use super::output::Process;
use super::procfs::{pids, session_of};
use super::spawn;
use crate::descriptor::Descriptor;

pub(super) struct Command {
    pub info: ProcessInfo,
    pub entry: Rc<Entry>,
    pub exit: Rc<SetOnce<End>>,
    has_terminal: bool,
    input: RefCell<Option<Rc<Descriptor>>>,
    /// Keeps each piece of input whole, and the pieces in order. The number counts their bytes.
    turn: Mutex<u64>,
}

pub(super) fn unknown(selector: &Selector) -> RpcError {
    RpcError::new(RpcCode::NotFound, format!("no running command has the {selector}"))
}

impl Command {
    pub fn new(
        info: ProcessInfo,
        entry: Rc<Entry>,
        process: &Process,
        input: Option<Rc<Descriptor>>,
        has_terminal: bool,
    ) -> Self {
        Self {
            info,
            entry,
            exit: Rc::clone(&process.exit),
            has_terminal,
            input: RefCell::new(input),
            turn: Mutex::new(0),
        }
    }

    /// Logs all that the process does, and kills it if it still runs at `deadline`.
    pub async fn supervise(
        &self,
        process: Process,
        history: &History,
        deadline: impl Future<Output = RpcError>,
    ) {
        let mut has_had_turn = false;
        let mut following = pin!(process.follow(async |output| {
            self.entry.log.append(&output).await;
            if !has_had_turn && history.is_crowded_for(&self.entry.log) {
                has_had_turn = true;
                take_turn(Rc::clone(&self.entry)).await;
            }
        }));
        let outcome = tokio::select! {
            end = &mut following => Ok(end),
            late = deadline => {
                let was_running = self.signal(Signal::Kill).is_ok();
                let end = following.await;
                match was_running {
                    true => Err(RpcError { message: format!("the command was killed: {}", late.message), ..late }),
                    false => Ok(end),
                }
            }
        };
        history.finish(&self.entry, outcome);
    }

    /// Returns once the process has room for all of it.
    pub async fn write(&self, input: &Input) -> Result<(), RpcError> {
        self.write_at(input, None).await
    }

    pub async fn write_at(&self, input: &Input, offset: Option<u64>) -> Result<(), RpcError> {
        let bytes = match (input, self.has_terminal) {
            (Input::Stdin(bytes), false) | (Input::Pty(bytes), true) => &bytes.0,
            (Input::Stdin(_), true) => return Err(self.refuse("has a terminal: send the input as `pty`")),
            (Input::Pty(_), false) => return Err(self.refuse("has no terminal: send the input as `stdin`")),
        };
        let descriptor = self.input.borrow().clone();
        let descriptor =
            descriptor.ok_or_else(|| self.refuse("has no open input: start it with `stdin` true"))?;
        let closed = || self.refuse("reads no more input");
        let writing = async {
            let mut written = self.turn.lock().await;
            let Some(known) = written.checked_sub(offset.unwrap_or(*written)) else {
                return Err(self.refuse(&format!("has had {written} bytes of input: send from that offset")));
            };
            let new = &bytes[known.min(bytes.len() as u64) as usize..];
            *written += new.len() as u64;
            descriptor.write_all(new).await.map_err(|_| closed())
        };
        tokio::select! {
            biased;
            written = writing => written,
            _ = self.exit.wait() => Err(closed()),
        }
    }

    /// Input that is under way is still written.
    pub fn close_stdin(&self) -> Result<(), RpcError> {
        if self.has_terminal {
            return Err(self.refuse("has a terminal: send Ctrl-D (byte 4) to end its input"));
        }
        self.input.take();
        Ok(())
    }

    pub fn resize(&self, size: Size) -> Result<(), RpcError> {
        let terminal = self.input.borrow().clone().filter(|_| self.has_terminal);
        let terminal = terminal.ok_or_else(|| self.refuse("has no terminal: start it with a `pty`"))?;
        spawn::resize(&terminal, size)
            .map_err(|error| self.refuse(&format!("cannot be resized: {error}")))?;
        // gVisor neither signals the job in the foreground nor says which it is, so the whole session is told.
        if rustix::termios::tcgetpgrp(&terminal).is_err() {
            let session = pids().into_iter().filter(|&pid| session_of(pid) == Some(self.info.pid));
            for pid in session.filter_map(Pid::from_raw) {
                let _ = kill_process(pid, rustix::process::Signal::WINCH);
            }
        }
        Ok(())
    }

    /// Signals the command's whole process group, as a terminal does.
    pub fn signal(&self, signal: Signal) -> Result<(), RpcError> {
        let pid = Pid::from_raw(self.info.pid.cast_signed()).filter(|_| !self.exit.initialized());
        let target = pid.zip(rustix::process::Signal::from_named_raw(signal as i32));
        // The process may have left its group.
        let send =
            |(pid, signal)| kill_process_group(pid, signal).or_else(|_| kill_process(pid, signal)).ok();
        target.and_then(send).ok_or_else(|| unknown(&Selector::Pid(self.info.pid)))
    }

    fn refuse(&self, why: &str) -> RpcError {
        RpcError::new(RpcCode::FailedPrecondition, format!("process {} {why}", self.info.pid))
    }
}
