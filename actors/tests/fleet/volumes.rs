//! Volumes in the log: who may have them, where their sandboxes go, and when they can be deleted.

use sandfleet_events::{ApiError, ErrorCode, NewVolume, SandboxState, TenantId, Uid};
use sandfleet_model::{Control, VolumeControl};
use serde_json::{Value, json};

use crate::world::{Manner, World, through_bytes};

fn mounting(name: &str) -> Value {
    json!({"volumes": [{"name": name, "path": "/data"}]})
}

fn with_store(store: u64) -> Value {
    json!({"labels": {"sandfleet/volumes": "true", "sandfleet/volume-store": Uid(store)}})
}

impl World {
    async fn create_volume(&self, name: &str, size_mib: u32) -> Result<(), ApiError> {
        let wanted = NewVolume::new(name.parse().unwrap(), Some(size_mib));
        self.control(Control::Volume(VolumeControl::Create { tenant: TenantId::default(), wanted })).await
    }

    async fn delete_volume(&self, name: &str) -> Result<(), ApiError> {
        let name = name.parse().unwrap();
        self.control(Control::Volume(VolumeControl::Delete { tenant: TenantId::default(), name })).await
    }

    fn volume_names(&self) -> Vec<String> {
        let page = self.leader.view.list_volumes(None, None, None).unwrap();
        page.items.iter().map(|volume| volume.name.to_string()).collect()
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_claim_waits_for_a_worker_with_volumes_and_holds_its_volume_until_it_ends() {
    let mut world = World::new().await;
    world.join_all(&["plain"]).await;
    assert_eq!(world.submit("a", mounting("v")).await.unwrap_err().code, ErrorCode::Invalid);
    world.create_volume("v", 1).await.unwrap();
    let message = world.claim("a", mounting("v")).await.status.message.unwrap();
    assert!(message.contains("--volumes"), "{message}");
    assert_eq!(world.delete_volume("v").await.unwrap_err().code, ErrorCode::Conflict);

    world.join("able", Manner::Obedient, with_store(1)).await;
    assert_eq!((world.state("a"), world.worker_of("a").as_str()), (SandboxState::Running, "able"));
    world.restart_after(0).await;
    assert!(world.delete_volume("v").await.unwrap_err().message.contains("such as a"));
    let backup = through_bytes(&world.leader.view.snapshot());
    world.release("a").await;
    world.delete_volume("v").await.unwrap();
    assert!(!world.submit("a", mounting("v")).await.unwrap().is_new, "a repeat needs no volume");

    world.create_volume("later", 1).await.unwrap();
    world.restore(backup, true).await.unwrap();
    assert_eq!(world.volume_names(), ["later"]);
    assert_eq!(world.leader.view.deleted_volumes().len(), 1);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn of_a_claim_and_a_deletion_at_one_moment_just_one_succeeds() {
    let world = World::new().await;
    world.create_volume("v", 1).await.unwrap();
    let (claimed, deleted) = tokio::join!(world.submit("a", mounting("v")), world.delete_volume("v"));
    assert_ne!(claimed.is_ok(), deleted.is_ok());
    world.create_volume("w", 1).await.unwrap();
    let (deleted, claimed) = tokio::join!(world.delete_volume("w"), world.submit("b", mounting("w")));
    assert_ne!(claimed.is_ok(), deleted.is_ok());
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_tenants_volumes_count_against_its_quota_and_keep_it_from_being_deleted() {
    let world = World::new().await;
    let changes = json!({"max_volume_mib": 10}).as_object().unwrap().clone();
    world
        .control(Control::ConfigureTenant { tenant: TenantId::default(), changes, cas: None })
        .await
        .unwrap();
    world.create_volume("a", 6).await.unwrap();
    assert_eq!(world.create_volume("a", 1).await.unwrap_err().code, ErrorCode::AlreadyExists);
    assert_eq!(world.create_volume("b", 5).await.unwrap_err().code, ErrorCode::Quota);
    let refusal = world.control(Control::DeleteTenant(TenantId::default())).await.unwrap_err();
    assert!(refusal.message.contains("volume a"), "{refusal}");
    world.delete_volume("a").await.unwrap();
    world.create_volume("b", 10).await.unwrap();
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_first_volume_needs_workers_that_agree_on_the_file_system() {
    let world = World::new().await;
    world.join("w1", Manner::Obedient, with_store(1)).await;
    world.join("w2", Manner::Obedient, with_store(2)).await;
    assert!(world.create_volume("v", 1).await.unwrap_err().message.contains("w1 and w2"));
}
