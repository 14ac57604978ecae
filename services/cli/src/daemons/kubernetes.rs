//! `sandfleet kubernetes`

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;
use rcgen::CertifiedKey;
use sandfleet_kubernetes::{ClusterLogin, Identity, Namespaces, Server, Servers};
use serde::{Deserialize, Serialize};

use super::announce::announce;
use crate::arguments::Global;
use crate::client::{Endpoint, tls_config};
use crate::metrics::MetricsOptions;
use crate::signals::Signals;

#[derive(Args)]
#[command(
    after_help = "SANDFLEET_TOKEN is an admin's token. It acts for the cluster's users, but never for a caller \
                        who has a token of the fleet."
)]
pub struct KubernetesOptions {
    /// The address for HTTPS. Port 0 picks a free one
    #[arg(long, default_value = "127.0.0.1:7443", value_name = "ADDRESS")]
    listen: SocketAddr,
    /// The certificate chain, in PEM. It is read again when it changes [default: a temporary one, which nobody trusts]
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve the users of this Pod's cluster, by its RBAC
    #[arg(long, conflicts_with = "kubeconfig")]
    in_cluster: bool,
    /// Serve the users of this file's cluster, by its RBAC [default: only the fleet's tokens are served]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Serve only these namespaces, such as ci,team-* [default: all]
    #[arg(long, value_delimiter = ',', value_name = "NAME,…")]
    namespaces: Vec<String>,
    #[command(flatten)]
    metrics: MetricsOptions,
}

#[derive(Serialize, Deserialize)]
pub struct KubernetesIsUp {
    pub listen: SocketAddr,
    pub url: String,
}

pub async fn kubernetes(global: &Global, options: KubernetesOptions) -> anyhow::Result<()> {
    let security = global.security();
    let (urls, token) = global.servers_and_token()?;
    let endpoints =
        urls.split(',').map(|url| Endpoint::new(url, &security)).collect::<Result<Vec<_>, _>>()?;
    let tls = tls_config(&security, endpoints.iter().any(|endpoint| endpoint.is_tls))?;
    let urls = endpoints.iter().map(|endpoint| endpoint.url("/v1/")).collect::<Result<_, _>>()?;
    let identity = match options.tls_cert.zip(options.tls_key) {
        Some((certificate, key)) => Identity::Files { certificate, key },
        None => {
            tracing::warn!("no client can verify this server: give it --tls-cert and --tls-key");
            let CertifiedKey { cert, signing_key } =
                rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
            Identity::Texts { certificate: cert.pem(), key: signing_key.serialize_pem() }
        }
    };
    let in_cluster = options.in_cluster.then_some(ClusterLogin::ServiceAccount);
    let server = Server::bind(sandfleet_kubernetes::Options {
        listen: options.listen,
        identity,
        allows_plaintext: security.allow_plaintext,
        servers: Servers::new(urls, &tls, global.region(), Namespaces::new(&options.namespaces)?)?,
        token,
        cluster: options.kubeconfig.map(ClusterLogin::Kubeconfig).or(in_cluster),
    })
    .await?;
    options
        .metrics
        .serve(&global.region().unwrap_or_default(), None, sandfleet_kubernetes::register_metrics)
        .await?;
    let listen = server.address()?;
    let mut signals = Signals::catch()?;
    let up = KubernetesIsUp { listen, url: format!("https://{listen}") };
    announce(global, &up, format_args!("listening on {}", up.url));
    server.run(async move { _ = signals.next().await }).await;
    Ok(())
}
