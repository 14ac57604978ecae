//! E2B's network settings, as a claim's `network` and `egress`.

use std::collections::BTreeMap;

use axum::body::Body;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use sandfleet_events::{
    ApiError, Destination, Egress, EgressHeader, EgressStatus, HeaderName, HostPattern, Network,
    OUTBOUND_LABEL, PoolId, SecretValue, TenantId, Worker,
};
use sandfleet_model::View;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::call::Call;
use super::failure::{Outcome, refuse_if};
use super::placeholders::{placeholder, with_stored_names};
use crate::http::request::read_json;
use crate::state::Freshness;

/// How many of a pool's workers are looked at, for a refusal that needs no wait.
const WORKERS_ASKED: u64 = 32;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct NetworkConfig {
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    allow_out: Vec<Destination>,
    deny_out: Vec<Destination>,
    pub allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    dns_servers: Option<IgnoredAny>,
    egress_proxy: Option<IgnoredAny>,
    pub mask_request_host: Option<String>,
    https_ports: Vec<u16>,
    rules: BTreeMap<HostPattern, Vec<Rule>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    transform: Transform,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Transform {
    headers: BTreeMap<String, SecretValue>,
}

/// Of two rules that set one header, the later wins.
fn headers_of(
    rules: BTreeMap<HostPattern, Vec<Rule>>,
    view: &View,
    tenant: &TenantId,
) -> Result<Vec<EgressHeader>, ApiError> {
    let mut headers = BTreeMap::new();
    for (host, rules) in rules {
        for (name, value) in rules.into_iter().flat_map(|rule| rule.transform.headers) {
            let name: HeaderName = name
                .parse()
                .map_err(|error: ApiError| ApiError::invalid(format!("network.rules: {}", error.message)))?;
            let place = (host.clone(), name.as_str().to_ascii_lowercase());
            headers.insert(
                place,
                EgressHeader::with_value(host.clone(), name, with_stored_names(&value, view, tenant)),
            );
        }
    }
    Ok(headers.into_values().collect())
}

/// A sandbox's `network.rules`. No reply has a value, though E2B's do.
pub(super) fn shown_rules(egress: &Egress) -> Value {
    let mut rules = Map::new();
    for EgressHeader { host, header, secret, prefix, .. } in &egress.headers {
        let value = secret
            .as_ref()
            .map_or_else(|| "<redacted>".to_owned(), |name| format!("{prefix}{}", placeholder(name)));
        let own = rules.entry(host.as_str()).or_insert_with(|| json!([{"transform": {"headers": {}}}]));
        own[0]["transform"]["headers"][header.as_str()] = value.into();
    }
    rules.into()
}

/// Whether the lists leave nothing to reach.
fn is_closed(egress: &Egress) -> bool {
    egress.allow.is_empty() && egress.allow_hosts.is_empty() && denies_everything(egress)
}

fn denies_everything(egress: &Egress) -> bool {
    egress.deny.iter().any(|range| range.prefix_length() == 0 && range.first().is_ipv4())
}

impl NetworkConfig {
    fn into_egress(self, view: &View, tenant: &TenantId) -> Result<Egress, ApiError> {
        for (is_asked, feature) in [
            (self.expose_localhost_ports == Some(false), "network.exposeLocalhostPorts: false"),
            (self.dns_servers.is_some(), "network.dnsServers"),
            (self.egress_proxy.is_some(), "network.egressProxy"),
            (!self.https_ports.is_empty(), "network.httpsPorts"),
        ] {
            refuse_if(is_asked, feature, "leave it out")?;
        }
        let mut egress = Egress::from_lists(self.allow_out, self.deny_out);
        if self.allow_internet_access == Some(false) && !denies_everything(&egress) {
            egress.deny.push("0.0.0.0/0".parse()?);
        }
        if !egress.allow_hosts.is_empty() && !denies_everything(&egress) {
            return Err(ApiError::invalid(
                "network.allowOut: has a domain, and all else would stay open: put 0.0.0.0/0 (ALL_TRAFFIC) in denyOut",
            ));
        }
        egress.headers = headers_of(self.rules, view, tenant)?;
        Ok(egress)
    }

    /// Older SDKs ask for the internet in every call, so an operator with none to give may `allow_offline`.
    pub fn for_claim(self, view: &View, call: &Call) -> Result<(Network, Option<Egress>), ApiError> {
        let wants_none = self.allow_internet_access == Some(false);
        let egress = self.into_egress(view, &call.tenant)?;
        if is_closed(&egress) {
            // With a network that is merely denied, `update_network` can open it later.
            let may_open = !wants_none && matches!(offers_outbound(view)?, Offer::Yes);
            return Ok(if may_open { (Network::Outbound, Some(egress)) } else { (Network::None, None) });
        }
        match (offers_outbound(view)?, egress.is_empty()) {
            (Offer::No | Offer::NoneSoFar, true) if call.adapter().allow_offline => Ok((Network::None, None)),
            // Placement finds a worker, or says that there is none.
            (Offer::Yes | Offer::Maybe | Offer::NoneSoFar, _) => Ok((Network::Outbound, Some(egress))),
            (Offer::No, true) => Err(ApiError::invalid(
                "allow_internet_access: no worker of pool default offers the internet. Pass \
                 allow_internet_access=False, or have the operator install slirp4netns on a worker, or set \
                 e2b.allow_offline",
            )),
            (Offer::No, false) => Err(ApiError::invalid(
                "network.allowOut, denyOut and rules need the network `outbound`, which no worker of pool default \
                 offers: leave them out, or see docs/network.md",
            )),
        }
    }
}

/// Whether the pool can give a sandbox the network `outbound`.
enum Offer {
    Yes,
    /// The pool has yet to get its first worker.
    Maybe,
    /// None of the workers that were asked does, but the pool has more, or is scaled.
    NoneSoFar,
    No,
}

fn offers_outbound(view: &View) -> Result<Offer, ApiError> {
    let mut page = view.list_workers(Some(&PoolId::default()), Some(WORKERS_ASKED), None)?;
    page.items.retain(|worker| !worker.status.lost && worker.status.instance.is_some());
    let offers = |worker: &Worker| {
        worker.labels.get(OUTBOUND_LABEL).or(worker.status.labels.get(OUTBOUND_LABEL)) == Some("true")
    };
    if page.items.iter().any(offers) {
        return Ok(Offer::Yes);
    }
    if page.items.is_empty() {
        return Ok(Offer::Maybe);
    }
    let is_scaled = view.pool(&PoolId::default()).is_ok_and(|pool| !pool.settings.groups.is_empty());
    Ok(if is_scaled || page.next_page_token.is_some() { Offer::NoneSoFar } else { Offer::No })
}

/// Replaces everything. E2B has no answer for a change that is under way, so its SDKs are told to try again.
pub(super) async fn update(call: &Call, id: &str, body: Body) -> Outcome {
    call.may(Method::POST, "sandboxes")?;
    let config = read_json::<NetworkConfig>(body).await?;
    refuse_if(
        config.allow_public_traffic.is_some() || config.mask_request_host.is_some(),
        "changing allowPublicTraffic or maskRequestHost",
        "give it when you create the sandbox",
    )?;
    let sandbox = call.live(id).await?;
    let egress = config.into_egress(call.api().read(Freshness::Stale).await?, &call.tenant)?;
    if sandbox.spec().network != Network::Outbound {
        refuse_if(
            !is_closed(&egress),
            "opening the network of a sandbox that was created without one",
            "create it with 0.0.0.0/0 in network.denyOut, in place of allow_internet_access=False",
        )?;
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let path = format!("sandboxes/{}/egress", sandbox.key.id);
    match call.native::<EgressStatus>(Method::PUT, &path, &egress).await {
        Ok(status) if status.confirmed => Ok(StatusCode::NO_CONTENT.into_response()),
        Ok(_) => {
            Err(ApiError::unavailable("the sandbox's worker has not confirmed the change yet: try again")
                .into())
        }
        Err(error) => Err(call.live(id).await.err().unwrap_or(error).into()),
    }
}
