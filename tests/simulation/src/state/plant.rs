//! Bugs that can be planted, to show that the checks find them.

use std::fmt::Debug;

use crate::weather::Fault;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Plant {
    FoldReadsTheClock,
    FoldForgetsSandboxes,
    LogAcknowledgesEarly,
    LogHasNoFence,
    LeadershipIsNeverConfirmed,
    CapacityIsOverstated,
    BindingIsMadeTwice,
    EpochKeepsItsBindings,
    ScaleInSkipsRetiring,
    CordonIsPublishedAsScaleIn,
    AgentEndsLeasesEarly,
    AgentEndsLeasesLate,
    GuestIgnoresRenewals,
    LeaderReapsLate,
    OrdersAreSentOnce,
    ClaimsLoseTheirIds,
    ExecutorRemovesIdleMachines,
    AgentAdoptsNothing,
    NotReadyIsTakenForLost,
    LeaderTrustsItsClock,
    AgentCountsOnItsWallClock,
    FrozenIsKeptForEver,
    AgentKeepsNothingFrozen,
    LateRenewalIsRefused,
    TenantsShareOneLane,
    EnvIsNotEncrypted,
    EnvIsLost,
    DeletionLeavesRecords,
    FeedShowsEarlierTenants,
    TokenIsCheckedOnlyOnce,
    BackupVouchesForItsTokens,
    BackupVouchesForItsClaims,
    AgentRecallsNothing,
    RestoreForgetsThePresent,
    LeaderHibernatesTooSoon,
    SaveLetsTheSandboxRun,
    RestoreReadsTheBase,
    AgentThawsWhatItAdopts,
    AgentDeniesItsThaw,
    SavedIsLostWithItsWorker,
    MoveChangesTheLease,
    CollectorIgnoresOpenSaves,
    CollectorIgnoresBases,
    CollectorListsOnlyManifests,
    BackupHoldsNoParts,
}

impl Plant {
    pub fn fault_that_shows_it(self) -> Option<Fault> {
        use Plant::*;
        match self {
            TenantsShareOneLane => Some(Fault::TenantFlooded),
            FrozenIsKeptForEver => Some(Fault::LongOutage),
            BackupVouchesForItsTokens
            | BackupVouchesForItsClaims
            | AgentRecallsNothing
            | BackupHoldsNoParts => Some(Fault::NatsEmptied),
            AgentDeniesItsThaw => Some(Fault::SandboxKilledAtThaw),
            _ => None,
        }
    }
}
