//! Wall clocks, which may be wrong and may jump, and the log's time. It models `services/server/src/clock`.

use sandfleet_events::Timestamp;
use sandfleet_model::TimeEvidence;

use crate::state::clocks::{Clocks, Offset, Stamp};
use crate::state::plant::Plant;
use crate::weather::Fault;
use crate::world::World;

impl World {
    pub fn clock(&self, offset: Offset) -> Timestamp {
        Timestamp::from_millis(self.now().as_millis().saturating_add_signed(offset.0))
    }

    /// That of a clock which is kept in time.
    pub fn draw_skew(&mut self) -> Offset {
        let skew = self.weather.skew.as_millis() as u64;
        let offset = Offset(self.span(0..=2 * skew).as_millis() as i64 - skew.cast_signed());
        if offset.0 != 0 {
            self.tally.count_fault(Fault::ClockSkewed);
        }
        offset
    }

    /// Ahead or behind, by a minute to five hours.
    pub fn draw_wrong_clock(&mut self) -> Offset {
        let longest = self.one_of([600_000, 18_000_000]);
        Offset(self.span(60_000..=longest).as_millis() as i64 * self.one_of([1, -1]))
    }

    /// One voter at a time is wrong. A lone NATS stays right, since it settles a tie with a lone server.
    pub fn disturb_clocks(&mut self) {
        let Clocks { servers, nats, .. } = &self.clocks;
        let voters = servers.len() + if nats.len() > 1 { nats.len() } else { 0 };
        let wrong = servers.iter().chain(nats).position(|offset| offset.size() > self.weather.skew);
        let voter = self.pick(&Vec::from_iter(0..voters)).unwrap_or_default();
        if self.strikes(Fault::ServerClockJumped) {
            if let Some(wrong) = wrong {
                *self.voter(wrong) = self.draw_skew();
            }
            *self.voter(voter) = self.draw_wrong_clock();
        } else if self.strikes(Fault::ClockStepped) {
            *self.voter(voter) = self.draw_skew();
        }
    }

    fn voter(&mut self, number: usize) -> &mut Offset {
        let Clocks { servers, nats, .. } = &mut self.clocks;
        servers.iter_mut().chain(nats).nth(number).expect("it was drawn from among them")
    }

    pub fn stamp_frame(&mut self, server: usize, log_time: Offset) {
        let stored_at = self.clock(self.clocks.nats[0]);
        self.clocks.last_frame = Some(Stamp { writer: Some(server), log_time, stored_at });
    }

    /// The log's time that a server goes on from when it stands for election.
    pub fn settle_time(&mut self, server: usize) -> Offset {
        let (head, stamp) = (self.disk.view.position().head, self.clocks.last_frame);
        let by_stamp = stamp.filter(|stamp| stamp.writer == Some(server)).map(|stamp| stamp.log_time);
        let others = (0..self.servers.len()).filter(|&other| other == server || !self.servers[other].is_hit);
        let voters = others.map(|other| &self.clocks.servers[other]).chain(&self.clocks.nats);
        let nats_time = self.clock(self.clocks.nats[0]);
        let evidence = TimeEvidence {
            carried: self.servers[server].log_time.or(by_stamp).map(|offset| self.clock(offset)),
            clocks: voters.map(|&offset| self.clock(offset)).collect(),
            last_frame_at: head.at,
            expected: stamp.map_or(nats_time, |stamp| head.at + nats_time.since(stamp.stored_at)),
            has_live_sandboxes: self.disk.view.demand().sandboxes > 0,
        };
        let log_time = match self.has(Plant::LeaderTrustsItsClock) {
            true => self.clocks.servers[server],
            false => Offset::between(self.now(), evidence.time()),
        };
        self.servers[server].log_time = Some(log_time);
        self.check_time(server, log_time);
        log_time
    }
}
