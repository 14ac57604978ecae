//! Where a server's region keys come from, and the leader's care of the key ring.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::ensure;
use sandfleet_actors::Fleet;
use sandfleet_bus::internal::{BusError, Reminder};
use sandfleet_events::{ApiError, DataKey, Digest, Fields, KeyStatus, PeerKind, StoredKey, Uid};
use sandfleet_model::{Caller, KeyChange, Keys, RegionKeys, Snapshot, View};
use secrecy::{ExposeSecret, SecretString};
use tokio::time::{Instant, sleep};

use crate::errors::try_again;
use crate::logins::Issuer;
use crate::options::Options;
use crate::state::{Api, ServerKeys};

pub const REGION_KEY_VARIABLE: &str = "SANDFLEET_REGION_KEY";
pub const OLD_REGION_KEYS_VARIABLE: &str = "SANDFLEET_OLD_REGION_KEYS";
const SHORTEST_KEY: usize = 32;
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Every server that lives has told of its key by then.
const LISTENING_TIME: Duration = Duration::from_secs(3);
/// A data key that was lost this long ago is no longer a matter of health.
const LOSS_WARNING_TIME: Duration = Duration::from_hours(24);

impl ServerKeys {
    /// NATS has only the public half of the issuer, and the log only the SHA-256 of the token.
    pub fn of(options: &Options) -> anyhow::Result<Self> {
        fn text(secret: Option<&SecretString>) -> Option<&str> {
            secret.map(|secret| secret.expose_secret().trim()).filter(|text| !text.is_empty())
        }
        let own = text(options.region_key.as_ref());
        let token = text(options.admin_token.as_ref());
        ensure!(
            own.is_none_or(|key| key.len() >= SHORTEST_KEY && key.bytes().all(|byte| byte.is_ascii_graphic())),
            "{REGION_KEY_VARIABLE} must be at least {SHORTEST_KEY} printable characters with no space: \
             make one with `openssl rand -hex 32`"
        );
        let issuer = options.issuer.as_ref().map(Issuer::seed);
        let given = [
            (REGION_KEY_VARIABLE, own),
            ("SANDFLEET_NATS_ISSUER", issuer.as_deref()),
            ("SANDFLEET_ADMIN_TOKEN", token),
        ];
        let mut given = given.into_iter().filter_map(|(name, secret)| Some((name, secret?)));
        let (source, first) = given.next().unzip();
        let passing = hex::encode(rand::random::<[u8; 32]>());
        let old = text(options.old_region_keys.as_ref()).unwrap_or_default().split_whitespace();
        Ok(Self {
            region: RegionKeys::new(first.unwrap_or(&passing), given.map(|(_, secret)| secret).chain(old)),
            source,
            token: token.filter(|_| own.is_none() && issuer.is_none()).map(Digest::of_token),
            opened: Mutex::default(),
        })
    }
}

impl Api {
    /// The data keys that this server can open. For another region's copy there are none.
    pub fn keys(&self) -> Keys {
        let Some(keys) = self.server_keys.get() else { return Keys::default() };
        let ring = self.view.key_ring();
        let mut opened = keys.opened.lock().expect("a panic ends the process");
        if !Arc::ptr_eq(&ring, &opened.ring) {
            *opened = keys.region.open(ring);
        }
        opened.clone()
    }

    pub fn region_key(&self) -> Option<Uid> {
        Some(self.server_keys.get()?.region.first().id)
    }

    /// An image that is fit to be stored. Call it where blocking is allowed.
    pub fn image_of(&self, view: &View) -> Snapshot {
        let mut image = view.snapshot();
        image.encrypt_envs(&self.keys());
        image
    }

    fn servers_with_another_key(&self) -> Option<String> {
        let survey = Arc::clone(&self.survey.borrow());
        let others = survey.of_kind(PeerKind::Sandfleet).filter(|peer| peer.region_key != self.region_key());
        let names: Vec<_> = others.map(|peer| peer.name.as_str()).collect();
        (!names.is_empty()).then(|| {
            format!(
                "server {} has another region key: give every server the same {REGION_KEY_VARIABLE}",
                names.join(", ")
            )
        })
    }

    /// `within` is how long a data key that this server cannot open is still told of, once another has replaced it.
    fn key_warnings(&self, within: Duration) -> Vec<String> {
        let Some(own) = self.server_keys.get().filter(|_| self.view.revision() >= 2) else {
            return Vec::new();
        };
        let keys = self.keys();
        let since = self.view.position().head.at - within;
        let stored = &keys.ring.data_keys;
        let is_missed = |&(place, key): &(usize, &StoredKey)| {
            keys.get(key.id).is_none() && stored.get(place + 1).is_none_or(|next| next.created_at >= since)
        };
        let missing = stored.iter().enumerate().rfind(is_missed).map(|(_, key)| {
            format!(
                "this server lacks region key {}, so claims that were made under it wait, and its access tokens are \
                 refused: add the earlier {REGION_KEY_VARIABLE}, SANDFLEET_NATS_ISSUER or SANDFLEET_ADMIN_TOKEN to \
                 {OLD_REGION_KEYS_VARIABLE}, and restart it",
                key.key.under
            )
        });
        let passing = own.source.is_none().then(|| {
            format!("this server has no region key, and what it encrypts cannot be read once it stops: set {REGION_KEY_VARIABLE} on every server")
        });
        let revoked = own.token.filter(|digest| self.view.token_with_digest(digest).is_none()).map(|_| {
            format!("the region key is a SANDFLEET_ADMIN_TOKEN that is no longer valid: add {REGION_KEY_VARIABLE} on every server")
        });
        [missing, passing, revoked, self.servers_with_another_key()].into_iter().flatten().collect()
    }

    pub fn recent_key_warnings(&self) -> Vec<String> {
        self.key_warnings(LOSS_WARNING_TIME)
    }

    pub fn key_status(&self) -> Result<KeyStatus, ApiError> {
        let own = self
            .server_keys
            .get()
            .ok_or_else(|| ApiError::invalid("a region's copy has no keys: ask that region"))?;
        let keys = self.keys();
        let show = |stored: &StoredKey| {
            let id = stored.id;
            let created_at = stored.created_at;
            let region_key = stored.key.under;
            Fields::<DataKey> { id, created_at, region_key, is_open: keys.get(id).is_some() }.into()
        };
        Ok(Fields::<KeyStatus> {
            region_key: own.region.first().id,
            source: own.source.map(str::to_owned),
            data_keys: keys.ring.data_keys.iter().map(show).collect(),
            warnings: self.key_warnings(Duration::MAX),
        }
        .into())
    }

    pub async fn rotate_keys(&self, caller: &Caller) -> Result<KeyStatus, ApiError> {
        let fleet = self.fleet(caller).await?;
        self.new_survey().await;
        if let Some(why) = self.servers_with_another_key().filter(|_| self.view.revision() >= 2) {
            return Err(ApiError::conflict(why));
        }
        fleet.change_keys(KeyChange::Rotate).await?;
        self.key_status()
    }
}

/// A leader's task. It moves the ring to a new region key once every server has that.
pub(crate) async fn maintain(api: Arc<Api>, fleet: Fleet) -> BusError {
    api.recent_key_warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    let began = Instant::now();
    let mut reminder = Reminder::default();
    let mut has_taken_over = false;
    loop {
        let maintaining = async {
            if !has_taken_over {
                take_over_access(&api, &fleet).await?;
                has_taken_over = true;
            }
            let is_due =
                api.server_keys.get().is_some_and(|own| own.region.would_rewrap(&api.view.key_ring()));
            if is_due && began.elapsed() > LISTENING_TIME && api.servers_with_another_key().is_none() {
                fleet.change_keys(KeyChange::Rotate).await?;
                tracing::info!("the data keys are now wrapped by the new region key");
            }
            Ok::<_, ApiError>(())
        };
        if api.view.revision() >= 2
            && let Err(error) = maintaining.await
            && reminder.is_due(&error.message)
        {
            tracing::warn!("the key ring: {error}");
        }
        sleep(CHECK_INTERVAL).await;
    }
}

/// Revision 1 kept the key of access tokens in a stream. It moves into the ring, so that running sandboxes keep theirs.
async fn take_over_access(api: &Api, fleet: &Fleet) -> Result<(), ApiError> {
    let bus = &api.link()?.bus;
    if !api.view.key_ring().signs_access {
        let earlier_key = bus.clear_access_key().await.map_err(try_again)?;
        fleet.change_keys(KeyChange::TakeOverAccess { earlier_key }).await?;
    }
    bus.delete_clear_access_key().await.map_err(try_again)
}
