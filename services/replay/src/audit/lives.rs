//! Each sandbox's life, from its claim to its end, written as a trace.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use sandfleet_events::frame::Frame;
use sandfleet_events::{
    Event, LeaseRequest, PoolId, Reason, SandboxChange, SandboxEvent, SandboxSpec, SandboxUid, Timestamp,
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
    reason: Option<Reason>,
}

#[derive(Default)]
struct Lives {
    open: HashMap<SandboxUid, Life>,
    /// Those of them that a restore has dropped, by their deadlines.
    dropped: BTreeSet<(Timestamp, SandboxUid)>,
    staged: StagedRestore,
}

impl Lives {
    /// What a snapshot or a restore brings in counts from then. What a restore drops finishes its lease.
    fn adopt(&mut self, snapshot: &Snapshot) {
        let (mut before, state) = (std::mem::take(&mut self.open), snapshot.show());
        for sandbox in state.sandboxes {
            let (spec, ends_at) = (sandbox.spec, sandbox.status.deadline);
            let first_lease = ends_at.map(|deadline| state.at..deadline);
            let new = Life {
                spec,
                claimed_at: state.at,
                first_lease,
                ends_at: ends_at.unwrap_or_default(),
                reason: None,
            };
            let uid = sandbox.uid.into();
            self.open.insert(uid, before.remove(&uid).unwrap_or(new));
        }
        self.dropped = before.iter().map(|(&uid, life)| (life.ends_at, uid)).collect();
        self.open.extend(before);
    }

    /// Gives those that have ended.
    fn follow(&mut self, frame: Frame) -> anyhow::Result<Vec<Life>> {
        let mut ended = Vec::new();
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
        match change {
            SandboxChange::Claimed { created_at: claimed_at, spec, .. } => {
                self.open.insert(
                    uid,
                    Life { spec, claimed_at, first_lease: None, ends_at: claimed_at, reason: None },
                );
            }
            SandboxChange::Bound { bound_at, deadline, .. } => {
                let life = self.open.get_mut(&uid)?;
                life.first_lease = Some(bound_at..deadline);
                life.ends_at = deadline;
            }
            SandboxChange::Requeued { .. } => self.open.get_mut(&uid)?.first_lease = None,
            SandboxChange::Crashed(ending) | SandboxChange::Ended(ending) => {
                let mut life = self.open.remove(&uid)?;
                // With no leader, the agent ends the sandbox at its deadline, and the log hears later.
                life.ends_at = life.ends_at.min(ending.ended_at);
                life.reason = Some(ending.reason);
                return Some(life);
            }
            SandboxChange::Waiting { .. }
            | SandboxChange::LeaseConfirmed { .. }
            | SandboxChange::SaveStarted { .. }
            | SandboxChange::Saved { .. }
            | SandboxChange::SaveFailed { .. }
            | SandboxChange::Hibernated { .. }
            | SandboxChange::Departed { .. }
            | SandboxChange::Woken { .. }
            | SandboxChange::Strained { .. } => {}
            SandboxChange::Started { deadline, .. } => self.open.get_mut(&uid)?.ends_at = deadline?,
            SandboxChange::Delayed { deadline }
            | SandboxChange::Renewed { deadline }
            | SandboxChange::Paused { deadline, .. }
            | SandboxChange::Resumed { deadline }
            | SandboxChange::LeaseAdopted { deadline, .. } => self.open.get_mut(&uid)?.ends_at = deadline,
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
        Life { spec, claimed_at, first_lease, ends_at, reason, .. }: Life,
    ) -> std::io::Result<()> {
        let (lifetime, ttl) = match (first_lease, spec.lease()) {
            _ if self.pool.as_ref().is_some_and(|pool| *pool != spec.pool) => return Ok(()),
            (Some(lease), _) => (ends_at.since(lease.start), lease.end.since(lease.start)),
            _ if reason == Some(Reason::Released) => return Ok(()),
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

    /// A live sandbox is taken to finish its lease.
    pub fn finish(mut self) -> std::io::Result<()> {
        let mut open: Vec<_> = std::mem::take(&mut self.lives.open).into_iter().collect();
        open.sort_by_key(|(uid, life)| (life.claimed_at, *uid));
        open.into_iter().try_for_each(|(_, life)| self.write(life))?;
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
