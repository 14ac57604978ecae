//! One server's time as leader: winning it, and what its actors share.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use actix::{Actor, Addr};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use sandfleet_events::frame::FrameBuilder;
use sandfleet_events::{ApiError, Digest, PoolChange, PoolEvent, RegionChange, ServerId, Timestamp, Uid};
use tokio::sync::oneshot;

use crate::journal::{Batch, Journal, Reply};
use crate::region::RegionActor;
use crate::{Clock, Fleet, Log, LogError, Outlet, RemoteExpander, Settings, View};

/// A server that would lead. Everything from outside is given here, so a test can replace it.
pub struct Candidate {
    pub server: ServerId,
    /// Logged if the log has no token yet.
    pub first_token: Option<Digest>,
    pub settings: Arc<Settings>,
    pub view: Arc<View>,
    pub log: Arc<dyn Log>,
    pub outlet: Arc<dyn Outlet>,
    pub expander: Option<Arc<dyn RemoteExpander>>,
    pub clock: Arc<dyn Clock>,
    pub random: StdRng,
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
        let position = self.view.position();
        let term = position.head.term + 1;
        let log = self.view.log_id().unwrap_or_else(|| Uid(self.random.random()));
        let mut builder = FrameBuilder::default();
        builder.push(RegionChange::LeaderElected { server: self.server, term, log }.into());
        if let Some(digest) = self.first_token.filter(|_| self.view.token().is_none()) {
            builder.push(RegionChange::TokenSeeded { digest }.into());
        }
        for (pool, settings) in self.settings.pools.iter().filter(|_| position.head.index == 0) {
            let change = PoolChange::Configured { settings: Arc::clone(settings) };
            builder.push(PoolEvent { pool: pool.clone(), change }.into());
        }
        let (frame, bytes) = builder.finish(&position.head, term, self.clock.now());
        let sequence = self.log.append(position.sequence, bytes).await?;
        self.view.apply(sequence, frame).map_err(|error| LogError::Unavailable(error.to_string()))?;

        let (depose, deposed) = oneshot::channel();
        let journal = Journal::new(&self.view, self.log, &self.outlet, &self.clock, depose).start();
        let settings = Settings { pools: self.view.pool_settings(), ..(*self.settings).clone() };
        let shared = Rc::new(Shared {
            settings: RefCell::new(Rc::new(settings)),
            began: self.clock.now(),
            expander: self.expander,
            view: Arc::clone(&self.view),
            outlet: self.outlet,
            clock: self.clock,
            random: RefCell::new(self.random),
            waiting_claims: Cell::new(0),
            journal: journal.clone(),
        });
        Ok(Term { fleet: Fleet::new(RegionActor::spawn(shared), journal), deposed })
    }
}

/// What the actors of one term have in common. They all run on one thread.
pub(crate) struct Shared {
    settings: RefCell<Rc<Settings>>,
    pub began: Timestamp,
    pub expander: Option<Arc<dyn RemoteExpander>>,
    pub view: Arc<View>,
    pub outlet: Arc<dyn Outlet>,
    clock: Arc<dyn Clock>,
    random: RefCell<StdRng>,
    /// The length of all planners' queues together.
    pub waiting_claims: Cell<usize>,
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
        if !batch.is_empty() {
            self.journal.do_send(batch);
        }
    }
}
