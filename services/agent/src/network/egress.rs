//! What the agent keeps of a sandbox's egress in its folder, and how it changes it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::LazyLock;

use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandfleet_events::agent::{EgressOrder, EgressPolicy, EgressStamp};
use sandfleet_guest_protocol::handover::Trust;

use super::authority::{self, Authority};
use super::control::{self, Interception, Update};
use super::proxy::NAMES_FILE;
use super::refusals;

/// Absent for as long as the claim's own lists hold, and have no headers.
const POLICY_FILE: &str = "egress.json";
const POLICY_DRAFT: &str = "egress.draft";
/// It is there while the sandbox has headers, and its guest is yet to hear of that.
const TRUST_DUE_FILE: &str = "trust-due";
/// These go with a sandbox's memory.
const CARRIED_FILES: [&str; 3] = [authority::FILE_NAME, NAMES_FILE, refusals::FILE_NAME];
/// A line of PEM holds this many.
const PEM_LINE_BYTES: usize = 48;

/// The authorities that this worker trusts, in PEM. `SSL_CERT_FILE` and `SSL_CERT_DIR` replace the system's.
static WORKER_ROOTS: LazyLock<String> = LazyLock::new(|| {
    let found = rustls_native_certs::load_native_certs();
    for error in &found.errors {
        tracing::warn!("cannot read an authority that this worker trusts: {error}");
    }
    let mut pem = String::new();
    for certificate in &found.certs {
        pem += "-----BEGIN CERTIFICATE-----\n";
        pem.extend(certificate.chunks(PEM_LINE_BYTES).map(|line| BASE64_STANDARD.encode(line) + "\n"));
        pem += "-----END CERTIFICATE-----\n";
    }
    pem
});

pub(crate) fn has_headers(policy: &EgressPolicy) -> bool {
    !policy.egress.headers.is_empty()
}

/// It holds a sandbox's folder.
#[derive(Clone, Copy)]
pub(crate) struct EgressFiles<'a>(pub &'a Path);

impl EgressFiles<'_> {
    /// From now on the uplink carries no frame under earlier rules.
    pub fn put_in_force(self, order: &EgressOrder) -> anyhow::Result<()> {
        let interception = match has_headers(&order.policy) {
            true => Some(Interception { authority: Authority::of(self.0)?, roots: WORKER_ROOTS.clone() }),
            false => None,
        };
        let is_worth_keeping = interception.is_some() || order.policy.stamp != EgressStamp::default();
        control::send(self.0, &Update { order: order.clone(), interception })
            .context("its uplink has ended, or an earlier release started it")?;
        if is_worth_keeping {
            fs::write(self.0.join(POLICY_DRAFT), serde_json::to_vec(&order.policy)?)?;
            fs::rename(self.0.join(POLICY_DRAFT), self.0.join(POLICY_FILE))?;
        }
        Ok(())
    }

    /// Puts the order in force unless a later one is, and gives the policy that then holds.
    pub fn change(self, order: &EgressOrder) -> anyhow::Result<EgressPolicy> {
        let held: EgressPolicy = match fs::read(self.0.join(POLICY_FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => EgressPolicy::default(),
            json => serde_json::from_slice(&json?)?,
        };
        if order.policy.stamp <= held.stamp {
            return Ok(held);
        }
        if has_headers(&order.policy) && !has_headers(&held) {
            self.set_trust_due(true)?;
        }
        self.put_in_force(order)?;
        Ok(order.policy.clone())
    }

    /// What the sandbox's guest is to install.
    pub fn trust(self, has_headers: bool) -> anyhow::Result<Trust> {
        let roots = has_headers.then(|| WORKER_ROOTS.clone());
        Ok(Trust { authority: Authority::of(self.0)?.certificate, roots })
    }

    pub fn is_trust_due(self) -> bool {
        self.0.join(TRUST_DUE_FILE).exists()
    }

    pub fn set_trust_due(self, is_due: bool) -> io::Result<()> {
        let path = self.0.join(TRUST_DUE_FILE);
        if is_due { File::create(path).map(drop) } else { fs::remove_file(path) }
    }

    /// From a sandbox's folder to its saved memory, or back. Call it before the restored sandbox gets its uplink.
    pub fn carry_to(self, folder: &Path) -> io::Result<()> {
        CARRIED_FILES.iter().try_for_each(|name| match fs::copy(self.0.join(name), folder.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            copied => copied.map(drop),
        })
    }

    /// For a restored copy of another sandbox, before its uplink is opened.
    pub fn become_copy(self) -> anyhow::Result<()> {
        // The uplink may have this very file open.
        File::create(self.0.join(refusals::FILE_NAME))?;
        Authority::renew(self.0)
    }
}
