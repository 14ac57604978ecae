use super::*;
use crate::runtime::Exit;
use sandfleet_events::{
    Checkpoint, CheckpointKey, Digest, Fields, KeySource, OnDeadline, SaveFailureCause, Saved,
};

const UID: SandboxUid = SandboxUid::new(7);
const STARTED: Attempt = Attempt { uid: UID, binding: 0 };
const LOG: LogId = LogId::new(1);
const OTHER_LOG: LogId = LogId::new(2);

fn target(version: u64) -> Target {
    let deadline = Timestamp::from_millis(version * 100_000);
    Fields::<Target> { id: "a".parse().unwrap(), uid: UID.plain(), version, epoch: 1.into(), deadline }.into()
}

fn allocation() -> Allocation {
    Allocation {
        memory_max_mib: None,
        id: target(2).id,
        uid: UID,
        epoch: 1.into(),
        log: LOG,
        origin: None,
        binding: 0,
        size: Resources::MAX,
        on_deadline: OnDeadline::End,
    }
}

fn lease(version: u64) -> Lease {
    LeaseClock::default().lease(&target(version), OnDeadline::End, false)
}

fn empty() -> Ledger {
    Ledger { log: Some(LOG), ..Ledger::new(1.into(), 1) }
}

fn running() -> (Ledger, watch::Receiver<DesiredState>) {
    let mut ledger = empty();

    let desired = ledger.hold(allocation(), lease(2)).desired;
    ledger.apply(STARTED, StatusUpdate::LeaseInForce(lease(2), None));
    ledger.reports.clear();
    (ledger, desired)
}

fn said(ledger: &mut Ledger) -> Vec<(ReportedState, u64, Option<i32>)> {
    ledger.reports.drain(..).map(|report| (report.state, report.version, report.exit_code)).collect()
}

#[test]
fn a_repeated_start_runs_nothing_and_is_answered_again() {
    let (mut ledger, _) = running();
    assert!(!ledger.should_start(&target(2)));
    assert_eq!(said(&mut ledger), [(ReportedState::Running, 2, None)]);
    ledger.apply(STARTED, StatusUpdate::Exited(Box::new(Exit { exit_code: Some(3), ..Exit::default() })));
    assert!(!ledger.should_start(&target(2)));
    assert_eq!(said(&mut ledger), [(ReportedState::Exited, 2, Some(3)); 2]);
}

#[test]
fn a_start_that_an_earlier_run_tried_runs_nothing() {
    let mut ledger = Ledger { attempted: [(UID, 0)].into(), ..empty() };
    assert!(!ledger.should_start(&target(2)));
    assert_eq!(ledger.reports[0].cause, Some(Cause::Vanished));
}

#[test]
fn an_earlier_runs_word_that_a_copy_never_ran_does_not_vouch_for_a_later_copy() {
    for (binding, state) in [(11, ReportedState::Failed), (15, ReportedState::Exited)] {
        let mut ledger = empty();
        ledger.note_earlier_attempt(Attempt { uid: UID, binding });
        ledger.note_earlier_exit(&report(&target(13).id, UID, 13, ReportedState::Failed));
        ledger.renew(&target(16));
        assert_eq!(said(&mut ledger), [(state, 16, None)]);
    }
}

#[test]
fn a_start_that_is_overtaken_late_or_from_an_earlier_epoch_runs_nothing() {
    assert!(empty().should_start(&target(2)));
    let mut stopped = empty();
    stopped.stop(&target(3));
    assert!(!stopped.should_start(&target(2)));
    let mut late = empty();
    let orders = serde_json::json!({"instance": "a", "log": LOG, "sent_at": Timestamp::MAX, "orders": []});
    late.clock.set(&serde_json::from_value(orders).unwrap(), Default::default(), Timestamp::default);
    assert!(!late.should_start(&target(2)));
    assert!(!Ledger::new(2.into(), 1).should_start(&target(2)));
}

#[test]
fn it_never_goes_back_to_a_lower_version_or_from_a_stop() {
    let (mut ledger, desired) = running();
    ledger.renew(&target(5));
    ledger.renew(&target(4));
    ledger.stop(&target(3));
    assert_eq!(*desired.borrow(), DesiredState::Run(lease(5)));
    assert_eq!(said(&mut ledger), [], "a renewal is confirmed only once it is in force");
    ledger.stop(&target(6));
    ledger.renew(&target(7));
    assert_eq!(*desired.borrow(), DesiredState::Stop);
}

#[test]
fn another_log_stops_nothing_and_is_not_offered_the_room() {
    let (mut ledger, desired) = running();
    ledger.log = Some(OTHER_LOG);
    ledger.stop(&target(9));
    ledger.enter(5.into());
    assert_ne!(*desired.borrow(), DesiredState::Stop);
    assert_eq!((ledger.roster(Uid(0), &[]).sandboxes, ledger.foreign_load()), (vec![], Resources::MAX));
}

#[test]
fn a_roster_brings_an_exit_whose_report_was_lost() {
    let (mut ledger, _) = running();
    ledger.apply(STARTED, StatusUpdate::Exited(Box::new(Exit { exit_code: Some(3), ..Exit::default() })));
    ledger.reports.clear();
    let roster = ledger.roster(Uid(0), &[UID.plain()]);
    assert_eq!((roster.sandboxes, roster.ended), (vec![], vec![UID.plain()]));
    assert_eq!(said(&mut ledger), [(ReportedState::Exited, 2, Some(3))]);
}

#[test]
fn orders_of_a_replaced_leader_are_late_unless_they_are_of_another_log_or_its_clock_was_ahead() {
    let (mut ledger, at) = (Ledger::new(1.into(), 1), Timestamp::from_millis);
    let heard = [(LOG, 20), (LOG, 10), (LOG, 20), (OTHER_LOG, 5), (OTHER_LOG, 900), (OTHER_LOG, 30)];
    assert_eq!(
        heard.map(|(log, elected)| ledger.follows(log, at(elected), at(100))),
        [true, false, true, true, true, true]
    );
}

fn save_order(id: u64) -> Arc<SaveOrder> {
    let key = CheckpointKey { source: KeySource { data_key: Uid(1), salt: Uid(2) }, secret: [0; 32] };
    let id = PartId::new(id);
    Arc::new(SaveOrder {
        id,
        keeps: Saved::Memory,
        key,
        base: None,
        is_move: false,
        precopies: false,
        waits_for_quiet: false,
        waits_for_transfers: false,
    })
}

fn restore_order() -> RestoreOrder {
    let SaveOrder { id, key, keeps, .. } = SaveOrder::clone(&save_order(1));
    let worker = "w".parse().unwrap();
    let checkpoint = Checkpoint {
        id,
        manifest: Digest::default(),
        key: key.source,
        parts: Vec::new(),
        worker,
        memory: None,
    };
    RestoreOrder { checkpoint: Arc::new(checkpoint), key, keeps, binding: 6, is_copy: false, keeps_env: true }
}

fn paused(version: u64) -> StatusUpdate {
    StatusUpdate::LeaseInForce(Lease { is_paused: true, ..lease(version) }, None)
}

fn save_ended(id: u64) -> StatusUpdate {
    let outcome =
        SaveOutcome::Failed { id: PartId::new(id), cause: SaveFailureCause::Other, message: String::new() };
    StatusUpdate::SaveEnded(Box::new(outcome))
}

fn outcomes(ledger: &mut Ledger) -> Vec<Option<PartId>> {
    ledger.reports.drain(..).map(|report| report.save.as_deref().map(id_of)).collect()
}

#[test]
fn the_outcome_of_a_save_answers_each_repeat_until_a_later_order_cancels_it() {
    let (mut ledger, desired) = running();
    let first = Some(PartId::new(1));
    ledger.save(&target(3), save_order(1));
    ledger.apply(STARTED, paused(3));
    ledger.apply(STARTED, save_ended(1));
    ledger.save(&target(3), save_order(1));
    ledger.pause(&target(3));
    ledger.save(&target(4), save_order(1));
    ledger.apply(STARTED, paused(4));
    assert_eq!(outcomes(&mut ledger), [None, first, first, first, first]);

    ledger.save(&target(6), save_order(2));
    ledger.save(&target(4), save_order(1));
    ledger.apply(STARTED, save_ended(1));
    assert_eq!(outcomes(&mut ledger), [None]);
    assert_eq!(desired.borrow().save(), Some(&save_order(2)));
    ledger.renew(&target(7));
    ledger.save(&target(6), save_order(2));
    assert_eq!(*desired.borrow(), DesiredState::Run(lease(7)));
}

#[test]
fn a_save_whose_lease_an_earlier_run_put_in_force_begins_again() {
    let mut ledger = empty();
    let desired = ledger.hold(allocation(), lease(3)).desired;
    ledger.apply(STARTED, paused(3));
    ledger.save(&target(3), save_order(1));
    assert_eq!(desired.borrow().save(), Some(&save_order(1)));
}

#[test]
fn a_restore_stops_the_copy_of_an_earlier_binding_and_reports_nothing_of_it() {
    let (mut ledger, old) = running();
    assert!(ledger.should_restore(&target(6), &restore_order()));
    let allocation = Allocation { binding: 6, ..allocation() };
    let first = ledger.first_lease(&target(6), &allocation, Some(&restore_order()));
    let Hold { desired, earlier, .. } = ledger.hold(allocation.clone(), first);
    assert!(first.is_paused && earlier.is_some() && *old.borrow() == DesiredState::Stop);
    ledger.apply(STARTED, StatusUpdate::Exited(Box::default()));
    ledger.stop(&target(4));
    ledger.renew(&target(3));
    assert_eq!((said(&mut ledger), desired.borrow().lease()), (vec![], Some(first)));

    ledger.apply(Attempt::of(&allocation), paused(6));
    ledger.renew(&target(7));
    assert!(!ledger.should_restore(&target(6), &restore_order()));
    assert_eq!(*desired.borrow(), DesiredState::Run(lease(7)));
}

#[test]
fn a_restore_runs_again_only_for_a_later_binding_than_any_that_has_ended_or_was_tried() {
    for (version, is_new) in [(5, true), (6, false)] {
        let mut stopped = empty();
        stopped.stop(&target(version));
        let mut stopping = running().0;
        stopping.stop(&target(version));
        let mut restarted = empty();
        restarted.note_earlier_attempt(Attempt { uid: UID, binding: version });
        for mut ledger in [stopped, stopping, restarted] {
            assert_eq!(ledger.should_restore(&target(6), &restore_order()), is_new);
        }
    }
}

#[test]
fn a_restored_sandbox_that_ends_before_its_first_thaw_has_failed_even_if_it_was_evicted() {
    let (mut ledger, _) = running();
    ledger.evict();
    ledger.apply(STARTED, StatusUpdate::Exited(Box::new(Exit { never_ran: true, ..Exit::default() })));
    assert_eq!(said(&mut ledger), [(ReportedState::Failed, 2, None)]);
}
