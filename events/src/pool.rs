//! A pool's settings: how it is scaled, and the groups of machines that it can be given.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::fields::object;
use crate::growing::growing;
use crate::resources::within;
use crate::words::words;
use crate::{ApiError, Encoding, GroupId, Labels, PoolId, Resources, duration_within};

/// The most machines in one pool.
pub(crate) const MAX_MACHINES: u32 = 10_000;
const MAX_GROUPS: usize = 64;
const MAX_EXPANDERS: usize = 8;
/// Keeps the event that logs them well within a frame.
const MAX_SETTINGS_BYTES: usize = 128 << 10;
const DEFAULT_SLOTS: u32 = 64;
const MAX_PRICE: f64 = 1e9;
const SECOND: Duration = Duration::from_secs(1);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const DAY: Duration = Duration::from_hours(24);
const YEAR: Duration = Duration::from_hours(365 * 24);

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Pool {
        pub id: PoolId,
        #[serde(flatten, deserialize_with = "known_settings")]
        pub settings: Arc<PoolSettings>,
        /// The events that first and last set its settings. Both are 0 while it has only the defaults.
        pub create_index: u64,
        pub modify_index: u64,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PoolSettings {
    /// A lower limit on leases than the region's.
    #[serde(with = "crate::duration")]
    #[schema(value_type = Option<String>, format = "humantime")]
    pub max_ttl: Option<Duration>,
    /// This many machines are always kept in service.
    #[schema(maximum = 10000)]
    pub min_machines: u32,
    /// The pool never has more, even during a replacement. A machine counts from its `scale_out` until the
    /// inventory loses it.
    #[schema(maximum = 10000)]
    pub max_machines: u32,
    /// This many machines are kept empty, on top of the planner's own headroom.
    #[schema(maximum = 10000)]
    pub spare_machines: u32,
    /// No worker is given more sandboxes than this.
    #[schema(minimum = 1, maximum = 1000000)]
    pub max_sandboxes_per_machine: Option<u32>,
    /// No worker is given more than this share of its memory.
    #[schema(minimum = 1, maximum = 100)]
    pub max_memory_percent: u32,
    /// How often the planner plans. It also plans 250 ms after a claim starts to wait, a large claim takes
    /// headroom, or a worker or the inventory changes.
    #[serde(with = "crate::duration")]
    #[schema(value_type = String, format = "humantime")]
    pub plan_interval: Duration,
    /// A machine that is not needed is cordoned once it has been empty this long.
    #[serde(with = "crate::duration")]
    #[schema(value_type = String, format = "humantime")]
    pub empty_grace: Duration,
    /// A machine is removed once it has been cordoned and empty this long.
    #[serde(with = "crate::duration")]
    #[schema(value_type = String, format = "humantime")]
    pub drain_grace: Duration,
    /// A machine that has not registered this long after it was asked for is replaced.
    #[serde(with = "crate::duration")]
    #[schema(value_type = String, format = "humantime")]
    pub boot_timeout: Duration,
    /// An older machine is replaced.
    #[serde(with = "crate::duration")]
    #[schema(value_type = Option<String>, format = "humantime")]
    pub max_machine_age: Option<Duration>,
    /// How far back the bursts go that size the headroom, or further where claims are rare. With `0s` there is no
    /// headroom.
    #[serde(with = "crate::duration")]
    #[schema(value_type = String, format = "humantime")]
    pub headroom_window: Duration,
    /// The share of the machines that may be on their way out at once, counted apart for idle, faulty, dead
    /// and outdated ones. One always may.
    #[schema(maximum = 100)]
    pub budget_percent: u32,
    /// Whether the planner moves sandboxes so as to empty machines.
    pub consolidate: bool,
    /// These choose among the groups, from left to right, until one is left.
    #[schema(max_items = 8)]
    pub expanders: Vec<ExpanderKind>,
    /// The shapes of machine that the pool can grow by. A pool without groups is never scaled.
    pub groups: BTreeMap<GroupId, Group>,
}

impl Default for PoolSettings {
    fn default() -> Self {
        Self {
            max_ttl: None,
            min_machines: 1,
            max_machines: 250,
            spare_machines: 0,
            max_sandboxes_per_machine: None,
            max_memory_percent: 100,
            plan_interval: Duration::from_secs(10),
            empty_grace: Duration::from_mins(1),
            drain_grace: Duration::from_secs(15),
            boot_timeout: Duration::from_mins(5),
            max_machine_age: None,
            headroom_window: Duration::from_hours(6),
            budget_percent: 20,
            consolidate: true,
            expanders: vec![ExpanderKind::LeastWaste],
            groups: BTreeMap::new(),
        }
    }
}

/// A shape of machine that an executor can create.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Group {
    /// The CPU that a machine's agent offers, in thousandths.
    #[schema(minimum = 1, maximum = 1000000000)]
    pub cpu_millis: u32,
    /// The memory that a machine's agent offers, which is less than the machine has.
    #[schema(minimum = 1, maximum = 1000000000)]
    pub memory_mib: u32,
    /// How many sandboxes a machine's agent holds.
    #[serde(default = "default_slots")]
    #[schema(minimum = 1, maximum = 1000000)]
    pub slots: u32,
    /// A limit for this group alone.
    #[serde(default)]
    #[schema(maximum = 10000)]
    pub max_machines: Option<u32>,
    /// For the `price` expander.
    #[serde(default)]
    #[schema(minimum = 0, maximum = 1000000000)]
    pub price_per_hour: Option<f64>,
    /// For the `priority` expander. The highest wins.
    #[serde(default)]
    pub priority: i32,
    /// The labels that the group's agents are started with. Only these count for a selector before a machine
    /// exists.
    #[serde(default)]
    pub labels: Labels,
}

/// As `settings::known_fields`, but the names of groups and labels are the user's.
pub fn known_settings<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<PoolSettings>, D::Error> {
    let (known, known_in_group) =
        (object(&PoolSettings::default()), object(&Group::new(Resources::default())));
    let mut fields = Map::deserialize(deserializer)?;
    fields.retain(|name, _| known.contains_key(name));
    let groups =
        fields.get_mut("groups").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut);
    for group in groups.filter_map(Value::as_object_mut) {
        group.retain(|name, _| known_in_group.contains_key(name));
    }
    serde_json::from_value(fields.into()).map_err(serde::de::Error::custom)
}

fn default_slots() -> u32 {
    DEFAULT_SLOTS
}

words! {
    in "kebab-case"
    ExpanderKind { Random, LeastWaste, MostSandboxes, LeastMachines, Price, Priority, Grpc }
}

impl Group {
    pub fn new(Resources { cpu_millis, memory_mib, slots }: Resources) -> Self {
        let labels = Labels::default();
        Self { cpu_millis, memory_mib, slots, max_machines: None, price_per_hour: None, priority: 0, labels }
    }

    pub fn capacity(&self) -> Resources {
        Resources { cpu_millis: self.cpu_millis, memory_mib: self.memory_mib, slots: self.slots }
    }

    fn check(&self) -> Result<(), ApiError> {
        within("cpu_millis", self.cpu_millis, 1, Resources::MAX.cpu_millis)?;
        within("memory_mib", self.memory_mib, 1, Resources::MAX.memory_mib)?;
        within("slots", self.slots, 1, Resources::MAX.slots)?;
        within("max_machines", self.max_machines.unwrap_or(0), 0, MAX_MACHINES)?;
        match self.price_per_hour.filter(|price| !(0.0..=MAX_PRICE).contains(price)) {
            Some(price) => Err(ApiError::invalid(format!(
                "price_per_hour: {price} is out of range: use 0 to {MAX_PRICE}"
            ))),
            None => Ok(()),
        }
    }
}

impl PoolSettings {
    /// How much of a worker's capacity may be given out.
    #[doc(hidden)]
    pub fn usable(&self, capacity: Resources) -> Resources {
        Resources {
            cpu_millis: capacity.cpu_millis,
            memory_mib: (u64::from(capacity.memory_mib) * u64::from(self.max_memory_percent) / 100) as u32,
            slots: capacity.slots.min(self.max_sandboxes_per_machine.unwrap_or(u32::MAX)),
        }
    }

    /// These settings, with each of `changes` in place of the field of that name.
    /// The other fields of a [`Pool`] are ignored, so that one can be sent back as it was read.
    #[doc(hidden)]
    pub fn changed_by(&self, mut changes: Map<String, Value>) -> Result<Self, ApiError> {
        changes.retain(|name, _| !["id", "create_index", "modify_index"].contains(&name.as_str()));
        let mut fields = object(self);
        fields.extend(changes);
        crate::settings::from_fields(&fields)
    }

    /// Refuses values that could not work. Each message starts with the key at fault.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), ApiError> {
        within("max_machines", self.max_machines, 0, MAX_MACHINES)?;
        for (key, count) in [("min_machines", self.min_machines), ("spare_machines", self.spare_machines)] {
            if count > self.max_machines {
                let most = self.max_machines;
                return Err(ApiError::invalid(format!(
                    "{key}: {count} is above max_machines, which is {most}: lower the one, or raise the other"
                )));
            }
        }
        let most_sandboxes = self.max_sandboxes_per_machine.unwrap_or(1);
        within("max_sandboxes_per_machine", most_sandboxes, 1, Resources::MAX.slots)?;
        within("max_memory_percent", self.max_memory_percent, 1, 100)?;
        within("budget_percent", self.budget_percent, 0, 100)?;
        duration_within("max_ttl", self.max_ttl.unwrap_or(SECOND), SECOND, YEAR)?;
        duration_within("plan_interval", self.plan_interval, SHORTEST_INTERVAL, DAY)?;
        duration_within("empty_grace", self.empty_grace, Duration::ZERO, YEAR)?;
        duration_within("drain_grace", self.drain_grace, Duration::ZERO, YEAR)?;
        duration_within("boot_timeout", self.boot_timeout, SHORTEST_INTERVAL, DAY)?;
        duration_within("max_machine_age", self.max_machine_age.unwrap_or(SECOND), SECOND, YEAR)?;
        duration_within("headroom_window", self.headroom_window, Duration::ZERO, DAY)?;
        if self.expanders.len() > MAX_EXPANDERS {
            return Err(ApiError::invalid(format!("expanders: are too many: name at most {MAX_EXPANDERS}")));
        }
        self.check_groups()
    }

    fn check_groups(&self) -> Result<(), ApiError> {
        if self.groups.len() > MAX_GROUPS || Encoding::MessagePack.encode(self).len() > MAX_SETTINGS_BYTES {
            return Err(ApiError::invalid(format!(
                "groups: are too many, or too large: use at most {MAX_GROUPS}, with {MAX_SETTINGS_BYTES} bytes"
            )));
        }
        for (name, group) in &self.groups {
            group.check().map_err(|error| ApiError::invalid(format!("groups.{name}.{error}")))?;
        }
        let most: u32 = self.groups.values().map(|group| group.max_machines.unwrap_or(MAX_MACHINES)).sum();
        if !self.groups.is_empty() && self.min_machines > most {
            return Err(ApiError::invalid(format!(
                "min_machines: {} is above the {most} that the groups' max_machines allow: lower it",
                self.min_machines
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn changed(changes: Value) -> Result<PoolSettings, ApiError> {
        let settings = PoolSettings::default().changed_by(changes.as_object().unwrap().clone())?;
        settings.check().map(|()| settings)
    }

    #[test]
    fn a_refusal_starts_with_the_key_at_fault() {
        let group = |more: Value| {
            let mut group = json!({"cpu_millis": 1, "memory_mib": 1});
            group.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
            json!({"groups": {"a": group}})
        };
        for (changes, key) in [
            (json!({"min_machines": 3, "max_machines": 2}), "min_machines"),
            (json!({"spare_machines": 251}), "spare_machines"),
            (json!({"expanders": ["cheapest"]}), "expanders[0]"),
            (json!({"plan_interval": "0s"}), "plan_interval"),
            (json!({"empty_grace": 5}), "empty_grace"),
            (json!({"max_memory_percent": 0}), "max_memory_percent"),
            (json!({"min_machine": 1}), "min_machine"),
            (group(json!({"cpu_millis": 0})), "groups.a.cpu_millis"),
            (group(json!({"slots": 0})), "groups.a.slots"),
            (group(json!({"price_per_hour": -1})), "groups.a.price_per_hour"),
            (group(json!({"max_machines": 0})), "min_machines"),
        ] {
            let error = changed(changes).unwrap_err();
            assert!(error.message.starts_with(key), "{error}");
        }
    }

    #[test]
    fn the_log_may_have_settings_from_a_later_release() {
        let settings = json!({"spare_machines": 2, "new": 1, "groups": {"a": {"cpu_millis": 1, "memory_mib": 1, "new": 1}}});
        let logged = Encoding::MessagePack.encode(&json!({"Configured": {"settings": settings}}));
        let Ok(crate::PoolChange::Configured { settings }) = Encoding::MessagePack.decode(&logged) else {
            panic!()
        };
        assert_eq!((settings.spare_machines, settings.groups.len()), (2, 1));
    }

    #[test]
    fn a_pool_can_be_sent_back_as_it_was_read_and_null_clears_a_setting() {
        let settings = Arc::new(changed(json!({"max_ttl": "90s", "spare_machines": 2})).unwrap());
        let pool = Pool { id: PoolId::default(), settings, create_index: 1, modify_index: 2 };
        let read = serde_json::to_value(&pool).unwrap();
        assert_eq!(serde_json::from_value::<Pool>(read.clone()).unwrap(), pool);
        assert_eq!(changed(read).unwrap(), *pool.settings);
        let cleared =
            pool.settings.changed_by(Map::from_iter([("max_ttl".to_owned(), Value::Null)])).unwrap();
        assert_eq!((cleared.max_ttl, cleared.spare_machines), (None, 2));
    }
}
