//! `sandfleet init`: a folder for each NATS node and each server, with all that it needs to start.

mod authority;
mod files;
mod hosts;
mod hub;
mod layout;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Args;
use sandfleet_agent::create_private;
use serde_json::json;

use crate::arguments::Global;
use crate::output;
use crate::private_file::write_private;
use authority::{Authority, Purpose};
use files::Cluster;
pub use files::{ACCOUNTS, HUB_ACCOUNTS};
use hosts::Host;
use hub::LINK_FILE;
use layout::read_layout;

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
