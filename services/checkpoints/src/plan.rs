//! Which pages of a save are stored anew, and in which chunks.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use sandfleet_events::{ChunkId, Digest, MAX_PARTS, Part, PartId};

use crate::chunk::{Keys, Sealed};
use crate::folder::{Folder, Page};
use crate::manifest::{
    CHUNK_PLAIN_BYTES, Chunk, Extent, Fingerprint, KnownPage, Layout, MAX_METADATA_BYTES, MAX_PAGES,
    PAGE_BYTES, PageTable, PartSize, Root, Slice,
};

/// The checkpoint whose parts a save may use, or what the same save has copied ahead.
#[derive(Default)]
pub struct Base {
    /// As the log has them.
    pub parts: Vec<Part>,
    pub layout: Layout,
    pub pages: PageTable,
}

pub struct Plan {
    part: PartId,
    folder: Arc<Folder>,
    kept: Vec<Part>,
    /// The new chunks have no names yet.
    layout: Layout,
    pages: PageTable,
    drafts: Vec<Draft>,
}

/// A chunk that is yet to be packed.
struct Draft {
    /// Its index in the layout.
    chunk: u32,
    is_memory: bool,
    sources: Vec<Extent>,
}

pub struct Manifest {
    /// The name of the root.
    pub name: Digest,
    /// The root and the tables, which are yet to be stored.
    pub chunks: Vec<Sealed>,
    /// The parts of the base that are still used.
    pub kept: Vec<Part>,
    /// Every chunk with pages in it.
    pub used: Vec<ChunkId>,
}

/// Adds `next` to the last extent if it follows on from that, both in the file and in the chunk.
fn push_extent(extents: &mut Vec<Extent>, next: Extent) {
    let is_continued = |last: &&mut Extent| {
        last.entry == next.entry
            && last.offset + u64::from(last.source.bytes) == next.offset
            && last.source.chunk == next.source.chunk
            && last.source.start + last.source.bytes == next.source.start
    };
    match extents.last_mut().filter(is_continued) {
        Some(last) => last.source.bytes += next.source.bytes,
        None => extents.push(next),
    }
}

impl Base {
    /// Where the base has those of `pages` that it has.
    fn find(&self, pages: &[Page]) -> HashMap<Fingerprint, Slice> {
        let mut known: HashMap<_, _> =
            self.pages.0.iter().map(|page| (page.fingerprint, page.source)).collect();
        let found = |page: &Page| {
            let source = known.remove(&page.fingerprint).filter(|source| source.bytes == page.bytes)?;
            Some((page.fingerprint, source))
        };
        pages.iter().filter_map(found).collect()
    }

    /// A part is stored whole for as long as one page of it is used, so it is given up once under half of it is.
    fn parts_to_keep(&self, found: &HashMap<Fingerprint, Slice>) -> Vec<PartSize> {
        let mut live = HashMap::<PartId, u64>::new();
        for source in found.values() {
            *live.entry(self.layout.chunks[source.chunk as usize].id.part).or_default() +=
                u64::from(source.bytes);
        }
        let is_worth_keeping = |size: &&PartSize| {
            live.get(&size.id).is_some_and(|&live| 2 * live >= size.plain_bytes)
                && self.parts.iter().any(|part| part.id == size.id)
        };
        let mut kept: Vec<_> = self.layout.parts.iter().filter(is_worth_keeping).copied().collect();
        kept.sort_by_key(|size| (Reverse(live[&size.id]), size.id));
        kept.dedup_by_key(|size| size.id);
        kept.truncate(MAX_PARTS - 1);
        kept
    }
}

impl Plan {
    /// `pages` are those of every span of `folder`, in order.
    pub fn new(
        part: PartId,
        folder: Arc<Folder>,
        pages: &[Page],
        base: &Base,
        metadata: Vec<u8>,
    ) -> io::Result<Self> {
        if pages.len() > MAX_PAGES || metadata.len() > MAX_METADATA_BYTES {
            return Err(io::Error::other(format!(
                "a checkpoint holds at most {} GiB, and {} MiB of metadata",
                (MAX_PAGES * PAGE_BYTES) >> 30,
                MAX_METADATA_BYTES >> 20
            )));
        }
        let found = base.find(pages);
        let parts = base.parts_to_keep(&found);
        let is_kept = |id: PartId| id == part || parts.iter().any(|size| size.id == id);
        let mut plan = Self {
            part,
            kept: base.parts.iter().filter(|part| is_kept(part.id)).copied().collect(),
            layout: Layout {
                metadata,
                parts: parts.clone(),
                entries: folder.entries.clone(),
                ..Layout::default()
            },
            folder,
            pages: PageTable::default(),
            drafts: Vec::new(),
        };
        let mut placed = HashMap::with_capacity(pages.len());
        let mut renumbered = HashMap::new();
        for page in pages {
            let source = *placed.entry(page.fingerprint).or_insert_with(|| {
                let chunk_of = |old: &Slice| base.layout.chunks[old.chunk as usize];
                let source = match found.get(&page.fingerprint).filter(|old| is_kept(chunk_of(old).id.part)) {
                    Some(old) => {
                        let chunk =
                            *renumbered.entry(old.chunk).or_insert_with(|| plan.add_chunk(chunk_of(old)));
                        Slice { chunk, ..*old }
                    }
                    None => plan.add_page(page),
                };
                plan.pages.0.push(KnownPage { fingerprint: page.fingerprint, source });
                source
            });
            push_extent(&mut plan.layout.extents, Extent { entry: page.entry, offset: page.offset, source });
        }
        let precopied = base.layout.parts.iter().filter(|size| size.id == part).map(|size| size.plain_bytes);
        let new = plan.drafts.iter().map(|draft| u64::from(plan.plain_bytes(draft)));
        let plain_bytes = precopied.chain(new).sum();
        plan.layout.parts.push(PartSize { id: part, plain_bytes });
        Ok(plan)
    }

    fn add_chunk(&mut self, chunk: Chunk) -> u32 {
        self.layout.chunks.push(chunk);
        self.layout.chunks.len() as u32 - 1
    }

    fn plain_bytes(&self, draft: &Draft) -> u32 {
        self.layout.chunks[draft.chunk as usize].plain_bytes
    }

    /// Files and memory share no new chunk, so that a restore of the files fetches no memory.
    fn add_page(&mut self, page: &Page) -> Slice {
        let is_memory = self.layout.entries[page.entry as usize].is_memory();
        let has_room = |draft: &Draft| {
            draft.is_memory == is_memory
                && (self.plain_bytes(draft) + page.bytes) as usize <= CHUNK_PLAIN_BYTES
        };
        if !self.drafts.last().is_some_and(has_room) {
            let id = ChunkId { part: self.part, name: Digest::default() };
            let chunk = self.add_chunk(Chunk { id, plain_bytes: 0 });
            self.drafts.push(Draft { chunk, is_memory, sources: Vec::new() });
        }
        let draft = self.drafts.last_mut().expect("there is a draft with room");
        let filled = &mut self.layout.chunks[draft.chunk as usize].plain_bytes;
        let source = Slice { chunk: draft.chunk, start: *filled, bytes: page.bytes };
        *filled += page.bytes;
        push_extent(&mut draft.sources, Extent { entry: page.entry, offset: page.offset, source });
        source
    }

    pub fn new_chunks(&self) -> usize {
        self.drafts.len()
    }

    /// Makes one of the [`Self::new_chunks`].
    pub fn pack(&self, keys: &Keys, number: usize) -> io::Result<Sealed> {
        let draft = &self.drafts[number];
        let mut plain = vec![0; self.plain_bytes(draft) as usize];
        for sources in draft.sources.chunk_by(|a, b| a.entry == b.entry) {
            let file = File::open(self.folder.path_of(sources[0].entry))?;
            for Extent { offset, source, .. } in sources {
                file.read_exact_at(&mut plain[source.start as usize..][..source.bytes as usize], *offset)?;
            }
        }
        Ok(keys.seal(self.part, &plain))
    }

    /// Cuts off the folder's files where new chunk `number` begins. That chunk and all later ones must be packed.
    pub fn discard_from(&self, number: usize) -> io::Result<()> {
        let mut files = self.drafts[number].sources.chunk_by(|a, b| a.entry == b.entry);
        files.try_for_each(|sources| self.folder.truncate(sources[0].entry, sources[0].offset))
    }

    fn named_layout(&self, names: &[Digest]) -> Layout {
        let mut named = self.layout.clone();
        for (draft, &name) in self.drafts.iter().zip(names) {
            named.chunks[draft.chunk as usize].id.name = name;
        }
        named
    }

    /// In place of a manifest, where another plan for the same part is to follow. `names` are as there.
    pub fn to_base(&self, names: &[Digest]) -> Base {
        Base { parts: self.kept.clone(), layout: self.named_layout(names), pages: self.pages.clone() }
    }

    /// `names` are those of the new chunks, in order.
    pub fn manifest(&self, keys: &Keys, names: &[Digest]) -> Manifest {
        let named = self.named_layout(names);
        let mut chunks = Vec::new();
        let mut seal = |plain: &[u8]| {
            let chunk = keys.seal(self.part, plain);
            let name = chunk.name;
            chunks.push(chunk);
            name
        };
        let layout = named.encode().chunks(CHUNK_PLAIN_BYTES).map(&mut seal).collect();
        let pages = self.pages.encode().chunks(CHUNK_PLAIN_BYTES).map(&mut seal).collect();
        let name = seal(&Root { layout, pages }.encode());
        Manifest { name, chunks, used: named.chunks().collect(), kept: self.kept.clone() }
    }
}
