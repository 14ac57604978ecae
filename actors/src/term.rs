//! One server's time as leader: winning it, and starting its actors.

use std::rc::Rc;
use std::sync::Arc;

use actix::Actor;
use rand::rngs::StdRng;
use sandfleet_events::frame::{FrameBuilder, Head};
use sandfleet_events::{ApiError, Digest, Event, Restored, ServerId, Timestamp, TokenId};
use sandfleet_model::deciders::{Election, PreparedRestore, Shared};
use sandfleet_model::{CLOCK_TOLERANCE, RegionKeys, RestoreEvidence, Settings, Snapshot, View};
use tokio::sync::oneshot;

use crate::clock::Clock;
use crate::expander::RemoteExpander;
use crate::fleet::Fleet;
use crate::journal::log::{Log, LogError};
use crate::journal::outlet::Outlet;
use crate::journal::writer::Journal;
use crate::mailboxes::{RegionActor, TermContext};
use crate::pacer::ExpiryPacer;

/// A server that would lead. Everything from outside is given here, so a test can replace it.
pub struct Candidate {
    pub server: ServerId,
    /// Logged if the log has no token yet.
    pub first_token: Option<Digest>,
    /// An empty log begins in this revision.
    pub first_revision: u32,
    pub region_keys: RegionKeys,
    /// Carried out between the election and the first actor, when nothing else can write.
    pub restore: Option<Restore>,
    pub settings: Arc<Settings>,
    pub view: Arc<View>,
    pub log: Arc<dyn Log>,
    pub outlet: Arc<dyn Outlet>,
    pub expander: Option<Arc<dyn RemoteExpander>>,
    pub clock: Arc<dyn Clock>,
    pub random: StdRng,
}

pub struct Restore {
    pub backup: Snapshot,
    pub evidence: RestoreEvidence,
    /// Even while sandboxes live.
    pub is_forced: bool,
    pub asked_by: Option<TokenId>,
    pub answer: oneshot::Sender<Result<Restored, ApiError>>,
}

/// Running actors. They live on the caller's `LocalSet`, and dropping that throws them away.
pub struct Term {
    pub fleet: Fleet,
    /// Gives the reason once an append has failed. Nothing leaves the actors after that.
    pub deposed: oneshot::Receiver<LogError>,
}

impl Candidate {
    /// Appends `LeaderElected` right after what the view has read, and spawns actors from the view.
    pub async fn lead(mut self) -> Result<Term, LogError> {
        let last = self.view.position().head;
        let term = last.term + 1;
        let election = Election {
            server: &self.server,
            first_token: self.first_token,
            first_revision: self.first_revision,
            region_keys: &self.region_keys,
            settings: &self.settings,
            view: &self.view,
        };
        let events = election.events(term, self.clock.now(), &mut self.random);
        self.append(term, events.into_iter()).await?;
        if let Some(Restore { backup, evidence, is_forced, asked_by, answer }) = self.restore.take() {
            let now = self.clock.now();
            let outcome =
                match PreparedRestore::new(&self.view, backup, evidence, is_forced, &self.region_keys, now) {
                    Ok(restore) => Ok(self.restore(term, restore, asked_by).await?),
                    Err(refusal) => Err(refusal),
                };
            let _ = answer.send(outcome);
        }
        Ok(self.spawn_actors(last.at))
    }

    async fn restore(
        &self,
        term: u64,
        restore: PreparedRestore,
        asked_by: Option<TokenId>,
    ) -> Result<Restored, LogError> {
        self.append(term, restore.events(asked_by.clone())).await?;
        let mut summary = restore.summary;
        summary.index = self.view.position().head.index;
        summary.is_caller_revoked = asked_by.is_some_and(|token| self.view.token(&token).is_err());
        Ok(summary)
    }

    /// Frames otherwise never go back in time, and would keep a wrong clock's date until the true time reached it.
    fn is_time_set_back(&self, now: Timestamp) -> bool {
        now + CLOCK_TOLERANCE < self.view.position().head.at
            && self.view.revision() >= 2
            && self.view.demand().sandboxes == 0
    }

    /// In as many frames as it takes.
    async fn append(&self, term: u64, events: impl Iterator<Item = Event>) -> Result<(), LogError> {
        let mut events = events.peekable();
        while events.peek().is_some() {
            let mut builder = FrameBuilder::default();
            while let Some(event) = events.next_if(|_| !builder.is_full()) {
                builder.push(event);
            }
            let (position, now) = (self.view.position(), self.clock.now());
            let at = if self.is_time_set_back(now) { now } else { position.head.at };
            let (frame, bytes) = builder.finish(&Head { at, ..position.head }, term, now);
            let sequence = self.log.append(position.sequence, bytes).await?;
            self.view.apply(sequence, frame).map_err(|error| LogError::Unavailable(error.to_string()))?;
        }
        Ok(())
    }

    fn spawn_actors(self, last_write: Timestamp) -> Term {
        let (depose, deposed) = oneshot::channel();
        let journal = Journal::new(&self.view, self.log, &self.outlet, &self.clock, depose, last_write);
        let outages = Rc::clone(&journal.outages);
        let (backlog, journal) = (Rc::clone(&journal.backlog), journal.start());
        let shared =
            Shared::new(self.view, &self.settings, self.region_keys, outages, self.random, self.clock.now());
        let context = TermContext {
            shared: Rc::new(shared),
            clock: self.clock,
            outlet: self.outlet,
            expander: self.expander,
            pacer: ExpiryPacer::default(),
            backlog,
            journal: journal.clone(),
        };
        Term { fleet: Fleet::new(RegionActor::spawn(Rc::new(context)), journal), deposed }
    }
}
