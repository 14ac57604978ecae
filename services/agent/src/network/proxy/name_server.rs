//! The name server that a sandbox has while its lists name hosts.
//!
//! Where the lists close the worker's name server, nothing of a query reaches it but an allowed name.

use std::io::{self, ErrorKind};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::dns::{Addresses, Query};
use super::messages::MAX_QUERY_BYTES;
use super::resolver::{read_message, write_message};
use super::state::Proxy;
use crate::network::addresses::RESOLVER;
use crate::network::refusals::{Place, Reason};

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// None for a message that is no query.
pub(super) async fn answer(proxy: &Proxy, message: &[u8], over_tcp: bool) -> Option<Vec<u8>> {
    let query = Query::parse(message)?;
    let name = query.name.as_str();
    let refuse = |reason| proxy.refuse(Some(name), Place::NameServer, reason);
    let (verdict, is_open) = {
        let rules = &proxy.policy.borrow().rules;
        (rules.check_lookup(name), rules.lists_open(RESOLVER))
    };
    let found = match verdict {
        Err(reason) => Err(refuse(reason)),
        Ok(()) if is_open => return forward(proxy, &query, message, over_tcp).await,
        Ok(()) if !query.is_about_a_host() => Err(refuse(Reason::Unlisted)),
        Ok(()) if query.asks_for_addresses() => proxy.look_up(name, Place::NameServer, Duration::ZERO).await,
        Ok(()) => {
            if !query.is_routine() {
                refuse(Reason::NoAddressQuestion);
            }
            Ok(Addresses { exists: true, ..Addresses::default() })
        }
    };
    match found {
        Ok(found) => {
            proxy.resolver.note_given(name, &found.addresses);
            query.reply(Some(&found))
        }
        // Clients give up at once only on a name that does not exist.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => query.reply(Some(&Addresses::default())),
        Err(_) => query.reply(None),
    }
}

async fn forward(proxy: &Proxy, query: &Query<'_>, message: &[u8], over_tcp: bool) -> Option<Vec<u8>> {
    let Ok(reply) = proxy.resolver.exchange(message, over_tcp).await else { return query.reply(None) };
    if query.asks_for_addresses()
        && let Some(found) = Addresses::parse(&reply)
    {
        proxy.resolver.note_given(&query.name, &found.addresses);
    }
    Some(reply)
}

pub(super) async fn serve_tcp(proxy: &Proxy, mut client: TcpStream) -> io::Result<()> {
    loop {
        let query = timeout(IDLE_TIMEOUT, read_message(&mut client, MAX_QUERY_BYTES)).await??;
        let reply = answer(proxy, &query, true).await.ok_or(ErrorKind::InvalidData)?;
        write_message(&mut client, &reply).await?;
    }
}
