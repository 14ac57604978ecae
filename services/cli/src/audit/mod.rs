//! `sandfleet audit`

mod archive;
mod chain;
mod source;

use std::io::BufWriter;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use sandfleet_events::{
    Digest, PoolId, SandboxId, SandboxKey, Timestamp, UsageGap, UsageGroup, WorkerId, excerpt,
};
use sandfleet_model::UsageScope;
use sandfleet_replay::audit::{
    Counter, Explainer, Exporter, Moment, Rewinder, Step, Subject, TenantUsage, TraceWriter, UsageMeter,
    Verdict, Verifier,
};
use serde_json::json;

use crate::arguments::Global;
use crate::output::{self, Shown, or_empty};
use crate::{events, operator, usage};
use source::{Source, THE_END};

#[derive(Args)]
#[command(
    after_help = "An audit reads the log from --nats, with a token of role auditor, or from --file. With S3, it also reads what has been trimmed, through a server."
)]
pub struct Options {
    /// What `audit export` wrote, - for standard input, or a folder with a copy of the log's archive
    #[arg(long, global = true, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Read only what NATS has, and not the archive in S3
    #[arg(long, global = true)]
    no_archive: bool,
    #[command(subcommand)]
    command: AuditCommand,
}

#[derive(Subcommand)]
enum AuditCommand {
    /// Check the hash chain and the invariants, and print the head hash
    Verify {
        /// A head hash from an earlier audit, which the log must still pass through
        #[arg(long, value_name = "HASH")]
        head: Option<Digest>,
    },
    /// Write the log to standard output as JSON Lines, with no env values
    Export {
        /// Write its claims as a trace for `simulate` instead
        #[arg(long)]
        trace: bool,
        /// Only the claims of this pool
        #[arg(long, requires = "trace")]
        pool: Option<PoolId>,
    },
    /// Show the fleet as it was
    State {
        /// An RFC 3339 time, or an event's index [default: the log's end]
        #[arg(long, value_name = "TIME|INDEX")]
        at: Option<Moment>,
    },
    /// Tell a story, with causes and who asked
    #[command(subcommand)]
    Explain(Explained),
    /// Sum CPU and memory hours for each tenant
    Usage {
        /// In RFC 3339 [default: all that is known]
        #[arg(long, value_name = "TIME")]
        from: Option<Timestamp>,
        /// In RFC 3339 [default: now, or an export's end]
        #[arg(long, value_name = "TIME")]
        to: Option<Timestamp>,
        /// Give what is known even if a part of the period is not, as after a restore into an empty NATS
        #[arg(long)]
        allow_gaps: bool,
        /// Give the rows of `sandfleet usage` instead, by tenant, template or label.KEY
        #[arg(long, value_name = "WHAT")]
        by: Option<UsageGroup>,
    },
    /// Count the events of each type
    Count,
}

#[derive(Subcommand)]
enum Explained {
    /// Every sandbox that has had this id, in --tenant
    Sandbox { id: SandboxId },
    /// A worker, its machine, and the sandboxes that crashed on it or had to leave it
    Worker { id: WorkerId },
    /// A decision, by its id or by its event's index
    Decision { id: String },
}

pub async fn run(global: &Global, Options { file, no_archive, command }: Options) -> anyhow::Result<()> {
    let since = match &command {
        _ if no_archive => THE_END,
        AuditCommand::State { at } => at.unwrap_or(THE_END),
        AuditCommand::Usage { from: Some(from), .. } => Moment::Time(*from),
        _ => Moment::Index(0),
    };
    let source = Source { global, file, since };
    let stdout = || BufWriter::new(std::io::stdout());
    match command {
        AuditCommand::Verify { head } => {
            output::one(global, &source.feed(Verifier::new(head)).await?.finish()?)?
        }
        AuditCommand::Export { trace: false, .. } => source.feed(Exporter::new(stdout())).await?.finish()?,
        AuditCommand::Export { pool, .. } => {
            source.feed(TraceWriter::new(stdout(), pool)?).await?.finish()?
        }
        AuditCommand::State { at } => {
            operator::show_state(global, &source.feed(Rewinder::new(at)).await?.finish()?)?
        }
        AuditCommand::Explain(explained) => {
            let steps = source.feed(Explainer::new(subject(global, explained)?)).await?.finish()?;
            if global.json { output::json(&json!({"steps": steps})) } else { output::rows(&steps) }?;
        }
        AuditCommand::Usage { from, to, allow_gaps, by } => {
            let period = from.unwrap_or_default()..to.unwrap_or(Timestamp::MAX);
            ensure!(!period.is_empty(), "--from is not before --to: swap them");
            let now = source.present().await;
            let tenant = global.tenant.clone();
            let scope = UsageScope { tenant, by: by.clone().unwrap_or_default(), hides_deleted: false };
            let meter = source.feed(UsageMeter::new(period, scope)).await?;
            let allows_gaps = allow_gaps || from.is_none();
            if by.is_some() {
                let summary = meter.summary(now?)?;
                let hours =
                    summary.items.iter().fold(0.0, |hours, row| hours + row.used.running_seconds / 3600.0);
                tell_of_gaps(&summary.gaps, hours, allows_gaps)?;
                return usage::show(global, &summary, false);
            }
            let usage = meter.by_tenant(now?)?;
            let hours = usage.tenants.iter().fold(0.0, |hours, tenant| hours + tenant.sum.sandbox_hours);
            tell_of_gaps(&usage.gaps, hours, allows_gaps)?;
            if global.json { output::json(&usage) } else { output::rows(&usage.tenants) }?;
        }
        AuditCommand::Count => {
            let counts = source.feed(Counter::default()).await?;
            let rows = counts.0.iter().map(|(kind, count)| vec![(*kind).to_owned(), count.to_string()]);
            if global.json { output::json(&counts) } else { output::table(rows) }?;
        }
    }
    Ok(())
}

/// A period that was asked for by its start is given whole, or not at all.
fn tell_of_gaps(gaps: &[UsageGap], known_hours: f64, are_allowed: bool) -> anyhow::Result<()> {
    let Some(gaps) = usage::describe_gaps(gaps) else { return Ok(()) };
    ensure!(
        are_allowed,
        "usage is not known {gaps}. The {known_hours:.3} sandbox hours that are known may not be all: \
         ask for a period outside that, or add --allow-gaps"
    );
    output::note(format_args!("these figures are incomplete: usage is not known {gaps}"));
    Ok(())
}

fn subject(global: &Global, explained: Explained) -> anyhow::Result<Subject> {
    Ok(match explained {
        Explained::Sandbox { id } => {
            Subject::Sandbox(SandboxKey { tenant: global.tenant.clone().unwrap_or_default(), id })
        }
        Explained::Worker { id } => Subject::Worker(id),
        Explained::Decision { id } => {
            let (log, index) =
                id.trim().split_once('-').map_or((None, id.trim()), |(log, index)| (Some(log), index));
            let parts = log.map(str::parse).transpose().ok().zip(index.parse().ok());
            let (log, index) = parts.with_context(|| {
                format!("{} is not a decision's id: write LOG-INDEX, or the index", excerpt(&id))
            })?;
            Subject::Decision(log, index)
        }
    })
}

impl Shown for Verdict {
    const COLUMNS: &[&str] = &["verified", "trimmed", "earlier head", "last event", "head"];

    fn row(&self) -> Vec<String> {
        let trimmed =
            format!("up to event {}, and that part is taken on trust from a snapshot", self.trimmed_through);
        vec![
            format!("{} events in {} frames", self.events, self.frames),
            or_empty((self.trimmed_through > 0).then_some(trimmed)),
            or_empty(self.earlier_head_index.map(|index| format!("found, at event {index}"))),
            format!("{}, at {}", self.index, self.at),
            self.head.to_string(),
        ]
    }
}

impl Shown for Step {
    const COLUMNS: &[&str] = &["index", "at", "event", "who", "what"];

    fn row(&self) -> Vec<String> {
        let Self { event, who, cause } = self;
        let cause = cause.as_ref().map(|cause| {
            format!(" (after event {}: {}, by {})", cause.event.index, cause.event.kind, cause.who)
        });
        vec![
            event.index.to_string(),
            format!("{:?}", event.at),
            event.kind.clone(),
            who.clone(),
            events::details(event) + &or_empty(cause),
        ]
    }
}

impl Shown for TenantUsage {
    const COLUMNS: &[&str] = &["tenant", "sandboxes", "sandbox_hours", "cpu_hours", "memory_gib_hours"];

    fn row(&self) -> Vec<String> {
        let hours = [self.sum.sandbox_hours, self.sum.cpu_hours, self.sum.memory_gib_hours]
            .map(|hours| format!("{hours:.3}"));
        [self.tenant.to_string(), self.sum.sandboxes.to_string()].into_iter().chain(hours).collect()
    }
}
