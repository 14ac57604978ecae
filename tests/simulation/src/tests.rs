use std::thread;

use clap::ValueEnum;
use sandfleet_events::Reason;
use strum::{VariantArray, VariantNames};

use crate::run::Run;
use crate::state::plant::Plant;
use crate::state::rules::Rule;
use crate::tally::{Sight, Tally};
use crate::weather::Fault;
use crate::world::Trace;

const SEEDS: u64 = 200;
/// In the last of them NATS is likely to lose all it has, since much can go wrong only in the restore after that.
const LOSSES: u64 = 80;
const THREADS: u64 = 2;
/// A plant must be caught within this many.
const SEEDS_FOR_A_PLANT: u64 = 200;

const EVENTS: &str = "ClaimRefused DecisionsPublished EndedSandboxesDropped \
    PoolScaledOut PoolScaledIn PoolMachineGone PoolGroupBackedOff PoolSuccessorChosen \
    WorkerNotReady WorkerLost WorkerEpochObserved WorkerRetired WorkerTombstoned WorkerSetAside \
    WorkerWarmCleared WorkerStrayFound WorkerDeleted \
    TenantDeleted Restored HeldApproved WorkerStraySpared SandboxLeaseAdopted \
    SandboxWaiting SandboxDelayed SandboxRenewed SandboxPaused SandboxResumed SandboxRequeued \
    SandboxEgressChanged SandboxEgressConfirmed \
    SandboxSaved SandboxSaveFailed SandboxHibernated SandboxDeparted SandboxWoken PartsCollected";
const PAUSES: &str = "request deadline idle preemption drain";
const MOVES: &str = "request drain roll consolidation";

fn play_all(seeds: impl Iterator<Item = u64>) -> Tally {
    let mut tally = Tally::default();
    for seed in seeds {
        let run = Run { seed, plant: None, fault: (seed >= SEEDS - LOSSES).then_some(Fault::NatsEmptied) };
        let outcome = run.play(Trace::Off);
        outcome.failure.inspect(|failure| panic!("{}", run.explain(failure)));
        tally.add(&outcome.tally);
    }
    tally
}

#[test]
fn no_seed_breaks_an_invariant_and_together_they_meet_every_fault_and_outcome() {
    let share = |first| thread::spawn(move || play_all((first..SEEDS).step_by(THREADS as usize)));
    let (threads, mut tally): (Vec<_>, _) = ((0..THREADS).map(share).collect(), Tally::default());
    threads.into_iter().for_each(|thread| tally.add(&thread.join().unwrap()));
    println!("{tally}");
    assert_eq!(tally.sights[<&str>::from(Sight::FleetSettled)], SEEDS);
    for fault in Fault::VARIANTS {
        assert!(tally.faults.contains_key(fault), "{fault} never struck");
    }
    let sights = Sight::VARIANTS.iter().map(|sight| (&tally.sights, sight.into()));
    let endings = Reason::VARIANTS
        .iter()
        .filter(|&&reason| reason != "unknown")
        .map(|&reason| (&tally.endings, reason));
    let named = [(&tally.events, EVENTS), (&tally.pauses, PAUSES), (&tally.moves, MOVES)];
    let named =
        named.into_iter().flat_map(|(counts, names)| names.split(' ').map(move |name| (counts, name)));
    for (counts, outcome) in sights.chain(endings).chain(named) {
        assert!(counts.contains_key(outcome), "{outcome} was never reached");
    }
}

/// It has every fault, message and event, and ends with the log's head and its hash.
fn trace_of(seed: u64) -> Vec<String> {
    let outcome = Run { seed, plant: None, fault: None }.play(Trace::Kept(Vec::new()));
    let Trace::Kept(lines) = outcome.trace else { unreachable!() };
    assert!(lines.last().unwrap().contains("hash"));
    lines
}

#[test]
fn a_seed_gives_the_same_trace_and_the_same_log_twice() {
    for seed in 0..12 {
        // Another thread has other hash keys, and tokio draws other numbers there.
        let (first, second) = (trace_of(seed), thread::spawn(move || trace_of(seed)).join().unwrap());
        first.iter().zip(&second).for_each(|(first, second)| assert_eq!(first, second, "seed {seed}"));
        assert_eq!(first.len(), second.len(), "seed {seed}");
    }
    assert_ne!(trace_of(0).last(), trace_of(1).last());
}

fn rule_against(plant: Plant) -> Rule {
    use Plant::*;
    match plant {
        FoldReadsTheClock => Rule::LogIsTruth,
        LogAcknowledgesEarly => Rule::CommitFirst,
        LogHasNoFence | LeadershipIsNeverConfirmed => Rule::OneWriter,
        CapacityIsOverstated | BindingIsMadeTwice => Rule::Binding,
        EpochKeepsItsBindings => Rule::Epochs,
        ScaleInSkipsRetiring | CordonIsPublishedAsScaleIn => Rule::ScaleIn,
        AgentEndsLeasesEarly | AgentEndsLeasesLate | GuestIgnoresRenewals | LeaderReapsLate => Rule::Leases,
        OrdersAreSentOnce | ClaimsLoseTheirIds => Rule::AnyDelivery,
        ExecutorRemovesIdleMachines => Rule::ExecutorObeys,
        AgentAdoptsNothing | NotReadyIsTakenForLost => Rule::Survival,
        LeaderTrustsItsClock | AgentCountsOnItsWallClock | FrozenIsKeptForEver => Rule::Leases,
        AgentKeepsNothingFrozen | LateRenewalIsRefused => Rule::Survival,
        LeaderHibernatesTooSoon | SaveLetsTheSandboxRun | RestoreReadsTheBase => Rule::OnePlace,
        AgentThawsWhatItAdopts | AgentDeniesItsThaw => Rule::OnePlace,
        SavedIsLostWithItsWorker => Rule::Survival,
        MoveChangesTheLease => Rule::Leases,
        CollectorIgnoresOpenSaves | CollectorIgnoresBases | BackupHoldsNoParts => Rule::NamedPartsStay,
        CollectorListsOnlyManifests => Rule::OtherPartsGo,
        TenantsShareOneLane => Rule::Fairness,
        EnvIsNotEncrypted => Rule::Secrets,
        DeletionLeavesRecords | FeedShowsEarlierTenants | TokenIsCheckedOnlyOnce => Rule::Tenants,
        BackupVouchesForItsTokens
        | BackupVouchesForItsClaims
        | AgentRecallsNothing
        | RestoreForgetsThePresent => Rule::Restores,
        FoldForgetsSandboxes | EnvIsLost => Rule::NothingLost,
    }
}

#[test]
fn each_planted_bug_is_caught_by_the_check_of_its_own_invariant() {
    for &plant in Plant::value_variants() {
        let mut failures = (0..SEEDS_FOR_A_PLANT)
            .filter_map(|seed| Run { seed, plant: Some(plant), fault: None }.play(Trace::Off).failure);
        assert!(failures.any(|failure| failure.rule == rule_against(plant)), "{plant} was not caught");
    }
    for rule in Rule::VARIANTS.iter().filter(|&&rule| rule != Rule::NoPanic) {
        assert!(
            Plant::value_variants().iter().any(|&plant| rule_against(plant) == *rule),
            "no plant is against {rule}"
        );
    }
}
