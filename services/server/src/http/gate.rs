//! Admission, and the check of the token. They stand before the router, so that no route can be added without them.
//! Only `e2b` checks for itself, as its callers have keys and access tokens.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, Method, Request};
use axum::response::{IntoResponse, Response};
use futures::FutureExt;
use futures::future::{BoxFuture, Either};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use sandfleet_events::{ApiError, Digest, ErrorCode, Token};

use super::answer::{Answer, Refusal};
use super::everywhere::{self, Scope};
use super::forwarding::{self, Outcome};
use super::lanes::Class;
use super::ticket::{Peer, Ticket, may_name_region, named_tenant};
use super::{OPEN_PATHS, e2b, feed, rights, router, sandboxes, ui};
use crate::admission::{Lane, party_of};
use crate::api::Api;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Client,
    /// Its requests may go on to this region's leader, and to no other region.
    Region,
    /// Its requests are never forwarded again.
    Standby,
}

#[derive(Clone)]
pub(crate) struct Routes {
    pub(super) api: Arc<Api>,
    pub(super) e2b: Arc<e2b::Adapter>,
    router: TowerToHyperService<Router>,
}

impl Routes {
    pub fn new(api: Arc<Api>) -> Self {
        Self { router: TowerToHyperService::new(router(Arc::clone(&api))), e2b: Arc::default(), api }
    }

    /// What the E2B SDKs' `get_host` is to end in.
    #[must_use]
    pub fn with_e2b(self, settings: &sandfleet_actors::Settings) -> Self {
        Self { e2b: Arc::new(e2b::Adapter::new(settings)), ..self }
    }

    pub(super) fn answer_request(
        &self,
        peer: &Peer,
        request: Request<Body>,
    ) -> impl Future<Output = Response> + use<> {
        // It comes first, since any path under a sandbox's host name is the sandbox's.
        match peer.origin == Origin::Client && e2b::owns(&request) {
            true => Either::Right(self.clone().answer_e2b(peer.clone(), request).boxed()),
            false => Either::Left(self.answer_native(peer, request)),
        }
    }

    async fn answer_e2b(self, peer: Peer, request: Request<Body>) -> Response {
        let mut ticket = Ticket::new(&self.api, &peer, &request, e2b::refusal);
        let (head, body) = request.into_parts();
        let head = Request::from_parts(head, ());
        let class = e2b::classify(&self, &peer, &head).await;
        let mut request = head.map(|()| body);
        if let Some((party, class)) = class {
            ticket.admit(party, class, peer.origin, &mut request);
        }
        ticket.answer(e2b::answer(self, request)).await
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
        let mut ticket = Ticket::new(&self.api, peer, &request, |error| Refusal(error).into_response());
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
            ticket.admit(party, class, peer.origin, &mut request);
        }
        let token = token.filter(|_| self.api.is_leader() && !may_name_region);
        let is_admitted = is_open || token.is_some_and(|token| admit(&mut request, token).is_ok());
        let answering = if !is_admitted {
            self.clone().answer(request, peer.origin)
        } else if request.method() == Method::POST && request.uri().path() == sandboxes::PATH {
            // The router would add half a dozen allocations to each claim.
            sandboxes::claim_directly(Arc::clone(&self.api), request).boxed()
        } else {
            self.router.call(request).map(|Ok(response)| Ok(response)).boxed()
        };
        let answering = answering.map(IntoResponse::into_response);
        ticket.answer(answering)
    }

    /// Boxed, since a call to every region comes back here for this one.
    pub(super) fn answer(self, request: Request<Body>, origin: Origin) -> BoxFuture<'static, Answer> {
        self.check_and_answer(request, origin).boxed()
    }

    /// With no wait and no forwarding, as a replica answers.
    pub(super) async fn answer_as(self, token: Arc<Token>, mut request: Request<Body>) -> Answer {
        admit(&mut request, token)?;
        let Ok(response) = self.router.call(request).await;
        Ok(response)
    }

    fn about_token(&self, mut refusal: ApiError) -> ApiError {
        if refusal.code == ErrorCode::Unauthenticated && self.api.region_names().len() > 1 {
            refusal.message +=
                &format!(". This is region {}, and each region has its own tokens", self.api.region);
        }
        refusal
    }

    async fn check_and_answer(self, mut request: Request<Body>, origin: Origin) -> Answer {
        let (digest, is_for_leader) = (digest(request.headers())?, forwarding::is_for_leader(&request));
        let scope = Scope::of(request.uri(), &self.api.region)?;
        if let (Scope::Other(region), Origin::Client) = (&scope, origin) {
            return Ok(forwarding::to_region(&self.api, region, request).await.map_err(ApiError::from)?);
        }
        // The leader checks again, and with no leader there is nothing newer to learn.
        let token = match self.api.known_token(&digest) {
            Ok(token) if is_for_leader || self.api.is_leader() || self.api.readiness().is_err() => token,
            _ => self.api.fresh_token(&digest).await.map_err(|refusal| self.about_token(refusal))?,
        };
        admit(&mut request, token)?;
        if scope == Scope::All && origin == Origin::Client && request.uri().path() != feed::PATH {
            return everywhere::answer(self, request).await;
        }
        if is_for_leader && origin != Origin::Standby {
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

pub(super) fn digest(headers: &HeaderMap) -> Result<Digest, ApiError> {
    let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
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
