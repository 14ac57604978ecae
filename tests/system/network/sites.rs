//! Stand-in sites and their name server, on a machine beside the stand-in host. See `sites.py`.

use std::fs::{self, File};
use std::os::fd::AsRawFd;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use super::ROOM;
use super::world::{HOST_PUBLIC, PRIVATE, add_machine, shell};
use crate::harness::{Cluster, Http, Process};

/// Where every name leads, but those that start with `private.`, `worker.`, `loopback.`, `rebound.` or
/// `elsewhere.`.
pub const SITES: &str = "203.0.113.30";
/// Another address of the same server.
pub const ELSEWHERE: &str = "203.0.113.31";
/// The server's certificate has these.
const CERTIFIED: [&str; 6] =
    ["api.github.com", "api.test", "git.test", "pypi.test", "open.test", "other.test"];

pub struct Sites {
    _server: Process,
    _machine: File,
    folder: TempDir,
}

impl Sites {
    /// From now on it is the host's name server.
    pub async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "stand-in authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let (key, params) =
            (KeyPair::generate().unwrap(), CertificateParams::new(CERTIFIED.map(String::from)));
        let certificate = params.unwrap().signed_by(&key, &authority).unwrap();
        fs::write(folder.path().join("site.pem"), certificate.pem() + &key.serialize_pem()).unwrap();
        fs::write(folder.path().join("authority.pem"), authority.pem()).unwrap();

        let machine = add_machine(4, &[SITES, ELSEWHERE]);
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/fd/{}", std::process::id(), machine.as_raw_fd()));
        command
            .args(["/usr/bin/python3", "-IS", "-c", include_str!("sites.py")])
            .arg(folder.path())
            .arg(SITES);
        command.args([
            format!("private={PRIVATE}"),
            format!("worker={HOST_PUBLIC}"),
            format!("elsewhere={ELSEWHERE}"),
        ]);
        command.arg("loopback=127.0.0.1");
        let server = Process::start(command, folder.path().join("log"));
        server.until_it_says("ready").await;
        shell(&format!("echo nameserver {SITES} >/dev/net/resolv.conf"));
        Self { _server: server, _machine: machine, folder }
    }

    pub fn authority(&self) -> std::path::PathBuf {
        self.folder.path().join("authority.pem")
    }

    /// A worker that trusts the sites' authority, and no other. More options may follow the driver.
    pub async fn worker(&self, cluster: &Cluster, id: &str, driver: &str) -> Process {
        let mut command = cluster.cli(&format!("agent --id {id} --driver {driver} {ROOM} --data"));
        command.arg(cluster.agent_folder(id)).env("SSL_CERT_FILE", self.folder.path().join("authority.pem"));
        let agent = Process::start(command, cluster.home.path().join(format!("agent-{id}.log")));
        cluster.http.until(&format!("workers/{id}"), json!({"status": {"ready": true}})).await;
        agent
    }

    /// What the sites have seen since the last call: each `query`, `handshake`, and request with its `host`.
    pub fn take_seen(&self) -> Vec<Value> {
        let path = self.folder.path().join("seen");
        let lines = fs::read_to_string(&path).unwrap();
        File::create(path).unwrap();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// Each pair is an attempt, as `web.py` reads it, and what must come of it.
pub async fn assert_web(http: &Http, sandbox: &str, attempts: &[(&str, &str)]) {
    let mut command = vec!["python3", "-IS", "-c", include_str!("web.py")];
    command.extend(attempts.iter().map(|(attempt, _)| attempt));
    let (_, result) = http.post(&format!("sandboxes/{sandbox}/exec"), json!({"command": command})).await;
    let expected: String =
        attempts.iter().map(|(attempt, outcome)| format!("{attempt} => {outcome}\n")).collect();
    let [said, complaint] = ["stdout", "stderr"].map(|it| result[it].as_str().unwrap_or_default());
    let wrong: Vec<_> = expected.lines().zip(said.lines()).filter(|(one, other)| one != other).collect();
    assert!(said == expected, "in {sandbox}, expected and got: {wrong:#?}\n{complaint}\n{result}");
}

/// Returns once the change is in force.
pub async fn set_egress(http: &Http, sandbox: &str, egress: Value) {
    let (code, status) = http.put(&format!("sandboxes/{sandbox}/egress"), egress).await;
    assert!(code == 200 && status["confirmed"] == true, "{code} {status}");
}

/// What the script prints, on both outputs.
pub async fn run(http: &Http, sandbox: &str, script: &str) -> String {
    let result = http.shell(sandbox, &format!("exec 2>&1; {script}")).await;
    result["stdout"].as_str().unwrap().trim().to_owned()
}
