//! Has the sandbox's programs trust its own authority, under which its uplink adds headers to HTTPS requests.
//!
//! A program reads its variables only as it starts, so they name these files from the first command on, and the files
//! change when the sandbox gets headers. An odd image or a full disk must still start, so what fails is left out.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::Path;

use sandfleet_guest_protocol::handover::Trust;

const FOLDER: &str = "/etc/sandfleet";
const AUTHORITY: &str = "/etc/sandfleet/authority.pem";
/// All that the sandbox trusts. It is a link to the system's bundle wherever that will do.
const BUNDLE: &str = "/etc/sandfleet/ca-bundle.pem";
const DRAFT: &str = "/etc/sandfleet/draft";
/// Of Debian and Alpine, Fedora, SUSE and others.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// `update-ca-certificates` writes the system's bundle anew, with what is in this folder.
const LOCAL_FOLDER: &str = "/usr/local/share/ca-certificates";
const LOCAL: &str = "/usr/local/share/ca-certificates/sandfleet.crt";
const MAX_FILE_BYTES: u64 = 4 << 20;

const FOR_NODE: &str = "NODE_EXTRA_CA_CERTS";
const FOR_OPENSSL: &str = "SSL_CERT_FILE";
/// These would beat a user's own settings, such as a session's `verify` in Python, so they wait until there are headers.
const FOR_HEADERS: [&str; 3] = ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"];
/// A template's service cannot wait, since it goes on in copies that have headers.
const FOR_SERVICES: [&str; 1] = ["REQUESTS_CA_BUNDLE"];

/// Gives the variables that commands get, unless their sandbox or image sets them.
pub(crate) fn install(trust: Option<&Trust>, has_service: bool) -> BTreeMap<String, String> {
    // The files may have come from another sandbox.
    if let Ok(earlier) = read(AUTHORITY)
        && trust.is_none_or(|trust| trust.authority != earlier)
    {
        remove(&earlier);
    }
    let Some(Trust { authority, roots }) = trust else { return BTreeMap::new() };
    if fs::create_dir_all(FOLDER).and_then(|()| put(AUTHORITY, |draft| fs::write(draft, authority))).is_err()
    {
        return BTreeMap::new();
    }
    let link_to_system = || system_bundle().and_then(|system| put(BUNDLE, |draft| symlink(system, draft)));
    let (bundled, others) = match roots {
        Some(roots) => (bundle_with(authority, roots), &FOR_HEADERS[..]),
        None if has_service => (link_to_system(), &FOR_SERVICES[..]),
        None => (link_to_system(), &[][..]),
    };
    // With no bundle at all, programs are better off with their own.
    let for_bundle = others.iter().chain([&FOR_OPENSSL]).filter(|_| bundled.is_ok());
    let variables = for_bundle.map(|&name| (name, BUNDLE)).chain([(FOR_NODE, AUTHORITY)]);
    variables.map(|(name, path)| (name.to_owned(), path.to_owned())).collect()
}

fn system_bundle() -> io::Result<&'static str> {
    SYSTEM_BUNDLES.into_iter().find(|path| Path::new(path).is_file()).ok_or(io::ErrorKind::NotFound.into())
}

/// The system's own bundle gets the authority where it can, for programs that ignore variables or run under `sudo`.
fn bundle_with(authority: &str, workers_roots: &str) -> io::Result<()> {
    let _ = fs::create_dir_all(LOCAL_FOLDER).and_then(|()| write(LOCAL, authority, false));
    let Ok((system, bundle)) = system_bundle().and_then(|system| Ok((system, read(system)?))) else {
        return put(BUNDLE, |draft| fs::write(draft, format!("{workers_roots}{authority}")));
    };
    let addition = format!("\n{authority}");
    if bundle.contains(authority) || write(system, &addition, true).is_ok() {
        return put(BUNDLE, |draft| symlink(system, draft));
    }
    put(BUNDLE, |draft| fs::write(draft, bundle + &addition))
}

fn remove(authority: &str) {
    if fs::remove_file(LOCAL).is_ok()
        && let Ok((system, bundle)) = system_bundle().and_then(|system| Ok((system, read(system)?)))
        && !authority.is_empty()
        && bundle.contains(authority)
    {
        let _ = write(system, &bundle.replace(authority, ""), false);
    }
    let _ = (fs::remove_file(AUTHORITY), fs::remove_file(BUNDLE), fs::remove_dir(FOLDER));
}

/// No program that runs finds the file missing, or half written.
fn put(path: &str, make: impl FnOnce(&str) -> io::Result<()>) -> io::Result<()> {
    let _ = fs::remove_file(DRAFT);
    make(DRAFT).and_then(|()| fs::rename(DRAFT, path))
}

/// A pipe in a file's place must not hold the guest up.
fn read(path: &str) -> io::Result<String> {
    let (file, mut text) =
        (File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?, String::new());
    match file.take(MAX_FILE_BYTES).read_to_string(&mut text)? as u64 {
        ..MAX_FILE_BYTES => Ok(text),
        _ => Err(io::ErrorKind::FileTooLarge.into()),
    }
}

fn write(path: &str, text: &str, appends: bool) -> io::Result<()> {
    let mut options = File::options();
    options.write(true).create(true).append(appends).truncate(!appends).custom_flags(libc::O_NONBLOCK);
    options.open(path)?.write_all(text.as_bytes())
}
