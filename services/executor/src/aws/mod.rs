//! Provider `aws`: a machine is an EC2 instance from a launch template, and is known by its tags.

mod answers;
mod ec2;
mod launch_call;
mod launches;
mod settings;
mod user_data;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, bail};
use sandfleet_events::executor::{Inventory, Machine, MachineState};
use sandfleet_events::{Creation, PoolId, RegionId, WorkerId};
use serde::de::IgnoredAny;

use crate::joining::JoinToken;
use crate::provider::{Provider, Refusal};
pub use answers::read_ec2_answer;
use answers::{Instance, Instances, Reservation, Template, TemplateVersions};
use ec2::{Call, Ec2, Failure};
use launches::{Launch, Launches, Outcome};
use settings::AwsGroup;
pub use settings::AwsSettings;

// With a `/`, an instance that shows its tags in its metadata could not start.
const FLEET_TAG: &str = "sandfleet:fleet";
const REGION_TAG: &str = "sandfleet:region";
const POOL_TAG: &str = "sandfleet:pool";
const GROUP_TAG: &str = "sandfleet:group";
const MACHINE_TAG: &str = "sandfleet:machine";
const PAGE_SIZE: u32 = 500;
/// A page may be short or empty, however many follow.
const MAX_PAGES: usize = 10_000;

pub struct AwsProvider {
    settings: AwsSettings,
    region: RegionId,
    pool: PoolId,
    join_token: JoinToken,
    ec2: Ec2,
    launches: Launches,
}

/// A fault of the settings or the launch template, for the plan to show.
fn unusable(error: anyhow::Error) -> Refusal {
    Refusal::Other(format!("{error:#}"))
}

impl AwsProvider {
    /// The caller must keep other executors out of `data`.
    pub fn new(
        settings: AwsSettings,
        region: RegionId,
        pool: PoolId,
        data: &Path,
        join_token: JoinToken,
        allow_plaintext: bool,
    ) -> anyhow::Result<Self> {
        let ec2 = Ec2::from_env(settings.aws_region.clone(), allow_plaintext)?;
        let folder = ["launches", settings.fleet.as_str(), region.as_str(), pool.as_str()];
        let launches = Launches::open(data.join(folder.join("/")));
        let launches = launches.with_context(|| format!("cannot use the data folder {}", data.display()))?;
        Ok(Self { settings, region, pool, join_token, ec2, launches })
    }

    fn pool_tags(&self) -> [(&str, &str); 3] {
        let fleet = self.settings.fleet.as_str();
        [(FLEET_TAG, fleet), (REGION_TAG, self.region.as_str()), (POOL_TAG, self.pool.as_str())]
    }

    /// All of the pool's, or of one machine's. EC2 goes on showing a terminated one for about an hour.
    async fn instances(&self, machine: Option<&WorkerId>) -> anyhow::Result<Vec<Instance>> {
        let tags: Vec<_> =
            self.pool_tags().into_iter().chain(machine.map(|id| (MACHINE_TAG, id.as_str()))).collect();
        let mut call = Call::new("DescribeInstances").with("MaxResults", PAGE_SIZE);
        for ((key, value), number) in tags.iter().zip(1..) {
            call = call.with(format!("Filter.{number}.Name"), format!("tag:{key}"));
            call = call.with(format!("Filter.{number}.Value.1"), value);
        }
        // What is listed may be deleted, so the filter is not taken on trust.
        let is_ours = |instance: &Instance| tags.iter().all(|&(key, value)| instance.tag(key) == Some(value));
        let mut instances = Vec::new();
        let mut tokens = BTreeSet::new();
        let mut token: Option<String> = None;
        loop {
            let page: Instances = self.ec2.call(&call.clone().with_some("NextToken", token)).await?;
            for reservation in page.reservation_set.item {
                instances.extend(reservation.instances_set.item.into_iter().filter(is_ours));
            }
            token = match page.next_token.filter(|token| !token.is_empty()) {
                None => return Ok(instances),
                Some(next) if tokens.len() < MAX_PAGES && tokens.insert(next.clone()) => Some(next),
                Some(_) => bail!("EC2's pages do not come to an end"),
            };
        }
    }

    async fn template(&self, group: &AwsGroup) -> anyhow::Result<Template> {
        let (name, version) = settings::name_and_version(self.settings.launch_template(group));
        let is_id = name.strip_prefix("lt-").is_some_and(|digits| {
            [8, 17].contains(&digits.len()) && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
        });
        let call = Call::new("DescribeLaunchTemplateVersions")
            .with(if is_id { "LaunchTemplateId" } else { "LaunchTemplateName" }, name)
            .with("LaunchTemplateVersion.1", version);
        let versions: TemplateVersions = self.ec2.call(&call).await?;
        let missing = || Refusal::Other(format!("launch template {name} has no version {version}"));
        Ok(versions.launch_template_version_set.item.into_iter().next().ok_or_else(missing)?)
    }

    fn run_call(&self, machine: &Creation, group: &AwsGroup, template: &Template) -> anyhow::Result<Call> {
        let (id, group_name) = (machine.id.as_str(), machine.group.as_str());
        let mut options =
            vec![format!("--id={id}"), format!("--pool={}", self.pool), format!("--group={group_name}")];
        options.extend(machine.labels.iter().map(|(key, value)| format!("--label={key}={value}")));
        let notice_url = self.settings.spot_notice_url.as_ref().filter(|_| group.spot);
        options.extend(notice_url.map(|url| format!("--spot-notice-url={url}")));
        let boothook = user_data::boothook(self.join_token.read()?.as_deref(), &options);
        let user_data = user_data::join(&boothook, &template.data.user_data)?;

        let mut tags = BTreeMap::from([("Name", id), (MACHINE_TAG, id), (GROUP_TAG, group_name)]);
        tags.extend(self.settings.tags.iter().map(|(key, value)| (key.as_str(), value.as_str())));
        tags.extend(self.pool_tags());
        launch_call::describe_machine(group, template, &user_data, &tags)
    }

    async fn run(&self, call: &Call) -> Result<Outcome, Failure> {
        match self.ec2.call::<Reservation>(call).await {
            Ok(reservation) => {
                let instance = reservation.instances_set.item.into_iter().next();
                Ok(instance.map_or(Outcome::MadeEarlier, |instance| Outcome::Instance(instance.instance_id)))
            }
            // The client token has been spent. A new join token or version of the template makes the mismatch.
            Err(Failure::Refused(refused))
                if ["IdempotentParameterMismatch", "IdempotentInstanceTerminated"]
                    .contains(&refused.code.as_str()) =>
            {
                Ok(Outcome::MadeEarlier)
            }
            Err(failure) => Err(failure),
        }
    }

    /// None if it is no machine, or no longer one.
    fn machine_of(&self, instance: &Instance) -> Option<Machine> {
        let id: WorkerId = instance.tag(MACHINE_TAG)?.parse().ok()?;
        let group = instance.tag(GROUP_TAG)?.parse().ok()?;
        Some(match instance.instance_state.name.as_str() {
            "running" => Machine::new(id, group, MachineState::Running),
            // A deletion forgets the launch. Any other end is news, as when EC2 finds no room after all.
            _ if instance.is_terminated() && self.launches.get(&id).is_none() => return None,
            state @ ("shutting-down" | "terminated" | "stopping" | "stopped") => {
                let reason =
                    format!("{} is {state}. {}", instance.instance_id, instance.state_reason.message);
                Machine::failed(id, group, &reason)
            }
            _ => Machine::new(id, group, MachineState::Booting),
        })
    }
}

impl Provider for AwsProvider {
    async fn create(&self, machine: &Creation) -> anyhow::Result<()> {
        let Creation { id, group: name, .. } = machine;
        let earlier = self.launches.get(id);
        if earlier.as_ref().is_some_and(|launch| launch.outcome != Outcome::Unknown) {
            return Ok(());
        }
        let unknown = || Refusal::Other(format!("the executor's config has no [groups.{name}]: add it"));
        let group = self.settings.groups.get(name).ok_or_else(unknown)?;
        let template = self.template(group).await?;
        let call = self.run_call(machine, group, &template).map_err(unusable)?;
        let tried = earlier.map(|launch| launch.subnet);
        let mut subnets = launch_call::subnets_in_order(id, self.settings.subnets(group), tried).into_iter();
        loop {
            let subnet = subnets.next().flatten();
            let call =
                launch_call::place(call.clone(), &template, id, subnet.as_deref()).map_err(unusable)?;
            let launch = Launch { group: name.clone(), subnet, outcome: Outcome::Unknown };
            self.launches.set(id, launch.clone())?;
            match self.run(&call).await {
                Ok(outcome) => return self.launches.set(id, Launch { outcome, ..launch }),
                // Only such a refusal shows that this zone has no instance of the machine.
                Err(Failure::Refused(refused)) if refused.is_zone_sold_out() && subnets.len() > 0 => {}
                Err(failure) => return Err(failure.into()),
            }
        }
    }

    /// An instance that shows up later is listed, and the planner then decides its `scale_in` again.
    async fn delete(&self, machine: &Machine) -> anyhow::Result<()> {
        let listed = self.instances(Some(&machine.id)).await?;
        let unlisted = self.launches.get(&machine.id).and_then(|launch| match launch.outcome {
            Outcome::Instance(id) => listed.iter().all(|listed| listed.instance_id != id).then_some(id),
            Outcome::Unknown | Outcome::MadeEarlier => None,
        });
        let living = listed.into_iter().filter(|instance| !instance.is_terminated());
        let doomed: Vec<_> = living.map(|instance| instance.instance_id).chain(unlisted).collect();
        for instance in doomed {
            // If EC2 does not know it yet, the machine stays listed, and so this is tried again.
            self.ec2
                .call::<IgnoredAny>(&Call::new("TerminateInstances").with("InstanceId.1", instance))
                .await?;
        }
        self.launches.forget(&machine.id);
        Ok(())
    }

    async fn list(&self) -> anyhow::Result<Vec<Machine>> {
        let instances = self.instances(None).await.context("cannot list the instances")?;
        let mut machines = BTreeMap::<WorkerId, Machine>::new();
        for machine in instances.iter().filter_map(|instance| self.machine_of(instance)) {
            // Instances with the same tags are one machine, which has failed only if they all have.
            if machines.get(&machine.id).is_none_or(|other| other.state == MachineState::Failed) {
                machines.insert(machine.id.clone(), machine);
            }
        }
        let missing = self.launches.missing_from(|id| machines.contains_key(id));
        let missing = missing.into_iter().map(|(id, group)| Machine::new(id, group, MachineState::Booting));
        let inventory = Inventory::new(machines.into_values().chain(missing).collect());
        inventory.check()?;
        Ok(inventory.machines)
    }
}
