//! `sandfleet operator held`

use clap::{ArgGroup, Subcommand};
use sandfleet_events::{Approval, Held, Sandbox, TokenId, Uid};

use crate::arguments::Global;
use crate::client::Call;
use crate::output::{self, relative};

#[derive(Subcommand)]
pub enum HeldCommand {
    /// List the tokens that may have been revoked since the backup, and the claims that may have run
    #[command(visible_alias = "ls")]
    List,
    /// Let tokens be used, and claims be placed. First revoke or release those that must not be
    #[command(group = ArgGroup::new("which").required(true).multiple(true))]
    Approve {
        #[arg(long, group = "which")]
        all_tokens: bool,
        #[arg(long, group = "which")]
        all_claims: bool,
        /// Ids of tokens
        #[arg(long, group = "which", value_delimiter = ',', value_name = "ID")]
        tokens: Vec<TokenId>,
        /// Uids of claims
        #[arg(long, group = "which", value_delimiter = ',', value_name = "UID")]
        claims: Vec<Uid>,
    },
}

pub async fn run(global: &Global, command: HeldCommand) -> anyhow::Result<()> {
    let call = match command {
        HeldCommand::List => Call::get("operator/held"),
        HeldCommand::Approve { all_tokens, all_claims, tokens, claims } => {
            let mut approval = Approval::default();
            approval.all_tokens = all_tokens;
            approval.all_claims = all_claims;
            approval.tokens = tokens;
            approval.claims = claims;
            Call::post("operator/held/approve", &approval)
        }
    };
    let held: Held = global.client()?.call(&call).await?;
    Ok(if global.json { output::json(&held) } else { show(&held) }?)
}

fn show(held: &Held) -> std::io::Result<()> {
    output::line(format_args!("{} tokens and {} claims are held back", held.token_count, held.claim_count))?;
    if !held.tokens.is_empty() {
        output::line("")?;
        output::rows(&held.tokens)?;
    }
    if !held.claims.is_empty() {
        let row = |claim: &Sandbox| {
            vec![
                claim.uid.to_string(),
                claim.tenant.to_string(),
                claim.id.to_string(),
                relative(claim.created_at),
            ]
        };
        let header = ["UID", "TENANT", "ID", "CLAIMED"].map(str::to_owned).to_vec();
        output::line("")?;
        output::table([header].into_iter().chain(held.claims.iter().map(row)))?;
    }
    if !held.awaited_workers.is_empty() {
        let workers: Vec<_> = held.awaited_workers.iter().map(|worker| worker.as_str()).collect();
        output::note(format_args!("these workers have yet to say what they know: {}", workers.join(", ")));
    }
    Ok(())
}
