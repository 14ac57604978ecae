//! `sandfleet region`

use clap::Subcommand;
use sandfleet_events::{Page, Region, RegionId};

use crate::arguments::Global;
use crate::client::Call;
use crate::everywhere::{check_results, show_results};
use crate::output::{self, Shown, or_empty, relative};

#[derive(Subcommand)]
pub enum RegionCommand {
    /// List the regions, with the reach of each and the lag of its copy
    #[command(visible_alias = "ls")]
    List,
    /// Delete the hub's copy of a region's log, and this region's. With --region '*', every copy
    #[command(after_help = "Use it for a region that is gone for good, or has begun a new log.\n\
                            A copy may be all that is left of a log: `sandfleet audit export` saves it.")]
    Forget { name: RegionId },
}

pub async fn run(global: &Global, command: RegionCommand) -> anyhow::Result<()> {
    let client = global.client()?;
    let call = match command {
        RegionCommand::List if global.is_everywhere() => return list_from_each(global).await,
        RegionCommand::List => Call::get("regions"),
        RegionCommand::Forget { name } => {
            output::note(format_args!(
                "deleting the copies of region {name}. If it lives, they are made again"
            ));
            Call::delete(format_args!("regions/{name}"))
        }
    };
    if global.is_everywhere() {
        return show_results(global, &client.call(&call).await?);
    }
    Ok(output::list::<Region>(global, &client.call(&call).await?)?)
}

async fn list_from_each(global: &Global) -> anyhow::Result<()> {
    let results: sandfleet_events::RegionResults = global.client()?.call(&Call::get("regions")).await?;
    if global.json {
        return show_results(global, &results);
    }
    let mut rows =
        vec![["seen from"].iter().chain(Region::COLUMNS).map(|name| name.to_uppercase()).collect()];
    for (from, page) in results.items.iter().filter_map(|item| Some((&item.region, item.result.clone()?))) {
        let regions = serde_json::from_value::<Page<Region>>(page)?.items;
        rows.extend(regions.iter().map(|region| [vec![from.to_string()], region.row()].concat()));
    }
    output::table(rows)?;
    check_results(&results)
}

impl Shown for Region {
    const COLUMNS: &[&str] = &["name", "reach", "leader", "index", "lag", "heard", "trouble"];

    fn row(&self) -> Vec<String> {
        let reach = match (self.local, self.reachable) {
            (true, _) => "local",
            (false, true) => "reachable",
            (false, false) => "unreachable",
        };
        vec![
            self.name.to_string(),
            reach.to_owned(),
            or_empty(self.leader.as_ref()),
            self.index.to_string(),
            or_empty((!self.local).then(|| format!("{} events, {:.1}s", self.lag_events, self.lag_seconds))),
            or_empty(self.last_heard_at.filter(|_| !self.local).map(relative)),
            or_empty(self.message.as_ref()),
        ]
    }
}
