//! With S3, the log is archived before it is trimmed, and an audit reads the whole of it.

use std::fs;

use sandfleet_bus::internal::EventLog;
use sandfleet_server::archive::{Piece, PieceKind};
use serde_json::{Value, json};

use crate::compat::region::{CONFIG, STORE, nats_with};
use crate::harness::{
    Cluster, Fault, S3, assert_has, assert_says, eventually, json_of, outcome, refusal_of, repository, until,
};
use crate::store::{STORE_MIB, churn, large_claim, small_cluster};

/// A claim in the fixture of revision 1 has it.
const ENV_VALUE: &str = "after-the-restore";
/// A log that is trimmed as soon as it has two snapshots.
const QUICK_TRIMS: &str = "[snapshots]\ninterval = '100ms'\nlog_retention = '1s'\n";

/// The archive's objects, oldest first, each with its key.
async fn pieces(s3: &S3) -> Vec<(Piece, String)> {
    let named = |(key, _): (String, u64)| Some((Piece::named(key.rsplit_once("/log/")?.1)?, key));
    let mut pieces: Vec<_> = s3.objects().await.into_iter().filter_map(named).collect();
    pieces.sort();
    pieces
}

/// Writes to the log until all that it has now is trimmed.
async fn until_trimmed(cluster: &Cluster) {
    let log = EventLog::open(&cluster.bus().await).await.unwrap();
    let last = log.last_sequence().await.unwrap();
    let mut machines = 1..;
    until("the log is trimmed", async || {
        cluster.http.put("pools/busy", json!({"max_machines": machines.next()})).await;
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        *log.sequence_range().await.unwrap().start() > last
    })
    .await;
}

#[tokio::test]
async fn an_auditor_with_no_keys_reads_the_whole_history_and_learns_which_piece_is_bad() {
    let s3 = S3::start().await;
    let cluster = Cluster::start(&s3.config()).await;
    let _agent = cluster.simulated_workers(1).await;
    let auditor = cluster.nats_url_with(&cluster.token(json!({"role": "auditor"})).await);
    let audit = |words: &str| {
        let mut command = cluster.cli(&format!("audit {words}"));
        command.env("SANDFLEET_NATS", &auditor).env_remove("SANDFLEET_TOKEN").env_remove("SANDFLEET_URL");
        S3::KEYS.iter().for_each(|(name, _)| _ = command.env_remove(name));
        command
    };
    cluster.http.claim(json!({"id": "early"})).await;
    let before = json_of(&mut audit("verify")).await;
    cluster.http.delete("sandboxes/early").await;
    let store = json_of(&mut cluster.cli("operator store trim --force")).await;
    assert!(store["first_index"].as_u64() > before["index"].as_u64(), "{store}");
    cluster.http.claim(json!({"id": "late"})).await;

    let verdict = json_of(&mut audit(&format!("verify --head {}", before["head"].as_str().unwrap()))).await;
    assert_has(&verdict, json!({"trimmed_through": 0, "events": verdict["index"]}));
    assert_eq!(json_of(&mut audit("count")).await["SandboxClaimed"], 2);
    assert_eq!(
        json_of(&mut audit(&format!("state --at {}", before["index"]))).await["sandboxes"][0]["id"],
        "early"
    );
    assert_says(&outcome(&mut audit("explain sandbox early")).await.1, "SandboxEnded");

    let pieces = pieces(&s3).await;
    let copy = cluster.home.path().join("copy");
    fs::create_dir(&copy).unwrap();
    for (piece, key) in &pieces {
        fs::write(copy.join(piece.to_string()), s3.get(key).await).unwrap();
    }
    assert_eq!(json_of(audit("count --file").arg(&copy)).await["SandboxClaimed"], 1);
    let (first, key) = &pieces[0];
    fs::remove_file(copy.join(first.to_string())).unwrap();
    let lacking = format!("the archive lacks events 1 to {}", first.last_index);
    assert_says(&refusal_of(audit("verify --file").arg(&copy)).await, &lacking);

    let mut damaged = s3.get(key).await.to_vec();
    damaged[200] ^= 1;
    s3.put(key, damaged).await;
    assert_says(
        &refusal_of(&mut audit("verify")).await,
        &format!("piece {first} of the archive: it is cut short"),
    );
    s3.set_fault(Fault::Down);
    assert_says(&refusal_of(&mut audit("verify")).await, "S3 could not");
    assert!(json_of(&mut audit("verify --no-archive")).await["trimmed_through"].as_u64() > Some(0));
    assert_eq!(json_of(&mut audit("state")).await["sandboxes"][0]["id"], "late");
}

#[tokio::test]
async fn while_s3_fails_only_what_is_archived_is_trimmed_and_leases_go_on() {
    let s3 = S3::start().await;
    let cluster = small_cluster(&s3.config()).await;
    let http = &cluster.http;
    let (_standby, standby) = cluster.another_server();
    let _agent = cluster.simulated_workers(1).await;
    http.claim(json!({"id": "kept"})).await;
    churn(http, STORE_MIB / 2).await;
    let index = http.get("status").await.1["index"].as_u64().unwrap();
    until("most of the log is archived ahead of any trim", async || {
        http.get("operator/store").await.1["archived_index"].as_u64() > Some(index * 3 / 4)
    })
    .await;

    s3.set_fault(Fault::Down);
    let refusal = eventually("the store is full", async || {
        let (status, answer) = http.post("sandboxes", large_claim()).await;
        if status == 201 {
            http.delete(&format!("sandboxes/{}", answer["id"].as_str().unwrap())).await;
        }
        (status != 201).then_some(answer)
    });
    assert_says(&refusal.await.to_string(), "the log cannot be archived");
    let store = http.get("operator/store").await.1;
    let first_index = store["first_index"].as_u64().unwrap();
    assert!(first_index > 1 && Some(first_index) <= store["archived_index"].as_u64(), "{store}");
    assert_says(&store["archive_error"].to_string(), "S3 could not");
    for server in [http, &standby] {
        until("the health report names the archive", async || {
            server.get("operator/autopilot/health").await.1["warnings"]
                .to_string()
                .contains("archive the log")
        })
        .await;
    }
    assert_eq!(http.post("sandboxes/kept/renew?timeout=60s", json!({})).await.0, 200);

    s3.set_fault(Fault::None);
    http.until("operator/store", json!({"takes_claims": true, "archive_error": Value::Null})).await;
    http.claim(json!({})).await;
    assert_has(&json_of(&mut cluster.cli("audit verify")).await, json!({"trimmed_through": 0}));
}

#[tokio::test]
async fn a_piece_that_does_not_read_back_permits_no_trim_and_history_that_is_given_up_is_named() {
    let s3 = S3::start().await;
    let cluster = Cluster::start(&s3.config()).await;
    s3.set_fault(Fault::Short);
    let refusal = refusal_of(&mut cluster.cli("operator store trim --force")).await;
    assert_says(&refusal, "back as it was stored");
    assert_has(&cluster.http.get("operator/store").await.1, json!({"first_index": 1}));

    s3.set_fault(Fault::Down);
    json_of(&mut cluster.cli("operator store trim --force --no-archive")).await;
    s3.set_fault(Fault::None);
    cluster.http.until("operator/store", json!({"archive_error": Value::Null})).await;
    assert!(pieces(&s3).await.iter().any(|(piece, _)| piece.kind == PieceKind::Snapshot));
    let (code, _, notes) = outcome(&mut cluster.cli("audit verify")).await;
    assert_eq!(code, 0, "{notes}");
    assert_says(&notes, "the archive lacks events up to");
}

#[tokio::test]
async fn a_log_of_revision_1_is_archived_without_its_env_values_and_by_one_leader_after_another() {
    let s3 = S3::start().await;
    let fixture = repository().join("tests/compat/fixtures/1").join(STORE);
    let mut cluster = nats_with(&format!("{CONFIG}{QUICK_TRIMS}{}", s3.config()), Some(&fixture)).await;
    let log = EventLog::open(&cluster.bus().await).await.unwrap();
    let has_env = |frame: &[u8]| frame.windows(ENV_VALUE.len()).any(|bytes| bytes == ENV_VALUE.as_bytes());
    let mut with_env = 0;
    for sequence in log.sequence_range().await.unwrap() {
        with_env += usize::from(has_env(&log.entry(sequence).await.unwrap().unwrap().bytes));
    }
    assert!(with_env > 0, "the fixture has no clear env value");

    for _ in 0..2 {
        cluster.server.start_again();
        cluster.http.until_leading().await;
        until_trimmed(&cluster).await;
        assert_has(&json_of(&mut cluster.cli("audit verify")).await, json!({"trimmed_through": 0}));
        cluster.server.kill().await;
    }
    for (piece, key) in pieces(&s3).await {
        assert!(!piece.decode(s3.get(&key).await).unwrap().any(|frame| has_env(&frame)), "{piece}");
    }
}
