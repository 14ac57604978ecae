//! The ceiling: the same requests and replies, and the same guarded append, with nothing decided between them.

use anyhow::{Context, anyhow, ensure};
use async_nats::Subject;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use sandfleet_actors::{Clock, SystemClock};
use sandfleet_bus::internal::{Bus, EventLog, NatsUrl, ensure_streams};
use sandfleet_events::{Claim, Encoding, MAX_MESSAGE_BYTES, RegionId, SandboxState, TenantId, Uid};
use serde_json::json;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::figures::Figures;
use super::nats;
use super::options::{DEFAULT_CLAIMS, LONE_CLAIMS, Options};
use super::placement::labelled;
use super::round::Load;

/// No server leads this region, so its log and subjects are free.
const REGION: &str = "bare";
/// Leaves room for the headers.
const MAX_FRAME_BYTES: usize = MAX_MESSAGE_BYTES / 2;

pub async fn measure(url: &NatsUrl, options: &Options) -> anyhow::Result<Figures> {
    let region: RegionId = REGION.parse()?;
    let (claim, _) = labelled(&options.claim)?;
    let bus = Bus::connect(url, region.clone(), "sandfleet bench").await?;
    ensure_streams(&bus, None).await?;
    let clients = nats::Clients::connect(url, &region, &TenantId::default(), options).await?;
    let request_bytes = nats::request_bytes(&claim).len();
    let responder = Responder {
        url: url.clone(),
        region,
        subject: clients.subject.clone(),
        reply: reply_like_a_sandbox(&claim)?,
        max_per_frame: (MAX_FRAME_BYTES / request_bytes).max(1),
    };
    let stop = CancellationToken::new();
    let (listening, is_listening) = oneshot::channel();
    let _stopping = stop.clone().drop_guard();
    // The responder has a thread and a connection of its own, as a server has.
    let responding = tokio::task::spawn_blocking(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        // Otherwise tokio would cut each batch at 128 requests.
        let running = tokio::task::unconstrained(responder.run(listening));
        runtime.block_on(stop.run_until_cancelled(running)).transpose()
    });

    let measuring = async {
        is_listening.await.context("the responder did not start")?;
        let claims = options.sandboxes.unwrap_or(DEFAULT_CLAIMS);
        let mut lone = None;
        let mut rounds = Vec::new();
        if options.has_lone_claims() {
            lone = Some(clients.run(&claim, Load::lone(LONE_CLAIMS)).await?);
        }
        for load in Load::rounds(options, claims) {
            rounds.push(clients.run(&claim, load).await?);
        }
        let answered: u64 = lone.iter().chain(&rounds).map(|tally| tally.placed.len()).sum();
        let stored = stored_bytes(&bus).await? / request_bytes as u64;
        ensure!(stored >= answered, "{answered} requests were answered, but the log holds {stored}");
        Figures::new(options, 0, claims, lone.as_ref(), &rounds)
    };
    tokio::select! {
        biased;
        Ok(Err(error)) = responding => Err(error),
        figures = measuring => figures,
    }
}

/// So that NATS carries, and the client reads, as much as for a real placement.
fn reply_like_a_sandbox(claim: &Claim) -> anyhow::Result<Bytes> {
    let uid = Uid(rand::random());
    let now = SystemClock.now();
    let spec = claim.clone().validate()?.spec;
    let sandbox = json!({
        "id": uid, "uid": uid, "tenant": TenantId::default(), "version": 2, "created_at": now, "spec": spec,
        "status": {
            "state": SandboxState::Starting, "worker": "none", "epoch": 1, "deadline": now, "confirmed": false,
            "reason": null, "exit_code": null, "message": null, "ended_at": null,
        },
    });
    Ok(Encoding::MessagePack.encode(&sandbox).into())
}

async fn stored_bytes(bus: &Bus) -> anyhow::Result<u64> {
    let log = EventLog::open(bus).await?;
    let entries = log.read(log.sequence_range().await?).await?;
    Ok(entries.try_fold(0, async |sum, entry| Ok(sum + entry.bytes.len() as u64)).await?)
}

struct Responder {
    url: NatsUrl,
    region: RegionId,
    subject: Subject,
    reply: Bytes,
    max_per_frame: usize,
}

impl Responder {
    /// All requests that came during one append go into the next.
    async fn run(self, listening: oneshot::Sender<()>) -> anyhow::Result<()> {
        let bus = Bus::connect(&self.url, self.region, "sandfleet bare bus").await?;
        let log = EventLog::open(&bus).await?;
        let mut batches = bus.nats.subscribe(self.subject).await?.ready_chunks(self.max_per_frame);
        // NATS has the subscription once it has answered this.
        let mut sequence = log.last_sequence().await?;
        let _ = listening.send(());
        while let Some(batch) = batches.next().await {
            let frame = batch.iter().map(|request| &request.payload[..]).collect::<Vec<_>>().concat();
            let appended = log.append(sequence, frame.into()).await;
            sequence = appended.map_err(|error| anyhow!("the bare bus could not append: {error:?}"))?;
            for inbox in batch.into_iter().filter_map(|request| request.reply) {
                bus.nats.publish(inbox, self.reply.clone()).await?;
            }
        }
        Ok(())
    }
}
