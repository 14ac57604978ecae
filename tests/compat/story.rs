//! Turns `story.txt` into frames, with the real codec. The checker must accept each.

use std::collections::HashMap;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandfleet_events::frame::FrameBuilder;
use sandfleet_events::{
    Claim, Digest, Event, OperatorChange, RegionChange, SandboxChange, SandboxSpec, StoredEnv, TokenId, Uid,
};
use sandfleet_model::{Checker, View};
use serde_json::{Value, from_value, json};

use crate::harness::repository;

const NOW: &str = "2100-01-01T00:00:00Z";
pub const LATER: &str = "2100-01-02T00:00:00Z";
pub const ADMIN_TOKEN: &str = "not-a-secret-token";

pub fn secret_of(token: &str) -> String {
    token.parse::<TokenId>().unwrap().secret_with([0; 24])
}

fn uid_of(name: &str) -> Uid {
    Uid(name.bytes().fold(0, |uid, byte| uid << 8 | u64::from(byte)))
}

fn image() -> Digest {
    Digest::of(&[b"an image"])
}

#[derive(Default)]
struct Story {
    view: View,
    term: u64,
    sandboxes: HashMap<String, Progress>,
}

struct Progress {
    spec: Arc<SandboxSpec>,
    version: u64,
    worker: Value,
}

pub fn frames() -> Vec<Vec<u8>> {
    let text = std::fs::read_to_string(repository().join("tests/compat/story.txt")).unwrap();
    let text = text.replace("$NOW", NOW).replace("$LATER", LATER);
    let text = text.replace("$IMAGE", &image().to_string());
    let (mut story, mut checker, mut frames) = (Story::default(), Checker::default(), Vec::new());
    for paragraph in text.split("\n\n") {
        let mut builder = FrameBuilder::default();
        for line in paragraph.lines().filter(|line| !line.starts_with('#')) {
            story.read(line).into_iter().for_each(|event| builder.push(event));
        }
        if !builder.is_empty() {
            let (frame, bytes) =
                builder.finish(&story.view.position().head, story.term, NOW.parse().unwrap());
            checker.check(&frame).unwrap();
            frames.push(bytes);
            story.view.apply(frames.len() as u64, frame).unwrap();
        }
    }
    frames
}

impl Story {
    fn read(&mut self, line: &str) -> Vec<Event> {
        let [domain, subject, kind, fields] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else {
            panic!("{line}: write DOMAIN SUBJECT KIND FIELDS")
        };
        let mut fields: Value = serde_json::from_str(fields).expect(line);
        match kind {
            "Restored" => return self.restore(),
            "TokenSeeded" => fields["digest"] = json!(Digest::of_token(ADMIN_TOKEN)),
            "TokenCreated" => {
                fields["digest"] =
                    json!(Digest::of_token(&secret_of(fields["token"]["id"].as_str().unwrap())));
            }
            _ => {}
        }
        let (owner, name) = subject.split_once('/').unwrap_or_default();
        let event = match domain {
            "sandbox" => return vec![self.sandbox_event(owner, name, kind, fields)],
            "worker" => json!({"worker": name, "uid": uid_of(name), "pool": owner, "change": {kind: fields}}),
            "pool" => json!({"pool": subject, "change": {kind: fields}}),
            "operator" => json!({"asked_by": "admin", "change": {kind: fields}}),
            _ => json!({kind: fields}),
        };
        let event = from_value(json!({domain: event})).expect(line);
        if let Event::Region(RegionChange::LeaderElected { term, .. }) = event {
            self.term = term;
        }
        vec![event]
    }

    /// `Claimed` takes a claim, and `Bound` its `worker`.
    fn sandbox_event(&mut self, tenant: &str, id: &str, kind: &str, mut fields: Value) -> Event {
        let mut sealed = None;
        if kind == "Claimed" {
            let mut claim = from_value::<Claim>(fields).unwrap().validate().unwrap();
            if claim.spec.template.is_some() {
                claim.pin_to(
                    from_value(json!({"image": image(), "driver": "runsc", "disk_mib": 2048})).unwrap(),
                );
            }
            sealed = (!claim.env.is_empty())
                .then(|| Arc::new(StoredEnv::Clear { salt: [7; 16], values: claim.env }));
            let digest = sealed.as_ref().map(|env| env.digest());
            fields = json!({"created_at": NOW, "spec": claim.spec, "request_id": claim.request_id, "env_digest": digest});
            self.sandboxes
                .insert(id.to_owned(), Progress { spec: claim.spec.into(), version: 0, worker: Value::Null });
        }
        let progress = self.sandboxes.get_mut(id).unwrap();
        progress.version += 1;
        if kind == "Bound" {
            progress.worker = fields["worker"].take();
            (fields["size"], fields["bound_at"], fields["deadline"]) =
                (json!(progress.spec.size()), json!(NOW), json!(LATER));
        }
        let event = json!({"sandbox": {
            "sandbox": id, "tenant": tenant, "uid": uid_of(id), "pool": progress.spec.pool,
            "worker": progress.worker, "version": progress.version, "change": {kind: fields},
        }});
        if ["Requeued", "Hibernated", "Departed"].contains(&kind) {
            progress.worker = Value::Null;
        }
        let mut event = from_value(event).expect(kind);
        if let Event::Sandbox(event) = &mut event
            && let SandboxChange::Claimed { env, .. } = &mut event.change
        {
            *env = sealed;
        }
        event
    }

    fn restore(&self) -> Vec<Event> {
        let mut image = self.view.snapshot();
        let envs = image.take_envs().into_iter();
        let envs = envs.map(|(uid, env)| OperatorChange::RestoreEnv {
            uid,
            env_digest: env.digest(),
            env: Some(env),
        });
        let chunks =
            image.pieces().map(|piece| OperatorChange::RestoreChunk { data: BASE64_STANDARD.encode(piece) });
        let commit =
            OperatorChange::Restored { backup_index: image.head().index, backup_at: image.head().at };
        chunks.chain(envs).chain([commit]).map(|change| change.asked_by(None)).collect()
    }
}
