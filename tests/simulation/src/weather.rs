//! The kinds of fault, and how often each strikes in one run.

use std::fmt::Debug;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use strum::VariantArray;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, strum::Display, VariantArray,
)]
#[value(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Fault {
    MessageDropped,
    MessageDelayed,
    MessageRepeated,
    MessageReordered,
    HostCutOff,
    BusDown,
    LongOutage,
    NatsEmptied,
    BackupRestored,
    AppendSlow,
    AppendLost,
    AppendStoredWithoutAck,
    AppendStoredAfterItsError,
    LeaderKilled,
    LeaderKilledInAppend,
    LeaderFrozen,
    LeaderFrozenInAppend,
    LeaderChallenged,
    DecisionRepeated,
    AgentRestarted,
    HostRebooted,
    HostWiped,
    HostDoubled,
    HostBroken,
    StartFailed,
    StartSlow,
    LeaseChangeFailed,
    SandboxKilled,
    SandboxKilledAtThaw,
    SaveFailed,
    SaveSlow,
    RestoreFailed,
    RestoreSlow,
    StoreDown,
    ClockSkewed,
    ClockStepped,
    ServerClockJumped,
    HostClockJumped,
    RequestStalled,
    TenantFlooded,
    ExecutorRestarted,
    ProviderCallFailed,
    ProviderAnswerLost,
    BootFailed,
    BootHung,
    MachineReclaimed,
}

impl Fault {
    /// For each message, call or start. For the rest, in each half second.
    fn usual_rate(self) -> f64 {
        use Fault::*;
        match self {
            MessageDropped | MessageRepeated | MessageReordered | StartFailed | LeaseChangeFailed => 0.08,
            StartSlow | ProviderCallFailed | ProviderAnswerLost | BootFailed | BootHung => 0.12,
            MessageDelayed | DecisionRepeated | AgentRestarted => 0.04,
            AppendSlow | HostCutOff | SandboxKilled | ClockStepped => 0.02,
            HostRebooted | ExecutorRestarted | LeaderKilled | LeaderFrozen => 0.01,
            AppendLost | AppendStoredWithoutAck | AppendStoredAfterItsError | LeaderKilledInAppend => 0.004,
            LeaderFrozenInAppend | LeaderChallenged | HostBroken | MachineReclaimed => 0.004,
            BusDown | HostWiped | HostDoubled => 0.002,
            SaveFailed | SaveSlow | RestoreFailed | RestoreSlow => 0.1,
            SandboxKilledAtThaw => 0.03,
            StoreDown => 0.005,
            RequestStalled => 0.15,
            ServerClockJumped | HostClockJumped => 0.03,
            BackupRestored => 0.01,
            NatsEmptied => 0.02,
            LongOutage | TenantFlooded => 0.001,
            ClockSkewed => 0.0,
        }
    }
}

/// Each run has its own mix, since one kind of fault in plenty can hide what another would show.
pub struct Weather {
    rates: Vec<f64>,
    /// How far a clock that is kept in time may be from the true time.
    pub skew: Duration,
    pub is_calm: bool,
}

impl Weather {
    pub fn draw(random: &mut StdRng) -> Self {
        let mut one_of = |options: [f64; 5]| options[random.random_range(0..options.len())];
        let rate = |fault: &Fault| fault.usual_rate() * one_of([0.0, 0.0, 0.5, 1.0, 3.0]);
        let rates = Fault::VARIANTS.iter().map(rate).collect();
        Self { rates, skew: Duration::from_secs_f64(one_of([0.0, 0.0, 0.25, 0.5, 1.0])), is_calm: false }
    }

    /// For what only a rare fault can show.
    pub fn bring_on(&mut self, fault: Fault) {
        self.rates[fault as usize] = 0.05;
    }

    pub fn rate(&self, fault: Fault) -> f64 {
        if self.is_calm { 0.0 } else { self.rates[fault as usize] }
    }
}
