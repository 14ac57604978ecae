//! What is known of the other end of one connection.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use tokio::time::Instant;

use super::front_proxy::FrontProxy;
use crate::admission::Share;

/// A connection can outlast its certificate.
const VERDICT_LIFETIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Peer {
    /// The client holds the key of the first. Nothing else about them has been checked.
    pub certificates: OnceLock<Vec<CertificateDer<'static>>>,
    /// Set once a caller is known. Until then the connection may have to give way to another.
    pub share: OnceLock<Share>,
    /// Held while a token is looked up, so that a stranger's connection costs the fleet one call at a time.
    pub(super) lookup: tokio::sync::Mutex<()>,
    verdict: Mutex<Option<Verdict>>,
}

struct Verdict {
    settings: Arc<FrontProxy>,
    at: Instant,
    is_front_proxy: bool,
}

impl Peer {
    pub(super) fn is(&self, front_proxy: &Arc<FrontProxy>) -> bool {
        let Some(chain) = self.certificates.get() else { return false };
        let mut verdict = self.verdict.lock().expect("nothing panics under this lock");
        verdict
            .take_if(|old| !Arc::ptr_eq(&old.settings, front_proxy) || old.at.elapsed() > VERDICT_LIFETIME);
        let judge = || Verdict {
            settings: Arc::clone(front_proxy),
            at: Instant::now(),
            is_front_proxy: front_proxy.has(chain),
        };
        verdict.get_or_insert_with(judge).is_front_proxy
    }
}
