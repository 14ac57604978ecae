//! JSON patches, within bounds: a short one could otherwise double an object, or its depth, with each step.

use axum::http::StatusCode;
use json_patch::{
    AddOperation, CopyOperation, MoveOperation, Patch, PatchOperation, ReplaceOperation, patch_unsafe,
};
use sandfleet_events::excerpt;
use serde::Deserialize;
use serde_json::Value;

use super::body::{MAX_BODY_BYTES, MAX_DEPTH, depth_of};
use super::object::to_bytes;
use crate::status::Status;

const MAX_OPERATIONS: usize = 1000;

pub fn apply_json_patch(mut object: Value, patch: &Value) -> Result<Value, Status> {
    let Patch(operations) = Patch::deserialize(patch)
        .map_err(|error| Status::bad_request(format!("the body is not a JSON patch: {error}")))?;
    if operations.len() > MAX_OPERATIONS {
        return Err(Status::too_large(format!("a JSON patch may have at most {MAX_OPERATIONS} operations")));
    }
    let mut copied_bytes = 0;
    for (number, operation) in (1..).zip(&operations) {
        let placed = match operation {
            PatchOperation::Add(AddOperation { value, .. })
            | PatchOperation::Replace(ReplaceOperation { value, .. }) => Some(value),
            PatchOperation::Copy(CopyOperation { from, .. })
            | PatchOperation::Move(MoveOperation { from, .. }) => {
                object.pointer(from.as_str()).inspect(|value| copied_bytes += to_bytes(value).len())
            }
            PatchOperation::Remove(_) | PatchOperation::Test(_) => None,
        };
        if copied_bytes > MAX_BODY_BYTES || operation.path().count() + placed.map_or(0, depth_of) > MAX_DEPTH
        {
            return Err(Status::too_large(format!(
                "a JSON patch may copy or move at most 1 MiB, and nest at most {MAX_DEPTH} levels"
            )));
        }
        // It is the caller's copy, so a failure needs no undoing.
        patch_unsafe(&mut object, std::slice::from_ref(operation)).map_err(|error| {
            let path = excerpt(error.path.as_str());
            let message = format!("operation {number} of the JSON patch failed at {path}: {}", error.kind);
            Status::new(StatusCode::UNPROCESSABLE_ENTITY, "Invalid", message)
        })?;
    }
    Ok(object)
}
