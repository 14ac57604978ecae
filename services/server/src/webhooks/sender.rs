//! One attempt at one delivery. It follows no redirect and uses no proxy, so the guard sees the address that it reaches.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, StatusCode, Url};
use sandfleet_bus::Security;
use sandfleet_events::Uid;
use sandfleet_model::{Message, WebhookRecord};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::guard::{CLOSED, address_in, permits};
use super::payload::body_of;
use super::signature;
use crate::state::Api;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// An answer's body is read only so that its connection can be used again.
const MAX_DRAINED_BYTES: usize = 16 << 10;
const DRAIN_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_MESSAGE_CHARS: usize = 240;
const USER_AGENT: &str = concat!("sandfleet/", env!("CARGO_PKG_VERSION"));

/// With the system's authorities, which are slow to read.
static TLS: LazyLock<Result<Arc<rustls::ClientConfig>, String>> = LazyLock::new(|| {
    let connector = Security::default().tls_connector().map_err(|error| error.to_string())?;
    Ok(Arc::clone(connector.config()))
});

#[derive(Default)]
pub(super) struct Failure {
    /// It has nothing of the answer's body, or of a closed address.
    pub message: String,
    pub retry_after: Option<Duration>,
    /// The receiver wants no more.
    pub is_gone: bool,
}

/// The client connects only to the addresses that this gives, so a name cannot change between the check and its use.
struct Resolver {
    api: Arc<Api>,
    is_trusted: bool,
    /// A lookup cannot be given up, and holds a thread. So a slow name server holds one for each webhook at most.
    lookups: Arc<Semaphore>,
}

async fn look_up(name: Name, lookups: Arc<Semaphore>) -> anyhow::Result<Vec<SocketAddr>> {
    let turn = lookups.acquire_owned().await?;
    let found = spawn_blocking(move || {
        let _turn = turn;
        (name.as_str(), 0).to_socket_addrs()
    });
    Ok(found.await??.collect())
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let (api, is_trusted, lookups) = (Arc::clone(&self.api), self.is_trusted, Arc::clone(&self.lookups));
        Box::pin(async move {
            let mut open = Vec::new();
            for peer in look_up(name, lookups).await? {
                if is_trusted || permits(&api.webhook_rules, peer.ip()).await {
                    open.push(peer);
                }
            }
            if open.is_empty() {
                return Err(format!("the URL {CLOSED}").into());
            }
            Ok(Box::new(open.into_iter()) as Addrs)
        })
    }
}

/// Each webhook has connections of its own, so a tenant's cannot use one that an admin's has opened.
pub(super) struct Sender {
    api: Arc<Api>,
    webhook: Arc<WebhookRecord>,
    client: Result<Client, String>,
}

impl Sender {
    pub fn new(api: Arc<Api>, webhook: Arc<WebhookRecord>, lookups: Arc<Semaphore>) -> Self {
        let resolver = Resolver { api: Arc::clone(&api), is_trusted: webhook.config.is_trusted, lookups };
        let client = TLS.clone().and_then(|tls| {
            Client::builder()
                .tls_backend_preconfigured(Arc::unwrap_or_clone(tls))
                .dns_resolver(resolver)
                .redirect(Policy::none())
                .no_proxy()
                .pool_idle_timeout(IDLE_TIMEOUT)
                .user_agent(USER_AGENT)
                .build()
                .map_err(|error| error.to_string())
        });
        Self { api, webhook, client }
    }

    pub async fn send(&self, message: &Message) -> Result<(), Failure> {
        let answer = timeout(ANSWER_TIMEOUT, self.post(message)).await;
        let answer =
            answer.unwrap_or_else(|_| Err(anyhow!("the receiver did not answer within {ANSWER_TIMEOUT:?}")));
        let mut answer = answer.map_err(|error| {
            let message = error.root_cause().to_string().chars().take(MAX_MESSAGE_CHARS).collect();
            Failure { message, ..Failure::default() }
        })?;
        let _ = timeout(DRAIN_TIMEOUT, drain(&mut answer)).await;
        let status = answer.status();
        if status.is_success() {
            return Ok(());
        }
        let advice =
            if status.is_redirection() { ", and no redirect is followed: change the URL" } else { "" };
        let seconds =
            answer.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.trim().parse().ok());
        Err(Failure {
            message: format!("the receiver answered {status}{advice}"),
            retry_after: seconds.map(Duration::from_secs),
            is_gone: status == StatusCode::GONE,
        })
    }

    async fn post(&self, message: &Message) -> anyhow::Result<Response> {
        let WebhookRecord { config, secret } = &*self.webhook;
        let url = Url::parse(&config.url)?;
        // The client asks the resolver only for names.
        if let Some(address) = address_in(&url).filter(|_| !config.is_trusted) {
            ensure!(permits(&self.api.webhook_rules, address).await, "the URL {CLOSED}");
        }
        let secret = self.api.keys().decrypt_secret(&config.key().secret_owner(), secret).context(
            "the leading server lacks the key to the webhook's secret: set a new secret, or have an operator run \
             `sandfleet operator keys list`",
        )?;
        let body = body_of(message).map_err(|why| anyhow!("the event cannot be read: {why}"))?;
        let seconds = crate::clock::now().as_millis() / 1000;
        let mut request = (self.client.as_ref().map_err(|why| anyhow!("{why}"))?.post(url))
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", &body.id)
            .header("webhook-timestamp", seconds)
            .header("webhook-signature", signature::standard(&secret, &body.id, seconds, &body.bytes));
        if body.is_e2b {
            request = request
                .header("e2b-webhook-id", config.id.as_str())
                .header("e2b-delivery-id", Uid(rand::random()).to_string())
                .header("e2b-signature-version", "v1")
                .header("e2b-signature", signature::e2b(&secret, &body.bytes));
        }
        Ok(request.body(body.bytes).send().await.map_err(reqwest::Error::without_url)?)
    }
}

async fn drain(answer: &mut Response) {
    let mut bytes = 0;
    while bytes < MAX_DRAINED_BYTES
        && let Ok(Some(chunk)) = answer.chunk().await
    {
        bytes += chunk.len();
    }
}
