//! What every route's description has in common.

mod corrections;

use sandfleet_events::{ErrorBody, FeedItem, MergedPage, PauseWait, RegionResults, Wait};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Info, Ref, ResponseBuilder};
use utoipa::{IntoParams, OpenApi, ToSchema};

use super::parameters::InRegion;
use super::paths::OPEN_PATHS;

const SCHEME: &str = "token";

#[derive(OpenApi)]
#[openapi(components(schemas(ErrorBody, FeedItem, MergedPage, PauseWait, RegionResults, Wait)))]
struct Shared;

pub(super) fn complete(mut document: utoipa::openapi::OpenApi) -> serde_json::Value {
    document.merge(Shared::openapi());
    document.info = Info::new("sandfleet", env!("CARGO_PKG_VERSION"));
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme(SCHEME, bearer);

    let error = Content::new(Some(Ref::from_schema_name(ErrorBody::name())));
    let refusal = ResponseBuilder::new().description("A refusal").content("application/json", error).build();
    for (path, item) in &mut document.paths.paths {
        for operation in
            [&mut item.get, &mut item.put, &mut item.post, &mut item.delete].into_iter().flatten()
        {
            operation.responses.responses.insert("default".to_owned(), refusal.clone().into());
            if !OPEN_PATHS.contains(&path.as_str()) {
                operation.security = Some(vec![SecurityRequirement::new(SCHEME, [""; 0])]);
                operation
                    .parameters
                    .get_or_insert_default()
                    .extend(InRegion::into_params(|| None).into_iter().map(Into::into));
            }
        }
    }
    let mut document = serde_json::json!(document);
    corrections::correct(&mut document);
    document
}
