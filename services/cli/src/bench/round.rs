//! One round of claims: when each is sent, and what became of them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hdrhistogram::Histogram;
use sandfleet_events::{ApiError, ErrorCode};
use tokio::task::JoinSet;

use super::options::Options;
use crate::output;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// With no answer for this long, a round is given up.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);
/// The same under `--rate`, where NATS may drop requests and nothing answers them.
const PACED_ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub enum Outcome {
    Placed,
    /// As `overloaded`.
    Refused(ApiError),
    Failed(anyhow::Error),
}

impl From<ApiError> for Outcome {
    fn from(error: ApiError) -> Self {
        if error.code == ErrorCode::Overloaded { Self::Refused(error) } else { Self::Failed(error.into()) }
    }
}

pub struct Load {
    pub name: String,
    pub clients: u32,
    pub claims: u64,
    /// With none, each client sends its next claim as soon as it has an answer.
    pub rate: Option<u64>,
}

impl Load {
    pub fn lone(claims: u64) -> Self {
        Self { name: "lone claims".to_owned(), clients: 1, claims, rate: None }
    }

    pub fn rounds(options: &Options, claims: u64) -> impl Iterator<Item = Self> {
        let &Options { clients, rounds, rate, .. } = options;
        (1..=rounds).map(move |number| Self {
            name: format!("round {number} of {rounds}"),
            clients,
            claims,
            rate,
        })
    }
}

/// Latencies are in microseconds, from when a claim was sent.
#[derive(Clone)]
pub struct Tally {
    pub sent: u64,
    pub placed: Histogram<u64>,
    pub refused: Histogram<u64>,
    pub failed: u64,
    /// Until the last claim was sent.
    pub sending: Duration,
    /// Until the last answer.
    pub took: Duration,
}

impl Tally {
    pub fn answered(&self) -> u64 {
        self.placed.len() + self.refused.len() + self.failed
    }
}

/// What the clients share. They all run on one thread.
pub struct Round {
    load: Load,
    began: Instant,
    turns: Cell<u64>,
    tally: RefCell<Tally>,
}

impl Round {
    /// The clock starts now.
    pub fn begin(load: Load) -> anyhow::Result<Rc<Self>> {
        let placed = Histogram::new(3)?;
        let refused = Histogram::new(3)?;
        let tally =
            Tally { sent: 0, placed, refused, failed: 0, sending: Duration::ZERO, took: Duration::ZERO };
        Ok(Rc::new(Self { load, began: Instant::now(), turns: Cell::new(0), tally: tally.into() }))
    }

    /// Waits until another claim is due, and counts it as sent at the time that it gives. None once there are no more.
    pub async fn turn(&self) -> Option<Instant> {
        let turn = self.turns.replace(self.turns.get() + 1);
        if turn >= self.load.claims {
            return None;
        }
        if let Some(rate) = self.load.rate {
            let due = |turn| self.began + Duration::from_secs_f64(turn as f64 / rate as f64);
            let now = Instant::now();
            if now >= due(self.load.claims) {
                return None;
            } else if now < due(turn) {
                tokio::time::sleep_until(due(turn).into()).await;
            }
        }
        let now = Instant::now();
        let mut tally = self.tally.borrow_mut();
        tally.sent += 1;
        tally.sending = now - self.began;
        Some(now)
    }

    /// Without a rate, anything but a placement is an error.
    pub fn note(&self, sent: Instant, outcome: Outcome) -> anyhow::Result<()> {
        let now = Instant::now();
        let mut tally = self.tally.borrow_mut();
        let micros = (now - sent).as_micros().try_into()?;
        tally.took = now - self.began;
        match outcome {
            Outcome::Placed => tally.placed.record(micros)?,
            Outcome::Refused(error) if self.load.rate.is_none() => return Err(error.into()),
            Outcome::Failed(error) if self.load.rate.is_none() => return Err(error),
            Outcome::Refused(_) => tally.refused.record(micros)?,
            Outcome::Failed(error) => {
                if tally.failed == 0 {
                    output::note(format_args!("the first claim that failed: {error:#}"));
                }
                tally.failed += 1;
            }
        }
        Ok(())
    }

    pub async fn finish(&self, mut clients: JoinSet<anyhow::Result<()>>) -> anyhow::Result<Tally> {
        let finishing = async {
            while let Some(outcome) = clients.join_next().await {
                outcome?.context("the benchmark failed")?;
            }
            anyhow::Ok(())
        };
        tokio::select! {
            outcome = finishing => outcome?,
            () = self.until_answers_stop() => {
                ensure!(self.load.rate.is_some(), "no claim was answered for {ANSWER_TIMEOUT:?}: check the fleet");
            }
        }
        Ok(self.tally.borrow().clone())
    }

    async fn until_answers_stop(&self) {
        let bar = output::progress(self.load.name.clone(), Some(self.load.claims));
        let timeout = if self.load.rate.is_some() { PACED_ANSWER_TIMEOUT } else { ANSWER_TIMEOUT };
        while self.began.elapsed() < self.tally.borrow().took + timeout {
            tokio::time::sleep(PROGRESS_INTERVAL).await;
            bar.set_position(self.tally.borrow().answered());
        }
    }
}
