//! `sandfleet executor --provider aws`

use std::fs::File;
use std::path::Path;

use sandfleet_agent::take_folder;
use sandfleet_events::{PoolId, RegionId};
use sandfleet_executor::{AwsProvider, AwsSettings, JoinToken};
use sandfleet_server::read_toml;

use crate::arguments::Global;

pub fn settings(path: &Path) -> anyhow::Result<AwsSettings> {
    read_toml(path, AwsSettings::check)
}

/// The file is the lock on `data`.
pub fn provider(
    global: &Global,
    settings: AwsSettings,
    region: RegionId,
    pool: &PoolId,
    data: &Path,
    join_token: JoinToken,
) -> anyhow::Result<(AwsProvider, File)> {
    let lock = take_folder(data, "executor", "run only one for each pool")?;
    if matches!(join_token, JoinToken::None) {
        tracing::warn!("new machines get no join token: pass --join-token-file, unless their image has one");
    }
    Ok((AwsProvider::new(settings, region, pool.clone(), data, join_token, global.allow_plaintext)?, lock))
}
