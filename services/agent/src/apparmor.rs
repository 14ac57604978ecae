//! Says so where Ubuntu's AppArmor is why a user namespace is of no use. The kernel's own error is only EPERM, from
//! some later step.

use std::fs;
use std::path::Path;

use anyhow::anyhow;

/// Only Ubuntu's kernels have it.
const RESTRICTION: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";
const OWN_PROFILE: &str = "/proc/self/attr/apparmor/current";

/// Adds the cause and the fix to a failure of something that needs user namespaces, if they are restricted here.
pub(crate) fn explain(error: anyhow::Error) -> anyhow::Error {
    let is_restricted = fs::read_to_string(RESTRICTION).is_ok_and(|value| value.trim() != "0");
    let has_profile = fs::read_to_string(OWN_PROFILE).is_ok_and(|name| name.trim() != "unconfined");
    if !is_restricted || has_profile {
        return error;
    }
    let failure = format!("{error:#}");
    anyhow!("{}. {}", failure.trim_end_matches('.'), advice(&std::env::current_exe().unwrap_or_default()))
}

fn advice(program: &Path) -> String {
    const CAUSE: &str = "AppArmor gives no rights in user namespaces to a program that has no profile \
                         (kernel.apparmor_restrict_unprivileged_userns)";
    // Anything else may mean something to a shell, or to AppArmor.
    let is_plain = |path: &&str| {
        path.starts_with('/') && path.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c))
    };
    let Some(path) = program.to_str().filter(is_plain) else {
        return format!(
            "{CAUSE}. Install the .deb, which has one, or copy sandfleet to /usr/local/bin and run it from there"
        );
    };
    let name = format!("sandfleet{}", path.replace('/', "."));
    format!(
        "{CAUSE}. Run this, on the host if sandfleet is in a container, and start sandfleet again: \
         echo 'abi <abi/4.0>, profile {name} {path} flags=(unconfined) {{ userns, }}' \
         | sudo tee /etc/apparmor.d/{name} | sudo apparmor_parser --replace"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_path_goes_into_a_command() {
        assert!(
            advice(Path::new("/a/b-1/sandfleet")).contains(" sandfleet.a.b-1.sandfleet /a/b-1/sandfleet ")
        );
        for path in ["/a b/sandfleet", "/a';b/sandfleet", "/*/sandfleet", ""] {
            assert!(!advice(Path::new(path)).contains("sudo"), "{path}");
        }
    }
}
