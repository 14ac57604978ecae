use sandfleet_events::agent::{
    Finished, Living, Order, Origin, Recollection, Reports, Roster, RosterEntry, Tenancy,
};
use sandfleet_events::{
    ErrorCode, LeaseRequest, NewToken, Reason, Resources, Role, Sandbox, SandboxState, Uid, WorkerState,
};
use sandfleet_model::{Control, Decoder, LeaseChange, Operation, SnapshotError};
use serde_json::{Value, json};

use crate::cloud::Cloud;
use crate::hibernation::HIBERNATE;
use crate::tenants::{create_token, limited};
use crate::world::{Manner, World, key, pass, seconds, through_bytes};

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_backup_gives_an_empty_region_the_same_state_and_no_event_has_an_env_value() {
    let old = World::new().await;
    old.schedule(json!({"algorithm": "spread"})).await;
    old.join_all(&["w1"]).await;
    old.claim("runs", json!({})).await;
    old.claim("waits", json!({"pool": "other", "env": {"KEY": "hunter2"}})).await;
    let backup = old.leader.view.snapshot();

    let mut new = old.successor().await;
    new.restore(through_bytes(&backup), false).await.unwrap();
    new.restart_after(1).await;
    let (before, mut after) = (backup.show(), new.leader.view.snapshot().show());
    let why =
        std::mem::replace(&mut after.sandboxes[1].status.message, before.sandboxes[1].status.message.clone());
    assert!(why.unwrap().contains("holds it back"));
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
    assert_eq!(
        approve(&new, json!({"all_claims": true})).await,
        Err(ErrorCode::Conflict),
        "w1 has not reported"
    );
    new.claim("later", json!({})).await;
    assert_eq!(["waits", "later"].map(|id| new.state(id)), [SandboxState::Pending; 2]);
    new.join_all(&["w1"]).await;
    approve(&new, json!({"all_claims": true})).await.unwrap();
    let Some(Order::Start { spec, .. }) = new.agent("w2", |agent| agent.orders.pop()) else { panic!() };
    assert_eq!(spec.env.expose()["KEY"], "hunter2");
    let ids: Vec<_> = new.live_sandboxes().into_iter().map(|sandbox| sandbox.id.to_string()).collect();
    assert_eq!(ids, ["runs", "waits", "later"]);
    assert_eq!(new.restore(backup, false).await.unwrap_err().code, ErrorCode::Conflict);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn any_flipped_byte_and_any_cut_is_caught() {
    let world = World::new().await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({})).await;
    let bytes = world.leader.view.snapshot().pieces().flatten().collect::<Vec<_>>();
    let read = |bytes: &[u8]| {
        let mut decoder = Decoder::default();
        bytes.chunks(700).for_each(|piece| decoder.push(piece));
        decoder.finish().err()
    };
    assert_eq!(read(&bytes), None);
    assert_eq!(read(&[&bytes[..], b"\n"].concat()), Some(SnapshotError::Damaged));
    for position in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[position] ^= 1;
        for bad in [&flipped, &bytes[..position]] {
            assert!(
                matches!(read(bad), Some(SnapshotError::Damaged | SnapshotError::NotASnapshot)),
                "{position}"
            );
        }
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_unfinished_snapshot_is_known_by_its_last_piece() {
    let world = World::new().await;
    for number in 0..60 {
        world.claim(&format!("s{number}"), json!({"env": {"KEY": "x".repeat(10_000)}})).await;
    }
    let pieces: Vec<_> = world.leader.view.snapshot().pieces().collect();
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
    let image = world.leader.view.snapshot();
    assert!(through_bytes(&image).pieces().eq(image.pieces()));
}

async fn approve(world: &World, approval: Value) -> Result<(), ErrorCode> {
    world
        .control(Control::Approve(serde_json::from_value(approval).unwrap()))
        .await
        .map_err(|error| error.code)
}

/// What the agent of a running sandbox says of it.
fn as_held(sandbox: &Sandbox) -> (RosterEntry, Living) {
    let mut entry = RosterEntry::new(sandbox.id.clone(), sandbox.uid, sandbox.version - 1);
    entry.deadline = sandbox.status.deadline;
    entry.size = Some(sandbox.spec.size());
    let mut tenancy = Tenancy::new(sandbox.tenant.clone(), None);
    tenancy.created_at = Some(sandbox.created_at);
    let origin = Origin::new(tenancy, sandbox.spec.clone());
    (entry, Living::new(sandbox.uid, Some(origin)))
}

/// Has w1's agent beat, and answer rosters until none is asked for. With no `recollection` it is of revision 1.
async fn report(world: &World, entries: &[RosterEntry], recollection: Option<Recollection>) {
    report_in_epoch(world, 1, entries, recollection).await;
}

async fn report_in_epoch(
    world: &World,
    epoch: u32,
    entries: &[RosterEntry],
    recollection: Option<Recollection>,
) {
    world
        .join(
            "w1",
            Manner::Obedient,
            json!({"epoch": epoch, "roster_digest": Uid(1), "sandboxes": entries.len()}),
        )
        .await;
    answer_rosters(world, epoch, entries, recollection).await;
}

async fn answer_rosters(
    world: &World,
    epoch: u32,
    entries: &[RosterEntry],
    recollection: Option<Recollection>,
) {
    let question = |order: &mut Order| matches!(order, Order::Roster { .. });
    while let Some(Order::Roster { nonce, .. }) =
        world.agent("w1", |agent| agent.orders.extract_if(.., question).last())
    {
        let (mut reports, mut roster) = (
            Reports::new("first".parse().unwrap(), epoch.into(), Vec::new()),
            Roster::new(nonce, entries.to_vec()),
        );
        roster.recollection = recollection.clone().map(Box::new);
        reports.roster = Some(roster);
        world.leader.fleet.reports("w1".parse().unwrap(), reports).await;
        pass(0).await;
    }
}

async fn report_running(world: &World, sandboxes: &[&Sandbox], mut recollection: Recollection) {
    let entries: Vec<_>;
    (entries, recollection.living) = sandboxes.iter().map(|sandbox| as_held(sandbox)).unzip();
    report(world, &entries, Some(recollection)).await;
}

fn was_stopped(world: &World) -> bool {
    world.agent("w1", |agent| agent.orders.iter().any(|order| matches!(order, Order::Stop(_))))
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_backup_of_the_logs_own_past_brings_back_its_settings_and_leaves_the_sandboxes_as_they_are() {
    let mut world = limited(json!({"max_sandboxes": 3})).await;
    world.claim("first", json!({"cpu_millis": 2000})).await;
    world.claim("ran", json!({})).await;
    world.claim("waits", json!({"pool": "other"})).await;
    let backup = world.leader.view.snapshot();
    world.release("first").await;
    world.release("ran").await;
    pass(700).await;
    world.join_all(&["w2"]).await;
    world.schedule(json!({"algorithm": "spread"})).await;
    let newer = [world.claim("a", json!({})).await, world.claim("b", json!({})).await];

    let restored = world.restore(backup, true).await.unwrap();
    assert_eq!((restored.sandboxes, restored.newer_sandboxes, restored.held_claims), (1, 2, 0));
    assert_eq!(world.leader.view.scheduler().settings, Default::default());
    assert_eq!(world.live_sandboxes()[1..], newer);
    assert_eq!(world.submit("c", json!({})).await.unwrap_err().code, ErrorCode::Quota);
    assert!(world.renew("a", 900).await.unwrap().status.confirmed);
    world.release("b").await;
    world.join("w3", Manner::Obedient, json!({"pool": "other"})).await;
    assert_eq!((world.state("waits"), world.count("SandboxBound")), (SandboxState::Running, 5));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn what_happened_after_the_backup_is_learned_from_the_agent_and_ends_no_sandbox() {
    let old = limited(json!({"max_sandboxes": 3})).await;
    old.claim("known", json!({"ttl_seconds": 10})).await;
    let backup = old.leader.view.snapshot();
    old.renew("known", 500).await.unwrap();
    let renewed = old.renew("known", 600).await.unwrap();
    let newer = old.claim("newer", json!({"cpu_millis": 1500, "labels": {"a": "b"}})).await;
    pass(20).await;
    let mut world = old.successor().await;
    world.restore(backup, false).await.unwrap();
    assert_eq!(world.renew("known", 5).await.unwrap_err().code, ErrorCode::SandboxUnreachable);

    report_running(&world, &[&renewed, &newer], Recollection::default()).await;
    assert_eq!(world.sandbox("known").status.deadline, renewed.status.deadline);
    let found = world.sandbox("newer");
    assert_eq!(found.created_at, newer.created_at);
    assert_eq!((found.uid, found.spec, found.status), (newer.uid, newer.spec, newer.status));
    assert!(!was_stopped(&world));
    assert_eq!(world.claim("next", json!({})).await.status.state, SandboxState::Pending);
    assert_eq!(world.submit("more", json!({})).await.unwrap_err().code, ErrorCode::Quota);

    world.restart_after(1).await;
    assert!(world.renew("newer", 900).await.unwrap().status.confirmed);
    world.release("newer").await;
    assert!(was_stopped(&world));
    assert_eq!(world.state("next"), SandboxState::Running);
    assert_eq!(world.worker("w1").status.capacity, Resources::new(2000, 4096, 10));
    pass(600).await;
    assert_eq!(world.reason("known"), Some(Reason::Expired));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_waiting_claim_is_placed_again_only_if_a_server_or_an_admin_vouches_for_it() {
    let old = World::new().await;
    for id in ["runs", "ran", "unwanted", "waits"] {
        old.claim(id, json!({"cpu_millis": if id.starts_with('r') { 500 } else { 4000 }})).await;
    }
    let backup = old.leader.view.snapshot();
    old.join_all(&["w1"]).await;
    let (mut runs, ran) = (old.sandbox("runs"), old.sandbox("ran"));
    let last_state = old.leader.view.snapshot();
    let large = json!({"capacity": {"cpu_millis": 64_000, "memory_mib": 64_000, "slots": 10}});

    let mut world = old.successor().await;
    assert_eq!(world.restore(through_bytes(&backup), false).await.unwrap().held_claims, 4);
    world.join("w2", Manner::Obedient, large.clone()).await;
    world.restart_after(2000).await;
    assert_eq!((world.leader.view.held().claim_count, world.count("SandboxBound")), (4, 0));
    let mut recollection = Recollection::default();
    recollection.finished = vec![Finished::new(ran.uid, Some(3))];
    runs.status.deadline = Some(world.now() + seconds(60));
    report_running(&world, &[&runs], recollection).await;
    assert_eq!((world.worker_of("runs"), world.sandbox("ran").status.exit_code), ("w1".to_owned(), Some(3)));
    world.release("unwanted").await;
    world.join("w2", Manner::Obedient, large.clone()).await;
    approve(&world, json!({"claims": [world.sandbox("waits").uid]})).await.unwrap();
    assert_eq!((world.worker_of("waits"), world.count("SandboxBound")), ("w2".to_owned(), 2));

    for (server, vouched) in [(Uid(99).into(), 0), (old.leader.view.leader().unwrap(), 2)] {
        let mut world = old.successor().await;
        let testimony = last_state.last_known_state(&server);
        world.restore_with(through_bytes(&backup), vec![testimony], false).await.unwrap();
        world.join("w2", Manner::Obedient, large.clone()).await;
        assert_eq!(
            (world.count("SandboxBound"), world.leader.view.held().claim_count),
            (vouched, 4 - vouched as u64)
        );
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn no_server_vouches_for_a_claim_that_has_run_and_waits_again_for_its_resume() {
    let old = World::new().await;
    old.claim("a", json!({})).await;
    let backup = old.leader.view.snapshot();
    old.join_saving(&["w1"]).await;
    old.change("a", HIBERNATE).await.unwrap();
    old.operate("w1", Operation::Cordon { uid: None }).await.unwrap();
    old.change("a", LeaseChange::Resume(LeaseRequest::Default)).await.unwrap();
    assert_eq!(old.state("a"), SandboxState::Pending);

    let testimony = old.leader.view.snapshot().last_known_state(&old.leader.view.leader().unwrap());
    let mut world = old.successor().await;
    assert_eq!(world.restore_with(backup, vec![testimony], false).await.unwrap().held_claims, 1);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_token_is_held_back_unless_a_server_vouches_for_it_and_an_agent_can_prove_its_revocation() {
    let old = World::new().await;
    old.join("w1", Manner::Obedient, json!({"last_revocation": Uid(0)})).await;
    let (good, revoked) =
        (create_token(&old, 1, Role::Viewer).await, create_token(&old, 2, Role::Viewer).await);
    let backup = old.leader.view.snapshot();
    old.control(Control::RevokeToken(revoked.clone())).await.unwrap();
    pass(5).await;
    let Some(Order::Revoked { proofs, .. }) = old.agent("w1", |agent| agent.orders.pop()) else { panic!() };
    let held =
        |world: &World| [&good, &revoked].map(|id| world.leader.view.token(id).ok().map(|token| token.held));

    let mut world = old.successor().await;
    world.restore(through_bytes(&backup), false).await.unwrap();
    assert_eq!(held(&world), [Some(true); 2]);
    let mut recollection = Recollection::default();
    // An agent may know a token's id, and that proves nothing.
    recollection.revocations = [proofs, vec![Uid(1)]].concat();
    report_running(&world, &[], recollection).await;
    assert_eq!(held(&world), [Some(true), None]);
    approve(&world, json!({"all_tokens": true})).await.unwrap();
    world.restore(through_bytes(&backup), false).await.unwrap();
    assert_eq!(held(&world), [Some(false), None]);

    let mut world = old.successor().await;
    let testimony = old.leader.view.snapshot().last_known_state(&old.leader.view.leader().unwrap());
    world.restore_with(backup, vec![testimony], false).await.unwrap();
    assert_eq!(held(&world), [Some(false), None]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_restore_that_would_leave_no_admin_is_refused() {
    let old = World::new().await;
    let (first, _) = (create_token(&old, 1, Role::Admin).await, create_token(&old, 2, Role::Admin).await);
    old.control(Control::RevokeToken(first)).await.unwrap();
    let mut world = old.successor().await;
    create_token(&world, 1, Role::Admin).await;
    assert_eq!(world.restore(old.leader.view.snapshot(), false).await.unwrap_err().code, ErrorCode::Conflict);
    create_token(&world, 3, Role::Admin).await;
    assert_eq!(world.restore(old.leader.view.snapshot(), false).await.unwrap().held_tokens, 1);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_found_sandbox_goes_to_no_other_tenant_and_takes_no_id_that_is_in_use() {
    let old = limited(json!({})).await;
    let backup = old.leader.view.snapshot();
    let (mut taken, reused) = (old.claim("taken", json!({})).await, old.claim("reused", json!({})).await);
    let mut world = old.successor().await;
    world.restore(through_bytes(&backup), false).await.unwrap();
    // The two worlds may draw the same uid.
    taken.uid = Uid(!world.claim("taken", json!({"pool": "other"})).await.uid.0);
    let ((first, own), (second, mut later)) = (as_held(&taken), as_held(&reused));
    later.origin.as_mut().unwrap().tenancy.since = Some(old.now());
    let mut recollection = Recollection::default();
    recollection.living = vec![own, later];
    report(&world, &[first, second.clone()], Some(recollection)).await;
    let names = |world: &World| {
        let mut names: Vec<_> =
            world.live_sandboxes().iter().map(|one| format!("{}/{}", one.tenant, one.id)).collect();
        names.sort();
        names
    };
    assert_eq!(names(&world), [&format!("default/{}", taken.uid), "default/taken", "lost-and-found/reused"]);

    let mut world = old.successor().await;
    world.restore(backup, false).await.unwrap();
    report(&world, &[second], None).await;
    assert_eq!(names(&world), ["lost-and-found/reused"]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn of_an_adoption_and_the_deletion_of_its_tenant_only_the_first_takes_effect() {
    let old = limited(json!({})).await;
    let backup = old.leader.view.snapshot();
    let (entry, living) = as_held(&old.claim("found", json!({})).await);
    let mut recollection = Recollection::default();
    recollection.living = vec![living];
    for (deletes_after, adopted) in [(0, 0), (2, 1)] {
        let mut world = old.successor().await;
        world.restore(through_bytes(&backup), false).await.unwrap();
        world.join("w1", Manner::Obedient, json!({"roster_digest": Uid(1), "sandboxes": 1})).await;
        world.disk.is_open.send_replace(false);
        let delete = async {
            pass(deletes_after).await;
            world.control(Control::DeleteTenant(Default::default())).await
        };
        let adopt = async {
            pass(1).await;
            answer_rosters(&world, 1, std::slice::from_ref(&entry), Some(recollection.clone())).await;
            pass(2).await;
            world.disk.is_open.send_replace(true);
        };
        let (deletion, ()) = tokio::join!(delete, adopt);
        pass(0).await;
        assert_eq!((deletion.is_ok(), world.live_sandboxes().len()), (adopted == 0, adopted));
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn what_an_empty_log_has_started_is_kept_beside_the_backups_sandboxes() {
    let old = World::new().await;
    old.join_all(&["w1"]).await;
    let before = old.claim("before", json!({})).await;
    let mut world = old.successor().await;
    world.join_all(&["w1"]).await;
    let after = world.claim("after", json!({})).await;
    let own_log = world.leader.view.log_id().unwrap();
    world.restore(old.leader.view.snapshot(), true).await.unwrap();
    assert_eq!(world.live_sandboxes(), [before, after]);
    assert_eq!((world.worker("w1").status.sandboxes, world.leader.view.merged_logs()), (2, vec![own_log]));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn tombstones_revocations_later_tokens_and_epochs_survive_a_restore() {
    let mut cloud = Cloud::with(json!({"min_machines": 0})).await;
    cloud.join("own", Manner::Obedient, json!({"pool": "other"})).await;
    let revoked = create_token(&cloud, 1, Role::Viewer).await;
    cloud.claim_all(0..1, json!({})).await;
    cloud.until(|cloud| cloud.running() == 1).await;
    let (backup, machine) = (cloud.leader.view.snapshot(), cloud.worker_of("s0"));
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
    let world = World::new().await;
    let workers = ["w1", "w2", "w3", "w4", "lost"];
    world.join_all(&workers).await;
    world.turn("lost", Manner::Silent);
    pass(400).await;
    world.claim("runs", json!({"ttl_seconds": 10})).await;
    world.claim("waits", json!({"pool": "other"})).await;
    let backup = world.leader.view.snapshot();
    assert!(world.worker("lost").status.lost);
    pass(3600).await;
    let mut world = world.successor().await;
    world.restore(backup, true).await.unwrap();
    pass(600).await;
    assert_eq!(["runs", "waits"].map(|id| world.state(id)), [SandboxState::Running, SandboxState::Pending]);
    assert!(!world.worker("lost").status.lost);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_lease_that_nobody_could_renew_since_the_loss_is_kept_until_a_minute_after_its_tenant_can() {
    let old = World::new().await;
    old.join_all(&["w1"]).await;
    let mut request = NewToken::new(Role::Tenant);
    request.tenant = Some(Default::default());
    let token = request.validate(Uid(1).into(), old.now()).unwrap();
    old.control(Control::CreateToken { token, digest: Default::default() }).await.unwrap();
    let known = old.claim("known", json!({"ttl_seconds": 10})).await;
    let backup = old.leader.view.snapshot();
    let newer = old.claim("newer", json!({"ttl_seconds": 10})).await;
    let mut world = old.successor().await;
    world.restore(backup, false).await.unwrap();
    pass(200).await;
    report_running(&world, &[&known, &newer], Recollection::default()).await;
    pass(1000).await;
    approve(&world, json!({"all_tokens": true})).await.unwrap();
    pass(59).await;
    assert!(world.renew("newer", 100).await.unwrap().status.confirmed);
    assert_eq!(world.reason("known"), None);
    pass(1).await;
    assert_eq!(world.reason("known"), Some(Reason::Expired));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_worker_that_the_backup_has_as_retired_keeps_the_sandboxes_that_it_has_had_since() {
    let old = World::new().await;
    old.join_all(&["w1"]).await;
    old.operate("w1", Operation::Drain { uid: None, within: None }).await.unwrap();
    assert_eq!(old.worker("w1").status.state, WorkerState::Retired);
    let backup = old.leader.view.snapshot();
    old.operate("w1", Operation::Uncordon { uid: None }).await.unwrap();
    let newer = old.claim("newer", json!({})).await;
    let mut world = old.successor().await;
    world.restore(backup, false).await.unwrap();
    report_running(&world, &[&newer], Recollection::default()).await;
    assert_eq!(
        (world.state("newer"), world.worker("w1").status.state),
        (SandboxState::Running, WorkerState::Cordoned)
    );
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_start_that_failed_after_the_backup_is_not_tried_again_and_the_copy_that_runs_is_adopted() {
    let old = World::new().await;
    old.join("w2", Manner::Deaf, json!({})).await;
    old.claim("a", json!({})).await;
    let backup = old.leader.view.snapshot();
    old.join_all(&["w1"]).await;
    old.turn("w2", Manner::FailsStarts);
    pass(5).await;
    let runs = old.sandbox("a");
    assert_eq!(old.worker_of("a"), "w1");

    let mut world = old.successor().await;
    world.restore(backup, false).await.unwrap();
    world.join_all(&["w3"]).await;
    world.join("w2", Manner::FailsStarts, json!({})).await;
    pass(5).await;
    assert_eq!((world.reason("a"), world.count("SandboxBound")), (Some(Reason::Vanished), 0));
    report_running(&world, &[&runs], Recollection::default()).await;
    assert_eq!((world.state("a"), world.worker_of("a")), (SandboxState::Running, "w1".to_owned()));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_retry_just_after_a_restore_waits_for_the_agents_and_finds_its_sandbox() {
    let old = World::new().await;
    old.join_all(&["w1"]).await;
    let backup = old.leader.view.snapshot();
    let newer = old.claim("a", json!({})).await;

    let mut new = old.successor().await;
    new.restore(backup, false).await.unwrap();
    // The wait begins with the term, however long ago the restore was.
    new.restart_after(20).await;
    new.join_all(&["w2"]).await;
    let [retry, other] = ["a", "b"].map(|id| tokio::task::spawn_local(new.submit(id, json!({}))));
    pass(2).await;
    report_running(&new, &[&newer], Recollection::default()).await;
    let retry = retry.await.unwrap().unwrap();
    assert_eq!((retry.uid.plain(), retry.is_new), (newer.uid, false));
    assert!(other.await.unwrap().unwrap().is_new);
    assert_eq!(new.live_sandboxes().len(), 2);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_sandbox_that_started_only_in_a_later_epoch_than_the_backup_has_runs_on() {
    let old = World::new().await;
    old.join("w1", Manner::Deaf, json!({})).await;
    old.claim("a", json!({})).await;
    let backup = old.leader.view.snapshot();
    old.join("w1", Manner::Obedient, json!({"epoch": 2, "earlier_starts": {"since": 1, "uids": []}})).await;
    let running = old.sandbox("a");

    let mut new = old.successor().await;
    new.restore(backup, false).await.unwrap();
    let ((entry, living), mut recollection) = (as_held(&running), Recollection::default());
    recollection.living = vec![living];
    report_in_epoch(&new, 2, &[entry], Some(recollection)).await;
    assert_eq!(
        (new.state("a"), new.sandbox("a").uid, was_stopped(&new)),
        (SandboxState::Running, running.uid, false)
    );
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_sandbox_that_moved_after_the_backup_outlives_the_worker_that_it_left() {
    let old = World::new().await;
    old.join_saving(&["w2"]).await;
    old.claim("a", json!({})).await;
    let backup = old.leader.view.snapshot();
    old.join_saving(&["w1"]).await;
    old.leader.fleet.move_sandbox(key("a"), None).await.unwrap();
    pass(0).await;

    let mut world = old.successor().await;
    world.restore(backup, false).await.unwrap();
    world.operate("w2", Operation::Delete { uid: None, version: None }).await.unwrap();
    report_running(&world, &[&old.sandbox("a")], Recollection::default()).await;
    assert_eq!((world.state("a"), world.worker_of("a")), (SandboxState::Running, "w1".to_owned()));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_frozen_copy_in_the_backup_never_thaws_and_gives_way_to_the_one_that_went_on() {
    let resume = LeaseChange::Resume(LeaseRequest::Default);
    let old = World::new().await;
    old.join_saving(&["w2"]).await;
    old.claim("a", json!({})).await;
    old.change("a", LeaseChange::PAUSE).await.unwrap();
    let backup = old.leader.view.snapshot();
    old.change("a", HIBERNATE).await.unwrap();
    old.operate("w2", Operation::Cordon { uid: None }).await.unwrap();
    old.join_saving(&["w1"]).await;
    let runs = old.change("a", resume).await.unwrap();

    let mut world = old.successor().await;
    world.restore(backup, false).await.unwrap();
    world.join_saving(&["w2"]).await;
    pass(5).await;
    assert_eq!(world.change("a", resume).await.unwrap_err().code, ErrorCode::SandboxUnreachable);
    for _ in 0..2 {
        report_running(&world, &[&runs], Recollection::default()).await;
    }
    assert_eq!((world.state("a"), world.worker_of("a")), (SandboxState::Running, "w1".to_owned()));
    let orders = world.agent("w2", |agent| agent.orders.clone());
    assert!(orders.iter().any(|order| matches!(order, Order::Stop(_))), "{orders:?}");
    assert_eq!((world.count("SandboxResumed"), was_stopped(&world)), (0, false));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_sandbox_that_moved_after_the_backup_outlives_its_old_binding_and_a_repeated_restore() {
    let old = World::new().await;
    old.join_saving(&["w2"]).await;
    old.claim("a", json!({})).await;
    let backup = old.leader.view.snapshot();
    old.change("a", HIBERNATE).await.unwrap();
    old.operate("w2", Operation::Cordon { uid: None }).await.unwrap();
    old.join_saving(&["w1"]).await;
    let runs = old.change("a", LeaseChange::Resume(LeaseRequest::Default)).await.unwrap();

    let mut world = old.successor().await;
    world.restore(through_bytes(&backup), false).await.unwrap();
    world.join("w2", Manner::Obedient, json!({"epoch": 2})).await;
    assert_eq!(world.reason("a"), Some(Reason::WorkerRestarted));
    pass(1).await;
    world.restore(backup, true).await.unwrap();
    report_running(&world, &[&runs], Recollection::default()).await;
    assert_eq!((world.state("a"), world.worker_of("a")), (SandboxState::Running, "w1".to_owned()));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_sandbox_that_came_back_to_a_worker_is_not_stopped_for_having_left_it_in_the_backup() {
    let old = World::new().await;
    old.join_saving(&["w1"]).await;
    old.claim("a", json!({})).await;
    old.change("a", LeaseChange::PAUSE).await.unwrap();
    old.turn("w1", Manner::Deaf);
    old.change("a", HIBERNATE).await.unwrap();
    let backup = old.leader.view.snapshot();
    old.turn("w1", Manner::Obedient);
    let runs = old.change("a", LeaseChange::Resume(LeaseRequest::Default)).await.unwrap();

    let mut world = old.successor().await;
    world.restore(backup, false).await.unwrap();
    report_running(&world, &[&runs], Recollection::default()).await;
    assert_eq!((world.state("a"), was_stopped(&world)), (SandboxState::Running, false));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_sandbox_that_resumed_after_the_backup_outlives_the_end_of_the_pause_that_the_backup_has() {
    let old = World::with(|settings| settings.leases.max_paused = crate::world::seconds(20)).await;
    old.join_saving(&["w1"]).await;
    old.claim("a", json!({"ttl_seconds": 3600})).await;
    old.change("a", HIBERNATE).await.unwrap();
    let backup = old.leader.view.snapshot();
    let runs = old.change("a", LeaseChange::Resume(LeaseRequest::Default)).await.unwrap();

    let mut world = old.successor().await;
    world.restore(through_bytes(&backup), false).await.unwrap();
    pass(120).await;
    assert_eq!(world.reason("a"), Some(Reason::Expired));
    report_running(&world, &[&runs], Recollection::default()).await;
    assert_eq!(world.state("a"), SandboxState::Running);
}
