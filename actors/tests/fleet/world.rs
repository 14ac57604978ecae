//! A region under test. Dropping it runs the invariant checker over its log, and tries a snapshot of it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use rand::SeedableRng;
use rand::rngs::StdRng;
use sandfleet_actors::{
    Candidate, Clock, Fleet, Log, LogError, MemoryLog, Outlet, RemoteExpander, Restore, VirtualClock,
};
use sandfleet_events::agent::{Heartbeat, Order, Report, ReportedState, Reports, SaveOrder, SaveOutcome};
use sandfleet_events::frame::{Frame, FrameBuilder, Head};
use sandfleet_events::{
    Ability, ApiError, Checkpoint, Claim, Digest, Encoding, Event, Fields, LeaseRequest, Part, Reason,
    RegionChange, Restored, Sandbox, SandboxKey, SandboxState, SaveFailureCause, Saved, Saves, Template,
    TemplateKey, Timestamp, Uid, WarmStock, Worker, WorkerId,
};
use sandfleet_model::{
    Addressee, Checker, Control, Decoder, LastKnownState, LeaseChange, Operation, Receipt, RestoreEvidence,
    Settings, Snapshot, View,
};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinHandle, spawn_local};

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Virtual time passes only once every actor is idle, so this also waits for them to settle.
pub async fn pass(count: u64) {
    tokio::time::sleep(seconds(count) + Duration::from_millis(1)).await;
}

pub fn key(id: &str) -> SandboxKey {
    SandboxKey { tenant: Default::default(), id: id.parse().unwrap() }
}

/// `owner` is a tenant, or empty for a shared template. Its image is named by the text `image`.
pub fn template(name: &str, owner: &str, image: &str, settings: Value) -> Template {
    let key = TemplateKey { name: name.parse().unwrap(), tenant: owner.parse().ok() };
    let digest = Digest::of(&[image.as_bytes()]);
    let mut template =
        Template::new(key, digest, &Default::default(), image.to_owned(), Timestamp::default());
    template.settings = serde_json::from_value(settings).unwrap();
    template
}

/// What the heartbeat of an agent says that saves memory, on a CPU with these features.
pub fn saving(cpu_features: u32) -> Value {
    json!({"platforms": [{"format": "test", "version": 1, "cpu_features": [cpu_features]}]})
}

/// What the heartbeat of an agent says that has every ability, and keeps sandboxes warm.
pub fn able() -> Value {
    json!({"labels": Ability::labels(Ability::ALL), "warm": {}})
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manner {
    Obedient,
    FailsStarts,
    /// It answers each `start` by saying that it is still at it.
    FetchesImages,
    /// It beats, and ignores its orders.
    Deaf,
    Silent,
}

pub struct Agent {
    pub manner: Manner,
    pub heartbeat: Heartbeat,
    pub orders: Vec<Order>,
    /// The policy in force for each sandbox that it was given one for.
    pub egress: BTreeMap<Uid, Arc<sandfleet_events::agent::EgressOrder>>,
    /// What it can save of a sandbox, if its heartbeat has platforms.
    pub keeps: Saved,
    pub saves: Saving,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Saving {
    Stores,
    /// With the cause `Memory`, it still saves files.
    Fails(SaveFailureCause),
    /// It has room for the files alone.
    LacksRoom,
    /// It freezes the sandbox, and never says more.
    Hangs,
}

/// Holds appends while `is_open` is false.
pub struct Disk {
    log: MemoryLog,
    pub is_open: watch::Sender<bool>,
    /// It then takes appends, and never says where the log ends.
    pub hides_its_end: AtomicBool,
}

/// One server's way to the disk. Once that is cut, nothing can leave its actors, as after a crash.
struct Cable {
    disk: Arc<Disk>,
    is_cut: AtomicBool,
}

impl Cable {
    fn carry(
        &self,
        call: impl FnOnce(&MemoryLog) -> BoxFuture<'static, Result<u64, LogError>> + Send + 'static,
    ) -> BoxFuture<'static, Result<u64, LogError>> {
        if self.is_cut.load(Ordering::Relaxed) {
            return std::future::pending().boxed();
        }
        let disk = Arc::clone(&self.disk);
        async move {
            drop(disk.is_open.subscribe().wait_for(|&is_open| is_open).await);
            call(&disk.log).await
        }
        .boxed()
    }
}

impl Log for Cable {
    fn append(&self, after: u64, frame: Vec<u8>) -> BoxFuture<'static, Result<u64, LogError>> {
        self.carry(move |log| log.append(after, frame))
    }

    fn last_sequence(&self) -> BoxFuture<'static, Result<u64, LogError>> {
        if self.disk.hides_its_end.load(Ordering::Relaxed) {
            return std::future::pending().boxed();
        }
        self.carry(MemoryLog::last_sequence)
    }
}

struct Wire(mpsc::UnboundedSender<(Addressee, Vec<Order>)>);

impl Outlet for Wire {
    fn send_orders(&self, orders: Vec<(Addressee, Vec<Order>)>) {
        orders.into_iter().for_each(|bundle| drop(self.0.send(bundle)));
    }

    fn note_dropped(&self, _: &'static str, _: &str) {}
}

type Agents = Rc<RefCell<BTreeMap<WorkerId, Agent>>>;

pub struct Leader {
    pub fleet: Fleet,
    pub view: Arc<View>,
    pub deposed: oneshot::Receiver<LogError>,
    cable: Arc<Cable>,
    agents: JoinHandle<()>,
}

impl Leader {
    fn crash(&self) {
        self.cable.is_cut.store(true, Ordering::Relaxed);
        self.agents.abort();
    }
}

pub struct World {
    pub leader: Leader,
    pub disk: Arc<Disk>,
    clock: Arc<VirtualClock>,
    settings: Arc<Settings>,
    agents: Agents,
    /// The next leader is given it.
    pub expander: Option<Arc<dyn RemoteExpander>>,
    restore: Option<Restore>,
}

impl World {
    pub async fn new() -> Self {
        Self::with(|_| {}).await
    }

    pub async fn with(adjust: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings::default();
        adjust(&mut settings);
        Self::after(Vec::new(), settings).await
    }

    /// An empty log with an id of its own, at the same time as this one.
    pub async fn successor(&self) -> Self {
        let mut builder = FrameBuilder::default();
        builder.push(
            RegionChange::LeaderElected {
                server: Uid(0).into(),
                term: 1,
                log: Uid(self.now().as_millis()).into(),
            }
            .into(),
        );
        builder.push(RegionChange::RevisionRaised { revision: sandfleet_events::REVISION }.into());
        Self::after(vec![builder.finish(&Head::default(), 1, self.now()).1], (*self.settings).clone()).await
    }

    pub async fn after(frames: Vec<Vec<u8>>, settings: Settings) -> Self {
        let start = frames
            .last()
            .map_or(Timestamp::from_millis(1_800_000_000_000), |last| Frame::decode(last).unwrap().at);
        let disk = Arc::new(Disk {
            log: MemoryLog::with_frames(frames),
            is_open: watch::Sender::new(true),
            hides_its_end: false.into(),
        });
        let (clock, settings, agents) =
            (Arc::new(VirtualClock::starting_at(start)), Arc::new(settings), Agents::default());
        Self {
            leader: elect(&disk, &clock, &settings, &agents, None, None).await,
            disk,
            clock,
            settings,
            agents,
            expander: None,
            restore: None,
        }
    }

    /// Elects another server, and gives the old one, which still runs.
    pub async fn elect_another(&mut self) -> Leader {
        std::mem::replace(
            &mut self.leader,
            elect(
                &self.disk,
                &self.clock,
                &self.settings,
                &self.agents,
                self.expander.clone(),
                self.restore.take(),
            )
            .await,
        )
    }

    pub async fn restart_after(&mut self, outage: u64) {
        self.leader.crash();
        pass(outage).await;
        self.elect_another().await;
        pass(0).await;
    }

    pub async fn restore(&mut self, backup: Snapshot, is_forced: bool) -> Result<Restored, ApiError> {
        self.restore_with(backup, Vec::new(), is_forced).await
    }

    pub async fn restore_with(
        &mut self,
        backup: Snapshot,
        testimonies: Vec<LastKnownState>,
        is_forced: bool,
    ) -> Result<Restored, ApiError> {
        let is_forked = self.frames().iter().all(|frame| frame.hash != backup.head().hash);
        let evidence = RestoreEvidence { is_forked, last_known: testimonies };
        let (answer, answered) = oneshot::channel();
        self.restore = Some(Restore { backup, evidence, is_forced, asked_by: None, answer });
        self.restart_after(0).await;
        answered.await.unwrap()
    }

    pub async fn control(&self, control: Control) -> Result<(), ApiError> {
        let answer = self.leader.fleet.control(control).await;
        pass(0).await;
        answer
    }

    /// Saves the shared template `t`.
    pub async fn save(&self, image: &str, settings: Value) {
        self.control(Control::SaveTemplate(template("t", "", image, settings))).await.unwrap();
    }

    pub async fn schedule(&self, changes: Value) {
        let changes = serde_json::from_value(changes).unwrap();
        self.control(Control::ConfigureScheduler { changes, cas: None }).await.unwrap();
    }

    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    /// Starts an agent with room for four default sandboxes, with `changes` laid over its heartbeat.
    pub async fn join(&self, id: &str, manner: Manner, changes: Value) {
        let mut beat = json!({"worker": id, "instance": "first", "epoch": 1,
                              "capacity": {"cpu_millis": 2000, "memory_mib": 4096, "slots": 10}});
        beat.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let heartbeat: Heartbeat = serde_json::from_value(beat).unwrap();
        self.agents.borrow_mut().insert(
            id.parse().unwrap(),
            Agent {
                manner,
                heartbeat: heartbeat.clone(),
                orders: vec![],
                egress: BTreeMap::new(),
                keeps: Saved::Memory,
                saves: Saving::Stores,
            },
        );
        self.leader.fleet.heartbeat(heartbeat, Encoding::Json, self.now()).await;
        pass(0).await;
    }

    pub async fn join_all(&self, ids: &[&str]) {
        for id in ids {
            self.join(id, Manner::Obedient, json!({})).await;
        }
    }

    /// Agents that save memory.
    pub async fn join_saving(&self, ids: &[&str]) {
        for id in ids {
            self.join(id, Manner::Obedient, saving(1)).await;
        }
    }

    pub fn agent<T>(&self, id: &str, use_it: impl FnOnce(&mut Agent) -> T) -> T {
        use_it(self.agents.borrow_mut().get_mut(&id.parse().unwrap()).unwrap())
    }

    pub fn turn(&self, id: &str, manner: Manner) {
        self.agent(id, |agent| agent.manner = manner);
    }

    /// The claim is not handed over until the future is polled.
    pub fn submit(
        &self,
        id: &str,
        mut body: Value,
    ) -> impl Future<Output = Result<Receipt, ApiError>> + use<> {
        body["id"] = id.into();
        let (fleet, claim) =
            (self.leader.fleet.clone(), serde_json::from_value::<Claim>(body).unwrap().validate().unwrap());
        async move { fleet.claim(Default::default(), claim).await }
    }

    pub async fn claim(&self, id: &str, body: Value) -> Sandbox {
        self.submit(id, body).await.unwrap();
        pass(0).await;
        self.sandbox(id)
    }

    pub async fn release(&self, id: &str) {
        self.leader.fleet.release(key(id)).await.unwrap();
        pass(0).await;
    }

    pub async fn renew(&self, id: &str, ttl: u64) -> Result<Sandbox, ApiError> {
        self.change(id, LeaseChange::Renew(LeaseRequest::For(seconds(ttl)))).await
    }

    pub async fn change(&self, id: &str, change: LeaseChange) -> Result<Sandbox, ApiError> {
        self.leader.fleet.change_lease(key(id), change).await?;
        pass(0).await;
        Ok(self.sandbox(id))
    }

    pub async fn operate(&self, id: &str, operation: Operation) -> Result<Worker, ApiError> {
        let answer = self.leader.fleet.operate(id.parse().unwrap(), operation).await;
        pass(0).await;
        answer
    }

    pub fn sandbox(&self, id: &str) -> Sandbox {
        self.leader.view.sandbox(&key(id)).unwrap().show()
    }

    pub fn state(&self, id: &str) -> SandboxState {
        self.sandbox(id).status.state
    }

    pub fn reason(&self, id: &str) -> Option<Reason> {
        self.sandbox(id).status.reason
    }

    pub fn worker_of(&self, id: &str) -> String {
        self.sandbox(id).status.worker.map(|worker| worker.to_string()).unwrap_or_default()
    }

    pub fn worker(&self, id: &str) -> Worker {
        self.leader.view.worker(&id.parse().unwrap()).unwrap()
    }

    pub fn workers(&self) -> Vec<Worker> {
        self.leader.view.list_workers(None, None, None).unwrap().items
    }

    pub fn live_sandboxes(&self) -> Vec<Sandbox> {
        self.leader.view.list_sandboxes(&Default::default()).unwrap().items
    }

    pub fn frames(&self) -> Vec<Frame> {
        read(&self.disk)
    }

    /// The log as a crash could leave it: after each of its events.
    pub fn every_prefix(&self) -> Vec<Vec<Vec<u8>>> {
        let (mut head, mut frames) = (Head::default(), Vec::new());
        let events = self
            .frames()
            .into_iter()
            .flat_map(|frame| frame.events.into_iter().map(move |event| (frame.at, event)));
        let prefixes = events.map(|(at, event)| {
            let mut builder = FrameBuilder::default();
            builder.push(event);
            let (frame, bytes) = builder.finish(&head, 1, at);
            head = Head::of(&frame);
            frames.push(bytes);
            frames.clone()
        });
        prefixes.collect()
    }

    pub fn events(&self) -> Vec<Event> {
        self.frames().into_iter().flat_map(|frame| frame.events).collect()
    }

    pub fn count(&self, kind: &str) -> usize {
        self.events().iter().filter(|event| event.kind() == kind).count()
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.leader.crash();
        if !std::thread::panicking() {
            let mut checker = Checker::default();
            self.frames().iter().for_each(|frame| checker.check(frame).unwrap());
            assert_a_snapshot_stands_for_the_log(self.frames());
        }
    }
}

pub fn through_bytes(image: &Snapshot) -> Snapshot {
    let mut decoder = Decoder::default();
    image.pieces().for_each(|piece| decoder.push(&piece));
    decoder.finish().unwrap()
}

/// One that is taken half way, with the rest of the log, gives what the whole log does.
fn assert_a_snapshot_stands_for_the_log(frames: Vec<Frame>) {
    let (whole, resumed, half) = (View::default(), View::default(), frames.len() as u64 / 2);
    let mut checker = Checker::default();
    for (sequence, frame) in (1..).zip(frames) {
        whole.apply(sequence, frame.clone()).unwrap();
        if sequence == half {
            let image = through_bytes(&whole.snapshot().with_sandboxes_by_worker());
            checker = Checker::after(&image);
            resumed.load(image);
        } else if sequence > half {
            checker.check(&frame).unwrap();
            resumed.apply(sequence, frame).unwrap();
        }
    }
    assert_eq!(whole.snapshot().show(), resumed.snapshot().show());
    let size = |view: &View| view.snapshot().pieces().map(|piece| piece.len()).sum::<usize>();
    assert_eq!(size(&whole), size(&resumed));
}

fn read(disk: &Disk) -> Vec<Frame> {
    disk.log.frames().iter().map(|bytes| Frame::decode(bytes).unwrap()).collect()
}

async fn elect(
    disk: &Arc<Disk>,
    clock: &Arc<VirtualClock>,
    settings: &Arc<Settings>,
    agents: &Agents,
    expander: Option<Arc<dyn RemoteExpander>>,
    restore: Option<Restore>,
) -> Leader {
    let view = Arc::new(View::default());
    (1..).zip(read(disk)).for_each(|(sequence, frame)| view.apply(sequence, frame).unwrap());
    let (wire, orders) = mpsc::unbounded_channel();
    let cable = Arc::new(Cable { disk: Arc::clone(disk), is_cut: AtomicBool::new(false) });
    let seed = view.position().head.index;
    let candidate = Candidate {
        server: Uid(seed).into(),
        region_keys: sandfleet_model::RegionKeys::new("simulated", []),
        first_token: None,
        first_revision: sandfleet_events::REVISION,
        restore,
        settings: Arc::clone(settings),
        view: Arc::clone(&view),
        log: cable.clone(),
        outlet: Arc::new(Wire(wire)),
        expander,
        clock: clock.clone(),
        random: StdRng::seed_from_u64(seed),
    };
    let term = candidate.lead().await.unwrap();
    let (fleet, clock, agents) = (term.fleet.clone(), Arc::clone(clock), Rc::clone(agents));
    let agents = spawn_local(async move {
        futures::future::join(beat(&fleet, &agents, &clock), obey(&fleet, &agents, orders)).await;
    });
    Leader { fleet: term.fleet, view, deposed: term.deposed, cable, agents }
}

async fn beat(fleet: &Fleet, agents: &Agents, clock: &VirtualClock) {
    loop {
        tokio::time::sleep(seconds(5)).await;
        let beating = |agent: &Agent| (agent.manner != Manner::Silent).then(|| agent.heartbeat.clone());
        let heartbeats: Vec<_> = agents.borrow().values().filter_map(beating).collect();
        for heartbeat in heartbeats {
            fleet.heartbeat(heartbeat, Encoding::Json, clock.now()).await;
        }
    }
}

async fn obey(fleet: &Fleet, agents: &Agents, mut bundles: mpsc::UnboundedReceiver<(Addressee, Vec<Order>)>) {
    while let Some((to, orders)) = bundles.recv().await {
        let answer = agents
            .borrow_mut()
            .get_mut(&to.worker)
            .filter(|agent| agent.heartbeat.instance == to.instance)
            .map(|agent| {
                let pins = orders
                    .iter()
                    .filter_map(|order| if let Order::Prefetch { pin } = order { Some(pin) } else { None });
                let prefetched =
                    pins.filter(|_| agent.manner == Manner::Obedient).map(|pin| pin.image).collect();
                let egress = orders.iter().filter_map(|order| agent.enforce(order)).collect();
                let reports = orders.into_iter().filter_map(|order| agent.follow(order)).collect();
                let mut message = Reports::new(to.instance, agent.heartbeat.epoch, reports);
                message.prefetched = prefetched;
                message.egress = egress;
                message
            });
        if let Some(reports) = answer {
            fleet.reports(to.worker, reports).await;
        }
    }
}

impl Agent {
    fn follow(&mut self, order: Order) -> Option<Report> {
        self.orders.push(order.clone());
        let outcome = if let Order::Save { save, .. } = &order { self.save(save) } else { None };
        let (target, state) = match (order, self.manner) {
            (_, Manner::Deaf | Manner::Silent) => return None,
            (Order::Start { target, .. } | Order::Restore { target, .. }, Manner::FailsStarts) => {
                (target, ReportedState::Failed)
            }
            (Order::Start { target, .. } | Order::Restore { target, .. }, Manner::FetchesImages) => {
                (target, ReportedState::Starting)
            }
            (Order::Warm { version, shares, .. }, _) => {
                if let Some(stock) = self.heartbeat.warm.as_mut().filter(|stock| stock.version <= version) {
                    let ready: Vec<_> = shares.iter().map(|share| share.count).collect();
                    *stock = Fields::<WarmStock> { version, held: ready.iter().sum(), ready, trouble: None }
                        .into();
                }
                return None;
            }
            (Order::Start { target, .. } | Order::Renew(target) | Order::Resume(target), _) => {
                (target, ReportedState::Running)
            }
            (Order::Restore { target, restore, .. }, _) if restore.is_copy => {
                (target, ReportedState::Running)
            }
            (Order::Pause(target) | Order::Save { target, .. } | Order::Restore { target, .. }, _) => {
                (target, ReportedState::Paused)
            }
            (Order::Stop(target), _) => (target, ReportedState::Exited),
            (Order::Epoch { epoch, .. }, _) => {
                self.heartbeat.epoch = self.heartbeat.epoch.max(epoch);
                return None;
            }
            _ => return None,
        };
        let mut report = Report::new(target.id, target.uid, target.version, state);
        report.saves = self.heartbeat.platforms.as_ref().map(|_| Saves { keeps: self.keeps, driver: None });
        report.save = outcome.map(Box::new);
        Some(report)
    }

    /// Each save stores 100 bytes.
    fn save(&self, order: &SaveOrder) -> Option<SaveOutcome> {
        let has_memory = order.keeps == Saved::Memory;
        match self.saves {
            Saving::Hangs => return None,
            Saving::Fails(cause) if cause != SaveFailureCause::Memory || has_memory => {
                return Some(SaveOutcome::Failed {
                    id: order.id,
                    cause,
                    message: "it went wrong".to_owned(),
                });
            }
            Saving::LacksRoom if has_memory => {
                let message = "the disk is full".to_owned();
                return Some(SaveOutcome::Failed { id: order.id, cause: SaveFailureCause::Other, message });
            }
            Saving::Stores | Saving::LacksRoom | Saving::Fails(_) => {}
        }
        let platform = self.heartbeat.platforms.as_ref()?.first().filter(|_| has_memory);
        Some(SaveOutcome::Stored(Arc::new(Checkpoint {
            id: order.id,
            manifest: Digest::default(),
            key: order.key.source,
            parts: vec![Part { id: order.id, bytes: 100 }],
            worker: self.heartbeat.worker.clone(),
            memory: platform.cloned().map(Arc::new),
        })))
    }
}
