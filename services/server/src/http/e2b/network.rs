//! E2B's network settings, as a claim's `network` and `egress`.

use axum::body::Body;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use sandfleet_actors::View;
use sandfleet_events::{AddressRange, ApiError, Egress, Network, OUTBOUND_LABEL, PoolId, Worker};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::call::Call;
use super::failure::{Outcome, refuse_if};
use crate::http::request::read_json;

/// How many of a pool's workers stand for it.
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

    /// None if it may reach nothing.
    fn into_egress(self) -> Result<Option<Egress>, ApiError> {
        self.check()?;
        let (everything, mut deny) = ("0.0.0.0/0".parse()?, self.deny_out);
        if self.allow_internet_access == Some(false) && !deny.contains(&everything) {
            deny.push(everything);
        }
        let is_closed = self.allow_out.is_empty() && deny.contains(&everything);
        Ok((!is_closed).then(|| Egress::new(self.allow_out, deny)))
    }

    /// Older SDKs ask for the internet in every call, so only a list shows that the caller means it.
    pub fn for_claim(self, view: &View) -> Result<(Network, Option<Egress>), ApiError> {
        let Some(egress) = self.into_egress()? else { return Ok((Network::None, None)) };
        match (may_offer_outbound(view)?, egress.is_empty()) {
            (true, _) => Ok((Network::Outbound, Some(egress))),
            (false, true) => Ok((Network::None, None)),
            (false, false) => Err(ApiError::invalid(
                "network.allowOut and denyOut need the network `outbound`, which no worker of pool default \
                 offers: leave them out, or see docs/network.md",
            )),
        }
    }
}

/// A pool with no worker may yet get one that does.
fn may_offer_outbound(view: &View) -> Result<bool, ApiError> {
    let mut workers = view.list_workers(Some(&PoolId::default()), Some(WORKERS_ASKED), None)?.items;
    workers.retain(|worker| !worker.status.lost);
    let offers = |worker: &Worker| {
        worker.labels.get(OUTBOUND_LABEL).or(worker.status.labels.get(OUTBOUND_LABEL)) == Some("true")
    };
    Ok(workers.is_empty() || workers.iter().any(offers))
}

/// It can only confirm what the sandbox has.
pub(super) async fn update(call: &Call, id: &str, body: Body) -> Outcome {
    call.may(Method::POST, "sandboxes")?;
    let wanted = read_json::<NetworkConfig>(body).await?.into_egress()?;
    let spec = call.live(id).await?.show().spec;
    let present =
        (spec.network == Network::Outbound).then(|| spec.egress.as_deref().cloned().unwrap_or_default());
    refuse_if(wanted != present, "updating a sandbox's network", "give it when you create the sandbox")?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
