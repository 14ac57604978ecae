//! Starts one program, as its user, on pipes or on a terminal.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::rc::Rc;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Gid, Uid};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use sandfleet_guest_protocol::{Program, RpcCode, RpcError, Size};

use super::output::{Kind, Source};
use crate::descriptor::Descriptor;
use crate::users::{User, is_root};

const BASE_ENV: [(&str, &str); 2] = [("PATH", sandfleet_guest_protocol::DEFAULT_PATH), ("LANG", "C.UTF-8")];
const TERMINAL_TYPE: &str = "xterm-256color";
const USUAL_SIZE: Size = Size { cols: 80, rows: 24 };

#[derive(Clone, Copy, PartialEq)]
pub(super) enum StdioMode {
    /// No input, and both outputs on one pipe, which keeps their order.
    Main,
    WithInput,
    WithoutInput,
    Terminal(Size),
}

/// The guest's side of a process's pipes or terminal.
pub(super) struct Ends {
    pub input: Option<Rc<Descriptor>>,
    pub sources: [Option<Source>; 2],
}

pub(super) fn spawn(
    program: &Program,
    env: &BTreeMap<String, String>,
    user: &User,
    mode: StdioMode,
) -> Result<(u32, Ends), RpcError> {
    let failed = |error: io::Error| {
        let code = match error.raw_os_error() {
            Some(libc::ENOENT) => RpcCode::NotFound,
            Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE | libc::ENOSPC) => {
                RpcCode::ResourceExhausted
            }
            _ => RpcCode::PermissionDenied,
        };
        let is_there = || {
            program.cmd.contains('/')
                && starting_folder(program, user).is_ok_and(|folder| folder.join(&program.cmd).exists())
        };
        let hint = match error.raw_os_error() {
            Some(libc::EAGAIN) => ". The sandbox is at its limit of processes and threads: end some",
            Some(libc::ENOENT) if is_there() => {
                ". It is there, and its interpreter is not: check its #! line, also for CRLF"
            }
            _ => "",
        };
        RpcError::new(code, format!("cannot run {:?}: {error}{hint}", program.cmd))
    };
    let has_terminal = matches!(mode, StdioMode::Terminal(_));
    let mut command = crate::own_program::command_for(&program.cmd);
    command
        .args(&program.args)
        .env_clear()
        .envs(BASE_ENV)
        .envs(has_terminal.then_some(("TERM", TERMINAL_TYPE)))
        .env("HOME", &user.home)
        .env("USER", &user.name)
        .envs(env.iter().chain(&program.envs))
        .current_dir(starting_folder(program, user)?);
    let ends = match mode {
        StdioMode::Terminal(size) => attach_terminal(&mut command, size, user).map_err(|error| {
            RpcError::new(RpcCode::FailedPrecondition, format!("cannot open a terminal: {error}"))
        })?,
        _ => attach_pipes(&mut command, mode, user).map_err(failed)?,
    };
    prepare_child(&mut command, user, has_terminal);
    let pid = command.spawn().map_err(failed)?.id();
    offer_to_oom_killer(pid);
    Ok((pid, ends))
}

/// When memory runs out the kernel should pick a command, and not the guest. This is only a hint. A child that the
/// command has forked by now has not inherited it, and would outlast the main command however much it took.
fn offer_to_oom_killer(pid: u32) {
    const MOST_PROCESSES: usize = 64;
    let mut pids = vec![pid.to_string()];
    for _ in 0..MOST_PROCESSES {
        let Some(pid) = pids.pop() else { return };
        let _ = std::fs::write(format!("/proc/{pid}/oom_score_adj"), "1000");
        let children =
            std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
        pids.extend(children.split_whitespace().map(str::to_owned));
    }
}

fn starting_folder(program: &Program, user: &User) -> Result<PathBuf, RpcError> {
    let asked = program.cwd.as_deref().unwrap_or_default();
    match user.resolve(asked) {
        folder if folder.is_dir() => Ok(folder),
        _ if asked.is_empty() => Ok("/".into()),
        folder => Err(RpcError::invalid(format!("cwd: {folder:?} is not a folder: make it first"))),
    }
}

fn attach_pipes(command: &mut Command, mode: StdioMode, user: &User) -> io::Result<Ends> {
    let pipe = || io::pipe().inspect(|(reader, _)| give_to(reader, user));
    let output = |kind| {
        let (reader, writer) = pipe()?;
        io::Result::Ok((Some(Source { descriptor: Rc::new(Descriptor::new(reader)?), kind }), writer))
    };
    let (stdout, stdout_for_child) = output(Kind::Stdout)?;
    let (stderr, stderr_for_child) = match mode {
        StdioMode::Main => (None, stdout_for_child.try_clone()?),
        _ => output(Kind::Stderr)?,
    };
    let (input, stdin_for_child) = match mode {
        StdioMode::WithInput => {
            let (reader, writer) = pipe()?;
            (Some(Rc::new(Descriptor::new(writer)?)), reader.into())
        }
        _ => (None, Stdio::null()),
    };
    command.stdin(stdin_for_child).stdout(stdout_for_child).stderr(stderr_for_child).process_group(0);
    Ok(Ends { input, sources: [stdout, stderr] })
}

fn attach_terminal(command: &mut Command, size: Size, user: &User) -> io::Result<Ends> {
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    unlockpt(&master)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let slave: OwnedFd = rustix::fs::open(ptsname(&master, Vec::new())?, flags, Mode::empty())?;
    resize(&master, size)?;
    // So that erasing takes a whole character. The terminal works without it.
    if let Ok(mut settings) = tcgetattr(&slave) {
        settings.input_modes |= InputModes::IUTF8;
        let _ = tcsetattr(&slave, OptionalActions::Now, &settings);
    }
    give_to(&slave, user);
    command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave);
    let master = Rc::new(Descriptor::new(master)?);
    Ok(Ends {
        input: Some(Rc::clone(&master)),
        sources: [Some(Source { descriptor: master, kind: Kind::Terminal }), None],
    })
}

/// Only the owner of a pipe or a terminal can open it again, as `/dev/stdout` for one. Not every kernel lets the owner change.
fn give_to(end: impl AsFd, user: &User) {
    if is_root() {
        let _ = std::os::unix::fs::fchown(end, Some(user.uid), None);
    }
}

pub(super) fn resize(terminal: impl AsFd, size: Size) -> io::Result<()> {
    let size = if size.cols == 0 || size.rows == 0 { USUAL_SIZE } else { size };
    Ok(tcsetwinsize(terminal, Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 })?)
}

#[expect(unsafe_code, reason = "only code between fork and exec can take a terminal and set groups")]
fn prepare_child(command: &mut Command, user: &User, has_terminal: bool) {
    let groups: Vec<_> = user.groups.iter().map(|&gid| Gid::from_raw(gid)).collect();
    let identity = is_root().then(|| (Uid::from_raw(user.uid), Gid::from_raw(user.gid)));
    if identity.is_none() && !has_terminal {
        // With nothing to prepare, the standard library has a faster way than fork.
        return;
    }
    let prepare = move || {
        if has_terminal {
            rustix::process::setsid()?;
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        if let Some((uid, gid)) = identity {
            // A namespace with one user forbids it, and there root has no other groups to shed.
            set_thread_groups(&groups).or_else(|error| if uid.is_root() { Ok(()) } else { Err(error) })?;
            set_thread_gid(gid)?;
            set_thread_uid(uid)?;
        }
        Ok(())
    };
    // SAFETY: `prepare` makes only system calls. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
}
