//! These need root, as unpacking does.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, lchown, symlink};

use rustix::fs::XattrFlags;
use tar::{Builder, Header};
use tempfile::TempDir;

use super::*;
use crate::owners::{NOBODY, OPAQUE};
use crate::pack::pack_root;
use crate::{FIRST_HOST_ID, pack_merged, pack_upper};

const ROOMY: Limits = Limits { bytes: 1 << 30, entries: 10_000 };

/// Writes names as they are given, which the library would refuse.
struct Layer(Builder<Vec<u8>>);

impl Layer {
    fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    /// `text` is a file's content, or a link's target.
    fn with(mut self, kind: EntryType, name: &str, text: &str, change: impl FnOnce(&mut Header)) -> Self {
        let is_link = kind.is_symlink() || kind.is_hard_link();
        let names =
            [("path", name.as_bytes())].into_iter().chain(is_link.then_some(("linkpath", text.as_bytes())));
        let names: Vec<_> = names.filter(|_| !name.is_empty()).collect();
        self.0.append_pax_extensions(names).unwrap();
        let mut header = Header::new_gnu();
        let content = if is_link { "" } else { text };
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(content.len() as u64);
        change(&mut header);
        header.set_cksum();
        self.0.append(&header, content.as_bytes()).unwrap();
        self
    }

    fn file(self, name: &str) -> Self {
        self.with(EntryType::Regular, name, "new", |_| ())
    }

    fn folder(self, name: &str) -> Self {
        self.with(EntryType::Directory, name, "", |_| ())
    }

    fn link(self, name: &str, target: &str) -> Self {
        self.with(EntryType::Symlink, name, target, |_| ())
    }

    fn hard_link(self, name: &str, target: &str) -> Self {
        self.with(EntryType::Link, name, target, |_| ())
    }

    fn with_xattrs(mut self, kind: EntryType, name: &str, xattrs: &[(&str, &[u8])]) -> Self {
        let names: Vec<_> = xattrs.iter().map(|(name, _)| format!("SCHILY.xattr.{name}")).collect();
        self.0
            .append_pax_extensions(names.iter().map(String::as_str).zip(xattrs.iter().map(|pair| pair.1)))
            .unwrap();
        self.with(kind, "", "", |header| header.set_path(name).unwrap())
    }

    fn bytes(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

fn scratch() -> TempDir {
    assert!(rustix::process::geteuid().is_root(), "unpacking needs root: run the tests as root");
    tempfile::tempdir().unwrap()
}

fn unpack(root: &Path, limits: Limits, layers: impl IntoIterator<Item = Layer>) -> Result<(), String> {
    let mut unpacker = Unpacker::create(root, limits).unwrap();
    let unpacked = layers.into_iter().try_for_each(|layer| unpacker.add_layer(&layer.bytes()[..]));
    unpacked.map_err(|error| format!("{error:#}"))
}

fn names(folder: &Path) -> Vec<String> {
    let mut packed = Vec::new();
    pack_root(folder, &mut packed).unwrap();
    let mut archive = Archive::new(&packed[..]);
    archive
        .entries()
        .unwrap()
        .skip(1)
        .map(|entry| entry.unwrap().path().unwrap().display().to_string())
        .collect()
}

fn xattr(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 64];
    let length = rustix::fs::lgetxattr(path, name, &mut value[..]).ok()?;
    Some(value[..length].to_vec())
}

#[test]
fn no_layer_reaches_outside_its_folder() {
    let scratch = scratch();
    let outside = scratch.path().join("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("kept"), "old").unwrap();
    let state = || {
        let mut packed = Vec::new();
        pack_root(&outside, &mut packed).unwrap();
        (packed, outside.join("kept").metadata().unwrap().nlink())
    };
    let before = state();
    let mut roots = (0..).map(|number| scratch.path().join(format!("root{number}")));
    for away in [outside.to_str().unwrap(), "../outside", "a/../../outside"] {
        let kept = format!("{away}/kept");
        let tricks: [fn(Layer, &str) -> Layer; 13] = [
            |layer, kept| layer.file(kept),
            |layer, kept| layer.hard_link("x", kept).file("x"),
            |layer, _| layer.file("away/kept"),
            |layer, _| layer.file("away/new/new"),
            |layer, _| layer.folder("away").folder("to-kept"),
            |layer, _| layer.folder("away/"),
            |layer, _| layer.file("to-kept"),
            |layer, _| layer.hard_link("x", "away/kept"),
            |layer, _| layer.hard_link("x", "to-kept").file("x"),
            |layer, _| layer.file("away/.wh.kept"),
            |layer, _| layer.file("away/.wh..wh..opq"),
            |layer, _| layer.file(".wh..wh..opq").file(".wh.away"),
            |layer, _| layer.file(".wh..."),
        ];
        for (number, trick) in tricks.into_iter().enumerate() {
            let links = || Layer::new().folder("a").link("away", away).link("to-kept", &kept);
            for layers in [vec![trick(links(), &kept)], vec![links(), trick(Layer::new(), &kept)]] {
                let _ = unpack(&roots.next().unwrap(), ROOMY, layers);
                assert!(state() == before, "trick {number} through {away}");
            }
        }
    }
    let refusal = unpack(&roots.next().unwrap(), ROOMY, [Layer::new().file("../x")]).unwrap_err();
    assert_eq!(refusal, "entry \"../x\": it has `..` in a path");
}

#[test]
fn later_layers_replace_remove_and_write_through_links() {
    let scratch = scratch();
    let root = scratch.path().join("root");
    let first =
        Layer::new().file("usr/bin/sh").link("bin", "/usr/bin").link("up", "../../usr").file("gone/a/b");
    let first = first.file("opaque/old").file("opaque/deep/old").file("was-file").file("was-folder/a");
    let second = Layer::new().file("bin/ls").file("up/lib/c").hard_link("again", "bin/sh").file(".wh.gone");
    let second =
        second.file("opaque/deep/new").file("opaque/.wh..wh..opq").folder("was-file").file("was-folder");
    unpack(&root, ROOMY, [first, second]).unwrap();
    assert_eq!(
        names(&root).join(" "),
        "again bin opaque opaque/deep opaque/deep/new up usr usr/bin usr/bin/ls usr/bin/sh usr/lib usr/lib/c \
         was-file was-folder"
    );
    assert_eq!(root.join("again").metadata().unwrap().nlink(), 2);
    assert!(root.join("was-file").is_dir() && root.join("was-folder").is_file());
}

#[test]
fn zeros_take_no_room_and_a_whiteout_removes_a_file_that_was_just_linked_to() {
    let scratch = scratch();
    let root = scratch.path().join("root");
    let text = format!("{0}x{0}", "\0".repeat(30_000)).repeat(20);
    let first = Layer::new().with(EntryType::Regular, "a", &text, |_| ()).hard_link("a", "a");
    unpack(&root, ROOMY, [first, Layer::new().hard_link("b", "a").file(".wh.a")]).unwrap();
    assert!(fs::read_to_string(root.join("b")).unwrap() == text && !root.join("a").exists());
    assert!(root.join("b").metadata().unwrap().blocks() < 256);
}

#[test]
fn nothing_in_a_layer_has_a_meaning_for_the_host() {
    let scratch = scratch();
    let root = scratch.path().join("root");
    let setuid_of = |user| {
        move |header: &mut Header| {
            header.set_uid(user);
            header.set_mode(0o4755);
        }
    };
    let device = |major| {
        move |header: &mut Header| {
            header.set_device_major(major).unwrap();
            header.set_device_minor(0).unwrap();
        }
    };
    let net_raw = [1, 0, 0, 2, 0, 0x20, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let xattrs: [(&str, &[u8]); 4] = [
        (OPAQUE, b"y"),
        ("trusted.overlay.redirect", b"/etc"),
        ("user.overlay.opaque", b"y"),
        ("user.kept", b"1"),
    ];
    let layer = Layer::new()
        .with(EntryType::Regular, "sudo", "", setuid_of(0))
        .with(EntryType::Regular, "stranger", "", setuid_of(70_000))
        .with(EntryType::Block, "disk", "", device(8))
        .with(EntryType::Char, "whiteout", "", device(0))
        .with_xattrs(EntryType::Directory, "folder", &xattrs)
        .with_xattrs(EntryType::Regular, "ping", &[("security.capability", &net_raw)]);
    unpack(&root, ROOMY, [layer]).unwrap();
    assert_eq!(root.read_dir().unwrap().count(), 4);
    let owner_and_mode =
        |name| root.join(name).metadata().map(|file| (file.uid(), file.mode() & 0o7777)).unwrap();
    assert_eq!(owner_and_mode("sudo"), (FIRST_HOST_ID, 0o4755));
    assert_eq!(owner_and_mode("stranger"), (FIRST_HOST_ID + NOBODY, 0o755));
    assert_eq!(
        xattrs.map(|(name, _)| xattr(&root.join("folder"), name).is_some()),
        [false, false, false, true]
    );
    assert_eq!(xattr(&root.join("ping"), "security.capability").unwrap()[20..], FIRST_HOST_ID.to_le_bytes());
}

#[test]
fn a_bomb_is_refused_by_the_bound_that_it_breaks() {
    let scratch = scratch();
    let many = (0..11).fold(Layer::new(), |layer, number| layer.file(&number.to_string()));
    let large = Layer::new().with(EntryType::Regular, "a", "", |header| header.set_size(1 << 40));
    let deep = "a/".repeat(200);
    let deeper = Layer::new().file(&format!("{deep}x")).link("on", &deep).file(&format!("on/{deep}x"));
    let few = Limits { entries: 10, ..ROOMY };
    for (number, (limits, layer, why)) in [
        (few, many, "over 10 files"),
        (few, Layer::new().file(&deep), "over 10 files"),
        (ROOMY, large, "more than the 1024 MiB"),
        (ROOMY, Layer::new().file(&"a".repeat(2 << 20)), "header is over 1 MiB"),
        (ROOMY, deeper, "folders deep"),
        (ROOMY, Layer::new().link("a", "a").file("a/b"), "levels of symbolic links"),
        (
            ROOMY,
            Layer::new().with(EntryType::Regular, "a", "", |header| header.set_size(9999)),
            "ends in the middle",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let refusal = unpack(&scratch.path().join(number.to_string()), limits, [layer]).unwrap_err();
        assert!(refusal.contains(why), "{why}: {refusal}");
    }
}

#[test]
fn an_upper_folder_comes_back_as_it_was_and_always_packs_to_the_same_bytes() {
    let scratch = scratch();
    let upper = scratch.path().join("upper");
    let copy = scratch.path().join("copy");
    let long = format!("opaque/{}", "n".repeat(200));
    fs::create_dir_all(upper.join("opaque")).unwrap();
    for name in [&long, ".wh.plain"] {
        fs::write(upper.join(name), name).unwrap();
    }
    lchown(upper.join(&long), Some(FIRST_HOST_ID + 1000), Some(FIRST_HOST_ID + 27)).unwrap();
    fs::set_permissions(upper.join(&long), fs::Permissions::from_mode(0o2750)).unwrap();
    fs::hard_link(upper.join(&long), upper.join("twin")).unwrap();
    symlink("/etc/./passwd", upper.join("link")).unwrap();
    for (name, kind) in [("removed", FileType::CharacterDevice), ("pipe", FileType::Fifo)] {
        rustix::fs::mknodat(rustix::fs::CWD, upper.join(name), kind, Mode::empty(), 0).unwrap();
    }
    for (path, name) in [("opaque", OPAQUE), (&long, "user.mark")] {
        rustix::fs::setxattr(upper.join(path), name, b"y", XattrFlags::empty()).unwrap();
    }
    File::open(upper.join("opaque"))
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(9))
        .unwrap();
    let pack = |folder: &Path, most_bytes| {
        let mut packed = Vec::new();
        pack_upper(folder, &mut packed, most_bytes).map(|()| packed)
    };
    let packed = pack(&upper, 1024).unwrap();
    Unpacker::create(&copy, ROOMY).unwrap().add_snapshot(&packed[..]).unwrap();

    let twin = copy.join("twin").metadata().unwrap();
    assert_eq!((twin.uid() - FIRST_HOST_ID, twin.gid() - FIRST_HOST_ID), (1000, 27));
    assert_eq!((twin.mode() & 0o7777, twin.nlink()), (0o2750, 2));
    assert_eq!(fs::read_to_string(copy.join(".wh.plain")).unwrap(), ".wh.plain");
    assert_eq!(fs::read_link(copy.join("link")).unwrap().as_os_str(), "/etc/./passwd");
    assert!(copy.join("removed").metadata().unwrap().file_type().is_char_device());
    assert!(copy.join("pipe").metadata().unwrap().file_type().is_fifo());
    assert!(xattr(&copy.join("opaque"), OPAQUE).and(xattr(&copy.join("twin"), "user.mark")).is_some());
    assert_eq!(copy.join("opaque").metadata().unwrap().mtime(), 9);

    assert!(pack(&upper, 1024).unwrap() == packed);
    assert!(format!("{:#}", pack(&upper, 100).unwrap_err()).contains("the files are over"));
}

#[test]
fn merged_layers_hide_and_show_what_an_overlay_of_them_would() {
    let scratch = scratch();
    let [top, middle, bottom, merged] =
        ["top", "middle", "bottom", "merged"].map(|name| scratch.path().join(name));
    for (layer, files) in [
        (
            &bottom,
            &["shared/old", "shared/changed", "shared/removed", "remade/old", "cleared/old", "replaced/old"]
                [..],
        ),
        (&middle, &["cleared/kept"]),
        (&top, &["shared/changed", "remade/new", "cleared/new", "replaced"]),
    ] {
        for file in files.iter().map(|file| layer.join(file)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, layer.file_name().unwrap().as_bytes()).unwrap();
        }
    }
    for whiteout in [top.join("shared/removed"), middle.join("remade"), bottom.join("of-the-base")] {
        rustix::fs::mknodat(rustix::fs::CWD, whiteout, FileType::CharacterDevice, Mode::empty(), 0).unwrap();
    }
    rustix::fs::setxattr(middle.join("cleared"), OPAQUE, b"y", XattrFlags::empty()).unwrap();
    let mut packed = Vec::new();
    pack_merged(&[top, middle, bottom], &mut packed, 1024).unwrap();
    Unpacker::create(&merged, ROOMY).unwrap().add_snapshot(&packed[..]).unwrap();

    let read = |file: &str| fs::read_to_string(merged.join(file)).unwrap_or_default();
    assert_eq!(
        ["shared/old", "shared/changed", "remade/new", "cleared/kept", "cleared/new", "replaced"].map(read),
        ["bottom", "top", "top", "middle", "top", "top"]
    );
    assert_eq!(["remade/old", "cleared/old"].map(|file| merged.join(file).exists()), [false; 2]);
    let is_whiteout = |file: &str| merged.join(file).metadata().unwrap().file_type().is_char_device();
    assert_eq!(["shared/removed", "of-the-base"].map(is_whiteout), [true; 2]);
    let is_opaque = |folder: &str| xattr(&merged.join(folder), OPAQUE).is_some();
    assert_eq!(["shared", "remade", "cleared"].map(is_opaque), [false, true, true]);
}
