//! The life of an uplink: `sandfleet uplink`, which only an agent starts.
//!
//! An uplink reads its `Config`, makes the device, says that it is ready, and then waits for one more line. If its input
//! ends before that, so does the uplink, having passed nothing. The sandbox's own lists come through `control`.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::path::PathBuf;

use anyhow::Context;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{
    DumpableBehavior, Gid, Pid, PidfdFlags, Uid, geteuid, pidfd_open, set_dumpable_behavior, setsid,
};
use rustix::thread::{set_no_new_privs, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use sandfleet_events::Egress;
use sandfleet_guest_protocol::handover::inherit;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::control::Control;
use super::fleet::FleetList;
use super::proxy::NAMES_FILE;
use super::relay::{Files, Relay};
use super::rules::{Options, Rules};
use super::slirp::{Launcher, Programs, Reach};
use super::traffic::Meter;
use super::{refusals, slots, tap};
use crate::child::say_ready;
use crate::host_users::uplink_user;

/// A socket of datagrams that stands in for the device, if the target `has_link`.
pub(super) const LINK_FD: RawFd = 3;

#[derive(Serialize, Deserialize)]
pub(super) struct Config {
    pub target: Target,
    pub options: Options,
    pub programs: Programs,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Target {
    Sandbox {
        pid: u32,
        has_link: bool,
        cgroup_join_files: Vec<PathBuf>,
        fleet_folder: PathBuf,
        sandbox_folder: PathBuf,
    },
    /// Take every step on an empty namespace, and end.
    Trial,
}

/// Returns when the sandbox has ended. Call it before any thread is started or file is opened.
pub fn run_uplink() -> anyhow::Result<()> {
    let Config { target, options, programs } = receive().context("only an agent starts an uplink")?;
    leave_agent(matches!(target, Target::Sandbox { has_link: true, .. }));
    let launcher = Launcher { programs, dns: options.dns, opens_loopback: options.opens_loopback() };
    let Target::Sandbox { pid, has_link, cgroup_join_files, fleet_folder, sandbox_folder } = target else {
        let _tap = tap::create(None)?;
        give_up_root()?;
        launcher.start(Reach::Host)?;
        return Ok(say_ready()?);
    };

    let process = Pid::from_raw(pid.try_into()?).context("0 is no process")?;
    let sandbox = pidfd_open(process, PidfdFlags::empty()).context("the sandbox has ended")?;
    let open = |path: &PathBuf| {
        File::options().write(true).open(path).with_context(|| format!("cannot open {}", path.display()))
    };
    let cgroup_join_files: Vec<_> = cgroup_join_files.iter().map(open).collect::<Result<_, _>>()?;
    let fleet =
        FleetList::open(&fleet_folder).with_context(|| format!("cannot open {}", fleet_folder.display()))?;
    let cannot_write = || format!("cannot write in {}", sandbox_folder.display());
    let files = Files {
        fleet,
        meter: Meter::open(&sandbox_folder).with_context(cannot_write)?,
        refusals: slots::open_file(&sandbox_folder.join(refusals::FILE_NAME)).with_context(cannot_write)?,
        names: slots::open_file(&sandbox_folder.join(NAMES_FILE)).with_context(cannot_write)?,
        control: Control::open(&sandbox_folder).with_context(cannot_write)?,
        tap: if has_link { inherit(LINK_FD)? } else { tap::create(Some(pid))? },
    };
    // Joining a cgroup can take milliseconds, so the sandbox starts meanwhile. Its frames wait in the device.
    say_ready()?;
    cgroup_join_files.into_iter().try_for_each(|mut file| file.write_all(b"0"))?;
    give_up_root()?;

    let input = io::stdin();
    let mut watched = [PollFd::new(&sandbox, PollFlags::IN), PollFd::new(&input, PollFlags::IN)];
    retry_on_intr(|| poll(&mut watched, None))?;
    if watched[0].revents().is_empty() {
        receive::<()>()?;
        let rules = Rules { operator: options, own: Egress::default(), fleet: Vec::new() };
        Relay::new(files, rules, launcher)?.run(&sandbox)?;
    }
    Ok(())
}

/// Keeps Ctrl-C at the agent's terminal away, and closes whatever the agent itself inherited.
#[expect(unsafe_code, reason = "there is no safe way to close descriptors that nothing owns")]
fn leave_agent(keeps_link: bool) {
    // This fails only for an uplink that leads a session already.
    let _ = setsid();
    // SAFETY: the call takes no pointer, and nothing in this process has opened a file yet.
    unsafe { libc::syscall(libc::SYS_close_range, LINK_FD + RawFd::from(keeps_link), u32::MAX, 0) };
}

fn receive<T: DeserializeOwned>() -> anyhow::Result<T> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

fn give_up_root() -> anyhow::Result<()> {
    if geteuid().is_root() {
        let id = uplink_user();
        let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
        set_thread_groups(&[])
            .and_then(|()| set_thread_res_gid(group, group, group))
            .and_then(|()| set_thread_res_uid(user, user, user))
            .with_context(|| format!("cannot become user {id}"))?;
    }
    // The uplink is to hold secrets, which a core dump would write to a disk.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(set_no_new_privs(true)?)
}
