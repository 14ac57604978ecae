//! Kubernetes' conventions for an API: every request comes here, and its caller is checked before its route is run.

mod apply;
mod body;
mod call;
mod core_group;
mod discovery;
mod fields;
mod format;
mod list;
mod metadata;
mod mirror;
mod object;
mod openapi;
mod patch;
mod query;
mod route;
mod schema;
mod selector;
mod state;
mod watch;
mod write;

use std::time::Duration;

use axum::extract::Request;
use axum::http::header::{ACCEPT, AUTHORIZATION, RETRY_AFTER};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use prometheus::TextEncoder;
use sandfleet_events::excerpt;
use tokio::time::{Instant, timeout};

pub use apply::Manager;
pub use body::decode;
pub use patch::apply_json_patch;
pub use selector::Selector;
pub use state::Api;

use crate::access::{Action, Caller, Peer, Reach, Verb};
use crate::admission::Budget;
use crate::kind::Kind;
use crate::metrics::METRICS;
use crate::status::Status;
use call::Call;
use format::Format;
use query::Query;
use route::{Route, Target};

/// The front proxy gives up after a minute, and would not say why.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(55);
/// What a request takes besides its body and its answer.
const REQUEST_BYTES: usize = 32 << 10;
const SANDBOX_HEADER: &str = "x-sandbox-id";
const NAMESPACE_HEADER: &str = "x-sandbox-namespace";

/// A request's labels in the metrics.
struct Labels {
    verb: &'static str,
    resource: &'static str,
}

pub async fn answer(api: &Api, peer: &Peer, request: Request) -> Response {
    let began = Instant::now();
    let is_read = request.method() == Method::GET;
    let mut labels = Labels { verb: "other", resource: "" };
    let mut response = dispatch(api, peer, request, &mut labels).await.unwrap_or_else(|status| {
        // With this header clients repeat a request by themselves, and a write may have taken effect.
        let may_repeat = is_read && status.code == StatusCode::SERVICE_UNAVAILABLE;
        let mut response = status.into_response();
        response.headers_mut().extend(may_repeat.then(|| (RETRY_AFTER, HeaderValue::from_static("1"))));
        response
    });
    response.headers_mut().insert("x-content-type-options", HeaderValue::from_static("nosniff"));
    let Labels { verb, resource } = labels;
    METRICS.requests.with_label_values(&[verb, resource, response.status().as_str()]).inc();
    METRICS.request_duration.with_label_values(&[verb]).observe(began.elapsed().as_secs_f64());
    response
}

async fn dispatch(api: &Api, peer: &Peer, request: Request, labels: &mut Labels) -> Result<Response, Status> {
    let is_for_sandbox =
        request.headers().contains_key(SANDBOX_HEADER) && !request.uri().path().starts_with("/apis/");
    let route = Route::of(request.uri().path());
    match route {
        _ if is_for_sandbox => {}
        Route::Liveness => return Ok("ok".into_response()),
        Route::Readiness => return readiness(api),
        Route::Version => return Ok(discovery::version()),
        _ => {}
    }
    // While their tokens are looked up, strangers count as one party.
    let is_stranger = peer.share.get().is_none() && request.headers().contains_key(AUTHORIZATION);
    let waiting = is_stranger
        .then(|| api.admission.party("the line of new callers".to_owned()).take(Budget::Bytes, REQUEST_BYTES))
        .transpose()?;
    let caller = api.access.authenticate(peer, request.headers()).await?;
    drop(waiting);
    if peer.share.get().is_none() {
        let is_proxied = matches!(caller, Caller::User { is_proxied: true, .. });
        let party =
            api.admission.party(if is_proxied { "the front proxy".to_owned() } else { caller.party() });
        let _ = peer.share.set(party.take(Budget::Connections, 1)?);
    }
    if is_for_sandbox {
        *labels = Labels { verb: Verb::Create.word(), resource: "sandboxes/exec" };
        return Box::pin(route_to_sandbox(api, &caller, request)).await;
    }
    let accept =
        request.headers().get(ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default().to_owned();
    match route {
        Route::Objects(target) => {
            let late =
                || Status::new(StatusCode::GATEWAY_TIMEOUT, "Timeout", "the fleet did not answer in time");
            let serving = serve_objects(api, &caller, &target, &accept, request, labels);
            timeout(REQUEST_TIMEOUT, serving).await.map_err(|_| late())?
        }
        Route::Core(path) => {
            Box::pin(core_group::answer(api, &caller, request.method(), &path, &accept)).await
        }
        Route::Unknown | Route::Liveness | Route::Readiness | Route::Version => Err(Status::no_route()),
        _ if request.method() != Method::GET => Err(Status::method_not_allowed("this path can only be read")),
        Route::Discovery(path) => discovery::answer(&path, &accept),
        Route::OpenApi(path) => api.openapi.answer(&path, &accept),
        Route::Metrics => {
            api.access.authorize_metrics(&caller).await?;
            let text = TextEncoder::new().encode_to_string(&api.metrics.gather());
            Ok(text.map_err(|error| Status::internal(error.to_string()))?.into_response())
        }
    }
}

/// It does not depend on the fleet. A cluster whose APIService has no ready Pod fails every client's discovery.
fn readiness(api: &Api) -> Result<Response, Status> {
    match api.access.cluster().is_some_and(|cluster| cluster.front_proxy().is_none()) {
        true => Err(Status::unavailable("the cluster's front proxy is not known yet: see the log")),
        false => Ok("ok".into_response()),
    }
}

async fn route_to_sandbox(api: &Api, caller: &Caller, mut request: Request) -> Result<Response, Status> {
    let headers = request.headers();
    let header = |name: &str| Some(String::from_utf8_lossy(headers.get(name)?.as_bytes()).trim().to_owned());
    let name = header(SANDBOX_HEADER).unwrap_or_default();
    let namespace = header(NAMESPACE_HEADER).unwrap_or_else(|| "default".to_owned());
    let action = Action {
        verb: Verb::Create,
        kind: Kind::Sandbox,
        subresource: Some("exec"),
        namespace: Some(&namespace),
        name: Some(&name),
    };
    let fleet = match api.access.authorize(caller, action).await? {
        Reach::Fleet(fleet) => fleet,
        Reach::Nothing(refusal) => return Err(refusal),
    };
    let _share = api.admission.party(format!("namespace {namespace}")).take(Budget::Bytes, REQUEST_BYTES)?;
    request.headers_mut().remove(AUTHORIZATION);
    api.store.route(&fleet, &name, request).await
}

async fn serve_objects(
    api: &Api,
    caller: &Caller,
    target: &Target,
    accept: &str,
    request: Request,
    labels: &mut Labels,
) -> Result<Response, Status> {
    let (head, body) = request.into_parts();
    let query = Query::new(head.uri.query().unwrap_or_default())?;
    let format = Format::new(accept, query.include_object.as_deref())?;
    let Target { kind, subresource, .. } = *target;
    let verb = target.verb(&head.method, query.is_watch).ok_or_else(|| {
        Status::method_not_allowed(format!("{} is not allowed at this path", excerpt(head.method.as_str())))
    })?;
    *labels = Labels { verb: verb.word(), resource: kind.plural() };
    let namespace = target.namespace.as_deref();
    // RBAC's `resourceNames` hold for a list or a watch of one name.
    let name = target.name.as_deref().or(query.selector.name().filter(|_| verb.is_read()));
    let fleet =
        match api.access.authorize(caller, Action { verb, kind, subresource, namespace, name }).await? {
            Reach::Fleet(fleet) => fleet,
            Reach::Nothing(refusal) => return without_objects(target, verb, format, refusal),
        };
    let party =
        api.admission.party(namespace.map_or_else(|| caller.party(), |own| format!("namespace {own}")));
    let share = party.take(Budget::Bytes, REQUEST_BYTES)?;
    let headers = head.headers;
    let mut call =
        Call { api, caller, target, headers, query, format, fleet, party, share, warnings: Vec::new() };
    match verb {
        Verb::List => Box::pin(list::list(call)).await,
        Verb::Watch => Box::pin(watch::watch(call)).await,
        Verb::Get => write::get(call).await,
        _ => {
            // The body comes before any wait, since all namespaces share the window of the front proxy's connection.
            let bytes = body::read(body, &mut call.share).await?;
            match verb {
                Verb::Create => write::create(call, &bytes).await,
                Verb::Delete => Box::pin(write::delete(call, &bytes)).await,
                Verb::DeleteCollection => Box::pin(write::delete_all(call, &bytes)).await,
                _ => Box::pin(write::change(call, verb, &bytes)).await,
            }
        }
    }
}

/// A cluster empties each namespace that is deleted, and would wait for ever on one that is refused.
fn without_objects(target: &Target, verb: Verb, format: Format, refusal: Status) -> Result<Response, Status> {
    match (verb, &target.name) {
        (Verb::List, _) => Ok(list::empty(target.kind, format)),
        (Verb::DeleteCollection, _) => Ok(write::success(target.kind, None)),
        (Verb::Get | Verb::Delete, Some(name)) => Err(Status::not_found(target.kind, name)),
        _ => Err(refusal),
    }
}
