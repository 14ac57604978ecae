//! A server around the real actors. It models `services/server`: follow the log, lead when nobody answers, feed
//! the actors, publish their decisions, and throw them away when an append fails.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;
use sandfleet_actors::{Candidate, Clock, Fleet, Outlet, Term};
use sandfleet_events::agent::{Order, Orders};
use sandfleet_events::{Encoding, Fields, Timestamp, Uid};
use sandfleet_model::{Addressee, Reported, Settings, View};
use tokio::sync::mpsc;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{Instant, sleep};

use crate::collector;
use crate::disk::Cable;
use crate::requests;
use crate::restores::decode;
use crate::seat::Seat;
use crate::state::plant::Plant;
use crate::state::scenario::scaled_pool;
use crate::state::servers::{Blow, Mail, Office, Server};
use crate::tally::Sight;
use crate::weather::Fault;
use crate::world::{Shared, World};

/// As in `services/server`.
const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// A leader that cannot confirm its leadership for 3 s has had an outage. The checks leave a margin either way.
const SHORTEST_OUTAGE: Duration = Duration::from_millis(2500);
const CERTAIN_OUTAGE: Duration = Duration::from_millis(3500);
const CONFIRM_INTERVAL: Duration = Duration::from_secs(1);

impl World {
    pub fn open_offices(&self) -> Vec<usize> {
        (0..self.offices.len()).filter(|&office| self.offices[office].is_open()).collect()
    }

    /// A frozen server's mail waits for it.
    pub fn post(&mut self, office: usize, mail: Mail) {
        if let Mail::Heartbeat(heartbeat) = &mail {
            self.note_heard(office, heartbeat);
        }
        if let Some(inbox) = &self.offices[office].inbox {
            let _ = inbox.send(mail);
        }
    }

    pub fn post_to_all(&mut self, mail: Mail) {
        self.open_offices().into_iter().for_each(|office| self.post(office, mail.clone()));
    }

    pub fn hit(&mut self, server: usize, blow: Blow) {
        if !std::mem::replace(&mut self.servers[server].is_hit, true) {
            let _ = self.servers[server].blows.send(blow);
        }
    }

    pub fn close_offices_of(&mut self, server: usize) {
        self.offices
            .iter_mut()
            .filter(|office| office.server == server)
            .for_each(|office| office.inbox = None);
    }

    fn leader_answers(&self) -> bool {
        self.offices.iter().rev().filter(|office| office.is_open()).any(|office| {
            self.servers[office.server].frozen_since.is_none_or(|since| since.elapsed() < PING_TIMEOUT)
        })
    }

    /// A standby has the time from the leader's answers to its pings.
    fn follow_leaders_time(&mut self, server: usize) {
        let mut leading =
            self.offices.iter().filter(|office| office.is_open() && office.term == Some(self.history.term));
        if let Some(leader) = leading.find(|office| !self.servers[office.server].is_hit) {
            self.servers[server].log_time = Some(leader.log_time);
        }
    }

    fn kill(&mut self, server: usize) {
        self.close_offices_of(server);
        self.servers[server].log_time = None;
        if self.chance(0.5)
            && let Some(stamp) = &mut self.clocks.last_frame
        {
            stamp.writer.take_if(|writer| *writer == server);
        }
    }

    fn note_freeze(&mut self, server: usize, span: Duration) {
        let now = self.now();
        let offices = self.offices.iter_mut().filter(|office| office.server == server && office.is_open());
        for office in offices.filter(|office| office.has_confirmed && span > CERTAIN_OUTAGE) {
            office.outages.push(now - span..now);
        }
    }

    pub fn catch_up(&mut self, view: &View) {
        for position in view.position().sequence as usize..self.disk.frames.len() {
            let frame = self.as_a_planted_server_folds(&self.disk.frames[position]);
            // The check that follows tells of a frame that did not fold.
            let _ = view.apply(position as u64 + 1, frame);
        }
        self.check_view(view);
    }

    fn open_office(&mut self, server: usize) -> (usize, mpsc::UnboundedReceiver<Mail>) {
        let ((inbox, mail), office) = (mpsc::unbounded_channel(), self.offices.len());
        let (term, last_written, heard_at, missed) = Default::default();
        let (inbox, opened_at) = (Some(inbox), Instant::now());
        let (log_time, outages, has_confirmed) = (self.settle_time(server), Vec::new(), false);
        self.offices.push(Office {
            server,
            inbox,
            opened_at,
            term,
            last_written,
            log_time,
            outages,
            has_confirmed,
            heard_at,
            missed,
        });
        self.note(format_args!("server {server} stands for election, as office {office}"));
        self.streams.inventory.clone().into_iter().for_each(|stored| self.post(office, stored));
        (office, mail)
    }
}

/// Runs one server, again after each kill. While it is frozen, none of its tasks is polled.
pub fn spawn(shared: &Shared, settings: &Arc<Settings>) {
    let ((blows, mut taken), shared, settings) =
        (mpsc::unbounded_channel(), shared.clone(), Arc::clone(settings));
    let server = shared.with(|world| {
        let skew = world.draw_skew();
        world.clocks.servers.push(skew);
        world.servers.push(Server { log_time: None, blows, frozen_since: None, is_hit: false });
        world.servers.len() - 1
    });
    spawn_local(async move {
        let mut process = Box::pin(follow_and_lead(&shared, server, &settings));
        loop {
            let blow = tokio::select! {
                biased;
                Some(blow) = taken.recv() => blow,
                never = &mut process => match never {},
            };
            let (term, span) = shared.with(|world| {
                let longest = world.one_of([500, 6000, 45_000]);
                let span = world.span(1..=longest);
                world.note(format_args!("server {server}: {blow:?} for {span:?}"));
                match blow {
                    Blow::Kill => world.kill(server),
                    Blow::Freeze => world.servers[server].frozen_since = Some(Instant::now()),
                }
                (world.history.term, span)
            });
            if let Blow::Kill = blow {
                process.set(follow_and_lead(&shared, server, &settings));
            }
            sleep(span).await;
            shared.with(|world| {
                world.note(format_args!("server {server} runs again"));
                world.servers[server].is_hit = false;
                world.note_freeze(server, span);
                if world.servers[server].frozen_since.take().is_some() && world.history.term > term {
                    world.tally.count(Sight::LeaderWokeDeposed);
                }
            });
        }
    });
}

async fn follow_and_lead(shared: &Shared, server: usize, settings: &Arc<Settings>) -> Infallible {
    let (mut view, mut has_lost) = (Arc::new(View::default()), shared.with(|world| world.restores.has_lost));
    shared.with(|world| {
        if world.chance(0.7)
            && let Some(pieces) = &world.disk.snapshot
        {
            view.load(decode(pieces));
            world.tally.count(Sight::SnapshotLoaded);
        }
    });
    loop {
        shared.pause(20..=1500).await;
        let stands = shared.with(|world| {
            world.follow_leaders_time(server);
            world.is_bus_up() && (!world.leader_answers() || world.strikes(Fault::LeaderChallenged))
        });
        if !stands {
            continue;
        }
        // Two that find the place vacant at about the same time both stand.
        shared.pause(0..=300).await;
        let (office, mail, random, restore) = shared.with(|world| {
            if std::mem::replace(&mut has_lost, world.restores.has_lost) != has_lost {
                view = Arc::default();
            }
            world.catch_up(&view);
            if world.disk.last() > 0 && world.chance(0.3) {
                let pieces: Vec<_> = view.snapshot().pieces().collect();
                world.check_has_no_secret("a snapshot", &pieces.concat());
                world.disk.snapshot = Some(pieces);
            }
            let (office, mail) = world.open_office(server);
            (office, mail, StdRng::from_rng(&mut world.random), world.restore_if_due())
        });
        let seat = Seat { shared: shared.clone(), office, view: Arc::clone(&view) };
        let candidate = Candidate {
            server: Uid(server as u64).into(),
            region_keys: sandfleet_model::RegionKeys::new("simulated", []),
            first_token: None,
            first_revision: shared.with(|world| world.first_revision()),
            restore,
            settings: Arc::clone(settings),
            view: Arc::clone(&view),
            log: Arc::new(Cable { shared: shared.clone(), office }),
            outlet: Arc::new(seat.clone()),
            expander: None,
            clock: Arc::new(seat.clone()),
            random,
        };
        let actors = LocalSet::new();
        actors.run_until(seat.serve(candidate, mail)).await;
        shared.with(|world| {
            world.note(format_args!("office {office} ends"));
            world.close_offices_of(server);
        });
    }
}

impl Seat {
    async fn serve(&self, candidate: Candidate, mail: mpsc::UnboundedReceiver<Mail>) {
        let Ok(Term { fleet, deposed }) = candidate.lead().await else { return };
        tokio::select! {
            biased;
            _ = deposed => {}
            () = self.take_in(&fleet, mail) => {}
            () = self.publish_decisions(&fleet) => {}
            () = self.confirm_leadership(&fleet) => {}
            () = collector::collect(self, &fleet) => {}
        }
    }

    async fn take_in(&self, fleet: &Fleet, mut inbox: mpsc::UnboundedReceiver<Mail>) {
        while let Some(mail) = inbox.recv().await {
            let (own, now) = (fleet.clone(), self.now());
            match mail {
                Mail::Heartbeat(heartbeat) => fleet.heartbeat(*heartbeat, Encoding::MessagePack, now).await,
                Mail::Reports(worker, reports) => fleet.reports(worker, reports).await,
                Mail::EpochBump(bump) => drop(spawn_local(async move { own.bump_epoch(bump).await })),
                Mail::Inventory(inventory, sequence, stored_at) => {
                    let reported = Reported { inventory, sequence, at: now - stored_at.elapsed() };
                    spawn_local(async move { own.inventory(scaled_pool(), reported).await });
                }
                Mail::Call(call) => drop(spawn_local(requests::serve(self.clone(), own, *call))),
                Mail::Disconnected => return,
            }
        }
    }

    async fn publish_decisions(&self, fleet: &Fleet) {
        loop {
            let mut through = 0;
            for (index, decision) in self.view.unpublished_decisions().await {
                self.shared.pause(1..=10).await;
                if !self.shared.with(|world| world.publish(index, decision)) {
                    return;
                }
                through = index;
            }
            if fleet.note_published(through).await.is_err() {
                return;
            }
        }
    }

    /// It also ends the term for a restore.
    async fn confirm_leadership(&self, fleet: &Fleet) {
        let mut confirmed_at = None;
        while fleet.confirm_leadership().await.is_ok() {
            let is_restoring = self.shared.with(|world| {
                let now = world.now();
                world.offices[self.office].has_confirmed = true;
                match confirmed_at.replace(now).filter(|&before| now.since(before) < SHORTEST_OUTAGE) {
                    Some(awake_at) => world.check_reaped(awake_at),
                    None => world.history.troubled_at = world.history.troubled_at.max(now),
                }
                world.restores.is_due()
            });
            if is_restoring {
                return;
            }
            sleep(CONFIRM_INTERVAL).await;
        }
    }
}

impl Clock for Seat {
    fn now(&self) -> Timestamp {
        self.shared.with(|world| {
            world.check_time_moves();
            let now = world.clock(world.offices[self.office].log_time);
            if world.has(Plant::LeaderReapsLate) { now - Duration::from_secs(15) } else { now }
        })
    }
}

impl Outlet for Seat {
    fn send_orders(&self, bundles: Vec<(Addressee, Vec<Order>)>) {
        let Some(header) = self.view.order_header() else { return };
        let (log, elected_at) = (header.log.plain(), header.term_began);
        let sent_at = Some(self.now());
        self.shared.with(|world| {
            for (Addressee { worker, instance, .. }, mut orders) in bundles {
                orders.iter().for_each(|order| world.check_order(&worker, order));
                orders.iter_mut().for_each(|order| world.as_a_planted_server_orders(order));
                orders.retain(|order| !world.is_withheld_by_plant(order));
                if world.offices[self.office].is_open() {
                    let orders = Fields::<Orders> {
                        instance,
                        log,
                        merged_logs: self.view.merged_logs().into_iter().map(|log| log.plain()).collect(),
                        elected_at,
                        sent_at,
                        max_outage_seconds: Some(world.max_outage_as_ordered().as_secs()),
                        max_paused_seconds: Some(world.settings.leases.max_paused.as_secs()),
                        orders,
                    }
                    .into();
                    world.send_orders(self.office, worker, orders);
                }
            }
        });
    }

    fn note_dropped(&self, kind: &'static str, why: &str) {
        self.shared.with(|world| world.note(format_args!("office {} drops {kind}: {why}", self.office)));
    }
}
