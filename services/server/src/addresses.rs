//! Gathers the addresses of the fleet's machines, in this region and the others, and hands them to agents and to
//! the guard of webhooks. Every server does so by itself, so it needs no leader.

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::time::Duration;

use async_nats::Message;
use futures::StreamExt;
use sandfleet_bus::internal::{
    ADDRESS_INTERVAL, AddressFinder, AddressList, AddressReport, Bus, MAX_REPORTED_ADDRESSES, NatsUrl,
    Subjects, System, is_inbox,
};
use sandfleet_events::{Encoding, ServerId, Uid};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until};

use crate::state::FleetAddresses;

/// A machine whose agent or server is down is still there for a while.
const FORGET_AFTER: Duration = Duration::from_hours(1);
/// By then a server has had three reports from each machine that is up.
const WHOLE_AFTER: Duration = ADDRESS_INTERVAL.saturating_mul(3);
/// By then it has had one.
const HEARD_ALL_AFTER: Duration = ADDRESS_INTERVAL.saturating_add(Duration::from_secs(2));
/// With up to 9 bytes each, they fit one message.
const MAX_ADDRESSES: usize = 100_000;
/// However fast machines come and go, the list is put together no more often.
const REBUILD_INTERVAL: Duration = Duration::from_millis(100);

/// What a server tells the others.
#[derive(Serialize, Deserialize)]
struct Announcement {
    server: ServerId,
    /// The addresses of the server's own machine, and of NATS.
    own: Vec<Ipv4Addr>,
    /// The public ones of its region's workers.
    workers: Vec<Ipv4Addr>,
}

#[derive(PartialEq, Eq, Hash)]
enum Source {
    Worker(String),
    Server(ServerId),
    /// The workers of another region.
    Region(String),
}

struct AddressBook {
    entries: HashMap<Source, Entry>,
    began: Instant,
    list: Vec<Ipv4Addr>,
    digest: Uid,
    is_stale: bool,
    next_rebuild: Instant,
}

struct Entry {
    addresses: Vec<Ipv4Addr>,
    heard_at: Instant,
}

impl AddressBook {
    fn new() -> Self {
        let now = Instant::now();
        Self {
            entries: HashMap::new(),
            began: now,
            list: Vec::new(),
            digest: Uid(0),
            is_stale: true,
            next_rebuild: now,
        }
    }

    fn note(&mut self, source: Source, addresses: Vec<Ipv4Addr>) {
        self.is_stale |= self.entries.get(&source).is_none_or(|entry| entry.addresses != addresses);
        self.entries.insert(source, Entry { addresses, heard_at: Instant::now() });
    }

    fn forget_the_silent(&mut self) {
        let before = self.entries.len();
        self.entries.retain(|_, entry| entry.heard_at.elapsed() < FORGET_AFTER);
        self.is_stale |= self.entries.len() != before;
    }

    /// Public ones first, in case there are too many.
    fn addresses_of(&self, is_meant: impl Fn(&Source) -> bool) -> Vec<Ipv4Addr> {
        let entries = self.entries.iter().filter(|(source, _)| is_meant(source));
        let addresses = entries.flat_map(|(_, entry)| &entry.addresses);
        let sorted: BTreeSet<_> = addresses.map(|address| (address.is_private(), *address)).collect();
        sorted.into_iter().map(|(_, address)| address).take(MAX_ADDRESSES).collect()
    }

    fn rebuild_if_due(&mut self) {
        if self.is_stale && self.next_rebuild <= Instant::now() {
            self.list = self.addresses_of(|_| true);
            // FNV-1a, so that every server gives the same list the same digest.
            let bytes = self.list.iter().flat_map(Ipv4Addr::octets);
            let step = |digest: u64, byte: u8| (digest ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
            self.digest = Uid(bytes.fold(0xcbf2_9ce4_8422_2325, step));
            self.is_stale = false;
            self.next_rebuild = Instant::now() + REBUILD_INTERVAL;
        }
    }

    fn answer(&mut self, known: Option<Uid>) -> AddressList {
        self.rebuild_if_due();
        AddressList {
            addresses: (known != Some(self.digest)).then(|| self.list.clone()),
            digest: self.digest,
            is_whole: self.began.elapsed() >= WHOLE_AFTER,
        }
    }
}

pub(crate) async fn serve(
    bus: Bus,
    system: Option<System>,
    nats: &NatsUrl,
    server: ServerId,
    fleet: watch::Sender<Option<FleetAddresses>>,
) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    let of_workers = bus.subjects.worker_addresses("*");
    let mut reports = bus.nats.subscribe(of_workers.clone()).await?;
    let mut questions = bus.nats.queue_subscribe(of_workers, "servers".to_owned()).await?;
    let mut announcements = bus.nats.subscribe(Subjects::server_addresses("*")).await?;
    let (found, mut own) = watch::channel(Vec::new());
    tokio::spawn(find_own(bus.clone(), system, AddressFinder::new(nats), found));
    Ok(async move {
        let mut book = AddressBook::new();
        let mut beat = interval(ADDRESS_INTERVAL);
        beat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (heard_all_at, mut shared) = (book.began + HEARD_ALL_AFTER, None);
        loop {
            book.rebuild_if_due();
            if shared.replace(book.digest) != Some(book.digest) {
                fleet.send_replace(Some(FleetAddresses { list: book.list.clone(), heard_all_at }));
            }
            tokio::select! {
                () = sleep_until(book.next_rebuild), if book.is_stale => {}
                Some(message) = reports.next() => hear_worker(&mut book, &message),
                Some(message) = questions.next() => answer(&mut book, &bus, message).await,
                Some(message) = announcements.next() => hear_server(&mut book, &bus, &message),
                Ok(()) = own.changed() => beat.reset_immediately(),
                _ = beat.tick() => {
                    let own = own.borrow().clone();
                    announce(&mut book, &bus, server.clone(), own).await;
                }
            }
        }
    })
}

async fn find_own(
    bus: Bus,
    system: Option<System>,
    mut finder: AddressFinder,
    found: watch::Sender<Vec<Ipv4Addr>>,
) {
    loop {
        let mut addresses: BTreeSet<_> = finder.find(&bus).await.into_iter().collect();
        if let Some(system) = &system {
            addresses.extend(system.node_addresses().await);
        }
        let addresses: Vec<_> = addresses.into_iter().collect();
        found.send_if_modified(|known| std::mem::replace(known, addresses.clone()) != addresses);
        sleep(ADDRESS_INTERVAL).await;
    }
}

async fn announce(book: &mut AddressBook, bus: &Bus, server: ServerId, own: Vec<Ipv4Addr>) {
    book.note(Source::Server(server.clone()), own.clone());
    // While NATS is away nobody can be heard, and afterwards they need time to report.
    if !*bus.is_connected.borrow() {
        book.began = Instant::now();
        return;
    }
    let mut workers = Vec::new();
    if book.began.elapsed() >= WHOLE_AFTER {
        book.forget_the_silent();
        workers = book.addresses_of(|source| matches!(source, Source::Worker(_)));
        workers.retain(|address| !address.is_private());
    }
    let announcement = Encoding::MessagePack.encode(&Announcement { server, own, workers });
    let _ = bus.nats.publish(Subjects::server_addresses(&bus.subjects.0), announcement.into()).await;
}

/// NATS lets an agent publish only under its own id, which is the subject's fourth word.
fn hear_worker(book: &mut AddressBook, message: &Message) {
    let report = Encoding::MessagePack.decode::<AddressReport>(&message.payload);
    if let (Some(worker), Ok(AddressReport { addresses, .. })) = (message.subject.split('.').nth(3), report) {
        book.note(
            Source::Worker(worker.to_owned()),
            addresses.into_iter().take(MAX_REPORTED_ADDRESSES).collect(),
        );
    }
}

fn hear_server(book: &mut AddressBook, bus: &Bus, message: &Message) {
    let Ok(Announcement { server, mut own, workers }) = Encoding::MessagePack.decode(&message.payload) else {
        return bus.drops.note("addresses", "a server's announcement cannot be read");
    };
    if let Some(region) =
        message.subject.split('.').nth(1).filter(|region| *region != bus.subjects.0.as_str())
    {
        // The same private address can be another machine here.
        own.retain(|address| !address.is_private());
        // A server that has only just started names none.
        if !workers.is_empty() {
            book.note(Source::Region(region.to_owned()), workers);
        }
    }
    book.note(Source::Server(server), own);
}

async fn answer(book: &mut AddressBook, bus: &Bus, Message { reply, payload, .. }: Message) {
    match reply
        .filter(|reply| is_inbox(reply))
        .zip(Encoding::MessagePack.decode::<AddressReport>(&payload).ok())
    {
        Some((reply, report)) => {
            let list = Encoding::MessagePack.encode(&book.answer(report.known));
            let _ = bus.nats.publish(reply, list.into()).await;
        }
        None => bus.drops.note("addresses", "a report cannot be read, or has no inbox to answer to"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_address_is_listed_until_its_machine_gives_it_up_or_has_long_been_silent() {
        let [a, b, c] = [1, 2, 3].map(|last| Ipv4Addr::new(203, 0, 113, last));
        let worker = |id: &str| Source::Worker(id.to_owned());
        let mut book = AddressBook::new();
        book.note(worker("w1"), vec![a]);
        book.note(worker("w2"), vec![a, b]);
        let first = book.answer(None);
        assert_eq!((first.addresses, first.is_whole), (Some(vec![a, b]), false));
        assert_eq!(book.answer(Some(first.digest)).addresses, None);

        sleep(FORGET_AFTER / 2).await;
        book.note(worker("w2"), vec![c]);
        book.forget_the_silent();
        let second = book.answer(Some(first.digest));
        assert_eq!((second.addresses, second.is_whole), (Some(vec![a, c]), true));

        sleep(FORGET_AFTER / 2).await;
        book.forget_the_silent();
        assert_eq!(book.answer(None).addresses, Some(vec![c]));
    }
}
