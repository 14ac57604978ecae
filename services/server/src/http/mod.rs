//! The HTTP API: connections, the token check, and the routes with their OpenAPI description.

mod answer;
mod commands;
mod feed;
mod openapi;
mod parameters;
mod pools;
mod request;
mod sandboxes;
mod status;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{Method, Request, Uri};
use axum::response::IntoResponse;
use axum::routing::get;
use bytes::Bytes;
use futures::future::{Either, ok};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use sandfleet_events::{ApiError, Encoding, ErrorCode, excerpt};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api::Api;
use crate::token_digest;
use answer::Refusal;

/// Further connections wait to be accepted.
const MAX_CONNECTIONS: usize = 16_384;
/// A connection that sends no whole request head for this long is closed.
const IDLE_TIMEOUT: Duration = Duration::from_mins(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const OPEN_PATHS: [&str; 3] = ["/healthz", "/readyz", "/openapi.json"];

type State = axum::extract::State<Arc<Api>>;

pub(crate) async fn serve(listener: TcpListener, api: Arc<Api>) {
    let router = TowerToHyperService::new(router(Arc::clone(&api)));
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let socket = match listener.accept().await {
            Ok((socket, _)) => socket,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        let _ = socket.set_nodelay(true);
        let (api, router) = (Arc::clone(&api), router.clone());
        // The check stands before the router, so that no route can be added without it.
        let service = service_fn(move |request| match authenticate(&api, &request) {
            Ok(()) => Either::Left(router.call(request)),
            Err(error) => Either::Right(ok(Refusal(error).into_response())),
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        let connection = http
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .serve_connection(TokioIo::new(socket), service);
        tokio::spawn(async move {
            let _place = place;
            connection.await
        });
    }
}

fn authenticate<B>(api: &Api, request: &Request<B>) -> Result<(), ApiError> {
    if OPEN_PATHS.contains(&request.uri().path()) {
        return Ok(());
    }
    let refusal = |message| ApiError::new(ErrorCode::Unauthenticated, message);
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let (_, token) = header
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .ok_or_else(|| refusal("there is no bearer token: send the header `Authorization: Bearer TOKEN`"))?;
    match api.view.token() {
        // Digests are compared, so the time taken tells nothing of the token.
        Some(digest) if digest == token_digest(token) => Ok(()),
        Some(_) => Err(refusal("the token is not known: use the one that the fleet was first started with")),
        None => Err(api
            .readiness()
            .err()
            .unwrap_or_else(|| ApiError::no_leader("the log has no token yet: try again"))),
    }
}

fn router(api: Arc<Api>) -> Router {
    let (router, document) = OpenApiRouter::new()
        .routes(routes!(sandboxes::claim, sandboxes::list, sandboxes::release_all))
        .routes(routes!(sandboxes::get, sandboxes::release))
        .routes(routes!(sandboxes::renew))
        .routes(routes!(sandboxes::pause))
        .routes(routes!(sandboxes::resume))
        .routes(routes!(commands::exec))
        .routes(routes!(commands::logs))
        .routes(routes!(commands::process))
        .routes(routes!(workers::register, workers::list))
        .routes(routes!(workers::get, workers::update, workers::delete))
        .routes(routes!(workers::bindings))
        .routes(routes!(workers::cordon))
        .routes(routes!(workers::uncordon))
        .routes(routes!(workers::drain))
        .routes(routes!(pools::list))
        .routes(routes!(pools::get, pools::configure))
        .routes(routes!(pools::plan))
        .routes(routes!(pools::machines))
        .routes(routes!(pools::roll))
        .routes(routes!(feed::events))
        .routes(routes!(status::status))
        .routes(routes!(status::health))
        .routes(routes!(status::readiness))
        .split_for_parts();
    let document = Bytes::from(Encoding::Json.encode(&openapi::complete(document)));
    router
        .route("/openapi.json", get(async move || ([(CONTENT_TYPE, "application/json")], document)))
        .fallback(async |uri: Uri| {
            Refusal(ApiError::not_found(format!("{} is not a route: see /openapi.json", excerpt(uri.path()))))
        })
        .method_not_allowed_fallback(async |method: Method| {
            let message =
                format!("this route does not take {}: see the Allow header", excerpt(method.as_str()));
            Refusal(ApiError::new(ErrorCode::MethodNotAllowed, message))
        })
        .with_state(api)
}
