//! One term: the actors on a thread of their own, and the tasks that feed them.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_nats::Subscriber;
use futures::StreamExt;
use sandfleet_actors::{Candidate, Fleet, LogError, SystemClock, Term};
use sandfleet_bus::internal::{Bus, BusError, is_inbox};
use tokio::sync::oneshot;
use tokio::task::{JoinSet, LocalSet};

use super::adapters::{BusLog, BusOutlet};
use super::{Leadership, decisions};
use crate::api::Role;
use crate::intake;

/// How often a leader proves that it still leads, if nothing else makes it write.
const CONFIRM_PAUSE: Duration = Duration::from_secs(1);

fn unavailable(error: impl ToString) -> BusError {
    BusError::Unavailable(error.to_string())
}

impl Leadership {
    /// When it returns, no actor runs any more, and the view may have another writer.
    pub(super) async fn lead_until(
        &self,
        end: impl Future<Output = BusError>,
    ) -> Result<Infallible, BusError> {
        let mut tasks = JoinSet::new();
        // Only a server's first term reads stored heartbeats, since one of them may be what ended it.
        let is_first_term = !self.has_led.swap(true, Ordering::Relaxed);
        let stored_after = is_first_term.then(|| self.api.view.position().head.at);
        // Both come first: spawning actors takes a while, and their first orders draw reports.
        let pings = self.bus.nats.subscribe(self.bus.subjects.leader()).await.map_err(unavailable)?;
        let reports = self.bus.nats.subscribe(self.bus.subjects.reports("*")).await.map_err(unavailable)?;
        tasks.spawn(answer_pings(self.bus.clone(), pings));

        let (outlet, sending) = BusOutlet::new(&self.bus, &self.api.view);
        tasks.spawn(sending);
        let (actors, elected) = ActorThread::spawn(self.candidate(outlet)).map_err(unavailable)?;
        let leading = async {
            let Term { fleet, deposed } = elected.await.map_err(unavailable)?.map_err(unavailable)?;
            tasks.spawn(intake::reports(self.bus.clone(), reports, fleet.clone()));
            intake::start(&mut tasks, &self.api, &self.bus, &fleet, &self.settings, stored_after).await?;
            tasks.spawn(decisions::publish(self.bus.clone(), Arc::clone(&self.api.view), fleet.clone()));
            tasks.spawn(confirm_leadership(fleet.clone()));
            self.api.set_role(Role::Leader(fleet));
            let head = self.api.view.position().head;
            tracing::info!(server = %self.api.server, term = head.term, index = head.index, "leading");
            tokio::select! {
                biased;
                why = deposed => Err(unavailable(why.map_err(unavailable)?)),
                Some(ended) = tasks.join_next() => Err(ended.map_err(unavailable)?),
            }
        };
        let error = tokio::select! {
            Err::<Infallible, _>(error) = leading => error,
            error = end => error,
        };
        self.api.set_role(Role::Waiting(error.to_string()));
        actors.stop().await;
        tasks.shutdown().await;
        Err(error)
    }

    fn candidate(&self, outlet: BusOutlet) -> Candidate {
        Candidate {
            server: self.api.server.clone(),
            first_token: self.first_token,
            settings: Arc::clone(&self.settings),
            view: Arc::clone(&self.api.view),
            log: Arc::new(BusLog::new(self.log.clone())),
            outlet: Arc::new(outlet),
            expander: self.expander.clone(),
            clock: Arc::new(SystemClock),
            random: rand::make_rng(),
        }
    }
}

async fn answer_pings(bus: Bus, mut pings: Subscriber) -> BusError {
    while let Some(ping) = pings.next().await {
        if let Some(reply) = ping.reply.filter(|reply| is_inbox(reply)) {
            let _ = bus.nats.publish(reply, Default::default()).await;
        }
    }
    intake::closed()
}

async fn confirm_leadership(fleet: Fleet) -> BusError {
    loop {
        tokio::time::sleep(CONFIRM_PAUSE).await;
        if let Err(error) = fleet.confirm_leadership().await {
            return unavailable(error);
        }
    }
}

struct ActorThread {
    stop: oneshot::Sender<()>,
    stopped: oneshot::Receiver<()>,
}

impl ActorThread {
    fn spawn(candidate: Candidate) -> std::io::Result<(Self, oneshot::Receiver<Result<Term, LogError>>)> {
        let ((stop, must_stop), (has_stopped, stopped)) = (oneshot::channel(), oneshot::channel::<()>());
        let (announce, elected) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        std::thread::Builder::new().name("actors".to_owned()).spawn(move || {
            let actors = LocalSet::new();
            actors.block_on(&runtime, async {
                let run = async {
                    let _ = announce.send(candidate.lead().await);
                    std::future::pending().await
                };
                tokio::select! {
                    () = run => {}
                    _ = must_stop => {}
                }
            });
            // Freeing a million actors takes a while, and the next term need not wait for it.
            drop(has_stopped);
        })?;
        Ok((Self { stop, stopped }, elected))
    }

    async fn stop(self) {
        drop(self.stop);
        let _ = self.stopped.await;
    }
}
