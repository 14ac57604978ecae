//! Mends what gVisor saves of epolls, in versions from before April 2026.
//!
//! Those can save a registration that has been deleted, because a living one still points to it. A restore queues every
//! registration, and so the program gets an event for something that it has freed. One that is marked as queued already
//! is left alone, so this sets that mark on each that no epoll holds.
//!
//! The state is in the encoding of gVisor's package `pkg/state/wire`. It comes from the sandbox, and may be anything.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{bail, ensure};

use super::state_file::{self, StateFile};

/// The date in the version of the first release that needs no repair.
const MENDED_FROM: u32 = 20_260_406;
const REGISTRATION_TYPE: &[u8] = b"pkg/sentry/vfs.epollInterest";
/// An epoll holds its registrations in a map with keys of this type.
const KEY_TYPE: &[u8] = b"pkg/sentry/vfs.epollInterestKey";
const QUEUED_FIELD: &[u8] = b"ready";
/// False is written as `NIL`.
const TRUE: [u8; 2] = [tag::BOOL as u8, 1];
const MAX_DEPTH: u32 = 200;
const MAX_NAME_BYTES: u64 = 256;
/// Set in the number of objects with which a graph begins.
const COUNT_FLAG: u64 = 1 << 63;

/// What comes before a value, and tells its kind.
mod tag {
    pub const BOOL: u64 = 0;
    pub const UINT: u64 = 2;
    /// The kinds from `BOOL` to this one are each one number.
    pub const FLOAT_64: u64 = 4;
    pub const NIL: u64 = 5;
    pub const REFERENCE: u64 = 6;
    pub const STRING: u64 = 7;
    pub const SLICE: u64 = 8;
    pub const ARRAY: u64 = 9;
    pub const MAP: u64 = 10;
    pub const STRUCT: u64 = 11;
    pub const NO_FIELDS: u64 = 12;
    pub const FIELDS: u64 = 13;
    pub const INTERFACE: u64 = 14;
    pub const COMPLEX_64: u64 = 15;
    pub const COMPLEX_128: u64 = 16;
    pub const TYPE: u64 = 17;
}

pub(super) fn is_needed_by(version: &str) -> bool {
    let date = version.split(|it: char| !it.is_ascii_digit()).find(|digits| digits.len() == 8);
    date.and_then(|date| date.parse().ok()).is_none_or(|date: u32| date < MENDED_FROM)
}

pub(super) fn repair(state: &Path) -> anyhow::Result<()> {
    let offsets = find_deleted(BufReader::new(StateFile::open(state)?))?;
    if !offsets.is_empty() {
        state_file::replace_bytes(state, &offsets, &TRUE)?;
    }
    Ok(())
}

/// The offset of the mark of each deleted registration that is not marked.
fn find_deleted(input: impl BufRead) -> anyhow::Result<Vec<u64>> {
    let (mut parser, mut offsets) = (Parser { input, offset: 0, graph: Graph::default() }, Vec::new());
    while !parser.input.fill_buf()?.is_empty() {
        let Graph { held, unmarked, .. } = parser.read_graph()?;
        offsets.extend(unmarked.iter().filter(|it| !held.contains(&it.id)).map(|it| it.mark_offset));
    }
    Ok(offsets)
}

struct Registration {
    id: u64,
    mark_offset: u64,
}

/// What has been found in one graph of objects. Types are numbered from 1, as they come.
#[derive(Default)]
struct Graph {
    type_count: u64,
    key_type: Option<u64>,
    registration_type: Option<u64>,
    /// The place of the mark among a registration's fields.
    queued_field: u64,
    /// The object that is being read.
    object_id: u64,
    held: HashSet<u64>,
    unmarked: Vec<Registration>,
}

#[derive(PartialEq)]
enum Value {
    ReferenceTo(u64),
    StructOf(u64),
    Other,
}

struct Parser<R> {
    input: R,
    offset: u64,
    graph: Graph,
}

/// Values of these kinds take no bytes, so their number need not be bounded by the file's size.
fn is_empty(kind: u64) -> bool {
    kind == tag::NIL || kind == tag::NO_FIELDS
}

impl<R: BufRead> Parser<R> {
    fn read_graph(&mut self) -> anyhow::Result<Graph> {
        let mut objects_left = self.number()? & !COUNT_FLAG;
        while objects_left > 0 {
            match self.number()? {
                tag::TYPE => self.read_type()?,
                tag::UINT => {
                    self.graph.object_id = self.number()?;
                    self.tagged_value(0)?;
                    objects_left -= 1;
                }
                other => bail!("a value of kind {other} stands between its objects"),
            }
        }
        Ok(std::mem::take(&mut self.graph))
    }

    fn read_type(&mut self) -> anyhow::Result<()> {
        self.graph.type_count += 1;
        let (id, name) = (self.graph.type_count, self.name()?);
        if name == KEY_TYPE {
            self.graph.key_type = Some(id);
        }
        for place in 0..self.number()? {
            if self.name()? == QUEUED_FIELD && name == REGISTRATION_TYPE {
                self.graph.registration_type = Some(id);
                self.graph.queued_field = place;
            }
        }
        Ok(())
    }

    fn tagged_value(&mut self, depth: u32) -> anyhow::Result<Value> {
        let kind = self.number()?;
        self.value(kind, depth)
    }

    fn value(&mut self, kind: u64, depth: u32) -> anyhow::Result<Value> {
        ensure!(depth < MAX_DEPTH, "its values are nested too deeply");
        let depth = depth + 1;
        match kind {
            tag::BOOL..=tag::FLOAT_64 => _ = self.number()?,
            tag::COMPLEX_64 | tag::COMPLEX_128 => _ = [self.number()?, self.number()?],
            tag::NIL | tag::NO_FIELDS => {}
            tag::STRING => _ = self.name()?,
            tag::REFERENCE => return self.reference(depth).map(Value::ReferenceTo),
            tag::SLICE => _ = [self.number()?, self.number()?, self.reference(depth)?],
            tag::ARRAY => self.array(depth)?,
            tag::MAP => self.map(depth)?,
            tag::STRUCT => return self.structure(depth).map(Value::StructOf),
            tag::FIELDS => self.fields(None, depth)?,
            tag::INTERFACE => {
                self.type_spec(depth)?;
                self.tagged_value(depth)?;
            }
            other => bail!("it has a value of the unknown kind {other}"),
        }
        Ok(Value::Other)
    }

    /// Gives its type.
    fn structure(&mut self, depth: u32) -> anyhow::Result<u64> {
        let (of_type, kind) = (self.number()?, self.number()?);
        if kind == tag::FIELDS && Some(of_type) == self.graph.registration_type {
            self.fields(Some(self.graph.queued_field), depth)?;
        } else {
            self.value(kind, depth)?;
        }
        Ok(of_type)
    }

    fn fields(&mut self, queued_field: Option<u64>, depth: u32) -> anyhow::Result<()> {
        for place in 0..self.number()? {
            let (mark_offset, kind) = (self.offset, self.number()?);
            if kind == tag::NIL && Some(place) == queued_field {
                self.graph.unmarked.push(Registration { id: self.graph.object_id, mark_offset });
            }
            self.value(kind, depth)?;
        }
        Ok(())
    }

    /// Only the first element has a tag.
    fn array(&mut self, depth: u32) -> anyhow::Result<()> {
        let length = self.number()?;
        let kind = if length == 0 { tag::NIL } else { self.number()? };
        if is_empty(kind) { Ok(()) } else { (0..length).try_for_each(|_| self.value(kind, depth).map(drop)) }
    }

    /// Only the first key and the first value have tags.
    fn map(&mut self, depth: u32) -> anyhow::Result<()> {
        let (mut key_kind, mut value_kind) = (tag::NIL, tag::NIL);
        for place in 0..self.number()? {
            if place == 0 {
                key_kind = self.number()?;
            }
            let key = self.value(key_kind, depth)?;
            if place == 0 {
                value_kind = self.number()?;
            }
            if let Value::ReferenceTo(id) = self.value(value_kind, depth)?
                && Some(key) == self.graph.key_type.map(Value::StructOf)
            {
                self.graph.held.insert(id);
            }
            if is_empty(key_kind) && is_empty(value_kind) {
                break;
            }
        }
        Ok(())
    }

    /// Gives the object's id. A path into the object may follow, of indexes and names.
    fn reference(&mut self, depth: u32) -> anyhow::Result<u64> {
        let (id, steps) = (self.number()?, self.number()?);
        for _ in 0..steps {
            // A name comes after its negated length, and the lowest bit is the sign.
            let step = self.number()?;
            if step % 2 == 1 {
                self.skip(step / 2 + 1)?;
            }
        }
        if steps > 0 {
            self.type_spec(depth)?;
        }
        Ok(id)
    }

    fn type_spec(&mut self, depth: u32) -> anyhow::Result<()> {
        ensure!(depth < MAX_DEPTH, "its types are nested too deeply");
        // A named type, a pointer or a slice, an array, a map, and none.
        let (numbers, inner_types) = match self.number()? {
            0 => (1, 0),
            1 | 3 => (0, 1),
            2 => (1, 1),
            4 => (0, 2),
            5 => (0, 0),
            other => bail!("it has a type of the unknown kind {other}"),
        };
        (0..numbers).try_for_each(|_| self.number().map(drop))?;
        (0..inner_types).try_for_each(|_| self.type_spec(depth + 1))
    }

    /// The start of a string.
    fn name(&mut self) -> anyhow::Result<Vec<u8>> {
        let length = self.number()?;
        let mut name = vec![0; length.min(MAX_NAME_BYTES) as usize];
        self.input.read_exact(&mut name)?;
        self.offset += name.len() as u64;
        self.skip(length - name.len() as u64)?;
        Ok(name)
    }

    fn skip(&mut self, bytes: u64) -> anyhow::Result<()> {
        if bytes > 0 {
            ensure!(
                io::copy(&mut (&mut self.input).take(bytes), &mut io::sink())? == bytes,
                "it is cut short"
            );
            self.offset += bytes;
        }
        Ok(())
    }

    /// Seven bits a byte, the lowest first.
    fn number(&mut self) -> anyhow::Result<u64> {
        let mut number = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let mut byte = [0];
            self.input.read_exact(&mut byte)?;
            self.offset += 1;
            number |= u64::from(byte[0] & 0x7f) << shift;
            if byte[0] < 0x80 {
                return Ok(number);
            }
        }
        bail!("it has a number of over 64 bits")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The registrations 2 and 3, and a map that holds only the first.
    fn graph() -> Vec<u8> {
        let text = |text: &[u8]| [&[text.len() as u8], text].concat();
        let count = vec![0x83, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 1];
        let key_type = [vec![17], text(KEY_TYPE), vec![0]].concat();
        let own_type =
            [vec![17], text(REGISTRATION_TYPE), vec![2], text(b"mask"), text(QUEUED_FIELD)].concat();
        let map = vec![2, 1, 10, 1, 11, 1, 12, 6, 2, 0];
        let registration = |id| vec![2, id, 11, 2, 13, 2, 2, 9, 5];
        [count, key_type, own_type, map, registration(2), registration(3)].concat()
    }

    #[test]
    fn only_a_registration_that_no_epoll_holds_is_marked() {
        let (folder, body) = (tempfile::tempdir().unwrap(), graph());
        let (path, header) = (folder.path().join("state"), [b"gVisorSF", &[0; 40][..]].concat());
        let chunks = body.iter().flat_map(|&byte| [0, 0, 0, 1, byte]);
        std::fs::write(&path, header.into_iter().chain(chunks).collect::<Vec<_>>()).unwrap();
        repair(&path).unwrap();
        let mut repaired = Vec::new();
        StateFile::open(&path).unwrap().read_to_end(&mut repaired).unwrap();
        assert_eq!(repaired, [&body[..body.len() - 1], &TRUE].concat());
        assert!(is_needed_by("0.0~20240729.0") && !is_needed_by("release-20260817.0"));
    }

    #[test]
    fn a_damaged_state_is_read_to_an_end() {
        let body = graph();
        assert!((1..body.len()).all(|length| find_deleted(&body[..length]).is_err()));
        for (place, byte) in (0..body.len()).flat_map(|place| (0..=u8::MAX).map(move |byte| (place, byte))) {
            let mut damaged = body.clone();
            damaged[place] = byte;
            let offsets = find_deleted(&damaged[..]).unwrap_or_default();
            assert!(offsets.iter().all(|&offset| offset < body.len() as u64));
        }
        let endless = [&body[..10], &[2, 1], &[11, 1].repeat(100_000)].concat();
        assert!(find_deleted(&endless[..]).is_err());
    }
}
