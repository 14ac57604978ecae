//! One chunk, and the keys that name and encrypt it.
//!
//! ```text
//! format (1 byte) | encoding (1) | payload, in AES-256-GCM | its tag (16) | CRC-32 of all that (4)
//! ```
//!
//! The name is a keyed hash of the part and the payload, and its first bytes are the nonce. So a name always stands for
//! the same stored bytes, and storing a chunk twice changes nothing. The CRC lets a server, which has no key, notice
//! damage in what it copies.

use bytes::{BufMut, Bytes};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use sandfleet_events::{CheckpointKey, ChunkId, Digest, PartId};

use crate::error::FormatError;
use crate::manifest::{CHUNK_PLAIN_BYTES, Fingerprint};

/// Of chunks and of the manifests in them. Every later release must read it.
const FORMAT: u8 = 1;
const RAW: u8 = 0;
const LZ4: u8 = 1;
const HEAD_BYTES: usize = 2;
const TAG_BYTES: usize = 16;
const CRC_BYTES: usize = 4;
/// As stored. With its envelope, a chunk fits one message of NATS.
pub const MAX_CHUNK_BYTES: usize = HEAD_BYTES + CHUNK_PLAIN_BYTES + TAG_BYTES + CRC_BYTES;
/// A name is the HMAC of the fingerprints of such pieces, which is several times as fast as that of the bytes.
const NAMED_PIECE_BYTES: usize = 16 << 10;

/// A chunk as it is stored.
#[derive(Clone)]
pub struct Sealed {
    pub name: Digest,
    pub bytes: Bytes,
}

pub struct Keys {
    secret: hmac::Key,
    names: hmac::Key,
    fingerprints: LessSafeKey,
}

fn cipher(key: &hmac::Tag) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key.as_ref()).expect("SHA-256 gives a key of AES-256"))
}

fn nonce(name: Digest) -> Nonce {
    Nonce::try_assume_unique_for_key(&<[u8; 32]>::from(name)[..NONCE_LEN]).expect("the length is a nonce's")
}

/// Binds a chunk to its name, so that no other chunk of the part can stand in for it.
fn associated(head: &[u8], name: Digest) -> Aad<Vec<u8>> {
    Aad::from([head, name.to_string().as_bytes()].concat())
}

/// Whether a stored chunk has its own checksum. Only [`Keys::open`] shows that it is the chunk that was asked for.
pub fn is_intact(stored: &[u8]) -> bool {
    stored.split_last_chunk::<CRC_BYTES>().is_some_and(|(rest, crc)| {
        rest.len() >= HEAD_BYTES + TAG_BYTES && crc32fast::hash(rest) == u32::from_be_bytes(*crc)
    })
}

impl Keys {
    pub fn new(key: &CheckpointKey) -> Self {
        let secret = hmac::Key::new(hmac::HMAC_SHA256, &key.secret);
        Self {
            names: hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&secret, b"names").as_ref()),
            fingerprints: cipher(&hmac::sign(&secret, b"fingerprints")),
            secret,
        }
    }

    fn cipher_of(&self, part: PartId) -> LessSafeKey {
        cipher(&hmac::sign(&self.secret, format!("part {part}").as_bytes()))
    }

    /// Overwrites `bytes`. Under a fixed nonce, GCM's tag is a universal hash: whoever lacks the key cannot make two
    /// pages collide. That holds while tags stay secret, so they are stored only inside chunks, and the ciphertext never.
    pub(crate) fn fingerprint(&self, bytes: &mut [u8]) -> Fingerprint {
        let nonce = Nonce::assume_unique_for_key([0; NONCE_LEN]);
        let tag = self.fingerprints.seal_in_place_separate_tag(nonce, Aad::empty(), bytes);
        tag.expect("a page is short enough").as_ref().try_into().expect("a tag has 16 bytes")
    }

    fn name(&self, part: PartId, head: &[u8], payload: &[u8]) -> Digest {
        let mut name = hmac::Context::with_key(&self.names);
        name.update(&part.plain().0.to_be_bytes());
        name.update(head);
        let mut copy = Vec::with_capacity(NAMED_PIECE_BYTES);
        for piece in payload.chunks(NAMED_PIECE_BYTES) {
            piece.clone_into(&mut copy);
            name.update(&self.fingerprint(&mut copy));
        }
        <[u8; 32]>::try_from(name.sign().as_ref()).expect("SHA-256 has 32 bytes").into()
    }

    /// `plain` has at most [`CHUNK_PLAIN_BYTES`].
    pub(crate) fn seal(&self, part: PartId, plain: &[u8]) -> Sealed {
        let room = lz4_flex::block::get_maximum_output_size(plain.len());
        let mut stored = vec![0; HEAD_BYTES + room + TAG_BYTES + CRC_BYTES];
        let packed = lz4_flex::block::compress_into(plain, &mut stored[HEAD_BYTES..]);
        // A small gain is not worth a pass of its own at each restore.
        let encoding = if let Some(length) = packed.ok().filter(|&length| length < plain.len() / 16 * 15) {
            stored.truncate(HEAD_BYTES + length);
            LZ4
        } else {
            stored.truncate(HEAD_BYTES);
            stored.put_slice(plain);
            RAW
        };
        let (head, payload) = stored.split_at_mut(HEAD_BYTES);
        head.copy_from_slice(&[FORMAT, encoding]);
        let name = self.name(part, head, payload);
        let tag =
            self.cipher_of(part).seal_in_place_separate_tag(nonce(name), associated(head, name), payload);
        stored.put_slice(tag.expect("a chunk is short enough").as_ref());
        stored.put_u32(crc32fast::hash(&stored));
        Sealed { name, bytes: stored.into() }
    }

    /// Verifies and decrypts a chunk, in place.
    pub fn open(&self, chunk: ChunkId, mut stored: Vec<u8>) -> Result<Bytes, FormatError> {
        if let Some(&format) = stored.first().filter(|&&format| format > FORMAT && is_intact(&stored)) {
            return Err(FormatError::LaterFormat(format));
        }
        let sealed_bytes = stored.len().saturating_sub(CRC_BYTES);
        let (head, sealed) =
            stored[..sealed_bytes].split_at_mut_checked(HEAD_BYTES).ok_or(FormatError::Damaged)?;
        let opened =
            self.cipher_of(chunk.part).open_in_place(nonce(chunk.name), associated(head, chunk.name), sealed);
        let payload = HEAD_BYTES..HEAD_BYTES + opened.map_err(|_| FormatError::Damaged)?.len();
        match stored[..HEAD_BYTES] {
            [FORMAT, RAW] => Ok(Bytes::from(stored).slice(payload)),
            [FORMAT, LZ4] => {
                let mut plain = vec![0; CHUNK_PLAIN_BYTES];
                let length = lz4_flex::block::decompress_into(&stored[payload], &mut plain);
                plain.truncate(length.map_err(|_| FormatError::Damaged)?);
                Ok(plain.into())
            }
            _ => Err(FormatError::Damaged),
        }
    }
}
