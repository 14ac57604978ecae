//! The supervisor of a virtual machine, which makes a sandbox in it and starts the guest as that sandbox's PID 1.
//!
//! A booted image is saved while the supervisor waits for its setup, so whatever every sandbox needs is done before.
//! The guest is a fork, which spares each start the loading of the program. It draws its random numbers and its hash
//! seeds itself, so the supervisor must use none before.

mod cgroup;
mod network;
mod paths;
mod root;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::process::{Pid, PidfdFlags, WaitOptions, pidfd_open, setpriority_process, waitpid};
use rustix::stdio::{dup2_stdin, stdin, stdout};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use sandfleet_guest_protocol::handover::{KILLED, LEASE_FILE, OUTCOME_FILE, OUTPUT_FILE, Outcome};
use sandfleet_guest_protocol::machine::{
    HANDOVER_FOLDER, Link, MOUNTS_FILE, MachineSetup, MountOrder, REPORT_FILE, Report, SETUP_FILE,
};
use sandfleet_guest_protocol::to_json;
use serde::de::DeserializeOwned;

use self::cgroup::Cgroup;
use self::paths::{exported, open_in};

const REPORT_INTERVAL: Duration = Duration::from_millis(500);
const OOM_SCORE: &str = "/proc/self/oom_score_adj";

struct Supervisor {
    /// The export is out of reach from the sandbox's root.
    handover: File,
    report_file: File,
    report: Report,
    cgroup: Cgroup,
    link: Option<Link>,
}

fn cannot<E: Into<io::Error>>(deed: &str) -> impl Fn(E) -> io::Error {
    move |error| io::Error::other(format!("cannot {deed}: {}", error.into()))
}

/// Gives the guest its lease, output and outcome. In the supervisor it gives none, once the guest has ended.
pub(crate) fn run() -> io::Result<Option<[File; 3]>> {
    fs::write(OOM_SCORE, "-1000")?;
    root::prepare().map_err(cannot("prepare the machine"))?;
    network::prepare().map_err(cannot("prepare the network"))?;
    let cgroup = Cgroup::create().map_err(cannot("make the sandbox's cgroup"))?;
    let handover = File::open(exported(HANDOVER_FOLDER))?;
    let report_file = open_in(&handover, REPORT_FILE, OFlags::WRONLY)?;
    let report = Report { is_booted: true, ..Report::default() };
    let mut supervisor = Supervisor { handover, report_file, report, cgroup, link: None };

    let setup = supervisor.until_setup()?;
    supervisor.cgroup.limit(&setup).map_err(cannot("set the sandbox's limits"))?;
    supervisor.set_link(setup.network)?;
    root::enter(&setup).map_err(cannot("mount the sandbox's root"))?;
    match fork_into_pid_namespace()? {
        Some(guest) => supervisor.supervise(guest).map(|()| None),
        None => supervisor.become_guest().map(Some).map_err(cannot("start the guest")),
    }
}

#[expect(unsafe_code, reason = "there is no safe unshare or fork")]
fn fork_into_pid_namespace() -> io::Result<Option<Pid>> {
    // SAFETY: this flag leaves descriptors as they are.
    unsafe { unshare_unsafe(UnshareFlags::NEWPID) }?;
    // SAFETY: the supervisor has one thread.
    let child = unsafe { libc::fork() };
    if child < 0 { Err(io::Error::last_os_error()) } else { Ok(Pid::from_raw(child)) }
}

/// Waits for one, unless some have come.
fn take_resets() -> io::Result<()> {
    match rustix::io::read(stdin(), &mut [0; 64])? {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}

impl Supervisor {
    fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let file = io::BufReader::new(open_in(&self.handover, name, OFlags::RDONLY).ok()?);
        serde_json::Deserializer::from_reader(file).into_iter().next()?.ok()
    }

    fn write_report(&self) -> io::Result<()> {
        self.report_file.write_all_at(&to_json(&self.report), 0)
    }

    fn until_setup(&self) -> io::Result<MachineSetup> {
        loop {
            take_resets()?;
            if let Some(setup) = self.read(SETUP_FILE) {
                return Ok(setup);
            }
            self.write_report()?;
        }
    }

    fn set_link(&mut self, link: Option<Link>) -> io::Result<()> {
        if self.link != link {
            self.link = link;
            network::set_link(link).map_err(cannot("set the network up"))?;
        }
        Ok(())
    }

    fn become_guest(self) -> io::Result<[File; 3]> {
        self.cgroup.join()?;
        root::mount_own_views()?;
        fs::write(OOM_SCORE, "0")?;
        setpriority_process(None, 0)?;
        rustix::process::setsid()?;
        dup2_stdin(stdout())?;
        let open = |name, access| open_in(&self.handover, name, access);
        Ok([
            open(LEASE_FILE, OFlags::RDONLY)?,
            open(OUTPUT_FILE, OFlags::RDWR)?,
            open(OUTCOME_FILE, OFlags::RDWR)?,
        ])
    }

    fn supervise(&mut self, guest: Pid) -> io::Result<()> {
        let (pidfd, resets) = (pidfd_open(guest, PidfdFlags::empty())?, stdin());
        let interval = Timespec::try_from(REPORT_INTERVAL).map_err(io::Error::other)?;
        // The reset that brought the setup may stand for a later one too.
        self.follow_mount_order();
        let mut written = Report::default();
        loop {
            if self.report != written && self.write_report().is_ok() {
                written = self.report.clone();
            }
            let mut awaited = [PollFd::new(&pidfd, PollFlags::IN), PollFd::new(&resets, PollFlags::IN)];
            let _ = poll(&mut awaited, Some(&interval));
            let [has_ended, is_reset] = awaited.map(|fd| !fd.revents().is_empty());
            if is_reset {
                take_resets()?;
                // Root may have taken the device for itself, which is no reason to end its sandbox.
                let _ = self.read::<MachineSetup>(SETUP_FILE).map(|setup| self.set_link(setup.network));
                self.follow_mount_order();
                // After a restore the file is a new one.
                written = Report::default();
            }
            self.cgroup.measure(&mut self.report);
            if has_ended {
                return self.write_report().and_then(|()| self.note_end_of(guest));
            }
        }
    }

    fn follow_mount_order(&mut self) {
        if let Some(MountOrder { id, plan }) = self.read(MOUNTS_FILE)
            && id != self.report.mount_order
        {
            self.report.mount_order = id;
            self.report.mount_error =
                crate::mounter::carry_out(plan).err().map(|it| format!("{:.400}", it.to_string()));
        }
    }

    /// `reboot` and `poweroff` end the first process of their namespace with these signals.
    fn note_end_of(&self, guest: Pid) -> io::Result<()> {
        let signal =
            waitpid(Some(guest), WaitOptions::empty())?.and_then(|(_, status)| status.terminating_signal());
        if !matches!(signal, Some(libc::SIGHUP | libc::SIGINT)) {
            return Ok(());
        }
        let outcome =
            Outcome::Exited { exit_code: KILLED, message: Some("it was shut down from inside".to_owned()) };
        open_in(&self.handover, OUTCOME_FILE, OFlags::WRONLY)?.write_all(&to_json(&outcome))
    }
}
