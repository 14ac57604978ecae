//! A checkpoint's manifest, which another worker has written. An input is its layout's length in 2 bytes, its layout,
//! and its table of pages.

use std::fs;
use std::sync::Arc;

use sandfleet_checkpoints::{Base, ChunkId, Folder, Keys, Layout, PageTable, Plan, Root, Unpacker};
use sandfleet_events::{CheckpointKey, KeySource, Part, PartId, Saved, Uid};

use crate::bounded;

const PART: PartId = PartId::new(1);

fn keys() -> Keys {
    Keys::new(&CheckpointKey { source: KeySource { data_key: Uid(1), salt: Uid(2) }, secret: [3; 32] })
}

/// Of the same small folder each time.
fn plan(part: PartId, base: &Base, with: impl FnOnce(Plan)) {
    let home = tempfile::tempdir().expect("there is a folder for temporary files");
    fs::create_dir(home.path().join("memory")).expect("the folder is writable");
    for (path, byte) in [("files.tar", 1), ("memory/pages", 2)] {
        fs::write(home.path().join(path), [byte; 9000]).expect("the folder is writable");
    }
    let folder = Arc::new(Folder::list(home.path()).expect("it has only files"));
    let scan = |span| folder.scan(&keys(), span).expect("the files are there");
    let pages: Vec<_> = (0..folder.spans()).flat_map(scan).collect();
    with(Plan::new(part, folder, &pages, base, b"metadata".into()).expect("it is small"));
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    plan(PART, &Base::default(), |plan| {
        let name = |number| plan.pack(&keys(), number).expect("the files are there").name;
        let manifest = plan.manifest(&keys(), &(0..plan.new_chunks()).map(name).collect::<Vec<_>>());
        let [layout, pages] = [0, 1].map(|table| {
            let chunk = &manifest.chunks[table];
            keys().open(ChunkId { part: PART, name: chunk.name }, chunk.bytes.to_vec()).expect("it is whole")
        });
        seeds.push([&(layout.len() as u16).to_be_bytes()[..], &layout, &pages].concat());
    });
    seeds
}

/// What is taken reads back the same, and can be planned for a restore and as the base of a save.
pub(super) fn run(input: &[u8]) -> bool {
    if let Ok(root) = bounded(input, || Root::decode(input)) {
        assert_eq!(root.encode(), input);
    }
    let Some((length, rest)) = input.split_first_chunk() else { return false };
    let Some((layout, pages)) = rest.split_at_checked(u16::from_be_bytes(*length).into()) else {
        return false;
    };
    let Ok(layout) = bounded(input, || Layout::decode(layout)) else { return false };
    assert_eq!(Layout::decode(&layout.encode()).as_ref(), Ok(&layout));
    let [files, all] = [Saved::Files, Saved::Memory].map(|keeps| Unpacker::new(layout.clone(), keeps));
    assert!(files.bytes() <= all.bytes() && all.chunks().count() <= layout.chunks().count());
    let Ok(pages) = bounded(input, || PageTable::decode(pages, &layout)) else { return false };

    let parts = vec![Part { id: PART, bytes: 1 }];
    plan(PartId::new(2), &Base { parts, layout, pages }, |plan| {
        let manifest = plan.manifest(&keys(), &[]);
        assert!(manifest.used.iter().all(|chunk| [PART, PartId::new(2)].contains(&chunk.part)));
    });
    true
}
