//! Pausing, resuming and moving sandboxes.

use std::time::Duration;

use backon::Retryable;
use sandfleet_bus::internal::{DEFAULT_RENEW_TIMEOUT, DEFAULT_SAVE_TIMEOUT, retry_policy};
use sandfleet_events::{
    ApiError, ErrorCode, MoveOptions, PauseOptions, PauseWait, ResumeOptions, Sandbox, SandboxKey,
    SandboxState, SaveFailureCause, Saved, TokenId,
};
use sandfleet_model::{Caller, LeaseChange, Receipt, SandboxRecord};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::sandboxes::{Progress, checked_timeout};
use crate::errors::{save_refusal, try_again};
use crate::state::Api;

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(400);

/// What has come of a request. None while it is under way.
type Verdict = Option<Result<(), ApiError>>;

fn judge_pause(sandbox: &SandboxRecord, pause: &Receipt, wait: PauseWait) -> Verdict {
    if sandbox.is_hibernated() {
        return Some(Ok(()));
    }
    if wait == PauseWait::Frozen {
        return sandbox.has_confirmed(pause).then_some(Ok(()));
    }
    let key = &sandbox.key;
    if sandbox.state() != SandboxState::Paused {
        let message = format!("sandbox {key} was resumed before it was {wait}: pause it again");
        return Some(Err(ApiError::conflict(message)));
    }
    if wait == PauseWait::Saved && sandbox.checkpoint().is_some() {
        return Some(Ok(()));
    }
    let asks_for_memory = sandbox.pause().is_some_and(|pause| pause.keeps == Saved::Memory);
    if let Some(why) = sandbox.memory_failure().filter(|_| wait == PauseWait::Hibernated && asks_for_memory) {
        return Some(Err(ApiError::conflict(format!(
            "sandbox {key} is paused on its worker, since its memory cannot be saved: {why}. \
             To keep only its files, pause it with memory set to false (--no-memory)"
        ))));
    }
    let what = || format!("sandbox {key} is paused on its worker, and is not saved yet");
    // A failure to save memory is followed by a save of the files.
    if let Some(failure) = sandbox.save_failure().filter(|failure| failure.cause != SaveFailureCause::Memory)
    {
        return Some(Err(save_refusal(failure.cause, &what(), &failure.message)));
    }
    let cannot_be_saved = sandbox.has_confirmed(pause) && sandbox.saves().zip(sandbox.pause()).is_none();
    let why = "its agent and every server must be of a release that saves sandboxes, so upgrade them";
    cannot_be_saved.then(|| Err(ApiError::conflict(format!("{}: {why}", what()))))
}

fn judge_resume(sandbox: &SandboxRecord, resume: &Receipt) -> Verdict {
    if sandbox.is_hibernated() {
        let why = sandbox.show().status.message.unwrap_or_else(|| "it was paused again".to_owned());
        let message =
            format!("sandbox {} is still paused, and has lost nothing: {why}. Resume it again", sandbox.key);
        return Some(Err(ApiError::new(ErrorCode::NoCapacity, message)));
    }
    (sandbox.resumption().is_none() && sandbox.has_confirmed(resume)).then_some(Ok(()))
}

fn judge_move(sandbox: &SandboxRecord, before: &SandboxRecord, options: &MoveOptions) -> Verdict {
    if sandbox.is_moving() || sandbox.resumption().is_some() {
        return None;
    }
    let key = &sandbox.key;
    let has_arrived = match &options.worker {
        Some(wanted) => sandbox.worker() == Some(wanted),
        None => sandbox.moves() > before.moves(),
    };
    if has_arrived {
        return Some(Ok(()));
    }
    let status = sandbox.show().status;
    let place = status.worker.map_or_else(|| "is hibernated".to_owned(), |on| format!("is on worker {on}"));
    let what = format!("sandbox {key} has not moved as asked, and {place}");
    Some(Err(match sandbox.save_failure() {
        Some(failure) if failure.cause == SaveFailureCause::Quota => {
            save_refusal(failure.cause, &what, &failure.message)
        }
        Some(failure) => ApiError::conflict(format!("{what}: {}", failure.message)),
        None => ApiError::conflict(format!(
            "{what}: {}",
            status.message.as_deref().unwrap_or("its timeline says why. Try again")
        )),
    }))
}

impl Api {
    pub async fn pause(
        &self,
        caller: &Caller,
        key: SandboxKey,
        options: &PauseOptions,
        wait: PauseWait,
        timeout: Option<Duration>,
    ) -> Result<(Progress, Sandbox), ApiError> {
        let keeps = if options.memory == Some(false) { Saved::Files } else { Saved::Memory };
        let (progress, sandbox) = self.pause_keeping(caller, key.clone(), keeps, wait, timeout).await?;
        if keeps == Saved::Files && sandbox.status.saved == Some(Saved::Memory) {
            return Err(ApiError::conflict(format!(
                "sandbox {key} is paused, and its memory is saved already: to drop that, resume it with memory set to false (--no-memory), and pause it again"
            )));
        }
        Ok((progress, sandbox))
    }

    async fn pause_keeping(
        &self,
        caller: &Caller,
        key: SandboxKey,
        keeps: Saved,
        wait: PauseWait,
        timeout: Option<Duration>,
    ) -> Result<(Progress, Sandbox), ApiError> {
        let default = if wait == PauseWait::Frozen { DEFAULT_RENEW_TIMEOUT } else { DEFAULT_SAVE_TIMEOUT };
        let timeout = checked_timeout(timeout, default)?;
        let hibernates = wait == PauseWait::Hibernated || keeps == Saved::Files;
        let receipt =
            self.fleet(caller).await?.change_lease(key, LeaseChange::Pause { keeps, hibernates }).await?;
        self.follow(&receipt, sleep(timeout), |sandbox| judge_pause(sandbox, &receipt, wait)).await
    }

    /// `is_wake` says that a call asks for it, and not the sandbox's owner.
    pub async fn resume(
        &self,
        caller: &Caller,
        key: SandboxKey,
        options: &ResumeOptions,
        is_wake: bool,
        timeout: Option<Duration>,
    ) -> Result<(Progress, Sandbox), ApiError> {
        let fleet = self.fleet(caller).await?;
        let before = self.view.sandbox(&key)?;
        let restarts = options.memory == Some(false);
        let is_leaving = before.pause().is_some_and(|pause| pause.hibernates);
        let is_placed_anew =
            restarts || is_leaving || before.is_hibernated() || before.resumption().is_some();
        let default = if is_placed_anew { DEFAULT_SAVE_TIMEOUT } else { DEFAULT_RENEW_TIMEOUT };
        let timeout = checked_timeout(timeout, default)?;
        let lease = options.lease();
        let change = match (restarts, is_wake) {
            (true, _) if before.state() != SandboxState::Running => {
                self.hibernate_for_restart(caller, &before).await?;
                LeaseChange::Restart(lease)
            }
            (_, true) => LeaseChange::Wake(lease),
            (_, false) => LeaseChange::Resume(lease),
        };
        let give_up_at = Instant::now() + timeout;
        // A sandbox that must leave its worker can be resumed only once it is saved, and one from a backup only once
        // the agents have reported.
        let may_pass = |error: &ApiError| {
            error.code == ErrorCode::SandboxUnreachable
                || error.code == ErrorCode::Overloaded && before.pause().is_some()
        };
        let receipt = (|| fleet.change_lease(key.clone(), change))
            .retry(retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY))
            .when(|error| may_pass(error) && Instant::now() + MAX_RETRY_DELAY < give_up_at)
            .await?;
        self.follow(&receipt, sleep_until(give_up_at), |sandbox| judge_resume(sandbox, &receipt)).await
    }

    /// A fresh start is made from a checkpoint, so a sandbox that is still on its worker must first leave it.
    async fn hibernate_for_restart(&self, caller: &Caller, sandbox: &SandboxRecord) -> Result<(), ApiError> {
        if sandbox.state() != SandboxState::Paused || sandbox.worker().is_none() {
            return Ok(());
        }
        match self
            .pause_keeping(caller, sandbox.key.clone(), Saved::Files, PauseWait::Hibernated, None)
            .await?
            .0
        {
            Progress::Done | Progress::Repeated => Ok(()),
            Progress::UnderWay => Err(ApiError::unavailable(format!(
                "the files of sandbox {} are still being saved: resume it again",
                sandbox.key
            ))),
        }
    }

    /// A tenant's move costs what its own pause and resume would. Only an operator may say where it goes.
    pub async fn move_sandbox(
        &self,
        caller: &Caller,
        key: SandboxKey,
        options: &MoveOptions,
        timeout: Option<Duration>,
    ) -> Result<(Progress, Sandbox), ApiError> {
        let give_up_at = Instant::now() + checked_timeout(timeout, DEFAULT_SAVE_TIMEOUT)?;
        let is_operator = caller.is_admin || caller.token == Some(TokenId::bus());
        if options.worker.is_some() && !is_operator {
            let message = "worker: only an admin may choose a worker: leave it out";
            return Err(ApiError::new(ErrorCode::Forbidden, message));
        }
        let fleet = self.fleet(caller).await?;
        let before = self.view.sandbox(&key)?;
        let worker = options.worker.clone();
        // The move is logged only once its target has the image, and it goes on if the caller leaves before then.
        let asking = tokio::spawn(async move { fleet.move_sandbox(key, worker).await });
        // Even a caller who will not wait is to hear of a refusal.
        let least = Instant::now() + DEFAULT_RENEW_TIMEOUT;
        let Ok(receipt) = timeout_at(give_up_at.max(least), asking).await else {
            return Ok((Progress::UnderWay, self.view.sandbox(&before.key)?.show()));
        };
        let receipt = receipt.map_err(try_again)??;
        self.follow(&receipt, sleep_until(give_up_at), |sandbox| judge_move(sandbox, &before, options)).await
    }

    /// Waits for a verdict on a request that is committed, or for the sandbox's end.
    async fn follow(
        &self,
        request: &Receipt,
        give_up: impl Future<Output = ()>,
        judge: impl Fn(&SandboxRecord) -> Verdict,
    ) -> Result<(Progress, Sandbox), ApiError> {
        let judge = |sandbox: &SandboxRecord| sandbox.refusal_if_over().map(Err).or_else(|| judge(sandbox));
        let sandbox = self.view.wait_for(request, give_up, |sandbox| judge(sandbox).is_some()).await?;
        let progress = judge(&sandbox).transpose()?.map_or(Progress::UnderWay, |()| Progress::Done);
        Ok((progress, sandbox.show()))
    }
}
