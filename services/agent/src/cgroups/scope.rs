//! Asks systemd for a cgroup of this process's own, as `systemd-run --scope -p Delegate=yes` does for a new one.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};
use backon::BlockingRetryable;
use sandfleet_bus::internal::retry_policy;
use sandfleet_events::Uid;

const MOVE_TIMEOUT: Duration = Duration::from_secs(5);
const MOVE_RETRY_DELAY: Duration = Duration::from_millis(10);

/// A process that left its service would no longer be stopped with it.
pub(super) fn may_leave(own: &Path) -> bool {
    let is_unit =
        |part: &&OsStr| [".scope", ".service"].iter().any(|kind| part.to_string_lossy().ends_with(kind));
    own.iter().rev().find(is_unit).is_some_and(|unit| unit.to_string_lossy().ends_with(".scope"))
}

/// Returns once `membership`, which reads as `/proc/self/cgroup` does, names the new scope.
pub(super) fn enter(busctl: &Path, is_root: bool, membership: impl Fn() -> String) -> anyhow::Result<()> {
    let name = format!("sandfleet-{}.scope", Uid(rand::random()));
    let mut call = Command::new(busctl);
    call.args([if is_root { "--system" } else { "--user" }, "--timeout=5", "call"]);
    call.args(["org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"]);
    call.args(["StartTransientUnit", "ssa(sv)a(sa(sv))", &name, "fail"]);
    // Four properties, and no other units.
    call.args(["4", "PIDs", "au", "1", &std::process::id().to_string(), "Delegate", "b", "true"]);
    call.args(["TasksMax", "t", &u64::MAX.to_string(), "CollectMode", "s", "inactive-or-failed", "0"]);
    let answer = call.stdin(Stdio::null()).output().context("cannot run busctl")?;
    ensure!(answer.status.success(), "{}", String::from_utf8_lossy(&answer.stderr).trim());

    // systemd answers once it has queued the job.
    let has_moved = || {
        ensure!(membership().contains(&name), "it did not move this process to {name} in {MOVE_TIMEOUT:?}");
        Ok(())
    };
    has_moved
        .retry(retry_policy(MOVE_RETRY_DELAY, MOVE_RETRY_DELAY).with_total_delay(Some(MOVE_TIMEOUT)))
        .call()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_a_process_of_a_session_or_a_terminal_leaves_its_cgroup() {
        let leaves = |own| may_leave(Path::new(own));
        assert!(leaves("/m/user.slice/user-1000.slice/session-3.scope"));
        assert!(leaves("/m/user.slice/user@1000.service/app.slice/vte-spawn-1.scope"));
        assert!(!leaves("/m/system.slice/agent.service") && !leaves("/m/system.slice/agent.service/child"));
        assert!(!leaves("/m"));
    }

    #[test]
    fn systemd_is_asked_for_a_delegated_scope_and_its_refusal_is_passed_on() {
        let folder = tempfile::tempdir().unwrap();
        let (asked, busctl) = (folder.path().join("asked"), folder.path().join("busctl"));
        let script = format!("#!/bin/sh\necho \"$@\" >{}\n", asked.display());
        // A child writes the script, since one that this process had open for writing might not run.
        let mut write = Command::new("sh");
        write.args(["-c", "printf %s \"$1\" >\"$0\"; chmod +x \"$0\""]).arg(&busctl).arg(script);
        assert!(write.status().unwrap().success());
        let read = || fs::read_to_string(&asked).unwrap();
        enter(&busctl, false, read).unwrap();
        let properties = format!("fail 4 PIDs au 1 {} Delegate b true", std::process::id());
        assert!(read().starts_with("--user") && read().contains(&properties), "{}", read());

        let refusing = folder.path().join("false");
        symlink(which::which("false").unwrap(), &refusing).unwrap();
        assert!(enter(&refusing, true, String::new).is_err());
    }
}
