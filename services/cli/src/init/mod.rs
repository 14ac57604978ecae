//! `sandfleet init`: a folder for each NATS node and each server, with all that it needs to start.

mod authority;
mod edits;
mod files;
mod hosts;
mod hub;
mod layout;
mod options;
mod secrets;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use sandfleet_agent::create_private;
use serde_json::json;

use crate::arguments::Global;
use crate::output;
use crate::private_file::write_private;
use authority::Authority;
pub use files::{ACCOUNTS, HUB_ACCOUNTS};
use hub::LINK_FILE;
use layout::read_layout;
pub use options::Options;

pub fn run(global: &Global, options: Options) -> anyhow::Result<()> {
    let root = std::path::absolute(&options.folder)?;
    let before = Authority::read(&root)?;
    let layout = read_layout(global, &options, before.as_ref().map(|before| &before.layout))?;
    let old_texts = before.as_ref().map(|before| before.generated(&root)).transpose()?;
    let authority = Authority::new(&root, before, layout)?;
    if old_texts.is_none() {
        // No file may hold a secret that is kept nowhere else.
        authority.save(&root)?;
    }
    let mut texts =
        edits::files_to_write(&root, &old_texts.unwrap_or_default(), &authority.generated(&root)?)?;
    let mut folders = Vec::new();
    for (host, purpose) in authority.cluster().hosts() {
        let folder = host.label(purpose.name());
        let (certificate, key) = authority.certify(host, purpose)?;
        texts.extend([(format!("{folder}/cert.pem"), certificate), (format!("{folder}/key.pem"), key)]);
        folders.push(root.join(folder));
    }
    for folder in &folders {
        create_private(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }
    texts.iter().try_for_each(|(name, text)| write_file(&root, name, text))?;
    // Last, so that a run which was cut short does not make the files that it did not reach look edited.
    authority.save(&root)?;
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
    Ok(say_what_is_next(global, &root, &folders, authority.layout.is_hub())?)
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

fn write_file(root: &Path, name: &str, text: &str) -> anyhow::Result<()> {
    let path = root.join(name);
    write_private(&path, text)?;
    let mode = match name {
        "ca.pem" | "worker.env" => 0o644,
        _ if name.ends_with("/start") => 0o700,
        _ => return Ok(()),
    };
    Ok(std::fs::set_permissions(path, PermissionsExt::from_mode(mode))?)
}
