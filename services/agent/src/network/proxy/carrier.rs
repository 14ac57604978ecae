//! Carries one TCP connection of a sandbox's, in the way that its first bytes call for.

use std::io::{self, Cursor};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, copy_bidirectional_with_sizes, copy_buf};
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::connection::{COPY_BUFFER_BYTES, Connection};
use super::http::{self, Scheme};
use super::messages::ToRelay;
use super::name_server;
use super::opening::{LongLine, Opening};
use super::state::Proxy;
use crate::network::addresses::NAME_SERVER;
use crate::network::refusals::Reason;
use crate::runtime::Io;

const OPENING_BUFFER_BYTES: usize = 4 << 10;
/// After this much silence, bytes that could still become a request are taken for a whole message of another protocol.
const UNDECIDED_DELAY: Duration = Duration::from_millis(200);
/// Servers on these have many sites, and are not left to make sense of what the proxy cannot.
const WEB_PORTS: [u16; 2] = [80, 443];

/// What a client has said before its protocol was known.
struct Preamble {
    opening: Opening,
    unsent: Vec<u8>,
    /// The server has had some of it, or has spoken, so no other can take its place.
    has_begun: bool,
}

/// The sandbox's handshake waits until the server has been reached, so a closed port looks closed.
pub(super) async fn serve(proxy: Rc<Proxy>, alias: Ipv4Addr, peer: SocketAddrV4) {
    if peer == NAME_SERVER {
        if let Ok(client) = proxy.admit(alias).await {
            let _ = name_server::serve_tcp(&proxy, client).await;
        }
        return;
    }
    let connection = Rc::new(Connection::new(Rc::clone(&proxy), peer));
    let Ok(server) = connection.open().await else {
        return proxy.tell(ToRelay::Opened { alias, is_open: false });
    };
    let Ok(client) = proxy.admit(alias).await else { return };
    let Ok(socket) = client.as_fd().try_clone_to_owned() else { return };
    let outcome = tokio::select! {
        biased;
        forbidden = connection.until_forbidden() => forbidden,
        carried = carry(&connection, client, server) => carried,
    };
    if outcome.is_err() {
        // This makes the close a reset, which no client takes for the end of an answer.
        let _ = set_socket_linger(&socket, Some(Duration::ZERO));
    }
}

async fn carry(connection: &Rc<Connection>, mut client: TcpStream, mut server: TcpStream) -> io::Result<()> {
    let Preamble { opening, unsent, has_begun } = read_preamble(connection, &mut client, &mut server).await?;
    match opening {
        Opening::Http if !has_begun => {
            return http::serve(connection, rewound(unsent, client), server, Scheme::Http).await;
        }
        Opening::Tls(name) if !has_begun => {
            if connection.aim(Some(&name)).await? {
                server = connection.dial().await?;
            }
            let interceptor = {
                let policy = connection.proxy.policy.borrow();
                policy.interceptor.clone().filter(|_| policy.adds_headers(&name))
            };
            if let Some(interceptor) = interceptor {
                let client = interceptor.accept(&name, rewound(unsent, client)).await?;
                return http::serve(connection, client, server, Scheme::Https { name, interceptor }).await;
            }
            connection.is_sealed.set(true);
        }
        Opening::Other if !WEB_PORTS.contains(&connection.peer.port()) || is_ssh(&unsent) => {
            connection.assume_name()?;
        }
        Opening::LongWord if !WEB_PORTS.contains(&connection.peer.port()) => {
            connection.assume_name()?;
            return carry_long_line(connection, client, server, unsent).await;
        }
        // The client has closed its side with no word.
        Opening::Undecided => connection.assume_name()?,
        _ => allow_unchecked(connection)?,
    }
    server.write_all(&unsent).await?;
    drop(unsent);
    copy_bidirectional_with_sizes(&mut client, &mut server, COPY_BUFFER_BYTES, COPY_BUFFER_BYTES).await?;
    Ok(())
}

/// The connection could be for any site at its address, so that address itself must be open.
fn allow_unchecked(connection: &Connection) -> io::Result<()> {
    if !connection.is_open_by_address() {
        return Err(connection.refuse(connection.target().name.as_deref(), Reason::Nameless));
    }
    connection.is_unchecked.set(true);
    connection.assume_name()
}

/// Passes a long first word on as data, but not the end of its line if that would make it a request.
async fn carry_long_line(
    connection: &Connection,
    mut client: TcpStream,
    mut server: TcpStream,
    unsent: Vec<u8>,
) -> io::Result<()> {
    let ((from_client, mut to_client), (from_server, mut to_server)) = (client.split(), server.split());
    let mut from_client = BufReader::with_capacity(COPY_BUFFER_BYTES, from_client);
    let out = async {
        let (mut line, mut piece) = (LongLine::new(), unsent);
        let mut opening = Opening::LongWord;
        while matches!(opening, Opening::LongWord | Opening::Undecided) {
            to_server.write_all(&piece).await?;
            piece.resize(OPENING_BUFFER_BYTES, 0);
            let length = from_client.read(&mut piece).await?;
            piece.truncate(length);
            opening = if length == 0 { Opening::Other } else { line.extend(&piece) };
        }
        if opening != Opening::Other {
            allow_unchecked(connection)?;
        }
        to_server.write_all(&piece).await?;
        copy_buf(&mut from_client, &mut to_server).await?;
        to_server.shutdown().await
    };
    let back = async {
        copy_buf(&mut BufReader::with_capacity(COPY_BUFFER_BYTES, from_server), &mut to_client).await?;
        to_client.shutdown().await
    };
    tokio::try_join!(out, back).map(drop)
}

/// Its first line has at most 255 bytes. See RFC 4253, 4.2.
fn is_ssh(said: &[u8]) -> bool {
    said.starts_with(b"SSH-") && said.iter().take(255).any(|&byte| byte == b'\n')
}

/// Meanwhile a server that speaks first is heard. No byte reaches the server that would complete a request line.
async fn read_preamble(
    connection: &Connection,
    client: &mut TcpStream,
    server: &mut TcpStream,
) -> io::Result<Preamble> {
    let (mut said, mut heard) = (Vec::new(), vec![0; OPENING_BUFFER_BYTES]);
    let (mut sent, mut has_begun, mut is_server_done) = (0, false, false);
    let may_guess = !WEB_PORTS.contains(&connection.peer.port()) || connection.is_open_by_address();
    let mut opening = Opening::Undecided;
    while matches!(opening, Opening::Undecided | Opening::Unfinished) {
        let is_waiting = may_guess && opening == Opening::Undecided && sent < said.len();
        said.reserve(OPENING_BUFFER_BYTES);
        tokio::select! {
            biased;
            length = client.read_buf(&mut said) => {
                opening = match (length?, &opening) {
                    (0, Opening::Undecided) if said.is_empty() => break,
                    (0, Opening::Undecided) if !said.contains(&b'/') => Opening::Other,
                    (0, _) => Opening::Nameless,
                    _ => Opening::of(&said),
                };
            }
            length = server.read(&mut heard), if !is_server_done => {
                connection.assume_name()?;
                has_begun = true;
                match length? {
                    0 => {
                        is_server_done = true;
                        client.shutdown().await?;
                    }
                    length => client.write_all(&heard[..length]).await?,
                }
            }
            () = sleep(if has_begun { Duration::ZERO } else { UNDECIDED_DELAY }), if is_waiting => {
                connection.assume_name()?;
                has_begun = true;
                server.write_all(&said[sent..]).await?;
                sent = said.len();
            }
        }
    }
    Ok(Preamble { opening, unsent: said.split_off(sent), has_begun })
}

/// The client, as if `said` had not been read.
fn rewound(said: Vec<u8>, client: TcpStream) -> Box<dyn Io> {
    let (reader, writer) = tokio::io::split(client);
    Box::new(tokio::io::join(Cursor::new(said).chain(reader), writer))
}
