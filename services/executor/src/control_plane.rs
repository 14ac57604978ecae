//! Where an executor gets its goals, and where it reports.

use std::time::Duration;

use sandfleet_events::executor::{Action, Inventory};
use sandfleet_events::{Creation, Fields, WorkerId};

#[derive(Clone, Debug, PartialEq)]
pub enum Goal {
    Create(Creation),
    Delete(WorkerId),
    /// The machine need no longer be created. One that exists stays.
    Withdraw(WorkerId),
}

impl Goal {
    pub fn all_of(action: Action) -> Vec<Self> {
        match action {
            Action::ScaleOut { group, machines, capacity, labels, .. } => {
                let create = |id| {
                    Self::Create(
                        Fields::<Creation> { id, group: group.clone(), capacity, labels: labels.clone() }
                            .into(),
                    )
                };
                machines.into_iter().map(create).collect()
            }
            Action::ScaleIn { machine, .. } => vec![Self::Delete(machine)],
            _ => Vec::new(),
        }
    }

    pub fn machine(&self) -> &WorkerId {
        match self {
            Self::Create(Creation { id, .. }) | Self::Delete(id) | Self::Withdraw(id) => id,
        }
    }
}

pub trait ControlPlane {
    /// How often to ask for goals.
    const POLL_INTERVAL: Duration;

    /// Adds, in order, every goal that there is now. Nothing is done until this has succeeded, so that
    /// no goal is acted on which a later one overtakes.
    fn read_goals(&mut self, add: impl FnMut(Goal)) -> impl Future<Output = anyhow::Result<()>>;

    fn report(&mut self, inventory: &Inventory) -> impl Future<Output = anyhow::Result<()>>;

    /// Goals for the machines that are not open need not be given again, even after a restart.
    fn acknowledge(
        &mut self,
        is_open: impl Fn(&WorkerId) -> bool,
    ) -> impl Future<Output = anyhow::Result<()>>;
}
