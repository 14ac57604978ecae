//! A fleet of real processes, each of which a test can kill and start again.

mod dev;
mod http;
mod load;
mod nodes;
mod process;
mod regions;
mod s3;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use futures::StreamExt;
use sandfleet_bus::internal::{Bus, EventLog};
use sandfleet_events::frame::FrameError;
use sandfleet_model::Checker;
use sandfleet_server::Issuer;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

pub use dev::{dev_file, dev_options};
pub use http::Http;
pub use load::Load;
pub use nodes::Nodes;
pub use process::{Process, is_alive, processes_with, signal};
pub use regions::Regions;
pub use s3::{Fault, S3};

pub const SANDFLEET: &str = env!("CARGO_BIN_EXE_sandfleet");
pub const TOKEN: &str = "a-token-for-the-tests";
pub const NATS_PASSWORD: &str = "password-for-tests";
const NATS_PORT: usize = 4222;
/// Only a failing test waits this long.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
/// One wait can span several boots, on a host that other tests keep busy.
const EMULATED_WAIT_TIMEOUT: Duration = Duration::from_mins(5);

thread_local! {
    /// Whether this thread's test has started an agent that emulates machines.
    static EMULATES: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// A pool that scales within seconds. Settings may follow, and then groups.
pub const QUICK_POOL: &str = "[heartbeats]\ninterval = '200ms'\n[pools.default]\nmin_machines = 0\n\
                              plan_interval = '200ms'\nempty_grace = '500ms'\ndrain_grace = '300ms'\nheadroom_window = '0s'\n";
/// Each machine holds two default sandboxes.
pub const SMALL_GROUP: &str = "[pools.default.groups.small]\ncpu_millis = 1000\nmemory_mib = 1024\n";

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub fn nats_server() -> PathBuf {
    let path = std::env::var_os("SANDFLEET_NATS_SERVER")
        .map_or_else(|| repository().join(".tools/nats-server"), PathBuf::from);
    which::which(path).expect("nats-server is missing: run `make test`")
}

/// With the variables of `nats-accounts.conf`.
fn nats_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .env("SANDFLEET_NATS_PASSWORD", NATS_PASSWORD)
        .env("SANDFLEET_NATS_SYSTEM_PASSWORD", NATS_PASSWORD)
        .env("SANDFLEET_NATS_ISSUER_KEY", issuer().public_key());
    command
}

/// Waits until `probe` gives something.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let waiting = async {
        loop {
            match probe().await {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    };
    soon(what, waiting).await
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await;
}

pub async fn soon<T>(what: &str, work: impl Future<Output = T>) -> T {
    let limit = if EMULATES.get() { EMULATED_WAIT_TIMEOUT } else { WAIT_TIMEOUT };
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| panic!("gave up waiting until {what}"))
}

/// The binary, with nothing of the developer's own fleet in its environment.
pub fn sandfleet(home: &Path) -> Command {
    in_clean_environment(SANDFLEET, home)
}

pub fn in_clean_environment(program: &str, home: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", home);
    command.env("SANDFLEET_NATS_SERVER", nats_server()).stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// Runs `script` with the binary on its PATH.
pub fn shell(home: &Path, script: &str) -> Command {
    let mut command = in_clean_environment("sh", home);
    let path =
        format!("{}:{}", Path::new(SANDFLEET).parent().unwrap().display(), std::env::var("PATH").unwrap());
    command.current_dir(home).env("PATH", path).args(["-c", script]);
    command
}

/// Its exit code, standard output and standard error.
pub async fn outcome(command: &mut Command) -> (i32, String, String) {
    let Output { status, stdout, stderr } = soon("the command ends", command.output()).await.unwrap();
    (status.code().unwrap(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

/// What a command that succeeds prints with `--json`.
pub async fn json_of(command: &mut Command) -> Value {
    let (code, stdout, stderr) = outcome(command.env("SANDFLEET_JSON", "1")).await;
    assert_eq!(code, 0, "{stderr}");
    serde_json::from_str(&stdout).unwrap()
}

/// What a command that fails says.
pub async fn refusal_of(command: &mut Command) -> String {
    let (code, stdout, stderr) = outcome(command).await;
    assert_ne!(code, 0, "{stdout}");
    stderr
}

/// A loopback address of this test's own, so that nothing takes a port between a kill and a restart.
pub fn private_host() -> String {
    let [a, b, c] = [(); 3].map(|()| rand::random_range(2..255));
    format!("127.{a}.{b}.{c}")
}

pub struct Cluster {
    pub nats: Process,
    /// The second and third node, if NATS has three.
    pub other_nats: Vec<Process>,
    pub server: Process,
    pub http: Http,
    pub host: String,
    pub home: Home,
}

/// Kills whatever sandboxes and local machines a failed test leaves under it.
pub struct Home(TempDir);

impl Home {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        let machines = self.path().join("executor/machines");
        for pid in processes_with(&machines.to_string_lossy()) {
            signal(pid, rustix::process::Signal::KILL);
        }
        let agents = [self.path().join("agents"), machines].into_iter().flat_map(fs::read_dir).flatten();
        for folder in agents.flat_map(|agent| sandbox_folders(&agent.unwrap().path())) {
            // A living guest holds one of these locks. A pipe opens at once only for reading and writing.
            let open = |name| fs::File::options().read(true).write(true).open(folder.join(name));
            if ["outcome", "to-guest"].into_iter().flat_map(open).any(|file| file.try_lock().is_err()) {
                signal(guest_pid(&folder), rustix::process::Signal::KILL);
            }
            for cgroup in cgroups_of(&folder) {
                // Under v1 what is frozen cannot die.
                let _ = fs::write(cgroup.join("freezer.state"), "THAWED");
            }
        }
    }
}

pub fn sandbox_folders(agent: &Path) -> Vec<PathBuf> {
    fs::read_dir(agent.join("sandboxes")).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

/// The folders of its cgroup, one for each hierarchy.
pub fn cgroups_of(sandbox_folder: &Path) -> Vec<PathBuf> {
    let record = fs::read(sandbox_folder.join("sandbox.json")).unwrap_or_default();
    let cgroup = &serde_json::from_slice::<Value>(&record).unwrap_or_default()["cgroup"];
    let folders = cgroup["v1"].as_object().into_iter().flat_map(|folders| folders.values());
    folders.chain([&cgroup["v2"]]).filter_map(Value::as_str).map(PathBuf::from).collect()
}

/// Under runsc it is gVisor's own process.
pub fn guest_pid(sandbox_folder: &Path) -> u32 {
    if let Ok(pid) = fs::read_to_string(sandbox_folder.join("pid")) {
        return pid.trim().parse().unwrap();
    }
    let info: Value = serde_json::from_slice(&fs::read(sandbox_folder.join("bwrap.json")).unwrap()).unwrap();
    info["child-pid"].as_u64().unwrap().try_into().unwrap()
}

impl Cluster {
    /// On one NATS node. To try any test on three, set `SANDFLEET_TEST_THREE_NODES`.
    pub async fn start(config: &str) -> Self {
        if std::env::var_os("SANDFLEET_TEST_THREE_NODES").is_some() {
            return Self::start_on_three(config).await;
        }
        let (home, host) = (Home::new(), private_host());
        let mut command = nats_command(&nats_server());
        command.arg("--config").arg(repository().join("deploy/nats.conf"));
        command.arg("--store_dir").arg(home.path().join("store")).args(["--addr", &host]);
        let nats = Process::start(command, home.path().join("nats.log"));
        Self::start_on(nats, Vec::new(), home, host, config).await
    }

    /// On three NATS nodes, among which each program chooses at random. Every stream has three replicas.
    pub async fn start_on_three(config: &str) -> Self {
        Self::start_on_three_of(&nats_server(), config).await
    }

    pub async fn start_on_three_of(program: &Path, config: &str) -> Self {
        let (home, host) = (Home::new(), private_host());
        let [first, others @ ..] =
            [0, 1, 2].map(|n| nodes::start_node(program, home.path(), &host, NATS_PORT, n, "a"));
        let cluster = Self::start_on(first, others.into(), home, host, config).await;
        cluster.http.until_healthy().await;
        cluster
    }

    async fn start_on(
        nats: Process,
        other_nats: Vec<Process>,
        home: Home,
        host: String,
        config: &str,
    ) -> Self {
        fs::write(home.path().join("config.toml"), config).unwrap();
        let (server, http) = start_server(home.path(), &host, 1 + other_nats.len(), 7420);
        http.until_leading().await;
        Self { nats, other_nats, server, http, host, home }
    }

    /// Every node, in the order of their names `n0`, `n1` and `n2`.
    pub fn nats_nodes(&mut self) -> impl Iterator<Item = &mut Process> {
        std::iter::once(&mut self.nats).chain(&mut self.other_nats)
    }

    pub fn another_server(&self) -> (Process, Http) {
        start_server(self.home.path(), &self.host, 1 + self.other_nats.len(), 7421)
    }

    /// It listens on `host`, and looks for a lone NATS there, where the test has put something in between.
    pub fn server_on(&self, host: &str) -> (Process, Http) {
        start_server(self.home.path(), host, 1, 7422)
    }

    pub fn nats_url(&self) -> String {
        self.nats_url_with(&format!("sandfleet:{NATS_PASSWORD}"))
    }

    pub async fn bus(&self) -> Bus {
        connect(&self.nats_url()).await
    }

    /// `words` are split at spaces.
    pub fn cli(&self, words: &str) -> Command {
        let mut command = sandfleet(self.home.path());
        // `make test` puts runsc there.
        let path = format!("{}:{}", repository().join(".tools").display(), std::env::var("PATH").unwrap());
        command
            .env("PATH", path)
            .env("SANDFLEET_URL", &self.http.url)
            .env("SANDFLEET_TOKEN", TOKEN)
            .env("SANDFLEET_NATS", self.nats_url());
        command.args(words.split_whitespace());
        command
    }

    pub fn agent_folder(&self, id: &str) -> PathBuf {
        self.home.path().join("agents").join(id)
    }

    pub fn start_agent(&self, id: &str, options: &str) -> Process {
        let mut command = self.cli(&format!("agent --id {id} {options} --data"));
        command.arg(self.agent_folder(id));
        if options.contains("qemu") {
            EMULATES.set(true);
            // The tests share their booted images, since an emulated boot is slow.
            let images = Path::new(env!("CARGO_TARGET_TMPDIR")).join("machines");
            command.env("SANDFLEET_QEMU_ACCEL", "tcg").env("SANDFLEET_QEMU_CACHE", images);
        }
        Process::start(command, self.home.path().join(format!("agent-{id}.log")))
    }

    /// Provider `local`, for pool `default`.
    pub fn start_executor(&self, options: &str) -> Process {
        let mut command = self.cli(&format!("executor --provider local --interval 200ms {options} --data"));
        command.arg(self.home.path().join("executor"));
        Process::start(command, self.home.path().join("executor.log"))
    }

    /// Every decision that the stream has, with its subject.
    pub async fn decisions(&self) -> Vec<(String, Value)> {
        let stream = self.bus().await.jetstream().get_stream("SANDFLEET_local_DECISIONS").await.unwrap();
        let mut decisions = Vec::new();
        for sequence in 1..=stream.cached_info().state.last_sequence {
            let message = stream.get_raw_message(sequence).await.unwrap();
            decisions.push((message.subject.to_string(), serde_json::from_slice(&message.payload).unwrap()));
        }
        decisions
    }

    /// Worker `w1`, with bubblewrap, ready.
    pub async fn real_worker(&self) -> Process {
        self.worker_with("bubblewrap").await
    }

    /// Likewise with those drivers, such as `runc,runsc`.
    pub async fn worker_with(&self, drivers: &str) -> Process {
        let needs_root = drivers != "bubblewrap";
        assert!(!needs_root || rustix::process::geteuid().is_root(), "run as root to test {drivers}");
        let agent =
            self.start_agent("w1", &format!("--driver {drivers} --cpu-millis 16000 --memory-mib 16000"));
        until("the agent has started", async || {
            assert!(is_alive(agent.pid()), "{}", agent.log());
            agent.log().contains("connected as")
        })
        .await;
        self.http.until("workers/w1", json!({"status": {"ready": true}})).await;
        agent
    }

    /// Workers `sim-1` and so on, ready.
    pub async fn simulated_workers(&self, count: usize) -> Process {
        let agent = self.start_agent("sim", &format!("--driver simulated --count {count}"));
        let is_ready = |worker: &&Value| worker["status"]["ready"] == true;
        until("the workers join", async || {
            self.http.list("workers?").await.iter().filter(is_ready).count() == count
        })
        .await;
        agent
    }

    pub async fn until_worker_is_clean(&self) {
        until("no sandbox folder is left", async || sandbox_folders(&self.agent_folder("w1")).is_empty())
            .await;
    }

    /// Its secret.
    pub async fn token(&self, body: Value) -> String {
        let (status, issued) = self.http.post("tokens", body).await;
        assert_eq!(status, 201, "{issued}");
        issued["token"].as_str().unwrap().to_owned()
    }

    pub fn nats_url_with(&self, token: &str) -> String {
        nats_url(token, &self.host, 1 + self.other_nats.len())
    }

    pub async fn check_log(&self) {
        check_log(&self.nats_url()).await;
    }
}

async fn connect(nats_url: &str) -> Bus {
    let (url, region) = (nats_url.parse().unwrap(), Default::default());
    soon("NATS is reached", Bus::connect_with_retries(&url, &region, "test")).await.unwrap()
}

/// Runs the invariant checker over the whole log.
pub async fn check_log(nats_url: &str) {
    let log = EventLog::open(&connect(nats_url).await).await.unwrap();
    let (last, mut checker) = (log.last_sequence().await.unwrap(), Checker::default());
    let mut entries = log.read(1..=last).await.unwrap();
    while let Some(entry) = soon("the log is read", entries.next()).await {
        match entry.unwrap().frame {
            Err(FrameError::NotAFrame) => {}
            frame => checker.check(&frame.unwrap()).unwrap(),
        }
    }
    assert!(checker.head().index > 0);
}

fn issuer() -> Issuer {
    Issuer::from_random([7; 32])
}

fn nats_url(login: &str, host: &str, nodes: usize) -> String {
    (0..nodes).map(|n| format!("nats://{login}@{host}:{}", NATS_PORT + n)).collect::<Vec<_>>().join(",")
}

fn start_server(home: &Path, host: &str, nodes: usize, port: u16) -> (Process, Http) {
    let url_as = |user| nats_url(&format!("{user}:{NATS_PASSWORD}"), host, nodes);
    let mut command = sandfleet(home);
    command.args([
        "server",
        "--listen",
        &format!("{host}:{port}"),
        "--nats",
        &url_as("sandfleet"),
        "--config",
    ]);
    command.arg(home.join("config.toml")).env("SANDFLEET_ADMIN_TOKEN", TOKEN).env("SANDFLEET_LOG", "debug");
    command.env("SANDFLEET_NATS_ISSUER", issuer().seed()).env("SANDFLEET_NATS_SYSTEM", url_as("system"));
    command.envs(S3::KEYS);
    (
        Process::start(command, home.join(format!("server-{port}.log"))),
        Http::new(&format!("http://{host}:{port}"), TOKEN),
    )
}

/// Whether `value` has every field of `part`, at any depth.
pub fn has(value: &Value, part: &Value) -> bool {
    match part {
        Value::Object(fields) => fields.iter().all(|(name, part)| has(&value[name], part)),
        _ => value == part,
    }
}

#[track_caller]
pub fn assert_has(value: &Value, part: Value) {
    assert!(has(value, &part), "expected {part} in {value}");
}

#[track_caller]
pub fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "expected {words:?} in {text:?}");
}
