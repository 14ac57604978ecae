//! The configuration file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use sandfleet_events::text;
use sandfleet_model::Settings;
use serde::de::DeserializeOwned;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// With no file, the defaults.
pub fn read_settings(path: Option<&Path>) -> anyhow::Result<Settings> {
    path.map_or_else(
        || Ok(Settings::default()),
        |path| read_toml(path, |settings: &Settings| Ok(settings.check()?)),
    )
}

pub fn read_toml<T: DeserializeOwned>(
    path: &Path,
    check: impl FnOnce(&T) -> anyhow::Result<()>,
) -> anyhow::Result<T> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is over 1 MiB: check the path");
        let value = parse(&bytes)?;
        check(&value).map(|()| value)
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<T> {
    let text = text::decode(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.context("it is not UTF-8: save it as UTF-8")?;
    toml::from_str(&text).map_err(|error| {
        anyhow!("{}{}", error.to_string().trim_end(), advice(error.message()).unwrap_or_default())
    })
}

/// serde says "unknown field `x`, expected one of `a`, `b`", from which the nearest key can be picked.
fn advice(message: &str) -> Option<String> {
    if message.ends_with("expected a duration") {
        return Some("\nwrite a duration in quotes, with a unit: \"250ms\", \"90s\" or \"15m\"".to_owned());
    }
    let mut names = message.strip_prefix("unknown ")?.split('`').skip(1).step_by(2);
    let unknown = names.next()?;
    let has_it = |section: &&str| {
        toml::from_str::<Settings>(&format!("{section}.{unknown} = []"))
            .is_err_and(|error| !error.message().starts_with("unknown "))
    };
    if let Some(section) =
        ["leases", "heartbeats", "snapshots", "cluster", "scheduler", "pools.default", "images", "blobs"]
            .into_iter()
            .find(has_it)
            .filter(|_| names.clone().any(|name| name == "leases"))
    {
        return Some(format!("\nput it under [{section}]"));
    }
    let nearest =
        names.max_by(|a, b| strsim::jaro_winkler(unknown, a).total_cmp(&strsim::jaro_winkler(unknown, b)))?;
    Some(format!("\nthe nearest known one is `{nearest}`"))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn refusal(text: &str) -> String {
        parse(text.as_bytes()).and_then(|settings: Settings| Ok(settings.check()?)).unwrap_err().to_string()
    }

    #[test]
    fn a_partial_file_keeps_every_other_default_however_it_was_saved() {
        let mut expected = Settings::default();
        expected.leases.max_ttl = Duration::from_secs(90);
        assert_eq!(
            parse::<Settings>("\u{feff}[leases]\r\nmax_ttl = \"90s\"\r\n".as_bytes()).unwrap(),
            expected
        );
    }

    #[test]
    fn the_shipped_file_states_the_defaults() {
        assert_eq!(
            parse::<Settings>(include_bytes!("../../../deploy/sandfleet.toml")).unwrap(),
            Settings::default()
        );
    }

    #[test]
    fn a_partial_pool_keeps_its_defaults_and_a_bad_one_is_refused_by_name() {
        let settings: Settings = parse(b"[pools.x]\nspare_machines = 2").unwrap();
        let pool = settings.pool(&"x".parse().unwrap());
        assert_eq!((pool.spare_machines, pool.min_machines, pool.max_machines), (2, 1, 250));
        assert!(refusal("[pools.x]\nmin_machines = 251").starts_with("pools.x.min_machines: 251 is above"));
        assert!(refusal("[pools.x]\nexpanders = ['least-nodes']").contains("unknown variant `least-nodes`"));
        assert!(
            refusal("[pools.x.groups.g]\ncpu_millis = 0\nmemory_mib = 1")
                .starts_with("pools.x.groups.g.cpu_millis")
        );
        assert!(refusal("[expander.grpc]\nurl = 'http://a:1'\nca_file = 'a'").contains("TLS is required"));
    }

    #[test]
    fn an_unknown_key_is_refused_with_the_nearest_known_one() {
        assert!(refusal("[leases]\nmax_tll = \"1h\"").ends_with("the nearest known one is `max_ttl`"));
        assert!(refusal("interval = '1s'").ends_with("put it under [heartbeats]"));
        assert!(refusal("[hartbeats]").ends_with("the nearest known one is `heartbeats`"));
        assert!(refusal("[scheduler]\nalgorithm = \"spred\"").ends_with("the nearest known one is `spread`"));
    }

    #[test]
    fn a_value_that_cannot_work_is_refused_by_its_key() {
        assert!(refusal("[leases]\nmax_ttl = 60").contains("with a unit"));
        assert!(refusal("[heartbeats]\ninterval = \"0s\"").starts_with("heartbeats.interval is 0ms"));
        assert!(
            refusal("[heartbeats]\nlost_after = \"1s\"").starts_with("heartbeats.not_ready_after is 15s")
        );
        assert!(refusal("[pools.a]\nmax_ttl = \"25h\"").starts_with("pools.a.max_ttl is 25h"));
        assert!(refusal("[\0l\0").contains("UTF-8"));
    }
}
