//! How a pool and its plan are shown.

use sandfleet_events::{Group, GroupId, Plan, PlannedMachine, Pool, TemplateKey, WarmPool};

use crate::arguments::Global;
use crate::output::{self, Shown, or_empty, relative};

pub fn show_pool(global: &Global, pool: &Pool) -> std::io::Result<()> {
    output::with_rows(global, pool, &Vec::from_iter(pool.settings.groups.clone()))
}

pub fn show_plan(global: &Global, plan: &Plan) -> std::io::Result<()> {
    output::with_rows(global, plan, &plan.machines)
}

fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

impl Shown for Pool {
    const COLUMNS: &[&str] = &["id", "min_machines", "max_machines", "spare_machines", "expanders", "groups"];

    fn row(&self) -> Vec<String> {
        let settings = &self.settings;
        vec![
            self.id.to_string(),
            settings.min_machines.to_string(),
            settings.max_machines.to_string(),
            settings.spare_machines.to_string(),
            joined(&settings.expanders),
            if settings.groups.is_empty() {
                "none, so it is not scaled".to_owned()
            } else {
                joined(settings.groups.keys())
            },
        ]
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let settings = &self.settings;
        let time = |duration| humantime::format_duration(duration).to_string();
        let more = [
            ("max_ttl", or_empty(settings.max_ttl.map(time))),
            ("max_sandboxes_per_machine", or_empty(settings.max_sandboxes_per_machine)),
            ("max_memory_percent", settings.max_memory_percent.to_string()),
            ("plan_interval", time(settings.plan_interval)),
            ("empty_grace", time(settings.empty_grace)),
            ("drain_grace", time(settings.drain_grace)),
            ("boot_timeout", time(settings.boot_timeout)),
            ("max_machine_age", or_empty(settings.max_machine_age.map(time))),
            ("headroom_window", time(settings.headroom_window)),
            ("budget_percent", settings.budget_percent.to_string()),
            ("modify_index", self.modify_index.to_string()),
        ];
        Self::COLUMNS.iter().copied().zip(self.row()).chain(more).collect()
    }
}

impl Shown for (GroupId, Group) {
    const COLUMNS: &[&str] = &[
        "group",
        "cpu_millis",
        "memory_mib",
        "slots",
        "max_machines",
        "price_per_hour",
        "priority",
        "labels",
    ];

    fn row(&self) -> Vec<String> {
        let (name, group) = self;
        vec![
            name.to_string(),
            group.cpu_millis.to_string(),
            group.memory_mib.to_string(),
            group.slots.to_string(),
            or_empty(group.max_machines),
            or_empty(group.price_per_hour),
            group.priority.to_string(),
            group.labels.to_string(),
        ]
    }
}

impl Shown for Plan {
    const COLUMNS: &[&str] =
        &["pool", "desired", "waiting claims", "headroom", "inventory", "to create", "to delete"];

    fn row(&self) -> Vec<String> {
        let count = |count: usize| or_empty((count > 0).then_some(count));
        vec![
            self.pool.to_string(),
            format!("{}: {}", self.desired, self.reason),
            count(self.waiting as usize),
            or_empty((self.headroom.slots > 0).then_some(self.headroom)),
            self.inventory_at.map_or("never reported".to_owned(), relative),
            count(self.create.len()),
            count(self.delete.len()),
        ]
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let warnings = self.warnings.iter().map(|warning| ("warning", warning.clone()));
        let warm = self.warm.iter().map(|WarmPool { template, tenant, wanted, placed, ready, .. }| {
            let key = TemplateKey { name: template.clone(), tenant: tenant.clone() };
            ("warm", format!("{key}: {wanted} wanted, {placed} placed, {ready} ready"))
        });
        Self::COLUMNS.iter().copied().zip(self.row()).chain(warm).chain(warnings).collect()
    }
}

impl Shown for PlannedMachine {
    const COLUMNS: &[&str] = &["machine", "group", "standing", "sandboxes", "reason"];

    fn row(&self) -> Vec<String> {
        let Self { id, group, standing, sandboxes, reason, .. } = self;
        vec![id.to_string(), group.to_string(), standing.to_string(), sandboxes.to_string(), reason.clone()]
    }
}
