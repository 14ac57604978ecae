//! Which releases of nats-server will do.

/// The release that sandfleet ships and is tested with.
pub const MAINTAINED_NATS_VERSION: &str = "2.15.1";
/// A cluster that is being upgraded still has such nodes. Older ones do not apply `sync_interval: always` to a
/// replicated stream.
const MIN_NATS_VERSION: &str = "2.10.23";

fn numbers(version: &str) -> Vec<u32> {
    version.trim_start_matches('v').split(['.', '-']).map_while(|part| part.parse().ok()).collect()
}

/// Whether sandfleet connects to a nats-server of this version, such as `v2.15.1`.
pub fn is_supported_version(version: &str) -> bool {
    numbers(version) >= numbers(MIN_NATS_VERSION)
}

/// Whether a nats-server of this version has every fix of the one that sandfleet ships.
pub fn is_maintained_version(version: &str) -> bool {
    numbers(version) >= numbers(MAINTAINED_NATS_VERSION)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        assert!(["2.10.23", "v2.10.27", "2.11.0-RC.1", "3.0.0"].into_iter().all(is_supported_version));
        assert!(!["2.9.10", "2.10.9", "2.10.22", ""].into_iter().any(is_supported_version));
        assert_eq!(
            ["v2.10.27", "2.15.0", "v2.15.1", "2.100.0"].map(is_maintained_version),
            [false, false, true, true]
        );
    }
}
