//! Who a caller is, what it may do, and with which credential the fleet is then called.

mod action;
mod cluster;
mod front_proxy;
mod peer;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, Method, StatusCode};
use k8s_openapi::api::authentication::v1::UserInfo;
use sandfleet_events::{Digest, ErrorCode, Page, Role, Tenant, TenantId, Token, TokenId, excerpt};
use serde::de::IgnoredAny;
use serde_json::json;

pub use action::{Action, Verb};
pub use cluster::Cluster;
pub use peer::Peer;

use crate::cache::Cache;
use crate::fleet::{Credential, Fleet, Servers};
use crate::kind::Kind;
use crate::status::Status;

/// The fleet checks a token of its own again with each call, so there a revocation holds at once.
const CALLER_LIFETIME: Duration = Duration::from_secs(10);
const TENANT_LIFETIME: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub enum Caller {
    /// A user of the cluster, for whom the adapter's own token acts.
    User {
        user: Arc<UserInfo>,
        is_proxied: bool,
    },
    Token(Arc<Token>, Credential),
}

/// A caller's reach, once an action is allowed.
pub enum Reach {
    Fleet(Fleet),
    /// The namespace is the cluster's own business, and has no objects here.
    Nothing(Status),
}

pub struct Access {
    servers: Arc<Servers>,
    /// With the adapter's own token.
    cluster: Option<(Cluster, Credential)>,
    callers: Cache<Caller>,
    tenants: Cache<()>,
}

impl Caller {
    /// Whose share its connections, and its requests that name no namespace, count against.
    pub fn party(&self) -> String {
        match self {
            Self::User { user, .. } => {
                format!("user {}", excerpt(user.username.as_deref().unwrap_or_default()))
            }
            Self::Token(token, _) => match &token.tenant {
                Some(tenant) => format!("namespace {tenant}"),
                None => format!("token {}", token.id),
            },
        }
    }
}

impl Access {
    pub fn new(servers: Arc<Servers>, cluster: Option<(Cluster, Credential)>) -> Self {
        Self { servers, cluster, callers: Cache::new(CALLER_LIFETIME), tenants: Cache::new(TENANT_LIFETIME) }
    }

    pub fn cluster(&self) -> Option<&Cluster> {
        self.cluster.as_ref().map(|(cluster, _)| cluster)
    }

    pub async fn authenticate(&self, peer: &Peer, headers: &HeaderMap) -> Result<Caller, Status> {
        let front_proxy =
            self.cluster().and_then(Cluster::front_proxy).filter(|front_proxy| peer.is(front_proxy));
        if let Some(user) = front_proxy.and_then(|front_proxy| front_proxy.user_in(headers)) {
            return Ok(Caller::User { user: Arc::new(user), is_proxied: true });
        }
        let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.trim().split_once(' '));
        let token =
            header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
        let Some((token, credential)) = token.and_then(|token| Some((token, Credential::of_caller(token)?)))
        else {
            return Err(Status::unauthorized(match headers.contains_key("x-remote-user") {
                true => {
                    "headers that name a user are believed only with the certificate of the cluster's front proxy"
                }
                false => "there is no credential: send a token as `Authorization: Bearer TOKEN`",
            }));
        };
        self.callers.get(credential.digest, Box::pin(self.owner_of(peer, token, credential))).await
    }

    /// Where a token's form shows whose it is, the other side never sees it.
    async fn owner_of(&self, peer: &Peer, token: &str, credential: Credential) -> Result<Caller, Status> {
        let _turn = peer.lookup.lock().await;
        let cluster = self.cluster().filter(|_| TokenId::in_secret(token).is_none());
        let is_json_web_token = token.starts_with("eyJ") && token.contains('.');
        if cluster.is_none() || !is_json_web_token {
            match Fleet::new(&self.servers, credential.clone(), None).get("whoami", &[]).await {
                Ok(token) => return Ok(Caller::Token(Arc::new(token), credential)),
                Err(error) if error.code == ErrorCode::Unauthenticated && cluster.is_some() => {}
                Err(error) => return Err(error.into()),
            }
        }
        let user = match cluster {
            Some(cluster) => cluster.user_of(token).await?,
            None => None,
        };
        user.map(|user| Caller::User { user: Arc::new(user), is_proxied: false }).ok_or_else(|| {
            Status::unauthorized("the token is neither the fleet's nor the cluster's, or has expired")
        })
    }

    pub async fn authorize(&self, caller: &Caller, action: Action<'_>) -> Result<Reach, Status> {
        let (credential, own_tenant) = match caller {
            Caller::User { user, .. } => {
                let (cluster, credential) = self.cluster_of_users()?;
                cluster.authorize(user, action).await?;
                (credential, None)
            }
            Caller::Token(token, credential) => {
                check_rights(token, action)?;
                (credential, token.tenant.clone())
            }
        };
        let tenant = match action.namespace.map(|name| (name, self.servers.namespaces.tenant_of(name))) {
            None => own_tenant,
            Some((_, Ok(tenant))) => Some(tenant),
            Some((name, Err(why))) => {
                let message = format!("namespace {} can have no sandboxes: {why}", excerpt(name));
                return Ok(Reach::Nothing(Status::forbidden(message)));
            }
        };
        let fleet = Fleet::new(&self.servers, credential.clone(), tenant);
        Ok(Reach::Fleet(if self.is_emptying(caller, action).await? { fleet.without_bare() } else { fleet }))
    }

    /// A cluster deletes all that a dying namespace lists, and waits until it lists nothing. The tenant's other
    /// sandboxes were never the cluster's, so they are left out.
    async fn is_emptying(&self, caller: &Caller, action: Action<'_>) -> Result<bool, Status> {
        let lists =
            action.kind == Kind::Sandbox && matches!(action.verb, Verb::List | Verb::DeleteCollection);
        let (Caller::User { .. }, Some(cluster), Some(namespace)) =
            (caller, self.cluster(), action.namespace.filter(|_| lists))
        else {
            return Ok(false);
        };
        match cluster.check_is_active(namespace).await {
            Err(status) if status.code == StatusCode::FORBIDDEN => Ok(true),
            Err(status) if status.code != StatusCode::NOT_FOUND => Err(status),
            _ => Ok(false),
        }
    }

    pub async fn authorize_metrics(&self, caller: &Caller) -> Result<(), Status> {
        match caller {
            Caller::User { user, .. } => self.cluster_of_users()?.0.authorize_path(user, "/metrics").await,
            Caller::Token(token, _)
                if matches!(token.role, Role::Admin | Role::Viewer) && token.tenant.is_none() =>
            {
                Ok(())
            }
            Caller::Token(..) => {
                Err(Status::forbidden("metrics need an admin's token, or a viewer's with no tenant"))
            }
        }
    }

    fn cluster_of_users(&self) -> Result<&(Cluster, Credential), Status> {
        self.cluster
            .as_ref()
            .ok_or_else(|| Status::unauthorized("there is no cluster whose user this could be"))
    }

    /// Makes sure that a cluster's namespace may get a new object, and that it is a tenant. A name that was never
    /// created has no limits, so its claims could fill a pool's queue.
    pub async fn prepare_to_create(
        &self,
        caller: &Caller,
        fleet: &Fleet,
        is_dry_run: bool,
    ) -> Result<(), Status> {
        let (Caller::User { .. }, Some(cluster), Some(tenant)) = (caller, self.cluster(), fleet.tenant())
        else {
            return Ok(());
        };
        cluster.check_is_active(tenant.as_str()).await?;
        if is_dry_run {
            return Ok(());
        }
        self.tenants
            .get(Digest::of(&[tenant.as_str().as_bytes()]), Box::pin(self.create_tenant(fleet, tenant)))
            .await
    }

    async fn create_tenant(&self, fleet: &Fleet, tenant: &TenantId) -> Result<(), Status> {
        let everywhere = Fleet::new(&self.servers, fleet.credential().clone(), None);
        let path = format!("tenants/{tenant}");
        match everywhere.get::<IgnoredAny>(&path, &[]).await {
            Err(error) if error.code == ErrorCode::NotFound => {
                everywhere.call::<IgnoredAny>(Method::PUT, &path, &[], &json!({})).await?
            }
            found => found?,
        };
        Ok(())
    }

    /// The namespaces that a token sees, for a `kubectl` with no cluster.
    pub async fn namespaces_of(&self, token: &Token, credential: &Credential) -> Result<Vec<String>, Status> {
        if let Some(tenant) = &token.tenant {
            return Ok(vec![tenant.to_string()]);
        }
        let fleet = Fleet::new(&self.servers, credential.clone(), None);
        let mut names = BTreeSet::from([TenantId::default()]);
        let mut page_token = String::new();
        loop {
            let page: Page<Tenant> = fleet.get("tenants", &[("page_token", page_token.as_str())]).await?;
            names.extend(page.items.into_iter().map(|tenant| tenant.id));
            let Some(next) = page.next_page_token else { break };
            page_token = next;
        }
        Ok(names.iter().filter(|tenant| fleet.shows(tenant)).map(ToString::to_string).collect())
    }
}

/// The fleet checks again. This is for dry runs and shared watches, which it does not see.
fn check_rights(token: &Token, action: Action<'_>) -> Result<(), Status> {
    let has_role = match token.role {
        Role::Admin | Role::Tenant => true,
        Role::Viewer => action.verb.is_read(),
        _ => false,
    };
    let other_tenant =
        token.tenant.as_ref().filter(|own| action.namespace.is_some_and(|name| own.as_str() != name));
    let why = match other_tenant {
        Some(own) => format!("it is for namespace {own}"),
        None if !has_role => format!("its role is {}", token.role),
        None => return Ok(()),
    };
    Err(Status::forbidden(format!("{}: {why}", action.refusal(&format!("token {}", token.id)))))
}
