//! What EC2 and its metadata service answer.

use std::time::Duration;

use sandfleet_agent::read_spot_notice;
use sandfleet_executor::read_ec2_answer;

use crate::bounded;

pub(super) fn answers() -> Vec<Vec<u8>> {
    let instances = "<instancesSet><item><instanceId>i-1</instanceId><instanceState><name>running</name></instanceState>\
                     <tagSet><item><key>a&amp;</key><value/></item></tagSet></item></instancesSet>";
    let template = "<launchTemplateId>lt-1</launchTemplateId><versionNumber>1</versionNumber><launchTemplateData>\
                    <userData>IyE=</userData><networkInterfaceSet><item><groupSet><groupId>sg-1</groupId></groupSet>\
                    </item></networkInterfaceSet></launchTemplateData>";
    [
        format!("<?xml version=\"1.0\"?><R xmlns=\"x\">{instances}</R>"),
        format!("<R><reservationSet><item>{instances}</item></reservationSet><nextToken>n</nextToken></R>"),
        format!("<R><launchTemplateVersionSet><item>{template}</item></launchTemplateVersionSet></R>"),
        "<Response><Errors><Error><Code>C</Code><Message><![CDATA[m]]></Message></Error></Errors></Response>"
            .into(),
        r#"{"action": "terminate", "time": "2030-01-01T12:01:00Z"}"#.into(),
    ]
    .map(String::into_bytes)
    .into()
}

pub(super) fn run(input: &[u8]) -> bool {
    let now = "2030-01-01T12:00:00Z".parse().expect("it is a time");
    let notice = bounded(input, || read_spot_notice(input, now));
    assert!(notice.is_none_or(|limit| limit <= Duration::from_mins(2)));
    bounded(input, || read_ec2_answer(input)) || notice.is_some()
}
