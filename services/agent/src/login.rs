//! How an agent gets onto NATS: with the credentials of its URL, or with a token of its own, for which it
//! trades a join token once.

use std::time::Duration;

use anyhow::{Context, ensure};
use sandfleet_bus::internal::{Bus, BusError, Reminder};
use sandfleet_events::{Digest, Join, TokenId, Uid};
use secrecy::{ExposeSecret, SecretString};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::Options;
use crate::identity::Identity;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// It is saved before it is sent, so that a crash cannot lose a token that the server has accepted.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct OwnToken {
    secret: String,
    joined_with: TokenId,
    is_accepted: bool,
}

pub(crate) async fn connect(options: &Options, identity: &Identity) -> anyhow::Result<Bus> {
    let name = format!("sandfleet agent {}", identity.id());
    let mut tokens = identity.tokens();
    if options.nats.has_credentials() || (tokens.is_empty() && options.join_token.is_none()) {
        ensure!(
            options.join_token.is_none(),
            "the NATS URL has credentials, so the join token would not be used: give only one"
        );
        return Ok(Bus::connect_patiently(&options.nats, &options.region, &name).await?);
    }
    ensure!(
        options.count.is_none(),
        "a token speaks for one worker: leave out --count, or use the servers' NATS login"
    );
    if let Some(invitation) = &options.join_token {
        let joined_with = TokenId::in_secret(invitation.expose_secret()).context(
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
    let mut reminders = [Reminder::default(), Reminder::default()];
    loop {
        for (token, reminder) in tokens.iter().zip(&mut reminders) {
            let refusal = match options.join_token.as_ref().filter(|_| !token.is_accepted) {
                Some(invitation) => join(options, identity, invitation, token).await.err(),
                None => None,
            };
            let url = options.nats.with_token(token.secret.as_str().into());
            let error = match Bus::connect(&url, options.region.clone(), &name).await {
                Ok(bus) => {
                    return identity
                        .keep_tokens(vec![OwnToken { is_accepted: true, ..token.clone() }])
                        .map(|()| bus);
                }
                Err(error) => refusal.unwrap_or(error),
            };
            match error {
                BusError::Unusable(_) if tokens.len() == 1 => return Err(error.into()),
                _ if reminder.is_due(&error.to_string()) => tracing::warn!("{error}. Still trying"),
                _ => {}
            }
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

async fn join(
    options: &Options,
    identity: &Identity,
    invitation: &SecretString,
    token: &OwnToken,
) -> Result<(), BusError> {
    let url = options.nats.with_token(invitation.clone());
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
