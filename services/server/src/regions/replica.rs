//! Another region's state, folded from the copy of its log. It takes as much memory as that region's own
//! view, so it is built when it is first asked for, and dropped when it is idle.

use std::collections::HashMap;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use sandfleet_bus::internal::{Backoff, Bus, BusError, EventLog, Reminder};
use sandfleet_events::{ApiError, Digest, RegionId, Token};
use tokio::time::{Instant, sleep};

use crate::errors::region_unreachable;
use crate::state::{Api, Copied, Freshness, Replica, Replicas};
use crate::store;

const KEEP_IDLE: Duration = Duration::from_mins(5);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl Replica {
    /// The copy that it was reading has been deleted.
    pub fn is_over(&self) -> bool {
        self.folding.is_finished()
    }

    pub fn copied(&self) -> Copied {
        Copied { log: self.api.view.log_id(), index: self.api.view.position().head.index }
    }

    /// Who a secret stands for in that region, by all that the copy has.
    pub async fn token(&self, digest: &Digest) -> Result<Arc<Token>, ApiError> {
        let is_read = self.api.read(Freshness::Fresh).await.is_ok() && self.api.view.has_tokens();
        if !is_read {
            return Err(region_unreachable(
                "the copy of its log is missing, or has not been read yet".to_owned(),
            ));
        }
        self.api.known_token(digest)
    }
}

impl Api {
    /// The region's state as this one's copy of its log has it. It may still be reading.
    pub async fn replica_of(&self, region: &RegionId) -> Result<Arc<Replica>, ApiError> {
        self.replicas.get(self.link()?.bus.of_region(region)).await
    }
}

impl Replicas {
    fn all(&self) -> MutexGuard<'_, HashMap<RegionId, (Arc<Replica>, Instant)>> {
        self.0.lock().expect("nothing panics under this lock")
    }

    /// `bus` is that of the region.
    async fn get(&self, bus: Bus) -> Result<Arc<Replica>, ApiError> {
        let region = bus.subjects.0.clone();
        if let Some((replica, used_at)) =
            self.all().get_mut(&region).filter(|(replica, _)| !replica.is_over())
        {
            *used_at = Instant::now();
            return Ok(Arc::clone(replica));
        }
        let api = Arc::new(Api::new(region.clone()));
        api.attach(bus.clone(), bus.clone(), bus.clone(), None)
            .await
            .map_err(|error| region_unreachable(error.to_string()))?;
        let replica = Arc::new(Replica { folding: tokio::spawn(follow(bus, Arc::clone(&api))), api });
        let mut all = self.all();
        // Another caller may have been quicker.
        all.retain(|_, (replica, _)| !replica.is_over());
        Ok(Arc::clone(&all.entry(region).or_insert((replica, Instant::now())).0))
    }

    pub fn drop_idle(&self) {
        let mut all = self.all();
        let is_idle = |_: &RegionId, (replica, used_at): &mut (Arc<Replica>, Instant)| {
            Arc::strong_count(replica) == 1 && (replica.is_over() || used_at.elapsed() > KEEP_IDLE)
        };
        let idle: Vec<_> = all.extract_if(is_idle).collect();
        if !idle.is_empty() {
            // Freeing a million records takes a while.
            tokio::task::spawn_blocking(|| drop(idle));
        }
    }
}

async fn follow(bus: Bus, api: Arc<Api>) {
    let folding = async {
        let mut reminder = Reminder::default();
        let mut backoff = Backoff::new(CHECK_INTERVAL / 2, CHECK_INTERVAL);
        loop {
            let error = fold(&bus, &api).await;
            if matches!(error, BusError::Unusable(_)) && reminder.is_due(&error.to_string()) {
                tracing::warn!("the copy of region {}: {error}", api.region);
            }
            backoff.wait().await;
        }
    };
    let replaced = async {
        loop {
            sleep(CHECK_INTERVAL).await;
            let copied = bus.copied_log().await.ok().flatten();
            let is_another = copied.zip(api.view.log_id()).is_some_and(|(copied, read)| copied != read);
            if is_another || is_missing(&bus).await {
                return;
            }
        }
    };
    tokio::select! {
        () = folding => {}
        () = replaced => {}
    }
}

/// A snapshot bridges a gap, which a copy has if its source was trimmed while the two were apart.
async fn fold(bus: &Bus, api: &Api) -> BusError {
    let folding = async {
        let log = EventLog::open(bus).await?;
        if let Some(image) = store::newest_after(bus, &log, &api.view).await? {
            // This server may be leading meanwhile.
            let view = Arc::clone(&api.view);
            let loading = tokio::task::spawn_blocking(move || view.load(image));
            loading.await.map_err(BusError::while_doing("load a snapshot"))?;
        }
        crate::fold::fold(bus, &log, &api.view).await
    };
    let Err(error) = folding.await;
    error
}

async fn is_missing(bus: &Bus) -> bool {
    match EventLog::open(bus).await {
        Ok(log) => log.is_missing().await,
        Err(_) => false,
    }
}
