//! The record of what an uplink has refused. It is a file in the sandbox's folder, which the agent can read while the
//! uplink is frozen.

use std::fs::File;
use std::io;
use std::net::SocketAddrV4;
use std::path::Path;
use std::time::UNIX_EPOCH;

use sandfleet_events::{Fields, Refusal, Timestamp};
use serde::{Deserialize, Serialize};

use super::slots::Slots;

pub(super) const FILE_NAME: &str = "refusals";
const MAX_REFUSALS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub(super) enum Reason {
    #[error("the sandbox's lists do not allow it")]
    Unlisted,
    #[error("the sandbox's lists deny the name")]
    Denied,
    #[error("the worker keeps the address closed")]
    Closed,
    #[error("the address is open only by name, and the connection gave none that can be checked")]
    Nameless,
    #[error("the request names another host than its connection")]
    OtherHost,
    #[error("QUIC is closed while the lists deny a name")]
    Quic,
    #[error("only the addresses of an allowed name are looked up")]
    NoAddressQuestion,
    #[error("the sandbox has asked for too many new names under wildcards: try again later")]
    TooManyNames,
    #[error("the sandbox has too many connections")]
    TooManyConnections,
    #[error("the worker does not trust the host's certificate")]
    Certificate,
    #[error("the response has an encoding in which a secret could not be masked")]
    Encoding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Place {
    NameServer,
    Tcp(SocketAddrV4),
    Udp(SocketAddrV4),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Refused {
    pub host: Option<String>,
    pub place: Place,
    pub reason: Reason,
}

/// An uplink's side.
pub(super) struct Refusals(Slots<Refusal>);

impl Refusals {
    pub fn load(file: File) -> Self {
        Self(Slots::load(file, MAX_REFUSALS))
    }

    pub fn note(&mut self, Refused { host, place, reason }: Refused) {
        let (protocol, peer) = match place {
            Place::NameServer => ("dns", None),
            Place::Tcp(peer) => ("tcp", Some(peer)),
            Place::Udp(peer) => ("udp", Some(peer)),
        };
        let now = Timestamp::from_millis(UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64);
        let new: Refusal = Fields::<Refusal> {
            host,
            address: peer.map(|peer| (*peer.ip()).into()),
            port: peer.map(|peer| peer.port()),
            protocol: protocol.to_owned(),
            reason: reason.to_string(),
            count: 1,
            first_at: now,
            last_at: now,
        }
        .into();
        let is_same = |old: &Refusal| {
            (old.address, old.port, &old.host, &old.protocol, &old.reason)
                == (new.address, new.port, &new.host, &new.protocol, &new.reason)
        };
        self.0.put(is_same, |old| {
            let mut counted = old.unwrap_or(&new).clone();
            counted.count += u64::from(old.is_some());
            counted.last_at = now;
            counted
        });
    }
}

/// The latest first.
pub(crate) fn read_refusals(sandbox_folder: &Path) -> io::Result<Vec<Refusal>> {
    match File::open(sandbox_folder.join(FILE_NAME)) {
        Ok(file) => Ok(Refusals::load(file).0.latest(|_| true).into_iter().cloned().collect()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::super::slots::open_file;
    use super::*;

    #[test]
    fn the_longest_refusal_is_kept_and_a_flood_of_them_takes_no_more_room() {
        let folder = tempfile::tempdir().unwrap();
        let mut refusals = Refusals::load(open_file(&folder.path().join(FILE_NAME)).unwrap());
        for port in (60_000..61_000).chain([60_999]) {
            let place = Place::Tcp(SocketAddrV4::new([203; 4].into(), port));
            refusals.note(Refused { host: Some("a".repeat(255)), place, reason: Reason::Nameless });
        }
        let kept = read_refusals(folder.path()).unwrap();
        assert_eq!((kept.len(), kept[0].port, kept[0].count), (MAX_REFUSALS, Some(60_999), 2));
    }
}
