//! Copies of a region's streams, which NATS keeps up to date.
//!
//! The hub mirrors each region, and each region mirrors the others from the hub. So a region sends its log once,
//! however many others there are. A copy has the name of its source, and reads just like it.

use std::collections::HashMap;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{Config, External, Source};
use sandfleet_events::{LogId, MAX_REGIONS, RegionId};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::connection::Bus;
use crate::error::BusError;
use crate::log::EventLog;
use crate::streams::{CLUSTER_REPLICAS, StreamKind};
use crate::subjects::{HUB, Subjects};

/// A region is known by its log, so that is made last, and deleted last.
const MIRRORED: [StreamKind; 3] = [StreamKind::Snapshots, StreamKind::Decisions, StreamKind::Log];
/// Says which log a copy is of. A region that starts afresh numbers its frames from 1 again.
const LOG_KEY: &str = "sandfleet.log";
/// The frame before which a log, or a copy, has nothing left in its files.
const ERASED_KEY: &str = "sandfleet.erased_before";

#[derive(Deserialize)]
struct Info {
    config: Settings,
    state: State,
}

#[derive(Deserialize)]
struct Settings {
    mirror: Option<IgnoredAny>,
    #[serde(default)]
    metadata: HashMap<String, String>,
}

#[derive(Deserialize)]
struct State {
    messages: u64,
    last_seq: u64,
}

impl Info {
    fn erased_before(&self) -> u64 {
        self.config.metadata.get(ERASED_KEY).and_then(|text| text.parse().ok()).unwrap_or(0)
    }
}

impl Bus {
    /// This connection, for another region's subjects and this NATS's copies of its streams.
    #[must_use]
    pub fn of_region(&self, region: &RegionId) -> Self {
        Self { subjects: Subjects(region.clone()), ..self.clone() }
    }

    /// This connection, for the hub's copies.
    #[must_use]
    pub fn at_hub(&self) -> Self {
        Self { is_at_hub: true, ..self.clone() }
    }

    /// The JetStream domain of the NATS that it is connected to.
    pub fn domain(&self) -> Option<String> {
        self.nats.server_info().domain.filter(|domain| !domain.is_empty())
    }

    /// The regions that have a log here, their own or a copy.
    pub async fn regions_with_logs(&self) -> Result<Vec<RegionId>, BusError> {
        #[derive(Deserialize)]
        struct Names {
            streams: Option<Vec<String>>,
        }
        let Names { streams } = self.ask("list the regions", "STREAM.NAMES".to_owned(), json!({})).await?;
        Ok(streams
            .iter()
            .flatten()
            .filter_map(|name| StreamKind::region_of_log(name))
            .take(MAX_REGIONS)
            .collect())
    }

    async fn info(&self, kind: StreamKind) -> Result<Option<Info>, BusError> {
        self.find_stream(kind, "look at a copy").await
    }

    pub(crate) async fn is_copy(&self, kind: StreamKind) -> Result<bool, BusError> {
        Ok(self.info(kind).await?.is_some_and(|info| info.config.mirror.is_some()))
    }

    /// The id of the log that this region's stream is a copy of. None if it is missing, or is no copy.
    pub async fn copied_log(&self) -> Result<Option<LogId>, BusError> {
        let info = self.info(StreamKind::Log).await?;
        Ok(info.and_then(|info| info.config.metadata.get(LOG_KEY)?.parse().ok()))
    }

    /// Makes the copies that are missing, of log `log`. The hub's come from the region, and a region's from the hub.
    pub async fn ensure_copies(
        &self,
        source: &Self,
        log: LogId,
        replicas: Option<usize>,
    ) -> Result<(), BusError> {
        const WHAT: &str = "make a copy";
        let domain = if self.is_at_hub { self.subjects.0.as_str() } else { HUB };
        for kind in MIRRORED {
            if self.info(kind).await?.is_some() {
                continue;
            }
            let original = kind.config(&self.subjects);
            let external = Some(External { api_prefix: format!("$JS.{domain}.API"), delivery_prefix: None });
            let mirror = Some(Source { name: original.name.clone(), external, ..Source::default() });
            let erased_before = source.info(StreamKind::Log).await?.map_or(0, |info| info.erased_before());
            let metadata =
                [(LOG_KEY.to_owned(), log.to_string()), (ERASED_KEY.to_owned(), erased_before.to_string())]
                    .into();
            let copy = Config { subjects: Vec::new(), mirror, metadata, ..original };
            let create = |num_replicas| {
                let body = json!(Config { num_replicas, ..copy.clone() });
                self.call::<IgnoredAny>(WHAT, format!("STREAM.CREATE.{}", copy.name), body)
            };
            // Only the hub's refusal tells that it is a single node.
            let wanted = if self.is_at_hub { CLUSTER_REPLICAS } else { self.wanted_replicas(replicas, 1) };
            let answer = match create(wanted).await? {
                Response::Err { error } if error.error_code() == ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED => {
                    create(1).await?
                }
                answer => answer,
            };
            if let Response::Err { error } = answer {
                return Err(BusError::while_doing(WHAT)(error));
            }
        }
        Ok(())
    }

    /// Tells the copies that they must keep nothing from before frame `first`.
    pub async fn mark_erased(&self, first: u64) -> Result<(), BusError> {
        let mut metadata =
            self.info(StreamKind::Log).await?.map(|info| info.config.metadata).unwrap_or_default();
        metadata.insert(ERASED_KEY.to_owned(), first.to_string());
        self.reconfigure(StreamKind::Log, json!({"metadata": metadata})).await
    }

    /// Deletes the copies that must start again from a snapshot: those that a trim has overtaken, and those whose files
    /// may hold what `source` has erased. Says whether there were any.
    pub async fn delete_outdated_copies(&self, source: &Self) -> Result<bool, BusError> {
        let Some((copy, original)) =
            self.info(StreamKind::Log).await?.zip(source.info(StreamKind::Log).await?)
        else {
            return Ok(false);
        };
        let range = EventLog::open(source).await?.sequence_range().await?;
        let is_erased = copy.erased_before() < original.erased_before();
        let is_overtaken = copy.state.messages > 0 && copy.state.last_seq + 1 < *range.start();
        // The copy may be all that is left, unless the source has a log and a snapshot to start from.
        if !is_erased && !is_overtaken || range.is_empty() || source.snapshots().await?.is_empty() {
            return Ok(false);
        }
        if is_erased {
            self.delete_copy(StreamKind::Snapshots).await?;
        }
        self.delete_copy(StreamKind::Log).await
    }

    /// Drops from these copies what `source` has dropped, which a mirror does not do by itself.
    pub async fn trim_copies_like(&self, source: &Self) -> Result<(), BusError> {
        let copy = EventLog::open(self).await?;
        let original = EventLog::open(source).await?;
        let last_piece =
            async |bus: &Self| Ok(bus.info(StreamKind::Snapshots).await?.map(|info| info.state.last_seq));
        // In this order, whatever the copies have and the source lacks has been deleted there.
        let names = self.snapshots().await?;
        let kept = copy.sequence_range().await?;
        let copied = last_piece(self).await?;
        let wanted_names = source.snapshots().await?;
        let (first, last) = original.sequence_range().await?.into_inner();
        // A copy that is ahead has what its source has lost, or has yet to fetch again.
        if copied > last_piece(source).await? || !(first..=last).contains(kept.end()) {
            return Ok(());
        }
        // One that is behind may lack the snapshot that stands for the trimmed frames.
        if first > 1 {
            let Some(&base) = wanted_names.iter().find(|name| name.sequence >= first) else { return Ok(()) };
            let ending = source.last_piece_of(base).await?;
            if ending.is_none() || self.last_piece_of(base).await? != ending {
                return Ok(());
            }
        }
        if *kept.start() < first {
            copy.trim_to(first).await?;
        }
        // A copy in a smaller store is trimmed further than its source, and then has a base of its own.
        let own_base = Some(*kept.start()).filter(|&start| start > first);
        for name in
            names.into_iter().filter(|name| !wanted_names.contains(name) && Some(name.sequence) != own_base)
        {
            self.delete_snapshot(name).await?;
        }
        Ok(())
    }

    /// Says whether there were any.
    pub async fn delete_copies(&self) -> Result<bool, BusError> {
        let mut has_deleted = false;
        for kind in MIRRORED {
            has_deleted |= self.delete_copy(kind).await?;
        }
        Ok(has_deleted)
    }

    /// A stream that is no copy is never deleted.
    async fn delete_copy(&self, kind: StreamKind) -> Result<bool, BusError> {
        const WHAT: &str = "delete a copy";
        if !self.is_copy(kind).await? {
            return Ok(false);
        }
        let subject = format!("STREAM.DELETE.{}", kind.name(&self.subjects));
        // Another region may be deleting the hub's too.
        if let Response::Err { error } = self.call::<IgnoredAny>(WHAT, subject, json!({})).await?
            && self.info(kind).await?.is_some()
        {
            return Err(BusError::while_doing(WHAT)(error));
        }
        Ok(true)
    }
}
