//! `sandfleet tenant`

use clap::Subcommand;
use sandfleet_events::{Tenant, TenantId};

use crate::arguments::Global;
use crate::changes::{Changes, show};
use crate::client::Call;
use crate::everywhere;
use crate::output::{self, Shown};

#[derive(Subcommand)]
pub enum TenantCommand {
    /// List tenants, with what they use of their quotas
    #[command(visible_alias = "ls")]
    List,
    /// Show a tenant's limits and usage
    Get { name: TenantId },
    /// Change some of a tenant's limits, and create it if it is new
    #[command(
        after_help = "Example: sandfleet tenant set acme max_sandboxes=100 max_priority=60 pools=default,ci"
    )]
    Set {
        name: TenantId,
        #[command(flatten)]
        changes: Changes,
    },
    /// Delete a tenant that has no tokens, templates or live sandboxes
    Delete { name: TenantId },
}

pub async fn run(global: &Global, command: TenantCommand) -> anyhow::Result<()> {
    let client = global.client()?;
    let path = |name| format!("tenants/{name}");
    match command {
        TenantCommand::List => everywhere::list::<Tenant>(global, &client, Call::get("tenants")).await,
        TenantCommand::Get { name } => show(global, &client, Call::get(path(name))).await,
        TenantCommand::Set { name, changes } => changes.send(global, &client, &path(name)).await,
        TenantCommand::Delete { name } => {
            show(global, &client, Call::delete(path(name.clone()))).await?;
            output::note(format_args!("tenant {name} is deleted"));
            Ok(())
        }
    }
}

impl Shown for Tenant {
    const COLUMNS: &[&str] =
        &["id", "sandboxes", "cpu_millis", "memory_mib", "checkpoint_mib", "max_priority", "pools"];

    fn row(&self) -> Vec<String> {
        let limits = &self.limits.settings;
        let share = |used: u64, most: Option<u64>| {
            most.map_or_else(|| used.to_string(), |most| format!("{used}/{most}"))
        };
        let pools = limits
            .pools
            .as_ref()
            .map(|pools| pools.iter().map(|pool| pool.as_str()).collect::<Vec<_>>().join(","));
        vec![
            self.id.to_string(),
            share(self.usage.sandboxes, limits.max_sandboxes),
            share(self.usage.cpu_millis, limits.max_cpu_millis),
            share(self.usage.memory_mib, limits.max_memory_mib),
            self.checkpoint_bytes.div_ceil(1 << 20).to_string(),
            limits.max_priority.to_string(),
            pools.unwrap_or_else(|| "any".to_owned()),
        ]
    }
}
