//! What waits for a webhook is state: it is in snapshots and backups, and goes with its tenant.

use sandfleet_events::{
    EncryptedSecret, ErrorCode, LeaseRequest, OperatorChange, Uid, WebhookChanges, WebhookKey,
    WebhookProgress,
};
use sandfleet_model::{Control, LeaseChange, Payload, View, WebhookAction, WebhookRequest};
use serde_json::json;

use crate::hibernation::{HIBERNATE, with_sandbox};
use crate::world::{World, key, pass, through_bytes};

fn creation(tenant: &str, number: u64, types: &str) -> (WebhookKey, Control) {
    let key = WebhookKey { tenant: tenant.parse().ok(), id: Uid(number).into() };
    let mut changes = WebhookChanges::default();
    changes.url = Some("https://example.com".to_owned());
    changes.types = Some(types.split_whitespace().map(str::to_owned).collect());
    let secret = EncryptedSecret { key: Uid(1), nonce: [0; 16], bytes: Vec::new() };
    (key.clone(), request(&key, WebhookAction::Create(changes, secret)))
}

fn request(key: &WebhookKey, action: WebhookAction) -> Control {
    Control::ChangeWebhook(Box::new(WebhookRequest {
        tenant: key.tenant.clone(),
        id: key.id.clone(),
        action,
    }))
}

async fn create(world: &World, tenant: &str, number: u64, types: &str) -> WebhookKey {
    let (key, control) = creation(tenant, number, types);
    world.control(control).await.unwrap();
    key
}

/// The types of the events that wait.
fn pending(view: &View, key: &WebhookKey) -> String {
    let kinds =
        view.pending_messages(key, 0, 100).into_iter().map(|(_, message)| match message.payload().unwrap() {
            Payload::Feed(item) => item.kind,
            Payload::Lifecycle(event) => event.kind().replace("sandbox.lifecycle.", ""),
        });
    kinds.collect::<Vec<_>>().join(" ")
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn what_was_not_delivered_is_in_a_snapshot_and_in_a_backup_and_a_restore_repeats_nothing() {
    let mut world = World::new().await;
    let own = create(&world, "default", 1, "SandboxClaimed SandboxEnded WorkerRegistered").await;
    let other = create(&world, "other", 2, "").await;
    let admins = create(&world, "", 3, "SandboxEnded WorkerRegistered").await;
    world.join_all(&["w1"]).await;
    world.claim("a", json!({})).await;
    world.release("a").await;
    let (backup, trimmed) = (world.leader.view.snapshot(), View::default());
    trimmed.load(through_bytes(&backup));
    let waiting = [&own, &other, &admins].map(|key| pending(&trimmed, key));
    assert_eq!(waiting, ["SandboxClaimed SandboxEnded", "", "WorkerRegistered SandboxEnded"]);

    let progress = WebhookProgress {
        webhook: own.clone(),
        version: 1,
        through: 1,
        except: Vec::new(),
        given_up: Vec::new(),
        failure: None,
        disables: false,
    };
    world.leader.fleet.note(OperatorChange::WebhooksProgressed { progress: vec![progress] }).await.unwrap();
    world.control(request(&admins, WebhookAction::Delete)).await.unwrap();
    world.restore(through_bytes(&backup), true).await.unwrap();
    assert_eq!(pending(&world.leader.view, &own), "SandboxEnded");
    assert!(world.leader.view.webhook(None, &admins.id).is_err(), "a deleted webhook stays deleted");

    let mut new = world.successor().await;
    new.restore(through_bytes(&backup), false).await.unwrap();
    assert_eq!(pending(&new.leader.view, &own), "SandboxClaimed SandboxEnded");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_tenant_has_only_so_many_webhooks_and_they_go_with_it() {
    let world = World::new().await;
    let tenant = || "acme".parse().unwrap();
    world
        .control(Control::ConfigureTenant { tenant: tenant(), changes: Default::default(), cas: None })
        .await
        .unwrap();
    for number in 1..=20 {
        create(&world, "acme", number, "").await;
    }
    let (first, refused) = (creation("acme", 1, "").0, creation("acme", 21, "").1);
    assert_eq!(world.control(refused).await.unwrap_err().code, ErrorCode::Quota);
    assert!(pending(&world.leader.view, &first).starts_with("WebhookSaved"));
    create(&world, "other", 22, "").await;
    world.control(Control::DeleteTenant(tenant())).await.unwrap();
    assert_eq!(world.leader.view.list_webhooks(None, None, None).unwrap().items.len(), 1);
    assert_eq!(pending(&world.leader.view, &first), "");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn e2bs_events_tell_of_a_pause_once_and_never_of_a_move() {
    let world = with_sandbox(json!({"ttl_seconds": 9000})).await;
    let types = ["paused", "resumed", "killed"].map(|step| format!("sandbox.lifecycle.{step}"));
    let webhook = create(&world, "default", 1, &types.join(" ")).await;
    world.join_saving(&["w2"]).await;
    world.leader.fleet.move_sandbox(key("a"), None).await.unwrap();
    pass(5).await;
    assert_eq!(
        (world.worker_of("a"), pending(&world.leader.view, &webhook)),
        ("w2".to_owned(), String::new())
    );
    for change in [LeaseChange::PAUSE, HIBERNATE] {
        world.change("a", change).await.unwrap();
        pass(5).await;
    }
    world.change("a", LeaseChange::Resume(LeaseRequest::Default)).await.unwrap();
    pass(5).await;
    world.release("a").await;
    assert_eq!(pending(&world.leader.view, &webhook), "paused resumed killed");
}
