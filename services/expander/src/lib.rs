//! The `grpc` expander: a client for cluster-autoscaler's protocol. Private to the project.

mod request;
mod tls;
mod wire;

use std::sync::Arc;

use anyhow::{Context, anyhow};
use futures::FutureExt;
use futures::future::BoxFuture;
use sandfleet_actors::RemoteExpander;
use sandfleet_events::{GroupId, PoolId};
use sandfleet_model::{Expansion, GrpcSettings};
use tokio::runtime::Handle;
use tonic::client::Grpc;
use tonic_prost::ProstCodec;

const METHOD: &str = "/grpcplugin.Expander/BestOptions";

/// Questions are rare, so each reads the certificates and connects anew. A mended file or server needs no restart.
pub struct GrpcExpander {
    settings: Arc<GrpcSettings>,
    runtime: Handle,
}

impl GrpcExpander {
    /// The expander works on the caller's runtime, so that the actors' thread only decides.
    pub fn new(settings: GrpcSettings) -> Self {
        Self { settings: Arc::new(settings), runtime: Handle::current() }
    }

    /// What would make every question fail, without asking one.
    pub fn check(&self) -> anyhow::Result<()> {
        tls::endpoint(&self.settings).map(drop)
    }
}

impl RemoteExpander for GrpcExpander {
    fn best(
        &self,
        pool: &PoolId,
        options: Vec<Expansion>,
    ) -> BoxFuture<'static, Result<Vec<GroupId>, String>> {
        let settings = Arc::clone(&self.settings);
        let pool = pool.clone();
        let asking = self.runtime.spawn(async move {
            let answer = tokio::time::timeout(settings.timeout, ask(&settings, &pool, &options)).await;
            answer.map_err(|_| {
                anyhow!("it did not answer in {}", humantime::format_duration(settings.timeout))
            })?
        });
        asking
            .map(|joined| {
                joined.unwrap_or_else(|error| Err(error.into())).map_err(|error| format!("{error:#}"))
            })
            .boxed()
    }
}

async fn ask(settings: &GrpcSettings, pool: &PoolId, options: &[Expansion]) -> anyhow::Result<Vec<GroupId>> {
    let connected = tls::endpoint(settings)?.connect().await.map_err(anyhow::Error::from);
    let channel =
        connected.map_err(|error| anyhow!("cannot connect to {}: {}", settings.url, error.root_cause()))?;
    let mut client = Grpc::new(channel);
    let mut request = tonic::Request::new(request::build(pool, options));
    request.set_timeout(settings.timeout);
    client.ready().await.context("the connection broke")?;
    let codec = ProstCodec::<_, wire::BestOptionsResponse>::default();
    let answer = client.unary(request, METHOD.parse()?, codec).await;
    let answer =
        answer.map_err(|status| anyhow!("it answered {:?}: {:.200}", status.code(), status.message()))?;
    Ok(answer.into_inner().options.iter().filter_map(|option| option.node_group_id.parse().ok()).collect())
}
