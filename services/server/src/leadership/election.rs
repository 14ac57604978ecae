//! What a server needs to follow the log and to stand for election.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use sandfleet_actors::RemoteExpander;
use sandfleet_bus::internal::{Bus, BusError, EventLog};
use sandfleet_events::Digest;
use sandfleet_model::Settings;

use crate::state::Api;

pub(crate) struct Leadership {
    pub(super) api: Arc<Api>,
    pub(super) bus: Bus,
    pub(super) log: EventLog,
    pub(super) settings: Arc<Settings>,
    pub(super) expander: Option<Arc<dyn RemoteExpander>>,
    pub(super) first_token: Option<Digest>,
    pub(super) has_led: AtomicBool,
    /// Set until all have been opened. The log is the first, so it may be there while others are not.
    pub(super) lacks_streams: AtomicBool,
}

impl Leadership {
    pub async fn new(
        api: Arc<Api>,
        bus: Bus,
        settings: Settings,
        expander: Option<Arc<dyn RemoteExpander>>,
        first_token: Option<Digest>,
    ) -> Result<Self, BusError> {
        let log = EventLog::open(&bus).await?.stamped_with(crate::clock::stamp);
        Ok(Self {
            api,
            bus,
            log,
            settings: Arc::new(settings),
            expander,
            first_token,
            has_led: AtomicBool::new(false),
            lacks_streams: AtomicBool::new(true),
        })
    }
}
