//! Pools' settings, and what reaches their Planners from operators and executors.

use std::sync::Arc;

use sandfleet_events::{ApiError, ErrorCode, PoolChange, PoolEvent, PoolId, WorkerId};

use super::state::RegionDecider;
use crate::errors::no_such_pool;
use crate::rules::commands::actors::{PlannerCommand, RegionCommand};
use crate::rules::commands::batch::Batch;
use crate::rules::commands::notices::Retirement;
use crate::rules::commands::output::RegionTell;
use crate::rules::commands::requests::{Caller, Changes, Reply};
use crate::settings::MAX_POOLS;

impl RegionDecider {
    pub(super) fn configure(
        &mut self,
        pool: &PoolId,
        changes: Changes,
        cas: Option<u64>,
        caller: &Caller,
    ) -> Result<(), ApiError> {
        let before = self.shared.settings();
        let settings = Arc::new(before.pool(pool).changed_by(changes)?);
        before.check_pool(&settings)?;
        self.check_cas(pool, cas)?;
        match before.pools.get(pool) {
            Some(present) if *present == settings => return Ok(()),
            None if before.pools.len() >= MAX_POOLS => {
                let message = format!("{MAX_POOLS} pools have settings: change one of those");
                return Err(ApiError::new(ErrorCode::Quota, message));
            }
            _ => {}
        }
        let change = PoolChange::Configured { settings: Arc::clone(&settings) };
        let batch = Batch::of(PoolEvent { pool: pool.clone(), asked_by: caller.token.clone(), change });
        self.output.tells.push(RegionTell::AfterCommit(RegionCommand::Configured(pool.clone())));
        self.record(batch);
        *self.changing.entry(pool.clone()).or_default() += 1;
        self.shared.change_settings(|all| drop(all.pools.insert(pool.clone(), settings)));
        self.tell_planner(pool, PlannerCommand::Configured);
        Ok(())
    }

    fn check_cas(&self, pool: &PoolId, cas: Option<u64>) -> Result<(), ApiError> {
        let present = self.shared.view.pool(pool).map_or(0, |pool| pool.modify_index);
        let difference = match cas {
            Some(cas) if cas != present => format!("has modify_index {present}, not {cas}"),
            Some(_) if self.changing.contains_key(pool) => "has just been changed".to_owned(),
            _ => return Ok(()),
        };
        Err(ApiError::conflict(format!("pool {pool} {difference}: read it again")))
    }

    pub(super) fn note_committed(&mut self, pool: &PoolId) {
        if let Some((pool, count)) = self.changing.remove_entry(pool).filter(|&(_, count)| count > 1) {
            self.changing.insert(pool, count - 1);
        }
    }

    pub(super) fn check_room_for(&self, pool: &PoolId) -> Result<(), ApiError> {
        if self.planners.len() < MAX_POOLS || self.planners.contains_key(pool) {
            return Ok(());
        }
        Err(ApiError::overloaded(format!(
            "pool: {pool} has no workers, and {MAX_POOLS} pools are in use: name one of those"
        )))
    }

    pub(super) fn check_exists(&self, pool: &PoolId) -> Result<(), ApiError> {
        let exists = self.planners.contains_key(pool) || self.shared.view.pool(pool).is_ok();
        if exists { Ok(()) } else { Err(no_such_pool(pool)) }
    }

    pub(super) fn ask_planner<T: Send + 'static>(
        &mut self,
        pool: &PoolId,
        checked: Result<(), ApiError>,
        reply: Reply<T>,
        command: impl FnOnce(Reply<T>) -> PlannerCommand,
    ) {
        match checked {
            Ok(()) => self.tell_planner(pool, command(reply)),
            Err(error) => self.answer(reply, Err(error)),
        }
    }

    /// The Region registers workers, so only it can promise that none will.
    pub(super) fn retire_unregistered(&mut self, pool: PoolId, machine: WorkerId, reason: String) {
        let may_go = !self.workers.contains(&machine) && !self.shared.settings().scheduler.pause_placement;
        if may_go && self.planners.contains_key(&pool) {
            self.tombstones.add(machine.clone());
            let retired = PlannerCommand::Retired(Retirement { machine, uid: None, reason });
            self.output.tells.push(RegionTell::Planner(pool, retired));
        }
    }
}
