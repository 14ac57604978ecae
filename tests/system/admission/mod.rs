//! One tenant cannot hurt the rest. In each test tenant `loud` misuses the fleet, while tenant `quiet` goes on.

mod bus;
mod connections;
mod floods;

use std::cell::Cell;

use sandfleet_bus::Client;
use sandfleet_events::{Claim, Renewal};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::harness::{Cluster, Http, soon, until};

struct Tenant {
    name: &'static str,
    token: String,
    http: Http,
}

impl Tenant {
    async fn create(cluster: &Cluster, name: &'static str) -> Self {
        let token = cluster.token(json!({"role": "tenant", "tenant": name})).await;
        Self { name, http: Http::new(&cluster.http.url, &token), token }
    }

    async fn client(&self, cluster: &Cluster) -> Client {
        let client = Client::connect(&cluster.nats_url_with(&self.token), Default::default()).await;
        client.unwrap().as_tenant(self.name.parse().unwrap())
    }

    /// Sends a request's head, with `more` after its usual headers, and reads nothing.
    async fn send_head(&self, route: &str, more: &str) -> TcpStream {
        let mut socket = connect(&self.http).await;
        let head =
            format!("{route} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {}\r\n{more}", self.token);
        socket.write_all(head.as_bytes()).await.unwrap();
        socket
    }

    /// Declares a body of this length, and sends one byte of it.
    async fn stall(&self, route: &str, length: u64) -> TcpStream {
        self.send_head(route, &format!("Content-Length: {length}\r\n\r\n{{")).await
    }
}

async fn connect(server: &Http) -> TcpStream {
    TcpStream::connect(server.url.trim_start_matches("http://")).await.unwrap()
}

async fn read_answer(socket: &mut TcpStream) -> (u16, Value) {
    let reading = async {
        let (mut reader, mut head) = (BufReader::new(socket), String::new());
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(reader.read_line(&mut head).await.unwrap(), 0, "the server hung up");
        }
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.unwrap().parse().unwrap()];
        reader.read_exact(&mut body).await.unwrap();
        (head[9..12].parse().unwrap(), serde_json::from_slice(&body).unwrap_or_default())
    };
    soon("an answer comes", reading).await
}

/// About 60 KB that NATS cannot compress.
fn large_claim() -> Value {
    let text: String = (0..3750).map(|_| format!("{:016x}", rand::random::<u64>())).collect();
    json!({"cpu_millis": 1, "memory_mib": 1, "command": [text]})
}

/// Runs `misuse` while tenant `quiet` and the operator keep calling. No call may fail, and the leader must stay.
async fn hurts_nobody(cluster: &Cluster, misuse: impl AsyncFnOnce(&Rounds)) {
    let (quiet, rounds) = (Tenant::create(cluster, "quiet").await, Rounds::default());
    let client = quiet.client(cluster).await;
    let elections = cluster.http.history("type=LeaderElected").await.len();
    let calling = async {
        loop {
            let id = quiet.http.claim(json!({"command": ["sleep", "600"]})).await["id"]
                .as_str()
                .unwrap()
                .to_owned();
            let path = format!("sandboxes/{id}");
            for (status, answer) in [
                quiet.http.post(&format!("{path}/renew?timeout=60s"), json!({})).await,
                quiet.http.get("sandboxes").await,
                quiet.http.delete(&path).await,
                cluster.http.put("tenants/other", json!({"max_waiting": rounds.0.get()})).await,
            ] {
                assert_eq!(status, 200, "{answer}");
            }
            let id = client.claim(Claim::default()).await.unwrap().id;
            client.renew(&id, Renewal::default()).await.unwrap();
            client.release(&id).await.unwrap();
            rounds.0.set(rounds.0.get() + 1);
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    };
    tokio::select! {
        () = calling => {}
        () = misuse(&rounds) => {}
    }
    assert_eq!(cluster.http.history("type=LeaderElected").await.len(), elections);
}

/// How often the others have got through all of their calls.
#[derive(Default)]
struct Rounds(Cell<u64>);

impl Rounds {
    async fn two_more(&self) {
        let goal = self.0.get() + 3;
        until("the others are served", async || self.0.get() >= goal).await;
    }
}

#[tokio::test]
async fn a_failure_of_the_store_is_not_blamed_on_the_leader() {
    let cluster = Cluster::start("").await;
    let jetstream = cluster.bus().await.jetstream();
    let mut config =
        jetstream.get_stream("SANDFLEET_local_MACHINES").await.unwrap().cached_info().config.clone();
    config.max_message_size = 1;
    jetstream.update_stream(config).await.unwrap();
    let (status, answer) = cluster.http.put("pools/default/machines", json!({"machines": []})).await;
    assert_eq!((status, &answer["error"]["code"]), (503, &json!("unavailable")), "{answer}");
}
