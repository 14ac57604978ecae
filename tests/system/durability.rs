//! Kills, freezes, a second server, a full disk and a damaged log.

use std::path::PathBuf;

use futures::StreamExt;
use futures::future::join_all;
use rustix::process::Signal;
use sandfleet_bus::internal::{AppendError, EventLog, ensure_streams};
use sandfleet_events::Encoding;
use serde_json::{Value, json};

use crate::harness::{
    Cluster, Home, Load, Process, SANDFLEET, assert_has, assert_says, check_log, dev_file, dev_options,
    eventually, in_clean_environment, soon, until,
};

#[tokio::test]
async fn after_kill_9_of_the_server_and_nats_under_load_every_acknowledged_claim_is_there() {
    let mut cluster = Cluster::start("").await;
    let (load, http, _agent) = (Load::default(), cluster.http.clone(), cluster.simulated_workers(200).await);
    let faults = async {
        for (kills_server, kills_nats) in [(true, true), (true, false), (false, true), (true, true)] {
            load.makes_progress().await;
            let victims = [(&mut cluster.server, kills_server), (&mut cluster.nats, kills_nats)];
            let mut victims: Vec<_> =
                victims.into_iter().filter_map(|(process, dies)| dies.then_some(process)).collect();
            join_all(victims.iter_mut().map(|victim| victim.kill())).await;
            victims.iter_mut().for_each(|victim| victim.start_again());
        }
        load.makes_progress().await;
    };
    load.during(std::slice::from_ref(&http), faults).await;
    load.assert_nothing_is_lost(&http).await;
    assert!(http.history("type=LeaderElected").await.len() >= 5);
    cluster.check_log().await;
}

#[tokio::test]
async fn a_second_server_stands_by_takes_over_from_a_frozen_leader_and_fences_it() {
    let cluster = Cluster::start("").await;
    let (load, _agent) = (Load::default(), cluster.simulated_workers(200).await);
    let (first, (_server, second)) = (&cluster.http, cluster.another_server());
    let leader = first.get("status").await.1["server"].clone();
    second.until("status", json!({"is_leader": false, "leader": leader})).await;
    second.claim(json!({})).await;
    first.claim(json!({"id": "fresh"})).await;
    assert_has(&second.get("sandboxes/fresh").await.1, json!({"status": {"state": "running"}}));

    let faults = async {
        load.makes_progress().await;
        cluster.server.signal(Signal::STOP);
        second.until_leading().await;
        load.makes_progress().await;
        cluster.server.signal(Signal::CONT);
        first
            .until("status", json!({"is_leader": false, "leader": second.get("status").await.1["server"]}))
            .await;
        load.makes_progress().await;
    };
    load.during(&[first.clone(), second.clone()], faults).await;
    load.assert_nothing_is_lost(first).await;
    cluster.check_log().await;
}

#[tokio::test]
async fn while_nats_is_down_writes_get_503_and_stale_reads_go_on() {
    let mut cluster = Cluster::start("").await;
    let (http, _agent) = (cluster.http.clone(), cluster.simulated_workers(1).await);
    http.claim(json!({"id": "a"})).await;
    cluster.nats.kill().await;
    assert_has(&http.post("sandboxes", json!({})).await.1, json!({"error": {"code": "no_leader"}}));
    let statuses =
        join_all(["sandboxes/a", "sandboxes/a?stale", "/readyz", "/healthz"].map(|path| http.get(path)))
            .await;
    assert_eq!(statuses.into_iter().map(|(status, _)| status).collect::<Vec<_>>(), [503, 200, 503, 200]);
    cluster.nats.start_again();
    http.until_leading().await;
    assert_eq!(http.post("sandboxes/a/renew?timeout=60s", json!({})).await.0, 200);
    cluster.check_log().await;
}

#[tokio::test]
async fn on_a_full_disk_writes_get_503_and_service_resumes_once_there_is_room() {
    let home = Home::new();
    let data = home.path().join("disk");
    std::fs::create_dir(&data).unwrap();
    let mut command = in_clean_environment("bwrap", home.path());
    command.args(["--dev-bind", "/", "/", "--die-with-parent", "--size", "33554432", "--tmpfs"]).arg(&data);
    command.arg(SANDFLEET).args(dev_options(&data, "--driver simulated --workers 200"));
    let dev = Process::start(command, home.path().join("dev.log"));
    dev.until_it_says("sandfleet is ready").await;
    // The disk is mounted only where `dev` runs.
    let inside = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", dev.pid())).unwrap();
    let disk = PathBuf::from(format!("/proc/{}/root{}", inside.trim(), data.display()));
    let (load, (file, http), filler) =
        (Load::default(), &dev_file(&disk, &Value::Null).await, disk.join("filler"));
    let faults = async {
        load.makes_progress().await;
        assert!(std::fs::write(&filler, vec![1; 32 << 20]).is_err());
        until("writes are refused", async || http.post("sandboxes?wait=none", json!({})).await.0 == 503)
            .await;
        std::fs::remove_file(&filler).unwrap();
        load.makes_progress().await;
    };
    load.during(std::slice::from_ref(http), faults).await;
    load.assert_nothing_is_lost(http).await;
    check_log(file["nats_url"].as_str().unwrap()).await;
}

#[tokio::test]
async fn an_append_that_times_out_is_sent_again_and_stored_once() {
    let mut cluster = Cluster::start("").await;
    cluster.server.kill().await;
    let bus = cluster.bus().await;
    let log = EventLog::open(&bus).await.unwrap();
    let last = log.last_sequence().await.unwrap();
    let (sent, before) = (
        || bus.nats.statistics().out_messages.load(std::sync::atomic::Ordering::Relaxed),
        bus.nats.statistics(),
    );
    let before = before.out_messages.load(std::sync::atomic::Ordering::Relaxed);
    cluster.nats.signal(Signal::STOP);
    let thaw = async {
        until("the append is sent twice", async || sent() >= before + 2).await;
        cluster.nats.signal(Signal::CONT);
    };
    assert_eq!(tokio::join!(log.append(last, "mine".into()), thaw).0, Ok(last + 1));
    assert_eq!(log.append(last, "late".into()).await, Err(AppendError::Fenced));
    assert_eq!(log.last_sequence().await.unwrap(), last + 1);
}

#[tokio::test]
async fn junk_in_the_log_is_passed_over_and_a_later_format_stops_the_server_with_a_message() {
    let mut cluster = Cluster::start("").await;
    let bus = cluster.bus().await;
    let later_format = Encoding::MessagePack.encode(&json!({"format": 2}));
    for junk in [b"junk".to_vec(), later_format.clone()] {
        bus.jetstream().publish(bus.subjects.log(), junk.into()).await.unwrap().await.unwrap();
    }
    eventually("writes resume", async || {
        (cluster.http.post("workers", json!({"id": "w"})).await.0 == 201).then_some(())
    })
    .await;
    assert_eq!(cluster.http.history("worker=w").await.len(), 1);
    cluster.check_log().await;
    let log = EventLog::open(&bus).await.unwrap();
    log.append(log.last_sequence().await.unwrap(), later_format.into()).await.unwrap();
    assert_eq!(cluster.server.exit_code().await, Some(1));
    assert_says(&cluster.server.log(), "it has format 2, and this release reads up to 1: upgrade sandfleet");
}

#[tokio::test]
async fn a_server_that_has_read_what_the_log_has_lost_keeps_it_and_lets_nobody_lead() {
    let mut cluster = Cluster::start("").await;
    let (http, bus) = (cluster.http.clone(), cluster.bus().await);
    assert_eq!(http.post("workers", json!({"id": "w"})).await.0, 201);
    let stream = bus.jetstream().get_stream("SANDFLEET_local_LOG").await.unwrap();
    // The log is then no shorter, and junk ends the term.
    stream.delete_message(stream.cached_info().state.last_sequence).await.unwrap();
    bus.jetstream().publish(bus.subjects.log(), "junk".into()).await.unwrap().await.unwrap();
    cluster.server.until_it_says("is not the one that this server has read").await;
    assert_eq!(http.get("workers/w?stale").await.0, 200);

    let mut pings = bus.nats.subscribe(bus.subjects.leader()).await.unwrap();
    let (_newcomer, other) = cluster.another_server();
    // One that found the office vacant would lead, and ask no more.
    for _ in 0..3 {
        soon("the newcomer asks who leads", pings.next()).await;
    }
    assert_eq!(other.post("workers", json!({"id": "x"})).await.0, 503);
    drop(pings);
    cluster.server.kill().await;
    other.until_leading().await;
    assert_eq!(other.get("workers/w").await.0, 404);
}

#[tokio::test]
async fn a_standby_stops_following_a_log_that_has_become_shorter_than_what_it_has_read() {
    let mut cluster = Cluster::start("").await;
    let (bus, (standby, http)) = (cluster.bus().await, cluster.another_server());
    assert_eq!(cluster.http.post("workers", json!({"id": "w"})).await.0, 201);
    http.until("workers/w?stale", json!({"id": "w"})).await;
    // The test answers in the leader's place, so the standby has no election to make it look.
    let pings = bus.nats.subscribe(bus.subjects.leader()).await.unwrap();
    let answering =
        pings.for_each(async |ping| bus.nats.publish(ping.reply.unwrap(), "".into()).await.unwrap());
    let losing = async {
        standby.signal(Signal::STOP);
        cluster.server.kill().await;
        bus.jetstream().delete_stream("SANDFLEET_local_LOG").await.unwrap();
        ensure_streams(&bus, None).await.unwrap();
        standby.signal(Signal::CONT);
        standby.until_it_says("NATS has lost data: the log ends at frame 0").await;
    };
    tokio::select! {
        () = answering => panic!("the pings have ended"),
        () = losing => {}
    }
    assert_eq!((http.get("/readyz").await.0, http.get("workers/w?stale").await.0), (503, 200));
}
