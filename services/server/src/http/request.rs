//! Reads a request's path, query string and body. What no route asks for is refused by name.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequestParts, Path};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Uri};
use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::BodyExt;
use sandfleet_events::{
    ApiError, Digest, Encoding, ErrorCode, MAX_MESSAGE_BYTES, SandboxId, SandboxKey, TenantId, Token, excerpt,
};
use sandfleet_model::{Caller, SandboxRecord};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde::de::value::StrDeserializer;

use super::answer::Refusal;
use super::rights;
use crate::data_plane::Guest;
use crate::state::{Api, Freshness};
use crate::tokens::caller_with;

const BODY_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_DISCARDED_BYTES: usize = 64 << 20;

pub(super) type State = axum::extract::State<Arc<Api>>;

/// The `{id}` or `{pool}` of the path.
pub(super) struct Id<T>(pub T);

impl<T: FromStr<Err = ApiError>> FromRequestParts<Arc<Api>> for Id<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, Refusal> {
        #[derive(Deserialize)]
        struct Segments {
            #[serde(alias = "pool")]
            id: String,
        }
        let Path(Segments { id }) = Path::from_request_parts(parts, api)
            .await
            .map_err(|_| ApiError::invalid("the path is not UTF-8"))?;
        Ok(Self(id.parse()?))
    }
}

/// The query string. A route takes what it knows, and then calls [`Self::finish`].
pub(super) struct Query {
    api: Arc<Api>,
    rest: Vec<(String, String)>,
    pub caller: Caller,
    pub token: Arc<Token>,
    /// The token's own, if it has one.
    pub tenant: Option<TenantId>,
    pub names_tenant: bool,
    pub freshness: Freshness,
}

impl FromRequestParts<Arc<Api>> for Query {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, Refusal> {
        let rest = pairs(&parts.uri)?;
        let token = parts.extensions.remove::<Arc<Token>>().expect("the gate has checked a token");
        let mut query = Self {
            api: Arc::clone(api),
            rest,
            caller: caller_with(&token),
            token,
            tenant: None,
            names_tenant: false,
            freshness: Freshness::Fresh,
        };
        // The gate has sent on what is for elsewhere. If some is left, no route asks for it.
        query.rest.retain(|(name, value)| name != "region" || value.trim() != api.region.as_str());
        let named: Option<TenantId> = query.take("tenant")?;
        query.names_tenant = named.is_some();
        query.tenant = rights::tenant_of(&query.token, named)?;
        if query.flag("stale")? == Some(true) {
            query.freshness = Freshness::Stale;
        }
        Ok(query)
    }
}

pub(super) fn pairs(uri: &Uri) -> Result<Vec<(String, String)>, ApiError> {
    serde_urlencoded::from_str(uri.query().unwrap_or_default())
        .map_err(|error| ApiError::invalid(format!("the query string is malformed: {error}")))
}

pub(super) fn named_tenant(uri: &Uri) -> Option<TenantId> {
    uri.query().filter(|query| query.contains("tenant"))?;
    pairs(uri).ok()?.into_iter().find(|(name, _)| name == "tenant")?.1.parse().ok()
}

/// A name can be written with escapes.
pub(super) fn may_name_region(uri: &Uri) -> bool {
    let is_region =
        |pair: &str| pair.split('=').next().is_some_and(|name| name == "region" || name.contains('%'));
    uri.query().is_some_and(|query| query.split('&').any(is_region))
}

pub(super) fn digest(headers: &HeaderMap) -> Result<Digest, ApiError> {
    let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let bearer = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    bearer.map(|(_, secret)| Digest::of_token(secret)).ok_or_else(|| {
        let message = "there is no bearer token: send the header `Authorization: Bearer TOKEN`";
        ApiError::new(ErrorCode::Unauthenticated, message)
    })
}

fn about<E: Display>(name: &str) -> impl FnOnce(E) -> ApiError {
    move |error| ApiError::invalid(format!("{name}: {error}"))
}

/// Reads one of an enum's words, with an error that lists them all.
pub(super) fn word<T: DeserializeOwned>(name: &str, text: &str) -> Result<T, ApiError> {
    T::deserialize(StrDeserializer::<serde::de::value::Error>::new(text.trim())).map_err(about(name))
}

impl Query {
    /// Every value of a parameter that may be repeated.
    pub fn all(&mut self, name: &str) -> Vec<String> {
        self.rest.extract_if(.., |(key, _)| key == name).map(|(_, value)| value).collect()
    }

    /// As [`Self::all`], where values may also be joined by commas.
    pub fn words(&mut self, name: &str) -> Vec<String> {
        self.all(name).iter().flat_map(|value| value.split(',')).map(str::to_owned).collect()
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>, ApiError> {
        let mut values = self.all(name);
        if values.len() > 1 {
            return Err(about(name)("is given more than once: give it once"));
        }
        Ok(values.pop())
    }

    pub fn take<T: FromStr<Err: Display>>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        self.text(name)?.map(|text| text.parse().map_err(about(name))).transpose()
    }

    pub fn number(&mut self, name: &str) -> Result<Option<u64>, ApiError> {
        self.read(name, "a whole number, 0 or more", |text| text.trim().parse().ok())
    }

    /// `page_size` and `page_token`.
    pub fn page(&mut self) -> Result<(Option<u64>, Option<String>), ApiError> {
        Ok((self.number("page_size")?, self.text("page_token")?))
    }

    pub fn duration(&mut self, name: &str) -> Result<Option<Duration>, ApiError> {
        self.read(name, "a duration, such as 250ms, 90s or 15m", sandfleet_events::duration::parse)
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>, ApiError> {
        self.read(name, "true or false", |text| match text {
            "" | "true" | "1" => Some(true),
            "false" | "0" => Some(false),
            _ => None,
        })
    }

    fn read<T>(
        &mut self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, ApiError> {
        let read = |text: String| {
            parse(&text).ok_or_else(|| about(name)(format!("{} is not {expected}", excerpt(&text))))
        };
        self.text(name)?.map(read).transpose()
    }

    /// An admin acts as tenant `default`, or as `?tenant`.
    pub fn acting_tenant(&self) -> TenantId {
        self.tenant.clone().unwrap_or_default()
    }

    pub fn key(&self, id: SandboxId) -> SandboxKey {
        SandboxKey { tenant: self.acting_tenant(), id }
    }

    /// As [`Self::finish`], and gives the key. With `?uid`, a later sandbox of that id is not found.
    pub fn finish_for(&mut self, id: SandboxId) -> Result<SandboxKey, ApiError> {
        let (key, uid) = (self.key(id), self.take::<sandfleet_events::Uid>("uid")?);
        self.finish()?;
        match uid.filter(|&uid| self.api.view.sandbox(&key).is_ok_and(|found| found.show().uid != uid)) {
            Some(uid) => Err(ApiError::not_found(format!("there is no sandbox {key} with the uid {uid}"))),
            None => Ok(key),
        }
    }

    /// The way to a sandbox's guest, for as long as the caller's token is valid.
    pub fn guest(&self, sandbox: Arc<SandboxRecord>) -> Guest {
        self.api.data_plane.guest(sandbox, Some(self.token.id.clone()))
    }

    pub fn finish(&self) -> Result<Freshness, ApiError> {
        // A body can take so long that by now the tenant's name is another's.
        if self.token.tenant.is_some() {
            self.api.valid_token(&self.token.id)?;
        }
        match self.rest.first() {
            Some((name, _)) => Err(ApiError::invalid(format!(
                "{} is not a parameter of this route: see /openapi.json",
                excerpt(name)
            ))),
            None => Ok(self.freshness),
        }
    }
}

/// Reads the body of a refused request in the background. Many clients send it all before they read the answer,
/// and a connection that is closed with unread data takes the answer with it.
pub(super) fn discard(body: Body) {
    if body.is_end_stream() {
        return;
    }
    tokio::spawn(tokio::time::timeout(BODY_TIMEOUT, async move {
        let mut chunks = body.into_data_stream();
        let mut length = 0;
        while length <= MAX_DISCARDED_BYTES
            && let Ok(Some(chunk)) = chunks.try_next().await
        {
            length += chunk.len();
        }
    }));
}

pub(super) async fn read_bytes(mut body: Body) -> Result<Bytes, ApiError> {
    let reading = async move {
        let mut kept = Vec::new();
        // What is declared counts before it has come.
        while body.size_hint().lower().saturating_add(kept.len() as u64) <= MAX_MESSAGE_BYTES as u64 {
            let Some(frame) = body.frame().await else { return Ok(kept.into()) };
            if let Some(chunk) = frame.map_err(about("the body cannot be read"))?.data_ref() {
                kept.extend_from_slice(chunk);
            }
        }
        discard(body);
        Err(ApiError::new(ErrorCode::TooLarge, "the body is over 1 MiB: send less"))
    };
    let late =
        |_| ApiError::invalid(format!("the body did not arrive in {BODY_TIMEOUT:?}: check Content-Length"));
    tokio::time::timeout(BODY_TIMEOUT, reading).await.map_err(late)?
}

/// For a route that takes no field today, and so must refuse any.
pub(super) async fn read_no_fields(body: Body) -> Result<(), ApiError> {
    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Empty {}
    read_json(body).await.map(|Empty {}| ())
}

/// An empty body counts as `{}`.
pub(super) async fn read_json<T: DeserializeOwned>(body: Body) -> Result<T, ApiError> {
    let bytes = read_bytes(body).await?;
    Encoding::Json.decode(if bytes.trim_ascii().is_empty() { b"{}" } else { &bytes })
}
