//! Admission, and the check of the token. They stand before the router, so that no route can be added without them.
//! Only `e2b` checks for itself, as its callers have keys and access tokens, and `previews`, whose visitors have links.

use std::sync::Arc;

use axum::body::Body;
use axum::http::{Method, Request};
use axum::response::{IntoResponse, Response};
use futures::FutureExt;
use futures::future::Either;
use sandfleet_events::ApiError;
use sandfleet_model::Settings;
use tracing::Instrument;

use super::all_regions::{self, Scope};
use super::answer::{Answer, Refusal};
use super::lanes::Class;
use super::paths::{FEED_PATH, OPEN_PATHS};
use super::peer::{Origin, Peer};
use super::permit::Permit;
use super::request::{digest, may_name_region, named_tenant};
use super::router::native_route;
use super::routes::{Routes, authorize};
use super::{e2b, forwarding, previews, sandboxes, spans, ui};
use crate::admission::party_of;
use crate::lane::Lane;
use crate::state::Api;

#[derive(Clone)]
pub(crate) struct Gate {
    pub(super) api: Arc<Api>,
    routes: Routes,
    e2b: Arc<e2b::Adapter>,
}

impl Gate {
    pub fn new(api: Arc<Api>, settings: &Settings) -> Self {
        let routes = Routes::new(Arc::clone(&api));
        Self { api, e2b: Arc::new(e2b::Adapter::new(routes.clone(), settings)), routes }
    }

    pub(super) fn answer_request(
        &self,
        peer: &Peer,
        request: Request<Body>,
    ) -> impl Future<Output = Response> + use<> {
        let span = spans::of_request(&request, || route_of(&request));
        // E2B comes first, since any path under a sandbox's host name is the sandbox's.
        let answering = match peer.origin == Origin::Client && e2b::owns(&request) {
            // Every path under a link's host name is its port's, also one that looks like E2B's.
            _ if previews::owns(&request) => {
                Either::Right(previews::answer(Arc::clone(&self.api), peer.clone(), request).boxed())
            }
            true => Either::Right(self.clone().answer_e2b(peer.clone(), request).boxed()),
            false => Either::Left(self.answer_native(peer, request)),
        };
        answering
            .instrument(span.clone())
            .inspect(move |response| spans::note_status(&span, response.status()))
    }

    async fn answer_e2b(self, peer: Peer, request: Request<Body>) -> Response {
        let mut permit = Permit::new(&self.api, &peer, &request, e2b::refusal);
        let (head, body) = request.into_parts();
        let head = Request::from_parts(head, ());
        let class = e2b::classify(&self.e2b, &peer, &head).await;
        let mut request = head.map(|()| body);
        if let Some((party, class)) = class {
            permit.admit(party, class, peer.origin, &mut request);
        }
        permit.answer(e2b::answer(self.e2b, request)).await
    }

    fn answer_native(
        &self,
        peer: &Peer,
        mut request: Request<Body>,
    ) -> impl Future<Output = Response> + use<> {
        let is_open = OPEN_PATHS.contains(&request.uri().path()) || ui::owns(request.uri().path());
        let digest = digest(request.headers()).ok().filter(|_| !is_open);
        let token = digest.as_ref().and_then(|digest| self.api.known_token(digest).ok());
        let may_name_region = may_name_region(request.uri());
        let mut permit = Permit::new(&self.api, peer, &request, |error| Refusal(error).into_response());
        let mut class = Class::of(
            request.method(),
            request.uri(),
            token.as_ref().is_none_or(|token| token.tenant.is_some()),
        );
        let party = match (&token, &peer.connection) {
            (Some(token), _) => Some(party_of(token, || named_tenant(request.uri()))),
            (None, Some(connection)) if digest.is_some() && may_name_region => {
                class.lane = Lane::Unverified;
                Some(connection.address.clone())
            }
            (None, _) => None,
        };
        if let Some(party) = party {
            permit.admit(party, class, peer.origin, &mut request);
        }
        let token = token.filter(|_| self.api.is_leader() && !may_name_region);
        let is_admitted = is_open || token.is_some_and(|token| authorize(&mut request, token).is_ok());
        let answering = if !is_admitted {
            self.clone().check_and_answer(request, peer.origin).boxed()
        } else if request.method() == Method::POST && request.uri().path() == sandboxes::PATH {
            // The router would add half a dozen allocations to each claim.
            sandboxes::claim_directly(Arc::clone(&self.api), request).boxed()
        } else {
            self.routes.call(request)
        };
        let answering = answering.map(IntoResponse::into_response);
        permit.answer(answering)
    }

    /// The way of every request that needs a fresh read, the leader or another region.
    async fn check_and_answer(self, mut request: Request<Body>, origin: Origin) -> Answer {
        digest(request.headers())?;
        let scope = Scope::of(request.uri(), &self.api.region)?;
        if let (Scope::Other(region), Origin::Client) = (&scope, origin) {
            return Ok(forwarding::to_region(&self.api, region, request).await.map_err(ApiError::from)?);
        }
        self.routes.authenticate(&mut request).await?;
        if scope == Scope::All && origin == Origin::Client && request.uri().path() != FEED_PATH {
            return all_regions::answer(&self.routes, request).await;
        }
        self.routes.dispatch(request, origin).await
    }
}

/// None for probes, the dashboard, unknown routes and the traffic to a sandbox's ports, which have no spans.
fn route_of<B>(request: &Request<B>) -> Option<&'static str> {
    match e2b::owns(request) {
        _ if previews::owns(request) => None,
        true => (!e2b::is_for_sandbox(request)).then_some("(E2B)"),
        false => native_route(request.uri().path()),
    }
}
