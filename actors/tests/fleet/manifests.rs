//! Manifests in the log: each is accepted with its claim, follows its sandbox, and outlasts it.

use sandfleet_events::{ApiError, Claim, ErrorCode, Manifest, ManifestKey, PinNeeds, Reason, SandboxState};
use sandfleet_model::{Control, ManifestAction, ManifestRequest, ManifestSave};
use serde_json::{Value, json};

use crate::world::{World, key, pass, through_bytes};

impl World {
    async fn ask_of_manifest(&self, id: &str, action: ManifestAction) -> Result<(), ApiError> {
        let request = ManifestRequest { key: ManifestKey::of_sandbox(key(id)), action };
        self.leader.fleet.change_manifest(Box::new(request)).await.map(drop)
    }

    async fn save_manifest(&self, id: &str, cas: u64, claim: Option<Value>) -> Result<(), ApiError> {
        let valid = |body| serde_json::from_value::<Claim>(body).unwrap().validate().unwrap();
        let save = ManifestSave {
            name: id.to_owned(),
            document: "{}".to_owned(),
            secrets: Some("hunter2".into()),
            is_due: false,
            cas,
            claim: claim.map(|body| (Box::new(valid(body)), PinNeeds::default())),
            warm: None,
            is_dry_run: false,
        };
        self.ask_of_manifest(id, ManifestAction::Save(Box::new(save))).await
    }

    fn manifest(&self, id: &str) -> Option<Manifest> {
        self.leader.view.manifest(&ManifestKey::of_sandbox(key(id))).map(|listed| listed.show(None))
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_manifest_and_its_claim_share_a_frame_or_are_both_refused() {
    let world = World::new().await;
    world.join_all(&["w"]).await;
    let changes = json!({"max_sandboxes": 1}).as_object().cloned().unwrap();
    world.control(Control::ConfigureTenant { tenant: Default::default(), changes, cas: None }).await.unwrap();
    let create = |id| world.save_manifest(id, 0, Some(json!({})));
    let (first, again, over_quota) = futures::join!(create("a"), create("a"), create("b"));
    let codes = [first, again, over_quota].map(|answer| answer.err().map(|error| error.code));
    assert_eq!(codes, [None, Some(ErrorCode::AlreadyExists), Some(ErrorCode::Quota)]);
    assert!(world.manifest("b").is_none());
    let kinds = |frame: &sandfleet_events::frame::Frame| {
        frame.events.iter().map(|event| event.kind()).collect::<Vec<_>>()
    };
    let frames: Vec<_> =
        world.frames().iter().map(kinds).filter(|kinds| kinds.contains(&"ManifestSaved")).collect();
    assert_eq!(frames.len(), 1);
    assert!(frames[0].windows(2).any(|pair| pair == ["ManifestSaved", "SandboxClaimed"]), "{frames:?}");

    pass(1).await;
    let read = world.manifest("a").unwrap();
    world.renew("a", 60).await.unwrap();
    assert_eq!(
        world.save_manifest("a", read.modify_index, None).await.unwrap_err().code,
        ErrorCode::Conflict
    );
    world.save_manifest("a", world.manifest("a").unwrap().modify_index, None).await.unwrap();
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_manifest_outlasts_its_sandboxs_record_a_leader_and_a_restore_and_holds_its_id_until_it_is_deleted()
{
    let mut world = World::new().await;
    world.join_all(&["w"]).await;
    world.save_manifest("a", 0, Some(json!({"ttl_seconds": 5}))).await.unwrap();
    pass(700).await;
    assert!(world.leader.view.sandbox(&key("a")).is_err());
    world.save_manifest("b", 0, Some(json!({}))).await.unwrap();
    pass(1).await;
    let before = json!(world.manifest("a"));
    let backup = world.leader.view.snapshot();
    world.restart_after(0).await;
    assert_eq!(json!(world.manifest("a")), before);
    assert_eq!(world.submit("a", json!({})).await.unwrap_err().code, ErrorCode::AlreadyExists);

    let mut new = World::new().await;
    new.restore(through_bytes(&backup), false).await.unwrap();
    let [a, b] = ["a", "b"].map(|id| new.manifest(id).unwrap());
    assert!(a.modify_index <= new.leader.view.position().head.index);
    assert_eq!(
        (a.status.unwrap().reason, b.status.unwrap().state),
        (Some(Reason::Expired), SandboxState::Running)
    );

    let deletion = |uid| world.ask_of_manifest("a", ManifestAction::Delete { uid });
    assert_eq!(deletion(b.uid).await.unwrap_err().code, ErrorCode::NotFound);
    deletion(a.uid).await.unwrap();
    world.submit("a", json!({})).await.unwrap();
}
