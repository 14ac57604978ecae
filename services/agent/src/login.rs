//! How an agent gets onto NATS: with the credentials of its URL, or with a token of its own, for which it
//! trades a join token once.

use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, ensure};
use backon::Retryable;
use sandfleet_bus::internal::{Bus, BusError, Reminder, retry_policy};
use sandfleet_events::{Digest, Join, TokenId, Uid};
use secrecy::{ExposeSecret, SecretString};
use serde::de::IgnoredAny;

use crate::identity::{Identity, OwnToken};
use crate::options::Options;

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(2);

pub(crate) async fn connect(options: &Options, identity: &Identity) -> anyhow::Result<Bus> {
    let name = format!("sandfleet agent {}", identity.id());
    let mut tokens = identity.tokens();
    if options.nats.has_credentials() || (tokens.is_empty() && options.join_token.is_none()) {
        ensure!(
            options.join_token.is_none(),
            "the NATS URL has credentials, so the join token would not be used: give only one"
        );
        return Ok(Bus::connect_with_retries(&options.nats, &options.region, &name).await?);
    }
    ensure!(
        options.count.is_none(),
        "a token speaks for one worker: leave out --count, or use the servers' NATS login"
    );
    if let Some(join_token) = &options.join_token {
        let joined_with = TokenId::in_secret(join_token.expose_secret()).context(
            "the join token is malformed: copy all of it, from `sandfleet token create --role join`",
        )?;
        // A revoked agent does not come back by itself with the join token that it has used.
        if tokens.iter().all(|token| token.joined_with != joined_with) {
            let secret = TokenId::from(Uid(rand::random())).secret_with(rand::random());
            tokens.drain(..tokens.len().saturating_sub(1));
            tokens.push(OwnToken { secret, joined_with, is_accepted: false });
            identity.keep_tokens(tokens.clone())?;
        }
    }
    let reminders = Mutex::new([Reminder::default(), Reminder::default()]);
    let is_final = |error: &BusError| matches!(error, BusError::Unusable(_)) && tokens.len() == 1;
    let try_each_token = || async {
        let mut outcome = Err(BusError::Unusable("the agent has no token: give it a join token".to_owned()));
        for (position, token) in tokens.iter().enumerate() {
            outcome = log_in(options, identity, token, &name).await.map(|bus| (bus, token));
            let Some(error) = outcome.as_ref().err().filter(|error| !is_final(error)) else { break };
            let mut reminders = reminders.lock().expect("nothing panics under this lock");
            if reminders.get_mut(position).is_some_and(|reminder| reminder.is_due(&error.to_string())) {
                tracing::warn!("{error}. Still trying");
            }
        }
        outcome
    };
    let policy = retry_policy(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY);
    let (bus, token) = try_each_token.retry(policy).when(|error| !is_final(error)).await?;
    identity.keep_tokens(vec![OwnToken { is_accepted: true, ..token.clone() }])?;
    Ok(bus)
}

/// A join that is refused may have succeeded before, so the login is tried in any case.
async fn log_in(
    options: &Options,
    identity: &Identity,
    token: &OwnToken,
    name: &str,
) -> Result<Bus, BusError> {
    let refusal = match options.join_token.as_ref().filter(|_| !token.is_accepted) {
        Some(join_token) => join(options, identity, join_token, token).await.err(),
        None => None,
    };
    let url = options.nats.with_token(token.secret.as_str().into());
    Bus::connect(&url, options.region.clone(), name).await.map_err(|error| refusal.unwrap_or(error))
}

async fn join(
    options: &Options,
    identity: &Identity,
    join_token: &SecretString,
    token: &OwnToken,
) -> Result<(), BusError> {
    let url = options.nats.with_token(join_token.clone());
    let bus =
        Bus::connect(&url, options.region.clone(), &format!("sandfleet agent {} joining", identity.id()))
            .await?;
    let ids = url.token().zip(TokenId::in_secret(&token.secret).and_then(|id| id.as_str().parse().ok()));
    let (with, id) =
        ids.ok_or_else(|| BusError::Unusable("its token is damaged: delete identity.json".to_owned()))?;
    let join = Join::new(identity.id(), identity.instance(), id, Digest::of_token(&token.secret));
    match bus.request(bus.subjects.join(with), &join).await? {
        Ok(IgnoredAny) => Ok(()),
        Err(refusal) if refusal.code.is_transient() => Err(BusError::while_doing("join")(refusal)),
        Err(refusal) => Err(BusError::Unusable(format!("cannot join: {refusal}"))),
    }
}
