//! A standby keeps its view up to date, and asks the leader whether it lives.

use std::time::Duration;

use async_nats::{Request, RequestErrorKind};
use futures::future::select_all;
use futures::{FutureExt, StreamExt};
use sandfleet_bus::internal::BusError;
use sandfleet_events::{Encoding, ServerId};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::election::Leadership;
use crate::fold::fold;
use crate::state::ServerRole;
use crate::store;

const PING_INTERVAL: Duration = Duration::from_millis(250);
/// A leader that has neither answered nor written for this long is taken to be frozen.
const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// A reader that is behind, and gets nothing for this long, has gone with its NATS node.
const READER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the others leave the election to a named successor.
pub(super) const SUCCESSOR_TIMEOUT: Duration = Duration::from_secs(2);

/// Has the log's time, in the leader's answer to a ping.
pub(super) const TIME_HEADER: &str = "Sandfleet-Time";

/// A leader's word that it has stopped writing.
#[derive(Serialize, Deserialize)]
pub(super) struct Resignation {
    pub term: u64,
    pub successor: Option<ServerId>,
}

impl Leadership {
    /// Returns with the view at the end of the log, and not before `not_before`.
    pub(super) async fn follow_until_leaderless(&self, not_before: Instant) -> Result<(), BusError> {
        let (first, last) = self.wait_until_nothing_is_lost().await?.into_inner();
        let read = self.api.view.position().sequence;
        if (read == 0 || read + 1 < first)
            && let Some(image) = store::newest_after(&self.bus, &self.log, &self.api.view).await?
        {
            self.api.view.load(image);
        }
        self.log.clear_tail(last).await?;
        let outcome = self.fold_during(self.outlast_the_leader(not_before)).await;
        // NATS can lose frames while the connection holds. One written after them would break the chain for good.
        if !matches!(outcome, Err(BusError::Unavailable(_))) {
            self.wait_until_nothing_is_lost().await?;
        }
        match outcome {
            Err(BusError::Unusable(why)) => Err(self.explain(first, why).await?),
            outcome => outcome,
        }
    }

    pub(super) async fn fold_during(
        &self,
        work: impl Future<Output = Result<(), BusError>>,
    ) -> Result<(), BusError> {
        tokio::select! {
            Err(error) = fold(&self.bus, &self.log, &self.api.view) => Err(error),
            outcome = work => outcome,
        }
    }

    /// A frame that does not follow may only mean that the log was trimmed since it began at `first`.
    async fn explain(&self, first: u64, why: String) -> Result<BusError, BusError> {
        let start = *self.log.sequence_range().await?.start();
        let next = self.api.view.position().sequence + 1;
        Ok(if start <= next {
            BusError::Unusable(why)
        } else if start > first {
            BusError::Unavailable("the log was trimmed past what this server had read".to_owned())
        } else {
            BusError::Unusable(format!(
                "the log starts at frame {start}, and no sound snapshot stands for what came before: \
                 restore a backup into an empty NATS"
            ))
        })
    }

    pub(super) async fn catch_up(&self) -> Result<(), BusError> {
        let view = &self.api.view;
        let read = view.position().sequence;
        let last = self.log.last_sequence().await?;
        // Or else it would follow another leader with a history that the log has lost.
        if last < read {
            return Err(BusError::Unavailable(format!("the log ends at frame {last}, before frame {read}")));
        }
        if timeout(PING_INTERVAL, view.reach(last)).await.is_ok() {
            return Ok(());
        }
        // What follows the last frame may never be delivered.
        let last_frame = self.log.clear_tail(last).await?;
        let mut before = view.position();
        while timeout(READER_TIMEOUT, view.reach(last_frame)).await.is_err() {
            if std::mem::replace(&mut before, view.position()) == view.position() {
                return Err(BusError::Unavailable("NATS stopped sending the log".to_owned()));
            }
        }
        view.pass(last);
        Ok(())
    }

    async fn outlast_the_leader(&self, mut not_before: Instant) -> Result<(), BusError> {
        let view = &self.api.view;
        let resignations = self.bus.nats.subscribe(self.bus.subjects.resignations()).await;
        let mut resignations = resignations.map_err(BusError::while_doing("listen for resignations"))?;
        let mut resigned_in = None;
        loop {
            self.catch_up().await?;
            let before = view.position();
            let is_vacant = resigned_in == Some(before.head.term)
                || !self.leader_answers().await && view.position() == before;
            let may_lead = not_before <= Instant::now() && !*self.api.is_leaving().borrow();
            if is_vacant && may_lead {
                return Ok(());
            }
            // Whoever may not lead still wants to know at once who does.
            let pause = if is_vacant { PING_INTERVAL / 10 } else { PING_INTERVAL };
            if let Ok(Some(message)) = timeout(pause, resignations.next()).await
                && let Ok(Resignation { term, successor }) = Encoding::MessagePack.decode(&message.payload)
            {
                resigned_in = Some(term);
                if successor.is_some_and(|successor| successor != self.api.server) {
                    not_before = Instant::now() + SUCCESSOR_TIMEOUT;
                }
            }
        }
    }

    /// NATS says at once that nobody listens, so a leader that died is replaced with no wait.
    /// A ping that reaches it while the kernel frees its memory is lost, so more follow until one has an outcome.
    async fn leader_answers(&self) -> bool {
        let delays = (0..).map(|turn| PING_INTERVAL * turn).take_while(|delay| *delay < PING_TIMEOUT);
        let pings = delays.map(|delay| Box::pin(sleep(delay).then(|()| self.ping_leader())));
        select_all(pings).await.0
    }

    async fn ping_leader(&self) -> bool {
        let ping = Request::new().timeout(Some(PING_TIMEOUT));
        let asked_at = Instant::now();
        match self.bus.nats.send_request(self.bus.subjects.leader(), ping).await {
            Ok(answer) => {
                // A candidate answers too, and may yet lose.
                let leader =
                    self.api.view.leader().filter(|leader| leader.as_str().as_bytes() == answer.payload);
                if let Some(leader) = leader.filter(|leader| *leader != self.api.server) {
                    let time = answer
                        .headers
                        .as_ref()
                        .and_then(|headers| headers.get(TIME_HEADER)?.as_str().parse().ok());
                    time.inspect(|&time| crate::clock::follow(time, asked_at.elapsed()));
                    self.api.set_role(ServerRole::Standby(leader));
                }
                true
            }
            Err(error) => {
                !matches!(error.kind(), RequestErrorKind::NoResponders | RequestErrorKind::TimedOut)
            }
        }
    }
}
