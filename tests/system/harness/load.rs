use std::cell::RefCell;
use std::collections::BTreeMap;

use futures::future::join_all;
use serde_json::{Value, json};

use super::{Http, assert_has, until};

/// Claims from many clients at once, and keeps what was acknowledged.
#[derive(Default)]
pub struct Load(RefCell<BTreeMap<String, Value>>);

impl Load {
    pub async fn during(&self, servers: &[Http], faults: impl Future<Output = ()>) {
        let client = async |number: usize| loop {
            let (status, sandbox) = servers[number % servers.len()]
                .post("sandboxes?wait=placed", json!({"cpu_millis": 1, "memory_mib": 1, "ttl_seconds": 3600}))
                .await;
            match status {
                201 => drop(self.0.borrow_mut().insert(sandbox["id"].to_string(), sandbox)),
                0 | 503 => tokio::time::sleep(std::time::Duration::from_millis(20)).await,
                _ => panic!("{status} {sandbox}"),
            }
        };
        tokio::select! {
            _ = join_all((0..16).map(client)) => {}
            () = faults => {}
        }
    }

    pub async fn makes_progress(&self) {
        let goal = self.0.borrow().len() + 150;
        until("more claims are acknowledged", async || self.0.borrow().len() >= goal).await;
    }

    pub async fn assert_nothing_is_lost(&self, http: &Http) {
        let present: BTreeMap<_, _> = http
            .list("sandboxes?")
            .await
            .into_iter()
            .map(|sandbox| (sandbox["id"].to_string(), sandbox))
            .collect();
        for (id, told) in self.0.borrow().iter() {
            let kept = present.get(id).unwrap_or_else(|| panic!("{told} was acknowledged, and is lost"));
            assert_has(kept, json!({"uid": told["uid"], "status": {"worker": told["status"]["worker"]}}));
        }
        until("every sandbox runs", async || http.list("sandboxes?state=pending,starting").await.is_empty())
            .await;
    }
}
