//! The Region's rules for secrets: it stores them, encrypts the values of headers, and tells Workers of changes.

use std::sync::Arc;

use sandfleet_events::{
    ApiError, Egress, ErrorCode, Fields, Network, NewSecret, OperatorChange, SandboxSpec, Secret, SecretName,
    TenantId, WorkerId,
};

use super::state::RegionDecider;
use crate::errors::may_run_elsewhere;
use crate::records::sandbox::SandboxRecord;
use crate::records::saved::Standing;
use crate::rules::commands::actors::WorkerCommand;
use crate::rules::headers::{Values, encrypt_values, owner_of_secret};
use crate::state::secrets::{TenantSecrets, is_same};

const MAX_SECRETS: usize = 1000;
/// Of one tenant's values and labels together. Every server and snapshot has them all.
const MAX_BYTES: usize = 2 << 20;

fn bytes_of(about: &Secret, value: &[u8]) -> usize {
    value.len() + about.labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
}

impl RegionDecider {
    /// `cas` is the version that it must have, or 0 if it must be new.
    pub(super) fn save_secret(
        &mut self,
        tenant: TenantId,
        name: SecretName,
        wanted: NewSecret,
        cas: Option<u64>,
    ) -> Result<OperatorChange, ApiError> {
        let value = wanted.value.for_header("value")?;
        let own = self.shared.view.controls().assets.secrets.of(&tenant).cloned().unwrap_or_default();
        let earlier = own.get(&name).map(|secret| &secret.about);
        let version = earlier.map_or(0, |earlier| earlier.version);
        match cas.filter(|&cas| cas != version) {
            Some(0) => {
                let message = format!("secret {name} exists: update it, or use another name");
                return Err(ApiError::new(ErrorCode::AlreadyExists, message));
            }
            Some(cas) => {
                return Err(ApiError::conflict(format!(
                    "secret {name} has version {version}, not {cas}: read it again"
                )));
            }
            None => {}
        }
        self.ensure_data_key();
        let owner = owner_of_secret(&tenant, &name);
        let data = self.shared.settings().keys.encrypt_secret(&owner, &value, self.shared.new_salt())?;
        let secret: Secret = Fields::<Secret> {
            name,
            uid: earlier.map_or_else(|| self.shared.new_uid(), |earlier| earlier.uid),
            tenant,
            version: version + 1,
            created_at: earlier.map_or(self.now, |earlier| earlier.created_at),
            updated_at: self.now,
            labels: wanted.labels.or_else(|| Some(earlier?.labels.clone())).unwrap_or_default(),
        }
        .into();
        let others = || own.values().filter(|other| other.about.name != secret.name);
        let bytes: usize = others().map(|other| bytes_of(&other.about, &other.value.bytes)).sum();
        if others().count() >= MAX_SECRETS || bytes + bytes_of(&secret, &data.bytes) > MAX_BYTES {
            let tenant = &secret.tenant;
            let message = format!(
                "tenant {tenant} may have {MAX_SECRETS} secrets, of {MAX_BYTES} bytes in all: delete some"
            );
            return Err(ApiError::new(ErrorCode::Quota, message));
        }
        Ok(OperatorChange::SecretSaved { secret, data })
    }

    /// Call it before a spec can reach the log. `earlier` is the spec that it may repeat.
    pub(super) fn encrypt_headers(
        &mut self,
        tenant: &TenantId,
        egress: &mut Option<Box<Egress>>,
        earlier: Option<&SandboxSpec>,
    ) -> Result<(), ApiError> {
        let Some(egress) = egress.as_mut().filter(|egress| !egress.headers.is_empty()) else { return Ok(()) };
        self.ensure_data_key();
        let earlier = earlier.and_then(|spec| spec.egress.as_ref()).map_or(&[][..], |egress| &egress.headers);
        encrypt_values(&mut egress.headers, earlier, tenant, &self.shared.settings().keys, || {
            self.shared.new_salt()
        })
    }

    /// A copy comes with its pin, and keeps a header whose secret is gone, as its source does.
    pub(super) fn check_claimed_egress(&self, tenant: &TenantId, spec: &SandboxSpec) -> Result<(), ApiError> {
        let Some(egress) = spec.egress.as_ref().filter(|egress| egress.names_hosts()) else { return Ok(()) };
        self.check_revision_has_egress()?;
        match spec.pin {
            Some(_) => Ok(()),
            None => Values { settings: &self.shared.settings(), tenant }.check_secrets_exist(&egress.headers),
        }
    }

    /// Checks new lists for a live sandbox, and encrypts their values.
    pub(super) fn prepare_egress_change(
        &mut self,
        sandbox: &SandboxRecord,
        egress: &mut Option<Box<Egress>>,
    ) -> Result<(), ApiError> {
        self.check_revision_has_egress()?;
        if sandbox.spec.network != Network::Outbound {
            return Err(ApiError::conflict(format!(
                "sandbox {} has the network {}, which cannot be opened: claim one with the network outbound, and \
                 deny it 0.0.0.0/0 until it may connect",
                sandbox.key, sandbox.spec.network
            )));
        }
        if self.shared.settings().hints.awaits_agents && sandbox.standing() == Some(Standing::FromBackup) {
            return Err(may_run_elsewhere(&sandbox.key));
        }
        let tenant = &sandbox.key.tenant;
        self.encrypt_headers(tenant, egress, Some(&*sandbox.spec))?;
        let headers = egress.as_ref().map_or(&[][..], |egress| &egress.headers);
        Values { settings: &self.shared.settings(), tenant }.check_secrets_exist(headers)
    }

    fn check_revision_has_egress(&self) -> Result<(), ApiError> {
        if self.shared.view.revision() < 2 {
            return Err(ApiError::conflict(
                "the log has no host names, headers or changes of egress at revision 1: finish the upgrade first",
            ));
        }
        Ok(())
    }

    /// The Worker is told once, when the tenant's secrets are no longer those that it has `seen`.
    pub(super) fn watch_secrets(&mut self, worker: WorkerId, tenant: TenantId, seen: Option<&TenantSecrets>) {
        if is_same(seen, self.shared.settings().hints.secrets.of(&tenant)) {
            self.secret_watchers.entry(tenant).or_default().insert(worker);
        } else {
            self.tell_of_secrets(&worker, tenant);
        }
    }

    /// Only what is committed reaches an agent.
    pub(super) fn announce_secrets(&mut self) {
        let after = Arc::clone(&self.shared.view.controls().assets.secrets);
        let before = Arc::clone(&self.shared.settings().hints.secrets);
        if Arc::ptr_eq(&before, &after) {
            return;
        }
        self.shared.change_settings(|settings| settings.hints.secrets = Arc::clone(&after));
        let has_changed = |tenant: &TenantId| !is_same(before.of(tenant), after.of(tenant));
        let due: Vec<_> = self.secret_watchers.extract_if(.., |tenant, _| has_changed(tenant)).collect();
        for (tenant, workers) in due {
            for worker in workers {
                self.tell_of_secrets(&worker, tenant.clone());
            }
        }
    }

    fn tell_of_secrets(&mut self, worker: &WorkerId, tenant: TenantId) {
        if self.workers.contains(worker) {
            self.tell_worker(worker, WorkerCommand::SecretsChanged(tenant));
        }
    }
}
