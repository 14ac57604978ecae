//! `--metrics-listen`: the one port of an agent or an executor. It takes no token, and tells of no sandbox.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use sandfleet_events::{PoolId, RegionId};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::accepting::accept;

const MAX_CONNECTIONS: usize = 32;
/// Each connection has one request, and this long for it.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct MetricsOptions {
    /// Serve /metrics and /healthz here, such as 127.0.0.1:7421, with no token and no TLS [default: no port]
    #[arg(long, env = "SANDFLEET_METRICS_LISTEN", value_name = "ADDRESS")]
    metrics_listen: Option<SocketAddr>,
}

impl MetricsOptions {
    pub async fn serve(
        &self,
        region: &RegionId,
        pool: Option<&PoolId>,
        register: fn(&Registry) -> prometheus::Result<()>,
    ) -> anyhow::Result<()> {
        let Some(address) = self.metrics_listen else { return Ok(()) };
        let pool = pool.map(|pool| ("pool".to_owned(), pool.to_string()));
        let labels = [("region".to_owned(), region.to_string())].into_iter().chain(pool).collect();
        let registry = Registry::new_custom(None, Some(labels))?;
        register(&registry)?;
        let listener = TcpListener::bind(address).await;
        let listener = listener
            .with_context(|| format!("cannot listen on {address}: choose another --metrics-listen"))?;
        tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        tokio::spawn(accept(listener, MAX_CONNECTIONS, move |socket| serve_one(socket, registry.clone())));
        Ok(())
    }
}

async fn serve_one(socket: TcpStream, registry: Registry) {
    let service = service_fn(move |request: hyper::Request<_>| {
        std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &registry)))
    });
    let serving = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
    let _ = timeout(REQUEST_TIMEOUT, serving).await;
}

fn answer(path: &str, registry: &Registry) -> Response<String> {
    let (status, text) = match path {
        "/healthz" => (StatusCode::OK, "ok\n".to_owned()),
        "/metrics" => match TextEncoder::new().encode_to_string(&registry.gather()) {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        },
        _ => (StatusCode::NOT_FOUND, "only /metrics and /healthz are here\n".to_owned()),
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(TEXT_FORMAT));
    response
}
