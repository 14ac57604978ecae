//! Reads `modules.dep` and `modules.alias`. The agent is compiled with this file too.

/// A dash and an underscore are the same in a name.
fn is_same(one: &str, other: &str) -> bool {
    let plain = |byte| if byte == b'-' { b'_' } else { byte };
    one.len() == other.len() && one.bytes().map(plain).eq(other.bytes().map(plain))
}

pub fn is_file_of(path: &str, name: &str) -> bool {
    let file = path.rsplit('/').next().unwrap_or(path);
    file.split_once(".ko").is_some_and(|(stem, _)| is_same(stem, name))
}

/// In the order in which they must be loaded, with the module's own last.
pub fn files_of<'a>(dependencies: &'a str, name: &str) -> Option<Vec<&'a str>> {
    let mut lines = dependencies.lines().filter_map(|line| line.split_once(':'));
    let (own, needed) = lines.find(|(own, _)| is_file_of(own, name))?;
    Some(needed.split_whitespace().rev().chain([own]).collect())
}

/// A pattern has a star in its middle only for hardware, which a machine lacks.
pub fn names_of<'a>(aliases: &'a str, alias: &'a str) -> impl Iterator<Item = &'a str> {
    aliases.lines().filter_map(move |line| {
        let (pattern, name) = line.strip_prefix("alias ")?.split_once(' ')?;
        let fits = match pattern.strip_suffix('*') {
            Some(start) => alias.get(..start.len()).is_some_and(|own| is_same(own, start)),
            None => is_same(alias, pattern),
        };
        fits.then_some(name)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_is_found_by_its_name_or_alias_and_comes_after_what_it_needs() {
        let dependencies = "a/bridge.ko.xz: b/stp.ko.xz b/llc.ko.xz\nb/llc.ko.xz:\nc/crc32c-intel.ko:\n";
        assert_eq!(
            files_of(dependencies, "bridge").unwrap(),
            ["b/llc.ko.xz", "b/stp.ko.xz", "a/bridge.ko.xz"]
        );
        assert_eq!(files_of(dependencies, "crc32c_intel").unwrap(), ["c/crc32c-intel.ko"]);
        assert_eq!(files_of(dependencies, "brid"), None);
        let aliases = "# Aliases\nalias rtnl-link-veth veth\nalias block-major-7-* loop\n";
        let names =
            ["rtnl_link_veth", "block-major-7-3", "rtnl"].map(|it| names_of(aliases, it).collect::<Vec<_>>());
        assert_eq!(names, [vec!["veth"], vec!["loop"], vec![]]);
    }
}
