//! The parts of EC2's XML answers that the provider reads.

use serde::Deserialize;
use serde::de::DeserializeOwned;

pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, quick_xml::DeError> {
    quick_xml::de::from_str(&String::from_utf8_lossy(body))
}

/// Whether `body` is any of these answers. It is for the fuzzer.
pub fn read_ec2_answer(body: &[u8]) -> bool {
    parse::<Instances>(body).is_ok()
        | parse::<Reservation>(body).is_ok()
        | parse::<TemplateVersions>(body).is_ok()
        | parse::<Errors>(body).is_ok()
}

#[derive(Deserialize)]
pub(super) struct Set<T> {
    #[serde(default = "Vec::new")]
    pub item: Vec<T>,
}

impl<T> Default for Set<T> {
    fn default() -> Self {
        Self { item: Vec::new() }
    }
}

/// One page of DescribeInstances. The set is required, or any other document would pass for an empty list.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Instances {
    pub reservation_set: Set<Reservation>,
    pub next_token: Option<String>,
}

/// Also the answer to RunInstances.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Reservation {
    pub instances_set: Set<Instance>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Instance {
    pub instance_id: String,
    pub instance_state: State,
    #[serde(default)]
    pub state_reason: StateReason,
    #[serde(default)]
    tag_set: Set<Tag>,
}

impl Instance {
    pub fn tag(&self, key: &str) -> Option<&str> {
        self.tag_set.item.iter().find(|tag| tag.key == key).map(|tag| tag.value.as_str())
    }

    pub fn is_terminated(&self) -> bool {
        ["shutting-down", "terminated"].contains(&self.instance_state.name.as_str())
    }
}

#[derive(Deserialize)]
pub(super) struct State {
    pub name: String,
}

#[derive(Default, Deserialize)]
pub(super) struct StateReason {
    #[serde(default)]
    pub message: String,
}

#[derive(Deserialize)]
struct Tag {
    key: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TemplateVersions {
    pub launch_template_version_set: Set<Template>,
}

/// One version of a launch template.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Template {
    pub launch_template_id: String,
    pub version_number: u64,
    #[serde(rename = "launchTemplateData")]
    pub data: TemplateData,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct TemplateData {
    /// In base64.
    pub user_data: String,
    pub network_interface_set: Set<Interface>,
    pub instance_market_options: Market,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Market {
    pub market_type: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Interface {
    pub group_set: SecurityGroups,
    pub associate_public_ip_address: Option<String>,
    pub interface_type: Option<String>,
    pub ipv6_address_count: Option<String>,
}

/// botocore's model calls the members `groupId`, where most lists have `item`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct SecurityGroups {
    pub group_id: Vec<String>,
    pub item: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Errors {
    pub errors: ErrorList,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct ErrorList {
    pub error: Vec<Error>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Error {
    pub code: String,
    #[serde(default)]
    pub message: String,
}
