use futures::future::join_all;
use sandfleet_events::frame::Frame;
use sandfleet_events::{
    Claim, Digest, ErrorCode, Event, Join, NewToken, Role, SandboxEvent, TenantId, TokenId, Uid,
};
use sandfleet_model::{Caller, Control};
use serde_json::{Value, json};

use crate::world::{Manner, World, key, pass, template};

pub async fn limited(limits: Value) -> World {
    let (world, changes) = (World::new().await, serde_json::from_value(limits).unwrap());
    world
        .control(Control::ConfigureTenant { tenant: TenantId::default(), changes, cas: None })
        .await
        .unwrap();
    world.join_all(&["w1"]).await;
    world
}

pub async fn create_token(world: &World, number: u64, role: Role) -> TokenId {
    let token = NewToken::new(role).validate(Uid(number).into(), world.now()).unwrap();
    let (id, digest) = (token.id.clone(), Digest::of_token(&number.to_string()));
    world.control(Control::CreateToken { token, digest }).await.unwrap();
    id
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_burst_gets_exactly_each_quota_and_a_release_makes_room_also_under_the_next_leader() {
    for quota in
        [json!({"max_sandboxes": 3}), json!({"max_cpu_millis": 1999}), json!({"max_memory_mib": 1536})]
    {
        let mut world = limited(quota).await;
        let answers = join_all((0..10).map(|number| world.submit(&format!("s{number}"), json!({})))).await;
        let codes: Vec<_> = answers.into_iter().filter_map(Result::err).map(|error| error.code).collect();
        assert_eq!(codes, [ErrorCode::Quota; 7]);
        world.restart_after(1).await;
        assert!(
            world.submit("s0", json!({})).await.is_ok() && world.submit("more", json!({})).await.is_err()
        );
        world.release("s0").await;
        world.submit("more", json!({})).await.unwrap();
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn priority_pools_and_waiting_claims_are_limited_and_a_claim_that_fits_need_not_wait() {
    let world = limited(json!({"max_priority": 40, "pools": ["default"], "max_waiting": 1})).await;
    let code = async |id, body| world.submit(id, body).await.err().map(|error| error.code);
    assert_eq!(code("a", json!({"priority": 41})).await, Some(ErrorCode::Forbidden));
    assert_eq!(code("a", json!({"pool": "gpu"})).await, Some(ErrorCode::Forbidden));
    assert_eq!(code("a", json!({"cpu_millis": 9000})).await, None);
    assert_eq!(code("b", json!({"cpu_millis": 9000})).await, Some(ErrorCode::Quota));
    assert_eq!(code("c", json!({})).await, None);
    assert_eq!(world.sandbox("c").spec.priority, 40);
    world.release("a").await;
    assert_eq!(code("b", json!({"cpu_millis": 9000})).await, None);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_last_admin_token_cannot_be_revoked_even_by_two_requests_at_once() {
    let world = World::new().await;
    let ids = [create_token(&world, 1, Role::Admin).await, create_token(&world, 2, Role::Admin).await];
    let answers = join_all(ids.map(|id| world.control(Control::RevokeToken(id)))).await;
    assert_eq!(answers.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, false]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_join_token_adds_machines_to_its_pool_until_it_expires_and_takes_over_no_worker() {
    let world = World::new().await;
    let (with, viewer) =
        (create_token(&world, 1, Role::Join).await, create_token(&world, 2, Role::Viewer).await);
    let join = async |with: &TokenId, worker: &str, number: u64| {
        let (worker, instance) = (worker.parse().unwrap(), "new".parse().unwrap());
        let join = Join::new(worker, instance, Uid(number), Digest::of_token(&number.to_string()));
        world.control(Control::Join { with: with.clone(), join }).await.err().map(|error| error.code)
    };
    world.join_all(&["old"]).await;
    assert_eq!([join(&with, "w1", 10).await, join(&with, "w1", 10).await], [None; 2]);
    let conflicts = [join(&with, "w1", 11).await, join(&with, "old", 12).await, join(&with, "w2", 2).await];
    assert_eq!(conflicts, [Some(ErrorCode::Conflict); 3]);
    assert_eq!(join(&viewer, "w2", 13).await, Some(ErrorCode::Unauthenticated));
    let elsewhere = serde_json::from_value(json!({"id": "w1", "pool": "gpu"})).unwrap();
    assert_eq!(world.leader.fleet.register(elsewhere).await.unwrap_err().code, ErrorCode::Conflict);
    world.join("w1", Manner::Obedient, json!({"pool": "gpu"})).await;
    assert_eq!(world.worker("w1").pool.as_str(), "default");
    pass(86_400).await;
    assert_eq!(join(&with, "w2", 13).await, Some(ErrorCode::Unauthenticated));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_tenant_is_deleted_only_when_nothing_of_it_lives_and_no_restore_brings_it_back() {
    let (mut world, name) = (limited(json!({"max_sandboxes": 7})).await, TenantId::default());
    let delete = async |world: &World| {
        world.control(Control::DeleteTenant(TenantId::default())).await.map_err(|error| error.code)
    };
    let create = async |world: &World| {
        let control =
            Control::ConfigureTenant { tenant: TenantId::default(), changes: Default::default(), cas: None };
        world.control(control).await.map_err(|error| error.code)
    };
    let own = template("own", "default", "one", json!({}));
    world.control(Control::SaveTemplate(own.clone())).await.unwrap();
    world.claim("runs", json!({})).await;
    world.claim("waits", json!({"pool": "other"})).await;
    let backup = world.leader.view.snapshot();
    world.control(Control::DeleteTemplate(own.key())).await.unwrap();
    for id in ["runs", "waits"] {
        assert_eq!(delete(&world).await, Err(ErrorCode::Conflict));
        world.release(id).await;
    }
    delete(&world).await.unwrap();
    assert!(world.leader.view.sandbox(&key("runs")).is_err());

    world.claim("late", json!({})).await;
    assert_eq!(create(&world).await, Err(ErrorCode::Conflict));
    world.release("late").await;
    create(&world).await.unwrap();
    let (mut successor, view) = (world.successor().await, &world.leader.view);
    let testimony = view.snapshot().last_known_state(&view.leader().unwrap());
    successor.restore_with(crate::world::through_bytes(&backup), vec![testimony], false).await.unwrap();
    world.restore(backup, false).await.unwrap();
    for view in [&world.leader.view, &successor.leader.view] {
        assert!(["runs", "waits", "late"].iter().all(|id| view.sandbox(&key(id)).is_err()));
        assert!(view.template_at(&own.key()).is_err());
        assert_eq!(view.tenant(&name).ok().and_then(|tenant| tenant.limits.settings.max_sandboxes), None);
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_request_whose_token_was_revoked_on_its_way_is_refused() {
    let world = limited(json!({})).await;
    world.claim("a", json!({})).await;
    let token = create_token(&world, 1, Role::Viewer).await;
    let fleet = world.leader.fleet.on_behalf_of(Caller { token: Some(token.clone()), ..Caller::default() });
    world.control(Control::RevokeToken(token)).await.unwrap();
    let refusals = [
        fleet.claim(TenantId::default(), Claim::default().validate().unwrap()).await.err(),
        fleet.release(key("a")).await.err(),
        fleet.control(Control::SaveTemplate(template("own", "default", "one", json!({})))).await.err(),
    ];
    assert_eq!(refusals.map(|error| error.map(|error| error.code)), [Some(ErrorCode::Unauthenticated); 3]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_retry_runs_nothing_though_later_ends_have_pushed_its_record_out() {
    let world = World::new().await;
    world.claim("first", json!({})).await;
    world.release("first").await;
    let own: Vec<_> = world
        .events()
        .into_iter()
        .filter_map(|event| match event {
            Event::Sandbox(event) => Some(event),
            _ => None,
        })
        .collect();
    let view = &world.leader.view;
    // Through the actors, so many would take a minute.
    for thousands in 0..200 {
        let others = (0..1000).flat_map(|number| {
            let uid = Uid(thousands * 1000 + number);
            [&own[0], &own[own.len() - 1]]
                .map(|event| SandboxEvent { sandbox: uid.into(), uid: uid.into(), ..event.clone() }.into())
        });
        let head = view.position().head;
        let (first_index, previous) = (head.index + 1, head.hash);
        let frame = Frame {
            term: head.term,
            first_index,
            at: head.at,
            previous,
            hash: previous,
            events: others.collect(),
        };

        view.apply(view.position().sequence + 1, frame).unwrap();
    }
    assert!(view.sandbox(&key("first")).is_err());

    assert_eq!(world.submit("first", json!({})).await.unwrap_err().code, ErrorCode::AlreadyExists);
}
