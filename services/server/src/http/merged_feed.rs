//! One feed of all regions, from the copies of their logs. Each region's events come in order and without gaps.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, Method, Uri};
use futures::future::join_all;
use sandfleet_bus::internal::{Backoff, BusError};
use sandfleet_events::{
    ApiError, Cursor, Digest, Encoding, ErrorCode, FeedFilter, FeedItem, Fields, LogId, RegionId,
    ServerStatus, TokenId,
};
use serde_json::{Map, Value};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, interval, sleep, timeout};

use super::paths::FEED_PATH;
use super::region_request::{REGION_TIMEOUT, RegionRequest, read_answer};
use super::request::digest;
use super::{forwarding, rights};
use crate::errors::{in_region, region_unreachable};
use crate::state::{Api, Copied, Freshness, Replica};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(2);
const REFUSED_RETRY_DELAY: Duration = Duration::from_secs(30);
/// How long a feed that is to end waits for a copy to have all that its region had.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);

/// What a caller asks of a feed, other than where it starts.
pub(super) struct FeedRequest {
    pub token: TokenId,
    pub filter: FeedFilter,
    pub follow: bool,
    pub freshness: Freshness,
}

enum Update {
    Events(Vec<FeedItem>),
    /// Why the region's copy is stale, or None once it is up to date again.
    Stale(Option<String>),
}

/// Gives messages in the form of server-sent events, and how the feed ended.
pub(super) async fn merged_feed(
    api: &Arc<Api>,
    headers: &HeaderMap,
    wanted: FeedRequest,
    from: Option<Cursor>,
) -> Result<(mpsc::Receiver<Vec<u8>>, JoinHandle<Result<(), BusError>>), ApiError> {
    let ends =
        if from.is_none() || !wanted.follow { present_ends(api, headers).await? } else { Cursor::default() };
    let mut cursor = from.unwrap_or_else(|| ends.clone());
    let after = *cursor.0.entry(api.region.clone()).or_default();
    let FeedRequest { token, filter, follow, freshness } = wanted;
    let opening = api.feed(token, Some(after), filter.clone(), follow, freshness).await;
    let (mut own, ending) = opening.map_err(|error| in_region(&api.region, error))?;
    let (updates, mut heard) = mpsc::channel(1);
    let template = Reader { api: Arc::clone(api), digest: digest(headers)?, filter, follow, updates };
    let (messages, received) = mpsc::channel(1);

    let merging = async move {
        let mut readers = JoinSet::new();
        let mut known = BTreeSet::from([template.api.region.clone()]);
        let mut checks = interval(CHECK_INTERVAL);
        let mut has_own = true;
        let mut look_for_regions = |readers: &mut JoinSet<()>, cursor: &Cursor| {
            for region in template
                .api
                .region_names()
                .into_iter()
                .chain(cursor.0.keys().cloned())
                .filter(|region| known.insert(region.clone()))
            {
                let [after, end] = [cursor, &ends].map(|at| at.0.get(&region).copied().unwrap_or(0));
                readers.spawn(template.clone().run(region, after, end));
            }
        };
        look_for_regions(&mut readers, &cursor);
        // Without `follow` the others are read to their ends. With it, this region's feed ends only by a fault.
        while has_own || !(follow || readers.is_empty() && heard.is_empty()) {
            let (region, update) = tokio::select! {
                events = own.recv(), if has_own => {
                    has_own = events.is_some();
                    (template.api.region.clone(), Update::Events(events.unwrap_or_default()))
                }
                Some(update) = heard.recv() => update,
                Some(_) = readers.join_next() => continue,
                _ = checks.tick(), if follow => {
                    look_for_regions(&mut readers, &cursor);
                    continue;
                }
                () = messages.closed() => return Ok(()),
            };
            let _ = messages.send(write(&region, update, &mut cursor)).await;
        }
        ending.await.map_err(BusError::while_doing("follow the log"))?
    };
    Ok((received, tokio::spawn(merging)))
}

/// Each region's own word, or else all that is known of it.
async fn present_ends(api: &Api, headers: &HeaderMap) -> Result<Cursor, ApiError> {
    let region_request = RegionRequest::new(Method::GET, &Uri::from_static("/v1/status"), headers)?;
    let _ = api.read(Freshness::Fresh).await;
    let ask = async |region: &RegionId| -> Result<ServerStatus, ApiError> {
        Ok(read_answer(forwarding::to_region(api, region, region_request.to(region)?).await?).await?.1)
    };
    let end = async |known: sandfleet_events::Region| {
        let asked = if known.local { None } else { timeout(REGION_TIMEOUT, ask(&known.name)).await.ok() };
        (known.name, asked.and_then(Result::ok).map_or(known.index, |status| status.index))
    };
    Ok(Cursor(join_all(api.describe_regions().await.into_iter().map(end)).await.into_iter().collect()))
}

fn write(region: &RegionId, update: Update, cursor: &mut Cursor) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut add = |head: String, mut item: FeedItem| {
        item.fields.insert("region".to_owned(), region.as_str().into());
        bytes.extend([head.as_bytes(), b"data: ", &Encoding::Json.encode(&item), b"\n\n"].concat());
    };
    match update {
        Update::Events(items) => {
            for item in items {
                cursor.0.insert(region.clone(), item.index);
                add(format!("id: {cursor}\n"), item);
            }
        }
        Update::Stale(why) => {
            let index = cursor.0.get(region).copied().unwrap_or(0);
            let at = crate::clock::now();
            let kind = if why.is_some() { "RegionStale" } else { "RegionFresh" }.to_owned();
            let fields = Map::from_iter(why.map(|why| ("message".to_owned(), Value::from(why))));
            add(
                format!("event: region\nid: {cursor}\n"),
                Fields::<FeedItem> { index, at, kind, fields }.into(),
            );
        }
    }
    bytes
}

/// Reads the copy of one other region.
#[derive(Clone)]
struct Reader {
    api: Arc<Api>,
    digest: Digest,
    filter: FeedFilter,
    follow: bool,
    updates: mpsc::Sender<(RegionId, Update)>,
}

struct Progress {
    region: RegionId,
    after: u64,
    /// The log that `after` counts in, once that is known.
    log: Option<LogId>,
    /// What the caller has been told.
    staleness: Option<String>,
}

impl Reader {
    /// Tries again for as long as the feed is open. A feed that is to end waits a while for index `end`.
    async fn run(self, region: RegionId, after: u64, end: u64) {
        let mut progress = Progress { region, after, log: None, staleness: None };
        let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
        loop {
            let fault = self.read(&mut progress, end).await.err();
            if let Some(error) = &fault {
                self.tell(&mut progress, Some(format!("its events are left out: {error}"))).await;
            }
            if !self.follow {
                return;
            }
            let is_refused = fault
                .is_some_and(|error| matches!(error.code, ErrorCode::Unauthenticated | ErrorCode::Forbidden));
            sleep(if is_refused { REFUSED_RETRY_DELAY } else { backoff.next_delay() }).await;
        }
    }

    async fn tell(&self, progress: &mut Progress, staleness: Option<String>) {
        if progress.staleness != staleness {
            progress.staleness.clone_from(&staleness);
            let _ = self.updates.send((progress.region.clone(), Update::Stale(staleness))).await;
        }
    }

    /// Why the copy is stale, if it is. It is an error if it must not be read at all.
    fn staleness(&self, region: &RegionId, replica: &Replica) -> Result<Option<String>, ApiError> {
        let copied = replica.copied();
        match self.api.regions.describe(region, copied).filter(|_| !replica.is_over()) {
            Some(region) if region.mirrored_index == copied.index => Ok(region.message),
            Some(region) => Err(region_unreachable(region.message.unwrap_or_default())),
            None => Err(region_unreachable("the copy of its log has been deleted".to_owned())),
        }
    }

    async fn read(&self, progress: &mut Progress, end: u64) -> Result<(), ApiError> {
        if !self.api.region_names().contains(&progress.region) {
            return Err(region_unreachable("no such region is known here".to_owned()));
        }
        let replica = self.api.replica_of(&progress.region).await?;
        let needed = progress.after.max(end);
        let give_up_at = Instant::now() + CATCH_UP_TIMEOUT;
        let is_coming = |region| self.api.regions.servers_of(region).is_ok() && Instant::now() < give_up_at;
        while replica.copied().index < needed.max(1) && is_coming(&progress.region) {
            sleep(CHECK_INTERVAL / 50).await;
        }
        let token = replica.token(&self.digest).await?;
        rights::check(&token, &Method::GET, FEED_PATH)?;
        let mut filter = self.filter.clone();
        filter.tenant = rights::tenant_of(&token, filter.tenant)?;
        let (Copied { log, index: copied }, mut staleness) =
            (replica.copied(), self.staleness(&progress.region, &replica)?);
        if std::mem::replace(&mut progress.log, log).is_some_and(|earlier| Some(earlier) != log) {
            progress.after = 0;
        }
        if copied < progress.after {
            return Err(region_unreachable(format!(
                "the copy of its log has not reached event {} yet",
                progress.after
            )));
        }
        let feed =
            replica.api.feed(token.id.clone(), Some(progress.after), filter, self.follow, Freshness::Stale);
        let (mut events, ending) = feed.await?;
        if copied < needed && !self.follow {
            staleness = Some(format!("the copy of its log ends at event {copied} of {needed}"));
        }
        self.tell(progress, staleness).await;
        let mut checks = interval(CHECK_INTERVAL);
        loop {
            tokio::select! {
                batch = events.recv() => {
                    let Some(batch) = batch else { break };
                    progress.after = batch.last().map_or(progress.after, |item| item.index);
                    let _ = self.updates.send((progress.region.clone(), Update::Events(batch))).await;
                }
                _ = checks.tick(), if self.follow => self.tell(progress, self.staleness(&progress.region, &replica)?).await,
            }
        }
        ending
            .await
            .ok()
            .and_then(Result::err)
            .map_or(Ok(()), |error| Err(region_unreachable(error.to_string())))
    }
}
