//! A claim that names regions is offered to one after another. It moves on only when the one before has said no
//! for good, so that it can never run in two.

use axum::http::StatusCode;
use sandfleet_events::{ApiError, Claim, Encoding, ErrorCode, MAX_REGIONS, RegionId, Sandbox};

use super::answer::claim_status;
use super::forwarding::{self, ForwardError};
use super::region_request::{RegionRequest, read_answer};
use super::request::Query;
use crate::api::IfFull;
use crate::errors::{in_region, region_unreachable};
use crate::state::Api;

pub(super) struct Offer<'a> {
    pub api: &'a Api,
    pub query: &'a Query,
    pub region_request: RegionRequest,
    pub claim: Claim,
}

impl Offer<'_> {
    pub async fn make(mut self, regions: &[RegionId]) -> Result<(StatusCode, Sandbox), ApiError> {
        self.check(regions)?;
        let mut body = self.claim.clone();
        // These two travel in the query string.
        body.wait = None;
        body.timeout = None;
        self.region_request.body = Encoding::Json.encode(&body).into();
        let mut full = None;
        let mut declining = None;
        let mut skipped = Vec::new();
        for region in regions {
            // Even a region that cannot be reached now may have taken an earlier try with this id.
            let may_skip = self.claim.id.is_none();
            match self.to(region, IfFull::Spill).await {
                Ok(answer) => return Ok(answer),
                Err(ForwardError::Sent(refusal)) if refusal.code == ErrorCode::Spilled => {
                    full = full.or(Some(region))
                }
                Err(ForwardError::Sent(refusal)) if refusal.code == ErrorCode::Declined => {
                    declining = declining.or(Some(region))
                }
                Err(ForwardError::NotSent(error)) if may_skip => skipped.push(error.message),
                Err(ForwardError::NotSent(ApiError { code, message, .. })) => {
                    let message = format!("{message}. Only a claim without an id skips such a region");
                    return Err(ApiError::new(code, message));
                }
                Err(miss) => return Err(miss.into()),
            }
        }
        // Each region repeats its answer, so every try with this id ends up in the same one.
        Ok(self
            .to(full.or(declining).ok_or_else(|| region_unreachable(skipped.join(". ")))?, IfFull::Wait)
            .await?)
    }

    fn check(&self, regions: &[RegionId]) -> Result<(), ApiError> {
        self.claim.clone().validate()?;
        let known = self.api.region_names();
        let is_repeated = |(position, region): (usize, &RegionId)| regions[..position].contains(region);
        let refusal = if !(1..=MAX_REGIONS).contains(&regions.len()) {
            format!("name 1 to {MAX_REGIONS}, or leave it out")
        } else if let Some(region) = regions.iter().find(|region| !known.contains(region)) {
            format!("no region {region} is known here: see `sandfleet region list`")
        } else if regions.iter().enumerate().any(is_repeated) {
            "name each region once".to_owned()
        } else {
            return Ok(());
        };
        Err(ApiError::invalid(format!("regions: {refusal}")))
    }

    async fn to(&self, region: &RegionId, if_full: IfFull) -> Result<(StatusCode, Sandbox), ForwardError> {
        let answer = if *region == self.api.region {
            let claiming =
                self.api.claim(&self.query.caller, self.query.acting_tenant(), self.claim.clone(), if_full);
            claiming.await.map(|(progress, sandbox)| (claim_status(progress), sandbox))
        } else {
            self.api.regions.servers_of(region).map_err(ForwardError::NotSent)?;
            if self.claim.id.is_none() && !self.api.regions.has_leader(region) {
                return Err(ForwardError::NotSent(region_unreachable(format!(
                    "region {region} has no leader"
                ))));
            }
            let request = self
                .region_request
                .with("spill", if_full == IfFull::Spill)
                .to(region)
                .map_err(ForwardError::Sent)?;
            read_answer(forwarding::to_region(self.api, region, request).await?).await
        };
        let (status, mut sandbox): (_, Sandbox) =
            answer.map_err(|refusal| ForwardError::Sent(in_region(region, refusal)))?;
        sandbox.region = Some(region.clone());
        Ok((status, sandbox))
    }
}
