//! The options that several commands for templates share.

use clap::Args;
use sandfleet_events::{ApiError, Driver, PoolId, Startup, TemplateChanges, TemplateSettings};
use serde_json::{Value, json};

/// What is left out keeps its value, or in a new template has its default.
#[derive(Args)]
pub struct Settings {
    /// runc, runsc or qemu, or `any` for a worker's first that runs images [default: any]
    #[arg(long, value_parser = driver)]
    driver: Option<Value>,
    /// How many sandboxes to keep started, for claims to take [default: 0]
    #[arg(long, value_name = "COUNT")]
    warm: Option<u32>,
    /// The pool that keeps the warm sandboxes, and runs a build [default: default]
    #[arg(long)]
    pub pool: Option<PoolId>,
    /// The CPU of warm sandboxes, and of claims that name no size [default: 500]
    #[arg(long, value_name = "N")]
    cpu_millis: Option<u32>,
    /// What its sandboxes may use while their worker has CPU to spare [default: --cpu-millis]
    #[arg(long, value_name = "N")]
    cpu_max_millis: Option<u32>,
    /// The memory of warm sandboxes, and of claims that name no size [default: 512]
    #[arg(long, value_name = "N")]
    memory_mib: Option<u32>,
    /// How much a sandbox may write over the image [default: 10240]
    #[arg(long, value_name = "N")]
    disk_mib: Option<u32>,
}

fn driver(word: &str) -> Result<Value, &'static str> {
    match word {
        "any" => Ok(Value::Null),
        _ => word.parse::<Driver>().map(|driver| json!(driver)).map_err(|_| "write runc, runsc, qemu or any"),
    }
}

impl Settings {
    pub fn changes(self) -> Result<TemplateChanges, ApiError> {
        let given = [
            ("driver", self.driver),
            ("warm", self.warm.map(Value::from)),
            ("warm_pool", self.pool.map(|pool| json!(pool))),
            ("cpu_millis", self.cpu_millis.map(Value::from)),
            ("cpu_max_millis", self.cpu_max_millis.map(Value::from)),
            ("memory_mib", self.memory_mib.map(Value::from)),
            ("disk_mib", self.disk_mib.map(Value::from)),
        ];
        let mut changes = TemplateChanges::default();
        changes
            .settings
            .extend(given.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
        changes.settings_over(&TemplateSettings::default()).map(|_| changes)
    }
}

#[derive(Args)]
pub struct Service {
    /// A shell command that starts a service, which is then up in each of the template's sandboxes
    #[arg(long, value_name = "CMD")]
    pub start: Option<String>,
    /// A shell command that is run until it succeeds, which says that the service is up
    #[arg(long, value_name = "CMD", requires = "start")]
    pub ready: Option<String>,
}

impl Service {
    /// An empty `start` takes away the service of the base.
    pub fn startup(self) -> Option<Startup> {
        let in_shell = |script: String| match script.trim().is_empty() {
            true => Vec::new(),
            false => vec!["/bin/sh".to_owned(), "-c".to_owned(), script],
        };
        Some(Startup::new(in_shell(self.start?), self.ready.map(in_shell).unwrap_or_default()))
    }
}
