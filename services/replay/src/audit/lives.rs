//! Each sandbox's life, from its claim to its end, written as a trace. A trace is of the demand for room, so a
//! hibernation ends a row, a resume begins another, and a move changes nothing.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use sandfleet_events::frame::Frame;
use sandfleet_events::{
    Event, LeaseRequest, PoolId, Reason, SandboxChange, SandboxEvent, SandboxSpec, SandboxState, SandboxUid,
    Timestamp,
};
use sandfleet_model::{Leases, Snapshot, StagedRestore};

use super::Reader;
use crate::trace::COLUMNS;

struct Life {
    spec: Arc<SandboxSpec>,
    claimed_at: Timestamp,
    /// From its binding to the deadline of its first lease.
    first_lease: Option<Range<Timestamp>>,
    /// Its deadline, until it has really ended.
    ends_at: Timestamp,
    /// Its caller gave it up. That matters only if it never had a worker.
    is_withdrawn: bool,
    phase: Phase,
    /// Its later bindings carry on the first one's lease.
    has_moved: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Active,
    /// Its first lease begins when it is thawed.
    Restoring,
    /// It holds its room until it hibernates, which is long before its deadline.
    Pausing,
    /// Its row is written, and only its spec is still needed.
    Hibernated,
}

impl Life {
    fn new(spec: Arc<SandboxSpec>, claimed_at: Timestamp, phase: Phase) -> Self {
        Self {
            spec,
            claimed_at,
            first_lease: None,
            ends_at: claimed_at,
            is_withdrawn: false,
            phase,
            has_moved: false,
        }
    }

    /// With no leader, the agent ends the sandbox at its deadline, and the log hears later.
    fn ended(self, at: Timestamp, is_withdrawn: bool) -> Self {
        Self { ends_at: self.ends_at.min(at), is_withdrawn, ..self }
    }
}

#[derive(Default)]
struct Lives {
    open: HashMap<SandboxUid, Life>,
    /// Those of them that a restore has dropped, by their deadlines.
    dropped: BTreeSet<(Timestamp, SandboxUid)>,
    staged: StagedRestore,
    /// The time of the last frame.
    now: Timestamp,
}

impl Lives {
    /// What a snapshot or a restore brings in counts from then. What a restore drops finishes its lease.
    fn adopt(&mut self, snapshot: &Snapshot) {
        let (mut before, state) = (std::mem::take(&mut self.open), snapshot.show());
        for sandbox in state.sandboxes {
            let (uid, status) = (sandbox.uid.into(), sandbox.status);
            let phase = match (status.state == SandboxState::Paused, &status.worker, status.saved) {
                (true, None, _) => Phase::Hibernated,
                (true, Some(_), Some(_)) => Phase::Pausing,
                (true, Some(_), None) | (false, ..) => Phase::Active,
            };
            let new = Life {
                first_lease: status.deadline.map(|deadline| state.at..deadline),
                ends_at: status.deadline.unwrap_or_default(),
                ..Life::new(sandbox.spec, state.at, phase)
            };
            self.open.insert(uid, before.remove(&uid).unwrap_or(new));
        }
        self.now = state.at;
        self.dropped = before.iter().map(|(&uid, life)| (life.ends_at, uid)).collect();
        self.open.extend(before);
    }

    /// Gives those that have ended.
    fn follow(&mut self, frame: Frame) -> anyhow::Result<Vec<Life>> {
        let mut ended = Vec::new();
        self.now = frame.at;
        for event in frame.events {
            if let Some(snapshot) = self.staged.take(&event)? {
                self.adopt(&snapshot);
            } else if let Event::Sandbox(event) = event {
                ended.extend(self.follow_sandbox(event));
            }
        }
        let over = self.dropped.extract_if(..=(frame.at, SandboxUid::MAX), |_| true);
        ended.extend(over.filter_map(|(_, uid)| self.open.remove(&uid)));
        Ok(ended)
    }

    fn follow_sandbox(&mut self, SandboxEvent { uid, change, .. }: SandboxEvent) -> Option<Life> {
        if let SandboxChange::Claimed { created_at, spec, .. } = change {
            self.open.insert(uid, Life::new(spec, created_at, Phase::Active));
            return None;
        }
        let (life, now) = (self.open.get_mut(&uid)?, self.now);
        match change {
            SandboxChange::Crashed(ending) | SandboxChange::Ended(ending) => {
                return Some(
                    self.open.remove(&uid)?.ended(ending.ended_at, ending.reason == Reason::Released),
                );
            }
            SandboxChange::Hibernated { message, .. } => {
                let hibernated = Life::new(Arc::clone(&life.spec), now, Phase::Hibernated);
                // A resume that has found no room says so.
                return Some(std::mem::replace(life, hibernated).ended(now, message.is_none()));
            }
            SandboxChange::Woken { .. } if life.phase == Phase::Hibernated => {
                *life = Life::new(Arc::clone(&life.spec), now, Phase::Restoring);
            }
            SandboxChange::Departed { .. } => life.has_moved = true,
            SandboxChange::Bound { .. } | SandboxChange::Requeued { .. } | SandboxChange::Delayed { .. }
                if life.has_moved => {}
            SandboxChange::Bound { bound_at, deadline, is_restore, .. } => {
                life.first_lease = Some(bound_at..deadline);
                life.ends_at = deadline;
                life.phase = if is_restore { Phase::Restoring } else { Phase::Active };
            }
            SandboxChange::Requeued { .. } => life.first_lease = None,
            SandboxChange::Started { deadline, .. } => life.ends_at = deadline?,
            SandboxChange::SaveStarted { save } if save.for_move.is_none() => life.phase = Phase::Pausing,
            SandboxChange::Resumed { deadline } => {
                if let (Phase::Restoring, Some(lease)) = (life.phase, &mut life.first_lease) {
                    lease.end = deadline;
                }
                life.phase = Phase::Active;
                life.ends_at = deadline;
            }
            // An idle sandbox keeps its room for as long as it is paused, whatever lease it is promised.
            SandboxChange::Renewed { .. } if life.phase == Phase::Pausing => {}
            SandboxChange::Delayed { deadline }
            | SandboxChange::Renewed { deadline }
            | SandboxChange::Paused { deadline, .. }
            | SandboxChange::LeaseAdopted { deadline, .. } => life.ends_at = deadline,
            SandboxChange::Claimed { .. }
            | SandboxChange::Waiting { .. }
            | SandboxChange::LeaseConfirmed { .. }
            | SandboxChange::SaveStarted { .. }
            | SandboxChange::Saved { .. }
            | SandboxChange::SaveFailed { .. }
            | SandboxChange::Woken { .. }
            | SandboxChange::EgressChanged { .. }
            | SandboxChange::EgressConfirmed {}
            | SandboxChange::Strained { .. } => {}
        }
        None
    }
}

/// Rows come in the order in which sandboxes ended, which `simulate` does not mind.
pub struct TraceWriter<W> {
    sink: W,
    pool: Option<PoolId>,
    lives: Lives,
}

impl<W: Write> TraceWriter<W> {
    pub fn new(mut sink: W, pool: Option<PoolId>) -> std::io::Result<Self> {
        writeln!(sink, "{}", COLUMNS.join(","))?;
        Ok(Self { sink, pool, lives: Lives::default() })
    }

    /// A claim that found no room was demand too, and is taken to want its whole lease. One that was withdrawn was not.
    fn write(
        &mut self,
        Life { spec, claimed_at, first_lease, ends_at, is_withdrawn, phase, .. }: Life,
    ) -> std::io::Result<()> {
        let (lifetime, ttl) = match (first_lease, spec.lease()) {
            _ if self.pool.as_ref().is_some_and(|pool| *pool != spec.pool) => return Ok(()),
            _ if phase == Phase::Hibernated => return Ok(()),
            (Some(lease), _) => (ends_at.since(lease.start), lease.end.since(lease.start)),
            _ if is_withdrawn => return Ok(()),
            (None, asked) => {
                let ttl = match asked {
                    LeaseRequest::For(ttl) => ttl,
                    LeaseRequest::Until(time) => time.since(claimed_at),
                    LeaseRequest::Default => Leases::default().default_ttl,
                };
                let ttl = ttl.min(Leases::default().max_ttl);
                (ttl, ttl)
            }
        };
        let (lifetime, ttl) = (lifetime.as_secs_f64(), ttl.as_secs_f64().ceil().max(1.0));
        writeln!(self.sink, "{claimed_at},{lifetime:.3},{ttl},{},{}", spec.cpu_millis, spec.memory_mib)
    }

    /// A live sandbox is taken to finish its lease, and a paused one to hibernate now.
    pub fn finish(mut self) -> std::io::Result<()> {
        let mut open: Vec<_> = std::mem::take(&mut self.lives.open).into_iter().collect();
        open.sort_by_key(|(uid, life)| (life.claimed_at, *uid));
        let now = self.lives.now;
        for (_, life) in open {
            self.write(if life.phase == Phase::Pausing { life.ended(now, false) } else { life })?;
        }
        self.sink.flush()
    }
}

impl<W: Write> Reader for TraceWriter<W> {
    fn begin(&mut self, base: Snapshot) -> anyhow::Result<()> {
        self.lives.adopt(&base);
        Ok(())
    }

    fn take(&mut self, frame: Frame, _: &[u8]) -> anyhow::Result<()> {
        Ok(self.lives.follow(frame)?.into_iter().try_for_each(|life| self.write(life))?)
    }
}
