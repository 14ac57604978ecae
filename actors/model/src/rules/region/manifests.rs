//! The Region's rules for manifests. A sandbox's goes by its reserved id, so that many commit together, each with its
//! claim. The others are controls, since a warm pool's has a template.

use std::sync::Arc;

use sandfleet_events::{
    ApiError, ErrorCode, Image, ManifestData, ManifestKey, OperatorChange, PinNeeds, Template, TemplateKey,
    TemplateSettings, Uid, ValidClaim,
};

use super::state::RegionDecider;
use super::templates::save_template;
use crate::records::sandbox::Receipt;
use crate::rules::commands::actors::RegionCommand;
use crate::rules::commands::batch::Batch;
use crate::rules::commands::manifests::{ManifestAction, ManifestRequest, ManifestSave};
use crate::rules::commands::requests::{Action, Caller, Reply, Request};
use crate::rules::leases::refuse_past;
use crate::state::manifest_updates::ListedManifest;
use crate::state::manifests::bytes_of;
use crate::view::manifests::owner_of_manifest;

/// For one tenant, and then for the region. Every server and snapshot has them all.
const MAX_BYTES: [usize; 2] = [256 << 20, 2 << 30];
/// At a bound, a manifest may still grow by this much, so that its lease can be renewed.
const SLACK_BYTES: usize = 256;

fn no_such_manifest(key: &ManifestKey) -> ApiError {
    ApiError::not_found(format!("there is no {} {} with that uid: read it again", key.kind, key.id))
}

fn warm_key(key: &ManifestKey, uid: Uid) -> TemplateKey {
    TemplateKey { name: key.warm_template(uid), tenant: Some(key.tenant.clone()) }
}

impl RegionDecider {
    /// The receipt is a sandbox's if one was claimed or released, and otherwise has the version 0.
    pub(super) fn change_sandbox_manifest(&mut self, request: Box<ManifestRequest>, reply: Reply<Receipt>) {
        let sandbox = request.key.sandbox();
        if let Some(waiting) = self.reserved.get_mut(&sandbox) {
            return waiting.push(RegionCommand::Manifest(request, reply));
        }
        let claims = matches!(&request.action, ManifestAction::Save(save) if save.claim.is_some());
        if let Some(barrier) = self.barrier.as_mut().filter(|_| claims) {
            return barrier.claims.push(RegionCommand::Manifest(request, reply));
        }
        if let Err(error) = self.check_caller(&reply.caller) {
            return self.answer(reply, Err(error));
        }
        let ManifestRequest { key, mut action } = *request;
        // The sandbox goes first, so that none is ever left without its manifest. The caller then asks again.
        if let ManifestAction::Delete { uid } = action
            && self.shared.view.manifest(&key).is_some_and(|present| present.uid() == uid)
            && self.shared.view.live_sandbox_of(&key).is_some()
        {
            return self.route(Request { key: sandbox, action: Action::Release, reply });
        }
        let (claim, is_dry_run) = match &mut action {
            ManifestAction::Save(save) => (save.claim.take(), std::mem::take(&mut save.is_dry_run)),
            ManifestAction::Delete { .. } | ManifestAction::KeepWarm { .. } => (None, false),
        };
        let decided =
            self.decide_manifest(ManifestRequest { key: key.clone(), action }).and_then(|changes| {
                let claim =
                    claim.map(|(claim, needs)| self.check_claim_of(&key, claim, needs, &reply.caller));
                Ok((changes, claim.transpose()?))
            });
        let receipt = Receipt { key: sandbox.clone(), uid: Uid(0).into(), version: 0, is_new: !is_dry_run };
        let (changes, claim) = match decided {
            Ok(_) if is_dry_run => return self.answer(reply, Ok(receipt)),
            Ok(decided) => decided,
            Err(error) => return self.answer(reply, Err(error)),
        };
        let events = changes.into_iter().map(|change| change.asked_by(reply.caller.token.clone())).collect();
        match claim {
            Some(claim) => self.offer(key.tenant, claim, events, reply),
            None => {
                let mut batch = Batch { events, effects: Vec::new() };
                batch.reply(reply, Ok(receipt));
                self.record_with_id_reserved(sandbox, batch);
            }
        }
    }

    /// A manifest's sandbox takes the id of any that has ended, since the manifest is what keeps it from running twice.
    fn check_claim_of(
        &mut self,
        key: &ManifestKey,
        mut claim: Box<ValidClaim>,
        needs: PinNeeds,
        caller: &Caller,
    ) -> Result<Box<ValidClaim>, ApiError> {
        let view = Arc::clone(&self.shared.view);
        let has_had_one = view.stored_manifest(key).is_some_and(|record| record.status.is_some());
        if has_had_one || view.live_sandbox_of(key).is_some() {
            return Err(ApiError::conflict(format!("sandbox {} has been claimed already", key.id)));
        }
        claim.id = Some(key.id.clone());
        if let Some(limits) = view.limits_of(&key.tenant).filter(|_| !claim.names_priority) {
            claim.spec.priority = claim.spec.priority.min(limits.max_priority);
        }
        refuse_past(claim.spec.lease(), self.now)?;
        self.encrypt_headers(&key.tenant, &mut claim.spec.egress, None)?;
        self.check_new_claim(&key.tenant, &mut claim, caller)?;
        let Some(&pin) = claim.spec.pin.as_deref() else { return needs.check_disk(None).map(|()| claim) };
        let narrowed = needs.narrow(pin)?;
        if narrowed != pin && claim.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.memory.is_some())
        {
            let template =
                claim.spec.template.as_ref().and_then(|name| view.template(&key.tenant, name).ok());
            if template.is_none_or(|template| template.build.is_none()) {
                return Err(ApiError::invalid(
                    "template: it has a sandbox's memory, which needs its own driver and disk: ask for no other",
                ));
            }
            claim.checkpoint = None;
        }
        claim.pin_to(narrowed);
        Ok(claim)
    }

    /// The view must be the authority for this manifest.
    pub(super) fn decide_manifest(
        &mut self,
        request: ManifestRequest,
    ) -> Result<Vec<OperatorChange>, ApiError> {
        let ManifestRequest { key, action } = request;
        let view = Arc::clone(&self.shared.view);
        if view.revision() < 2 {
            return Err(ApiError::conflict(
                "the log has no manifests at revision 1: finish the upgrade first",
            ));
        }
        let stored = |uid| {
            view.stored_manifest(&key)
                .filter(|record| record.uid == uid)
                .ok_or_else(|| no_such_manifest(&key))
        };
        let without_template = |uid| {
            let template = warm_key(&key, uid);
            view.template_at(&template).is_ok().then_some(OperatorChange::TemplateDeleted { template })
        };
        match action {
            ManifestAction::Save(save) => self.save_manifest(&key, *save),
            ManifestAction::Delete { uid } => {
                let (ManifestKey { tenant, kind, id }, name) = (key.clone(), stored(uid)?.name.clone());
                let deleted = OperatorChange::ManifestDeleted { tenant, kind, id, name, uid };
                Ok(without_template(uid).into_iter().chain([deleted]).collect())
            }
            ManifestAction::KeepWarm { uid, template: Some(template) } => {
                stored(uid)?;
                Ok(vec![save_template(&view.controls(), *template)?])
            }
            ManifestAction::KeepWarm { uid, template: None } => Ok(Vec::from_iter(without_template(uid))),
        }
    }

    fn save_manifest(
        &mut self,
        key: &ManifestKey,
        save: ManifestSave,
    ) -> Result<Vec<OperatorChange>, ApiError> {
        let view = Arc::clone(&self.shared.view);
        let present = view.manifest(key);
        match (save.cas, present.as_ref().map(ListedManifest::modify_index)) {
            (0, None) if view.live_sandbox_of(key).is_none() => {}
            (0, _) => {
                let message = format!("{} {} exists: delete it, or use another name", key.kind, key.id);
                return Err(ApiError::new(ErrorCode::AlreadyExists, message));
            }
            (cas, index) if index == Some(cas) => {}
            (cas, _) => {
                let (kind, id) = (key.kind, &key.id);
                return Err(ApiError::conflict(format!(
                    "{kind} {id} has changed since index {cas}: read it again"
                )));
            }
        }
        if self.deleted_tenant.as_ref() == Some(&key.tenant) {
            return Err(ApiError::conflict(format!("tenant {} is being deleted: try again", key.tenant)));
        }
        let uid = present.map_or_else(|| self.shared.new_uid(), |present| present.uid());
        if let Some(settings) = save.warm {
            self.check_may_keep_warm(warm_key(key, uid), settings)?;
        }
        let secrets = save.secrets.map(|secrets| {
            self.ensure_data_key();
            self.shared.settings().keys.encrypt_secret(
                &owner_of_manifest(key),
                &secrets,
                self.shared.new_salt(),
            )
        });
        let data =
            ManifestData { document: save.document, secrets: secrets.transpose()?, is_due: save.is_due };
        self.check_room_for_manifest(key, &data)?;
        let ManifestKey { tenant, kind, id } = key.clone();
        let saved =
            OperatorChange::ManifestSaved { tenant, kind, id, name: save.name, uid, data: Arc::new(data) };
        Ok(if save.is_dry_run { Vec::new() } else { vec![saved] })
    }

    fn check_may_keep_warm(&self, key: TemplateKey, settings: TemplateSettings) -> Result<(), ApiError> {
        let mut template = Template::new(key, Default::default(), &Image::default(), String::new(), self.now);
        template.is_on_host = true;
        template.settings = settings;
        save_template(&self.shared.view.controls(), template).map(drop)
    }

    fn check_room_for_manifest(&self, key: &ManifestKey, data: &ManifestData) -> Result<(), ApiError> {
        let controls = self.shared.view.controls();
        let manifests = &controls.assets.manifests;
        let growth =
            bytes_of(data).saturating_sub(manifests.get(key).map_or(0, |record| bytes_of(&record.data)));
        let [most_owned, most] = MAX_BYTES;
        let (owner, most) = match growth {
            ..=SLACK_BYTES => return Ok(()),
            _ if manifests.bytes_of_tenant(&key.tenant) + growth > most_owned => {
                (format!("tenant {}", key.tenant), most_owned)
            }
            _ if manifests.bytes + growth > most => ("the region".to_owned(), most),
            _ => return Ok(()),
        };
        let message =
            format!("{owner} has {} MiB of Kubernetes objects: delete those that have ended", most >> 20);
        Err(ApiError::new(ErrorCode::Quota, message))
    }
}
