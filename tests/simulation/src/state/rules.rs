//! What a seed can break.

use std::fmt::Debug;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
pub enum Rule {
    #[strum(to_string = "invariant 1 (the log is the only truth)")]
    LogIsTruth,
    #[strum(to_string = "invariant 2 (nothing leaves before its commit)")]
    CommitFirst,
    #[strum(to_string = "invariant 3 (one writer)")]
    OneWriter,
    #[strum(to_string = "invariant 4 (one worker, within its capacity)")]
    Binding,
    #[strum(to_string = "invariant 5 (epochs)")]
    Epochs,
    #[strum(to_string = "invariant 6 (no scale_in of a machine in use)")]
    ScaleIn,
    #[strum(to_string = "invariant 7 (leases)")]
    Leases,
    #[strum(to_string = "invariant 8 (any message may come twice, late or never)")]
    AnyDelivery,
    #[strum(to_string = "invariant 9 (an executor never judges)")]
    ExecutorObeys,
    #[strum(to_string = "invariant 10 (no outage ends a sandbox)")]
    Survival,
    #[strum(to_string = "invariant 11 (one sandbox never runs in two places)")]
    OnePlace,
    #[strum(to_string = "invariant 12 (a part that the log names is never deleted)")]
    NamedPartsStay,
    #[strum(to_string = "invariant 12 (any other part is deleted in the end)")]
    OtherPartsGo,
    #[strum(to_string = "invariant 14 (no tenant costs another a renewal or a release)")]
    Fairness,
    #[strum(to_string = "invariant 15 (no env value is stored)")]
    Secrets,
    #[strum(to_string = "the rule that nothing of a tenant reaches the next of its name")]
    Tenants,
    #[strum(to_string = "the rule that a restore drops no sandbox, and brings back no token or claim")]
    Restores,
    #[strum(to_string = "the rule that nothing acknowledged is lost")]
    NothingLost,
    #[strum(to_string = "the rule that nothing panics")]
    NoPanic,
}

#[derive(Debug, PartialEq)]
pub struct Failure {
    pub rule: Rule,
    pub why: String,
}
