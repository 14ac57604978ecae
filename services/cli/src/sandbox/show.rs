//! How a sandbox is shown.

use std::time::Duration;

use sandfleet_events::{ReleasedCount, Sandbox, SandboxState, SandboxUsage, Timestamp};

use crate::ending::why;
use crate::output::{Shown, or_empty, relative};

/// What stands for the sandbox's `worker`.
fn or_hibernated(sandbox: &Sandbox, worker: String) -> String {
    let is_hibernated = sandbox.status.state == SandboxState::Paused && sandbox.status.worker.is_none();
    if is_hibernated { "(hibernated)".to_owned() } else { worker }
}

impl Shown for Sandbox {
    const COLUMNS: &[&str] = &["id", "tenant", "state", "worker", "created", "ends", "saved", "moves", "why"];

    fn row(&self) -> Vec<String> {
        vec![
            self.id.to_string(),
            self.tenant.to_string(),
            self.status.state.to_string(),
            or_hibernated(self, or_empty(self.status.worker.as_ref())),
            relative(self.created_at),
            or_empty(self.status.ended_at.or(self.status.deadline).map(relative)),
            or_empty(self.status.saved),
            self.status.moves.to_string(),
            why(self),
        ]
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let spec = &self.spec;
        let status = &self.status;
        let time =
            |time: Option<Timestamp>| or_empty(time.map(|time| format!("{time} ({})", relative(time))));
        let worker =
            status.worker.as_ref().zip(status.epoch).map(|(id, epoch)| format!("{id}, epoch {epoch}"));
        let idle_time = spec.idle_pause_seconds.map(|seconds| Duration::from_secs(seconds.into()));
        let volumes = spec.volumes.iter().map(|mount| {
            format!("{}:{}{}", mount.name, mount.path, if mount.read_only { ":ro" } else { "" })
        });
        vec![
            ("id", self.id.to_string()),
            ("region", or_empty(self.region.as_ref())),
            ("state", status.state.to_string()),
            ("why", why(self)),
            ("worker", or_hibernated(self, or_empty(worker))),
            ("saved", or_empty(status.saved)),
            ("moves", or_empty(Some(status.moves).filter(|&moves| moves > 0))),
            ("created", time(Some(self.created_at))),
            ("deadline", time(status.deadline.filter(|_| status.state.is_live()))),
            ("ended", time(status.ended_at)),
            ("size", spec.size().to_string()),
            (
                "bursts to",
                or_empty(spec.cpu_max_millis.map(|millis| format!("{} CPU", f64::from(millis) / 1000.0))),
            ),
            ("template", or_empty(spec.template.as_ref())),
            ("pulled from", or_empty(spec.image.as_ref())),
            ("image", or_empty(spec.pin.as_ref().map(|pin| pin.image))),
            ("network", spec.network.to_string()),
            ("egress", or_empty(spec.egress.as_deref().map(crate::egress::summary))),
            ("ports", or_empty(spec.has_public_ports().then_some("public"))),
            ("port host", or_empty(spec.ingress.as_ref().and_then(|ingress| ingress.host.as_ref()))),
            ("volumes", volumes.collect::<Vec<_>>().join(",")),
            ("idle pause", or_empty(idle_time.map(humantime::format_duration))),
            ("movable", or_empty((!spec.movable).then_some("no"))),
            ("pool", spec.pool.to_string()),
            ("priority", spec.priority.to_string()),
            ("selector", spec.selector.to_string()),
            ("labels", spec.labels.to_string()),
            ("env", spec.env.expose().keys().cloned().collect::<Vec<_>>().join(",")),
            ("command", spec.command.join(" ")),
            ("tenant", self.tenant.to_string()),
            ("uid", self.uid.to_string()),
        ]
    }
}

impl Shown for ReleasedCount {
    const COLUMNS: &[&str] = &["released"];

    fn row(&self) -> Vec<String> {
        vec![self.released.to_string()]
    }
}

impl Shown for SandboxUsage {
    const COLUMNS: &[&str] = &["cpu", "memory", "disk", "tasks"];

    fn row(&self) -> Vec<String> {
        let share = |used: u64, limit: u64| format!("{} of {} MiB", used >> 20, limit >> 20);
        vec![
            format!("{} millis", self.cpu_millis),
            share(self.memory_bytes, self.memory_limit_bytes),
            share(self.disk_bytes, self.disk_limit_bytes),
            self.tasks.to_string(),
        ]
    }
}
