//! Puts the API server together, and runs it.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use backon::Retryable;
use futures::future::OptionFuture;
use kube::config::{KubeConfigOptions, Kubeconfig};
use sandfleet_bus::internal::{crypto_provider, retry_policy};
use sandfleet_events::{Role, Token};
use secrecy::{ExposeSecret, SecretString};

use crate::access::{Access, Cluster};
use crate::api::Api;
use crate::fleet::{Credential, Fleet, Servers};
use crate::kinds::Objects;
use crate::serving::{Certificate, Identity, Listener};

const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(1);

pub struct Options {
    pub listen: SocketAddr,
    pub identity: Identity,
    pub allows_plaintext: bool,
    pub servers: Servers,
    /// It acts for the cluster's users, and does what no request waits for.
    pub token: SecretString,
    /// With none, only the fleet's tokens are served.
    pub cluster: Option<ClusterLogin>,
}

pub enum ClusterLogin {
    ServiceAccount,
    Kubeconfig(PathBuf),
}

pub struct Server {
    api: Arc<Api>,
    listener: Listener,
    identity: Identity,
    certificate: Arc<Certificate>,
    own_fleet: Fleet,
}

impl ClusterLogin {
    async fn client(&self) -> anyhow::Result<kube::Client> {
        // kube takes no provider but the process's.
        let _ = Arc::unwrap_or_clone(crypto_provider()).install_default();
        let mut config = match self {
            Self::ServiceAccount => {
                kube::Config::incluster().context("--in-cluster works only in a Pod: use --kubeconfig")?
            }
            Self::Kubeconfig(path) => {
                let unusable = || format!("cannot use --kubeconfig {}", path.display());
                let file = Kubeconfig::read_from(path).with_context(unusable)?;
                kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
                    .await
                    .with_context(unusable)?
            }
        };
        config.proxy_url = None;
        Ok(config.try_into()?)
    }
}

/// The fleet may start later, so this only warns.
async fn check_own_token(fleet: &Fleet) {
    let whoami = || fleet.get::<Token>("whoami", &[]);
    let asking = whoami
        .retry(retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY))
        .notify(|error, _| tracing::warn!("{error}"));
    if let Ok(Token { id, role, .. }) = asking.await
        && role != Role::Admin
    {
        tracing::warn!("token {id} has role {role}, and cannot look after every namespace: use an admin's");
    }
}

impl Server {
    pub async fn bind(options: Options) -> anyhow::Result<Self> {
        let Options { listen, identity, allows_plaintext, servers, token, cluster } = options;
        let credential = Credential::of_adapter(token.expose_secret())
            .context("the token holds a control character: copy it again")?;
        let cluster = match cluster {
            Some(login) => Some((Cluster::new(login.client().await?), credential.clone())),
            None => None,
        };
        let certificate = Certificate::new(&identity)?;
        let listener = Listener::bind(listen, certificate.acceptor(cluster.is_some())?, allows_plaintext)?;
        let servers = Arc::new(servers);
        let own_fleet = Fleet::new(&servers, credential, None);
        let api = Arc::new(Api::new(Access::new(servers, cluster), Arc::new(Objects))?);
        Ok(Self { api, listener, identity, certificate, own_fleet })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.listener.address()
    }

    /// After `stop`, watches end at once, and other requests are finished.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let Self { api, listener, identity, certificate, own_fleet } = self;
        let stopping = async {
            stop.await;
            api.stop();
        };
        let upkeep = async {
            let front_proxy = OptionFuture::from(api.access.cluster().map(Cluster::follow_front_proxy));
            tokio::join!(
                stopping,
                check_own_token(&own_fleet),
                front_proxy,
                certificate.follow(&identity),
                api.store.reconcile(own_fleet.clone())
            )
        };
        tokio::select! {
            () = listener.serve(Arc::clone(&api)) => {}
            _ = upkeep => {}
        }
    }
}
