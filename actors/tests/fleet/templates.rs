use sandfleet_events::{Claim, Digest, ErrorCode, SandboxState, SnapshotJob, TenantId};
use sandfleet_model::{Control, JobStep};
use serde_json::{Value, json};

use crate::world::{Manner, World, able, key, template, through_bytes};

fn digest(image: &str) -> Digest {
    Digest::of(&[image.as_bytes()])
}

fn delete(name: &str, owner: &str) -> Control {
    Control::DeleteTemplate(template(name, owner, "", json!({})).key())
}

async fn save(world: &World, name: &str, owner: &str, settings: Value) -> Result<(), ErrorCode> {
    let control = Control::SaveTemplate(template(name, owner, owner, settings));
    world.leader.fleet.control(control).await.map_err(|error| error.code)
}

async fn configure_tenant(world: &World, tenant: &str, changes: Value) {
    let (tenant, changes) = (tenant.parse().unwrap(), serde_json::from_value(changes).unwrap());
    world.control(Control::ConfigureTenant { tenant, changes, cas: None }).await.unwrap();
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_claim_takes_its_templates_image_and_the_sizes_that_it_does_not_name() {
    let world = World::new().await;
    let unknown = world.submit("a", json!({"template": "t"})).await.unwrap_err();
    assert!(unknown.code == ErrorCode::Invalid && unknown.message.contains("no template t"), "{unknown}");
    world.save("one", json!({"cpu_millis": 100, "memory_mib": 200})).await;

    let spec =
        world.claim("a", json!({"template": "t", "cpu_millis": 700, "memory_max_mib": 300})).await.spec;
    assert_eq!(
        (spec.cpu_millis, spec.memory_mib, spec.pin.as_ref().unwrap().image),
        (700, 200, digest("one"))
    );
    let too_low = world.submit("b", json!({"template": "t", "memory_max_mib": 199})).await.unwrap_err();
    assert!(too_low.message.starts_with("memory_max_mib: "), "{too_low}");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_repeat_stays_a_repeat_and_its_image_in_use_whatever_becomes_of_the_template() {
    let mut world = World::new().await;
    world.save("one", json!({})).await;
    world.claim("a", json!({"template": "t"})).await;
    world.save("two", json!({"memory_mib": 64})).await;
    assert!(!world.submit("a", json!({"template": "t"})).await.unwrap().is_new);
    assert_eq!(world.leader.view.images_in_use(), [digest("one"), digest("two")].into());

    world.control(delete("t", "")).await.unwrap();
    world.restart_after(1).await;
    assert!(!world.submit("a", json!({"template": "t"})).await.unwrap().is_new);
    for other in [json!({}), json!({"template": "u"}), json!({"template": "t", "memory_mib": 64})] {
        assert_eq!(world.submit("a", other).await.unwrap_err().code, ErrorCode::AlreadyExists);
    }
    world.release("a").await;
    assert_eq!(world.leader.view.images_in_use(), [].into());
    assert_eq!(world.control(delete("t", "")).await.unwrap_err().code, ErrorCode::NotFound);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_claim_that_is_pinned_already_needs_no_template_and_is_found_by_its_uid() {
    let world = World::new().await;
    world.join("w1", Manner::Obedient, able()).await;
    let claim: Claim = serde_json::from_value(json!({"id": "a", "template": "gone"})).unwrap();
    let mut claim = claim.validate().unwrap();
    claim.pin_to(template("t", "", "one", json!({})).pin());
    let receipt = world.leader.fleet.claim(TenantId::default(), claim).await.unwrap();
    let second = world.claim("b", json!({})).await;
    assert_eq!(world.state("a"), SandboxState::Running);

    let view = &world.leader.view;
    assert_eq!(view.sandbox_by_uid(receipt.uid).unwrap().key, key("a"));
    let newest_first: Vec<_> = view.live_sandboxes(None, true).collect();
    assert_eq!(newest_first[0].1.uid, second.uid.into());
    let rest: Vec<_> =
        view.live_sandboxes(Some(newest_first[0].0), true).map(|(_, record)| record.uid).collect();
    assert_eq!(rest, [receipt.uid]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_tenant_sees_its_own_templates_and_the_shared_ones_that_those_do_not_hide() {
    let world = World::new().await;
    configure_tenant(&world, "red", json!({})).await;
    for (name, owner) in [("a", ""), ("a", "red"), ("a", "blue"), ("b", ""), ("c", "blue")] {
        save(&world, name, owner, json!({})).await.unwrap();
    }
    let (view, red) = (&world.leader.view, "red".parse().unwrap());
    let list = |tenant| {
        let mut pages = vec![view.list_templates(tenant, Some(1), None).unwrap()];
        while let Some(token) = pages.last().unwrap().next_page_token.clone() {
            pages.push(view.list_templates(tenant, Some(1), Some(&token)).unwrap());
        }
        pages.into_iter().flat_map(|page| page.items).map(|found| found.key().to_string()).collect::<Vec<_>>()
    };
    assert_eq!((list(Some(&red)), list(None).len()), (vec!["a of tenant red".to_owned(), "b".to_owned()], 5));
    assert_eq!(view.template(&red, &"a".parse().unwrap()).unwrap().image, digest("red"));
    assert!(view.template(&red, &"c".parse().unwrap()).is_err());

    assert_eq!(
        world.control(Control::DeleteTenant(red.clone())).await.unwrap_err().code,
        ErrorCode::Conflict
    );
    world.control(delete("a", "red")).await.unwrap();
    world.control(Control::DeleteTenant(red)).await.unwrap();
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn settings_that_cannot_work_and_warm_pools_past_a_tenants_limits_are_refused() {
    let world = World::new().await;
    for bad in [
        json!({"warm": 1001}),
        json!({"memory_mib": 0}),
        json!({"disk_mib": 0}),
        json!({"driver": "bubblewrap"}),
    ] {
        assert_eq!(save(&world, "t", "", bad).await, Err(ErrorCode::Invalid));
    }
    configure_tenant(&world, "red", json!({"max_sandboxes": 3, "pools": ["default"]})).await;
    for (name, settings, expected) in [
        ("a", json!({"warm": 2}), Ok(())),
        ("b", json!({"warm": 2}), Err(ErrorCode::Quota)),
        ("a", json!({"warm": 3}), Ok(())),
        ("a", json!({"warm": 1, "warm_pool": "gpu"}), Err(ErrorCode::Forbidden)),
    ] {
        assert_eq!(save(&world, name, "red", settings).await, expected);
    }
    for number in 0..=32 {
        let saved = save(&world, &format!("t{number}"), "blue", json!({"warm": 1})).await;
        assert_eq!(saved, if number < 32 { Ok(()) } else { Err(ErrorCode::Quota) });
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_restore_keeps_the_present_templates_since_only_their_images_are_stored() {
    let mut world = World::new().await;
    world.save("one", json!({})).await;
    let backup = through_bytes(&world.leader.view.snapshot());
    world.save("two", json!({})).await;
    save(&world, "later", "red", json!({})).await.unwrap();
    world.restore(backup, false).await.unwrap();
    assert_eq!(world.leader.view.images_in_use(), [digest("two"), digest("red")].into());
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_snapshots_job_keeps_its_tenant_until_it_ends_with_its_template_or_not_at_all() {
    let world = World::new().await;
    configure_tenant(&world, "red", json!({})).await;
    let job = json!({"id": "0000000000000001", "server": "a", "tenant": "red", "sandbox": "s",
                     "uid": "0000000000000002", "purpose": {"template": {"name": "t"}}, "is_admin": true});
    let job: SnapshotJob = serde_json::from_value(job).unwrap();
    let control = async |control| world.leader.fleet.control(control).await.map_err(|error| error.code);
    let advance = |step, saves| Control::AdvanceJob { step: Box::new(step), saves };
    let end = |settings| {
        let step = JobStep::EndSnapshot { job: job.id, server: job.server.clone(), error: None };
        advance(step, Some(template("t", "red", "files", settings)))
    };
    assert_eq!(control(advance(JobStep::StartSnapshot(job.clone()), None)).await, Ok(()));
    assert_eq!(control(Control::DeleteTenant(job.tenant.clone())).await, Err(ErrorCode::Conflict));
    assert_eq!(control(end(json!({"disk_mib": 0}))).await, Err(ErrorCode::Invalid));
    assert!(world.leader.view.fork().jobs().has(job.id));

    assert_eq!(control(end(json!({}))).await, Ok(()));
    assert!(world.leader.view.jobs().is_empty());
    assert_eq!(control(delete("t", "red")).await, Ok(()));
    assert_eq!(control(end(json!({}))).await, Err(ErrorCode::Conflict));
    assert_eq!(control(Control::DeleteTenant(job.tenant.clone())).await, Ok(()));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_snapshot_that_was_taken_over_undoes_no_later_change_of_its_template() {
    let world = World::new().await;
    let advance = async |step, saves| {
        let control = Control::AdvanceJob { step: Box::new(step), saves };
        world.leader.fleet.control(control).await.map_err(|error| error.code)
    };
    for (number, changed, is_taken_over, outcome) in
        [(1, "t", true, Err(ErrorCode::Conflict)), (2, "other", true, Ok(())), (3, "t", false, Ok(()))]
    {
        let job = json!({"id": format!("{number:016}"), "server": "a", "tenant": "red", "sandbox": "s",
                         "uid": "0000000000000002", "purpose": {"template": {"name": "t"}}, "is_admin": true});
        let job: SnapshotJob = serde_json::from_value(job).unwrap();
        advance(JobStep::StartSnapshot(job.clone()), None).await.unwrap();
        if is_taken_over {
            advance(JobStep::TakeOverSnapshot { job: job.id, server: job.server.clone() }, None)
                .await
                .unwrap();
        }
        save(&world, changed, "red", json!({})).await.unwrap();
        let end = JobStep::EndSnapshot { job: job.id, server: job.server, error: None };
        assert_eq!(advance(end, Some(template("t", "red", "files", json!({})))).await, outcome, "{number}");
    }
}
