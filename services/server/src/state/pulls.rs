//! The leader's memory of pulls, by which all who want one image share one pull.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sandfleet_events::{ApiError, Digest, Egress, Encoding, Image, Labels, PoolId, RegistryLogin, TenantId};
use sandfleet_model::Caller;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::blobs::Hold;

/// How long a reference goes on meaning the image that it was pulled as.
const FRESH_FOR: Duration = Duration::from_mins(5);
/// A failure that nobody was waiting for is kept this long, for a caller between two attempts.
const FAILURE_KEPT_FOR: Duration = Duration::from_secs(5);
/// Each for one tenant, and then for the region.
const MAX_UNDER_WAY: [usize; 2] = [8, 256];
const MAX_REMEMBERED: usize = 4096;
const MAX_LAYERS_OF_TENANT: usize = 4096;

/// An image that a tenant wants.
#[derive(Clone)]
pub(crate) struct Pull {
    pub caller: Caller,
    pub tenant: TenantId,
    pub reference: String,
    pub login: Option<RegistryLogin>,
    /// With `selector`, where it is pulled, which gives the platform.
    pub pool: PoolId,
    pub selector: Labels,
    /// Narrows the network of the pull.
    pub egress: Option<Egress>,
    /// Ask the registry again, even if it was asked a moment ago.
    pub refresh: bool,
}

pub(crate) struct Pulled {
    /// That of `image`, which is stored.
    pub digest: Digest,
    pub image: Image,
    /// The reference in full, with the digest that it stood for.
    pub name: String,
    pub _holds: Vec<Hold>,
}

#[derive(Clone)]
pub(crate) enum PullProgress {
    UnderWay(String),
    Ended(Result<Arc<Pulled>, ApiError>),
}

/// A tenant, told apart from earlier ones of its name.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct PullOwner {
    pub tenant: TenantId,
    pub last_deletion: u64,
}

/// The login is a part of it, so that a private image is given only to who could pull it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct PullKey {
    pub owner: PullOwner,
    reference: String,
    login: Option<Digest>,
    pool: PoolId,
    selector: Labels,
    egress: Digest,
}

struct Entry {
    progress: watch::Sender<PullProgress>,
    /// None while it is under way.
    expires_at: Option<Instant>,
}

#[derive(Default)]
struct Memory {
    entries: HashMap<PullKey, Entry>,
    unstarted: Vec<(PullKey, Pull)>,
    /// The layers whose bytes each tenant has shown. Only those need not be downloaded again.
    layers: HashMap<PullOwner, HashSet<Digest>>,
}

#[derive(Default)]
pub(crate) struct Pulls {
    memory: Mutex<Memory>,
    pub wanted: Notify,
}

impl Pulls {
    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().expect("a panic ends the process")
    }

    /// Follows the pull, and asks for it if there is none. Its `reference` is written in full.
    pub fn join(&self, owner: PullOwner, pull: Pull) -> Result<watch::Receiver<PullProgress>, ApiError> {
        let digest =
            |login: &RegistryLogin| Digest::of(&[login.username.as_bytes(), b":", login.password.as_bytes()]);
        let key = PullKey {
            owner,
            reference: pull.reference.clone(),
            login: pull.login.as_ref().map(digest),
            pool: pull.pool.clone(),
            selector: pull.selector.clone(),
            egress: Digest::of(&[&Encoding::MessagePack.encode(&pull.egress)]),
        };
        let mut memory = self.memory();
        let is_usable =
            |entry: &&Entry| entry.expires_at.is_none_or(|at| !pull.refresh && Instant::now() < at);
        if let Some(progress) =
            memory.entries.get(&key).filter(is_usable).map(|entry| entry.progress.subscribe())
        {
            if matches!(*progress.borrow(), PullProgress::Ended(Err(_))) {
                memory.entries.remove(&key);
            }
            return Ok(progress);
        }
        let under_way = || memory.entries.iter().filter(|(_, entry)| entry.expires_at.is_none());
        let [most_owned, most] = MAX_UNDER_WAY;
        if under_way().filter(|(other, _)| other.owner == key.owner).count() >= most_owned {
            let message = format!("tenant {} is pulling {most_owned} images: try again soon", pull.tenant);
            return Err(ApiError::overloaded(message));
        }
        if under_way().count() >= most {
            return Err(ApiError::overloaded(format!("the region is pulling {most} images: try again soon")));
        }
        let (sender, progress) =
            watch::channel(PullProgress::UnderWay(format!("pulling {}", pull.reference)));
        memory.entries.insert(key.clone(), Entry { progress: sender, expires_at: None });
        memory.unstarted.push((key, pull));
        self.wanted.notify_one();
        Ok(progress)
    }

    pub fn take_unstarted(&self) -> Vec<(PullKey, Pull)> {
        std::mem::take(&mut self.memory().unstarted)
    }

    pub fn report(&self, key: &PullKey, line: String) {
        if let Some(entry) = self.memory().entries.get(key) {
            entry.progress.send_replace(PullProgress::UnderWay(line));
        }
    }

    pub fn end(&self, key: &PullKey, outcome: Result<Pulled, ApiError>) {
        let mut memory = self.memory();
        let Some(Entry { progress, .. }) = memory.entries.remove(key) else { return };
        let kept_for = match outcome {
            Ok(_) => Some(FRESH_FOR),
            Err(_) => (progress.receiver_count() == 0).then_some(FAILURE_KEPT_FOR),
        };
        progress.send_replace(PullProgress::Ended(outcome.map(Arc::new)));
        if memory.entries.len() >= MAX_REMEMBERED {
            let ended = memory.entries.iter().filter_map(|(key, entry)| Some((entry.expires_at?, key)));
            let oldest = ended.min_by_key(|(at, _)| *at).map(|(_, key)| key.clone());
            oldest.map(|oldest| memory.entries.remove(&oldest));
        }
        if let Some(kept_for) = kept_for {
            memory
                .entries
                .insert(key.clone(), Entry { progress, expires_at: Some(Instant::now() + kept_for) });
        }
    }

    pub fn has_shown(&self, owner: &PullOwner, layer: Digest) -> bool {
        self.memory().layers.get(owner).is_some_and(|layers| layers.contains(&layer))
    }

    pub fn note_shown(&self, owner: &PullOwner, layer: Digest) {
        let mut memory = self.memory();
        let layers = memory.layers.entry(owner.clone()).or_default();
        if layers.len() >= MAX_LAYERS_OF_TENANT {
            layers.clear();
        }
        layers.insert(layer);
    }

    /// Lets go of their blobs, too.
    pub fn forget_expired(&self) {
        let now = Instant::now();
        self.memory().entries.retain(|_, entry| entry.expires_at.is_none_or(|at| now < at));
    }

    /// Whoever follows a pull learns that it is gone.
    pub fn forget_all(&self) {
        let forgotten = std::mem::take(&mut *self.memory());
        drop(forgotten);
    }
}
