//! `sandfleet puller`: the registry's client, inside a sandbox of the tenant who names the image.
//!
//! It serves one connection, a server's, and ends with it. Each message is a line of JSON:
//!
//! 1. The server sends an [`Order`], and gets a `Result<Found, String>`.
//! 2. For each layer that it wants, it sends the `Layer`, and gets pieces until it has every byte. A piece is a
//!    `Result<usize, String>` and that many bytes.
//!
//! The tenant can change all that runs in its sandbox, so the server verifies what it gets.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::num::NonZeroU16;
use std::sync::Arc;

use anyhow::Context;
use rustls::crypto::CryptoProvider;
use sandfleet_events::{Image, Layer, RegistryLogin};
use serde::{Deserialize, Serialize};

use crate::source::Source;

/// The subcommand.
pub const WORD: &str = "puller";
pub const PORT: NonZeroU16 = NonZeroU16::new(7430).expect("it is not 0");
pub const MAX_PIECE_BYTES: usize = 256 << 10;
/// For each layer whose download breaks off.
const MAX_ATTEMPTS: usize = 3;

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub reference: String,
    pub mirror: Option<String>,
    pub login: Option<RegistryLogin>,
    /// Certificates to trust beside the worker's, in DER.
    pub authorities: Vec<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
pub struct Found {
    pub image: Image,
    /// The reference in full, with the digest that it stood for.
    pub name: String,
}

pub fn run(crypto: Arc<CryptoProvider>) -> anyhow::Result<()> {
    let (mut server, _) = TcpListener::bind((Ipv4Addr::LOCALHOST, PORT.get()))?.accept()?;
    server.set_nodelay(true)?;
    let mut lines = BufReader::new(server.try_clone()?).lines();
    let Order { reference, mirror, login, authorities } =
        serde_json::from_str(&lines.next().context("the server sent no order")??)?;
    let opened = reference
        .parse()
        .and_then(|reference| Source::pull(&reference, mirror.as_deref(), login, authorities, crypto));
    let found =
        opened.as_ref().map(|source| Found { image: source.image.clone(), name: source.name.clone() });
    send(&mut server, found)?;
    // The last answer must not be lost with the sandbox, so only the server hangs up.
    for line in lines {
        let (layer, Ok(source)) = (serde_json::from_str(&line?)?, &opened) else { break };
        let mut sent = 0;
        let mut outcome = Ok(());
        for _ in 0..MAX_ATTEMPTS {
            outcome = send_layer(&mut server, source, layer, &mut sent);
            let is_damaged = |error: &io::Error| error.kind() == io::ErrorKind::InvalidData;
            if outcome.as_ref().err().is_none_or(|error| error.downcast_ref().is_some_and(is_damaged)) {
                break;
            }
        }
        if let Err(error) = &outcome {
            send::<usize>(&mut server, Err(error))?;
        }
    }
    Ok(())
}

fn send<T: Serialize>(server: &mut TcpStream, answer: Result<T, &anyhow::Error>) -> io::Result<()> {
    let mut line = serde_json::to_vec(&answer.map_err(|error| format!("{error:#}")))?;
    line.push(b'\n');
    server.write_all(&line)
}

/// Goes on after the bytes that were `sent`.
fn send_layer(server: &mut TcpStream, source: &Source, layer: Layer, sent: &mut u64) -> anyhow::Result<()> {
    let mut content = source.read(layer)?;
    io::copy(&mut content.by_ref().take(*sent), &mut io::sink())?;
    let mut piece = Vec::with_capacity(MAX_PIECE_BYTES);
    while content.by_ref().take(MAX_PIECE_BYTES as u64).read_to_end(&mut piece)? > 0 {
        send(server, Ok(piece.len()))?;
        server.write_all(&piece)?;
        *sent += piece.len() as u64;
        piece.clear();
    }
    Ok(())
}
