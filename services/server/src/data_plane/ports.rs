//! Connections and HTTP requests to a sandbox's ports. Bodies stream both ways.

use std::num::NonZeroU16;

use axum::body::Body;
use hyper::header::{CONNECTION, UPGRADE};
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use sandfleet_events::ApiError;
use sandfleet_guest_protocol::{PORT_UPGRADE, PORTS_PATH};
use tokio_util::sync::CancellationToken;

use super::exchange::{exchange_until, for_next_hop};
use super::guest::{ANSWER_TIMEOUT, Guest};
use super::tunnels::unreachable_sandbox;

impl Guest {
    /// Gives the guest's 101. If `request` is a client's, its connection is then joined to the port.
    pub async fn open_port(
        &self,
        port: NonZeroU16,
        request: Request<()>,
    ) -> Result<Response<Body>, ApiError> {
        let opening = Request::get(format!("{PORTS_PATH}{port}"))
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, PORT_UPGRADE);
        let mut opening = opening.body(Body::empty()).expect("the path and headers are well-formed");
        *opening.extensions_mut() = request.into_parts().0.extensions;
        let guest = Guest { answer_timeout: Some(ANSWER_TIMEOUT), ..self.clone() };
        let answer = guest.relay(opening).await?;
        if answer.status() == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(answer);
        }
        let why = format!("port is not open: start a program that listens on {port}");
        Err(unreachable_sandbox(&self.sandbox.key, &why))
    }

    /// Passes on an HTTP request, or a WebSocket, as it is. Take sandfleet's own credentials out first.
    pub async fn relay_to_port(
        &self,
        port: NonZeroU16,
        request: Request<Body>,
    ) -> Result<Response<Body>, ApiError> {
        self.relay_to_port_until(port, request, std::future::pending()).await
    }

    /// The connection is cut once `ended` returns, also in the middle of an answer or a WebSocket.
    pub async fn relay_to_port_until(
        &self,
        port: NonZeroU16,
        mut request: Request<Body>,
        ended: impl Future<Output = ()> + Send + 'static,
    ) -> Result<Response<Body>, ApiError> {
        let call = self.tunnels.begin_call();
        let mut opened = self.open_port(port, Request::new(())).await?;
        for_next_hop(request.headers_mut());
        let cut = opened.extensions_mut().remove::<CancellationToken>().unwrap_or_default();
        let until_cut = async move {
            let _call = call;
            tokio::select! {
                () = cut.cancelled() => {}
                () = ended => cut.cancel(),
            }
        };
        let asking = async {
            exchange_until(TokioIo::new(hyper::upgrade::on(opened).await?), request, until_cut).await
        };
        let mut answer = asking.await.map_err(|error| {
            unreachable_sandbox(&self.sandbox.key, &format!("port {port} gave no answer in HTTP ({error})"))
        })?;
        for_next_hop(answer.headers_mut());
        let (mut head, body) = answer.into_parts();
        // The client's connection is this server's own, and outlasts the request.
        head.version = Version::HTTP_11;
        head.extensions = Default::default();
        Ok(Response::from_parts(head, self.charge_unread(Body::new(body))))
    }
}
