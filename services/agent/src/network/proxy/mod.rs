//! The proxy: the part of an uplink that knows host names. It answers the sandbox's questions about them, carries the
//! TCP connections that a name decides, and adds headers to requests.
//!
//! It parses what sandboxes and hosts send, so it is a process of its own that can open no file and run no program.
//! The relay starts it for the first packet that needs it.

mod carrier;
mod confinement;
mod connection;
mod dns;
mod http;
mod mask;
mod messages;
mod name_server;
mod opening;
mod resolver;
mod response;
mod state;
mod tls;

use std::fs::File;
use std::rc::Rc;
use std::sync::Arc;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, UnixStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::{LocalSet, spawn_local};

use super::control::Update;
use super::refusals::{Place, Reason};
use super::rules::Rules;
pub(super) use messages::{MAX_QUERY_BYTES, ToProxy, ToRelay};
pub(super) use resolver::NAMES_FILE;
use state::{Policy, Proxy};

/// The parsers of hostile input, for the fuzzer.
pub mod parsers {
    pub use super::dns::{Addresses, Query};
    pub use super::mask::{Masker, Secrets, WebSocketFrames};
    pub use super::opening::Opening;
}

/// On every address of the proxy's own loopback.
pub(super) const PORT: u16 = 4000;
/// Each takes up to three descriptors, and about 200 KiB while it is busy.
const MAX_CONNECTIONS: usize = 1024;
/// A further one is dropped, and the sandbox asks again.
const MAX_QUERIES: usize = 256;
const MAX_UNSENT_MESSAGES: usize = 2 * (MAX_CONNECTIONS + MAX_QUERIES);
const CHANNEL_BUFFER_BYTES: usize = 64 << 10;

/// All that the proxy keeps of the uplink's descriptors.
pub(super) struct Files {
    pub channel: std::os::unix::net::UnixStream,
    pub listener: std::net::TcpListener,
    pub names: File,
}

/// Returns when the relay has ended.
pub(super) fn run(files: Files, rules: Rules, update: &Update) -> anyhow::Result<()> {
    let Files { channel, listener, names } = files;
    channel.set_nonblocking(true)?;
    listener.set_nonblocking(true)?;
    let (to_relay, unsent) = mpsc::channel(MAX_UNSENT_MESSAGES);
    let proxy = Rc::new(Proxy::new(Policy::new(rules, update)?, names, to_relay)?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    confinement::enter()?;
    LocalSet::new().block_on(&runtime, async {
        let (from_relay, to_relay) = UnixStream::from_std(channel)?.into_split();
        let listener = TcpListener::from_std(listener)?;
        tokio::select! {
            biased;
            followed = follow(&proxy, from_relay) => followed,
            sent = send_all(unsent, to_relay) => sent,
            accepted = proxy.accept_all(listener) => accepted,
        }
    })
}

async fn send_all(mut unsent: mpsc::Receiver<ToRelay>, mut relay: OwnedWriteHalf) -> anyhow::Result<()> {
    while let Some(message) = unsent.recv().await {
        relay.write_all((serde_json::to_string(&message)? + "\n").as_bytes()).await?;
    }
    Ok(())
}

/// This never waits for anything but the relay, which blocks while it writes.
async fn follow(proxy: &Rc<Proxy>, relay: OwnedReadHalf) -> anyhow::Result<()> {
    let [connections, queries] = [MAX_CONNECTIONS, MAX_QUERIES].map(|most| Arc::new(Semaphore::new(most)));
    let mut lines = BufReader::with_capacity(CHANNEL_BUFFER_BYTES, relay).lines();
    while let Some(line) = lines.next_line().await? {
        let proxy = Rc::clone(proxy);
        match serde_json::from_str(&line)? {
            ToProxy::Update(update) => {
                let rules = proxy.policy.borrow().rules.clone();
                proxy.policy.send_replace(Policy::new(rules, &update)?);
            }
            ToProxy::Fleet(addresses) => proxy.policy.send_modify(|policy| policy.rules.fleet = addresses),
            ToProxy::Open { alias, peer } => match Arc::clone(&connections).try_acquire_owned() {
                Ok(permit) => drop(spawn_local(async move {
                    carrier::serve(proxy, alias, peer).await;
                    drop(permit);
                })),
                Err(_) => {
                    proxy.refuse(None, Place::Tcp(peer), Reason::TooManyConnections);
                    proxy.tell(ToRelay::Opened { alias, is_open: false });
                }
            },
            ToProxy::Query { own_port, query } => {
                let Ok(permit) = Arc::clone(&queries).try_acquire_owned() else { continue };
                spawn_local(async move {
                    if let Some(answer) = name_server::answer(&proxy, &query, false).await {
                        proxy.tell(ToRelay::Answer { own_port, answer });
                    }
                    drop(permit);
                });
            }
        }
    }
    Ok(())
}
