//! What a manifest's `image` stands for, and the template that keeps a warm pool's sandboxes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sandfleet_events::{
    Ability, ApiError, BASE_IMAGE, Claim, Digest, Image, Labels, Layer, ManifestClaim, ManifestKey,
    ManifestKind, Network, PinNeeds, PoolId, Template, TemplateKey, TemplateSettings, TenantId, Uid,
    ValidClaim, WarmCounts, WarmRequest, Worker,
};
use sandfleet_model::{Caller, Control, ManifestAction, ManifestRequest};

use super::uploads::Incoming;
use crate::state::{Api, Hold, Pull, Pulled};

const MAX_PULL_TIMEOUT: Duration = Duration::from_mins(1);
const WARM_PULL_TIMEOUT: Duration = Duration::from_secs(5);
const WORKERS_ASKED: u64 = 64;
/// Names the driver that a sandbox with no template gets.
const DRIVER_LABEL: &str = "sandfleet/driver";
/// A tar file with no entry, which is 1,024 zeros, in gzip.
const EMPTY_LAYER: &[u8] =
    b"\x1f\x8b\x08\0\0\0\0\0\x02\x03\x63\x60\x18\x05\xa3\x60\x14\x8c\x54\0\0\x2e\xaf\xb5\xef\0\x04\0\0";

/// The `source` of a warm pool's template. The copy of a template must not pass for a pulled image once that template
/// is deleted, or it would stay in use, and without its driver.
fn source_of(image: &str, is_template: bool) -> String {
    if is_template { format!("template {image}") } else { image.to_owned() }
}

impl Api {
    /// The template that `image` names, if any. Kubernetes' tools add `:latest` to an image that has no tag.
    ///
    /// As in a tenant's build, no driver that shares the host's kernel may be chosen. That holds for an admin's token
    /// too, since one acts for all of a cluster's users.
    pub fn template_for(
        &self,
        tenant: &TenantId,
        image: &str,
        needs: PinNeeds,
    ) -> Result<Option<Arc<Template>>, ApiError> {
        let find = |name: &str| self.view.template(tenant, &name.parse().ok()?).ok();
        let template = find(image).or_else(|| find(image.strip_suffix(":latest")?));
        let own = template.as_ref().and_then(|template| template.settings.driver);
        match needs.driver.filter(|&driver| !driver.has_own_kernel() && own != Some(driver)) {
            Some(driver) => Err(ApiError::invalid(format!(
                "driver: {driver} shares its worker's kernel, so only an admin's template may choose it: leave it out"
            ))),
            None => Ok(template),
        }
    }

    /// Keep the pull until the claim is committed. A dry run pulls nothing.
    pub async fn claim_for_manifest(
        &self,
        caller: &Caller,
        tenant: &TenantId,
        wanted: ManifestClaim,
        is_dry_run: bool,
    ) -> Result<(ValidClaim, Option<Arc<Pulled>>), ApiError> {
        let ManifestClaim { mut claim, image, needs, warm_pool, pull_timeout } = wanted;
        let template = self.template_for(tenant, &image, needs)?;
        let warm = warm_pool.and_then(|id| {
            let key = ManifestKey { tenant: tenant.clone(), kind: ManifestKind::WarmPool, id };
            let name = key.warm_template(self.view.manifest(&key)?.uid());
            self.view
                .template(tenant, &name)
                .ok()
                .filter(|warm| warm.source == source_of(&image, template.is_some()))
        });
        claim.id = None;
        claim.template = template.as_ref().map(|template| template.name.clone());
        claim.image = (template.is_none() && image != BASE_IMAGE).then_some(image);
        if let Some(driver) =
            needs.driver.filter(|_| template.is_none() && claim.image.is_none() && warm.is_none())
        {
            let wanted = Labels::new([(DRIVER_LABEL, driver.to_string())])?;
            claim.selector = Some(claim.selector.take().unwrap_or_default().overlaid_with(&wanted));
        }
        if claim.network.is_none() && self.may_give_outbound(&claim) {
            claim.network = Some(Network::Outbound);
        }
        let mut claim = claim.validate()?;
        let mut pulled = None;
        match (template, warm) {
            // With a pin of its own, it boots as a warm sandbox has, and leaves the build's checkpoint alone.
            (Some(template), Some(warm)) if template.build.is_some() && template.image == warm.image => {
                claim.start_from(template.pin(), template.settings.size())?;
            }
            (Some(_), _) => {}
            (None, Some(warm)) => {
                let mut plain = Arc::unwrap_or_clone(warm);
                plain.settings = TemplateSettings::default();
                claim.pin_to(plain.pin());
            }
            (None, None) if is_dry_run && claim.spec.image.is_some() => {
                let key = TemplateKey { name: BASE_IMAGE.parse()?, tenant: None };
                let any = Template::new(
                    key,
                    Digest::default(),
                    &Image::default(),
                    String::new(),
                    crate::clock::now(),
                );
                claim.pin_to(any.pin());
            }
            (None, None) => {
                let timeout = pull_timeout.unwrap_or_default().min(MAX_PULL_TIMEOUT);
                pulled = Box::pin(self.pin_image(caller, tenant, &mut claim, timeout)).await?;
            }
        }
        Ok((claim, pulled))
    }

    /// False only if the pool has workers, and none of those that are asked offers it.
    fn may_give_outbound(&self, claim: &Claim) -> bool {
        let pool = claim.pool.clone().unwrap_or_default();
        let ask = |count| {
            self.view.list_workers(Some(&pool), Some(count), None).map(|page| page.items).unwrap_or_default()
        };
        let is_known = |worker: &Worker| !worker.status.lost && worker.status.instance.is_some();
        let offers =
            |worker: &Worker| Ability::Outbound.is_among(&worker.status.labels.overlaid_with(&worker.labels));
        ask(1).iter().any(offers) || {
            let workers: Vec<_> = ask(WORKERS_ASKED).into_iter().filter(is_known).collect();
            workers.is_empty() || workers.iter().any(offers)
        }
    }

    /// Logs nothing if the pool's template is as it should be. With no request, the pool keeps none.
    pub async fn keep_warm(
        &self,
        caller: &Caller,
        key: ManifestKey,
        uid: Uid,
        wanted: Option<WarmRequest>,
    ) -> Result<WarmCounts, ApiError> {
        let fleet = self.fleet(caller).await?;
        let own = TemplateKey { name: key.warm_template(uid), tenant: Some(key.tenant.clone()) };
        let present = self.view.template_at(&own).ok();
        let save = async |template: Option<Box<Template>>| {
            let action = ManifestAction::KeepWarm { uid, template };
            fleet.control(Control::Manifest(Box::new(ManifestRequest { key: key.clone(), action }))).await
        };
        let Some(wanted) = wanted else {
            if present.is_some() {
                save(None).await?;
            }
            return Ok(WarmCounts::default());
        };
        let source = self.template_for(&key.tenant, &wanted.image, wanted.needs)?;
        let (mut _pulled, mut _holds) = (None, Vec::new());
        let new = |digest, image: &Image| {
            Template::new(own.clone(), digest, image, String::new(), crate::clock::now())
        };
        let mut template = match (&source, present.as_ref().filter(|present| present.source == wanted.image))
        {
            (Some(source), _) => (**source).clone(),
            (None, Some(present)) => {
                let mut template = (**present).clone();
                template.settings = TemplateSettings::default();
                template
            }
            (None, None) if wanted.image == BASE_IMAGE => {
                let (image, holds) = self.store_base_image().await?;
                let template = new(holds[0].digest, &image);
                _holds = holds;
                template
            }
            (None, None) => {
                let pulled = self.pull_for_pool(caller, &key.tenant, &wanted).await?;
                let template = new(pulled.digest, &pulled.image);
                _pulled = Some(pulled);
                template
            }
        };
        let mut settings = wanted.settings_over(template.settings.clone());
        let pin = wanted.needs.narrow(template.pin())?;
        settings.driver = pin.driver;
        settings.disk_mib = pin.disk_mib;
        template.set(settings);
        if template.checkpoint.is_some() {
            return Err(ApiError::invalid(format!(
                "template {} starts from a checkpoint, so its claims restore that, and none is kept warm",
                wanted.image
            )));
        }
        template.name = own.name.clone();
        template.tenant = own.tenant.clone();
        template.build = None;
        template.source = source_of(&wanted.image, source.is_some());
        template.created_at = present.as_ref().map_or_else(crate::clock::now, |present| present.created_at);
        if present.as_deref() != Some(&template) {
            let _alone = self.blobs.editing.lock().await;
            if source.is_some_and(|source| !self.view.template_at(&source.key()).is_ok_and(|it| it == source))
            {
                return Err(ApiError::conflict("its template has just changed: try again"));
            }
            save(Some(Box::new(template))).await?;
        }
        self.count_warm(caller, wanted.pool, &own).await
    }

    async fn count_warm(
        &self,
        caller: &Caller,
        pool: PoolId,
        key: &TemplateKey,
    ) -> Result<WarmCounts, ApiError> {
        if self.view.pool(&pool).is_err() {
            return Ok(WarmCounts::default());
        }
        let plan = self.fleet(caller).await?.plan(pool).await?;
        let own = plan.warm.iter().find(|warm| warm.template == key.name && warm.tenant == key.tenant);
        Ok(own.map(|warm| WarmCounts { placed: warm.placed, ready: warm.ready }).unwrap_or_default())
    }

    async fn pull_for_pool(
        &self,
        caller: &Caller,
        tenant: &TenantId,
        wanted: &WarmRequest,
    ) -> Result<Arc<Pulled>, ApiError> {
        let pull = Pull {
            // As a manifest's claim does, it heeds `reject_claims`.
            caller: Caller { is_admin: false, ..caller.clone() },
            tenant: tenant.clone(),
            reference: wanted.image.clone(),
            login: None,
            pool: wanted.pool.clone(),
            selector: Labels::default(),
            egress: None,
            refresh: false,
        };
        let pulling = tokio::time::timeout(WARM_PULL_TIMEOUT, Box::pin(self.pull(pull, |_| {})));
        let under_way =
            || ApiError::new(sandfleet_events::ErrorCode::Pulling, format!("pulling {}", wanted.image));
        pulling.await.unwrap_or_else(|_| Err(under_way()))
    }

    /// Only a template can be kept warm, so this is one that adds nothing to the worker's own files.
    async fn store_base_image(&self) -> Result<(Image, Vec<Hold>), ApiError> {
        let mut layer = Layer::new(Digest::of(&[EMPTY_LAYER]), EMPTY_LAYER.len() as u64);
        layer.is_snapshot = true;
        let hold = self.blobs.hold(layer.digest).await;
        if self.blob_size(&hold).await? != Some(layer.bytes) {
            let body = futures::stream::iter([Ok::<_, Infallible>(Bytes::from_static(EMPTY_LAYER))]);
            self.store_blob(&hold, Incoming { bytes: layer.bytes, tenant: None, body }).await?;
        }
        let mut image = Image::default();
        image.is_on_host = true;
        image.layers.push(layer);
        let holds = self.store_image(&image).await?;
        Ok((image, holds))
    }
}
