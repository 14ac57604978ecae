//! E2B's network settings, as a claim's `network` and `egress`.

use axum::body::Body;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use sandfleet_events::{AddressRange, ApiError, Egress, Network, OUTBOUND_LABEL, PoolId, Worker};
use sandfleet_model::View;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::call::Call;
use super::failure::{Outcome, refuse_if};
use crate::http::request::read_json;

/// How many of a pool's workers are looked at, for a refusal that needs no wait.
const WORKERS_ASKED: u64 = 32;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct NetworkConfig {
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    allow_out: Vec<AddressRange>,
    deny_out: Vec<AddressRange>,
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    dns_servers: Option<IgnoredAny>,
    egress_proxy: Option<IgnoredAny>,
    mask_request_host: Option<IgnoredAny>,
    https_ports: Vec<u16>,
    rules: Map<String, Value>,
}

impl NetworkConfig {
    fn check(&self) -> Result<(), ApiError> {
        let with_token = "leave it out, and send the header e2b-traffic-access-token to reach a port";
        refuse_if(self.allow_public_traffic == Some(true), "network.allowPublicTraffic", with_token)?;
        for (is_asked, feature) in [
            (self.expose_localhost_ports == Some(false), "network.exposeLocalhostPorts: false"),
            (self.dns_servers.is_some(), "network.dnsServers"),
            (self.egress_proxy.is_some(), "network.egressProxy"),
            (self.mask_request_host.is_some(), "network.maskRequestHost"),
            (!self.https_ports.is_empty(), "network.httpsPorts"),
            (!self.rules.is_empty(), "network.rules"),
        ] {
            refuse_if(is_asked, feature, "leave it out")?;
        }
        Ok(())
    }

    /// None if the sandbox may reach nothing.
    fn into_egress(self) -> Result<Option<Egress>, ApiError> {
        self.check()?;
        let everything = "0.0.0.0/0".parse()?;
        let mut deny = self.deny_out;
        if self.allow_internet_access == Some(false) && !deny.contains(&everything) {
            deny.push(everything);
        }
        let is_closed = self.allow_out.is_empty() && deny.contains(&everything);
        Ok((!is_closed).then(|| Egress::new(self.allow_out, deny)))
    }

    /// Older SDKs ask for the internet in every call, so an operator with none to give may `allow_offline`.
    pub fn for_claim(self, view: &View, allow_offline: bool) -> Result<(Network, Option<Egress>), ApiError> {
        let Some(egress) = self.into_egress()? else { return Ok((Network::None, None)) };
        match (offers_outbound(view)?, egress.is_empty()) {
            (Offer::No | Offer::NoneSoFar, true) if allow_offline => Ok((Network::None, None)),
            // Placement finds a worker, or says that there is none.
            (Offer::Maybe | Offer::NoneSoFar, _) => Ok((Network::Outbound, Some(egress))),
            (Offer::No, true) => Err(ApiError::invalid(
                "allow_internet_access: no worker of pool default offers the internet. Pass \
                 allow_internet_access=False, or have the operator install slirp4netns on a worker, or set \
                 e2b.allow_offline",
            )),
            (Offer::No, false) => Err(ApiError::invalid(
                "network.allowOut and denyOut need the network `outbound`, which no worker of pool default \
                 offers: leave them out, or see docs/network.md",
            )),
        }
    }
}

/// Whether the pool can give a sandbox the network `outbound`.
enum Offer {
    /// A worker does, or the pool has yet to get its first.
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
    if page.items.is_empty() || page.items.iter().any(offers) {
        return Ok(Offer::Maybe);
    }
    let is_scaled = view.pool(&PoolId::default()).is_ok_and(|pool| !pool.settings.groups.is_empty());
    Ok(if is_scaled || page.next_page_token.is_some() { Offer::NoneSoFar } else { Offer::No })
}

/// An update can only confirm what the sandbox has.
pub(super) async fn update(call: &Call, id: &str, body: Body) -> Outcome {
    call.may(Method::POST, "sandboxes")?;
    let wanted = read_json::<NetworkConfig>(body).await?.into_egress()?;
    let spec = call.live(id).await?.show().spec;
    let present =
        (spec.network == Network::Outbound).then(|| spec.egress.as_deref().cloned().unwrap_or_default());
    refuse_if(wanted != present, "updating a sandbox's network", "give it when you create the sandbox")?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
