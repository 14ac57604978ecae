//! Whole saves and restores, with a map for a store.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use bytes::Bytes;
use sandfleet_events::{CheckpointKey, Digest, KeySource, MAX_PARTS, Part, PartId, Saved, Uid};

use crate::manifest::{Entry, PAGE_BYTES};
use crate::*;

const MIB: usize = 1 << 20;
const PAGES: &str = "memory/pages.img";

type Files = BTreeMap<String, Vec<u8>>;

fn keys(secret: u8) -> Keys {
    Keys::new(&CheckpointKey { source: KeySource { data_key: Uid(1), salt: Uid(2) }, secret: [secret; 32] })
}

fn random(seed: u64, bytes: usize) -> Vec<u8> {
    let mut random = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut random);
    random
}

fn files<const N: usize>(files: [(&str, Vec<u8>); N]) -> Files {
    files.into_iter().map(|(path, bytes)| (path.to_owned(), bytes)).collect()
}

/// The saves of one sandbox. As after a collection, the store has only the parts of the last.
#[derive(Default)]
struct History {
    store: HashMap<(PartId, Digest), Bytes>,
    saves: u64,
    root: Digest,
    parts: Vec<Part>,
    /// Of the next save.
    precopy: Option<Base>,
}

impl History {
    fn open(&self, id: ChunkId) -> Bytes {
        keys(1).open(id, self.store[&(id.part, id.name)].to_vec()).unwrap()
    }

    fn last(&self) -> Base {
        let table = |names: &[Digest]| -> Vec<u8> {
            names
                .iter()
                .flat_map(|&name| self.open(ChunkId { part: PartId::new(self.saves), name }))
                .collect()
        };
        let root = Root::decode(&table(&[self.root])).unwrap();
        let layout = Layout::decode(&table(&root.layout)).unwrap();
        Base {
            parts: self.parts.clone(),
            pages: PageTable::decode(&table(&root.pages), &layout).unwrap(),
            layout,
        }
    }

    /// Gives the plan of the next save, and its new chunks.
    fn pack(&mut self, path: &Path) -> (Plan, Vec<Sealed>) {
        let keys = keys(1);
        let base = self.precopy.take().or_else(|| (self.saves > 0).then(|| self.last())).unwrap_or_default();
        let folder = Folder::list(path).unwrap();
        let pages: Vec<_> = (0..folder.spans()).flat_map(|span| folder.scan(&keys, span).unwrap()).collect();
        let part = PartId::new(self.saves + 1);
        let plan = Plan::new(part, folder.into(), &pages, &base, b"metadata".into()).unwrap();
        let mut chunks = Vec::new();
        for number in (0..plan.new_chunks()).rev() {
            chunks.insert(0, plan.pack(&keys, number).unwrap());
            plan.discard_from(number).unwrap();
        }
        (plan, chunks)
    }

    fn precopy(&mut self, memory: &[u8]) {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("pages"), memory).unwrap();
        let (plan, chunks) = self.pack(folder.path());
        self.precopy = Some(plan.to_base(&chunks.iter().map(|chunk| chunk.name).collect::<Vec<_>>()));
        let part = PartId::new(self.saves + 1);
        self.store.extend(chunks.into_iter().map(|chunk| ((part, chunk.name), chunk.bytes)));
    }

    /// Gives the bytes that were stored.
    fn save_folder(&mut self, path: &Path) -> usize {
        let keys = keys(1);
        let (plan, mut chunks) = self.pack(path);
        self.saves += 1;
        let part = PartId::new(self.saves);
        let manifest = plan.manifest(&keys, &chunks.iter().map(|chunk| chunk.name).collect::<Vec<_>>());
        chunks.extend(manifest.chunks);
        let bytes: usize = chunks.iter().map(|chunk| chunk.bytes.len()).sum();
        assert!(chunks.iter().all(|chunk| chunk.bytes.len() <= MAX_CHUNK_BYTES && is_intact(&chunk.bytes)));
        self.root = manifest.name;
        self.parts = manifest.kept;
        self.store.retain(|(id, _), _| *id == part || self.parts.iter().any(|part| part.id == *id));
        self.store.extend(chunks.into_iter().map(|chunk| ((part, chunk.name), chunk.bytes)));
        self.parts.push(Part { id: part, bytes: bytes as u64 });
        bytes
    }

    fn restore(&self, keeps: Saved) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        let layout = self.last().layout;
        assert_eq!(layout.metadata, b"metadata");
        let unpacker = Unpacker::new(layout, keeps);
        unpacker.create(folder.path()).unwrap();
        for (number, id) in unpacker.chunks().enumerate() {
            unpacker.write(folder.path(), number, &self.open(id)).unwrap();
        }
        folder
    }

    /// Also checks that the files come back.
    fn save(&mut self, files: &Files) -> usize {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join(MEMORY_FOLDER)).unwrap();
        for (path, bytes) in files {
            fs::write(folder.path().join(path), bytes).unwrap();
        }
        let stored = self.save_folder(folder.path());
        let restored = self.restore(Saved::Memory);
        for (path, bytes) in files {
            assert!(fs::read(restored.path().join(path)).unwrap() == *bytes, "{path} of save {}", self.saves);
        }
        stored
    }
}

#[test]
fn files_of_any_length_come_back_and_a_restore_of_files_needs_no_memory() {
    let mut history = History::default();
    history.save(&files([
        ("empty", Vec::new()),
        ("odd", random(1, PAGE_BYTES + 1)),
        ("broken.tar", random(2, 700)),
        ("zeros-last", [random(3, 10), vec![0; 3 * PAGE_BYTES]].concat()),
        (PAGES, random(4, 5 * MIB + 7)),
    ]));
    assert_eq!(Unpacker::new(history.last().layout, Saved::Files).chunks().count(), 1);
    let restored = history.restore(Saved::Files);
    assert_eq!(fs::read(restored.path().join("odd")).unwrap(), random(1, PAGE_BYTES + 1));
    assert!(!restored.path().join(MEMORY_FOLDER).exists());
}

#[test]
fn zeros_holes_repeated_pages_and_text_take_little_room() {
    let memory = [vec![0; MIB], random(1, PAGE_BYTES).repeat(256), b"some words ".repeat(100_000)].concat();
    assert!(History::default().save(&files([(PAGES, memory)])) < 20_000);

    let folder = tempfile::tempdir().unwrap();
    let sparse = fs::File::create(folder.path().join("disk")).unwrap();
    sparse.set_len(1 << 36).unwrap();
    sparse.write_all_at(b"far in", (1 << 35) + 5).unwrap();
    let mut history = History::default();
    assert!(history.save_folder(folder.path()) < 1000);
    let disk = fs::File::open(history.restore(Saved::Files).path().join("disk")).unwrap();
    let mut word = [0; 6];
    disk.read_exact_at(&mut word, (1 << 35) + 5).unwrap();
    let metadata = disk.metadata().unwrap();
    assert!(&word == b"far in" && metadata.len() == 1 << 36 && metadata.blocks() < 100);
}

#[test]
fn a_second_save_stores_only_the_pages_that_changed_wherever_the_others_have_moved() {
    let mut history = History::default();
    let mut memory = random(1, 8 * MIB);
    let first = history.save(&files([(PAGES, memory.clone())]));
    memory.iter_mut().step_by(20 * PAGE_BYTES).for_each(|byte| *byte ^= 1);
    memory.rotate_left(3 * PAGE_BYTES);
    let second = history.save(&files([(PAGES, memory)]));
    assert!(second < first * 6 / 100, "{second} of {first}");
}

#[test]
fn a_save_stores_only_what_has_changed_since_its_precopy_and_counts_both() {
    let mut history = History::default();
    let mut memory = random(1, 4 * MIB);
    history.save(&files([(PAGES, memory.clone())]));
    memory.extend(random(2, 4 * MIB));
    history.precopy(&memory);
    memory[7 * MIB..].copy_from_slice(&random(3, MIB));
    let stored = history.save(&files([(PAGES, memory)]));
    assert!((MIB..MIB + 100_000).contains(&stored), "{stored}");
    let sizes: Vec<_> = history.last().layout.parts.iter().map(|size| size.plain_bytes as usize).collect();
    assert_eq!((sizes, history.parts.len()), (vec![4 * MIB, 5 * MIB], 2));
}

#[test]
fn an_entry_of_a_tar_that_grows_does_not_store_the_later_ones_again() {
    let archive = |first: usize| {
        let mut archive = tar::Builder::new(Vec::new());
        for (name, content) in [("a", random(1, first)), ("b", random(2, MIB + 1)), ("c", random(3, MIB))] {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, name, &content[..]).unwrap();
        }
        files([("files.tar", archive.into_inner().unwrap())])
    };
    let mut history = History::default();
    history.save(&archive(100));
    assert!(history.save(&archive(1000)) < 20_000);
}

#[test]
fn a_long_history_keeps_few_parts_and_at_most_twice_its_data() {
    let mut history = History::default();
    let mut memory = random(0, MIB);
    let mut most_parts = 0;
    for save in 1..70 {
        let start = save * 6 % 250 * PAGE_BYTES;
        memory[start..][..6 * PAGE_BYTES].copy_from_slice(&random(save as u64, 6 * PAGE_BYTES));
        history.save(&files([(PAGES, memory.clone())]));
        most_parts = most_parts.max(history.parts.len());
        assert!(history.parts.iter().map(|part| part.bytes).sum::<u64>() < 22 * MIB as u64 / 10);
    }
    assert_eq!(most_parts, MAX_PARTS);
    assert!(history.parts.iter().all(|part| part.id != PartId::new(1)));
}

#[test]
fn a_chunk_opens_only_whole_and_under_its_own_name_part_and_key() {
    let part = PartId::new(1);
    for plain in [random(1, 100), b"a secret ".repeat(50)] {
        let Sealed { name, bytes } = keys(1).seal(part, &plain);
        let id = ChunkId { part, name };
        assert_eq!(keys(1).open(id, bytes.to_vec()).unwrap(), plain);
        assert!(!bytes.windows(6).any(|window| window == b"secret"));
        assert_eq!(keys(1).seal(part, &plain).bytes, bytes);
        assert!(keys(2).seal(part, &plain).name != name && keys(1).seal(PartId::new(2), &plain).name != name);

        let elsewhere = [ChunkId { part: PartId::new(2), name }, ChunkId { part, name: Digest::default() }];
        assert!(elsewhere.iter().all(|&id| keys(1).open(id, bytes.to_vec()).is_err()));
        assert!(keys(2).open(id, bytes.to_vec()).is_err());
        for position in 0..bytes.len() {
            let mut flipped = bytes.to_vec();
            flipped[position] ^= 2;
            assert!(!is_intact(&flipped) && !is_intact(&bytes[..position]));
            assert_eq!(keys(1).open(id, flipped).is_err(), position < bytes.len() - 4, "byte {position}");
            assert_eq!(keys(1).open(id, bytes[..position].to_vec()), Err(FormatError::Damaged));
        }
    }
}

#[test]
fn a_manifest_that_leads_outside_its_folder_or_its_chunks_is_refused() {
    let mut history = History::default();
    history.save(&files([("a", random(1, 100))]));
    let refusal = |change: &dyn Fn(&mut Layout)| {
        let mut layout = history.last().layout;
        change(&mut layout);
        Layout::decode(&layout.encode()).unwrap_err().to_string()
    };
    for path in ["../a", "/a", "a/../../b", "", "a\0"] {
        let why = refusal(&|layout| layout.entries.push(Entry { path: path.into(), length: None }));
        assert!(why.contains("not inside its folder"), "{path}");
    }
    assert!(refusal(&|layout| layout.extents[0].offset = u64::MAX).contains("outside its files"));
    assert!(refusal(&|layout| layout.extents[0].entry = 1).contains("outside its files"));
    assert!(refusal(&|layout| layout.extents[0].source.start = 1).contains("no chunk has"));
    assert!(refusal(&|layout| layout.parts.clear()).contains("none of its parts"));
    let whole = history.last().layout.encode();
    assert!((0..whole.len()).all(|length| Layout::decode(&whole[..length]).is_err()));
}

#[test]
fn a_link_in_the_folder_is_refused_and_never_followed() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("elsewhere", folder.path().join("link")).unwrap();
    assert!(Folder::list(folder.path()).err().unwrap().to_string().contains("neither a file nor a folder"));
}

/// The chunks of one save of [`files_of_format_1`], a line each: the name, and the bytes. The root is the last.
const FORMAT_1: &str = include_str!("../fixtures/format-1.txt");

fn files_of_format_1() -> Files {
    let text = b"text that compresses ".repeat(300);
    files([("files.tar", (0..100).collect()), (PAGES, [vec![0; PAGE_BYTES], text].concat())])
}

#[test]
fn a_checkpoint_of_format_1_opens_and_serves_as_a_base_for_ever() {
    let part = Part { id: PartId::new(1), bytes: 1 };
    let mut history = History { saves: 1, parts: vec![part], ..History::default() };
    for (name, bytes) in FORMAT_1.lines().map(|line| line.split_once(' ').unwrap()) {
        history.root = name.parse().unwrap();
        history.store.insert((part.id, history.root), hex::decode(bytes).unwrap().into());
    }
    let restored = history.restore(Saved::Memory);
    for (path, bytes) in files_of_format_1() {
        assert_eq!(fs::read(restored.path().join(path)).unwrap(), bytes);
    }
    history.save(&files_of_format_1());
    assert!(history.last().layout.chunks().all(|chunk| chunk.part == part.id));
}
