use sandfleet_actors::{Control, Decoder, ImageError};
use sandfleet_events::agent::{Order, Reports, Roster, RosterEntry};
use sandfleet_events::{ErrorCode, Reason, Resources, Role, SandboxState, Uid};
use serde_json::json;

use crate::cloud::Cloud;
use crate::tenants::create_token;
use crate::world::{Manner, World, pass, through_bytes};

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_backup_gives_an_empty_region_the_same_state_and_no_event_has_an_env_value() {
    let old = World::new().await;
    old.schedule(json!({"algorithm": "spread"})).await;
    old.join_all(&["w1"]).await;
    old.claim("runs", json!({})).await;
    old.claim("waits", json!({"pool": "other", "env": {"KEY": "hunter2"}})).await;
    let backup = old.leader.view.image();

    let mut new = World::new().await;
    new.restore(through_bytes(&backup), false).await.unwrap();
    new.restart_after(1).await;
    let (before, after) = (backup.show(), new.leader.view.image().show());
    assert_eq!((before.workers, before.sandboxes), (after.workers, after.sandboxes));
    assert_eq!((before.scheduler, before.pools), (after.scheduler, after.pools));
    let chunks = new.events().into_iter().map(|event| serde_json::to_value(event).unwrap());
    let chunks = chunks
        .filter_map(|event| Some(event["operator"]["change"]["RestoreChunk"]["data"].as_str()?.to_owned()));
    let state =
        base64::Engine::decode(&base64::prelude::BASE64_STANDARD, chunks.collect::<String>()).unwrap();
    let state = String::from_utf8_lossy(&state);
    assert!(state.contains("KEY") && !state.contains("hunter2") && !state.contains("salt"));

    new.join("w2", Manner::Obedient, json!({"pool": "other"})).await;
    let Some(Order::Start { spec, .. }) = new.agent("w2", |agent| agent.orders.pop()) else { panic!() };
    assert_eq!(spec.env.expose()["KEY"], "hunter2");
    new.claim("later", json!({})).await;
    assert_eq!(new.state("later"), SandboxState::Pending, "w1 has not reported");
    let ids: Vec<_> = new.live_sandboxes().into_iter().map(|sandbox| sandbox.id.to_string()).collect();
    assert_eq!(ids, ["runs", "waits", "later"]);
    assert_eq!(new.restore(backup, false).await.unwrap_err().code, ErrorCode::Conflict);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn any_flipped_byte_and_any_cut_is_caught() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({})).await;
    let bytes = world.leader.view.image().pieces().flatten().collect::<Vec<_>>();
    let read = |bytes: &[u8]| {
        let mut decoder = Decoder::default();
        bytes.chunks(700).for_each(|piece| decoder.push(piece));
        decoder.finish().err()
    };
    assert_eq!(read(&bytes), None);
    assert_eq!(read(&[&bytes[..], b"\n"].concat()), Some(ImageError::Damaged));
    for position in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[position] ^= 1;
        for bad in [&flipped, &bytes[..position]] {
            assert!(matches!(read(bad), Some(ImageError::Damaged | ImageError::NotAnImage)), "{position}");
        }
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_unfinished_snapshot_is_known_by_its_last_piece() {
    let world = World::new().await;
    for number in 0..60 {
        world.claim(&format!("s{number}"), json!({"env": {"KEY": "x".repeat(10_000)}})).await;
    }
    let pieces: Vec<_> = world.leader.view.image().pieces().collect();
    assert_eq!(
        pieces.iter().map(|piece| Decoder::may_end_with(piece)).collect::<Vec<_>>(),
        [false, false, true]
    );
    let whole = pieces.concat();
    assert!(Decoder::may_end_with(&whole[whole.len() - pieces[0].len()..]), "an end that fills its piece");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_snapshot_that_is_decoded_in_several_batches_reads_back_the_same() {
    let world = World::new().await;
    for number in 0..1000 {
        let claim = json!({"env": {"KEY": "x".repeat(10_000)}});
        world.submit(&format!("s{number}"), claim).await.unwrap();
    }
    let image = world.leader.view.image();
    assert!(through_bytes(&image).pieces().eq(image.pieces()));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn what_happened_after_the_backup_is_learned_from_the_agent_and_ends_no_sandbox() {
    let mut world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("known", json!({"ttl_seconds": 10})).await;
    let backup = world.leader.view.image();
    world.renew("known", 500).await.unwrap();
    let renewed = world.renew("known", 600).await.unwrap();
    let unknown = world.claim("unknown", json!({"cpu_millis": 1500})).await;
    pass(20).await;
    world.agent("w1", |agent| (agent.heartbeat.roster_digest, agent.orders) = (Some(Uid(1)), Vec::new()));
    world.restore(backup, true).await.unwrap();
    assert_eq!(world.renew("known", 5).await.unwrap_err().code, ErrorCode::SandboxUnreachable);

    let mut entries = [&renewed, &unknown]
        .map(|sandbox| {
            let mut entry = RosterEntry::new(sandbox.id.clone(), sandbox.uid, sandbox.version - 1);
            (entry.deadline, entry.size) = (sandbox.status.deadline, Some(sandbox.spec.size()));
            entry
        })
        .to_vec();
    let answer_rosters = async |sandboxes: &[RosterEntry]| {
        pass(5).await;
        let question = |order: &mut Order| matches!(order, Order::Roster { .. });
        while let Some(Order::Roster { nonce, .. }) =
            world.agent("w1", |agent| agent.orders.extract_if(.., question).last())
        {
            let mut reports = Reports::new("first".parse().unwrap(), 1.into(), Vec::new());
            reports.roster = Some(Roster::new(nonce, sandboxes.to_vec()));
            world.leader.fleet.reports("w1".parse().unwrap(), reports).await;
            pass(0).await;
        }
    };
    answer_rosters(&entries).await;
    assert_eq!(world.sandbox("known").status.deadline, renewed.status.deadline);
    assert!(world.agent("w1", |agent| !agent.orders.iter().any(|order| matches!(order, Order::Stop(_)))));
    assert_eq!(world.claim("next", json!({})).await.status.state, SandboxState::Pending);

    entries.pop();
    answer_rosters(&entries).await;
    assert_eq!(world.state("next"), SandboxState::Running);
    assert_eq!(world.worker("w1").status.capacity, Resources::new(2000, 4096, 10));
    pass(600).await;
    assert_eq!(world.reason("known"), Some(Reason::Expired));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn tombstones_revocations_later_tokens_and_epochs_survive_a_restore() {
    let mut cloud = Cloud::with(json!({"min_machines": 0})).await;
    cloud.join("own", Manner::Obedient, json!({"pool": "other"})).await;
    let revoked = create_token(&cloud, 1, Role::Viewer).await;
    cloud.claim_all(0..1, json!({})).await;
    cloud.until(|cloud| cloud.running() == 1).await;
    let (backup, machine) = (cloud.leader.view.image(), cloud.worker_of("s0"));
    cloud.control(Control::RevokeToken(revoked.clone())).await.unwrap();
    let later = create_token(&cloud, 2, Role::Viewer).await;
    cloud.join("own", Manner::Silent, json!({"pool": "other", "epoch": 5})).await;
    cloud.release_all().await;
    cloud.until(|cloud| cloud.ids().is_empty()).await;

    cloud.restore(backup, true).await.unwrap();
    cloud.join(&machine, Manner::Obedient, json!({})).await;
    let view = &cloud.leader.view;
    assert!(view.token(&revoked).is_err() && view.token(&later).is_ok());
    assert!(view.worker(&machine.parse().unwrap()).is_err());
    assert_eq!(cloud.worker("own").epoch, 5.into());
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_old_backup_ends_nothing_by_its_own_clock_while_no_agent_has_reported() {
    let mut world = World::new().await;
    let workers = ["w1", "w2", "w3", "w4", "lost"];
    world.join_all(&workers).await;
    world.turn("lost", Manner::Silent);
    pass(400).await;
    world.claim("runs", json!({"ttl_seconds": 10})).await;
    world.claim("waits", json!({"pool": "other"})).await;
    let backup = world.leader.view.image();
    assert!(world.worker("lost").status.lost);
    pass(3600).await;
    workers.iter().for_each(|id| world.turn(id, Manner::Silent));
    world.restore(backup, true).await.unwrap();
    pass(600).await;
    assert_eq!(["runs", "waits"].map(|id| world.state(id)), [SandboxState::Running, SandboxState::Pending]);
    assert!(!world.worker("lost").status.lost);
}
