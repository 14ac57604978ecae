//! An instance's user data. What RunInstances is given replaces the launch template's, so this joins the two, as the
//! parts of a MIME message for cloud-init.

use std::io::{Read, Write};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;

use crate::joining::JOIN_TOKEN_VARIABLE;

/// EC2's limit, before base64.
const MAX_BYTES: usize = 16 << 10;
const MAX_UNPACKED_BYTES: u64 = 1 << 20;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// cloud-init takes user data for MIME if this is within its start.
const MIME_MARK: &str = "mime-version:";
const MIME_MARK_WITHIN: usize = 4096;
/// The agent's unit reads this file into its shell.
const MACHINE_FILE: &str = "/etc/sandfleet/machine.sh";

fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// A boothook runs before anything else of cloud-init's, and cannot clash with a key of the template's cloud-config.
pub(super) fn boothook(join_token: Option<&str>, agent_options: &[String]) -> String {
    let export = join_token.map(|token| format!("export {JOIN_TOKEN_VARIABLE}={}\n", quoted(token)));
    let options: Vec<_> = agent_options.iter().map(|option| quoted(option)).collect();
    let file = format!("{}set -- \"$@\" {}\n", export.unwrap_or_default(), options.join(" "));
    // In base64, since cloud-init changes a script's line ends, and a label may hold anything.
    let file = BASE64_STANDARD.encode(file);
    format!(
        "#!/bin/sh\nset -e\nmkdir -p -m 755 /etc/sandfleet\numask 077\necho {file} | base64 -d >{MACHINE_FILE}\n"
    )
}

/// Both `of_template` and the result are in base64.
pub(super) fn join(boothook: &str, of_template: &str) -> anyhow::Result<String> {
    let mut parts = vec![part("text/cloud-boothook", boothook.as_bytes())];
    let theirs = unpack(of_template).context("cannot read the launch template's user data")?;
    let start = String::from_utf8_lossy(&theirs[..theirs.len().min(MIME_MARK_WITHIN)]);
    if start.to_lowercase().contains(MIME_MARK) {
        // A message is a part as it stands, and cloud-init walks into it.
        parts.push(theirs);
    } else if !theirs.is_empty() {
        // cloud-init finds out from its first line what plain text is.
        parts.push(part("text/plain", &theirs));
    }
    let digest = hex::encode(<sha2::Sha256 as sha2::Digest>::digest(parts.concat()));
    let boundary = &digest[..32];
    let mut message =
        format!("Content-Type: multipart/mixed; boundary=\"{boundary}\"\nMIME-Version: 1.0\n").into_bytes();
    for part in parts {
        write!(message, "\n--{boundary}\n")?;
        message.extend(part);
    }
    write!(message, "\n--{boundary}--\n")?;
    if message.len() > MAX_BYTES {
        let mut packer = GzEncoder::new(Vec::new(), Compression::best());
        packer.write_all(&message)?;
        message = packer.finish()?;
    }
    ensure!(
        message.len() <= MAX_BYTES,
        "with the machine's id, labels and token, the user data has {} bytes in gzip, and EC2 takes {MAX_BYTES}: \
         shorten the launch template's",
        message.len()
    );
    Ok(BASE64_STANDARD.encode(message))
}

/// Only ASCII is sure to pass unchanged through cloud-init's reader of MIME. It packs better than its base64.
fn part(content_type: &str, content: &[u8]) -> Vec<u8> {
    let (encoding, content) = match content.is_ascii() {
        true => ("7bit", content.to_vec()),
        false => ("base64", BASE64_STANDARD.encode(content).into_bytes()),
    };
    [format!("Content-Type: {content_type}\nContent-Transfer-Encoding: {encoding}\n\n").into_bytes(), content]
        .concat()
}

fn unpack(in_base64: &str) -> anyhow::Result<Vec<u8>> {
    let bytes = BASE64_STANDARD.decode(in_base64.split_whitespace().collect::<String>())?;
    if !bytes.starts_with(&GZIP_MAGIC) {
        return Ok(bytes);
    }
    let mut unpacked = Vec::new();
    MultiGzDecoder::new(&bytes[..]).take(MAX_UNPACKED_BYTES + 1).read_to_end(&mut unpacked)?;
    ensure!(unpacked.len() as u64 <= MAX_UNPACKED_BYTES, "it unpacks to over 1 MiB");
    Ok(unpacked)
}
