use std::ffi::OsString;
use std::path::Path;

use serde_json::Value;

use super::{Http, eventually, private_host};

/// The arguments that start `sandfleet dev` on free ports. `more` is split at spaces.
pub fn dev_options(data: &Path, more: &str) -> Vec<OsString> {
    let any_port = format!("{}:0", private_host());
    let words = format!("dev --listen {any_port} --nats-listen {any_port} {more} --data");
    words.split_whitespace().map(Into::into).chain([data.into()]).collect()
}

/// `dev.json`, once it is not `old`.
pub async fn dev_file(data: &Path, old: &Value) -> (Value, Http) {
    let read = async || {
        serde_json::from_slice::<Value>(&std::fs::read(data.join("dev.json")).ok()?)
            .ok()
            .filter(|file| file != old)
    };
    let file = eventually("dev.json is written", read).await;
    let http = Http::new(file["url"].as_str().unwrap(), file["token"].as_str().unwrap());
    (file, http)
}
