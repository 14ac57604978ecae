//! Which function answers each native route.

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, Uri};
use axum::routing::get;
use bytes::Bytes;
use sandfleet_events::{ApiError, Encoding, ErrorCode, excerpt};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::answer::Refusal;
use super::{
    backups, commands, feed, files, history, openapi, operator, pausing, pools, ports, regions, sandboxes,
    status, store, templates, tenants, tokens, ui, usage, workers,
};
use crate::state::Api;

/// Each read of a region's copy asks for a router, so the OpenAPI file and the dashboard's digests are made once.
static ROUTES: LazyLock<AllRoutes> = LazyLock::new(all_routes);

struct AllRoutes {
    router: Router<Arc<Api>>,
    /// Those under `/v1/`, as in `/v1/sandboxes/{id}`.
    templates: Vec<String>,
}

pub(super) fn router(api: Arc<Api>) -> Router {
    ROUTES.router.clone().with_state(api)
}

/// The template that `path` fits. A word beats a parameter, as in the router.
pub(super) fn native_route(path: &str) -> Option<&'static str> {
    let fits = |template: &&String| {
        let is_same = |(wanted, given): (&str, &str)| wanted == given || wanted.starts_with('{');
        template.split('/').zip(path.split('/')).all(is_same)
            && template.split('/').count() == path.split('/').count()
    };
    ROUTES
        .templates
        .iter()
        .filter(fits)
        .min_by_key(|template| template.matches('{').count())
        .map(String::as_str)
}

fn all_routes() -> AllRoutes {
    let (router, document) = OpenApiRouter::new()
        .routes(routes!(sandboxes::claim, sandboxes::list, sandboxes::release_all))
        .routes(routes!(sandboxes::get, sandboxes::release))
        .routes(routes!(sandboxes::renew))
        .routes(routes!(pausing::pause))
        .routes(routes!(pausing::resume))
        .routes(routes!(pausing::move_sandbox))
        .merge(super::egress::routes())
        .merge(super::secrets::routes())
        .routes(routes!(commands::exec))
        .routes(routes!(commands::logs))
        .routes(routes!(commands::usage))
        .routes(routes!(super::samples::read))
        .routes(routes!(commands::process))
        .routes(routes!(files::read, files::write))
        .routes(routes!(files::pack, files::unpack))
        .routes(routes!(files::filesystem))
        .routes(routes!(ports::connect))
        .merge(super::links::routes())
        .merge(templates::routes())
        .merge(super::volumes::routes())
        .merge(super::builds::routes())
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
        .routes(routes!(operator::scheduler, operator::configure_scheduler, operator::post_scheduler))
        .routes(routes!(operator::autopilot, operator::configure_autopilot))
        .routes(routes!(operator::health))
        .routes(routes!(operator::peers))
        .routes(routes!(operator::remove_peer))
        .routes(routes!(store::keys))
        .routes(routes!(store::rotate))
        .routes(routes!(store::store))
        .routes(routes!(store::trim))
        .routes(routes!(backups::save, backups::restore))
        .routes(routes!(backups::held))
        .routes(routes!(backups::approve))
        .routes(routes!(tokens::create, tokens::list))
        .routes(routes!(tokens::get, tokens::revoke))
        .routes(routes!(tenants::list))
        .routes(routes!(tenants::get, tenants::configure, tenants::delete))
        .routes(routes!(regions::list))
        .routes(routes!(regions::forget))
        .routes(routes!(usage::sum))
        .merge(super::webhooks::routes())
        .routes(routes!(feed::events))
        .routes(routes!(history::fleet))
        .routes(routes!(history::worker))
        .routes(routes!(history::series))
        .routes(routes!(history::decisions))
        .routes(routes!(history::timeline))
        .routes(routes!(tokens::whoami))
        .routes(routes!(status::status))
        .routes(routes!(status::metrics))
        .routes(routes!(status::health))
        .routes(routes!(status::readiness))
        .split_for_parts();
    let templates = document.paths.paths.keys().filter(|path| path.starts_with("/v1/")).cloned().collect();
    let document = Bytes::from(Encoding::Json.encode(&openapi::complete(document)));
    let router = router
        .route("/openapi.json", get(async move || ([(CONTENT_TYPE, "application/json")], document)))
        .merge(ports::router())
        .merge(super::manifests::router())
        .merge(ui::router())
        .fallback(async |uri: Uri| {
            Refusal(ApiError::not_found(format!("{} is not a route: see /openapi.json", excerpt(uri.path()))))
        })
        .method_not_allowed_fallback(async |method: Method| {
            let message =
                format!("this route does not take {}: see the Allow header", excerpt(method.as_str()));
            Refusal(ApiError::new(ErrorCode::MethodNotAllowed, message))
        });
    AllRoutes { router, templates }
}
