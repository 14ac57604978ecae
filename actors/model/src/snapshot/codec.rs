//! A snapshot in bytes: the line `sandfleet snapshot REVISION`, parts, and the SHA-256 of all that.
//!
//! A part is its length in 4 bytes, big-endian, and a MessagePack map. A length of 0 ends the parts.

use std::borrow::Cow;
use std::sync::Arc;

use sandfleet_events::executor::Decision;
use sandfleet_events::frame::FrameError;
use sandfleet_events::{
    Digest, PoolId, REVISION, Template, TenantId, TenantLimits, Token, TokenId, Versioned, WorkerId, frame,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::{Header, Snapshot};
use crate::parallel::map_on_all_cores;
use crate::records::packed::PackedGroup;
use crate::records::sandbox::SandboxRecord;
use crate::records::worker::WorkerRecord;
use crate::state::backlogs::StoredBacklog;
use crate::state::ended::EndedEntry;
use crate::state::keys::KeyRecord;
use crate::state::pools::PoolEntry;
use crate::state::spills::Spill;
use crate::state::used_ids::TenantsIds;
use crate::usage::accounts::StoredAccount;
use crate::usage::ledger::Ledger;

const MAGIC: &[u8] = b"sandfleet snapshot ";

/// In base64 it still leaves a frame room for what came before it.
const PIECE_BYTES: usize = 256 << 10;
const ITEMS_PER_PART: usize = 256;
/// The largest part is a worker with a million bindings.
const MAX_PART_BYTES: usize = 512 << 20;
/// This much is gathered before it is decoded, so that every core has a share.
const BATCH_BYTES: usize = 4 << 20;
const CHECKSUM_BYTES: usize = 32;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SnapshotError {
    #[error("it is not a sandfleet snapshot")]
    NotASnapshot,
    #[error("it is cut short or altered, since its checksum does not match")]
    Damaged,
    #[error("it holds something that this release does not know ({0}): upgrade sandfleet")]
    Unknown(String),
    #[error("it contradicts itself ({0})")]
    Unsound(String),
}

impl From<SnapshotError> for FrameError {
    fn from(error: SnapshotError) -> Self {
        match error {
            SnapshotError::Unknown(what) => Self::Unknown(what),
            error => Self::Damaged(format!("the state that it restores: {error}")),
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Part<'a> {
    Header(Box<Header>),
    Tenants(Cow<'a, [(TenantId, Versioned<TenantLimits>)]>),
    Tokens(Cow<'a, [(Arc<Token>, Digest)]>),
    Revoked(Cow<'a, [TokenId]>),
    Templates(Cow<'a, [Arc<Template>]>),
    Pools(Cow<'a, [(PoolId, PoolEntry)]>),
    Tombstones(Cow<'a, [WorkerId]>),
    Workers(Cow<'a, [Arc<WorkerRecord>]>),
    Sandboxes(Cow<'a, [Arc<SandboxRecord>]>),
    Ended(Cow<'a, [EndedEntry]>),
    Spills(Cow<'a, [Spill]>),
    Outbox(Cow<'a, [(u64, Decision)]>),
    Keys(Cow<'a, KeyRecord>),
    UsedIds(Cow<'a, [TenantsIds]>),
    Hibernated(PackedGroup),
    Account(StoredAccount),
    Backlogs(Cow<'a, [StoredBacklog]>),
    Manifests(Vec<Arc<crate::state::manifests::ManifestRecord>>),
}

fn parts<'a, T: Clone>(
    items: &'a [T],
    each: usize,
    part: fn(Cow<'a, [T]>) -> Part<'a>,
) -> impl Iterator<Item = Part<'a>> {
    items.chunks(each).map(move |items| part(Cow::Borrowed(items)))
}

/// The line names the log's revision, so that an earlier release cannot skip the event that raised it.
fn first_line(revision: u32) -> Vec<u8> {
    [MAGIC, format!("{revision}\n").as_bytes()].concat()
}

impl Snapshot {
    /// The snapshot's bytes, made as they are asked for. They are the same each time.
    pub fn pieces(&self) -> impl Iterator<Item = Vec<u8>> {
        let keys = (self.revision() >= 2).then_some(Part::Keys(Cow::Borrowed(&self.keys)));
        let mut usage = self.usage.clone();
        // A reader of revision 1 would stop at such a part, so for it they stay in the header.
        let accounts = usage.as_mut().filter(|_| self.revision() >= 2).map(Ledger::take_accounts);
        // They may be more than one part can hold.
        let mut header = Header { usage, ..self.header.clone() };
        header.assets.manifests = Arc::default();
        let mut manifests = self.header.assets.manifests.all().cloned();
        let manifests = std::iter::from_fn(move || {
            Some(manifests.by_ref().take(ITEMS_PER_PART).collect::<Vec<_>>()).filter(|part| !part.is_empty())
        });
        let mut parts = [Part::Header(Box::new(header))]
            .into_iter()
            .chain(parts(&self.tenants, ITEMS_PER_PART, Part::Tenants))
            .chain(parts(&self.tokens, ITEMS_PER_PART, Part::Tokens))
            .chain(parts(&self.revoked, ITEMS_PER_PART, Part::Revoked))
            .chain(parts(&self.templates, ITEMS_PER_PART, Part::Templates))
            .chain(parts(&self.pools, 1, Part::Pools))
            .chain(parts(&self.tombstones, ITEMS_PER_PART, Part::Tombstones))
            .chain(parts(&self.workers, 1, Part::Workers))
            .chain(parts(&self.sandboxes, ITEMS_PER_PART, Part::Sandboxes))
            .chain(PackedGroup::all_of(&self.packed, ITEMS_PER_PART).map(Part::Hibernated))
            .chain(parts(&self.ended, ITEMS_PER_PART, Part::Ended))
            .chain(parts(&self.spills, ITEMS_PER_PART, Part::Spills))
            .chain(parts(&self.outbox, 1, Part::Outbox))
            .chain(keys)
            .chain(accounts.into_iter().flatten().map(Part::Account))
            .chain(manifests.map(Part::Manifests))
            .chain(parts(&self.backlogs, 1, Part::Backlogs))
            .chain(parts(&self.used_ids, 1, Part::UsedIds));
        let mut unsent = first_line(self.revision());
        let mut checksum = Some(Sha256::new_with_prefix(&unsent));
        std::iter::from_fn(move || {
            while unsent.len() < PIECE_BYTES
                && let Some(mut sum) = checksum.take()
            {
                let bytes = parts
                    .next()
                    .map(|part| rmp_serde::to_vec_named(&part).expect("parts have known lengths"));
                let bytes = bytes.unwrap_or_default();
                for bytes in [&(bytes.len() as u32).to_be_bytes()[..], &bytes] {
                    sum.update(bytes);
                    unsent.extend_from_slice(bytes);
                }
                if bytes.is_empty() { unsent.extend(sum.finalize()) } else { checksum = Some(sum) }
            }
            (!unsent.is_empty()).then(|| unsent.drain(..unsent.len().min(PIECE_BYTES)).collect())
        })
    }

    fn add(&mut self, part: Part<'_>) {
        match part {
            Part::Header(header) => {
                self.header = *header;
                self.usage = self.header.usage.take();
            }
            Part::Tenants(items) => self.tenants.extend(items.into_owned()),
            Part::Tokens(items) => self.tokens.extend(items.into_owned()),
            Part::Revoked(items) => self.revoked.extend(items.into_owned()),
            Part::Templates(items) => self.templates.extend(items.into_owned()),
            Part::Pools(items) => self.pools.extend(items.into_owned()),
            Part::Tombstones(items) => self.tombstones.extend(items.into_owned()),
            Part::Workers(items) => self.workers.extend(items.into_owned()),
            Part::Sandboxes(items) => self.sandboxes.extend(items.into_owned()),
            Part::Hibernated(group) => self.packed.extend(group.into_records()),
            Part::Ended(items) => self.ended.extend(items.into_owned()),
            Part::Spills(items) => self.spills.extend(items.into_owned()),
            Part::UsedIds(items) => self.used_ids.extend(items.into_owned()),
            Part::Keys(keys) => self.keys = keys.into_owned(),
            Part::Account(account) => self.usage.get_or_insert_default().put_account(account),
            Part::Backlogs(items) => self.backlogs.extend(items.into_owned()),
            Part::Manifests(items) => {
                let manifests = Arc::make_mut(&mut self.header.assets.manifests);
                items.into_iter().for_each(|record| manifests.save(record));
            }
            Part::Outbox(items) => self.outbox.extend(items.into_owned()),
        }
    }
}

/// Reads a snapshot from pieces of any size. A length field alone allocates nothing.
#[derive(Default)]
pub struct Decoder {
    snapshot: Snapshot,
    /// The last bytes so far, which may turn out to be the checksum.
    tail: Vec<u8>,
    checksum: Sha256,
    unread: Vec<u8>,
    bytes_read: usize,
    stage: Stage,
}

#[derive(Default, PartialEq)]
enum Stage {
    #[default]
    FirstLine,
    Parts,
    Ended,
    /// Only the checksum can tell damage from a later release, so it reads on.
    Failed(SnapshotError),
}

impl Decoder {
    /// False if a snapshot cannot end with this one of [`Snapshot::pieces`], so that an unfinished one need not be read.
    pub fn may_end_with(piece: &[u8]) -> bool {
        piece.len() < PIECE_BYTES || piece[..piece.len() - CHECKSUM_BYTES].ends_with(&[0; 4])
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.tail.extend_from_slice(bytes);
        let summed = self.tail.drain(..self.tail.len().saturating_sub(CHECKSUM_BYTES));
        self.checksum.update(summed.as_slice());
        if matches!(self.stage, Stage::Failed(_)) {
            return;
        }
        self.unread.extend_from_slice(summed.as_slice());
        drop(summed);
        // Batches start small, so that a small snapshot is read in the same way as a large one.
        if self.unread.len() >= BATCH_BYTES.min(self.bytes_read) {
            self.read_gathered();
        }
    }

    fn read_gathered(&mut self) {
        let unread = std::mem::take(&mut self.unread);
        let (mut rest, mut parts) = (&unread[..], Vec::new());
        let cut = self.cut(&mut rest, &mut parts);
        let decoded = map_on_all_cores(&parts, unread.len() >= BATCH_BYTES, |bytes| frame::read(bytes));
        let added = decoded.into_iter().try_for_each(|part| part.map(|part| self.snapshot.add(part)));
        // The parser's own message could quote an env value.
        if let Err(error) = added.map_err(|_| SnapshotError::Unknown("a part".to_owned())).and(cut) {
            self.stage = Stage::Failed(error);
        }
        let read = unread.len() - rest.len();
        self.unread = unread;
        self.bytes_read += read;
        self.unread.drain(..read);
    }

    /// Moves the parts that are whole from `rest` to `parts`.
    fn cut<'a>(&mut self, rest: &mut &'a [u8], parts: &mut Vec<&'a [u8]>) -> Result<(), SnapshotError> {
        if self.stage == Stage::FirstLine {
            let Some(line) = rest.split_off(..first_line(REVISION).len()) else { return Ok(()) };
            if (1..=REVISION).all(|revision| line != first_line(revision)) {
                let later = SnapshotError::Unknown("a later format".to_owned());
                return Err(if line.starts_with(MAGIC) { later } else { SnapshotError::NotASnapshot });
            }
            self.stage = Stage::Parts;
        }
        while self.stage == Stage::Parts
            && let Some((length, after)) = rest.split_first_chunk()
        {
            let length = u32::from_be_bytes(*length) as usize;
            if length > MAX_PART_BYTES {
                return Err(SnapshotError::Unsound("a part is too long".to_owned()));
            }
            let Some((bytes, after)) = after.split_at_checked(length) else { return Ok(()) };
            *rest = after;
            if bytes.is_empty() {
                self.stage = Stage::Ended;
            } else {
                parts.push(bytes);
            }
        }
        if self.stage == Stage::Ended && !rest.is_empty() {
            return Err(SnapshotError::Unsound("bytes follow its last part".to_owned()));
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Snapshot, SnapshotError> {
        self.read_gathered();
        match self.stage {
            Stage::FirstLine | Stage::Failed(SnapshotError::NotASnapshot) => Err(SnapshotError::NotASnapshot),
            _ if self.checksum.finalize()[..] != self.tail => Err(SnapshotError::Damaged),
            Stage::Parts => Err(SnapshotError::Damaged),
            Stage::Failed(error) => Err(error),
            Stage::Ended => self.snapshot.check().map(|()| self.snapshot).map_err(SnapshotError::Unsound),
        }
    }
}
