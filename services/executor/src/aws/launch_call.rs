//! The parameters of RunInstances.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use sandfleet_events::WorkerId;
use sha2::{Digest, Sha256};

use super::answers::Template;
use super::ec2::Call;
use super::settings::AwsGroup;

/// Everything but where the instance goes.
pub(super) fn describe_machine(
    group: &AwsGroup,
    template: &Template,
    user_data: &str,
    tags: &BTreeMap<&str, &str>,
) -> anyhow::Result<Call> {
    ensure!(
        group.spot || template.data.instance_market_options.market_type != "spot",
        "the launch template asks for spot instances, whose notices would be missed: give the group spot = true"
    );
    let mut call = Call::new("RunInstances")
        .with("MinCount", 1)
        .with("MaxCount", 1)
        .with("LaunchTemplate.LaunchTemplateId", &template.launch_template_id)
        // By number, so that it is the version whose user data was read.
        .with("LaunchTemplate.Version", template.version_number)
        .with("InstanceType", &group.instance_type)
        .with("UserData", user_data)
        // The user data has the join token, which a forged plain GET must not fetch.
        .with("MetadataOptions.HttpTokens", "required");
    if group.spot {
        call = call
            .with("InstanceMarketOptions.MarketType", "spot")
            .with("InstanceMarketOptions.SpotOptions.SpotInstanceType", "one-time")
            .with("InstanceMarketOptions.SpotOptions.InstanceInterruptionBehavior", "terminate")
            .with_some("InstanceMarketOptions.SpotOptions.MaxPrice", group.max_price);
    }
    for (resource, number) in ["instance", "volume"].into_iter().zip(1..) {
        call = call.with(format!("TagSpecification.{number}.ResourceType"), resource);
        for ((key, value), tag) in tags.iter().zip(1..) {
            let name = format!("TagSpecification.{number}.Tag.{tag}");
            call = call.with(format!("{name}.Key"), key).with(format!("{name}.Value"), value);
        }
    }
    Ok(call)
}

/// Each subnet has its own client token, so that no refusal in one can be taken for an instance in the next.
pub(super) fn place(
    call: Call,
    template: &Template,
    id: &WorkerId,
    subnet: Option<&str>,
) -> anyhow::Result<Call> {
    let token = Sha256::digest(format!("{id} {}", subnet.unwrap_or_default()));
    let call = call.with("ClientToken", hex::encode(token));
    let Some(subnet) = subnet else { return Ok(call) };
    let interface = match &template.data.network_interface_set.item[..] {
        [] => return Ok(call.with("SubnetId", subnet)),
        [interface] => interface,
        _ => bail!(
            "the launch template has several network interfaces, so it must name their subnets: set subnets = []"
        ),
    };
    // EC2 refuses SubnetId beside an interface. This one takes the place of the template's, and so repeats it.
    let call = call
        .with("NetworkInterface.1.DeviceIndex", 0)
        .with("NetworkInterface.1.SubnetId", subnet)
        .with("NetworkInterface.1.DeleteOnTermination", true)
        .with_some(
            "NetworkInterface.1.AssociatePublicIpAddress",
            interface.associate_public_ip_address.as_ref(),
        )
        .with_some("NetworkInterface.1.InterfaceType", interface.interface_type.as_ref())
        .with_some("NetworkInterface.1.Ipv6AddressCount", interface.ipv6_address_count.as_ref());
    let groups = interface.group_set.group_id.iter().chain(&interface.group_set.item).zip(1..);
    Ok(groups.fold(call, |call, (group, number)| {
        call.with(format!("NetworkInterface.1.SecurityGroupId.{number}"), group)
    }))
}

/// Every subnet, from one that the id picks, and after the one that was `tried` last.
pub(super) fn subnets_in_order(
    id: &WorkerId,
    subnets: &[String],
    tried: Option<Option<String>>,
) -> Vec<Option<String>> {
    let mut order: Vec<_> = subnets.iter().cloned().map(Some).collect();
    order.sort_by_cached_key(|subnet| {
        Sha256::digest(format!("{id} {}", subnet.as_deref().unwrap_or_default())).to_vec()
    });
    if order.is_empty() {
        order.push(None);
    }
    if let Some(tried) = tried {
        order.retain(|subnet| *subnet != tried);
        order.insert(0, tried);
    }
    order
}
