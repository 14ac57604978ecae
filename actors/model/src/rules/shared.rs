//! What the deciders of one term have in common. They all run on one thread.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use sandfleet_events::{Timestamp, Uid};

use super::outages::Outages;
use super::quotas::{Uncommitted, Waiting};
use crate::keys::ring::RegionKeys;
use crate::settings::Settings;
use crate::view::View;

pub struct Shared {
    settings: RefCell<Rc<Settings>>,
    random: RefCell<StdRng>,
    pub(crate) began: Timestamp,
    pub(crate) region_keys: RegionKeys,
    pub(crate) view: Arc<View>,
    pub(crate) waiting: Rc<Waiting>,
    pub(crate) uncommitted: Uncommitted,
    pub(crate) outages: Rc<Outages>,
}

impl Shared {
    /// Of the settings in `file`, those that the log also has give way to the log's.
    pub fn new(
        view: Arc<View>,
        file: &Settings,
        region_keys: RegionKeys,
        outages: Rc<Outages>,
        random: StdRng,
        now: Timestamp,
    ) -> Self {
        let settings = Settings {
            pools: view.pool_settings(),
            scheduler: view.scheduler().settings,
            milestones: view.milestones(),
            keys: region_keys.open(view.key_ring()),
            ..file.clone()
        };
        Self {
            settings: RefCell::new(Rc::new(settings)),
            random: RefCell::new(random),
            began: now,
            region_keys,
            view,
            waiting: Rc::default(),
            uncommitted: Uncommitted::default(),
            outages,
        }
    }

    pub fn settings(&self) -> Rc<Settings> {
        Rc::clone(&self.settings.borrow())
    }

    /// Only the Region calls it, once it has recorded the change.
    pub(crate) fn change_settings(&self, change: impl FnOnce(&mut Settings)) {
        change(Rc::make_mut(&mut self.settings.borrow_mut()));
    }

    pub(crate) fn new_random(&self) -> StdRng {
        StdRng::from_rng(&mut *self.random.borrow_mut())
    }

    pub(crate) fn new_uid(&self) -> Uid {
        Uid(self.random.borrow_mut().random())
    }

    pub(crate) fn new_salt(&self) -> [u8; 16] {
        self.random.borrow_mut().random()
    }
}
