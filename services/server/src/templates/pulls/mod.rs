//! Pulls the images that tenants name. No server calls a registry: the leader starts a sandbox of that tenant, and
//! stores what the `puller` in it sends.
//!
//! A pull is not in the log. Its sandbox and uploads are, and end by themselves, so a new leader just pulls again.

mod puller;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use sandfleet_events::{
    ApiError, ErrorCode, Image, Layer, RegistryLogin, SandboxKey, Template, TemplateKey, TenantId,
    ValidClaim, excerpt,
};
use sandfleet_images::puller::{Found, Order};
use sandfleet_images::{Hashing, Reference};
use sandfleet_model::Caller;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use super::manifests::{Manifest, check_image};
use super::uploads::Incoming;
use crate::state::{Api, Hold, Pull, PullKey, PullOwner, PullProgress, Pulled};
use puller::Puller;

const PULL_TIMEOUT: Duration = Duration::from_hours(1);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);

/// Runs for one term. The pulls under way end with it.
pub(super) async fn keep_pulling(api: &Arc<Api>) -> Infallible {
    let mut pulls = JoinSet::new();
    loop {
        for (key, pull) in api.pulls.take_unstarted() {
            let api = Arc::clone(api);
            let span = tracing::info_span!("pull", tenant = %pull.tenant, image = pull.reference);
            pulls.spawn(async move { api.pulls.end(&key, api.pull_now(&key, &pull).await) }.instrument(span));
        }
        api.pulls.forget_expired();
        tokio::select! {
            () = api.pulls.wanted.notified() => {}
            Some(_) = pulls.join_next() => {}
            () = sleep(EXPIRY_INTERVAL) => {}
        }
    }
}

/// A private registry's authority, as the server's operator has named it. The file may also hold a key, which no
/// sandbox must get.
fn own_authorities() -> Vec<Vec<u8>> {
    let file =
        std::env::var_os("SSL_CERT_FILE").and_then(|file| std::fs::read(file).ok()).unwrap_or_default();
    CertificateDer::pem_slice_iter(&file).flatten().map(|certificate| certificate.to_vec()).collect()
}

fn parse(reference: &str) -> Result<Reference, ApiError> {
    reference.parse().map_err(|why| ApiError::invalid(format!("cannot pull {}: {why:#}", excerpt(reference))))
}

impl Api {
    /// On the leader. The pull goes on if its caller gives up. `report` is told how far it has got.
    pub async fn pull(&self, mut pull: Pull, report: impl Fn(&str)) -> Result<Arc<Pulled>, ApiError> {
        pull.reference = parse(&pull.reference)?.to_string();
        pull.login.iter().try_for_each(RegistryLogin::check)?;
        let mut role = self.role();
        self.fleet(&pull.caller).await?;
        let owner =
            PullOwner { tenant: pull.tenant.clone(), last_deletion: self.view.last_deletion(&pull.tenant) };
        let mut progress = self.pulls.join(owner, pull)?;
        let stepped_down = || ApiError::no_leader("the leader changed during the pull: try again");
        loop {
            let latest = progress.borrow_and_update().clone();
            match latest {
                PullProgress::Ended(outcome) => return outcome,
                PullProgress::UnderWay(line) => report(&line),
            }
            tokio::select! {
                changed = progress.changed() => changed.map_err(|_| stepped_down())?,
                _ = role.changed() => self.fleet(&Caller::default()).await.map(drop)?,
            }
        }
    }

    /// Pins the `image` that a claim names, if any. Keep the answer until the claim is committed.
    pub async fn pin_image(
        &self,
        caller: &Caller,
        tenant: &TenantId,
        claim: &mut ValidClaim,
        patience: Duration,
    ) -> Result<Option<Arc<Pulled>>, ApiError> {
        let Some(reference) = claim.spec.image.clone() else { return Ok(None) };
        let key = claim.id.clone().map(|id| SandboxKey { tenant: tenant.clone(), id });
        // A repeat goes by the image that the first claim got.
        if key.is_some_and(|key| self.view.sandbox(&key).is_ok_and(|sandbox| sandbox.holds_its_id())) {
            return Ok(None);
        }
        if self.view.revision() < 2 {
            return Err(ApiError::conflict(
                "image: the log has none at revision 1: finish the upgrade first",
            ));
        }
        let pull = Pull {
            caller: caller.clone(),
            tenant: tenant.clone(),
            reference,
            login: claim.image_login.take(),
            pool: claim.spec.pool.clone(),
            selector: claim.spec.selector.clone(),
            egress: None,
            refresh: false,
        };
        let latest = std::sync::Mutex::new(String::new());
        let report = |line: &str| line.clone_into(&mut latest.lock().expect("a panic ends the process"));
        let pulled = timeout(patience, self.pull(pull, report)).await.unwrap_or_else(|_| {
            let latest = latest.lock().expect("a panic ends the process");
            let message =
                format!("{latest}. That goes on: send the claim again, or give it a longer timeout");
            Err(ApiError::new(ErrorCode::Pulling, message))
        });
        let pulled =
            pulled.map_err(|error| ApiError::new(error.code, format!("image: {}", error.message)))?;
        // The image gets what a template of it would have by default.
        let key = TemplateKey { name: "image".parse()?, tenant: None };
        claim.pin_to(
            Template::new(key, pulled.digest, &pulled.image, String::new(), crate::clock::now()).pin(),
        );
        Ok(Some(pulled))
    }

    async fn pull_now(&self, key: &PullKey, pull: &Pull) -> Result<Pulled, ApiError> {
        let reference = &pull.reference;
        let report = |what: &str| self.pulls.report(key, format!("pulling {reference}: {what}"));
        let pulling = async {
            let sandbox = puller::claim(self, pull).await?;
            let working = async {
                let mut puller = Puller::connect(self, &sandbox, report).await?;
                tokio::select! {
                    pulled = self.store_from(&mut puller, &key.owner, pull, report) => pulled,
                    never = puller::keep_renewing(self, &pull.caller, &sandbox) => match never {},
                }
            };
            let outcome = timeout(PULL_TIMEOUT, working).await;
            // If this fails, the puller has lost its connection, and exits.
            let _ = self.release(&pull.caller, sandbox).await;
            outcome
                .map_err(|_| ApiError::invalid("it took over an hour: use a nearer registry, or a mirror"))?
        };
        let pulled: Result<Pulled, ApiError> = pulling.await;
        pulled
            .map_err(|error| ApiError::new(error.code, format!("cannot pull {reference}: {}", error.message)))
    }

    async fn store_from(
        &self,
        puller: &mut Puller,
        owner: &PullOwner,
        pull: &Pull,
        report: impl Fn(&str),
    ) -> Result<Pulled, ApiError> {
        let order = Order {
            reference: pull.reference.clone(),
            mirror: self.blobs.config()?.limits.mirrors.get(&parse(&pull.reference)?.host).cloned(),
            login: pull.login.clone(),
            authorities: own_authorities(),
        };
        let Found { image, name } = puller.find(&order).await?;
        check_pulled(&image)?;
        let mut holds = Vec::new();
        for (number, &layer) in (1..).zip(&image.layers) {
            let hold = self.blobs.hold(layer.digest).await;
            let is_stored = self.blob_size(&hold).await? == Some(layer.bytes);
            if !is_stored || !self.pulls.has_shown(owner, layer.digest) {
                report(&format!(
                    "layer {number} of {}, {} MiB",
                    image.layers.len(),
                    layer.bytes.div_ceil(1 << 20)
                ));
                self.download(puller, &hold, layer, (!is_stored).then_some(&pull.tenant)).await?;
                self.pulls.note_shown(owner, layer.digest);
            }
            holds.push(hold);
        }
        let manifest = Manifest::of(&image)?;
        let hold = self.blobs.hold(manifest.digest).await;
        self.renew_seal(&hold, |_| {}).await?;
        self.store_manifest(manifest, Some(&pull.tenant)).await?;
        let digest = hold.digest;
        holds.push(hold);
        Ok(Pulled { digest, image, name, _holds: holds })
    }

    /// A layer that the region has is read all the same, since to know its digest is no right to it.
    async fn download(
        &self,
        puller: &mut Puller,
        hold: &Hold,
        layer: Layer,
        stored_for: Option<&TenantId>,
    ) -> Result<(), ApiError> {
        let mut body = Box::pin(puller.layer(layer).await?);
        if stored_for.is_some() {
            return self.store_blob(hold, Incoming { bytes: layer.bytes, tenant: stored_for, body }).await;
        }
        let mut sum = Hashing::new(std::io::sink());
        while let Some(piece) = body.try_next().await? {
            std::io::Write::write_all(&mut sum, &piece).expect("a sink takes all");
        }
        match sum.digest() == layer.digest {
            true => Ok(()),
            false => Err(ApiError::invalid(format!("layer {:.12} does not have its digest", layer.digest))),
        }
    }
}

fn check_pulled(image: &Image) -> Result<(), ApiError> {
    if image.is_on_host || image.layers.iter().any(|layer| layer.is_snapshot) {
        return Err(ApiError::invalid("its sandbox sent no image of a registry: leave that sandbox alone"));
    }
    check_image(image)
}
