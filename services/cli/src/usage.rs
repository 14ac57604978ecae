//! `sandfleet usage`

use std::io::{IsTerminal, Write};

use anyhow::ensure;
use clap::Args;
use sandfleet_events::{Timestamp, UsageGap, UsageGroup, UsageRow, UsageSummary};

use crate::arguments::Global;
use crate::client::Call;
use crate::output::{self, Shown};

#[derive(Args)]
#[command(
    after_help = "Example: sandfleet usage --from 2030-01-01T00:00:00Z --by label.team --csv > usage.csv"
)]
pub struct Options {
    /// In RFC 3339 [default: all that is known]
    #[arg(long, value_name = "TIME")]
    from: Option<Timestamp>,
    /// In RFC 3339 [default: now]
    #[arg(long, value_name = "TIME")]
    to: Option<Timestamp>,
    /// tenant, template or label.KEY
    #[arg(long, default_value_t, value_name = "WHAT")]
    by: UsageGroup,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

pub async fn run(global: &Global, Options { from, to, by, csv }: Options) -> anyhow::Result<()> {
    ensure!(!(csv && global.json), "--csv and --json are two forms of the output: give one");
    let call = Call::get("usage").with("from", from).with("to", to).with("by", [by]);
    let summary: UsageSummary = global.client()?.call(&call).await?;
    if let Some(gaps) = describe_gaps(&summary.gaps) {
        output::note(format_args!("these figures are incomplete: usage is not known {gaps}"));
    }
    show(global, &summary, csv)
}

/// None if there are none.
pub fn describe_gaps(gaps: &[UsageGap]) -> Option<String> {
    let each = gaps.iter().map(|gap| match gap.from {
        Some(from) => format!("from {from} to {}, between a backup and its restore", gap.to),
        None => format!("before {}, which an earlier release trimmed or backed up", gap.to),
    });
    (!gaps.is_empty()).then(|| each.collect::<Vec<_>>().join(", and "))
}

pub fn show(global: &Global, summary: &UsageSummary, as_csv: bool) -> anyhow::Result<()> {
    if summary.is_abridged {
        output::note(
            "there were more keys than are kept, so some of their usage is in the row that has no key",
        );
    }
    let mut stdout = std::io::stdout();
    Ok(match as_csv {
        true if stdout.is_terminal() => {
            write!(stdout, "{}", output::escaped(&summary.to_csv().replace("\r\n", "\n"), &['\n']))
        }
        true => stdout.write_all(summary.to_csv().as_bytes()),
        false if global.json => output::json(summary),
        false => output::rows(&summary.items),
    }?)
}

impl Shown for UsageRow {
    const COLUMNS: &[&str] = UsageSummary::COLUMNS;

    fn row(&self) -> Vec<String> {
        let key = self.key.clone().unwrap_or_else(|| "(none)".to_owned());
        [key].into_iter().chain(self.used.columns().map(|figure| format!("{figure:.3}"))).collect()
    }
}
