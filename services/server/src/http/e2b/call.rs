//! One call of the control plane: who makes it, and the native routes as that caller.

use std::sync::Arc;

use axum::body::Body;
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, HeaderValue, Method, Request};
use sandfleet_events::{
    ApiError, Digest, Encoding, ErrorCode, Sandbox, SandboxKey, TenantId, Token, excerpt, secret_in_e2b_key,
};
use sandfleet_model::SandboxRecord;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::access::Issuer;
use super::adapter::Adapter;
use super::address::default_domain;
use crate::http::answer::Refusal;
use crate::http::peer::Origin;
use crate::http::region_request::read_answer;
use crate::http::request::{Query, digest};
use crate::http::rights;
use crate::state::{Api, Freshness};

pub(super) const KEY_HEADER: &str = "x-api-key";

#[derive(Clone)]
pub(super) struct Call {
    adapter: Arc<Adapter>,
    bearer: HeaderValue,
    pub token: Arc<Token>,
    /// An admin acts as tenant `default`.
    pub tenant: TenantId,
    pub domain: String,
    idempotency_key: Option<HeaderValue>,
}

/// The key as a native route wants it. A token that merely looks like a key is taken as it is.
fn bearer_of(api: &Api, headers: &HeaderMap) -> Option<HeaderValue> {
    let Some(key) = headers.get(KEY_HEADER) else { return headers.get(AUTHORIZATION).cloned() };
    let key = key.to_str().ok()?;
    let secret = secret_in_e2b_key(key).filter(|_| api.known_token(&Digest::of_token(key)).is_err());
    let bearer = |secret: &str| format!("Bearer {secret}").parse().ok();
    secret.as_deref().and_then(bearer).or_else(|| bearer(key))
}

/// The token that the key stands for, by what this server has read so far.
pub(super) fn known_key(api: &Api, headers: &HeaderMap) -> Option<Arc<Token>> {
    let bearer = [(AUTHORIZATION, bearer_of(api, headers)?)].into_iter().collect();
    api.known_token(&digest(&bearer).ok()?).ok()
}

/// A program on a port may use these headers itself, so they go only if they hold a token of sandfleet's.
pub(in crate::http) fn remove_own_tokens(api: &Api, headers: &mut HeaderMap) {
    let is_known = |secret: &str| api.view.token_with_digest(&Digest::of_token(secret)).is_some();
    let is_own = |word: &str| is_known(word) || secret_in_e2b_key(word).as_deref().is_some_and(is_known);
    for name in [KEY_HEADER, "authorization"] {
        let values = headers.get_all(name).iter().flat_map(HeaderValue::to_str);
        if values.filter_map(|value| value.split_whitespace().next_back()).any(is_own) {
            headers.remove(name);
        }
    }
}

/// Refuses the parameters that the route has not taken.
pub(super) fn finish(query: &Query) -> Result<(), ApiError> {
    let advise =
        |error: ApiError| ApiError::invalid(error.message.replace("see /openapi.json", "leave it out"));
    query.finish().map(drop).map_err(advise)
}

impl Call {
    pub async fn admit(adapter: Arc<Adapter>, headers: &HeaderMap) -> Result<Self, ApiError> {
        let api = &adapter.routes.api;
        let bearer = bearer_of(api, headers).ok_or_else(|| {
            ApiError::new(ErrorCode::Unauthenticated, "there is no X-API-Key: set E2B_API_KEY to a token")
        })?;
        let digest = digest(&[(AUTHORIZATION, bearer.clone())].into_iter().collect())?;
        let token = match api.known_token(&digest) {
            Ok(token) if api.is_leader() => token,
            _ => api.fresh_token(&digest).await?,
        };
        Ok(Self {
            bearer,
            tenant: token.tenant.clone().unwrap_or_default(),
            token,
            domain: adapter.domain.clone().unwrap_or_else(|| default_domain(headers)),
            idempotency_key: headers.get("idempotency-key").cloned(),
            adapter,
        })
    }

    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    pub fn api(&self) -> &Arc<Api> {
        &self.adapter.routes.api
    }

    pub async fn signer(&self) -> Result<Issuer, ApiError> {
        Ok(Issuer { signer: self.adapter.signer().await?, holder: self.token.id.clone() })
    }

    /// Whether the caller may use this native route.
    pub fn may(&self, method: Method, path: &str) -> Result<(), ApiError> {
        rights::check(&self.token, &method, &format!("/v1/{path}"))
    }

    pub fn is_repeatable(&self) -> bool {
        self.idempotency_key.is_some()
    }

    /// The same for each call with this `Idempotency-Key` and `purpose`, and fit to be an id.
    pub fn repeatable_name(&self, purpose: &str) -> Option<String> {
        let digest = Digest::of(&[purpose.as_bytes(), b"\n", self.idempotency_key.as_ref()?.as_bytes()]);
        Some(format!("e2b-{digest:.32}"))
    }

    /// Through the native routes, so that rights, quotas, the audit and forwarding to the leader all hold.
    pub async fn native<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T, ApiError> {
        let request = Request::builder().method(method).uri(format!("/v1/{path}"));
        let request =
            request.header(AUTHORIZATION, &self.bearer).body(Body::from(Encoding::Json.encode(body)));
        let request = request.expect("paths are made of checked ids");
        let response = Box::pin(self.adapter.routes.answer(request, Origin::Client)).await;
        Ok(read_answer(response.map_err(|Refusal(error)| error)?).await?.1)
    }

    /// A native write to a sandbox. To E2B, one that has ended meanwhile does not exist.
    pub async fn act_on<T: DeserializeOwned>(
        &self,
        sandbox: &Sandbox,
        action: &str,
        body: &impl Serialize,
    ) -> Result<T, ApiError> {
        let outcome = self.native(Method::POST, &format!("sandboxes/{}/{action}", sandbox.id), body).await;
        match outcome {
            Err(error) if error.code == ErrorCode::Conflict => {
                self.live(sandbox.id.as_str()).await.and(Err(error))
            }
            outcome => outcome,
        }
    }

    /// By its uid, which is what E2B calls its id, or by its native id.
    pub async fn find(&self, id: &str) -> Result<Option<Arc<SandboxRecord>>, ApiError> {
        let view = self.api().read(Freshness::Fresh).await?;
        let by_uid = id.parse().ok().and_then(|uid| view.sandbox_by_uid(uid));
        let by_id = || view.sandbox(&SandboxKey { tenant: self.tenant.clone(), id: id.parse().ok()? }).ok();
        Ok(by_uid.filter(|sandbox| sandbox.key.tenant == self.tenant).or_else(by_id))
    }

    pub async fn live(&self, id: &str) -> Result<Arc<SandboxRecord>, ApiError> {
        let sandbox = self.find(id).await?;
        let sandbox = sandbox.ok_or_else(|| {
            ApiError::not_found(format!("sandbox {} was not found: check the id", excerpt(id)))
        })?;
        sandbox.refusal_if_over().map_or(Ok(sandbox), |over| Err(ApiError::not_found(over.message)))
    }
}
