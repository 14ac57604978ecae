//! Work that moves bytes in bulk. A server does it, and the log says how far it has got, so that a leader can finish
//! it or roll it back once that server is gone.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::uid::{JobId, SandboxUid};
use crate::{
    ApiError, Checkpoint, Digest, KeySource, Layer, SandboxId, SandboxKey, ServerId, Template, TemplateId,
    TenantId, TokenId,
};

/// One attempt to store a blob.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct UploadJob {
    /// The store keeps the pieces under this id.
    pub id: JobId,
    pub server: ServerId,
    pub blob: Digest,
    pub bytes: u64,
    /// The tenant that a snapshot counts against.
    pub tenant: Option<TenantId>,
    /// The URL of the bucket that the blob goes to. With none, it goes to JetStream.
    pub bucket: Option<String>,
    /// The blob is a layer of a template that is yet to be added.
    pub awaits_template: bool,
}

/// Saves a sandbox's files, and perhaps its memory, as a template or for the copies of a fork.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SnapshotJob {
    pub id: JobId,
    pub server: ServerId,
    pub tenant: TenantId,
    pub sandbox: SandboxId,
    pub uid: SandboxUid,
    /// The image that the sandbox's files lie over.
    pub base: Option<Digest>,
    /// The sandbox's last checkpoint, whose parts the job may use, and so keeps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<Arc<Checkpoint>>,
    /// Set if memory is saved too: the key of the new checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<KeySource>,
    pub purpose: SnapshotPurpose,
    /// The template is saved, and the copies are claimed, with this token's rights.
    pub asked_by: Option<TokenId>,
    pub is_admin: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotPurpose {
    Template {
        name: TemplateId,
    },
    /// The build itself names what is captured.
    Build {
        build: crate::BuildId,
    },
    Fork {
        id: Option<SandboxId>,
        count: u32,
        ttl_seconds: Option<u64>,
    },
}

/// A sandbox's files, as its agent has packed them. They may not be stored yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Capture {
    /// None if the files are in the template's checkpoint.
    pub layer: Option<Layer>,
    /// The copies of a fork pin this template, which is then not saved.
    pub template: Template,
}

impl SnapshotJob {
    pub fn source(&self) -> SandboxKey {
        SandboxKey { tenant: self.tenant.clone(), id: self.sandbox.clone() }
    }

    /// The copies of a fork. They follow from the job alone, so that no second attempt claims others.
    pub fn copies(&self) -> Result<Vec<SandboxKey>, ApiError> {
        let SnapshotPurpose::Fork { id, count, .. } = &self.purpose else { return Ok(Vec::new()) };
        let copy = |number: u32| {
            let name = match id {
                Some(id) => format!("{id}-{number}"),
                None => format!("{:.16}", Digest::of(&[format!("{}-{number}", self.id).as_bytes()])),
            };
            let id = name
                .parse()
                .map_err(|error| ApiError::invalid(format!("id: with a copy's number, {error}")))?;
            Ok(SandboxKey { tenant: self.tenant.clone(), id })
        };
        (1..=*count).map(copy).collect()
    }
}
