use std::path::PathBuf;

use rustix::process::Signal;
use sandfleet_bus::internal::Bus;
use serde_json::Value;
use tokio::process::Command;

use super::{Home, Http, Process, dev_file, dev_options, json_of, sandfleet, signal, until};

/// `sandfleet dev --regions eu,us`.
pub struct Regions {
    pub dev: Process,
    pub eu: Http,
    pub us: Http,
    pub file: Value,
    pub home: Home,
}

impl Regions {
    pub async fn start(options: &str, config: &str) -> Self {
        let home = Home::new();
        std::fs::write(home.path().join("config.toml"), config).unwrap();
        let mut command = sandfleet(home.path());
        command.args(dev_options(&home.path().join("data"), &format!("--regions eu,us {options}")));
        command.arg("--config").arg(home.path().join("config.toml"));
        let dev = Process::start(command, home.path().join("dev.log"));
        let (file, eu) = dev_file(&home.path().join("data"), &Value::Null).await;
        let us = &file["regions"]["us"];
        let us = Http::new(us["url"].as_str().unwrap(), us["token"].as_str().unwrap());
        Self { dev, eu, us, file, home }
    }

    pub fn data(&self) -> PathBuf {
        self.home.path().join("data")
    }

    /// It finds the fleet by itself. `words` are split at spaces.
    pub fn cli(&self, words: &str) -> Command {
        let mut command = sandfleet(self.home.path());
        command.args(words.split_whitespace());
        command
    }

    /// `pid` is a JSON pointer into `dev.json`.
    pub fn signal(&self, pid: &str, which: Signal) {
        signal(self.file.pointer(pid).unwrap().as_u64().unwrap() as u32, which);
    }

    /// `nats` is a JSON pointer into `dev.json`.
    pub async fn bus(&self, region: &str, nats: &str) -> Bus {
        let url = self.file.pointer(nats).unwrap().as_str().unwrap().parse().unwrap();
        Bus::connect(&url, region.parse().unwrap(), "test").await.unwrap()
    }

    /// Until `eu` sees `us` so.
    pub async fn until_us_has(&self, part: Value) {
        until(&format!("us has {part}"), async || {
            super::has(&self.eu.get("regions").await.1["items"][1], &part)
        })
        .await;
    }

    /// The head hash of a region's log, as the NATS at this JSON pointer into `dev.json` has it.
    pub async fn head(&self, region: &str, nats: &str) -> Value {
        let mut verify = self.cli(&format!("audit verify --region {region}"));
        verify.env("SANDFLEET_NATS", self.file.pointer(nats).unwrap().as_str().unwrap());
        json_of(&mut verify).await["head"].clone()
    }
}
