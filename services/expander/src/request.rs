//! Options in Kubernetes' terms: a group is a template node, and a sandbox a pod.

use std::collections::BTreeMap;

use prost::Message;
use sandfleet_events::{Labels, PoolId, Resources};
use sandfleet_model::{Expansion, Want};

use crate::wire::{
    self, BestOptionsRequest, Container, Node, NodeStatus, ObjectMeta, Pod, PodSpec, Quantity,
};

/// All options' pods together. A gRPC server takes 4 MiB by default, and the nodes need some.
const MAX_POD_BYTES: usize = 2 << 20;

pub(crate) fn build(pool: &PoolId, options: &[Expansion]) -> BestOptionsRequest {
    let node_map: BTreeMap<_, _> =
        options.iter().map(|option| (option.group.to_string(), node(pool, option))).collect();
    BestOptionsRequest {
        options: options.iter().map(|option| describe(pool, option, MAX_POD_BYTES / options.len())).collect(),
        node_bytes_map: node_map.iter().map(|(group, node)| (group.clone(), node.encode_to_vec())).collect(),
        node_map,
    }
}

fn describe(pool: &PoolId, option: &Expansion, most_bytes: usize) -> wire::Option {
    let claims = option.claims.iter().flat_map(|want| std::iter::repeat_n(want, want.count as usize));
    let mut bytes = 0;
    let pods = claims.enumerate().map(|(number, want)| pod(pool, number, want)).take_while(|pod| {
        bytes += 2 * pod.encoded_len();
        bytes <= most_bytes
    });
    let pod: Vec<_> = pods.collect();
    wire::Option {
        node_group_id: option.group.to_string(),
        node_count: option.machines.cast_signed(),
        debug: format!("pool {pool}: {} machines for {} sandboxes", option.machines, option.sandboxes()),
        pod_bytes: pod.iter().map(Message::encode_to_vec).collect(),
        pod,
    }
}

fn node(pool: &PoolId, option: &Expansion) -> Node {
    let annotations = [
        ("sandfleet/pool", Some(pool.to_string())),
        ("sandfleet/priority", Some(option.settings.priority.to_string())),
        ("sandfleet/price-per-hour", option.settings.price_per_hour.map(|price| price.to_string())),
    ];
    let with_pods = |size: Resources| {
        let mut amounts = amounts(size);
        amounts.insert("pods".to_owned(), Quantity { string: size.slots.to_string() });
        amounts
    };
    Node {
        metadata: Some(ObjectMeta {
            name: option.group.to_string(),
            labels: pairs(&option.settings.labels),
            annotations: annotations
                .into_iter()
                .filter_map(|(key, value)| Some((key.to_owned(), value?)))
                .collect(),
            ..Default::default()
        }),
        status: Some(NodeStatus {
            capacity: with_pods(option.settings.capacity()),
            allocatable: with_pods(option.usable),
        }),
    }
}

fn pod(pool: &PoolId, number: usize, want: &Want) -> Pod {
    let resources = wire::ResourceRequirements { limits: amounts(want.size), requests: amounts(want.size) };
    let container = Container { name: "sandbox".to_owned(), resources: Some(resources) };
    Pod {
        metadata: Some(ObjectMeta {
            name: format!("sandbox-{number}"),
            namespace: pool.to_string(),
            ..Default::default()
        }),
        spec: Some(PodSpec { containers: vec![container], node_selector: pairs(&want.selector) }),
    }
}

fn amounts(size: Resources) -> BTreeMap<String, Quantity> {
    let amounts = [("cpu", format!("{}m", size.cpu_millis)), ("memory", format!("{}Mi", size.memory_mib))];
    amounts.into_iter().map(|(name, string)| (name.to_owned(), Quantity { string })).collect()
}

fn pairs(labels: &Labels) -> BTreeMap<String, String> {
    labels.iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Group;

    use super::*;

    #[test]
    fn both_forms_say_the_same_and_a_long_queue_fits_a_servers_default_limit() {
        let usable = Resources::new(8000, 9000, 16);
        let size = Resources::new(500, 512, 1);
        let claims = vec![Want { size, selector: Labels::default(), count: 1_000_000, ..Want::default() }];
        let option = Expansion {
            group: "g".parse().unwrap(),
            settings: Group::new(usable),
            usable,
            machines: 500,
            claims,
        };
        let request = build(&PoolId::default(), &[option]);
        assert!(request.encoded_len() < 3 << 20);
        let node = Node::decode(&request.node_bytes_map["g"][..]).unwrap();
        assert_eq!(node, request.node_map["g"]);
        assert_eq!(node.status.unwrap().allocatable["memory"].string, "9000Mi");
        assert_eq!(Pod::decode(&request.options[0].pod_bytes[999][..]).unwrap(), request.options[0].pod[999]);
    }
}
