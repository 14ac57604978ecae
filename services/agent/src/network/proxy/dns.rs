//! Reads and writes the messages of DNS.

use std::net::Ipv4Addr;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};

const MAX_ADDRESSES: usize = 64;
/// With the longest name, this many fit the 512 bytes that every client takes.
const MAX_GIVEN_ADDRESSES: usize = 14;
const MAX_TTL_SECONDS: u32 = 60;
/// Stands for each byte of a name that no host name has.
const ODD: char = '?';

/// One question from a sandbox.
pub struct Query<'a> {
    id: u16,
    question: Question<'a>,
    /// In lower case, with no final dot.
    pub name: String,
}

/// What a name server has said of a name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Addresses {
    pub exists: bool,
    pub addresses: Vec<Ipv4Addr>,
    pub ttl_seconds: u32,
}

/// A name as the lists and the record of refusals have it.
fn text_of<'a>(labels: impl Iterator<Item = &'a [u8]>) -> String {
    let letter = |&byte: &u8| match byte {
        b'-' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte.to_ascii_lowercase()),
        _ => ODD,
    };
    labels.map(|label| label.iter().map(letter).collect::<String>()).collect::<Vec<_>>().join(".")
}

/// The name in a handshake or a request, in the form of [`Query::name`]. None for an address, or for no name at all.
pub(super) fn host_name(text: &str) -> Option<String> {
    let name = text_of(text.strip_suffix('.').unwrap_or(text).split('.').map(str::as_bytes));
    name.parse::<sandfleet_events::HostPattern>().is_ok().then_some(name)
}

impl<'a> Query<'a> {
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let mut packet = Packet::parse(message).ok()?;
        let is_query = !packet.has_flags(PacketFlag::RESPONSE) && packet.opcode() == OPCODE::StandardQuery;
        let question = packet.questions.pop().filter(|_| is_query && packet.questions.is_empty())?;
        Some(Self { id: packet.id(), name: text_of(question.qname.as_bytes()), question })
    }

    pub(super) fn is_about_a_host(&self) -> bool {
        host_name(&self.name).is_some()
    }

    pub(super) fn asks_for_addresses(&self) -> bool {
        self.question.qtype == QTYPE::TYPE(TYPE::A)
    }

    /// Clients ask these beside the addresses, and do well without an answer.
    pub(super) fn is_routine(&self) -> bool {
        matches!(self.question.qtype, QTYPE::TYPE(TYPE::AAAA | TYPE::HTTPS))
    }

    /// With none found, the reply says that the name server has failed.
    pub fn reply(&self, found: Option<&Addresses>) -> Option<Vec<u8>> {
        let mut packet = Packet::new_reply(self.id);
        packet.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        packet.questions.push(self.question.clone());
        match found {
            None => *packet.rcode_mut() = RCODE::ServerFailure,
            Some(Addresses { exists: false, .. }) => *packet.rcode_mut() = RCODE::NameError,
            Some(Addresses { addresses, ttl_seconds, .. }) => {
                packet.answers.extend(addresses.iter().take(MAX_GIVEN_ADDRESSES).map(|&address| {
                    let name = self.question.qname.clone();
                    ResourceRecord::new(name, CLASS::IN, *ttl_seconds, RData::A(address.into()))
                }));
            }
        }
        packet.build_bytes_vec_compressed().ok()
    }
}

/// A query that has nothing of the sandbox's but the name.
pub(super) fn query_for(name: &str) -> Option<Vec<u8>> {
    let mut packet = Packet::new_query(rand::random());
    packet.set_flags(PacketFlag::RECURSION_DESIRED);
    packet.questions.push(Question::new(Name::new_unchecked(name), TYPE::A.into(), CLASS::IN.into(), false));
    packet.build_bytes_vec().ok()
}

pub(super) fn is_truncated(reply: &[u8]) -> bool {
    simple_dns::header_buffer::has_flags(reply, PacketFlag::TRUNCATION).unwrap_or(false)
}

impl Addresses {
    /// The name server has followed any aliases. None if it has failed.
    pub fn parse(reply: &[u8]) -> Option<Self> {
        let packet = Packet::parse(reply).ok()?;
        let exists = match packet.rcode() {
            RCODE::NoError => true,
            RCODE::NameError => false,
            _ => return None,
        };
        let addresses = packet.answers.iter().filter_map(|record| match &record.rdata {
            RData::A(found) => Some(Ipv4Addr::from_bits(found.address)),
            _ => None,
        });
        let ttl = packet.answers.iter().map(|record| record.ttl).min().unwrap_or_default();
        Some(Self {
            exists,
            addresses: addresses.take(MAX_ADDRESSES).collect(),
            ttl_seconds: ttl.min(MAX_TTL_SECONDS),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reply_to_the_longest_name_fits_any_client_and_reads_back() {
        let name = [&*"a".repeat(63); 4].join(".")[2..].to_owned();
        let query = query_for(&name).unwrap();
        let mut found = Addresses { exists: true, addresses: vec![[9; 4].into(); 64], ttl_seconds: 5 };
        let reply = Query::parse(&query).unwrap().reply(Some(&found)).unwrap();
        found.addresses.truncate(MAX_GIVEN_ADDRESSES);
        assert!(reply.len() <= 512 && Query::parse(&reply).is_none());
        assert_eq!(Addresses::parse(&reply), Some(found));
    }

    #[test]
    fn a_label_with_a_dot_in_it_does_not_pass_for_two() {
        let mut query = query_for("x-A.test").unwrap();
        assert_eq!(Query::parse(&query).unwrap().name, "x-a.test");
        query[14] = b'.';
        let query = Query::parse(&query).unwrap();
        assert_eq!((query.name.as_str(), query.is_about_a_host()), ("x?a.test", false));
    }

    #[test]
    fn only_a_host_name_is_one() {
        assert_eq!(host_name("A.Test.").as_deref(), Some("a.test"));
        assert_eq!(
            ["", "1.2.3.4", "[::1]", "*.a.test", "a..test", "a b.test"].map(host_name),
            [const { None }; 6]
        );
    }
}
