//! Answers a request for this region: checks its token and rights, and has the leader or a route here answer it.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use futures::FutureExt;
use futures::future::BoxFuture;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use sandfleet_events::{ApiError, ErrorCode, Token};

use super::answer::Answer;
use super::forwarding::{self, Outcome};
use super::paths::{is_for_data_plane, is_for_leader};
use super::peer::Origin;
use super::request::digest;
use super::rights;
use super::router::router;
use crate::state::Api;

#[derive(Clone)]
pub(super) struct Routes {
    pub api: Arc<Api>,
    router: TowerToHyperService<Router>,
}

impl Routes {
    pub fn new(api: Arc<Api>) -> Self {
        Self { router: TowerToHyperService::new(router(Arc::clone(&api))), api }
    }

    pub async fn answer(&self, mut request: Request<Body>, origin: Origin) -> Answer {
        self.authenticate(&mut request).await?;
        self.dispatch(request, origin).await
    }

    /// With no wait and no forwarding, as a replica answers.
    pub async fn answer_as(&self, token: Arc<Token>, mut request: Request<Body>) -> Answer {
        authorize(&mut request, token)?;
        self.call(request).await
    }

    /// Gives the request its token, if that is valid and has the rights.
    pub async fn authenticate(&self, request: &mut Request<Body>) -> Result<(), ApiError> {
        let api = &self.api;
        let digest = digest(request.headers())?;
        let is_for_data_plane = is_for_data_plane(request.uri().path());
        if is_for_data_plane {
            api.data_plane.catch_up().await?;
        }
        // The leader checks again, and with no leader there is nothing newer to learn.
        let needs_no_read = is_for_data_plane
            || is_for_leader(request, &api.view)
            || api.is_leader()
            || api.readiness().is_err();
        let token = match api.known_token(&digest) {
            Ok(token) if needs_no_read => token,
            _ => api.fresh_token(&digest).await.map_err(|refusal| self.about_token(refusal))?,
        };
        authorize(request, token)
    }

    fn about_token(&self, mut refusal: ApiError) -> ApiError {
        if refusal.code == ErrorCode::Unauthenticated && self.api.region_names().len() > 1 {
            refusal.message +=
                &format!(". This is region {}, and each region has its own tokens", self.api.region);
        }
        refusal
    }

    /// For a request that has its token.
    pub async fn dispatch(&self, mut request: Request<Body>, origin: Origin) -> Answer {
        if is_for_leader(&request, &self.api.view) && origin != Origin::Standby {
            request = match forwarding::to_leader(&self.api, request).await? {
                Outcome::Answered(response) => return Ok(response),
                Outcome::LeadsItself(request) => request,
            };
            self.api.known_token(&digest(request.headers())?)?;
        }
        self.call(request).await
    }

    /// Runs the route, for a request that has its token or needs none.
    pub fn call(&self, request: Request<Body>) -> BoxFuture<'static, Answer> {
        self.router.call(request).map(|Ok(response)| Ok(response)).boxed()
    }
}

pub(super) fn authorize<B>(request: &mut Request<B>, token: Arc<Token>) -> Result<(), ApiError> {
    rights::check(&token, request.method(), request.uri().path())?;
    request.extensions_mut().insert(token);
    Ok(())
}
