//! Which hosts a cluster has, from the options and from what the folder had before.

use std::collections::HashSet;

use anyhow::ensure;
use sandfleet_bus::internal::HUB;
use sandfleet_events::RegionId;
use serde::{Deserialize, Serialize};

use super::hosts::Host;
use super::hub::Link;
use super::options::Options;
use crate::arguments::Global;
use crate::output;

const NATS_PORT: u16 = 4222;
const SERVER_PORT: u16 = 7420;

#[derive(Serialize, Deserialize)]
pub(super) struct Layout {
    pub region: RegionId,
    pub nodes: Vec<Host>,
    pub servers: Vec<Host>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hub: Option<Link>,
}

impl Layout {
    pub fn is_hub(&self) -> bool {
        self.region.as_str() == HUB
    }
}

/// What is not given stays as it was.
fn read_hosts(
    Options { node, server, .. }: &Options,
    before: Option<&Layout>,
    is_hub: bool,
) -> anyhow::Result<(Vec<Host>, Vec<Host>)> {
    let read = |texts: &[String], port| {
        texts.iter().map(|text| Host::parse(text, port)).collect::<anyhow::Result<Vec<_>>>()
    };
    let mut nodes = read(node, NATS_PORT)?;
    let mut servers = read(server, SERVER_PORT)?;
    if nodes.is_empty() {
        let local =
            (NATS_PORT..NATS_PORT + 3).map(|port| Host { name: "127.0.0.1".to_owned(), port, zone: None });
        nodes = before.map_or_else(|| local.collect(), |before| before.nodes.clone());
    }
    servers
        .extend(before.filter(|_| server.is_empty()).into_iter().flat_map(|before| before.servers.clone()));
    ensure!(nodes.len() != 2, "two NATS nodes stop when either does: give one, or three or more");
    ensure!(
        servers.iter().all(|server| server.zone.is_none()),
        "only NATS nodes have zones: leave @ZONE out of --server"
    );
    for node in nodes.iter().take(2).filter(|_| server.is_empty() && before.is_none() && !is_hub) {
        let port = SERVER_PORT + servers.iter().filter(|server| server.name == node.name).count() as u16;
        servers.push(Host { name: node.name.clone(), port, zone: None });
    }
    let routes = nodes.iter().map(Host::route).collect::<anyhow::Result<Vec<_>>>()?;
    let links = nodes.iter().filter(|_| is_hub).map(Host::link).collect::<anyhow::Result<Vec<_>>>()?;
    let mut addresses = HashSet::new();
    for host in nodes.iter().chain(&routes).chain(&links).chain(&servers) {
        ensure!(addresses.insert(host.to_string()), "{host} would be used twice: choose another port");
    }
    Ok((nodes, servers))
}

pub(super) fn read_layout(
    global: &Global,
    options: &Options,
    before: Option<&Layout>,
) -> anyhow::Result<Layout> {
    let named = global.region();
    ensure!(
        named.as_ref().is_none_or(|region| region.as_str() != HUB),
        "--region: {HUB} is the name of what joins regions: choose another, or pass --as-hub"
    );
    let wanted: Option<RegionId> = if options.as_hub { Some(HUB.parse()?) } else { named };
    let known = before.map(|before| before.region.clone());
    ensure!(
        options.hub.is_none() || wanted.is_some() || known.is_some(),
        "--hub needs the region's name: add --region"
    );
    let region = known.or(wanted.clone()).unwrap_or_default();
    let is_hub = region.as_str() == HUB;
    ensure!(
        wanted.is_none_or(|wanted| wanted == region)
            && (!is_hub || options.hub.is_none() && options.server.is_empty()),
        "{} is for {}: name a new folder for anything else",
        options.folder.display(),
        if is_hub { "a hub".to_owned() } else { format!("region {region}") }
    );
    let (nodes, servers) = read_hosts(options, before, is_hub)?;
    let hub = options.hub.as_deref().map(Link::read).transpose()?;
    let hub = hub.or_else(|| before?.hub.clone());
    for node in &nodes {
        let is_the_hubs =
            |hub: &Link| node.link().is_ok_and(|link| hub.addresses.contains(&link.to_string()));
        ensure!(
            !hub.as_ref().is_some_and(is_the_hubs),
            "{node} is a node of the hub: give the region nodes of its own"
        );
    }
    if options.hub.is_some() {
        output::note(format_args!("it joins as region {region}, which no other on this hub may be called"));
    }
    Ok(Layout { region, nodes, servers, hub })
}
