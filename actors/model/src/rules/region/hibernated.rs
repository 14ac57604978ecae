//! Hibernated sandboxes, and the parts of checkpoints that nothing names any more.
//!
//! Only the view has such a sandbox, so a million cost the actors nothing. The Region records what becomes of one, and
//! keeps its id reserved until the view shows that.

use sandfleet_events::{
    ApiError, Ending, ErrorCode, LeaseRequest, OperatorChange, PartId, Reason, Resumption, SandboxChange,
    Saved, Timestamp,
};

use super::state::RegionDecider;
use crate::errors::{cannot_move, may_run_elsewhere};
use crate::records::sandbox::{Receipt, SandboxRecord, ending};
use crate::records::saved::Standing;
use crate::rules::commands::actors::{PlannerCommand, RegionCommand};
use crate::rules::commands::batch::Batch;
use crate::rules::commands::output::RegionTell;
use crate::rules::commands::requests::{Action, LeaseChange, Reply, Request};
use crate::rules::leases::grant;

/// So that a mass expiry holds up no other work for long.
const EXPIRED_AT_ONCE: usize = 2048;
const PARTS_PER_EVENT: usize = 4096;

impl RegionDecider {
    pub(super) fn answer_for_hibernated(&mut self, sandbox: &SandboxRecord, request: Request) {
        let (settings, now) = (self.shared.settings(), self.now);
        let change = match request.action {
            Action::Release => ending(Reason::Released, now).into(),
            Action::ChangeEgress(ref egress) => match sandbox.egress_changed(egress, now) {
                Some(change) => change,
                None => return self.answer(request.reply, Ok(sandbox.receipt(false))),
            },
            Action::Move(_) => {
                return self.answer(
                    request.reply,
                    Err(cannot_move("it is hibernated: resume it, which places it anew")),
                );
            }
            Action::Change(LeaseChange::Pause { .. }) => {
                return self.answer(request.reply, Ok(sandbox.receipt(false)));
            }
            Action::Change(LeaseChange::Renew(lease)) if sandbox.lease_until().is_some() => {
                SandboxChange::Renewed { deadline: grant(lease, &sandbox.spec.pool, &settings, now) }
            }
            Action::Change(LeaseChange::Renew(_)) => {
                let message = format!("sandbox {} is paused: resume it, which grants a new ttl", sandbox.key);
                return self.answer(request.reply, Err(ApiError::conflict(message)));
            }
            Action::Change(change) => return self.resume(sandbox, change, request),
        };
        self.change_hibernated(sandbox, change, Some(request.reply));
    }

    fn change_hibernated(
        &mut self,
        sandbox: &SandboxRecord,
        change: SandboxChange,
        reply: Option<Reply<Receipt>>,
    ) {
        let mut sandbox = sandbox.clone();
        let mut batch = Batch::of(sandbox.record(change));
        if let Some(reply) = reply {
            batch.attribute(&reply.caller);
            batch.reply(reply, Ok(sandbox.receipt(true)));
        }
        self.record_with_id_reserved(sandbox.key, batch);
    }

    fn resume(&mut self, sandbox: &SandboxRecord, change: LeaseChange, request: Request) {
        let is_in_doubt = sandbox.standing() == Some(Standing::FromBackup);
        if let Some(barrier) = self.barrier.as_mut().filter(|_| is_in_doubt) {
            return barrier.claims.push(RegionCommand::Request(request));
        }
        let checked = if is_in_doubt { self.check_runs_nowhere(sandbox) } else { Ok(()) };
        let checked = checked.and_then(|()| self.check_room_for(&sandbox.spec.pool));
        match checked.and_then(|()| self.resumption_of(sandbox, change)) {
            Ok(resumption) => {
                self.reserved.insert(sandbox.key.clone(), Vec::new());
                let wake = PlannerCommand::Wake {
                    sandbox: Box::new(sandbox.clone()),
                    resumption,
                    reply: request.reply,
                };
                self.tell_planner(&sandbox.spec.pool, wake);
            }
            Err(error) => self.answer(request.reply, Err(error)),
        }
    }

    /// A sandbox that a backup has as hibernated may have been resumed since, which only its agent knows.
    fn check_runs_nowhere(&self, sandbox: &SandboxRecord) -> Result<(), ApiError> {
        let workers = self.shared.view.worker_records();
        // A worker that is lost may only be cut off.
        let suspect =
            workers.iter().find(|worker| worker.is_unverified || worker.spared.contains_key(&sandbox.uid));
        let Some(worker) = suspect else {
            let awaits_agents = self.shared.settings().hints.awaits_agents;
            return if awaits_agents { Err(may_run_elsewhere(&sandbox.key)) } else { Ok(()) };
        };
        let message = format!(
            "worker {} has not reported since the restore, and may be running sandbox {}: try again, or have it deleted if it is gone",
            worker.id, sandbox.key
        );
        Err(ApiError::new(ErrorCode::SandboxUnreachable, message))
    }

    fn resumption_of(&self, sandbox: &SandboxRecord, change: LeaseChange) -> Result<Resumption, ApiError> {
        let (settings, now) = (self.shared.settings(), self.now);
        let keeps = if matches!(change, LeaseChange::Restart(_)) { Saved::Files } else { Saved::Memory };
        if keeps == Saved::Memory && sandbox.memory_to_restore().is_none() {
            return Err(ApiError::conflict(format!(
                "only the files of sandbox {} were saved, and its memory is gone: resume it with memory set to false (--no-memory), to start it afresh from them",
                sandbox.key
            )));
        }
        let (ttl_seconds, deadline) = match sandbox.lease_to_resume(change, &settings, now) {
            LeaseRequest::Default => (None, None),
            LeaseRequest::For(ttl) => (Some(ttl.as_secs()), None),
            until @ LeaseRequest::Until(_) => (None, Some(grant(until, &sandbox.spec.pool, &settings, now))),
        };
        Ok(Resumption { since: now, keeps, ttl_seconds, deadline, is_move: false })
    }

    /// Ends those whose pause has lasted too long.
    pub(super) fn expire_hibernated(&mut self) {
        for (deadline, uid) in self.shared.view.first_hibernated(EXPIRED_AT_ONCE) {
            if self.expires_at(deadline) > self.now {
                return;
            }
            let sandbox = self
                .shared
                .view
                .sandbox_by_uid(uid)
                .filter(|sandbox| !self.reserved.contains_key(&sandbox.key));
            if let Some(sandbox) = sandbox {
                let message = Some("it was paused for leases.max_paused".to_owned());
                self.change_hibernated(
                    &sandbox,
                    Ending { message, ..ending(Reason::Expired, self.now) }.into(),
                    None,
                );
            }
        }
    }

    /// Nobody can resume a sandbox in an outage.
    fn expires_at(&self, deadline: Timestamp) -> Timestamp {
        self.shared.outages.grace(Timestamp::MIN, deadline, self.now).unwrap_or(deadline).max(deadline)
    }

    pub(super) fn next_hibernated_expiry(&self) -> Option<Timestamp> {
        self.shared.view.first_hibernated(1).first().map(|&(deadline, _)| self.expires_at(deadline))
    }

    /// Whoever gives a part a new name first checks that the view has another. So a part that the view lacks both now,
    /// and once all that was decided by now is committed, is never named again.
    pub(super) fn collect(
        &mut self,
        mut parts: Vec<PartId>,
        is_second_look: bool,
        reply: Reply<Vec<PartId>>,
    ) {
        parts.retain(|&part| !self.shared.view.names_part(part));
        if !is_second_look {
            let again = RegionCommand::Collect { parts, is_second_look: true, reply };
            return self.output.tells.push(RegionTell::AfterCommit(again));
        }
        if self.shared.view.revision() < 2 {
            parts.clear();
        }
        for parts in parts.chunks(PARTS_PER_EVENT) {
            self.record(Batch::of(OperatorChange::PartsCollected { parts: parts.to_vec() }.asked_by(None)));
        }
        self.answer(reply, Ok(parts));
    }
}
