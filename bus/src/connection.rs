//! A connection to NATS that comes back by itself.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use async_nats::{ConnectErrorKind, ConnectOptions, Event};
use percent_encoding::percent_decode_str;
use sandfleet_events::{MAX_MESSAGE_BYTES, RegionId};
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::watch;

use crate::drops::Drops;
use crate::subjects::Subjects;

/// Older servers do not apply `sync_interval: always` to a replicated stream.
pub const MIN_NATS_VERSION: &str = "2.10.23";
const PING_INTERVAL: Duration = Duration::from_secs(5);
const RECONNECT_STEP: Duration = Duration::from_millis(50);
const LONGEST_RECONNECT_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum BusError {
    /// Trying again may work.
    #[error("{0}")]
    Unavailable(String),
    /// An operator must change something.
    #[error("{0}")]
    Unusable(String),
}

impl BusError {
    pub fn while_doing<E: fmt::Display>(what: &str) -> impl FnOnce(E) -> Self {
        move |error| Self::Unavailable(format!("could not {what}: {error}"))
    }
}

/// One or more servers' URLs, joined by commas. Neither `Display` nor `Debug` shows the credentials.
#[derive(Clone, Debug)]
pub struct NatsUrl {
    addresses: Vec<String>,
    /// With no password, the user is a token.
    user: Option<SecretString>,
    password: Option<SecretString>,
}

impl FromStr for NatsUrl {
    type Err = BusError;

    fn from_str(text: &str) -> Result<Self, BusError> {
        // The text is not quoted, since it may hold a password.
        let malformed =
            || BusError::Unusable("the NATS URL is malformed: write nats://[USER:PASSWORD@]HOST:PORT".into());
        let secret =
            |text: &str| SecretString::from(percent_decode_str(text).decode_utf8_lossy().into_owned());
        let mut parsed = Self { addresses: Vec::new(), user: None, password: None };
        for part in text.split(',').map(str::trim) {
            let full = if part.contains("://") { part.to_owned() } else { format!("nats://{part}") };
            let url = url::Url::parse(&full).ok().filter(|url| ["nats", "tls"].contains(&url.scheme()));
            let url = url.filter(|url| url.path().len() <= 1).ok_or_else(malformed)?;
            let host = url.host_str().ok_or_else(malformed)?;
            parsed.addresses.push(format!("{}://{host}:{}", url.scheme(), url.port().unwrap_or(4222)));
            if !url.username().is_empty() {
                (parsed.user, parsed.password) = (Some(secret(url.username())), url.password().map(secret));
            }
        }
        Ok(parsed)
    }
}

impl fmt::Display for NatsUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.addresses.join(","))
    }
}

impl NatsUrl {
    fn options(&self) -> ConnectOptions {
        let expose = |secret: &SecretString| secret.expose_secret().to_owned();
        match (&self.user, &self.password) {
            (Some(user), Some(password)) => {
                ConnectOptions::with_user_and_password(expose(user), expose(password))
            }
            (Some(token), None) => ConnectOptions::with_token(expose(token)),
            (None, _) => ConnectOptions::new(),
        }
    }
}

/// Whether a nats-server of this version, such as `v2.10.27`, is recent enough.
pub fn is_supported_version(version: &str) -> bool {
    let numbers = |text: &str| -> Vec<u32> {
        text.trim_start_matches('v').split(['.', '-']).map_while(|part| part.parse().ok()).collect()
    };
    numbers(version) >= numbers(MIN_NATS_VERSION)
}

#[derive(Clone)]
pub struct Bus {
    pub nats: async_nats::Client,
    pub subjects: Subjects,
    pub drops: Arc<Drops>,
    /// Changes whenever the connection is lost or regained.
    pub is_connected: watch::Receiver<bool>,
}

impl Bus {
    /// `name` shows in NATS's list of connections.
    pub async fn connect(url: &NatsUrl, region: RegionId, name: &str) -> Result<Self, BusError> {
        let (connection, is_connected) = watch::channel(true);
        let drops = Arc::<Drops>::default();
        let drops_seen = Arc::clone(&drops);
        let options = url
            .options()
            .name(name)
            .ping_interval(PING_INTERVAL)
            .reconnect_delay_callback(|attempts| {
                RECONNECT_STEP
                    .saturating_mul(attempts.saturating_sub(1).min(100) as u32)
                    .min(LONGEST_RECONNECT_PAUSE)
            })
            .event_callback(move |event| {
                note_event(&event, &connection, &drops_seen);
                std::future::ready(())
            });
        let nats = options.connect(&url.addresses).await.map_err(|error| match error.kind() {
            ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                BusError::Unusable(format!(
                    "NATS at {url} refused the credentials: put the right user and password in the URL"
                ))
            }
            _ => BusError::Unavailable(format!("cannot reach NATS at {url} ({error}): check that it runs")),
        })?;

        let info = nats.server_info();
        if !is_supported_version(&info.version) {
            return Err(BusError::Unusable(format!(
                "NATS at {url} is version {}: use {MIN_NATS_VERSION} or later",
                info.version
            )));
        }
        if info.max_payload < MAX_MESSAGE_BYTES {
            return Err(BusError::Unusable(format!(
                "NATS at {url} has max_payload {}: set it to 1MB or more",
                info.max_payload
            )));
        }
        Ok(Self { nats, subjects: Subjects(region), drops, is_connected })
    }

    /// Waits for NATS to come up. Only a fault that needs an operator is an error.
    pub async fn connect_patiently(url: &NatsUrl, region: &RegionId, name: &str) -> Result<Self, BusError> {
        for attempt in 0u64.. {
            match Self::connect(url, region.clone(), name).await {
                Err(BusError::Unavailable(why)) if attempt.is_multiple_of(60) => {
                    tracing::warn!("{why}. Still trying")
                }
                Err(BusError::Unavailable(_)) => {}
                outcome => return outcome,
            }
            tokio::time::sleep(LONGEST_RECONNECT_PAUSE / 4).await;
        }
        unreachable!("the attempts outlast the universe")
    }

    pub fn jetstream(&self) -> async_nats::jetstream::Context {
        async_nats::jetstream::new(self.nats.clone())
    }
}

fn note_event(event: &Event, connection: &watch::Sender<bool>, drops: &Drops) {
    let set = |is_up: bool| connection.send_if_modified(|was_up| std::mem::replace(was_up, is_up) != is_up);
    match event {
        Event::Connected if set(true) => tracing::info!("connected to NATS again"),
        Event::Disconnected if set(false) => tracing::warn!("lost the connection to NATS"),
        Event::SlowConsumer(_) => drops.note("subscriptions", "messages came faster than they were read"),
        Event::ServerError(error) => drops.note("publishes", &format!("NATS refused it: {error}")),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_decoded_and_never_shown() {
        let url: NatsUrl = "nats://me:hunter%402@a:1, b".parse().unwrap();
        assert_eq!(url.password.as_ref().unwrap().expose_secret(), "hunter@2");
        assert_eq!(url.to_string(), "nats://a:1,nats://b:4222");
        assert!(!format!("{url:?}").contains("hunter"));
        for text in ["http://me:hunter2@a", "nats://me:hunter2@a:port", "nats://me:1/hunter2@a", ""] {
            assert!(!text.parse::<NatsUrl>().unwrap_err().to_string().contains("hunter"));
        }
    }

    #[test]
    fn versions_compare_as_numbers() {
        assert!(["2.10.23", "v2.10.27", "2.11.0-RC.1", "3.0.0"].into_iter().all(is_supported_version));
        assert!(!["2.9.10", "2.10.9", "2.10.22", ""].into_iter().any(is_supported_version));
    }
}
