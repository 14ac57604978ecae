//! How a worker and its bindings are shown.

use sandfleet_agent::DRIVER_LABEL;
use sandfleet_events::{Binding, Worker};

use crate::output::{Shown, or_empty, relative};

fn health(worker: &Worker) -> String {
    match &worker.status {
        status if status.instance.is_none() => "never heard".to_owned(),
        status if status.lost => "lost".to_owned(),
        status if !status.ready => "not ready".to_owned(),
        status => status
            .set_aside_until
            .map_or("ready".to_owned(), |until| format!("set aside, back {}", relative(until))),
    }
}

impl Shown for Worker {
    const COLUMNS: &[&str] =
        &["id", "pool", "state", "health", "epoch", "driver", "sandboxes", "cpu_millis", "memory_mib"];

    fn row(&self) -> Vec<String> {
        let used = self.status.allocated;
        let all = self.status.capacity;
        vec![
            self.id.to_string(),
            self.pool.to_string(),
            self.status.state.to_string(),
            health(self),
            self.epoch.to_string(),
            or_empty(self.status.labels.get(DRIVER_LABEL)),
            format!("{}/{}", used.slots, all.slots),
            format!("{}/{}", used.cpu_millis, all.cpu_millis),
            format!("{}/{}", used.memory_mib, all.memory_mib),
        ]
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let more = [
            ("cordoned by", or_empty(self.status.cordoned_by)),
            ("drain ends", or_empty(self.status.drain_deadline.map(relative))),
            ("drain", or_empty(self.status.message.as_ref())),
            ("group", or_empty(self.group.as_ref())),
            ("labels", self.labels.to_string()),
            ("agent's labels", self.status.labels.to_string()),
            ("uid", self.uid.to_string()),
            ("version", self.version.to_string()),
        ];
        Self::COLUMNS.iter().copied().zip(self.row()).chain(more).collect()
    }
}

impl Shown for Binding {
    const COLUMNS: &[&str] = &["id", "tenant", "state", "epoch", "cpu_millis", "memory_mib", "ends"];

    fn row(&self) -> Vec<String> {
        vec![
            self.id.to_string(),
            self.tenant.to_string(),
            self.state.to_string(),
            self.epoch.to_string(),
            self.cpu_millis.to_string(),
            self.memory_mib.to_string(),
            relative(self.deadline),
        ]
    }
}
