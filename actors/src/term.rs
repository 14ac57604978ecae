//! One server's time as leader: winning it, and what its actors share.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use actix::{Actor, Addr};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use sandfleet_events::frame::{FrameBuilder, Head};
use sandfleet_events::{
    ApiError, Digest, Event, OperatorChange, PoolChange, PoolEvent, RegionChange, Restored, ServerId,
    Timestamp, TokenId, Uid,
};
use tokio::sync::oneshot;

use crate::journal::{Backlog, Batch, Journal, Reply, Write};
use crate::keys::keys_changed;
use crate::outages::Outages;
use crate::planner::Waiting;
use crate::region::{RegionActor, Uncommitted};
use crate::worker::Turns;
use crate::{
    CLOCK_TOLERANCE, Clock, Fleet, Image, Log, LogError, Outlet, RegionKeys, RemoteExpander, Settings, View,
    Witnesses,
};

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
    pub backup: Image,
    pub witnesses: Witnesses,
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
        let log = self.view.log_id().unwrap_or_else(|| Uid(self.random.random()));
        let election = RegionChange::LeaderElected { server: self.server.clone(), term, log }.into();
        let keys = self.seed_key();
        self.append(term, [election].into_iter().chain(self.seeds()).chain(keys)).await?;
        if let Some(Restore { backup, witnesses, is_forced, asked_by, answer }) = self.restore.take() {
            let is_readable = self.check_revision_of(&backup);
            let (head, checked) =
                (backup.head(), backup.laid_over(self.view.image(), witnesses, self.clock.now()));
            let outcome = match is_readable.and(self.view.check_may_restore(is_forced)).and(checked) {
                Ok((image, summary)) => Ok(self.restore(term, image, summary, head, asked_by).await?),
                Err(refusal) => Err(refusal),
            };
            let _ = answer.send(outcome);
        }
        Ok(self.spawn_actors(last.at))
    }

    fn check_revision_of(&self, backup: &Image) -> Result<(), ApiError> {
        let (theirs, ours) = (backup.revision(), self.view.revision());
        if theirs <= ours {
            return Ok(());
        }
        Err(ApiError::conflict(format!(
            "the backup has revision {theirs}, and the log is still at {ours}: finish the upgrade first. \
             `sandfleet doctor` names who has yet to be upgraded"
        )))
    }

    /// A data key, if the log may have one and this server can open none.
    fn seed_key(&mut self) -> Option<Event> {
        let (ring, is_new) = (self.view.key_ring(), self.view.log_id().is_none());
        let revision = if is_new { self.first_revision } else { self.view.revision() };
        if revision < 2 || self.region_keys.open(Arc::clone(&ring)).current().is_some() {
            return None;
        }
        let mut ring = self.region_keys.rotate(&ring, self.clock.now(), &mut self.random);
        ring.signs_access |= is_new;
        Some(keys_changed(ring.into(), None))
    }

    /// What the log must have, and lacks.
    fn seeds(&self) -> Vec<Event> {
        let mut seeds = Vec::new();
        if self.view.log_id().is_none() && self.first_revision > self.view.revision() {
            seeds.push(RegionChange::RevisionRaised { revision: self.first_revision }.into());
        }
        if let Some(digest) = self.first_token.filter(|_| !self.view.has_tokens()) {
            seeds.push(RegionChange::TokenSeeded { digest }.into());
        }
        for (pool, settings) in self.settings.pools.iter().filter(|_| self.view.log_id().is_none()) {
            let change = PoolChange::Configured { settings: Arc::clone(settings) };
            seeds.push(PoolEvent::new(pool.clone(), change).into());
        }
        if self.view.scheduler().create_index == 0 {
            let settings = self.settings.scheduler.clone();
            seeds.push(OperatorChange::SchedulerConfigured { settings }.asked_by(None));
            seeds.push(OperatorChange::AutopilotConfigured { settings: Default::default() }.asked_by(None));
        }
        seeds
    }

    async fn restore(
        &self,
        term: u64,
        mut image: Image,
        mut summary: Restored,
        head: Head,
        asked_by: Option<TokenId>,
    ) -> Result<Restored, LogError> {
        image.encrypt_envs(&self.region_keys.open(self.view.key_ring()));
        let envs = image.take_envs().into_iter().map(|(uid, env)| OperatorChange::RestoreEnv {
            uid,
            env_digest: env.digest(),
            env: Some(env),
        });
        let chunks =
            image.pieces().map(|piece| OperatorChange::RestoreChunk { data: BASE64_STANDARD.encode(piece) });
        let commit = OperatorChange::Restored { backup_index: head.index, backup_at: head.at }
            .asked_by(asked_by.clone());
        self.append(term, chunks.chain(envs).map(|change| change.asked_by(None)).chain([commit])).await?;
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
        let settings = Settings {
            pools: self.view.pool_settings(),
            scheduler: self.view.scheduler().settings,
            milestones: self.view.milestones(),
            keys: self.region_keys.open(self.view.key_ring()),
            ..(*self.settings).clone()
        };
        let shared = Rc::new(Shared {
            settings: RefCell::new(Rc::new(settings)),
            began: self.clock.now(),
            expander: self.expander,
            region_keys: self.region_keys,
            view: Arc::clone(&self.view),
            outlet: self.outlet,
            clock: self.clock,
            random: RefCell::new(self.random),
            waiting: Rc::default(),
            uncommitted: Uncommitted::default(),
            turns: Turns::default(),
            outages,
            backlog,
            journal: journal.clone(),
        });
        Term { fleet: Fleet::new(RegionActor::spawn(shared), journal), deposed }
    }
}

/// What the actors of one term have in common. They all run on one thread.
pub(crate) struct Shared {
    settings: RefCell<Rc<Settings>>,
    pub began: Timestamp,
    pub region_keys: RegionKeys,
    pub expander: Option<Arc<dyn RemoteExpander>>,
    pub view: Arc<View>,
    pub outlet: Arc<dyn Outlet>,
    clock: Arc<dyn Clock>,
    random: RefCell<StdRng>,
    pub waiting: Rc<Waiting>,
    pub uncommitted: Uncommitted,
    pub turns: Turns,
    pub outages: Rc<Outages>,
    backlog: Rc<RefCell<Backlog>>,
    journal: Addr<Journal>,
}

impl Shared {
    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    pub fn settings(&self) -> Rc<Settings> {
        Rc::clone(&self.settings.borrow())
    }

    /// Only the Region calls it, once it has recorded the change.
    pub fn change_settings(&self, change: impl FnOnce(&mut Settings)) {
        change(Rc::make_mut(&mut self.settings.borrow_mut()));
    }

    pub fn new_random(&self) -> StdRng {
        StdRng::from_rng(&mut *self.random.borrow_mut())
    }

    pub fn new_uid(&self) -> Uid {
        Uid(self.random.borrow_mut().random())
    }

    pub fn new_salt(&self) -> [u8; 16] {
        self.random.borrow_mut().random()
    }

    /// The answer waits for everything that has been recorded so far.
    pub fn answer<T: Send + 'static>(&self, reply: Reply<T>, answer: Result<T, ApiError>) {
        let mut batch = Batch::default();
        batch.reply(reply, answer);
        self.record(batch);
    }

    /// Call this before telling another actor, so that the log's order follows cause and effect.
    pub fn record(&self, batch: Batch) {
        if !batch.is_empty() && self.backlog.borrow_mut().add(batch) {
            self.journal.do_send(Write);
        }
    }
}
