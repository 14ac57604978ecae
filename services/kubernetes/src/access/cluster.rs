//! What is asked of the cluster's own API server: who its front proxy is, whose a token is, and who may do what.

use std::fmt::Debug;
use std::sync::{Arc, Once, RwLock};
use std::time::Duration;

use axum::http::StatusCode;
use futures::TryStreamExt;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use k8s_openapi::api::authorization::v1::{
    NonResourceAttributes, ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::api::{Api, ListParams, PostParams, WatchEvent, WatchParams};
use sandfleet_bus::internal::Backoff;
use sandfleet_events::Digest;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::action::Action;
use super::front_proxy::FrontProxy;
use crate::admission::Admission;
use crate::cache::Cache;
use crate::kind::VERSION;
use crate::status::Status;

const CONFIG_MAP: &str = "extension-apiserver-authentication";
/// As long as Kubernetes' own aggregated servers keep one.
const REVIEW_LIFETIME: Duration = Duration::from_secs(10);
/// Within the 5 s that a cluster waits before it empties a deleted namespace.
const NAMESPACE_LIFETIME: Duration = Duration::from_secs(2);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Strangers can cause these, so they must not crowd out the reviews of known users.
const MAX_TOKEN_REVIEWS: usize = 16;
const WATCH_SECONDS: u32 = 120;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

pub struct Cluster {
    client: kube::Client,
    front_proxy: RwLock<Option<Arc<FrontProxy>>>,
    allowed: Cache<()>,
    active_namespaces: Cache<()>,
    token_reviews: Semaphore,
    /// By user, since the cluster sees all reviews as one client's.
    askers: Admission,
    namespace_warning: Once,
}

impl Cluster {
    pub fn new(client: kube::Client) -> Self {
        Self {
            client,
            front_proxy: RwLock::default(),
            allowed: Cache::new(REVIEW_LIFETIME),
            active_namespaces: Cache::new(NAMESPACE_LIFETIME),
            token_reviews: Semaphore::new(MAX_TOKEN_REVIEWS),
            askers: Admission::default(),
            namespace_warning: Once::new(),
        }
    }

    pub fn front_proxy(&self) -> Option<Arc<FrontProxy>> {
        self.front_proxy.read().expect("nothing panics under this lock").clone()
    }

    /// Never returns. While the cluster cannot be reached, what it last said holds.
    pub async fn follow_front_proxy(&self) {
        let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
        loop {
            let longest = Duration::from_secs(WATCH_SECONDS.into()) + CALL_TIMEOUT;
            match timeout(longest, self.watch_config_map()).await {
                Ok(Err(error)) => tracing::warn!(
                    "cannot follow the ConfigMap kube-system/{CONFIG_MAP}, which needs the role {CONFIG_MAP}-reader: {error}"
                ),
                _ => backoff.reset(),
            }
            backoff.wait().await;
        }
    }

    async fn watch_config_map(&self) -> Result<(), kube::Error> {
        let config_maps = Api::<ConfigMap>::namespaced(self.client.clone(), "kube-system");
        let selector = format!("metadata.name={CONFIG_MAP}");
        let current = config_maps.list(&ListParams::default().fields(&selector)).await?;
        self.trust(current.items.first());
        let wanted = WatchParams::default().fields(&selector).timeout(WATCH_SECONDS);
        let version = current.metadata.resource_version.unwrap_or_default();
        let mut events = std::pin::pin!(config_maps.watch(&wanted, &version).await?);
        while let Some(event) = events.try_next().await? {
            match event {
                WatchEvent::Added(changed) | WatchEvent::Modified(changed) => self.trust(Some(&changed)),
                WatchEvent::Deleted(_) => self.trust(None),
                WatchEvent::Bookmark(_) => {}
                WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
            }
        }
        Ok(())
    }

    fn trust(&self, config_map: Option<&ConfigMap>) {
        let data = config_map.and_then(|found| found.data.clone()).unwrap_or_default();
        let front_proxy = FrontProxy::new(&data)
            .inspect_err(|error| tracing::warn!("kube-system/{CONFIG_MAP} names no front proxy: {error:#}"));
        *self.front_proxy.write().expect("nothing panics under this lock") = front_proxy.ok().map(Arc::new);
    }

    /// None if the cluster does not know the token.
    pub async fn user_of(&self, token: &str) -> Result<Option<UserInfo>, Status> {
        let _turn = self.token_reviews.acquire().await;
        let spec = TokenReviewSpec { token: Some(token.to_owned()), ..Default::default() };
        let status = self.review(TokenReview { spec, ..Default::default() }).await?.status;
        Ok(status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user))
    }

    pub async fn authorize(&self, user: &UserInfo, action: Action<'_>) -> Result<(), Status> {
        let resource = ResourceAttributes {
            verb: Some(action.verb.word().to_owned()),
            group: Some(action.kind.group().to_owned()),
            version: Some(VERSION.to_owned()),
            resource: Some(action.kind.plural().to_owned()),
            subresource: action.subresource.map(str::to_owned),
            namespace: action.namespace.map(str::to_owned),
            name: action.name.map(str::to_owned),
            ..Default::default()
        };
        let question = SubjectAccessReviewSpec { resource_attributes: Some(resource), ..Default::default() };
        self.ask(user, question, |who| action.refusal(who)).await
    }

    pub async fn authorize_path(&self, user: &UserInfo, path: &str) -> Result<(), Status> {
        let attributes = NonResourceAttributes { path: Some(path.to_owned()), verb: Some("get".to_owned()) };
        let question =
            SubjectAccessReviewSpec { non_resource_attributes: Some(attributes), ..Default::default() };
        self.ask(user, question, |who| format!("forbidden: {who} cannot get path {path:?}")).await
    }

    async fn ask(
        &self,
        user: &UserInfo,
        question: SubjectAccessReviewSpec,
        refusal: impl FnOnce(&str) -> String,
    ) -> Result<(), Status> {
        let key =
            serde_json::to_vec(&(user, &question)).map_err(|error| Status::internal(error.to_string()))?;
        let asking = async {
            let UserInfo { username, uid, groups, extra } = user.clone();
            let who = format!("User {:?}", username.as_deref().unwrap_or_default());
            let asker = self.askers.party(who.clone());
            let _turn = asker.turn_to_review().await;
            let spec = SubjectAccessReviewSpec { user: username, uid, groups, extra, ..question };
            match self.review(SubjectAccessReview { spec, ..Default::default() }).await?.status {
                Some(status) if status.allowed => Ok(()),
                _ => Err(Status::forbidden(refusal(&who))),
            }
        };
        self.allowed.get(Digest::of(&[&key]), Box::pin(asking)).await
    }

    async fn review<K>(&self, review: K) -> Result<K, Status>
    where
        K: kube::Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
    {
        let reviews = Api::<K>::all(self.client.clone());
        let failed = |why: String| {
            let kind = K::kind(&());
            Status::unavailable(format!(
                "the cluster gave no {kind}, which needs the role system:auth-delegator: {why}"
            ))
        };
        let outcome = timeout(CALL_TIMEOUT, reviews.create(&PostParams::default(), &review)).await;
        outcome.map_err(|late| failed(late.to_string()))?.map_err(|error| failed(error.to_string()))
    }

    /// The cluster leaves it to an aggregated server to keep objects out of namespaces that are gone or going.
    pub async fn check_is_active(&self, namespace: &str) -> Result<(), Status> {
        let asking = async {
            let namespaces = Api::<Namespace>::all(self.client.clone());
            let failed = |why: String| Status::unavailable(format!("cannot read the namespace: {why}"));
            let found = timeout(CALL_TIMEOUT, namespaces.get_opt(namespace)).await;
            match found.map_err(|late| failed(late.to_string()))? {
                Ok(Some(found)) if found.metadata.deletion_timestamp.is_none() => Ok(()),
                Ok(Some(_)) => {
                    let message = format!(
                        "unable to create new content in namespace {namespace} because it is being terminated"
                    );
                    let cause = json!({"reason": "NamespaceTerminating", "field": "metadata.namespace"});
                    Err(Status::forbidden(message).with_details(json!({"causes": [cause]})))
                }
                Ok(None) => Err(Status::new(
                    StatusCode::NOT_FOUND,
                    "NotFound",
                    format!("namespaces {namespace:?} not found"),
                )
                .with_details(json!({"name": namespace, "kind": "namespaces"}))),
                Err(kube::Error::Api(status)) if status.code == StatusCode::FORBIDDEN.as_u16() => {
                    self.namespace_warning.call_once(|| {
                        tracing::warn!(
                            "objects can be created in namespaces that do not exist, and deleting a namespace releases \
                             all of its tenant's sandboxes: allow `get namespaces`"
                        );
                    });
                    Ok(())
                }
                Err(error) => Err(failed(error.to_string())),
            }
        };
        self.active_namespaces.get(Digest::of(&[namespace.as_bytes()]), Box::pin(asking)).await
    }
}
