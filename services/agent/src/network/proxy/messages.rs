//! What the relay and the proxy say to each other, each message as a line of JSON.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::network::control::Update;
use crate::network::refusals::Refused;

pub(in crate::network) const MAX_QUERY_BYTES: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(in crate::network) enum ToProxy {
    Update(Rc<Update>),
    Fleet(Vec<Ipv4Addr>),
    /// The sandbox wants a connection to `peer`, which would arrive at `alias`.
    Open {
        alias: Ipv4Addr,
        peer: SocketAddrV4,
    },
    Query {
        own_port: u16,
        query: Vec<u8>,
    },
}

#[derive(Serialize, Deserialize)]
pub(in crate::network) enum ToRelay {
    Opened { alias: Ipv4Addr, is_open: bool },
    Answer { own_port: u16, answer: Vec<u8> },
    Refused(Refused),
}
