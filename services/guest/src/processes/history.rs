//! The commands that clients have started, also those that have ended, and the memory that their output may take.

use std::cell::RefCell;
use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::Duration;

use sandfleet_guest_protocol::{RpcCode, RpcError, SMALL_OUTPUT_BYTES, Selector};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::output_log::{IN_FLIGHT_BYTES, Outcome, OutputLog};

/// Running commands share this evenly. Each gets at least [`IN_FLIGHT_BYTES`], and at most half.
const RUNNING_BYTES: usize = 8 << 20;
/// For ended commands whose reader is away.
const AWAITED_BYTES: usize = 32 << 20;
/// For the other ended commands. Small outputs have room of their own, so that a large one cannot push them out.
const LARGE_BYTES: usize = 8 << 20;
const SMALL_BYTES: usize = 2 << 20;
const MAX_ENDED: usize = 4096;
/// Ids that are remembered after their commands are forgotten.
const MAX_SPENT_IDS: usize = 100_000;

/// Once captured output that nobody has fetched takes this much, commands that write much take turns.
const UNFETCHED_BYTES: usize = 16 << 20;
const TURN_FREE_BYTES: u64 = 64 << 10;
static TURNS: Semaphore = Semaphore::const_new(8);
const RUNNING_TURN_TIMEOUT: Duration = Duration::from_secs(2);
const FETCHING_TURN_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Entry {
    pub id: RefCell<Option<String>>,
    /// None if the program could not be run.
    pub pid: Option<u32>,
    pub tag: Option<String>,
    pub log: OutputLog,
}

#[derive(Default)]
pub(super) struct History {
    running: RefCell<Vec<Rc<Entry>>>,
    /// Newest first.
    ended: RefCell<VecDeque<Rc<Entry>>>,
    spent_ids: RefCell<SpentIds>,
}

#[derive(Default)]
struct SpentIds {
    hasher: RandomState,
    hashes: HashSet<u64>,
    oldest_first: VecDeque<u64>,
}

impl SpentIds {
    fn insert(&mut self, id: &str) {
        let hash = self.hasher.hash_one(id);
        self.hashes.insert(hash);
        self.oldest_first.push_back(hash);
        if self.oldest_first.len() > MAX_SPENT_IDS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.hashes.remove(&oldest);
        }
    }

    fn contains(&self, id: &str) -> bool {
        self.hashes.contains(&self.hasher.hash_one(id))
    }
}

impl Entry {
    pub fn is_named_by(&self, selector: &Selector) -> bool {
        match selector {
            Selector::Pid(pid) => self.pid == Some(*pid),
            Selector::Tag(tag) => self.tag.as_ref() == Some(tag),
            Selector::Id(id) => self.id.borrow().as_ref() == Some(id),
        }
    }
}

impl History {
    pub fn begin(&self, entry: Entry) -> Rc<Entry> {
        let entry = Rc::new(entry);
        self.running.borrow_mut().push(Rc::clone(&entry));
        self.share_memory();
        entry
    }

    pub fn finish(&self, entry: &Rc<Entry>, outcome: Outcome) {
        entry.log.finish(outcome);
        self.running.borrow_mut().retain(|running| !Rc::ptr_eq(running, entry));
        self.ended.borrow_mut().push_front(Rc::clone(entry));
        self.share_memory();
        self.prune();
    }

    /// A command that runs, or else the last that ended. It is an error if the command has run and is forgotten.
    pub fn find(&self, selector: &Selector) -> Result<Option<Rc<Entry>>, RpcError> {
        let (running, ended) = (self.running.borrow(), self.ended.borrow());
        match (running.iter().chain(&*ended).find(|entry| entry.is_named_by(selector)), selector) {
            (None, Selector::Id(id)) if self.spent_ids.borrow().contains(id) => Err(RpcError::new(
                RpcCode::OutOfRange,
                format!("the command with the {selector} has run, and its result is no longer kept"),
            )),
            (found, _) => Ok(found.cloned()),
        }
    }

    /// Every id is free again, and no command waits for a reader that it has had.
    pub fn forget_clients(&self) {
        self.ended.take();
        self.spent_ids.take();
        for entry in self.running.borrow().iter() {
            entry.id.take();
            entry.log.forget_readers();
        }
    }

    fn share_memory(&self) {
        let running = self.running.borrow();
        let share = (RUNNING_BYTES / running.len().max(2)).max(IN_FLIGHT_BYTES);
        running.iter().for_each(|entry| entry.log.set_limit(share));
    }

    /// Drops the oldest output, and then the oldest commands, that are past the bounds.
    pub fn prune(&self) {
        let mut ended = self.ended.borrow_mut();
        let (mut awaited_room, mut large_room, mut small_room) = (AWAITED_BYTES, LARGE_BYTES, SMALL_BYTES);
        for log in ended.iter().map(|entry| &entry.log).filter(|log| !log.has_listener()) {
            let room = match log.end() {
                _ if log.has_reader() => &mut awaited_room,
                ..=SMALL_OUTPUT_BYTES => &mut small_room,
                _ => &mut large_room,
            };
            match room.checked_sub(log.memory()) {
                Some(left) => *room = left,
                None => log.discard_output(),
            }
        }
        while ended.len() > MAX_ENDED {
            if let Some(id) = ended.pop_back().and_then(|entry| entry.id.take()) {
                self.spent_ids.borrow_mut().insert(&id);
            }
        }
    }

    /// Whether a command that is captured should [wait for a turn](take_turn) before it writes more.
    pub fn is_crowded_for(&self, log: &OutputLog) -> bool {
        let unfetched = || {
            let (running, ended) = (self.running.borrow(), self.ended.borrow());
            let logs = running.iter().chain(&*ended).map(|entry| &entry.log);
            let logs = logs.filter(|log| log.is_capturing() && (!log.has_ended() || log.has_reader()));
            logs.map(OutputLog::memory).sum::<usize>()
        };
        log.is_capturing() && log.end() > TURN_FREE_BYTES && unfetched() > UNFETCHED_BYTES
    }
}

/// Many commands that fill their captures at once would take the sandbox's memory. A turn lasts until the
/// output is fetched, and passes on sooner if the command runs long.
pub(super) async fn take_turn(entry: Rc<Entry>) {
    let turn = TURNS.acquire().await;
    tokio::task::spawn_local(async move {
        if timeout(RUNNING_TURN_TIMEOUT, entry.log.until(OutputLog::has_ended)).await.is_ok() {
            let _ = timeout(FETCHING_TURN_TIMEOUT, entry.log.until(|log| !log.has_reader())).await;
        }
        drop(turn);
    });
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use sandfleet_guest_protocol::{Blob, End, Output, Reader};

    fn run(history: &History, id: &str, bytes: usize) {
        let entry = history.begin(Entry {
            id: Some(id.to_owned()).into(),
            pid: None,
            tag: None,
            log: OutputLog::default(),
        });
        entry.log.append(&Output::Stdout(Blob(vec![0; bytes]))).now_or_never().unwrap();
        history.finish(&entry, Ok(End::default()));
    }

    #[test]
    fn a_copy_knows_none_of_its_sources_ids_and_waits_for_none_of_its_readers() {
        let history = History::default();
        run(&history, "ended", 1);
        let id = Some("running".to_owned()).into();
        let running = history.begin(Entry { id, pid: Some(7), tag: None, log: OutputLog::default() });
        let reader = Reader { id: "away".to_owned(), acknowledges: true };
        running.log.disconnect(running.log.connect(0, Some(&reader)).unwrap());
        assert!(running.log.has_reader());

        history.forget_clients();
        let is_found = |selector| history.find(&selector).unwrap().is_some();
        assert_eq!(["ended", "running"].map(|id| is_found(Selector::Id(id.into()))), [false; 2]);
        assert!(is_found(Selector::Pid(7)) && !running.log.has_reader());
    }

    #[test]
    fn output_goes_first_then_the_exit_status_and_the_id_stays() {
        let history = History::default();
        let find = |id: &str| history.find(&Selector::Id(id.into()));
        run(&history, "small", 10);
        (0..9).for_each(|number| run(&history, &format!("large{number}"), 1_000_000));
        let has_output = |id| find(id).unwrap().unwrap().log.connect(0, None).is_ok();
        assert_eq!(["small", "large0", "large1"].map(has_output), [true, false, true]);

        (0..MAX_ENDED).for_each(|number| run(&history, &number.to_string(), 0));
        assert_eq!(find("small").err().unwrap().code, RpcCode::OutOfRange);
        assert!(find("new").unwrap().is_none());
    }
}
