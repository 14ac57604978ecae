use std::cell::RefCell;
use std::fs;
use std::path::Path;

use serde_json::Value;
use tokio::process::Command;

use super::{
    Home, Http, NATS_PASSWORD, Process, TOKEN, eventually, nats_command, nats_server, private_host,
    repository, sandfleet,
};

const FIRST_PORT: usize = 4300;
const ROUTE_PORT_OFFSET: usize = 2000;

/// Node `n` of a cluster whose first three nodes listen from `first_port` on. Its data is in `storeN`.
pub(super) fn start_node(
    program: &Path,
    home: &Path,
    host: &str,
    first_port: usize,
    n: usize,
    zone: &str,
) -> Process {
    let route = |n| format!("{host}:{}", first_port + ROUTE_PORT_OFFSET + n);
    let (own, routes) = (route(n), [0, 1, 2].map(|seed| format!("nats://{}", route(seed))));
    let accounts = fs::read_to_string(repository().join("deploy/nats-accounts.conf")).unwrap();
    let config = format!(
        "server_name: n{n}\nserver_tags: ['zone:{zone}']\nlisten: '{host}:{}'\n\
         jetstream {{ store_dir: store{n}, sync_interval: always }}\n\
         cluster {{ name: test, listen: '{own}', advertise: '{own}', routes: {routes:?} }}\n{accounts}",
        first_port + n
    );
    fs::write(home.join(format!("n{n}.conf")), config).unwrap();
    let mut command = nats_command(program);
    command.current_dir(home).args(["--config", &format!("n{n}.conf")]);
    Process::start(command, home.join(format!("n{n}.log")))
}

/// A NATS cluster. Node `n` is named `nN`, and listens on port 4300 + n.
pub struct Nodes {
    pub nats: Vec<Process>,
    pub host: String,
    pub home: Home,
}

impl Nodes {
    pub fn start(zones: &[&str]) -> Self {
        let mut nodes = Self { nats: Vec::new(), host: private_host(), home: Home::new() };
        zones.iter().for_each(|zone| nodes.add(zone));
        nodes
    }

    pub fn add(&mut self, zone: &str) {
        self.nats.push(start_node(
            &nats_server(),
            self.home.path(),
            &self.host,
            FIRST_PORT,
            self.nats.len(),
            zone,
        ));
    }

    pub fn url_as(&self, user: &str) -> String {
        [0, 1, 2].map(|n| format!("nats://{user}:{NATS_PASSWORD}@{}:{}", self.host, FIRST_PORT + n)).join(",")
    }

    /// `words` are split at spaces.
    pub fn cli(&self, words: &str) -> Command {
        let mut command = sandfleet(self.home.path());
        command
            .env("SANDFLEET_URL", format!("http://{0}:7420,http://{0}:7421", self.host))
            .env("SANDFLEET_TOKEN", TOKEN);
        command.env("SANDFLEET_NATS", self.url_as("sandfleet")).args(words.split_whitespace());
        command
    }

    pub fn start_server(&self, number: u16, options: &str) -> (Process, Http) {
        let address = format!("{}:{}", self.host, 7420 + number);
        let mut command = self.cli(&format!("server --name s{number} --listen {address} {options}"));
        command.env("SANDFLEET_ADMIN_TOKEN", TOKEN);
        let log = self.home.path().join(format!("s{number}.log"));
        (Process::start(command, log), Http::new(&format!("http://{address}"), TOKEN))
    }

    pub fn with_system(&self) -> String {
        format!("--nats-system {}", self.url_as("system"))
    }
}

/// A failing test prints it.
struct Seen(Value);

impl Drop for Seen {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the last health report\n{}", self.0);
        }
    }
}

impl Http {
    /// The health report, once `holds` does for its NATS peers.
    pub async fn until_peers(&self, what: &str, holds: impl Fn(&Value, Vec<&Value>) -> bool) -> Value {
        let last = RefCell::new(Seen(Value::Null));
        eventually(what, async || {
            let health = self.get("operator/autopilot/health").await.1;
            let peers = health["servers"].as_array()?.iter().filter(|peer| peer["kind"] == "nats").collect();
            last.borrow_mut().0 = health.clone();
            holds(&health, peers).then_some(health)
        })
        .await
    }

    pub async fn until_healthy(&self) -> Value {
        self.until_peers("all are healthy", |health, _| health["healthy"] == true).await
    }
}
