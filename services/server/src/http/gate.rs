//! The check of the token. It stands before the router, so that no route can be added without it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use axum::http::header::AUTHORIZATION;
use axum::response::{IntoResponse, Response};
use futures::FutureExt;
use futures::future::Either;
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use sandfleet_events::{ApiError, Digest, ErrorCode, Token};
use tokio::io::{AsyncRead, AsyncWrite};

use super::answer::{Answer, Refusal};
use super::forwarding::{self, Outcome};
use super::{OPEN_PATHS, rights, router};
use crate::api::Api;

/// A connection that sends no whole request head for this long is closed.
const IDLE_TIMEOUT: Duration = Duration::from_mins(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Client,
    /// Its requests are never forwarded again.
    Standby,
}

#[derive(Clone)]
pub(crate) struct Routes {
    pub(super) api: Arc<Api>,
    router: TowerToHyperService<Router>,
}

impl Routes {
    pub fn new(api: Arc<Api>) -> Self {
        Self { router: TowerToHyperService::new(router(Arc::clone(&api))), api }
    }

    pub(super) async fn serve(self, io: impl AsyncRead + AsyncWrite + Unpin, origin: Origin) {
        let service = service_fn(|mut request: Request<Incoming>| {
            let known = || self.api.known_token(&digest(&request).ok()?).ok();
            let token = self.api.is_leader().then(known).flatten();
            // The common case neither waits nor allocates.
            if OPEN_PATHS.contains(&request.uri().path())
                || token.is_some_and(|token| admit(&mut request, token).is_ok())
            {
                return Either::Left(self.router.call(request));
            }
            let answering = self.clone().answer(request.map(Body::new), origin);
            Either::Right(answering.map(|answer| Ok::<Response, Infallible>(answer.into_response())).boxed())
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        // A client that breaks off is no fault of the server's.
        let _ = http
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .serve_connection(TokioIo::new(io), service)
            .await;
    }

    async fn answer(self, mut request: Request<Body>, origin: Origin) -> Answer {
        let (digest, is_for_leader) = (digest(&request)?, forwarding::is_for_leader(&request));
        // The leader checks again, and with no leader there is nothing newer to learn.
        let token = match self.api.known_token(&digest) {
            Ok(token) if is_for_leader || self.api.is_leader() || self.api.readiness().is_err() => token,
            _ => self.api.fresh_token(&digest).await?,
        };
        admit(&mut request, token)?;
        if is_for_leader && origin == Origin::Client {
            request = match forwarding::to_leader(&self.api, request).await? {
                Outcome::Answered(response) => return Ok(response),
                Outcome::LeadsItself(request) => request,
            };
            self.api.known_token(&digest).map_err(Refusal)?;
        }
        let Ok(response) = self.router.call(request).await;
        Ok(response)
    }
}

fn digest<B>(request: &Request<B>) -> Result<Digest, ApiError> {
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let bearer = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    bearer.map(|(_, secret)| Digest::of_token(secret)).ok_or_else(|| {
        let message = "there is no bearer token: send the header `Authorization: Bearer TOKEN`";
        ApiError::new(ErrorCode::Unauthenticated, message)
    })
}

fn admit<B>(request: &mut Request<B>, token: Arc<Token>) -> Result<(), ApiError> {
    rights::check(&token, request.method(), request.uri().path())?;
    request.extensions_mut().insert(token);
    Ok(())
}
