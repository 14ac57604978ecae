//! Starts the image's service as the sandbox boots. Commands and ports wait until it is ready.

use std::time::Duration;

use sandfleet_guest_protocol::Program;
use sandfleet_guest_protocol::handover::Startup;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::Processes;
use super::spawn::StdioMode;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

impl Processes {
    /// A service that fails, or is not ready in time, leaves a sandbox in which its owner can find out why.
    pub async fn start_service(&self, startup: Option<&Startup>) {
        if let Some(startup) = startup {
            let service = spawn_local(self.run_quietly(&startup.command, startup));
            let failing = async {
                if matches!(service.await, Ok(true)) {
                    std::future::pending::<()>().await;
                }
            };
            let checking = async {
                while !startup.ready.is_empty() && !self.run_quietly(&startup.ready, startup).await {
                    sleep(CHECK_INTERVAL).await;
                }
            };
            tokio::select! {
                () = failing => {}
                () = checking => {}
                () = self.pause.run_for(Duration::from_secs(startup.timeout_seconds)) => {}
            }
        }
        let _ = self.service_is_up.set(());
    }

    pub async fn until_service_is_up(&self) {
        self.service_is_up.wait().await;
    }

    /// Starts the command at once, and gives whether it has succeeded.
    fn run_quietly(&self, command: &[String], startup: &Startup) -> impl Future<Output = bool> + use<> {
        let user = self.users.find(startup.user.as_deref());
        let started = user.and_then(|user| self.start(&Program::of(command), &user, StdioMode::Main));
        async move {
            let Ok((process, _)) = started else { return false };
            process.follow(async |_| {}).await.exit_code == 0
        }
    }
}
