//! Starts programs, and reaps every process in the sandbox, as PID 1 must.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Pid, WaitOptions, WaitStatus, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, oneshot};
use tokio::time::{Instant, timeout_at};

use crate::handover::{Lease, Setup};
use crate::protocol::{Blob, End, Output, Program, RpcCode, RpcError, Signal};

const HOME: &str = "/home/user";
/// How long after a command's exit its outputs are read, if something keeps them open.
const LINGER: Duration = Duration::from_millis(250);
const READ_BYTES: usize = 64 << 10;
const BASE_ENV: [(&str, &str); 4] = [
    ("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"),
    ("HOME", HOME),
    ("USER", "user"),
    ("LANG", "C.UTF-8"),
];

pub(crate) struct Processes {
    env: BTreeMap<String, String>,
    running: RefCell<HashMap<u32, Entry>>,
    lease: File,
    is_paused: Cell<bool>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wiring {
    /// No input, and both outputs on one pipe, which keeps their order.
    Main,
    WithInput,
    WithoutInput,
}

struct Entry {
    stdin: Option<Rc<Mutex<pipe::Sender>>>,
    exit: oneshot::Sender<End>,
}

pub(crate) struct Process {
    pub pid: u32,
    /// Standard output, then standard error. Each is gone at its end.
    outputs: [Option<pipe::Receiver>; 2],
    exit: oneshot::Receiver<End>,
}

fn unknown(pid: u32) -> RpcError {
    RpcError::new(RpcCode::NotFound, format!("no command runs as process {pid}"))
}

impl Processes {
    pub fn new(setup: &Setup, lease: File) -> Self {
        Self { env: setup.env.clone(), running: RefCell::default(), lease, is_paused: Cell::new(false) }
    }

    /// Reads the lease, and stops or continues every process but the guest, which must go on keeping time.
    pub fn follow_lease(&self) -> io::Result<Lease> {
        let lease = Lease::read(&self.lease)?;
        if self.is_paused.replace(lease.is_paused) || lease.is_paused {
            let signal =
                if lease.is_paused { rustix::process::Signal::STOP } else { rustix::process::Signal::CONT };
            // Process group 1 means every other process. It fails only if there is none.
            let _ = kill_process_group(Pid::INIT, signal);
        }
        Ok(lease)
    }

    pub fn start_main(&self, command: &[String]) -> Result<Process, RpcError> {
        self.start(&Program::of(command), Wiring::Main)
    }

    pub fn start(&self, program: &Program, wiring: Wiring) -> Result<Process, RpcError> {
        if self.is_paused.get() {
            return Err(RpcError::new(RpcCode::FailedPrecondition, "the sandbox is paused: resume it first"));
        }
        let folder = Path::new(HOME).join(program.cwd.as_deref().unwrap_or_default());
        if !folder.is_dir() && program.cwd.is_some() {
            return Err(RpcError::new(RpcCode::InvalidArgument, format!("cwd: {folder:?} is not a folder")));
        }
        let failed = |error: io::Error| {
            let code = match error.kind() {
                ErrorKind::NotFound => RpcCode::NotFound,
                ErrorKind::WouldBlock | ErrorKind::OutOfMemory => RpcCode::ResourceExhausted,
                _ => RpcCode::PermissionDenied,
            };
            RpcError::new(code, format!("cannot run {:?}: {error}", program.cmd))
        };
        let (stdout, stdout_for_child) = io::pipe().map_err(failed)?;
        let (stderr, stderr_for_child) = match wiring {
            Wiring::Main => (None, stdout_for_child.try_clone().map_err(failed)?),
            _ => io::pipe().map(|(reader, writer)| (Some(reader), writer)).map_err(failed)?,
        };
        let child = Command::new(&program.cmd)
            .args(&program.args)
            .env_clear()
            .envs(BASE_ENV)
            .envs(self.env.iter().chain(&program.envs))
            .current_dir(if folder.is_dir() { &folder } else { Path::new("/") })
            .process_group(0)
            .stdin(if wiring == Wiring::WithInput { Stdio::piped() } else { Stdio::null() })
            .stdout(stdout_for_child)
            .stderr(stderr_for_child)
            .spawn()
            .map_err(failed)?;
        let pid = child.id();
        // When memory runs out the kernel should pick a command, and not the guest. It is only a hint.
        let _ = std::fs::write(format!("/proc/{pid}/oom_score_adj"), "1000");

        let stdin =
            child.stdin.map(|stdin| pipe::Sender::from_owned_fd(stdin.into())).transpose().map_err(failed)?;
        let output = |fd: Option<OwnedFd>| fd.map(pipe::Receiver::from_owned_fd).transpose().map_err(failed);
        let outputs = [output(Some(stdout.into()))?, output(stderr.map(Into::into))?];
        let (exit, exited) = oneshot::channel();
        self.running
            .borrow_mut()
            .insert(pid, Entry { stdin: stdin.map(|stdin| Rc::new(Mutex::new(stdin))), exit });
        Ok(Process { pid, outputs, exit: exited })
    }

    /// Returns once the process has room for all of `bytes`.
    pub async fn write_stdin(&self, pid: u32, bytes: &[u8]) -> Result<(), RpcError> {
        let closed =
            || RpcError::new(RpcCode::FailedPrecondition, format!("process {pid} reads no more input"));
        let stdin =
            self.running.borrow().get(&pid).ok_or_else(|| unknown(pid))?.stdin.clone().ok_or_else(closed)?;
        stdin.lock().await.write_all(bytes).await.map_err(|_| closed())
    }

    pub fn close_stdin(&self, pid: u32) -> Result<(), RpcError> {
        self.running.borrow_mut().get_mut(&pid).ok_or_else(|| unknown(pid))?.stdin = None;
        Ok(())
    }

    /// Signals the command's whole process group, as a terminal does.
    pub fn signal(&self, pid: u32, signal: Signal) -> Result<(), RpcError> {
        let group = Pid::from_raw(pid.cast_signed()).filter(|_| self.running.borrow().contains_key(&pid));
        let target = group.zip(rustix::process::Signal::from_named_raw(signal as i32));
        target.and_then(|(group, signal)| kill_process_group(group, signal).ok()).ok_or_else(|| unknown(pid))
    }

    /// Call it after each SIGCHLD.
    pub fn reap(&self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if let Some(entry) = self.running.borrow_mut().remove(&pid.as_raw_pid().cast_unsigned()) {
                let _ = entry.exit.send(end_of(status));
            }
        }
    }
}

fn end_of(status: WaitStatus) -> End {
    match (status.terminating_signal(), status.exit_status().unwrap_or_default()) {
        (Some(signal), _) => End {
            exit_code: 128 + signal,
            exited: false,
            status: format!("killed by signal {signal}"),
            error: None,
        },
        (None, exit_code) => {
            End { exit_code, exited: true, status: format!("exit status {exit_code}"), error: None }
        }
    }
}

const OUTPUTS: [fn(Blob) -> Output; 2] = [Output::Stdout, Output::Stderr];

impl Process {
    /// Gives all output to `sink`, and then the exit. While `sink` is slow, so is the process.
    pub async fn follow(mut self, mut sink: impl AsyncFnMut(Output)) -> End {
        let end = loop {
            tokio::select! {
                output = next_output(&mut self.outputs) => if let Some(output) = output { sink(output).await },
                end = &mut self.exit => break end.unwrap_or_default(),
            }
        };
        // Output may still be on its way through a helper, such as `tee`.
        let linger_until = Instant::now() + LINGER;
        while self.outputs.iter().any(Option::is_some) && Instant::now() < linger_until {
            if let Ok(Some(output)) = timeout_at(linger_until, next_output(&mut self.outputs)).await {
                sink(output).await;
            }
        }
        // A child in the background may hold the pipes open, so take only what is in them now.
        for (pipe, output) in self.outputs.into_iter().zip(OUTPUTS) {
            let Some(mut pipe) = pipe else { continue };
            let unread = rustix::io::ioctl_fionread(&pipe).unwrap_or(0);
            let mut rest = (&mut pipe).take(unread);
            let mut bytes = Vec::with_capacity(READ_BYTES);
            while rest.read_buf(&mut bytes).await.unwrap_or(0) > 0 {
                sink(output(Blob(std::mem::replace(&mut bytes, Vec::with_capacity(READ_BYTES))))).await;
            }
            // Closing the pipe would end that child with SIGPIPE.
            tokio::task::spawn_local(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
        }
        end
    }
}

/// None when one of the pipes has just ended. Never returns once both have.
async fn next_output([stdout, stderr]: &mut [Option<pipe::Receiver>; 2]) -> Option<Output> {
    tokio::select! {
        bytes = read(stdout) => bytes.map(Output::Stdout),
        bytes = read(stderr) => bytes.map(Output::Stderr),
    }
}

async fn read(pipe: &mut Option<pipe::Receiver>) -> Option<Blob> {
    let Some(open) = pipe else { return std::future::pending().await };
    let mut bytes = Vec::with_capacity(READ_BYTES);
    if open.read_buf(&mut bytes).await.unwrap_or(0) == 0 {
        *pipe = None;
        return None;
    }
    Some(Blob(bytes))
}
