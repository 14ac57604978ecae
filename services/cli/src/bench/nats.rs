//! Claims by request and reply. Each client has a reply subject of its own, so nothing is looked up or left behind.

use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, anyhow, bail};
use async_nats::{Message, Subject, Subscriber};
use bytes::Bytes;
use futures::StreamExt;
use sandfleet_bus::internal::{Bus, NatsUrl, Subjects, last_token};
use sandfleet_events::{ApiError, Claim, Encoding, RegionId, SandboxState, TenantId, Wait};
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::options::Options;
use super::round::{Load, Outcome, Round, Tally};

pub struct Clients {
    connections: Vec<async_nats::Client>,
    pub subject: Subject,
}

/// The clients that use one connection.
struct Share {
    nats: async_nats::Client,
    answers: Subscriber,
    inboxes: Vec<Subject>,
}

pub fn request_bytes(claim: &Claim) -> Bytes {
    let mut claim = claim.clone();
    claim.wait = Some(Wait::Placed);
    Encoding::MessagePack.encode(&claim).into()
}

impl Clients {
    pub async fn connect(
        url: &NatsUrl,
        region: &RegionId,
        tenant: &TenantId,
        options: &Options,
    ) -> anyhow::Result<Self> {
        let mut connections = Vec::new();
        for _ in 0..options.connections() {
            connections.push(Bus::connect(url, region.clone(), "sandfleet bench").await?.nats);
        }
        Ok(Self { connections, subject: Subjects(region.clone()).api(tenant, "claim").into() })
    }

    pub async fn run(&self, claim: &Claim, load: Load) -> anyhow::Result<Tally> {
        let mut shares = Vec::new();
        for (first, nats) in (0..load.clients).zip(&self.connections) {
            let inbox = nats.new_inbox();
            let count = (first..load.clients).step_by(self.connections.len()).len();
            let inboxes = (0..count).map(|client| format!("{inbox}.{client}").into()).collect();
            shares.push(Share {
                nats: nats.clone(),
                answers: nats.subscribe(format!("{inbox}.*")).await?,
                inboxes,
            });
        }
        let request = request_bytes(claim);
        let round = Round::begin(load)?;
        let mut clients = JoinSet::new();
        for share in shares {
            clients.spawn_local(share.keep_claiming(
                self.subject.clone(),
                request.clone(),
                Rc::clone(&round),
            ));
        }
        round.finish(clients).await
    }
}

impl Share {
    async fn keep_claiming(self, subject: Subject, request: Bytes, round: Rc<Round>) -> anyhow::Result<()> {
        let Self { nats, mut answers, inboxes } = self;
        let sent_at = vec![Cell::new(None::<Instant>); inboxes.len()];
        let (set_free, mut free) = mpsc::channel(inboxes.len());
        (0..inboxes.len()).try_for_each(|client| set_free.try_send(client))?;
        let sending = async {
            let mut finished = 0;
            while finished < inboxes.len()
                && let Some(client) = free.recv().await
            {
                sent_at[client].set(round.turn().await);
                match sent_at[client].get() {
                    Some(_) => {
                        nats.publish_with_reply(subject.clone(), inboxes[client].clone(), request.clone())
                            .await?
                    }
                    None => finished += 1,
                }
            }
            Ok(())
        };
        let receiving = async {
            while let Some(answer) = answers.next().await {
                let client: usize = last_token(&answer.subject).parse()?;
                let sent = sent_at.get(client).and_then(Cell::take).context("a claim was answered twice")?;
                round.note(sent, outcome_of(&answer))?;
                set_free.try_send(client)?;
            }
            bail!("NATS closed the connection")
        };
        tokio::select! {
            outcome = sending => outcome,
            // All that has come is read at once, or answers would wait here and seem slow.
            outcome = tokio::task::unconstrained(receiving) => outcome.map(|never: Infallible| match never {}),
        }
    }
}

fn outcome_of(message: &Message) -> Outcome {
    #[derive(Deserialize)]
    struct Answer {
        status: Option<Status>,
        error: Option<ApiError>,
    }
    #[derive(Deserialize)]
    struct Status {
        state: SandboxState,
    }
    if message.status.is_some() {
        return Outcome::Failed(anyhow!("no server leads the region: start one, or check --region"));
    }
    match Encoding::MessagePack.decode(&message.payload) {
        Ok(Answer {
            status: Some(Status { state: SandboxState::Starting | SandboxState::Running }), ..
        }) => Outcome::Placed,
        Ok(Answer { error: Some(error), .. }) => error.into(),
        _ => Outcome::Failed(anyhow!("a claim was answered, but not placed")),
    }
}
