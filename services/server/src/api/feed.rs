//! Follows events: from memory while the follower keeps up, and from the log when it does not.
//!
//! Replays read the log over a connection of their own, a few frames at a time, and parties take turns.
//! A feed whose reader is slow keeps only its place, and one small batch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use sandfleet_actors::Party;
use sandfleet_bus::internal::{Backoff, BusError, EventLog};
use sandfleet_events::frame::Frame;
use sandfleet_events::{ApiError, Event, FeedFilter, FeedItem, SandboxChange, TokenId};
use sandfleet_model::{Position, text_bytes};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::{OwnedSemaphorePermit, SemaphorePermit, mpsc};
use tokio::task::yield_now;
use tokio::time::{Instant, timeout_at};

use crate::admission::party_of;
use crate::errors::try_again;
use crate::lane::Lane;
use crate::state::{Api, Freshness};

/// After this long a replay lets go of its frames, and the next has its turn.
const REPLAY_TURN: Duration = Duration::from_millis(250);
/// A replay asks for about this much at once, and for at most so many frames.
const FETCH_BYTES: usize = 1 << 20;
const MAX_FETCHED_FRAMES: usize = 16;
/// Longer than the election that follows the loss of a NATS node.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(20);
const REPLAY_RETRY_DELAY: Duration = Duration::from_millis(250);
/// A feed that has not sent its live frames within this long lets go of them, and replays them later.
const LIVE_TIMEOUT: Duration = Duration::from_secs(1);
const BATCH_BYTES: usize = 32 << 10;
/// About what an item takes in memory, besides its user's text.
const ITEM_BYTES: usize = 1 << 10;

struct ReplayTurn<'a> {
    log: &'a EventLog,
    _own: OwnedSemaphorePermit,
    _shared: SemaphorePermit<'a>,
}

struct Follower {
    api: Arc<Api>,
    /// The feed ends with it.
    token: TokenId,
    party: Party,
    filter: FeedFilter,
    /// Events up to this one are an earlier tenant's.
    hidden: u64,
    /// The index of the last event that was sent or filtered out.
    cursor: u64,
    /// The sequence of the next frame to replay, if it is known.
    next_sequence: Option<u64>,
    frames_per_fetch: usize,
    batches: mpsc::Sender<Vec<FeedItem>>,
}

impl Api {
    /// Events after index `after`, or from now. Unless `follow` is set, they end with the log's present end.
    /// The second channel gives an error if the feed broke.
    pub async fn feed(
        self: &Arc<Self>,
        token: TokenId,
        after: Option<u64>,
        filter: FeedFilter,
        follow: bool,
        freshness: Freshness,
    ) -> Result<(mpsc::Receiver<Vec<FeedItem>>, tokio::task::JoinHandle<Result<(), BusError>>), ApiError>
    {
        let party = party_of(&*self.valid_token(&token)?, || filter.tenant.clone());
        let share = self.feeds.open.try_take(&party, 1).ok_or_else(|| {
            self.admission
                .refuse(Lane::History, format!("{party} has too many feeds open: close one, and try again"))
        })?;
        let last = self.read(freshness).await?.position().head.index;
        let hidden = self.view.token(&token).map_or(0, |token| self.view.hidden_through(&token));
        let cursor = after.unwrap_or(last);
        if cursor > last {
            return Err(ApiError::invalid(format!(
                "from: {cursor} is past the last event: use at most {last}"
            )));
        }
        if (1..last).contains(&cursor) {
            self.link()?;
            self.replay_turn(&party).await.map_err(try_again)?.log.check_kept(cursor).await?;
        }
        let (batches, received) = mpsc::channel(1);
        let hung_up = batches.clone();
        let api = Arc::clone(self);
        let follower = Follower {
            api,
            token,
            party,
            filter,
            hidden,
            cursor,
            next_sequence: None,
            frames_per_fetch: 1,
            batches,
        };
        let following = tokio::spawn(async move {
            let _share = share;
            tokio::select! {
                biased;
                () = hung_up.closed() => Ok(()),
                outcome = follower.run(follow) => outcome,
            }
        });
        Ok((received, following))
    }

    async fn replay_turn(&self, party: &Party) -> Result<ReplayTurn<'_>, BusError> {
        let own = self.feeds.replaying.acquire(party, 1).await;
        let shared = self.feeds.replays.acquire().await.expect("it is never closed");
        let bus = &self.link().map_err(ends_the_feed)?.bus;
        let connect = async || EventLog::open(&bus.sibling("replays").await?).await;
        Ok(ReplayTurn { log: self.feeds.log.get_or_try_init(connect).await?, _own: own, _shared: shared })
    }
}

fn ends_the_feed(why: impl ToString) -> BusError {
    BusError::Unusable(why.to_string())
}

fn weight(event: &Event) -> usize {
    let Event::Sandbox(event) = event else { return ITEM_BYTES };
    let SandboxChange::Claimed { spec, .. } = &event.change else { return ITEM_BYTES };
    ITEM_BYTES + text_bytes(spec)
}

impl Follower {
    async fn run(mut self, follow: bool) -> Result<(), BusError> {
        let mut end = self.api.view.position();
        let mut failing_since = None;
        let mut backoff = Backoff::new(REPLAY_RETRY_DELAY, 2 * REPLAY_RETRY_DELAY);
        loop {
            // No frame is fetched or kept for a reader that has not taken the last batch.
            drop(self.batches.reserve().await);
            // Subscribing first leaves no gap between what the log has and what comes live.
            // A feed that is far behind does not, since the view keeps frames for each subscriber.
            let live = (follow && self.cursor >= end.head.index).then(|| self.api.view.subscribe());
            if follow {
                end = self.api.view.position();
            }
            match self.replay_a_turn(end).await {
                Ok(()) => failing_since = None,
                Err(BusError::Unavailable(_))
                    if failing_since.get_or_insert_with(Instant::now).elapsed() < REPLAY_TIMEOUT =>
                {
                    backoff.wait().await;
                }
                Err(error) => return Err(error),
            }
            match live {
                _ if self.cursor < end.head.index => {}
                Some(live) => self.follow(live).await?,
                None if follow => {}
                None => return Ok(()),
            }
        }
    }

    /// Returns once the feed has fallen behind.
    async fn follow(&mut self, mut live: Receiver<Arc<Frame>>) -> Result<(), BusError> {
        while let Ok(first) = live.recv().await {
            self.next_sequence = None;
            let mut frames = VecDeque::from([first]);
            for _ in 0..live.len() {
                match live.try_recv() {
                    Ok(frame) => frames.push_back(frame),
                    Err(TryRecvError::Empty) => break,
                    Err(_) => return Ok(()),
                }
            }
            if !self.send(frames, Instant::now() + LIVE_TIMEOUT).await? {
                break;
            }
        }
        Ok(())
    }

    async fn replay_a_turn(&mut self, end: Position) -> Result<(), BusError> {
        if self.cursor >= end.head.index {
            return Ok(());
        }
        let api = Arc::clone(&self.api);
        let turn = api.replay_turn(&self.party).await?;
        let mut next = match self.next_sequence {
            Some(next) => next,
            None => turn.log.seek(self.cursor, end.sequence).await? + 1,
        };
        let deadline = Instant::now() + REPLAY_TURN;
        while self.cursor < end.head.index && Instant::now() < deadline {
            self.next_sequence = Some(next);
            if next > end.sequence {
                return Err(ends_the_feed("the log no longer has the feed's next event"));
            }
            let sequences = (next..=end.sequence).take(self.frames_per_fetch);
            let entries = try_join_all(sequences.map(|sequence| turn.log.entry(sequence))).await?;
            next += entries.len() as u64;
            let Some(largest) = entries.iter().flatten().map(|entry| entry.bytes.len()).max() else {
                next = next.max(*turn.log.sequence_range().await?.start());
                self.next_sequence = Some(next);
                continue;
            };
            let most = MAX_FETCHED_FRAMES.min(2 * self.frames_per_fetch);
            self.frames_per_fetch = (FETCH_BYTES / largest.max(1)).clamp(1, most);
            // The view has read this far, so what is no frame is no part of the chain.
            let frames = entries.into_iter().flatten().filter_map(|entry| entry.frame.ok()).map(Arc::new);
            if !self.send(frames.collect(), deadline.max(Instant::now() + REPLAY_TURN / 2)).await? {
                break;
            }
            self.next_sequence = Some(next);
        }
        Ok(())
    }

    /// Whether the reader had taken all but the last batch by the deadline.
    async fn send(&mut self, mut frames: VecDeque<Arc<Frame>>, deadline: Instant) -> Result<bool, BusError> {
        let batches = self.batches.clone();
        while !frames.is_empty() {
            let Ok(Ok(slot)) = timeout_at(deadline, batches.reserve()).await else { return Ok(false) };
            let turn = self.api.feeds.selecting.acquire(&self.party, 1).await;
            self.api.valid_token(&self.token).map_err(ends_the_feed)?;
            let items = self.select(&mut frames)?;
            if !items.is_empty() {
                slot.send(items);
            }
            // The party's other feeds then wait for their turn, and not in front of everyone else's tasks.
            yield_now().await;
            drop(turn);
        }
        Ok(true)
    }

    /// One batch. It takes out the frames that it has got through.
    fn select(&mut self, frames: &mut VecDeque<Arc<Frame>>) -> Result<Vec<FeedItem>, BusError> {
        let mut items = Vec::new();
        let mut bytes = 0;
        while let Some(frame) = frames.front() {
            if (1..frame.first_index - 1).contains(&self.cursor) {
                return Err(ends_the_feed("the feed has fallen behind what the log keeps"));
            }
            let seen = (self.cursor + 1).saturating_sub(frame.first_index);
            for (index, event) in frame.indexed().skip(seen as usize) {
                if bytes >= BATCH_BYTES {
                    return Ok(items);
                }
                self.cursor = index;
                if index > self.hidden && self.filter.passes(event) {
                    bytes += weight(event);
                    items.push(FeedItem::new(index, frame.at, event));
                }
            }
            frames.pop_front();
        }
        Ok(items)
    }
}
