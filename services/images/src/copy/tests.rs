use super::*;

/// `name/` is a folder, `name>target` a link, and `name=target` a hard link. Names go in as they are.
fn tar(entries: &[&str], modified: u64) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for entry in entries {
        let (name, target) = entry.split_once(['>', '=']).unwrap_or((entry, ""));
        let kind = match () {
            () if entry.contains('>') => EntryType::Symlink,
            () if entry.contains('=') => EntryType::Link,
            () if name.ends_with('/') => EntryType::Directory,
            () => EntryType::Regular,
        };
        let content = if kind.is_file() { name.as_bytes() } else { b"" };
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_mtime(modified);
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content).unwrap();
    }
    builder.into_inner().unwrap()
}

fn placed(entries: &[&str], pattern: &str, to: &str) -> anyhow::Result<Vec<String>> {
    let placement =
        Placement { to: to.into(), is_folder: to.ends_with('/'), is_new: true, owner: None, mode: None };
    let mut out = Vec::new();
    place(&tar(entries, 0)[..], &PathPattern::new(pattern), &placement, &mut out)?;
    let mut names = Vec::new();
    walk(&out[..], |item, _| {
        names.push(item.path.display().to_string());
        Ok(())
    })?;
    Ok(names)
}

#[test]
fn a_folder_gives_its_content_and_a_file_goes_into_a_folder_or_becomes_the_target() {
    let entries = ["./", "a.txt", ".b.txt", "src/", "src/x", "src/deep/y", "[id].tsx", "{a}.md"];
    for (pattern, to, expected) in [
        ("a.txt", "/app", &["app"][..]),
        ("/../a.txt", "/app/", &["app/a.txt"]),
        ("*.txt", "/", &["a.txt", ".b.txt"]),
        ("./src/", "/app", &["app", "app/x", "app/deep/y"]),
        ("src/*", "/app/", &["app/x", "app/y"]),
        ("[id].tsx", "/", &["[id].tsx"]),
        ("{a}.*", "/", &["{a}.md"]),
        ("sr", "/", &[]),
    ] {
        assert_eq!(placed(&entries, pattern, to).unwrap(), expected, "{pattern} to {to}");
    }
    assert_eq!(placed(&entries, ".", "/app/").unwrap().len(), entries.len() - 1);
    let several = |pattern| matches_several(&tar(&entries, 0)[..], &PathPattern::new(pattern)).unwrap();
    assert_eq!(["*.txt", "s*"].map(several), [true, false]);
}

#[test]
fn no_name_or_link_leads_out_of_the_folder() {
    for entries in [
        &["../x"][..],
        &["a/../../x"],
        &["/etc/x"],
        &["a>/etc", "a/x"],
        &["a>/etc", "a/"],
        &["a>/etc", "b=a", "b/x"],
        &["a=/etc/passwd"],
        &["a=etc/passwd"],
        &[".>/etc"],
    ] {
        assert!(content_digest(&tar(entries, 0)[..]).is_err(), "{entries:?}");
    }
    // Each is sound by itself, and both go to one folder.
    assert!(placed(&["x/a>/etc", "y/a/passwd"], "*", "/app/").is_err());
    assert!(placed(&["x/a", "y/a", "y/b=x/a"], "*", "/app/").is_err());
    assert_eq!(placed(&["x/a", "x/b=x/a", "x/c>/etc"], "x", "/app").unwrap(), ["app/a", "app/b", "app/c"]);
}

#[test]
fn the_digest_follows_content_and_not_times_and_a_cut_tar_has_none() {
    let digest = |entries: &[&str], modified| content_digest(&tar(entries, modified)[..]).unwrap();
    assert_eq!(digest(&["a", "b>c"], 1), digest(&["a", "b>c"], 2));
    assert_ne!(digest(&["a", "b>c"], 1), digest(&["a", "b>d"], 1));
    assert!(content_digest(&tar(&["abc"], 0)[..513]).is_err());
}
