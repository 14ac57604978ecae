//! `sandfleet init`: a folder for each NATS node and each server, with all that it needs to start.

mod authority;
mod files;
mod hosts;
mod hub;

use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use sandfleet_agent::create_private;
use sandfleet_bus::internal::HUB;
use sandfleet_events::RegionId;
use serde_json::json;

use crate::arguments::Global;
use crate::output;
use crate::private_file::write_private;
use authority::{Authority, Purpose};
use files::Cluster;
pub use files::{ACCOUNTS, HUB_ACCOUNTS};
use hosts::{Host, Layout};
use hub::{LINK_FILE, Link};

const NATS_PORT: u16 = 4222;
const SERVER_PORT: u16 = 7420;

#[derive(Args)]
#[command(after_help = "With no --node, all of it runs on this machine, to rehearse on.\n\
                        Run it again on the same folder to add or replace hosts, or to renew certificates: the rest stays.\n\
                        Example: sandfleet init --node 10.0.0.1@a --node 10.0.0.2@b --node 10.0.0.3@c")]
pub struct Options {
    /// Where to write
    #[arg(default_value = "sandfleet-cluster", value_name = "DIR")]
    folder: PathBuf,
    /// A NATS node. Give one, or three or more. Its routes use the port 2,000 higher [default port: 4222]
    #[arg(long, value_name = "HOST[:PORT][@ZONE]", value_delimiter = ',')]
    node: Vec<String>,
    /// A sandfleet server [default: one on each of the first two nodes, on port 7420]
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',')]
    server: Vec<String>,
    /// Write the hub of several regions, which has NATS nodes alone. Regions connect 3,220 ports higher
    #[arg(long, conflicts_with_all = ["server", "hub"])]
    as_hub: bool,
    /// Join this region to a hub: its folder, or the link.json in that. It needs --region
    #[arg(long, value_name = "PATH")]
    hub: Option<PathBuf>,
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
    let (mut nodes, mut servers) = (read(node, NATS_PORT)?, read(server, SERVER_PORT)?);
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

fn read_layout(global: &Global, options: &Options, before: Option<&Layout>) -> anyhow::Result<Layout> {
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

pub fn run(global: &Global, options: Options) -> anyhow::Result<()> {
    let root = std::path::absolute(&options.folder)?;
    let before = Authority::read(&root)?;
    let layout = read_layout(global, &options, before.as_ref().map(|before| &before.layout))?;
    let authority = Authority::save(&root, before, layout)?;
    let cluster = Cluster { layout: &authority.layout, secrets: &authority.secrets };
    let write_folder = |host: &Host, purpose: Purpose, files: Vec<(&str, String)>| {
        let folder = root.join(host.label(purpose.name()));
        let (certificate, key) = authority.certify(host, purpose)?;
        let own =
            [("cert.pem", certificate), ("key.pem", key), ("ca.pem", authority.secrets.certificate.clone())];
        write_all(&folder, files.into_iter().chain(own))?;
        std::fs::set_permissions(folder.join("start"), PermissionsExt::from_mode(0o700))?;
        anyhow::Ok(folder)
    };
    let nodes = authority
        .layout
        .nodes
        .iter()
        .map(|node| write_folder(node, Purpose::Nats, cluster.node_files(node)?));
    let servers = authority
        .layout
        .servers
        .iter()
        .map(|server| write_folder(server, Purpose::Server, cluster.server_files(server)));
    let folders = nodes.chain(servers).collect::<anyhow::Result<Vec<_>>>()?;
    let is_hub = authority.layout.is_hub();
    let shared = if is_hub { cluster.hub_files(&root)? } else { cluster.client_files(&root) };
    write_all(&root, shared.into_iter().chain([("ca.pem", authority.secrets.certificate.clone())]))?;
    for public in ["ca.pem"].into_iter().chain((!is_hub).then_some("worker.env")) {
        std::fs::set_permissions(root.join(public), PermissionsExt::from_mode(0o644))?;
    }
    for old in root
        .read_dir()?
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.join("start").exists() && !folders.contains(path))
    {
        output::note(format_args!(
            "{} is no part of the cluster any more: delete it once that host has been removed",
            old.display()
        ));
    }
    Ok(say_what_is_next(global, &root, &folders, is_hub)?)
}

fn say_what_is_next(global: &Global, root: &Path, folders: &[PathBuf], is_hub: bool) -> std::io::Result<()> {
    match (global.json, is_hub) {
        (true, true) => return output::json(&json!({"folders": folders, "link": root.join(LINK_FILE)})),
        (true, false) => {
            return output::json(&json!({"folders": folders, "admin_env": root.join("admin.env")}));
        }
        _ => {}
    }
    output::line("Copy each folder to its host, and there run:")?;
    folders.iter().try_for_each(|folder| output::line(format_args!("    {}/start", folder.display())))?;
    let root = root.display();
    output::line(match is_hub {
        true => format!(
            "Then, for each region:\n    sandfleet init DIR --region NAME --hub {root}/{LINK_FILE} --node …"
        ),
        false => format!(
            "Then:\n    . {root}/admin.env\n    sandfleet operator autopilot health\n\
             A worker needs ca.pem, the variables of worker.env, and a join token from `sandfleet token create --role join`."
        ),
    })?;
    output::line(format_args!(
        "{root}/authority.json can make certificates, and holds every secret: keep it off the hosts."
    ))
}

fn write_all<'a>(folder: &Path, mut files: impl Iterator<Item = (&'a str, String)>) -> anyhow::Result<()> {
    create_private(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    files.try_for_each(|(name, text)| write_private(&folder.join(name), &text))
}
