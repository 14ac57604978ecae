//! What all settings that the log keeps have in common.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::ApiError;
use crate::encoding::explain;
use crate::fields::object;

/// Settings, with the events that first and last set them. `?cas` takes `modify_index`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(bound(deserialize = "T: Default + Serialize + DeserializeOwned"))]
#[non_exhaustive]
pub struct Versioned<T> {
    #[serde(flatten, deserialize_with = "known_fields")]
    pub settings: T,
    pub create_index: u64,
    pub modify_index: u64,
}

impl<T> Versioned<T> {
    /// Takes the settings that the event at `index` has.
    #[doc(hidden)]
    pub fn set(&mut self, settings: T, index: u64) {
        self.settings = settings;
        self.modify_index = index;
        if self.create_index == 0 {
            self.create_index = index;
        }
    }
}

impl<T: Serialize + DeserializeOwned> Versioned<T> {
    /// The settings with `changes` laid over them. What a reply adds is ignored, so that one can be sent back.
    #[doc(hidden)]
    pub fn changed_by(&self, mut changes: Map<String, Value>) -> Result<T, ApiError> {
        changes.retain(|name, _| !["create_index", "modify_index"].contains(&name.as_str()));
        let mut fields = object(&self.settings);
        for (name, change) in changes {
            match (fields.entry(name).or_insert(Value::Null), change) {
                (Value::Object(present), Value::Object(change)) => present.extend(change),
                (present, change) => *present = change,
            }
        }
        from_fields(&fields)
    }
}

pub(crate) fn from_fields<T: DeserializeOwned>(fields: &Map<String, Value>) -> Result<T, ApiError> {
    T::deserialize(fields).map_err(|error| explain::<T, _>(fields, &error))
}

/// A file or a request is told of an unknown key. The log and replies may have one from a later release.
pub(crate) fn known_fields<'de, T, D>(deserializer: D) -> Result<T, D::Error>
where
    T: Default + Serialize + DeserializeOwned,
    D: Deserializer<'de>,
{
    fn prune(fields: &mut Map<String, Value>, known: &Map<String, Value>) {
        fields.retain(|name, value| {
            if let Some((inner, known)) =
                value.as_object_mut().zip(known.get(name).and_then(Value::as_object))
            {
                prune(inner, known);
            }
            known.contains_key(name)
        });
    }
    let mut fields = Map::deserialize(deserializer)?;
    prune(&mut fields, &object(&T::default()));
    serde_json::from_value(fields.into()).map_err(serde::de::Error::custom)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::SchedulerSettings;

    #[test]
    fn omitted_fields_keep_their_values_and_only_a_request_is_told_of_unknown_ones() {
        let later = json!({"preemption": {"service": true, "gpu": true}, "fair_share": 1, "create_index": 1, "modify_index": 2});
        let stored: Versioned<SchedulerSettings> = serde_json::from_value(later).unwrap();
        let change = |changes: Value| stored.changed_by(object(&changes));
        let preemption =
            change(json!({"preemption": {"batch": true}, "modify_index": 9})).unwrap().preemption;
        assert!(preemption.service && preemption.batch);
        assert!(
            change(json!({"preemption": {"gpu": true}})).unwrap_err().message.contains("unknown field `gpu`")
        );
        let refusal = change(json!({"pause_placement": "yes"})).unwrap_err().message;
        assert_eq!(refusal, "pause_placement: invalid type: string \"yes\", expected a boolean");
    }
}
