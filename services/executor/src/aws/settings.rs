//! The file of `--provider aws --config`.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use reqwest::Url;
use sandfleet_events::{GroupId, excerpt};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// EC2 allows 50 on an instance, and the executor adds six.
const MAX_TAGS: usize = 44;
const MAX_TAG_KEY_CHARS: usize = 128;
const MAX_TAG_VALUE_CHARS: usize = 256;
const MAX_NAME_BYTES: usize = 128;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AwsSettings {
    /// A name that no other fleet in this AWS account and region has. Instances are tagged with it, and the executor
    /// sees no others.
    pub(super) fleet: String,
    /// The AWS region. With none, that of `AWS_REGION` or `AWS_DEFAULT_REGION`.
    pub(super) aws_region: Option<String>,
    /// The launch template's name or id. Add `:7` or `:$Latest` for another version than its default.
    launch_template: String,
    /// Machines are spread over these, and try the next if one is sold out. With none, the launch template decides.
    #[serde(default)]
    subnets: Vec<String>,
    /// Where the agents of spot instances ask for their notice, which on EC2 is `http://169.254.169.254`. It is
    /// required if a group has `spot`.
    pub(super) spot_notice_url: Option<String>,
    /// More tags for each instance and its volumes.
    #[serde(default)]
    pub(super) tags: BTreeMap<String, String>,
    /// What the machines of one of the pool's groups are.
    #[schema(value_type = BTreeMap<String, AwsGroup>)]
    pub(super) groups: BTreeMap<GroupId, AwsGroup>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct AwsGroup {
    /// Such as `m7i.2xlarge`.
    pub instance_type: String,
    /// Ask for spot instances.
    #[serde(default)]
    pub spot: bool,
    /// The most to pay for a spot instance, in dollars an hour. With none, the price on demand.
    pub max_price: Option<f64>,
    /// A launch template for this group alone, as for another kind of CPU.
    launch_template: Option<String>,
    /// Subnets for this group alone.
    subnets: Option<Vec<String>>,
}

/// Without the characters that a filter of EC2 takes for wildcards.
pub(super) fn is_plain(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

impl AwsSettings {
    pub(super) fn launch_template<'a>(&'a self, group: &'a AwsGroup) -> &'a str {
        group.launch_template.as_ref().unwrap_or(&self.launch_template)
    }

    pub(super) fn subnets<'a>(&'a self, group: &'a AwsGroup) -> &'a [String] {
        group.subnets.as_ref().unwrap_or(&self.subnets)
    }

    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(
            is_plain(&self.fleet) && !self.fleet.starts_with('.'),
            "fleet is {}: use up to {MAX_NAME_BYTES} letters, digits, '.', '_' or '-'",
            excerpt(&self.fleet)
        );
        ensure!(
            self.spot_notice_url.iter().all(|url| Url::parse(url).is_ok_and(|url| url.scheme() == "http")),
            "spot_notice_url: write the metadata service's URL, as http://HOST"
        );
        ensure!(self.tags.len() <= MAX_TAGS, "tags: give at most {MAX_TAGS}");
        for (key, value) in &self.tags {
            let is_reserved =
                ["aws:", "sandfleet:"].iter().any(|start| key.to_lowercase().starts_with(start));
            ensure!(
                !is_reserved
                    && (1..=MAX_TAG_KEY_CHARS).contains(&key.chars().count())
                    && value.chars().count() <= MAX_TAG_VALUE_CHARS,
                "tags: {} cannot be used: a key has 1 to {MAX_TAG_KEY_CHARS} characters and starts with neither \
                 aws: nor sandfleet:, and a value has up to {MAX_TAG_VALUE_CHARS}",
                excerpt(key)
            );
        }
        ensure!(!self.groups.is_empty(), "groups is empty: add [groups.NAME] for each group of the pool");
        let check = |(name, group)| self.check_group(group).with_context(|| format!("group {name}"));
        self.groups.iter().try_for_each(check)
    }

    fn check_group(&self, group: &AwsGroup) -> anyhow::Result<()> {
        ensure!(
            is_plain(&group.instance_type),
            "instance_type is {}: name one type, such as m7i.2xlarge",
            excerpt(&group.instance_type)
        );
        let template = self.launch_template(group);
        let (name, version) = name_and_version(template);
        ensure!(
            !name.is_empty()
                && (["$Default", "$Latest"].contains(&version) || version.parse::<u64>().is_ok()),
            "launch_template is {}: write NAME or ID, and perhaps :NUMBER or :$Latest",
            excerpt(template)
        );
        for subnet in self.subnets(group) {
            let is_id = subnet.starts_with("subnet-") && is_plain(subnet);
            ensure!(is_id, "subnets has {}: give each one's id, such as subnet-0a1b2c3d", excerpt(subnet));
        }
        ensure!(group.spot || group.max_price.is_none(), "max_price is for spot instances: add spot = true");
        ensure!(
            group.max_price.is_none_or(|price| price.is_finite() && price > 0.001),
            "max_price: give dollars an hour, over 0.001"
        );
        ensure!(
            !group.spot || self.spot_notice_url.is_some(),
            "its sandboxes would end with their spot instances: above the tables, set spot_notice_url, \
             which on EC2 is \"http://169.254.169.254\""
        );
        Ok(())
    }
}

pub(super) fn name_and_version(launch_template: &str) -> (&str, &str) {
    launch_template.split_once(':').unwrap_or((launch_template, "$Default"))
}
