//! What only NATS's system account can see and do. Answers are read loosely, since their fields vary by version.

use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::response::Response;
use backon::Retryable;
use futures::StreamExt;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use crate::connection::Bus;
use crate::error::BusError;
use crate::peers::{RaftGroup, peer_id};
use crate::retry::retry_policy;
use crate::streams::StreamKind;

/// How long a node may take to answer a question to all.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// Once as many have answered as the cluster has members. A node that is no member may have been among them.
const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(50);
/// Longer than an election, which takes NATS up to 9 s.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(12);
const REMOVAL_RETRY_DELAY: Duration = Duration::from_millis(250);
const CONNECTIONS_PER_PAGE: usize = 1024;

/// A connection as a user of the system account.
#[derive(Clone)]
pub struct System(pub Bus);

/// A node with JetStream that has answered.
#[derive(Clone, Debug, Default)]
pub struct Node {
    pub name: String,
    pub address: Option<String>,
    pub version: String,
    pub tags: Vec<String>,
    /// Set if the node leads the cluster itself, which has every node as a member.
    pub cluster: Option<RaftGroup>,
    /// Set if the node has a replica of the log.
    pub log: Option<Replica>,
}

#[derive(Clone, Debug, Default)]
pub struct Replica {
    pub account: String,
    pub last_sequence: u64,
    /// Older versions do not tell it.
    pub term: Option<u64>,
}

/// One client's connection.
pub struct Login {
    pub user: String,
    node: String,
    number: u64,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

impl System {
    async fn ask_node(&self, node: &str, kind: &str, body: Value) -> Option<Value> {
        let asking = self.0.nats.request(format!("$SYS.REQ.SERVER.{node}.{kind}"), body.to_string().into());
        let answer = tokio::time::timeout(ANSWER_TIMEOUT, asking).await.ok()?.ok()?;
        Some(serde_json::from_slice::<Value>(&answer.payload).ok()?.get_mut("data")?.take())
    }

    /// JetStream's report from every node that answers in time.
    async fn reports(&self) -> Result<Vec<Value>, BusError> {
        const WHAT: &str = "ask NATS's nodes";
        let inbox = self.0.nats.new_inbox();
        let mut give_up_at = Instant::now() + ANSWER_TIMEOUT;
        let mut answers = self.0.nats.subscribe(inbox.clone()).await.map_err(BusError::while_doing(WHAT))?;
        let question = json!({"accounts": true, "streams": true, "raft": true}).to_string();
        let asked = self.0.nats.publish_with_reply("$SYS.REQ.SERVER.PING.JSZ", inbox, question.into());
        asked.await.map_err(BusError::while_doing(WHAT))?;
        let mut reports = Vec::new();
        let mut expected = 1;
        while let Ok(Some(answer)) = timeout_at(give_up_at, answers.next()).await {
            let report: Value = serde_json::from_slice(&answer.payload).unwrap_or_default();
            expected =
                expected.max(report["data"]["meta_cluster"]["cluster_size"].as_u64().unwrap_or(0) as usize);
            reports.extend(
                Some(report)
                    .filter(|report| report["data"].is_object() && report["data"]["disabled"] != true),
            );
            if reports.len() >= expected {
                give_up_at = give_up_at.min(Instant::now() + STRAGGLER_TIMEOUT);
            }
        }
        if reports.is_empty() {
            return Err(BusError::while_doing(WHAT)(
                "none answers. Check that the user is in the system account",
            ));
        }
        Ok(reports)
    }

    /// Of each node that answers.
    pub async fn stores(&self) -> Result<Vec<crate::store::Fill>, BusError> {
        let fill = |report: &Value| {
            crate::store::Fill::of(&report["data"]["storage"], &report["data"]["config"]["max_storage"])
        };
        Ok(self.reports().await?.iter().filter_map(fill).collect())
    }

    /// The names of the nodes that acknowledge a write before it is on disk.
    pub async fn nodes_without_fsync(&self) -> Result<Vec<String>, BusError> {
        let reports = self.reports().await?;
        let unsynced = reports.iter().filter(|report| report["data"]["config"]["sync_always"] != true);
        Ok(unsynced.map(|report| text(&report["server"]["name"])).collect())
    }

    pub async fn nodes(&self) -> Result<Vec<Node>, BusError> {
        Ok(futures::future::join_all(self.reports().await?.iter().map(|report| self.describe(report))).await)
    }

    /// The account that has the log, and the node's replica of it.
    fn log_in<'a>(&self, report: &'a Value) -> Option<(String, &'a Value)> {
        let name = StreamKind::Log.name(&self.0.subjects);
        items(&report["data"]["account_details"]).find_map(|account| {
            Some((
                text(&account["id"]),
                items(&account["stream_detail"]).find(|stream| stream["name"] == name)?,
            ))
        })
    }

    /// Whose appends this node's replica of the log takes now. None if it does not answer.
    pub async fn log_leader_known_to(&self, node: &str) -> Option<String> {
        let question = json!({"accounts": true, "streams": true, "server_name": node, "exact_match": true});
        let answer =
            self.0.nats.request("$SYS.REQ.SERVER.PING.JSZ", question.to_string().into()).await.ok()?;
        let report: Value = serde_json::from_slice(&answer.payload).ok()?;
        // Older versions of NATS match any name that contains `node`.
        let (_, replica) = self.log_in(&report).filter(|_| report["server"]["name"] == node)?;
        Some(text(&replica["cluster"]["leader"]))
    }

    async fn describe(&self, report: &Value) -> Node {
        let server = &report["server"];
        let data = &report["data"];
        let id = text(&server["id"]);
        let name = text(&server["name"]);
        let mut log = None;
        if let Some((account, stream)) = self.log_in(report) {
            let mut term = None;
            if let Some(group) = stream["stream_raft_group"].as_str() {
                let raft = self.ask_node(&id, "RAFTZ", json!({"account": account, "group": group})).await;
                term = raft.and_then(|raft| raft[&account][group]["term"].as_u64());
            }
            log = Some(Replica {
                account,
                last_sequence: stream["state"]["last_seq"].as_u64().unwrap_or(0),
                term,
            });
        }
        let address = self.ask_node(&id, "VARZ", json!({})).await.map(|settings| {
            match text(&settings["host"]).as_str() {
                // A node lists its own addresses before those of the other nodes.
                "0.0.0.0" | "::" if settings["connect_urls"][0].is_string() => {
                    text(&settings["connect_urls"][0])
                }
                host => format!("{host}:{}", settings["port"]),
            }
        });
        let cluster =
            RaftGroup::deserialize(&data["meta_cluster"]).ok().filter(|cluster| cluster.leader == name);
        Node {
            name,
            address,
            version: text(&server["ver"]),
            tags: items(&server["tags"]).map(text).collect(),
            cluster,
            log,
        }
    }

    /// Removes a node from the cluster for good. A node that is no member is no error.
    pub async fn remove_node(&self, id: &str) -> Result<(), BusError> {
        let give_up_at = Instant::now() + REMOVAL_TIMEOUT;
        (|| self.try_to_remove_node(id))
            .retry(retry_policy(REMOVAL_RETRY_DELAY, REMOVAL_RETRY_DELAY))
            .when(move |_| Instant::now() < give_up_at)
            .await
    }

    /// NATS refuses while another change of members is under way, and does not answer during an election.
    async fn try_to_remove_node(&self, id: &str) -> Result<(), BusError> {
        const WHAT: &str = "remove the peer";
        // A leader that removes itself never answers, and takes itself out of no stream.
        if self.nodes().await?.iter().any(|node| node.cluster.is_some() && peer_id(&node.name) == id) {
            self.0.ask::<IgnoredAny>(WHAT, "META.LEADER.STEPDOWN".to_owned(), json!({})).await?;
            return Err(BusError::while_doing(WHAT)("it still leads NATS's cluster"));
        }
        match self.0.call::<IgnoredAny>(WHAT, "SERVER.REMOVE".to_owned(), json!({"peer_id": id})).await? {
            Response::Err { error } if error.error_code() != ErrorCode::CLUSTER_SERVER_NOT_MEMBER => {
                Err(BusError::while_doing(WHAT)(error))
            }
            _ => Ok(()),
        }
    }

    /// The new replica, on a node with `tag`, catches up before the old one goes.
    pub async fn move_log_replica(&self, account: &str, from: &str, tag: &str) -> Result<(), BusError> {
        let subject = format!("ACCOUNT.STREAM.MOVE.{account}.{}", StreamKind::Log.name(&self.0.subjects));
        self.0
            .ask::<IgnoredAny>("move a replica", subject, json!({"server": from, "tags": [tag]}))
            .await
            .map(drop)
    }

    /// Every client's connection whose user `is_meant` picks, on the nodes that answer.
    pub async fn logins(&self, is_meant: impl Fn(&str) -> bool) -> Result<Vec<Login>, BusError> {
        self.logins_by("authorized_user", is_meant).await
    }

    /// Closes the connections that were opened under `name`.
    pub async fn close_named(&self, name: &str) -> Result<(), BusError> {
        for login in self.logins_by("name", |own| own == name).await? {
            self.close(&login).await;
        }
        Ok(())
    }

    async fn logins_by(&self, field: &str, is_meant: impl Fn(&str) -> bool) -> Result<Vec<Login>, BusError> {
        let mut logins = Vec::new();
        for report in self.reports().await? {
            let node = text(&report["server"]["id"]);
            for offset in (0..).step_by(CONNECTIONS_PER_PAGE) {
                let question = json!({"auth": true, "offset": offset, "limit": CONNECTIONS_PER_PAGE});
                let page = self.ask_node(&node, "CONNZ", question).await.unwrap_or_default();
                let found = items(&page["connections"]).filter_map(|connection| {
                    connection[field].as_str().filter(|value| is_meant(value))?;
                    let user = text(&connection["authorized_user"]);
                    Some(Login { user, node: node.clone(), number: connection["cid"].as_u64()? })
                });
                logins.extend(found);
                if items(&page["connections"]).count() < CONNECTIONS_PER_PAGE {
                    break;
                }
            }
        }
        Ok(logins)
    }

    /// A connection that has gone already is no error.
    pub async fn close(&self, login: &Login) {
        self.ask_node(&login.node, "KICK", json!({"cid": login.number})).await;
    }
}
