//! Routes claims and requests to the Planners, and keeps two claims from taking one id.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use actix::{Actor, Addr, AsyncContext, Context, Handler};
use sandfleet_events::{
    ApiError, ErrorCode, PoolId, RegionChange, SandboxKey, TenantId, Timestamp, TokenId, Uid, ValidClaim,
    WarmShare, WorkerId,
};

use super::claims::{answer_claim, answer_request, claimed_event};
use super::roll_call::RollCall;
use super::templates::{pin, pin_as_before};
use super::{Control, RegionCommand, no_such_sandbox};
use crate::alarm::{Alarm, Sleeper};
use crate::journal::{Batch, Reply};
use crate::planner::{PlannerActor, PlannerCommand};
use crate::sandbox::Request;
use crate::spills::spill;
use crate::term::Shared;
use crate::tombstones::Tombstones;
use crate::worker::WorkerActor;
use crate::{Caller, Receipt, SandboxRecord};

const SHORTEST_SWEEP_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct RegionActor {
    /// Each with the number of commands that it has been sent.
    pub(super) planners: HashMap<PoolId, (Addr<PlannerActor>, u64)>,
    pub(super) workers: HashMap<WorkerId, Addr<WorkerActor>>,
    /// Ids whose claim is not committed yet, each with the commands that wait to learn its fate.
    /// For every other id the view is the authority.
    pub(super) reserved: HashMap<SandboxKey, Vec<RegionCommand>>,
    /// Claims that a restore has held back.
    pub(super) held: BTreeMap<Uid, SandboxRecord>,
    pub(super) roll_call: Option<RollCall>,
    /// Made when an agent first tells of revocations.
    pub(super) tokens_by_proof: Option<HashMap<Uid, TokenId>>,
    /// How many changes to each pool's settings are not committed yet.
    pub(super) changing: HashMap<PoolId, usize>,
    pub(super) tombstones: Tombstones<WorkerId>,
    /// Set while a control is uncommitted. The door bounds it.
    pub(super) waiting_controls: Option<VecDeque<(Box<Control>, Reply<()>)>>,
    /// What the Planners have been told to keep warm.
    pub(super) warm_wanted: Vec<(PoolId, WarmShare)>,
    pub(super) shared: Rc<Shared>,
    alarm: Alarm,
}

impl actix::Message for RegionCommand {
    type Result = ();
}

impl Actor for RegionActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.begin(ctx, |actor, ctx| actor.wake(actor.shared.now(), ctx));
    }
}

impl Handler<RegionCommand> for RegionActor {
    type Result = ();

    fn handle(&mut self, command: RegionCommand, ctx: &mut Context<Self>) {
        match command {
            RegionCommand::Claim { tenant, claim, reply } => self.claim(tenant, claim, reply, ctx),
            RegionCommand::Settled(key) => {
                for command in self.reserved.remove(&key).unwrap_or_default() {
                    self.handle(command, ctx);
                }
            }
            RegionCommand::Request(request) => self.route(request, ctx),
            RegionCommand::Register { worker, reply } => self.register_ahead(worker, reply, ctx),
            RegionCommand::Operate { worker, operation, reply } => self.operate(&worker, operation, reply),
            RegionCommand::Signal { worker, signal, pass } => self.signal(&worker, signal, pass, ctx),
            RegionCommand::Found(findings) => self.weigh(*findings, ctx),
            RegionCommand::Adopted { key, unadopted } => {
                self.held.extend(unadopted.map(|claim| (claim.uid, *claim)));
                self.record_with_id_reserved(key, Batch::default(), ctx);
            }
            RegionCommand::Deleted(worker) => drop(self.workers.remove(&worker)),
            RegionCommand::Tombstoned(machine) => self.tombstones.add(machine),
            RegionCommand::ScaleInUnregistered { pool, machine, reason } => {
                self.scale_in_unregistered(pool, machine, reason);
            }
            RegionCommand::Configure { pool, changes, cas, reply } => {
                let answer = self.configure(&pool, changes, cas, &reply.caller, ctx);
                self.shared.answer(reply, answer);
            }
            RegionCommand::Control(control, reply) => self.queue_control(control, reply, ctx),
            RegionCommand::ChangeKeys(change, reply) => {
                let answer = self.change_keys(change, reply.caller.token.clone());
                self.shared.answer(reply, answer);
            }
            RegionCommand::TokensRevoked => self.review_lockouts(),
            RegionCommand::NextControl => {
                self.announce_deletions();
                self.review_lockouts();
                self.announce_warm_templates(ctx);
                self.take_next_control(ctx);
            }
            RegionCommand::Configured(pool) => self.note_committed(&pool),
            RegionCommand::Inventory { pool, reported, reply } => {
                let checked = self.check_room_for(&pool);
                self.ask_planner(
                    &pool,
                    checked,
                    reply,
                    |reply| PlannerCommand::Inventory(reported, reply),
                    ctx,
                );
            }
            RegionCommand::ShowPlan { pool, reply } => {
                self.ask_planner(&pool, self.check_exists(&pool), reply, PlannerCommand::ShowPlan, ctx);
            }
            RegionCommand::Roll { pool, reply } => {
                self.ask_planner(&pool, self.check_exists(&pool), reply, PlannerCommand::Roll, ctx);
            }
            RegionCommand::Idle { pool, commands } => {
                // With a command still on its way, it is not idle.
                if self.planners.get(&pool).is_some_and(|&(_, sent)| sent == commands) {
                    self.planners.remove(&pool);
                }
            }
        }
    }
}

impl Sleeper for RegionActor {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    /// Dropping ended sandboxes is an event, so every replay drops the same ones whatever its settings.
    fn wake(&mut self, _: Timestamp, ctx: &mut Context<Self>) {
        let (now, keep) = (self.shared.now(), self.shared.settings().leases.keep_ended);
        let ended_before = now - keep;
        if self.shared.view.earliest_end().is_some_and(|ended_at| ended_at < ended_before) {
            self.shared.record(Batch::of(RegionChange::EndedSandboxesDropped { ended_before }));
        }
        let next = self.check_roll_call(now, ctx).unwrap_or(now + SHORTEST_SWEEP_PAUSE.max(keep / 60));
        self.wake_by(Some(next), now, ctx);
    }
}

impl RegionActor {
    /// Spawns the Region, and every other actor that the view calls for.
    pub fn spawn(shared: Rc<Shared>) -> Addr<Self> {
        Self::create(|ctx| {
            let (planners, workers, reserved, changing, waiting_controls, alarm) = Default::default();
            let (tombstones, warm_wanted) = (shared.view.tombstones(), shared.view.warm_wanted());
            let mut region = Self {
                planners,
                workers,
                reserved,
                held: BTreeMap::new(),
                roll_call: RollCall::if_due(&shared.settings(), shared.now()),
                tokens_by_proof: None,
                changing,
                waiting_controls,
                tombstones,
                warm_wanted,
                shared,
                alarm,
            };
            region.recover(ctx);
            region
        })
    }

    pub(super) fn planner_for_one_command(
        &mut self,
        pool: &PoolId,
        ctx: &Context<Self>,
    ) -> &Addr<PlannerActor> {
        let spawn = || PlannerActor::spawn(pool.clone(), ctx.address(), &self.shared);
        let (planner, commands) = self.planners.entry(pool.clone()).or_insert_with(|| (spawn(), 0));
        *commands += 1;
        planner
    }

    fn claim(
        &mut self,
        tenant: TenantId,
        mut claim: Box<ValidClaim>,
        reply: Reply<Receipt>,
        ctx: &Context<Self>,
    ) {
        if let Err(error) = self.check_caller(&reply.caller) {
            return self.shared.answer(reply, Err(error));
        }
        if let Some(limits) =
            self.shared.view.controls().tenants.get(&tenant).filter(|_| !claim.names_priority)
        {
            claim.spec.priority = claim.spec.priority.min(limits.settings.max_priority);
        }
        let key = claim.id.clone().map(|id| SandboxKey { tenant: tenant.clone(), id });
        if let Some(waiting) = key.as_ref().and_then(|key| self.reserved.get_mut(key)) {
            return waiting.push(RegionCommand::Claim { tenant, claim, reply });
        }
        let now = self.shared.now();
        let existing = key.as_ref().and_then(|key| self.shared.view.sandbox(key).ok());
        if let Some(existing) = existing.as_ref().filter(|record| record.holds_its_id()) {
            pin_as_before(&mut claim, existing);
        } else if let Some(roll_call) = self.roll_call.as_mut().filter(|_| key.is_some()) {
            return roll_call.claims.push(RegionCommand::Claim { tenant, claim, reply });
        }
        if let Some(answer) = answer_claim(&claim, existing.as_deref(), &self.shared.settings().keys, now) {
            return self.shared.answer(reply, answer);
        }
        let since = now - self.shared.settings().leases.keep_ended;
        if let Some(Err(error)) = key.as_ref().map(|key| self.shared.view.check_id_is_free(key, since)) {
            return self.shared.answer(reply, Err(error));
        }
        let spills = claim.spills;
        if let Some(error) =
            key.as_ref().filter(|_| spills).and_then(|key| self.shared.view.spills().repeat(key, now))
        {
            return self.shared.answer(reply, Err(error));
        }
        let pool = claim.spec.pool.clone();
        let checked = self.check_may_claim(&reply.caller).and_then(|()| self.check_room_for(&pool));
        match checked.and_then(|()| pin(&mut claim, &tenant, &self.shared.view)) {
            Ok(()) => {}
            Err(why) if spills => return self.pass_on(key, why, reply, ctx),
            Err(error) => return self.shared.answer(reply, Err(error)),
        }
        let is_named = key.is_some();
        self.reserved.extend(key.map(|key| (key, Vec::new())));
        let uid = self.shared.new_uid();
        let store_env = |values| {
            self.ensure_data_key();
            self.shared.settings().keys.store_env(uid, values, self.shared.new_salt())
        };
        let mut event = Box::new(claimed_event(tenant, *claim, uid, store_env, now));
        event.asked_by.clone_from(&reply.caller.token);
        let command = PlannerCommand::Claim { event, is_named, spills, reply };
        self.planner_for_one_command(&pool, ctx).do_send(command);
    }

    fn check_may_claim(&self, caller: &Caller) -> Result<(), ApiError> {
        if self.shared.settings().scheduler.reject_claims && !caller.is_admin {
            let message =
                "an operator has set reject_claims, so only admins may claim: try again once it is lifted";
            return Err(ApiError::new(ErrorCode::Forbidden, message));
        }
        Ok(())
    }

    fn pass_on(
        &mut self,
        key: Option<SandboxKey>,
        why: ApiError,
        reply: Reply<Receipt>,
        ctx: &Context<Self>,
    ) {
        let mut batch = Batch::default();
        let refusal = spill(&self.shared.view, key.clone(), why, self.shared.now(), &mut batch);
        batch.reply(reply, Err(refusal));
        if let Some(key) = key {
            self.reserved.insert(key.clone(), Vec::new());
            let region = ctx.address();
            batch.after_commit(move || region.do_send(RegionCommand::Settled(key)));
        }
        self.shared.record(batch);
    }

    fn route(&mut self, request: Request, ctx: &Context<Self>) {
        if let Some(waiting) = self.reserved.get_mut(&request.key) {
            return waiting.push(RegionCommand::Request(request));
        }
        if let Err(error) = self.check_caller(&request.reply.caller) {
            return self.shared.answer(request.reply, Err(error));
        }
        let Ok(sandbox) = self.shared.view.sandbox(&request.key) else {
            return self.shared.answer(request.reply, Err(no_such_sandbox(&request.key)));
        };
        match answer_request(request.action, &sandbox, self.shared.now()) {
            Some(answer) => self.shared.answer(request.reply, answer),
            None if self.held.contains_key(&sandbox.uid) => self.answer_for_held(sandbox.uid, request, ctx),
            None => self
                .planner_for_one_command(&sandbox.spec.pool, ctx)
                .do_send(PlannerCommand::Request(sandbox.uid, request)),
        }
    }
}
