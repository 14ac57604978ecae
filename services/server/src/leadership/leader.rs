//! One term: the actors on a thread of their own, and the tasks that feed them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::FutureExt;
use sandfleet_actors::{Candidate, Fleet, LogError, Restore, Term};
use sandfleet_bus::internal::{BusError, Outgoing, RawConnection, StreamKind, is_inbox};
use sandfleet_events::{Encoding, ServerId};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, LocalSet};
use tokio::time::timeout;

use super::election::Leadership;
use super::follower::{Resignation, TIME_HEADER};
use super::log::BusLog;
use super::outlet::BusOutlet;
use super::{consumers, decisions};
use crate::clock::{self, LogClock};
use crate::clock_sync::keep_in_step;
use crate::intake::Intake;
use crate::regions::keep_copies;
use crate::revision::raise_when_all_can_read;
use crate::state::{Interruption, ServerRole};

/// How often a leader proves that it still leads, if nothing else makes it write.
const CONFIRM_INTERVAL: Duration = Duration::from_secs(1);
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

fn unavailable(error: impl ToString) -> BusError {
    BusError::Unavailable(error.to_string())
}

/// Why a term has ended, if not by a fault.
enum End {
    Restore(Box<Restore>),
    Resign(Option<ServerId>),
}

impl Leadership {
    /// On return, no actor runs any more, and the view may have another writer. `Ok` means that this server resigned.
    pub(super) async fn lead_until(&self, fault: impl Future<Output = BusError>) -> Result<(), BusError> {
        let _in_office = self.api.term_lock.lock().await;
        // Answering pings comes first, and lasts through a restore, so that no standby takes the pause for a vacancy.
        let mut answering = JoinSet::new();
        answering.spawn(self.answer_pings(self.api.server.to_string()).await?);
        let mut fault = std::pin::pin!(fault);
        let mut restore = None;
        let successor = loop {
            match self.serve_a_term(restore.take(), &mut fault).await? {
                End::Restore(next) => restore = Some(*next),
                End::Resign(successor) => break successor,
            }
            // The last append may have been stored after the actors stopped.
            self.fold_during(self.catch_up()).await?;
        };
        let resignation = Resignation { term: self.api.view.position().head.term, successor };
        let sent = self
            .bus
            .nats
            .publish(self.bus.subjects.resignations(), Encoding::MessagePack.encode(&resignation).into());
        sent.await.map_err(unavailable)?;
        answering.shutdown().await;
        Ok(())
    }

    /// While the future runs, no standby tries to lead.
    pub(super) async fn answer_pings(
        &self,
        answer: String,
    ) -> Result<impl Future<Output = ()> + use<>, BusError> {
        // Agents ping too, so these come over a connection that no message can break.
        let pings = RawConnection::open(&self.bus, "pings", vec![self.bus.subjects.leader()]).await?;
        let outbox = pings.outbox();
        let answering = pings.serve(move |ping| {
            if let Some(reply) = ping.reply.filter(|reply| is_inbox(reply)) {
                let mut pong = Outgoing::new(reply.into(), answer.clone().into());
                pong.header = Some((TIME_HEADER, clock::now().to_string()));
                let _ = outbox.try_send(pong);
            }
        });
        Ok(answering.map(drop))
    }

    async fn serve_a_term(
        &self,
        restore: Option<Restore>,
        fault: impl Future<Output = BusError>,
    ) -> Result<End, BusError> {
        let mut tasks = JoinSet::new();
        // Only a server's first term reads stored heartbeats, since one of them may be what ended it.
        let is_first_term = !self.has_led.swap(true, Ordering::Relaxed);
        let stored_after = is_first_term.then(|| self.api.view.position().head.at);
        let intake = Intake::subscribe(&mut tasks, &self.api, &self.bus).await?;
        let (outlet, sending) = BusOutlet::new(
            &self.bus,
            &self.api.view,
            &self.settings.leases,
            &self.api.claim_traces,
            Arc::clone(&self.api.blobs.prefetches),
        );
        tasks.spawn(sending);
        let (actors, elected) = ActorThread::spawn(self.candidate(outlet, restore)).map_err(unavailable)?;
        let leading = async {
            let Term { fleet, deposed } = elected.await.map_err(unavailable)?.map_err(unavailable)?;
            let (interrupt, mut interruptions) = mpsc::channel(1);
            self.api.set_role(ServerRole::Leader(fleet.clone(), interrupt));
            intake.start(&mut tasks, &self.api, &self.bus, &fleet, &self.settings, stored_after);
            self.start_tasks(&mut tasks, &fleet);
            let head = self.api.view.position().head;
            let mut is_leaving = self.api.is_leaving();
            tracing::info!(server = %self.api.server, term = head.term, index = head.index, "leading");
            let (end, why) = tokio::select! {
                biased;
                why = deposed => return Err(unavailable(why.map_err(unavailable)?)),
                Some(ended) = tasks.join_next() => return Err(ended.map_err(unavailable)?),
                _ = async { drop(is_leaving.wait_for(|&is_leaving| is_leaving).await) } => (End::Resign(None), "this server is stopping"),
                Some(interruption) = interruptions.recv() => match interruption {
                    Interruption::Restore(restore) => (End::Restore(restore), "a backup is being restored"),
                    Interruption::HandOverTo(server) => (End::Resign(Some(server)), "a newer server is taking over"),
                },
            };
            tracing::info!("ending the term: {why}");
            self.api.set_role(ServerRole::Waiting(why.to_owned()));
            // What has been let in is committed and answered first.
            for _ in 0..2 {
                let _ = timeout(DRAIN_TIMEOUT, fleet.confirm_leadership()).await;
            }
            Ok(end)
        };
        let outcome = tokio::select! {
            outcome = leading => outcome,
            error = fault => Err(error),
        };
        if let Err(error) = &outcome {
            self.api.set_role(ServerRole::Waiting(error.to_string()));
        }
        actors.stop().await;
        tasks.shutdown().await;
        outcome
    }

    fn start_tasks(&self, tasks: &mut JoinSet<BusError>, fleet: &Fleet) {
        let bus = self.bus.clone();
        let view = Arc::clone(&self.api.view);
        tasks.spawn(decisions::publish(
            bus.clone(),
            Arc::clone(&view),
            fleet.clone(),
            self.settings.cluster.replicas,
        ));
        tasks.spawn(keep_copies(bus.clone(), Arc::clone(&self.api), self.settings.cluster.replicas));
        for stream in [StreamKind::Claims, StreamKind::Epochs, StreamKind::Decisions] {
            tasks.spawn(consumers::delete_the_leaderless(bus.clone(), stream));
        }
        tasks.spawn(confirm_leadership(fleet.clone()));
        tasks.spawn(keep_in_step(Arc::clone(&self.api)));
        tasks.spawn(raise_when_all_can_read(Arc::clone(&self.api), fleet.clone()));
        tasks.spawn(crate::snapshots::keep(Arc::clone(&self.api), fleet.clone()));
        tasks.spawn(crate::webhooks::dispatch(Arc::clone(&self.api), fleet.clone()));
        tasks.spawn(crate::volumes::maintain(Arc::clone(&self.api), fleet.clone()));
        tasks.spawn(crate::keys::maintain(Arc::clone(&self.api), fleet.clone()));
    }

    fn candidate(&self, outlet: BusOutlet, restore: Option<Restore>) -> Candidate {
        Candidate {
            server: self.api.server.clone(),
            first_token: self.first_token,
            first_revision: self.api.first_revision(),
            region_keys: self.api.server_keys.get().expect("they are set before it connects").region.clone(),
            restore,
            settings: Arc::clone(&self.settings),
            view: Arc::clone(&self.api.view),
            log: Arc::new(BusLog::new(self.log.clone(), Arc::clone(&self.api))),
            outlet: Arc::new(outlet),
            expander: self.expander.clone(),
            clock: Arc::new(LogClock),
            random: rand::make_rng(),
        }
    }
}

async fn confirm_leadership(fleet: Fleet) -> BusError {
    loop {
        if let Err(error) = fleet.confirm_leadership().await {
            return unavailable(error);
        }
        tokio::time::sleep(CONFIRM_INTERVAL).await;
    }
}

struct ActorThread {
    stop: oneshot::Sender<()>,
    stopped: oneshot::Receiver<()>,
}

impl ActorThread {
    fn spawn(candidate: Candidate) -> std::io::Result<(Self, oneshot::Receiver<Result<Term, LogError>>)> {
        let (stop, must_stop) = oneshot::channel();
        let (has_stopped, stopped) = oneshot::channel::<()>();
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
