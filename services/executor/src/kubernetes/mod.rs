//! Provider `kubernetes`: a machine is a Pod, made from the operator's template.

mod names;
mod status;
mod template;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams, Preconditions,
};
use kube::core::Request;
use kube::{Api, Client, Config};
use sandfleet_events::executor::{Machine, MachineState};
use sandfleet_events::{Creation, Fields, PoolId, RegionId, Resources, Uid, WorkerId};
use serde_json::json;
use tokio::time::{Instant, timeout};

use crate::joining::JoinToken;
use crate::provider::{Provider, Refusal};
use names::{Owner, name_of};
use status::{Progress, progress};
use template::{TOKEN_KEY, Template};

const FIELD_MANAGER: &str = "sandfleet-executor";
const PAGE_SIZE: u32 = 250;
/// Within this, the client repeats a call that gets 429, 503 or 504, and obeys `Retry-After`.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A machine that is scaled in has nothing left to drain.
const DELETION_GRACE_SECONDS: u32 = 15;

pub struct PodProvider {
    client: Client,
    pods: Api<DynamicObject>,
    secrets: Api<DynamicObject>,
    owner: Owner,
    template: Template,
    join_token: JoinToken,
    /// For the machines that the last list showed as unable to start.
    blocked_since: Mutex<HashMap<WorkerId, Instant>>,
}

/// The outer error is a call that got no answer in time.
async fn in_time<T>(call: impl Future<Output = kube::Result<T>>) -> Result<kube::Result<T>, Refusal> {
    let late = |_| Refusal::Throttled("the Kubernetes API server is busy, or does not answer".to_owned());
    timeout(CALL_TIMEOUT, call).await.map_err(late)
}

fn refusal(error: kube::Error) -> anyhow::Error {
    let kube::Error::Api(status) = error else {
        return anyhow::Error::new(error).context("cannot reach the Kubernetes API server");
    };
    let refusal = match status.code {
        403 if status.message.contains("exceeded quota") => Refusal::SoldOut(status.message),
        // A conflict on a creation is a race for a quota's record.
        409 if status.message.contains("resourcequotas") => Refusal::Throttled(status.message),
        429 => Refusal::Throttled(status.message),
        _ => Refusal::Other(status.message),
    };
    refusal.into()
}

impl PodProvider {
    /// The cluster is that of kubectl's context, or else the one in which this runs.
    pub async fn new(
        config: &Path,
        region: RegionId,
        pool: PoolId,
        join_token: JoinToken,
    ) -> anyhow::Result<Self> {
        let cannot_use = || format!("cannot use {}", config.display());
        let mut template = Template::read(config).with_context(cannot_use)?;
        let owner = Owner { region, pool };
        if !matches!(join_token, JoinToken::None) {
            template.join_with(&owner.secret_name());
        }
        let cluster =
            Config::infer().await.context("no cluster was found: set KUBECONFIG, or run this in a Pod")?;
        let namespace = template.namespace().unwrap_or(&cluster.default_namespace).to_owned();
        tracing::info!("machines are Pods in namespace {namespace} of {}", cluster.cluster_url);
        let client = Client::try_from(cluster).context("cannot use the cluster's credentials")?;
        let api = |kind: ApiResource| Api::namespaced_with(client.clone(), &namespace, &kind);
        let pods = api(ApiResource::erase::<Pod>(&()));
        let secrets = api(ApiResource::erase::<Secret>(&()));
        let provider =
            Self { client, pods, secrets, owner, template, join_token, blocked_since: Mutex::default() };
        provider.try_template().await.with_context(cannot_use)?;
        Ok(provider)
    }

    /// So that a mistake shows at the start, and not when a claim waits. Other refusals may pass.
    async fn try_template(&self) -> anyhow::Result<()> {
        let machine = Fields::<Creation> {
            id: Uid(0).into(),
            group: Uid(0).into(),
            capacity: Resources::new(1000, 1024, 0),
            labels: Default::default(),
        };
        match self.post(&machine.into(), true).await {
            Ok(Ok(_)) => {}
            Ok(Err(kube::Error::Api(status))) if matches!(status.code, 400 | 422) => {
                bail!("{}", status.message)
            }
            Ok(Err(error)) => tracing::warn!("a Pod could not be created now: {:#}", refusal(error)),
            Err(error) => tracing::warn!("{error:#}"),
        }
        Ok(())
    }

    async fn post(&self, machine: &Creation, dry_run: bool) -> anyhow::Result<kube::Result<String>> {
        let body = serde_json::to_vec(&self.template.pod_for(&self.owner, machine))?;
        let params = PostParams { dry_run, field_manager: Some(FIELD_MANAGER.to_owned()) };
        let mut request = Request::new(self.pods.resource_url()).create(&params, body)?;
        // Otherwise a misspelt field, such as one that keeps the Pod off other nodes, is dropped.
        *request.uri_mut() = format!("{}&fieldValidation=Strict", request.uri()).parse()?;
        Ok(in_time(self.client.request_text(request)).await?)
    }

    /// One Secret serves the pool. A Pod reads it once, when it starts.
    async fn store_join_token(&self) -> anyhow::Result<()> {
        let Some(token) = self.join_token.read()? else { return Ok(()) };
        let name = self.owner.secret_name();
        let secret = Patch::Apply(json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name, "labels": self.owner.labels()},
            "stringData": {TOKEN_KEY: token},
        }));
        let params = PatchParams::apply(FIELD_MANAGER);
        in_time(self.secrets.patch(&name, &params, &secret)).await?.map(drop).map_err(refusal)
    }

    /// None if no Pod has the machine's name, or a foreign one has.
    async fn own_pod(&self, id: &WorkerId) -> anyhow::Result<Option<DynamicObject>> {
        let pod = in_time(self.pods.get_opt(&name_of(id.as_str()))).await?.map_err(refusal)?;
        Ok(pod.filter(|pod| self.owner.machine_of(&pod.metadata).is_some_and(|(found, _)| found == *id)))
    }
}

impl Provider for PodProvider {
    async fn create(&self, machine: &Creation) -> anyhow::Result<()> {
        self.store_join_token().await?;
        let Err(error) = self.post(machine, false).await? else { return Ok(()) };
        // An earlier call may have worked. The repeat then meets that Pod's name, or the quota that it has used up.
        let may_exist = matches!(&error, kube::Error::Api(status) if matches!(status.code, 403 | 409));
        if may_exist && matches!(self.own_pod(&machine.id).await, Ok(Some(_))) {
            return Ok(());
        }
        Err(refusal(error))
    }

    async fn delete(&self, machine: &Machine) -> anyhow::Result<()> {
        let Some(pod) = self.own_pod(&machine.id).await? else { return Ok(()) };
        let params = DeleteParams::default()
            .grace_period(DELETION_GRACE_SECONDS)
            .preconditions(Preconditions { uid: pod.metadata.uid, resource_version: None });
        match in_time(self.pods.delete(&name_of(machine.id.as_str()), &params)).await? {
            Ok(_) => Ok(()),
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            Err(error) => Err(refusal(error)),
        }
    }

    /// The pages are of one moment. If that has expired, a page gets 410, and the next list starts anew.
    async fn list(&self) -> anyhow::Result<Vec<Machine>> {
        let mut params = ListParams::default().labels(&self.owner.selector()).limit(PAGE_SIZE);
        let mut found = Vec::new();
        loop {
            let page =
                in_time(self.pods.list(&params)).await?.map_err(refusal).context("cannot list the Pods")?;
            found.extend(page.items.iter().filter_map(|pod| {
                let (id, group) = self.owner.machine_of(&pod.metadata)?;
                Some((id, group, progress(&pod.data["status"], self.template.agent_name())))
            }));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                break;
            }
        }
        let mut blocked_since = self.blocked_since.lock().expect("nothing panics under this lock");
        let before = std::mem::take(&mut *blocked_since);
        let machines = found.into_iter().map(|(id, group, progress)| match progress {
            Progress::Starting => Machine::new(id, group, MachineState::Booting),
            Progress::Running => Machine::new(id, group, MachineState::Running),
            Progress::Stopped(cause) => Machine::failed(id, group, &cause),
            Progress::Blocked(cause) => {
                let since = before.get(&id).copied().unwrap_or_else(Instant::now);
                blocked_since.insert(id.clone(), since);
                match since.elapsed() < self.template.timeout {
                    true => Machine::new(id, group, MachineState::Booting),
                    false => Machine::failed(id, group, &format!("its Pod cannot start: {cause}")),
                }
            }
        });
        Ok(machines.collect())
    }
}
