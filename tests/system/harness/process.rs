use std::fs::{self, File};
use std::path::PathBuf;

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

use super::{soon, until};

/// Killed when dropped. A failing test prints its output.
pub struct Process {
    command: Command,
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(mut command: Command, log: PathBuf) -> Self {
        let file = File::options().create(true).append(true).open(&log).unwrap();
        command.stdout(file.try_clone().unwrap()).stderr(file).kill_on_drop(true);
        Self { child: command.spawn().unwrap(), command, log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id().unwrap()
    }

    /// `STOP` returns once every thread has stopped, since one could still answer until then.
    pub fn signal(&self, which: Signal) {
        signal(self.pid(), which);
        let is_running = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("stat"))
                .is_ok_and(|stat| !stat.contains(") T ") && !stat.contains(") Z "))
        };
        while which == Signal::STOP
            && fs::read_dir(format!("/proc/{}/task", self.pid()))
                .into_iter()
                .flatten()
                .flatten()
                .any(is_running)
        {
            std::thread::yield_now();
        }
    }

    /// `kill -9`
    pub async fn kill(&mut self) {
        self.child.kill().await.unwrap();
    }

    pub fn start_again(&mut self) {
        self.child = self.command.spawn().unwrap();
    }

    /// As systemd would.
    pub fn start_again_if_it_has_exited(&mut self) {
        if self.child.try_wait().unwrap().is_some() {
            self.start_again();
        }
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        soon("the process exits", self.child.wait()).await.unwrap().code()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub async fn until_it_says(&self, words: &str) {
        until(&format!("{:?} says {words:?}", self.log), async || self.log().contains(words)).await;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let last: Vec<_> = log.lines().rev().take(25).collect();
            eprintln!(
                "--- {}\n{}",
                self.log.display(),
                last.into_iter().rev().collect::<Vec<_>>().join("\n")
            );
        }
    }
}

pub fn signal(pid: u32, which: Signal) {
    let _ = kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), which);
}

/// A zombie counts as dead.
pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// The processes on this machine whose arguments hold `text`.
pub fn processes_with(text: &str) -> Vec<u32> {
    let pids =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(|pid| {
        fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|words| String::from_utf8_lossy(&words).contains(text))
    })
    .collect()
}
