//! Secrets and changes of egress reach the one agent that needs them, whatever is lost on the way.

use std::sync::Arc;

use sandfleet_events::agent::{EgressOrder, EgressReport, Order};
use sandfleet_events::{
    Ability, ApiError, Claim, Egress, Encoding, ErrorCode, LeaseRequest, NewSecret, SandboxState, TenantId,
};
use sandfleet_model::{Control, KeyChange, LeaseChange};
use serde_json::{Value, json};

use crate::hibernation::HIBERNATE;
use crate::world::{Agent, Manner, World, key, pass, saving, through_bytes};

impl Agent {
    /// Keeps the latest policy of each sandbox, and answers for it.
    pub fn enforce(&mut self, order: &Order) -> Option<EgressReport> {
        let (uid, egress) = match order {
            _ if matches!(self.manner, Manner::Deaf | Manner::Silent) => return None,
            Order::Start { target, egress: Some(egress), .. }
            | Order::Restore { target, egress: Some(egress), .. } => (target.uid, egress),
            Order::Egress { uid, egress } => (*uid, egress),
            _ => return None,
        };
        let held = self.egress.entry(uid).or_insert_with(|| Arc::clone(egress));
        if held.policy.stamp < egress.policy.stamp {
            *held = Arc::clone(egress);
        }
        matches!(order, Order::Egress { .. })
            .then(|| EgressReport::new(uid, egress.policy.stamp, &held.policy))
    }
}

async fn join(world: &World, id: &str) {
    let mut beat = saving(1);
    beat["labels"] = json!(Ability::labels(Ability::ALL));
    beat["capacity"] = json!({"cpu_millis": 100_000, "memory_mib": 100_000, "slots": 100});
    world.join(id, Manner::Obedient, beat).await;
}

async fn save_as(world: &World, tenant: &str, name: &str, value: &str) -> Result<(), ApiError> {
    let (tenant, name) = (tenant.parse().unwrap(), name.parse().unwrap());
    world.control(Control::SaveSecret { tenant, name, secret: NewSecret::new(value), cas: None }).await
}

async fn save(world: &World, name: &str, value: &str) {
    save_as(world, "default", name, value).await.unwrap();
}

async fn delete(world: &World, name: &str) {
    world
        .control(Control::DeleteSecret { tenant: TenantId::default(), name: name.parse().unwrap() })
        .await
        .unwrap();
}

fn with_key() -> Value {
    json!({"headers": [{"host": "a.test", "header": "Authorization", "prefix": "Bearer ", "secret": "key"}]})
}

fn outbound(egress: &Value) -> Value {
    json!({"network": "outbound", "egress": egress, "ttl_seconds": 600})
}

async fn change(world: &World, egress: &Value) -> Result<bool, ApiError> {
    let egress = serde_json::from_value::<Egress>(egress.clone()).unwrap().validate().unwrap();
    let receipt = world.leader.fleet.change_egress(key("a"), egress).await?;
    pass(0).await;
    Ok(receipt.is_new)
}

/// The sandbox `a` runs on `w1`, and the secret `key` is `hunter2`.
async fn with_sandbox(egress: &Value) -> World {
    let world = World::new().await;
    join(&world, "w1").await;
    save(&world, "key", "hunter2").await;
    assert_eq!(world.claim("a", outbound(egress)).await.status.state, SandboxState::Running);
    world
}

fn held(world: &World, id: &str) -> Arc<EgressOrder> {
    let uid = world.sandbox(id).uid;
    world.agent(&world.worker_of(id), |agent| agent.egress.get(&uid).cloned()).unwrap_or_default()
}

fn lists(world: &World) -> Value {
    json!(held(world, "a").policy.egress)
}

fn values(world: &World, id: &str) -> Vec<String> {
    held(world, id).headers_for("a.test").iter().map(|(_, value)| value.expose().to_owned()).collect()
}

fn is_confirmed(world: &World) -> bool {
    world.leader.view.sandbox(&key("a")).unwrap().is_egress_confirmed()
}

fn egress_orders(world: &World, worker: &str) -> usize {
    world.agent(worker, |agent| {
        agent.orders.iter().filter(|order| matches!(order, Order::Egress { .. })).count()
    })
}

fn assert_nothing_stored_has(world: &World, value: &str) {
    let mut stored = world.leader.view.snapshot().pieces().collect::<Vec<_>>().concat();
    stored.extend(Encoding::Json.encode(&world.events()));
    let stored = String::from_utf8_lossy(&stored);
    assert!(stored.contains("a.test") && !stored.contains(value));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn only_the_agent_that_runs_a_sandbox_gets_its_secret_and_each_change_to_it() {
    let world = with_sandbox(&with_key()).await;
    join(&world, "w2").await;
    assert_eq!(values(&world, "a"), ["Bearer hunter2"]);
    save(&world, "unused", "x").await;
    save_as(&world, "other", "key", "not ours").await.unwrap();
    assert_eq!(egress_orders(&world, "w1"), 0);

    world.leader.fleet.change_keys(KeyChange::Rotate).await.unwrap();
    save(&world, "key", "hunter3").await;
    assert_eq!(values(&world, "a"), ["Bearer hunter3"]);
    delete(&world, "key").await;
    assert_eq!(values(&world, "a"), [""; 0]);
    save(&world, "key", "hunter4").await;
    pass(10).await;
    assert_eq!((values(&world, "a"), egress_orders(&world, "w1")), (vec!["Bearer hunter4".to_owned()], 3));
    assert!(world.agent("w2", |agent| agent.egress.is_empty()));
    assert_nothing_stored_has(&world, "hunter");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_new_value_reaches_more_sandboxes_than_are_ordered_at_once() {
    let world = with_sandbox(&with_key()).await;
    let ids: Vec<_> = (0..80).map(|number| format!("s{number}")).collect();
    for id in &ids {
        world.claim(id, outbound(&with_key())).await;
    }
    save(&world, "key", "hunter3").await;
    assert!(ids.iter().all(|id| values(&world, id) == ["Bearer hunter3"]));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_headers_own_value_is_encrypted_and_still_tells_a_repeat_from_another_claim() {
    let own = |value| json!({"headers": [{"host": "a.test", "header": "X-Key", "value": value}]});
    let egress = own("swordfish ${e2b.secrets.key} ${other}");
    let world = with_sandbox(&egress).await;
    assert_eq!(values(&world, "a"), ["swordfish hunter2 ${other}"]);
    assert_eq!(held(&world, "a").embedded, ["hunter2".into()]);
    world.leader.fleet.change_keys(KeyChange::Rotate).await.unwrap();
    assert!(!world.submit("a", outbound(&egress)).await.unwrap().is_new);
    assert_eq!(world.submit("a", outbound(&own("other"))).await.unwrap_err().code, ErrorCode::AlreadyExists);
    assert_eq!(change(&world, &egress).await, Ok(false));
    assert_eq!(
        json!(world.sandbox("a").spec.egress),
        json!({"headers": [{"host": "a.test", "header": "X-Key"}]})
    );

    save(&world, "key", "hunter3").await;
    assert_eq!(values(&world, "a"), ["swordfish hunter3 ${other}"]);
    assert_eq!(change(&world, &own("swordfish again")).await, Ok(true));
    assert_eq!(values(&world, "a"), ["swordfish again"]);
    assert_nothing_stored_has(&world, "swordfish");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn what_a_deaf_agent_has_missed_is_sent_again_also_by_the_next_leader() {
    for has_failover in [false, true] {
        let mut world = with_sandbox(&with_key()).await;
        let mut narrowed = with_key();
        narrowed["deny"] = json!(["b.test"]);
        for is_of_lists in [true, false] {
            world.turn("w1", Manner::Deaf);
            if is_of_lists {
                assert_eq!(change(&world, &narrowed).await, Ok(true));
            } else {
                save(&world, "key", "hunter3").await;
            }
            pass(3).await;
            assert_eq!(is_confirmed(&world), !is_of_lists);
            if has_failover {
                world.restart_after(1).await;
            }
            world.turn("w1", Manner::Obedient);
            pass(2).await;
            assert_eq!((is_confirmed(&world), lists(&world)), (true, narrowed.clone()));
        }
        assert_eq!(values(&world, "a"), ["Bearer hunter3"]);
        assert_eq!((world.count("SandboxEgressChanged"), world.count("SandboxEgressConfirmed")), (1, 1));
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn changed_lists_follow_a_sandbox_everywhere_and_its_claim_can_still_be_repeated() {
    let claimed = json!({"deny": ["1.1.1.1"]});
    let mut world = with_sandbox(&claimed).await;
    join(&world, "w2").await;
    change(&world, &with_key()).await.unwrap();
    world.leader.fleet.move_sandbox(key("a"), None).await.unwrap();
    pass(0).await;
    assert_eq!(
        (world.worker_of("a").as_str(), values(&world, "a")),
        ("w2", vec!["Bearer hunter2".to_owned()])
    );
    let before = egress_orders(&world, "w1");
    save(&world, "key", "hunter3").await;
    assert_eq!(egress_orders(&world, "w1"), before);

    world.change("a", HIBERNATE).await.unwrap();
    let narrowed = json!({"allow": ["b.test"], "deny": ["0.0.0.0/0"]});
    change(&world, &narrowed).await.unwrap();
    assert!(is_confirmed(&world) && world.worker_of("a").is_empty());
    world.restart_after(1).await;
    world.change("a", LeaseChange::Resume(LeaseRequest::Default)).await.unwrap();
    assert_eq!((world.state("a"), lists(&world)), (SandboxState::Running, narrowed.clone()));

    for is_over in [false, true] {
        assert!(!world.submit("a", outbound(&claimed)).await.unwrap().is_new);
        assert_eq!(world.submit("a", outbound(&narrowed)).await.unwrap_err().code, ErrorCode::AlreadyExists);
        assert_eq!(change(&world, &narrowed).await.is_err(), is_over);
        world.release("a").await;
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_older_agent_gets_no_host_name_and_no_change() {
    let world = World::new().await;
    world.join("old", Manner::Obedient, json!({"labels": Ability::labels([Ability::Outbound])})).await;
    let waiting = world.claim("a", outbound(&json!({"allow": ["a.test"]}))).await.status;
    assert!(waiting.message.unwrap().contains("filter egress by host name"));

    change(&world, &json!({"deny": ["1.1.1.1"]})).await.unwrap();
    assert_eq!(world.state("a"), SandboxState::Running);
    let Some(Order::Start { spec, .. }) = world.agent("old", |agent| agent.orders.pop()) else { panic!() };
    assert_eq!(json!(spec.egress), json!({"deny": ["1.1.1.1"]}));
    assert!(change(&world, &json!({})).await.unwrap_err().message.contains("too old"));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_secret_is_its_tenants_alone_and_goes_with_it() {
    let (world, acme) = (World::new().await, "acme".parse::<TenantId>().unwrap());
    let create = || Control::ConfigureTenant { tenant: acme.clone(), changes: Default::default(), cas: None };
    world.control(create()).await.unwrap();
    save_as(&world, "acme", "key", "hunter2").await.unwrap();
    let refusal = world.submit("a", outbound(&with_key())).await.unwrap_err();
    assert!(refusal.message.contains("needs the secret key"), "{refusal}");

    world.control(Control::DeleteTenant(acme.clone())).await.unwrap();
    world.control(create()).await.unwrap();
    let claim = serde_json::from_value::<Claim>(outbound(&with_key())).unwrap().validate().unwrap();
    assert_eq!(world.leader.fleet.claim(acme, claim).await.unwrap_err().code, ErrorCode::Invalid);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_tenants_secrets_are_bounded_and_can_be_replaced_at_the_bound() {
    let (world, long) = (World::new().await, "x".repeat(8000));
    let mut stored = 0;
    while save_as(&world, "default", &format!("k{stored}"), &long).await.is_ok() {
        stored += 1;
    }
    assert_eq!(stored, (2 << 20) / 8016);
    save(&world, "k0", &long).await;
    save_as(&world, "other", "k0", &long).await.unwrap();
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_restore_over_the_same_log_brings_back_no_value_that_was_replaced_or_deleted() {
    let mut world = with_sandbox(&with_key()).await;
    save(&world, "leaked", "x").await;
    let backup = through_bytes(&world.leader.view.snapshot());
    save(&world, "key", "hunter3").await;
    delete(&world, "leaked").await;
    world.restore(backup, true).await.unwrap();
    pass(10).await;
    assert_eq!(values(&world, "a"), ["Bearer hunter3"]);
    assert_eq!(world.leader.view.list_secrets(&TenantId::default(), None, None).unwrap().items.len(), 1);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_restored_log_takes_up_later_lists_but_no_header_that_an_agent_has_made_up() {
    for is_made_up in [false, true] {
        let old = with_sandbox(&json!({})).await;
        let backup = through_bytes(&old.leader.view.snapshot());
        let mut narrowed = with_key();
        narrowed["deny"] = json!(["b.test"]);
        change(&old, &narrowed).await.unwrap();
        let mut in_force = (*held(&old, "a")).clone();
        in_force.values = vec![None];
        if is_made_up {
            in_force.policy.egress.headers[0].header = "Other".parse().unwrap();
            narrowed = json!({"deny": ["b.test"]});
        }

        let mut new = old.successor().await;
        new.restore(backup, false).await.unwrap();
        join(&new, "w1").await;
        new.agent("w1", |agent| agent.egress.insert(old.sandbox("a").uid, in_force.into()));
        pass(3).await;
        assert_eq!([json!(new.sandbox("a").spec.egress), lists(&new)], [narrowed.clone(), narrowed]);
        assert_eq!(values(&new, "a") == ["Bearer hunter2"], !is_made_up);
        assert!(is_confirmed(&new));
    }
}
